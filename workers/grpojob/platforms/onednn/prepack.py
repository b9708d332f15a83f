"""Prepacked and fused linear layers for decoding.

oneDNN reorders a strided weight in every call, which dominates a matmul with few rows.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from grpojob.platforms.onednn.ops import onednn_linear, prepack_weight

type PrepackedKernel = Callable[[Tensor], Tensor]

# The layers of each group read the same input, so one matmul computes them all.
_FUSED_PROJECTIONS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@torch.no_grad()
def prepack_layers(model: nn.Module, layer_type: type[nn.Linear]) -> dict[nn.Module, PrepackedKernel]:
    """Return a kernel for each `layer_type` in `model`, which reads a prepacked copy of the current weights."""
    kernels: dict[nn.Module, PrepackedKernel] = {}
    for parent in model.modules():
        layers = {name: layer for name, layer in parent.named_children() if isinstance(layer, layer_type)}
        for names in _FUSED_PROJECTIONS:
            if layers.keys() >= {*names} and len({layers[name].weight.shape[1] for name in names}) == 1:
                fused = _FusedLinear([layers.pop(name) for name in names])
                kernels |= {layer: partial(fused.compute_output, layer) for layer in fused.layers}
        kernels |= {layer: _create_kernel(layer.weight, layer.bias) for layer in layers.values()}
    return kernels


def _create_kernel(weight: Tensor, bias: Tensor | None) -> PrepackedKernel:
    return partial(onednn_linear, weight=prepack_weight(weight), bias=bias)


class _FusedLinear:
    """Computes the outputs of all `layers` when the first is called, and returns each output once."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        self.layers = layers
        self._output_sizes = [layer.out_features for layer in layers]
        biases: list[Tensor] = [
            torch.zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers
        ]
        self._kernel = _create_kernel(torch.cat([layer.weight.data for layer in layers]), torch.cat(biases))
        self._inputs: Tensor | None = None
        self._pending_outputs: dict[nn.Module, Tensor] = {}

    def compute_output(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or layer not in self._pending_outputs:
            outputs = self._kernel(inputs).split_with_sizes(self._output_sizes, -1)
            self._pending_outputs = dict(zip(self.layers, outputs, strict=True))
        self._inputs = inputs if len(self._pending_outputs) > 1 else None
        return self._pending_outputs.pop(layer)
