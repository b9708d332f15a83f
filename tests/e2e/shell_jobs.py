"""Jobs whose pods run a shell command in place of the worker, for tests of the operator and the kubelet alone."""

from tests.utils import tiny_models

_SCRIPT = '#!/bin/sh\n[ "$1" = head ] && exec sh -c "$HEAD_COMMAND"\nexec sleep 3600\n'


def create_shell_settings(cluster, head_command):
    """Create the script's ConfigMap, and return the spec fields that make the head run `head_command`."""
    cluster.apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "shell"}, "data": {"grpojob": _SCRIPT}}
    )
    pod = {
        "volumes": [{"name": "shell", "configMap": {"name": "shell", "defaultMode": 0o755}}],
        "volumeMounts": [{"name": "shell", "mountPath": "/shell"}],
        "env": [{"name": "PATH", "value": "/shell:/usr/bin"}, {"name": "HEAD_COMMAND", "value": head_command}],
    }
    return {"pod": pod, "terminationGracePeriodSeconds": 1}


def apply_shell_job(cluster, name, head_command, **changes):
    cluster.apply(
        tiny_models.build_manifest(
            name, **tiny_models.deep_merge(create_shell_settings(cluster, head_command), changes)
        )
    )
