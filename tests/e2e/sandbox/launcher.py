"""Create the sandbox's namespaces and cgroups, and run `boot` in them."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.e2e.cluster import Cluster
from tests.e2e.sandbox.layout import LOG_DIRECTORY, REPOSITORY_ROOT, TEST_IMAGE, TOOLS_DIRECTORY, get_namespace_ids
from tests.utils.processes import wait_until


@contextmanager
def start_sandbox():
    """Start a cluster and yield its `Cluster` client. On exit, all of its processes and files are removed."""
    if os.geteuid():
        raise RuntimeError("the test cluster needs root; or use your own cluster, as docs/development.md describes")
    shutil.rmtree(LOG_DIRECTORY, ignore_errors=True)
    LOG_DIRECTORY.mkdir(parents=True)
    with ExitStack() as cleanup:
        state_directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="grpojob-cluster-")))
        cgroups = [
            cleanup.enter_context(_create_child_cgroup(parent, state_directory.name))
            for parent in _get_current_cgroups()
        ]
        unshare_flags = [
            "--net",
            "--mount",
            "--pid",
            "--cgroup",
            "--uts",
            "--ipc",
            "--mount-proc",
            "--propagation=private",
        ]
        boot_command = [sys.executable, "-m", "tests.e2e.sandbox.boot", state_directory]
        # When its stdin closes, pid 1 exits and the kernel kills the cluster, even if this process was killed.
        init_process = subprocess.Popen(
            ["unshare", *unshare_flags, "--fork", "--kill-child", "catatonit", "--", *boot_command],
            cwd=REPOSITORY_ROOT,
            env={
                "PATH": f"{TOOLS_DIRECTORY}/bin:/usr/sbin:/usr/bin",
                "HOME": state_directory,
                "KUBECONFIG": state_directory / "pki/admin.conf",
                "CALLER_NAMESPACES": " ".join(get_namespace_ids()),
            },
            stdin=subprocess.PIPE,
            stdout=cleanup.enter_context((LOG_DIRECTORY / "boot.log").open("w")),
            stderr=subprocess.STDOUT,
            preexec_fn=lambda: [(cgroup / "cgroup.procs").write_text("0") for cgroup in cgroups],
            start_new_session=True,
        )
        cleanup.enter_context(init_process)
        wait_until(
            "the cluster",
            lambda: (state_directory / "ready").exists() or init_process.poll() is not None,
            timeout_seconds=300,
        )
        if init_process.poll() is not None:
            raise RuntimeError(
                f"the cluster did not start; see {LOG_DIRECTORY}\n{(LOG_DIRECTORY / 'boot.log').read_text()}"
            )
        yield Cluster(
            kubeconfig=state_directory / "pki/admin.conf",
            operator_image=TEST_IMAGE,
            worker_image=TEST_IMAGE,
            command_prefix=["nsenter", f"--net=/proc/{init_process.pid}/ns/net"],
            sandbox_pid=init_process.pid,
        )


def _get_current_cgroups():
    entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    directories = [
        Path("/sys/fs/cgroup", hierarchy.removeprefix("name="), path[1:]) for _, hierarchy, path in entries if hierarchy
    ]
    if not directories:
        raise RuntimeError("the test cluster needs cgroup v1; or use your own, as docs/development.md describes")
    return directories


@contextmanager
def _create_child_cgroup(parent, name):
    """Yield a new cgroup under `parent`. The kubelet sees it as the root, and the caller's limits still apply."""
    cgroup = parent / name
    cgroup.mkdir()
    for setting in ("cpuset.cpus", "cpuset.mems"):
        if (parent / setting).exists():
            (cgroup / setting).write_text((parent / setting).read_text())
    try:
        yield cgroup
    finally:
        remove_command = ["find", cgroup, "-depth", "-type", "d", "-delete"]
        wait_until(f"{cgroup} to empty", lambda: subprocess.run(remove_command, capture_output=True).returncode == 0)
