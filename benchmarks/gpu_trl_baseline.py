"""Run one optimizer step of TRL's AsyncGRPOTrainer, without its vLLM server: packing, `training_step`, then AdamW."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import datasets
import numpy as np
import torch
from peft import LoraConfig
from torch import Tensor
from trl.trainer import async_grpo_trainer as trl

from benchmarks.gpu_workloads import HAS_GPU, LORA_ALPHA, LORA_RANK, SAMPLER_LOGPROB, Workload, get_advantage
from grpojob.models.attention.flash import VarlenBounds, attend_varlen
from tests.utils import tiny_models
from tests.utils.fast_paths import attend_varlen_on_cpu


@contextmanager
def use_torch_attention() -> Iterator[None]:
    """Give TRL the kernel that grpojob uses, in place of the FlashAttention-3 that it downloads from the hub."""

    def compute_attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
        bounds = VarlenBounds(*(options[name] for name in names))
        kernel = attend_varlen if HAS_GPU else attend_varlen_on_cpu
        return kernel(query, key, value, bounds, options["softmax_scale"], options["window_size"][0] + 1)

    with patch.object(trl, "_flash_attn", lambda _: SimpleNamespace(flash_attn_varlen_func=compute_attention)):
        yield


def build_trl_step(workload: Workload, *, recompute: bool, compiled: bool) -> Callable[[], int]:
    """Return a function that trains on the workload's batch and returns the count of forwarded tokens."""
    trainer = _build_trainer(workload)
    model = trainer.accelerator.prepare_model(trainer.model)  # adds autocast
    if recompute:
        model.activation_checkpointing_enable()
    for block in model.get_decoder().layers if compiled else ():
        block.forward = torch.compile(block.forward, dynamic=True)
    trainer.current_gradient_accumulation_steps = 1
    trainer.create_optimizer()
    collate = trl.DataCollatorForRollout(tiny_models.EOS_TOKEN_ID, 1, metrics=defaultdict(list))
    samples = [_build_sample(workload, index, tokens) for index, tokens in enumerate(workload.build_sequences())]

    def step() -> int:
        batches = [collate([[row]]) for row in _pack_rows(samples, workload.micro_batch_tokens)]
        trained_token_count = torch.cat([batch["global_n_tokens"] for batch in batches]).sum().to(model.device)
        for batch in batches:
            trainer.training_step(model, batch, trained_token_count)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        trainer.optimizer.step()
        model.zero_grad()
        return sum(batch["input_ids"].numel() for batch in batches)

    return step


def _build_trainer(workload: Workload) -> Any:
    lora = LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear") if workload.lora else None
    with (
        TemporaryDirectory() as output_directory,
        patch.object(trl.AsyncGRPOTrainer, "_init_lora_sync"),  # the constructor's only request to a vLLM server
        patch.object(trl, "WeightTransferClient"),  # it needs vLLM
        patch.object(trl, "get_peak_flops_per_device"),  # only for its logs, and it raises on a CPU
    ):
        config = trl.AsyncGRPOConfig(
            output_directory,
            use_cpu=not HAS_GPU,
            bf16=HAS_GPU,
            report_to=[],
            max_steps=1,
            activation_checkpointing=False,
            score_centering=False,  # work that grpojob's loss does not do
        )
        rows = datasets.Dataset.from_list([{"prompt": "unused"}])
        return trl.AsyncGRPOTrainer(
            workload.build_model(), _compute_no_reward, config, rows, tiny_models.build_tokenizer(), peft_config=lora
        )


def _compute_no_reward(**_: Any) -> None:
    """Do nothing. The constructor requires a reward function, which the benchmark never calls."""


def _build_sample(workload: Workload, index: int, tokens: Any) -> dict[str, Any]:
    is_completion = np.arange(len(tokens)) >= workload.prompt_length
    return {
        "input_ids": tokens,
        "completion_mask": is_completion.astype(np.int8),
        "old_log_probs": np.where(is_completion, SAMPLER_LOGPROB, 0).astype(np.float32),
        "sampling_mask": np.empty(0, np.int32),
        "sampling_mask_counts": np.zeros(len(tokens), np.int32),
        "sampler_ids": np.empty((len(tokens), 0), np.int32),
        "sampler_log_probs": np.empty((len(tokens), 0), np.float32),
        "advantage": get_advantage(index),
        "group_id": index // workload.group_size,
        "metrics": {},
    }


def _pack_rows(samples: list[dict[str, Any]], token_budget: int) -> list[Any]:
    """Fill rows as TRL's batcher does for one rank, but keep the last row, which it holds for the next step."""
    rows = [trl.TreeRow()]
    for sample in samples:
        if not rows[-1].fits(sample, token_budget):
            rows.append(trl.TreeRow())
        rows[-1].add(sample)
    return rows
