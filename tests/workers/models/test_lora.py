"""Training, resuming and exporting a LoRA adapter."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from grpojob.models.loader import load_policy
from grpojob.trainer.trainer import Trainer
from grpojob_api.spec.sampling import SamplingSpec
from tests.utils import reference, tiny_models
from tests.utils.hf_engine import build_requests, generate_completions

TRAINER = {"lora": {"rank": 4}, "learningRate": 3e-2}


def compute_logits(model):
    return model(torch.arange(9, 40)[None]).logits.detach()


def test_adapter_learns_resumes_and_exports_merged_or_separately(project, grpojob, tiny_llama):
    project.write_manifest(
        data={"eval": {"path": "train.jsonl"}}, algorithm={"klCoef": 1e-3}, trainer=TRAINER | {"steps": 14}
    )
    grpojob("run", "--output", "uninterrupted")
    grpojob("run", "--set=trainer.steps=5")
    grpojob("run")
    expected_export = project.directory.parent / "uninterrupted/model"
    export = project.output_directory / "model"
    assert (export / "model.safetensors").read_bytes() == (expected_export / "model.safetensors").read_bytes()
    first_record, *later_records = project.read_records()
    assert first_record["kl"] == 0
    assert all(record["kl"] > 0 and record["logprob_mismatch_max"] < 1e-3 for record in later_records)
    initial_reward, *_, final_reward = (record["reward_mean"] for record in project.read_records("eval.jsonl"))
    assert final_reward > initial_reward + 0.2
    saved_weights = load_file(project.output_directory / "checkpoints/step-000014/weights.safetensors")
    assert all("lora_" in name for name in saved_weights)

    grpojob("run", "--set=trainer.lora.export=adapter")
    assert json.loads((export / "adapter_config.json").read_text())["base_model_name_or_path"] == "model"
    adapted_model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    adapted_model.load_adapter(export)
    expected_logits = compute_logits(AutoModelForCausalLM.from_pretrained(expected_export))
    torch.testing.assert_close(compute_logits(adapted_model), expected_logits, atol=1e-3, rtol=0)
    assert "is an adapter" in grpojob("eval", "--model", export, expected_exit_code=2).stderr
    assert "another trainer.lora" in grpojob("run", "--set=trainer.lora.rank=2", expected_exit_code=2).stderr


@pytest.mark.parametrize(("architecture", "dtype"), [("gpt2", "float32"), ("gemma2", "float32"), ("qwen3", "bfloat16")])
def test_merged_export_matches_the_policy_and_disabled_adapter_matches_the_base(tmp_path, architecture, dtype):
    base_directory = tiny_models.save_model(tmp_path / "base", architecture)
    spec = tiny_models.build_spec(model={"dtype": dtype}, trainer=TRAINER)
    policy = load_policy(base_directory, spec)
    trainer = Trainer(policy, spec)
    requests = build_requests(SamplingSpec(maxNewTokens=8), [9, 20])
    trainer.step(reference.build_trajectories(requests, generate_completions(policy, requests)))
    trainer.export_model(base_directory, tmp_path / "merged")
    merged_model = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    base_model = AutoModelForCausalLM.from_pretrained(base_directory)
    tolerance = 1e-3 if dtype == "float32" else 0.2

    completion = generate_completions(policy, requests)[0]
    assert merged_model.dtype == torch.float32
    assert reference.compute_logprob_mismatch(merged_model, requests[0], completion) < tolerance
    assert reference.compute_logprob_mismatch(base_model, requests[0], completion) > tolerance
    with policy.adapter.disable():
        base_completion = generate_completions(policy, requests)[0]
    assert reference.compute_logprob_mismatch(base_model, requests[0], base_completion) < tolerance
    assert {parameter.dtype for parameter in policy.get_base_parameters().values()} == {getattr(torch, dtype)}


def test_unknown_target_module_error_lists_the_available_modules(grpojob):
    stderr = grpojob("run", "--set=trainer.lora.targetModules=[query]", expected_exit_code=2).stderr
    assert "the model has no linear layer named query; choose from down_proj, gate_proj, k_proj" in stderr
