"""The `gsm8k` built-in: the number after the last `####`, compared as a number."""

import re
from fractions import Fraction
from typing import Any

from grpojob.reward.builtin.candidates import HEDGE, MAX_COMPARED_CANDIDATES, ends_with_guesses
from grpojob.reward.builtin.extraction import Answer, include_revisions
from grpojob.reward.builtin.labels import read_label
from grpojob.reward.builtin.prose import (
    NUMBER,
    NUMBERED_HEADING,
    QUANTITY_CONTINUATION,
    SCALE_WORD,
    SCALE_WORDS,
    is_negated,
)
from grpojob.reward.builtin.typography import normalize_math_text

_SCALES = SCALE_WORDS | {"k": 10**3, "m": 10**6, "b": 10**9, "bn": 10**9}
# Whitespace, Markdown and LaTeX around a number: `**`, `\boxed{`
_DECORATION = r"(?: [\s*_`:={(] | \\boxed | \\[(\[] | \\?[$€£] (?!\d) )*+"
# What may precede the number on its line: `Final Answer:`, `48 + 24 =`
_INTRODUCTION = rf"""(?:
    (?i: (?: the[ ] )? (?: final[ ] )? answer (?: [ ]is )? ) (?! [*_: ]* \n )
    | \$? {NUMBER} (?: [ ]? [-+*/x\u00d7\u00f7] [ ]? \$? {NUMBER} ){{1,20}} [ ]? =
)"""
# `1,200.50`, `1{,}200`, `.5`
_UNSIGNED_DECIMAL = r"""(?>
    (?: \d{1,3} (?: (?: , | \{,\} ) \d{3} ){1,30} | \d{1,99} ) (?: \.\d{1,99} )?
    | \.\d{1,99}
)"""
# Text that makes the preceding number part of a longer number or of an expression.
_NUMBER_CONTINUATION = rf"""(?:
    \d
    | [.,:/^eE'] [-+{{]* \d                                      # "3:30", "3e5"
    | [ ] \d                                                     # "3 000"
    | [ ]* (?: [-+*/=x\u00d7\u2013] | \\times | \\cdot ) [ ]* \d  # "3 + 4"
    | [ ]* (?: \\pi | \\sqrt | \\frac | [π√²³] )                 # "3 \pi"
    | (?i: {QUANTITY_CONTINUATION} )                             # "3 out of 4"
)"""
# The text after the marker: `72`, `**Answer:** -$1,200`, `1/2`, `3 million`
_ANSWER = re.compile(
    rf"""
    {_DECORATION} (?: {_INTRODUCTION} {_DECORATION} )?
    (?P<currency> \\?\$ | [€£][ ]? )? (?P<minus> - )? \+? (?: \\?\$ | [€£] )?
    (?P<number> {_UNSIGNED_DECIMAL} )
    (?: / (?P<denominator> 0{{0,9}} [1-9] \d{{0,99}}+ ) )?
    # "m" is a scale only after a currency sign: "3m" is in meters, and "$3m" is in millions.
    (?: [ ]? (?P<scale> {SCALE_WORD} | [kKMB] | bn | (?(currency) m | (?!) ) ) s? \b )?+
    (?! {_NUMBER_CONTINUATION} )
    """,
    re.VERBOSE | re.ASCII,
)
# `#### 72`, but not a Markdown heading
_MARKER = re.compile(
    rf"""
    \#\#\#\#
    # A heading is deeper, is numbered, or names a step.
    (?! \# | {NUMBERED_HEADING} | [ *]*+ (?i: step | part ) [ ] \d )
    # An answer has a number on its line or directly after it.
    (?= [^\n\d#]{{0,200}}+ \d | {_DECORATION} [-\\$€£.]{{0,4}} \d )
    """,
    re.VERBOSE,
)
# `**`, `}$`
_CLOSING_DECORATION = r"(?: [*_`}$%] | \\[)\]] )*+"
# The text between a number and another candidate.
_CANDIDATE_SEPARATOR = re.compile(
    rf"""
    {_CLOSING_DECORATION}
    (?:
        [^\n\d#]{{0,40}}? \n{{0,2}} \b (?i:{HEDGE}) \b [^\n\d#]{{0,20}}?  # a hedge: "3 apples, or maybe 4"
        | (?: [ ][a-z]+ )? (?: [ ]?[,;/|&] | ,?[ ]and | [ ]to )          # a list: "3, 4"
        | [ ] (?= [*$\\] )                                               # adjacent markup: "**3** **4**"
        | [ \t]* \n (?= [-$ ]* [\d.,]+ [ \t]* (?: \n | $ ) )             # a number alone on the next line
    )
    {_DECORATION} (?= -? \$? \d )
    """,
    re.VERBOSE,
)


def grade_gsm8k(response: str, label: Any, *, formatScore: float = 0.0) -> float:  # noqa: N803
    """Return 1 for the correct number after the marker, `formatScore` for another number, and otherwise 0."""
    expected = read_numbers(label)
    answer = _extract_answer(normalize_math_text(response))
    if answer is None:
        return 0.0
    return 1.0 if answer in expected else formatScore


def read_numbers(label: Any) -> list[Fraction]:
    """Return the accepted numbers of `label`. Raise ValueError if it has none."""
    answers = [normalize_math_text(text).rpartition("####")[2] for text in read_label(label)]
    if not (numbers := [number for number in map(_read_number, answers) if number is not None]):
        raise ValueError("the label has no number to compare with, or lists several")
    return numbers


def _read_number(text: str) -> Fraction | None:
    """Return the number that `text` starts with, or None if there is none or a different one is also listed."""
    match = _ANSWER.match(text)
    return _convert_number(match) if match and not _has_other_candidate(match) else None


def _extract_answer(response: str) -> Fraction | None:
    markers = list(_MARKER.finditer(response, max(response.find("####"), 0)))[-MAX_COMPARED_CANDIDATES:]
    matches = [_ANSWER.match(response, marker.end()) for marker in markers]
    if not matches or not (last_match := matches[-1]):
        return None
    candidates = [(match.pos - len("####"), match.end(), _convert_number(match)) for match in matches if match]
    if (
        _has_other_candidate(last_match)
        or is_negated(response, last_match.pos, last_match.end())
        or ends_with_guesses(response, candidates)
    ):
        return None
    number = candidates[-1][2]
    if not (continuation := response[last_match.end() :]):
        return number
    revised = include_revisions(Answer(str(number), continuation=continuation))
    return number if revised and all(_read_number(part) == number for part in revised.value.split(", ")) else None


def _has_other_candidate(match: re.Match[str]) -> bool:
    if not (separator := _CANDIDATE_SEPARATOR.match(match.string, match.end())):
        return False
    next_match = _ANSWER.match(match.string, separator.end())
    return not next_match or _convert_number(next_match) != _convert_number(match)


def _convert_number(match: re.Match[str]) -> Fraction:
    digits = match["number"].replace("{,}", "").replace(",", "")
    value = Fraction(digits) if "." in digits else Fraction(int(digits))
    if match["denominator"] or match["scale"]:
        value *= Fraction(_SCALES[match["scale"].lower()] if match["scale"] else 1, int(match["denominator"] or 1))
    return -value if match["minus"] else value
