"""Real engines use the trainer's LongRoPE factors, below and above the original context."""

import os
from unittest.mock import patch

import pytest

from tests.e2e import jobs, servers
from tests.utils import rope_models
from tests.utils.rope_models import ORIGINAL_TOKENS


@pytest.mark.parametrize(
    ("rollout", "context_tokens"),
    [
        pytest.param(jobs.VLLM, ORIGINAL_TOKENS, id="vllm-short"),
        pytest.param(jobs.VLLM, 2 * ORIGINAL_TOKENS, id="vllm-long"),
        pytest.param(jobs.SGLANG, 2 * ORIGINAL_TOKENS, id="sglang-long"),
    ],
)
def test_engine_logprobs_match_the_trainer(project, grpojob, tmp_path, rollout, context_tokens):
    rope_models.configure_job(project, rope_models.save_longrope_model(tmp_path / "model"), context_tokens, rollout)
    with patch.dict(os.environ, servers.ENVIRONMENT):
        grpojob("run")
    mismatches = [record["logprob_mismatch_max"] for record in project.read_records()]
    assert len(mismatches) == 2 and max(mismatches) < 1e-3
    assert any(record["stop_reasons"].get("context_length") for record in project.read_records())
