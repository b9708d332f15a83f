"""Resolves a job's engine, its colocation and the resources of its actors, on a cluster or on one machine."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

import psutil

from grpojob.distributed.ray_utils import ResourceRequest
from grpojob.distributed.threads import get_usable_cpu_count
from grpojob.errors import UserError
from grpojob.rollout.engines.base import EngineCapabilities
from grpojob.rollout.engines.registry import (
    DEFAULT_ENGINE,
    EMBEDDED_ENGINE,
    get_capabilities,
    is_engine_installed,
    resolve_engine_name,
)
from grpojob_api import topology
from grpojob_api.spec.job import Spec
from grpojob_api.spec.resources import GPU, Resources
from grpojob_api.topology import DesiredPod
from grpojob_api.validation import format_missing_extra_error

# Fractions of a GPU in Ray's accounting: two trainer ranks cannot share a GPU, and one engine fits beside each rank.
_COLOCATED_TRAINER_GPUS = 0.6
_COLOCATED_ENGINE_GPUS = 0.4


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where each component of a job runs. The default runs the trainer and the embedded engine in the driver."""

    engine: str = EMBEDDED_ENGINE
    """A name in the engine registry; never `auto`."""
    trainers: list[ResourceRequest] = field(default_factory=list)
    """One actor for each rank. If empty, a single rank runs in the driver's process."""
    rollouts: list[ResourceRequest] = field(default_factory=list)
    """Empty for the embedded engine and for endpoints."""
    judgers: dict[str, list[ResourceRequest]] = field(default_factory=dict)
    """The actors of each judger that has any, by judger name."""
    address: str | None = None
    """The head pod's address. None on a single machine, where everything listens on loopback."""
    colocated: bool = False
    tensor_parallel: int = 1
    adapter_rank: int | None = None
    """The LoRA rank, if the engines load the adapter itself instead of merged weights."""
    is_training: bool = True
    """False if the model only generates, as in `grpojob eval`."""

    @property
    def capabilities(self) -> EngineCapabilities:
        """The capabilities of `engine`."""
        return get_capabilities(self.engine)

    @property
    def resource_requests(self) -> list[ResourceRequest]:
        """The requests of all actors. If there are none, the job does not start Ray."""
        return self.trainers + self.rollouts + [request for requests in self.judgers.values() for request in requests]

    @property
    def weight_backend(self) -> str | None:
        """The transport of weights to the rollout workers, or None if there are none."""
        if not self.rollouts:
            return None
        if not all(request.gpus for request in self.trainers + self.rollouts):
            return "gloo"
        return "ipc" if self.colocated else "nccl"  # NCCL cannot have two ranks on one GPU

    def count_node_ranks(self, rank: int) -> int:
        """Return the number of trainer ranks that share a pod, or this machine, with `rank`, including itself."""
        return sum(request.pod == self.trainers[rank].pod for request in self.trainers)


def create_placement(
    spec: Spec,
    *,
    trainers: Sequence[ResourceRequest] = (),
    rollouts: Sequence[ResourceRequest] = (),
    judgers: dict[str, list[ResourceRequest]] | None = None,
    address: str | None = None,
    colocated: bool = False,
    tensor_parallel: int = 1,
) -> Placement:
    """Return the placement of the given actors, with the engine and the form of its weight updates resolved."""
    has_external_engine = bool(rollouts or spec.rollout.endpoints)
    engine = resolve_engine_name(spec.rollout.engine) if has_external_engine else EMBEDDED_ENGINE
    lora = spec.trainer.lora
    # The GPU kernels for adapters support only 16-bit dtypes.
    has_lora_kernels = spec.model.dtype != "float32" or not any(request.gpus for request in rollouts)
    sends_adapter = rollouts and get_capabilities(engine).supports_lora_adapters and has_lora_kernels
    return Placement(
        engine=engine,
        trainers=list(trainers),
        rollouts=list(rollouts),
        judgers=judgers or {},
        address=address,
        colocated=colocated,
        tensor_parallel=tensor_parallel,
        adapter_rank=lora.rank if lora and sends_adapter else None,
    )


def resolve_cluster_placement(spec: Spec, address: str) -> Placement:
    """Place the actors in the pods that the operator creates. Kubernetes has already reserved their CPU and memory."""
    judgers = {name: list(map(_request_pod_gpus, pods)) for name, pods in topology.get_judger_pods(spec).items()}
    rollouts = list(map(_request_pod_gpus, topology.get_rollout_pods(spec)))
    tensor_parallel = spec.rollout.tensor_parallel
    if rollouts and 0 < rollouts[0].gpus < tensor_parallel:
        raise UserError(
            f"rollout.tensorParallel is {tensor_parallel}, and rollout.resources has {rollouts[0].gpus:g} GPUs; "
            "request at least as many GPUs"
        )
    pod_gpu_count = spec.trainer.resources.get_count(GPU)
    rank_pods = [pod.name for pod in topology.get_trainer_pods(spec) for _ in range(pod_gpu_count or 1)]
    trainers = [
        ResourceRequest(f"trainer-{rank}", gpus=min(pod_gpu_count, 1), pod=pod) for rank, pod in enumerate(rank_pods)
    ]
    if colocated := topology.is_colocated(spec):
        trainers, rollouts = _split_trainer_gpus(trainers)
    return create_placement(
        spec,
        trainers=trainers,
        rollouts=rollouts,
        judgers=judgers,
        address=address,
        colocated=colocated,
        tensor_parallel=tensor_parallel,
    )


