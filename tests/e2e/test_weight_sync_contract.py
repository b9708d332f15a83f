"""After a weight update, an engine's tensors equal a cold start from the export, in each engine's real loaders."""

import asyncio
import os
from contextlib import ExitStack, closing
from functools import cache
from unittest.mock import Mock, patch

import pytest

from grpojob.distributed.ray_utils import ResourceRequest, start_ray_head
from grpojob.driver.runtime import create_trainer_ranks
from grpojob.errors import JobError
from grpojob.planning.placement import Placement
from grpojob.rollout.engines.registry import get_capabilities
from grpojob.rollout.pool import EnginePool
from grpojob.rollout.replica import EngineReplica
from grpojob.trainer.group import TrainerGroup
from grpojob.weight_sync.coordinator import WeightSyncConfig, WeightSyncCoordinator
from grpojob.weight_sync.sender import WeightSyncTrainerWorker
from tests.e2e import servers
from tests.e2e.engine_loaders import LoaderEngine, LoaderServer
from tests.utils import model_families, tiny_models


@pytest.fixture(scope="module")
def get_server(tmp_path_factory):
    with ExitStack() as exit_stack:
        yield cache(lambda name: exit_stack.enter_context(closing(LoaderServer(name, tmp_path_factory.mktemp(name)))))


@pytest.fixture(params=["vllm", "sglang"])
def server(request, get_server):
    return get_server(request.param)


@pytest.fixture(autouse=True)
def engine_environment():
    with patch.dict(os.environ, servers.ENVIRONMENT):
        yield


async def start_trainer(server, model_directory, actors=(), lora=None):
    """Return a trainer whose tensors have all changed since it loaded `model_directory`."""
    spec = tiny_models.build_spec(
        model={"name": str(model_directory)}, rollout={"engine": server.engine_name}, trainer={"lora": lora}
    )
    trainer = TrainerGroup(create_trainer_ranks(spec, Placement(engine=server.engine_name, trainers=list(actors))))
    await trainer.start(resume_from=None, has_images=False)

    def perturb_policy(worker):
        model_families.perturb_tensors(worker._trainer.policy.model)

    for rank in trainer.ranks:
        if actors:
            await rank.handle.__ray_call__.remote(perturb_policy)
        else:
            perturb_policy(rank.worker)
    return trainer


async def hash_tensors_after_update(server, model_directory, trainer, **engine_options):
    replica = EngineReplica(
        "the engine", lambda: LoaderEngine(server, model_directory, **engine_options), stall_seconds=60
    )
    config = WeightSyncConfig(
        timeout_seconds=600,
        rendezvous=get_capabilities(server.engine_name).rendezvous,
        max_bucket_bytes=1,  # each conversion group gets a bucket of its own, as in a large model
        max_attempts=1,
    )
    pool = EnginePool([replica], str)
    await pool.start()
    try:
        with closing(WeightSyncCoordinator(pool, trainer.ranks, trainer.collective_lock, config)) as coordinator:
            await coordinator.update_weights(1)
        assert replica.weight_version == 1, replica.last_error
        return replica.engine.call_loader("hash_tensors")
    finally:
        await pool.close()


async def assert_update_equals_cold_start(server, directory, model_type, actors=(), lora=None, **engine_options):
    model_directory = model_families.save_checkpoint(model_type, directory / "model")
    trainer = await start_trainer(server, model_directory, actors, lora)
    actual = await hash_tensors_after_update(server, model_directory, trainer, **engine_options)

    await trainer.export_model(directory / "run" / "export" / "model")
    cold_engine = LoaderEngine(server, directory / "run" / "export" / "model")
    expected = cold_engine.call_loader("hash_tensors")
    await cold_engine.close()
    assert len(expected) > 10
    assert actual == expected


@pytest.mark.parametrize("model_type", model_families.CONFIGS)
def test_update_equals_a_cold_start_from_the_export(server, model_type, tmp_path):
    asyncio.run(assert_update_equals_cold_start(server, tmp_path, model_type))


