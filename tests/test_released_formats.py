"""Run directories that a release wrote resume with their weights, optimizer state, data position and records."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from grpojob.entrypoints.cli import app

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures") / "format_1"
LEARNING_RATE = 1e-3
ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8
# The prompts that the release itself draws for step 3.
EXPECTED_PROMPTS = ["What is 5 + 1?"] * 4 + ["What is 0 + 1?"] * 4


def load_tensors(checkpoint_directory, stem):
    """Return the full tensors of `stem`, by concatenating the ranks' shards."""
    shards = defaultdict(list)
    for path in sorted(checkpoint_directory.glob(f"{stem}*.safetensors"), key=lambda path: path.stem):
        for name, tensor in load_file(path).items():
            shards[name].append(tensor)
    return {name: torch.cat(tensors) if tensors[0].ndim else tensors[0] for name, tensors in shards.items()}


@pytest.mark.parametrize("run_name", ["full", "lora", "two_ranks"])
def test_format_1_run_directory_resumes(run_name, tmp_path, monkeypatch):
    stored_directory = FIXTURE_DIRECTORY / run_name
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "project"))
    output_directory = Path(run_name).resolve()

    result = CliRunner().invoke(app, ["run", f"{run_name}.yaml", "--output", run_name, "--set", "trainer.steps=3"])
    assert result.exit_code == 0, result.output

    for name in ("metrics.jsonl", "eval.jsonl", "rollouts/step-000001.jsonl", "rollouts/step-000002.jsonl"):
        assert (output_directory / name).read_bytes().startswith((stored_directory / name).read_bytes())
    stored_export = (stored_directory / "model/model.safetensors").read_bytes()
    assert (output_directory / "superseded/model-1/model.safetensors").read_bytes() == stored_export
    episodes = map(json.loads, (output_directory / "rollouts/step-000003.jsonl").read_bytes().splitlines())
    assert [episode["messages"][0]["content"] for episode in episodes] == EXPECTED_PROMPTS
    assert_one_adam_step(stored_directory / "checkpoints/step-000002", output_directory / "checkpoints/step-000003")


def assert_one_adam_step(stored_checkpoint, resumed_checkpoint):
    """Assert that one AdamW step leads from the stored state to the resumed one, whichever tokens were sampled."""
    stored_weights = load_tensors(stored_checkpoint, "weights")
    stored_state = load_tensors(stored_checkpoint, "optimizer")
    weights = load_tensors(resumed_checkpoint, "weights")
    state = load_tensors(resumed_checkpoint, "optimizer")
    assert stored_weights and weights.keys() == stored_weights.keys() and state.keys() == stored_state.keys()
    beta1, beta2 = ADAM_BETAS
    for name, weight in weights.items():
        assert state[f"{name}:step"] == 3
        first_moment = state[f"{name}:exp_avg"]
        second_moment = state[f"{name}:exp_avg_sq"]
        gradient = (first_moment - beta1 * stored_state[f"{name}:exp_avg"]) / (1 - beta1)
        expected_second_moment = beta2 * stored_state[f"{name}:exp_avg_sq"] + (1 - beta2) * gradient.square()
        torch.testing.assert_close(second_moment, expected_second_moment, rtol=1e-3, atol=0)
        update = (first_moment / (1 - beta1**3)) / ((second_moment / (1 - beta2**3)).sqrt() + ADAM_EPSILON)
        torch.testing.assert_close(weight, stored_weights[name] - LEARNING_RATE * update, rtol=0, atol=1e-6)
