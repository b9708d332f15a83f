"""The sandbox's paths and addresses, and helpers that run its programs."""

import json
import subprocess
from pathlib import Path

from tests.utils.processes import wait_until

REPOSITORY_ROOT = Path(__file__).parents[3]
TOOLS_DIRECTORY = REPOSITORY_ROOT / ".e2e/tools"
LOG_DIRECTORY = REPOSITORY_ROOT / ".e2e/logs"

NODE_NAME = "sandbox"
NODE_IP = "10.244.0.1"
POD_CIDR = "10.244.0.0/24"
API_SERVICE_IP = "10.96.0.1"
SERVICE_CIDR = "10.96.0.0/24"
API_SERVER_URL = f"https://{NODE_IP}:6443"
TEST_IMAGE = "localhost/grpojob:test"


def get_namespace_ids():
    """Return the identifiers of this process's Linux namespaces."""
    return {str(Path("/proc/self/ns", kind).readlink()) for kind in ("net", "mnt", "pid", "cgroup", "uts", "ipc")}


def run_command(*command, stdin=None):
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True).stdout


def start_daemon(program, *, restart_on_exit=False, **flags):
    """Start `program` in the background, with its output in `LOG_DIRECTORY`. `some_flag=1` becomes `--some-flag=1`."""
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    supervisor = ["sh", "-c", 'while :; do "$@"; done', "supervisor"] if restart_on_exit else []
    with (LOG_DIRECTORY / f"{program}.log").open("w") as log_file:
        subprocess.Popen([*supervisor, program, *arguments], stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file)


def wait_until_command_succeeds(component_name, *command):
    wait_until(component_name, lambda: subprocess.run(command, capture_output=True).returncode == 0)
    print(component_name, "is ready", flush=True)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, default=str))
    return path
