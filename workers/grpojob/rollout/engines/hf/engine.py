"""The embedded engine's decode loop. It reads the trainer's own weights, so it needs no weight sync."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from typing import override

import numpy as np
import torch
from torch import Tensor

from grpojob.errors import JobError
from grpojob.models.fast_paths import FastPath
from grpojob.models.policy import Policy
from grpojob.models.sampling import sample_tokens, scale_logits
from grpojob.rollout.engines.hf.cuda_graph import GraphedDecoder
from grpojob.rollout.engines.hf.decoder import Decoder, DecoderConfig, HFCacheDecoder
from grpojob.rollout.engines.hf.kv_cache import MAX_PREFIX_CACHE_BYTES, KVCacheEntry, PrefixCache
from grpojob.rollout.engines.hf.scheduler import EmbeddedEngine, EngineOutputs
from grpojob.rollout.engines.hf.shared_prefix_decoder import SharedPrefixDecoder
from grpojob.rollout.output_processor import Decode, OutputProcessor
from grpojob.rollout.types import Completion, GenerationRequest
from grpojob.types import Distribution, SamplingSemantics
from grpojob_api.enums import StopReason

DEFAULT_MAX_NUM_SEQS = 128


class _Sequence:
    """The decoding state of one request."""

    def __init__(self, request_id: int, request: GenerationRequest, decode: Decode) -> None:
        self.request_id = request_id
        self.request = request
        self.output = OutputProcessor(request, decode)
        self.distribution = Distribution.from_sampling(request.sampling, SamplingSemantics())
        self.rng = np.random.default_rng(request.seed)
        self.cache_entry: KVCacheEntry | None = None
        self.row = 0
        """The decoder row. Sequences share a row while their tokens are identical."""
        self.is_aborted = False
        """Set on the event loop, and read on the executor's thread."""

    def append_token(self, token: int, logprob: float, elapsed_seconds: float) -> StopReason | None:
        """Append a sampled token, and return the stop reason if the sequence has finished."""
        if reason := self.output.append_tokens([token], [logprob]):
            return reason
        if elapsed_seconds > self.request.timeout_seconds:
            return StopReason.TIMEOUT
        return StopReason.ABORTED if self.is_aborted else None


