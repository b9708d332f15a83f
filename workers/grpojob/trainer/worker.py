"""One rank of the trainer, in a Ray actor or in the driver's process."""

import asyncio
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from grpojob.distributed.parallel_dims import ParallelDims
from grpojob.distributed.threads import divide_threads
from grpojob.models.fast_paths import FastPathCheck
from grpojob.models.loader import load_policy
from grpojob.models.policy import Policy
from grpojob.platforms.registry import get_platform
from grpojob.rollout.engines.hf.cuda_graph import verify_cuda_graphs
from grpojob.rollout.engines.hf.engine import DEFAULT_MAX_NUM_SEQS, TransformersEngine
from grpojob.rollout.engines.hf.scheduler import EngineOutputs
from grpojob.rollout.types import GenerationRequest
from grpojob.storage.local import translate_write_errors
from grpojob.tokenization.model_info import ModelInfo, load_model_info
from grpojob.trainer.fast_path_checks import verify_trainer_fast_paths
from grpojob.trainer.stats import UpdateStats
from grpojob.trainer.trainer import Trainer
from grpojob.types import Trajectory
from grpojob.utils.hub import resolve_model_directory
from grpojob.utils.network import find_free_port, get_local_address
from grpojob_api.spec.job import Spec


@dataclass(frozen=True, kw_only=True)
class TrainerWorkerConfig:
    """The part of the job's placement that one rank needs."""

    rank: int = 0
    world_size: int = 1
    node_rank_count: int | None = None
    """The number of ranks that share this node's CPUs. None in the driver's process, which keeps its thread count."""
    has_embedded_engine: bool = False
    is_colocated: bool = False
    """Whether an engine process shares this rank's GPU."""
    environment_defaults: Mapping[str, str] = field(default_factory=dict)


class MemoryCapacity(NamedTuple):
    """The total memory that a rank can use."""

    gpu_bytes: int | None
    """None if the rank has no GPU."""
    machine_bytes: int
    """The host's memory and swap space."""


