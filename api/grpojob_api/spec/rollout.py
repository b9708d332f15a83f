"""The `rollout` section of the spec."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from grpojob_api.base import Schema, build_cel_config
from grpojob_api.spec.agent import AgentSpec
from grpojob_api.spec.fields import BearerToken, Count, Seconds, Url
from grpojob_api.spec.pod import PodSettings
from grpojob_api.spec.resources import Resources
from grpojob_api.spec.sampling import RepetitionDetectionSpec, SamplingSpec

_ENDPOINT_ENGINE_ERROR = "endpoints requires the servers' engine; set engine to vllm or sglang"
_CONTEXT_MONOTONICITY_ERROR = "agent.context rewrites the token history; set enforceMonotonicity: false"
_COLOCATION_ERROR = "colocate: true requires engine auto or vllm, tensorParallel: 1 and no endpoints"


class RolloutSpec(Schema):
    """The inference engine and the generation settings."""

    model_config = build_cel_config(
        (
            "!has(self.endpoints) || size(self.endpoints) == 0 || self.engine in ['vllm', 'sglang']",
            _ENDPOINT_ENGINE_ERROR,
        ),
        ("!has(self.agent) || !has(self.agent.context) || !self.enforceMonotonicity", _CONTEXT_MONOTONICITY_ERROR),
        (
            "!has(self.colocate) || !self.colocate"
            " || self.engine in ['auto', 'vllm'] && size(self.endpoints) == 0 && self.tensorParallel == 1",
            _COLOCATION_ERROR,
        ),
    )

    engine: Literal["auto", "vllm", "sglang", "transformers"] = "auto"
    """The inference engine. auto is vllm on a GPU and transformers otherwise."""
    replicas: int = Field(1, ge=1, le=256)
    """Number of vLLM or SGLang workers, each in its own pod on a cluster. transformers runs inside the trainer."""
    tensor_parallel: int = Field(1, ge=1, le=64)
    """Tensor-parallel size: the number of GPUs of each worker."""
    colocate: bool | None = None
    """Run vLLM on each trainer GPU, in sleep mode during training. Unset: true if rollouts have no dedicated GPU."""
    resources: Resources = Resources()
    """Cluster only. Resources of each worker's pod."""
    pod: PodSettings = PodSettings()
    """Cluster only. Settings for the rollout pods, merged over `spec.pod`."""
    endpoints: list[Url] = Field([], max_length=256)
    """URLs of running inference servers to use instead of workers. The job overwrites their weights."""
    token: BearerToken | None = None
    """The bearer token for `endpoints`."""
    group_size: int = Field(8, ge=2, le=4096)
    """Completions per prompt. Advantages are computed within each such group."""
    sampling: SamplingSpec = SamplingSpec()
    """Sampling parameters for training. Only the EOS token ids are read from the model's generation_config.json."""
    loop_detection: RepetitionDetectionSpec = RepetitionDetectionSpec()
    """Repetition detection, which ends a completion with the stop reason `repetition`."""
    max_context_tokens: Count | None = None
    """Maximum episode length, including the prompt. Unset: the model's context length."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    engine_args: dict[str, Any] = {}
    """Arguments that are passed unchanged to vLLM or SGLang. The transformers engine reads only `max_num_seqs`."""
    timeout_seconds: Seconds | None = None
    """Timeout for generating one completion, after which the episode fails. Unset: only `stallSeconds` applies."""
    stall_seconds: Seconds = 120
    """If a worker or endpoint has requests in flight and returns no token for this long, the requests are retried."""
    weight_sync_timeout_seconds: Seconds = 600
    """Timeout for sending updated weights to the workers or endpoints."""
    enforce_monotonicity: bool = True
    """True makes an agent's context append-only. False re-renders the history each turn, which may fork the episode."""
    agent: AgentSpec | None = None
    """Multi-turn episodes with tool calls. Unset: each episode is one completion."""

    @model_validator(mode="after")
    def _check_field_combinations(self) -> Self:
        if self.endpoints and self.engine not in ("vllm", "sglang"):
            raise ValueError(_ENDPOINT_ENGINE_ERROR)
        if self.agent and self.agent.context and self.enforce_monotonicity:
            raise ValueError(_CONTEXT_MONOTONICITY_ERROR)
        if self.colocate and not self.can_colocate:
            raise ValueError(_COLOCATION_ERROR)
        return self

    @property
    def can_colocate(self) -> bool:
        """Whether the other rollout settings permit `colocate: true`."""
        return self.engine in ("auto", "vllm") and not self.endpoints and self.tensor_parallel == 1
