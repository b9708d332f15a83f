"""Incremental loading, saving and exporting: the same tensors as the libraries give, in bounded host memory."""

import ctypes
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from grpojob.checkpoint.metadata import write_metadata
from grpojob.checkpoint.safetensors_writer import SafetensorsWriter
from grpojob.distributed.parallel_dims import ParallelDims
from grpojob.models.checkpoint_tensors import TensorMeta
from grpojob.models.loader import load_policy
from grpojob.models.lora import LoraAdapter
from grpojob.platforms.registry import get_platform
from grpojob.trainer.trainer import Trainer
from tests.utils import model_families, tiny_models, vision_models
from tests.utils.expert_models import save_expert_model
from tests.utils.processes import find_free_ports, get_forkserver_context

LORA = {"lora": {"rank": 2}}

M_MMAP_THRESHOLD = -3


def save_model_with_stored_head(directory, scale):
    """Save a model whose config ties the head, and whose checkpoint has `scale` times the embedding as its head."""
    tensors = load_file(tiny_models.save_model(directory) / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * scale
    save_file(tensors, directory / "model.safetensors")


CHECKPOINTS = {
    "merged experts": save_expert_model,
    "persistent buffers": lambda directory: save_expert_model(directory, "glm4_moe"),
    "computed buffers and tied head": lambda directory: tiny_models.save_model(directory, "gemma3_text"),
    "tied head stored twice": lambda directory: save_model_with_stored_head(directory, 1),
    "tied head with other values": lambda directory: save_model_with_stored_head(directory, 2),
    "renamed vision model": vision_models.save_llava,
}


def get_tensors(model):
    """Return the parameters and buffers. A tied parameter appears once."""
    return {name: tensor.detach().cpu() for name, tensor in [*model.named_parameters(), *model.named_buffers()]}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_loaded_and_exported_tensors_equal_those_of_from_pretrained(tmp_path, kind):
    base = tmp_path / "base"
    spec = tiny_models.build_spec(model={"dtype": "float32"})
    CHECKPOINTS[kind](base)
    auto_class = AutoModelForImageTextToText if "vision" in kind else AutoModelForCausalLM
    expected = get_tensors(auto_class.from_pretrained(base, dtype=torch.float32))
    policy = load_policy(base, spec)
    assert_identical(get_tensors(policy.model), expected)

    Trainer(policy, spec).export_model(base, tmp_path / "export", max_file_bytes=100_000)
    assert len(list((tmp_path / "export").glob("*.safetensors"))) > 1
    assert_identical(get_tensors(auto_class.from_pretrained(tmp_path / "export")), expected)


@pytest.mark.parametrize(
    ("model_type", "prefix", "trainer_changes"), [("glm4_moe", "model.layers.2", {}), ("qwen3", "mtp", LORA)]
)
def test_export_copies_the_tensors_that_the_model_class_ignores(tmp_path, model_type, prefix, trainer_changes):
    base = model_families.save_checkpoint(model_type, tmp_path / "base")
    spec = tiny_models.build_spec(trainer=trainer_changes)
    expected = load_file(base / "model.safetensors") | {
        f"{prefix}.eh_proj.weight": torch.randn(64, 128).bfloat16(),
        f"{prefix}.mlp.experts.0.up_proj.weight": torch.randn(32, 64),
    }
    save_file(expected, base / "expanded", metadata={"format": "pt"})
    (base / "expanded").replace(base / "model.safetensors")
    Trainer(load_policy(base, spec), spec).export_model(base, tmp_path / "export")
    assert_identical(load_file(tmp_path / "export/model.safetensors"), expected)


def test_initial_adapter_equals_that_of_a_fully_loaded_model(tmp_path):
    save_expert_model(tmp_path)
    spec = tiny_models.build_spec(model={"dtype": "bfloat16"}, trainer=LORA)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path)
    LoraAdapter(expected, spec)
    assert_identical(get_tensors(load_policy(tmp_path, spec).model), get_tensors(expected))


