"""Measure the latency of commands and checkpoints, at a usual size and at ten times that size.

Usage: python -m benchmarks.command_latency
"""

import asyncio
import json
import subprocess
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.jobs import (
    EXAMPLE_DIRECTORY,
    EXAMPLE_REWARD,
    GRPOJOB_EXECUTABLE,
    LAYER_COUNTS,
    measure_latency,
    read_jsonl,
    record_step_end_times,
    save_random_model,
    write_job,
)
from grpojob.agent.episode_runner import EpisodeRunner
from grpojob.checkpoint.metadata import write_metadata
from grpojob.driver.job import start_collector
from grpojob.driver.runtime import JobRuntime
from grpojob.entrypoints.manifest import load_manifest
from grpojob.planning.placement import Placement
from grpojob.types import Trajectory
from grpojob_api.enums import Split

SHORT_ROLLOUT = {"sampling": {"maxNewTokens": 16}}


def measure_command(name: str, *arguments: object, repeat_count: int = 3) -> None:
    """Print the duration of a grpojob command."""
    run = partial(subprocess.run, [GRPOJOB_EXECUTABLE, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    asyncio.run(measure_latency(name, lambda: asyncio.to_thread(run), repeat_count))


def measure_job_commands(directory: Path, scale: int) -> None:
    """Print the durations of `validate`, `eval` and the first step of `run`, with row counts times `scale`."""
    sums = [{"prompt": f"What is {a} + {b}?", "answer": a + b} for a in range(10, 113) for b in range(100)]
    train_rows = sums[: 1024 * scale]
    eval_rows = sums[: 128 * scale]
    (directory / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in eval_rows))
    manifest_path = write_job(
        directory,
        train_rows,
        EXAMPLE_REWARD,
        rollout=SHORT_ROLLOUT,
        trainer={"steps": 1, "promptsPerStep": 4},
        data={"eval": {"path": "test.jsonl"}},
    )
    measure_command(f"validate, {len(train_rows)} rows", "validate", manifest_path)
    measure_command(f"eval, {len(eval_rows)} rows", "eval", manifest_path, repeat_count=1)
    command = [GRPOJOB_EXECUTABLE, "run", str(manifest_path), f"--output={directory}/out", "--set=data.eval=null"]
    start_time = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        elapsed_seconds = record_step_end_times(process)[0] - start_time
    print(f"run, to the end of its first step, {len(train_rows)} rows: {elapsed_seconds:.3g} s")


async def measure_checkpoints(directory: Path, model_size: str) -> None:
    """Print the durations of saving and restoring the weights and optimizer state of a random model."""
    model = save_random_model(directory, num_hidden_layers=LAYER_COUNTS[model_size])
    rows = read_jsonl(EXAMPLE_DIRECTORY / "test.jsonl")
    spec = load_manifest(write_job(directory, rows, EXAMPLE_REWARD, model=model, rollout=SHORT_ROLLOUT)).spec
    async with JobRuntime(spec, Placement()) as runtime:
        prompt_loader = await runtime.create_prompt_loader()
        await start_collector(prompt_loader, runtime)
        runner = EpisodeRunner(prompt_loader, runtime.rollout, None)
        episode = await runner.run_episode(prompt_loader.first_prompt, Split.TRAIN, 0)
        await runtime.trainer.step([Trajectory(episode.segments, 1)])  # creates the optimizer state
        await measure_latency(f"saving {model_size}", partial(runtime.trainer.save_checkpoint, directory))
        write_metadata(directory, {"step": 1, "ranks": 1})
        await measure_latency(f"restoring {model_size}", partial(runtime.trainer.load_checkpoint, directory))


if __name__ == "__main__":
    measure_command("--help", "--help")
    for size_scale, size_name in zip((1, 10), LAYER_COUNTS, strict=True):
        with TemporaryDirectory() as temporary_directory:
            measure_job_commands(Path(temporary_directory), size_scale)
            asyncio.run(measure_checkpoints(Path(temporary_directory), size_name))
