"""Selective activation checkpointing for the oneDNN kernels.

torch's `create_selective_checkpoint_contexts` does the same job, but it dispatches every operator through Python,
allocates the saved tensors anew in every pass, and raises if a model modifies one in place.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from grpojob.platforms.interface import CheckpointContexts

type Compute = Callable[[], Tensor]
type _Handler = Callable[[Compute], Tensor]

_handler = ContextVar[_Handler]("activation_cache_handler", default=lambda compute: compute())


def compute_cached(compute: Compute) -> Tensor:
    """Return `compute()`, or its saved output while a block is recomputed under an `ActivationCache`."""
    return _handler.get()(compute)


class ActivationCache:
    """Saves copies of kernel outputs in float32 slabs that every pass reuses, because page faults are slow.

    It saves copies because a model may modify an output in place. Outputs beyond `max_elements`, 1.75 GiB by default,
    are recomputed.
    """

    def __init__(self, *, slab_elements: int, max_elements: int = 7 << 26) -> None:
        self._slab_elements = slab_elements
        self._max_elements = max_elements
        self._slabs: list[Tensor] = []
        self.reset()

    def reset(self) -> None:
        """Mark every slab as free. The previous pass's backward must have finished."""
        self._free_slabs = deque(self._slabs)
        self._slab_remainder = torch.empty(0)

    def create_contexts(self) -> CheckpointContexts:
        """Return a context that saves one block's outputs, and one that replays them in the same order."""
        saved_outputs = deque[Tensor | None]()

        def record_output(compute: Compute) -> Tensor:
            output = compute()
            saved_outputs.append(self._save_copy(output))
            return output

        def replay_output(compute: Compute) -> Tensor:
            output = saved_outputs.popleft()
            return compute() if output is None else output

        return _use_handler(record_output), _use_handler(replay_output)

    def _save_copy(self, output: Tensor) -> Tensor | None:
        """Return a copy of `output` in a slab, or None if the cache is full."""
        element_count = output.numel()
        while len(self._slab_remainder) < element_count:
            if not self._free_slabs:
                if sum(map(len, self._slabs)) + element_count > self._max_elements:
                    return None
                self._slabs.append(torch.empty(max(self._slab_elements, element_count)))
                self._free_slabs.append(self._slabs[-1])
            self._slab_remainder = self._free_slabs.popleft()
        destination = self._slab_remainder[:element_count]
        self._slab_remainder = self._slab_remainder[element_count:]
        return destination.view(output.shape).copy_(output)


@contextmanager
def _use_handler(handler: _Handler) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
