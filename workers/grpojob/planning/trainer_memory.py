"""Estimate the tensors that one trainer rank holds at the peak of a step."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from grpojob.planning.deployment import Deployment, get_compute_bytes, get_device_platform
from grpojob.planning.model_profile import ModelProfile
from grpojob.planning.sizes import Components, get_largest, get_total
from grpojob.platforms.interface import Platform
from grpojob.trainer.activation_estimate import (
    FLOAT32_BYTES,
    MicroBatchShape,
    estimate_block_bytes,
    estimate_fsdp_block_bytes,
    estimate_logits_bytes,
    estimate_vision_bytes,
    estimate_workspace_bytes,
    fits_activations,
    fits_cpu,
    get_config_integer,
)
from grpojob_api.spec.job import Spec

# The names of the components.
WEIGHTS = "weights"
OPTIMIZER_STATE = "optimizer state"
GRADIENTS = "gradients"
REFERENCE = "KL reference"
_ACTIVATIONS = "activations"
_LOGITS = "logits"
_FSDP_BUFFERS = "FSDP buffers"
_WEIGHT_CASTS = "autocast weight copies"
_GRADIENT_BUFFERS = "gradient buffers"

_EAGER_SCORE_BYTES = 8  # per attention score: the softmax's float32 output and two copies in the compute dtype


@dataclass(frozen=True)
class TrainerMemory:
    """The memory of one rank, for a step in which prompts and completions reach their maximum lengths."""

    spec: Spec
    profile: ModelProfile
    deployment: Deployment
    is_compiled: bool = True
    """Whether compiled blocks are enabled where the model and the device support them."""
    has_images: bool = False

    @cached_property
    def state(self) -> Components:
        """This rank's weights and optimizer state. They are in host memory with `cpuOffload`."""
        lora = self.spec.trainer.lora
        frozen_bytes = self.profile.parameter_count * self.compute_bytes // self.deployment.rank_count
        return {
            WEIGHTS: self.gradient_bytes + (frozen_bytes if lora else 0),
            OPTIMIZER_STATE: 2 * self.gradient_bytes,
            REFERENCE: frozen_bytes if self.spec.algorithm.kl_coef and not lora else 0,
        }

    @cached_property
    def gradient_bytes(self) -> int:
        """The size of this rank's float32 gradients, which is also that of its trained weights."""
        return FLOAT32_BYTES * self._trained_count // self.deployment.rank_count

    @property
    def compute_bytes(self) -> int:
        """The element size of the compute dtype."""
        return get_compute_bytes(self.spec, on_gpu=self.deployment.on_gpu)

    @property
    def is_offloaded(self) -> bool:
        """Whether a GPU rank keeps its state in host memory."""
        return self.spec.trainer.cpu_offload and self.deployment.on_gpu

    @property
    def device_state(self) -> Components:
        """The tensors that stay on the rank's device between steps."""
        return {} if self.is_offloaded else self.state

    @property
    def weight_cast_bytes(self) -> int:
        """The bfloat16 copies of float32 weights that autocast caches. FSDP gathers bfloat16 weights instead."""
        if self._is_sharded or self.compute_bytes == FLOAT32_BYTES:
            return 0
        if self.spec.trainer.lora:
            return self._trained_count * self.compute_bytes
        linear_count = sum(linear.in_features * linear.out_features for linear in self.profile.block_linears)
        return linear_count * self.compute_bytes

    @cached_property
    def micro_batch(self) -> MicroBatchShape:
        """The largest micro-batch. A group's completions share their prompt."""
        spec = self.spec
        sequence_tokens = self.profile.get_context_tokens(spec)
        if not spec.rollout.agent:
            sequence_tokens = min(sequence_tokens, spec.data.max_prompt_tokens + spec.rollout.sampling.max_new_tokens)
        completion_tokens = max(sequence_tokens - spec.data.max_prompt_tokens, 1)
        prompt_tokens = sequence_tokens - completion_tokens
        token_budget, prefix_multiple = self._platform.get_tree_budget(
            spec.trainer, shares_prefixes=self._shares_prefixes
        )
        group_count = math.ceil(self._sequence_count / spec.rollout.group_size)
        rank_tokens = group_count * prompt_tokens + self._sequence_count * completion_tokens
        token_count = max(min(max(token_budget, prefix_multiple * prompt_tokens), rank_tokens), sequence_tokens)
        group_tokens = prompt_tokens + spec.rollout.group_size * completion_tokens
        prompt_count = max(token_count / group_tokens, 1)
        branch_count = (token_count - prompt_count * prompt_tokens) / completion_tokens
        return MicroBatchShape(token_count, round(branch_count * sequence_tokens))

    def estimate_peak(self, available_bytes: int | None) -> Components:
        """Return the tensors on the device at the peak of a step.

        `available_bytes` is the GPU memory that tensors can use, which decides `activationCheckpointing: auto`.
        If it is None, assume that the blocks are recomputed.
        """
        resident = self.device_state | {GRADIENTS: 0 if self.is_offloaded else self.gradient_bytes}
        free_bytes = available_bytes and available_bytes - get_total(resident)
        phases = self._estimate_phases(self._keeps_activations(free_bytes))
        peak = resident | get_largest(phases)
        if self.profile.vision_config and not self.has_images:  # only the data shows whether prompts have images
            return get_largest([peak, replace(self, has_images=True).estimate_peak(available_bytes)])
        return peak

    def _estimate_phases(self, keeps_activations: bool) -> list[Components]:
        """Return the transient tensors of each phase in which the peak can occur."""
        profile = self.profile
        compute_bytes = self.compute_bytes
        token_count = self.micro_batch.token_count
        block_bytes = self._estimate_block_bytes(self.is_compiled)
        hidden_bytes = token_count * profile.dimensions.hidden * self._weight_bytes
        block_count = len(profile.layer_types)
        saved_bytes = block_count * (block_bytes if keeps_activations else hidden_bytes)
        saved_bytes += self._vision_bytes + 2 * hidden_bytes
        mlp_bytes = token_count * profile.dimensions.mlp * compute_bytes
        block_size = max(profile.block_parameter_counts, default=0)
        trains_head = not self.spec.trainer.lora
        head_bytes = profile.head_parameter_count * compute_bytes if trains_head else 0

        # Autocast's cache lives until the forward pass ends. After that, only saved tensors hold the copies.
        saved_cast_bytes = self.weight_cast_bytes if keeps_activations else 0
        forward = {_ACTIVATIONS: saved_bytes + 3 * mlp_bytes + 2 * hidden_bytes, _WEIGHT_CASTS: self.weight_cast_bytes}
        head = {_ACTIVATIONS: saved_bytes + 2 * hidden_bytes, _LOGITS: self._logits_bytes}
        recomputed_bytes = 0 if keeps_activations else block_bytes
        backward = {_ACTIVATIONS: saved_bytes + recomputed_bytes + 2 * mlp_bytes}
        if not self._is_sharded:
            if self.spec.trainer.lora:  # peft casts each layer's input to the adapter's float32
                backward[_ACTIVATIONS] += token_count * profile.dimensions.mlp * FLOAT32_BYTES
            head_cast_bytes = head_bytes if self.weight_cast_bytes else 0
            head[_WEIGHT_CASTS] = saved_cast_bytes + head_cast_bytes
            backward[_WEIGHT_CASTS] = saved_cast_bytes or self.weight_cast_bytes // block_count
            # Autograd materializes each parameter's full gradient before it adds it to `.grad`.
            gradient_bytes = FLOAT32_BYTES * profile.largest_tensor_size + head_cast_bytes if trains_head else 0
            accumulation = {
                _ACTIVATIONS: head[_ACTIVATIONS],
                _WEIGHT_CASTS: saved_cast_bytes,
                _GRADIENT_BUFFERS: gradient_bytes,
            }
            return [forward, head, backward, accumulation]

        # The root unit stays gathered for the whole pass, as does the KL reference's.
        root_bytes = profile.root_parameter_count * compute_bytes
        reference_bytes = root_bytes if self.state[REFERENCE] else 0
        block_buffer_bytes = estimate_fsdp_block_bytes(block_size, compute_bytes)
        if not trains_head:
            block_buffer_bytes -= FLOAT32_BYTES * block_size
        head[_FSDP_BUFFERS] = root_bytes + reference_bytes + head_bytes + block_size * compute_bytes
        backward[_FSDP_BUFFERS] = root_bytes + reference_bytes + head_bytes + block_buffer_bytes
        reduced_size = profile.root_parameter_count + block_size if trains_head else 0
        root_reduction = {_FSDP_BUFFERS: root_bytes + reference_bytes + FLOAT32_BYTES * reduced_size}
        return [head, backward, root_reduction]

    def _keeps_activations(self, free_bytes: int | None) -> bool:
        setting = self.spec.trainer.activation_checkpointing
        if setting != "auto":
            return setting == "never"
        if not self.deployment.on_gpu:
            return fits_cpu(self.profile.config, self.micro_batch.token_count, self.compute_bytes)
        if not free_bytes:
            return False
        profile = self.profile
        workspace_bytes = estimate_workspace_bytes(
            self.spec,
            logit_count=self._chunk_logit_count,
            vision_config=profile.vision_config if self.has_images else None,
            compute_bytes=self.compute_bytes,
            cast_parameter_count=self.weight_cast_bytes // self.compute_bytes,
            fsdp_block_parameter_count=max(profile.block_parameter_counts, default=0) if self._is_sharded else 0,
        )
        free_bytes -= self._unchunked_logits_bytes
        if self._is_sharded:  # the root unit is already gathered when the trainer measures its free memory
            free_bytes -= profile.root_parameter_count * self.compute_bytes
        activation_bytes = len(self.profile.layer_types) * self._estimate_block_bytes(is_compiled=False)
        return fits_activations(activation_bytes, free_bytes=free_bytes, workspace_bytes=workspace_bytes)

    def _estimate_block_bytes(self, is_compiled: bool) -> int:
        on_gpu = self.deployment.on_gpu
        profile = self.profile
        block_bytes = estimate_block_bytes(
            profile.dimensions,
            self.micro_batch,
            compute_bytes=self.compute_bytes,
            weight_bytes=self._weight_bytes,
            is_compiled=is_compiled and on_gpu and self._shares_prefixes,
            uses_flash=not on_gpu or self.compute_bytes < FLOAT32_BYTES,
        )
        if profile.has_eager_attention and not self._shares_prefixes:
            head_count = get_config_integer(profile.config, "num_attention_heads")
            block_bytes += _EAGER_SCORE_BYTES * head_count * self.micro_batch.token_count**2
        return block_bytes

    @property
    def _vision_bytes(self) -> int:
        return estimate_vision_bytes(self.profile.vision_config, self.spec) if self.has_images else 0

    @property
    def _logits_bytes(self) -> int:
        return estimate_logits_bytes(self.spec, self._chunk_logit_count) + self._unchunked_logits_bytes

    @property
    def _chunk_logit_count(self) -> int:
        vocabulary_size: int = self.profile.config.vocab_size
        return min(self.micro_batch.token_count, self._platform.get_chunk_row_count(vocabulary_size)) * vocabulary_size

    @property
    def _unchunked_logits_bytes(self) -> int:
        """The logits of a whole sequence, their gradient and a copy, if the model cannot compute them in chunks."""
        if not self.profile.scales_logits:
            return 0
        return 3 * self.micro_batch.token_count * int(self.profile.config.vocab_size) * self.compute_bytes

    @property
    def _platform(self) -> Platform:
        return get_device_platform(on_gpu=self.deployment.on_gpu)

    @property
    def _weight_bytes(self) -> int:
        """The element size of the weights that a block computes with, and therefore of the residual stream."""
        return self.compute_bytes if self._is_sharded or self.spec.trainer.lora else FLOAT32_BYTES

    @cached_property
    def _trained_count(self) -> int:
        return self.profile.count_trained_parameters(self.spec.trainer.lora)

    @property
    def _sequence_count(self) -> int:
        """The sequences of one step on one rank."""
        return math.ceil(self.spec.trainer.prompts_per_step * self.spec.rollout.group_size / self.deployment.rank_count)

    @property
    def _shares_prefixes(self) -> bool:
        return self.profile.shares_prefixes and not self.has_images

    @property
    def _is_sharded(self) -> bool:
        return self.deployment.is_sharded(self.spec)