@pytest.mark.parametrize(
    ("model_type", "lora"),
    [("deepseek_v3", None), ("qwen3_moe", {"rank": 4})],
    ids=["buffers", "merged_lora"],
)
@pytest.mark.parametrize("server", ["sglang"], indirect=True)
def test_sharded_ranks_send_the_same_tensors(server, model_type, lora, tmp_path):
    actors = [ResourceRequest("trainer-0"), ResourceRequest("trainer-1")]
    with start_ray_head(actors, has_trainer_actors=True):
        asyncio.run(assert_update_equals_cold_start(server, tmp_path, model_type, actors, lora))


def test_weight_sync_group_forms_on_an_ipv6_address(server, tmp_path, monkeypatch):
    monkeypatch.setenv("POD_IP", "::1")
    asyncio.run(assert_update_equals_cold_start(server, tmp_path, "llama"))


@pytest.mark.parametrize("server", ["vllm"], indirect=True)
def test_update_through_vllms_ipc_receiver_equals_a_cold_start(server, tmp_path):
    """Replace only the CUDA calls. A handle has torch's device index at position 6, and here its tensor after that."""
    with (
        patch("grpojob.platforms.cuda_transfer.reduce_tensor", lambda tensor: (None, (*[None] * 7, tensor))),
        patch("torch.cuda.get_device_properties", return_value=Mock(uuid="GPU-0")),
        patch("torch.cuda.synchronize"),
        patch("torch.cuda.ipc_collect") as ipc_collect,
    ):
        asyncio.run(assert_update_equals_cold_start(server, tmp_path, "qwen3_moe", backend="ipc"))
    assert ipc_collect.called


@pytest.mark.parametrize("omitted", ["experts", "layers.1.self_attn.q_norm"])
@pytest.mark.parametrize(
    ("server", "reload_mode"), [("vllm", "auto"), ("vllm", "layerwise"), ("sglang", "auto")], indirect=["server"]
)
def test_update_that_omits_a_tensor_fails(server, reload_mode, omitted, tmp_path):
    async def send_incomplete_update():
        model_directory = model_families.save_checkpoint("qwen3_moe", tmp_path)
        trainer = await start_trainer(server, model_directory)
        worker = trainer.ranks[0].worker
        buckets = [[param for param in bucket if omitted not in param.name] for bucket in await worker.list_buckets(1)]
        with patch.object(worker, "list_buckets", return_value=list(filter(None, buckets))):
            await hash_tensors_after_update(server, model_directory, trainer, reload_mode=reload_mode)

    with pytest.raises(JobError, match=omitted):
        asyncio.run(send_incomplete_update())


async def find_ignored_adapter_modules(server, model_type, directory, second_layer_name=b"layers.1."):
    """Load a trainer's adapter into vLLM, with its second layer renamed, and return the modules that vLLM ignores."""
    model_directory = model_families.save_checkpoint(model_type, directory / "model")
    trainer = await start_trainer(server, model_directory, lora={"rank": 4})
    for name, content in (await trainer.ranks[0].call(WeightSyncTrainerWorker.serialize_adapter)).items():
        (directory / name).write_bytes(content.replace(b"layers.1.", second_layer_name))
    engine = LoaderEngine(server, model_directory, lora_rank=4)
    ignored_modules = engine.call_loader("load_adapter", str(directory))
    await engine.close()
    return ignored_modules


@pytest.mark.parametrize("model_type", model_families.CONFIGS)
@pytest.mark.parametrize("server", ["vllm"], indirect=True)
def test_vllm_applies_every_module_of_an_adapter(server, model_type, tmp_path):
    assert asyncio.run(find_ignored_adapter_modules(server, model_type, tmp_path)) == []


@pytest.mark.parametrize("server", ["vllm"], indirect=True)
def test_adapter_modules_that_match_no_layer_are_found(server, tmp_path):
    ignored_modules = asyncio.run(find_ignored_adapter_modules(server, "llama", tmp_path, b"layers.9."))
    assert len(ignored_modules) == 7 and all("layers.9." in name for name in ignored_modules)
