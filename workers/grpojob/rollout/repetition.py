"""Detects a completion that ends in an exact, periodic repetition.

The `text` of these functions has one character per token, so that the search runs at the speed of `str.rfind`.
"""

_MAX_PERIOD_TOKENS = 1024


def ends_in_repetition(text: str, min_tokens: int, min_repeats: int) -> bool:
    """Return whether `text` has a periodic suffix of at least `min_tokens` tokens and `min_repeats` periods."""
    if len(text) < min_tokens:
        return False
    suffix = text[-_get_min_match_length(min_tokens, min_repeats) :]
    search_start = max(len(text) - len(suffix) - min(_MAX_PERIOD_TOKENS, len(text) // min_repeats), 0)
    search_end = len(text) - 1
    while (match_start := text.rfind(suffix, search_start, search_end)) >= 0:
        period = len(text) - len(suffix) - match_start
        length = max(min_tokens, period * min_repeats)
        if text[-length:-period] == text[period - length :]:
            return True
        search_end = match_start + len(suffix) - 1
    return False


def count_repetition_free_tokens(text: str, min_tokens: int, min_repeats: int) -> int:
    """Return how many tokens can be appended to `text` before it can end in a repetition, or 0 if that is unknown.

    A repetition within that distance would contain the current suffix, so the suffix would also occur earlier.
    """
    match_length = _get_min_match_length(min_tokens, min_repeats)
    suffix = text[-(match_length // 8) :]
    is_first_occurrence = text.rfind(suffix, -len(suffix) - _MAX_PERIOD_TOKENS, -1) < 0
    return match_length - len(suffix) if is_first_occurrence else 0


def _get_min_match_length(min_tokens: int, min_repeats: int) -> int:
    """Return the length of the suffix that, in every qualifying repetition, also occurs one period earlier."""
    return min_tokens - min_tokens // min_repeats
