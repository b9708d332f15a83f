"""The order of training rows, as a function of the seed and a state that checkpoints store."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass
class SourceDraw:
    """The rows that were read from one source to obtain one prompt. All but the last were dropped."""

    source_index: int
    sequence_indices: list[int] = field(default_factory=list)
    """Indices into the source's infinite sequence of epochs."""


@dataclass
class SamplerState:
    """The cursor of a `MixtureSampler`. Each list has one entry per source."""

    prompt_counts: list[int]
    """The number of prompts drawn under the current mixture weights."""
    row_counts: list[int]
    """The sequence index after the highest one that was read."""
    skipped_indices: list[list[int]]
    """The unread sequence indices below the row count, in ascending order."""

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Build the state from the `data` entry of `checkpoint.json`."""
        return cls(
            prompt_counts=stored["used"],
            row_counts=stored["visited"],
            skipped_indices=stored.get("skipped") or [[] for _ in stored["used"]],
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the `data` entry of `checkpoint.json`. Its keys are part of the checkpoint format."""
        stored: dict[str, Any] = {"used": self.prompt_counts, "visited": self.row_counts}
        if any(self.skipped_indices):
            stored["skipped"] = self.skipped_indices
        return stored

    def get_next_index(self, source_index: int) -> int:
        """Return the lowest unread sequence index of a source."""
        skipped_indices = self.skipped_indices[source_index]
        return skipped_indices[0] if skipped_indices else self.row_counts[source_index]

    def mark_read(self, source_index: int, sequence_index: int) -> None:
        """Record that the unread `sequence_index` was read. Lower unread indices remain to be read."""
        if sequence_index < self.row_counts[source_index]:
            self.skipped_indices[source_index].remove(sequence_index)
        else:
            self.skipped_indices[source_index] += range(self.row_counts[source_index], sequence_index)
            self.row_counts[source_index] = sequence_index + 1

    def apply_draw(self, draw: SourceDraw) -> None:
        """Replay a draw that was made on a copy of this state. Draws can be applied in any order."""
        self.prompt_counts[draw.source_index] += 1
        for sequence_index in draw.sequence_indices:
            self.mark_read(draw.source_index, sequence_index)


class MixtureSampler:
    """Interleaves sources of `sizes` rows in proportion to `weights`. Each source has its own epochs."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int, shuffle: bool) -> None:
        self._sizes = sizes
        self._weights = weights
        self._seed = seed
        self._shuffle = shuffle
        self._permutations: dict[int, tuple[int, NDArray[np.int64]]] = {}
        """The most recent epoch of each source, and its permutation."""

    def create_state(self) -> SamplerState:
        """Return the state of a new run."""
        return SamplerState(
            prompt_counts=[0] * len(self._sizes),
            row_counts=[0] * len(self._sizes),
            skipped_indices=[[] for _ in self._sizes],
        )

    def restore_state(self, stored: dict[str, Any]) -> SamplerState:
        """Return a checkpoint's state. Its prompt counts are reset unless the current weights could have produced them.

        Otherwise a source whose weight was raised would supply every prompt until it reached its new share.
        """
        state = SamplerState.from_dict(stored)
        counts_and_weights = list(zip(state.prompt_counts, self._weights, strict=True))
        last_priority = max(_compute_priority(count - 1, weight) for count, weight in counts_and_weights)
        next_priority = min(_compute_priority(count, weight) for count, weight in counts_and_weights)
        if last_priority > next_priority:
            state.prompt_counts = [0] * len(self._sizes)
        return state

    def draw_source_index(self, state: SamplerState) -> int:
        """Select the source that is furthest below its share, and advance `state`.

        The selection is deterministic, so the mixture holds in every step and not only on average.
        """
        priorities = list(map(_compute_priority, state.prompt_counts, self._weights))
        source_index = priorities.index(min(priorities))
        state.prompt_counts[source_index] += 1
        return source_index

    def draw_row_index(self, state: SamplerState, source_index: int) -> int:
        """Return the index of a source's next row, and advance `state`."""
        sequence_index = state.get_next_index(source_index)
        state.mark_read(source_index, sequence_index)
        epoch, offset = divmod(sequence_index, self._sizes[source_index])
        return int(self._get_permutation(source_index, epoch)[offset]) if self._shuffle else offset

    def _get_permutation(self, source_index: int, epoch: int) -> NDArray[np.int64]:
        if source_index not in self._permutations or self._permutations[source_index][0] != epoch:
            generator = np.random.default_rng([self._seed, epoch, source_index])
            self._permutations[source_index] = (epoch, generator.permutation(self._sizes[source_index]))
        return self._permutations[source_index][1]


def _compute_priority(prompt_count: int, weight: float) -> float:
    """Return the inverse Sainte-Laguë quotient. The source with the lowest value supplies the next prompt."""
    return (prompt_count + 0.5) / weight
