"""The private torch operators that the oneDNN kernels call. Each has a contract test."""

import torch
from torch import Tensor


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear` without a gradient. `weight` may be strided or prepacked."""
    # Private API: mkldnn_linear_pointwise in aten/src/ATen/native/mkldnn/Linear.cpp, with no fused activation.
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def prepack_weight(weight: Tensor) -> Tensor:
    """Return a copy of a linear layer's `weight` in oneDNN's blocked layout."""
    # Private API: mkldnn_reorder_linear_weight in aten/src/ATen/native/mkldnn/MKLDNNConversions.cpp.
    return torch.ops.mkldnn._reorder_linear_weight(weight, None)


def softmax_backward_(gradient: Tensor, output: Tensor) -> Tensor:
    """Overwrite `gradient`, of a softmax `output` over the last dimension, with the gradient of the softmax's input."""
    # Private API: _softmax_backward_data in aten/src/ATen/native/SoftMax.cpp. Autograd would allocate the result.
    return torch._softmax_backward_data(gradient, output, -1, output.dtype, grad_input=gradient)
