"""Validation of the spec, and the files and pods that are derived from it."""

import pytest
from pydantic import ValidationError

from grpojob_api import topology
from grpojob_api.spec.job import GRPOJob
from grpojob_api.spec.resources import GPU, Resources
from grpojob_api.validation import format_validation_error
from tests.utils import spec_cases, tiny_models
from tools import generate


@pytest.mark.parametrize(
    ("path", "content"), generate.render_api_files().items(), ids=lambda value: getattr(value, "name", "")
)
def test_generated_files_are_up_to_date(path, content):
    assert path.read_text() == content, "run `make generate`"


@pytest.mark.parametrize("changes", spec_cases.VALID_CASES)
def test_valid_spec_round_trips_through_the_wire_format(changes):
    job = GRPOJob.model_validate(tiny_models.build_manifest(**changes))
    assert GRPOJob.model_validate(job.to_wire()) == job


@pytest.mark.parametrize(("changes", "message"), spec_cases.INVALID_CASES)
def test_invalid_spec_gives_a_single_error_line_with_the_field_path(changes, message):
    with pytest.raises(ValidationError) as error_info:
        GRPOJob.model_validate(tiny_models.build_manifest(**changes))
    (line,) = format_validation_error(error_info.value).splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("quantity", "expected_count"), [(2, 2), ("2", 2), ("500m", 1), ("1.5", 2), (0.5, 1), ("2Ki", 2048)]
)
def test_quantities_round_up(quantity, expected_count):
    assert Resources(requests={"cpu": quantity}).get_count("cpu") == expected_count


@pytest.mark.parametrize(
    ("engine", "gpu_count", "expected_pod_count"),
    [("auto", 0, 0), ("auto", 1, 3), ("vllm", 0, 3), ("transformers", 1, 0)],
)
def test_rollout_pods_exist_only_for_an_engine_outside_the_trainer(engine, gpu_count, expected_pod_count):
    spec = tiny_models.build_spec(rollout={"engine": engine, "replicas": 3, "resources": {"limits": {GPU: gpu_count}}})
    assert len(topology.get_rollout_pods(spec)) == expected_pod_count
