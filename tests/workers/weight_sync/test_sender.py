"""The trainer's side of a weight update."""

import asyncio
import base64
import pickle
from concurrent.futures import ProcessPoolExecutor
from math import prod
from multiprocessing import get_context
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from grpojob.models.checkpoint_tensors import CheckpointTensors
from grpojob.models.loader import load_policy
from grpojob.platforms.cuda_transfer import get_gpu_uuid
from grpojob.trainer.worker import TrainerWorkerConfig
from grpojob.weight_sync.sender import WeightSyncTrainerWorker
from grpojob.weight_sync.source import create_probe_tensors, gather_bucket, partition_buckets
from tests.utils import model_families, tiny_models


@pytest.fixture
def policy(tmp_path):
    return load_policy(model_families.save_checkpoint("deepseek_v3", tmp_path), tiny_models.build_spec())


def test_buckets_respect_their_limit_and_never_split_an_attention_module(policy):
    buckets = partition_buckets(CheckpointTensors(policy, policy.dtype), max_bucket_bytes=100_000)

    sizes = [sum(prod(shape) * getattr(torch, dtype).itemsize for _, dtype, shape in bucket) for bucket in buckets]
    assert len(sizes) > 1
    assert max(sizes) <= 100_000
    assert sum(any("layers.1.self_attn" in param.name for param in bucket) for bucket in buckets) == 1


def read_ipc_handles(serialized_handles):
    """Open the handles as vLLM's receiver does, and return the tensors' values."""
    gpu_uuid = get_gpu_uuid(torch.device("cuda"))
    handles = pickle.loads(base64.b64decode(serialized_handles))
    return [rebuild_cuda_tensor(*handle[gpu_uuid]).float().cpu().numpy() for handle in handles]


@pytest.mark.gpu
def test_another_process_reads_a_bucket_through_cuda_ipc_and_the_memory_is_freed(policy):
    worker = WeightSyncTrainerWorker(tiny_models.build_spec(), TrainerWorkerConfig())
    worker._trainer = SimpleNamespace(policy=policy)
    gpu_uuid = get_gpu_uuid(torch.device("cuda"))
    (bucket,) = asyncio.run(worker.list_buckets(512 << 20))
    expected = [tensor.float().cpu() for tensor in gather_bucket(CheckpointTensors(policy, policy.dtype), bucket)]
    allocated_bytes = torch.cuda.memory_allocated()

    assert asyncio.run(worker.export_bucket(bucket, False, ["another GPU"])) == {}
    with ProcessPoolExecutor(1, get_context("spawn")) as engine_process:
        for _ in range(2):
            handles = asyncio.run(worker.export_bucket(bucket, False, [gpu_uuid]))[gpu_uuid]
            create_probe_tensors(bucket, policy.device)  # this would overwrite exported memory that was freed too early
            actual = engine_process.submit(read_ipc_handles, handles).result()
            torch.testing.assert_close(list(map(torch.from_numpy, actual)), expected, rtol=0, atol=0)
        asyncio.run(worker.release_exported_buckets())
        assert torch.cuda.memory_allocated() <= allocated_bytes
