"""The prefix cache, which keeps keys and values between an agent's turns so that only new tokens are prefilled."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from grpojob.types import Tokens

MAX_PREFIX_CACHE_BYTES = 2 << 30

type LayerKV = dict[int, list[Tensor]]
"""The keys and the values of each layer, by layer index."""


@dataclass(frozen=True, eq=False)
class PromptKV:
    """The keys and values of an episode's first prompt, which its group shares. Tensors are (head, token, size)."""

    length: int
    kv: LayerKV


@dataclass(frozen=True, eq=False)
class KVCacheEntry:
    """The keys and values of one episode at the end of a turn."""

    tokens: Tokens
    """All cached tokens, including the prompt's."""
    prompt: PromptKV
    suffix_kv: LayerKV


class PrefixCache:
    """Holds the entries of one weight version, and evicts the oldest when their size exceeds `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries_by_group: dict[int, list[KVCacheEntry]] = defaultdict(list)
        self._group_by_entry: dict[KVCacheEntry, int] = {}  # oldest first
        self._prompt_reference_counts = Counter[PromptKV]()
        self._total_bytes = 0

    def add_entry(self, group: int, entry: KVCacheEntry) -> None:
        """Store `entry`. A prompt that several entries share counts once toward `max_bytes`."""
        self._entries_by_group[group].append(entry)
        self._group_by_entry[entry] = group
        self._total_bytes += self._count_unshared_bytes(entry)
        self._prompt_reference_counts[entry.prompt] += 1
        while self._total_bytes > self._max_bytes:
            self._remove_entry(next(iter(self._group_by_entry)))

    def pop_longest_prefix(self, group: int, prompt: Tokens) -> KVCacheEntry | None:
        """Remove and return the longest entry of `group` that is a proper prefix of `prompt`, if there is one.

        The last token of `prompt` must be computed, because its logits are not cached.
        """
        entries = self._entries_by_group[group]
        prefixes = (entry for entry in entries if np.array_equal(entry.tokens, prompt[:-1][: len(entry.tokens)]))
        if longest := max(prefixes, key=lambda entry: len(entry.tokens), default=None):
            self._remove_entry(longest)
        return longest

    def _remove_entry(self, entry: KVCacheEntry) -> None:
        self._entries_by_group[self._group_by_entry.pop(entry)].remove(entry)
        self._prompt_reference_counts[entry.prompt] -= 1
        if not self._prompt_reference_counts[entry.prompt]:
            del self._prompt_reference_counts[entry.prompt]
        self._total_bytes -= self._count_unshared_bytes(entry)

    def _count_unshared_bytes(self, entry: KVCacheEntry) -> int:
        prompt_bytes = 0 if self._prompt_reference_counts[entry.prompt] else _count_bytes(entry.prompt.kv)
        return prompt_bytes + _count_bytes(entry.suffix_kv)


def _count_bytes(kv: LayerKV) -> int:
    return sum(states.nbytes for pair in kv.values() for states in pair)
