"""Local addresses, listening sockets and reachability probes."""

import asyncio
import os
import socket

_CONNECT_TIMEOUT_SECONDS = 1.5
_MAX_PROBE_FAILURES = 5


def get_source_address(host: str) -> str:
    """Return the local address of the route to `host`. This queries the routing table and sends no packet."""
    family, _, _, _, destination = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as udp_socket:
        udp_socket.connect(destination)
        return str(udp_socket.getsockname()[0])


def get_local_address(peer_host: str | None = None) -> str:
    """Return the pod's IP address; outside a pod, the source address for `peer_host`, or loopback if there is none."""
    return os.environ.get("POD_IP") or (get_source_address(peer_host) if peer_host else "127.0.0.1")


def create_server_socket(address: str, port: int = 0) -> socket.socket:
    """Return a TCP socket that listens on an IPv4 or IPv6 `address`."""
    return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def find_free_port(address: str) -> int:
    """Return a TCP port that is currently unused on `address`."""
    with create_server_socket(address) as server_socket:
        return int(server_socket.getsockname()[1])


async def is_reachable(host: str, port: int) -> bool:
    """Return whether a TCP connection succeeds. The peer's kernel accepts it even if the peer's process is busy."""
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), _CONNECT_TIMEOUT_SECONDS)
    except OSError:
        return False
    writer.close()
    return True


async def wait_until_unreachable(host: str, port: int, probe_interval_seconds: float = 0.5) -> None:
    """Return after `_MAX_PROBE_FAILURES` consecutive failed connections, about 10 s into a network partition."""
    failure_count = 0
    while failure_count < _MAX_PROBE_FAILURES:
        await asyncio.sleep(probe_interval_seconds)
        failure_count = 0 if await is_reachable(host, port) else failure_count + 1