def test_writer_round_trips_mixed_dtypes_scalars_and_empty_shards(tmp_path):
    tensors = {
        "mask": torch.tensor([True, False, True]),
        "transposed": torch.randn(3, 5).bfloat16().T,
        "step": torch.tensor(3.0),
        "empty": torch.zeros(0, 4),
        "index": torch.arange(5),
    }
    metadata = [TensorMeta(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]
    with SafetensorsWriter(tmp_path / "file", metadata, chunk_bytes=7) as writer:
        for name, tensor in tensors.items():
            writer.write_tensor(name, tensor)
    assert_identical(load_file(tmp_path / "file"), tensors)
    with pytest.raises(ValueError, match="before the tensor empty"), SafetensorsWriter(tmp_path / "file", metadata):
        pass


def test_checkpoint_files_written_by_the_safetensors_library_restore(tmp_path, tiny_llama):
    trainer = Trainer(load_policy(tiny_llama, tiny_models.build_spec()), tiny_models.build_spec())
    weights = {name: torch.randn(weight.shape) for name, weight in trainer.policy.get_trainable_parameters().items()}
    moments = {"model.norm.weight:step": torch.tensor(4.0), "model.norm.weight:exp_avg": torch.randn(64)}
    save_file(weights, tmp_path / "weights.safetensors")
    save_file(moments, tmp_path / "optimizer.safetensors")
    write_metadata(tmp_path, {"step": 4, "ranks": 1})
    trainer.load_checkpoint(tmp_path)

    (tmp_path / "saved").mkdir()
    trainer.save_checkpoint(tmp_path / "saved")
    assert_identical(load_file(tmp_path / "saved/weights.safetensors"), weights)
    assert_identical(load_file(tmp_path / "saved/optimizer.safetensors"), moments)


def measure_peak_bytes(function):
    """Return the result of `function()`, and by how much it raised the resident set at its peak."""

    def read_peak_bytes():
        return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    initial_bytes = read_peak_bytes()
    return function(), read_peak_bytes() - initial_bytes


def measure_phases(parallel_dims, base):
    spec = tiny_models.build_spec(model={"dtype": "bfloat16"})
    policy, load_bytes = measure_peak_bytes(lambda: load_policy(base, spec, parallel_dims=parallel_dims))
    trainer = Trainer(policy, spec, None, parallel_dims)
    _, save_bytes = measure_peak_bytes(lambda: trainer.save_checkpoint(base))
    _, export_bytes = measure_peak_bytes(lambda: trainer.export_model(base, base / "export"))
    return {"load": load_bytes, "save": save_bytes, "export": export_bytes}


def measure_first_rank(rank_count, directories, port):
    """Return the peaks for the second of `directories`; the first loads the code that each phase needs."""
    # glibc maps a real model's tensors one by one. These are smaller, and would fragment its heap by a random amount.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    parallel_dims = ParallelDims(0, rank_count)
    if get_platform().is_gpu and rank_count == 1:
        parallel_dims.init_process_group("127.0.0.1", port, 60, backend=get_platform().process_group_backend)
    else:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=rank_count)
    measure_phases(parallel_dims, directories[0])
    return measure_phases(parallel_dims, directories[1])


@pytest.mark.parametrize(
    ("rank_count", "layer_count"), [(16, 24), pytest.param(1, 96, marks=pytest.mark.gpu, id="gpu")]
)
@pytest.mark.e2e
def test_host_memory_is_bounded_by_a_shard_and_a_few_blocks(tmp_path, rank_count, layer_count):
    directories = [tmp_path / "small", tmp_path / "large"]
    save_expert_model(directories[0])
    save_expert_model(directories[1], num_hidden_layers=layer_count, moe_intermediate_size=1024)
    model_bytes = sum(path.stat().st_size for path in directories[1].glob("*.safetensors"))
    with ProcessPoolExecutor(1, get_forkserver_context()) as process:
        peaks = process.submit(measure_first_rank, rank_count, directories, *find_free_ports(1)).result()
    assert max(peaks.values()) < model_bytes / 2, peaks
