"""The `checkpoint` section of the spec."""

from grpojob_api.base import Schema
from grpojob_api.spec.fields import Count, Seconds


class CheckpointSpec(Schema):
    """The checkpoint schedule and retention."""

    every_steps: Count = 50
    """Steps between checkpoints. A checkpoint is also saved after the last step and on a graceful shutdown."""
    every_seconds: Seconds = 1800
    """A checkpoint is also saved after a step that ends at least this long after the previous checkpoint."""
    keep: Count = 2
    """Number of most recent checkpoints to keep."""
