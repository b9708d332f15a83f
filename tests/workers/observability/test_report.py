import json
import re
import shutil
import time

import pytest
from typer.testing import CliRunner

from grpojob.entrypoints.cli import app
from grpojob.observability.report.builder import write_report
from tests.utils import tiny_models

FAILING_REWARDS_SOURCE = """
import os

def letters(response, row):
    if {condition}:
        raise RuntimeError("the grader is down")
    return 1 + len(response) % 3
"""


def read_page_data(run_directory):
    return json.loads(re.search('id="data"[^>]*>(.*?)</script>', (run_directory / "report.html").read_text())[1])


def read_findings(run_directory):
    findings = read_page_data(run_directory)["findings"]
    return [f"{finding['text']} {finding['advice']}".strip() for finding in findings]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, tiny_llama):
    """Return the directory of a real run with evaluations, and the seconds that the command took."""
    project = tiny_models.Project(tmp_path_factory.mktemp("report") / "project", tiny_llama)
    project.write_manifest(data={"eval": {"path": "train.jsonl"}}, trainer={"steps": 1})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.directory)
        start_time = time.monotonic()
        assert CliRunner().invoke(app, project.build_command("run")[1:], catch_exceptions=False).exit_code == 0
    return project.output_directory, time.monotonic() - start_time


@pytest.fixture
def run_directory(finished_run, tmp_path):
    return shutil.copytree(finished_run[0], tmp_path / "run")


def replace_step_fields(run_directory, **fields):
    (step,) = tiny_models.read_jsonl(run_directory / "metrics.jsonl")
    tiny_models.write_jsonl(run_directory / "metrics.jsonl", [step | fields])
    write_report(run_directory)


def test_zero_reward_findings_have_counts_and_note_changed_reward_code(project, grpojob):
    (project.directory / "rewards.py").write_text("def letters(response, label):\n    return 0 / (label - 1)")
    project.write_manifest(trainer={"promptsPerStep": 7, "steps": 2})
    grpojob("run")
    data = read_page_data(project.output_directory)
    length_count = sum(step["stop_reasons"]["length"] for step in project.read_records())
    assert [finding["text"] for finding in data["findings"] if finding["severity"] != "info"] == [
        "The judger letters failed on 8 of 56 training episodes from step 1 to step 2.",
        f"{length_count} of 56 episodes reached the token limit (length) from step 1 to step 2.",
        "The mean reward was 0 at every step.",
    ]
    assert "ZeroDivisionError" in read_findings(project.output_directory)[0]
    assert sum(len(group["episodes"]) for group in data["groups"]) == data["episodes"] == 56
    (project.directory / "rewards.py").write_text(tiny_models.REWARDS_SOURCE)
    assert "have changed since step 2" in grpojob("run", "--set=trainer.steps=3").stdout
    assert "The judgers or their code changed at step 3." in read_findings(project.output_directory)


def test_evaluation_judger_failure_is_reported_first_and_excluded_from_trend(project, grpojob):
    tiny_models.write_jsonl(
        project.directory / "test.jsonl", [{"prompt": f"{n}?", "answer": 0, "split": "test"} for n in range(3)]
    )
    condition = f"'split' in row and os.path.exists('{project.output_directory}/rollouts/step-000001.jsonl')"
    (project.directory / "rewards.py").write_text(FAILING_REWARDS_SOURCE.format(condition=condition))
    project.write_manifest(data={"eval": {"path": "test.jsonl"}}, trainer={"steps": 2})
    grpojob("run")
    findings = read_findings(project.output_directory)
    assert findings[0].startswith("The judger letters failed on 3 of 3 evaluation episodes at step 2.")
    assert "the grader is down" in findings[0]
    assert "Evaluation reward" not in str(findings)
    assert [point["reliable"] for point in read_page_data(project.output_directory)["evaluations"]] == [True, False]


