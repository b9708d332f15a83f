"""Runs the real driver, sampler and run directory in milliseconds, with a trainer whose weights are a counter."""

import asyncio
import itertools
import os
from collections.abc import Callable, Container, Iterator
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import load_file, save

from grpojob.checkpoint.metadata import write_shard_checksum
from grpojob.data import loader
from grpojob.driver import job as driver
from grpojob.observability.server import JobMonitor
from grpojob.planning.placement import Placement
from grpojob.storage.layout import SHARD_KINDS, get_shard_path
from grpojob.trainer.stats import UpdateStats
from grpojob.types import Episode
from grpojob.utils.checksums import hash_files
from grpojob_api.enums import StopReason
from grpojob_api.spec.job import GRPOJob
from tests.utils import tiny_models

_MUTATING_CALLS = ("rename", "replace", "unlink", "rmdir", "mkdir", "fsync")


def read_files(directory):
    """Return the content of every file below `directory`, by path."""
    paths = (parent / name for parent, _, names in directory.walk(follow_symlinks=True) for name in names)
    return {path: path.read_bytes() for path in paths if path.exists()}


class SimulatedKill(BaseException):
    """Simulates SIGKILL: once it is raised, no file system call has an effect."""


@dataclass
class CounterTrainer:
    """A `TrainerGroup` of one rank, whose weights are the number of finished steps."""

    inject_fault: Callable[[str, int], None]
    """Called with the name of each phase and the number of finished steps; it raises to inject a fault."""
    export_ids: Iterator[int]
    finished_step: int = 0
    skipped_steps: Container[int] = ()
    exports: list[bytes] = field(default_factory=list)
    rank_count: int = 1

    async def get_fast_path_checks(self):
        return []

    async def get_finished_steps(self):
        return [self.finished_step]

    async def step(self, trajectories):
        self.inject_fault("train", self.finished_step)
        self.finished_step += 1
        return UpdateStats(trained_tokens=1, skipped_updates=int(self.finished_step in self.skipped_steps))

    async def save_checkpoint(self, directory):
        for kind in SHARD_KINDS:
            path = get_shard_path(directory, kind, 0)
            path.write_bytes(save({"step": np.full(16, self.finished_step)}))
            write_shard_checksum(path, hash_files([path])[0])
            self.inject_fault("checkpoint", self.finished_step)

    async def load_checkpoint(self, directory):
        (self.finished_step,) = set(load_file(get_shard_path(directory, "weights", 0))["step"].tolist())

    async def export_model(self, directory):
        (directory / "config.json").write_text("{}")
        self.inject_fault("export", self.finished_step)
        self.exports.append(f"step {self.finished_step}, export {next(self.export_ids)}".encode())
        (directory / "model.safetensors").write_bytes(self.exports[-1])


class _FakeWeightSync:
    def __init__(self, inject_fault):
        self._inject_fault = inject_fault

    async def prepare_for_training(self):
        pass

    async def update_weights(self, version):
        self._inject_fault("weight_sync", version)


class _FakeEpisodeRunner:
    def __init__(self, prompt_loader, trainer):
        self._prompt_loader = prompt_loader
        self._trainer = trainer

    def get_sampling(self, prompt, split):
        return self._prompt_loader.spec.rollout.sampling

    async def run_episode(self, prompt, split, seed):
        self._trainer.inject_fault("rollout", self._trainer.finished_step)
        for _ in range(seed % 5):  # concurrent steps interleave
            await asyncio.sleep(0)
        # Only every third row has reward variance, so the others are resampled.
        reward = self._trainer.finished_step if split == "eval" else seed % 1000 * (prompt.row.id % 3 == 0)
        return Episode(
            group=prompt.row.id, messages=[], response="", stop_reason=StopReason.EOS, segments=[], reward=float(reward)
        )


class _FakeRewardManager:
    rewards_digest = "digest"
    reward_floor = 0.0
    inflight_count = 0

    def validate_datasets(self, datasets):
        pass

    def check_failure_rate(self, episodes):
        pass

    async def score_episode(self, reward_input):
        pass

    async def score_group(self, reward_inputs):
        pass


class _FakeRuntime(AsyncExitStack):
    def __init__(self, trainer, spec, placement):
        super().__init__()
        self._spec = spec
        self.agent = None
        self.trainer = trainer
        self.rollout = SimpleNamespace(replacement_count=0, replica_health=(), inflight_count=0)
        self.weight_sync = _FakeWeightSync(trainer.inject_fault)
        self.reward_manager = _FakeRewardManager()

    async def create_prompt_loader(self):
        return loader.PromptLoader(self._spec, [])

    async def start_judgers(self):
        pass

    async def start_model(self, prompt_loader, resume_from):
        if resume_from:
            await self.trainer.load_checkpoint(resume_from)


class SimulatedRuns:
    """Runs a project's job repeatedly in one output directory, with injected faults and kills."""

    def __init__(self, project, monkeypatch):
        self._project = project
        self._monkeypatch = monkeypatch
        self._export_ids = itertools.count()
        self.trainer = None
        """The trainer of the last run."""
        monkeypatch.chdir(project.directory)
        monkeypatch.setattr(loader, "load_model_info", cache(loader.load_model_info))
        monkeypatch.setattr(driver, "check_disk_space", lambda *_: None)
        monkeypatch.setattr(driver, "write_report_on_exit", nullcontext)
        monkeypatch.setattr(
            driver, "EpisodeRunner", lambda prompt_loader, *_: _FakeEpisodeRunner(prompt_loader, self.trainer)
        )
        monkeypatch.setattr(os, "fsync", lambda _: None)

    def run_job(self, *, inject_fault=lambda phase, step: None, kill_at_call=None, skipped_steps=(), **changes):
        """Run the job with `changes` to its spec. Raise `SimulatedKill` at the file system call `kill_at_call`."""
        manifest = tiny_models.build_manifest(**tiny_models.deep_merge({"rollout": {"groupSize": 2}}, changes))
        job = GRPOJob.model_validate(manifest)
        self.trainer = CounterTrainer(inject_fault, self._export_ids, skipped_steps=skipped_steps)
        call_indices = itertools.count()

        def call_unless_killed(function, *args, **options):
            if kill_at_call is not None and next(call_indices) >= kill_at_call:
                raise SimulatedKill
            return function(*args, **options)

        with self._monkeypatch.context() as patch:
            patch.setattr(driver, "JobRuntime", partial(_FakeRuntime, self.trainer))
            for name in _MUTATING_CALLS:
                patch.setattr(os, name, partial(call_unless_killed, getattr(os, name)))
            asyncio.run(driver.run_job(job.spec, Placement(), self._project.output_directory, JobMonitor(job)))
