"""Select the platform of a device, or of this machine."""

import torch

from grpojob.platforms.cpu import CpuPlatform
from grpojob.platforms.cuda import CudaPlatform
from grpojob.platforms.interface import Platform


def get_platform(device: torch.device | str | None = None) -> Platform:
    """Return the platform of `device`, which need not exist. The default is CUDA if it is available, else the CPU."""
    is_cuda = torch.cuda.is_available() if device is None else torch.device(device).type == "cuda"
    return CudaPlatform() if is_cuda else CpuPlatform()


def get_gpu_count() -> int:
    """Return the number of visible GPUs, without creating a CUDA context."""
    return torch.cuda.device_count()
