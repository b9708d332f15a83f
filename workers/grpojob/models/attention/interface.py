"""Connect custom attention to unmodified transformers models, through their attention interface."""

from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from grpojob.models.attention.blocks import AttentionLimits
from grpojob.models.attention.flash import FlashBackend, supports_head_shape
from grpojob.models.attention.sdpa import SdpaBackend
from grpojob.models.prefix_tree import PrefixTree
from grpojob.models.private_api import exclude_from_compilation
from grpojob.platforms.interface import Platform

IMPLEMENTATION = "grpojob"
_UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "position_bias")


class Attention(Protocol):
    """The attention of one forward pass. Every attention layer of the model calls it."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        """Compute attention over (batch, head, token, head size) tensors.

        A token attends to the last `window` positions, including its own, or to all of them if `window` is 0.
        """


class TreeAttention:
    """Attention in which each node of a prefix tree attends to itself and its ancestors."""

    def __init__(
        self, tree: PrefixTree, device: torch.device, platform: Platform, limits: AttentionLimits, *, use_flash: bool
    ) -> None:
        self._tree = tree
        self._device = device
        self._platform = platform
        self._limits = limits
        self._use_flash = use_flash
        self._backends: dict[tuple[int, bool], SdpaBackend | FlashBackend] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        """Implement `Attention`. Layers with the same window and kernel share a backend."""
        use_flash = self._use_flash and supports_head_shape(key, value)
        if (window, use_flash) not in self._backends:
            self._backends[window, use_flash] = self._create_backend(window, use_flash)
        return self._backends[window, use_flash].compute_attention(query, key, value, scale)

    def _create_backend(self, window: int, use_flash: bool) -> SdpaBackend | FlashBackend:
        if use_flash:
            return FlashBackend(self._tree, window, self._device, self._limits)
        return SdpaBackend(self._tree, window, self._device, self._limits, self._platform)


@exclude_from_compilation
def _dispatch_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attention: Attention,
    windows: list[int],
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Call the `attention` that `Policy.run_decoder` passed to the model."""
    if unsupported := [name for name in _UNSUPPORTED_OPTIONS if kwargs.get(name) is not None]:
        raise NotImplementedError(f"tree attention does not support the attention option {unsupported[0]}")
    # Under autocast, the rotary embedding leaves queries and keys in float32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    layer = module.layer_idx
    output = attention(layer, query, key, value, scaling or query.shape[-1] ** -0.5, windows[layer])
    return output.transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _dispatch_attention)
