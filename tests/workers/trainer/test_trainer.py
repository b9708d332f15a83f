"""The optimizer step, and saving, restoring and exporting its state, on one rank."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from grpojob.checkpoint.metadata import write_metadata
from grpojob.errors import JobError, UserError
from grpojob.models.loader import load_policy
from grpojob.models.policy import Policy
from grpojob.platforms.cpu import CpuPlatform
from grpojob.trainer.trainer import Trainer
from tests.utils import reference, tiny_models
from tests.utils.trainers import PROMPT, build_on_policy_trajectories, create_trainer


def run_step(trainer, *completions, **options):
    return trainer.step(build_on_policy_trajectories(trainer, *completions, **options))


def get_weight_vector(trainer):
    return torch.nn.utils.parameters_to_vector(trainer.policy.model.parameters()).detach()


def save_checkpoint(trainer, directory):
    directory.mkdir()
    trainer.save_checkpoint(directory)
    write_metadata(directory, {"step": trainer.version, "ranks": 1})


def record_token_counts(module, dimension):
    """Return a list that receives the size of `dimension` of each input of `module`."""
    token_counts = []
    module.register_forward_hook(lambda _, inputs, __: token_counts.append(inputs[0].shape[dimension]))
    return token_counts


@pytest.mark.parametrize("micro_batch_tokens", [1, 4096])
def test_loss_is_the_mean_over_all_tokens_of_the_step(micro_batch_tokens):
    trainer = create_trainer(trainer={"microBatchTokens": micro_batch_tokens})
    assert run_step(trainer, (1, 1.0), (7, -1.0)).loss == pytest.approx(0.75, abs=1e-5)


def test_forward_pass_computes_the_prompt_once_and_skips_samples_with_zero_advantage():
    trainer = create_trainer(CpuPlatform(chunk_logit_count=4 * tiny_models.VOCAB_SIZE))
    decoder_token_counts = record_token_counts(trainer.policy.model.get_input_embeddings(), -1)
    head_token_counts = record_token_counts(trainer.policy.model.get_output_embeddings(), -2)
    stats = run_step(trainer, (4, 1.0), (6, -1.0), (10, 0.0))
    assert decoder_token_counts == [len(PROMPT) + 3 + 5]
    assert head_token_counts == [4, 4, 1]
    assert stats.loss == pytest.approx((6 - 4) / 20, abs=1e-5)


def test_step_with_only_zero_advantages_does_not_change_the_weights():
    trainer = create_trainer()
    run_step(trainer, (3, 1.0), (3, -1.0))
    initial_weights = get_weight_vector(trainer)
    run_step(trainer, (3, 0.0), (3, 0.0))
    assert torch.equal(get_weight_vector(trainer), initial_weights)
    assert trainer.version == 2


def test_update_with_non_finite_gradient_is_skipped_and_counted():
    trainer = create_trainer()
    initial_weights = get_weight_vector(trainer)
    assert run_step(trainer, (3, float("inf")), (3, -1.0)).skipped_updates == 1
    assert torch.equal(get_weight_vector(trainer), initial_weights)
    assert run_step(trainer, (3, 1.0), (3, -1.0)).skipped_updates == 0
    weights = get_weight_vector(trainer)
    assert weights.isfinite().all() and not torch.equal(weights, initial_weights)


def test_weight_change_is_proportional_to_updates_per_batch():
    def measure_weight_change(update_count):
        trainer = create_trainer(algorithm={"updatesPerBatch": update_count}, trainer={"learningRate": 1e-5})
        initial_weights = get_weight_vector(trainer)
        run_step(trainer, (3, 1.0), (3, -1.0))
        return (get_weight_vector(trainer) - initial_weights).norm()

    assert measure_weight_change(3) / measure_weight_change(1) == pytest.approx(3, rel=0.1)


def test_samples_from_another_model_or_a_stale_version_are_rejected():
    trainer = create_trainer()
    initial_weights = get_weight_vector(trainer)
    with pytest.raises(JobError, match="not running the same model"):
        run_step(trainer, (3, 1.0), error=-2)
    assert torch.equal(get_weight_vector(trainer), initial_weights)
    stale_trajectories = build_on_policy_trajectories(trainer, (3, 1.0))
    trainer.version += 1
    with pytest.raises(JobError, match="step 2 received tokens from weight version 0; expected a version from 1 to 1"):
        trainer.step(stale_trajectories)


@pytest.mark.parametrize(("failing_update", "expected_step"), [(0, 0), (1, None)])
def test_finished_step_is_unknown_only_after_a_partial_update(monkeypatch, failing_update, expected_step):
    trainer = create_trainer(algorithm={"updatesPerBatch": 2})
    compute_gradients = trainer.compute_gradients

    def run_out_of_memory(batch, is_on_policy):
        if is_on_policy == (failing_update == 0):
            raise torch.OutOfMemoryError
        return compute_gradients(batch, is_on_policy=is_on_policy)

    monkeypatch.setattr(trainer, "compute_gradients", run_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        run_step(trainer, (3, 1.0), (3, -1.0))
    assert trainer.get_finished_step() == expected_step


def test_master_weights_preserve_small_updates_to_a_bfloat16_checkpoint(tmp_path):
    tiny_models.build_model().bfloat16().save_pretrained(tmp_path)
    spec = tiny_models.build_spec(model={"dtype": "bfloat16"}, trainer={"learningRate": 1e-6})
    trainer = Trainer(load_policy(tmp_path, spec), spec)
    initial_weights = get_weight_vector(trainer)
    run_step(trainer, (5, 1.0), (5, -1.0))
    assert (get_weight_vector(trainer) != initial_weights).float().mean() > 0.95
    assert {tensor.dtype for state in trainer.optimizer.state.values() for tensor in state.values()} == {torch.float32}


def test_restored_trainer_continues_bit_identically(tmp_path):
    original = create_trainer()
    restored = create_trainer()
    run_step(original, (3, 1.0), (5, -1.0))
    save_checkpoint(original, tmp_path / "saved")
    restored.load_checkpoint(tmp_path / "saved")
    for trainer in (original, restored):
        run_step(trainer, (4, -1.0), (2, 1.0))
    assert torch.equal(get_weight_vector(original), get_weight_vector(restored))
    assert restored.version == 2


def test_restore_accepts_missing_optimizer_state_and_rejects_a_missing_parameter(tmp_path):
    def create_with_extra_parameters(*names):
        model = tiny_models.build_model()
        for name in names:
            model.register_parameter(name, torch.nn.Parameter(torch.tensor([3.0])))
        return Trainer(Policy(model), tiny_models.build_spec())

    original = create_with_extra_parameters("unused")
    restored = create_with_extra_parameters("unused")
    run_step(original, (3, 1.0), (5, -1.0))
    save_checkpoint(original, tmp_path / "saved")
    restored.load_checkpoint(tmp_path / "saved")
    assert restored.policy.model.unused not in restored.optimizer.state
    torch.testing.assert_close(restored.optimizer.state_dict()["state"], original.optimizer.state_dict()["state"])
    with pytest.raises(UserError, match=r"is damaged: .*new"):
        create_with_extra_parameters("unused", "new").load_checkpoint(tmp_path / "saved")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("weights.safetensors", "truncated", "is damaged"),
        ("checkpoint.json", json.dumps({"format": 99}), "newer grpojob"),
    ],
)
def test_unreadable_checkpoint_error_states_the_cause(tmp_path, name, content, message):
    save_checkpoint(create_trainer(), tmp_path / "saved")
    (tmp_path / "saved" / name).write_text(content)
    with pytest.raises(UserError, match=message):
        create_trainer().load_checkpoint(tmp_path / "saved")


def test_export_loads_in_transformers_with_tied_weights(tmp_path, tiny_llama):
    trainer = create_trainer()
    run_step(trainer, (3, 1.0), (5, -1.0))
    trainer.export_model(tiny_llama, tmp_path / "model")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert exported.lm_head.weight is exported.get_input_embeddings().weight
    (trajectory,) = build_on_policy_trajectories(trainer, (4, 1.0))
    (segment,) = trajectory.segments
    expected = reference.get_reported_logprobs(segment).tolist()
    assert reference.compute_segment_logprobs(exported, segment).tolist() == pytest.approx(expected)
