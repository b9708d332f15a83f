"""Prevent the kubelet and containerd from modifying the host."""

import socket
from pathlib import Path

from tests.e2e.sandbox.layout import NODE_IP, NODE_NAME, SERVICE_CIDR, run_command

# The kubelet requires these host-wide values. Regular files shadow them, so the host's settings do not change.
_KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def isolate_host(state_directory):
    socket.sethostname(NODE_NAME)
    _mount_private_directories(state_directory)
    _protect_kernel(state_directory)
    # Volume mounts must propagate to pods. unshare has already disabled propagation to the host.
    run_command("mount", "--make-rshared", "/")
    _create_bridge()


def _mount_private_directories(state_directory):
    run_command("mount", "--no-mtab", "--types=tmpfs", "--options=mode=755", "tmpfs", "/run")
    for path in ("var/lib", "var/log"):
        (state_directory / path).mkdir(parents=True)
        run_command("mount", "--bind", state_directory / path, f"/{path}")
    run_command("mount", "--bind", "/dev/null", "/dev/kmsg")
    _shadow_file(state_directory, "/etc/resolv.conf", f"nameserver {NODE_IP}")


def _protect_kernel(state_directory):
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    run_command("mount", "--types=sysfs", "--read-only", "sysfs", "/sys")
    run_command("mount", "--types=tmpfs", "--options=mode=755", "tmpfs", "/sys/fs/cgroup")
    for _, directory, kind, options, *_ in mounts:
        if kind == "cgroup":  # A new mount of a hierarchy has the sandbox's cgroup as its root.
            run_command("mount", "--mkdir", "--types=cgroup", f"--options={options}", "cgroup", directory)
    for path in ("/proc/sys", "/proc/sys/net"):  # net/ is namespaced, so it stays writable.
        run_command("mount", "--bind", path, path)
    run_command("mount", "--options=remount,bind,ro", "/proc/sys")
    for name, value in _KUBELET_SYSCTLS.items():
        _shadow_file(state_directory, f"/proc/sys/{name}", value)


def _create_bridge():
    for command in (
        "link set lo up",
        # Without a fixed MAC address, the bridge's address changes when pods are added or removed.
        "link add cni0 address 02:00:00:00:00:01 up type bridge",
        f"address add {NODE_IP}/24 dev cni0",
        f"route add {SERVICE_CIDR} dev cni0",
    ):
        run_command("ip", *command.split())
    for setting in ("ipv4/ip_forward", "bridge/bridge-nf-call-iptables"):
        Path("/proc/sys/net", setting).write_text("1")


def _shadow_file(state_directory, path, content):
    """Bind-mount a read-only file with `content` over `path`."""
    replacement_path = state_directory / f"shadow-{Path(path).name}"
    replacement_path.write_text(f"{content}\n")
    run_command("mount", "--bind", "--read-only", replacement_path, path)
