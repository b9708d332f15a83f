"""Tiny random checkpoints of the model families whose tensors transformers renames or fuses as it loads them."""

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.utils import tiny_models

_DENSE = tiny_models.BASE_CONFIG | {"num_key_value_heads": 1, "head_dim": 32}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GROUPED_ROUTING = _ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_SLIDING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT_ATTENTION = {
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 32,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 256},
}
# Published configs have these keys, which the engines read and transformers does not write.
_DEEPSEEK_LEGACY_KEYS = {"topk_method": "noaux_tc", "moe_layer_freq": 1, "scoring_func": "sigmoid"}
_GEMMA4 = {
    "global_head_dim": 32,
    "vocab_size_per_layer_input": tiny_models.VOCAB_SIZE,
    "hidden_size_per_layer_input": 16,
}
_SHARED_KV = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": 2 * _SLIDING["layer_types"]}
_GATED_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_VISION_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_VISION_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 64}
_QWEN_TOKEN_IDS = {
    "image_token_id": 258,
    "video_token_id": 259,
    "vision_start_token_id": 260,
    "vision_end_token_id": 261,
}
_GEMMA3_TEMPLATE = (
    "<s>{% for turn in messages %}{{ turn.role + '\\n' }}{% for item in turn.content %}"
    "{{ item.text if item.type == 'text' else '<start_of_image>' }}{% endfor %}{% endfor %}{{ '\\nmodel\\n' }}"
)


def _build_mrope_config(sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}}


CONFIGS = {
    "llama": _DENSE | {"tie_word_embeddings": True},
    "qwen3": _DENSE,
    "qwen3_moe": _DENSE | _ROUTED | {"num_experts": 4},
    "mixtral": _DENSE | {"num_experts_per_tok": 2, "num_local_experts": 4},
    "ernie4_5_moe": tiny_models.BASE_CONFIG
    | {"num_key_value_heads": 1, "moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32},
    "deepseek_v3": tiny_models.BASE_CONFIG | _GROUPED_ROUTING | _LATENT_ATTENTION | _DEEPSEEK_LEGACY_KEYS,
    "glm4_moe": _DENSE | _GROUPED_ROUTING,
    "gpt_oss": _DENSE | _SLIDING | {"num_experts_per_tok": 2, "num_local_experts": 4},
    "gemma4_text": _DENSE | _SLIDING | _GEMMA4 | _SHARED_KV,
    "gemma3": {
        "text_config": _DENSE | _SLIDING,
        "vision_config": _VISION_TOWER | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
        "mm_tokens_per_image": 4,
        "boi_token_index": 258,
        "eoi_token_index": 259,
        "image_token_index": 260,
    },
    "gemma4": {
        "text_config": _DENSE | _SLIDING | _GEMMA4,
        "vision_config": _VISION_TOWER
        | {"num_key_value_heads": 1, "head_dim": 32, "position_embedding_size": 16, "standardize": True},
    },
    "qwen2_5_vl": {
        "text_config": tiny_models.BASE_CONFIG | {"num_key_value_heads": 1} | _build_mrope_config([4, 6, 6]),
        "vision_config": _QWEN_VISION_TOWER,
        **_QWEN_TOKEN_IDS,
    },
    "qwen3_5": {
        "text_config": _DENSE | _GATED_DELTA_NET | _build_mrope_config([2, 1, 1]),
        "vision_config": _QWEN_VISION_TOWER | {"deepstack_visual_indexes": []},
        **_QWEN_TOKEN_IDS,
    },
}


def build_model(model_type, seed=0):
    """Return a model whose parameters and persistent buffers are all random, including norms and router biases."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **CONFIGS[model_type])
    model_class = AutoModelForImageTextToText if "vision_config" in CONFIGS[model_type] else AutoModelForCausalLM
    if interval := CONFIGS[model_type].get("text_config", {}).get("full_attention_interval"):
        config.text_config.full_attention_interval = interval  # SGLang reads it, and the constructor drops it
    model = model_class.from_config(config).eval()
    perturb_tensors(model)
    return model


@torch.no_grad()
def perturb_tensors(model):
    """Add noise to every parameter and persistent buffer, so that a stale copy of any tensor is detected."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(0.05 * torch.randn_like(tensor))


def save_checkpoint(model_type, directory):
    build_model(model_type).save_pretrained(directory)
    if model_type == "gemma3":
        _add_vision_model_prefix(directory / "model.safetensors")
        _build_gemma3_processor().save_pretrained(directory)
    else:
        tiny_models.build_tokenizer().save_pretrained(directory)
    return directory


def _add_vision_model_prefix(path):
    """Name the vision tower as published checkpoints do. transformers omits the prefix for a newly built model."""
    tensors = load_file(path)
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): tensors[name].clone() for name in tensors}
    save_file(renamed, path, metadata={"format": "pt"})


def _build_gemma3_processor():
    tokenizer = tiny_models.build_tokenizer(None)
    image_tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=image_tokens,
    )
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks them up, to merge those around an image
    image_processor = transformers.Gemma3ImageProcessorPil(size={"height": 28, "width": 28})
    return transformers.Gemma3Processor(image_processor, tokenizer, _GEMMA3_TEMPLATE, image_seq_length=4)
