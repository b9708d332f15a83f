"""Compare the estimated memory and disk of each role of a job with its capacity."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from grpojob.errors import UserError
from grpojob.planning.deployment import Deployment, EngineLocation, get_compute_bytes
from grpojob.planning.disk import estimate_output_components
from grpojob.planning.engine_memory import (
    estimate_sampler_copy,
    estimate_sampling_memory,
    estimate_worker_memory,
    get_memory_fraction,
)
from grpojob.planning.model_profile import ModelProfile
from grpojob.planning.sizes import GIB, Components, format_bytes, get_largest, get_total
from grpojob.planning.trainer_memory import GRADIENTS, TrainerMemory
from grpojob.trainer.activation_estimate import FLOAT32_BYTES, get_config_integer
from grpojob_api.spec.job import Spec
from grpojob_api.spec.resources import GPU, parse_quantity

# Allowances for memory that is not in tensors.
_CUDA_CONTEXT_BYTES = 3 * GIB // 2  # per process, with NCCL's buffers
_FRAGMENTATION_FRACTION = 0.05
_GPU_PROCESS_HOST_BYTES = 4 * GIB
_CPU_PROCESS_HOST_BYTES = GIB
_RAY_NODE_BYTES = GIB


class Resource(Enum):
    """A kind of memory or disk that a role uses."""

    TRAINING_GPU = auto()
    GENERATION_GPU = auto()
    """A trainer's GPU while an engine generates on it."""
    ENGINE_GPU = auto()
    """The fraction of a GPU that vLLM or SGLang reserves."""
    HOST_MEMORY = auto()
    LOCAL_DISK = auto()
    OUTPUT_DISK = auto()


LIMIT_NAMES = {Resource.HOST_MEMORY: "memory", Resource.LOCAL_DISK: "ephemeral-storage"}


@dataclass(frozen=True)
class Requirement:
    """One role's estimated use of one resource, with the capacity that is available to it."""

    role: str
    """The part of the spec that configures the role: trainer, rollout or head."""
    resource: Resource
    description: str
    components: Components
    capacity_bytes: int | None
    """None if nothing limits the resource, or its limit is unknown."""
    capacity_source: str

    @property
    def required_bytes(self) -> int:
        """The sum of the components."""
        return get_total(self.components)

    @property
    def fits(self) -> bool:
        """Whether the estimate is within the capacity, or the capacity is unknown."""
        return self.capacity_bytes is None or self.required_bytes <= self.capacity_bytes

    def format_usage(self) -> str:
        """Return the estimate and the capacity on one line."""
        required = format_bytes(self.required_bytes)
        capacity = format_bytes(self.capacity_bytes or 0)
        return f"{self.role} {self.description}: {required} of {capacity} ({self.capacity_source})"


def estimate_requirements(spec: Spec, profile: ModelProfile, gpu_bytes: int | None) -> list[Requirement]:
    """Return the requirements of the pods that `spec` describes, on GPUs of `gpu_bytes` each if that is known."""
    trainer = TrainerMemory(spec, profile, Deployment.from_spec(spec))
    return [
        *estimate_trainer_gpu(trainer, gpu_bytes),
        *_estimate_trainer_host(trainer),
        *_estimate_rollout_worker(trainer, gpu_bytes),
        *_estimate_head(spec, profile),
    ]


def estimate_trainer_gpu(trainer: TrainerMemory, gpu_bytes: int | None) -> Iterator[Requirement]:
    """Yield the requirements on a rank's GPU, including those of an engine that shares it."""
    deployment = trainer.deployment
    if not deployment.on_gpu:
        return
    is_colocated = deployment.engine_location is EngineLocation.COLOCATED
    context_bytes = _CUDA_CONTEXT_BYTES * (2 if is_colocated else 1)
    sampler_copy = estimate_sampler_copy(trainer)

    def build_requirement(resource: Resource, phase: str, tensors: Components, reserved: Components) -> Requirement:
        overhead_bytes = context_bytes + round(_FRAGMENTATION_FRACTION * get_total(tensors))
        components = tensors | reserved | {"CUDA context and fragmentation": overhead_bytes}
        return Requirement(
            role="trainer",
            resource=resource,
            description=f"GPU memory per rank, {phase}",
            components=components,
            capacity_bytes=gpu_bytes,
            capacity_source="the GPU",
        )

    available_bytes = gpu_bytes and gpu_bytes - context_bytes - get_total(sampler_copy)
    training = trainer.estimate_peak(available_bytes) | sampler_copy
    yield build_requirement(Resource.TRAINING_GPU, "training", training, {})
    if deployment.engine_location is EngineLocation.IN_TRAINER:
        sampling = trainer.device_state | sampler_copy | estimate_sampling_memory(trainer)
        yield build_requirement(Resource.GENERATION_GPU, "generating", sampling, {})
    elif is_colocated:
        engine_name = deployment.engine.display_name
        engine = _estimate_engine_gpu(trainer, gpu_bytes, f"GPU memory of each colocated {engine_name}")
        reserved = {f"reserved by {engine_name}": engine.capacity_bytes or engine.required_bytes}
        yield build_requirement(Resource.GENERATION_GPU, "generating", trainer.device_state, reserved)
        yield engine


