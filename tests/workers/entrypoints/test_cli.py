"""The commands `run`, `validate`, `eval` and `judge`, on a tiny model."""

import itertools
import json
import os

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from grpojob.entrypoints.cli import app
from grpojob.storage.local import AtomicWriter
from tests.utils import tiny_models
from tests.utils.loopback_hub import LoopbackHub

EVAL_DATA = {"eval": {"path": "train.jsonl"}}
AGENT_LOOP_SOURCE = """
import asyncio, random, string

async def chat(generate, messages):
    for _ in range(3):
        messages += [await generate(messages, stop=list(string.ascii_letters[::4]), max_new_tokens=30)]
        await asyncio.sleep(random.random() / 20)
        messages += [{"role": "user", "content": "More."}]
"""


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_run_improves_reward_and_writes_documented_files(project, grpojob):
    project.write_manifest(
        data=EVAL_DATA,
        trainer={"steps": 12, "learningRate": 1e-2},
        evaluation={"everySteps": 5},
        checkpoint={"everySteps": 5, "keep": 2},
    )
    log = grpojob("run").stdout
    assert "step 12/12  reward" in log and "\x1b" not in log

    steps = project.read_records()
    evaluations = project.read_records("eval.jsonl")
    assert [record["step"] for record in steps] == list(range(1, 13))
    assert [record["step"] for record in evaluations] == [0, 5, 10, 12]
    assert evaluations[-1]["reward_mean"] > evaluations[0]["reward_mean"] + 0.3
    for record in steps:
        episodes = project.read_records(f"rollouts/step-{record['step']:06d}.jsonl")
        assert [episode["group"] for episode in episodes] == [episodes[0]["group"]] * 4 + [episodes[4]["group"]] * 4
        assert sum(episode["reward"] for episode in episodes) / 8 == pytest.approx(record["reward_mean"])
        assert sum(episode["completion_tokens"] for episode in episodes) == record["completion_tokens"]
        assert sum(record["stop_reasons"].values()) == 8
        assert record["logprob_mismatch_max"] < 1e-3
    assert sorted(path.name for path in (project.output_directory / "checkpoints").iterdir()) == [
        "step-000010",
        "step-000012",
    ]

    AutoModelForCausalLM.from_pretrained(project.output_directory / "model")
    assert AutoTokenizer.from_pretrained(project.output_directory / "model").chat_template
    summary = json.loads(grpojob("eval", "--model", "project/out/model").stdout.splitlines()[-1])
    assert summary["reward_mean"] == evaluations[-1]["reward_mean"]