class TransformersEngine(EmbeddedEngine):
    """Generates completions on the trainer's thread, so that the weights never change during a decode batch."""

    _loop: asyncio.AbstractEventLoop

    def __init__(
        self,
        policy: Policy,
        executor: Executor,
        get_weight_version: Callable[[], int],
        decode: Decode,
        max_num_seqs: int = DEFAULT_MAX_NUM_SEQS,
        *,
        max_prefix_cache_bytes: int = MAX_PREFIX_CACHE_BYTES,
        decoder_config: DecoderConfig | None = None,
    ) -> None:
        """Sample from `policy`. `executor` must be the single thread that also trains it."""
        self._policy = policy
        self._executor = executor
        self._get_weight_version = get_weight_version
        self._decode = decode
        self._max_num_seqs = max_num_seqs
        self._max_prefix_cache_bytes = max_prefix_cache_bytes
        self._decoder_config = decoder_config or DecoderConfig()
        self._decode_step_count = 0
        # Only the event loop accesses these.
        self._sequences: dict[int, _Sequence] = {}
        self._early_abort_ids: set[int] = set()
        self._completions: dict[int, Completion] = {}
        self._has_completions = asyncio.Event()
        self.reset_caches()

    def reset_caches(self) -> None:
        """Drop everything that was computed from the weights. Call it on the executor's thread, before they change."""
        self._prefix_cache = PrefixCache(self._max_prefix_cache_bytes)
        self._policy.linear_kernels.release_prepacked_weights()

    @override
    async def generate_batch(self, requests: dict[int, GenerationRequest]) -> None:
        self._loop = asyncio.get_running_loop()
        sequences = [_Sequence(request_id, request, self._decode) for request_id, request in requests.items()]
        for sequence in sequences:
            sequence.is_aborted = sequence.request_id in self._early_abort_ids
        self._early_abort_ids.clear()
        self._sequences = {sequence.request_id: sequence for sequence in sequences}
        # Each decode batch is its own job, so that an asynchronous run's training step can start between two.
        jobs = [self._executor.submit(self._run_decode_batch, batch) for batch in self._split_batch(sequences)]
        try:
            for job in jobs:
                await asyncio.wrap_future(job)
        finally:
            for sequence in sequences:
                sequence.is_aborted = True
                self._sequences.pop(sequence.request_id, None)

    @override
    async def poll_outputs(self, timeout_seconds: float) -> EngineOutputs:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self._has_completions.wait()
        outputs = EngineOutputs(self._completions, self._decode_step_count)
        self._completions = {}
        self._has_completions.clear()
        return outputs

    @override
    async def abort_request(self, request_id: int) -> None:
        if sequence := self._sequences.get(request_id):
            sequence.is_aborted = True
        else:
            self._early_abort_ids.add(request_id)

    def _split_batch(self, sequences: list[_Sequence]) -> Iterator[list[_Sequence]]:
        """Yield decode batches of at most `max_num_seqs` sequences that share a sampling distribution.

        The result does not depend on the order of `sequences`, so a seeded run is bit-identical.
        """

        def get_batch_key(sequence: _Sequence) -> tuple[object, ...]:
            if self._policy.shares_prefixes:
                return (sequence.distribution,)
            request = sequence.request  # `HFCacheDecoder` takes one prompt
            return sequence.distribution, request.prompt.tobytes(), *(request.images.files if request.images else ())

        def get_sort_key(sequence: _Sequence) -> tuple[object, ...]:
            return get_batch_key(sequence), sequence.request.prompt.tobytes(), sequence.request.seed

        for _, compatible in itertools.groupby(sorted(sequences, key=get_sort_key), get_batch_key):
            while batch := list(itertools.islice(compatible, self._max_num_seqs)):
                yield batch

    def _run_decode_batch(self, batch: list[_Sequence]) -> None:
        if all(sequence.is_aborted for sequence in batch):
            self._emit_completions(
                {item.request_id: item.output.build_completion(StopReason.ABORTED) for item in batch}
            )
            return
        policy = self._policy
        # Other models cache tensors that the trainer later reads, and in inference mode autocast has no weight cache.
        use_inference_mode = policy.shares_prefixes and policy.dtype == torch.float32
        with (
            policy.linear_kernels.use_prepacked_weights(),
            torch.inference_mode(use_inference_mode),
            torch.no_grad(),
            policy.autocast(),
        ):
            for sequence in batch:
                sequence.cache_entry = self._prefix_cache.pop_longest_prefix(
                    sequence.request.group, sequence.request.prompt
                )
            cache_misses = [sequence for sequence in batch if not sequence.cache_entry]
            cache_hits = [sequence for sequence in batch if sequence.cache_entry]
            for sequences in filter(None, (cache_misses, cache_hits)):
                self._decode_until_finished(sequences)

    def _decode_until_finished(self, batch: list[_Sequence]) -> None:
        policy = self._policy
        distribution = batch[0].distribution
        start_time = time.monotonic()
        for sequence in batch:
            sequence.output.start_span(distribution.semantics, self._get_weight_version())
        decoder, logits = self._prefill(batch)
        penalty_mask = _build_prompt_token_mask(batch, logits) if distribution.has_penalty else None
        while True:
            rows = policy.to_tensor([sequence.row for sequence in batch])
            uniforms = policy.to_tensor(np.array([sequence.rng.random() for sequence in batch]))
            tokens, logprobs = sample_tokens(
                scale_logits(logits, distribution, penalty_mask), distribution, rows, uniforms
            )
            completions = _append_tokens(batch, tokens, logprobs, time.monotonic() - start_time)
            self._decode_step_count += 1
            if completions:
                self._emit_completions(completions)
                if isinstance(decoder, SharedPrefixDecoder):
                    self._cache_turns(decoder, (sequence for sequence in batch if sequence.request_id in completions))
                batch = [sequence for sequence in batch if sequence.request_id not in completions]
                if not batch:
                    return
            source_rows, next_tokens = _reassign_rows(batch)
            if source_rows != list(range(len(logits))):
                decoder.select_rows(policy.to_tensor(source_rows))
                penalty_mask = None if penalty_mask is None else penalty_mask[source_rows]
            tokens = policy.to_tensor(next_tokens)
            if penalty_mask is not None:
                penalty_mask.scatter_(1, tokens[:, None], True)
            logits = decoder.decode_step(tokens)

    def _prefill(self, batch: list[_Sequence]) -> tuple[Decoder, Tensor]:
        """Assign each sequence a row, and return a decoder with the logits of each row's first token."""
        policy = self._policy
        prompts = [sequence.request.prompt for sequence in batch]
        decoder_class = GraphedDecoder if FastPath.CUDA_GRAPHS in policy.fast_paths else SharedPrefixDecoder
        if cache_entries := [sequence.cache_entry for sequence in batch if sequence.cache_entry]:
            for row, sequence in enumerate(batch):
                sequence.row = row
                sequence.cache_entry = None
            cached_decoder = decoder_class(policy, self._decoder_config)
            return cached_decoder, cached_decoder.prefill_from_cache(prompts, cache_entries)

        row_by_prompt: dict[bytes, int] = {}
        for sequence, prompt in zip(batch, prompts, strict=True):
            sequence.row = row_by_prompt.setdefault(prompt.tobytes(), len(row_by_prompt))
        decoder: Decoder
        if policy.shares_prefixes:
            decoder = decoder_class(policy, self._decoder_config)
        else:
            decoder = HFCacheDecoder(policy, batch[0].request.images)
        logits = decoder.prefill([np.frombuffer(prompt, np.int32).copy() for prompt in row_by_prompt])
        if not isinstance(decoder, GraphedDecoder):
            return decoder, logits

        # Fork every sequence now, because each later fork would change the graph's shape.
        source_rows = policy.to_tensor([sequence.row for sequence in batch])
        decoder.select_rows(source_rows)
        for row, sequence in enumerate(batch):
            sequence.row = row
        return decoder, logits[source_rows]

    def _cache_turns(self, decoder: SharedPrefixDecoder, finished: Iterable[_Sequence]) -> None:
        """Store the keys and values of the finished sequences that may have another turn."""
        for sequence in finished:
            if sequence.request.may_continue:
                # The last sampled token was never an input, so it has no keys or values.
                tokens = np.concatenate([sequence.request.prompt, np.array(sequence.output.tokens[:-1], np.int32)])
                self._prefix_cache.add_entry(sequence.request.group, decoder.build_cache_entry(sequence.row, tokens))

    def _emit_completions(self, completions: dict[int, Completion]) -> None:
        """Pass `completions` from the executor's thread to `poll_outputs`."""

        def store_completions() -> None:
            self._completions |= completions
            self._has_completions.set()

        with suppress(RuntimeError):  # an aborted batch can outlive the event loop
            self._loop.call_soon_threadsafe(store_completions)


