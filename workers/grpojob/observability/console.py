"""Log output: one line per step, a progress bar on a terminal, and a copy of the log in the run directory."""

import logging
import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from logging.handlers import WatchedFileHandler
from pathlib import Path
from typing import IO, Any, Self, override

from rich import get_console
from rich.highlighter import NullHighlighter
from rich.logging import RichHandler
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from grpojob.errors import JobError
from grpojob.types import Record
from grpojob.utils.redaction import sanitize_text

log = logging.getLogger(__name__)
_ETA_WINDOW_SIZE = 20


class _SanitizingFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        return sanitize_text(super().format(record))


_TIMESTAMP_FORMATTER = _SanitizingFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S")


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Append the package's log, and any error that the block raises, to `path`, which outlives a pod's log."""
    handler = WatchedFileHandler(path, encoding="utf-8", errors="replace")  # the user may replace or delete the file
    handler.setFormatter(_TIMESTAMP_FORMATTER)
    logger = logging.getLogger("grpojob")
    logger.addHandler(handler)
    logging.raiseExceptions = False  # the next write to the run directory reports a full disk
    try:
        yield
    except Exception as error:
        exc_info = None if isinstance(error, JobError) else sys.exc_info()
        handler.handle(logging.makeLogRecord({"msg": f"ended: {error}", "exc_info": exc_info}))
        raise
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()


class _FaultTolerantStream:
    """A stream that discards its output after a terminal hang-up or a broken pipe, so that training continues."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            # Replacing the descriptor also protects other writers, such as the interpreter's final flush.
            with Path(os.devnull).open("wb") as null_device:
                os.dup2(null_device.fileno(), self._stream.fileno())
        return len(text)


def configure_logging() -> None:
    """Send the package's log to standard output, with timestamps unless that is a terminal."""
    sys.stdout = sys.stdout and _FaultTolerantStream(sys.stdout)
    sys.stderr = sys.stderr and _FaultTolerantStream(sys.stderr)
    console = get_console()
    handler: logging.Handler
    if console.is_terminal:
        handler = RichHandler(show_time=False, show_level=False, show_path=False, highlighter=NullHighlighter())
        handler.setFormatter(_SanitizingFormatter())
    else:
        handler = logging.StreamHandler(console.file)
        handler.setFormatter(_TIMESTAMP_FORMATTER)
    logger = logging.getLogger("grpojob")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)


class ConsoleReporter:
    """Logs each step and evaluation. As a context manager, it also shows a progress bar if the output is a terminal."""

    def __init__(self, resume_step: int, total_steps: int) -> None:
        self._total_steps = total_steps
        self._step_end_times = deque([time.monotonic()], maxlen=_ETA_WINDOW_SIZE)
        self._progress_bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description:<11}"),
            BarColumn(bar_width=16),
            MofNCompleteColumn(),
            TextColumn("{task.fields[summary]}"),
            refresh_per_second=4,
            transient=True,
        )
        self._task_id = self._progress_bar.add_task("", total=total_steps, completed=resume_step, summary="")

    def __enter__(self) -> Self:
        if self._progress_bar.console.is_terminal:
            self._progress_bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._progress_bar.live.is_started:
            self._progress_bar.stop()

    def set_phase(self, phase: str) -> None:
        """Show `phase` in the progress bar."""
        self._progress_bar.update(self._task_id, description=phase.replace("_", " "))

    def report_step(self, record: Record) -> None:
        """Log a record of metrics.jsonl, with the remaining time estimated from the recent steps."""
        step = record["step"]
        end_times = self._step_end_times
        end_times.append(time.monotonic())
        mean_step_seconds = (end_times[-1] - end_times[0]) / (len(end_times) - 1)
        eta = timedelta(seconds=round(mean_step_seconds * (self._total_steps - step)))
        self._progress_bar.update(self._task_id, completed=step, summary=f"{_format_reward(record)}  {eta} left")
        summary = _format_summary(record)
        log.info("step %d/%d  %s  %.1f s  %s left", step, self._total_steps, summary, record["step_seconds"], eta)
        if skipped_count := record["skipped_updates"]:
            log.warning("step %d skipped %d update(s), because the gradient was not finite", step, skipped_count)

    def report_evaluation(self, record: Record) -> None:
        """Log a record of eval.jsonl."""
        log.info("evaluation after step %d  %s", record["step"], _format_summary(record))
        if len(self._step_end_times) == 1:  # exclude the initial evaluation from the estimate
            self._step_end_times[0] = time.monotonic()


def _format_reward(record: Record) -> str:
    return "no reward" if record["reward_mean"] is None else f"reward {record['reward_mean']:.3f}"


def _format_summary(record: Record) -> str:
    stop_reasons = ", ".join(f"{reason} {count}" for reason, count in record["stop_reasons"].items())
    suffix = f"  unscored {record['unscored']}" if record["unscored"] else ""
    return f"{_format_reward(record)}  {stop_reasons}{suffix}"