def test_crash_is_reported_first_and_not_attributed_to_prompts(project, grpojob):
    (project.directory / "rewards.py").write_text(FAILING_REWARDS_SOURCE.format(condition="True"))
    project.write_manifest(trainer={"steps": 5, "promptsPerStep": 1})
    grpojob("run", expected_exit_code=1)
    findings = read_findings(project.output_directory)
    assert findings[0].startswith("The run failed after step 3: ") and "the grader is down" in findings[0]
    assert findings[1].startswith("The judger letters failed on 12 of 12 training episodes from step 1 to step 3.")
    assert "too hard" not in str(findings) and "was 0" not in str(findings)


def test_attempt_with_no_outcome_is_reported_as_running_or_killed(run_directory):
    tiny_models.write_jsonl(
        run_directory / "timeline.jsonl", tiny_models.read_jsonl(run_directory / "timeline.jsonl")[:-1]
    )
    write_report(run_directory)
    assert read_findings(run_directory)[0] == "The run has not ended: it is in progress, or was killed after step 1."


def test_unsubmitted_episodes_are_all_counted_before_any_other_advice(run_directory):
    replace_step_fields(run_directory, episodes=32, reward_mean=0.0, stop_reasons={"text_only": 28, "length": 4})
    findings = read_findings(run_directory)
    assert findings[0] == "32 of 32 episodes never submitted an answer at step 1: 28 text_only, 4 length."
    assert "rollout.agent.continueIfNotToolCall" in findings[1]
    assert "grpojob judge" not in str(findings)


def test_zero_reward_of_finished_episodes_points_to_the_judgers(run_directory):
    replace_step_fields(run_directory, reward_mean=0.0, stop_reasons={"eos": 8})
    assert "grpojob judge" in read_findings(run_directory)[0]