def test_resumed_run_matches_uninterrupted_run(project, grpojob):
    project.write_manifest(trainer={"steps": 6}, algorithm={"klCoef": 0.1})
    grpojob("run", "--output", "uninterrupted")
    grpojob("run", "--set", "trainer.steps=3")
    with (project.output_directory / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 4, "stop_reasons": {}}\n{"step": 5, "rew')  # a write interrupted by a kill
    assert "resuming after step 3" in grpojob("run").stdout
    uninterrupted_directory = project.directory.parent / "uninterrupted"
    for name in ("model/model.safetensors", "rollouts/step-000006.jsonl"):
        assert (project.output_directory / name).read_bytes() == (uninterrupted_directory / name).read_bytes()
    assert [record["kl"] for record in project.read_records()] == [
        record["kl"] for record in tiny_models.read_jsonl(uninterrupted_directory / "metrics.jsonl")
    ]
    assert project.read_records()[3]["kl"] > 0


def test_corrupt_checkpoint_is_preserved_and_run_resumes_from_previous_one(project, grpojob):
    project.write_manifest(checkpoint={"everySeconds": 1e-9}, trainer={"schedule": "linear"})
    grpojob("run")
    expected_weights = (project.output_directory / "model/model.safetensors").read_bytes()
    checkpoints = project.output_directory / "checkpoints"
    os.truncate(checkpoints / "step-000003/optimizer.safetensors", 9999)
    assert "the run resumes from step 2" in grpojob("run").stdout
    assert (project.output_directory / "model/model.safetensors").read_bytes() == expected_weights
    assert [record["learning_rate"] for record in project.read_records()] == pytest.approx(
        [3e-3 / 3, 2e-3 / 3, 1e-3 / 3]
    )
    assert len(list(checkpoints.glob("damaged-step-000003-*/weights.safetensors"))) == 1

    for path in checkpoints.glob("step-*/weights.safetensors"):
        path.unlink()
    expected_files = read_all_files(project.output_directory)
    assert "no valid checkpoint before it" in grpojob("run", expected_exit_code=2).stderr
    assert read_all_files(project.output_directory) == expected_files


def test_zero_advantage_groups_are_resampled_up_to_max_refills(project, grpojob):
    (project.directory / "rewards.py").write_text(
        "def letters(response, label):\n    return sum(map(ord, response)) * (label in (2, 3))"
    )
    project.write_manifest(data={"shuffle": False}, algorithm={"maxRefills": 1}, trainer={"steps": 2})
    grpojob("run")
    rows = [
        [episode["group"] for episode in project.read_records(f"rollouts/step-00000{step}.jsonl")][::4]
        for step in (1, 2)
    ]
    assert rows == [[0, 1, 2], [3, 4, 5, 6]]
    first, second = project.read_records()
    trainable_token_count = sum(
        episode["completion_tokens"] for episode in project.read_records("rollouts/step-000001.jsonl")[4:]
    )
    assert (first["episodes"], first["trained_tokens"], second["trained_tokens"]) == (12, trainable_token_count, 0)


def test_evaluation_with_multiple_samples_reports_pass_at_k(project, grpojob):
    evaluation = {"samples": 6, "passReward": 0.25, "sampling": {"temperature": 1}}
    project.write_manifest(data=EVAL_DATA, evaluation=evaluation)
    summary = json.loads(grpojob("eval").stdout.splitlines()[-1])
    assert (summary["episodes"], list(summary["pass_at"])) == (7 * 6, ["1", "2", "4", "6"])
    assert 0 < summary["pass_at"]["1"] < summary["pass_at"]["2"] < summary["pass_at"]["6"] <= 1


def test_sampling_depends_on_seed_and_ignores_generation_config(project, grpojob, tmp_path):
    def sample_responses(name, *overrides):
        grpojob("run", "--output", project.output_directory / name, "--set=trainer.steps=1", *overrides)
        return [episode["response"] for episode in project.read_records(f"{name}/rollouts/step-000001.jsonl")]

    greedy_model = tiny_models.save_model(tmp_path / "greedy_model")
    (greedy_model / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "repetition_penalty": 1.5}')
    baseline = sample_responses("baseline")
    assert len(set(baseline)) == 8
    assert sample_responses("same", f"--set=model.name={greedy_model}") == baseline
    assert set(sample_responses("other", "--set=seed=1")).isdisjoint(baseline)


def test_run_that_is_too_short_for_the_step_limit_fails_without_any_reward(project, grpojob):
    (project.directory / "rewards.py").write_text("def letters(response):\n    len(response)\n")
    for _ in range(2):  # a rerun does not report success either
        result = grpojob("run", "--set=trainer.steps=1", expected_exit_code=1)
        assert "no episode of this run had a reward" in result.stderr
    assert not (project.output_directory / "model").exists()


def test_doctor_rejects_an_unknown_engine():
    result = CliRunner().invoke(app, ["doctor", "--engine=tgi"])
    assert result.exit_code == 2
    assert "--engine is 'tgi'; expected one of vllm, sglang, transformers" in result.stderr


def test_incompatible_output_directory_is_rejected_without_modification(project, grpojob):
    grpojob("run")
    expected_files = read_all_files(project.directory)
    assert "another seed (0, now 1)" in grpojob("run", "--set=seed=1", expected_exit_code=2).stderr
    assert "already at step 3" in grpojob("run", "--set=trainer.steps=2", expected_exit_code=2).stderr
    assert "is not a grpojob run" in grpojob("run", "--output", project.directory, expected_exit_code=2).stderr
    with AtomicWriter(project.output_directory):
        assert "another process" in grpojob("run", expected_exit_code=1).stderr
    assert read_all_files(project.directory) == expected_files


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.step=1", "spec.trainer.step: unknown field; did you mean steps?"),
        ("data.train.path=absent.jsonl", "absent.jsonl: No such file or directory"),
        ("data.train.path=./absent", "there is no file or directory"),
        ("data.promptField=question", "line 1: no column 'question'"),
        ("model.name=./absent", "model.name: there is no directory"),
        ("model.name=.", "it has no config.json; did you mean model?"),
        ("judgers.0.handler.python=rewards.py", "should be file.py:name or package.module:name, not 'rewards.py'"),
        ("rollout.endpoints=[localhost]", "should be an http:// or https:// URL"),
        ("judgers.0.handler.python=rewards.py:absent", "has no attribute 'absent'"),
    ],
)
def test_invalid_input_prints_one_message_and_exits_with_2(grpojob, override, message):
    stderr = grpojob("run", "--set", override, expected_exit_code=2).stderr
    assert stderr.startswith("grpojob: ") and message in stderr
    assert len(stderr.splitlines()) <= 2


