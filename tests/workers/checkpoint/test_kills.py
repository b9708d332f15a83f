"""A run that is killed, or whose disk is full, resumes to the same weights."""

import os
import random
import resource
import signal
import time

import pytest

from grpojob.entrypoints.cli import app
from tests.utils import tiny_models
from tests.utils.processes import get_forkserver_context

STEP_COUNT = 60


def run_cli(arguments, max_file_bytes):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, resource.RLIM_INFINITY))
    app(arguments)


def start_job(project, *arguments, max_file_bytes=resource.RLIM_INFINITY):
    cli_arguments = project.build_command("run", *arguments)[1:]
    process = get_forkserver_context().Process(target=run_cli, args=(cli_arguments, max_file_bytes))
    process.start()
    return process


def run_job(project, *arguments, **options):
    """Run the job in a new process, and return its exit code."""
    process = start_job(project, *arguments, **options)
    process.join()
    return process.exitcode


def get_modification_time(path):
    return path.stat().st_mtime_ns if path.exists() else None


@pytest.mark.e2e
def test_twenty_kills_at_random_times_do_not_change_the_result(project):
    project.write_manifest(
        data={"eval": {"path": "train.jsonl"}},
        algorithm={"klCoef": 0.1, "maxRefills": 1},
        trainer={"steps": STEP_COUNT, "schedule": "cosine", "learningRate": 1e-4},
        evaluation={"everySteps": 3},
        checkpoint={"everySteps": 2, "keep": 1},
    )
    output_directory = project.output_directory
    reference_directory = project.directory / "reference"
    assert run_job(project, "--output", reference_directory) == 0
    step_seconds = min(line["step_seconds"] for line in tiny_models.read_jsonl(reference_directory / "metrics.jsonl"))
    generator = random.Random(0)
    metrics_path = output_directory / "metrics.jsonl"
    for kill_index in range(20):
        previous_time = get_modification_time(metrics_path)
        process = start_job(project)
        while (
            get_modification_time(metrics_path) == previous_time or metrics_path.read_text().count("\n") <= kill_index
        ):
            time.sleep(0.002)
        if kill_index % 4:
            time.sleep(generator.uniform(0, 4) * step_seconds)
        else:
            while not list(output_directory.glob(".writer-*/*step-??????")):  # until a checkpoint is being staged
                time.sleep(0.0005)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    assert run_job(project) == 0

    for name in ("model/model.safetensors", "eval.jsonl", f"rollouts/step-{STEP_COUNT:06d}.jsonl"):
        assert (output_directory / name).read_bytes() == (reference_directory / name).read_bytes()
    assert [line["step"] for line in project.read_records()] == list(range(1, STEP_COUNT + 1))
    assert [path.name for path in (output_directory / "checkpoints").iterdir()] == [f"step-{STEP_COUNT:06d}"]


@pytest.mark.parametrize("max_file_bytes", [2_500, 400_000], ids=["records", "checkpoint"])
def test_failed_write_keeps_the_only_checkpoint_and_the_run_resumes(project, max_file_bytes):
    project.write_manifest(trainer={"steps": 4}, checkpoint={"everySteps": 2, "keep": 1})
    reference_directory = project.directory / "reference"
    assert run_job(project, "--output", reference_directory) == 0
    assert run_job(project, "--set=trainer.steps=2") == 0
    assert run_job(project, max_file_bytes=max_file_bytes) == 1
    assert [path.name for path in (project.output_directory / "checkpoints").iterdir()] == ["step-000002"]
    assert run_job(project) == 0
    assert [line["step"] for line in project.read_records()] == [1, 2, 3, 4]
    weights_name = "model/model.safetensors"
    assert (project.output_directory / weights_name).read_bytes() == (reference_directory / weights_name).read_bytes()
