"""No sequence of runs, kills, errors, spec edits and user actions loses an export, a record or a user's file."""

import os
import random
import shutil
from collections import Counter
from contextlib import suppress

import pytest

from grpojob.errors import JobError, UserError
from grpojob.storage.layout import list_checkpoint_steps
from tests.utils.simulated_runs import SimulatedKill, SimulatedRuns, read_files

SEED_COUNT = int(os.environ.get("RETENTION_SEED_COUNT", "6"))
ACTION_COUNT = 24
USER_FILE_NAMES = [
    *("notes.txt", ".writer-notes-1/notes.txt", "superseded/notes.txt", "model/model-q4.gguf", "model/eval/score.json"),
    *("model/config.json", "rollouts/notes.txt", "rollouts/step-{step}.jsonl", "rollouts/step-{step:06d}.jsonl"),
    *("checkpoints/step-{step}/notes.txt", "checkpoints/step-{step:06d}-best/weights.safetensors"),
    *("checkpoints/step-{step:06d}/notes.txt", "checkpoints/step-{step:06d}/weights.safetensors"),
    *("checkpoints/step-{step:06d}/weights-1.safetensors", "checkpoints/step-{step:06d}/checkpoint.json"),
]
DELETED_PATTERNS = [
    *("checkpoints", "checkpoints/step-*", "checkpoints/step-*", "checkpoints/*/*", "model", "model/*", "model/.*"),
    *("rollouts", "rollouts/*", "metrics.jsonl", "eval.jsonl", "superseded"),
]


class Scenario:
    """A seeded sequence of actions on one output directory, which checks after each run that nothing was lost."""

    def __init__(self, runs, output_directory, seed):
        self._runs = runs
        self._output_directory = output_directory
        self._random = random.Random(seed)
        self._steps = 2
        self._user_file_count = 0
        self._protected_contents = set()
        self.outcome_counts = Counter()

    def perform_action(self):
        actions = [self._run_job, self._write_user_file, self._delete_path, self._append_invalid_line]
        weights = [12, 6, 2, 1] if (self._output_directory / "run.json").exists() else [1, 0, 0, 0]
        (action,) = self._random.choices(actions, weights)
        action()

    def _list_stored_contents(self):
        """Return every stored line, except in staging directories, which the next attempt deletes."""
        files = read_files(self._output_directory).items()
        contents = [data for path, data in files if ".writer-" not in str(path) or "notes-1" in str(path)]
        return {line for data in contents for line in data.splitlines()}

    def _write_user_file(self):
        name = self._random.choice(USER_FILE_NAMES).format(step=self._random.randint(1, self._steps + 2))
        self._user_file_count += 1
        content = f"user file {self._user_file_count}".encode()
        (self._output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self._output_directory / name).write_bytes(content)
        self._protected_contents = (self._protected_contents | {content}) & self._list_stored_contents()

    def _append_invalid_line(self):
        self._user_file_count += 1
        line = self._random.choice(["note %d", "[%d]", '{"step": "%dx"}']).encode() % self._user_file_count
        with (self._output_directory / self._random.choice(["metrics.jsonl", "eval.jsonl"])).open("ab") as file:
            file.write(b"\n" + line + b"\n")
        self._protected_contents.add(line)

    def _delete_path(self):
        paths = sorted(self._output_directory.glob(self._random.choice(DELETED_PATTERNS)))
        for path in self._random.sample(paths, min(len(paths), 1)):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        self._protected_contents &= self._list_stored_contents()

    def _run_job(self):
        generator = self._random
        self._steps = max(self._steps + generator.choice([-1, 0, 0, 1, 2, 3]), 1)
        keep_count = generator.randint(1, 2)
        changes = {
            "seed": int(generator.random() < 0.05),
            "data": {"eval": {"path": generator.choice(["a.jsonl"] * 5 + ["b.jsonl"])}},
            "trainer": {"steps": self._steps, "promptsPerStep": 1},
            "checkpoint": {"everySteps": generator.randint(1, 3), "keep": keep_count},
        }
        faults = [generator.choice([None, None, "rollout", "train", "weight_sync", "checkpoint", "export"])]
        fault_step = generator.randint(self._steps - 2, self._steps)

        def fail_once(phase, step):
            if phase in faults and step >= fault_step:
                faults.clear()
                raise RuntimeError("injected")

        files_before = read_files(self._output_directory)
        try:
            kill_at_call = generator.randrange(70) if generator.random() < 0.5 else None
            self._runs.run_job(inject_fault=fail_once, kill_at_call=kill_at_call, **changes)
        except SimulatedKill:
            self.outcome_counts["killed"] += 1
        except UserError:
            self.outcome_counts["rejected"] += 1
            assert self._drop_staging(read_files(self._output_directory)) == self._drop_staging(files_before)
        except RuntimeError as error:
            self.outcome_counts["failed"] += 1
            assert str(error) == "injected"
            assert max(list_checkpoint_steps(self._output_directory), default=0) >= self._runs.trainer.finished_step
        else:
            self.outcome_counts["succeeded"] += 1
            assert (self._output_directory / "model/model.safetensors").read_text().startswith(f"step {self._steps},")
            assert list_checkpoint_steps(self._output_directory)[-1] == self._steps
            assert len(list_checkpoint_steps(self._output_directory)) <= keep_count
        assert self._protected_contents - self._list_stored_contents() == set()
        for name in ("model/model.safetensors", "metrics.jsonl", "eval.jsonl"):
            with suppress(FileNotFoundError):
                self._protected_contents.update(filter(None, (self._output_directory / name).read_bytes().splitlines()))

    @staticmethod
    def _drop_staging(files):
        return {path: data for path, data in files.items() if ".writer-" not in str(path)}


