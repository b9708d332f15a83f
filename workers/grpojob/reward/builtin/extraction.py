"""Finds the final answer of a math response or reference solution, with all of its parts."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from grpojob.reward.builtin.candidates import HEDGE, MAX_COMPARED_CANDIDATES, ends_with_guesses, is_list_separator
from grpojob.reward.builtin.prose import (
    MATH_SPAN,
    NUMBER,
    NUMBERED_HEADING,
    Span,
    find_values,
    is_formula,
    is_negated,
    is_supposed,
    strip_delimiters,
)
from grpojob.reward.builtin.retractions import find_alternatives, find_retraction
from grpojob.reward.builtin.sentences import remove_trailing_conditions, select_result

MAX_UNMARKED_CHARACTERS = 10_000
_MAX_WORDS_BETWEEN_BOXES = 6

# `Answer:`, `**Answer:**`
ANSWER_LINE = re.compile(r"\b answer [*_ ]* : [*_]*", re.VERBOSE | re.IGNORECASE)
_ANNOUNCEMENT = re.compile(
    rf"""
    (?i:
        {ANSWER_LINE.pattern}
        | \b answers? [*_ ]+ (?: is | are ) \b [*_]* :? [*_]*  # "the answer is"
        | \b final[ ]answer [*_ ]* (?=\n)                      # "Final Answer" as a heading
    )
    | \b correct[ ] (?: option | choice ) [ ]is \b :?          # "the correct option is"
    # GSM8K's marker, unless it starts a deeper heading, a numbered heading, or a title that a body follows
    | \#\#\#\# (?! \# | {NUMBERED_HEADING} | [ ]* \** [A-Za-z]{{3}} .{{0,200}}+ \n+ \S )
    """,
    re.VERBOSE,
)
# `final answer:`, `correct answer is`
_FINAL_ANSWER = re.compile(
    r"\b (?: final | correct | actual | real ) [ ]answer [*_ ]* (?: : | is\b :? | (?=\n) ) [*_]*",
    re.VERBOSE | re.IGNORECASE,
)
# `\boxed{`
_BOX_START = re.compile(r"\\(?:boxed|fbox)\s*\{")
# An escaped brace is matched as a unit, so that it does not change the depth.
_BRACE = re.compile(r"\\[\\{}]|[{}]")
# `<answer>42</answer>`
_ANSWER_TAG = re.compile(
    r"<answer> (?P<content> (?: (?! </?answer> ) . )* ) </answer>", re.VERBOSE | re.DOTALL | re.IGNORECASE
)
# The text before a box that offers another value: `41 or $`
_ALTERNATIVE_BEFORE = re.compile(
    rf"(?<![^\s$(]) (?P<value> {NUMBER} ) (?: \$ | \\\) )? [ ]or[ ] (?: \$ | \\\( )? $", re.VERBOSE
)
# `42`, `- $42$,`
_BARE_VALUE_LINE = rf"[ \t]* (?: [-*•][ ] | \d+[.)][ ] )? \$? {NUMBER} \$? [ \t,]* (?: \n | $ )"
_STATEMENT_END = re.compile(
    rf"""
    # Math, text commands and environments are consumed, so that their punctuation ends nothing.
    {MATH_SPAN}
    | \\text\w* \{{ [^{{}}]{{0,200}} \}}
    | \\begin \{{ (?P<name> \w+\*? ) \}} (?s: .{{0,2000}}? ) \\end \{{ (?P=name) \}}
    | (?P<end>
        # The end of the sentence or line, unless another candidate follows: "41. Or maybe 42"
        (?: (?<!\\right) (?<![ap]\.m) \. (?= \s | $ ) | \n ) (?! \s* \(? (?i:{HEDGE}) \b | {_BARE_VALUE_LINE} )
        # The start of an explanation: "42, because"
        | [,;]? \s (?: since | because | which | as | so | where ) \s
    )
    """,
    re.VERBOSE,
)
# `18 (after 2 discounts)`, but not "18 (or 19)". Math is consumed, so that its parentheses are kept.
_PARENTHETICAL_REMARK = re.compile(
    rf"{MATH_SPAN} | (?P<remark> \s \( (?! {HEDGE}\b ) (?= [^()\\]* \b [A-Za-z]{{3}} ) [^()\\]* \) )", re.VERBOSE
)
# `41, or maybe the`
_TRAILING_CONNECTIVE = re.compile(rf",? [ ] (?: {HEDGE} | and ) \b [a-z ]{{0,20}} $", re.VERBOSE | re.IGNORECASE)
_CONNECTIVE = re.compile(rf"\b(?:{HEDGE}|and)\b")
# `- `, `2) `
_LIST_MARKER = re.compile(r"^[ \t]*(?:[-*•]|\d+[.)]) ", re.MULTILINE)
_SENTENCE_BREAK = re.compile(r"[.!?] |\n")


class Answer(NamedTuple):
    """An extracted answer and its context."""

    value: str
    """LaTeX or plain math. The parts of a list are joined with commas."""
    statement: str = ""
    """The words that `value` was taken from, for a label that is itself words or an option's letter."""
    continuation: str = ""
    """The text after the answer, which may revise it."""

    def is_continued(self) -> bool:
        """Return whether anything other than closing punctuation follows the answer."""
        return bool(self.continuation.strip(" \n.$*"))


def extract_answer(text: str, *, is_tagged: bool = False) -> Answer | None:
    """Return the answer tags' content, else the last boxes, else the last announced answer, else the last value.

    A later correction replaces that answer. `is_tagged` means that `text` is the content of an answer tag.
    """
    if tags := _find_tags(text):
        answer = _read_tags(text, tags)
    elif boxed := extract_boxed(text):
        answer = boxed
    elif _find_markers(text, _ANNOUNCEMENT):
        answer = extract_announced(text, _ANNOUNCEMENT)
    elif is_tagged and not _SENTENCE_BREAK.search(text):
        answer = _read_statement(text[:MAX_UNMARKED_CHARACTERS].removesuffix("."))
    else:
        answer = _extract_unmarked(text[-MAX_UNMARKED_CHARACTERS:].replace("**", "").strip())
    if not answer or not answer.is_continued():
        return answer
    return _extract_correction(answer) or _add_parts(answer, find_alternatives(answer.continuation))


def include_revisions(answer: Answer | None) -> Answer | None:
    """Return `answer` listed with its later correction or alternatives, so that it scores only if they equal it.

    This is for graders with a required format, where a correction outside of that format must not score by itself.
    """
    if not answer or not answer.is_continued():
        return answer
    if correction := _extract_correction(answer):
        return _add_parts(answer, [correction.value]) if correction.value else None
    return _add_parts(answer, find_alternatives(answer.continuation))


@lru_cache(maxsize=256)  # the episodes of a group share their label
def extract_reference(text: str) -> str:
    """Return the answer in a label, which is either the answer alone or a complete solution."""
    if boxes := list(_find_boxes(text)):
        return _join_parts([box.text for box in _select_last_list(text, boxes, _MAX_WORDS_BETWEEN_BOXES)])
    if "####" in text:
        return text.rpartition("####")[2].strip()
    if (_ANSWER_TAG.search(text) or _ANNOUNCEMENT.search(text)) and (answer := extract_answer(text)):
        return answer.value
    return strip_delimiters(text)


def extract_boxed(text: str) -> Answer | None:
    """Return the last box and the values that are listed with it. Its value is "" if it is negated."""
    if not (boxes := [box for box in _find_boxes(text) if not is_supposed(text, box.start)]):
        return None
    listed_spans = _select_last_list(text, boxes, _MAX_WORDS_BETWEEN_BOXES)
    start, end = listed_spans[0].start, listed_spans[-1].end
    if is_negated(text, start, end):
        return Answer("")
    parts = [box.text for box in listed_spans]
    if alternative := _ALTERNATIVE_BEFORE.search(text, max(start - 80, 0), start):
        parts.append(alternative["value"])
    return Answer(_join_parts(parts), continuation=text[end:])


def extract_announced(text: str, marker: re.Pattern[str]) -> Answer | None:
    """Return the answer that follows the last match of `marker`."""
    statements = []
    matches = _find_markers(text, marker)[-MAX_COMPARED_CANDIDATES:]
    for match, next_match in zip(matches, [*matches[1:], None], strict=False):
        remaining_text = text[match.end() : next_match.start() if next_match else None]
        statement = _truncate_statement(remaining_text.lstrip()[:MAX_UNMARKED_CHARACTERS])
        if next_match:  # the connective belongs to the gap between two candidates
            statement = _TRAILING_CONNECTIVE.sub("", statement)
        end = match.end() + len(remaining_text) - len(remaining_text.lstrip()) + len(statement)
        statements.append(Span(match.start(), end, statement.strip()))
    if not statements or is_negated(text, matches[-1].end(), matches[-1].end()):
        return None
    # In "Final Answer: The final answer is 5", the first marker introduces no candidate.
    candidates = [span for span in statements[:-1] if is_formula(span.text) or find_values(span.text)] + statements[-1:]
    if ends_with_guesses(text, candidates):
        return None
    answer = _read_statement(statements[-1].text)
    return answer._replace(continuation=answer.continuation + text[statements[-1].end :])


def _find_markers(text: str, marker: re.Pattern[str]) -> list[re.Match[str]]:
    return [match for match in marker.finditer(text) if not is_supposed(text, match.start())]


def _extract_correction(answer: Answer) -> Answer | None:
    """Return what replaces `answer`: the answer after a retraction, which may be "", or a numeric "final answer"."""
    if (start := find_retraction(answer.continuation)) is not None:
        return extract_answer(answer.continuation[start:].lstrip(":,.;! ")) or Answer("")
    final_answer = extract_announced(answer.continuation, _FINAL_ANSWER)
    if (
        final_answer
        and is_formula(final_answer.statement)
        and all(re.search(r"\d", value) for value in (answer.value, final_answer.value))
    ):
        return include_revisions(final_answer) or Answer("")
    return None


def _add_parts(answer: Answer, parts: list[str]) -> Answer:
    """Return the list of `answer` and `parts`. It has no statement, which would match a label by itself."""
    value = _join_parts([answer.value, *parts])
    return answer if value == answer.value else Answer(value)


def _find_tags(text: str) -> list[Span]:
    spans = (Span(*match.span(), match["content"].strip()) for match in _ANSWER_TAG.finditer(text))
    return [span for span in spans if span.text]


def _read_tags(text: str, tags: list[Span]) -> Answer | None:
    answers = [extract_answer(tag.text, is_tagged=True) for tag in _select_last_list(text, tags, max_words=1)]
    answer = answers[0] if len(answers) == 1 else Answer(_join_parts([answer.value for answer in answers if answer]))
    return answer and answer._replace(continuation=text[tags[-1].end :])


def _find_boxes(text: str) -> Iterator[Span]:
    """Yield each box that is closed, is not empty and contains no other box."""
    openings = list(_BOX_START.finditer(text))
    limits = [opening.start() for opening in openings[1:]] + [len(text)]
    for opening, limit in zip(openings, limits, strict=False):
        depth = 1
        for brace in _BRACE.finditer(text, opening.end(), limit):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                if content := text[opening.end() : brace.start()].strip():
                    yield Span(opening.start(), brace.end(), content)
                break


def _select_last_list(text: str, spans: list[Span], max_words: int) -> list[Span]:
    first_index = len(spans) - 1
    while first_index and is_list_separator(
        text[spans[first_index - 1].end : spans[first_index].start], max_words=max_words
    ):
        first_index -= 1
    return spans[first_index:]


def _join_parts(parts: list[str]) -> str:
    return ", ".join(dict.fromkeys(parts))


def _truncate_statement(text: str) -> str:
    start = marker.end() if (marker := _LIST_MARKER.match(text)) and "\n" in text.strip() else 0
    ends = (match.start() for match in _STATEMENT_END.finditer(text, start) if match["end"])
    return text[: next(ends, None)]


def _read_statement(statement: str) -> Answer:
    if boxed := extract_boxed(statement):
        return boxed
    text = statement.replace("**", "").replace("`", "").replace('\\"', '"').strip('*_ \n"')
    if "\n" in text and _LIST_MARKER.search(text):
        text = _LIST_MARKER.sub("", text)
    without_remarks = _PARENTHETICAL_REMARK.sub(lambda match: "" if match["remark"] else match[0], text)
    if is_formula(without_remarks):
        return Answer(strip_delimiters(without_remarks), text)
    values = find_values(without_remarks)
    if not values:
        return Answer(without_remarks, text)
    result = select_result(without_remarks, values)
    return Answer(_join_parts([value.text for value in result]), text, without_remarks[result[-1].end :])


def _extract_unmarked(text: str) -> Answer:
    if "\n" not in text and is_formula(text):
        return Answer(strip_delimiters(text), text)
    if not (values := remove_trailing_conditions(text, find_values(text))):
        return Answer("", text)
    listed_spans = _select_last_list(text, values, max_words=1)
    if len(listed_spans) > 1 and any("=" in text[value.start : value.end] for value in listed_spans[-2:]):
        gap = text[listed_spans[-2].end : listed_spans[-1].start]
        if not _CONNECTIVE.search(gap):  # consecutive equations are a derivation
            listed_spans = listed_spans[-1:]
    return Answer(_join_parts([value.text for value in listed_spans]), text, text[listed_spans[-1].end :])
