"""Accumulates the tokens of one request and applies its stop conditions."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from grpojob.rollout.repetition import count_repetition_free_tokens, ends_in_repetition
from grpojob.rollout.types import Completion, GenerationRequest
from grpojob.types import Distribution, SamplingSemantics, Span
from grpojob_api.enums import StopReason

type Decode = Callable[[list[int]], str]
type _Stop = tuple[int, StopReason]
"""A completion length at which a stop condition holds, and its reason."""

_REPETITION_CHECK_INTERVAL = 16  # tokens


class OutputProcessor:
    """Builds one completion across retries and weight updates.

    All engines use it, so a completion ends at the same token however its tokens are divided into deltas.
    """

    def __init__(self, request: GenerationRequest, decode: Decode) -> None:
        self.request = request
        self.tokens = array("i")
        self.remaining_seconds = request.timeout_seconds
        self._decode = decode
        self._logprobs = array("f")
        self._token_text = ""
        """One character per token, for the repetition search."""
        self._next_repetition_check = _REPETITION_CHECK_INTERVAL
        self._span_starts: list[tuple[int, Distribution, int]] = []
        """The token offset, the distribution and the weight version of each span."""

    def start_span(self, semantics: SamplingSemantics, weight_version: int) -> GenerationRequest:
        """Record how the following tokens are sampled, and return the request for the rest of the completion."""
        request = self.request
        token_count = len(self.tokens)
        self._span_starts.append((token_count, Distribution.from_sampling(request.sampling, semantics), weight_version))
        if not token_count:
            return request
        remaining_tokens = request.sampling.max_new_tokens - token_count
        return replace(
            request,
            prompt=np.concatenate([request.prompt, np.array(self.tokens, np.int32)]),
            sampling=request.sampling.model_copy(update={"max_new_tokens": remaining_tokens}),
            seed=derive_seed(request.seed, token_count),
        )

    def append_tokens(self, tokens: Sequence[int], logprobs: Sequence[float]) -> StopReason | None:
        """Append `tokens`. If one meets a stop condition, discard those after it and return the stop reason."""
        previous_length = len(self.tokens)
        self.tokens.extend(tokens)
        self._logprobs.extend(logprobs)
        self._token_text += str(self.tokens[previous_length:], "utf-32-le", "surrogatepass")
        if not tokens or not (stops := self._find_sampling_stops(previous_length) + self._find_repetition_stops()):
            return None
        length, stop_reason = min(stops, key=lambda stop: stop[0])
        del self.tokens[length:]
        del self._logprobs[length:]
        return stop_reason

    def build_completion(self, stop_reason: StopReason, error: str | None = None) -> Completion:
        """Return the accumulated tokens, with one span for each `start_span` that tokens followed."""
        span_ends = [start for start, _, _ in self._span_starts[1:]] + [len(self.tokens)]
        spans = [
            Span(
                start=len(self.request.prompt) + start,
                logprobs=np.array(self._logprobs[start:end], np.float32),
                distribution=distribution,
                version=weight_version,
            )
            for (start, distribution, weight_version), end in zip(self._span_starts, span_ends, strict=False)
            if start < end
        ]
        return Completion(tokens=np.array(self.tokens, np.int32), spans=spans, stop_reason=stop_reason, error=error)

    def _find_sampling_stops(self, previous_length: int) -> list[_Stop]:
        """Check the stop tokens, the stop strings and `max_new_tokens`."""
        stops = []
        length = len(self.tokens)
        sampling = self.request.sampling
        if self.tokens[-1] in self.request.stop_ids:
            stops.append((length, StopReason.EOS))
        if sampling.stop and self._has_stop_string(previous_length, length):
            ends = range(previous_length + 1, length + 1)
            first_end = next(end for end in ends if self._has_stop_string(previous_length, end))
            stops.append((first_end, StopReason.STOP_STRING))
        if length >= sampling.max_new_tokens:
            # A truncated completion is already unsuccessful, so a shorter repetition is sufficient evidence.
            min_tokens = min(self.request.repetition_detection.min_tokens, max(length // 2, _REPETITION_CHECK_INTERVAL))
            is_repetition = self._has_repetition(length, min_tokens)
            stops.append((length, StopReason.REPETITION if is_repetition else StopReason.LENGTH))
        return stops

    def _find_repetition_stops(self) -> list[_Stop]:
        """Check for a repetition at each multiple of `_REPETITION_CHECK_INTERVAL` at which one is possible."""
        settings = self.request.repetition_detection
        while settings.enabled and (end := self._next_repetition_check) <= len(self.tokens):
            free_count = count_repetition_free_tokens(self._token_text[:end], settings.min_tokens, settings.min_repeats)
            if not free_count and self._has_repetition(end, settings.min_tokens):
                return [(end, StopReason.REPETITION)]
            self._next_repetition_check += (free_count // _REPETITION_CHECK_INTERVAL + 1) * _REPETITION_CHECK_INTERVAL
        return []

    def _has_repetition(self, end: int, min_tokens: int) -> bool:
        settings = self.request.repetition_detection
        return settings.enabled and ends_in_repetition(self._token_text[:end], min_tokens, settings.min_repeats)

    def _has_stop_string(self, start: int, end: int) -> bool:
        """Return whether a stop string occurs in `tokens[start:end]`, or overlaps its beginning."""
        stop_strings = self.request.sampling.stop
        overlap_tokens = max(len(string.encode()) for string in stop_strings)  # a token has at least one byte
        text = self._decode(self.tokens[max(start - overlap_tokens, 0) : end].tolist())
        return any(string in text for string in stop_strings)


def derive_seed(seed: int, *spawn_key: int) -> int:
    """Return a seed that is statistically independent for each `spawn_key`, and fits vLLM's signed 64-bit range."""
    return int(np.random.SeedSequence(seed, spawn_key=spawn_key).generate_state(1, np.uint64)[0] >> 1)
