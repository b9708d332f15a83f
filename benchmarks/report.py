"""Measure `grpojob report` on 1,000 steps and a million episodes.

Usage: python -m benchmarks.report
"""

import json
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.utils import tiny_models

STEP_COUNT = 1000
EPISODES_PER_STEP = 1000
GROUP_SIZE = 8


def write_large_run(directory: Path) -> Path:
    """Train a tiny job, replicate its first step and episode to the full size, and return the output directory."""
    project = tiny_models.Project(directory / "project", tiny_models.save_model(directory / "model"))
    project.run_command("run")
    step_record = project.read_records()[0] | {"episodes": EPISODES_PER_STEP}
    episode_record = project.read_records("rollouts/step-000001.jsonl")[0]
    steps = range(1, STEP_COUNT + 1)
    tiny_models.write_jsonl(
        project.output_directory / "metrics.jsonl", [step_record | {"step": step} for step in steps]
    )
    episode_lines = []
    for index in range(EPISODES_PER_STEP):
        messages = [episode_record["messages"][0], {"role": "assistant", "content": f"{index} and so " * 100}]
        episode_lines.append(json.dumps(episode_record | {"group": index // GROUP_SIZE, "messages": messages}) + "\n")
    for step in steps:
        (project.output_directory / f"rollouts/step-{step:06d}.jsonl").write_text("".join(episode_lines))
    return project.output_directory


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        output_directory = write_large_run(Path(temporary_directory))
        start_time = time.monotonic()
        subprocess.run([tiny_models.GRPOJOB_EXECUTABLE, "report", output_directory], check=True)
        elapsed_seconds = time.monotonic() - start_time
        print(f"{elapsed_seconds:.1f} s, {(output_directory / 'report.html').stat().st_size / 1e6:.1f} MB")
