"""Load a policy from a model directory, one block at a time."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig
from transformers.utils import logging as transformers_logging

from grpojob.distributed.parallel_dims import ParallelDims
from grpojob.errors import UserError, get_first_line
from grpojob.models.lora import LoraAdapter
from grpojob.models.parallelize import FSDPRoot
from grpojob.models.policy import Policy
from grpojob.models.weight_reader import WeightReader, build_meta_tensor, open_checkpoint
from grpojob.platforms.interface import Platform
from grpojob.platforms.registry import get_platform
from grpojob.tokenization.multimodal import MultimodalProcessor
from grpojob.utils.hub import supports_images
from grpojob.utils.model_config import DEQUANTIZATION_ADVICE, pin_rope, read_config
from grpojob_api.spec.job import Spec

_UNQUANTIZED_DTYPES = ("F64", "F32", "F16", "BF16")


def load_policy(
    model_directory: Path,
    spec: Spec,
    *,
    frozen: bool = False,
    parallel_dims: ParallelDims | None = None,
    images: bool = False,
    platform: Platform | None = None,
) -> Policy:
    """Load a model onto the platform's device and apply every transform. Raise UserError if the files are invalid.

    With `parallel_dims`, FSDP shards the model, and every rank must call this. A `frozen` policy has no adapter and no
    float32 master weights. `images` says whether the job's prompts have images.
    """
    platform = platform or get_platform()
    compute_dtype = platform.resolve_dtype(spec.model.dtype)
    try:
        files = open_checkpoint(model_directory)
        _check_dtypes(model_directory, files)
        load_dtype = "auto" if compute_dtype == torch.bfloat16 else compute_dtype
        model = _load_meta_model(model_directory, files, load_dtype, spec)
        reader = WeightReader(model, files, platform.device)
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"model.name: cannot load the model in {model_directory}: {get_first_line(error)}") from None
    model.requires_grad_(not frozen)
    adapter = LoraAdapter(model, spec) if spec.trainer.lora and not frozen else None
    fsdp_root = FSDPRoot(model, platform.device, reader.load_parameters)
    if parallel_dims:
        fsdp_root.apply_fsdp(parallel_dims, compute_dtype, cpu_offload=spec.trainer.cpu_offload)
    else:
        fsdp_root.move_to_device(compute_dtype)
    policy = Policy(
        model,
        spec.model.dtype,
        fsdp_root=fsdp_root,
        adapter=adapter,
        image_processor=MultimodalProcessor(model_directory) if images else None,
        platform=platform,
    )
    policy.unused_checkpoint_keys = reader.unused_keys
    return policy


def _check_dtypes(model_directory: Path, files: dict[str, Any]) -> None:
    """Reject quantized weights that config.json does not declare, since transformers would ignore their scales."""
    for key, file in files.items():
        dtype = file.get_slice(key).get_dtype()
        is_weight = key.endswith(".weight") or dtype.startswith("F")  # buffers can be integers
        if is_weight and dtype not in _UNQUANTIZED_DTYPES:
            raise UserError(f"model.name: {key} in {model_directory} is quantized ({dtype}); {DEQUANTIZATION_ADVICE}")


def _load_meta_model(model_directory: Path, files: dict[str, Any], dtype: torch.dtype | str, spec: Spec) -> Any:
    """Return the model on the meta device, after transformers has checked its names and shapes against the files."""
    transformers_logging.disable_progress_bar()
    config = AutoConfig.from_pretrained(model_directory, trust_remote_code=False)
    stored_config = read_config(model_directory)
    if (pinned_config := pin_rope(stored_config, spec.rollout.max_context_tokens)) != stored_config:
        config = type(config).from_dict(pinned_config)
    model_classes: Any = (
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if supports_images(config) else MODEL_FOR_CAUSAL_LM_MAPPING
    )
    model_class = model_classes[type(config)]
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    model, report = model_class.from_pretrained(
        None,  # given the directory, it would read a page of every tensor
        config=config,
        state_dict={key: build_meta_tensor(file, key) for key, file in files.items()},
        dtype=dtype,
        device_map="meta",
        use_kernels=False,  # by default transformers may swap in unverified kernels, which it downloads from the hub
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise UserError(
            f"model.name: the model in {model_directory} lacks {len(missing)} of its weights, such as {missing[0]}; "
            "use a complete checkpoint of this architecture"
        )
    model.name_or_path = model.config.name_or_path = str(model_directory)
    return model
