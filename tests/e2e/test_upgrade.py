"""Upgrades from the first release's real operator, chart and worker to a release that adds defaulted fields."""

import pytest

from tests.e2e import jobs, releases, volumes
from tests.utils import tiny_models
from tests.utils.processes import wait_until

JOB_NAME = "upgraded"
# `grpojob_api.spec` is a module in the first release, and a package in later ones.
READ_FIELDS_SCRIPT = """
from grpojob_api import spec
if hasattr(spec, "__path__"):
    from grpojob_api.spec import job as spec
print(spec.__file__, *spec.Spec.model_fields)
"""


@pytest.fixture(scope="module")
def first_release(installed_cluster, tmp_path_factory):
    return releases.build_first_release(installed_cluster, tmp_path_factory.mktemp("first"))


@pytest.fixture(scope="module")
def next_release(installed_cluster, tmp_path_factory):
    return releases.build_next_release(installed_cluster, tmp_path_factory.mktemp("next"))


@pytest.fixture(scope="module", autouse=True)
def restore_installation(installed_cluster):
    yield
    backoff = f"--set=operator.backoffSeconds={jobs.BACKOFF_SECONDS}"
    install_release(
        installed_cluster, tiny_models.REPOSITORY_ROOT / "charts/grpojob", installed_cluster.operator_image, backoff
    )


def install_release(cluster, chart, image, *options):
    """Install the CRD and RBAC of `chart`, with `image` as the operator and the default worker."""
    cluster.helm("upgrade", "test", chart, f"--set=operator.image={image},worker.image={image}", "--wait", *options)


def start_job(cluster, files, **changes):
    rollout = {"agent": {"python": "faults.py:chat"}}  # Its sleep leaves CPU time for the operator.
    cluster.apply(
        tiny_models.build_manifest(JOB_NAME, rollout=rollout, trainer={"steps": 10_000}, files=files, **changes)
    )
    return wait_for_step_after(cluster, 0)


def wait_for_step_after(cluster, step):
    return cluster.wait_for_status(JOB_NAME, lambda status: status["phase"] == "Running" and status["step"] > step)


def assert_edit_keeps_pods(cluster, expected_status, **changes):
    """Apply an edit, which makes the operator compare spec digests, and assert that the attempt continues."""
    cluster.patch_spec(JOB_NAME, **changes)
    generation = cluster.get("grpojob", JOB_NAME)["metadata"]["generation"]
    status = cluster.wait_for_status(JOB_NAME, lambda status: status["observedGeneration"] == generation)
    status = wait_for_step_after(cluster, status["step"])
    for name in ("attempt", "restarts", "specDigest", "image"):
        assert status[name] == expected_status[name]


def suspend_and_resume(cluster):
    step = cluster.get_status(JOB_NAME)["step"]
    cluster.patch_spec(JOB_NAME, suspend=True)
    cluster.wait_for_phase(JOB_NAME, "Suspended")
    wait_until("the pods to terminate", lambda: not cluster.list_live_pods(JOB_NAME))
    suspended_step = cluster.get_status(JOB_NAME)["step"]
    cluster.patch_spec(JOB_NAME, suspend=False)
    status = wait_for_step_after(cluster, suspended_step)
    log = cluster.kubectl("logs", cluster.get_pod_name(JOB_NAME, "head")).stdout
    assert int(log.partition("resuming after step ")[2].split()[0]) >= step
    assert status["restarts"] == 0
    return status


def read_worker_fields(cluster):
    """Return the names of the top-level spec fields that the head's image supports."""
    command = ["python", "-c", READ_FIELDS_SCRIPT]
    path, *fields = cluster.kubectl("exec", cluster.get_pod_name(JOB_NAME, "head"), "--", *command).stdout.split()
    assert path.startswith("/source/")
    return fields


@pytest.mark.parametrize("upgraded_first", ["crd", "operator"])
def test_old_job_runs_suspends_and_resumes_at_each_upgrade_stage(
    cluster, files, first_release, next_release, upgraded_first
):
    install_release(cluster, first_release.chart, first_release.image)
    volume = volumes.create_volume(cluster, "100Gi", expandable=True)
    status = start_job(cluster, files, storage={"storageClassName": volume.storage_class})
    stored_spec = cluster.get("grpojob", JOB_NAME)["spec"]

    if upgraded_first == "crd":
        install_release(cluster, next_release.chart, first_release.image)
    else:
        install_release(cluster, first_release.chart, next_release.image)
    assert_edit_keeps_pods(cluster, status, backoffLimit=4)
    status = suspend_and_resume(cluster)
    if upgraded_first == "operator":
        log = cluster.kubectl("logs", "deployment/test-operator").stdout
        assert log.count("the CRD does not define status.addedStatus") == 1

    install_release(cluster, next_release.chart, next_release.image)
    assert_edit_keeps_pods(cluster, status, backoffLimit=3)
    status = suspend_and_resume(cluster)
    assert (status["image"], status["addedStatus"]) == (first_release.image, "set")
    assert cluster.get("grpojob", JOB_NAME)["spec"] == stored_spec
    assert "added_value" not in read_worker_fields(cluster)

    assert_edit_keeps_pods(cluster, status, storage={"size": "200Gi"})
    assert volumes.get_requested_size(cluster, JOB_NAME) == "200Gi"


def test_new_field_waits_for_a_new_operator_and_is_reported_on_an_old_worker(
    cluster, files, first_release, next_release
):
    images = f"--set=operator.image={cluster.operator_image},worker.image={first_release.image}"
    cluster.helm("upgrade", "test", next_release.chart, images, "--wait")
    running_status = start_job(cluster, files)
    cluster.apply(tiny_models.build_manifest("created-early", addedValue=2, **jobs.UNSCHEDULED_SPEC))
    assert "upgrade the operator" in cluster.wait_for_phase("created-early", "Failed")["message"]

    cluster.patch_spec(JOB_NAME, rollout={"sampling": {"addedValue": 1}})
    cluster.wait_for_condition(JOB_NAME, "UnsupportedSpec")
    status = wait_for_step_after(cluster, cluster.get_status(JOB_NAME)["step"])
    assert status["attempt"] == running_status["attempt"] and "rollout.sampling.addedValue" in status["message"]

    install_release(cluster, next_release.chart, next_release.image)
    wait_until("the failed job to start", lambda: cluster.list_pods("created-early"))
    failed_status = cluster.wait_for_phase(JOB_NAME, "Failed")
    assert failed_status["message"] == (
        f"the job's worker image {first_release.image} does not support spec.rollout.sampling.addedValue;"
        f" revert the setting, or set spec.image to {next_release.image}"
    )

    cluster.patch_spec(JOB_NAME, image=next_release.image)
    wait_until("the restart", lambda: cluster.get_status(JOB_NAME)["phase"] != "Failed")
    wait_for_step_after(cluster, failed_status["step"])
    assert "resuming after step" in cluster.kubectl("logs", cluster.get_pod_name(JOB_NAME, "head")).stdout
    assert "added_value" in read_worker_fields(cluster)
