"""Reads a label in any of the forms that datasets publish."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from grpojob.utils.literals import parse_literal

_ANSWER_KEYS = ("target", "ground_truth", "answer", "answers", "golden_answers", "value", "aliases", "text")
# The start of a serialized list or object: `["2", "5"]`. The first item must be quoted, because [2, 5] is an interval
# and {2, 5} is a set.
_SERIALIZED_START = re.compile(r"""\s*[\[{]\s*["']""")
# NumPy prints `['4' 'four']`, where Python would concatenate the items.
_STRING_LITERAL = re.compile(
    r"""
    (?<!\\)
    (?P<literal> ' (?: \\. | [^'\\] )*+ ' | " (?: \\. | [^"\\] )*+ " )
    (?P<gap> \s++ (?= ["'] ) )?  # the position of a missing comma
    """,
    re.VERBOSE,
)
# What pandas, spreadsheets and databases export for a missing value: `nan`, `#N/A`, `#DIV/0!`
_MISSING_VALUE = re.compile(
    r"nan | NaN | NaT | <NA> | None | null | NULL | \#?N/A | \# (?: VALUE! | REF! | DIV/0! | NUM! | NAME\? )",
    re.VERBOSE,
)
_FLOAT32_DIGITS = 7


def read_label(label: Any) -> list[str]:
    """Return the text of each accepted answer. Raise ValueError if `label` has none."""
    if not (answers := _collect_answers(label)):
        raise ValueError("the label is empty: it has no number or text")
    return answers


def reject_missing_value(label: Any) -> None:
    """Raise ValueError if `label` is the text of a missing value. Grading accepts it, as "None" can be an answer."""
    if all(_MISSING_VALUE.fullmatch(text.strip()) for text in read_label(label)):
        raise ValueError("the label looks like an exported missing value, such as nan, #N/A or None")


def _collect_answers(label: Any) -> list[str]:
    if isinstance(label, str):
        if _SERIALIZED_START.match(label) and (answers := _collect_serialized_answers(label)):
            return answers
        return [label] if label.strip() else []
    if isinstance(label, Mapping):
        if not (keys := [key for key in _ANSWER_KEYS if key in label]):
            raise ValueError(f"the label is an object with none of the keys {', '.join(_ANSWER_KEYS)}")
        # If another key is present, `text` is often the question or the solution.
        return _collect_answers([label[key] for key in keys if key != "text" or len(keys) == 1])
    if isinstance(label, list | tuple):
        return [answer for item in label for answer in _collect_answers(item)]
    if isinstance(label, float):
        return _format_float(label)
    return [] if label is None else [str(label)]


def _collect_serialized_answers(text: str) -> list[str]:
    """Read a list or an object that was stored as JSON, Python or NumPy text. Other text has no answers."""
    text = _STRING_LITERAL.sub(lambda match: match["literal"] + ("," if match["gap"] else ""), text)
    try:
        value = parse_literal(text.strip())
        return _collect_answers(value) if isinstance(value, list | dict) else []
    except (ValueError, TypeError, RecursionError):
        return []


def _format_float(value: float) -> list[str]:
    """Return `value` as a decimal, and also as 3.14 if it is that float32 widened to 3.140000104904175."""
    if not math.isfinite(value):
        return [] if math.isnan(value) else ["-\\infty" if value < 0 else "\\infty"]
    decimals = [Decimal(repr(float(value)))]
    if abs(value) < 10**_FLOAT32_DIGITS and float(np.float32(value)) == value:
        float32_decimal = Decimal(str(np.float32(value)))
        if len(float32_decimal.as_tuple().digits) <= _FLOAT32_DIGITS < len(decimals[0].as_tuple().digits):
            decimals.append(float32_decimal)
    return [format(decimal, "f") for decimal in decimals]
