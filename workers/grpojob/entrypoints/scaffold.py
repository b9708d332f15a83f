"""The starter project that `grpojob init` writes: a small job that trains on a CPU."""

import json
import random
from pathlib import Path

from grpojob.errors import UserError

_MANIFEST_SOURCE = """\
apiVersion: grpojob.dev/v1alpha1
kind: GRPOJob
metadata: {name: my-job}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    train: {path: train.jsonl}
    eval: {path: test.jsonl}
  rollout:
    groupSize: 8
    sampling: {maxNewTokens: 16} # increase it for longer completions
  judgers:
    - name: correct
      handler: {python: "rewards.py:score"}
  trainer:
    steps: 20
    promptsPerStep: 4
    learningRate: 1.0e-5 # about 1.0e-6 for a model with billions of parameters
  evaluation: {everySteps: 10}
  files: {configMap: my-job} # on a cluster: kubectl create configmap my-job --from-file .
"""
_REWARDS_SOURCE = '''\
def score(response: str, label: object, stop_reason: str) -> float:
    """Return 1 if the completion is not truncated and ends with `label`, the row's answer."""
    return float(stop_reason == "eos" and response.rstrip(". ").split()[-1:] == [str(label)])
'''
_TRAIN_ROW_COUNT = 400
_EVAL_ROW_COUNT = 64


def write_starter_project(directory: Path) -> None:
    """Write a manifest, a reward function and data. Raise `UserError`, before any write, if one of them exists."""
    all_operands = [(left, right) for left in range(10, 60) for right in range(10)]
    operands = random.Random(0).sample(all_operands, _TRAIN_ROW_COUNT + _EVAL_ROW_COUNT)
    rows = [{"prompt": f"What is {left} + {right}?", "answer": left + right} for left, right in operands]
    lines = [json.dumps(row) + "\n" for row in rows]
    files = {
        "job.yaml": _MANIFEST_SOURCE,
        "rewards.py": _REWARDS_SOURCE,
        "train.jsonl": "".join(lines[:_TRAIN_ROW_COUNT]),
        "test.jsonl": "".join(lines[_TRAIN_ROW_COUNT:]),
    }
    for name in files:
        if (directory / name).exists():
            raise UserError(f"{directory / name} exists; choose another directory")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (directory / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write to directory {directory}: {error.strerror}") from None