class TrainerWorker:
    """Owns one rank's `Trainer` and embedded engine. All work on the model runs in one thread, in call order.

    `start`, `step` and the checkpoint and export methods are collectives, which `TrainerGroup` calls on every rank.
    """

    _trainer: Trainer
    _engine: TransformersEngine

    def __init__(self, spec: Spec, config: TrainerWorkerConfig) -> None:
        self._spec = spec
        self._config = config
        for name, value in config.environment_defaults.items():
            os.environ.setdefault(name, value)
        if config.node_rank_count and (thread_count := divide_threads(config.node_rank_count)):
            torch.set_num_threads(thread_count)
        self._model_thread = ThreadPoolExecutor(1, "trainer")
        self._sampler: Policy | None = None
        """The embedded engine's unsharded copy of the policy, if the trainer's weights are sharded."""

    async def get_memory_capacity(self) -> MemoryCapacity:
        """Return the total memory of this rank's GPU and host."""
        return MemoryCapacity(
            gpu_bytes=next(iter(get_platform().get_gpu_memory_bytes()), None),  # a rank uses its first visible GPU
            machine_bytes=psutil.virtual_memory().total + psutil.swap_memory().total,
        )

    async def get_rendezvous_address(self) -> tuple[str, int]:
        """Return an address and a free port on which this rank can host the trainer's rendezvous."""
        address = get_local_address()
        return address, find_free_port(address)

    async def start(self, rendezvous_address: tuple[str, int], resume_from: Path | None, has_images: bool) -> None:
        """Load the model and the checkpoint in `resume_from`, and check the fast paths."""
        await self._run_in_model_thread(self._load_models, rendezvous_address, resume_from, has_images)

    async def get_fast_path_checks(self) -> list[FastPathCheck]:
        """Return the results of the checks that `start` ran."""
        return self._fast_path_checks

    async def step(self, trajectories: list[Trajectory]) -> UpdateStats:
        """Run one training step. `trajectories` is the whole batch, of which this rank computes its share."""
        return await self._run_in_model_thread(self._run_step, trajectories)

    async def get_finished_step(self) -> int | None:
        """Wait until the model thread is idle, and return the step of the weights; None after a partial update."""
        return await self._run_in_model_thread(self._trainer.get_finished_step)

    async def load_checkpoint(self, checkpoint_directory: Path) -> None:
        """Replace the weights and the optimizer state with those of a checkpoint."""
        await self._run_in_model_thread(self._restore_checkpoint, checkpoint_directory)

    async def save_checkpoint(self, staging_directory: Path) -> None:
        """Write this rank's checkpoint shards. `staging_directory` is two levels below the output directory."""
        with translate_write_errors(staging_directory.parents[1]):
            await self._run_in_model_thread(self._trainer.save_checkpoint, staging_directory)

    async def export_model(self, staging_directory: Path) -> None:
        """Write the model, or only its adapter if `trainer.lora.export` says so, in the Hugging Face format."""
        with translate_write_errors(staging_directory.parents[1]):
            if (lora := self._spec.trainer.lora) and lora.export == "adapter":
                await self._run_in_model_thread(self._trainer.export_adapter, staging_directory)
            else:
                await self._run_in_model_thread(
                    self._trainer.export_model, self._base_model_directory, staging_directory
                )

    async def generate_batch(self, requests: dict[int, GenerationRequest]) -> None:
        """Call `EmbeddedEngine.generate_batch`."""
        await self._engine.generate_batch(requests)

    async def poll_outputs(self, timeout_seconds: float) -> EngineOutputs:
        """Call `EmbeddedEngine.poll_outputs`."""
        return await self._engine.poll_outputs(timeout_seconds)

    async def abort_request(self, request_id: int) -> None:
        """Call `EmbeddedEngine.abort_request`."""
        await self._engine.abort_request(request_id)

    async def _run_in_model_thread[T](self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self._model_thread.submit(function, *args))

    def _load_models(self, rendezvous_address: tuple[str, int], resume_from: Path | None, has_images: bool) -> None:
        spec = self._spec
        self._base_model_directory = resolve_model_directory(spec.model)
        parallel_dims = ParallelDims(self._config.rank, self._config.world_size)
        is_sharded = self._config.world_size > 1 or spec.trainer.cpu_offload
        if is_sharded:
            backend = get_platform().process_group_backend
            parallel_dims.init_process_group(*rendezvous_address, spec.trainer.timeout_seconds, backend=backend)
        load_model = partial(load_policy, self._base_model_directory, spec, images=has_images)
        sharding = parallel_dims if is_sharded else None
        policy = load_model(parallel_dims=sharding)
        reference = None
        if spec.algorithm.kl_coef:
            reference = policy if policy.adapter else load_model(parallel_dims=sharding, frozen=True)
        self._trainer = Trainer(policy, spec, reference, parallel_dims)
        if resume_from:
            self._trainer.load_checkpoint(resume_from)
        if is_sharded and self._config.has_embedded_engine:
            self._sampler = load_model(frozen=True)
        self._verify_fast_paths(policy, reference)
        self._sync_sampler_weights()
        self._engine = TransformersEngine(
            self._sampler or policy,
            self._model_thread,
            lambda: self._trainer.version,
            lambda tokens: self._model_info.decode(tokens),  # the tokenizer is loaded only if there are stop strings
            spec.rollout.engine_args.get("max_num_seqs", DEFAULT_MAX_NUM_SEQS),
        )

    def _verify_fast_paths(self, policy: Policy, reference: Policy | None) -> None:
        self._fast_path_checks = [policy.prefix_tree_check, *verify_trainer_fast_paths(policy, self._spec)]
        for frozen_copy in (reference, self._sampler):  # they have the policy's architecture, device and dtype
            if frozen_copy:
                frozen_copy.fast_paths |= policy.fast_paths
        if self._config.has_embedded_engine:
            self._fast_path_checks += verify_cuda_graphs(self._sampler or policy)

    def _run_step(self, trajectories: list[Trajectory]) -> UpdateStats:
        self._engine.reset_caches()
        stats = self._trainer.step(trajectories)
        self._sync_sampler_weights()
        return stats

    def _restore_checkpoint(self, checkpoint_directory: Path) -> None:
        self._engine.reset_caches()
        self._trainer.load_checkpoint(checkpoint_directory)
        self._sync_sampler_weights()

    def _sync_sampler_weights(self) -> None:
        """Copy the weights to the embedded engine's sampler, or release cached GPU memory for a colocated engine."""
        if self._sampler:
            policy = self._trainer.policy
            sampler_weights = self._sampler.get_base_parameters()
            for name, weight in policy.get_base_parameters().items():
                sampler_weights[name].copy_(policy.gather_merged_parameter(name, weight, policy.dtype))
        if self._config.is_colocated:
            get_platform().empty_cache()

    @cached_property
    def _model_info(self) -> ModelInfo:
        return load_model_info(self._spec.model)
