"""Estimate the memory of one micro-batch from the model's config.

`activationCheckpointing: auto` and `grpojob plan` share these estimates. Tests compare them with traced steps.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from grpojob.models.attention.blocks import AttentionLimits
from grpojob.platforms.cpu import CpuPlatform
from grpojob_api.spec.job import Spec

# Per hidden element of a block of the vision tower, whose MLP is about four times as wide.
_VISION_ACTIVATION_BYTES = 60
FLOAT32_BYTES = 4
# Of the memory that remains after the workspace. The rest absorbs fragmentation and errors of the estimate.
_ACTIVATION_FRACTION = 2 / 3
_ATTENTION_LIMITS = AttentionLimits()
# Float32 copies of a chunk's logits that exist at once.
_LOG_SOFTMAX_COPIES = 3
_ENTROPY_COPIES = 2
_TRUNCATION_COPIES = 5
_PENALTY_COPIES = 1


@dataclass(frozen=True)
class MicroBatchShape:
    """The sizes of a prefix tree that determine its activations."""

    token_count: int
    key_count: int
    """Keys that attention reads. Each branch of a prefix tree reads its own copy of its ancestors' keys."""


@dataclass(frozen=True, kw_only=True)
class BlockDimensions:
    """The widths of a decoder block's activations, in elements per token."""

    hidden: int
    query: int
    key: int
    mlp: int
    """For a mixture of experts, the sum over the experts that one token uses."""
    experts_per_token: int
    has_query_key_norm: bool

    @classmethod
    def from_model(cls, config: Any, module: Any) -> Self:
        """Read the widths from the text `config`. `module` is the decoder, or one of its blocks."""
        hidden = config.hidden_size
        head_count = get_config_integer(config, "num_attention_heads")
        head_size = get_config_integer(config, "head_dim") or hidden // (head_count or 1)
        key_head_count = get_config_integer(config, "num_key_value_heads") or head_count
        mlp = get_config_integer(config, "intermediate_size") or 4 * hidden
        if experts_per_token := get_config_integer(config, "num_experts_per_tok"):
            expert_count = experts_per_token + get_config_integer(config, "n_shared_experts")
            mlp = expert_count * (get_config_integer(config, "moe_intermediate_size") or mlp)
            mlp += get_config_integer(config, "shared_expert_intermediate_size")
        elif experts_per_token := get_config_integer(config, "top_k_experts"):  # beside a dense MLP, as in Gemma 4
            mlp += experts_per_token * get_config_integer(config, "moe_intermediate_size")
        has_norm = any(name.endswith("q_norm") for name, _ in module.named_modules())
        return cls(
            hidden=hidden,
            query=head_count * head_size,
            key=key_head_count * head_size,
            mlp=mlp,
            experts_per_token=experts_per_token,
            has_query_key_norm=has_norm,
        )


def get_config_integer(config: Any, name: str) -> int:
    """Return a config field, its maximum if it is given per layer, or 0 if it is unset."""
    if name in (getattr(config, "per_layer_attributes", None) or ()):  # reading it from `config` would raise
        return max(get_config_integer(layer_config, name) for layer_config in config.per_layer_config)
    value = getattr(config, name, None) or 0
    return max(value) if isinstance(value, list | tuple) else value


def estimate_block_bytes(
    dimensions: BlockDimensions,
    shape: MicroBatchShape,
    *,
    compute_bytes: int,
    weight_bytes: int,
    is_compiled: bool,
    uses_flash: bool,
) -> int:
    """Return the bytes that one decoder block saves for its backward pass.

    `compute_bytes` and `weight_bytes` are element sizes. They differ where autocast runs on float32 weights: the
    residual stream and the outputs of the norms are then float32, and each linear layer saves a cast of its input.
    """
    hidden, query, key = dimensions.hidden, dimensions.query, dimensions.key
    if is_compiled:  # the backward pass recomputes elementwise results, unless a matmul reads them
        norm_bytes = weight_bytes
        mlp_tensor_count = 3
        input_count = 2
    else:
        norm_bytes = FLOAT32_BYTES + weight_bytes
        mlp_tensor_count = 4
        input_count = 2 if weight_bytes == compute_bytes else 5
    normalized = 2 * hidden + (query + key if dimensions.has_query_key_norm else 0)
    attention = input_count * hidden + 2 * query
    mlp = mlp_tensor_count * dimensions.mlp + 3 * dimensions.experts_per_token * hidden
    # Autocast does not cover the grouped matmul of the experts.
    mlp_bytes = weight_bytes if dimensions.experts_per_token else compute_bytes
    token_bytes = normalized * norm_bytes + attention * compute_bytes + mlp * mlp_bytes
    # Above a limit, attention recomputes its copies of keys and values. Without FlashAttention it repeats their heads.
    if uses_flash:
        key_elements = min(shape.key_count, _ATTENTION_LIMITS.keys_per_flash_call) * key
    else:
        key_elements = min(shape.key_count, _ATTENTION_LIMITS.max_saved_key_copies * shape.token_count) * query
    return shape.token_count * token_bytes + 2 * key_elements * compute_bytes


