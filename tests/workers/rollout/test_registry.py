"""The engine registry agrees with the spec, and the engines validate their arguments."""

from typing import get_args

import pytest
from pydantic import ValidationError

from grpojob.errors import UserError
from grpojob.rollout.engines.base import EngineConfig
from grpojob.rollout.engines.registry import ENGINE_NAMES, get_engine_definition
from grpojob.rollout.engines.sglang import SglangEngine
from grpojob_api.spec.rollout import RolloutSpec


def is_valid_rollout(**fields):
    try:
        RolloutSpec(**fields)
    except ValidationError:
        return False
    return True


def test_registry_has_every_engine_of_the_spec():
    assert set(get_args(RolloutSpec.model_fields["engine"].annotation)) == {"auto", *ENGINE_NAMES}


@pytest.mark.parametrize("name", ENGINE_NAMES)
def test_spec_accepts_exactly_the_modes_that_an_engine_implements(name):
    definition = get_engine_definition(name)
    assert is_valid_rollout(engine=name, colocate=True) == definition.capabilities.supports_colocation
    assert is_valid_rollout(engine=name, endpoints=["http://127.0.0.1:1"]) == bool(definition.create_endpoint_engine)
    assert definition.capabilities.is_embedded == (definition.create_worker_engine is None)


@pytest.mark.parametrize("name", ["dp_size", "--pp-size", "pipeline_parallel_size", "attn_dp_size"])
def test_sglang_rejects_data_and_pipeline_parallelism(name, tmp_path):
    config = EngineConfig(dtype="float32", context_tokens=64, weight_backend="gloo", engine_args={name: 2})
    with pytest.raises(UserError, match=r"rollout\.engineArgs: \w+ is 2, .* only tensor parallelism"):
        SglangEngine(tmp_path, config)
