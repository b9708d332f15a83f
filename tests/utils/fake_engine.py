"""An inference engine that yields scripted tokens and faults, and an engine pool around it."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

import numpy as np

from grpojob.agent.episode_runner import EpisodeRunner
from grpojob.distributed.rpc import LocalClient
from grpojob.driver.collector import RolloutCollector
from grpojob.driver.runtime import JobRuntime
from grpojob.planning.placement import Placement
from grpojob.rollout.engines.base import EngineError, EngineInfo, ParamMeta, TokenDelta, WeightSyncGroupConfig
from grpojob.rollout.pool import EnginePool
from grpojob.rollout.replica import EngineReplica
from grpojob.rollout.types import GenerationRequest
from grpojob.weight_sync.coordinator import WeightSyncConfig, WeightSyncCoordinator
from grpojob_api.spec.rollout import RolloutSpec
from grpojob_api.spec.sampling import RepetitionDetectionSpec, SamplingSpec

# HANG and ABORT affect one request. CRASH and FREEZE affect all later calls of the engine.
HANG, ABORT, CRASH, FREEZE = "hang", "abort", "crash", "freeze"

EOS = 1
REQUEST = GenerationRequest(
    prompt=np.array([5, 6], np.int32),
    sampling=SamplingSpec(maxNewTokens=20),
    stop_ids=frozenset([EOS]),
    seed=0,
    timeout_seconds=60,
    repetition_detection=RepetitionDetectionSpec(),
)


class ScriptedEngine:
    """Yields the token ids and injects the faults that `script(request)` returns. `calls` records its control calls."""

    def __init__(self, script, seconds_per_token=0):
        self._script = script
        self._seconds_per_token = seconds_per_token
        self.requests = []
        self.calls = []
        self.running_count = 0
        self.fault = None
        self.version_label = None

    async def start(self):
        return EngineInfo()

    async def stream(self, request):
        await self._inject_fault()
        if is_health_probe(request):
            yield TokenDelta([9], [0.0])
            return
        self.requests.append(request)
        self.running_count += 1
        try:
            for item in self._script(request):
                if item in (CRASH, FREEZE):
                    self.fault = item
                await asyncio.sleep(1e9 if item == HANG else self._seconds_per_token)
                await self._inject_fault()
                if item == ABORT:
                    return
                yield TokenDelta([item], [-0.5])
        finally:
            self.running_count -= 1

    async def pause(self):
        await self._record_call("pause")

    async def sleep(self):
        await self._record_call("sleep")

    async def init_weight_sync_group(self, group, rank_offset):
        await self._record_call("init_weight_sync_group")

    async def begin_update(self):
        await self._record_call("begin_update")

    async def receive_weights(self, bucket):
        await self._record_call("receive_weights")

    async def finish_update(self, version_label):
        await self._record_call("finish_update")
        self.version_label = version_label

    async def close(self):
        pass

    async def _record_call(self, method_name):
        await self._inject_fault()
        self.calls.append(method_name)

    async def _inject_fault(self):
        if self.fault == CRASH:
            raise EngineError("out of memory")
        if self.fault == FREEZE:
            await asyncio.sleep(1e9)


class FakeTrainerWorker:
    """The weight sync methods of a trainer rank that has one tensor and sends nothing."""

    nccl_version = None

    async def create_group_config(self, world_size, backend):
        return WeightSyncGroupConfig(
            name="test",
            backend="nccl" if self.nccl_version else "gloo",
            address="127.0.0.1",
            port=0,
            world_size=world_size,
            timeout_seconds=1,
            nccl_version=self.nccl_version,
        )

    async def init_weight_sync_group(self, group, rendezvous):
        pass

    async def list_buckets(self, max_bucket_bytes):
        return [[ParamMeta("weight", "float32", [1])]]

    async def stage_bucket(self, bucket, is_probe):
        pass

    async def broadcast_bucket(self):
        pass


def is_health_probe(request):
    return len(request.prompt) == 1


@asynccontextmanager
async def start_engine_pool(
    create_engine, replica_count=1, decode=str, colocated=False, trainer_worker=None, **rollout_fields
):
    """Yield a pool whose engines have weight version 0. Its coordinator is in the extra attribute `weight_sync`."""
    rollout = RolloutSpec(**{"stallSeconds": 0.3} | rollout_fields)
    replicas = [
        EngineReplica(
            f"engine-{index}", create_engine, stall_seconds=rollout.stall_seconds, restart_backoff_seconds=0.01
        )
        for index in range(replica_count)
    ]
    pool = EnginePool(replicas, decode)
    config = WeightSyncConfig(
        timeout_seconds=rollout.weight_sync_timeout_seconds, rendezvous="torch", colocated=colocated
    )
    ranks = [LocalClient(trainer_worker or FakeTrainerWorker())]
    pool.weight_sync = WeightSyncCoordinator(pool, ranks, asyncio.Lock(), config)
    try:
        await pool.start()
        await pool.weight_sync.update_weights(0)
        yield pool
    finally:
        pool.weight_sync.close()
        await pool.close()


def run_with_pool(scenario, create_engine, replica_count=1, **pool_options):
    """Return the result of `await scenario(pool)`, run in a new event loop."""

    async def run_scenario():
        async with start_engine_pool(create_engine, replica_count, **pool_options) as pool:
            return await scenario(pool)

    return asyncio.run(run_scenario())


def collect_first_step(spec, script):
    """Return the first `RolloutBatch` of a job whose model completes each context with `script(context_text)`."""

    async def run_step():
        async with JobRuntime(spec, Placement()) as runtime:
            prompt_loader = await runtime.create_prompt_loader()
            await runtime.start_judgers()

            def get_completion_tokens(request):
                text = script(prompt_loader.model.decode(request.prompt.tolist()))
                return prompt_loader.chat_template.encode([text], is_full_prompt=False)[0].tolist()

            async with start_engine_pool(partial(ScriptedEngine, get_completion_tokens), stallSeconds=60) as pool:
                episode_runner = EpisodeRunner(prompt_loader, pool, runtime.agent)
                return await RolloutCollector(prompt_loader, episode_runner, runtime.reward_manager).collect_step(1)

    return asyncio.run(run_step())
