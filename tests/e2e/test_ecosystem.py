"""Other frameworks' environments, tools and scorers, from their real packages."""

import json
import os
import socket
from pathlib import Path

import datasets
import numpy as np
import pytest

from grpojob.process_pool.watchdog import ManagedProcess
from grpojob.reward.builtin.gsm8k import grade_gsm8k
from grpojob.rollout.output_processor import OutputProcessor
from grpojob.rollout.types import GenerationRequest
from grpojob.tokenization.model_info import load_model_info
from grpojob.types import SamplingSemantics
from grpojob_api.spec.model import ModelSpec
from grpojob_api.spec.sampling import RepetitionDetectionSpec, SamplingSpec
from tests.e2e import jobs
from tests.utils import fake_engine, tiny_models
from tests.utils.chat_templates import TEMPLATE_FAMILIES
from tests.utils.judgers import compute_rewards, make_judger_spec, make_reward_input
from tests.utils.processes import find_free_ports, wait_until

QWEN = TEMPLATE_FAMILIES["qwen3"]
GYM_ENVIRONMENT = tiny_models.REPOSITORY_ROOT / ".e2e/gym"
VERL_TOOL = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

class Check(BaseTool):
    truths = {}

    async def create(self, instance_id=None, **kwargs):
        instance_id, response = await super().create(instance_id)
        self.truths[instance_id] = kwargs["create_kwargs"]["ground_truth"]
        return instance_id, response

    async def execute(self, instance_id, parameters, **kwargs):
        right = parameters["answer"] == self.truths[instance_id]
        return ToolResponse(text=f"{self.config['prefix']} {right} {len(self.truths)}"), float(right), {}

    async def release(self, instance_id, **kwargs):
        del self.truths[instance_id]

def total(state):
    return sum(state["tool_rewards"])
"""


@pytest.fixture
def run_episodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    QWEN.save(tmp_path / "model")

    def run_script(script, **overrides):
        return fake_engine.collect_first_step(
            tiny_models.build_spec(**tiny_models.deep_merge({"data": {"maxPromptTokens": 4000}}, overrides)), script
        ).episodes

    return run_script


@pytest.fixture(scope="module")
def gym():
    (port,) = find_free_ports(1)
    server = ManagedProcess(
        [str(GYM_ENVIRONMENT / "bin/python"), "-P", str(Path(__file__).with_name("gym_server.py")), str(port)]
    )

    def is_listening():
        assert server.process.poll() is None, "the server has exited"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    wait_until("NeMo Gym", is_listening)
    yield f"http://127.0.0.1:{port}"
    server.kill()


def get_tool_results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def build_gym_overrides(url):
    (rows,) = GYM_ENVIRONMENT.glob(
        "lib/python3.*/site-packages/resources_servers/example_session_state_mgmt/data/example.jsonl"
    )
    return {
        "data": {"train": {"path": str(rows)}, "shuffle": False},
        "rollout": {"agent": {"gym": {"url": url}}, "sampling": {"maxNewTokens": 200}},
        "judgers": [make_judger_spec("nemo_gym")],
    }


def test_each_episode_is_verified_in_its_own_gym_session(run_episodes, gym):
    """Gym's first row starts at 3 and expects 6. Its second starts at 6 and expects 15."""
    turns = [
        QWEN.format_tool_call("increment_counter", '{"count": "many"}', thought="Hm."),
        QWEN.format_tool_call("verify", "{}"),
        QWEN.format_tool_call("increment_counter", '{"count": 3}'),
        QWEN.format_tool_call("get_counter_value", "{}"),
        QWEN.format_answer("Done."),
    ]
    episodes = run_episodes(lambda text: turns[text.count("<tool_response>")], **build_gym_overrides(gym))
    assert [(item.reward, json.loads(get_tool_results(item)[-1])["count"]) for item in episodes] == [(1, 6)] * 4 + [
        (0, 9)
    ] * 4
    invalid_arguments_result, unknown_tool_result, *_ = get_tool_results(episodes[0])
    assert "answered 422" in invalid_arguments_result and "there is no tool verify" in unknown_tool_result


def test_unreachable_gym_server_leaves_all_episodes_unscored(run_episodes):
    episodes = run_episodes(None, **build_gym_overrides(f"http://127.0.0.1:{find_free_ports(1)[0]}"))
    assert {(item.stop_reason, item.reward) for item in episodes} == {("error", None)}
    assert "cannot reach" in episodes[0].error


def test_verl_tool_receives_its_config_and_row_kwargs(run_episodes, tmp_path):
    (tmp_path / "check.py").write_text(VERL_TOOL)
    kwargs = [{"check": {"create_kwargs": {"ground_truth": truth}, "execute_kwargs": None}} for truth in ("5", "6")]
    tiny_models.write_jsonl(
        tmp_path / "train.jsonl", [{"prompt": "?", "extra_info": {"tools_kwargs": item}} for item in kwargs]
    )
    parameters = {"type": "object", "properties": {"answer": {"type": "string"}}}
    schema = {"type": "function", "function": {"name": "check", "description": "Checks.", "parameters": parameters}}
    episodes = run_episodes(
        lambda text: (
            QWEN.format_answer("Done.")
            if "<tool_response>" in text
            else QWEN.format_tool_call("check", '{"answer": "5"}')
        ),
        data={"shuffle": False},
        rollout={
            "agent": {"tools": [{"python": "check.py:Check", "config": {"prefix": "Right:"}, "toolSchema": schema}]},
            "sampling": {"maxNewTokens": 200},
        },
        judgers=[make_judger_spec("check.py:total")],
    )
    assert [(item.reward, *get_tool_results(item)) for item in episodes] == [(1, "Right: True 1")] * 4 + [
        (0, "Right: False 1")
    ] * 4


@pytest.mark.parametrize(
    "name", ["verl.utils.reward_score.gsm8k:compute_score", "verl.utils.reward_score:default_compute_score"]
)
def test_verl_gsm8k_scorer_runs_unmodified(name):
    row = {"data_source": "openai/gsm8k", "reward_model": {"style": "rule", "ground_truth": "72"}}
    assert compute_rewards(
        [make_judger_spec(name)], [make_reward_input("#### 72", **row), make_reward_input("#### 7", **row)]
    ) == [1, 0]


def test_gsm8k_reference_answers_score_one_and_are_not_repetition():
    if path := os.environ.get("GRPOJOB_E2E_GSM8K"):
        rows = [row for file in Path(path).parent.glob("*.jsonl") for row in tiny_models.read_jsonl(file)]
    else:
        rows = [row for split in datasets.load_dataset("openai/gsm8k", "main").values() for row in split]
    answers = [row["answer"] for row in rows]
    model = load_model_info(ModelSpec(name=jobs.SMOLLM))
    assert len(answers) > 7000 and all(grade_gsm8k(answer, answer) == 1 for answer in answers)
    for tokens in model.tokenizer(answers)["input_ids"]:
        # Ending at maxNewTokens also applies the stricter repetition check.
        request = GenerationRequest(
            np.array([1]), SamplingSpec(maxNewTokens=len(tokens)), frozenset(), 0, 1, RepetitionDetectionSpec()
        )
        processor = OutputProcessor(request, model.decode)
        processor.start_span(SamplingSemantics(), 0)
        assert processor.append_tokens(tokens, [0.0] * len(tokens)) == "length"
