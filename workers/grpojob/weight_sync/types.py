"""The training loop's interface to weight sync."""

from typing import Protocol, override


class WeightSync(Protocol):
    """Keeps the rollout backend's weights equal to the trainer's."""

    async def prepare_for_training(self) -> None:
        """Return once the trainer may change its weights. `update_weights` must follow."""

    async def update_weights(self, version: int) -> None:
        """Make all further tokens, also those of running requests, come from the trainer's current weights."""


class SharedWeights(WeightSync):
    """The weight sync of the embedded engine, which needs none.

    That engine reads the trainer's weights and version directly, and runs in the same thread as the training step.
    """

    @override
    async def prepare_for_training(self) -> None:
        return

    @override
    async def update_weights(self, version: int) -> None:
        return
