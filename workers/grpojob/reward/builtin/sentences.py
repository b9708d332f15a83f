"""Selects the result among the values of one sentence, by the words that introduce each value."""

import re
from enum import IntEnum

from grpojob.reward.builtin.candidates import HEDGE, is_list_separator
from grpojob.reward.builtin.prose import Span

_MAX_INTRODUCTION_CHARACTERS = 120
_CLAUSE_BOUNDARY = re.compile(r"[,;:\n]|[.!?]\s|\b(?:and|but|so|then|thus|hence|therefore)\b", re.IGNORECASE)
_COORDINATION = re.compile(rf"\b(?:{HEDGE}|and|but|otherwise)\b", re.IGNORECASE)
_SUBORDINATOR = re.compile(r"\b(?:when(?:ever)?|if|after|before|since|because|given|while|assuming)\b", re.IGNORECASE)
_PREPOSITION = re.compile(
    r"\b(?:in|on|at|of|to|by|for|per|from|with(?:in)?|over|into|among|across|during|using|mod(?:ulo)?)\b", re.IGNORECASE
)
# A verb or a phrase that directly introduces a result: `is about`, `a total of`, `simplifies to`
_RESULT_PHRASE = re.compile(
    r"""
    \b (?:
        is | are | was | were | be | equals? | gives? | gets? | makes? | costs? | yields? | leaves? | obtain | find
        | (?: total | remainder ) [ ]of
        | (?: equal | comes | leads? | amounts | simplifies | evaluates | reduces | up ) [ ]to
        | results[ ]in
        | (?: left | up ) [ ]with
    )
    (?: [ ] (?: about | approximately | exactly | only | just ) )?
    \s* $
    """,
    re.VERBOSE | re.IGNORECASE,
)
# A number outside of math that counts the next word: `9 eggs`
_COUNT = re.compile(r"\$?[\d.,]+ [a-z]")


class _Role(IntEnum):
    """The grammatical role of a value. The value with the highest role in a sentence is its result."""

    CONDITION = 0  # "in 2 hours", "when N is 1000"
    OBJECT = 1  # "travels 60 km"
    OPENING = 2  # "18 dollars", at the start of the statement
    PREDICATE = 3  # "the remainder is 34"


def select_result(statement: str, values: list[Span]) -> list[Span]:
    """Return the result of an announced `statement`.

    If several values have the highest role, all are returned, so that none scores by itself.
    """
    groups: list[tuple[_Role, list[Span]]] = []
    for index, value in enumerate(values):
        gap = _get_gap(statement, values, index)
        if groups and (is_list_separator(gap, max_words=1) or _COORDINATION.search(gap)):
            groups[-1][1].append(value)
        else:
            groups.append((_classify_role(gap) if value.start else _Role.OPENING, [value]))
    highest_role = max(role for role, _ in groups)
    return [value for role, group in groups if role == highest_role for value in group]


def remove_trailing_conditions(text: str, values: list[Span]) -> list[Span]:
    """Return `values` without the counts that only qualify an earlier one in the last clause: "60 km in 2 hours".

    A derivation usually ends with its result, so this is narrower than `select_result`.
    """
    for index in reversed(range(len(values))):
        if not _COUNT.match(text, values[index].start):
            break
        gap = _get_gap(text, values, index)
        if _classify_role(gap) != _Role.CONDITION:
            return values[: index + 1]
        if _CLAUSE_BOUNDARY.search(gap) or _COORDINATION.search(gap):
            break
    return values


def _get_gap(text: str, values: list[Span], index: int) -> str:
    return text[values[index - 1].end if index else 0 : values[index].start]


def _classify_role(gap: str) -> _Role:
    introduction = _CLAUSE_BOUNDARY.split(gap[-_MAX_INTRODUCTION_CHARACTERS:])[-1]
    if _SUBORDINATOR.search(introduction):
        return _Role.CONDITION
    if _RESULT_PHRASE.search(introduction):
        return _Role.PREDICATE
    return _Role.CONDITION if _PREPOSITION.search(introduction) else _Role.OBJECT
