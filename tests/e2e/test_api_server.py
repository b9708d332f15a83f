"""The real API server validates and defaults manifests in the same way as the CLI."""

import pytest

from grpojob_api.spec.job import Spec
from tests.utils import spec_cases, tiny_models
from tools import generate


@pytest.mark.parametrize("changes", spec_cases.VALID_CASES)
def test_api_server_accepts_valid_specs_and_applies_the_same_defaults_as_the_cli(installed_cluster, changes):
    stored_spec = installed_cluster.apply(
        tiny_models.build_manifest(**changes), "--dry-run=server", "--output=jsonpath={.spec}"
    ).stdout
    assert Spec.model_validate_json(stored_spec) == tiny_models.build_spec(**changes)
    assert '"groupSize":4' in stored_spec and '"clipHigh":0.28' in stored_spec


@pytest.mark.parametrize(("changes", "message"), spec_cases.INVALID_CASES)
def test_api_server_rejects_the_specs_that_the_cli_rejects(installed_cluster, changes, message):
    result = installed_cluster.apply(tiny_models.build_manifest(**changes), "--dry-run=server", check=False)
    assert result.returncode and f"spec.{next(iter(changes))}" in result.stderr


@pytest.mark.parametrize("path", tiny_models.EXAMPLE_MANIFESTS, ids=lambda path: path.parent.name)
def test_api_server_accepts_the_example_manifests(installed_cluster, path):
    assert "created" in installed_cluster.kubectl("apply", f"--filename={path}", "--dry-run=server").stdout


def test_plain_manifests_match_the_chart_and_are_valid(installed_cluster):
    for path, content in generate.render_chart_files().items():
        assert path.read_text() == content, "run `make generate`"
    apply_output = installed_cluster.run_command(
        "kubectl", "apply", "--kustomize", tiny_models.REPOSITORY_ROOT / "manifests", "--dry-run=client"
    ).stdout
    assert "deployment.apps/grpojob-operator created" in apply_output
