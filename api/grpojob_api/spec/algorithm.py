"""The `algorithm` section of the spec."""

from typing import Annotated, Literal

from pydantic import Field, Strict

from grpojob_api.base import Schema, build_cel_field_rule
from grpojob_api.enums import StopReason


class StopRule(Schema):
    """The treatment of episodes that have one stop reason."""

    reward: float | None = None
    """A fixed reward that overrides the judgers' scores."""
    mask: bool = False
    """Exclude the episode from the group's baseline and from the loss."""


class AlgorithmSpec(Schema):
    """The loss, the advantage estimator and the off-policy corrections."""

    loss: Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo"] = "dapo"
    """The policy loss, which determines the clipping and the aggregation over tokens."""
    advantage: Literal["group", "mean", "rloo"] = "group"
    """The advantage estimator. mean subtracts the group's mean reward, group also divides by the group's standard
    deviation, and rloo subtracts the mean reward of the group's other episodes."""
    updates_per_batch: int = Field(1, ge=1, le=64)
    """Optimizer updates per batch of episodes. Ratio clipping has an effect from the second update."""
    clip_low: float = Field(0.2, ge=0, le=1)
    """The probability ratio's lower clip bound is 1 minus this value."""
    clip_high: float = Field(0.28, ge=0)
    """The probability ratio's upper clip bound is 1 plus this value."""
    dual_clip: float | None = Field(None, gt=1)
    """Upper bound on the probability ratio of tokens with a negative advantage. Unset: no bound."""
    kl_coef: float = Field(0.0, ge=0)
    """Coefficient of the KL penalty to the initial model. Above 0, the trainer also holds a reference model."""
    entropy_coef: float = Field(0.0, ge=0)
    """Coefficient of the bonus for the mean entropy of the step's tokens."""
    importance: Literal["truncate", "mask"] = "truncate"
    """Treatment of an importance weight above `importanceCap`: truncate clamps it to the cap, and mask sets it to 0."""
    importance_cap: float = Field(2.0, ge=1)
    """Maximum per-token importance weight, which corrects for the mismatch between the engine and the trainer."""
    max_refills: int = Field(0, ge=0, le=64)
    """Dynamic sampling: maximum resampling rounds per step, which replace groups whose rewards are all equal."""
    max_staleness: int = Field(0, ge=0, le=64)
    """Maximum number of steps by which generation runs ahead of training. 0 is synchronous."""
    stop_reasons: dict[Annotated[StopReason, Strict(False)], StopRule] = Field(
        {},
        max_length=len(StopReason),
        json_schema_extra=build_cel_field_rule(f"self.all(key, key in {[reason.value for reason in StopReason]})"),
    )
    """Reward overrides and masking by stop reason, such as `{length: {reward: -1}}` or `{length: {mask: true}}`."""
