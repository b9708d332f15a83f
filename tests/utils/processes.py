"""Helpers for tests that start other processes."""

import multiprocessing
import secrets
import socket
import time
from contextlib import suppress

import psutil


def wait_until(description, condition, timeout_seconds=90):
    """Poll `condition` and return its first truthy result. Fail the test after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_seconds} s for {description}"
        time.sleep(0.3)
    return result


def find_free_ports(count):
    """Return unused ports between Ray's range and the ephemeral range, so that no other program is assigned them."""
    ports = set()
    while len(ports) < count:
        with suppress(OSError), socket.create_server(("127.0.0.1", 20000 + secrets.randbelow(10000))) as probe:
            ports.add(probe.getsockname()[1])
    return list(ports)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def get_forkserver_context():
    """Return a multiprocessing context whose processes start with torch imported, which saves most of their cost."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.utils.preload"])
    return context
