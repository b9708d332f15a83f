"""Build the Dockerfile's operator target, and import it into the sandbox."""

import os
import subprocess

from tests.e2e.sandbox.layout import TOOLS_DIRECTORY
from tests.utils import tiny_models

_OPERATOR_IMAGE = "localhost/grpojob-operator:built"
_BASE_IMAGE = "localhost/base:test"


def build_operator_image(directory, containerd_process):
    """Build the image in `directory`, import it, and return its name.

    The base image contains only Python. Its shell and C library come from the host's /usr, both during the build and
    in the sandbox's pods.
    """
    (directory / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    (directory / "containers.conf").write_text(
        f'[network]\nnetwork_backend = "netavark"\n[engine]\nhelper_binaries_dir = ["{directory}"]'
    )
    (directory / "netavark").symlink_to("/usr/bin/false")  # buildah requires it, but a chroot build never runs it.
    environment = os.environ | {"CONTAINERS_CONF": f"{directory}/containers.conf"}
    policy_flag = f"--signature-policy={directory}/policy.json"

    def run_buildah(*arguments):
        storage_flags = [f"--root={directory}/store", f"--runroot={directory}/run", "--storage-driver=vfs"]
        command = ["buildah", *storage_flags, *map(str, arguments)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert not result.returncode, result.stdout + result.stderr
        return result.stdout.strip()

    root_skeleton = directory / "skeleton"
    (root_skeleton / "tmp").mkdir(parents=True)
    (root_skeleton / "tmp").chmod(0o1777)
    for name in ("bin", "lib", "lib64"):
        (root_skeleton / name).symlink_to(f"usr/{name}")
    container = run_buildah("from", policy_flag, "scratch")
    for source_directory in (root_skeleton, TOOLS_DIRECTORY / "base"):
        run_buildah("add", container, source_directory, "/")
    run_buildah("config", "--env=PATH=/opt/python/bin:/usr/bin", container)
    run_buildah("commit", policy_flag, "--rm", container, _BASE_IMAGE)

    build_flags = [
        policy_flag,
        # buildah's default ulimits can exceed the hard limits of this process.
        "--ulimit=nofile=1024:1024",
        "--ulimit=nproc=4096:4096",
        "--isolation=chroot",
        "--pull=never",
        # pip uses the host's package index and certificates.
        *(f"--volume={path}:{path}:ro" for path in ("/usr", "/etc/ssl")),
        *(f"--env={name}" for name in ("PIP_CERT", "PIP_INDEX_URL") if name in os.environ),
        "--target=operator",
        f"--build-arg=OPERATOR_BASE={_BASE_IMAGE}",
        f"--tag={_OPERATOR_IMAGE}",
    ]
    run_buildah("build", *build_flags, tiny_models.REPOSITORY_ROOT)
    archive_path = directory / "image.tar"
    run_buildah("push", policy_flag, _OPERATOR_IMAGE, f"docker-archive:{archive_path}:{_OPERATOR_IMAGE}")
    address_flag = f"--address=/proc/{containerd_process.pid}/root/run/containerd/containerd.sock"
    subprocess.run(["ctr", address_flag, "--namespace=k8s.io", "images", "import", archive_path], check=True)
    return _OPERATOR_IMAGE
