"""A tokenizer's control tokens, and their distinction from the same text sampled as ordinary tokens."""

import itertools
import json
import os.path
import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from grpojob.tokenization.model_info import ModelInfo
from grpojob.types import Message, Tokens

ESCAPE = "\ufdd2"
"""A Unicode noncharacter. Inserted into the text of a control token, it prevents delimiter patterns from matching."""


class ControlTokens:
    """The added tokens that delimit messages: special tokens, and tags such as `<think>`."""

    def __init__(self, model: ModelInfo) -> None:
        added_tokens = model.tokenizer.added_tokens_decoder
        self.text_by_id: dict[int, str] = {
            token_id: token.content
            for token_id, token in added_tokens.items()
            if token.special or token.content.startswith(("<", "["))
        }
        self.pattern = compile_literals(self.text_by_id.values())
        self._model = model
        self._special_texts = {token.content for token in added_tokens.values() if token.special}
        self._is_control = _build_id_mask(self.text_by_id)
        special_ids = [token_id for token_id, token in added_tokens.items() if token.special]
        self._is_special = _build_id_mask([*special_ids, *model.tokenizer.all_special_ids])

    def remove_special(self, text: str) -> str:
        """Remove the special tokens from `text`, and keep the other control tokens."""
        return self.pattern.sub(lambda token: "" if token[0] in self._special_texts else token[0], text)

    def decode_completion(self, tokens: Tokens, open_tag: str = "") -> tuple[str, str]:
        """Return the text of `tokens` for parsing, and their text without special tokens.

        In the first, `ESCAPE` is inserted wherever ordinary tokens form the text of a control token. A base model may
        write a tag that is not special, such as `<think>`, only with ordinary tokens. Such a tag remains a delimiter,
        unless it or its counterpart also occurs as a control token, in `tokens` or as the prompt's `open_tag`.
        """
        text = raw_text = self._model.decode(tokens)
        if self._is_special.take(tokens, mode="clip").any():
            raw_text = self._model.decode(tokens, keep_special_tokens=False)
        return self._escape_lookalikes(text, tokens, open_tag), raw_text

    def _escape_lookalikes(self, text: str, tokens: Tokens, open_tag: str) -> str:
        control_indices = np.flatnonzero(self._is_control.take(tokens, mode="clip")).tolist()
        if len(self.pattern.findall(text)) <= len(control_indices):
            return text
        is_lookalike: list[bool] = []  # one entry per match of `pattern` in `text`
        for previous_index, next_index in itertools.pairwise([-1, *control_indices, len(tokens)]):
            ordinary_text = self._model.decode(tokens[previous_index + 1 : next_index])
            is_lookalike += [True] * len(self.pattern.findall(ordinary_text)) + [False]
        flags = iter(is_lookalike)
        sampled_tags = {open_tag, *(self.text_by_id[tokens[index]].replace("/", "") for index in control_indices)}

        def escape_match(match: re.Match[str]) -> str:
            token = match[0]
            is_text = next(flags, True) and (token in self._special_texts or token.replace("/", "") in sampled_tags)
            return token[0] + ESCAPE + token[1:] if is_text else token

        return self.pattern.sub(escape_match, text)


def _build_id_mask(token_ids: Iterable[int]) -> NDArray[np.bool_]:
    """Return a mask that is true at `token_ids`. Its last entry is false, so higher ids can be clipped to it."""
    indices = list(token_ids)
    mask = np.zeros(max(indices, default=0) + 2, bool)
    mask[indices] = True
    return mask


def remove_escapes(message: Message) -> Message:
    """Return a copy of `message` without `ESCAPE` in any of its strings."""
    unescaped: Message = json.loads(json.dumps(message, ensure_ascii=False).replace(ESCAPE, ""))
    return unescaped


def compile_literals(literals: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches the longest of `literals`."""
    return re.compile(_build_trie_pattern(sorted({*literals} - {""})) or "(?!)")


def _build_trie_pattern(sorted_literals: list[str]) -> str:
    """Factor out common prefixes: `re` would try a flat alternation of Gemma's 6,000 control tokens at every `<`."""
    branches = []
    for _, group in itertools.groupby(sorted_literals, lambda literal: literal[:1]):
        literals = list(group)
        prefix = os.path.commonprefix(literals)  # noqa: RUF071
        suffixes = [literal[len(prefix) :] for literal in literals]
        branches.append(re.escape(prefix) + (f"(?:{_build_trie_pattern(suffixes)})" if len(suffixes) > 1 else ""))
    return "|".join(reversed(branches))  # the empty literal sorts first and must be tried last