@pytest.mark.parametrize("override", ["model.name=some/model", "data.train.path=some/rows"])
def test_missing_hub_repository_prints_one_message_despite_huge_timeouts(project, monkeypatch, tmp_path, override):
    with LoopbackHub(tmp_path) as hub:
        hub.faults = itertools.repeat(404)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
        monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1500000000")
        (line,) = project.run_command("run", "--set", override, expected_exit_code=2).stderr.splitlines()
    assert override.partition("=")[2] in line and "hub did not supply it" in line
    assert not project.output_directory.exists()


def test_validate_rejects_rows_that_no_judger_can_score(project, grpojob):
    (project.directory / "batched.py").write_text("def score(completions, solution):\n    return completions")
    data_source_error = grpojob("validate", "--set=judgers.0.dataSources=[math]", expected_exit_code=2).stderr
    assert "train.jsonl, line 1: no judger's dataSources has its data_source" in data_source_error
    column_error = grpojob("validate", "--set=judgers.0.handler.python=batched.py:score", expected_exit_code=2).stderr
    assert "judger letters needs a column 'solution'" in column_error


def test_per_row_sampling_applies_to_engine_and_trainer(project, grpojob):
    settings = [{"temperature": 0.5, "maxNewTokens": 20}, {"topK": 3, "repetitionPenalty": 1.2}, {"stop": ["a", "e"]}]
    tiny_models.write_jsonl(
        project.directory / "train.jsonl", [{"prompt": "Same.", "sampling": sampling} for sampling in settings]
    )
    project.write_manifest(
        trainer={"promptsPerStep": 3, "steps": 2}, rollout={"groupSize": 16, "sampling": {"repetitionPenalty": 1.05}}
    )
    grpojob("run")
    assert max(record["logprob_mismatch_max"] for record in project.read_records()) < 1e-4
    episodes = project.read_records("rollouts/step-000001.jsonl")
    assert [
        max(episode["completion_tokens"] for episode in episodes if episode["group"] == row) for row in range(3)
    ] == [20, 8, 8]
    stopped_episodes = [episode for episode in episodes if episode["stop_reason"] == "stop_string"]
    assert stopped_episodes and all(
        episode["group"] == 2 and episode["response"][-1] in "ae" for episode in stopped_episodes
    )


def test_agent_run_is_bitwise_reproducible(project, grpojob):
    (project.directory / "loop.py").write_text(AGENT_LOOP_SOURCE)
    project.write_manifest(rollout={"agent": {"python": "loop.py:chat"}, "maxContextTokens": 200})
    for name in ("first", "second"):
        grpojob("run", "--output", project.output_directory / name)
    first, second = (
        (project.output_directory / name / "model/model.safetensors").read_bytes() for name in ("first", "second")
    )
    assert first == second
    steps = project.read_records("first/metrics.jsonl")
    assert all(
        record["turns"] > 8 and record["grad_norm"] > 0 and record["logprob_mismatch_max"] < 1e-4 for record in steps
    )


def test_evaluation_counts_overlong_prompt_in_denominator(project, grpojob):
    tiny_models.write_jsonl(project.directory / "test.jsonl", [{"prompt": "Hi"}, {"prompt": "x" * 2000}])
    project.write_manifest(
        data={"eval": {"path": "test.jsonl"}},
        judgers=[{"name": "any", "handler": {"builtin": "regex"}, "options": {"pattern": ""}}],
    )
    summary = json.loads(grpojob("eval").stdout.splitlines()[-1])
    assert (summary["reward_mean"], summary["unscored"], summary["dropped_prompts"]) == (0.5, 1, 1)


def test_missing_manifest_error_names_the_path(project, grpojob):
    (project.directory / "job.yaml").unlink()
    assert "job.yaml: No such file" in grpojob("validate", expected_exit_code=2).stderr


def test_judger_that_always_raises_fails_job_with_its_error(project, grpojob):
    (project.directory / "rewards.py").write_text("def letters(response):\n    raise KeyError('colour')\n")
    assert "KeyError: 'colour' (rewards.py, line 2)" in grpojob("run", expected_exit_code=1).stderr


