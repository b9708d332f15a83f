"""The `evaluation` section of the spec."""

from typing import Self

from pydantic import Field, model_validator

from grpojob_api.base import Schema, build_cel_config
from grpojob_api.spec.fields import Count
from grpojob_api.spec.sampling import EvalSamplingSpec

_GREEDY_SAMPLES_ERROR = "samples above 1 requires sampling.temperature above 0, because greedy samples are identical"


class EvaluationSpec(Schema):
    """The schedule and the sampling parameters of evaluations."""

    model_config = build_cel_config(
        ("!has(self.samples) || self.samples == 1 || self.sampling.temperature > 0.0", _GREEDY_SAMPLES_ERROR)
    )

    every_steps: Count = 50
    """Steps between evaluations. An evaluation also runs before the first step and after the last."""
    sampling: EvalSamplingSpec = EvalSamplingSpec()
    """Sampling parameters of evaluation completions."""
    samples: int = Field(1, ge=1, le=4096)
    """Completions per row. A value above 1 reports pass@k, and requires a temperature above 0."""
    pass_reward: float = 1.0
    """Minimum reward at which a completion counts as correct for pass@k."""
    continue_if_not_tool_call: bool = True
    """Overrides `rollout.agent.continueIfNotToolCall` during evaluation."""

    @model_validator(mode="after")
    def _check_temperature(self) -> Self:
        if self.samples > 1 and not self.sampling.temperature:
            raise ValueError(_GREEDY_SAMPLES_ERROR)
        return self
