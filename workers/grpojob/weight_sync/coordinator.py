"""Runs weight updates between the trainer's ranks and the engine replicas, and owns the weight version."""

import asyncio
import itertools
import secrets
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast, override

from grpojob.distributed.nccl_version import check_nccl_versions
from grpojob.distributed.rpc import RpcClient, call_collective
from grpojob.errors import JobError, JobTimeoutError, UserError, get_first_line
from grpojob.rollout.engines.base import (
    AdapterEngine,
    InferenceEngine,
    IpcEngine,
    ParamMeta,
    Rendezvous,
    SleepModeEngine,
)
from grpojob.rollout.pool import EnginePool
from grpojob.rollout.replica import EngineReplica
from grpojob.utils.concurrency import gather_or_cancel
from grpojob.weight_sync.coverage_check import check_update_coverage
from grpojob.weight_sync.sender import WeightSyncTrainerWorker
from grpojob.weight_sync.types import WeightSync
from grpojob_api.enums import Component

_RESTART_POLL_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class WeightSyncConfig:
    """The settings of a job's weight updates."""

    timeout_seconds: float
    rendezvous: Rendezvous
    backend: str | None = None
    """None for endpoints, which are assumed to have the trainer's device type."""
    colocated: bool = False
    sends_adapter: bool = False
    """Whether the engines receive only the LoRA adapter, instead of merged weights."""
    max_bucket_bytes: int = 512 << 20
    """SGLang holds a whole bucket in GPU memory, in addition to its weights and its KV cache."""
    max_attempts: int = 3
    """The job fails after this many consecutive failed transfers, or failed restarts of every replica."""


