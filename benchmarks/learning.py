"""Compare the arithmetic example's evaluation reward after training with grpojob and with TRL.

Usage: python -m benchmarks.learning [SEED...]
"""

import json
import runpy
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import trl_baseline
from benchmarks.jobs import EXAMPLE_DIRECTORY, GRPOJOB_EXECUTABLE, read_jsonl
from benchmarks.workloads import WORKLOADS
from grpojob.entrypoints.manifest import load_manifest
from grpojob.notebook import Run

MANIFEST_PATH = EXAMPLE_DIRECTORY / "job.yaml"


def run_grpojob(command: str, *arguments: str) -> str:
    """Run a grpojob command on the example's manifest, and return its output."""
    return subprocess.check_output([GRPOJOB_EXECUTABLE, command, MANIFEST_PATH, *arguments], text=True)


def train_with_trl(seed: int, output_directory: Path) -> tuple[float, float]:
    """Return the trained model's reward according to `grpojob eval`, and the training time in seconds."""
    settings = load_manifest(MANIFEST_PATH).spec.trainer
    score_completion = runpy.run_path(f"{EXAMPLE_DIRECTORY}/rewards.py")["last_number"]

    def score_batch(completions: list[Any], completion_ids: list[Any], answer: list[int], **_: Any) -> list[float]:
        eos_id = trainer.processing_class.eos_token_id
        stop_reasons = ["eos" if ids[-1] == eos_id else "length" for ids in completion_ids]
        return list(map(score_completion, (messages[0]["content"] for messages in completions), answer, stop_reasons))

    rows = read_jsonl(EXAMPLE_DIRECTORY / "train.jsonl")
    trainer = trl_baseline.create_trainer(
        WORKLOADS["sums"],
        [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows],
        score_batch,
        output_directory,
        max_steps=settings.steps,
        learning_rate=settings.learning_rate,
        seed=seed,
    )
    start_time = time.monotonic()
    trainer.train()
    elapsed_seconds = time.monotonic() - start_time
    trainer.save_model(str(output_directory))
    summary = json.loads(run_grpojob("eval", f"--model={output_directory}").splitlines()[-1])
    return summary["reward_mean"], elapsed_seconds


def compare_trainers(seed: int, directory: Path) -> None:
    """Print both final rewards, and the training time after which grpojob first reached TRL's."""
    run_grpojob("run", f"--output={directory}/grpojob", f"--set=seed={seed}", "--set=evaluation.everySteps=4")
    run = Run(directory / "grpojob")
    trl_reward, trl_seconds = train_with_trl(seed, directory / "trl")

    def format_time_until(step: int) -> str:
        return f"{sum(record['step_seconds'] for record in run.metrics[:step]):.0f} s"

    matching_steps = [record["step"] for record in run.evaluations if record["reward_mean"] >= trl_reward]
    print(
        f"seed {seed}: TRL {trl_reward:.2f} in {trl_seconds:.0f} s; "
        f"grpojob {run.evaluations[-1]['reward_mean']:.2f} in {format_time_until(len(run.metrics))}; "
        f"time to TRL's reward: {format_time_until(matching_steps[0]) if matching_steps else 'never'}",
        flush=True,
    )


if __name__ == "__main__":
    for seed_text in sys.argv[1:] or "012":
        with TemporaryDirectory() as temporary_directory:
            compare_trainers(int(seed_text), Path(temporary_directory))
