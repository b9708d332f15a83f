"""The `trainer` section of the spec."""

from typing import Literal

from pydantic import Field

from grpojob_api.base import Schema
from grpojob_api.spec.fields import Count, NonEmptyString, Seconds
from grpojob_api.spec.pod import PodSettings
from grpojob_api.spec.resources import Resources


class LoraSpec(Schema):
    """A LoRA adapter."""

    rank: int = Field(16, ge=1, le=512)
    """Rank of the low-rank update matrices."""
    alpha: Count = 32
    """Scaling factor: the update is multiplied by `alpha / rank`."""
    target_modules: list[NonEmptyString] = []
    """Linear layers of the decoder blocks to adapt, such as `q_proj`. Empty: all of them."""
    export: Literal["merged", "adapter"] = "merged"
    """Content of the exported `model` directory: the model with the adapter merged in, or only the adapter."""


class TrainerSpec(Schema):
    """The optimizer, the batch size and the trainer pods."""

    steps: Count = 100
    """Number of training steps. Raise it to continue a finished run."""
    prompts_per_step: int = Field(32, ge=1, le=65536)
    """Prompts per step, each with `rollout.groupSize` completions."""
    learning_rate: float = Field(1e-6, ge=0)
    """Peak learning rate of AdamW."""
    warmup_steps: int = Field(0, ge=0)
    """Number of steps of linear learning rate warmup."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """Learning rate schedule after the warmup. linear and cosine reach 0 one step after the last."""
    weight_decay: float = Field(0.0, ge=0)
    """Weight decay of AdamW."""
    max_grad_norm: float = Field(1.0, gt=0)
    """The gradient is clipped to this global norm."""
    lora: LoraSpec | None = None
    """Train a LoRA adapter, and freeze the base weights."""
    micro_batch_tokens: Count | None = None
    """Token budget of one forward pass; a shared prefix counts once. Unset: on a GPU, 16,384 or 4 times the median
    shared prefix length, whichever is larger; on a CPU, 1,024 or 8 times that length. A model without prefix sharing
    runs one sequence per pass."""
    activation_checkpointing: Literal["auto", "always", "never"] = "auto"
    """Recompute each block's activations in the backward pass, to save memory. auto does so if they would not fit."""
    cpu_offload: bool = False
    """Keep the weights, gradients and optimizer state in host memory, and run the optimizer on the CPU."""
    timeout_seconds: Seconds = 3600
    """Timeout for the training phase of one step, and for saving one checkpoint."""
    replicas: int = Field(1, ge=1, le=256)
    """Number of trainer pods. The model is sharded across all of their GPUs."""
    resources: Resources = Resources()
    """Resources of each trainer pod. On a single machine, only the GPU count is used."""
    pod: PodSettings = PodSettings()
    """Cluster only. Settings for the trainer pods, merged over `spec.pod`."""
