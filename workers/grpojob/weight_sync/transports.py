"""The trainer's end of the process groups in which it broadcasts weights: vLLM's NCCL and gloo groups, and SGLang's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpojob.distributed.rendezvous import create_named_group
from grpojob.errors import JobError
from grpojob.platforms.cuda_transfer import get_current_stream
from grpojob.rollout.engines.base import Rendezvous, WeightSyncGroupConfig
from grpojob.rollout.engines.vllm_rendezvous import create_stateless_gloo_group, create_stateless_group


@dataclass(frozen=True)
class Transport:
    """An open connection from the trainer to all engines."""

    broadcast: Callable[[list[Tensor]], None]
    """Sends the tensors in order, and blocks until the transfer has finished."""
    abort: Callable[[], None]
    """Closes the connection. Another thread may call it to interrupt `broadcast`."""


def open_transport(group: WeightSyncGroupConfig, rendezvous: Rendezvous) -> Transport:
    """Join `group` as rank 0. This blocks until every engine has joined."""
    if rendezvous == "torch":
        process_group = create_named_group(
            group.address,
            group.port,
            name=group.name,
            backend=group.backend,
            world_size=group.world_size,
            timeout_seconds=group.timeout_seconds,
        )
    elif group.backend == "gloo":
        process_group = create_stateless_gloo_group(
            group.address, group.port, rank=0, world_size=group.world_size, timeout_seconds=group.timeout_seconds
        )
    else:
        return _open_vllm_nccl_transport(group)
    return _wrap_process_group(process_group, uses_nccl=group.backend == "nccl")


def _wrap_process_group(process_group: Any, *, uses_nccl: bool) -> Transport:
    def broadcast(tensors: list[Tensor]) -> None:
        for tensor in tensors:
            process_group.broadcast(tensor if uses_nccl else tensor.cpu(), 0).wait()
        if uses_nccl:
            _wait_for_nccl()

    return Transport(broadcast, process_group.abort)


def _open_vllm_nccl_transport(group: WeightSyncGroupConfig) -> Transport:
    # Internal to vLLM: this follows `trainer_init` in vllm/distributed/weight_transfer/nccl_common.py, which cannot
    # listen on an IPv6 address. Contract test: tests/e2e/test_nccl_contract.py.
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator

    metadata_group = create_stateless_group(group.address, group.port, rank=0, world_size=group.world_size)
    communicator = PyNcclCommunicator(metadata_group, device=torch.accelerator.current_device_index())
    if communicator.disabled:  # its broadcasts would do nothing
        raise JobError("the trainer cannot use NCCL: vLLM did not find the library, or VLLM_DISABLE_PYNCCL is set")

    def broadcast(tensors: list[Tensor]) -> None:
        for tensor in tensors:
            communicator.broadcast(tensor, src=0, stream=get_current_stream())
        _wait_for_nccl()

    return Transport(broadcast, communicator.destroy)


def _wait_for_nccl() -> None:
    """Block until the enqueued broadcasts finish, so that a hung one is a pending call that can be aborted."""
    get_current_stream().synchronize()
