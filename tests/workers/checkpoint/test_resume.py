"""What an exit saves, and what a resumed run continues from."""

import json
import os
import shutil
import signal
from collections import Counter

import pytest

from grpojob.errors import JobError, UserError
from grpojob.storage.layout import list_checkpoint_steps
from grpojob.utils.signals import ShutdownRequested
from tests.utils import tiny_models
from tests.utils.simulated_runs import SimulatedRuns

EVAL_DATA = {"eval": {"path": "test.jsonl"}}


@pytest.fixture
def runs(project, monkeypatch):
    tiny_models.write_jsonl(project.directory / "test.jsonl", [{"prompt": "One", "answer": 1}])
    return SimulatedRuns(project, monkeypatch)


def create_fault(failing_phase, failing_step, error):
    def inject_fault(phase, step):
        if phase == failing_phase and step >= failing_step:
            raise error

    return inject_fault


def read_row_ids(project, step):
    return [episode["group"] for episode in project.read_records(f"rollouts/step-{step:06d}.jsonl")][::2]


@pytest.mark.parametrize("phase", ["rollout", "train", "weight_sync"])
@pytest.mark.parametrize("error", [JobError("fault"), MemoryError("fault"), BrokenPipeError("fault")])
def test_any_exception_saves_the_last_finished_step(project, runs, phase, error):
    with pytest.raises(type(error), match="fault"):
        runs.run_job(inject_fault=create_fault(phase, 2, error), trainer={"steps": 4})
    assert list_checkpoint_steps(project.output_directory) == [2]
    assert [line["step"] for line in project.read_records()] == [1, 2]


def test_weights_that_a_failed_step_changed_are_not_saved(project, runs):
    def fail_after_update(phase, step):
        if (phase, step) == ("train", 2):
            runs.trainer.finished_step = None
            raise RuntimeError("second update")

    with pytest.raises(RuntimeError, match="second update"):
        runs.run_job(inject_fault=fail_after_update)
    assert list_checkpoint_steps(project.output_directory) == []
    assert "cannot save step 2" in (project.output_directory / "run.log").read_text()


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGUSR1, signal.SIGXCPU])
def test_repeated_notice_signal_saves_the_last_finished_step(project, runs, signal_number):
    def send_signal(phase, step):
        if step >= 2:
            os.kill(os.getpid(), signal_number)

    previous_handler = signal.signal(signal_number, signal.SIG_DFL)
    try:
        with pytest.raises(ShutdownRequested) as raised:
            runs.run_job(inject_fault=send_signal, trainer={"steps": 50})
    finally:
        signal.signal(signal_number, previous_handler)
    assert raised.value.exit_code == 128 + signal_number
    assert (
        list_checkpoint_steps(project.output_directory) == [runs.trainer.finished_step] == [len(project.read_records())]
    )


@pytest.mark.parametrize(
    ("name", "original_bytes", "corrupt_bytes"),
    [
        ("weights.safetensors", b"\3", b"\0"),
        ("optimizer.safetensors", b"\3", b"\7"),
        ("checkpoint.json", b"[6]", b"[5]"),
    ],
)
def test_checksum_mismatch_falls_back_to_the_previous_checkpoint(project, runs, name, original_bytes, corrupt_bytes):
    runs.run_job(checkpoint={"everySteps": 1})
    path = project.output_directory / "checkpoints/step-000003" / name
    path.write_bytes(path.read_bytes().replace(original_bytes, corrupt_bytes, 1))
    runs.run_job(trainer={"steps": 4})
    assert f"checksum mismatch in {name}" in (project.output_directory / "run.log").read_text()
    assert (project.output_directory / "checkpoints/damaged-step-000003-1" / name).exists()
    assert [line["step"] for line in project.read_records("superseded/records-after-step-000002-1/metrics.jsonl")] == [
        3
    ]
    assert [line["step"] for line in project.read_records()] == [1, 2, 3, 4]


@pytest.mark.parametrize("invalid_line", [b"note", b"\0\xff\0", b"[1]", b"{}", b'{"step": 1}', b"[" * 100_000])
def test_invalid_lines_are_moved_and_the_run_resumes(project, runs, invalid_line):
    runs.run_job(data=EVAL_DATA)
    for name in ("metrics.jsonl", "eval.jsonl", "rollouts/step-000002.jsonl"):
        path = project.output_directory / name
        path.write_bytes(path.read_bytes().replace(b"\n", b"\n" + invalid_line + b"\n", 1))
    runs.run_job(data=EVAL_DATA, trainer={"steps": 4})
    assert [line["step"] for line in project.read_records()] == [1, 2, 3, 4]
    assert [line["step"] for line in project.read_records("eval.jsonl")] == [0, 3, 4]
    backups = project.output_directory.glob("superseded/records-*/*")
    assert {path.name: path.read_bytes() for path in backups} == dict.fromkeys(
        ["metrics.jsonl", "eval.jsonl"], invalid_line + b"\n"
    )


