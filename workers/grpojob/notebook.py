"""The Python API. A job runs in a subprocess, so it shares no event loop or GPU memory with the caller."""

import itertools
import json
import keyword
import os
import re
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pickle import PickleError
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle

from grpojob.data.python_values import to_json_value, write_rows
from grpojob.errors import JobError, UserError
from grpojob.storage.journal import read_records
from grpojob.storage.layout import EVALUATIONS_FILE, METRICS_FILE, get_rollout_path
from grpojob.types import Record
from grpojob_api.constants import API_VERSION, KIND
from grpojob_api.spec.pod import deep_merge

type Function = Callable[..., Any]
Rows = Iterable[Any]
"""Mappings, or a table: a DataFrame, an Arrow table or a `datasets.Dataset`."""

_MAX_NAME_LENGTH = 60  # a judger's name has up to 63 characters, and may get a suffix
_ERROR_PREFIX = "grpojob: "
_MAX_ERROR_LINES = 21


@dataclass(frozen=True)
class Run:
    """A view of a run's output directory. Each access reads the files again, so the run may be in progress."""

    path: Path

    @property
    def metrics(self) -> list[Record]:
        """The records of metrics.jsonl, one per step."""
        return read_records(Path(self.path, METRICS_FILE))

    @property
    def evaluations(self) -> list[Record]:
        """The records of eval.jsonl, one per evaluation."""
        return read_records(Path(self.path, EVALUATIONS_FILE))

    @property
    def model(self) -> Path:
        """The directory of the exported model."""
        return Path(self.path, "model")

    def episodes(self, step: int) -> list[Record]:
        """Return the records of the rollout file of `step`, one per episode."""
        return read_records(get_rollout_path(Path(self.path), step))


def train(
    spec: Mapping[str, Any],
    output: str | Path,
    *,
    rows: Rows | None = None,
    eval_rows: Rows | None = None,
    rewards: Sequence[Function] = (),
    tools: Sequence[Function] = (),
) -> Run:
    """Run a job to completion and print its log. A second call with the same `output` directory resumes the run.

    `spec` is the `spec` section of a manifest, and the keyword arguments are merged into it. `rewards` and `tools` are
    pickled into other processes. Raise `UserError` for invalid input, and `JobError` for any other failure.
    """
    with TemporaryDirectory(prefix="grpojob-") as directory_name:
        directory = Path(directory_name)
        additions: Record = {"data": {}}
        for split, parameter_name, split_rows in (("train", "rows", rows), ("eval", "eval_rows", eval_rows)):
            if split_rows is not None:
                rows_path = directory / f"{split}.jsonl"
                write_rows(split_rows, rows_path, parameter_name)
                additions["data"][split] = {"path": str(rows_path)}

        spec = to_json_value(spec, "spec")
        declared_names = [judger.get("name") for judger in spec.get("judgers") or [] if isinstance(judger, dict)]
        additions["judgers"] = [
            {"name": name, "handler": _write_handler(function, name, directory / f"reward{index}.py")}
            for index, (name, function) in enumerate(_assign_names(rewards, declared_names).items())
        ]
        if tools:
            tool_specs = [
                _write_handler(function, name, directory / f"tool{index}.py")
                for index, (name, function) in enumerate(_assign_names(tools, []).items())
            ]
            additions["rollout"] = {"agent": {"tools": tool_specs}}

        manifest = {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "metadata": {"name": "job"},
            "spec": deep_merge(dict(spec), additions),
        }
        manifest_path = directory / "job.json"
        manifest_path.write_text(json.dumps(manifest, ensure_ascii=False), encoding="utf-8")
        _run_cli(["run", str(manifest_path), f"--output={output}", "--paths-from-here"])
    return Run(Path(output).expanduser().absolute())


def _assign_names(functions: Sequence[Function], reserved_names: Sequence[Any]) -> dict[str, Function]:
    """Return the functions by unique ASCII names: `lambda`, `lambda_2` and so on."""
    functions_by_name: dict[str, Function] = {}
    for function in functions:
        target = function.func if isinstance(function, partial) else function
        declared_name = str(getattr(target, "__name__", type(target).__name__))
        base_name = re.sub(r"\W", "_", declared_name, flags=re.ASCII).strip("_")[:_MAX_NAME_LENGTH] or "function"
        candidates = itertools.chain([base_name], (f"{base_name}_{suffix}" for suffix in itertools.count(2)))
        name = next(name for name in candidates if name not in functions_by_name and name not in reserved_names)
        functions_by_name[name] = function
    return functions_by_name


def _write_handler(function: Function, name: str, module_path: Path) -> Record:
    """Write a module that unpickles `function`, and return the handler spec that refers to it.

    cloudpickle serializes by value, because a notebook's function is in no module that another process can import.
    """
    try:
        pickled = cloudpickle.dumps(function)
    except (TypeError, ValueError, RuntimeError, PickleError) as error:
        raise UserError(f"{name} cannot be copied to another process: {error}; create that object inside it") from None
    attribute = name if name.isidentifier() and not keyword.iskeyword(name) else "anonymous"
    source = f"import pickle\n{attribute} = pickle.loads({pickled!r})\n"
    if isinstance(function, partial) or getattr(function, "__name__", None) == "<lambda>":
        source += f"{attribute}.__name__ = {name!r}\n"  # the model calls a tool by this name
    module_path.write_text(source)
    return {"python": f"{module_path}:{attribute}"}


def _run_cli(arguments: list[str]) -> None:
    """Run `grpojob` in a subprocess and forward its output. On failure, raise its error message or its last lines."""
    command = [sys.executable, "-u", "-m", "grpojob", *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    error_lines: deque[str] = deque(maxlen=_MAX_ERROR_LINES)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as process:
        try:
            for line in process.stdout or ():
                print(line, end="")
                if line.startswith(_ERROR_PREFIX):
                    error_lines.clear()
                error_lines.append(line)
        except KeyboardInterrupt:  # the subprocess received SIGINT too, and is saving a checkpoint
            print(process.communicate()[0], end="")
            raise
    if process.returncode:
        error_type = UserError if process.returncode == UserError.exit_code else JobError
        raise error_type("".join(error_lines).removeprefix(_ERROR_PREFIX).strip())
