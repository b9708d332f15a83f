"""The statistics of a training step. The driver reads them, so this module imports no torch."""

from dataclasses import asdict, dataclass


@dataclass(kw_only=True)
class UpdateStats:
    """The trainer's part of a line of metrics.jsonl. The field names are that file's public keys."""

    loss: float = 0.0
    kl: float = 0.0
    clip_fraction: float = 0.0
    learning_rate: float = 0.0
    grad_norm: float = 0.0
    """The gradient's L2 norm before clipping."""
    logprob_mismatch_max: float | None = 0.0
    """None, like the mean, if no token was sampled with the trainer's current weights."""
    logprob_mismatch_mean: float | None = 0.0
    logprob_drift_mean: float = 0.0
    trained_tokens: int = 0
    forward_tokens: int = 0
    saved_tokens: int = 0
    """The tokens that prefix sharing removed from the forward pass."""
    skipped_updates: int = 0

    def to_record(self) -> dict[str, float | None]:
        """Return the values by their keys in metrics.jsonl."""
        return asdict(self)