def resolve_local_placement(spec: Spec, gpu_count: int) -> Placement:
    """Place the actors on this machine, with as many ranks and replicas of the spec as `gpu_count` GPUs allow.

    Raise `UserError` if the judgers or the engine do not fit.
    """
    judgers = {name: list(map(_request_pod_resources, pods)) for name, pods in topology.get_judger_pods(spec).items()}
    judger_requests = [request for requests in judgers.values() for request in requests]
    _check_judgers_fit(judger_requests, gpu_count)
    free_gpu_count = gpu_count - round(sum(request.gpus for request in judger_requests))
    rollout = spec.rollout
    requested_rank_count = spec.trainer.replicas * max(spec.trainer.resources.get_count(GPU), 1)

    def request_trainers(max_rank_count: int) -> list[ResourceRequest]:
        rank_count = max(min(requested_rank_count, max_rank_count), 1)
        return [ResourceRequest(f"trainer-{rank}", gpus=min(free_gpu_count, 1)) for rank in range(rank_count)]

    min_gpu_count = 2 if rollout.colocate is False else 1
    prefers_default = rollout.colocate or (free_gpu_count >= min_gpu_count and is_engine_installed(DEFAULT_ENGINE))
    engine = resolve_engine_name(rollout.engine, prefer_embedded=not prefers_default)
    if rollout.endpoints or get_capabilities(engine).is_embedded:
        trainers = request_trainers(free_gpu_count)
        # Only an actor is isolated from the judgers' GPUs, and has a default process group of its own.
        in_driver = free_gpu_count == gpu_count and len(trainers) == 1 and not spec.trainer.cpu_offload
        return create_placement(spec, trainers=[] if in_driver else trainers, judgers=judgers)

    tensor_parallel = rollout.tensor_parallel if rollout.tensor_parallel < free_gpu_count else 1
    if topology.is_colocated(_fit_spec_to_gpus(spec, free_gpu_count, tensor_parallel)):
        trainers, rollouts = _split_trainer_gpus(request_trainers(free_gpu_count))
        return create_placement(spec, trainers=trainers, rollouts=rollouts, judgers=judgers, colocated=True)
    if free_gpu_count == 1:
        raise UserError(f"rollout.engine: {rollout.engine} needs a GPU besides the trainer's; with one GPU, use auto")
    trainers = request_trainers(free_gpu_count - tensor_parallel)
    replica_count = min(rollout.replicas, max((free_gpu_count - len(trainers)) // tensor_parallel, 1))
    replica_gpus = min(free_gpu_count, tensor_parallel)
    rollouts = [ResourceRequest(f"rollout-{index}", gpus=replica_gpus) for index in range(replica_count)]
    return create_placement(
        spec, trainers=trainers, rollouts=rollouts, judgers=judgers, tensor_parallel=tensor_parallel
    )


def check_engine_installed(placement: Placement) -> None:
    """Raise `UserError` if this environment lacks the package that sends weights to the engine, even to an endpoint."""
    capabilities = placement.capabilities
    if (package := capabilities.required_package) and not find_spec(package):
        raise UserError(format_missing_extra_error(f"rollout.engine: {capabilities.display_name}", package))


def _fit_spec_to_gpus(spec: Spec, gpu_count: int, tensor_parallel: int) -> Spec:
    """Return the spec of a cluster job with this machine's GPUs: one for the trainer, and any others for rollouts."""
    trainer = spec.trainer.model_copy(update={"resources": Resources(limits={GPU: min(gpu_count, 1)})})
    rollout_resources = Resources(limits={GPU: max(gpu_count - 1, 0)})
    rollout = spec.rollout.model_copy(update={"resources": rollout_resources, "tensor_parallel": tensor_parallel})
    return spec.model_copy(update={"trainer": trainer, "rollout": rollout})


def _split_trainer_gpus(trainers: list[ResourceRequest]) -> tuple[list[ResourceRequest], list[ResourceRequest]]:
    """Return the requests of the trainer ranks and of one colocated engine for each."""
    rollouts = [
        ResourceRequest(f"rollout-{rank}", gpus=request.gpus * _COLOCATED_ENGINE_GPUS, pod=request.pod)
        for rank, request in enumerate(trainers)
    ]
    return [replace(request, gpus=request.gpus * _COLOCATED_TRAINER_GPUS) for request in trainers], rollouts


def _request_pod_gpus(pod: DesiredPod) -> ResourceRequest:
    return ResourceRequest(pod.name, gpus=pod.resources.get_count(GPU), pod=pod.name)


def _request_pod_resources(pod: DesiredPod) -> ResourceRequest:
    """Return a request on this machine for the resources that `pod` would have on a cluster."""
    return ResourceRequest(
        pod.name,
        gpus=pod.resources.get_count(GPU),
        cpus=pod.resources.get_reserved("cpu"),
        memory=pod.resources.get_reserved("memory"),
    )


def _check_judgers_fit(requests: list[ResourceRequest], gpu_count: int) -> None:
    """Raise `UserError` if `requests` exceed this machine, in which case Ray would wait indefinitely."""
    for unit, required, available in (
        ("CPUs", sum(request.cpus for request in requests), get_usable_cpu_count()),
        ("GiB of memory", sum(request.memory for request in requests) / 2**30, psutil.virtual_memory().total / 2**30),
        ("GPUs", sum(request.gpus for request in requests), gpu_count),
    ):
        if round(required, 3) > available:
            raise UserError(
                f"judgers: {len(requests)} actors need {required:.4g} {unit}, and this machine has {available:.4g}; "
                "reduce their replicas or resources"
            )
