"""The training loop: collect, train, update the engines' weights, save and evaluate."""

import asyncio
import logging
import time
from collections.abc import Awaitable
from contextlib import aclosing
from dataclasses import dataclass, field

from grpojob.checkpoint.export_manager import ExportManager
from grpojob.checkpoint.manager import CheckpointManager
from grpojob.data.loader import PromptLoader
from grpojob.driver.collector import RolloutBatch, RolloutCollector
from grpojob.driver.evaluation_inputs import EvaluationInputs
from grpojob.driver.runtime import JobRuntime
from grpojob.driver.step_health import StepHealth
from grpojob.errors import JobError, JobTimeoutError, enforce_timeout, get_first_line
from grpojob.observability.recorder import Recorder
from grpojob.observability.records import summarize_evaluation
from grpojob.observability.server import JobMonitor
from grpojob.trainer.stats import UpdateStats
from grpojob.types import Record
from grpojob.utils.signals import GracefulStop, ShutdownRequested
from grpojob_api.enums import Component

log = logging.getLogger(__name__)
TRAINER_PROBE_TIMEOUT_SECONDS = 60


@dataclass(kw_only=True)
class TrainingLoop:
    """Drives one attempt's steps, evaluations, checkpoints and export.

    A termination signal interrupts rollouts, weight updates and evaluations, but never a call to the trainer.
    """

    prompt_loader: PromptLoader
    runtime: JobRuntime
    collector: RolloutCollector
    checkpoints: CheckpointManager
    exports: ExportManager
    monitor: JobMonitor
    recorder: Recorder
    health: StepHealth
    evaluation_inputs: EvaluationInputs
    graceful_stop: GracefulStop
    step: int
    """The last finished step."""
    last_save_time: float = field(default_factory=time.monotonic)

    async def run(self, *, are_engine_weights_current: bool) -> None:
        """Train up to `trainer.steps`. On any exit, save the last finished step if the trainer still holds it."""
        try:
            async with aclosing(self.collector):
                if not are_engine_weights_current:
                    await self._update_weights(self.step)
                await self._evaluate_if_due()
                while self.step < self.prompt_loader.spec.trainer.steps:
                    await self._run_step()
                    await self._save_if_due()  # first, so that a kill during a long evaluation loses no step
                    await self._evaluate_if_due()
            await self._save_checkpoint()
        except ShutdownRequested:
            await self._save_checkpoint()
            raise
        except BaseException as error:
            await self._save_after_failure(error)
            raise

    async def _run_step(self) -> None:
        batch = await self._collect_batch()
        stats = await self._train_on_batch(batch)
        try:
            await self._update_weights(self.step)
        finally:  # the step has finished, even if the run stops here
            record = self._record_step(batch, stats)
        self.health.check_step(record, batch.episodes)

    async def evaluate_baseline(self, changed_inputs: list[str]) -> None:
        """Evaluate the base weights, which the trainer must hold. On a resume, then load and evaluate the checkpoint.

        On return, the engines have the weights of the last finished step.
        """
        if changed_inputs:
            log.warning(
                "changed since the last evaluation: %s; evaluating the base model again", ", ".join(changed_inputs)
            )
        await self._update_weights(0)
        await self._run_evaluation(0, changed_inputs)
        if self.step:
            await self.graceful_stop.run_interruptible(self.runtime.weight_sync.prepare_for_training())
            await self._run_trainer_phase(
                "checkpoint", self.checkpoints.load_checkpoint(self.runtime.trainer, self.step)
            )
            await self._update_weights(self.step)
            await self._run_evaluation(self.step)

    async def export_model(self, inputs: Record) -> None:
        """Write `model/` unless it is current for `inputs`. Raise `JobError` if the run ended on failed steps."""
        self.health.check_before_export()
        if self.exports.is_current(self.step, inputs):
            return
        with self.exports.stage_export(self.step, inputs) as directory:
            await self._run_trainer_phase("export", self.runtime.trainer.export_model(directory))
            if chat_template := self.prompt_loader.chat_template_override:
                (directory / "chat_template.jinja").write_text(chat_template, encoding="utf-8")
                (directory / "chat_template.json").unlink(missing_ok=True)  # a processor would prefer it

    async def _collect_batch(self) -> RolloutBatch:
        with self.recorder.measure_phase("rollout"):
            batch = await self.graceful_stop.run_interruptible(self.collector.collect_step(self.step + 1))
            await self.graceful_stop.run_interruptible(self.runtime.weight_sync.prepare_for_training())
        return batch

    async def _train_on_batch(self, batch: RolloutBatch) -> UpdateStats:
        stats = await self._run_trainer_phase("train", self.runtime.trainer.step(batch.trajectories))
        self.step += 1
        self.collector.mark_trained(batch)
        return stats

    async def _update_weights(self, version: int) -> None:
        with self.recorder.measure_phase("weight_sync"):
            await self.graceful_stop.run_interruptible(self.runtime.weight_sync.update_weights(version))

    def _record_step(self, batch: RolloutBatch, stats: UpdateStats) -> Record:
        fields = stats.to_record() | {
            "dropped_prompts": batch.dropped_prompt_count,
            "engine_replacements": self.runtime.rollout.replacement_count,
        }
        return self.recorder.record_step(self.step, batch.episodes, fields, self.runtime.reward_manager.reward_floor)

    async def _evaluate_if_due(self) -> None:
        spec = self.prompt_loader.spec
        is_due = self.step % spec.evaluation.every_steps == 0 or self.step == spec.trainer.steps
        if self.prompt_loader.eval_prompts and is_due and not self.recorder.has_evaluated(self.step):
            await self._run_evaluation(self.step)

    async def _run_evaluation(self, step: int, changed_inputs: list[str] | None = None) -> None:
        with self.recorder.measure_phase("eval"):
            episodes = await self.graceful_stop.run_interruptible(self.collector.collect_evaluation(step))
        summary = summarize_evaluation(
            episodes,
            self.prompt_loader.eval_row_count,
            self.prompt_loader.spec.evaluation,
            self.runtime.reward_manager.reward_floor,
        )
        summary["inputs"] = self.evaluation_inputs.digests
        if changed_inputs:
            summary["changed"] = changed_inputs
        self.recorder.record_evaluation(step, summary)

    async def _save_if_due(self) -> None:
        schedule = self.prompt_loader.spec.checkpoint
        if time.monotonic() - self.last_save_time >= schedule.every_seconds or self.step % schedule.every_steps == 0:
            await self._save_checkpoint()

    async def _save_checkpoint(self) -> None:
        """Save the last finished step unless it has a checkpoint, and then prune."""
        if self._has_unsaved_step():
            sampler_state = self.collector.trained_state.to_dict()
            await self._run_trainer_phase(
                "checkpoint", self.checkpoints.save_checkpoint(self.runtime.trainer, self.step, sampler_state)
            )
            self.monitor.record_checkpoint(self.step)
            self.last_save_time = time.monotonic()
        await asyncio.to_thread(self.checkpoints.prune_oldest, self.prompt_loader.spec.checkpoint.keep)

    def _has_unsaved_step(self) -> bool:
        return self.step > 0 and self.step not in self.checkpoints.list_steps()

    async def _save_after_failure(self, failure: BaseException) -> None:
        """Log a failed save instead of raising it, since `failure` is the cause that the user needs."""
        try:
            if self._has_unsaved_step():
                await self._check_trainer_state(failure)
                await self._save_checkpoint()
                log.info("saved step %d before exiting", self.step)
        except Exception as error:
            log.warning("cannot save step %d before exiting: %s", self.step, get_first_line(error))

    async def _check_trainer_state(self, failure: BaseException) -> None:
        """Raise `JobError` unless every rank is idle and holds exactly the weights of the last finished step."""
        if isinstance(failure, JobTimeoutError) and failure.component is Component.STEP:
            raise JobError("the trainer is not responding")
        async with enforce_timeout(TRAINER_PROBE_TIMEOUT_SECONDS, "the trainer to become idle"):
            finished_steps = await self.runtime.trainer.get_finished_steps()
        if set(finished_steps) != {self.step}:
            raise JobError(f"step {self.step + 1} had already changed the weights when it failed")

    async def _run_trainer_phase[T](self, phase: str, call: Awaitable[T]) -> T:
        """Await `call` under `trainer.timeoutSeconds`, and record its duration as `phase`."""
        timeout_seconds = self.prompt_loader.spec.trainer.timeout_seconds
        description = f"the trainer's {phase} phase (trainer.timeoutSeconds)"
        with self.recorder.measure_phase(phase):
            async with enforce_timeout(timeout_seconds, description, Component.STEP):
                return await call
