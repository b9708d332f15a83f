"""Build trainers and batches with the shapes of published models and random weights."""

import copy

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from grpojob.models.fast_paths import FastPath
from grpojob.models.lora import LoraAdapter
from grpojob.models.parallelize import FSDPRoot
from grpojob.models.policy import Policy
from grpojob.planning.deployment import Deployment
from grpojob.planning.model_profile import build_model_profile
from grpojob.planning.sizes import get_total
from grpojob.planning.trainer_memory import TrainerMemory
from grpojob.trainer.trainer import Trainer
from grpojob.types import Distribution, SamplingSemantics, Segment, Span, Trajectory
from tests.utils import tiny_models

_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
)
QWEN25_SHAPES = {
    "0.5B": (151936, 896, 4864, 24, 14, 2, True),
    "1.5B": (151936, 1536, 8960, 28, 12, 2, True),
    "3B": (151936, 2048, 11008, 36, 16, 2, True),
    "7B": (152064, 3584, 18944, 28, 28, 4, False),
    "32B": (152064, 5120, 27648, 64, 40, 8, False),
}


def build_config(size, model_type="qwen2", **overrides):
    fields = dict(zip(_FIELDS, QWEN25_SHAPES[size], strict=True))
    return AutoConfig.for_model(model_type, **fields | {"max_position_embeddings": 32768} | overrides)


def build_spec(rank_count=1, **overrides):
    """Return a spec whose step fills two micro-batches of 16,384 tokens on each rank, with four groups in each."""
    settings = {
        "model": {"dtype": "bfloat16"},
        "data": {"maxPromptTokens": 512},
        "rollout": {"groupSize": 8, "sampling": {"maxNewTokens": 448}},
        "trainer": {"promptsPerStep": 8 * rank_count, "learningRate": 1e-6},
    }
    return tiny_models.build_spec(**tiny_models.deep_merge(settings, overrides))


def build_trainer(config, spec, device, parallel_dims, platform=None):
    """Return a trainer that is set up as a worker's is, with weights created on `device`."""

    def build_policy(is_frozen):
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.bfloat16)
        model.requires_grad_(not is_frozen)
        adapter = LoraAdapter(model, spec) if spec.trainer.lora else None
        fsdp_root = FSDPRoot(model, torch.device(device))
        if parallel_dims.dp_size > 1:
            fsdp_root.apply_fsdp(parallel_dims, torch.bfloat16, cpu_offload=False)
        else:
            fsdp_root.move_to_device(torch.bfloat16)
        policy = Policy(model, "bfloat16", fsdp_root=fsdp_root, adapter=adapter, platform=platform)
        policy.fast_paths.add(FastPath.FLASH_ATTENTION)
        return policy

    policy = build_policy(is_frozen=False)
    reference = None
    if spec.algorithm.kl_coef:
        reference = policy if policy.adapter else build_policy(is_frozen=True)
    return Trainer(policy, spec, reference, parallel_dims)


def build_trajectories(spec, version, logprob=0.0):
    """Return one step's trajectories, with prompts and completions of the maximum lengths in `spec`."""
    rng = np.random.default_rng(version)
    sampling = spec.rollout.sampling
    prompt_length = spec.data.max_prompt_tokens
    completion_length = sampling.max_new_tokens
    distribution = Distribution.from_sampling(sampling, SamplingSemantics())
    span = Span(prompt_length, np.full(completion_length, logprob, np.float32), distribution, version)
    trajectories = []
    for group in range(spec.trainer.prompts_per_step):
        prompt = rng.integers(0, 100_000, prompt_length, np.int32)
        prompt[0] = group  # distinct first tokens make the size of each tree exact
        for index in range(spec.rollout.group_size):
            tokens = np.append(prompt, rng.integers(0, 100_000, completion_length, np.int32))
            tokens[prompt_length] = index
            trajectories.append(Trajectory([Segment(tokens, [span])], advantage=(-1.0) ** index))
    return trajectories


def estimate_peak_bytes(config, spec, rank_count, available_bytes, is_compiled=False):
    memory = TrainerMemory(spec, build_model_profile(config), Deployment(rank_count), is_compiled)
    return get_total(memory.estimate_peak(available_bytes))
