"""The gradient over prefix trees equals that of one sequence at a time through an unmodified copy of the model."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grpojob.models.attention.blocks import AttentionLimits
from grpojob.platforms.cpu import CpuPlatform
from grpojob.platforms.cuda import CudaPlatform
from grpojob.rollout.engines.sglang_http import SAMPLING_SEMANTICS
from grpojob.types import Distribution, SamplingSemantics, Segment, Span, Trajectory
from grpojob_api.spec.sampling import SamplingSpec
from tests.utils import reference, tiny_models
from tests.utils.fast_paths import create_verified_policy
from tests.utils.reference import compute_relative_error
from tests.utils.trainers import (
    DEVICES,
    build_random_trajectories,
    compute_reference_gradient,
    compute_tree_gradient,
    create_policy,
    get_hf_model,
    switch_platform,
)

get_shared_policy = cache(create_policy)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", tiny_models.PREFIX_SHARING_ARCHITECTURES)
@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**32),
    micro_batch_tokens=st.integers(1, 400),
    block_queries=st.sampled_from([1, 16, 256]),
    chunk_rows=st.sampled_from([3, 1000]),
    recompute=st.booleans(),
    threshold_bytes=st.sampled_from([0, 1 << 30]),
    prefers_onednn=st.booleans(),
    loss=st.sampled_from(["dapo", "grpo", "dr_grpo"]),
    temperature=st.sampled_from([1.0, 0.7]),
)
def test_tree_gradient_matches_reference(
    architecture,
    device,
    seed,
    micro_batch_tokens,
    block_queries,
    chunk_rows,
    recompute,
    threshold_bytes,
    prefers_onednn,
    loss,
    temperature,
):
    hf_model = get_hf_model(architecture, device)
    policy = get_shared_policy(architecture, device)
    assert policy.shares_prefixes
    platform = CudaPlatform()
    if device == "cpu":
        platform = CpuPlatform(prefers_onednn=prefers_onednn, selective_checkpointing_threshold_bytes=threshold_bytes)
    switch_platform(policy, replace(platform, chunk_logit_count=chunk_rows * tiny_models.VOCAB_SIZE))
    policy.attention_limits = AttentionLimits(
        max_merged_queries=block_queries,
        max_masked_queries=max(block_queries, 5),
        max_saved_key_copies=0 if recompute else 1000,
    )
    trajectories = build_random_trajectories(seed, hf_model, temperature)
    actual, _ = compute_tree_gradient(policy, trajectories, micro_batch_tokens, recompute=recompute, loss=loss)
    expected = compute_reference_gradient(hf_model, trajectories, loss, temperature)
    assert compute_relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
@pytest.mark.parametrize("max_saved_key_copies", [0, 1000])
@pytest.mark.parametrize("prefers_onednn", [False, True])
def test_tree_gradient_matches_reference_for_long_branches(architecture, max_saved_key_copies, prefers_onednn):
    hf_model = get_hf_model(architecture)
    policy = create_policy(
        architecture,
        platform=CpuPlatform(prefers_onednn=prefers_onednn, selective_checkpointing_threshold_bytes=0),
        attention_limits=AttentionLimits(max_saved_key_copies=max_saved_key_copies),
    )
    trajectories = [
        trajectory
        for seed in range(3)
        for trajectory in build_random_trajectories(seed, hf_model, 1.0, max_turn_length=160)
    ]
    actual, stats = compute_tree_gradient(policy, trajectories, 4096)
    assert stats.forward_tokens > 512
    assert compute_relative_error(actual, compute_reference_gradient(hf_model, trajectories, "dapo", 1.0)) < 1e-4


@pytest.mark.parametrize("threshold_bytes", [0, 1 << 30])
@pytest.mark.parametrize("architecture", tiny_models.NO_PREFIX_SHARING_ARCHITECTURES)
def test_architecture_without_tree_attention_trains_unshared(architecture, threshold_bytes):
    hf_model = get_hf_model(architecture)
    platform = CpuPlatform(prefers_onednn=True, selective_checkpointing_threshold_bytes=threshold_bytes)
    policy = create_policy(architecture, platform=platform)
    assert not policy.shares_prefixes
    trajectories = build_random_trajectories(2, hf_model, 1.0)
    actual, _ = compute_tree_gradient(policy, trajectories, 4096)
    assert compute_relative_error(actual, compute_reference_gradient(hf_model, trajectories, "dapo", 1.0)) < 1e-4


def test_kl_term_includes_samples_with_zero_advantage():
    hf_model = get_hf_model("llama")
    trajectories = [replace(trajectory, advantage=0.0) for trajectory in build_random_trajectories(3, hf_model, 0.7)]
    reference_policy = create_policy("llama", seed=1)
    actual, stats = compute_tree_gradient(create_policy("llama"), trajectories, 64, reference_policy, klCoef=0.3)
    expected = compute_reference_gradient(hf_model, trajectories, "dapo", 0.7, 0.3, get_hf_model("llama", seed=1))
    assert stats.kl > 0
    assert compute_relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_gradient_is_close_to_float32_gradient(device):
    hf_model = get_hf_model("qwen3", device)
    trajectories = build_random_trajectories(4, hf_model, 1.0)
    policy = create_verified_policy(tiny_models.build_model("qwen3").to(device), "bfloat16")
    actual, _ = compute_tree_gradient(policy, trajectories, 4096)
    expected = compute_reference_gradient(hf_model, trajectories, "dapo", 1.0)
    assert actual.dtype == torch.float32
    assert 1e-4 < compute_relative_error(actual, expected) < 0.1


@pytest.mark.parametrize("sglang", [False, True])
def test_penalty_is_corrected_by_importance_weights_and_truncation_by_renormalization(sglang):
    hf_model = get_hf_model("llama")
    sampling = SamplingSpec(temperature=0.7, topK=20, topP=0.8, repetitionPenalty=1.3)
    distribution = Distribution.from_sampling(sampling, SAMPLING_SEMANTICS if sglang else SamplingSemantics())
    prompt = np.arange(10, 40, dtype=np.int32)
    completion = np.empty(0, np.int32)
    reported_logprobs = []
    for _ in range(12):
        logprobs = reference.compute_sampling_logprobs(hf_model, prompt, [*completion, 0], sampling, sglang=sglang)
        sampler_logprobs = logprobs[-1]
        is_allowed = sampler_logprobs.isfinite()
        if sglang:  # top-k and top-p both apply to the untruncated distribution
            probabilities, ranked_tokens = sampler_logprobs.exp().sort(descending=True)
            is_allowed = torch.zeros_like(is_allowed)
            is_allowed[ranked_tokens[:20][(probabilities.cumsum(0) - probabilities)[:20] < 0.8]] = True
        token = next((repeated for repeated in completion if is_allowed[repeated]), int(is_allowed.nonzero()[0]))
        logits = hf_model(torch.as_tensor(np.append(prompt, completion)).long()[None]).logits[0, -1] / 0.7
        trained, sampled = (
            values.masked_fill(~is_allowed, -torch.inf).log_softmax(-1)[token] for values in (logits, sampler_logprobs)
        )
        (-(trained.detach() - sampled).exp().clamp(max=2) * trained / 12).backward()
        completion = np.append(completion, np.int32(token))
        reported_logprobs.append(sampler_logprobs[token])
    expected = reference.pop_gradient(hf_model)
    span = Span(len(prompt), np.array(reported_logprobs, np.float32), distribution, 0)
    trajectory = Trajectory([Segment(np.append(prompt, completion), [span])], 1.0)
    actual, stats = compute_tree_gradient(create_policy("llama"), [trajectory], 4096)
    assert stats.logprob_mismatch_max < 1e-4
    assert compute_relative_error(actual, expected) < 1e-4


def test_selective_checkpointing_supports_in_place_changes_of_matmul_outputs(monkeypatch):
    monkeypatch.setitem(tiny_models.ARCHITECTURES, "olmo", {"clip_qkv": 1.0})
    hf_model = get_hf_model("olmo")
    policy = create_policy("olmo", platform=CpuPlatform(prefers_onednn=True, selective_checkpointing_threshold_bytes=0))
    trajectories = build_random_trajectories(0, hf_model, 1.0)
    actual, _ = compute_tree_gradient(policy, trajectories, 400)
    assert policy.shares_prefixes
    assert compute_relative_error(actual, compute_reference_gradient(hf_model, trajectories, "dapo", 1.0)) < 1e-4
