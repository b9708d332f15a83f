"""The job's Prometheus series, as `grpojob_api.metrics` declares them."""

import itertools
import math
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

from grpojob.types import Episode, Record, count_sampled_tokens
from grpojob_api.enums import Component, Outcome, Split, StopReason
from grpojob_api.metrics import JOB_METRICS, JOB_PREFIX
from grpojob_api.spec.job import GRPOJob

_METRIC_TYPES: dict[str, Any] = {"counter": Counter, "gauge": Gauge, "histogram": Histogram}
_TIMEOUT_COMPONENTS = {StopReason.TIMEOUT: Component.ROLLOUT, StopReason.MAX_TIME: Component.EPISODE}
_RECORD_KEYS_BY_GAUGE = {
    "loss": "loss",
    "entropy": "entropy",
    "kl": "kl",
    "grad_norm": "grad_norm",
    "learning_rate": "learning_rate",
    "engine_replacements": "engine_replacements",
    "clip_ratio": "clip_fraction",
    "no_signal_ratio": "no_signal_fraction",
}


class PrometheusMetrics:
    """A registry of one job's series, each labelled with the job's name."""

    def __init__(self, job: GRPOJob) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()
        self._job_name = job.metadata.name
        self._families: dict[str, Any] = {}
        self._series: dict[tuple[str, ...], Any] = {}
        values_by_label: dict[str, Any] = {
            "stop_reason": StopReason,
            "split": Split,
            "component": Component,
            "outcome": Outcome,
            "judger": [judger.name for judger in job.spec.judgers],
        }
        for name, metric in JOB_METRICS.items():
            metric_type = _METRIC_TYPES[metric.kind]
            options = {"buckets": metric.buckets} if metric.buckets else {}
            self._families[name] = metric_type(
                JOB_PREFIX + name, metric.description, ["grpojob", *metric.labels], registry=self.registry, **options
            )
            if metric_type is not Gauge:  # start at 0, or rate() would miss the first increment
                for label_values in itertools.product(*(values_by_label[label] for label in metric.labels)):
                    self.get_series(name, *label_values)
        self.set_gauge("planned_steps", value=job.spec.trainer.steps)

    def get_series(self, name: str, *label_values: str) -> Any:
        """Return the counter, gauge or histogram of a metric in `JOB_METRICS`, which is created on first use."""
        if (key := (name, *label_values)) not in self._series:
            self._series[key] = self._families[name].labels(self._job_name, *label_values)
        return self._series[key]

    def set_gauge(self, name: str, *label_values: str, value: float | None) -> None:
        """Set a gauge to `value`, or to NaN if that is None."""
        self.get_series(name, *label_values).set(math.nan if value is None else value)

    def record_episodes(self, episodes: list[Episode], split: Split) -> None:
        """Add scored episodes to the counters and histograms."""
        for episode in episodes:
            token_count = count_sampled_tokens(episode.segments)
            self.get_series("episodes", episode.stop_reason, split).inc()
            self.get_series("generated_tokens").inc(token_count)
            self.get_series("forks").inc(episode.fork_count)
            self.get_series("timeouts", Component.TOOL).inc(episode.tool_timeouts)
            if split is Split.TRAIN:
                self.get_series("completion_length").observe(token_count)
            if component := _TIMEOUT_COMPONENTS.get(episode.stop_reason):
                self.get_series("timeouts", component).inc()
            for elapsed_seconds in episode.tool_seconds:
                self.get_series("tool_seconds").observe(elapsed_seconds)
            for judger, judgement in episode.judgements.items():
                self.get_series("judgements", judger, judgement.outcome).inc()
                self.get_series("judger_seconds", judger).observe(episode.judger_seconds[judger])
                if judgement.outcome is Outcome.TIMEOUT:
                    self.get_series("timeouts", Component.JUDGER).inc()

    def record_step(self, record: Record) -> None:
        """Update the per-step series from a record of metrics.jsonl."""
        self.set_gauge("reward_mean", Split.TRAIN, value=record["reward_mean"])
        self.set_gauge("tokens_per_second", value=record["completion_tokens"] / max(record["step_seconds"], 1e-3))
        for name, key in _RECORD_KEYS_BY_GAUGE.items():
            self.set_gauge(name, value=record[key])
        for name, statistic in itertools.product(("logprob_mismatch", "staleness"), ("mean", "max")):
            self.set_gauge(name, statistic, value=record[f"{name}_{statistic}"])
        for reason in StopReason:
            self.set_gauge("stop_reason_reward_mean", reason, value=record["reward_by_stop_reason"].get(reason))
        for judger, summary in record["judgers"].items():
            self.set_gauge("judger_score_mean", judger, value=summary["means"].get("score"))
        for name in ("forward_tokens", "saved_tokens"):
            self.get_series(name).inc(record[name])
