"""The `grpojob plan` command."""

import json
import shlex
from collections.abc import Iterator
from itertools import groupby

from grpojob.errors import UserError
from grpojob.planning.deployment import Deployment, EngineLocation
from grpojob.planning.model_profile import ModelProfile, load_model_profile
from grpojob.planning.requirements import Requirement, estimate_requirements
from grpojob.planning.sizes import GIB, format_bytes
from grpojob.planning.suggestions import Suggestion, apply_overrides, find_suggestions, override_limit
from grpojob.platforms.registry import get_platform
from grpojob_api.spec.job import Spec
from grpojob_api.spec.resources import GPU, parse_quantity

_DESCRIPTION_WIDTH = 44


def print_plan(spec: Spec, gpu_memory: str | None) -> None:
    """Print each role's requirements. If one does not fit, print what to change and raise `UserError`."""
    gpu_bytes = _get_gpu_bytes(gpu_memory)
    profile = load_model_profile(spec)
    print(_format_model_summary(spec, profile))
    if gpu_bytes and not spec.trainer.resources.get_count(GPU):
        print("trainer.resources has no GPU; assuming one per trainer replica, as `grpojob run` would use.")
        spec = apply_overrides(spec, override_limit(spec, "trainer", GPU, 1))
    requirements = estimate_requirements(spec, profile, gpu_bytes)
    print(*_format_requirements(spec, requirements), sep="\n", end="\n\n")

    failures = [requirement for requirement in requirements if not requirement.fits]
    if failures:
        print(*_format_suggestions(find_suggestions(spec, profile, gpu_bytes)), sep="\n", flush=True)
        raise UserError(f"the job does not fit: {'; '.join(map(Requirement.format_usage, failures))}")
    if not gpu_bytes and (spec.trainer.resources.get_count(GPU) or spec.rollout.resources.get_count(GPU)):
        print("GPU memory was not checked: this machine has no GPU, so pass --gpu-memory. The other limits are met.")
    elif all(requirement.capacity_bytes is None for requirement in requirements):
        print("No limit was checked: pass --gpu-memory, or set resources.limits.memory or storage.size.")
    else:
        print("The job fits.")


def _get_gpu_bytes(gpu_memory: str | None) -> int | None:
    if gpu_memory is None:
        return min(get_platform().get_gpu_memory_bytes(), default=None)
    try:
        gpu_bytes = int(parse_quantity(gpu_memory.replace(" ", "").removesuffix("B")))
    except ValueError:
        gpu_bytes = 0
    if gpu_bytes < GIB:  # a number with no unit is in bytes
        raise UserError(f"--gpu-memory is {gpu_memory!r}; expected at least 1Gi, in Mi, Gi, M or G, as in 80Gi")
    return gpu_bytes


def _format_model_summary(spec: Spec, profile: ModelProfile) -> str:
    trained_count = profile.count_trained_parameters(spec.trainer.lora)
    return (
        f"{spec.model.name}: {profile.parameter_count:,} parameters, {trained_count:,} trained; "
        f"episodes of up to {profile.get_context_tokens(spec):,} tokens"
    )


def _format_role_heading(spec: Spec, role: str) -> str:
    deployment = Deployment.from_spec(spec)
    engine_name = deployment.engine.display_name
    if role == "trainer":
        device = "GPU" if deployment.on_gpu else "CPU"
        engine = {
            EngineLocation.IN_TRAINER: f", with the {engine_name} engine",
            EngineLocation.COLOCATED: f", with colocated {engine_name}",
        }.get(deployment.engine_location, "")
        return f"trainer: {spec.trainer.replicas} pod(s) x {deployment.ranks_per_host} {device} rank(s){engine}"
    if role == "rollout":
        return f"rollout: {spec.rollout.replicas} {engine_name} pod(s), tensorParallel {deployment.tensor_parallel}"
    return role


def _format_requirements(spec: Spec, requirements: list[Requirement]) -> Iterator[str]:
    for role, role_requirements in groupby(requirements, lambda requirement: requirement.role):
        yield f"\n{_format_role_heading(spec, role)}"
        for requirement in role_requirements:
            line = f"  {requirement.description:<{_DESCRIPTION_WIDTH}}{format_bytes(requirement.required_bytes):>11}"
            if requirement.capacity_bytes is not None:
                status = "fits" if requirement.fits else "DOES NOT FIT"
                line += f"  of {format_bytes(requirement.capacity_bytes)} ({requirement.capacity_source}): {status}"
            yield line
            for name, size in requirement.components.items():
                if size:
                    yield f"      {name:<{_DESCRIPTION_WIDTH - 4}}{format_bytes(size):>11}"


def _format_suggestions(suggestions: list[Suggestion]) -> Iterator[str]:
    if not suggestions:
        yield "No single change makes the job fit. Use larger GPUs or a smaller model, or combine LoRA and more GPUs."
        return
    yield "Each of these makes the job fit:"
    for suggestion in suggestions:
        values = {
            path: value if isinstance(value, str) else json.dumps(value) for path, value in suggestion.overrides.items()
        }
        yield f"  {suggestion.summary}:"
        yield "    " + " ".join(f"--set {shlex.quote(f'{path}={value}')}" for path, value in values.items())