class WeightSyncCoordinator(WeightSync):
    """Pauses the replicas, transfers the trainer's weights to them, and gives them the new weight version.

    A replacement engine normally receives weights with the next `update_weights`. If requests are blocked because no
    other replica has the current weights, the coordinator's recovery task transfers them immediately.
    """

    def __init__(
        self,
        pool: EnginePool,
        ranks: Sequence[RpcClient[WeightSyncTrainerWorker]],
        collective_lock: asyncio.Lock,
        config: WeightSyncConfig,
    ) -> None:
        """`collective_lock` must be the one that all other callers of collectives on `ranks` hold."""
        self._pool = pool
        self._ranks = ranks
        self._collective_lock = collective_lock
        self._config = config
        self._version = 0
        self._is_trainer_idle = asyncio.Event()
        """Set while the trainer's weights are those of `_version`."""
        self._transfer_task: asyncio.Task[None] | None = None
        self._recovery_task: asyncio.Task[None] | None = None
        self._group_engines: list[InferenceEngine] = []
        """The members of the current process group."""
        self._job_id = secrets.token_hex(4)
        """Distinguishes this job's version labels from those of another job on the same server."""
        self._failure_count = 0
        self._is_coverage_checked = False

    @override
    async def prepare_for_training(self) -> None:
        """Finish a running transfer, prevent new ones, and put colocated engines to sleep."""
        self._is_trainer_idle.clear()
        if self._transfer_task:
            await asyncio.shield(self._transfer_task)
        if self._config.colocated:
            await asyncio.gather(*(_sleep_replica(replica) for replica in self._pool.replicas if replica.is_up))

    @override
    async def update_weights(self, version: int) -> None:
        """Transfer the weights to every replica that is up, and return when at least one has them.

        Raise `JobTimeoutError` if a transfer times out, `UserError` if an engine cannot load this model's weights, and
        `JobError` after `max_attempts` other failures.
        """
        self._version = version
        for replica in self._pool.replicas:
            replica.weight_version = None
        self._is_trainer_idle.set()
        self._recovery_task = self._recovery_task or asyncio.create_task(self._recover_blocked_requests())
        while not self._has_ready_replica():
            await self._transfer_if_needed()

    def close(self) -> None:
        """Cancel the recovery task and a running transfer."""
        for task in filter(None, (self._recovery_task, self._transfer_task)):
            task.cancel()

    async def _recover_blocked_requests(self) -> None:
        """Whenever requests block, wait for a transfer and unblock them. They receive the error of a fatal failure."""
        while True:
            await self._pool.wait_for_blocked_requests()
            try:
                await self._transfer_if_needed()
            except Exception as error:
                self._pool.unblock_requests(error)
            else:
                self._pool.unblock_requests()

    def _has_ready_replica(self) -> bool:
        return any(replica.weight_version is not None for replica in self._pool.replicas)

    async def _transfer_if_needed(self) -> None:
        """Once the trainer is idle, and unless a replica is ready, wait for the running transfer or for a new one."""
        while not self._is_trainer_idle.is_set():
            await self._is_trainer_idle.wait()
        if self._has_ready_replica():
            return
        if not self._transfer_task or self._transfer_task.done():
            self._transfer_task = asyncio.create_task(self._attempt_transfer())
        await asyncio.shield(self._transfer_task)  # a cancelled caller must not interrupt a broadcast

    async def _attempt_transfer(self) -> None:
        """Transfer to the replicas that are up. If none is, wait for one poll interval."""
        replicas = self._pool.replicas
        if running_replicas := [replica for replica in replicas if replica.is_up]:
            await self._transfer_weights(running_replicas, self._version)
        elif all(replica.failed_start_count >= self._config.max_attempts for replica in replicas):
            raise JobError(f"no engine is left: {replicas[0].last_error}")
        else:
            await asyncio.sleep(_RESTART_POLL_SECONDS)

    async def _transfer_weights(self, replicas: list[EngineReplica], version: int) -> None:
        """Pause `replicas` and send them `version`. If that fails and can be retried, replace their engines."""
        is_up_flags = await asyncio.gather(*(replica.pause() for replica in replicas))
        receivers = list(itertools.compress(replicas, is_up_flags))
        engines = [replica.engine for replica in receivers]
        timeout_seconds = self._config.timeout_seconds
        try:
            if not receivers:
                raise JobError(replicas[0].last_error)
            async with asyncio.timeout(timeout_seconds):
                if self._config.sends_adapter:
                    await self._send_adapter(engines)
                else:
                    await self._send_full_weights(receivers, f"{self._job_id}-{version}")
        except TimeoutError:  # not retried, because every engine may be blocked in the collective
            message = f"waited {timeout_seconds:g} s for new weights (rollout.weightSyncTimeoutSeconds)"
            raise JobTimeoutError(message, Component.WEIGHT_SYNC) from None
        except UserError:  # a new engine would fail in the same way
            raise
        except Exception as error:
            self._group_engines = []
            self._failure_count += 1
            if self._failure_count >= self._config.max_attempts:
                raise JobError(f"could not send new weights: {get_first_line(error)}") from None
            for replica in receivers:  # an interrupted broadcast leaves every engine partially updated
                replica.replace_engine(f"a weight update failed: {get_first_line(error)}")
            return
        self._failure_count = 0
        for replica, engine in zip(receivers, engines, strict=True):
            # During the transfer, a health probe may have replaced the engine, or a newer update may have started.
            if replica.is_up and replica.engine is engine and version == self._version:
                replica.weight_version = version

    async def _send_adapter(self, engines: list[InferenceEngine]) -> None:
        files, *_ = await call_collective(self._ranks, self._collective_lock, WeightSyncTrainerWorker.serialize_adapter)
        await asyncio.gather(*(cast(AdapterEngine, engine).load_adapter(files) for engine in engines))

    async def _send_full_weights(self, receivers: list[EngineReplica], version_label: str) -> None:
        uses_ipc = receivers[0].info.gpu_uuid is not None
        if not uses_ipc and [replica.engine for replica in receivers] != self._group_engines:
            await self._init_weight_sync_group(receivers)
        buckets = await self._ranks[0].call(WeightSyncTrainerWorker.list_buckets, self._config.max_bucket_bytes)
        replica_to_check = next((replica for replica in receivers if replica.info.needs_coverage_check), None)
        if self._is_coverage_checked or not replica_to_check:
            await self._send_buckets(receivers, buckets, version_label)
            return
        # The check runs once per job and on one replica, since all have the same model and loader.
        await self._send_buckets(receivers, buckets, f"{version_label}-probe", is_probe=True)
        probe_checksums = await replica_to_check.engine.get_checksums()
        await gather_or_cancel(*(replica.engine.pause() for replica in receivers))
        await self._send_buckets(receivers, buckets, version_label)
        checksums = await replica_to_check.engine.get_checksums()
        sent_names = [param.name for bucket in buckets for param in bucket]
        check_update_coverage(replica_to_check.name, sent_names, probe_checksums, checksums)
        self._is_coverage_checked = True

    async def _init_weight_sync_group(self, receivers: list[EngineReplica]) -> None:
        sender = self._ranks[0]
        *rank_offsets, world_size = itertools.accumulate((replica.info.rank_count for replica in receivers), initial=1)
        group = await sender.call(WeightSyncTrainerWorker.create_group_config, world_size, self._config.backend)
        for replica in receivers:
            check_nccl_versions(group.nccl_version, replica.name, replica.info.nccl_version)
        engines = [replica.engine for replica in receivers]
        await gather_or_cancel(
            *(engine.init_weight_sync_group(group, rank) for engine, rank in zip(engines, rank_offsets, strict=True)),
            sender.call(WeightSyncTrainerWorker.init_weight_sync_group, group, self._config.rendezvous),
        )
        self._group_engines = engines

    async def _send_buckets(
        self,
        receivers: list[EngineReplica],
        buckets: list[list[ParamMeta]],
        version_label: str,
        *,
        is_probe: bool = False,
    ) -> None:
        engines = [replica.engine for replica in receivers]
        await gather_or_cancel(*(engine.begin_update() for engine in engines))
        if receivers[0].info.gpu_uuid:
            await self._share_buckets(receivers, buckets, is_probe)
        else:
            for bucket in buckets:
                receive_calls = (engine.receive_weights(bucket) for engine in engines)
                await gather_or_cancel(*receive_calls, self._broadcast_bucket(bucket, is_probe))
        await gather_or_cancel(*(engine.finish_update(version_label) for engine in engines))

    async def _broadcast_bucket(self, bucket: list[ParamMeta], is_probe: bool) -> None:
        # Shielded, because every rank must enter the collective.
        await asyncio.shield(
            call_collective(self._ranks, self._collective_lock, WeightSyncTrainerWorker.stage_bucket, bucket, is_probe)
        )
        # Outside the lock, so that a dead receiver cannot block a checkpoint.
        await self._ranks[0].call(WeightSyncTrainerWorker.broadcast_bucket)

    async def _share_buckets(
        self, receivers: list[EngineReplica], buckets: list[list[ParamMeta]], is_probe: bool
    ) -> None:
        """Pass each bucket through CUDA IPC, from each trainer rank to the engine on the same GPU."""
        gpu_uuids = [str(replica.info.gpu_uuid) for replica in receivers]
        for bucket in buckets:
            rank_handles = await call_collective(
                self._ranks, self._collective_lock, WeightSyncTrainerWorker.export_bucket, bucket, is_probe, gpu_uuids
            )
            handles = ChainMap(*rank_handles)
            if sorted(handles) != sorted(gpu_uuids):
                raise JobError(f"each colocated engine needs its own trainer rank's GPU; the engines have {gpu_uuids}")
            await asyncio.gather(
                *(
                    cast(IpcEngine, replica.engine).receive_ipc_weights(bucket, handles[gpu_uuid])
                    for replica, gpu_uuid in zip(receivers, gpu_uuids, strict=True)
                )
            )
        await call_collective(self._ranks, self._collective_lock, WeightSyncTrainerWorker.release_exported_buckets)


async def _sleep_replica(replica: EngineReplica) -> None:
    if await replica.pause():
        await replica.call_or_replace(cast(SleepModeEngine, replica.engine).sleep)
