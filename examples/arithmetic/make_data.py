"""Writes train.jsonl and test.jsonl beside this file. They share no operand pair, in either order."""

import json
import random
from pathlib import Path

EVAL_ROW_COUNT = 128
TRAIN_ROW_COUNT = 1024


def build_files() -> dict[str, str]:
    pairs = [(left, right) for left in range(10, 60) for right in range(1, 40)]
    random.Random(0).shuffle(pairs)
    test = pairs[:EVAL_ROW_COUNT]
    train = [pair for pair in pairs[EVAL_ROW_COUNT:] if pair[::-1] not in test][:TRAIN_ROW_COUNT]
    return {
        name: "".join(json.dumps({"prompt": f"What is {a} + {b}?", "answer": a + b}) + "\n" for a, b in rows)
        for name, rows in {"train.jsonl": train, "test.jsonl": test}.items()
    }


if __name__ == "__main__":
    for name, text in build_files().items():
        Path(__file__).with_name(name).write_text(text)
