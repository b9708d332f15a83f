"""Starts or resumes a run, identically on one machine and on a cluster."""

import logging
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from grpojob.agent.episode_runner import EpisodeRunner
from grpojob.checkpoint.export_manager import ExportManager
from grpojob.checkpoint.manager import CheckpointManager
from grpojob.data.loader import PromptLoader
from grpojob.data.sampler import SamplerState
from grpojob.driver.collector import RolloutCollector
from grpojob.driver.evaluation_inputs import EvaluationInputs
from grpojob.driver.loop import TrainingLoop
from grpojob.driver.runtime import JobRuntime
from grpojob.driver.step_health import StepHealth
from grpojob.errors import UserError, enforce_timeout
from grpojob.observability.console import ConsoleReporter, log_to_file
from grpojob.observability.recorder import Recorder
from grpojob.observability.report.builder import refresh_report, write_report_on_exit
from grpojob.observability.server import JobMonitor
from grpojob.observability.timeline import Timeline
from grpojob.observability.trackers import ExperimentTrackers, check_trackers_installed
from grpojob.planning.placement import Placement
from grpojob.planning.preflight import check_disk_space
from grpojob.storage.layout import CHECKPOINTS_DIRECTORY, LOG_FILE, is_run_directory
from grpojob.storage.local import FencingToken
from grpojob.storage.run_directory import RunDirectory, read_base_revision
from grpojob.types import Record
from grpojob.utils.checksums import hash_json
from grpojob.utils.hub import pin_revision
from grpojob.utils.signals import GracefulStop
from grpojob_api.constants import MODEL_LOAD_TIMEOUT_SECONDS
from grpojob_api.spec.job import Spec

log = logging.getLogger(__name__)


async def run_job(
    spec: Spec,
    placement: Placement,
    output_directory: Path,
    monitor: JobMonitor,
    fencing_token: FencingToken | None = None,
) -> None:
    """Train in `output_directory`, from its latest valid checkpoint if it has one, and export the model.

    Raise `UserError` for an invalid input, `ShutdownRequested` after a termination signal, and `JobError` for any
    other expected failure.
    """
    timeline = Timeline(output_directory.absolute())
    check_trackers_installed(spec)
    monitor.set_startup_stage("LoadingData", "loading the tokenizer, the data and the tools")
    stored_revision = read_base_revision(output_directory, spec.model)
    with _log_to_existing_run(output_directory):
        pinned_model = pin_revision(spec.model, stored_revision)
    async with JobRuntime(spec.model_copy(update={"model": pinned_model}), placement) as runtime:
        with _log_to_existing_run(output_directory):
            prompt_loader = await runtime.create_prompt_loader()
        identity = prompt_loader.get_identity() | {"model.revision": spec.model.revision}
        with RunDirectory(output_directory, identity, fencing_token, pinned_model.revision) as run_directory:
            attempt = _Attempt(
                prompt_loader=prompt_loader,
                runtime=runtime,
                placement=placement,
                run_directory=run_directory,
                checkpoints=CheckpointManager(run_directory),
                exports=ExportManager(run_directory),
                monitor=monitor,
                timeline=timeline,
            )
            await attempt.run()
    log.info("done; the model and report.html are in %s", run_directory.path)


async def start_collector(prompt_loader: PromptLoader, runtime: JobRuntime) -> RolloutCollector:
    """Start the judgers and the base model without a run directory, and return a collector at the first row."""
    await _start_judgers(prompt_loader, runtime)
    await runtime.start_model(prompt_loader, None)
    await _report_fast_paths(runtime, monitor=None)
    episode_runner = EpisodeRunner(prompt_loader, runtime.rollout, runtime.agent)
    return RolloutCollector(prompt_loader, episode_runner, runtime.reward_manager)


