"""Start containerd with the pod network, and build and import its images."""

import hashlib
import json
import shutil
import sys

from tests.e2e.sandbox.layout import (
    NODE_IP,
    POD_CIDR,
    REPOSITORY_ROOT,
    SERVICE_CIDR,
    TEST_IMAGE,
    TOOLS_DIRECTORY,
    run_command,
    start_daemon,
    wait_until_command_succeeds,
    write_json,
)

# One thread per process, because all pods share the host's cores.
IMAGE_ENVIRONMENT = [f"PATH={sys.prefix}/bin:/usr/bin:/usr/sbin", "OMP_NUM_THREADS=1"]
_PAUSE_IMAGE = "localhost/pause:test"
_CONTAINERD_CONFIG = """
version = 2
root = "{state_directory}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
disable_apparmor = true
restrict_oom_score_adj = true  # Without permission to lower the OOM score, no pod would start.
cni = {{ bin_dir = "{tools}/debian/usr/lib/cni", conf_dir = "{state_directory}/cni" }}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{state_directory}/runtime-spec.json"
"""


def start_containerd(state_directory):
    addresses = {"type": "host-local", "subnet": POD_CIDR, "routes": [{"dst": SERVICE_CIDR, "gw": NODE_IP}]}
    bridge = {"type": "bridge", "bridge": "cni0", "hairpinMode": True, "ipam": addresses}
    write_json(state_directory / "cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})
    write_json(state_directory / "runtime-spec.json", _build_runtime_spec())
    (state_directory / "containerd.toml").write_text(
        _CONTAINERD_CONFIG.format(state_directory=state_directory, pause=_PAUSE_IMAGE, tools=TOOLS_DIRECTORY)
    )
    start_daemon("containerd", config=state_directory / "containerd.toml")
    wait_until_command_succeeds("containerd", "ctr", "--connect-timeout=1s", "version")

    root = create_image_root(state_directory / "image/root")
    import_image(_PAUSE_IMAGE, root, {"Entrypoint": ["/catatonit", "-P"]})
    import_image(TEST_IMAGE, root, {"Env": IMAGE_ENVIRONMENT})


def create_image_root(root):
    """Create a minimal root file system. Containers get its programs from the host's /usr, by a bind mount."""
    for directory in ("etc", "usr", "tmp"):
        (root / directory).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    for directory in ("bin", "sbin", "lib", "lib64"):
        (root / directory).symlink_to(f"usr/{directory}")
    shutil.copy(TOOLS_DIRECTORY / "bin/catatonit", root)
    return root


def _build_runtime_spec():
    spec = json.loads(run_command("ctr", "oci", "spec"))
    del spec["process"]["rlimits"]
    source_directories = [
        REPOSITORY_ROOT / directory for directory in ("api", "operator", "workers", "tests/e2e/vllm_cpu")
    ]
    for path in dict.fromkeys(["/usr", "/etc/alternatives", sys.base_prefix, sys.prefix, *source_directories]):
        spec["mounts"].append({"type": "bind", "source": path, "destination": path, "options": ["rbind", "ro"]})
    return spec


def import_image(name, root, config, command_prefix=()):
    """Import the directory `root` as a single-layer image, in the archive format of `docker save`.

    From outside the sandbox, `command_prefix` must enter its mount namespace.
    """
    directory = root.parent
    layer = run_command("tar", "--create", f"--directory={root}", ".")
    (directory / "layer.tar").write_bytes(layer)
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    architecture = run_command("dpkg", "--print-architecture").decode().strip()
    write_json(
        directory / "config.json", {"os": "linux", "architecture": architecture, "config": config, "rootfs": layers}
    )
    write_json(directory / "manifest.json", [{"RepoTags": [name], "Config": "config.json", "Layers": ["layer.tar"]}])
    archive = run_command("tar", "--create", f"--directory={directory}", "manifest.json", "config.json", "layer.tar")
    run_command(*command_prefix, "ctr", "--namespace=k8s.io", "images", "import", "-", stdin=archive)