def estimate_vision_bytes(vision_config: Any, spec: Spec) -> int:
    """Return the activations of the vision tower, which is never recomputed, and is frozen with LoRA.

    Assume one image if the tower has a fixed resolution, and otherwise images that fill the prompt.
    """
    if spec.trainer.lora:
        return 0
    get_integer = partial(get_config_integer, vision_config)
    if get_integer("image_size") and get_integer("patch_size"):
        patch_count = (get_integer("image_size") // get_integer("patch_size")) ** 2
    else:
        patch_count = spec.data.max_prompt_tokens * (get_integer("spatial_merge_size") or 2) ** 2
    layer_count = get_integer("depth") or get_integer("num_hidden_layers")
    hidden_size = get_integer("embed_dim") or get_integer("hidden_size")
    return patch_count * layer_count * hidden_size * _VISION_ACTIVATION_BYTES


def estimate_logits_bytes(spec: Spec, logit_count: int) -> int:
    """Return the peak bytes of the forward and backward pass of one chunk of `logit_count` logits."""
    sampling = spec.rollout.sampling
    copy_count = _LOG_SOFTMAX_COPIES
    if spec.algorithm.entropy_coef:
        copy_count += _ENTROPY_COPIES
    if sampling.top_k or sampling.top_p < 1:
        copy_count += _TRUNCATION_COPIES
    if sampling.repetition_penalty != 1:
        copy_count += _PENALTY_COPIES
    return copy_count * logit_count * FLOAT32_BYTES


def estimate_fsdp_block_bytes(block_parameter_count: int, compute_bytes: int) -> int:
    """Return the bytes of the current and the prefetched block, and of one float32 reduce-scatter input."""
    return block_parameter_count * (2 * compute_bytes + FLOAT32_BYTES)


def estimate_workspace_bytes(
    spec: Spec,
    *,
    logit_count: int,
    vision_config: Any | None,
    compute_bytes: int,
    cast_parameter_count: int,
    fsdp_block_parameter_count: int,
) -> int:
    """Return the bytes that a pass allocates whether or not it checkpoints its decoder blocks.

    They are one chunk's logits, the vision tower's activations, autocast's copies of float32 parameters and FSDP's
    block buffers. Pass None or 0 for a part that does not apply.
    """
    return (
        estimate_logits_bytes(spec, logit_count)
        + (estimate_vision_bytes(vision_config, spec) if vision_config else 0)
        + cast_parameter_count * compute_bytes
        + estimate_fsdp_block_bytes(fsdp_block_parameter_count, compute_bytes)
    )


def estimate_cpu_activation_bytes(config: Any, token_count: int, compute_bytes: int) -> int:
    """Return a coarse estimate of all blocks' activations, to compare with a CPU's fixed budgets."""
    mlp_size = get_config_integer(config, "intermediate_size") or 4 * config.hidden_size
    return token_count * config.num_hidden_layers * (16 * config.hidden_size + 4 * mlp_size) * compute_bytes


def fits_cpu(config: Any, token_count: int, compute_bytes: int) -> bool:
    """Return whether the activations of a pass are within a CPU's default budget."""
    activation_bytes = estimate_cpu_activation_bytes(config, token_count, compute_bytes)
    return activation_bytes <= CpuPlatform().get_activation_budget_bytes()


def fits_activations(activation_bytes: int, *, free_bytes: int, workspace_bytes: int) -> bool:
    """Return whether a pass may keep `activation_bytes`, given that it also allocates `workspace_bytes`."""
    return activation_bytes <= (free_bytes - workspace_bytes) * _ACTIVATION_FRACTION
