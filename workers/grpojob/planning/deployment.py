"""Summarize a job's resolved placement as the quantities that determine its memory."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Self

from grpojob.planning.placement import Placement, resolve_cluster_placement
from grpojob.platforms.interface import Platform
from grpojob.platforms.registry import get_platform
from grpojob.rollout.engines.base import EngineCapabilities
from grpojob.rollout.engines.registry import DEFAULT_ENGINE, get_capabilities
from grpojob_api.spec.job import Spec
from grpojob_api.spec.resources import GPU


class EngineLocation(Enum):
    """Where generation runs, relative to the trainer."""

    IN_TRAINER = auto()
    """In the trainer's own processes."""
    COLOCATED = auto()
    """In separate processes on the trainer's devices."""
    WORKERS = auto()
    ENDPOINTS = auto()


@dataclass(frozen=True)
class Deployment:
    """How a job's trainer ranks and engines map to devices and hosts."""

    rank_count: int = 1
    ranks_per_host: int = 1
    on_gpu: bool = True
    """Whether the trainer's ranks have GPUs."""
    engine: EngineCapabilities = field(default_factory=lambda: get_capabilities(DEFAULT_ENGINE))
    engine_location: EngineLocation = EngineLocation.WORKERS
    tensor_parallel: int = 1

    @classmethod
    def from_spec(cls, spec: Spec) -> Self:
        """Return the deployment of `spec` on a cluster. Raise `UserError` if its placement is invalid."""
        placement = resolve_cluster_placement(spec, "unused")  # the head pod's address affects no estimate
        return cls.from_placement(spec, placement, on_gpu=bool(spec.trainer.resources.get_count(GPU)))

    @classmethod
    def from_placement(cls, spec: Spec, placement: Placement, *, on_gpu: bool) -> Self:
        """Return the deployment of a resolved placement."""
        return cls(
            rank_count=len(placement.trainers) or 1,
            ranks_per_host=placement.count_node_ranks(0) if placement.trainers else 1,
            on_gpu=on_gpu,
            engine=placement.capabilities,
            engine_location=_locate_engine(spec, placement),
            tensor_parallel=placement.tensor_parallel,
        )

    def is_sharded(self, spec: Spec) -> bool:
        """Return whether the trainer uses FSDP, which `cpuOffload` needs even on one rank."""
        return self.rank_count > 1 or spec.trainer.cpu_offload


def get_device_platform(*, on_gpu: bool) -> Platform:
    """Return the platform of a planned pod, whose device this machine need not have."""
    return get_platform("cuda" if on_gpu else "cpu")


def get_compute_bytes(spec: Spec, *, on_gpu: bool) -> int:
    """Return the element size of `model.dtype`."""
    return get_device_platform(on_gpu=on_gpu).resolve_dtype(spec.model.dtype).itemsize


def _locate_engine(spec: Spec, placement: Placement) -> EngineLocation:
    if spec.rollout.endpoints:
        return EngineLocation.ENDPOINTS
    if placement.capabilities.is_embedded:
        return EngineLocation.IN_TRAINER
    return EngineLocation.COLOCATED if placement.colocated else EngineLocation.WORKERS
