"""The main processes of a job's pods. The operator supplies the arguments and POD_IP."""

import errno
import logging
import os
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from grpojob.distributed.ray_utils import OBJECT_STORE_BYTES
from grpojob.distributed.threads import set_default_threads
from grpojob.errors import JobError, UserError
from grpojob.observability.console import configure_logging
from grpojob.observability.server import JobMonitor
from grpojob.planning.placement import resolve_cluster_placement
from grpojob.storage.local import FencingToken
from grpojob.utils.redaction import sanitize_text
from grpojob_api.constants import METRICS_PORT, RAY_PORT, TERMINATION_LOG_PATH
from grpojob_api.spec.job import GRPOJob
from grpojob_api.topology import TRAINER_ROLE

log = logging.getLogger(__name__)
_POLL_INTERVAL_SECONDS = 0.25
_CONNECT_TIMEOUT_SECONDS = 1.2
_HEAD_EXIT_GRACE_SECONDS = 90
_MAX_ERROR_CHARACTERS = 600  # the kubelet truncates a termination message to 4096 bytes


async def run_head(job: GRPOJob, *, output_directory: Path, pod_address: str, job_uid: str, attempt: int) -> None:
    """Run the Ray head and the driver in this process, so that the pod's exit code and log are the job's.

    The final progress and any error are written to the termination message.
    """
    configure_logging()
    monitor = JobMonitor(job)
    error_message = None
    wildcard_address = "::" if ":" in pod_address else "0.0.0.0"  # `kubectl port-forward` connects to loopback
    with monitor.serve(wildcard_address, METRICS_PORT):
        try:
            _check_writable(output_directory)
            monitor.set_startup_stage("Initializing", "importing the libraries and checking the volume's free space")
            # This import loads torch and transformers, so the readiness probe must be served first.
            from grpojob.driver import job as driver
            from grpojob.driver import output_volume

            monitor.record_progress()
            await output_volume.wait_for_capacity(job.spec, output_directory, monitor)
            placement = resolve_cluster_placement(job.spec, pod_address)
            await driver.run_job(job.spec, placement, output_directory, monitor, FencingToken(job_uid, attempt))
        except Exception as error:
            error_message = _format_termination_error(error)
            raise
        finally:
            Path(TERMINATION_LOG_PATH).write_bytes(monitor.serialize_report(error_message))


def _format_termination_error(error: Exception) -> str:
    last_line = str(error).strip().rpartition("\n")[2]
    message = str(error) if isinstance(error, JobError) else f"{type(error).__name__}: {last_line}"
    return sanitize_text(message)[:_MAX_ERROR_CHARACTERS]


def _check_writable(output_directory: Path) -> None:
    """Raise `UserError` if the volume denies writes. The operator appends the remedy, which depends on the claim."""
    try:
        tempfile.TemporaryFile(dir=output_directory).close()
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EROFS):  # a full volume is handled by `wait_for_capacity`
            metadata = output_directory.stat()
            permissions = f"owner {metadata.st_uid}:{metadata.st_gid}, mode {stat.S_IMODE(metadata.st_mode):04o}"
            raise UserError(f"cannot write in {output_directory} ({permissions}): {error.strerror}") from None


def run_worker(pod_name: str, *, head_host: str, pod_address: str, cpu_count: int | None, gpu_count: int) -> None:
    """Run a Ray node, and exit with its code. The driver schedules this pod's actor by the resource `pod_name`."""
    configure_logging()
    log.info("waiting for the head at %s", head_host)
    head_address = _wait_for_head(head_host)
    set_default_threads(cpu_count)
    os.environ.setdefault("VLLM_HOST_IP", pod_address)
    options = {
        "address": f"[{head_address}]:{RAY_PORT}" if ":" in head_address else f"{head_address}:{RAY_PORT}",
        "node-ip-address": pod_address,
        "num-cpus": cpu_count or 1,  # by default, Ray may count the host's cores and start a process for each
        "num-gpus": gpu_count,
        "resources": f'{{"{pod_name}": 1}}',
        "object-store-memory": OBJECT_STORE_BYTES,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", *flags]
    sys.exit(_run_ray_node(command, head_address, defer_sigterm=pod_name.startswith(TRAINER_ROLE)))


def _run_ray_node(command: list[str], head_address: str, *, defer_sigterm: bool) -> int:
    """Run `command` until it exits or this process receives SIGTERM, and return the exit code.

    With `defer_sigterm`, the signal takes effect once the head has exited, as its final checkpoint needs the trainers.
    """
    sigterm_received = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: sigterm_received.set())
    node = subprocess.Popen(command)  # the container's exit kills it
    while (exit_code := node.poll()) is None:
        if sigterm_received.is_set() and not (defer_sigterm and _probe_head(head_address)):
            return 128 + signal.SIGTERM
        time.sleep(_POLL_INTERVAL_SECONDS)
    # A finished head stops Ray and may then wait for a final scrape. Exiting before it would count as a crash.
    if not _probe_head(head_address):
        sigterm_received.wait(_HEAD_EXIT_GRACE_SECONDS)
    return exit_code


def _wait_for_head(host: str) -> str:
    """Return the head's IP address once it accepts connections.

    There is no timeout: the head may be pending on a node, and the operator deletes this pod when the attempt ends.
    """
    while not (address := _probe_head(host)):
        time.sleep(_POLL_INTERVAL_SECONDS)
    return address


def _probe_head(host: str) -> str | None:
    """Return the IP address of `host` if its Ray port accepts a connection."""
    with suppress(OSError), socket.create_connection((host, RAY_PORT), timeout=_CONNECT_TIMEOUT_SECONDS) as connection:
        return str(connection.getpeername()[0])
    return None
