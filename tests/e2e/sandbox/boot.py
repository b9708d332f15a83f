"""Start the cluster. This module runs inside the sandbox's namespaces, until its standard input closes."""

import os
import sys
from pathlib import Path

from tests.e2e.sandbox import control_plane, isolation, node
from tests.e2e.sandbox.layout import get_namespace_ids, wait_until_command_succeeds

if __name__ == "__main__":
    if os.getppid() != 1 or not get_namespace_ids().isdisjoint(os.environ["CALLER_NAMESPACES"].split()):
        sys.exit("this module modifies mounts and the network; run it only through start_sandbox()")
    state_directory = Path(sys.argv[1])
    isolation.isolate_host(state_directory)
    control_plane.start_control_plane(state_directory / "pki")
    node.start_node(state_directory)
    wait_until_command_succeeds(
        "the default namespace", "kubectl", "get", "serviceaccount/default", "configmap/kube-root-ca.crt"
    )
    (state_directory / "ready").touch()
    sys.stdin.read()
