"""The interface of an inference engine, and the records that describe an engine."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from grpojob.errors import UserError
from grpojob.rollout.types import GenerationRequest
from grpojob.types import SamplingSemantics

DELTA_TOKEN_COUNT = 32

# Default fractions of GPU memory for an engine. The rest holds NCCL buffers and incoming weights, and for a colocated
# engine also the trainer's weights and optimizer state.
DEDICATED_MEMORY_FRACTION = 0.9
COLOCATED_MEMORY_FRACTION = 0.4

type Rendezvous = Literal["stateless", "torch"]
"""How a weight sync group is formed: with vLLM's `StatelessProcessGroup`, or as a named torch process group."""


class EngineError(Exception):
    """A request or a control call failed. `EngineReplica` then checks whether the engine is still usable."""


class TokenDelta(NamedTuple):
    """The tokens that an engine has sampled for a request since the previous delta."""

    tokens: Sequence[int]
    logprobs: Sequence[float]
    is_length_limited: bool = False
    """Whether the engine ended the request at a length limit."""


class ParamMeta(NamedTuple):
    """The checkpoint name, dtype and shape of a tensor in a weight update."""

    name: str
    dtype: str
    shape: list[int]


@dataclass(frozen=True, kw_only=True)
class WeightSyncGroupConfig:
    """The process group in which the trainer, as rank 0, broadcasts weights to the engines."""

    name: str
    backend: str
    address: str
    port: int
    world_size: int
    timeout_seconds: float
    nccl_version: str | None = None
    """The trainer's NCCL version, if `backend` is NCCL and the version is known."""


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Launch settings of an engine that the job starts."""

    dtype: str
    context_tokens: int
    weight_backend: str
    engine_args: dict[str, Any] = field(default_factory=dict)
    """The user's `rollout.engineArgs`."""
    tensor_parallel: int = 1
    colocated: bool = False
    lora_rank: int | None = None


@dataclass(frozen=True, kw_only=True)
class EngineCapabilities:
    """Properties of an engine type. They are known before it starts, and without importing its library."""

    display_name: str
    is_embedded: bool = False
    """Whether it runs in the trainer's process and reads the trainer's weights."""
    supports_colocation: bool = False
    """Whether its workers implement `SleepModeEngine` and `IpcEngine`, and so can share a trainer's GPU."""
    supports_lora_adapters: bool = False
    """Whether its workers implement `AdapterEngine`. Other engines, and all endpoints, receive merged weights."""
    supports_images: bool = False
    """Whether it accepts images when the job starts it. Endpoints never do."""
    memory_fraction_argument: str | None = None
    """The key of `rollout.engineArgs` that sets its fraction of GPU memory."""
    rendezvous: Rendezvous = "torch"
    required_package: str | None = None
    """The package, and grpojob's extra of the same name, that the trainer needs to send weights to it."""
    trainer_environment: Mapping[str, str] = field(default_factory=dict)
    """Environment defaults that the trainer's ranks need to form a process group with it."""


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """Properties that a running engine reports when it starts."""

    sampling_semantics: SamplingSemantics = field(default_factory=SamplingSemantics)
    rank_count: int = 1
    seed: int | None = None
    """Set if all of its requests share one random stream."""
    nccl_version: str | None = None
    """None if it is unknown."""
    gpu_uuid: str | None = None
    """Set if it receives weights through CUDA IPC, from the trainer rank on this GPU."""
    needs_coverage_check: bool = False
    """Whether its weight loader may skip a tensor without an error."""


class InferenceEngine(Protocol):
    """An engine with its own copy of the weights, which takes token ids and returns token ids with logprobs.

    Timeouts, stop strings, repetition detection and retries are implemented by `EnginePool`.

    A weight update calls `pause`, `init_weight_sync_group` if the membership has changed, `begin_update`,
    `receive_weights` for each bucket, and `finish_update`.
    """

    async def start(self) -> EngineInfo:
        """Load the model, or connect to the server. Raise `UserError` for settings that a job cannot train with."""

    def stream(self, request: GenerationRequest) -> AsyncGenerator[TokenDelta]:
        """Yield the first token, then about `DELTA_TOKEN_COUNT` at a time. Closing the stream aborts the request."""

    async def pause(self) -> None:
        """Abort the running requests, and schedule no others until the weight update has finished."""

    async def init_weight_sync_group(self, group: WeightSyncGroupConfig, rank_offset: int) -> None:
        """Join `group`, with `rank_offset` as the rank of the engine's first process."""

    async def begin_update(self) -> None:
        """Prepare the model to load weights."""

    async def receive_weights(self, bucket: list[ParamMeta]) -> None:
        """Receive one broadcast for each tensor of `bucket`, in order, and load the tensors."""

    async def finish_update(self, version_label: str) -> None:
        """Finalize the weights, label them, reset the prefix cache and resume generation."""

    async def get_checksums(self) -> dict[str, str]:
        """Return a checksum of each of the engine's tensors on each of its ranks, keyed by `rank:name`."""

    async def close(self) -> None:
        """Release the engine's resources. An endpoint's server keeps running."""


class SleepModeEngine(Protocol):
    """An engine that can release its GPU memory while the trainer uses the GPU."""

    async def sleep(self) -> None:
        """Release GPU memory until the next `pause`, which a weight update must follow."""


class IpcEngine(Protocol):
    """An engine that can read weights from the trainer's GPU memory."""

    async def receive_ipc_weights(self, bucket: list[ParamMeta], handles: str) -> None:
        """Load `bucket` from serialized CUDA IPC handles. This replaces the process group and `receive_weights`."""


class AdapterEngine(Protocol):
    """An engine that applies a LoRA adapter to its base weights."""

    async def load_adapter(self, files: dict[str, bytes]) -> None:
        """Replace the adapter and resume generation. After `pause`, this replaces all other calls of an update."""


@dataclass(frozen=True, kw_only=True)
class EngineDefinition:
    """An entry of the engine registry. An embedded engine has no factories."""

    capabilities: EngineCapabilities
    is_installed: Callable[[], bool]
    create_worker_engine: Callable[[Path, EngineConfig], InferenceEngine] | None = None
    """Called in a rollout worker with the model directory."""
    create_endpoint_engine: Callable[[str, str | None], InferenceEngine] | None = None
    """Called in the driver with a server's URL and bearer token."""
    check_endpoint_model: Callable[[Path, int], None] | None = None
    """Called with the model directory and the context length. Raises `UserError` if a server cannot run the model."""


def check_parallel_sizes(settings: dict[str, Any], unsupported_names: Sequence[str], source: str) -> None:
    """Raise `UserError`, prefixed with `source`, if `settings` give one of `unsupported_names` a size other than 1."""
    for name in unsupported_names:
        if settings.get(name, 1) != 1:
            raise UserError(
                f"{source}: {name} is {settings[name]}, and weight updates support only tensor parallelism; "
                "use more rollout.replicas or rollout.endpoints instead"
            )


def check_reserved_args(engine_args: dict[str, Any], reserved_names: set[str]) -> None:
    """Raise `UserError` if the user's `engine_args` contain one of `reserved_names`."""
    if conflicts := engine_args.keys() & reserved_names:
        raise UserError(f"rollout.engineArgs: {min(conflicts)} is set by grpojob and cannot be changed; remove it")
