"""Mutating admission policies that simulate the webhooks of real clusters."""

import json
from contextlib import contextmanager

import pytest

from tests.utils.processes import wait_until

_POLICY_API_VERSION = "admissionregistration.k8s.io/v1beta1"
_MARKER_LABEL = "mutated"


@contextmanager
def mutate_pods(cluster, label, expression):
    """Apply the JSON patch that the CEL `expression` returns to each new pod that has `label`."""
    if not cluster.sandbox_pid:
        pytest.skip("requires the sandbox's MutatingAdmissionPolicy feature gate")
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    selector = {"matchExpressions": [{"key": label, "operator": "Exists"}]}
    add_marker = f"[JSONPatch{{op: 'add', path: '/metadata/labels/{_MARKER_LABEL}', value: 'true'}}]"
    policy = {
        "matchConstraints": {"resourceRules": [rule], "objectSelector": selector},
        "reinvocationPolicy": "Never",
        "mutations": [
            {"patchType": "JSONPatch", "jsonPatch": {"expression": patch}} for patch in (expression, add_marker)
        ],
    }
    specs_by_kind = {"MutatingAdmissionPolicy": policy, "MutatingAdmissionPolicyBinding": {"policyName": "test"}}
    for kind, spec in specs_by_kind.items():
        cluster.apply({"apiVersion": _POLICY_API_VERSION, "kind": kind, "metadata": {"name": "test"}, "spec": spec})
    try:
        wait_until("the admission policy", lambda: _is_policy_active(cluster, label))
        yield
    finally:
        cluster.kubectl("delete", ",".join(specs_by_kind), "test")


def _is_policy_active(cluster, label):
    """Return whether a dry-run pod is mutated. The API server loads new policies asynchronously."""
    container = {"name": "probe", "image": cluster.worker_image, "securityContext": {"runAsNonRoot": True}}
    # The default namespace does not enforce a Pod Security level.
    metadata = {"name": "probe", "namespace": "default", "labels": {label: "true"}}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}}
    command = ["kubectl", "create", "--filename=-", "--dry-run=server", "--output=json"]
    result = cluster.run_command(*command, stdin=json.dumps(pod), check=False)
    return result.returncode == 0 and _MARKER_LABEL in json.loads(result.stdout)["metadata"]["labels"]
