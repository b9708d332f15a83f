"""The pods and the shared objects that the operator builds for a job."""

import json
import re

import pytest

from grpojob_api import topology
from grpojob_api.spec.job import MAX_NAME_LENGTH, GRPOJob
from grpojob_api.spec.resources import GPU
from grpojob_operator.builders.pods import build_pod
from grpojob_operator.builders.resources import build_shared_objects
from grpojob_operator.kube.job import Job
from grpojob_operator.kube.pod import Pod
from tests.utils import tiny_models


def build_job(name="vllm", **changes):
    body = tiny_models.build_manifest(name, **changes)
    body["metadata"] |= {"namespace": "team", "uid": "abcdef-123", "generation": 1}
    return Job(body)


def build_pods(**changes):
    job = build_job(**changes)
    return {
        desired_pod.role: build_pod(job, 1, "image", desired_pod) for desired_pod in topology.get_desired_pods(job.spec)
    }


def test_pods_disable_api_token_and_service_links_and_mount_shared_memory():
    for pod in build_pods(rollout={"engine": "vllm"}, pod={"sharedMemory": "2Gi"}).values():
        assert pod["spec"]["automountServiceAccountToken"] is pod["spec"]["enableServiceLinks"] is False
        assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}} in pod["spec"]["volumes"]


def test_gpus_are_visible_only_to_pods_that_request_them():
    pods = build_pods(trainer={"resources": {"requests": {GPU: 1, "cpu": "1500m"}}})
    head, trainer = (pods[role]["spec"]["containers"][0] for role in ("head", "trainer"))
    hide_gpus = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
    assert hide_gpus in head["env"] and hide_gpus not in trainer["env"]
    assert trainer["resources"]["limits"] == {GPU: 1}
    assert trainer["command"][-4:] == ["--gpus", "1", "--cpus", "2"]


def test_manifest_is_passed_to_the_head_as_a_file_not_an_argument():
    text = "$(POD_IP) $$ `id`"
    head = build_pods(data={"systemPrompt": text})["head"]
    assert "`id`" not in json.dumps(head["spec"])
    manifest = GRPOJob.model_validate_json(head["metadata"]["annotations"]["grpojob.dev/manifest"])
    assert manifest.spec.data.system_prompt == text


def test_claim_for_both_files_and_output_is_a_single_volume():
    head = build_pods(files={"claimName": "both"}, storage={"claimName": "both"})["head"]
    assert sum("persistentVolumeClaim" in volume for volume in head["spec"]["volumes"]) == 1


def test_files_claim_is_a_read_only_volume():
    volumes = build_pods(files={"claimName": "user"})["head"]["spec"]["volumes"]
    assert {"name": "files", "persistentVolumeClaim": {"claimName": "user", "readOnly": True}} in volumes


@pytest.mark.parametrize(("storage", "expected_claim_count"), [({}, 1), ({"claimName": "user"}, 0)])
def test_job_owns_every_object_except_its_claim(storage, expected_claim_count):
    objects = build_shared_objects(build_job("n" * MAX_NAME_LENGTH, storage=storage))
    unowned_kinds = [body["kind"] for body in objects if not body["metadata"]["ownerReferences"]]
    assert unowned_kinds == ["PersistentVolumeClaim"] * expected_claim_count
    assert all(len(body["metadata"]["name"]) <= 63 for body in objects)


def test_token_secret_is_referenced_only_by_the_pods_that_use_it():
    def build_token(name):
        return {"env": name.upper(), "secret": {"name": name}}

    judger = {
        "name": "remote",
        "type": "ray.actor",
        "handler": {"url": "https://judge.example", "token": build_token("judge")},
    }
    pods = build_pods(
        judgers=[judger], rollout={"engine": "vllm", "endpoints": ["http://vllm"], "token": build_token("engine")}
    )
    secrets = {
        role: {
            variable["name"]: variable["valueFrom"]
            for variable in pod["spec"]["containers"][0]["env"]
            if variable["name"] in ("JUDGE", "ENGINE")
        }
        for role, pod in pods.items()
    }
    assert secrets == {
        "head": {"ENGINE": {"secretKeyRef": {"name": "engine", "key": "token"}}},
        "trainer": {},
        "judger": {"JUDGE": {"secretKeyRef": {"name": "judge", "key": "token"}}},
    }


