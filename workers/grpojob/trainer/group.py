"""The driver's interface to all ranks of the trainer."""

import asyncio
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import override

from grpojob.distributed.rpc import RpcClient, call_collective
from grpojob.models.fast_paths import FastPathCheck
from grpojob.rollout.engines.hf.scheduler import EmbeddedEngine, EngineOutputs
from grpojob.rollout.types import GenerationRequest
from grpojob.trainer.stats import UpdateStats
from grpojob.trainer.worker import MemoryCapacity, TrainerWorker
from grpojob.types import Trajectory


class TrainerGroup:
    """Calls the methods of `TrainerWorker` on every rank, one collective at a time."""

    def __init__(self, ranks: Sequence[RpcClient[TrainerWorker]]) -> None:
        self.ranks = ranks
        self.rank_count = len(ranks)
        self.collective_lock = asyncio.Lock()
        self.engines: list[EmbeddedEngine] = [_EmbeddedEngineClient(rank) for rank in ranks]

    async def get_memory_capacities(self) -> list[MemoryCapacity]:
        """Return the distinct memory capacities of the ranks. This may be called before `start`."""
        capacities = await asyncio.gather(*(rank.call(TrainerWorker.get_memory_capacity) for rank in self.ranks))
        return list(dict.fromkeys(capacities))

    async def start(self, resume_from: Path | None, has_images: bool) -> None:
        """Form the process group, and load the model and the checkpoint in `resume_from`."""
        address = await self.ranks[0].call(TrainerWorker.get_rendezvous_address)
        await call_collective(self.ranks, self.collective_lock, TrainerWorker.start, address, resume_from, has_images)

    async def get_fast_path_checks(self) -> list[FastPathCheck]:
        """Return one start-up check for each fast path: a failed one if any rank has one."""
        rank_checks = await asyncio.gather(*(rank.call(TrainerWorker.get_fast_path_checks) for rank in self.ranks))
        failures_last = sorted(chain.from_iterable(rank_checks), key=lambda check: check.failure is not None)
        return list({check.path: check for check in failures_last}.values())

    async def step(self, trajectories: list[Trajectory]) -> UpdateStats:
        """Run one training step, and return its statistics, which are reduced over all ranks."""
        if self.rank_count > 1:
            trajectories = self.ranks[0].share_argument(trajectories)
        stats, *_ = await call_collective(self.ranks, self.collective_lock, TrainerWorker.step, trajectories)
        return stats

    async def get_finished_steps(self) -> list[int | None]:
        """Return the step whose weights each rank holds, once the rank is idle; None after a partial update."""
        return await call_collective(self.ranks, self.collective_lock, TrainerWorker.get_finished_step)

    async def load_checkpoint(self, checkpoint_directory: Path) -> None:
        """Replace the weights and the optimizer state with those of a checkpoint."""
        await call_collective(self.ranks, self.collective_lock, TrainerWorker.load_checkpoint, checkpoint_directory)

    async def save_checkpoint(self, staging_directory: Path) -> None:
        """Write every rank's shards. The caller writes the checkpoint's metadata and commits the directory."""
        await call_collective(self.ranks, self.collective_lock, TrainerWorker.save_checkpoint, staging_directory)

    async def export_model(self, staging_directory: Path) -> None:
        """Write the model or its adapter in the Hugging Face format."""
        await call_collective(self.ranks, self.collective_lock, TrainerWorker.export_model, staging_directory)


class _EmbeddedEngineClient(EmbeddedEngine):
    """The embedded engine of one rank. Generation involves no collective, so it takes no lock."""

    def __init__(self, rank: RpcClient[TrainerWorker]) -> None:
        self._rank = rank

    @override
    async def generate_batch(self, requests: dict[int, GenerationRequest]) -> None:
        await self._rank.call(TrainerWorker.generate_batch, requests)

    @override
    async def poll_outputs(self, timeout_seconds: float) -> EngineOutputs:
        return await self._rank.call(TrainerWorker.poll_outputs, timeout_seconds)

    @override
    async def abort_request(self, request_id: int) -> None:
        await self._rank.call(TrainerWorker.abort_request, request_id)
