import ipaddress
import json
import os
import subprocess
import sys

import pytest

from tests.e2e import jobs, network_sink
from tests.utils import tiny_models

# torch does a reverse DNS lookup of 127.0.0.1 when it opens a local connection.
LOOPBACK_PTR_QUERY = "\x011\x010\x010\x03127\x07in-addr\x04arpa"


def test_network_sink_captures_packets_and_listeners():
    program = (
        "import socket, time; server = socket.create_server(('0.0.0.0', 0)); time.sleep(1);"
        f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'hello', ('{network_sink.GATEWAY}', 9))"
    )
    report = json.loads(
        subprocess.check_output(
            [*network_sink.COMMAND_PREFIX, sys.executable, "-c", program], cwd=tiny_models.REPOSITORY_ROOT
        )
    )
    ((destination, content),) = report["packets"]
    assert (destination, content[-5:], report["listeners"]) == (network_sink.GATEWAY, "hello", ["0.0.0.0"])


@pytest.mark.parametrize("rollout", [jobs.VLLM, jobs.SGLANG], ids=["vllm", "sglang"])
def test_local_ray_run_sends_no_packets_and_listens_only_on_loopback(project, tmp_path, rollout):
    router = {"name": "letters", "type": "router", "replicas": 2, "handler": {"python": "rewards.py:letters"}}
    project.write_manifest(rollout=rollout, judgers=[router])
    minimal_environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }
    result = project.run_command(
        "run",
        "--metrics-port=9400",
        prefix=network_sink.COMMAND_PREFIX,
        cwd=tiny_models.REPOSITORY_ROOT,
        env=minimal_environment,
    )
    report = json.loads(result.stdout.splitlines()[-1])
    assert [packet for packet in report["packets"] if LOOPBACK_PTR_QUERY not in packet[1]] == []
    assert report["listeners"]
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in report["listeners"])
    assert len(project.read_records()) == 3


def test_failed_engine_start_prints_one_message_and_sends_no_packets(project, tmp_path):
    """The trainer is still starting when Ray shuts down; a later call to Ray must not start another cluster."""
    project.write_manifest(rollout=jobs.SGLANG)
    environment_without_sglang = {"PATH": "/usr/sbin:/usr/bin", "HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
    result = project.run_command(
        "run",
        expected_exit_code=2,
        prefix=network_sink.COMMAND_PREFIX,
        cwd=tiny_models.REPOSITORY_ROOT,
        env=environment_without_sglang,
    )
    (message,) = result.stderr.splitlines()
    for log in (message, (project.output_directory / "run.log").read_text()):
        assert "there is no sglang command" in log
    report = json.loads(result.stdout.splitlines()[-1])
    assert [packet for packet in report["packets"] if LOOPBACK_PTR_QUERY not in packet[1]] == []


def test_wandb_receives_steps_and_its_outage_does_not_stop_training(project):
    project.write_manifest(logging={"wandb": {"project": "test"}})
    network_isolation = {
        "prefix": ["unshare", "--net", "sh", "-c", 'ip link set lo up; exec "$@"', "network_isolation"]
    }
    project.run_command("run", env=os.environ | {"WANDB_MODE": "offline"}, **network_isolation)
    (offline_run_file,) = project.output_directory.glob("wandb/offline-run-*/*.wandb")
    assert offline_run_file.read_bytes().count(b"train/reward_mean") >= 3
    unreachable_server = {"WANDB_BASE_URL": "http://127.0.0.1:9", "WANDB_API_KEY": "0" * 40, "WANDB_INIT_TIMEOUT": "2"}
    assert (
        "step 5/5"
        in project.run_command(
            "run", "--set=trainer.steps=5", env=os.environ | unreachable_server, **network_isolation
        ).stdout
    )
