"""The `logging` section of the spec."""

from grpojob_api.base import Schema
from grpojob_api.spec.fields import NonEmptyString


class WandbSpec(Schema):
    """A Weights & Biases project."""

    project: NonEmptyString
    """The project name. The API key is read from `WANDB_API_KEY`."""
    entity: NonEmptyString | None = None
    """The team or user that owns the project. Unset: the API key's default entity."""


class LoggingSpec(Schema):
    """The experiment trackers that receive the metrics."""

    tensorboard: bool = False
    """Write each step's metrics to `tensorboard/` in the output directory."""
    wandb: WandbSpec | None = None
    """Send each step's metrics to Weights & Biases."""
