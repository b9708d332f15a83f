"""Asynchronous training: rollouts run up to `algorithm.maxStaleness` steps ahead of the trainer."""

import asyncio
import itertools
from dataclasses import replace
from functools import partial

import pytest

from grpojob.errors import JobError
from grpojob.rollout.engines.base import EngineError, TokenDelta
from tests.utils.fake_engine import CRASH, EOS, REQUEST, ScriptedEngine, start_engine_pool
from tests.utils.trainers import build_on_policy_trajectories, create_trainer

AGENT_LOOP_SOURCE = """
import asyncio, string

async def chat(generate, messages, row):
    for _ in range(2):
        messages += [await generate(messages, stop=list(string.ascii_letters[::4]), max_new_tokens=40)]
        messages += [{"role": "user", "content": "More."}]
        await asyncio.sleep(0.15 * (row["answer"] % 3))
"""


def test_weights_update_within_an_episode_and_steps_wait_for_slow_episodes(project, grpojob):
    (project.directory / "loop.py").write_text(AGENT_LOOP_SOURCE)
    project.write_manifest(
        data={"shuffle": False},
        rollout={"agent": {"python": "loop.py:chat"}},
        algorithm={"maxStaleness": 2},
        trainer={"steps": 6, "promptsPerStep": 1},
    )
    grpojob("run")
    grpojob("run", "--set=trainer.steps=9")
    steps = [project.read_records(f"rollouts/step-{step:06d}.jsonl") for step in range(1, 10)]
    assert [[episode["group"] for episode in episodes] for episodes in steps] == [[step % 7] * 4 for step in range(9)]
    assert any(len(episode["weight_versions"]) > 1 for episodes in steps for episode in episodes)
    assert all(
        finished_count - 2 <= min(episode["weight_versions"])
        for finished_count, episodes in enumerate(steps)
        for episode in episodes
    )
    records = project.read_records()
    assert max(record["staleness_max"] for record in records) == 2 and records[6]["staleness_max"] == 0
    assert all((record["logprob_mismatch_max"] or 0) < 1e-4 for record in records)
    assert any(record["logprob_drift_mean"] > 1e-3 for record in records)


def test_resume_repeats_the_prompts_that_were_only_prefetched(project, grpojob):
    project.write_manifest(
        data={"shuffle": False},
        algorithm={"maxStaleness": 3},
        trainer={"steps": 4, "promptsPerStep": 1},
        checkpoint={"everySteps": 2},
    )
    grpojob("run")
    (project.output_directory / "checkpoints/step-000004").rename(project.directory / "removed")
    assert "resuming after step 2" in grpojob("run").stdout
    row_ids = [project.read_records(f"rollouts/step-00000{step}.jsonl")[0]["group"] for step in (1, 2, 3, 4)]
    assert row_ids == [0, 1, 2, 3]


def test_trainer_reweights_stale_tokens_and_rejects_older_ones():
    trainer = create_trainer(algorithm={"maxStaleness": 1})
    trajectories = build_on_policy_trajectories(trainer, (3, 1.0), error=1.0)
    trainer.version = 1
    stats = trainer.step(trajectories)
    assert (stats.logprob_mismatch_max, stats.logprob_drift_mean) == (None, pytest.approx(1, abs=1e-4))
    assert stats.loss == pytest.approx(-1 / 2.71828, abs=1e-4)
    with pytest.raises(JobError, match="weight version 0"):
        trainer.step(trajectories)


class PausingEngine(ScriptedEngine):
    """As in vLLM, a pause aborts running requests, and new ones are rejected until the update ends."""

    is_paused = False

    async def stream(self, request):
        if self.is_paused:
            raise EngineError("paused")
        for token in self._script(request):
            await asyncio.sleep(self._seconds_per_token)
            if self.is_paused:
                return
            yield TokenDelta([token], [0.0])

    async def pause(self):
        self.is_paused = True

    async def finish_update(self, version_label):
        await asyncio.sleep(0.002)
        self.is_paused = False


@pytest.mark.parametrize("colocated", [False, True])
def test_repeated_weight_updates_lose_no_completion_and_restart_no_engine(colocated):
    def generate_tokens(request):
        return [*range(len(request.prompt), 12), EOS]

    async def run_scenario():
        async with start_engine_pool(partial(PausingEngine, generate_tokens, 0.01), 2, colocated=colocated) as pool:
            completions = asyncio.gather(*(pool.generate(replace(REQUEST, group=group)) for group in range(4)))
            for version in itertools.takewhile(lambda _: not completions.done(), itertools.count(1)):
                await pool.weight_sync.prepare_for_training()
                await pool.weight_sync.update_weights(version)
                await asyncio.sleep(0.025 if version % 5 == 0 else 0.001)  # most updates precede the first token
            return await completions, pool.replacement_count, pool.replicas[0].engine.calls

    completions, replacement_count, calls = asyncio.run(run_scenario())
    assert replacement_count == 0
    assert ("sleep" in calls) == colocated
    for completion in completions:
        versions = [span.version for span in completion.spans]
        assert completion.tokens.tolist() == [*range(2, 12), EOS]
        assert len(versions) > 2
        assert versions == sorted(set(versions))


def test_replacement_engine_receives_no_weights_during_a_training_step():
    faults = [CRASH]

    async def run_scenario():
        async with start_engine_pool(partial(ScriptedEngine, lambda _: [faults.pop()] if faults else [EOS])) as pool:
            await pool.weight_sync.prepare_for_training()
            request_task = asyncio.create_task(pool.generate(REQUEST))
            await asyncio.sleep(0.3)
            calls = list(pool.replicas[0].engine.calls)
            await pool.weight_sync.update_weights(1)
            return calls, await request_task

    calls, completion = asyncio.run(run_scenario())
    assert (calls, completion.spans[0].version) == ([], 1)
