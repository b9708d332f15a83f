"""Start-up checks of the trainer's fast paths, on the job's own model, device and dtype.

Each check observes one reference forward pass and compares every layer on that layer's real inputs. Errors therefore
do not accumulate over layers, and a failure on one rank does not change the sequence of FSDP collectives.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from grpojob.models.attention.interface import Attention
from grpojob.models.comparison import compare_forward_backward
from grpojob.models.fast_paths import FastPath, FastPathCheck
from grpojob.models.parallelize import compile_function, get_block_forward, get_decoder_blocks
from grpojob.models.policy import Policy
from grpojob.models.prefix_tree import PrefixTree, pack_trees
from grpojob.trainer.logprobs import compute_token_logprobs
from grpojob.types import Distribution, SamplingSemantics
from grpojob_api.spec.job import Spec

# A model's own sliding window is longer than the probe's sequences, so the comparison uses this one.
_PROBE_WINDOW = 37
_PROBE_LOGIT_ROWS = 24


def verify_trainer_fast_paths(policy: Policy, spec: Spec) -> list[FastPathCheck]:
    """Check each fast path that the device supports, and enable those that match. Every rank must call this."""
    checks = []
    if policy.shares_prefixes and policy.platform.supports_flash_attention(policy.dtype):
        checks.append(policy.enable_if_passed(_check_flash_attention(policy)))
    if policy.shares_prefixes and policy.platform.supports_compilation():
        checks.append(policy.enable_if_passed(_check_compiled_blocks(policy, spec)))
    return checks


def build_probe_tree(policy: Policy) -> PrefixTree:
    """Build a tree with two roots, nested branches, a one-token branch and chains longer than a kernel tile."""
    rng = np.random.default_rng(0)
    max_length = getattr(policy.config, "max_position_embeddings", None)

    def extend_randomly(prefix: Any, token_count: int) -> Any:
        return np.append(prefix, rng.integers(policy.vocabulary_size, size=token_count)).astype(np.int32)[:max_length]

    trunk = extend_randomly([], 150)
    branch = extend_randomly(trunk[:70], 131)
    sequences = [
        trunk,
        branch,
        extend_randomly(branch[:90], 19),
        extend_randomly(trunk[:70], 1),
        extend_randomly([], 45),
    ]
    (tree,) = pack_trees(sequences, sum(map(len, sequences)))
    return tree


def _check_flash_attention(policy: Policy) -> FastPathCheck:
    check = FastPathCheck(FastPath.FLASH_ATTENTION)
    tree = build_probe_tree(policy)
    reference = policy.build_attention(tree, use_flash=False)
    flash = policy.build_attention(tree, use_flash=True)

    def attend_and_compare(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        states = {"query": query, "key": key, "value": value}
        inputs = {name: tensor.detach().requires_grad_() for name, tensor in states.items()}
        options: dict[str, Any] = {"scale": scale, "window": min(window, _PROBE_WINDOW)}
        candidate = partial(flash, layer, **options)
        expected = partial(reference, layer, **options)
        check.run(partial(compare_forward_backward, f"layer {layer}", candidate, expected, inputs, policy.dtype))
        return reference(layer, query, key, value, scale, window)

    _run_forward(policy, tree, attend_and_compare, lambda hidden_states: None)
    return check


def _check_compiled_blocks(policy: Policy, spec: Spec) -> FastPathCheck:
    check = FastPathCheck(FastPath.COMPILED_BLOCKS)
    trains_embeddings = policy.model.get_input_embeddings().weight.requires_grad

    def check_block(index: int, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Run as a forward pre-hook, after FSDP's has gathered the block's parameters."""
        # With the same requires_grad as in a step, the step reuses the graphs that were checked.
        requires_grad = trains_embeddings or index > 0
        check.run(partial(_compare_block, f"block {index}", block, args, kwargs, requires_grad, policy.dtype))

    def check_logprobs(hidden_states: Tensor) -> None:
        logits = policy.compute_logits(hidden_states[:_PROBE_LOGIT_ROWS])
        with torch.autocast(policy.device.type, enabled=False):
            check.run(partial(_compare_logprobs, logits, spec))

    with ExitStack() as hooks:
        for index, block in enumerate(get_decoder_blocks(policy.model)):
            hooks.enter_context(block.register_forward_pre_hook(partial(check_block, index), with_kwargs=True))
        _run_forward(policy, build_probe_tree(policy), None, check_logprobs)
    return check


def _compare_block(
    name: str, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], requires_grad: bool, dtype: torch.dtype
) -> float:
    """Compare the compiled and the eager `block` on the arguments of one call."""
    hidden_states, *other_args = args

    def compute_update(forward: Callable[..., Any], states: Tensor) -> Tensor:
        """Subtract the residual stream, which is large enough to hide an error in the block."""
        output = forward(states, *other_args, **kwargs)
        return (output[0] if isinstance(output, tuple) else output) - states

    candidate = partial(compute_update, get_block_forward(block, is_compiled=True))
    reference = partial(compute_update, get_block_forward(block, is_compiled=False))
    inputs = {"input": hidden_states.detach().requires_grad_(requires_grad)}
    return compare_forward_backward(name, candidate, reference, inputs, dtype, dict(block.named_parameters()))


def _compare_logprobs(logits: Tensor, spec: Spec) -> float:
    """Compare the compiled log-softmax, with rows that have several tokens, as rows at a branch do."""
    indices = torch.arange(2 * len(logits), device=logits.device)
    rows = indices // 2
    tokens = indices % logits.shape[1]
    distribution = Distribution.from_sampling(spec.rollout.sampling, SamplingSemantics())
    with_entropy = bool(spec.algorithm.entropy_coef)

    def compute_outputs(function: Callable[..., Any], inputs: Tensor) -> Tensor:
        logprobs, entropies = function(inputs, distribution, rows, tokens, with_entropy)
        return torch.cat([logprobs, entropies]) if with_entropy else logprobs

    candidate = partial(compute_outputs, compile_function(compute_token_logprobs))
    reference = partial(compute_outputs, compute_token_logprobs)
    inputs = {"logits": logits.detach().requires_grad_()}
    return compare_forward_backward("the log-softmax", candidate, reference, inputs, logits.dtype)


@torch.no_grad()
def _run_forward(
    policy: Policy, tree: PrefixTree, attention: Attention | None, on_hidden_states: Callable[[Tensor], None]
) -> None:
    """Run the decoder, then `on_hidden_states` while the output head's weights are still gathered."""
    try:
        with policy.autocast():
            policy.fsdp_root(lambda: on_hidden_states(policy.compute_hidden_states(tree, attention)))
    finally:
        policy.fsdp_root.reset_fsdp_state()
