"""The `math`, `dapo_math` and `geo3k` built-ins."""

import re
from typing import Any

from grpojob.reward.builtin.equivalence import is_equivalent
from grpojob.reward.builtin.extraction import (
    ANSWER_LINE,
    Answer,
    extract_announced,
    extract_answer,
    extract_boxed,
    extract_reference,
    include_revisions,
)
from grpojob.reward.builtin.labels import read_label, reject_missing_value
from grpojob.reward.builtin.prose import find_values, is_formula
from grpojob.reward.builtin.typography import normalize_math_text

# `<think>Hm.</think> \boxed{48}`
_THINK_THEN_BOX = re.compile(
    r"""
    \s* (?: <think> )?                   # the chat template may already have opened the block
    (?: (?! </?think> ) . )* </think>
    .* \\boxed\{
    """,
    re.VERBOSE | re.DOTALL,
)
_MAX_LABEL_WORDS = 20


def grade_math(response: str, label: Any) -> float:
    """Return 1 if the final answer, in any usual form, equals the label."""
    return float(_is_correct(extract_answer(normalize_math_text(response)), label))


def grade_dapo_math(
    response: str,
    label: Any,
    completion_tokens: int,
    max_new_tokens: int,
    *,
    overlongBuffer: int | None = None,  # noqa: N803
    overlongPenalty: float = 1.0,  # noqa: N803
) -> dict[str, float]:
    """Score the last `Answer:` line +1 or -1, minus the overlong penalty of DAPO (Yu et al. 2025).

    The penalty grows linearly over the last `overlongBuffer` tokens. The default is a fifth of `max_new_tokens`, as
    in the paper.
    """
    is_correct = _is_correct(include_revisions(extract_announced(normalize_math_text(response), ANSWER_LINE)), label)
    buffer_tokens = max_new_tokens // 5 if overlongBuffer is None else overlongBuffer
    overlong_fraction = (
        min(max(completion_tokens - (max_new_tokens - buffer_tokens), 0) / buffer_tokens, 1) if buffer_tokens else 0.0
    )
    score = (1 if is_correct else -1) - overlongPenalty * overlong_fraction
    return {"score": score, "accuracy": float(is_correct), "overlong": overlong_fraction}


def grade_geo3k(response: str, label: Any, raw_response: str = "") -> dict[str, float]:
    """Score 0.9 for the correct boxed answer, plus 0.1 for a think block that is followed by a box."""
    boxed = extract_boxed(normalize_math_text(response))
    is_correct = _is_correct(include_revisions(boxed), label)
    is_formatted = boxed is not None and _THINK_THEN_BOX.match(raw_response or response) is not None
    return {
        "score": 0.9 * is_correct + 0.1 * is_formatted,
        "accuracy": float(is_correct),
        "format": float(is_formatted),
    }


def check_label(label: Any) -> None:
    """Raise ValueError if no response could match `label`."""
    reject_missing_value(label)
    references = _read_references(label)
    if all(len(text.split()) > _MAX_LABEL_WORDS and not is_formula(text) and find_values(text) for text in references):
        raise ValueError("the label is a solution that marks no final answer with \\boxed{}, #### or 'answer is'")
    if not any(extract_boxed(f"\\boxed{{{text} }}") == Answer(text) for text in references):
        raise ValueError("the label has unbalanced braces")


def _read_references(label: Any) -> list[str]:
    """Return the accepted answers: each item of a list, and all of its items together."""
    texts = map(normalize_math_text, read_label(label))
    if not (references := list(filter(None, map(extract_reference, texts)))):
        raise ValueError("the label's final answer is empty")
    return [*references, ", ".join(references)] if len(references) > 1 else references


def _is_correct(answer: Answer | None, label: Any) -> bool:
    references = _read_references(label)  # an invalid label is an error even if there is no answer
    return answer is not None and any(is_equivalent(reference, answer) for reference in references)
