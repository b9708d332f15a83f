"""The output claim is sized from the model before step 1."""

import re

from tests.e2e import volumes
from tests.utils import tiny_models
from tests.utils.processes import wait_until

# Three checkpoints at 12 bytes per parameter, and a float32 export.
MIN_7B_GIB = 7_615_616_512 * (3 * 12 + 4) / 2**30


def apply_7b_job(cluster, name, files, storage):
    """Apply a job whose model directory has no weights, so that it stops after the storage check."""
    cluster.apply(tiny_models.build_manifest(name, model={"name": "config-7b"}, files=files, storage=storage))


def wait_for_suggested_size(cluster, job_name):
    status = cluster.wait_for_phase(job_name, "Failed")
    assert (status["reason"], status["step"]) == ("InsufficientStorage", 0)
    return re.search(r"spec\.storage\.size(?::| to) ([0-9]+Gi)", status["message"])[1]


def test_default_claim_is_expanded_for_a_7b_model(cluster, files):
    volume = volumes.create_volume(cluster, "100Gi", expandable=True)
    apply_7b_job(cluster, "large", files, {"storageClassName": volume.storage_class})
    cluster.wait_for_phase("large", "Running")
    wait_until("the expansion", lambda: volumes.get_requested_size(cluster, "large") != "100Gi", 240)
    size = volumes.get_requested_size(cluster, "large")
    assert MIN_7B_GIB < int(size.removesuffix("Gi")) < 1.2 * MIN_7B_GIB
    assert "waiting for the pods" not in cluster.read_logs("large")
    volume.resize_file_system(size)
    wait_until("the driver to start", lambda: "waiting for the pods" in cluster.read_logs("large"), 240)


def test_7b_job_fails_with_the_size_if_its_claim_cannot_be_expanded(cluster, files):
    fixed_volume = volumes.create_volume(cluster, "100Gi", expandable=False)
    user_volume = volumes.create_volume(cluster, "100Gi", expandable=True)
    user_volume.create_claim("user", "100Gi")
    apply_7b_job(cluster, "fixed-class", files, {"storageClassName": fixed_volume.storage_class})
    apply_7b_job(cluster, "user-claim", files, {"claimName": "user"})
    for job_name in ("fixed-class", "user-claim"):
        assert int(wait_for_suggested_size(cluster, job_name).removesuffix("Gi")) > MIN_7B_GIB
        assert volumes.get_requested_size(cluster, job_name) == "100Gi"
    assert "must support resize" in cluster.get_status("fixed-class")["message"]


def test_job_with_an_insufficient_size_succeeds_after_the_suggested_size_is_set(cluster, files):
    volume = volumes.create_volume(cluster, "1Mi", expandable=True)
    cluster.apply(
        tiny_models.build_manifest(
            "small", files=files, storage={"size": "1Mi", "storageClassName": volume.storage_class}
        )
    )
    size = wait_for_suggested_size(cluster, "small")
    cluster.patch_spec("small", storage={"size": size})
    wait_until("the expansion", lambda: volumes.get_requested_size(cluster, "small") == size)
    volume.resize_file_system(size)
    assert cluster.wait_for_phase("small", "Succeeded")["step"] == 3


def test_only_the_size_can_change_after_the_first_step(cluster):
    cluster.apply(tiny_models.build_manifest("trained", suspend=True))
    cluster.wait_for_phase("trained", "Suspended")
    cluster.kubectl("patch", "grpojob/trained", "--subresource=status", "--type=merge", '--patch={"status":{"step":1}}')
    for name in ("claimName", "subPath", "storageClassName"):
        stderr = cluster.patch_spec("trained", check=False, storage={name: "other"}).stderr
        assert f"spec.storage.{name}: Invalid value" in stderr
    cluster.patch_spec("trained", storage={"size": "1Ti"})
