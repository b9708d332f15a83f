"""`python -m tests.e2e.network_sink COMMAND` runs a command in a network namespace whose default route ends here.

The last line of output is a JSON report of each outbound packet's destination and payload, and the listen addresses.
"""

import json
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil

ADDRESS = "10.9.9.1"
GATEWAY = "10.9.9.2"
COMMAND_PREFIX = ["unshare", "--net", sys.executable, "-m", "tests.e2e.network_sink"]
_ETHERTYPE_IPV4 = 0x0800


def main(command):
    assert not any(link.isup for link in psutil.net_if_stats().values()), "this needs a new network namespace"
    for ip_arguments in (
        "link set lo up",
        "link add source type veth peer name sink address 02:00:00:00:00:02",
        "link set source up",
        "link set sink up",
        f"address add {ADDRESS}/24 dev source",
        f"neighbour add {GATEWAY} lladdr 02:00:00:00:00:02 dev source",
        f"route add default via {GATEWAY}",
    ):
        subprocess.run(["ip", *ip_arguments.split()], check=True)
    packets = set()
    listeners = set()
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as capture_socket:
        capture_socket.bind(("sink", _ETHERTYPE_IPV4))
        capture_socket.setblocking(False)
        process = subprocess.Popen(command)
        while process.poll() is None:
            connections = psutil.net_connections("tcp")
            listeners |= {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}
            time.sleep(0.2)
        with suppress(BlockingIOError):
            while packet := capture_socket.recv(2048):
                packets.add((socket.inet_ntoa(packet[16:20]), packet[20:].decode("latin-1")))
    print(json.dumps({"packets": sorted(packets), "listeners": sorted(listeners)}))
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
