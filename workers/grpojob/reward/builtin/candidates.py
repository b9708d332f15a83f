"""Distinguishes a list of candidate answers from a correction or a derivation, by the text between the candidates."""

import re
from collections.abc import Sequence

HEDGE = r"(?:or|maybe|perhaps|possibly)"
MAX_COMPARED_CANDIDATES = 4
"""The number of trailing candidates that a caller needs to pass to `ends_with_guesses`."""

_MAX_GAP_CHARACTERS = 70
_MAX_GAP_CHARACTERS_WITH_MARKUP = 10 * _MAX_GAP_CHARACTERS
_MAX_HEDGE_WORDS = 7  # "or maybe the answer could also be"

# `or`, `alternatively`, `could also be`
_HEDGE_PHRASE = re.compile(
    rf"""
    \b (?: {HEDGE} | alternatively ) \b
    | \b (?: could | might | may ) [ ] (?: also[ ] )? be \b
    """,
    re.VERBOSE | re.IGNORECASE,
)
# `,`, `and`
_CONJUNCTION = re.compile(r"[,;]|\b(?:and|to)\b")
# `wait`, `therefore`, `\implies`
_CORRECTION_OR_INFERENCE = re.compile(
    r"""
    \b (?:
        no | wait | wrong | incorrect | mistake | actually | instead | correct\w*  # a correction
        | so | thus | therefore | hence | then | which | giv\w+ | get              # an inference
    ) \b
    | \\ (?: implies | Rightarrow | to | approx ) \b
    """,
    re.VERBOSE | re.IGNORECASE,
)
# `\quad`, `\end{itemize}`, `$`
_MARKUP = re.compile(
    r"""
    \\ (?: q?quad | text\w* | mbox | item | (?: begin | end ) \{ \w+ \*? \} | [\\\[\](),;! ] )  # LaTeX layout
    | (?<= \n ) [ ]* (?: \d+[.)] | [-*•] ) [ ]                                                  # a list marker
    | [$*{}&`]                                                                                  # a delimiter
    """,
    re.VERBOSE,
)
# `x_1 =`
_TRAILING_ASSIGNMENT = re.compile(r"\b[A-Za-z](?:_\w+)?\s*=\s*$")
# `. Guess 2:`, or punctuation alone
_ITEM_PREFIX = re.compile(
    r"""
    [^\w=<>]*
    (?: (?: guess | option | candidate | possibility | case | the | the[ ]final ) [ ]? \d* [^\w=<>]* )?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"[.!?]\s")


def is_list_separator(gap: str, *, max_words: int) -> bool:
    """Return whether `gap` joins two items of one list.

    In addition to a conjunction or a comma, the gap may contain `max_words` words.
    """
    if len(gap) > _MAX_GAP_CHARACTERS_WITH_MARKUP:
        return False
    text = _TRAILING_ASSIGNMENT.sub("", " ".join(_MARKUP.sub(" ", gap).split()))
    if len(text) > _MAX_GAP_CHARACTERS:
        return False
    if _ITEM_PREFIX.fullmatch(text):
        return True
    if _CORRECTION_OR_INFERENCE.search(text):
        return False
    word_count = len(_CONJUNCTION.sub(" ", text).split())
    if _HEDGE_PHRASE.search(text):
        return word_count <= max_words + _MAX_HEDGE_WORDS
    return bool(_CONJUNCTION.search(text)) and word_count <= max_words and not _SENTENCE_END.search(text)


def ends_with_guesses(text: str, candidates: Sequence[tuple[int, int, object]]) -> bool:
    """Return whether the last of `candidates`, each a `(start, end, value)`, is one of several listed guesses.

    A candidate that directly follows one other is a correction. Three consecutive distinct candidates are a list.
    """
    start, _, last_value = candidates[-1]
    values = {last_value}
    for previous_start, previous_end, value in reversed(candidates[:-1]):
        gap = text[previous_end:start]
        if not is_list_separator(gap, max_words=1):
            break
        values.add(value)
        if len(values) > 2 or (value != last_value and (_HEDGE_PHRASE.search(gap) or _CONJUNCTION.search(gap))):
            return True
        start = previous_start
    return False
