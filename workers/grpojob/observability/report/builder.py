"""Builds report.html. Its data and scripts are inlined, so it works offline."""

import logging
import math
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

import orjson

from grpojob.errors import UserError, get_first_line
from grpojob.observability.report.findings import generate_findings, is_evaluation_reliable
from grpojob.observability.report.reader import EvaluationRecord, RunReader, StepRecord, compute_wall_time_by_phase
from grpojob.observability.report.sample import sample_groups
from grpojob.storage.layout import RUN_FILE, is_run_directory
from grpojob.storage.local import translate_write_errors
from grpojob.types import Record

log = logging.getLogger(__name__)
_REPORT_FILE = "report.html"
_MAX_POINT_COUNT = 1000
_SCRIPTS = ("page.js", "episodes.js", "charts.js")


def write_report(run_directory: Path) -> Path:
    """Atomically write report.html and return its path. The run may be in progress, as its files are only read."""
    if not is_run_directory(run_directory):
        raise UserError(f"{run_directory} is not a run directory: it has no {RUN_FILE}")
    page = _render_page(_build_page_data(run_directory))
    staging_path = run_directory / f".report-{secrets.token_hex(4)}"
    try:
        with translate_write_errors(run_directory):
            staging_path.write_bytes(page)
            return staging_path.replace(run_directory / _REPORT_FILE)
    finally:
        staging_path.unlink(missing_ok=True)


@contextmanager
def write_report_on_exit(run_directory: Path) -> Iterator[None]:
    """Write the report after the block, even if it raises. A failure to do so is logged, and masks no error."""
    try:
        yield
    finally:
        _try_write_report(run_directory)


def refresh_report(run_directory: Path) -> None:
    """Rewrite an earlier attempt's report, which after a kill would otherwise state that the run had ended."""
    if (run_directory / _REPORT_FILE).exists():
        _try_write_report(run_directory)


def _try_write_report(run_directory: Path) -> None:
    try:
        write_report(run_directory)
    except Exception as error:
        log.warning("cannot write %s: %s", _REPORT_FILE, get_first_line(error))


def _render_page(page_data: Record) -> bytes:
    package_files = files(__package__)
    script_files = [files("plotly") / "package_data/plotly.min.js", *(package_files / name for name in _SCRIPTS)]
    # Escaping `<` prevents model output from closing the script element.
    payload = orjson.dumps(page_data).replace(b"<", b"\\u003c")
    return b"".join(
        [
            (package_files / "page.html").read_bytes(),
            b'<script id="data" type="application/json">%b</script>' % payload,
            *(b"<script>%b</script>" % file.read_bytes() for file in script_files),
        ]
    )


def _build_page_data(run_directory: Path) -> Record:
    run = RunReader(run_directory)
    groups = sample_groups(run)  # before the findings, which list the invalid lines of the files that this reads
    stride = math.ceil(len(run.steps) / _MAX_POINT_COUNT) or 1
    return {
        "name": run_directory.absolute().name,
        "findings": [finding._asdict() for finding in generate_findings(run)],
        "steps": [_build_step_point(record) for record in run.steps[::-stride][::-1]],
        "evaluations": [_build_evaluation_point(record) for record in run.get_comparable_evaluations()],
        "wall_time": compute_wall_time_by_phase(run.attempts),
        "episodes": sum(record["episodes"] for record in run.steps),
        "groups": groups,
    }


def _build_step_point(record: StepRecord) -> Record:
    return {
        "step": record["step"],
        "reward_mean": record["reward_mean"],
        "scores": {name: summary["means"].get("score") for name, summary in record["judgers"].items()},
        "stop_reasons": record["stop_reasons"],
        "phase_seconds": record["phase_seconds"],
        "no_signal_fraction": record["no_signal_fraction"],
        "length": record["completion_tokens"] / record["episodes"],
        "entropy": record["entropy"],
        "grad_norm": record["grad_norm"],
    }


def _build_evaluation_point(record: EvaluationRecord) -> Record:
    return {"step": record["step"], "reward_mean": record["reward_mean"], "reliable": is_evaluation_reliable(record)}