@pytest.mark.parametrize("endpoints", [[], ["http://vllm"]])
def test_network_policy_excludes_trainers_only_with_endpoints(endpoints):
    policy, *_ = build_shared_objects(build_job(rollout={"engine": "vllm", "endpoints": endpoints}))
    assert ("matchExpressions" in policy["spec"]["podSelector"]) == bool(endpoints)


@pytest.mark.parametrize(
    ("resources", "expected_cpus"), [({"requests": {"cpu": 2}}, "2"), ({"limits": {"cpu": "500m"}}, "1")]
)
def test_worker_command_has_the_pods_cpu_count(resources, expected_cpus):
    assert (
        build_pods(trainer={"resources": resources})["trainer"]["spec"]["containers"][0]["command"][-1] == expected_cpus
    )


def test_role_settings_merge_over_job_settings_but_not_over_operator_labels():
    job_settings = {
        "envFrom": [{"secretRef": {"name": "hub"}}],
        "env": [{"name": "HOME", "value": "/cache"}],
        "nodeSelector": {"pool": "small", "zone": "a"},
        "labels": {"team": "rl", "grpojob.dev/role": "other"},
        "schedulerName": "volcano",
    }
    trainer_settings = {
        "nodeSelector": {"pool": "large"},
        "tolerations": [{"key": "large", "operator": "Exists"}],
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},
        "podSecurityContext": {"runAsUser": 7},
    }
    head, trainer = build_pods(pod=job_settings, trainer={"pod": trainer_settings}).values()
    (container,) = trainer["spec"]["containers"]
    assert trainer["spec"]["nodeSelector"] == {"pool": "large", "zone": "a"}
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert [variable["value"] for variable in container["env"] if variable["name"] == "HOME"] == ["/cache"]
    assert trainer["spec"]["securityContext"].items() >= {"runAsUser": 7, "runAsNonRoot": True}.items()
    assert trainer["metadata"]["labels"].items() >= {"team": "rl", "grpojob.dev/role": "trainer"}.items()
    assert (
        head["spec"]["containers"][0]["envFrom"] == job_settings["envFrom"]
        and head["spec"]["schedulerName"] == "volcano"
    )
    assert head["spec"]["tolerations"] == trainer_settings["tolerations"]  # It must run on the trainer's node.
    assert head["spec"]["nodeSelector"] == trainer["spec"]["nodeSelector"]
    assert "affinity" not in build_pods(head={"pod": {"nodeSelector": {"pool": "cpu"}}})["head"]["spec"]


def build_claim_volume(name, claim_name, **options):
    return {"name": name, "persistentVolumeClaim": {"claimName": claim_name} | options}


@pytest.mark.parametrize(
    ("changes", "expected_fs_group"),
    [
        ({}, 1000),
        ({"files": {"claimName": "team"}}, 1000),
        ({"pod": {"volumes": [build_claim_volume("data", "team", readOnly=True)]}}, 1000),
        ({"storage": {"claimName": "team"}}, None),
        ({"pod": {"volumes": [build_claim_volume("cache", "team")]}}, None),
        ({"pod": {"volumes": [{"name": "bucket", "csi": {"driver": "example.com"}}]}}, None),
        ({"pod": {"volumes": [{"name": "disk", "iscsi": {"lun": 0}}]}}, None),
        ({"files": {"claimName": "team"}, "pod": {"volumes": [build_claim_volume("cache", "team")]}}, None),
        ({"storage": {"claimName": "team"}, "pod": {"podSecurityContext": {"fsGroup": 7}}}, 7),
    ],
)
def test_fs_group_is_defaulted_only_if_no_user_volume_is_writable(changes, expected_fs_group):
    assert {pod["spec"]["securityContext"].get("fsGroup") for pod in build_pods(**changes).values()} == {
        expected_fs_group
    }


