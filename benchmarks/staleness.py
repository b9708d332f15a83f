"""Measures episodes per second by `algorithm.maxStaleness`, with slow tools whose latency has a long tail.

Usage: python -m benchmarks.staleness

The model is small and random, so that generation is as fast relative to the tools as it is on a GPU.
"""

import asyncio
import random
import statistics
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.jobs import GRPOJOB_EXECUTABLE, TINY_MODEL_CONFIG, read_jsonl, save_random_model, write_job

STEP_COUNT = 16
PROMPTS_PER_STEP = 4
GROUP_SIZE = 4
TOOL_CALL_COUNT = 3
# The tool latency is log-normal: its 99th percentile is 5 s.
MEDIAN_TOOL_SECONDS = 0.5
TOOL_LATENCY_SIGMA = 1.0


async def run_agent(generate: Any, messages: list[Any]) -> None:
    """Alternate short completions with simulated tool calls."""
    for _ in range(TOOL_CALL_COUNT):
        messages.append(await generate(messages, stop=list("aeiou")))
        await asyncio.sleep(MEDIAN_TOOL_SECONDS * random.lognormvariate(0, TOOL_LATENCY_SIGMA))
        messages.append({"role": "user", "content": "Go on."})
    await generate(messages, stop=list("aeiou"))


def score_length(response: str) -> float:
    """Return the length of `response` as its reward."""
    return len(response)


def write_project(directory: Path) -> None:
    """Write the model, the data and the manifest into `directory`."""
    write_job(
        directory,
        ({"prompt": f"Task {index}"} for index in range(999)),
        f"{__file__}:score_length",
        model=save_random_model(directory, **TINY_MODEL_CONFIG),
        rollout={"groupSize": GROUP_SIZE, "agent": {"python": f"{__file__}:run_agent"}},
        trainer={"steps": STEP_COUNT, "promptsPerStep": PROMPTS_PER_STEP},
    )


def measure_throughput(directory: Path, max_staleness: int) -> None:
    """Run the job in `directory`, and print its scored episodes per second and its mean staleness."""
    output_directory = directory / f"staleness-{max_staleness}"
    command = [GRPOJOB_EXECUTABLE, "run", f"{directory}/job.yaml", f"--output={output_directory}"]
    subprocess.run([*command, f"--set=algorithm.maxStaleness={max_staleness}"], check=True, stdout=subprocess.DEVNULL)
    records = read_jsonl(output_directory / "metrics.jsonl")
    scored_count = sum(record["episodes"] - record["unscored"] for record in records)
    throughput = scored_count / sum(record["step_seconds"] for record in records)
    mean_staleness = statistics.fmean(record["staleness_mean"] for record in records)
    print(
        f"maxStaleness {max_staleness}: {throughput:.1f} episodes/s; mean token staleness {mean_staleness:.1f} steps",
        flush=True,
    )


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        write_project(Path(temporary_directory))
        for staleness_limit in (0, 2, 4):
            measure_throughput(Path(temporary_directory), staleness_limit)
