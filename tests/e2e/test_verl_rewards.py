"""verl's scorers give the same score through a judger as through verl's own reward managers."""

import copy
import json

import numpy as np
import pytest
import torch
from verl import DataProto
from verl.utils.reward_score import default_compute_score, math_batch, math_dapo, rlla
from verl.workers.reward_manager import BatchRewardManager, DAPORewardManager, NaiveRewardManager

from tests.utils import tiny_models
from tests.utils.judgers import call_handler, compute_rewards, make_judger_spec, make_reward_input

TOOL_CALL = '<think>Hm.</think>\n<tool_call>\n{"name": "add", "parameters": {"a": %d}}\n</tool_call>'
CODE_TESTS = json.dumps({"inputs": ["1\n", "2\n"], "outputs": ["2\n", "4\n"]})
CODE_RESPONSES = ["```python\nprint(2 * int(input()))\n```", "```python\nprint(2)\n```"]
MATH_RESPONSES = [
    r"<think>3?</think> Answer: 72" "\n" r"$\boxed{72}$",
    r"<think>Maybe \boxed{72}",
    r"Answer: \boxed{7}",
]
DATA_SOURCES = {
    "openai/gsm8k": ("72", ["<think>3?</think> #### 72", "#### 7"]),
    "lighteval/MATH": ("72", MATH_RESPONSES),
    "math_dapo": ("72", MATH_RESPONSES),
    "searchR1_nq": ({"target": ["Paris", "Lutetia"]}, ["<answer>paris</answer>", "<answer>Lyon</answer>"]),
}


def score_with_turn_bonus(data_source, solution_str, ground_truth, extra_info, **kwargs):
    """Like the ReTool recipe's scorer, it needs the `num_turns` that the manager adds."""
    return math_dapo.compute_score(solution_str, ground_truth, True)["score"] + extra_info["num_turns"] / 10


def adapt_scorer(scorer):
    """Call a two-argument scorer as `default_compute_score` does."""

    def compute_score(data_source, solution_str, ground_truth, extra_info):
        result = scorer(solution_str, ground_truth)
        return float(result[0]) if isinstance(result, tuple) else result

    return compute_score


def run_manager(manager_class, scorer, row, responses):
    tokenizer = tiny_models.build_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    encoded = tokenizer(responses, padding=True, padding_side="right", add_special_tokens=False, return_tensors="pt")
    prompts = torch.ones(len(responses), 1, dtype=torch.long)
    mask = torch.cat([prompts, encoded["attention_mask"]], dim=1)
    columns = {
        name: np.array([copy.deepcopy(value) for _ in responses], dtype=object)
        for name, value in (row | {"__num_turns__": 2}).items()
    }
    batch = DataProto.from_dict(
        {"prompts": prompts, "responses": encoded["input_ids"], "attention_mask": mask}, columns
    )
    return manager_class(tokenizer, 0, scorer)(batch).sum(dim=1).tolist()


def build_row(data_source, ground_truth):
    extra_info = {"experiment_name": "qwen"}
    return {"data_source": data_source, "reward_model": {"ground_truth": ground_truth}, "extra_info": extra_info}


def assert_same_scores(handler, manager_class, scorer, row, responses):
    expected = run_manager(manager_class, scorer, row, responses)
    inputs = [make_reward_input(response, **row) for response in responses]
    groups = [inputs] if manager_class is BatchRewardManager else [[reward_input] for reward_input in inputs]
    assert [judgement.score for group in groups for judgement in call_handler(handler, group)] == pytest.approx(
        expected
    )
    assert len(set(expected)) > 1


@pytest.mark.parametrize("manager_class", [NaiveRewardManager, DAPORewardManager])
@pytest.mark.parametrize("data_source", DATA_SOURCES)
def test_default_compute_score(manager_class, data_source):
    ground_truth, responses = DATA_SOURCES[data_source]
    row = build_row(data_source, ground_truth)
    assert_same_scores(default_compute_score, manager_class, default_compute_score, row, responses)


@pytest.mark.parametrize(
    ("scorer", "manager_class", "ground_truth", "responses"),
    [
        (math_batch.compute_score_batched, BatchRewardManager, "72", MATH_RESPONSES),
        (rlla.compute_score, NaiveRewardManager, TOOL_CALL % 1, [TOOL_CALL % 1, TOOL_CALL % 2, "No."]),
        (score_with_turn_bonus, NaiveRewardManager, "72", MATH_RESPONSES),
    ],
)
def test_custom_reward_function(scorer, manager_class, ground_truth, responses):
    assert_same_scores(scorer, manager_class, scorer, build_row("custom", ground_truth), responses)


def test_scorer_that_verl_calls_by_position():
    scorer = math_dapo.compute_score
    assert_same_scores(scorer, NaiveRewardManager, adapt_scorer(scorer), build_row("custom", "72"), MATH_RESPONSES)


def test_code_scorer_runs_its_child_processes_within_its_timeout():
    """The score is the fraction of test cases that pass."""
    group = [make_reward_input(response, **build_row("taco", CODE_TESTS)) for response in CODE_RESPONSES]
    assert compute_rewards([make_judger_spec("verl.utils.reward_score:default_compute_score")], group) == [1, 0.5]
