"""Measure the seconds per step of grpojob and of TRL, alternately.

Usage: make bench ARGS="--steps 2 sums"
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import workloads
from benchmarks.jobs import GRPOJOB_EXECUTABLE, format_mean_and_range, read_jsonl, record_step_end_times, write_job
from benchmarks.workloads import WORKLOADS

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "THP_MEM_ALLOC_ENABLE": "1",  # grpojob's default, which speeds up TRL too
    "TRL_EXPERIMENTAL_SILENCE": "1",
}


def build_grpojob_command(workload_name: str, step_count: int, output_directory: Path) -> list[str]:
    """Write the workload's manifest next to `output_directory`, and return the command that runs it."""
    workload = WORKLOADS[workload_name]
    agent = {"agent": {"python": f"{workloads.__file__}:run_agent"}} if workload.turn_count > 1 else {}
    manifest_path = write_job(
        output_directory.parent,
        workloads.build_rows(workload_name),
        f"{workloads.__file__}:score_randomly",
        rollout={"groupSize": workloads.GROUP_SIZE, "sampling": {"maxNewTokens": workload.max_new_tokens}} | agent,
        trainer={"steps": step_count, "promptsPerStep": workload.prompt_count, "learningRate": workloads.LEARNING_RATE},
    )
    return [GRPOJOB_EXECUTABLE, "run", str(manifest_path), f"--output={output_directory}"]


def build_trl_command(workload_name: str, step_count: int, output_directory: Path, batch_size: int) -> list[str]:
    """Return the command that trains the workload with TRL."""
    arguments = (workload_name, step_count, batch_size, output_directory)
    return [sys.executable, "-m", "benchmarks.trl_baseline", *map(str, arguments)]


def measure_step_seconds(workload_name: str, step_count: int, trl_batch_size: int | None = None) -> float:
    """Print a table row for grpojob, or for TRL if `trl_batch_size` is set, and return the mean step time.

    One more step runs first as a warm-up, and is not counted.
    """
    trainer_name = f"TRL, batch size {trl_batch_size}" if trl_batch_size else "grpojob"
    with TemporaryDirectory() as directory:
        output_directory = Path(directory, "out")
        output_directory.mkdir()
        if trl_batch_size:
            command = build_trl_command(workload_name, step_count + 1, output_directory, trl_batch_size)
        else:
            command = build_grpojob_command(workload_name, step_count + 1, output_directory)
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | ENVIRONMENT)
        step_seconds = [end - start for start, end in itertools.pairwise(record_step_end_times(process))]
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, f"{trainer_name} failed with wait status {status}"
        _, *records = read_jsonl(output_directory / "metrics.jsonl")
    cells = [
        workload_name,
        trainer_name,
        format_mean_and_range(step_seconds),
        f"{statistics.fmean(record['phase_seconds']['rollout'] for record in records):.1f}",
        f"{statistics.fmean(record['phase_seconds']['train'] for record in records):.1f}",
        f"{statistics.fmean(record['completion_tokens'] for record in records):.0f}",
        f"{usage.ru_maxrss * 1024 / 1e9:.1f}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return statistics.fmean(step_seconds)


def main() -> None:
    """Print the table, and grpojob's speedup over TRL's fastest batch size for each workload."""
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS], help=", ".join(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--trl-batches", type=int, nargs="*", help="batch sizes to try; an empty list skips TRL")
    arguments = parser.parse_args()
    print("| workload | | s/step | rollout | training | tokens | peak GB |")
    for name in arguments.workloads:
        grpojob_seconds = measure_step_seconds(name, arguments.steps)
        batch_sizes = [WORKLOADS[name].trl_batch_size] if arguments.trl_batches is None else arguments.trl_batches
        if batch_sizes:
            trl_seconds = min(measure_step_seconds(name, arguments.steps, size) for size in batch_sizes)
            print(f"{name}: {trl_seconds / grpojob_seconds:.1f}x", flush=True)


if __name__ == "__main__":
    main()
