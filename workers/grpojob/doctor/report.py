"""Run the doctor's checks, and print their results as Markdown tables."""

import platform
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from importlib import metadata

import psutil
import torch

from grpojob.doctor.checks import CheckStatus, check_trainer, check_weight_update
from grpojob.errors import UserError
from grpojob.platforms.registry import get_platform
from grpojob.rollout.engines.registry import ENGINE_NAMES
from grpojob.utils.redaction import sanitize_text

_PACKAGES = ("grpojob", "torch", "triton", "transformers", "peft", "ray", "vllm")


def run_doctor(engine: str | None) -> bool:
    """Print the tables to standard output, after all progress and engine logs. Return whether no check failed."""
    if engine is not None and engine not in ENGINE_NAMES:
        raise UserError(f"--engine is {engine!r}; expected one of {', '.join(ENGINE_NAMES)}")
    with redirect_stdout(sys.stderr):
        print("checking the fast paths and the gradient", flush=True)
        results = list(check_trainer())
        print("checking a weight update\n", flush=True)
        results.append(check_weight_update(engine))
    _print_table(("component", "version"), _collect_environment())
    print()
    _print_table(("check", "status", "detail"), results)
    return all(result.status is not CheckStatus.FAILED for result in results)


def _collect_environment() -> Iterator[tuple[str, str]]:
    """Yield software versions and hardware. Users share the table, so it has no host name, user name or path."""
    for package in _PACKAGES:
        yield (
            package,
            next((distribution.version for distribution in metadata.distributions(name=package)), "not installed"),
        )
    yield "sglang command", "on the PATH" if shutil.which("sglang") else "not on the PATH"  # it has its own environment
    yield "Python", platform.python_version()
    yield "system", platform.platform()
    memory = f"{psutil.virtual_memory().total / 2**30:.0f} GiB"
    yield "CPU", f"{psutil.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}, {memory}"
    yield from get_platform().describe_gpus()


def _print_table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        _print_row(row)


def _print_row(cells: Iterable[str]) -> None:
    """Pad all cells but the last, so that the table is also legible in a terminal."""
    texts = [" ".join(sanitize_text(cell).split()).replace("|", r"\|") for cell in cells]
    padded = [text.ljust(width) for text, width in zip(texts, (15, 7, 0), strict=False)]
    print(f"| {' | '.join(padded)} |")
