"""The GPU benchmark's models and batches. Weights and tokens are random; shapes are those of the named models."""

import gc
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig, AutoModelForCausalLM

HAS_GPU = torch.cuda.is_available()
LORA_RANK = 16
LORA_ALPHA = 32
# Near the logprob of a random token under a random model, so that neither trainer clips or masks most tokens.
SAMPLER_LOGPROB = -12.0 if HAS_GPU else -6.2
# Without a GPU, lengths are divided by this and the model is tiny, which makes the run a smoke test.
_CPU_LENGTH_DIVISOR = 64

_SHAPE_FIELDS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings"),
)
_SHAPES = {
    "Qwen2.5-1.5B": ("qwen2", 151936, 1536, 8960, 28, 12, 2, 128, True),
    "Qwen2.5-7B": ("qwen2", 152064, 3584, 18944, 28, 28, 4, 128, False),
    "Qwen3-0.6B": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, True),
    "Qwen3-4B": ("qwen3", 151936, 2560, 9728, 36, 32, 8, 128, True),
    "tiny": ("qwen3", 512, 64, 128, 2, 2, 1, 32, True),
}


@dataclass(frozen=True)
class Workload:
    """A model shape, and a batch of sequences of equal length."""

    model_name: str
    prompt_length: int
    completion_length: int
    group_size: int
    """Sequences that share a prompt."""
    sequence_count: int
    micro_batch_tokens: int = 16384
    lora: bool = False

    def scale_to_device(self) -> "Workload":
        """Return this workload on a GPU, and a tiny version of it on a CPU."""
        if HAS_GPU:
            return self
        return replace(
            self,
            model_name="tiny",
            prompt_length=max(self.prompt_length // _CPU_LENGTH_DIVISOR, 1),
            completion_length=self.completion_length // _CPU_LENGTH_DIVISOR,
            micro_batch_tokens=self.micro_batch_tokens // _CPU_LENGTH_DIVISOR,
        )

    def build_config(self) -> Any:
        """Return the transformers config of the model."""
        shape: dict[str, Any] = dict(zip(_SHAPE_FIELDS, _SHAPES[self.model_name], strict=True))
        return AutoConfig.for_model(**shape, max_position_embeddings=32768)

    def build_model(self) -> Any:
        """Free the previous model, and build one with float32 weights, or bfloat16 ones under an adapter."""
        gc.collect()
        if HAS_GPU:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        torch.manual_seed(0)
        dtype = torch.bfloat16 if self.lora and HAS_GPU else torch.float32
        with torch.device("cuda" if HAS_GPU else "cpu"):
            return AutoModelForCausalLM.from_config(self.build_config(), dtype=dtype)

    def build_sequences(self) -> NDArray[np.int32]:
        """Return random token ids, one sequence per row. Each group's rows share a prompt."""
        rng = np.random.default_rng(0)
        vocabulary_size = self.build_config().vocab_size
        prompt_count = self.sequence_count // self.group_size
        prompts = rng.integers(2, vocabulary_size, (prompt_count, self.prompt_length), np.int32)
        completions = rng.integers(2, vocabulary_size, (self.sequence_count, self.completion_length), np.int32)
        return np.hstack([prompts.repeat(self.group_size, 0), completions])


def get_advantage(sequence_index: int) -> float:
    """Return -0.5 and 0.5 alternately, so that every sequence has a gradient."""
    return sequence_index % 2 - 0.5


TRAINING_WORKLOADS = {
    "1k+1k": Workload("Qwen2.5-1.5B", prompt_length=1024, completion_length=1024, group_size=8, sequence_count=32),
    "8k-agent": Workload("Qwen2.5-1.5B", prompt_length=7680, completion_length=512, group_size=8, sequence_count=32),
    "unshared": Workload("Qwen2.5-1.5B", prompt_length=1024, completion_length=1024, group_size=1, sequence_count=16),
    # The sharing ratio of 3.4 for which TRL publishes its gain from prefix trees.
    "tree-3.4": Workload("Qwen3-0.6B", prompt_length=2136, completion_length=512, group_size=8, sequence_count=32),
    # The settings of published figures, which docs/performance.md cites. Every token but the first is trained.
    "automodel-7b-lora": Workload(
        "Qwen2.5-7B",
        prompt_length=1,
        completion_length=4095,
        group_size=1,
        sequence_count=32,
        micro_batch_tokens=8192,
        lora=True,
    ),
    "prime-rl-0.6b": Workload("Qwen3-0.6B", prompt_length=1, completion_length=16383, group_size=1, sequence_count=2),
    "prime-rl-4b-lora": Workload(
        "Qwen3-4B", prompt_length=1, completion_length=16383, group_size=1, sequence_count=2, lora=True
    ),
}
SAMPLING_WORKLOAD = Workload(
    "Qwen2.5-1.5B", prompt_length=1024, completion_length=256, group_size=8, sequence_count=128
)
