"""The estimate of a trainer's peak memory, against real steps on a GPU."""

import gc
import math

import pytest
import torch

from grpojob.distributed.parallel_dims import ParallelDims
from grpojob.models.fast_paths import FastPath
from grpojob.planning.sizes import GIB
from grpojob.platforms.registry import get_platform
from tests.utils import real_sizes

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("size", "trainer_settings", "is_compiled"),
    [
        ("0.5B", {"activationCheckpointing": "never"}, False),
        ("1.5B", {}, False),
        ("3B", {}, False),
        ("7B", {"lora": {}}, False),
        ("0.5B", {"activationCheckpointing": "never"}, True),
    ],
    ids=["0.5B-never", "1.5B", "3B", "7B-lora", "0.5B-never-compiled"],
)
def test_estimate_is_within_15_percent_of_measured_peak(size, trainer_settings, is_compiled, capsys):
    spec = real_sizes.build_spec(trainer=trainer_settings)
    # With small weights every logprob is near -log(vocab_size), so the step passes its logprob mismatch check.
    config = real_sizes.build_config(size, initializer_range=0.002)
    gc.collect()
    torch.cuda.empty_cache()
    available_bytes = get_platform().get_activation_budget_bytes()
    baseline_bytes = torch.cuda.memory_allocated()
    estimated_bytes = real_sizes.estimate_peak_bytes(config, spec, 1, available_bytes, is_compiled)
    if estimated_bytes > 0.9 * available_bytes:
        pytest.skip(f"needs {estimated_bytes / GIB:.0f} GiB of GPU memory")

    trainer = real_sizes.build_trainer(config, spec, "cuda", ParallelDims())
    if is_compiled:
        trainer.policy.fast_paths.add(FastPath.COMPILED_BLOCKS)
    for version in range(2):  # the second step is the first that starts with AdamW's moments
        torch.cuda.reset_peak_memory_stats()
        stats = trainer.step(real_sizes.build_trajectories(spec, version, -math.log(config.vocab_size)))
    measured_bytes = torch.cuda.max_memory_allocated() - baseline_bytes

    with capsys.disabled():
        print(
            f"\n{size} {trainer_settings} compiled={is_compiled}: estimated {estimated_bytes / GIB:.2f} GiB, "
            f"allocated {measured_bytes / GIB:.2f} GiB, reserved {torch.cuda.max_memory_reserved() / GIB:.2f} GiB"
        )
    assert stats.grad_norm > 0
    assert estimated_bytes == pytest.approx(measured_bytes, rel=0.15)
