"""A training job with real vLLM workers, under injected request and engine faults."""

import asyncio
import itertools
import os
from contextlib import aclosing
from unittest.mock import patch

from grpojob.distributed.ray_utils import ResourceRequest
from grpojob.driver.job import run_job
from grpojob.observability.server import JobMonitor
from grpojob.planning.placement import create_placement
from grpojob.rollout.worker import RolloutWorkerClient
from grpojob_api.spec.job import GRPOJob
from tests.e2e import jobs
from tests.utils import tiny_models
from tests.utils.fake_engine import is_health_probe

STEP_COUNT = 5
EPISODES_PER_STEP = 64
TIMEOUT_SECONDS = 30
STALL_SECONDS = 3


def test_steps_finish_in_time_with_hanging_requests_and_a_killed_engine(project, monkeypatch):
    rollout = jobs.VLLM | {"groupSize": 8, "timeoutSeconds": TIMEOUT_SECONDS, "stallSeconds": STALL_SECONDS}
    manifest = tiny_models.build_manifest(rollout=rollout, trainer={"steps": STEP_COUNT, "promptsPerStep": 8})
    job = GRPOJob.model_validate(manifest)
    original_stream = RolloutWorkerClient.stream
    request_indices = itertools.count()

    async def stream_with_faults(engine, request):
        if not is_health_probe(request):
            if (request_index := next(request_indices)) == 100:
                engine.actor.kill()
            await asyncio.sleep(1e9 if request_index % 10 == 0 else 0)
        async with aclosing(original_stream(engine, request)) as deltas:
            async for delta in deltas:
                yield delta

    monkeypatch.chdir(project.directory)
    monkeypatch.setattr(RolloutWorkerClient, "stream", stream_with_faults)
    monitor = JobMonitor(job)
    rollouts = [ResourceRequest("rollout-0"), ResourceRequest("rollout-1")]
    placement = create_placement(job.spec, trainers=[ResourceRequest("trainer")], rollouts=rollouts)
    with patch.dict(os.environ, OMP_NUM_THREADS="1"):
        asyncio.run(run_job(job.spec, placement, project.output_directory, monitor))

    records = project.read_records()
    assert (len(records), records[-1]["engine_replacements"]) == (STEP_COUNT, 1)
    assert sum(monitor.progress.stop_reasons.values()) == STEP_COUNT * EPISODES_PER_STEP
    for record in records:
        assert sum(record["stop_reasons"].values()) == record["episodes"] == EPISODES_PER_STEP
        assert STALL_SECONDS <= record["step_seconds"] < TIMEOUT_SECONDS
        assert record["unscored"] <= 2
        assert record["grad_norm"] > 0
        assert record["logprob_mismatch_max"] < 1e-3
