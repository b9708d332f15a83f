"""A Hugging Face hub on loopback that serves one directory under any repository id, with fault injection."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c" * 40
DROP = "drop"
TRUNCATE = "truncate"
STALL = "stall"


class LoopbackHub(ThreadingHTTPServer):
    """Each request whose method and path contain `fault_filter` consumes the next of `faults`, if any remain.

    A fault is DROP, TRUNCATE, STALL or an HTTP status, which is sent with `fault_headers`.
    """

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.directory = directory
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults = iter(())
        self.fault_filter = ""
        self.fault_headers = {}
        self.commit = COMMIT
        self.earlier_commits = {}
        """The directory of each commit that `main` no longer points to."""
        self.stopped = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stop_serving()

    def stop_serving(self):
        """Close the port, so that connections are refused."""
        self.stopped.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        self.commit = next((commit for commit in hub.earlier_commits if commit in self.path), hub.commit)
        self.fault = next(hub.faults, None) if hub.fault_filter in f"{self.command} {self.path}" else None
        if self.fault == STALL:
            hub.stopped.wait()
        elif isinstance(self.fault, int):
            self.send_body(self.fault, b"", hub.fault_headers)
        elif self.fault != DROP:
            self.serve_path(urlsplit(self.path).path)

    do_HEAD = do_POST = do_GET  # noqa: N815

    def serve_path(self, path):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        directory = self.server.earlier_commits.get(self.commit, self.server.directory)
        files = {file.name: file.read_bytes() for file in directory.iterdir()}
        name = path.partition("/resolve/")[2].partition("/")[2]
        if name in files:
            self.send_body(200, files[name], {"ETag": hashlib.sha1(files[name]).hexdigest()})
        elif name or path.partition("/tree/")[2].partition("/")[2]:
            self.send_body(404, b"", {"X-Error-Code": "EntryNotFound"})
        elif "/tree/" in path or "/paths-info/" in path:
            entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": COMMIT} for name in files]
            self.send_body(200, json.dumps(entries).encode(), {})
        else:
            self.send_body(200, json.dumps({"id": "some/repository", "sha": self.commit}).encode(), {})

    def send_body(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": self.commit, "Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.fault == TRUNCATE else body)

    def log_message(self, *_):
        pass
