import json
import re
import runpy

import pytest

from grpojob.entrypoints.manifest import load_manifest
from tests.utils import fake_engine, tiny_models
from tests.utils.chat_templates import TEMPLATE_FAMILIES

QWEN = TEMPLATE_FAMILIES["qwen3"]


@pytest.mark.parametrize("path", tiny_models.EXAMPLE_MANIFESTS, ids=lambda path: path.parent.name)
def test_example_manifest_is_valid(path):
    assert load_manifest(path).metadata.name == path.parent.name


@pytest.mark.parametrize(
    "script", sorted(tiny_models.REPOSITORY_ROOT.glob("examples/*/make_data.py")), ids=lambda path: path.parent.name
)
def test_example_data_matches_its_generator_and_splits_are_disjoint(script):
    files = runpy.run_path(str(script))["build_files"]()
    assert files == {name: script.with_name(name).read_text() for name in files}
    assert set(files["train.jsonl"].splitlines()).isdisjoint(files["test.jsonl"].splitlines())


def generate_scripted_turn(text):
    """Solve a margin question. One turn has no tool call, so the finance manifest's continuation prompt is needed."""
    company, year = re.search(r"of (\w+ \w+) (?:in|change from) (\d+)", text).groups()
    results = re.findall(r"<tool_response>\n(.*)\n", text)
    if not results:
        return QWEN.format_tool_call("search", json.dumps({"query": f"{company} {year}"}), thought="Look it up.")
    if "Continue." not in text:
        return QWEN.format_answer("Interesting.")
    if len(results) == 1:
        revenue, profit = re.findall(r"\$(\d+)", results[0])[:2]
        return QWEN.format_tool_call("calculator", json.dumps({"expression": f"100 * {profit} / {revenue}"}))
    return QWEN.format_tool_call("submit", f'{{"percent": {results[1]}}}')


def test_finance_example_rewards_only_correct_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(tiny_models.REPOSITORY_ROOT / "examples/finance")
    overrides = [f"model.name={QWEN.save(tmp_path)}", "trainer.promptsPerStep=5", "rollout.groupSize=2"]
    episodes = fake_engine.collect_first_step(
        load_manifest(tiny_models.REPOSITORY_ROOT / "examples/finance/job.yaml", overrides).spec, generate_scripted_turn
    ).episodes
    assert {("margin" in episode.messages[1]["content"], episode.reward) for episode in episodes} == {
        (True, 1),
        (False, 0),
    }
    assert {(episode.stop_reason, episode.turn_count, episode.fork_count > 0) for episode in episodes} == {
        ("done_tool", 4, True)
    }
    assert episodes[0].judgements["answer"].extras == {"searches": 1}
