"""The trainer's side of a weight update."""

import asyncio
import secrets
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from torch import Tensor

from grpojob.distributed.nccl_version import find_nccl_version
from grpojob.models.checkpoint_tensors import CheckpointTensors
from grpojob.platforms.cuda_transfer import export_ipc_handles, get_gpu_uuid, release_ipc_memory
from grpojob.rollout.engines.base import ParamMeta, Rendezvous, WeightSyncGroupConfig
from grpojob.trainer.worker import TrainerWorker, TrainerWorkerConfig
from grpojob.utils.concurrency import start_daemon_thread
from grpojob.utils.network import find_free_port, get_local_address
from grpojob.weight_sync.source import create_probe_tensors, gather_bucket, partition_buckets
from grpojob.weight_sync.transports import Transport, open_transport
from grpojob_api.spec.job import Spec


class WeightSyncTrainerWorker(TrainerWorker):
    """A trainer rank with the RPC methods that `WeightSyncCoordinator` calls.

    Calls that wait for an engine run in daemon threads, never in the model's thread. Cancelling one aborts the
    transport and abandons its thread, so the rank can still save a checkpoint after an engine has died.
    """

    def __init__(self, spec: Spec, config: TrainerWorkerConfig) -> None:
        super().__init__(spec, config)
        self._transport: Transport | None = None
        self._staged_tensors: list[Tensor] = []

    async def create_group_config(self, world_size: int, backend: str | None) -> WeightSyncGroupConfig:
        """Choose the address of a new group. A `backend` of None selects the one for this rank's device type."""
        rollout = self._spec.rollout
        backend = backend or self._trainer.policy.platform.weight_sync_backend
        address = get_local_address(urlsplit(rollout.endpoints[0]).hostname if rollout.endpoints else None)
        return WeightSyncGroupConfig(
            name=f"grpojob-{secrets.token_hex(4)}",
            backend=backend,
            address=address,
            port=find_free_port(address),
            world_size=world_size,
            timeout_seconds=rollout.weight_sync_timeout_seconds,
            nccl_version=find_nccl_version() if backend == "nccl" else None,
        )

    async def init_weight_sync_group(self, group: WeightSyncGroupConfig, rendezvous: Rendezvous) -> None:
        """Leave the previous group, and join `group` as its rank 0. Only trainer rank 0 is called."""
        previous_transport, self._transport = self._transport, None
        if previous_transport:
            await asyncio.wrap_future(start_daemon_thread(previous_transport.abort))
        self._transport = await asyncio.wrap_future(start_daemon_thread(open_transport, group, rendezvous))

    async def list_buckets(self, max_bucket_bytes: int) -> list[list[ParamMeta]]:
        """Return the names, dtypes and shapes of all tensors of an update, partitioned into buckets."""
        return await self._run_in_model_thread(lambda: partition_buckets(self._checkpoint_tensors, max_bucket_bytes))

    async def stage_bucket(self, bucket: list[ParamMeta], is_probe: bool) -> None:
        """Gather `bucket` for `broadcast_bucket`. This is a collective.

        It is separate from the broadcast, so that a failed broadcast leaves no rank waiting in a collective.
        """
        tensors = await self._run_in_model_thread(self._gather_tensors, bucket, is_probe)
        self._staged_tensors = tensors if self._config.rank == 0 else []

    async def broadcast_bucket(self) -> None:
        """Broadcast the staged bucket to the engines. Only trainer rank 0 is called."""
        transport = self._transport
        assert transport
        tensors, self._staged_tensors = self._staged_tensors, []
        try:
            await asyncio.wrap_future(start_daemon_thread(transport.broadcast, tensors))
        except asyncio.CancelledError:
            if self._transport is transport:  # otherwise `init_weight_sync_group` has already aborted it
                self._transport = None
                start_daemon_thread(transport.abort)
            raise

    async def export_bucket(self, bucket: list[ParamMeta], is_probe: bool, engine_gpus: list[str]) -> dict[str, str]:
        """Gather `bucket`, and return its CUDA IPC handles under this GPU's UUID. This is a collective.

        Nothing is exported unless the UUID is in `engine_gpus`, since tensors that no engine opens are never freed.
        """

        def export_handles() -> dict[str, str]:
            tensors = self._gather_tensors(bucket, is_probe)
            gpu_uuid = get_gpu_uuid(self._trainer.policy.device)
            return {gpu_uuid: export_ipc_handles(tensors, gpu_uuid)} if gpu_uuid in engine_gpus else {}

        return await self._run_in_model_thread(export_handles)

    async def release_exported_buckets(self) -> None:
        """Free the GPU memory of the exported buckets, after the engine has loaded them."""
        await self._run_in_model_thread(release_ipc_memory)

    async def serialize_adapter(self) -> dict[str, bytes]:
        """Return the LoRA adapter's files in peft's format, by name. This is a collective; only rank 0 gets files."""
        with TemporaryDirectory(prefix="grpojob-adapter-") as directory:
            await self._run_in_model_thread(self._trainer.export_adapter, Path(directory), self._trainer.policy.dtype)
            return {path.name: path.read_bytes() for path in Path(directory).glob("adapter_*")}

    def _gather_tensors(self, bucket: list[ParamMeta], is_probe: bool) -> list[Tensor]:
        if is_probe:
            return create_probe_tensors(bucket, self._trainer.policy.device)
        return gather_bucket(self._checkpoint_tensors, bucket)

    @cached_property
    def _checkpoint_tensors(self) -> CheckpointTensors:
        policy = self._trainer.policy
        return CheckpointTensors(policy, policy.dtype)
