"""Serialization of tool results and state: lossless, or a TypeError that names the type."""

import datetime
import json
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest

from grpojob.agent.tools.serialization import copy_state, format_result


@dataclass
class Point:
    coordinates: np.ndarray


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("hé".encode(), "hé"),
        ({"body": "é".encode()}, '{"body": "é"}'),
        pytest.param(np.arange(2000), json.dumps(list(range(2000))), id="long-array"),
        ([np.int64(3), np.bool_(True), np.float32(0.5)], "[3, true, 0.5]"),
        (Point(np.array([1 / 3])), '{"coordinates": [0.3333333333333333]}'),
        ({"b", "a"}, '["a", "b"]'),
        ({"a": 1}.keys(), '["a"]'),
        (map(abs, [-1]), "[1]"),
        ([datetime.date(2020, 1, 2), Fraction(1, 3)], '["2020-01-02", "1/3"]'),
    ],
)
def test_result_is_serialized_without_truncation(value, expected):
    assert format_result(value) == expected


@pytest.mark.parametrize(("value", "type_name"), [(b"h\xc3", "bytes"), ([object()], "object"), ({(1, 2): 3}, "tuple")])
def test_unserializable_result_error_names_its_type(value, type_name):
    with pytest.raises(TypeError, match=type_name):
        format_result(value)


def test_copy_state_preserves_keys_and_converts_subclasses_to_builtin_types():
    state = {1: "number", "1": "text", "counts": Counter([np.int64(2)]), "pair": (1, np.array([2.5]))}
    copied = copy_state(state)
    assert copied == {1: "number", "1": "text", "counts": {2: 1}, "pair": (1, [2.5])}
    assert [type(copied["counts"]), *map(type, copied["counts"])] == [dict, int]
    with pytest.raises(TypeError, match="value of type Point"):
        copy_state({"a": [Point(np.zeros(1))]})
