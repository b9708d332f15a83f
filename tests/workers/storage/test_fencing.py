"""A stale attempt cannot modify the run directory."""

import asyncio
from contextlib import ExitStack

import pytest

from grpojob.checkpoint.manager import CheckpointManager
from grpojob.errors import JobError
from grpojob.storage.layout import METRICS_FILE
from grpojob.storage.local import FencingToken
from grpojob.storage.run_directory import RunDirectory


class TextTrainer:
    """Saves `text` as its weights, and then calls `after_write` with the staging directory."""

    rank_count = 1

    def __init__(self, text, after_write):
        self._text = text
        self._after_write = after_write

    async def save_checkpoint(self, directory):
        (directory / "weights.safetensors").write_text(self._text)
        await self._after_write(directory)


def open_attempt(path, attempt, job_id="job"):
    return RunDirectory(path, {}, FencingToken(job_id, attempt))


async def save_checkpoint(run_directory, step, text, after_write=lambda _: asyncio.sleep(0)):
    await CheckpointManager(run_directory).save_checkpoint(TextTrainer(text, after_write), step, sampler_state={})


@pytest.mark.parametrize("is_linked", [False, True])
def test_stale_attempt_cannot_write_after_a_later_one_starts(tmp_path, tmp_path_factory, is_linked):
    if is_linked:
        (tmp_path / "checkpoints").symlink_to(tmp_path_factory.mktemp("disk"))

    def expect_fenced():
        return pytest.raises(JobError, match="a later attempt has taken over")

    async def run_attempts(exit_stack):
        async def start_later_attempt(stale_staging_directory):
            current = exit_stack.enter_context(open_attempt(tmp_path, 2))
            current.truncate_after_step(1)
            await save_checkpoint(current, 2, "new")
            stale_staging_directory.mkdir(parents=True)  # as a trainer's `save_pretrained` would

        stale = exit_stack.enter_context(open_attempt(tmp_path, 1))
        stale.begin_attempt(0)
        stale.truncate_after_step(0)
        await save_checkpoint(stale, 1, "old")
        with expect_fenced():
            await save_checkpoint(stale, 2, "old", after_write=start_later_attempt)
        with expect_fenced():
            stale.append_record(METRICS_FILE, {"step": 2})
        with expect_fenced():
            await save_checkpoint(stale, 3, "")
        with expect_fenced():
            stale.write_rollouts(2, [])
        with expect_fenced():
            CheckpointManager(stale).prune_oldest(keep_count=1)

    with ExitStack() as exit_stack:
        asyncio.run(run_attempts(exit_stack))
        weight_paths = sorted(tmp_path.glob("checkpoints/step-*/weights.*"))
        assert [path.read_text() for path in weight_paths] == ["old", "new"]
        assert (tmp_path / METRICS_FILE).read_bytes() == b""


@pytest.mark.parametrize(("attempt", "job_id"), [(1, "job"), (2, "job"), (9, "other")])
def test_only_a_later_attempt_of_the_same_job_takes_over(tmp_path, attempt, job_id):
    with open_attempt(tmp_path, 2) as owner:
        with pytest.raises(JobError, match="another process"), open_attempt(tmp_path, attempt, job_id):
            pass
        asyncio.run(save_checkpoint(owner, 1, "complete"))
        assert CheckpointManager(owner).list_steps() == [1]
