"""Model transforms are applied at load only, and keep the parameter names."""

from unittest.mock import patch

import pytest
from torch import nn

from grpojob.platforms.cpu import CpuPlatform
from grpojob_api.spec.sampling import SamplingSpec
from tests.utils import reference, tiny_models
from tests.utils.hf_engine import build_requests, generate_completions
from tests.utils.trainers import create_trainer


@pytest.mark.parametrize("setting", ["auto", "always"])
def test_step_and_generation_replace_no_forward_or_class(setting):
    platform = CpuPlatform(prefers_onednn=True, selective_checkpointing_threshold_bytes=0)
    trainer = create_trainer(platform, trainer={"activationCheckpointing": setting})
    requests = build_requests(SamplingSpec(maxNewTokens=3), [9])

    with patch.object(nn.Module, "__setattr__", autospec=True, side_effect=nn.Module.__setattr__) as set_attribute:
        stats = trainer.step(reference.build_trajectories(requests, generate_completions(trainer.policy, requests)))

    assert stats.grad_norm > 0
    assert not {call.args[1] for call in set_attribute.call_args_list} & {"forward", "__class__"}
    assert list(trainer.policy.model.state_dict()) == list(tiny_models.build_model().state_dict())
