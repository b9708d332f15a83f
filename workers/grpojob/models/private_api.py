"""Wrappers for the private torch and transformers names that this package uses. Each has a contract test."""

from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo


def exclude_from_compilation[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` as `torch.compiler.disable` does, but import the compiler only at the first call."""
    # Private API: _disable_dynamo in torch/_compile.py.
    return _disable_dynamo(function)


def get_attention_implementation(model: Any) -> str:
    """Return the argument of `model.set_attn_implementation` that is in effect."""
    # Private API: PreTrainedConfig._attn_implementation in transformers/configuration_utils.py.
    return model.config._attn_implementation


def get_float32_patterns(model: Any, dtype: torch.dtype) -> list[str]:
    """Return glob patterns for the parameters that `from_pretrained(dtype=dtype)` keeps in float32."""
    # Private API: PreTrainedModel._get_dtype_plan in transformers/modeling_utils.py.
    return list(model._get_dtype_plan(dtype))


def reinitialize_modules(model: Any) -> None:
    """Run the weight initializer of a loaded `model` again, which recomputes buffers such as RoPE's frequencies."""
    # Private API: PreTrainedModel._initialize_weights in transformers/modeling_utils.py skips modules with this flag.
    for module in model.modules():
        module._is_hf_initialized = False
    model.initialize_weights()
