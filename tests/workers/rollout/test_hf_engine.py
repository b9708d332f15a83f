"""The transformers engine, through its scheduler, against the unmodified transformers model."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grpojob.errors import JobError
from grpojob.models.policy import Policy
from grpojob.models.sampling import sample_tokens
from grpojob.platforms.cpu import CpuPlatform
from grpojob.platforms.registry import get_platform
from grpojob.rollout.engines.hf.kv_cache import KVCacheEntry, PrefixCache, PromptKV
from grpojob.trainer.trainer import Trainer
from grpojob.types import Distribution
from grpojob_api.enums import StopReason
from grpojob_api.spec.sampling import EvalSamplingSpec, RepetitionDetectionSpec, SamplingSpec
from tests.utils import reference, tiny_models
from tests.utils.fast_paths import create_verified_policy
from tests.utils.hf_engine import (
    SMALL_GRAPH_CONFIG,
    STOP_IDS,
    build_requests,
    compute_max_mismatch,
    create_scheduler,
    generate_completions,
    record_input_shapes,
    start_engine,
)

SAMPLING_SETTINGS = [
    {},
    {"temperature": 0.7},
    {"topK": 3},
    {"topP": 0.8},
    {"temperature": 0.7, "topK": 40, "topP": 0.9, "repetitionPenalty": 1.3},
]


def build_endless_request():
    (request,) = build_requests(SamplingSpec(maxNewTokens=100_000), [5], 1)
    return replace(request, stop_ids=frozenset())


@pytest.fixture(params=["cpu", "cpu-graphed", pytest.param("cuda", marks=pytest.mark.gpu)])
def platform(request):
    """Return a platform. `cpu-graphed` runs `GraphedDecoder` on a CPU, without capturing graphs."""
    return CpuPlatform(supports_graph_capture=True) if request.param == "cpu-graphed" else get_platform(request.param)


@pytest.mark.parametrize("architecture", tiny_models.ARCHITECTURES)
@pytest.mark.parametrize("settings", [SAMPLING_SETTINGS[0], SAMPLING_SETTINGS[-1]])
def test_logprobs_match_reference_model(architecture, settings, platform):
    requests = build_requests(SamplingSpec(maxNewTokens=40, **settings))
    policy = create_verified_policy(
        tiny_models.build_model(architecture).to(platform.device), "float32", platform=platform
    )
    completions = generate_completions(policy, requests)
    assert compute_max_mismatch(tiny_models.build_model(architecture).to(platform.device), requests, completions) < 1e-3
    for completion in completions:
        is_stop_token = [token in STOP_IDS for token in completion.tokens]
        assert not any(is_stop_token[:-1])
        assert completion.stop_reason == ("eos" if is_stop_token[-1] else "length")
        assert is_stop_token[-1] or len(completion.tokens) == 40


def test_finished_row_does_not_exceed_max_position_embeddings(platform):
    model, reference_model = (
        tiny_models.build_model("gpt2", max_position_embeddings=160).to(platform.device) for _ in range(2)
    )
    requests = [
        replace(request, stop_ids=frozenset(), sampling=SamplingSpec(maxNewTokens=160 - len(request.prompt)))
        for request in build_requests(SamplingSpec(), prompt_lengths=(150, 100, 101), group_size=1)
    ]
    completions = generate_completions(create_verified_policy(model, "float32", platform=platform), requests)
    assert compute_max_mismatch(reference_model, requests, completions) < 1e-3


def test_large_attention_scores_are_not_rounded_to_bfloat16(platform):
    """A bias that all keys share adds the same large offset to every score, as in Qwen2.5."""
    model = tiny_models.build_model("gpt2", num_hidden_layers=1).to(platform.device)
    qkv_projection = model.transformer.h[0].attn.c_attn
    qkv_projection.weight.data[:, 64:128:32] = 0
    qkv_projection.bias.data[64:128:32] = 1024
    requests = build_requests(SamplingSpec(maxNewTokens=20))
    trainer = Trainer(create_verified_policy(model, "bfloat16", platform=platform), tiny_models.build_spec())
    completions = generate_completions(trainer.policy, requests)
    assert trainer.step(reference.build_trajectories(requests, completions)).logprob_mismatch_mean < 0.02


@pytest.mark.parametrize("settings", SAMPLING_SETTINGS)
def test_engine_and_trainer_logprobs_match_before_and_after_updates(settings):
    spec = tiny_models.build_spec(rollout={"sampling": {"maxNewTokens": 24} | settings}, trainer={"learningRate": 1e-2})
    trainer = Trainer(Policy(tiny_models.build_model()), spec)
    for step in range(3):
        requests = build_requests(spec.rollout.sampling, seed=100 * step)
        completions = generate_completions(trainer.policy, requests, trainer.version)
        stats = trainer.step(reference.build_trajectories(requests, completions))
        assert stats.trained_tokens == sum(len(completion.tokens) for completion in completions)
        assert stats.logprob_mismatch_max < 1e-3
    assert reference.compute_logprob_mismatch(tiny_models.build_model(), requests[0], completions[0]) > 0.1


def test_repetition_stops_a_completion_within_a_tenth_of_max_new_tokens():
    model = tiny_models.build_model(initializer_range=0.02, max_position_embeddings=8192)
    (request,) = build_requests(EvalSamplingSpec(maxNewTokens=4096), [20], 1)
    request = replace(request, repetition_detection=RepetitionDetectionSpec())
    (completion,) = generate_completions(Policy(model), [request])
    assert completion.stop_reason == "repetition" and len(completion.tokens) <= 4096 / 10
    assert (
        reference.compute_logprob_mismatch(tiny_models.build_model(initializer_range=0.02), request, completion) < 1e-3
    )


def test_token_frequencies_match_the_sampling_distribution():
    sampling = SamplingSpec(maxNewTokens=1, temperature=0.7, topK=6)
    requests = build_requests(sampling, prompt_lengths=[5], group_size=4000)
    completions = generate_completions(Policy(tiny_models.build_model()), requests, max_num_seqs=1000)
    tokens = [completion.tokens[0] for completion in completions]
    (expected,) = (
        reference.compute_sampling_logprobs(tiny_models.build_model(), requests[0].prompt, [0], sampling).exp().numpy()
    )
    frequencies = np.bincount(tokens, minlength=tiny_models.VOCAB_SIZE) / len(tokens)
    assert (np.abs(frequencies - expected) <= 4 * np.sqrt(expected * (1 - expected) / len(tokens))).all()


def test_temperature_zero_is_greedy():
    model = tiny_models.build_model()
    requests = build_requests(EvalSamplingSpec(maxNewTokens=10), group_size=1)
    completions = generate_completions(Policy(tiny_models.build_model()), requests)
    for request, completion in zip(requests, completions, strict=True):
        expected = reference.compute_sampling_logprobs(
            model, request.prompt, completion.tokens, request.sampling
        ).argmax(-1)
        assert completion.tokens.tolist() == expected.tolist()


def test_completion_depends_on_its_seed_and_not_on_its_batch():
    policy = Policy(tiny_models.build_model())
    requests = build_requests(SamplingSpec(maxNewTokens=30))
    expected = [tuple(completion.tokens) for completion in generate_completions(policy, requests)]
    reversed_completions = generate_completions(policy, requests[::-1], max_num_seqs=2)
    assert [tuple(completion.tokens) for completion in reversed_completions[::-1]] == expected
    assert len(set(expected)) == len(requests)


@pytest.mark.parametrize("temperature", [1.0, 0.1])
def test_each_prefix_is_computed_once_and_finished_rows_are_removed(temperature):
    policy = Policy(tiny_models.build_model())
    requests = build_requests(SamplingSpec(maxNewTokens=40, temperature=temperature), group_size=6)
    shapes = record_input_shapes(policy)
    completions = generate_completions(policy, requests)
    assert shapes[0] == (1, 149 + 4)

    def count_distinct_prefixes(length):
        pairs = zip(requests, completions, strict=True)
        running = ((request, completion) for request, completion in pairs if len(completion.tokens) > length)
        return len({(len(request.prompt), *completion.tokens[:length]) for request, completion in running})

    max_length = max(len(completion.tokens) for completion in completions)
    expected_row_counts = list(map(count_distinct_prefixes, range(1, max_length)))
    assert [row_count for row_count, _ in shapes[1:]] == expected_row_counts and len(set(expected_row_counts)) > 3
    assert compute_max_mismatch(tiny_models.build_model(), requests, completions) < 1e-2


@given(st.integers(0, 2**32), st.sampled_from([3, 256, 700]))
def test_sampling_inverts_the_cdf_and_never_returns_a_zero_probability_token(seed, vocab_size):
    rng = np.random.default_rng(seed)
    logits = torch.tensor(rng.normal(0, 3, (2, vocab_size)), dtype=torch.float32)
    logits[:, rng.permutation(vocab_size)[: rng.integers(vocab_size)]] = -torch.inf
    rows = torch.tensor(rng.integers(2, size=9))
    uniforms = torch.tensor([0, 1 - 2**-53, *rng.random(7)])
    tokens, logprobs = sample_tokens(logits, Distribution(), rows, uniforms)
    distributions = logits.double().softmax(-1)
    cdf = distributions.cumsum(-1)[rows, tokens]
    probabilities = distributions[rows, tokens]
    assert ((cdf - probabilities - 1e-6 <= uniforms) & (uniforms <= cdf + 1e-6) & (probabilities > 0)).all()
    assert torch.allclose(logprobs.double(), probabilities.log(), atol=1e-4)


def test_prefix_cache_stays_within_max_bytes_when_entries_share_a_prompt():
    cache = PrefixCache(max_bytes=1000)
    tokens = np.arange(3, dtype=np.int32)
    for group in range(20):
        prompt = PromptKV(1, {0: [torch.zeros(100)]})
        for _ in range(2):
            cache.add_entry(group, KVCacheEntry(tokens[:2], prompt, {0: [torch.zeros(1)]}))
        assert cache.pop_longest_prefix(group, tokens)
    assert [group for group in range(20) if cache.pop_longest_prefix(group, tokens)] == [18, 19]


def test_timed_out_request_returns_its_partial_completion():
    request = replace(build_endless_request(), sampling=SamplingSpec(maxNewTokens=20))
    requests = [request, replace(request, seed=1, timeout_seconds=1e-9)]
    full, partial = generate_completions(Policy(tiny_models.build_model()), requests)
    assert (full.stop_reason, len(full.tokens)) == (StopReason.LENGTH, 20)
    assert (partial.stop_reason, len(partial.tokens), len(reference.get_reported_logprobs(partial))) == (
        StopReason.TIMEOUT,
        1,
        1,
    )


@pytest.mark.parametrize("cancelled_call", ["request", "batch"])
def test_cancellation_stops_decoding_within_one_step(cancelled_call):
    policy = Policy(tiny_models.build_model())
    shapes = record_input_shapes(policy)
    request = build_endless_request()

    async def cancel_while_decoding(engine):
        is_batch = cancelled_call == "batch"
        call = engine.generate_batch({0: request}) if is_batch else create_scheduler(engine).generate(request)
        task = asyncio.create_task(call)
        while len(shapes) < 5:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])
        return len(shapes)

    with start_engine(policy) as engine:
        forward_count_at_cancellation = asyncio.run(cancel_while_decoding(engine))
    assert len(shapes) <= forward_count_at_cancellation + 1


def test_short_completion_returns_while_its_batch_runs_and_later_batches_follow_a_cancellation():
    endless_request = build_endless_request()
    short_request = replace(endless_request, sampling=SamplingSpec(maxNewTokens=3))

    async def generate_twice(scheduler):
        endless_task = asyncio.create_task(scheduler.generate(endless_request))
        first = await scheduler.generate(short_request)
        assert not endless_task.done()
        endless_task.cancel()
        return first, await scheduler.generate(short_request)

    with start_engine(Policy(tiny_models.build_model())) as engine:
        first, second = asyncio.run(generate_twice(create_scheduler(engine)))
    assert len(first.tokens) == 3 and first.tokens.tolist() == second.tokens.tolist()


def test_abort_that_arrives_before_its_batch_prevents_the_prefill():
    policy = Policy(tiny_models.build_model())
    shapes = record_input_shapes(policy)

    async def abort_then_generate(engine):
        await engine.abort_request(7)
        await engine.generate_batch({7: build_endless_request()})
        return await engine.poll_outputs(timeout_seconds=10)

    with start_engine(policy) as engine:
        outputs = asyncio.run(abort_then_generate(engine))
    assert outputs.completions[7].stop_reason is StopReason.ABORTED
    assert not shapes


def test_non_finite_logits_fail_the_batch():
    policy = Policy(tiny_models.build_model())
    policy.model.model.norm.weight.data.fill_(np.nan)
    with pytest.raises(JobError, match="not finite"):
        generate_completions(policy, build_requests(SamplingSpec()))


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("evicts", [False, True], ids=["cached", "partly-evicted"])
def test_later_turn_prefills_only_new_tokens_and_matches_reference_model(architecture, platform, evicts):
    policy = create_verified_policy(
        tiny_models.build_model(architecture).to(platform.device), "float32", platform=platform
    )
    reference_model = tiny_models.build_model(architecture).to(platform.device)
    shapes = record_input_shapes(policy)

    async def run_turns(scheduler):
        first_requests = enumerate(build_requests(SamplingSpec(maxNewTokens=40)))
        requests = [replace(request, may_continue=True, group=index % 4) for index, request in first_requests]
        # Request i adds i tool tokens to its last sampled token, which is not cached.
        new_token_count = sum(range(len(requests) + 1))
        for turn in range(3):
            shapes.clear()
            completions = await asyncio.gather(*map(scheduler.generate, requests))
            assert compute_max_mismatch(reference_model, requests, completions) < 1e-3
            prefill_token_count = sum(token_count for _, token_count in shapes if token_count > 1)
            assert turn == 0 or (prefill_token_count > new_token_count) == evicts
            tool_outputs = (np.arange(20, 20 + index, dtype=np.int32) for index in range(len(requests)))
            requests = [
                replace(
                    request, prompt=np.concatenate([request.prompt, completion.tokens, output]), seed=request.seed + 99
                )
                for request, completion, output in zip(requests, completions, tool_outputs, strict=True)
            ]

    config = replace(SMALL_GRAPH_CONFIG, max_prefill_tokens=40)
    with start_engine(policy, decoder_config=config, max_prefix_cache_bytes=200_000 if evicts else 1 << 30) as engine:
        asyncio.run(run_turns(create_scheduler(engine)))
