"""The `judgers` section of the spec."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from grpojob_api.base import Schema, build_cel_config
from grpojob_api.spec.fields import BearerToken, Count, NonEmptyString, PythonReference, Seconds, Url
from grpojob_api.spec.pod import PodSettings
from grpojob_api.spec.resources import Resources

_HANDLER_COUNT_ERROR = "set exactly one of builtin, python and url"
_ACTOR_REPLICAS_ERROR = "type ray.actor requires replicas: 1; use type router for more replicas"
_NATIVE_RESOURCES_ERROR = "type native runs in the head pod; use type ray.actor or router to set resources"

Builtin = Literal["gsm8k", "math", "dapo_math", "geo3k", "exact", "regex", "reward_model", "llm", "nemo_gym"]


class HandlerSpec(Schema):
    """The implementation of a judger."""

    model_config = build_cel_config(
        ("[has(self.builtin), has(self.python), has(self.url)].exists_one(set, set)", _HANDLER_COUNT_ERROR)
    )

    builtin: Builtin | None = None
    """A built-in grader."""
    python: PythonReference | None = None
    """A custom function or class, as `file.py:name` or `package.module:name`."""
    url: Url | None = None
    """An HTTP service that responds to a POST of `{response, label, extra_info}` with `{score}`."""
    token: BearerToken | None = None
    """The bearer token for `url`, or for the service of the `llm` grader."""

    @model_validator(mode="after")
    def _check_single_handler(self) -> Self:
        if sum(handler is not None for handler in (self.builtin, self.python, self.url)) != 1:
            raise ValueError(_HANDLER_COUNT_ERROR)
        return self


class JudgerSpec(Schema):
    """One reward function, with its weight and its placement."""

    model_config = build_cel_config(
        ("self.type != 'ray.actor' || self.replicas == 1", _ACTOR_REPLICAS_ERROR),
        ("self.type != 'native' || !has(self.resources)", _NATIVE_RESOURCES_ERROR),
    )

    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=63)
    """Unique name of the judger, used in the rollout files and as a Prometheus label."""
    type: Literal["native", "ray.actor", "router"] = "native"
    """Where the handler runs: on the driver's machine, in one Ray actor, or in the least loaded of several actors."""
    replicas: int = Field(1, ge=1, le=256)
    """Number of actors of a router, each in its own pod on a cluster; or of processes of a native judger."""
    handler: HandlerSpec
    """The implementation that scores a completion."""
    options: dict[str, Any] = {}
    """Keyword arguments for the handler."""
    weight: float = 1.0
    """Weight of this judger's score in the reward, which is the weighted sum of the scores."""
    data_sources: list[NonEmptyString] = []
    """Score only rows whose `data_source` matches one of these patterns; `*` is a wildcard. Empty: all rows."""
    transcript: bool = False
    """Score the whole conversation after the prompt, including tool results, instead of the final answer."""
    timeout_seconds: Seconds = 30
    """Timeout for one completion, or for one group with a batched handler. On expiry the call is cancelled."""
    on_timeout: float | None = None
    """The score after a timeout. Unset: a built-in grader scores the completion as incorrect, and other handlers rank
    it last if the timeout recurs."""
    concurrency: int = Field(64, ge=1, le=4096)
    """Maximum concurrent calls per replica of an async or URL handler."""
    max_memory_mib: Count = 4096
    """Maximum memory growth of a handler process after it has loaded, in MiB. Linux only; not applied with a GPU."""
    resources: Resources | None = None
    """CPU, memory and GPUs reserved for each actor. On a cluster, these are the resources of the actor's pod."""
    pod: PodSettings = PodSettings()
    """Cluster only. Settings for this judger's pods, merged over `spec.pod`."""

    @model_validator(mode="after")
    def _check_type_constraints(self) -> Self:
        if self.type == "ray.actor" and self.replicas != 1:
            raise ValueError(_ACTOR_REPLICAS_ERROR)
        if self.type == "native" and self.resources is not None:
            raise ValueError(_NATIVE_RESOURCES_ERROR)
        return self
