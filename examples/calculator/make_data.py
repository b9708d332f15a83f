"""Writes train.jsonl and test.jsonl beside this file. Each prompt starts with a worked example."""

import json
import random
from pathlib import Path


def _build_tool_call(name: str, **arguments: str) -> dict:
    return {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}],
    }


def _build_row(rng: random.Random) -> dict:
    a, b, c, d = (rng.randrange(101, 1000) for _ in range(4))
    example = [
        {"role": "user", "content": f"What is {a} * {b}?"},
        _build_tool_call("calculator", expression=f"{a} * {b}"),
        {"role": "tool", "content": str(a * b)},
        _build_tool_call("submit", answer=str(a * b)),
        {"role": "tool", "content": "Submitted."},
    ]
    return {"prompt": [*example, {"role": "user", "content": f"What is {c} * {d}?"}], "answer": c * d}


def build_files() -> dict[str, str]:
    rng = random.Random(0)
    row_counts = {"train.jsonl": 64, "test.jsonl": 16}
    return {
        name: "".join(json.dumps(_build_row(rng)) + "\n" for _ in range(row_count))
        for name, row_count in row_counts.items()
    }


if __name__ == "__main__":
    for name, text in build_files().items():
        Path(__file__).with_name(name).write_text(text)