def _append_tokens(
    batch: list[_Sequence], tokens: Tensor, logprobs: Tensor, elapsed_seconds: float
) -> dict[int, Completion]:
    """Append one token to each sequence, and return the completions of those that finished, by request id."""
    if not logprobs.isfinite().all():
        raise JobError(
            "the model's logits are not finite: its weights have diverged or are corrupt. "
            "Check the files of model.name, or lower trainer.learningRate"
        )
    completions = {}
    for sequence, token, logprob in zip(batch, tokens.tolist(), logprobs.tolist(), strict=True):
        if reason := sequence.append_token(token, logprob, elapsed_seconds):
            completions[sequence.request_id] = sequence.output.build_completion(reason)
    return completions


def _build_prompt_token_mask(batch: list[_Sequence], logits: Tensor) -> Tensor:
    """Return a boolean tensor, shaped like `logits`, of the tokens that occur in each row's prompt."""
    mask = np.zeros(logits.shape, bool)
    for sequence in batch:
        mask[sequence.row, sequence.request.prompt] = True
    return torch.from_numpy(mask).to(logits.device)


def _reassign_rows(batch: list[_Sequence]) -> tuple[list[int], list[int]]:
    """Give each distinct pair of row and last token a row. Return each new row's source row and token.

    A pair stays in its source row where possible, which minimizes copies of the KV cache.
    """
    branches = dict.fromkeys((sequence.row, sequence.output.tokens[-1]) for sequence in batch)
    unmoved = {row: (row, token) for row, token in branches if row < len(branches)}
    moved = (branch for branch in branches if unmoved.get(branch[0]) != branch)
    row_by_branch = {unmoved.get(row) or next(moved): row for row in range(len(branches))}
    for sequence in batch:
        sequence.row = row_by_branch[sequence.row, sequence.output.tokens[-1]]
    return [source_row for source_row, _ in row_by_branch], [token for _, token in row_by_branch]