def _estimate_engine_gpu(trainer: TrainerMemory, gpu_bytes: int | None, description: str) -> Requirement:
    spec = trainer.spec
    deployment = trainer.deployment
    compute_bytes = get_compute_bytes(spec, on_gpu=True)
    components = estimate_worker_memory(spec, trainer.profile, deployment.tensor_parallel, compute_bytes)
    fraction = get_memory_fraction(spec, deployment)
    return Requirement(
        role="trainer" if deployment.engine_location is EngineLocation.COLOCATED else "rollout",
        resource=Resource.ENGINE_GPU,
        description=description,
        components=components,
        capacity_bytes=gpu_bytes and math.floor(fraction * gpu_bytes),
        capacity_source=f"{deployment.engine.memory_fraction_argument}={fraction:g}",
    )


def _estimate_trainer_host(trainer: TrainerMemory) -> Iterator[Requirement]:
    spec = trainer.spec
    profile = trainer.profile
    deployment = trainer.deployment
    if deployment.on_gpu:
        # The loader holds one tensor at a time, or three copies of one layer's fused experts.
        loading_size = profile.largest_tensor_size * (3 if profile.dimensions.experts_per_token else 2)
        per_rank = {"processes": _GPU_PROCESS_HOST_BYTES, "loading buffers": loading_size * trainer.compute_bytes}
        if trainer.is_offloaded:
            unit_size = max([profile.root_parameter_count, *profile.block_parameter_counts])
            per_rank["loading buffers"] += unit_size * FLOAT32_BYTES
            per_rank |= trainer.state | {GRADIENTS: trainer.gradient_bytes}
    else:
        phases = [trainer.estimate_peak(None)]
        if deployment.engine_location is EngineLocation.IN_TRAINER:
            phases.append(trainer.state | estimate_sampling_memory(trainer))
        per_rank = {"processes": _CPU_PROCESS_HOST_BYTES} | get_largest(phases) | estimate_sampler_copy(trainer)
    if deployment.engine_location is EngineLocation.COLOCATED:
        per_rank["processes"] *= 2
        if spec.trainer.lora or not deployment.on_gpu:  # vLLM otherwise discards its weights when it sleeps
            per_rank[f"{deployment.engine.display_name}'s weights"] = profile.parameter_count * trainer.compute_bytes
    components = {name: size * deployment.ranks_per_host for name, size in per_rank.items()}
    yield from _estimate_model_pod("trainer", components, spec, profile)


def _estimate_rollout_worker(trainer: TrainerMemory, gpu_bytes: int | None) -> Iterator[Requirement]:
    spec = trainer.spec
    profile = trainer.profile
    deployment = trainer.deployment
    if deployment.engine_location is not EngineLocation.WORKERS:
        return
    tensor_parallel = deployment.tensor_parallel
    if (head_count := get_config_integer(profile.config, "num_attention_heads")) % tensor_parallel:
        raise UserError(
            f"rollout.tensorParallel is {tensor_parallel}, which does not divide {head_count} attention heads; "
            "choose a divisor"
        )
    process_count = tensor_parallel + 1
    if spec.rollout.resources.get_count(GPU) or deployment.on_gpu:
        yield _estimate_engine_gpu(trainer, gpu_bytes, "GPU memory per GPU")
        components = {"processes": process_count * _GPU_PROCESS_HOST_BYTES}
    else:
        tensors = estimate_worker_memory(spec, profile, 1, get_compute_bytes(spec, on_gpu=False))
        components = {"processes": process_count * _CPU_PROCESS_HOST_BYTES} | tensors
    yield from _estimate_model_pod("rollout", components, spec, profile)


def _estimate_model_pod(role: str, memory: Components, spec: Spec, profile: ModelProfile) -> Iterator[Requirement]:
    yield _compare_with_limit(
        spec, role, Resource.HOST_MEMORY, "host memory per pod", memory | {"Ray": _RAY_NODE_BYTES}
    )
    if not Path(spec.model.name).expanduser().is_dir():
        download = {"downloaded model": profile.stored_bytes}
        yield _compare_with_limit(spec, role, Resource.LOCAL_DISK, "local disk per pod", download)


def _estimate_head(spec: Spec, profile: ModelProfile) -> Iterator[Requirement]:
    memory = {"driver, without data and reward code": _CPU_PROCESS_HOST_BYTES, "Ray": _RAY_NODE_BYTES}
    yield _compare_with_limit(spec, "head", Resource.HOST_MEMORY, "host memory", memory)
    size = None if spec.storage.claim_name else spec.storage.size
    yield Requirement(
        role="head",
        resource=Resource.OUTPUT_DISK,
        description="output directory",
        components=estimate_output_components(spec, profile),
        capacity_bytes=int(parse_quantity(size)) if size else None,
        capacity_source="storage.size",
    )


def _compare_with_limit(spec: Spec, role: str, resource: Resource, description: str, sizes: Components) -> Requirement:
    name = LIMIT_NAMES[resource]
    limit = getattr(spec, role).resources.limits.get(name)
    return Requirement(
        role=role,
        resource=resource,
        description=description,
        components=sizes,
        capacity_bytes=None if limit is None else int(parse_quantity(limit)),
        capacity_source=f"{role}.resources.limits.{name}",
    )
