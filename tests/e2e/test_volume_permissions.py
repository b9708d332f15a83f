"""A job changes nothing on a user's volume outside its run directory. Unlike hostPath, `local` volumes get fsGroup."""

import pytest

from tests.e2e import volumes
from tests.e2e.shell_jobs import apply_shell_job, create_shell_settings
from tests.utils import tiny_models

SHARED_GROUP_SETTINGS = {"podSecurityContext": {"supplementalGroups": [3000]}}
EXPECTED_PERMISSIONS = ["2775 0:3000 .", "600 2001:3000 other/notes", "700 2001:3000 other"]


def create_local_claim(cluster):
    """Return a root-owned volume of mode 0755. Its claim has the name of its storage class."""
    volume = volumes.create_volume(cluster, "100Gi", expandable=False, volume_type="local")
    volume.create_claim(volume.storage_class, "100Gi")
    return volume


def list_permissions(volume, run_directory):
    listing = volume.run_shell(f"find . -path ./{run_directory} -prune -o -printf '%m %U:%G %p\\n'")
    return sorted(listing.replace(" ./", " ").splitlines())


def build_cache_settings(volume):
    cache = {"name": "cache", "persistentVolumeClaim": {"claimName": volume.storage_class}}
    return {"pod": {"volumes": [cache], "volumeMounts": [{"name": "cache", "mountPath": "/cache"}]}}


@pytest.fixture
def shared_volume(cluster):
    volume = create_local_claim(cluster)
    volume.run_shell(
        "chgrp 3000 . && chmod 2775 . && mkdir other && touch other/notes && chown -R 2001:3000 other"
        " && chmod 00700 other && chmod 600 other/notes"
    )
    return volume


def test_one_claim_as_storage_files_and_cache_works_and_keeps_other_users_permissions(cluster, shared_volume):
    claim = {"claimName": shared_volume.storage_class}
    cache = build_cache_settings(shared_volume)
    command = "touch /output/model && test -f /cache/shared/model && ! touch /files/shared/other"
    apply_shell_job(
        cluster, "shared", command, storage=claim, files=claim, pod=SHARED_GROUP_SETTINGS, head=cache, trainer=cache
    )
    cluster.wait_for_phase("shared", "Succeeded", timeout_seconds=90)
    assert list_permissions(shared_volume, "shared") == EXPECTED_PERMISSIONS


def test_created_claim_is_writable_and_a_cache_volume_keeps_its_permissions(cluster, shared_volume):
    output_volume = volumes.create_volume(cluster, "100Gi", expandable=False, volume_type="local")
    storage = {"storageClassName": output_volume.storage_class}
    cache = build_cache_settings(shared_volume)
    command = "mkdir /output/model /cache/downloads"
    apply_shell_job(cluster, "cached", command, storage=storage, pod=SHARED_GROUP_SETTINGS, head=cache, trainer=cache)
    cluster.wait_for_phase("cached", "Succeeded", timeout_seconds=90)
    assert list_permissions(shared_volume, "downloads") == EXPECTED_PERMISSIONS
    assert cluster.get_warning_events("cached") == []


def test_run_directory_is_writable_on_a_volume_that_only_the_jobs_user_can_write_to(cluster):
    volume = create_local_claim(cluster)
    volume.run_shell("chown 1000:1000 .")
    storage = {"claimName": volume.storage_class, "subPath": "runs/first"}
    apply_shell_job(cluster, "owned", "touch /output/model", storage=storage)
    cluster.wait_for_phase("owned", "Succeeded", timeout_seconds=90)
    assert list_permissions(volume, "runs/first") == ["755 1000:1000 .", "755 1000:1000 runs"]


def test_unwritable_claim_is_reported_and_the_suggested_fs_group_resolves_it(cluster):
    volume = create_local_claim(cluster)
    cluster.apply(tiny_models.build_manifest("denied", storage={"claimName": volume.storage_class}))
    status = cluster.wait_for_phase("denied", "Failed", timeout_seconds=90)
    assert (status["reason"], status["restarts"]) == ("InvalidInput", 0)
    assert status["message"].startswith("cannot write in /output (owner 0:0, mode 0755): Permission denied")
    assert f"denied/ on the claim {volume.storage_class}" in status["message"] and "set fsGroup" in status["message"]
    assert list_permissions(volume, "denied") == ["755 0:0 ."]

    remedy = {"pod": {"podSecurityContext": {"fsGroup": 1000}}}
    cluster.patch_spec(
        "denied", **tiny_models.deep_merge(create_shell_settings(cluster, "touch /output/model"), remedy)
    )
    cluster.wait_for_condition("denied", "Complete")
