"""Search for manifest changes that make a job fit. Each result is verified by estimating the changed job."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

from grpojob.planning.deployment import Deployment, EngineLocation
from grpojob.planning.engine_memory import get_max_num_seqs, get_memory_fraction
from grpojob.planning.model_profile import ModelProfile
from grpojob.planning.requirements import LIMIT_NAMES, Requirement, Resource, estimate_requirements
from grpojob.planning.sizes import GIB
from grpojob.trainer.activation_estimate import get_config_integer
from grpojob_api.spec.job import Spec
from grpojob_api.spec.resources import GPU

type Overrides = dict[str, Any]
"""Values by their `--set` path."""

_GPU_COUNTS = (1, 2, 4, 8)  # per pod
_REPLICA_COUNTS = tuple(2**exponent for exponent in range(1, 9))
_MICRO_BATCH_TOKENS = (8192, 4096, 2048, 1024)
_SEQUENCE_COUNTS = (64, 32, 16, 8)
_MEMORY_FRACTIONS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_CONTEXT_TOKENS = (65536, 32768, 16384, 8192, 4096)
_LIMIT_HEADROOM = 1.1  # also covers a file system's metadata


@dataclass(frozen=True)
class Suggestion:
    """A set of manifest changes that together make a job fit."""

    summary: str
    overrides: Overrides


def find_suggestions(spec: Spec, profile: ModelProfile, gpu_bytes: int | None) -> list[Suggestion]:
    """Return alternatives, each of which makes every requirement fit.

    Changes to the hardware or to what is trained are returned only if no setting suffices.
    """
    search = _OverrideSearch(spec, profile, gpu_bytes)
    if overrides := search.complete_overrides({}):
        return [Suggestion("Change these settings", overrides)]
    strategies = {
        "Shard the trainer over more GPUs": _iterate_trainer_sizes(spec),
        "Train a LoRA adapter": [] if spec.trainer.lora else [{"trainer.lora.rank": 16}],
        "Keep the trainer's state in host memory": [] if spec.trainer.cpu_offload else [{"trainer.cpuOffload": True}],
        "Shorten the episodes": _iterate_context_limits(spec, profile),
    }
    suggestions = []
    for summary, candidates in strategies.items():
        if overrides := next(filter(None, map(search.complete_overrides, candidates)), None):
            suggestions.append(Suggestion(summary, overrides))
    return suggestions


def apply_overrides(spec: Spec, overrides: Overrides) -> Spec:
    """Return a validated copy of `spec` with `overrides` applied."""
    document = spec.to_wire()
    for path, value in overrides.items():
        *parents, name = path.split(".")
        reduce(lambda node, key: node.setdefault(key, {}), parents, document)[name] = value
    return Spec.model_validate(document)


def override_limit(spec: Spec, role: str, name: str, quantity: int | str) -> Overrides:
    """Return the overrides that set the resource limit `name` of `role` to `quantity`.

    They replace the whole map, because a `--set` path cannot name a key that contains dots.
    """
    resources = getattr(spec, role).resources
    overrides = {f"{role}.resources.limits": resources.limits | {name: quantity}}
    if name == GPU and GPU in resources.requests:  # Kubernetes requires the two to be equal
        overrides[f"{role}.resources.requests"] = resources.requests | {name: quantity}
    return overrides


@dataclass(frozen=True)
class _OverrideSearch:
    """A greedy search that fixes one failed requirement at a time."""

    spec: Spec
    profile: ModelProfile
    gpu_bytes: int | None

    def complete_overrides(self, overrides: Overrides) -> Overrides | None:
        """Return `overrides` with the further settings that make the job fit, or None if there are none."""
        failures = self._find_failures(overrides)
        while failures:
            for adjustment in self._iterate_adjustments(apply_overrides(self.spec, overrides), failures[0]):
                remaining = self._find_failures(overrides | adjustment)
                # The key strictly decreases, so the loop ends. Host memory and disk come last, and are always fixable.
                if _rank_failures(remaining) < _rank_failures(failures):
                    overrides = overrides | adjustment
                    failures = remaining
                    break
            else:
                return None
        return overrides

    def _find_failures(self, overrides: Overrides) -> list[Requirement]:
        requirements = estimate_requirements(apply_overrides(self.spec, overrides), self.profile, self.gpu_bytes)
        return sorted((requirement for requirement in requirements if not requirement.fits), key=_is_adjustable_limit)

    def _iterate_adjustments(self, spec: Spec, failure: Requirement) -> Iterator[Overrides]:
        """Yield the changes that might fix `failure` without changing the training's result, smallest first."""
        quantity = f"{math.ceil(failure.required_bytes * _LIMIT_HEADROOM / GIB)}Gi"
        if failure.resource is Resource.OUTPUT_DISK:
            yield {"storage.size": quantity}
        elif failure.resource in LIMIT_NAMES:
            yield override_limit(spec, failure.role, LIMIT_NAMES[failure.resource], quantity)
        elif failure.resource is Resource.TRAINING_GPU:
            is_disabled = spec.trainer.activation_checkpointing == "never"
            checkpointing = {"trainer.activationCheckpointing": "auto"} if is_disabled else {}
            yield checkpointing
            yield {"trainer.activationCheckpointing": "always"}
            yield from (checkpointing | {"trainer.microBatchTokens": tokens} for tokens in _MICRO_BATCH_TOKENS)
        else:
            yield from self._iterate_engine_adjustments(spec)

    def _iterate_engine_adjustments(self, spec: Spec) -> Iterator[Overrides]:
        deployment = Deployment.from_spec(spec)
        if deployment.engine_location is EngineLocation.IN_TRAINER:
            counts = (count for count in _SEQUENCE_COUNTS if count < get_max_num_seqs(spec))
            yield from ({"rollout.engineArgs.max_num_seqs": count} for count in counts)
        else:
            current_fraction = get_memory_fraction(spec, deployment)
            for fraction in sorted(_MEMORY_FRACTIONS, key=lambda fraction: abs(fraction - current_fraction)):
                yield {f"rollout.engineArgs.{deployment.engine.memory_fraction_argument}": fraction}
        if deployment.engine.is_embedded and spec.rollout.engine != "auto":  # it cannot use rollout GPUs
            return
        head_count = get_config_integer(self.profile.config, "num_attention_heads")
        for gpu_count in _GPU_COUNTS:
            if gpu_count >= spec.rollout.tensor_parallel and head_count % gpu_count == 0:
                dedicated = override_limit(spec, "rollout", GPU, max(gpu_count, spec.rollout.resources.get_count(GPU)))
                dedicated |= {"rollout.colocate": False} if spec.rollout.colocate else {}
                yield dedicated | ({"rollout.tensorParallel": gpu_count} if gpu_count > 1 else {})


def _is_adjustable_limit(requirement: Requirement) -> bool:
    return requirement.resource in (*LIMIT_NAMES, Resource.OUTPUT_DISK)


def _rank_failures(failures: list[Requirement]) -> tuple[int, int]:
    """Return a key that orders fewer GPU failures first, and then fewer failures."""
    return sum(not _is_adjustable_limit(failure) for failure in failures), len(failures)


def _iterate_trainer_sizes(spec: Spec) -> Iterator[Overrides]:
    gpu_count = spec.trainer.resources.get_count(GPU)
    yield from (override_limit(spec, "trainer", GPU, count) for count in _GPU_COUNTS if count > gpu_count)
    full_pod = override_limit(spec, "trainer", GPU, _GPU_COUNTS[-1]) if gpu_count < _GPU_COUNTS[-1] else {}
    yield from (full_pod | {"trainer.replicas": count} for count in _REPLICA_COUNTS if count > spec.trainer.replicas)


def _iterate_context_limits(spec: Spec, profile: ModelProfile) -> Iterator[Overrides]:
    for token_count in _CONTEXT_TOKENS:
        if spec.data.max_prompt_tokens < token_count < profile.get_context_tokens(spec):
            yield {"rollout.maxContextTokens": token_count}
