"""Linear layers that select a oneDNN kernel, or torch's own, for each call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast, override

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from grpojob.platforms.onednn.activation_cache import compute_cached
from grpojob.platforms.onednn.ops import onednn_linear
from grpojob.platforms.onednn.prepack import PrepackedKernel, prepack_layers


class OneDnnLinearKernels:
    """Converts the linear layers of `model` to `OneDnnLinear`, and holds the state that they share.

    Only the class of a layer changes, so parameters, hooks and FSDP's references to the module stay valid.
    """

    def __init__(self, model: nn.Module, *, prefers_onednn: bool) -> None:
        self._model = model
        self.prefers_onednn = prefers_onednn
        """Whether calls outside `use_prepacked_weights` also use oneDNN."""
        self.is_decoding = False
        self.prepacked_kernels: dict[nn.Module, PrepackedKernel] = {}
        for layer in model.modules():
            if type(layer) in (nn.Linear, OneDnnLinear):  # another subclass has its own `forward`
                layer.__class__ = OneDnnLinear
                cast(OneDnnLinear, layer).kernels = self

    @contextmanager
    def use_prepacked_weights(self) -> Iterator[None]:
        """Make the layers read a prepacked copy of their weights, which is created on first use."""
        if not self.prepacked_kernels:
            self.prepacked_kernels = prepack_layers(self._model, OneDnnLinear)
        self.is_decoding = True
        try:
            yield
        finally:
            self.is_decoding = False

    def release_prepacked_weights(self) -> None:
        """Free the prepacked copy."""
        self.prepacked_kernels = {}


class OneDnnLinear(nn.Linear):
    """A linear layer whose kernel depends on the state of its model's `OneDnnLinearKernels`."""

    kernels: OneDnnLinearKernels

    @override
    def forward(self, input: Tensor) -> Tensor:
        kernels = self.kernels
        if kernels.is_decoding:
            return kernels.prepacked_kernels[self](input)
        # oneDNN cannot compute the gradient of an expert that received no tokens.
        if kernels.prefers_onednn and input.numel():
            return _LinearFunction.apply(input, self.weight, self.bias)
        return linear(input, self.weight, self.bias)


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        # `.data`, because autograd forbids modifying a view that a custom function returns.
        return compute_cached(lambda: onednn_linear(inputs, weight, bias)).data

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        grad_rows = grad_output.reshape(-1, len(weight))
        return (
            onednn_linear(grad_output, weight.T) if needs_input else None,
            onednn_linear(grad_rows.T, inputs.reshape(-1, weight.shape[1]).contiguous().T) if needs_weight else None,
            grad_rows.sum(0) if needs_bias else None,
        )
