"""Fixtures and settings that all tests share."""

import pytest
import torch
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

from grpojob.entrypoints.cli import app
from tests.utils import tiny_models

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return tiny_models.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def project(tmp_path, tiny_llama):
    return tiny_models.Project(tmp_path / "project", tiny_llama)


@pytest.fixture
def grpojob(project, monkeypatch):
    """Return a function that runs a subcommand in this process, which avoids a subprocess's import of torch."""

    def invoke_cli(subcommand, *arguments, expected_exit_code=0):
        monkeypatch.chdir(project.directory.parent)
        result = CliRunner().invoke(app, project.build_command(subcommand, *arguments)[1:], catch_exceptions=False)
        assert result.exit_code == expected_exit_code, result.output
        return result

    return invoke_cli
