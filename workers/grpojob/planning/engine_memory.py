"""Estimate the device memory that generation needs."""

import math

from grpojob.errors import UserError
from grpojob.planning.deployment import Deployment, EngineLocation
from grpojob.planning.model_profile import ModelProfile
from grpojob.planning.sizes import GIB, Components
from grpojob.planning.trainer_memory import TrainerMemory
from grpojob.rollout.engines.base import COLOCATED_MEMORY_FRACTION, DEDICATED_MEMORY_FRACTION
from grpojob.rollout.engines.hf.decoder import DecoderConfig
from grpojob.rollout.engines.hf.engine import DEFAULT_MAX_NUM_SEQS
from grpojob.rollout.engines.hf.shared_prefix_decoder import CACHE_GROWTH_FACTOR
from grpojob.trainer.activation_estimate import FLOAT32_BYTES, get_config_integer
from grpojob_api.spec.job import Spec

_BATCHED_TOKENS = 16384  # per forward pass of vLLM or SGLang on a large GPU
_CUDA_GRAPH_BYTES = GIB


def get_memory_fraction(spec: Spec, deployment: Deployment) -> float:
    """Return the fraction of each GPU that vLLM or SGLang reserves."""
    is_colocated = deployment.engine_location is EngineLocation.COLOCATED
    default = COLOCATED_MEMORY_FRACTION if is_colocated else DEDICATED_MEMORY_FRACTION
    name = deployment.engine.memory_fraction_argument
    return _get_engine_argument(spec, name, default, maximum=1) if name else default


def get_max_num_seqs(spec: Spec) -> int:
    """Return the transformers engine's limit on the sequences of one decode batch."""
    return int(_get_engine_argument(spec, "max_num_seqs", DEFAULT_MAX_NUM_SEQS, maximum=math.inf))


def _get_engine_argument(spec: Spec, name: str, default: float, *, maximum: float) -> float:
    """Return a number from `engineArgs`, where SGLang also accepts the spelling of a command-line flag."""
    arguments = {key.lstrip("-").replace("-", "_"): value for key, value in spec.rollout.engine_args.items()}
    value = arguments.get(name, default)
    if not (isinstance(value, int | float) and 0 < value <= maximum):
        raise UserError(f"rollout.engineArgs.{name} is {value!r}; expected a number in (0, {maximum}]")
    return value


def estimate_worker_memory(spec: Spec, profile: ModelProfile, tensor_parallel: int, compute_bytes: int) -> Components:
    """Return the minimum that vLLM or SGLang needs on each device. It fills the rest of its fraction with KV cache."""
    context_tokens = profile.get_context_tokens(spec)
    # A key head is never split, and a latent KV cache is replicated.
    key_head_count = get_config_integer(profile.config, "num_key_value_heads") or tensor_parallel
    cache_shard_count = (
        1 if get_config_integer(profile.config, "kv_lora_rank") else min(tensor_parallel, key_head_count)
    )
    cache_size = profile.count_kv_elements(context_tokens, limit_to_window=True) // cache_shard_count
    adapter_size = profile.count_trained_parameters(spec.trainer.lora) if spec.trainer.lora else 0
    activation_size = _count_forward_elements(profile, _BATCHED_TOKENS) // tensor_parallel
    return {
        "weights": (profile.parameter_count + adapter_size) * compute_bytes // tensor_parallel,
        f"KV cache for {context_tokens:,} tokens": cache_size * compute_bytes,
        "activations and CUDA graphs": activation_size * compute_bytes + _CUDA_GRAPH_BYTES,
    }


def estimate_sampler_copy(trainer: TrainerMemory) -> Components:
    """Return the unsharded copy of the model that a sharded rank keeps for the transformers engine, if any."""
    deployment = trainer.deployment
    if deployment.engine_location is not EngineLocation.IN_TRAINER or not deployment.is_sharded(trainer.spec):
        return {}
    return {"transformers engine's weights": trainer.profile.parameter_count * trainer.compute_bytes}


def estimate_sampling_memory(trainer: TrainerMemory) -> Components:
    """Return the transient tensors of the transformers engine, for a batch in which every sequence is full."""
    spec = trainer.spec
    profile = trainer.profile
    group_size = spec.rollout.group_size
    context_tokens = profile.get_context_tokens(spec)
    prompt_tokens = min(spec.data.max_prompt_tokens, context_tokens - 1)
    group_count = math.ceil(spec.trainer.prompts_per_step / trainer.deployment.rank_count)
    if profile.shares_prefixes:
        sequence_count = min(group_count * group_size, get_max_num_seqs(spec))
        shared_tokens = math.ceil(sequence_count / group_size) * prompt_tokens
        suffix_tokens = sequence_count * math.ceil((context_tokens - prompt_tokens) * CACHE_GROWTH_FACTOR)
        cached_tokens = shared_tokens + suffix_tokens
        prefill_tokens = max(min(shared_tokens, DecoderConfig.max_prefill_tokens), prompt_tokens)
    else:
        sequence_count = min(group_size, get_max_num_seqs(spec))
        cached_tokens = sequence_count * context_tokens
        prefill_tokens = prompt_tokens
    cache_size = profile.count_kv_elements(cached_tokens, limit_to_window=False)
    logits_bytes = 3 * sequence_count * profile.config.vocab_size * FLOAT32_BYTES
    head_cast_bytes = profile.head_parameter_count * trainer.compute_bytes
    casts_head = trainer.weight_cast_bytes and not spec.trainer.lora
    return {
        f"KV cache for {sequence_count} sequences": cache_size * trainer.compute_bytes,
        "activations": _count_forward_elements(profile, prefill_tokens) * trainer.compute_bytes + logits_bytes,
        "autocast weight copies": trainer.weight_cast_bytes + (head_cast_bytes if casts_head else 0),
    }


def _count_forward_elements(profile: ModelProfile, token_count: int) -> int:
    """Return the elements that are live in one block's MLP during inference."""
    return token_count * (3 * profile.dimensions.mlp + 4 * profile.dimensions.hidden)
