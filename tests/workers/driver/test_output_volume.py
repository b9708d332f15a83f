"""The head's storage check, on simulated disk usage. tests/e2e/test_storage.py uses real volumes."""

import asyncio
from types import SimpleNamespace

import pytest

from grpojob.driver import output_volume
from grpojob.errors import UserError
from grpojob.observability.server import JobMonitor
from grpojob.planning.disk import estimate_output_bytes
from grpojob_api.spec.job import GRPOJob
from tests.utils import tiny_models


@pytest.fixture
def job(tiny_llama):
    return GRPOJob.model_validate(
        tiny_models.build_manifest(model={"name": str(tiny_llama)}, trainer={"steps": 1_000_000})
    )


@pytest.fixture
def check_volume(job, tmp_path, monkeypatch):
    def run_check(free_bytes, used_bytes=4096):
        usage = SimpleNamespace(total=free_bytes + used_bytes, free=free_bytes, used=used_bytes)
        monkeypatch.setattr(output_volume.shutil, "disk_usage", lambda _: usage)
        monitor = JobMonitor(job)
        asyncio.run(output_volume.wait_for_capacity(job.spec, tmp_path, monitor, timeout_seconds=0))
        return monitor.storage_request

    return run_check


def test_existing_output_counts_as_available_space(job, check_volume, tmp_path):
    peak_bytes = estimate_output_bytes(job.spec)
    assert check_volume(peak_bytes - 1000) is not None
    (tmp_path / "checkpoint").write_bytes(bytes(1000))
    assert check_volume(peak_bytes - 1000) is None


def test_space_for_rollout_files_is_requested_without_blocking(job, check_volume):
    request = check_volume(free_bytes=1 << 30, used_bytes=500 << 30)
    assert not request.blocking
    assert request.claim_gib << 30 > (500 << 30) + estimate_output_bytes(job.spec)


def test_file_system_that_reports_no_size_is_accepted(check_volume):
    assert check_volume(free_bytes=0, used_bytes=0) is None


def test_expansion_timeout_names_the_size_to_set(check_volume):
    with pytest.raises(UserError, match=r"has 0\.00 GiB after waiting 0 s .* set spec\.storage\.size to \d+Gi"):
        check_volume(free_bytes=0)
