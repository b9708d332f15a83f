"""The GPU paths against vLLM's real code, with only the calls that need a GPU replaced."""

import asyncio
import os
from collections import deque
from unittest.mock import AsyncMock, Mock, create_autospec, patch

import pytest
import torch
from vllm.distributed.device_communicators import pynccl
from vllm.distributed.weight_transfer import nccl_engine
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM

from grpojob.models.policy import Policy
from grpojob.rollout.engines.base import EngineConfig
from grpojob.rollout.engines.vllm import VllmEngine, build_engine_args
from grpojob.rollout.engines.vllm_protocol import build_init_info, build_update_info
from grpojob.trainer.worker import TrainerWorkerConfig
from grpojob.weight_sync.sender import WeightSyncTrainerWorker
from tests.utils import tiny_models


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_every_weight_arrives_in_its_dtype_bucket_by_bucket(address, monkeypatch):
    monkeypatch.setenv("POD_IP", address)
    policy = Policy(tiny_models.build_model(), "bfloat16")
    tensors_in_transit = deque()
    loaded_weights = {}
    communicators = [create_autospec(pynccl.PyNcclCommunicator, instance=True, disabled=False) for _ in range(2)]
    communicators[0].broadcast.side_effect = lambda tensor, **_: tensors_in_transit.append(tensor)
    communicators[1].broadcast.side_effect = lambda tensor, **_: tensor.copy_(tensors_in_transit.popleft())

    def create_communicator(group, device):
        assert group.all_gather_obj(group.rank) == [0, 1]  # through the real rendezvous
        communicators[group.rank].group = group
        return communicators[group.rank]

    single_gpu_config = Mock(data_parallel_index=0, data_parallel_rank=0, world_size=1, rank=0)
    receiver = nccl_engine.NCCLWeightTransferEngine(
        Mock(), Mock(parallel_config=single_gpu_config), "cpu", Mock(load_weights=loaded_weights.update)
    )
    sender = WeightSyncTrainerWorker(tiny_models.build_spec(), TrainerWorkerConfig())
    sender._trainer = Mock(policy=policy)

    async def transfer_weights():
        group = await sender.create_group_config(2, "nccl")
        await asyncio.gather(
            sender.init_weight_sync_group(group, "stateless"),
            asyncio.to_thread(receiver.init_transfer_engine, receiver.parse_init_info(build_init_info(group, 1))),
        )
        buckets = await sender.list_buckets(max_bucket_bytes=40_000)
        for bucket in buckets:
            await sender.stage_bucket(bucket, is_probe=False)
            await sender.broadcast_bucket()
            receiver.receive_weights(receiver.parse_update_info(build_update_info(bucket)))
        sender._transport.abort()
        return group, buckets

    with (
        patch.object(pynccl, "PyNcclCommunicator", create_communicator),
        patch("torch.accelerator.current_device_index"),
        patch("torch.accelerator.current_stream"),
        patch("torch.cuda.current_stream"),
    ):
        group, buckets = asyncio.run(transfer_weights())

    assert group.address == address
    assert group.nccl_version
    assert len(buckets) > 2
    assert not tensors_in_transit
    assert communicators[0].destroy.called
    assert all(torch.equal(loaded_weights[name], weight.bfloat16()) for name, weight in policy.model.named_parameters())


@pytest.fixture
def started_configs():
    """Replace vLLM's engine processes. Yield a list of the configurations that they would have started with."""
    configs = []

    def record_config(llm, vllm_config, **_):
        configs.append(vllm_config)
        llm.collective_rpc = AsyncMock(return_value=["GPU-0"])
        llm.sleep = AsyncMock()

    with patch.object(AsyncLLM, "__init__", record_config), patch.dict(os.environ):
        yield configs


def test_h100_gets_vllms_large_batch_limits(started_configs, tiny_llama):
    h100 = Mock(wraps=current_platform, **{"is_cpu.return_value": False})
    h100.get_device_total_memory.return_value = 80 << 30
    h100.get_device_name.return_value = "NVIDIA H100"
    arguments = build_engine_args(tiny_llama, EngineConfig(dtype="float32", context_tokens=512, weight_backend="nccl"))
    get_batch_defaults = arguments.get_batch_defaults

    def get_h100_batch_defaults(world_size):
        with patch("vllm.engine.arg_utils.current_platform", h100):
            return get_batch_defaults(world_size)

    with patch.object(arguments, "get_batch_defaults", get_h100_batch_defaults):
        asyncio.run(VllmEngine(arguments).start())
    scheduler = started_configs[0].scheduler_config
    assert (scheduler.max_num_seqs, scheduler.max_num_batched_tokens) == (1024, 16384)


@pytest.mark.parametrize(("lora_rank", "expected_level"), [(None, 2), (8, 1)])
def test_colocated_engine_discards_its_weights_unless_it_has_an_adapter(
    started_configs, tiny_llama, lora_rank, expected_level
):
    engine = VllmEngine(
        build_engine_args(
            tiny_llama,
            EngineConfig(
                dtype="float32", context_tokens=512, weight_backend="ipc", colocated=True, lora_rank=lora_rank
            ),
        )
    )
    assert asyncio.run(engine.start()).gpu_uuid == "GPU-0"
    asyncio.run(engine.sleep())
    engine._llm.sleep.assert_awaited_once_with(level=expected_level)
