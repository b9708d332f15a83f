"""The order of a weight update, its failures, and its coverage and NCCL version checks."""

import asyncio
from functools import partial

import pytest

from grpojob.distributed.nccl_version import find_nccl_version, parse_nccl_version
from grpojob.errors import JobError, JobTimeoutError, UserError
from grpojob.rollout.engines.base import EngineError, EngineInfo
from grpojob.weight_sync.coverage_check import check_update_coverage
from tests.utils.fake_engine import CRASH, EOS, REQUEST, FakeTrainerWorker, ScriptedEngine, run_with_pool

UPDATE_CALLS = ["begin_update", "receive_weights", "finish_update"]


async def get_replacement_count(pool):
    return pool.replacement_count


def test_replica_that_crashed_while_idle_rejoins_at_the_next_update():
    async def run_scenario(pool):
        pool.replicas[0].engine.fault = CRASH
        await pool.weight_sync.update_weights(1)
        assert [replica.weight_version for replica in pool.replicas] == [None, 1]
        await asyncio.sleep(0.01)
        await pool.weight_sync.update_weights(2)
        await pool.weight_sync.update_weights(3)
        assert [replica.weight_version for replica in pool.replicas] == [3, 3]
        return pool.replicas[0].engine.calls

    calls = run_with_pool(run_scenario, partial(ScriptedEngine, None), 2)
    assert calls == ["pause", "init_weight_sync_group", *UPDATE_CALLS, "pause", *UPDATE_CALLS]


def test_routing_starts_no_transfer_without_the_recovery_task():
    faults = [CRASH]

    async def run_scenario(pool):
        pool.weight_sync.close()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.generate(REQUEST), 0.15)
        return pool.replica_health, pool.replicas[0].engine.calls

    assert run_with_pool(run_scenario, partial(ScriptedEngine, lambda _: [faults.pop() if faults else EOS])) == (
        [True],
        [],
    )


def test_engine_replaced_during_a_transfer_does_not_get_its_version():
    async def run_scenario(pool):
        first_replica, second_replica = pool.replicas

        async def replace_first_engine(_):
            await asyncio.sleep(0.01)
            first_replica.replace_engine("its health probe timed out")
            await asyncio.sleep(0.01)

        second_replica.engine.finish_update = replace_first_engine
        await pool.weight_sync.update_weights(1)
        return pool.replica_health, [replica.weight_version for replica in pool.replicas]

    assert run_with_pool(run_scenario, partial(ScriptedEngine, None), 2) == ([True, True], [None, 1])


@pytest.mark.parametrize(("failure_count", "expected_error"), [(1, None), (3, "could not reset its prefix cache")])
def test_engine_that_fails_to_finish_an_update_is_replaced(failure_count, expected_error):
    pending_errors = [EngineError("could not reset its prefix cache")] * failure_count

    class FailOnUpdateEngine(ScriptedEngine):
        async def finish_update(self, version_label):
            if pending_errors:
                raise pending_errors.pop()

    if expected_error:
        with pytest.raises(JobError, match=expected_error):
            run_with_pool(get_replacement_count, partial(FailOnUpdateEngine, None))
    else:
        assert run_with_pool(get_replacement_count, partial(FailOnUpdateEngine, None)) == 1


def test_weight_update_times_out():
    class HangOnReceiveEngine(ScriptedEngine):
        async def receive_weights(self, bucket):
            await asyncio.sleep(1e9)

    with pytest.raises(JobTimeoutError, match="weightSyncTimeoutSeconds"):
        run_with_pool(get_replacement_count, partial(HangOnReceiveEngine, None), weightSyncTimeoutSeconds=0.05)


@pytest.mark.parametrize(
    "name", ["0:model.layers.0.mlp.experts.w13_weight", "dp0:tp1:language_model.model.layers.0.self_attn.q_norm.weight"]
)
def test_coverage_check_reports_a_tensor_that_two_updates_leave_equal(name):
    with pytest.raises(UserError, match=name):
        check_update_coverage("engine", ["model.layers.0.self_attn.q_norm.weight"], {name: "a"}, {name: "a"})


def test_coverage_check_ignores_engine_constants():
    checksums = {"0:model.normalizer": "a", "0:model.layers.0.self_attn.v_norm.weight": "b"}
    assert check_update_coverage("engine", ["model.layers.0.self_attn.q_norm.weight"], checksums, checksums) is None


@pytest.mark.parametrize(
    ("pip_freeze_output", "expected"),
    [
        ("numpy==2.3.0\nnvidia-nccl-cu13==2.30.7\ntorch==2.15.0", "2.30.7"),
        ("nvidia-nccl-cu12==2.27.5\nnvidia-nccl-cu13==2.30.7", None),
        ("nccl4py==0.2.0", None),
    ],
)
def test_nccl_version_is_parsed_only_if_unambiguous(pip_freeze_output, expected):
    assert parse_nccl_version(pip_freeze_output) == expected


def test_nccl_version_of_another_environment_is_read_from_its_packages(tmp_path):
    package_directory = tmp_path / "lib/python3.13/site-packages/nvidia_nccl_cu13-2.1.0.dist-info"
    package_directory.mkdir(parents=True)
    (package_directory / "METADATA").write_text("Name: nvidia-nccl-cu13\nVersion: 2.1.0\n")
    assert find_nccl_version(tmp_path) == "2.1.0"


def test_different_nccl_versions_are_rejected_before_any_rank_joins(monkeypatch):
    def record_first_update(engine_nccl_version):
        class NcclEngine(ScriptedEngine):
            async def start(self):
                return EngineInfo(nccl_version=engine_nccl_version)

        async def get_calls(pool):
            return pool.replicas[0].engine.calls

        return run_with_pool(get_calls, partial(NcclEngine, None))

    monkeypatch.setattr(FakeTrainerWorker, "nccl_version", "2.32.3")
    assert "init_weight_sync_group" in record_first_update("2.32.3")
    assert "init_weight_sync_group" in record_first_update(None)
    monkeypatch.delattr(FakeTrainerWorker, "init_weight_sync_group")
    with pytest.raises(UserError, match=r"trainer has NCCL 2\.32\.3 and engine-0 has NCCL 2\.30\.7"):
        record_first_update("2.30.7")
