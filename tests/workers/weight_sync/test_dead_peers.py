"""An unresponsive peer blocks neither the trainer nor the head."""

import asyncio
import socket
import struct
import threading
from functools import partial
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from grpojob.distributed.rpc import LocalClient
from grpojob.errors import JobError
from grpojob.observability.server import JobMonitor
from grpojob.rollout.pool import EnginePool
from grpojob.rollout.replica import EngineReplica
from grpojob.trainer.group import TrainerGroup
from grpojob.trainer.worker import TrainerWorkerConfig
from grpojob.utils import network
from grpojob.weight_sync.coordinator import WeightSyncConfig, WeightSyncCoordinator
from grpojob.weight_sync.sender import WeightSyncTrainerWorker
from grpojob.weight_sync.transports import Transport
from grpojob_api.spec.job import GRPOJob
from tests.utils import tiny_models
from tests.utils.fake_engine import ScriptedEngine


def test_hung_broadcast_does_not_block_the_trainer_and_is_aborted_when_its_receiver_fails(monkeypatch):
    is_sending = threading.Event()
    is_aborted = threading.Event()
    transport = Transport(broadcast=lambda _: (is_sending.set(), is_aborted.wait(30)), abort=is_aborted.set)
    monkeypatch.setattr("grpojob.weight_sync.sender.open_transport", lambda *_: transport)
    worker = WeightSyncTrainerWorker(tiny_models.build_spec(), TrainerWorkerConfig())
    worker._trainer = SimpleNamespace(get_finished_step=lambda: 22)
    worker._checkpoint_tensors = SimpleNamespace(groups=[])
    worker.list_buckets = AsyncMock(return_value=[[]])
    trainer = TrainerGroup([LocalClient(worker)])

    class FailOnReceiveEngine(ScriptedEngine):
        async def receive_weights(self, bucket):
            assert await asyncio.to_thread(is_sending.wait, 5)
            assert await asyncio.wait_for(trainer.get_finished_steps(), 5) == [22]
            raise ConnectionError("receiver failed")

    async def run_update():
        pool = EnginePool([EngineReplica("engine", partial(FailOnReceiveEngine, None), stall_seconds=5)], str)
        await pool.start()
        config = WeightSyncConfig(timeout_seconds=30, rendezvous="torch", backend="gloo", max_attempts=1)
        await WeightSyncCoordinator(pool, trainer.ranks, trainer.collective_lock, config).update_weights(0)

    with pytest.raises(JobError, match="receiver failed"):
        asyncio.run(run_update())
    assert is_aborted.wait(5)
    assert worker._transport is None


def test_peer_is_unreachable_only_once_its_port_is_closed():
    async def monitor_peer():
        with network.create_server_socket("127.0.0.1") as server:  # it never accepts, like a busy process
            host, port = server.getsockname()
            watchdog = asyncio.create_task(network.wait_until_unreachable(host, port, probe_interval_seconds=0.01))
            await asyncio.sleep(0.2)
            assert not watchdog.done()
        await asyncio.wait_for(watchdog, 5)

    asyncio.run(monitor_peer())


def test_monitor_prints_no_traceback_for_a_client_that_disconnects(capsys):
    monitor = JobMonitor(GRPOJob.model_validate(tiny_models.build_manifest()))
    port = network.find_free_port("127.0.0.1")
    with monitor.serve("127.0.0.1", port), socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(b"GET /status HTTP/1.0\r\n")
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # closing sends a reset
        client.close()
        threading.Event().wait(0.2)
    assert "Traceback" not in capsys.readouterr().err
