"""vLLM's and SGLang's real model classes and weight loaders, without their schedulers and servers.

Each engine is imported once, in a process that forks for each model, so a model loads in about a second.
"""

import asyncio
import shutil
import sys
from multiprocessing.connection import Client
from pathlib import Path

from grpojob.process_pool.watchdog import ManagedProcess
from grpojob.rollout.engines.base import EngineError, EngineInfo
from tests.e2e import servers
from tests.utils.processes import wait_until


class LoaderServer:
    """A process that has imported one engine, and forks for each connection to `socket_path`."""

    def __init__(self, engine_name, directory):
        self.engine_name = engine_name
        self.socket_path = directory / "socket"
        python = sys.executable if engine_name == "vllm" else Path(shutil.which("sglang")).with_name("python")
        script = Path(__file__).with_name(f"{engine_name}_loader.py")
        addresses = {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}
        self._server = ManagedProcess(
            [str(python), str(script), str(self.socket_path)], **servers.ENVIRONMENT | addresses
        )
        wait_until(f"{engine_name} to import", self._is_listening, timeout_seconds=300)

    def close(self):
        self._server.kill()

    def _is_listening(self):
        assert self._server.process.poll() is None, "the loader server has exited"
        return self.socket_path.exists()


class LoaderEngine:
    """Implements the weight update calls of `InferenceEngine` with a model in a `LoaderServer`."""

    def __init__(self, server, model_directory, **options):
        self._connection = Client(str(server.socket_path))
        self._gpu_uuid = "GPU-0" if options.get("backend") == "ipc" else None
        self.call_loader("load_model", str(model_directory), options)

    def call_loader(self, method, *arguments):
        self._connection.send((method, arguments))
        result, error = self._connection.recv()
        if error:
            raise EngineError(error)
        return result

    async def start(self):
        return EngineInfo(
            gpu_uuid=self._gpu_uuid, needs_coverage_check=not self.call_loader("rejects_incomplete_updates")
        )

    async def pause(self):
        """Do nothing, since the model has no requests."""

    async def init_weight_sync_group(self, group, rank_offset):
        await asyncio.to_thread(self.call_loader, "init_weight_sync_group", vars(group), rank_offset)

    async def begin_update(self):
        self.call_loader("begin_update")

    async def receive_weights(self, bucket):
        await asyncio.to_thread(self.call_loader, "receive_weights", list(map(tuple, bucket)))

    async def receive_ipc_weights(self, bucket, handles):
        self.call_loader("receive_ipc_weights", list(map(tuple, bucket)), handles)

    async def finish_update(self, _version_label):
        self.call_loader("finish_update")

    async def get_checksums(self):
        return self.call_loader("get_checksums")

    async def close(self):
        self._connection.close()
