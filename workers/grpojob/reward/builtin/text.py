"""The `exact` and `regex` built-ins."""

import re
import unicodedata
from typing import Any

from grpojob.reward.builtin.candidates import ends_with_guesses
from grpojob.reward.builtin.labels import read_label
from grpojob.reward.builtin.notation import parse_plain_number
from grpojob.reward.builtin.typography import normalize_punctuation

_MAX_WRAPPING_DEPTH = 3
# `**Paris**`, `"Paris"`. Only paired marks are removed: the marks in a* and 5" are part of the answer.
_WRAPPED_TEXT = re.compile(r"""(?P<mark> \*{1,3} | `{1,3} | ["'] ) (?P<content> .+ ) (?P=mark)""", re.VERBOSE)
# Labels that parse as numbers, but must be compared as text.
_NUMBER_LIKE_TEXT = re.compile(
    r"""
    [-+]? 0\d .*            # an identifier with leading zeros: "007"
    | .* \.\d* [1-9] 0+     # a version with trailing zeros: "3.10"
    | \d+ e \d+             # possibly a hash: "12e3"
    | \+ .*                 # an explicit plus sign: "+44"
    """,
    re.VERBOSE,
)


def grade_exact(response: str, label: Any, *, caseSensitive: bool = False) -> float:  # noqa: N803
    """Return 1 if the entire response equals the label, or one item of a list of labels."""
    answer = _normalize_text(response, caseSensitive)
    expected = [_normalize_text(text, caseSensitive) for text in _read_accepted_texts(label)]
    if answer in expected:
        return 1.0
    number = parse_plain_number(answer.lstrip("$€£"))
    numbers = [parse_plain_number(text) for text in expected if not _NUMBER_LIKE_TEXT.fullmatch(text)]
    return float(number is not None and number in numbers)


def _read_accepted_texts(label: Any) -> list[str]:
    """Return the answers in `label`, and the label itself if it is JSON text, which may be the expected response."""
    return read_label(label) + ([label] if isinstance(label, str) else [])


class RegexGrader:
    """Scores 1 if `pattern` occurs in the response.

    With `compareToLabel`, the last match, or its first group if it has one, must equal the label.
    """

    def __init__(self, pattern: str, compareToLabel: bool = False, caseSensitive: bool = False) -> None:  # noqa: N803
        self._pattern = re.compile(pattern)
        self._compares_to_label = compareToLabel
        self._case_sensitive = caseSensitive

    def __call__(self, response: str, label: Any = None) -> float:
        """Return the score of `response`. Raise ValueError if a required label is missing."""
        if not self._compares_to_label:
            return float(self._pattern.search(response) is not None)
        if label is None:
            raise ValueError(
                "options.compareToLabel is true, but the row has no label; add a label or unset the option"
            )
        group_index = min(self._pattern.groups, 1)
        candidates = [(*match.span(), match[group_index] or "") for match in self._pattern.finditer(response)]
        if not candidates or ends_with_guesses(response, candidates):
            return 0.0
        _, end, answer = candidates[-1]
        if answer.count("**") == 1 and response.count("**", 0, end) % 2 == 0:
            # In `**Answer:** Paris`, the group contains the end of bold text that starts before it.
            answer = answer.replace("**", "")
        return grade_exact(answer, label, caseSensitive=self._case_sensitive)


def _normalize_text(text: str, case_sensitive: bool) -> str:
    text = " ".join(normalize_punctuation(unicodedata.normalize("NFC", text)).replace("\u2013", "-").split())
    for _ in range(_MAX_WRAPPING_DEPTH):
        if match := _WRAPPED_TEXT.fullmatch(text.removesuffix(".")):
            text = match["content"].strip()
    text = text.removesuffix(".").rstrip() or text
    return text if case_sensitive else text.casefold()