@pytest.fixture
def runs(project, monkeypatch):
    return SimulatedRuns(project, monkeypatch)


def test_no_sequence_of_actions_loses_an_export_or_a_user_file(project, runs):
    for name in ("a", "b"):
        (project.directory / f"{name}.jsonl").write_text(f'{{"prompt": "{name}"}}\n')
    outcome_counts = Counter()
    for seed in range(SEED_COUNT):
        project.output_directory = project.directory / f"seed-{seed}"
        if seed % 3 == 0:
            for name in ("checkpoints", "rollouts"):
                (target := project.directory / f"disk-{seed}" / name).mkdir(parents=True)
                project.output_directory.mkdir(exist_ok=True)
                (project.output_directory / name).symlink_to(target)
        scenario = Scenario(runs, project.output_directory, seed)
        for _ in range(ACTION_COUNT):
            scenario.perform_action()
        outcome_counts += scenario.outcome_counts
    assert min(outcome_counts[name] for name in ("succeeded", "failed", "killed", "rejected")) >= SEED_COUNT // 2


@pytest.mark.parametrize("deleted_names", [["checkpoints"], ["checkpoints", "model"], ["checkpoints", "metrics.jsonl"]])
def test_run_without_its_checkpoints_is_rejected_unchanged(project, runs, deleted_names):
    runs.run_job()
    for name in deleted_names:
        (project.output_directory / name).rename(project.directory / f"deleted-{name}")
    files_before = read_files(project.output_directory)
    for steps in (3, 5):
        with pytest.raises(UserError, match="checkpoints are missing"):
            runs.run_job(trainer={"steps": steps})
    assert read_files(project.output_directory) == files_before


def test_finished_run_exports_again_only_if_a_file_is_missing(project, runs):
    runs.run_job()
    (project.output_directory / "model/config.json").write_text("edit")
    files_before = read_files(project.output_directory / "model")
    runs.run_job()
    assert read_files(project.output_directory / "model") == files_before
    (project.output_directory / "model/model.safetensors").unlink()
    runs.run_job()
    assert (project.output_directory / "model/model.safetensors").read_text() == "step 3, export 1"
    assert (project.output_directory / "superseded/model-step-000003-1/config.json").read_text() == "edit"


def test_truncated_export_is_written_again(project, runs):
    runs.run_job()
    (project.output_directory / "model/model.safetensors").write_text("step")
    runs.run_job()
    assert (project.output_directory / "model/model.safetensors").read_text() == "step 3, export 1"


def test_pruning_keeps_a_modified_checkpoint_and_a_linked_one(project, runs):
    runs.run_job(checkpoint={"everySteps": 1, "keep": 3})
    checkpoints = project.output_directory / "checkpoints"
    (checkpoints / "step-000001").symlink_to((checkpoints / "step-000001").rename(project.directory / "archive"))
    with (checkpoints / "step-000002/weights.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"edit")
    runs.run_job(trainer={"steps": 4}, checkpoint={"keep": 1})
    assert sorted(path.name for path in checkpoints.iterdir()) == [
        "damaged-step-000002-1",
        "step-000001",
        "step-000004",
    ]
    assert len(list((project.directory / "archive").iterdir())) == 3


def test_new_file_systems_are_usable_as_output_and_checkpoint_directories(project, runs, tmp_path):
    for directory in (project.output_directory, tmp_path / "disk"):
        (directory / "lost+found").mkdir(parents=True)
    (project.output_directory / "checkpoints").symlink_to(tmp_path / "disk")
    runs.run_job(checkpoint={"everySteps": 1})
    assert sorted(path.name for path in (tmp_path / "disk").iterdir()) == ["lost+found", "step-000002", "step-000003"]

    (tmp_path / "disk").rename(tmp_path / "unmounted")
    with pytest.raises(UserError, match="check that its disk is mounted"):
        runs.run_job()


def test_linked_export_is_rejected_before_training_only_if_it_must_be_replaced(project, runs):
    runs.run_job()
    (project.output_directory / "model").symlink_to(
        (project.output_directory / "model").rename(project.directory / "moved")
    )
    runs.run_job()
    with pytest.raises(JobError, match="model is a symbolic link"):
        runs.run_job(trainer={"steps": 4})
    assert runs.trainer.finished_step == 0
