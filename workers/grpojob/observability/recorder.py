"""Writes each step and evaluation to the run files, Prometheus, the status, the trackers and the console."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from grpojob.errors import JobTimeoutError
from grpojob.observability.console import ConsoleReporter
from grpojob.observability.records import build_episode_record, replace_non_finite, summarize_training_step
from grpojob.observability.server import JobMonitor
from grpojob.observability.timeline import Timeline
from grpojob.observability.trackers import ExperimentTrackers
from grpojob.storage.layout import EVALUATIONS_FILE, METRICS_FILE
from grpojob.storage.run_directory import RunDirectory
from grpojob.types import Episode, Record
from grpojob_api.enums import Split
from grpojob_api.status import Progress

log = logging.getLogger(__name__)
_STEP_PHASES = ("rollout", "train", "weight_sync")


class Recorder:
    """Builds one record per step or evaluation and passes it to every output, so that they all agree.

    `step_records` and `evaluation_records` are those of earlier attempts, up to `resume_step`.
    """

    def __init__(
        self,
        *,
        run_directory: RunDirectory,
        monitor: JobMonitor,
        console: ConsoleReporter,
        trackers: ExperimentTrackers,
        timeline: Timeline,
        rewards_digest: str,
        resume_step: int,
        step_records: list[Record],
        evaluation_records: list[Record],
    ) -> None:
        self._run_directory = run_directory
        self._monitor = monitor
        self._console = console
        self._trackers = trackers
        self._timeline = timeline
        self._rewards_digest = rewards_digest
        self._resume_step = resume_step
        self._phase_seconds: dict[str, float] = {}
        self._stop_reason_counts: Counter[str] = Counter()
        self._last_step_record: Record = {}
        self._last_evaluation_record = evaluation_records[-1] if evaluation_records else {}
        for record in step_records:
            self._accumulate_step(record)
        if self._last_step_record.get("rewards_digest", rewards_digest) != rewards_digest:
            log.warning("the judgers or their code have changed since step %d", self._last_step_record["step"])
        self._update_progress()

    def has_evaluated(self, step: int) -> bool:
        """Return whether the latest evaluation, of this attempt or an earlier one, is that of `step`."""
        return self._last_evaluation_record.get("step") == step

    @contextmanager
    def measure_phase(self, phase: str) -> Iterator[None]:
        """Record the duration of the block as `phase`. A `JobTimeoutError` from the block is counted and re-raised."""
        self._console.set_phase(phase)
        self._monitor.record_progress()
        start_time = time.monotonic()
        try:
            with self._timeline.measure_phase(phase):
                yield
        except JobTimeoutError as error:
            if error.component:
                self._monitor.metrics.get_series("timeouts", error.component).inc()
            raise
        self._phase_seconds[phase] = time.monotonic() - start_time
        self._monitor.metrics.set_gauge("phase_seconds", phase, value=self._phase_seconds[phase])

    def record_step(self, step: int, episodes: list[Episode], stats: Record, reward_floor: float) -> Record:
        """Record a step with the trainer's `stats`, and return its record of metrics.jsonl.

        The phases `rollout`, `train` and `weight_sync` must have been measured.
        """
        phase_seconds = {phase: round(self._phase_seconds[phase], 3) for phase in _STEP_PHASES}
        record = replace_non_finite(
            {
                "step": step,
                **summarize_training_step(episodes, step, reward_floor),
                **stats,
                "step_seconds": round(sum(phase_seconds.values()), 3),
                "phase_seconds": phase_seconds,
                "rewards_digest": self._rewards_digest,
            }
        )
        try:
            self._run_directory.write_rollouts(step, map(build_episode_record, episodes))
        finally:  # the step is checkpointed even if its rollout file cannot be written
            self._accumulate_step(record)
            self._update_progress()
            self._run_directory.append_record(METRICS_FILE, record)
        self._monitor.metrics.record_step(record)
        self._trackers.write_record(Split.TRAIN, record)
        self._console.report_step(record)
        return record

    def record_evaluation(self, step: int, summary: Record) -> None:
        """Record the evaluation of the weights after `step`."""
        record = {"step": step} | summary
        self._last_evaluation_record = record
        self._run_directory.append_record(EVALUATIONS_FILE, record)
        self._monitor.metrics.set_gauge("reward_mean", Split.EVAL, value=record["reward_mean"])
        self._trackers.write_record(Split.EVAL, record)
        self._update_progress()
        self._console.report_evaluation(record)

    def _accumulate_step(self, record: Record) -> None:
        self._last_step_record = record
        self._stop_reason_counts.update(record["stop_reasons"])

    def _update_progress(self) -> None:
        step = max(self._last_step_record.get("step", 0), self._resume_step)
        self._monitor.metrics.set_gauge("step", value=step)
        self._monitor.progress = Progress(
            step=step,
            reward=_get_rounded_reward(self._last_step_record),
            eval_reward=_get_rounded_reward(self._last_evaluation_record),
            stop_reasons=dict(self._stop_reason_counts),
        )


def _get_rounded_reward(record: Record) -> float | None:
    reward_mean = record.get("reward_mean")
    return None if reward_mean is None else round(reward_mean, 4)
