"""Creates the components of a job according to its placement, and closes them.

The modules that import torch are imported only when the model starts, so that commands without a model start quickly.
"""

import gc
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

from grpojob.agent.episode_runner import AgentResources
from grpojob.data.loader import PromptLoader
from grpojob.distributed.ray_utils import ActorClient, ResourceRequest, start_ray_head, wait_for_nodes
from grpojob.distributed.rpc import LocalClient, RpcClient
from grpojob.errors import enforce_timeout
from grpojob.planning.placement import Placement, check_engine_installed
from grpojob.reward.judger_pool import create_judger_pool
from grpojob.reward.manager import RewardManager
from grpojob.rollout.engines.base import EngineConfig
from grpojob.rollout.engines.hf.scheduler import EmbeddedScheduler
from grpojob.rollout.engines.registry import get_engine_definition, resolve_engine_name
from grpojob.rollout.pool import EnginePool
from grpojob.rollout.replica import EngineReplica
from grpojob.rollout.types import RolloutBackend
from grpojob.rollout.worker import RolloutWorkerClient
from grpojob.utils.concurrency import gather_or_cancel
from grpojob.utils.http import read_bearer_token
from grpojob.weight_sync.types import SharedWeights, WeightSync
from grpojob_api.constants import MODEL_LOAD_TIMEOUT_SECONDS
from grpojob_api.spec.job import Spec

if TYPE_CHECKING:
    from grpojob.trainer.group import TrainerGroup
    from grpojob.trainer.worker import TrainerWorker

log = logging.getLogger(__name__)


