"""Render docs/metrics.md. tests/api/test_metrics.py checks its key mapping against a training run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from grpojob_api.metrics import JOB_METRICS, JOB_PREFIX, OPERATOR_METRICS, OPERATOR_PREFIX, Metric


@dataclass(frozen=True)
class RecordSeries:
    """The Prometheus series that corresponds to one key of metrics.jsonl."""

    key: str
    """A dotted path within a record. An upper-case component is a placeholder for a label value."""
    name: str
    """The series name without `JOB_PREFIX`."""
    labels: dict[str, str] = field(default_factory=dict)
    includes_evaluation: bool = False
    """Whether the series also counts evaluation episodes, which metrics.jsonl does not."""

    @property
    def is_cumulative(self) -> bool:
        """Whether the series is the sum of the key over the attempt's steps, rather than its latest value."""
        return self.name not in JOB_METRICS or JOB_METRICS[self.name].kind != "gauge"


RECORD_SERIES = [
    RecordSeries("step", "step"),
    RecordSeries("reward_mean", "reward_mean", {"split": "train"}),
    RecordSeries("reward_by_stop_reason.REASON", "stop_reason_reward_mean", {"stop_reason": "REASON"}),
    RecordSeries("no_signal_fraction", "no_signal_ratio"),
    RecordSeries("judgers.NAME.means.score", "judger_score_mean", {"judger": "NAME"}),
    RecordSeries(
        "judgers.NAME.outcomes.OUTCOME",
        "judgements_total",
        {"judger": "NAME", "outcome": "OUTCOME"},
        includes_evaluation=True,
    ),
    RecordSeries("stop_reasons.REASON", "episodes_total", {"split": "train", "stop_reason": "REASON"}),
    RecordSeries("episodes", "completion_length_count"),
    RecordSeries("completion_tokens", "completion_length_sum"),
    RecordSeries("completion_tokens", "generated_tokens_total", includes_evaluation=True),
    RecordSeries("forks", "forks_total", includes_evaluation=True),
    RecordSeries("loss", "loss"),
    RecordSeries("entropy", "entropy"),
    RecordSeries("kl", "kl"),
    RecordSeries("clip_fraction", "clip_ratio"),
    RecordSeries("grad_norm", "grad_norm"),
    RecordSeries("learning_rate", "learning_rate"),
    RecordSeries("logprob_mismatch_mean", "logprob_mismatch", {"statistic": "mean"}),
    RecordSeries("logprob_mismatch_max", "logprob_mismatch", {"statistic": "max"}),
    RecordSeries("staleness_mean", "staleness", {"statistic": "mean"}),
    RecordSeries("staleness_max", "staleness", {"statistic": "max"}),
    RecordSeries("forward_tokens", "forward_tokens_total"),
    RecordSeries("saved_tokens", "saved_tokens_total"),
    RecordSeries("engine_replacements", "engine_replacements"),
    RecordSeries("phase_seconds.PHASE", "phase_seconds", {"phase": "PHASE"}),
]
UNEXPORTED_KEYS = [
    "scored_reward_mean",
    "reward_floor",
    "unscored",
    "failed",
    "turns",
    "dropped_prompts",
    "logprob_drift_mean",
    "trained_tokens",
    "skipped_updates",
    "step_seconds",
    "rewards_digest",
]
"""The keys of every metrics.jsonl record that have no series."""


def render_metrics_reference() -> str:
    """Return the Markdown page that lists every series, and maps the keys of metrics.jsonl to them."""
    unexported_keys = ", ".join(f"`{key}`" for key in UNEXPORTED_KEYS)
    sections = [
        "# Metrics\n",
        "## Job series\n",
        "Each series also has the label `grpojob`, which is the job's name.\n",
        _render_series_table(JOB_PREFIX, JOB_METRICS),
        "## Keys of metrics.jsonl\n",
        "[Running](running.md) defines the keys. An upper-case word is a placeholder for a label value. A sum\n"
        "restarts from 0 with each attempt, and also includes the episodes of a step that has not finished.\n",
        render_table(("key", "series", "value"), map(_build_record_row, RECORD_SERIES)),
        f"These keys have no series: {unexported_keys}.\n",
        "## Operator series\n",
        _render_series_table(OPERATOR_PREFIX, OPERATOR_METRICS),
    ]
    return "\n".join(sections)


def render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table that ends with a newline."""
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _render_series_table(prefix: str, metrics: dict[str, Metric]) -> str:
    rows = []
    for name, metric in metrics.items():
        suffix = "_total" if metric.kind == "counter" else ""
        labels = ", ".join(f"`{label}`" for label in metric.labels)
        rows.append((f"`{prefix}{name}{suffix}`", metric.kind, labels, metric.description))
    return render_table(("series", "type", "labels", "description"), rows)


def _build_record_row(series: RecordSeries) -> tuple[str, str, str]:
    matchers = ", ".join(f'{label}="{value}"' for label, value in series.labels.items())
    selector = f"{JOB_PREFIX}{series.name}{{{matchers}}}" if matchers else f"{JOB_PREFIX}{series.name}"
    value = "sum over steps" if series.is_cumulative else "last step"
    return f"`{series.key}`", f"`{selector}`", f"{value} and evaluations" if series.includes_evaluation else value
