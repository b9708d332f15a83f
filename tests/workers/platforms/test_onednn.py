"""The oneDNN operators, linear layers, attention and activation cache, compared with torch's own operators."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from grpojob.platforms.cpu import HAS_ONEDNN
from grpojob.platforms.onednn import linear, ops
from grpojob.platforms.onednn.activation_cache import ActivationCache
from grpojob.platforms.onednn.attention import TiledAttention
from grpojob.platforms.onednn.linear import OneDnnLinearKernels

pytestmark = pytest.mark.skipif(not HAS_ONEDNN, reason="only x86-64 uses oneDNN")
sizes = st.integers(1, 20)


def run_forward_backward(function, inputs, parameters=()):
    """Return the output, and the gradients under a fixed random output gradient."""
    output = function(*inputs)
    grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    leaves = [tensor for tensor in (*inputs, *parameters) if tensor.requires_grad]
    return output, *torch.autograd.grad(output, leaves, grad_output)


def copy_with_onednn(module):
    converted = copy.deepcopy(module)
    OneDnnLinearKernels(converted, prefers_onednn=True)
    return converted


def test_private_linear_operator_accepts_strided_and_prepacked_weights():
    inputs = torch.randn(2, 3, 5)
    weight = torch.randn(5, 7).T
    bias = torch.randn(7)
    for layout in (weight, weight.contiguous(), ops.prepack_weight(weight.contiguous())):
        torch.testing.assert_close(ops.onednn_linear(inputs, layout, bias), inputs @ weight.T + bias)


def test_private_softmax_backward_operator_works_in_place():
    scores = torch.randn(3, 40, requires_grad=True)
    gradient = torch.randn(3, 40)
    output = scores.softmax(-1)
    (expected,) = torch.autograd.grad(output, scores, gradient)
    ops.softmax_backward_(gradient, output.detach())
    torch.testing.assert_close(gradient, expected)


@given(st.lists(st.integers(0, 5), max_size=3), sizes, sizes, st.booleans(), st.booleans(), st.integers(1, 2))
def test_linear_layer_matches_torch_in_output_and_gradients(shape, in_features, out_features, bias, trainable, stride):
    def run_layer(module):
        return run_forward_backward(lambda tensor: module(tensor[..., ::stride]), [inputs], module.parameters())

    layer = nn.Linear(in_features, out_features, bias).requires_grad_(trainable)
    inputs = torch.randn(*shape, in_features * stride, requires_grad=True)
    torch.testing.assert_close(run_layer(copy_with_onednn(layer)), run_layer(layer), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_prepacked_weights_apply_only_in_their_context_and_until_released():
    layers = nn.ModuleDict({name: nn.Linear(4, 6) for name in ("gate_proj", "up_proj", "other")})
    kernels = OneDnnLinearKernels(layers, prefers_onednn=False)
    inputs = torch.randn(3, 4)

    def compute_outputs():
        return torch.cat([layer(inputs) for layer in layers.values()])

    expected = compute_outputs()
    with kernels.use_prepacked_weights():
        torch.testing.assert_close(compute_outputs(), expected)
    for parameter in layers.parameters():
        parameter.neg_()
    torch.testing.assert_close(compute_outputs(), -expected)
    kernels.release_prepacked_weights()
    with kernels.use_prepacked_weights():
        torch.testing.assert_close(compute_outputs(), -expected)


@given(sizes, st.integers(0, 20), st.integers(1, 3), st.integers(1, 3), sizes, sizes, st.booleans(), sizes)
def test_attention_matches_sdpa_for_any_tile_size(
    query_count, prefix_length, key_head_count, group_size, head_size, value_size, has_mask, max_tile_rows
):
    key_count = prefix_length + query_count
    query = torch.randn(1, key_head_count * group_size, query_count, head_size, requires_grad=True)
    key = torch.randn(1, key_head_count, key_count, head_size, requires_grad=True)
    value = torch.randn(1, key_head_count, key_count, value_size, requires_grad=True)
    is_visible = torch.rand(query_count, key_count) < (0.5 if has_mask else 1)
    is_visible.tril_(prefix_length).diagonal(prefix_length).fill_(True)
    mask = torch.where(is_visible, 0.0, -torch.inf)
    actual = run_forward_backward(
        lambda *states: TiledAttention.apply(*states, mask if has_mask else None, 0.3, max_tile_rows),
        (query, key, value),
    )
    expected = run_forward_backward(
        partial(scaled_dot_product_attention, attn_mask=mask, scale=0.3, enable_gqa=True), (query, key, value)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("max_elements", "recomputed_count"), [(10_000, 0), (400, 2), (0, 4)])
def test_activation_cache_recomputes_only_matmuls_that_do_not_fit_and_reuses_its_slabs(max_elements, recomputed_count):
    torch_block = nn.Sequential(nn.Linear(4, 9), nn.ReLU(inplace=True), nn.Linear(9, 4), nn.Tanh())
    block = copy_with_onednn(torch_block)
    cache = ActivationCache(slab_elements=1, max_elements=max_elements)
    run_block = partial(checkpoint, block, use_reentrant=False, context_fn=cache.create_contexts)
    slab_addresses = []
    for row_count in (30, 29, 30):
        inputs = [torch.randn(row_count, 4, requires_grad=True)]
        cache.reset()
        with patch.object(linear, "onednn_linear", wraps=ops.onednn_linear) as matmul:
            actual = run_forward_backward(lambda tensor: run_block(run_block(tensor)), inputs, block.parameters())
        assert matmul.call_count == 4 * 3 + recomputed_count  # each of four layer calls has an output and two gradients
        expected = run_forward_backward(nn.Sequential(torch_block, torch_block), inputs, torch_block.parameters())
        torch.testing.assert_close(actual, expected)
        slab_addresses.append([slab.data_ptr() for slab in cache._slabs])
    assert slab_addresses[0] == slab_addresses[2]
