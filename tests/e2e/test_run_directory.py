"""The run directory under a closed terminal, a failing judger, kills and an upgrade from the first release."""

import os
import pty
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

from grpojob.storage.layout import list_checkpoint_steps
from tests.e2e import releases
from tests.utils import tiny_models
from tests.utils.processes import wait_until
from tests.utils.simulated_runs import SimulatedKill, SimulatedRuns, read_files

FAILS_AFTER_STEP_2 = """
def letters(completions, trainer_state):
    assert trainer_state.global_step < 2
    return [count_letters(text if isinstance(text, str) else text[0]["content"]) for text in completions]
"""


def count_steps(project):
    path = project.output_directory / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def test_training_continues_without_its_terminal_and_saves_on_sighup_to_its_process_group(project):
    project.write_manifest(trainer={"steps": 100_000}, checkpoint={"everySteps": 100_000})
    controller, terminal = pty.openpty()
    options = {"stdout": terminal, "stderr": terminal, "env": os.environ | {"TERM": "xterm"}}
    with subprocess.Popen(project.build_command("run"), start_new_session=True, **options) as process:
        try:
            os.close(terminal)
            while not count_steps(project):
                os.read(controller, 1 << 16)
            os.close(controller)
            step_count = count_steps(project)
            wait_until("more steps", lambda: count_steps(project) > step_count + 3)
            os.killpg(process.pid, signal.SIGHUP)
            assert process.wait(60) == 128 + signal.SIGHUP
        finally:
            process.kill()
    assert list_checkpoint_steps(project.output_directory) == [count_steps(project)]


def test_run_directory_of_the_first_release_resumes_to_the_same_weights(project, grpojob, tmp_path):
    project.write_manifest(
        data={"eval": {"path": "train.jsonl"}, "mix": [{"path": "train.jsonl", "weight": 0.3}]},
        trainer={"steps": 5},
        checkpoint={"everySteps": 1},
    )
    (tmp_path / "source").mkdir()
    environment = os.environ | {"PYTHONPATH": releases.extract_first_release(tmp_path / "source")}
    # The installed script imports a module that the first release does not have.
    arguments = project.build_command("run", "--set=trainer.steps=2")[1:]
    subprocess.run([sys.executable, "-m", "grpojob", *arguments], env=environment, check=True)
    assert "checksum" not in (project.output_directory / "checkpoints/step-000002/checkpoint.json").read_text()
    first_weights = (project.output_directory / "model/model.safetensors").read_bytes()
    first_records = project.read_records()
    (project.output_directory / "model/model-q4.gguf").write_text("quantized")
    (project.output_directory / "checkpoints/step-000001/notes.txt").write_text("notes")

    assert "resuming after step 2" in grpojob("run").stdout
    grpojob("run", "--output", "reference")
    weights_name = "model/model.safetensors"
    assert (project.output_directory / weights_name).read_bytes() == (
        tmp_path / "reference" / weights_name
    ).read_bytes()
    assert (project.output_directory / "superseded/model-1/model.safetensors").read_bytes() == first_weights
    assert (project.output_directory / "model/model-q4.gguf").read_text() == "quantized"
    assert [path.name for path in (project.output_directory / "checkpoints/step-000001").iterdir()] == ["notes.txt"]
    assert list_checkpoint_steps(project.output_directory) == [4, 5]
    assert project.read_records()[:2] == first_records
    assert [line["step"] for line in project.read_records("eval.jsonl")] == [0, 2, 5]


def test_failing_judger_loses_no_step_and_its_fix_gets_a_new_baseline(project, grpojob):
    project.write_manifest(data={"eval": {"path": "train.jsonl"}}, trainer={"steps": 3, "learningRate": 1e-2})
    grpojob("run", "--output", "reference")
    (project.directory / "rewards.py").write_text(
        tiny_models.REWARDS_SOURCE.replace("letters", "count_letters") + FAILS_AFTER_STEP_2
    )
    assert "saved step 2 before exiting" in grpojob("run", expected_exit_code=1).stdout
    (project.directory / "rewards.py").write_text(tiny_models.REWARDS_SOURCE)
    assert "resuming after step 2" in grpojob("run").stdout

    reference_directory = project.directory.parent / "reference"
    weights_name = "model/model.safetensors"
    assert (project.output_directory / weights_name).read_bytes() == (reference_directory / weights_name).read_bytes()
    expected_baseline, expected_final = tiny_models.read_jsonl(reference_directory / "eval.jsonl")
    _, baseline, resumed, final = project.read_records("eval.jsonl")
    assert (baseline, resumed["step"], final) == (expected_baseline | {"changed": ["judgers"]}, 2, expected_final)


def test_kill_at_every_file_system_call_of_an_extended_run_loses_nothing(project, monkeypatch):
    runs = SimulatedRuns(project, monkeypatch)
    changes = {"checkpoint": {"keep": 1}}
    runs.run_job(trainer={"steps": 1}, **changes)
    contents = {"model/model-q4.gguf": b"gguf", "model/config.json": b"edit", "checkpoints/step-000001/note": b"note"}
    for name, content in contents.items():
        (project.output_directory / name).write_bytes(content)
    expected_contents = {*contents.values(), *runs.trainer.exports}
    original_directory = project.output_directory
    for call_index in range(1000):
        project.output_directory = shutil.copytree(original_directory, project.directory / f"copy-{call_index}")
        with suppress(SimulatedKill):
            runs.run_job(trainer={"steps": 2}, kill_at_call=call_index, **changes)
            break
        runs.run_job(trainer={"steps": 2}, **changes)
        assert expected_contents <= set(read_files(project.output_directory).values())
        assert list_checkpoint_steps(project.output_directory) == [2]
        assert not list(project.output_directory.glob(".writer-*/lock"))
    assert 20 < call_index < 100
    files = read_files(project.output_directory)
    actual_contents = {str(path.relative_to(project.output_directory)): data for path, data in files.items()}
    assert (
        actual_contents.items()
        >= {
            "model/model-q4.gguf": b"gguf",
            "model/config.json": b"{}",
            "checkpoints/step-000001/note": b"note",
            "superseded/model-step-000001-1/config.json": b"edit",
            "superseded/model-step-000001-1/model.safetensors": b"step 1, export 0",
        }.items()
    )
