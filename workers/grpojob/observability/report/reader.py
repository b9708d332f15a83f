"""Reads the fields of the run files that the report uses, and validates their types."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from pydantic import PositiveInt, TypeAdapter

from grpojob.observability.timeline import TIMELINE_FILE
from grpojob.storage.journal import scan_lines
from grpojob.storage.layout import EVALUATIONS_FILE, METRICS_FILE, get_rollout_path

_OTHER_PHASE = "other"
"""The time between phases, such as that of writing rollout files."""


class JudgerSummary(TypedDict):
    """One judger's statistics over a step or an evaluation."""

    outcomes: dict[str, PositiveInt]
    means: dict[str, float | None]
    error: NotRequired[str]


class SummaryRecord(TypedDict):
    """The fields that lines of metrics.jsonl and eval.jsonl share."""

    step: int
    reward_mean: float | None
    unscored: int
    stop_reasons: dict[str, PositiveInt]
    judgers: dict[str, JudgerSummary]
    dropped_prompts: int
    error: NotRequired[str]


class StepRecord(SummaryRecord):
    """A line of metrics.jsonl."""

    episodes: PositiveInt
    completion_tokens: int
    phase_seconds: dict[str, float]
    entropy: float | None
    grad_norm: float | None
    no_signal_fraction: float
    logprob_mismatch_mean: float | None
    skipped_updates: int
    rewards_digest: str


class EvaluationRecord(SummaryRecord):
    """A line of eval.jsonl."""

    episodes: int
    changed: NotRequired[list[str]]
    """The inputs that differ from those of the earlier evaluations."""


class JudgementRecord(TypedDict):
    """One judger's result for one episode."""

    outcome: str
    score: float | None
    error: NotRequired[str]


class EpisodeRecord(TypedDict):
    """A line of a rollout file."""

    group: int
    messages: list[dict[str, Any]]
    response: str
    reward: float | None
    advantage: float | None
    stop_reason: str
    completion_tokens: int
    judgers: dict[str, JudgementRecord]
    error: NotRequired[str]


class TimelineRecord(TypedDict):
    """A line of timeline.jsonl."""

    attempt: str
    elapsed_seconds: float
    phase: NotRequired[str]
    seconds: NotRequired[float]
    outcome: NotRequired[str]
    error: NotRequired[str]


_STEP_ADAPTER = TypeAdapter(StepRecord)
_EVALUATION_ADAPTER = TypeAdapter(EvaluationRecord)
_EPISODE_ADAPTER = TypeAdapter(EpisodeRecord)
_TIMELINE_ADAPTER = TypeAdapter(TimelineRecord)


class RunReader:
    """A read-only view of a run, which may be in progress. Invalid lines are skipped and listed in `invalid_lines`."""

    def __init__(self, run_directory: Path) -> None:
        self._directory = run_directory
        self.invalid_lines: dict[str, list[int]] = defaultdict(list)
        """The numbers of the skipped lines, by the file's path in the run directory."""
        self.steps = self._read_records(run_directory / METRICS_FILE, _STEP_ADAPTER)
        self.evaluations = self._read_records(run_directory / EVALUATIONS_FILE, _EVALUATION_ADAPTER)
        self.attempts = _summarize_attempts(self._read_records(run_directory / TIMELINE_FILE, _TIMELINE_ADAPTER))

    def get_comparable_evaluations(self) -> list[EvaluationRecord]:
        """Return the evaluations since the last change of the evaluation set, its settings or the judgers."""
        start = max((index for index, record in enumerate(self.evaluations) if "changed" in record), default=0)
        return self.evaluations[start:]

    def read_episodes(self, step: int, max_bytes: int) -> list[EpisodeRecord]:
        """Return the groups that end within `max_bytes` of the step's rollout file, or else part of the first."""
        path = get_rollout_path(self._directory, step)
        episodes = self._read_records(path, _EPISODE_ADAPTER, max_bytes)
        if episodes and path.stat().st_size > max_bytes:
            return [episode for episode in episodes if episode["group"] != episodes[-1]["group"]] or episodes
        return episodes

    def _read_records[T](self, path: Path, adapter: TypeAdapter[T], max_bytes: int = -1) -> list[T]:
        def parse_line(text: bytes) -> T:
            return adapter.validate_json(text.decode("utf-8-sig", errors="replace"))

        records = []
        for line in scan_lines(path, parse_line, max_bytes):
            if line.record is not None:
                records.append(line.record)
            elif line.is_complete:
                self.invalid_lines[str(path.relative_to(self._directory))].append(line.line_number)
        return records


@dataclass
class Attempt:
    """The wall time and the outcome of one attempt."""

    wall_seconds: float = 0.0
    phase_seconds: Counter[str] = field(default_factory=Counter)
    outcome: str | None = None
    """None while the attempt runs, and after a kill."""
    error: str = ""


def _summarize_attempts(timeline: list[TimelineRecord]) -> list[Attempt]:
    """Return the attempts in the order in which they started."""
    attempts: dict[str, Attempt] = {}
    for record in timeline:
        attempt = attempts.setdefault(record["attempt"], Attempt())
        attempt.wall_seconds = record["elapsed_seconds"]
        if "phase" in record:
            attempt.phase_seconds.update({record["phase"]: record.get("seconds", 0.0)})
        if "outcome" in record:
            attempt.outcome = record["outcome"]
            attempt.error = record.get("error", "")
    return list(attempts.values())


def compute_wall_time_by_phase(attempts: list[Attempt]) -> dict[str, float]:
    """Return the seconds of each phase, longest first. They sum to the wall time of all attempts."""
    seconds = sum((attempt.phase_seconds for attempt in attempts), Counter[str]())
    seconds += Counter({_OTHER_PHASE: sum(attempt.wall_seconds for attempt in attempts) - seconds.total()})
    return dict(seconds.most_common())
