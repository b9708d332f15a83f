"""Start the kubelet, kube-proxy and CoreDNS, and create the volumes."""

import json

from tests.e2e.sandbox import runtime
from tests.e2e.sandbox.layout import (
    API_SERVICE_IP,
    NODE_IP,
    NODE_NAME,
    POD_CIDR,
    run_command,
    start_daemon,
    wait_until_command_succeeds,
    write_json,
)

_VOLUME_COUNT = 40
_COREFILE = """
. {{
    bind {address}
    errors
    kubernetes cluster.local in-addr.arpa {{
        kubeconfig {kubeconfig} {context}
    }}
}}
"""


def start_node(state_directory):
    pki_directory = state_directory / "pki"
    runtime.start_containerd(state_directory)
    _grant_volume_source_access()
    config_path = write_json(state_directory / "kubelet.json", _build_kubelet_config(pki_directory))
    start_daemon("kubelet", config=config_path, kubeconfig=pki_directory / "kubelet.conf", node_ip=NODE_IP)
    start_daemon(
        "kube-proxy",
        kubeconfig=pki_directory / "proxy.conf",
        proxy_mode="nftables",
        cluster_cidr=POD_CIDR,
        healthz_bind_address="127.0.0.1:10256",
        # A value of 0 leaves these host-wide settings unchanged.
        oom_score_adj=0,
        conntrack_max_per_core=0,
        conntrack_tcp_timeout_established=0,
        conntrack_tcp_timeout_close_wait=0,
    )
    (state_directory / "Corefile").write_text(
        _COREFILE.format(address=NODE_IP, kubeconfig=pki_directory / "admin.conf", context=NODE_NAME)
    )
    start_daemon("coredns", conf=state_directory / "Corefile")
    _create_volumes(state_directory)
    wait_until_command_succeeds(
        "the node", "kubectl", "wait", f"node/{NODE_NAME}", "--for=condition=Ready", "--timeout=2s"
    )
    wait_until_command_succeeds("DNS", "getent", "hosts", "kubernetes.default.svc.cluster.local")
    probe_service = ["kubectl", "get", "--raw=/readyz", f"--server=https://{API_SERVICE_IP}", "--request-timeout=1s"]
    wait_until_command_succeeds("kube-proxy", *probe_service)


def _build_kubelet_config(pki_directory):
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": NODE_IP,
        "authentication": {"x509": {"clientCAFile": pki_directory / "ca.crt"}},
        "tlsCertFile": pki_directory / "kubelet.crt",
        "tlsPrivateKeyFile": pki_directory / "kubelet.key",
        "clusterDNS": [NODE_IP],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        # The default, Watch, fails a mount if a new watch has not synced within 1 second, which happens under load.
        # Get reads each ConfigMap and Secret directly from the API server.
        "configMapAndSecretChangeDetectionStrategy": "Get",
        # Accept the host's configuration, and do not modify it.
        "failCgroupV1": False,
        "failSwapOn": False,
        "protectKernelDefaults": True,
        "oomScoreAdj": 0,
        "makeIPTablesUtilChains": False,
        "hairpinMode": "none",
        "volumePluginDir": "/run/flex",
        # A large disk can be nearly full and still have enough space, and a deleted image cannot be pulled again.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": dict.fromkeys(["memory.available", "nodefs.available", "imagefs.available"], "100Mi"),
    }


def _grant_volume_source_access():
    """Let the kubelet read volume sources through RBAC.

    The Node authorizer permits these reads only after it has observed the pod's binding. Under load the kubelet can
    observe the binding first, and the denied read would be a FailedMount Event.
    """
    resources = "configmaps,secrets,persistentvolumeclaims,persistentvolumes"
    run_command("kubectl", "create", "clusterrole", "volume-sources", "--verb=get", f"--resource={resources}")
    binding_options = ["--clusterrole=volume-sources", f"--user=system:node:{NODE_NAME}"]
    run_command("kubectl", "create", "clusterrolebinding", "volume-sources", *binding_options)


def _create_volumes(state_directory):
    """Create a default storage class with static volumes, because the sandbox has no provisioner."""
    annotations = {"storageclass.kubernetes.io/is-default-class": "true"}
    storage_class = {
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": "local", "annotations": annotations},
        "provisioner": "kubernetes.io/no-provisioner",
        "volumeBindingMode": "WaitForFirstConsumer",
    }
    items = [storage_class]
    for index in range(_VOLUME_COUNT):
        directory = state_directory / f"volumes/{index}"
        directory.mkdir(parents=True)
        directory.chmod(0o777)  # fsGroup does not apply to hostPath volumes.
        spec = {
            "storageClassName": "local",
            "capacity": {"storage": "1Ti"},
            "accessModes": ["ReadWriteOnce" if index % 8 else "ReadWriteMany"],
            "hostPath": {"path": str(directory)},
        }
        items.append({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": f"v{index}"}, "spec": spec})
    run_command(
        "kubectl",
        "create",
        "--filename=-",
        stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}).encode(),
    )
