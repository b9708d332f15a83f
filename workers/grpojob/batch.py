"""A container of rows with tensor columns, Python object columns and shared metadata."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict
from torch import Tensor


class Batch:
    """Columns of equal length: `tensors`, whose first dimension is the row, and `objects`. `meta` applies to all rows.

    No method modifies a batch. Repeated rows share their objects. The constructor raises ValueError if the columns
    differ in length or if a name is in both `tensors` and `objects`.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor] | TensorDict | None = None,
        objects: Mapping[str, Iterable[Any]] | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> None:
        tensor_columns = dict(tensors.items()) if tensors is not None else {}
        self.objects = {name: list(values) for name, values in (objects or {}).items()}
        self.meta = dict(meta or {})
        if duplicates := tensor_columns.keys() & self.objects.keys():
            raise ValueError(f"the column {min(duplicates)!r} is in both tensors and objects")
        lengths = {name: len(column) for name, column in [*tensor_columns.items(), *self.objects.items()]}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the columns differ in length: {lengths}")
        self.tensors = TensorDict(tensor_columns, batch_size=[max(lengths.values(), default=0)])

    def __len__(self) -> int:
        return int(self.tensors.batch_size[0])

    def __contains__(self, name: str) -> bool:
        return name in self.keys()

    def __getitem__(self, index: str | int | slice | Sequence[int] | Sequence[bool] | Tensor) -> Any:
        """Return a column by name, a row as a dict by integer index, or a batch by slice, indices or mask."""
        if isinstance(index, str):
            return self.objects[index] if index in self.objects else self.tensors[index]
        if isinstance(index, int):
            return {name: self[name][index] for name in self.keys()}
        selector = index if isinstance(index, slice | Tensor) else list(index)
        return self._take_rows(torch.arange(len(self))[selector].numpy())

    def keys(self) -> list[str]:
        """Return the names of the tensor columns, followed by those of the object columns."""
        return [*map(str, self.tensors.keys()), *self.objects]

    def repeat(self, times: int | Sequence[int] | Tensor, interleave: bool = True) -> Self:
        """Repeat each row `times` times, which is one count or a count per row.

        Rows a, b become a, a, b, b with `interleave`, and a, b, a, b without it.
        """
        # NumPy, because a second torch thread pool in the driver stops the trainer's threads from spin-waiting.
        counts = np.asarray(times, np.int64)
        if (counts.ndim and counts.shape != (len(self),)) or (counts < 0).any():
            raise ValueError(f"times should be one count or {len(self)} counts, none negative; got {times}")
        indices = np.arange(len(self)).repeat(counts)
        copy_indices = np.arange(len(indices)) - np.searchsorted(indices, indices)
        return self._take_rows(indices if interleave else indices[copy_indices.argsort(stable=True)])

    def select(self, *names: str) -> Self:
        """Return a batch with only the columns `names`."""
        columns = {name: self[name] for name in names}
        objects = {name: columns.pop(name) for name in names if name in self.objects}
        return type(self)(columns, objects, self.meta)

    def split(self, size: int) -> list[Self]:
        """Split into batches of `size` rows. The last may have fewer."""
        if size < 1:
            raise ValueError(f"size should be at least 1; got {size}")
        starts = range(0, len(self), size)
        return [self._take_rows(np.arange(start, min(start + size, len(self)))) for start in starts]

    @classmethod
    def concat(cls, batches: Sequence["Batch"]) -> Self:
        """Concatenate the rows of `batches`. Raise ValueError if their columns differ or their `meta` conflicts."""
        if not batches or any(set(batch.keys()) != set(batches[0].keys()) for batch in batches):
            raise ValueError(f"concat needs batches with the same columns, not {[batch.keys() for batch in batches]}")
        tensors = {
            str(name): torch.cat([batch.tensors[name] for batch in batches]) for name, _ in batches[0].tensors.items()
        }
        objects = {name: [item for batch in batches for item in batch[name]] for name in batches[0].objects}
        return cls(tensors, objects, _merge_mappings(batch.meta for batch in batches))

    def union(self, other: "Batch") -> Self:
        """Return the columns and `meta` of both batches. Raise ValueError if a shared name has different values."""
        tensors = _merge_mappings(dict(batch.tensors.items()) for batch in (self, other))
        return type(self)(
            tensors, _merge_mappings([self.objects, other.objects]), _merge_mappings([self.meta, other.meta])
        )

    def _take_rows(self, indices: NDArray[np.int64]) -> Self:
        index_list = indices.tolist()
        objects = {name: [column[index] for index in index_list] for name, column in self.objects.items()}
        return type(self)(self.tensors[torch.from_numpy(indices)], objects, self.meta)


def _merge_mappings(mappings: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for mapping in mappings:
        for name, value in mapping.items():
            if not _are_equal(merged.setdefault(name, value), value):
                raise ValueError(f"the batches disagree on {name}")
    return merged


def _are_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    if hasattr(first, "shape") and hasattr(second, "shape"):
        return bool(first.shape == second.shape and (first == second).all())
    return bool(first == second)
