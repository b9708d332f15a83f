"""Tiny models whose rotary frequencies depend on the sequence length."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.utils import tiny_models

ORIGINAL_TOKENS = 64
SHORT_FACTORS = np.linspace(1, 1.5, 16).tolist()
LONG_FACTORS = np.linspace(2, 8, 16).tolist()


def save_longrope_model(directory):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": SHORT_FACTORS, "long_factor": LONG_FACTORS}
    config = AutoConfig.for_model(
        "phi3", **tiny_models.BASE_CONFIG, original_max_position_embeddings=ORIGINAL_TOKENS, rope_parameters=rope
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    tiny_models.build_tokenizer().save_pretrained(directory)
    return directory


def save_dynamic_rope_model(directory):
    return tiny_models.save_model(directory, rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0})


def configure_job(project, model_directory, context_tokens, rollout):
    """Configure 2 steps with a prompt of about 25 tokens and completions that can fill `context_tokens`."""
    (project.directory / "rewards.py").write_text("def letters(response):\n    return sum(map(ord, response)) % 7")
    project.write_manifest(
        model={"name": str(model_directory), "dtype": "float32"},
        rollout=rollout | {"maxContextTokens": context_tokens, "sampling": {"maxNewTokens": context_tokens}},
        trainer={"steps": 2},
    )
