"""Runs a command, and kills all of its descendants when it exits or when a pipe from the parent process closes.

Usage: `python -I -S supervisor.py PIPE_FD COMMAND...`. The exit status is the command's. It imports little, because
it starts with every handler and tool process.

On Linux the supervisor is a subreaper: a descendant that calls `setsid` or forks twice is reparented to it, not to
init. It runs as two nested processes, so that one cleans up if the other is killed. Ray, for example, kills the direct
children of a worker that exits.
"""

# ruff: noqa: PTH123, PTH208 (importing pathlib would slow every start)
import ctypes
import os
import resource
import select
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status once no descendant is left."""
    pipe_fd = int(sys.argv[1])
    command = sys.argv[2:]
    os.set_inheritable(pipe_fd, False)
    inherited_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
    _become_subreaper()
    if not (child_pid := os.fork()):
        _become_subreaper()
        child_pid = os.posix_spawnp(
            command[0],
            command,
            os.environ,
            setpgroup=0,
            setsigmask=inherited_mask,
            setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # Python ignores these
        )
        status = _wait_for_exit(child_pid, pipe_fd)
        _kill_group(child_pid)
    else:
        status = os.waitpid(child_pid, 0)[1]
    _kill_descendants()
    _exit_with_status(status)


def _become_subreaper() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _wait_for_exit(child_pid: int, pipe_fd: int) -> int:
    """Reap orphans until `child_pid` exits, and return its wait status. Kill it if `pipe_fd` becomes readable."""
    wakeup_reader, wakeup_writer = os.pipe()
    os.set_blocking(wakeup_writer, False)
    signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    poller = select.poll()  # `select.select` fails on descriptors above 1023
    poller.register(pipe_fd, select.POLLIN)
    poller.register(wakeup_reader, select.POLLIN)
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == child_pid:
            return status
        if pid:
            continue
        if pipe_fd in dict(poller.poll()):
            _kill_group(child_pid)
            return os.waitpid(child_pid, 0)[1]
        os.read(wakeup_reader, 4096)


def _kill_group(group_id: int) -> None:
    _send_kill(-group_id)


def _send_kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _kill_descendants() -> None:
    """Kill one generation per iteration: the children of a killed process become children of this one."""
    while _has_children() and (killed_pids := list(filter(_send_kill, _list_children()))):
        for pid in killed_pids:
            os.waitpid(pid, 0)


def _has_children() -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def _list_children() -> list[int]:
    children = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat_file:
                parent_pid = int(stat_file.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):  # it has exited
            continue
        if parent_pid == os.getpid():
            children.append(int(name))
    return children


def _exit_with_status(status: int) -> None:
    exit_code = os.waitstatus_to_exitcode(status)
    if exit_code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -exit_code != signal.SIGKILL:
            signal.signal(-exit_code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-exit_code])
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)


if __name__ == "__main__":
    main()
