"""The spec digest equals the values that the first release's operator computed. A changed digest restarts pods."""

from pathlib import Path

import pytest
from pydantic import create_model

from grpojob_api.compatibility import BASELINE_DEFAULTS
from grpojob_api.spec.checkpoint import CheckpointSpec
from grpojob_api.spec.job import Spec
from grpojob_operator.kube import job
from grpojob_operator.kube.job import Job
from tests.utils import tiny_models

RECORDS = tiny_models.read_jsonl(Path(__file__).with_name("first_release_digests.jsonl"))


def build_job(spec, spec_digest=None):
    status = {"observedGeneration": 1, "specDigest": spec_digest}
    return Job({"metadata": {"generation": 2}, "spec": spec, "status": status})


def fill_baseline_defaults(value, path="spec"):
    """Return `value` as the API server stores it under the first release's CRD."""
    if isinstance(value, list):
        return [fill_baseline_defaults(item, f"{path}[]") for item in value]
    if not isinstance(value, dict):
        return value
    defaults = {
        field_path.rpartition(".")[2]: default
        for field_path, default in BASELINE_DEFAULTS.items()
        if field_path.rpartition(".")[0] == path
    }
    return {name: fill_baseline_defaults(item, f"{path}.{name}") for name, item in (defaults | value).items()}


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record["specDigest"])
def test_digest_matches_first_release_with_and_without_stored_defaults(record):
    for spec in (record["spec"], fill_baseline_defaults(record["spec"])):
        assert not build_job(spec, record["specDigest"]).has_pending_edit
        assert build_job(spec | {"seed": 1}, record["specDigest"]).has_pending_edit


def test_digest_ignores_added_fields_and_changed_defaults_unless_the_job_sets_them(monkeypatch):
    spec = RECORDS[0]["spec"] | {"checkpoint": {"keep": 2}}
    checkpoint = create_model("NextCheckpoint", __base__=CheckpointSpec, keep=(int, 3))
    next_spec = create_model("NextSpec", __base__=Spec, added=(int, 1), checkpoint=(checkpoint, checkpoint()))
    monkeypatch.setattr(job, "Spec", next_spec)
    assert build_job(spec).spec_digest == RECORDS[0]["specDigest"]
    assert build_job(spec | {"added": 1}).spec_digest != RECORDS[0]["specDigest"]
    assert "added" not in build_job(spec).worker_spec
