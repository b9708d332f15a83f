"""Engine selection, colocation and GPU assignment."""

from unittest.mock import patch

import pytest

from grpojob.errors import UserError
from grpojob.planning.placement import check_engine_installed, resolve_cluster_placement, resolve_local_placement
from grpojob_api.spec.resources import GPU
from tests.utils import tiny_models


def request_gpus(gpu_count, **fields):
    return {"resources": {"limits": {GPU: gpu_count}}} | fields


@pytest.fixture(autouse=True)
def installed_vllm():
    with patch("grpojob.rollout.engines.vllm.find_spec"):
        yield


def summarize_gpus(placement):
    trainer_gpus = [request.gpus for request in placement.trainers]
    return trainer_gpus, [request.gpus for request in placement.rollouts], placement.weight_backend


@pytest.mark.parametrize(
    ("gpu_count", "expected"),
    [
        (0, ([], [], None)),
        (1, ([0.6], [0.4], "ipc")),
        (2, ([1], [1], "nccl")),
        (4, ([1, 1], [2], "nccl")),
        (16, ([1] * 4, [2] * 3, "nccl")),
    ],
)
def test_local_placement_scales_to_the_available_gpus(gpu_count, expected):
    spec = tiny_models.build_spec(
        trainer=request_gpus(2, replicas=2), rollout=request_gpus(2, replicas=3, tensorParallel=2)
    )
    placement = resolve_local_placement(spec, gpu_count)
    assert summarize_gpus(placement) == expected
    assert placement.engine == ("vllm" if gpu_count else "transformers")


def test_single_gpu_without_colocation_uses_the_embedded_engine():
    placement = resolve_local_placement(tiny_models.build_spec(rollout={"colocate": False}), 1)
    assert summarize_gpus(placement) == ([], [], None)


def test_single_gpu_is_rejected_for_an_engine_that_cannot_colocate():
    with pytest.raises(UserError, match="sglang needs a GPU besides the trainer's"):
        resolve_local_placement(tiny_models.build_spec(rollout={"engine": "sglang"}), 1)


def test_cluster_placement_colocates_one_engine_per_rank_unless_rollouts_have_gpus():
    def resolve_placement(**spec_fields):
        return resolve_cluster_placement(tiny_models.build_spec(**spec_fields), "10.0.0.1")

    colocated = resolve_placement(trainer=request_gpus(2, replicas=2))
    pods = ["trainer-0"] * 2 + ["trainer-1"] * 2
    assert [request.pod for request in colocated.trainers] == [request.pod for request in colocated.rollouts] == pods
    assert summarize_gpus(colocated) == ([0.6] * 4, [0.4] * 4, "ipc")
    dedicated = resolve_placement(trainer=request_gpus(2), rollout=request_gpus(4, tensorParallel=4))
    assert summarize_gpus(dedicated) == ([1, 1], [4], "nccl")
    with pytest.raises(UserError, match=r"tensorParallel is 4, and rollout\.resources has 2 GPUs"):
        resolve_placement(rollout=request_gpus(2, tensorParallel=4))


@pytest.mark.parametrize(
    ("dtype", "gpu_count", "expected_rank"), [("auto", 2, 16), ("float32", 2, None), ("float32", 0, 16)]
)
def test_vllm_receives_an_adapter_except_in_float32_on_a_gpu(dtype, gpu_count, expected_rank):
    spec = tiny_models.build_spec(model={"dtype": dtype}, rollout={"engine": "vllm"}, trainer={"lora": {}})
    assert resolve_local_placement(spec, gpu_count).adapter_rank == expected_rank


def test_vllm_endpoints_require_the_vllm_package():
    spec = tiny_models.build_spec(rollout={"engine": "vllm", "endpoints": ["http://127.0.0.1:1"]})
    with patch("grpojob.planning.placement.find_spec", return_value=None), pytest.raises(UserError, match="vLLM"):
        check_engine_installed(resolve_local_placement(spec, 0))
