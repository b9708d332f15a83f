"""Activation memory is linear in a tree's size, and the memory of the logits is constant."""

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from grpojob.models.policy import Policy
from grpojob.platforms.cpu import CpuPlatform
from grpojob.trainer.trainer import Trainer
from grpojob.types import Distribution, Segment, Span, Trajectory
from tests.utils import tiny_models
from tests.utils.trainers import DEVICES


class PeakMemoryTracker(TorchDispatchMode):
    """Records the peak bytes of the storages over 64 KiB that operators return in this context."""

    def __init__(self):
        super().__init__()
        self.peak_bytes = 0
        self._live_sizes = {}

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        storages = [leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        new_sizes = {StorageWeakRef(storage): storage.nbytes() for storage in storages if storage.nbytes() > 1 << 16}
        if new_sizes:
            self._live_sizes = {key: size for key, size in self._live_sizes.items() if not key.expired()} | new_sizes
            self.peak_bytes = max(self.peak_bytes, sum(self._live_sizes.values()))
        return result


def measure_peak_bytes(model, prompt_length, completion_lengths, platform=None, **trainer_settings):
    """Return the peak memory of a forward and backward pass over one tree."""
    rng = np.random.default_rng(0)
    prompt = rng.integers(2, 200, prompt_length, np.int32)
    segments = [
        Segment(
            np.append(prompt, rng.integers(2, 200, length, np.int32)),
            [Span(prompt_length, np.zeros(length, np.float32), Distribution(), 0)],
        )
        for length in completion_lengths
    ]
    spec = tiny_models.build_spec(
        algorithm={"entropyCoef": 0.1}, trainer={"microBatchTokens": 1 << 20} | trainer_settings
    )
    trainer = Trainer(Policy(model, "float32", platform=platform), spec)
    batch = trainer.build_step_batch([Trajectory([segment], 1.0) for segment in segments])
    assert len(batch.micro_batches) == 1
    with PeakMemoryTracker() as tracker:
        trainer.compute_gradients(batch)
    return tracker.peak_bytes


@pytest.mark.parametrize("device", DEVICES)
def test_memory_is_linear_in_tree_size_up_to_32k_tokens(device):
    def measure_tree(token_count):
        model = tiny_models.build_model(
            num_hidden_layers=1, num_attention_heads=1, head_dim=8, max_position_embeddings=token_count
        )
        completion_lengths = [token_count // 4] * 2 + [64] * (token_count // 256)
        return measure_peak_bytes(model.to(device), token_count // 4, completion_lengths)

    small_bytes, large_bytes = map(measure_tree, (8192, 32768))
    assert large_bytes < 4.5 * small_bytes
    assert large_bytes < 32768**2 * 4 / 8  # an eighth of a dense mask


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_logits_memory_does_not_grow_with_sequence_length(architecture):
    platform = CpuPlatform(chunk_logit_count=64 * 50_000)
    short_bytes, long_bytes = (
        measure_peak_bytes(tiny_models.build_model(architecture, vocab_size=50_000), 8, [length], platform)
        for length in (128, 1024)
    )
    all_logits_bytes = 1024 * 50_000 * 4
    assert long_bytes - short_bytes < all_logits_bytes / 4 and long_bytes < all_logits_bytes


def test_each_level_of_activation_checkpointing_saves_memory():
    # A slab of the default size is larger than all activations of this model.
    platform = CpuPlatform(
        prefers_onednn=True, selective_checkpointing_threshold_bytes=0, activation_cache_slab_elements=1
    )
    baseline_bytes, selective_bytes, full_bytes = (
        measure_peak_bytes(
            tiny_models.build_model(num_hidden_layers=12), 8, [500], platform, activationCheckpointing=mode
        )
        for mode in ("never", "auto", "always")
    )
    assert full_bytes < baseline_bytes / 3 and full_bytes < selective_bytes < baseline_bytes * 0.7
