"""The public `Batch` API."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grpojob.batch import Batch


def build_batch(text):
    return Batch({"code": torch.tensor([[ord(char)] for char in text]).reshape(-1, 1)}, {"char": text}, {"step": 1})


def join_characters(batch):
    assert [chr(int(code)) for code in batch["code"].flatten()] == batch["char"] and batch.meta == {"step": 1}
    return "".join(batch["char"])


@pytest.mark.parametrize(
    ("times", "interleave", "expected"),
    [(2, True, "aabbcc"), (2, False, "abcabc"), ([1, 0, 3], True, "accc"), ([2, 1, 3], False, "abcacc"), (0, True, "")],
)
def test_repeat_orders_rows_by_interleave(times, interleave, expected):
    assert join_characters(build_batch("abc").repeat(times, interleave)) == expected
    assert Batch(objects={"char": "abc"}).repeat(times, interleave)["char"] == list(expected)


@given(st.text("abc", min_size=1), st.integers(1, 9))
def test_concat_undoes_split(text, size):
    parts = build_batch(text).split(size)
    assert [len(part) for part in parts[:-1]] == [size] * (len(parts) - 1)
    assert join_characters(Batch.concat(parts)) == text


def test_indexing_select_and_union():
    batch = build_batch("abc")
    assert [join_characters(batch[index]) for index in (slice(1, None), [2, 0], [True, False, True])] == [
        "bc",
        "ca",
        "ac",
    ]
    assert batch[-1]["char"] == "c"
    assert batch.select("char").keys() == ["char"]
    assert join_characters(batch.select("char").union(build_batch("abc"))) == "abc"


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda: Batch({"a": torch.zeros(2)}, {"b": [1]}), "differ in length"),
        (lambda: build_batch("ab").repeat([1]), "2 counts"),
        (lambda: build_batch("ab").union(build_batch("ba")), "disagree on code"),
        (lambda: build_batch("ab").union(Batch(objects={"n": [1]})), "differ in length"),
        (lambda: Batch.concat([build_batch("a"), build_batch("b").select("char")]), "same columns"),
    ],
)
def test_mismatched_columns_raise_value_error(operation, message):
    with pytest.raises(ValueError, match=message):
        operation()
