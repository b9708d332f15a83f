"""An unmodified transformers model, split into its decoder and its output head."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from grpojob.models.attention.blocks import AttentionLimits
from grpojob.models.attention.interface import IMPLEMENTATION, Attention, TreeAttention
from grpojob.models.fast_paths import FastPath, FastPathCheck, MismatchError
from grpojob.models.lora import LoraAdapter
from grpojob.models.parallelize import BlockExecutor, FSDPRoot
from grpojob.models.prefix_tree import PrefixTree, pack_trees
from grpojob.models.private_api import get_attention_implementation
from grpojob.platforms.interface import Platform
from grpojob.platforms.registry import get_platform
from grpojob.tokenization.multimodal import MultimodalProcessor
from grpojob.types import Images
from grpojob.utils.model_config import pin_rope

# The load-time check compares the logits of the second sequence, which shares a prefix with the first.
_PROBE_SEQUENCES = [np.array(tokens, np.int32) for tokens in ([5, 9, 4, 8, 6], [5, 9, 7, 3, 10])]


class Policy:
    """A model whose logits at each node of a prefix tree are `compute_logits(compute_hidden_states(tree))`.

    The constructor takes ownership of `model`, installs the platform's kernels and the block wrappers in it, and
    compares tree attention with the model's own. If they differ, `shares_prefixes` is false: each tree must then hold
    one sequence, and the model keeps its own attention.
    """

    def __init__(
        self,
        model: Any,
        dtype: str = "auto",
        *,
        fsdp_root: FSDPRoot | None = None,
        adapter: LoraAdapter | None = None,
        image_processor: MultimodalProcessor | None = None,
        platform: Platform | None = None,
        attention_limits: AttentionLimits | None = None,
    ) -> None:
        self.model = model.eval()  # dropout would make the trained policy differ from the sampled one
        self.config = model.config.get_text_config()
        self.fsdp_root = fsdp_root or FSDPRoot(model, model.device)
        self.adapter = adapter
        self._image_processor = image_processor
        self.device = self.fsdp_root.device
        self.platform = platform or get_platform(self.device)
        self.dtype = self.platform.resolve_dtype(dtype)
        self.attention_limits = attention_limits or AttentionLimits()
        self.unused_checkpoint_keys: list[str] = []
        """The base model's tensors that were not loaded. An export copies them."""

        self.block_executor = BlockExecutor(model)
        self.linear_kernels = self.platform.install_linear_kernels(model, self.dtype)
        self.selective_checkpointing = self.platform.create_selective_checkpointing(self.dtype)

        self.fast_paths: set[FastPath] = set()
        """The kernel-level fast paths in use. Each is added only after it has matched its reference path."""
        self.shares_prefixes = not self.has_images
        self._has_separable_head = True
        """If false, the model transforms its logits in an unknown way, and the hidden states are the logits."""
        self.prefix_tree_check = self._select_attention()

    @property
    def has_images(self) -> bool:
        """Whether the job's prompts have images."""
        return self._image_processor is not None

    @property
    def vocabulary_size(self) -> int:
        """The number of logits per token."""
        return int(self.config.vocab_size)

    def enable_if_passed(self, check: FastPathCheck) -> FastPathCheck:
        """Enable the fast path of `check` unless it failed, and return `check`."""
        if not check.failure:
            self.fast_paths.add(check.path)
        return check

    def should_compile(self, token_count: int) -> bool:
        """Return whether a training pass over `token_count` tokens uses compiled code."""
        is_large = token_count * self.config.hidden_size >= self.platform.min_compiled_activations
        return is_large and FastPath.COMPILED_BLOCKS in self.fast_paths

    def build_attention(self, tree: PrefixTree, *, use_flash: bool | None = None) -> Attention:
        """Return the attention for `tree`. By default it uses FlashAttention if that fast path is enabled."""
        if use_flash is None:
            use_flash = FastPath.FLASH_ATTENTION in self.fast_paths
        return TreeAttention(tree, self.device, self.platform, self.attention_limits, use_flash=use_flash)

    def autocast(self) -> torch.autocast:
        """Return the context in which forward passes run in the compute dtype."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def to_tensor(self, values: Any) -> Tensor:
        """Convert `values` to a tensor on the policy's device, without a copy if possible."""
        return torch.as_tensor(values, device=self.device)

    def run_decoder(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Return the final hidden states of (batch, token) inputs. It requires `shares_prefixes`."""
        return self.model.base_model(
            input_ids=tokens, position_ids=positions, use_cache=False, attention=attention, windows=self._windows
        ).last_hidden_state

    def compute_hidden_states(
        self, tree: PrefixTree, attention: Attention | None = None, images: Images | None = None
    ) -> Tensor:
        """Return the input of `compute_logits`, with one row per node of `tree`."""
        tokens = self.to_tensor(tree.tokens)[None]
        if self.shares_prefixes:
            positions = self.to_tensor(tree.positions)[None]
            return self.run_decoder(tokens, positions, attention or self.build_attention(tree))[0]
        module = self.model.base_model if self._has_separable_head else self.model
        return module(**self.build_inputs(tokens, images), use_cache=False)[0][0]

    def build_inputs(self, tokens: Tensor, images: Images | None) -> dict[str, Tensor]:
        """Return the keyword arguments of the model's own forward pass over one whole sequence."""
        return self._image_processor.build_inputs(images, tokens) if self._image_processor else {"input_ids": tokens}

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Apply the output head to rows of `compute_hidden_states` or `run_decoder`."""
        if not self._has_separable_head:
            return hidden_states
        logits: Tensor = self.model.get_output_embeddings()(hidden_states)
        if soft_cap := getattr(self.config, "final_logit_softcapping", None):
            return torch.tanh(logits / soft_cap) * soft_cap
        return logits

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that require a gradient, by name."""
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def get_base_parameters(self) -> dict[str, Tensor]:
        """Return the parameters of the model without its adapter, by their names in it. A tied one appears once."""
        return {
            name.replace(".base_layer.", "."): parameter
            for name, parameter in self.model.named_parameters()
            if not (self.adapter and parameter.requires_grad)
        }

    def gather_merged_parameter(self, name: str, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        """Return an item of `get_base_parameters`, unsharded and with the adapter merged into it.

        This is a collective call if the model is sharded.
        """
        merged = self.adapter.merge_weight(name, parameter) if self.adapter else parameter
        return self.fsdp_root.gather_full_tensor(merged, dtype)

    def _select_attention(self) -> FastPathCheck:
        """Enable tree attention if it reproduces the model's logits. Otherwise, check the separate head alone."""
        hf_implementation = get_attention_implementation(self.model)
        if self.has_images:
            check = FastPathCheck(FastPath.PREFIX_TREE, failure="the prompts have images")
        else:
            check = self._run_check(self._enable_tree_attention)
        if check.failure:
            self.model.set_attn_implementation(hf_implementation)
            self.shares_prefixes = False
            head_check = self._run_check(lambda: self._verify_logits(self._compute_hf_logits(), max_tree_tokens=0))
            self._has_separable_head = not head_check.failure
        return check

    @torch.no_grad()
    def _run_check(self, compare: Callable[[], float]) -> FastPathCheck:
        check = FastPathCheck(FastPath.PREFIX_TREE)
        check.run(lambda: self.fsdp_root(compare))
        self.fsdp_root.reset_fsdp_state()
        return check

    def _enable_tree_attention(self) -> float:
        self._windows = _get_attention_windows(self.config)
        if not self.model.is_backend_compatible():
            raise NotImplementedError("the model does not use transformers' attention interface")
        expected = self._compute_hf_logits()
        self.model.set_attn_implementation(IMPLEMENTATION)
        return self._verify_logits(expected, max_tree_tokens=sum(map(len, _PROBE_SEQUENCES)))

    def _compute_hf_logits(self) -> Tensor:
        return self.model(input_ids=self.to_tensor(_PROBE_SEQUENCES[1]).long()[None], use_cache=False).logits[0]

    def _verify_logits(self, expected: Tensor, max_tree_tokens: int) -> float:
        """Return the largest error of a small tree's logits, relative to the largest logit, or raise MismatchError."""
        *_, tree = pack_trees(_PROBE_SEQUENCES, max_tree_tokens)
        actual = self.compute_logits(self.compute_hidden_states(tree))[self.to_tensor(tree.paths[1])]
        tolerance = 1e-3 if actual.dtype == torch.float32 else 5e-2
        error = float((actual - expected).abs().max() / expected.abs().max())
        if not error <= tolerance:
            raise MismatchError(f"a tree's logits have a relative error of {error:.2g}; the tolerance is {tolerance}")
        return error


def _get_attention_windows(config: Any) -> list[int]:
    """Return each layer's sliding window size, or 0 for full attention.

    Raise NotImplementedError for features whose errors the load-time check's short sequences would not reveal.
    """
    window = getattr(config, "sliding_window", None) or 0
    default_type = "sliding_attention" if window else "full_attention"
    layer_types = getattr(config, "layer_types", None) or [default_type] * config.num_hidden_layers
    if unsupported_types := set(layer_types) - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"the model has {min(unsupported_types)} layers")
    if pin_rope(settings := config.to_dict(), None) != settings:
        raise NotImplementedError("the model's position encoding depends on the longest sequence in the batch")
    return [window if layer_type == "sliding_attention" else 0 for layer_type in layer_types]
