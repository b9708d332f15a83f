"""The errors, thread counts and node settings of real Ray actors."""

import asyncio
import os
from unittest.mock import AsyncMock, patch

import psutil
import pytest
import ray

from grpojob.distributed.ray_utils import ActorClient, ActorDiedError, ActorError, ResourceRequest, start_ray_head
from grpojob.errors import JobError, get_first_line
from grpojob.planning.placement import Placement
from grpojob.rollout import worker as worker_module
from grpojob.rollout.worker import RolloutWorker
from grpojob.trainer.worker import TrainerWorker, TrainerWorkerConfig
from tests.utils import tiny_models


@pytest.fixture(scope="module", params=[None, "3"], ids=["default", "set_by_user"])
def user_thread_count(request):
    """Run Ray as on a machine with 200 CPUs, where the user may have set OMP_NUM_THREADS."""
    environment = {name: value for name, value in os.environ.items() if "OMP_NUM_THREADS" not in name}
    environment |= {"OMP_NUM_THREADS": request.param} if request.param else {}
    with (
        patch.dict(os.environ, environment, clear=True),
        patch("grpojob.distributed.threads.get_usable_cpu_count", return_value=200),
        start_ray_head([]),
    ):
        yield request.param


def run_in_actor(actor, function):
    """Return `function(worker)`, called in the actor's process."""
    return ray.get(actor.handle.__ray_call__.remote(function))


def test_trainer_ranks_divide_the_cpus_of_their_node(user_thread_count):
    trainers = [ResourceRequest("trainer", pod=pod) for pod in ("trainer-0", "trainer-1") for _ in range(50)]
    config = TrainerWorkerConfig(node_rank_count=Placement(trainers=trainers).count_node_ranks(0))
    actor = ActorClient(ResourceRequest("trainer-0"), TrainerWorker, tiny_models.build_spec(), config)

    def get_thread_counts(worker):
        import torch

        return os.environ["OMP_NUM_THREADS"], worker._model_thread.submit(torch.get_num_threads).result()

    environment_value, torch_thread_count = run_in_actor(actor, get_thread_counts)
    assert environment_value == (user_thread_count or "4")
    assert user_thread_count or torch_thread_count == 4


@pytest.mark.parametrize(("has_gpu", "default"), [(True, None), (False, "200")])
def test_gpu_engine_chooses_its_own_thread_count(user_thread_count, has_gpu, default):
    def install_mock_engine(_):
        worker_module._create_engine = lambda *_: AsyncMock(**{"start.return_value": None})

    actor = ActorClient(ResourceRequest("rollout-0"), RolloutWorker)
    run_in_actor(actor, install_mock_engine)
    asyncio.run(actor.call(RolloutWorker.start, "vllm", None, None, has_gpu))
    assert run_in_actor(actor, lambda _: os.environ.get("OMP_NUM_THREADS")) == (user_thread_count or default)


def test_method_error_names_its_cause_and_keeps_its_traceback(user_thread_count):
    with pytest.raises(ActorError) as raised:
        asyncio.run(ActorClient(ResourceRequest("rollout-0"), RolloutWorker).call(RolloutWorker.pause))
    expected = "rollout-0: AttributeError: 'RolloutWorker' object has no attribute '_engine'"
    assert get_first_line(raised.value) == expected
    assert "in pause" in str(raised.value.__cause__)


def test_constructor_error_names_its_cause(user_thread_count):
    class FailOnInitWorker:
        def __init__(self):
            raise ValueError("no such device")

        async def start(self):
            pass

    with pytest.raises(JobError, match=r"^trainer-0 did not start: ValueError: no such device$"):
        asyncio.run(ActorClient(ResourceRequest("trainer-0"), FailOnInitWorker).call(FailOnInitWorker.start))


def test_call_to_a_killed_actor_raises_actor_died_error(user_thread_count):
    actor = ActorClient(ResourceRequest("rollout-0"), RolloutWorker)
    actor.kill()
    with pytest.raises(ActorDiedError, match=r"^rollout-0 died: "):
        asyncio.run(actor.call(RolloutWorker.poll_events))


def test_head_listens_on_loopback_and_offers_all_host_memory(user_thread_count):
    """Ray must still accept the private arguments of `ray.init`."""
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert ray.cluster_resources()["memory"] == psutil.virtual_memory().total
