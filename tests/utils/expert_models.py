"""Tiny mixtures of experts, whose checkpoint tensors transformers merges as it loads them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.utils import tiny_models

_EXPERT_CONFIG = {"num_key_value_heads": 2, "moe_intermediate_size": 16, "num_experts_per_tok": 2}


def save_expert_model(directory, model_type="qwen3_moe", **overrides):
    """Save a bfloat16 model in several files. It has more than 10 experts, whose order is not alphabetical."""
    is_qwen = model_type == "qwen3_moe"
    expert_counts = {"num_experts": 12} if is_qwen else {"n_routed_experts": 12, "first_k_dense_replace": 1}
    config = AutoConfig.for_model(model_type, **tiny_models.BASE_CONFIG | _EXPERT_CONFIG | expert_counts | overrides)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_()
    model.save_pretrained(directory, max_shard_size=model.num_parameters())
    tiny_models.build_tokenizer().save_pretrained(directory)