@dataclass(kw_only=True)
class _Attempt:
    """One start of a run: it finds the step to resume after, starts the components and runs the training loop."""

    prompt_loader: PromptLoader
    runtime: JobRuntime
    placement: Placement
    run_directory: RunDirectory
    checkpoints: CheckpointManager
    exports: ExportManager
    monitor: JobMonitor
    timeline: Timeline

    async def run(self) -> None:
        """Validate the run directory, which a rejection leaves unchanged, and then train in it."""
        path = self.run_directory.path
        total_steps = self.prompt_loader.spec.trainer.steps
        self.monitor.set_startup_stage("VerifyingCheckpoint", "verifying the newest checkpoint")
        step = self.checkpoints.find_resume_step()
        if step > total_steps:
            raise UserError(
                f"trainer.steps is {total_steps}, but {path} is already at step {step}; "
                "raise trainer.steps or choose another output directory"
            )
        needs_export = step < total_steps or not self.exports.is_current(step, self._get_export_inputs(step))
        if needs_export:
            self.exports.check_replaceable()

        self.run_directory.begin_attempt(step)
        with log_to_file(path / LOG_FILE), write_report_on_exit(path), self.timeline.record_attempt():
            refresh_report(path)
            self.checkpoints.quarantine_rejected(step)
            self.monitor.record_checkpoint(step)
            if needs_export:
                self._check_disk_space()
            await self._train_and_export(step, needs_export=needs_export)

    async def _train_and_export(self, resume_step: int, *, needs_export: bool) -> None:
        spec = self.prompt_loader.spec
        path = self.run_directory.path
        sampler_state = self._load_sampler_state(resume_step)

        self.monitor.set_startup_stage("StartingWorkers", "waiting for the pods to join, and starting the judgers")
        await _start_judgers(self.prompt_loader, self.runtime)
        rewards_digest = self.runtime.reward_manager.rewards_digest

        evaluation_inputs = EvaluationInputs(self.prompt_loader, rewards_digest)
        has_evaluation_set = bool(self.prompt_loader.eval_prompts)
        last_evaluation = self.run_directory.read_last_evaluation() if has_evaluation_set else None
        changed_inputs = evaluation_inputs.list_changes(last_evaluation) if last_evaluation else []
        needs_baseline = has_evaluation_set and (bool(changed_inputs) or not last_evaluation)

        # A baseline needs the base weights, so `evaluate_baseline` then loads the checkpoint.
        resume_from = self.checkpoints.get_path(resume_step) if resume_step and not needs_baseline else None
        collector = await self._start_model(resume_from, sampler_state)
        history = self.run_directory.truncate_after_step(
            resume_step, keep_evaluations=resume_step > 0 or not changed_inputs
        )
        with (
            ExperimentTrackers(spec, self.monitor.name, path, resume_step) as trackers,
            ConsoleReporter(resume_step, spec.trainer.steps) as console,
            GracefulStop() as graceful_stop,
        ):
            log.info("%s in %s", f"resuming after step {resume_step}" if resume_step else "training", path)
            recorder = Recorder(
                run_directory=self.run_directory,
                monitor=self.monitor,
                console=console,
                trackers=trackers,
                timeline=self.timeline,
                rewards_digest=rewards_digest,
                resume_step=resume_step,
                step_records=history.step_records,
                evaluation_records=history.evaluation_records,
            )
            loop = TrainingLoop(
                prompt_loader=self.prompt_loader,
                runtime=self.runtime,
                collector=collector,
                checkpoints=self.checkpoints,
                exports=self.exports,
                monitor=self.monitor,
                recorder=recorder,
                health=StepHealth(spec.algorithm.updates_per_batch, history.step_records),
                evaluation_inputs=evaluation_inputs,
                graceful_stop=graceful_stop,
                step=resume_step,
            )
            del history  # a long run's records would otherwise stay in memory
            self._register_gauges(loop)
            if needs_baseline:
                await loop.evaluate_baseline(changed_inputs)
            await loop.run(are_engine_weights_current=needs_baseline)
            if needs_export:
                await loop.export_model(self._get_export_inputs(loop.step))

    def _check_disk_space(self) -> None:
        path = self.run_directory.path
        check_disk_space(
            self.prompt_loader.spec,
            self.prompt_loader.model,
            self.placement,
            path,
            self.checkpoints.list_steps(),
            path / CHECKPOINTS_DIRECTORY,
        )

    def _load_sampler_state(self, step: int) -> SamplerState:
        sampler = self.prompt_loader.sampler
        return sampler.restore_state(self.checkpoints.read_sampler_state(step)) if step else sampler.create_state()

    async def _start_model(self, resume_from: Path | None, sampler_state: SamplerState) -> RolloutCollector:
        self.monitor.set_startup_stage("LoadingModel", f"loading {self.prompt_loader.spec.model.name}")
        await self.runtime.start_model(self.prompt_loader, resume_from)
        self.runtime.rollout.on_progress = self.monitor.record_progress
        await _report_fast_paths(self.runtime, self.monitor)
        return RolloutCollector(
            self.prompt_loader,
            EpisodeRunner(self.prompt_loader, self.runtime.rollout, self.runtime.agent),
            self.runtime.reward_manager,
            sampler_state=sampler_state,
            on_group=self.monitor.record_group,
        )

    def _get_export_inputs(self, step: int) -> Record:
        """Return everything that determines the files of an export at `step`."""
        lora = self.prompt_loader.spec.trainer.lora
        return {
            "checkpoint": self.checkpoints.read_checksum(step),
            "kind": lora.export if lora else "full",
            "chat_template": hash_json(self.prompt_loader.chat_template_override),
        }

    def _register_gauges(self, loop: TrainingLoop) -> None:
        """Bind the Prometheus gauges that are computed at each scrape."""
        get_series = self.monitor.metrics.get_series
        rollout = self.runtime.rollout
        reward_manager = self.runtime.reward_manager
        agent = self.runtime.agent
        get_series("checkpoint_age_seconds").set_function(lambda: time.monotonic() - loop.last_save_time)
        get_series("queue_depth", "rollout").set_function(lambda: rollout.inflight_count)
        get_series("queue_depth", "judger").set_function(lambda: reward_manager.inflight_count)
        get_series("queue_depth", "tool").set_function(lambda: agent.inflight_count if agent else 0)

        def is_replica_up(index: int) -> bool:
            return rollout.replica_health[index]

        for index in range(len(rollout.replica_health)):
            get_series("replica_up", str(index)).set_function(partial(is_replica_up, index))


def _log_to_existing_run(output_directory: Path) -> AbstractContextManager[None]:
    """Log to `run.log` if the run exists. A first start that fails early must not create the directory."""
    return log_to_file(output_directory / LOG_FILE) if is_run_directory(output_directory) else nullcontext()


async def _start_judgers(prompt_loader: PromptLoader, runtime: JobRuntime) -> None:
    await runtime.start_judgers()
    runtime.reward_manager.validate_datasets(prompt_loader.datasets)


async def _report_fast_paths(runtime: JobRuntime, monitor: JobMonitor | None) -> None:
    async with enforce_timeout(MODEL_LOAD_TIMEOUT_SECONDS, "the results of the trainer's fast path checks"):
        checks = await runtime.trainer.get_fast_path_checks()
    for check in checks:
        if check.failure:
            log.warning("the fast path %s is disabled, so the job runs more slowly: %s", check.path, check.failure)
        if monitor:
            monitor.metrics.get_series("fast_path_enabled", check.path).set(not check.failure)
