"""Definitions of the Prometheus metrics that a job and the operator export. docs/metrics.md is generated from them."""

from typing import Literal, NamedTuple


class Metric(NamedTuple):
    """The definition of one Prometheus metric family."""

    kind: Literal["counter", "gauge", "histogram"]
    description: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()


JOB_PREFIX = "grpojob_"
OPERATOR_PREFIX = "grpojob_operator_"
_LATENCY_BUCKETS = (0.005, 0.02, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TOKEN_COUNT_BUCKETS = tuple(2**exponent for exponent in range(3, 17))

JOB_METRICS = {
    "episodes": Metric("counter", "Finished episodes, by stop reason.", labels=("stop_reason", "split")),
    "timeouts": Metric("counter", "Expired timeouts, by component.", labels=("component",)),
    "judgements": Metric("counter", "Judger calls, by outcome.", labels=("judger", "outcome")),
    "step": Metric("gauge", "The last finished training step."),
    "planned_steps": Metric("gauge", "The job's final step, trainer.steps."),
    "reward_mean": Metric(
        "gauge",
        "Mean reward of the last step or evaluation. A failed episode counts as the lowest known reward.",
        labels=("split",),
    ),
    "judger_score_mean": Metric("gauge", "Mean unweighted score of each judger in the last step.", labels=("judger",)),
    "stop_reason_reward_mean": Metric(
        "gauge", "Mean reward in the last step, by stop reason.", labels=("stop_reason",)
    ),
    "no_signal_ratio": Metric("gauge", "Fraction of the last step's groups in which every advantage is zero."),
    "loss": Metric("gauge", "Loss of the last step's first optimizer update."),
    "entropy": Metric("gauge", "Estimated entropy of the last step's sampling distribution, in nats per token."),
    "kl": Metric("gauge", "KL divergence from the reference model. It is 0 unless algorithm.klCoef is set."),
    "clip_ratio": Metric("gauge", "Fraction of trained tokens that were clipped in the last optimizer update."),
    "grad_norm": Metric("gauge", "Gradient norm of the last step's first optimizer update, before clipping."),
    "learning_rate": Metric("gauge", "Learning rate of the last step."),
    "logprob_mismatch": Metric(
        "gauge", "Absolute difference between the engine's and the trainer's logprobs, in nats.", labels=("statistic",)
    ),
    "staleness": Metric(
        "gauge", "Age, in steps, of the weights that sampled the last step's tokens.", labels=("statistic",)
    ),
    "completion_length": Metric("histogram", "Sampled tokens per training episode.", buckets=_TOKEN_COUNT_BUCKETS),
    "generated_tokens": Metric("counter", "Sampled tokens, including those of evaluations."),
    "tokens_per_second": Metric("gauge", "Sampled tokens of the last step, divided by the step's duration."),
    "forward_tokens": Metric("counter", "Tokens in the trainer's forward passes."),
    "saved_tokens": Metric("counter", "Tokens that prefix sharing removed from the trainer's forward passes."),
    "forks": Metric("counter", "Rewrites of an episode's token history."),
    "phase_seconds": Metric("gauge", "Duration of the latest run of each phase.", labels=("phase",)),
    "tool_seconds": Metric("histogram", "Tool call latency, including queueing.", buckets=_LATENCY_BUCKETS),
    "judger_seconds": Metric(
        "histogram", "Judger call latency, including queueing.", labels=("judger",), buckets=_LATENCY_BUCKETS
    ),
    "queue_depth": Metric("gauge", "Requests that are queued or in flight.", labels=("queue",)),
    "replica_up": Metric("gauge", "1 if the engine replica with this index is healthy, else 0.", labels=("replica",)),
    "engine_replacements": Metric("gauge", "Engine replicas replaced in this attempt."),
    "fast_path_enabled": Metric(
        "gauge",
        "1 if a fast path passed its start-up check on every rank, else 0. Absent if unsupported.",
        labels=("path",),
    ),
    "checkpoint_age_seconds": Metric("gauge", "Time since the last checkpoint, or since the start of this attempt."),
    "idle_seconds": Metric("gauge", "Time since a group of episodes or a phase last finished."),
}
OPERATOR_METRICS = {
    "jobs": Metric("gauge", "Jobs, by phase.", labels=("phase",)),
    "restarts": Metric("counter", "Restarted attempts, by cause.", labels=("namespace", "grpojob", "cause")),
    "reconcile_seconds": Metric("histogram", "Duration of one reconcile.", buckets=_LATENCY_BUCKETS),
    "reconcile_errors": Metric("counter", "Reconciles that raised an error."),
}
