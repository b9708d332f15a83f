"""Train a workload with TRL's `GRPOTrainer`, in a separate process.

Usage: python -m benchmarks.trl_baseline WORKLOAD STEPS BATCH_SIZE OUTPUT_DIRECTORY
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import workloads
from benchmarks.jobs import MODEL
from benchmarks.workloads import GROUP_SIZE, STOP_STRINGS, Workload


def create_trainer(workload: Workload, rows: list[Any], reward: Any, output_directory: Path, **overrides: Any) -> Any:
    """Return a float32 `GRPOTrainer` with grpojob's defaults, and with all of TRL's optional work disabled."""
    _enable_onednn_if_exact()
    defaults = {
        "output_dir": str(output_directory),
        "use_cpu": True,
        "bf16": False,
        "model_init_kwargs": {"dtype": "float32"},
        "activation_checkpointing": False,
        "num_generations": GROUP_SIZE,
        "max_completion_length": workload.max_new_tokens,
        "per_device_train_batch_size": workload.trl_batch_size,
        "gradient_accumulation_steps": workload.prompt_count * GROUP_SIZE // workload.trl_batch_size,
        "learning_rate": workloads.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "loss_type": "dapo",
        "epsilon_high": 0.28,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    agent = {"rollout_func": AgentRollout(workload, rows)} if workload.turn_count > 1 else {}
    return GRPOTrainer(MODEL, reward, GRPOConfig(**defaults | overrides), Dataset.from_list(rows), **agent)


def _enable_onednn_if_exact() -> None:
    """Give TRL the oneDNN matmul kernels that grpojob uses, unless they would lose precision.

    torch selects them only if it may round to bfloat16, and oneDNN does round on some CPUs.
    """
    inputs, weight = torch.randn(2, 1024, 1024)
    expected = inputs @ weight
    torch.set_float32_matmul_precision("medium")
    if not torch.allclose(inputs @ weight, expected, atol=1e-3):
        torch.set_float32_matmul_precision("highest")


class AgentRollout:
    """`workloads.run_agent` as a `rollout_func`.

    Each turn is one `generate` call, as in TRL's own tool loop, which this model's chat template does not support.
    """

    def __init__(self, workload: Workload, rows: list[Any]) -> None:
        self._turn_count = workload.turn_count
        self._passages = {row["prompt"][0]["content"]: row["passages"] for row in rows}
        self._stop_ids: list[int] = []

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """Run one episode for each prompt, and return its tokens with a mask of the sampled ones."""
        tokenizer = trainer.processing_class
        self._stop_ids = self._stop_ids or _find_stop_ids(tokenizer)
        prompt_ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        episode_ids: list[list[int]] = [[] for _ in prompts]
        masks: list[list[int]] = [[] for _ in prompts]
        active_rows = list(range(len(prompts)))
        for turn in range(self._turn_count):
            if not active_rows:
                break
            completions = self._generate(trainer, [prompt_ids[row] + episode_ids[row] for row in active_rows])
            for row, completion in zip([*active_rows], completions, strict=True):
                suffix_ids: list[int] = []
                if completion[-1] not in self._stop_ids or turn == self._turn_count - 1:
                    active_rows.remove(row)
                else:
                    end_of_turn = "" if completion[-1] == tokenizer.eos_token_id else "<|im_end|>"
                    passage = self._passages[prompts[row][0]["content"]][turn]
                    suffix = f"{end_of_turn}\n<|im_start|>user\n{passage}<|im_end|>\n<|im_start|>assistant\n"
                    suffix_ids = tokenizer.encode(suffix)
                episode_ids[row] += completion + suffix_ids
                masks[row] += [1] * len(completion) + [0] * len(suffix_ids)
        return {"prompt_ids": prompt_ids, "completion_ids": episode_ids, "logprobs": None, "env_mask": masks}

    @torch.no_grad()
    def _generate(self, trainer: Any, contexts: list[list[int]]) -> list[list[int]]:
        inputs = trainer.processing_class.pad({"input_ids": contexts}, padding_side="left", return_tensors="pt")
        outputs = trainer.model.generate(
            **inputs, generation_config=trainer.generation_config, eos_token_id=self._stop_ids
        )
        return [self._strip_padding(tokens) for tokens in outputs[:, inputs["input_ids"].shape[1] :].tolist()]

    def _strip_padding(self, tokens: list[int]) -> list[int]:
        length = next((index + 1 for index, token in enumerate(tokens) if token in self._stop_ids), None)
        return tokens[:length]


def _find_stop_ids(tokenizer: Any) -> list[int]:
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    return [
        token
        for token, text in enumerate(texts)
        if token == tokenizer.eos_token_id or any(stop in text for stop in STOP_STRINGS)
    ]


class StepRecorder(TrainerCallback):
    """Writes the step lines and `metrics.jsonl` keys that the benchmark reads from a grpojob run."""

    def __init__(self, trainer: Any, output_directory: Path) -> None:
        self._metrics_file = (output_directory / "metrics.jsonl").open("w", buffering=1)
        self._generate_batch = trainer._generate_and_score_completions
        trainer._generate_and_score_completions = self._generate_timed_batch

    def _generate_timed_batch(self, inputs: Any) -> Any:
        self._rollout_start_time = time.monotonic()
        batch = self._generate_batch(inputs)
        self._rollout_end_time = time.monotonic()
        self._token_count = int((batch["completion_mask"] * batch.get("tool_mask", 1)).sum())
        return batch

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Record the step's phase durations and sampled token count."""
        phase_seconds = {
            "rollout": self._rollout_end_time - self._rollout_start_time,
            "train": time.monotonic() - self._rollout_end_time,
        }
        record = {"completion_tokens": self._token_count, "phase_seconds": phase_seconds}
        print(json.dumps(record), file=self._metrics_file)
        print(f"step {state.global_step}/", flush=True)


def main() -> None:
    """Train the workload that the command line names."""
    workload_name, step_count, batch_size, output_directory = sys.argv[1:]
    trainer = create_trainer(
        replace(workloads.WORKLOADS[workload_name], trl_batch_size=int(batch_size)),
        workloads.build_rows(workload_name),
        workloads.score_randomly,
        Path(output_directory),
        max_steps=int(step_count),
        shuffle_dataset=False,
    )
    trainer.add_callback(StepRecorder(trainer, Path(output_directory)))
    trainer.train()


if __name__ == "__main__":
    main()