class JobRuntime:
    """Owns the components of a job. Leaving its async context closes them in the reverse order of their creation.

    Call `create_prompt_loader`, `start_judgers` and `start_model` in that order. The cheapest stage is first, so that
    invalid data or an invalid handler is reported before any weights are loaded.
    """

    reward_manager: RewardManager
    trainer: "TrainerGroup"
    rollout: RolloutBackend
    weight_sync: WeightSync

    def __init__(self, spec: Spec, placement: Placement) -> None:
        check_engine_installed(placement)
        self.agent: AgentResources | None = None
        self._spec = spec
        self._placement = placement
        self._exit_stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit_stack.aclose()

    async def create_prompt_loader(self) -> PromptLoader:
        """Start the tools, whose schemas are part of each prompt, and load the data."""
        if agent_spec := self._spec.rollout.agent:
            self.agent = AgentResources(agent_spec)
            self._exit_stack.push_async_callback(self.agent.close)
        tool_schemas = await self.agent.start() if self.agent else []
        # The engine is that of the spec, since `grpojob validate` places none.
        rollout = self._spec.rollout
        engine = get_engine_definition(resolve_engine_name(rollout.engine))
        supports_images = engine.capabilities.supports_images and not rollout.endpoints
        prompt_loader = PromptLoader(self._spec, tool_schemas, engine_supports_images=supports_images)
        if rollout.endpoints and engine.check_endpoint_model:
            engine.check_endpoint_model(prompt_loader.model.directory, prompt_loader.context_tokens)
        return prompt_loader

    async def start_judgers(self) -> None:
        """Start Ray if the job has actors, wait for its pods, and start the judgers."""
        spec = self._spec
        placement = self._placement
        if requests := placement.resource_requests:
            ray_head = start_ray_head(
                requests,
                placement.address,
                has_trainer_actors=bool(placement.trainers),
                has_remote_engines=bool(spec.rollout.endpoints),
            )
            self._exit_stack.enter_context(ray_head)
        if placement.address:
            log.info("waiting for the pods %s", ", ".join(dict.fromkeys(str(request.pod) for request in requests)))
            await wait_for_nodes(requests)
        judger_pools = [
            self._exit_stack.enter_context(closing(create_judger_pool(judger, placement.judgers.get(judger.name, []))))
            for judger in spec.judgers
        ]
        self.reward_manager = RewardManager(spec, judger_pools)
        await self.reward_manager.start()

    async def start_model(self, prompt_loader: PromptLoader, resume_from: Path | None = None) -> None:
        """Start the trainer and the engines. Call `weight_sync.update_weights` before the first request."""
        from grpojob.trainer.group import TrainerGroup

        placement = self._placement
        replicas = self._create_replicas(prompt_loader.context_tokens)
        log.info("loading %s, with the %s engine", self._spec.model.name, placement.engine)
        self.trainer = TrainerGroup(create_trainer_ranks(prompt_loader.resolved_spec, placement))
        start_calls = [partial(self._start_trainer, prompt_loader, resume_from)]
        if placement.capabilities.is_embedded:
            self.rollout = EmbeddedScheduler(self.trainer.engines, self._spec)
            self.weight_sync = SharedWeights()
        else:
            self.rollout = pool = EnginePool(replicas, prompt_loader.model.decode)
            self._exit_stack.push_async_callback(pool.close)
            self.weight_sync = self._create_coordinator(pool)
            start_calls.append(partial(pool.start))
        async with enforce_timeout(MODEL_LOAD_TIMEOUT_SECONDS, "the model to load"):
            if placement.colocated:  # the trainer is first, since the engine measures free GPU memory as it starts
                for start in start_calls:
                    await start()
            else:
                await gather_or_cancel(*(start() for start in start_calls))
        gc.freeze()  # otherwise each full collection, several per large step, traverses every imported object
        self._exit_stack.callback(gc.unfreeze)

    async def _start_trainer(self, prompt_loader: PromptLoader, resume_from: Path | None) -> None:
        from grpojob.planning.preflight import check_rank_memory

        for gpu_bytes, machine_bytes in await self.trainer.get_memory_capacities():
            check_rank_memory(
                prompt_loader.resolved_spec,
                self._placement,
                resume_from,
                gpu_bytes=gpu_bytes,
                machine_bytes=machine_bytes,
            )
        await self.trainer.start(resume_from, has_images=prompt_loader.multimodal_processor is not None)

    def _create_coordinator(self, pool: EnginePool) -> WeightSync:
        from grpojob.weight_sync.coordinator import WeightSyncConfig, WeightSyncCoordinator
        from grpojob.weight_sync.sender import WeightSyncTrainerWorker

        placement = self._placement
        config = WeightSyncConfig(
            timeout_seconds=self._spec.rollout.weight_sync_timeout_seconds,
            rendezvous=placement.capabilities.rendezvous,
            backend=placement.weight_backend,
            colocated=placement.colocated,
            sends_adapter=placement.adapter_rank is not None,
        )
        ranks = cast(Sequence[RpcClient[WeightSyncTrainerWorker]], self.trainer.ranks)  # see get_trainer_worker_class
        coordinator = WeightSyncCoordinator(pool, ranks, self.trainer.collective_lock, config)
        return self._exit_stack.enter_context(closing(coordinator))

    def _create_replicas(self, context_tokens: int) -> list[EngineReplica]:
        """Return one replica for each endpoint or rollout worker, and so none for the embedded engine."""
        rollout = self._spec.rollout
        if not rollout.endpoints:
            return [
                EngineReplica(
                    request.name,
                    partial(self._create_worker_client, request, context_tokens),
                    stall_seconds=rollout.stall_seconds,
                )
                for request in self._placement.rollouts
            ]
        create_engine = get_engine_definition(self._placement.engine).create_endpoint_engine
        assert create_engine, "the spec allows endpoints only for engines that have a server"
        bearer_token = read_bearer_token(rollout.token)
        return [
            EngineReplica(
                url,
                partial(create_engine, url, bearer_token),
                stall_seconds=rollout.stall_seconds,
                start_timeout_seconds=rollout.stall_seconds,  # shorter than a worker's: the server should be running
            )
            for url in rollout.endpoints
        ]

    def _create_worker_client(self, request: ResourceRequest, context_tokens: int) -> RolloutWorkerClient:
        placement = self._placement
        config = EngineConfig(
            dtype=self._spec.model.dtype.replace("auto", "bfloat16" if request.gpus else "float32"),
            context_tokens=context_tokens,
            weight_backend=str(placement.weight_backend),
            engine_args=self._spec.rollout.engine_args,
            tensor_parallel=placement.tensor_parallel,
            colocated=placement.colocated,
            lora_rank=placement.adapter_rank,
        )
        return RolloutWorkerClient(request, placement.engine, self._spec.model, config)


def get_trainer_worker_class(placement: Placement) -> "type[TrainerWorker]":
    """Return the class of the trainer's ranks, which can send weights unless the engine is embedded."""
    from grpojob.trainer.worker import TrainerWorker
    from grpojob.weight_sync.sender import WeightSyncTrainerWorker

    return TrainerWorker if placement.capabilities.is_embedded else WeightSyncTrainerWorker


def create_trainer_ranks(spec: Spec, placement: Placement) -> "list[RpcClient[TrainerWorker]]":
    """Create an actor for each of `placement.trainers`, or one rank in this process if there are none."""
    from grpojob.trainer.worker import TrainerWorkerConfig

    worker_class = get_trainer_worker_class(placement)
    create_config = partial(
        TrainerWorkerConfig,
        world_size=len(placement.trainers) or 1,
        has_embedded_engine=placement.capabilities.is_embedded,
        is_colocated=placement.colocated,
        environment_defaults=placement.capabilities.trainer_environment,
    )
    if not placement.trainers:
        return [LocalClient(worker_class(spec, create_config()))]
    return [
        ActorClient(
            request, worker_class, spec, create_config(rank=rank, node_rank_count=placement.count_node_ranks(rank))
        )
        for rank, request in enumerate(placement.trainers)
    ]