def test_secret_in_handler_error_is_redacted(project, grpojob, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_not_a_real_one")
    (project.directory / "rewards.py").write_text("import os\ndef letters(response):\n    int(os.environ['HF_TOKEN'])")
    output = grpojob("run", expected_exit_code=1).output + (project.output_directory / "run.log").read_text()
    assert output.count("'$HF_TOKEN'") >= 2 and "hf_not" not in output


def test_timed_out_completions_are_counted_and_excluded_from_training(project, grpojob):
    project.write_manifest(rollout={"timeoutSeconds": 1e-9}, trainer={"steps": 9})
    assert (
        "8 of 8 for this reason: the completion exceeded rollout.timeoutSeconds"
        in grpojob("run", expected_exit_code=1).stderr
    )
    assert [(record["stop_reasons"], record["trained_tokens"]) for record in project.read_records()] == [
        ({"timeout": 8}, 0)
    ] * 3


def test_full_context_window_stops_with_context_length(project, grpojob):
    prompt_tokens = 1 + len("user: What is 0 + 1?\nassistant: ")
    grpojob("run", f"--set=rollout.maxContextTokens={prompt_tokens + 3}", "--set=trainer.steps=1")
    (record,) = project.read_records()
    assert (record["stop_reasons"], record["completion_tokens"]) == ({"context_length": 8}, 8 * 3)


def test_validate_prints_first_prompt_with_control_characters_escaped(project, grpojob):
    tiny_models.write_jsonl(project.directory / "train.jsonl", [{"prompt": "Hi\x1b[2J"}])
    assert "<s>user: Hi\\x1b[2J\nassistant: " in grpojob("validate").stdout
    gsm8k_override = "--set=judgers.0.handler={builtin: gsm8k}"
    assert "no column 'answer'" in grpojob("validate", gsm8k_override, expected_exit_code=2).stderr


def test_judge_prints_one_line_per_row_in_order(project, grpojob):
    project.write_manifest(judgers=[{"name": "gsm8k", "handler": {"builtin": "gsm8k"}, "weight": 2}])
    rows = [{"answer": label, "response": "#### 4"} for label in (4, "5", "no number")]
    lines = grpojob("judge", tiny_models.write_jsonl(project.directory / "rows.jsonl", rows)).stdout.splitlines()
    results = [(record["reward"], record["outcome"]) for record in map(json.loads, lines)]
    assert results == [(2, "ok"), (0, "ok"), (None, "error")]


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs://bucket", "hf://models/a/b"])
def test_output_url_is_rejected(project, grpojob, url):
    assert f"not the URL {url};" in grpojob("run", "--output", url, expected_exit_code=2).stderr
    assert [path.name for path in project.directory.parent.iterdir()] == ["project"]


def test_overflowing_gradient_fails_the_job_without_an_export(project, grpojob):
    project.write_manifest(algorithm={"entropyCoef": 1e38}, trainer={"steps": 9})
    assert "gradient was not finite" in grpojob("run", expected_exit_code=1).stderr
    assert [record["skipped_updates"] for record in project.read_records()] == [1, 1, 1]
    assert not (project.output_directory / "model").exists()


@pytest.mark.parametrize(("template_suffix", "expected"), [("<think>\\n", [0, 1, 1]), ("", [1, 1, 1])])
def test_judge_does_not_reward_truncated_reasoning_opened_by_template(project, grpojob, template_suffix, expected):
    (project.directory / "template.jinja").write_text(f"{{{{ messages[-1].content + '{template_suffix}' }}}}")
    judger = {"name": "exact", "handler": {"builtin": "exact"}}
    project.write_manifest(model={"chatTemplate": "template.jinja"}, judgers=[judger])
    completions = [("4", "length"), ("Hm.</think>4", "length"), ("4", "eos")]
    rows = [{"answer": 4, "response": response, "stop_reason": reason} for response, reason in completions]
    lines = grpojob("judge", tiny_models.write_jsonl(project.directory / "rows.jsonl", rows)).stdout.splitlines()
    assert [json.loads(line)["reward"] for line in lines] == expected


def test_judge_passes_the_step_count_to_trl_functions(project, grpojob):
    (project.directory / "rewards.py").write_text(
        "def letters(completions, trainer_state): return [trainer_state.max_steps]"
    )
    result = grpojob("judge", tiny_models.write_jsonl(project.directory / "rows.jsonl", [{"response": "4"}]))
    assert json.loads(result.stdout)["reward"] == 3


def test_validate_reports_an_unread_template_variable_and_an_unpassed_column(project, grpojob, caplog):
    (project.directory / "rewards.py").write_text("def letters(response, answer=None, scale=1): return 0")
    project.write_manifest(rollout={"chatTemplateKwargs": {"enable_thinkng": False}})
    output = grpojob("validate").output + caplog.text
    assert "rollout.chatTemplateKwargs.enable_thinkng has no effect" in output
    assert "its parameter 'answer' does not get that column" in output and "'scale'" not in output
