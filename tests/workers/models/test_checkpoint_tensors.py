"""The checkpoint tensors of a policy are those that `save_pretrained` writes."""

import pytest
import torch
from safetensors.torch import load_file

from grpojob.models.checkpoint_tensors import CheckpointTensors
from grpojob.models.loader import load_policy
from tests.utils import model_families, tiny_models


@pytest.mark.parametrize("model_type", model_families.CONFIGS)
def test_tensors_equal_the_checkpoint_that_was_loaded(model_type, tmp_path):
    expected = load_file(model_families.save_checkpoint(model_type, tmp_path) / "model.safetensors")
    tensors = CheckpointTensors(load_policy(tmp_path, tiny_models.build_spec()), torch.float32)

    torch.testing.assert_close(dict(tensors), expected, rtol=0, atol=0)
    listed = [metadata for group in tensors.groups for metadata in group.tensors]
    assert listed == [(name, tensor.dtype, tensor.shape) for name, tensor in tensors]


@pytest.mark.parametrize("model_type", ["deepseek_v3", "ernie4_5_moe"], ids=["buffer", "parameter"])
def test_router_bias_stays_in_float32(model_type, tmp_path):
    policy = load_policy(model_families.save_checkpoint(model_type, tmp_path), tiny_models.build_spec())
    dtypes = {name: tensor.dtype for name, tensor in CheckpointTensors(policy, torch.bfloat16)}

    assert {dtype for name, dtype in dtypes.items() if "e_score_correction_bias" in name} == {torch.float32}
    assert {dtype for name, dtype in dtypes.items() if "proj" in name} == {torch.bfloat16}


def test_conversion_group_holds_one_fused_parameter(tmp_path):
    policy = load_policy(model_families.save_checkpoint("mixtral", tmp_path), tiny_models.build_spec())
    groups = CheckpointTensors(policy, torch.float32).groups

    assert [group.source_names for group in groups] == [(name,) for name, _ in policy.model.named_parameters()]
    assert sorted({len(group.tensors) for group in groups}) == [1, 4, 8]
