"""The live state of a job, and the HTTP server that exposes it to Prometheus, the kubelet and the operator."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from socket import AF_INET, AF_INET6
from typing import override

from prometheus_client import MetricsHandler

from grpojob.errors import UserError
from grpojob.observability.prometheus import PrometheusMetrics
from grpojob.types import Episode
from grpojob_api.constants import PROGRESS_PATH, REPORT_PATH
from grpojob_api.enums import Split
from grpojob_api.spec.job import GRPOJob
from grpojob_api.status import HeadReport, Progress, StartupStage, StorageRequest

_PROMETHEUS_HEADER = "X-Prometheus-Scrape-Timeout-Seconds"
_FINAL_SCRAPE_TIMEOUT_SECONDS = 65.0  # Prometheus' default scrape interval is 60 s


class JobMonitor:
    """The metrics, progress and liveness of a job. The driver updates them, and the threads of `serve` read them."""

    def __init__(self, job: GRPOJob) -> None:
        self.name = job.metadata.name
        self.metrics = PrometheusMetrics(job)
        self.progress: Progress | None = None
        """None until the step to resume from is known."""
        self.storage_request: StorageRequest | None = None
        self._checkpoint_step: int | None = None
        self._startup_stage: StartupStage | None = None
        self._progress_timeout_seconds = job.spec.progress_timeout_seconds
        self._last_progress_time = time.monotonic()
        self.metrics.get_series("idle_seconds").set_function(self._get_idle_seconds)

    def record_progress(self) -> None:
        """Reset the idle time."""
        self._last_progress_time = time.monotonic()

    def record_checkpoint(self, step: int) -> None:
        """Report `step` as the latest committed checkpoint; 0 means that there is none."""
        self._checkpoint_step = step

    def record_group(self, episodes: list[Episode], split: Split) -> None:
        """Count a scored group in the metrics, and reset the idle time."""
        self.record_progress()
        self.metrics.record_episodes(episodes, split)

    def set_startup_stage(self, reason: str, message: str) -> None:
        """Report a stage of start-up, until `progress` is set. `reason` is one of `STARTUP_REASONS`."""
        self._startup_stage = StartupStage(reason=reason, message=message)
        self.record_progress()

    def is_stalled(self) -> bool:
        """Return whether the job has been idle for half of its progress timeout. The operator waits the other half."""
        return self._get_idle_seconds() > self._progress_timeout_seconds / 2

    def serialize_report(self, error: str | None = None) -> bytes:
        """Return the JSON that the operator reads from the status endpoint and from the termination message."""
        progress = self.progress and self.progress.model_copy(update={"checkpoint_step": self._checkpoint_step})
        report = HeadReport(
            progress=progress,
            error=error,
            storage_request=self.storage_request,
            startup_stage=None if progress else self._startup_stage,
        )
        return report.model_dump_json(by_alias=True).encode()

    @contextmanager
    def serve(self, host: str, port: int) -> Iterator[None]:
        """Serve the endpoints from background threads, so that they respond while the event loop is blocked.

        If Prometheus has scraped the server, the exit waits for one more scrape, which collects the final values.
        Raise `UserError` if the port cannot be bound.
        """
        try:
            server = _MonitorServer(host, port, self)
        except OSError as error:
            raise UserError(f"cannot serve metrics on port {port}: {error.strerror}") from None
        with server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield
            finally:
                server.wait_for_final_scrape()
                server.shutdown()

    def _get_idle_seconds(self) -> float:
        return time.monotonic() - self._last_progress_time


class _MonitorServer(ThreadingHTTPServer):
    def __init__(self, host: str, port: int, monitor: JobMonitor) -> None:
        self.address_family = AF_INET6 if ":" in host else AF_INET
        self.monitor = monitor
        self.scrape_completed = threading.Event()
        super().__init__((host, port), _RequestHandler)

    def wait_for_final_scrape(self) -> None:
        if self.scrape_completed.is_set():
            self.scrape_completed = threading.Event()
            self.scrape_completed.wait(_FINAL_SCRAPE_TIMEOUT_SECONDS)


class _RequestHandler(MetricsHandler):
    server: _MonitorServer
    timeout = 10

    @override
    def handle(self) -> None:
        self.registry = self.server.monitor.metrics.registry
        with suppress(ConnectionError):  # the client timed out, e.g. while an import held the GIL
            super().handle()

    @override
    def do_GET(self) -> None:
        monitor = self.server.monitor
        if self.path == PROGRESS_PATH:
            self.send_response(HTTPStatus.SERVICE_UNAVAILABLE if monitor.is_stalled() else HTTPStatus.OK)
            self.end_headers()
        elif self.path == REPORT_PATH:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(monitor.serialize_report())
        else:
            # Take the event first: a scrape that started before the job ended must not count as the final one.
            scrape_completed = self.server.scrape_completed
            super().do_GET()
            if _PROMETHEUS_HEADER in self.headers:
                scrape_completed.set()
