"""The real trainer step at the sizes of Qwen2.5, on fake tensors and a fake process group."""

import pytest

from grpojob.planning.sizes import GIB
from tests.utils import real_sizes
from tests.utils.simulated_gpu import assert_step_matches_config, trace_step

GPU_BYTES = 80 * GIB
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


@pytest.mark.parametrize("world_size", [1, 8, 64])
@pytest.mark.parametrize("size", ["1.5B", "7B", "32B"])
def test_step_has_expected_shapes_collectives_and_peak_memory(size, world_size):
    config = real_sizes.build_config(size)
    spec = real_sizes.build_spec(world_size)
    step = trace_step(config, spec, GPU_BYTES, rank=world_size - 1, world_size=world_size)
    estimated_bytes = real_sizes.estimate_peak_bytes(config, spec, world_size, GPU_BYTES)
    print(f"{size} on {world_size}: traced {step.peak_bytes / GIB:.1f} GiB, estimated {estimated_bytes / GIB:.1f} GiB")
    assert_step_matches_config(step, config, world_size)
    assert estimated_bytes == pytest.approx(step.peak_bytes, rel=0.15)
    assert (step.peak_bytes < GPU_BYTES) == ((size, world_size) not in [("7B", 1), ("32B", 1), ("32B", 8)])


@pytest.mark.parametrize(
    ("size", "config_overrides", "world_size", "settings"),
    [
        ("7B", {}, 1, {"trainer": {"lora": {}, "activationCheckpointing": "always"}}),
        ("7B", {}, 8, {"trainer": {"lora": {}}}),
        ("7B", {}, 8, {"algorithm": {"klCoef": 0.1}, "trainer": {"activationCheckpointing": "always"}}),
        ("0.5B", {}, 1, {"rollout": {"sampling": {"topP": 0.9, "repetitionPenalty": 1.1}}}),
        ("0.5B", {}, 1, {"algorithm": {"entropyCoef": 0.1}}),
        ("3B", EXPERTS, 8, {}),
    ],
    ids=["lora", "sharded-lora", "kl-reference", "top-p", "entropy", "experts"],
)
def test_estimate_is_within_15_percent_for_training_mode(size, config_overrides, world_size, settings):
    config = real_sizes.build_config(size, num_hidden_layers=3, **config_overrides)
    spec = real_sizes.build_spec(world_size, **settings)
    step = trace_step(config, spec, GPU_BYTES, world_size=world_size)
    estimated_bytes = real_sizes.estimate_peak_bytes(config, spec, world_size, GPU_BYTES)
    print(f"traced {step.peak_bytes / GIB:.1f} GiB, estimated {estimated_bytes / GIB:.1f} GiB")
    assert estimated_bytes == pytest.approx(step.peak_bytes, rel=0.15)


@pytest.mark.parametrize(
    "settings", [{}, {"algorithm": {"klCoef": 0.1, "loss": "gspo", "updatesPerBatch": 2}}], ids=["default", "kl-gspo"]
)
def test_collectives_match_on_ranks_with_different_samples_and_free_memory(settings):
    config = real_sizes.build_config("7B", num_hidden_layers=3)
    spec = real_sizes.build_spec(trainer={"promptsPerStep": 1}, **settings)  # 8 sequences for 64 ranks
    keeping = trace_step(config, spec, GPU_BYTES, rank=0, world_size=64)
    recomputing = trace_step(config, spec, GIB, rank=1, world_size=64)
    idle = trace_step(config, spec, GPU_BYTES, rank=63, world_size=64)
    assert len(recomputing.attention_calls) > len(keeping.attention_calls)
    assert keeping.attention_calls[0].shapes[0][0] == 512 + 447
    assert idle.attention_calls[0].shapes[0][0] == 1
    assert keeping.collectives and keeping.collectives == recomputing.collectives == idle.collectives


@pytest.mark.parametrize("memory_gib", [12, 20, 28])
def test_first_step_with_auto_checkpointing_fits_the_gpu(memory_gib):
    """The first step starts with the most free memory, and then allocates the gradients and the moments."""
    config = real_sizes.build_config("1.5B", num_hidden_layers=5)
    step = trace_step(config, real_sizes.build_spec(), memory_gib * GIB, is_first_step=True)
    assert step.peak_bytes < memory_gib * GIB
