"""Quantized checkpoints, and rotary frequencies that depend on the sequence length."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from grpojob.errors import UserError
from grpojob.models.loader import load_policy
from grpojob.trainer.trainer import Trainer
from grpojob.utils.model_config import pin_rope, prepare_engine_directory, read_config
from tests.utils import rope_models, tiny_models
from tests.utils.rope_models import LONG_FACTORS, ORIGINAL_TOKENS, SHORT_FACTORS

FP8_BLOCK_SIZE = 32
MXFP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def update_config(directory, **values):
    (directory / "config.json").write_text(json.dumps(read_config(directory) | values))


def save_fp8_model(directory):
    """Return the weights that the checkpoint encodes."""
    tiny_models.save_model(directory, "qwen3")
    tensors = load_file(directory / "model.safetensors")
    expected = {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scales = 2.0 ** torch.randint(-9, -5, [size // FP8_BLOCK_SIZE for size in tensors[name].shape])
        element_scales = scales.repeat_interleave(FP8_BLOCK_SIZE, 0).repeat_interleave(FP8_BLOCK_SIZE, 1)
        quantized = (tensors[name] / element_scales).to(torch.float8_e4m3fn)
        tensors |= {name: quantized, f"{name}_scale_inv": scales}
        expected[name] = quantized.float() * element_scales
    save_file(tensors, directory / "model.safetensors")
    update_config(directory, quantization_config={"quant_method": "fp8", "weight_block_size": [FP8_BLOCK_SIZE] * 2})
    return expected


def save_mxfp4_model(directory):
    """Return the weights that the checkpoint encodes."""
    config = AutoConfig.for_model("gpt_oss", **tiny_models.BASE_CONFIG, num_key_value_heads=1, num_local_experts=4)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    tiny_models.build_tokenizer().save_pretrained(directory)
    tensors = load_file(directory / "model.safetensors")
    expected = {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        expert_count, input_size, output_size = tensors.pop(name).shape
        codes = torch.randint(16, (expert_count, output_size, input_size // 32, 32))
        exponents = torch.randint(-6, -3, codes.shape[:-1])
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        tensors[f"{name}_scales"] = (exponents + 127).byte()
        expected[name] = (MXFP4_VALUES[codes] * 2.0 ** exponents[..., None]).flatten(2).mT
    save_file(tensors, directory / "model.safetensors")
    update_config(directory, quantization_config={"quant_method": "mxfp4"})
    return expected


@pytest.mark.parametrize("command", ["validate", "run"])
@pytest.mark.parametrize(
    ("file_name", "content", "method"),
    [
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}, "fp8"),
        ("config.json", {"text_config": {"quantization_config": {"quant_method": "awq"}}}, "awq"),
        ("hf_quant_config.json", {}, "modelopt"),
    ],
)
def test_quantized_model_is_rejected_without_its_weights(
    project, grpojob, tmp_path, command, file_name, content, method
):
    tiny_models.build_model().config.save_pretrained(tmp_path)
    (tmp_path / file_name).write_text(json.dumps(read_config(tmp_path) | content))
    (line,) = grpojob(command, "--set", f"model.name={tmp_path}", expected_exit_code=2).stderr.splitlines()
    assert f"is quantized (quant_method={method})" in line and "Quantized checkpoints" in line
    assert not project.output_directory.exists()


def test_fp8_weights_are_rejected_when_the_config_does_not_declare_them(tmp_path):
    save_fp8_model(tmp_path)
    update_config(tmp_path, quantization_config=None)
    with pytest.raises(UserError, match=r"is quantized \(F8_E4M3\)"):
        load_policy(tmp_path, tiny_models.build_spec())


@pytest.mark.parametrize("save_quantized_model", [save_fp8_model, save_mxfp4_model])
def test_documented_dequantization_gives_the_scaled_weights(grpojob, tmp_path, save_quantized_model):
    source = tmp_path / "source"
    target = tmp_path / "target"
    expected = save_quantized_model(source)
    section = (tiny_models.REPOSITORY_ROOT / "docs/running.md").read_text().partition("### Quantized checkpoints")[2]
    script = re.search("```python\n(.*?)```", section, re.DOTALL)[1]
    exec(re.sub("source, target = .*", "", script), {"source": source, "target": target})

    grpojob("validate", "--set", f"model.name={target}")
    parameters = load_policy(target, tiny_models.build_spec()).get_trainable_parameters()
    torch.testing.assert_close({name: parameters[name].cpu() for name in expected}, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("context_tokens", "expected_factors"), [(ORIGINAL_TOKENS, SHORT_FACTORS), (ORIGINAL_TOKENS + 1, LONG_FACTORS)]
)
def test_trainer_engine_and_export_use_the_same_longrope_factors(tmp_path, context_tokens, expected_factors):
    base = rope_models.save_longrope_model(tmp_path / "base")
    spec = tiny_models.build_spec(model={"dtype": "float32"}, rollout={"maxContextTokens": context_tokens})
    policy = load_policy(base, spec)
    assert policy.shares_prefixes
    engine_model = AutoModelForCausalLM.from_pretrained(prepare_engine_directory(base, context_tokens))
    for rope in (policy.config.rope_parameters, engine_model.config.rope_parameters):
        assert rope["short_factor"] == rope["long_factor"] == expected_factors
    engine_rope = engine_model.config.rope_parameters
    expected_scale = pytest.approx(policy.model.model.rotary_emb.attention_scaling)
    assert engine_model.model.rotary_emb.attention_scaling == engine_rope["short_mscale"] == expected_scale

    Trainer(policy, spec).export_model(base, tmp_path / "export")
    rope = AutoConfig.from_pretrained(tmp_path / "export").rope_parameters
    assert (rope["short_factor"], rope["long_factor"]) == (expected_factors, LONG_FACTORS)


def test_dynamic_scaling_is_removed_for_training_and_kept_in_the_export(tmp_path):
    base = rope_models.save_dynamic_rope_model(tmp_path / "base")
    policy = load_policy(base, tiny_models.build_spec())
    assert policy.shares_prefixes and policy.config.rope_parameters["rope_type"] == "default"
    Trainer(policy, tiny_models.build_spec()).export_model(base, tmp_path / "export")
    assert read_config(tmp_path / "export")["rope_parameters"] == read_config(base)["rope_parameters"]


def test_rope_is_pinned_in_legacy_keys_and_in_sub_configs():
    longrope = {"type": "su", "short_factor": [1], "long_factor": [2], "short_mscale": 1.1, "long_mscale": 1.2}
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 16}
    pinned = pin_rope(lengths | {"rope_scaling": longrope}, 17)
    assert pinned["rope_scaling"] == longrope | {"short_factor": [2], "short_mscale": 1.2}

    layer_types = {"full": {"type": "dynamic", "factor": 2}, "sliding": {"rope_type": "dynamic", "alpha": 9}}
    pinned = pin_rope({"text_config": {"rope_parameters": layer_types}}, 17)
    assert pinned["text_config"]["rope_parameters"] == layer_types | {"full": {"rope_type": "default"}}


def test_transformers_engine_matches_the_trainer_across_the_original_context(project, grpojob, tmp_path):
    rope_models.configure_job(project, rope_models.save_longrope_model(tmp_path / "phi"), 2 * ORIGINAL_TOKENS, {})
    grpojob("run")
    assert all(record["logprob_mismatch_max"] < 1e-3 for record in project.read_records())


@pytest.mark.parametrize(
    ("save_model", "context_tokens", "exit_code"),
    [
        (rope_models.save_longrope_model, ORIGINAL_TOKENS, 0),
        (rope_models.save_longrope_model, ORIGINAL_TOKENS + 1, 2),
        (rope_models.save_dynamic_rope_model, ORIGINAL_TOKENS, 2),
    ],
)
def test_sglang_server_is_rejected_if_it_cannot_match(
    project, grpojob, tmp_path, save_model, context_tokens, exit_code
):
    rollout = {"engine": "sglang", "endpoints": ["http://127.0.0.1:1"]}
    rope_models.configure_job(project, save_model(tmp_path / "base"), context_tokens, rollout)
    assert ("rotary frequencies" in grpojob("validate", expected_exit_code=exit_code).stderr) == bool(exit_code)
