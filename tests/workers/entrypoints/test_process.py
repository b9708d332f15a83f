"""`grpojob run` as a real process: signals, a terminal, the metrics port and Ray."""

import os
import pty
import signal
import subprocess
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from grpojob.utils.concurrency import start_daemon_thread
from grpojob_api.enums import Component, StopReason
from tests.utils.processes import find_free_ports, is_alive, wait_until

UNBOUNDED_TRAINER = {"steps": 1_000_000}


@contextmanager
def start_run(project, *arguments, steps=2, stdout=subprocess.DEVNULL):
    """Yield the process once it has recorded `steps` steps. On exit, kill it and assert that its children exit."""
    command = project.build_command("run", *arguments)
    metrics = project.output_directory / "metrics.jsonl"
    with psutil.Popen(command, stdout=stdout, stderr=subprocess.PIPE, start_new_session=True) as process:
        try:
            wait_until(
                "steps", lambda: process.poll() or (metrics.exists() and metrics.read_text().count("\n") >= steps)
            )
            children = process.children(recursive=True)
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    wait_until("the child processes to exit", lambda: not any(map(is_alive, children)), timeout_seconds=30)


def assert_signal_saves_checkpoint(project, process, signal_number):
    """Signal the process group, and assert that the run checkpoints its last finished step."""
    os.killpg(process.pid, signal_number)
    stderr = process.communicate()[1].decode()
    assert (process.returncode, stderr) == (
        128 + signal_number,
        f"grpojob: stopped by {signal_number.name}; run it again to resume\n",
    )
    (checkpoint,) = (project.output_directory / "checkpoints").iterdir()
    assert checkpoint.name == f"step-{project.read_records()[-1]['step']:06d}"


def test_terminal_shows_progress_bar_and_sigint_checkpoints_last_step(project, monkeypatch):
    project.write_manifest(trainer=UNBOUNDED_TRAINER, checkpoint={"everySteps": 1_000_000})
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    master_fd, terminal_fd = pty.openpty()
    output = start_daemon_thread(read_terminal, master_fd)
    with start_run(project, stdout=terminal_fd) as process:
        os.close(terminal_fd)
        assert_signal_saves_checkpoint(project, process, signal.SIGINT)
    assert not any(record["unscored"] for record in project.read_records())
    assert all(text in output.result(30) for text in ("━", "step 2/1000000  reward", "length", "left"))


def read_terminal(master_fd):
    output = b""
    with suppress(OSError):  # the process has closed the terminal
        while chunk := os.read(master_fd, 4096):
            output += chunk
    os.close(master_fd)
    return output.decode()


def test_killed_run_resumes_and_records_each_step_once(project, grpojob):
    project.write_manifest(trainer=UNBOUNDED_TRAINER, checkpoint={"everySteps": 3})
    grpojob("run", "--set=trainer.steps=1")
    with start_run(project, steps=5) as process:
        process.kill()
    assert "The run has not ended" in (project.output_directory / "report.html").read_text()
    steps = len(list(project.output_directory.glob("rollouts/step-*"))) + 2
    assert "resuming after step" in grpojob("run", f"--set=trainer.steps={steps}").stdout
    assert [record["step"] for record in project.read_records()] == list(range(1, steps + 1))


@pytest.mark.e2e
def test_job_on_ray_serves_all_series_and_checkpoints_on_sigterm(project):
    (project.directory / "slow.py").write_text(
        "import os, time\nos.system('setsid sleep 99 & echo $! >> daemons')\n"
        "def slow(label):\n    time.sleep(99 * (label == 1))\n    return 0"
    )
    slow_judger = {
        "name": "slow",
        "type": "router",
        "replicas": 2,
        "handler": {"python": "slow.py:slow"},
        "timeoutSeconds": 0.5,
    }
    trainer = UNBOUNDED_TRAINER | {"promptsPerStep": 7, "cpuOffload": True}  # which puts the trainer in an actor
    project.write_manifest(
        trainer=trainer, checkpoint={"everySteps": 1_000_000}, rollout={"groupSize": 2}, judgers=[slow_judger]
    )
    (port,) = find_free_ports(1)
    with start_run(project, f"--metrics-port={port}") as process:
        exposition = urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        assert_signal_saves_checkpoint(project, process, signal.SIGTERM)
    daemon_pids = [int(pid) for pid in (project.directory / "daemons").read_text().split()]
    wait_until("the daemons to exit", lambda: not any(map(psutil.pid_exists, daemon_pids)), timeout_seconds=10)
    samples = [sample for family in text_string_to_metric_families(exposition) for sample in family.samples]
    assert {sample.labels["grpojob"] for sample in samples} == {"tiny"}

    def get_values_by_label(name, label):
        return {sample.labels[label]: sample.value for sample in samples if sample.name == f"grpojob_{name}"}

    timeouts = get_values_by_label("timeouts_total", "component")
    outcomes = get_values_by_label("judgements_total", "outcome")
    assert timeouts.keys() == set(Component)
    assert get_values_by_label("episodes_total", "stop_reason").keys() == set(StopReason)
    assert min(timeouts["judger"], outcomes["timeout"]) >= 2 and outcomes["ok"] >= 12
    assert get_values_by_label("step", "grpojob")["tiny"] >= 1
    assert get_values_by_label("reward_mean", "split") == {"train": 0}
    assert get_values_by_label("phase_seconds", "phase").keys() == {"rollout", "train", "weight_sync"}
    assert {record["unscored"] for record in project.read_records()} == {2}


@pytest.mark.gpu
def test_colocated_vllm_matches_trainer_logprobs(project):
    pytest.importorskip("vllm")
    project.write_manifest(rollout={"colocate": True})
    assert "with the vllm engine" in project.run_command("run").stdout
    assert all(record["logprob_mismatch_mean"] < 0.1 for record in project.read_records())
