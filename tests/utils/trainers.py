"""Trainers on tiny models, trajectories for them, and the reference gradient."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from grpojob.models.policy import Policy
from grpojob.trainer.trainer import Trainer
from grpojob.types import Distribution, Segment, Span, Trajectory
from tests.utils import reference, tiny_models

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PROMPT = np.arange(10, 30, dtype=np.int32)
_MAX_NEW_TOKENS = 8


def create_trainer(platform=None, **spec_overrides):
    return Trainer(Policy(tiny_models.build_model(), platform=platform), tiny_models.build_spec(**spec_overrides))


def build_on_policy_trajectories(trainer, *completions, error=0.0):
    """Return a trajectory after `PROMPT` for each (length, advantage), with the trainer's logprobs plus `error`."""
    policy = trainer.policy
    hf_model = tiny_models.build_model()
    weights = {
        name: policy.gather_merged_parameter(name, parameter, torch.float32)
        for name, parameter in policy.get_base_parameters().items()
    }
    hf_model.load_state_dict(weights, strict=False)
    trajectories = []
    for index, (length, advantage) in enumerate(completions):
        tokens = np.append(PROMPT, np.full(length, 40 + index, np.int32))
        span = Span(len(PROMPT), np.zeros(length), Distribution(), trainer.version)
        logprobs = reference.compute_segment_logprobs(hf_model, Segment(tokens, [span])).detach().numpy()
        span = replace(span, logprobs=logprobs + np.float32(error))
        trajectories.append(Trajectory([Segment(tokens, [span])], advantage))
    return trajectories


@cache
def get_hf_model(architecture, device="cpu", seed=0):
    return tiny_models.build_model(architecture, seed).to(device)


def create_policy(architecture, device="cpu", seed=0, **options):
    """Return a float32 policy with the weights of `get_hf_model`."""
    return Policy(tiny_models.build_model(architecture, seed).to(device), "float32", **options)


def switch_platform(policy, platform):
    """Give an existing `policy` the budgets and kernels of `platform`, which is faster than creating another."""
    policy.platform = platform
    policy.linear_kernels = platform.install_linear_kernels(policy.model, policy.dtype)
    policy.selective_checkpointing = platform.create_selective_checkpointing(policy.dtype)


def build_random_trajectories(seed, hf_model, temperature, max_turn_length=14):
    """Return groups that share a system prompt, with multi-turn episodes and completions that share prefixes."""
    rng = np.random.default_rng(seed)

    def sample_tokens(max_length):
        return rng.integers(2, 5, rng.integers(1, max_length + 1), np.int32)

    def build_segment(prompt):
        turns = [prompt, sample_tokens(max_turn_length), sample_tokens(3), sample_tokens(max_turn_length)]
        turns = turns[: rng.choice([2, 2, 3, 4])]
        tokens = np.concatenate(turns)
        turn_ends = np.cumsum([len(turn) for turn in turns])
        spans = []
        for start, completion in zip(turn_ends[::2], turns[1::2], strict=False):
            span = Span(int(start), np.zeros(len(completion)), Distribution(temperature), 0)
            with torch.no_grad():
                logprobs = reference.compute_segment_logprobs(hf_model, Segment(tokens, [span]), temperature)
            noisy_logprobs = logprobs.cpu().numpy() + rng.normal(0, 0.5, len(logprobs))
            spans.append(replace(span, logprobs=noisy_logprobs.astype(np.float32)))
        return Segment(tokens, spans)

    system_prompt = sample_tokens(max_turn_length)
    trajectories = []
    for _ in range(rng.integers(1, 4)):
        prompt = np.concatenate([system_prompt, sample_tokens(4)])
        for _ in range(rng.integers(2, 5)):
            segments = [build_segment(prompt) for _ in range(rng.choice([1, 1, 2]))]
            advantage = 0.0 if trajectories and rng.random() < 0.25 else rng.normal()
            trajectories.append(Trajectory(segments, advantage))
    return [*trajectories, replace(trajectories[0], advantage=rng.normal())]


def compute_reference_gradient(hf_model, trajectories, loss, temperature, kl_coef=0.0, reference_model=None):
    """Return the gradient of an on-policy update, from one sequence at a time."""

    def compute_logprobs(model, trajectory):
        return torch.cat(
            [reference.compute_segment_logprobs(model, segment, temperature) for segment in trajectory.segments]
        )

    segments = [segment for trajectory in trajectories for segment in trajectory.segments]
    token_count = sum(len(reference.get_sampled_positions(segment)) for segment in segments)
    for trajectory in trajectories:
        logprobs = compute_logprobs(hf_model, trajectory)
        reported = np.concatenate([reference.get_reported_logprobs(segment) for segment in trajectory.segments])
        importance_weights = (logprobs.detach() - torch.as_tensor(reported).to(logprobs)).exp().clamp(max=2)
        terms = -trajectory.advantage * importance_weights * logprobs
        if kl_coef:
            log_ratio = compute_logprobs(reference_model, trajectory).detach() - logprobs
            terms = terms + kl_coef * (log_ratio.exp() - log_ratio - 1) * (logprobs - logprobs.detach()).exp()
        normalizers = {"grpo": len(terms), "dr_grpo": _MAX_NEW_TOKENS, "dapo": token_count / len(trajectories)}
        (terms.sum() / normalizers[loss] / len(trajectories)).backward()
    return reference.pop_gradient(hf_model)


def compute_tree_gradient(
    policy, trajectories, micro_batch_tokens, reference_policy=None, recompute=False, **algorithm
):
    """Return the trainer's gradient of an on-policy update, and its statistics."""
    spec = tiny_models.build_spec(
        algorithm=algorithm,
        trainer={"microBatchTokens": micro_batch_tokens, "activationCheckpointing": "always" if recompute else "auto"},
        rollout={"sampling": {"maxNewTokens": _MAX_NEW_TOKENS}},
    )
    trainer = Trainer(policy, spec, reference_policy)
    stats = trainer.compute_gradients(trainer.build_step_batch(trajectories))
    return reference.pop_gradient(policy.model), stats
