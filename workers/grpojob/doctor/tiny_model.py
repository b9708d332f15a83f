"""Build the doctor's random model, which needs no download and has head shapes that GPU kernels accept."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging as transformers_logging

_VOCABULARY_SIZE = 256
_CONFIG = {
    "vocab_size": _VOCABULARY_SIZE,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "eos_token_id": 0,
    "initializer_range": 0.07,  # at the usual 0.02, logits barely depend on the context and hide attention errors
}


def build_tiny_model(*, sliding_window: bool = False) -> Any:
    """Build the same random Qwen3 on every call, in float32 on the CPU."""
    window = {"use_sliding_window": True, "sliding_window": 48, "max_window_layers": 1} if sliding_window else {}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **_CONFIG | window)).eval()


def save_tiny_model(model_directory: Path) -> None:
    """Save the model with a tokenizer whose words are the token ids, in decimal."""
    transformers_logging.disable_progress_bar()
    build_tiny_model().save_pretrained(model_directory)
    backend = Tokenizer(models.WordLevel({str(token): token for token in range(_VOCABULARY_SIZE)}, unk_token="0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template="{{ messages[-1].content }}")
    tokenizer.save_pretrained(model_directory)
