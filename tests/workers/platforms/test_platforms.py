"""Platform selection, and the parts of the CUDA platform that run without a GPU."""

import pytest
import torch

from grpojob.platforms.cpu import CpuPlatform
from grpojob.platforms.cuda import CudaPlatform
from grpojob.platforms.registry import get_platform
from grpojob_api.spec.trainer import TrainerSpec


@pytest.mark.parametrize(
    ("device", "default_dtype", "default_budget"),
    [("cpu", torch.float32, (1024, 8)), ("cuda:1", torch.bfloat16, (16384, 4))],
)
def test_manifest_settings_override_the_platform_defaults(device, default_dtype, default_budget):
    platform = get_platform(device)
    dtypes = [platform.resolve_dtype(name) for name in ("auto", "float32", "bfloat16")]
    assert dtypes == [default_dtype, torch.float32, torch.bfloat16]
    assert platform.get_tree_budget(TrainerSpec(), shares_prefixes=True) == default_budget
    assert platform.get_tree_budget(TrainerSpec(microBatchTokens=99), shares_prefixes=True) == (99, 0)
    assert platform.get_tree_budget(TrainerSpec(microBatchTokens=99), shares_prefixes=False) == (0, 0)


@pytest.mark.parametrize("has_mask", [False, True])
def test_cuda_attention_matches_cpu_attention_for_grouped_heads(has_mask):
    query = torch.randn(1, 6, 5, 8)
    key, value = torch.randn(2, 1, 2, 5, 8)
    arguments = (query, key, value, torch.full((5, 5), -torch.inf).triu(1) if has_mask else None, 0.3)
    torch.testing.assert_close(
        CudaPlatform().compute_attention(*arguments), CpuPlatform().compute_attention(*arguments)
    )


@pytest.mark.parametrize("is_disabled", [False, True])
def test_compilation_is_supported_exactly_if_torch_compile_is_enabled(is_disabled, monkeypatch):
    """This is the contract test of the private `torch._dynamo.config.disable`."""
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    function = torch.compile(lambda tensor: tensor + torch.compiler.is_compiling(), backend="eager")
    torch.compiler.reset()
    with torch._dynamo.config.patch(disable=is_disabled):
        assert CudaPlatform().supports_compilation() == bool(function(torch.zeros(()))) == (not is_disabled)
