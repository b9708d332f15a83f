"""Exports metrics to TensorBoard and Weights & Biases."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Self

from grpojob.errors import UserError, get_first_line
from grpojob.types import Record
from grpojob_api.spec.job import Spec
from grpojob_api.spec.logging import WandbSpec
from grpojob_api.validation import format_missing_extra_error

log = logging.getLogger(__name__)
type Scalars = dict[str, float]
type ScalarWriter = Callable[[int, Scalars], object]
"""Writes the scalars of a step to one tracker."""
_CLOSE_TIMEOUT_SECONDS = 30


def check_trackers_installed(spec: Spec) -> None:
    """Raise `UserError` if the package of a tracker that `spec.logging` enables is missing."""
    for package_name, is_enabled in spec.logging:
        if is_enabled and not find_spec(package_name):
            raise UserError(format_missing_extra_error(f"logging.{package_name}", "logging"))


class ExperimentTrackers:
    """A context manager that runs each enabled tracker in a thread, so its failure or hang never affects training."""

    def __init__(self, spec: Spec, job_name: str, output_directory: Path, resume_step: int) -> None:
        self._writer_factories: dict[str, Callable[[], AbstractContextManager[ScalarWriter]]] = {}
        if spec.logging.tensorboard:
            log_directory = output_directory / "tensorboard"
            self._writer_factories["TensorBoard"] = partial(_open_tensorboard, log_directory, resume_step)
        if wandb_spec := spec.logging.wandb:
            self._writer_factories["Weights & Biases"] = partial(_open_wandb, wandb_spec, job_name, output_directory)
        self._queues = {name: SimpleQueue[tuple[int, Scalars] | None]() for name in self._writer_factories}
        self._threads = [threading.Thread(target=self._run_tracker, args=[name], daemon=True) for name in self._queues]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        for queue in list(self._queues.values()):
            queue.put(None)
        for thread in self._threads:
            thread.join(_CLOSE_TIMEOUT_SECONDS)

    def write_record(self, split: str, record: Record) -> None:
        """Enqueue the numbers in `record` for each tracker, as `split/key`, without blocking."""
        for queue in list(self._queues.values()):  # a copy, since the thread of a failed tracker removes its queue
            queue.put((record["step"], dict(_flatten_scalars(split, record))))

    def _run_tracker(self, name: str) -> None:
        try:
            with self._writer_factories[name]() as write_scalars:
                while entry := self._queues[name].get():
                    write_scalars(*entry)
        except Exception as error:
            del self._queues[name]
            log.warning("%s has failed, and training continues without it: %s", name, get_first_line(error))


def _flatten_scalars(prefix: str, record: Record) -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten_scalars(f"{prefix}/{key}", value)
        elif isinstance(value, int | float) and key != "step":
            yield f"{prefix}/{key}", value


@contextmanager
def _open_tensorboard(log_directory: Path, resume_step: int) -> Iterator[ScalarWriter]:
    from torch.utils.tensorboard import SummaryWriter

    purge_step = resume_step + 1 if resume_step else None
    with closing(SummaryWriter(log_directory, purge_step=purge_step, flush_secs=10)) as writer:

        def write_scalars(step: int, scalars: Scalars) -> None:
            for name, value in scalars.items():
                writer.add_scalar(name, value, step)

        yield write_scalars


@contextmanager
def _open_wandb(wandb_spec: WandbSpec, job_name: str, output_directory: Path) -> Iterator[ScalarWriter]:
    import wandb

    run_id_path = output_directory / ".wandb-id"  # every attempt resumes the same W&B run
    if not run_id_path.exists():
        run_id_path.write_text(secrets.token_hex(8))
    metrics_only_settings = wandb.Settings(
        console="off", disable_git=True, x_disable_meta=True, x_disable_stats=True, silent=True
    )
    with wandb.init(
        entity=wandb_spec.entity,
        project=wandb_spec.project,
        name=job_name,
        id=run_id_path.read_text(),
        dir=output_directory,
        resume="allow",
        settings=metrics_only_settings,
    ) as run:
        run.define_metric("*", step_metric="step")  # W&B's built-in step cannot decrease, as it must on a resume
        yield lambda step, scalars: run.log(scalars | {"step": step})
