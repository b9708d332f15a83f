"""Read the tensor sizes of a model from its config."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

from grpojob.errors import UserError, format_error
from grpojob.models.lora import resolve_target_names
from grpojob.models.parallelize import get_decoder_blocks
from grpojob.trainer.activation_estimate import BlockDimensions, get_config_integer
from grpojob.utils.hub import load_config, resolve_model_directory, supports_images
from grpojob_api.spec.job import Spec
from grpojob_api.spec.trainer import LoraSpec

_DEFAULT_AGENT_CONTEXT_TOKENS = 32768
_TREE_LAYER_TYPES = {"full_attention", "sliding_attention"}
_CACHED_LAYER_TYPES = {*_TREE_LAYER_TYPES, "chunked_attention", "attention", "hybrid"}


@dataclass(frozen=True)
class LinearShape:
    """The name and dimensions of a linear layer."""

    name: str
    """The last component of the module path, such as `q_proj`."""
    in_features: int
    out_features: int


@dataclass(frozen=True)
class ModelProfile:
    """The tensor sizes and architectural properties of a model. A tied parameter is counted once."""

    config: Any
    """The config of the text decoder."""
    vision_config: Any
    """None for a text-only model."""
    parameter_count: int
    text_parameter_count: int
    """The decoder and the output head, which get a gradient from every sample."""
    stored_bytes: int
    """The size of the model's own weight files."""
    block_parameter_counts: tuple[int, ...]
    largest_tensor_size: int
    block_linears: tuple[LinearShape, ...]
    """The linear layers of all decoder blocks."""
    dimensions: BlockDimensions
    layer_types: tuple[str, ...]
    shares_prefixes: bool
    """Whether prefix trees are expected to work. The trainer verifies this with a forward pass."""
    scales_logits: bool
    """The model scales its logits outside the output head, so they cannot be computed in chunks."""
    has_eager_attention: bool

    @property
    def root_parameter_count(self) -> int:
        """The parameters outside the decoder blocks, which FSDP gathers as one unit."""
        return self.parameter_count - sum(self.block_parameter_counts)

    @property
    def head_parameter_count(self) -> int:
        """The parameters of the output head."""
        return self.config.vocab_size * self.config.hidden_size

    def count_trained_parameters(self, lora: LoraSpec | None) -> int:
        """Return the trainable parameter count. Raise `UserError` if `lora` targets a module that does not exist."""
        if not lora:
            return self.parameter_count
        names = resolve_target_names(lora.target_modules, {linear.name for linear in self.block_linears})
        targets = [linear for linear in self.block_linears if linear.name in names]
        return sum(lora.rank * (linear.in_features + linear.out_features) for linear in targets)

    def count_kv_elements(self, token_count: int, *, limit_to_window: bool) -> int:
        """Return the KV cache elements of one sequence. With `limit_to_window`, a sliding layer keeps one window."""
        token_size = 2 * self.dimensions.key
        if latent_size := get_config_integer(self.config, "kv_lora_rank"):
            token_size = latent_size + get_config_integer(self.config, "qk_rope_head_dim")
        window = (limit_to_window and get_config_integer(self.config, "sliding_window")) or token_count
        return token_size * sum(
            min(token_count, window) if layer_type == "sliding_attention" else token_count
            for layer_type in self.layer_types
            if layer_type in _CACHED_LAYER_TYPES
        )

    def get_context_tokens(self, spec: Spec) -> int:
        """Return the length of the longest episode that `spec` permits, prompt included."""
        model_limit = getattr(self.config, "max_position_embeddings", None)
        limits = [limit for limit in (spec.rollout.max_context_tokens, model_limit) if limit]
        if spec.rollout.agent:
            return min(limits, default=_DEFAULT_AGENT_CONTEXT_TOKENS)
        completion_tokens = max(spec.rollout.sampling.max_new_tokens, spec.eval_sampling.max_new_tokens)
        return min([*limits, spec.data.max_prompt_tokens + completion_tokens])


@dataclass(frozen=True)
class _ConfigKey:
    """A transformers config that is hashed and compared by its JSON."""

    config_json: str
    config: Any = field(compare=False)


def load_model_profile(spec: Spec) -> ModelProfile:
    """Return the profile of `spec.model`. For a hub model, download its config and tokenizer files only."""
    return get_model_profile(load_config(resolve_model_directory(spec.model, weights=False), spec.model.name))


def get_model_profile(config: Any) -> ModelProfile:
    """Return the profile of `config`. The latest result is cached, so all checks of one start-up share it."""
    return _build_cached_profile(_ConfigKey(config.to_json_string(use_diff=False), config))


@lru_cache(maxsize=1)
def _build_cached_profile(key: _ConfigKey) -> ModelProfile:
    return build_model_profile(key.config)


def build_model_profile(config: Any) -> ModelProfile:
    """Instantiate the model on the meta device, which allocates no memory, and measure its modules."""
    has_vision = supports_images(config)
    model_class: Any = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    try:
        with torch.device("meta"):
            model = model_class.from_config(copy.deepcopy(config), trust_remote_code=False)
    except Exception as error:  # constructors do not validate their config, so a wrong value can raise anything
        cause = format_error(error)
        raise UserError(f"model.name: cannot build a causal language model from its config.json: {cause}") from None
    text_config = model.config.get_text_config()
    blocks = get_decoder_blocks(model)
    layer_types = _get_layer_types(text_config, len(blocks))
    scales_logits = any(getattr(text_config, name, None) not in (None, 1) for name in ("logit_scale", "logits_scaling"))
    has_attention_sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
    has_plain_attention = not (has_attention_sinks or getattr(text_config, "attn_logit_softcapping", None))
    supports_trees = model.is_backend_compatible() and set(layer_types) <= _TREE_LAYER_TYPES and has_plain_attention
    return ModelProfile(
        config=text_config,
        vision_config=config.vision_config if has_vision else None,
        parameter_count=_count_parameters(model),
        text_parameter_count=_count_parameters(nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])),
        stored_bytes=sum(parameter.nbytes for parameter in model.parameters()),
        block_parameter_counts=tuple(map(_count_parameters, blocks)),
        largest_tensor_size=max(parameter.numel() for parameter in model.parameters()),
        block_linears=tuple(linear for block in blocks for linear in _iterate_linear_shapes(block)),
        dimensions=BlockDimensions.from_model(text_config, model.get_decoder()),
        layer_types=layer_types,
        shares_prefixes=supports_trees and not scales_logits,
        scales_logits=scales_logits,
        has_eager_attention=text_config._attn_implementation == "eager",
    )


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _get_layer_types(config: Any, block_count: int) -> tuple[str, ...]:
    default_type = "sliding_attention" if get_config_integer(config, "sliding_window") else "full_attention"
    layer_count = get_config_integer(config, "num_hidden_layers") or block_count
    return tuple(getattr(config, "layer_types", None) or [default_type] * layer_count)


def _iterate_linear_shapes(block: nn.Module) -> Iterator[LinearShape]:
    for path, module in block.named_modules():
        name = path.rpartition(".")[2]
        if isinstance(module, nn.Linear):
            yield LinearShape(name, module.in_features, module.out_features)
        elif isinstance(module, Conv1D):
            yield LinearShape(name, module.nx, module.nf)