def test_training_trend_starts_at_the_last_change_of_the_judgers(run_directory):
    (step,) = tiny_models.read_jsonl(run_directory / "metrics.jsonl")
    rewards = [0.5, 0.5, 0.5, 0.5, 5, 4, 4, 3]
    steps = [
        step | {"step": index + 1, "reward_mean": reward, "rewards_digest": str(index // 4)}
        for index, reward in enumerate(rewards)
    ]
    tiny_models.write_jsonl(run_directory / "metrics.jsonl", steps)
    write_report(run_directory)
    expected = "Training reward went from 5 in the first quarter of the steps since that change to 3 in the last."
    assert expected in read_findings(run_directory)


def test_trend_of_rewards_near_float_max_does_not_overflow(run_directory):
    (step,) = tiny_models.read_jsonl(run_directory / "metrics.jsonl")
    steps = [step | {"step": step_number, "reward_mean": 1.5e308} for step_number in range(1, 9)]
    tiny_models.write_jsonl(run_directory / "metrics.jsonl", steps)
    write_report(run_directory)
    assert "Training reward went from 1.5e+308" in str(read_findings(run_directory))


def test_every_setting_in_the_advice_is_a_full_field_path():
    field_paths = set(
        re.findall(r"^\| `(\S+)` \|", (tiny_models.REPOSITORY_ROOT / "docs/fields.md").read_text(), re.MULTILINE)
    )
    source = (tiny_models.REPOSITORY_ROOT / "workers/grpojob/observability/report/findings.py").read_text()
    sentences = " ".join(re.findall(r'"([A-Z][^"{\n]*\.)"', source))
    settings = set(re.findall(r"[a-z]+(?:\[\])?(?:\.[a-zA-Z]+)+|\b[a-z]+[A-Z]\w*", sentences)) - {"run.log"}
    assert len(settings) > 15 and settings <= field_paths


def test_wall_time_has_every_phase_and_sums_to_the_duration_of_the_run(finished_run):
    run_directory, command_seconds = finished_run
    wall_time = read_page_data(run_directory)["wall_time"]
    assert set(wall_time) == {"start_up", "rollout", "train", "weight_sync", "eval", "checkpoint", "export", "other"}
    elapsed_seconds = tiny_models.read_jsonl(run_directory / "timeline.jsonl")[-1]["elapsed_seconds"]
    assert sum(wall_time.values()) == pytest.approx(elapsed_seconds)
    assert min(wall_time.values()) > 0 and elapsed_seconds < command_seconds


def test_run_without_a_timeline_has_a_report(run_directory):
    (run_directory / "timeline.jsonl").unlink()
    write_report(run_directory)
    assert read_page_data(run_directory)["wall_time"] == {}
    assert read_findings(run_directory)[-1].startswith("A step takes ")


def test_evaluations_before_a_change_of_inputs_are_not_compared(run_directory):
    baseline, final = tiny_models.read_jsonl(run_directory / "eval.jsonl")
    series = [baseline | {"reward_mean": 0.25, "changed": ["data.eval"]}, final | {"reward_mean": 0.5}]
    tiny_models.write_jsonl(run_directory / "eval.jsonl", [baseline | {"reward_mean": 0.9}, final, *series])
    write_report(run_directory)
    assert "Evaluation reward went from 0.25 at step 0 to 0.5 at step 1." in read_findings(run_directory)
    assert "inputs changed: data.eval" in str(read_findings(run_directory))


@pytest.mark.parametrize("name", ["metrics.jsonl", "eval.jsonl", "timeline.jsonl", "rollouts/step-000001.jsonl"])
def test_invalid_lines_are_listed_and_change_nothing_else(run_directory, name):
    expected = read_page_data(run_directory)
    invalid_lines = [b'{"step": 1, "rew', b"[]", b"{}", b'{"step": "one"}', b"\xff\x00", b"", b"[" * 100_000]
    path = run_directory / name
    path.write_bytes(b"\n".join([*invalid_lines, path.read_bytes()]) + b'{"cut by a kill')
    write_report(run_directory)
    actual = read_page_data(run_directory)
    message = f"{name} has invalid lines, which this report omits: 1, 2, 3, 4, 5 and 1 more."
    actual["findings"].remove({"text": message, "advice": "", "severity": "warning"})
    assert actual == expected | {"name": "run"}


def test_report_of_large_run_is_bounded_and_includes_rare_stop_reason(run_directory):
    (step,) = tiny_models.read_jsonl(run_directory / "metrics.jsonl")
    episode = tiny_models.read_jsonl(run_directory / "rollouts/step-000001.jsonl")[0]
    steps = [step | {"step": step_number, "stop_reasons": {"eos": 200}} for step_number in range(1, 101)]
    steps[41]["stop_reasons"] = {"eos": 199, "repetition": 1}
    tiny_models.write_jsonl(run_directory / "metrics.jsonl", steps)
    episode["messages"] = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "<" * 1000}]
    for step_number in range(1, 101):
        episodes = [episode | {"group": index // 8, "stop_reason": "eos"} for index in range(200)]
        episodes[-1]["stop_reason"] = "repetition" if step_number == 42 else "eos"
        tiny_models.write_jsonl(run_directory / f"rollouts/step-{step_number:06d}.jsonl", episodes)
    assert write_report(run_directory).stat().st_size < 10_000_000
    groups = read_page_data(run_directory)["groups"]
    assert [group["step"] for group in groups if "repetition" in str(group["episodes"])] == [42]
    assert groups[0]["step"] == 100


def test_group_too_large_for_the_page_keeps_each_stop_reason_and_its_count(run_directory):
    episode = tiny_models.read_jsonl(run_directory / "rollouts/step-000001.jsonl")[0] | {"stop_reason": "eos"}
    episodes = [episode | {"response": "x" * 4000} for _ in range(512)]
    episodes[-1]["stop_reason"] = "length"
    tiny_models.write_jsonl(run_directory / "rollouts/step-000001.jsonl", episodes)
    write_report(run_directory)
    (group,) = read_page_data(run_directory)["groups"]
    assert (group["episode_count"], len(group["episodes"])) == (512, 64)
    assert {episode["stop_reason"] for episode in group["episodes"]} == {"eos", "length"}


def test_report_rejects_directory_without_a_run(tmp_path):
    result = CliRunner().invoke(app, ["report", str(tmp_path)])
    assert result.exit_code == 2 and f"{tmp_path} is not a run directory" in result.stderr.replace("\n", "")
