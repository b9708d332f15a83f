"""Checks and adjusts a model's config.json, so that the trainer and every engine compute the same function.

LongRoPE and dynamic NTK scaling make the rotary frequencies depend on a length, and each library picks another one:
transformers the longest sequence of a forward pass, vLLM `max_model_len`, SGLang the largest position in a batch.
"""

import atexit
import copy
import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpojob.errors import UserError

type Config = dict[str, Any]
"""The content of config.json."""

CONFIG_FILE = "config.json"
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_MODELOPT_FILE = "hf_quant_config.json"
_MAX_CONTEXT_KEY = "max_position_embeddings"
_ORIGINAL_CONTEXT_KEY = "original_max_position_embeddings"
_LONGROPE_KEYS = {"short_factor": "long_factor", "short_mscale": "long_mscale"}
DEQUANTIZATION_ADVICE = (
    "grpojob trains only unquantized weights. Set model.name to the model's bfloat16 release, or to a dequantized "
    'copy (docs/running.md, "Quantized checkpoints")'
)


def read_config(model_directory: Path) -> Config:
    """Return the parsed config.json. Raise ValueError if it is not a JSON object."""
    config = json.loads((model_directory / CONFIG_FILE).read_bytes())
    if not isinstance(config, dict):
        raise ValueError(f"{CONFIG_FILE} is not a JSON object")
    return config


def check_not_quantized(model_directory: Path, model_name: str) -> None:
    """Raise UserError if the model's config files declare any quantization."""
    sections = _iterate_sections(read_config(model_directory))
    declarations = [section[key] for section in sections for key in _QUANTIZATION_KEYS if section.get(key)]
    if (model_directory / _MODELOPT_FILE).exists():
        declarations.append({"quant_method": "modelopt"})
    if declarations:
        method = declarations[0].get("quant_method", "unknown")
        raise UserError(f"model.name: {model_name} is quantized (quant_method={method}); {DEQUANTIZATION_ADVICE}")


def select_long_rope_factors(config: Config, context_tokens: int | None) -> Config:
    """Return `config` with LongRoPE's long factors at every length, if `context_tokens` exceeds the original context.

    None stands for the model's maximum context.
    """
    config = copy.deepcopy(config)
    for section, rope in _iterate_rope_parameters(config):
        if _needs_long_factors(section, rope, context_tokens):
            rope.update({short: rope[long] for short, long in _LONGROPE_KEYS.items() if long in rope})
    return config


def pin_rope(config: Config, context_tokens: int | None) -> Config:
    """Return `config` with rotary frequencies that are the same for every length up to `context_tokens`."""
    config = select_long_rope_factors(config, context_tokens)
    for _, rope in _iterate_rope_parameters(config):
        rope.update({long: rope[short] for short, long in _LONGROPE_KEYS.items() if short in rope})
        if _is_dynamic(rope):  # it starts above max_position_embeddings, which no episode exceeds
            rope["rope_type"] = "default"
            rope.pop("type", None)
            rope.pop("factor", None)
    return config


def prepare_engine_directory(model_directory: Path, context_tokens: int) -> Path:
    """Return `model_directory`, or a temporary directory of links to it if its RoPE settings need pinning."""
    config = read_config(model_directory)
    pinned_config = pin_rope(config, context_tokens)
    for section, rope in _iterate_rope_parameters(pinned_config):
        if "long_factor" in rope:
            _remove_longrope_threshold(section, rope)
    if pinned_config == config:
        return model_directory
    engine_directory = Path(tempfile.mkdtemp(prefix="grpojob-model-"))
    atexit.register(shutil.rmtree, engine_directory, ignore_errors=True)
    (engine_directory / CONFIG_FILE).write_text(json.dumps(pinned_config))
    for path in model_directory.iterdir():
        if path.name != CONFIG_FILE:
            (engine_directory / path.name).symlink_to(path.absolute())
    return engine_directory


def check_sglang_server_rope(config: Config, context_tokens: int) -> None:
    """Raise UserError if an SGLang server, which reads `config` unpinned, cannot match the trainer."""
    for section, rope in _iterate_rope_parameters(config):
        if _is_dynamic(rope) or _needs_long_factors(section, rope, context_tokens):
            raise UserError(
                f"rollout.endpoints: at a context of {context_tokens} tokens, an SGLang server would scale this "
                "model's rotary frequencies differently from the trainer. Remove rollout.endpoints, so that grpojob "
                "starts and configures SGLang, or use vLLM servers"
            )


def _is_dynamic(rope: Config) -> bool:
    """Return whether `rope` is dynamic NTK scaling. With `alpha`, that type is static."""
    return rope.get("rope_type", rope.get("type")) == "dynamic" and "alpha" not in rope


def _needs_long_factors(section: Config, rope: Config, context_tokens: int | None) -> bool:
    if "long_factor" not in rope:
        return False
    return (context_tokens or int(section[_MAX_CONTEXT_KEY])) > _get_original_context_tokens(section, rope)


def _get_original_context_tokens(section: Config, rope: Config) -> int:
    return int(section.get(_ORIGINAL_CONTEXT_KEY) or rope.get(_ORIGINAL_CONTEXT_KEY) or section[_MAX_CONTEXT_KEY])


def _remove_longrope_threshold(section: Config, rope: Config) -> None:
    """Extend the original context to the maximum, and state the attention scale that transformers derives from it.

    SGLang encodes the position that equals the original context length as position 0. The engines' own models
    read the scale from `short_mscale` and `long_mscale`, and those that they take from transformers `attention_factor`.
    """
    original_tokens, max_tokens = _get_original_context_tokens(section, rope), section[_MAX_CONTEXT_KEY]
    extension_ratio = max(rope.get("factor") or max_tokens / original_tokens, 1)
    scale = rope.get("attention_factor") or math.sqrt(1 + math.log(extension_ratio, original_tokens))
    rope["attention_factor"] = scale
    rope.setdefault("short_mscale", scale)
    rope.setdefault("long_mscale", scale)
    section[_ORIGINAL_CONTEXT_KEY] = rope[_ORIGINAL_CONTEXT_KEY] = max_tokens


def _iterate_sections(config: Config) -> Iterator[Config]:
    """Yield `config` and every object nested in it."""
    yield config
    for value in config.values():
        if isinstance(value, dict):
            yield from _iterate_sections(value)


def _iterate_rope_parameters(config: Config) -> Iterator[tuple[Config, Config]]:
    """Yield each config or sub-config with each of its RoPE settings, of which there can be one per layer type."""
    for section in _iterate_sections(config):
        for key in ("rope_parameters", "rope_scaling"):
            for rope in _iterate_sections(section.get(key) or {}):
                yield section, rope
