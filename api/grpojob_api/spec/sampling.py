"""The sampling parameters of training and evaluation, and the `rollout.loopDetection` section of the spec."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field
from pydantic.alias_generators import to_camel

from grpojob_api.base import Schema, build_cel_field_rule
from grpojob_api.spec.fields import Count

StopStrings = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)]


class SamplingSpec(Schema):
    """Sampling parameters."""

    # vLLM clamps lower temperatures to 0.01. The CEL rule repeats the bound, because the API server rounds `minimum`
    # down when it validates an integer value, and would accept 0.
    temperature: float = Field(1.0, ge=0.01, json_schema_extra=build_cel_field_rule("self >= 0.01"))
    """Sampling temperature, by which the logits are divided."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Nucleus sampling: sample from the most probable tokens whose cumulative probability reaches this value."""
    top_k: int = Field(0, ge=0)
    """Sample from this many of the most probable tokens. 0 disables the limit."""
    repetition_penalty: float = Field(1.0, gt=0, le=2)
    """A value above 1 penalizes tokens that have already occurred."""
    max_new_tokens: Count = 512
    """Maximum tokens per completion; for an agent, per turn."""
    stop: StopStrings = []
    """Stop strings. A completion ends with the token that completes one of them."""

    def with_overrides(self, overrides: Mapping[str, Any] | None) -> Self:
        """Return these parameters with a row's or a request's `overrides` applied.

        Keys may be snake_case or camelCase, and None values are ignored. Raise `ValidationError` for an invalid entry.
        """
        fields = {to_camel(name): value for name, value in (overrides or {}).items() if value is not None}
        return self.model_validate(self.to_wire() | fields) if fields else self


class EvalSamplingSpec(SamplingSpec):
    """Sampling parameters for evaluation, which is greedy by default."""

    temperature: float = Field(0.0, ge=0)
    """Sampling temperature, by which the logits are divided. 0 is greedy decoding."""
    max_new_tokens: Count | None = None  # type: ignore[assignment]
    """Maximum tokens per completion. Unset: the value in `rollout.sampling`."""
    stop: StopStrings | None = None  # type: ignore[assignment]
    """Stop strings. A completion ends with the token that completes one. Unset: the value in `rollout.sampling`."""


class RepetitionDetectionSpec(Schema):
    """The detection of a completion that repeats one token sequence."""

    enabled: bool = True
    """Stop a completion that repeats one token sequence exactly."""
    min_tokens: int = Field(320, ge=16, le=65536)
    """Minimum total length of the repetition, in tokens."""
    min_repeats: int = Field(4, ge=2, le=64)
    """Minimum number of consecutive occurrences of the repeated sequence."""
