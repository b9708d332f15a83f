"""Helpers that write benchmark jobs and summarize their timings."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE_DIRECTORY = Path(__file__).parents[1] / "examples/arithmetic"
EXAMPLE_REWARD = f"{EXAMPLE_DIRECTORY}/rewards.py:last_number"
GRPOJOB_EXECUTABLE = f"{sys.prefix}/bin/grpojob"
TINY_MODEL_CONFIG = {"num_hidden_layers": 2, "hidden_size": 72, "intermediate_size": 128}
LAYER_COUNTS = {"35M": 2, "354M": 92}
"""The layer count that gives a model of `MODEL`'s width each parameter count."""

# The jobs' rewards and agents import this package.
os.environ["PYTHONPATH"] = str(EXAMPLE_DIRECTORY.parents[1])


def write_job(directory: Path, rows: Iterable[dict[str, Any]], reward: str, **spec: Any) -> Path:
    """Write `rows` and a manifest that trains on them in order, and return the manifest's path."""
    rows_path = directory / "rows.jsonl"
    rows_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    spec["data"] = {"train": {"path": str(rows_path)}, "shuffle": False} | spec.get("data", {})
    spec = {"model": {"name": MODEL}, "judgers": [{"name": "any", "handler": {"python": reward}}]} | spec
    job = {"apiVersion": "grpojob.dev/v1alpha1", "kind": "GRPOJob", "metadata": {"name": "bench"}, "spec": spec}
    manifest_path = directory / "job.yaml"
    manifest_path.write_text(json.dumps(job))
    return manifest_path


def save_random_model(directory: Path, **config_overrides: Any) -> dict[str, str]:
    """Save a random model with `MODEL`'s architecture and tokenizer, and return its `spec.model` section."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    model_directory = directory / "model"
    config = AutoConfig.from_pretrained(MODEL, **config_overrides)
    AutoModelForCausalLM.from_config(config).save_pretrained(model_directory)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(model_directory)
    return {"name": str(model_directory)}


def record_step_end_times(process: subprocess.Popen[str]) -> list[float]:
    """Return the time at which `process` printed each step's line.

    The interval between two lines covers a whole step, independently of the timings that a trainer reports.
    """
    return [time.monotonic() for line in process.stdout or () if re.search(r"\bstep \d+/", line)]


async def measure_latency(name: str, call: Callable[[], Awaitable[object]], repeat_count: int = 3) -> None:
    """Await `call` repeatedly, and print the mean and range of its duration."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.monotonic()
        await call()
        durations.append(time.monotonic() - start_time)
    print(f"{name}: {format_mean_and_range(durations)} s", flush=True)


def read_jsonl(path: Path) -> list[Any]:
    """Return the records of a JSON Lines file."""
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def format_mean_and_range(values: list[float]) -> str:
    """Format `values` as `mean (minimum to maximum)`."""
    return f"{statistics.fmean(values):.3g} ({min(values):.3g} to {max(values):.3g})"
