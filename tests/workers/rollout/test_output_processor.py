"""Stop conditions and repetition detection."""

import itertools
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpojob.rollout.output_processor import OutputProcessor
from grpojob.rollout.repetition import count_repetition_free_tokens, ends_in_repetition
from grpojob.rollout.types import GenerationRequest
from grpojob.types import SamplingSemantics
from grpojob_api.spec.sampling import RepetitionDetectionSpec, SamplingSpec
from tests.utils import tiny_models

EOS_CHARACTER = "\x00"
NON_REPETITIVE_TEXTS = {
    "table": "| n | square | note |\n|---|---|---|\n" + "".join(f"| {n} | {n * n} | none |\n" for n in range(200)),
    "zeros": "| 0 | 0 | 0 | 0 | 0 | 0 | 0 | 0 |\n" * 8,
    "grid": json.dumps([[0] * 9] * 9),
    "googol": "1" + "0" * 100,
    "seventh": "0." + "142857" * 40,
    "power": str(7**3000),
    "rule": "Title\n" + "=" * 120,
    "code": (tiny_models.REPOSITORY_ROOT / "workers/grpojob/models/attention/interface.py").read_text(),
    "cases": "".join(f"    assert f({n}) == g({n})\n" for n in range(100)),
}


def find_stop(text, delta_size=1, detection=None, **sampling_fields):
    """Return the stop reason and the length of a completion that has one token for each character of `text`."""
    sampling = SamplingSpec(**{"maxNewTokens": 4096} | sampling_fields)
    request = GenerationRequest(
        prompt=np.array([1], np.int32),
        sampling=sampling,
        stop_ids=frozenset([ord(EOS_CHARACTER)]),
        seed=0,
        timeout_seconds=60,
        repetition_detection=RepetitionDetectionSpec(**detection or {}),
    )
    output = OutputProcessor(request, lambda tokens: "".join(map(chr, tokens)))
    output.start_span(SamplingSemantics(), 0)
    tokens = map(ord, itertools.islice(text, sampling.max_new_tokens))
    while delta := list(itertools.islice(tokens, delta_size)):
        if stop_reason := output.append_tokens(delta, [0.0] * len(delta)):
            completion = output.build_completion(stop_reason)
            assert completion.spans[0].stop == 1 + len(completion.tokens)
            return stop_reason, len(completion.tokens)
    raise AssertionError("the text ended before a stop condition was met")


def repeat_text(unit, prefix=""):
    return itertools.chain(prefix, itertools.cycle(unit))


@pytest.mark.parametrize(
    "unit", ["!", "#### 42\n", "Wait, let me check that again. The answer could be something else. "]
)
def test_repetition_stops_within_a_tenth_of_max_new_tokens(unit):
    stop_reason, length = find_stop(repeat_text(unit, "First, add the numbers. "))
    assert stop_reason == "repetition"
    assert length <= 4096 / 10


def test_long_period_that_contains_a_short_period_is_detected():
    assert find_stop(repeat_text("Here is a row: " + "-" * 300 + " and more. "))[0] == "repetition"


def test_completion_truncated_during_a_repetition_has_the_repetition_reason():
    assert find_stop(repeat_text("#### 42 "), maxNewTokens=64) == ("repetition", 64)
    assert find_stop(NON_REPETITIVE_TEXTS["power"], maxNewTokens=64) == ("length", 64)
    assert find_stop(repeat_text("#### 42 "), detection={"enabled": False}) == ("length", 4096)


@pytest.mark.parametrize("name", NON_REPETITIVE_TEXTS)
def test_structured_text_is_not_a_repetition(name):
    """One token per character is the worst case, since a real token has at least one."""
    assert find_stop(NON_REPETITIVE_TEXTS[name] + EOS_CHARACTER, maxNewTokens=10_000)[0] == "eos"


@given(st.text("ab", max_size=12), st.text("ab", min_size=1, max_size=9), st.integers(0, 60), st.integers(2, 5))
def test_search_matches_the_brute_force_definition(prefix, unit, length, min_repeats):
    text = prefix + (unit * 60)[:length]
    candidates = ((period, max(16, period * min_repeats)) for period in range(1, len(text)))
    expected = any(
        span <= len(text) and all(text[-i] == text[-i - period] for i in range(1, span - period + 1))
        for period, span in candidates
    )
    assert ends_in_repetition(text, 16, min_repeats) == expected


@given(st.text("abc", max_size=40), st.text("abcd", min_size=1, max_size=12), st.integers(16, 64), st.integers(2, 5))
def test_no_repetition_ends_at_a_skipped_position(prefix, unit, min_tokens, min_repeats):
    text = prefix + unit * (100 // len(unit))
    for end in range(16, len(text)):
        free_count = count_repetition_free_tokens(text[:end], min_tokens, min_repeats)
        assert not free_count or not any(
            ends_in_repetition(text[: end + offset], min_tokens, min_repeats) for offset in range(free_count + 1)
        )


@given(st.text("ab<>", max_size=80), st.integers(2, 50))
def test_stop_position_does_not_depend_on_delta_size(prefix, delta_size):
    settings = {"stop": ["<a>", "bb>"], "detection": {"minTokens": 16}, "maxNewTokens": 200}
    text = "".join(itertools.islice(repeat_text("ab", prefix), 200))
    stop_reason, length = find_stop(text, **settings)
    assert find_stop(text, delta_size, **settings) == (stop_reason, length)
    assert stop_reason == "repetition" or length == re.search("<a>|bb>", text).end()
