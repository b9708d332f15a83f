"""The real trainer step on fake tensors, with a few layers of a real model. tests/e2e has the whole models."""

import pytest

from grpojob.planning.sizes import GIB
from tests.utils import real_sizes
from tests.utils.simulated_gpu import assert_step_matches_config, trace_step


def test_sharded_step_has_expected_shapes_collectives_and_peak_memory():
    config = real_sizes.build_config("7B", num_hidden_layers=2)
    spec = real_sizes.build_spec(8)
    step = trace_step(config, spec, 80 * GIB, rank=3, world_size=8)
    assert_step_matches_config(step, config, world_size=8)
    assert real_sizes.estimate_peak_bytes(config, spec, 8, 80 * GIB) == pytest.approx(step.peak_bytes, rel=0.15)


def test_auto_checkpointing_counts_per_branch_copies_of_prompt_keys():
    """These copies are several times the size of the tree's other activations."""
    config = real_sizes.build_config("0.5B", num_hidden_layers=8, num_key_value_heads=14)
    spec = real_sizes.build_spec(
        data={"maxPromptTokens": 4000},
        rollout={"groupSize": 64, "sampling": {"maxNewTokens": 32}},
        trainer={"promptsPerStep": 1},
    )
    assert trace_step(config, spec, 12 * GIB).peak_bytes < 12 * GIB