@pytest.mark.parametrize(("first_weight", "second_weight", "expected_count"), [(3, 1, 6), (1, 3, 9), (0.5, 2, 8)])
def test_changed_mix_weights_apply_from_the_next_step(project, runs, first_weight, second_weight, expected_count):
    for steps, weight in ((10, first_weight), (13, second_weight)):
        runs.run_job(
            data={"mix": [{"path": "test.jsonl", "weight": weight}]}, trainer={"steps": steps, "promptsPerStep": 12}
        )
    assert [read_row_ids(project, step).count(7) for step in (11, 12, 13)] == [expected_count] * 3


@pytest.mark.parametrize("staleness", [1, 3])
@pytest.mark.parametrize("shuffle", [False, True])
def test_each_row_is_trained_once_per_epoch_across_resumes_with_resampling(project, runs, staleness, shuffle):
    rows = [{"prompt": "x" * (100 if index % 11 == 5 else 1)} for index in range(120)]
    tiny_models.write_jsonl(project.directory / "train.jsonl", rows)
    changes = {
        "data": {"shuffle": shuffle, "maxPromptTokens": 50},
        "algorithm": {"maxStaleness": staleness, "maxRefills": 2},
        "trainer": {"steps": 10, "promptsPerStep": 3},
    }
    has_gaps = False
    for step in (2, 3, 6):
        with pytest.raises(RuntimeError):
            runs.run_job(inject_fault=create_fault("train", step, RuntimeError()), **changes)
        has_gaps |= "skipped" in (project.output_directory / f"checkpoints/step-{step:06d}/checkpoint.json").read_text()
    runs.run_job(**changes)
    row_counts = Counter(row_id for step in range(1, 11) for row_id in read_row_ids(project, step))
    assert has_gaps and set(row_counts.values()) == {1}
    sampler_state = json.loads((project.output_directory / "checkpoints/step-000010/checkpoint.json").read_text())[
        "data"
    ]
    assert sampler_state["visited"] == [
        len(row_counts) + sum(line["dropped_prompts"] for line in project.read_records())
    ]
    assert "skipped" not in sampler_state


@pytest.mark.parametrize(
    ("rows", "changes", "expected_change"),
    [
        ([{"prompt": "Two", "answer": 1}], {}, "data.eval"),
        ([{"prompt": "One", "answer": 1, "tests": ["new"]}], {}, "data.eval"),
        ([{"prompt": "One", "answer": 1}], {"evaluation": {"sampling": {"maxNewTokens": 5}}}, "evaluation"),
    ],
)
def test_changed_evaluation_input_starts_a_new_series_from_the_base_model(
    project, runs, rows, changes, expected_change
):
    runs.run_job(data=EVAL_DATA)
    tiny_models.write_jsonl(project.directory / "test.jsonl", rows)
    for steps in (5, 6):
        runs.run_job(data=EVAL_DATA, trainer={"steps": steps}, **changes)
    lines = project.read_records("eval.jsonl")
    assert [line["step"] for line in lines] == [line["reward_mean"] for line in lines] == [0, 3, 0, 3, 5, 6]
    assert [line.get("changed") for line in lines] == [None, None, [expected_change], None, None, None]


def test_model_change_before_the_first_step_replaces_the_baseline(project, runs, tiny_llama):
    with pytest.raises(RuntimeError):
        runs.run_job(data=EVAL_DATA, inject_fault=create_fault("train", 0, RuntimeError()))
    runs.run_job(data=EVAL_DATA, model={"name": str(shutil.copytree(tiny_llama, project.directory / "other"))})
    assert [(line["step"], line.get("changed")) for line in project.read_records("eval.jsonl")] == [
        (0, ["model"]),
        (3, None),
    ]


def test_changed_base_weights_are_rejected_and_copied_ones_are_accepted(project, runs, tiny_llama):
    runs.run_job()
    (project.directory / "model").unlink()
    weights_path = shutil.copytree(tiny_llama, project.directory / "model") / "model.safetensors"
    runs.run_job(trainer={"steps": 4})
    stat = weights_path.stat()
    content = bytearray(weights_path.read_bytes())
    content[len(content) // 2] ^= 1
    weights_path.write_bytes(content)
    os.utime(weights_path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(UserError, match="base model's weights have changed"):
        runs.run_job(trainer={"steps": 5})


@pytest.mark.parametrize(
    ("steps", "skipped_steps", "last_step"), [(9, range(1, 10), 3), (9, range(3, 10), 5), (2, [1, 2], 2)]
)
def test_non_finite_gradients_fail_the_job_and_its_rerun(project, runs, steps, skipped_steps, last_step):
    for attempt in range(2):
        with pytest.raises(JobError, match="gradient was not finite"):
            runs.run_job(trainer={"steps": steps}, skipped_steps=skipped_steps)
        assert len(project.read_records()) == min(last_step + attempt, steps)
    assert not (project.output_directory / "model").exists()
    runs.run_job(trainer={"steps": 10})


def test_occasional_non_finite_gradients_do_not_fail_the_job(project, runs):
    runs.run_job(trainer={"steps": 6}, skipped_steps=[1, 2, 4, 6])
    assert (project.output_directory / "run.log").read_text().count("skipped 1 update") == 4


def test_export_includes_the_chat_template_that_the_job_trained_with(project, runs):
    template = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
    (project.directory / "custom.jinja").write_text(template)
    runs.run_job(model={"chatTemplate": "custom.jinja"})
    assert (project.output_directory / "model/chat_template.jinja").read_text() == template
