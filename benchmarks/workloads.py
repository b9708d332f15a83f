"""The prompts, reward and agent loop that grpojob and TRL both train on."""

import os
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.jobs import EXAMPLE_DIRECTORY, read_jsonl

GROUP_SIZE = 8
LEARNING_RATE = 1e-6
STOP_STRINGS = [".", "\n"]
"""End each of the agent's turns after one sentence."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The shape of one training step."""

    prompt_count: int
    max_new_tokens: int
    trl_batch_size: int
    """Sequences in one of TRL's forward passes: the fastest of the sizes tried."""
    example_count: int = 0
    """Solved problems that precede each question."""
    turn_count: int = 1


WORKLOADS = {
    "zero-shot": Workload(prompt_count=2, max_new_tokens=128, trl_batch_size=2),
    "4-shot": Workload(prompt_count=2, max_new_tokens=96, trl_batch_size=2, example_count=4),
    "sums": Workload(prompt_count=4, max_new_tokens=16, trl_batch_size=16),
    "agent": Workload(prompt_count=1, max_new_tokens=64, trl_batch_size=2, example_count=4, turn_count=4),
}


def build_rows(workload_name: str) -> list[dict[str, Any]]:
    """Return the training rows of a workload."""
    if workload_name == "sums":
        sums = read_jsonl(EXAMPLE_DIRECTORY / "train.jsonl")
        return [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in sums]
    problems = _load_gsm8k()
    workload = WORKLOADS[workload_name]
    examples = "".join(
        f"Question: {problem['question']}\nAnswer: {problem['answer']}\n\n"
        for problem in problems[: workload.example_count]
    )
    questions = [problem["question"] for problem in problems]
    return [
        {
            "prompt": [{"role": "user", "content": f"{examples}Question: {questions[index]}"}],
            "passages": questions[index * 4 : index * 4 + workload.turn_count - 1] or None,
        }
        for index in range(100, 200)
    ]


def score_randomly(completions: list[Any], **_: Any) -> list[float]:
    """Return random rewards, so that no group has zero advantages and neither trainer can skip one."""
    return [random.random() for _ in completions]


async def run_agent(generate: Any, messages: list[Any], row: dict[str, Any]) -> None:
    """Alternate between one sampled sentence and one of the row's passages."""
    for passage in row["passages"]:
        messages += [await generate(messages, stop=STOP_STRINGS), {"role": "user", "content": passage}]
    await generate(messages, stop=STOP_STRINGS)


def _load_gsm8k() -> list[dict[str, Any]]:
    if path := os.environ.get("GRPOJOB_E2E_GSM8K"):
        return read_jsonl(Path(path))
    import datasets

    return list(datasets.load_dataset("openai/gsm8k", "main", split="train"))
