"""Each loss and its gradient against TRL's `GRPOTrainer`, on the same tokens, after a change of the weights."""

import datasets
import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer

from grpojob.models.policy import Policy
from grpojob.trainer.trainer import Trainer
from grpojob.types import Distribution, Segment, Span, Trajectory
from tests.utils import reference, tiny_models

PROMPT = np.arange(10, 22, dtype=np.int32)
COMPLETION_LENGTHS = (1, 7, 12, 5, 9, 12)
ADVANTAGES = (1.5, -1, 0, 0.3, -0.6, 0.8)
TEMPERATURE = 0.7
MAX_NEW_TOKENS = 12
TRL_GSPO_SETTINGS = {
    "loss_type": "grpo",
    "importance_sampling_level": "sequence",
    "epsilon": 0.03,
    "epsilon_high": 0.04,
}
# The `algorithm` section of a spec, and the equivalent arguments of `GRPOConfig`.
CASES = {
    "dapo": ({}, {}),
    "grpo": ({"loss": "grpo"}, {"loss_type": "grpo"}),
    "dr_grpo": ({"loss": "dr_grpo"}, {"loss_type": "dr_grpo"}),
    "gspo": ({"loss": "gspo", "clipLow": 0.03, "clipHigh": 0.04}, TRL_GSPO_SETTINGS),
    "cispo": ({"loss": "cispo"}, {"loss_type": "cispo", "epsilon_high": 1.28}),
    "dual clip": ({"dualClip": 1.3}, {"delta": 1.3}),
    "kl": ({"klCoef": 0.2}, {}),
    "entropy": ({"entropyCoef": 0.1}, {"entropy_coef": 0.1}),
    "truncated": ({"importanceCap": 1.2}, {}),
    "masked": ({"importanceCap": 1.2, "importance": "mask"}, {}),
}


def build_perturbed_model():
    model = tiny_models.build_model()
    for parameter in model.parameters():
        parameter.data += 0.008 * torch.randn_like(parameter)
    return model


def compute_logprobs(model, segments):
    with torch.no_grad():
        return [reference.compute_segment_logprobs(model, segment, TEMPERATURE) for segment in segments]


def compute_trl_loss_and_gradient(segments, algorithm, settings, output_directory):
    defaults = {
        "loss_type": "dapo",
        "epsilon_high": 0.28,
        "temperature": TEMPERATURE,
        "max_completion_length": MAX_NEW_TOKENS,
    }
    config = GRPOConfig(
        output_directory, use_cpu=True, bf16=False, report_to=[], activation_checkpointing=False, **defaults | settings
    )
    rows = datasets.Dataset.from_list([{"prompt": "unused"}])
    trainer = GRPOTrainer(
        build_perturbed_model(),
        lambda completions, **_: None,
        config,
        rows,
        processing_class=tiny_models.build_tokenizer(),
    )
    # Set after the constructor, which would otherwise load a reference model and start vLLM.
    trainer.beta = algorithm.kl_coef
    trainer.use_vllm = True
    trainer.current_gradient_accumulation_steps = 1
    trainer.vllm_importance_sampling_mode = f"token_{algorithm.importance}"
    trainer.vllm_importance_sampling_clip_max = algorithm.importance_cap

    def pad_rows(rows):
        return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)

    prompts = pad_rows([PROMPT] * len(segments)).long()
    inputs = {
        "prompt_ids": prompts,
        "prompt_mask": torch.ones_like(prompts),
        "completion_ids": pad_rows([segment.tokens[len(PROMPT) :] for segment in segments]).long(),
        "completion_mask": pad_rows([[1] * length for length in COMPLETION_LENGTHS]),
        "advantages": torch.tensor(ADVANTAGES),
        "old_per_token_logps": pad_rows(compute_logprobs(tiny_models.build_model(), segments)),
        "ref_per_token_logps": pad_rows(compute_logprobs(tiny_models.build_model(seed=1), segments)),
        "sampling_per_token_logps": pad_rows(map(reference.get_reported_logprobs, segments)),
        "num_items_in_batch": torch.tensor(sum(COMPLETION_LENGTHS)),
    }
    loss = trainer._compute_loss(trainer.model.train(), inputs)
    loss.backward()
    return loss.item(), reference.pop_gradient(trainer.model)


@pytest.mark.parametrize("name", CASES)
def test_loss_and_gradient_match_trl(name, tmp_path):
    algorithm_settings, trl_settings = CASES[name]
    rng = np.random.default_rng(0)
    segments = []
    for length in COMPLETION_LENGTHS:
        tokens = np.append(PROMPT, rng.integers(2, 258, length, np.int32))
        span = Span(len(PROMPT), np.zeros(length, np.float32), Distribution(TEMPERATURE), 0)
        segments.append(Segment(tokens, [span]))
        noise = rng.normal(0, 0.3 * ("importanceCap" in algorithm_settings), length)
        span.logprobs[:] = compute_logprobs(tiny_models.build_model(), segments[-1:])[0].numpy() + noise
    spec = tiny_models.build_spec(
        algorithm=algorithm_settings,
        trainer={"microBatchTokens": 30},
        rollout={"sampling": {"maxNewTokens": MAX_NEW_TOKENS}},
    )
    trainer = Trainer(
        Policy(tiny_models.build_model()),
        spec,
        Policy(tiny_models.build_model(seed=1)) if "klCoef" in algorithm_settings else None,
    )
    step_batch = trainer.build_step_batch(
        [Trajectory([segment], advantage) for segment, advantage in zip(segments, ADVANTAGES, strict=True)]
    )
    assert trainer.compute_gradients(step_batch).clip_fraction == 0
    trainer.policy.model.zero_grad()
    trainer.policy.model.load_state_dict(build_perturbed_model().state_dict())
    stats = trainer.compute_gradients(step_batch, is_on_policy=False)

    expected_loss, expected_gradient = compute_trl_loss_and_gradient(
        segments, spec.algorithm, trl_settings, str(tmp_path)
    )
    assert 0 < stats.clip_fraction < 0.9
    assert stats.loss == pytest.approx(expected_loss, abs=1e-5)
    assert reference.compute_relative_error(reference.pop_gradient(trainer.policy.model), expected_gradient) < 1e-5
