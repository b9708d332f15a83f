"""Writes the trained model in the format that `from_pretrained` and inference engines load.

The functions gather sharded weights, so every rank must call them. Only rank 0 writes.
"""

import json
import shutil
from contextlib import ExitStack
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from grpojob.checkpoint.safetensors_writer import SafetensorsWriter
from grpojob.models.checkpoint_tensors import CheckpointTensors, TensorMeta
from grpojob.models.policy import Policy
from grpojob.models.weight_reader import build_meta_tensor, open_checkpoint
from grpojob.utils.model_config import read_config, select_long_rope_factors

_COPIED_FILE_PATTERNS = ("generation_config.json", "*processor_config.json", "chat_template.*")


def export_full_model(
    policy: Policy,
    base_model_directory: Path,
    output_directory: Path,
    *,
    rank: int = 0,
    context_tokens: int | None = None,
    max_file_bytes: int = 50 * 10**9,
) -> None:
    """Write the model in the layout of `base_model_directory`, gathering one conversion group at a time.

    The weights are float32: at usual learning rates, bfloat16 would round away much of the training. Base tensors that
    the policy did not load are copied unchanged, since the config still declares them. `context_tokens` is the
    context length of the job, which selects LongRoPE's factors.
    """
    tensors = CheckpointTensors(policy, torch.float32)
    if rank != 0:
        for group in tensors.groups:
            tensors.gather_group(group)
        return
    output_directory.mkdir(parents=True, exist_ok=True)
    unused_keys = policy.unused_checkpoint_keys
    base_files = open_checkpoint(base_model_directory) if unused_keys else {}
    _write_weights(tensors, {key: base_files[key] for key in unused_keys}, output_directory, max_file_bytes)
    _write_configs(policy, base_model_directory, output_directory, context_tokens)
    AutoTokenizer.from_pretrained(base_model_directory).save_pretrained(output_directory)
    # These are copied because loading a processor may need torchvision, which a job without images does not install.
    for pattern in _COPIED_FILE_PATTERNS:
        for path in base_model_directory.glob(pattern):
            shutil.copyfile(path, output_directory / path.name)


def export_lora_adapter(
    policy: Policy, output_directory: Path, *, rank: int = 0, dtype: torch.dtype = torch.float32
) -> None:
    """Write the policy's LoRA adapter in peft's format."""
    weights = {}
    for name, weight in policy.get_trainable_parameters().items():
        full_weight = policy.fsdp_root.gather_full_tensor(weight, dtype)
        if rank == 0:
            weights[name] = full_weight.cpu()
    if policy.adapter and rank == 0:
        policy.adapter.save_pretrained(weights, output_directory)


def _write_weights(
    tensors: CheckpointTensors, untrained_files: dict[str, Any], output_directory: Path, max_file_bytes: int
) -> None:
    """Write `tensors`, and copy each tensor named in `untrained_files` from its open safetensors file."""
    metadata = {tensor.name: tensor for group in tensors.groups for tensor in group.tensors}
    copied_names = [name for name in untrained_files if name not in metadata]
    for name in copied_names:
        meta_tensor = build_meta_tensor(untrained_files[name], name)
        metadata[name] = TensorMeta(name, meta_tensor.dtype, meta_tensor.shape)
    split = split_state_dict_into_shards_factory(
        metadata,
        get_storage_size=attrgetter("nbytes"),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_file_bytes,
    )
    copied_tensors = ((name, untrained_files[name].get_tensor(name)) for name in copied_names)
    with ExitStack() as stack:
        writers = {}
        for file_name, names in split.filename_to_tensors.items():
            writer = SafetensorsWriter(output_directory / file_name, [metadata[name] for name in names])
            writers[file_name] = stack.enter_context(writer)
        for name, tensor in chain(tensors, copied_tensors):
            writers[split.tensor_to_filename[name]].write_tensor(name, tensor)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (output_directory / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2))


def _write_configs(
    policy: Policy, base_model_directory: Path, output_directory: Path, context_tokens: int | None
) -> None:
    """Write the base model's config. A policy trained with LongRoPE's long factors keeps them at any length."""
    config_class = type(AutoConfig.from_pretrained(base_model_directory))
    config = config_class.from_dict(select_long_rope_factors(read_config(base_model_directory), context_tokens))
    config.dtype = torch.float32
    config.architectures = [type(policy.model).__name__]
    config.save_pretrained(output_directory)
    GenerationConfig.from_model_config(config).save_pretrained(output_directory)