def test_owner_only_secret_stays_readable_without_fs_group():
    secret = {"name": "key", "secret": {"secretName": "key", "defaultMode": 0o400}}
    volumes = build_pods(storage={"claimName": "team"}, pod={"volumes": [secret]})["head"]["spec"]["volumes"]
    assert volumes[-1]["secret"]["defaultMode"] == 0o444


def test_duplicate_claims_share_a_writable_volume_and_keep_read_only_mounts():
    settings = {
        "volumes": [build_claim_volume("cache", "team"), build_claim_volume("data", "team", readOnly=True)],
        "volumeMounts": [{"name": "cache", "mountPath": "/cache"}, {"name": "data", "mountPath": "/data"}],
    }
    spec = build_pods(files={"claimName": "team"}, storage={"claimName": "team"}, pod=settings)["head"]["spec"]
    claim_volumes = [volume for volume in spec["volumes"] if "persistentVolumeClaim" in volume]
    assert claim_volumes == [build_claim_volume("files", "team")]
    mounts = [mount for mount in spec["containers"][0]["volumeMounts"] if mount["name"] == "files"]
    read_only = {mount["mountPath"]: mount.get("readOnly", False) for mount in mounts}
    assert read_only == {"/files": True, "/output": False, "/cache": False, "/data": True}


@pytest.mark.parametrize(("access_mode", "is_required"), [("ReadWriteOnce", True), ("ReadWriteMany", False)])
def test_head_requires_a_trainers_node_only_for_an_unshared_claim(access_mode, is_required):
    trainer_settings = {"priorityClassName": "high", "nodeSelector": {"pool": "gpu"}}
    job = build_job(storage={"claimName": "team"}, trainer={"pod": trainer_settings})
    claims = {"team": {"spec": {"accessModes": [access_mode]}}}
    head = Pod(build_pod(job, 1, "image", topology.get_head_pod(job.spec), claims=claims))
    assert head.has_required_pod_affinity == ("nodeSelector" in head.body["spec"]) == is_required
    assert head.body["spec"]["priorityClassName"] == "high"


@pytest.mark.parametrize(
    ("resources", "expected_requests"),
    [
        ({}, {"cpu": "100m", "memory": "1Gi"}),
        ({"limits": {GPU: 2}}, {"cpu": "1000m", "memory": "8Gi"}),
        ({"limits": {"memory": "512Mi"}, "requests": {"cpu": 0.5}}, {"cpu": "0.5"}),
    ],
)
def test_default_requests_apply_only_where_the_spec_has_no_value(resources, expected_requests):
    (container,) = build_pods(trainer={"resources": resources})["trainer"]["spec"]["containers"]
    assert container["resources"]["requests"] == expected_requests


def test_pods_inherit_job_labels_with_the_lowest_precedence():
    job = build_job(pod={"labels": {"team": "pod"}})
    job.body["metadata"]["labels"] = {"team": "job", "project": "rl", "grpojob.dev/role": "other"}
    labels = build_pod(job, 1, "image", topology.get_head_pod(job.spec))["metadata"]["labels"]
    assert labels.items() >= {"team": "pod", "project": "rl", "grpojob.dev/role": "head"}.items()


def test_longest_name_with_dots_and_a_leading_digit_gives_a_valid_service_name():
    name = "7b-qwen2.5".ljust(MAX_NAME_LENGTH, "x")
    assert re.fullmatch(r"[a-z][-a-z0-9]{,62}", build_job(name).resource_name) and GRPOJob.model_validate(
        tiny_models.build_manifest(name)
    )
