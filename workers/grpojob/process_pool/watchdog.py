"""Kills child processes and process groups when this process exits, even by SIGKILL."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_SUPERVISOR_PATH = str(Path(__file__).with_name("supervisor.py"))


class ProcessGroupWatchdog:
    """Kills a process group when this process exits for any reason.

    A shell waits for EOF on a pipe that this object holds, so the caller must keep a reference to it.
    """

    def __init__(self, group_id: int) -> None:
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", 'read _; kill -s KILL -- "-$0"', str(group_id)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


class ManagedProcess:
    """A subprocess whose descendants are all killed when it exits, on `kill`, or when this process exits.

    It runs in its own session, so terminal signals reach only this process.
    """

    def __init__(self, command: list[str], stdio: int | None = None, **environment: str) -> None:
        read_fd, write_fd = os.pipe()
        self._supervisor_pipe = os.fdopen(write_fd, "wb", buffering=0)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", _SUPERVISOR_PATH, str(read_fd), *command],
                stdin=stdio or subprocess.DEVNULL,
                stdout=stdio,
                env=os.environ | environment,
                pass_fds=[read_fd],
                start_new_session=True,
            )
            """The supervisor, which exits with the program's status."""
        finally:
            os.close(read_fd)

    def kill(self) -> int:
        """Kill the program and its descendants, daemons included, and return its exit code."""
        if not self._supervisor_pipe.closed:
            if sys.platform != "linux":  # without a subreaper, the supervisor reaches only the program's process group
                self._kill_visible_descendants()
            with self._supervisor_pipe, suppress(BrokenPipeError):
                self._supervisor_pipe.write(b"\n")  # a fork of this process may also hold the pipe open
        return self.process.wait()

    def _kill_visible_descendants(self) -> None:
        with suppress(psutil.NoSuchProcess):
            for inner_supervisor in psutil.Process(self.process.pid).children():
                for descendant in inner_supervisor.children(recursive=True):
                    with suppress(psutil.Error):
                        descendant.kill()
