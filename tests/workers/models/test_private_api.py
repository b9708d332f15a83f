"""Contract tests: the private torch and transformers names behave as their wrappers assume."""

import torch

from grpojob.models.private_api import (
    exclude_from_compilation,
    get_attention_implementation,
    get_float32_patterns,
    reinitialize_modules,
)
from tests.utils import tiny_models


def test_excluded_function_runs_eagerly_between_compiled_graphs():
    is_compiling = exclude_from_compilation(lambda: torch.compiler.is_compiling())

    def add_flags(tensor):
        return tensor + torch.compiler.is_compiling(), tensor + is_compiling()

    assert [int(flag) for flag in torch.compile(add_flags, backend="eager")(torch.zeros(()))] == [1, 0]


def test_attention_implementation_is_the_one_that_was_set():
    model = tiny_models.build_model()
    for name in ("eager", "sdpa"):
        model.set_attn_implementation(name)
        assert get_attention_implementation(model) == name


def test_float32_patterns_are_those_that_the_model_declares():
    model = tiny_models.build_model()
    assert get_float32_patterns(model, torch.bfloat16) == []
    model._keep_in_fp32_modules_strict = {"input_layernorm"}
    assert get_float32_patterns(model, torch.bfloat16) == ["input_layernorm"]


def test_reinitialization_recomputes_buffers():
    model = tiny_models.build_model()
    expected = model.model.rotary_emb.inv_freq.clone()
    model.model.rotary_emb.inv_freq.zero_()
    reinitialize_modules(model)
    assert torch.equal(model.model.rotary_emb.inv_freq, expected)
