"""Measures the duration of a step whose engine and model take no time.

Usage: python -m benchmarks.driver_overhead [EPISODE_COUNT...]

Everything else is real: Ray actors, stop conditions, detokenization, a reward function, prefix trees, files and
metrics.
"""

import asyncio
import itertools
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks.jobs import TINY_MODEL_CONFIG, format_mean_and_range, read_jsonl, save_random_model, write_job
from benchmarks.workloads import GROUP_SIZE
from benchmarks.zero_cost_runtime import ZeroCostRolloutWorker, ZeroCostTrainerWorker
from grpojob.distributed.ray_utils import ResourceRequest
from grpojob.driver.job import run_job
from grpojob.entrypoints.manifest import load_manifest
from grpojob.observability.console import ConsoleReporter
from grpojob.observability.server import JobMonitor
from grpojob.planning.placement import create_placement

STEP_COUNT = 4
COMPLETION_TOKENS = 2000


def measure_step_time(episode_count: int, directory: Path) -> None:
    """Run a job in `directory` with `episode_count` episodes per step, and print the time between steps."""
    (directory / "reward.py").write_text("def score_length(response): return len(response)")
    manifest_path = write_job(
        directory,
        ({"prompt": f"What is {index} squared?"} for index in range(episode_count)),
        f"{directory}/reward.py:score_length",
        model=save_random_model(directory, **TINY_MODEL_CONFIG),
        rollout={"engine": "vllm", "groupSize": GROUP_SIZE, "sampling": {"maxNewTokens": COMPLETION_TOKENS}},
        trainer={"steps": STEP_COUNT, "promptsPerStep": episode_count // GROUP_SIZE, "microBatchTokens": 16384},
    )
    job = load_manifest(manifest_path)
    placement = create_placement(job.spec, trainers=[ResourceRequest("trainer")], rollouts=[ResourceRequest("rollout")])
    end_times: list[float] = []
    with (
        patch("grpojob.rollout.worker.RolloutWorker", ZeroCostRolloutWorker),
        patch("grpojob.driver.runtime.get_trainer_worker_class", lambda _: ZeroCostTrainerWorker),
        patch.object(ConsoleReporter, "report_step", lambda *_: end_times.append(time.monotonic())),
    ):
        asyncio.run(run_job(job.spec, placement, directory / "out", JobMonitor(job)))
    last_record = read_jsonl(directory / "out/metrics.jsonl")[-1]
    assert last_record["completion_tokens"] == episode_count * COMPLETION_TOKENS
    step_seconds = format_mean_and_range([end - start for start, end in itertools.pairwise(end_times)])
    print(f"{episode_count} episodes: {step_seconds} s per step; last step: {last_record['phase_seconds']}", flush=True)


if __name__ == "__main__":
    for argument in sys.argv[1:] or ["816", "8192"]:
        with TemporaryDirectory() as temporary_directory:
            measure_step_time(int(argument), Path(temporary_directory))
