"""The CUDA calls of weight transfers: the stream of NCCL broadcasts, and IPC handles for a process on the same GPU."""

import base64
import pickle

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor


def get_current_stream() -> torch.cuda.Stream:
    """Return the stream on which the tensors to broadcast were produced."""
    return torch.cuda.current_stream()


def get_gpu_uuid(device: torch.device) -> str:
    """Return the physical GPU's identifier, which unlike its index is the same in every process."""
    return str(torch.cuda.get_device_properties(device).uuid)


def export_ipc_handles(tensors: list[Tensor], gpu_uuid: str) -> str:
    """Return serialized handles to copies of `tensors`, in the format of vLLM's `ipc` weight transfer backend.

    Exactly one process must open them. torch keeps each copy allocated until that process has released it.
    """
    # A copy, since torch would add a reference counter to a model parameter's storage at every export.
    handles = [{gpu_uuid: reduce_tensor(tensor.clone())[1]} for tensor in tensors]
    torch.cuda.synchronize()  # the other process's reads are not ordered with this stream
    return base64.b64encode(pickle.dumps(handles)).decode()


def release_ipc_memory() -> None:
    """Free the exported tensors that their reader has released, and return the memory to the device."""
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
