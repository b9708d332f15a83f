"""Compare the trainer with TRL's AsyncGRPOTrainer, and the transformers engine with transformers' `generate`.

Run it with `make bench-gpu`. Without a GPU it is only a smoke test, with a tiny model and short batches.
"""

import argparse
import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from statistics import fmean

import numpy as np
import torch

from benchmarks.gpu_trl_baseline import build_trl_step, use_torch_attention
from benchmarks.gpu_workloads import (
    HAS_GPU,
    LORA_ALPHA,
    LORA_RANK,
    SAMPLER_LOGPROB,
    SAMPLING_WORKLOAD,
    TRAINING_WORKLOADS,
    Workload,
    get_advantage,
)
from benchmarks.jobs import format_mean_and_range
from grpojob.models.fast_paths import FastPathCheck
from grpojob.models.lora import LoraAdapter
from grpojob.models.policy import Policy
from grpojob.rollout.engines.hf.cuda_graph import verify_cuda_graphs
from grpojob.rollout.engines.hf.engine import TransformersEngine
from grpojob.rollout.engines.hf.scheduler import EmbeddedScheduler
from grpojob.rollout.types import GenerationRequest
from grpojob.trainer.fast_path_checks import verify_trainer_fast_paths
from grpojob.trainer.trainer import Trainer
from grpojob.types import Distribution, Segment, Span, Trajectory
from grpojob_api.spec.sampling import RepetitionDetectionSpec, SamplingSpec
from tests.utils import tiny_models

REPEAT_COUNT = 3


def measure_step(label: str, step: Callable[[], int]) -> float:
    """Time `step`, which returns a token count, after one warm-up call. Print the figures; return the mean seconds."""
    durations = []
    for _ in range(1 + REPEAT_COUNT):
        start_time = time.perf_counter()
        token_count = step()
        if HAS_GPU:
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    mean_seconds = fmean(durations[1:])
    memory = f", {torch.cuda.max_memory_allocated() / 1e9:.0f} GB" if HAS_GPU else ""
    rate = f"{token_count:,} tokens, {token_count / mean_seconds:,.0f}/s"
    print(
        f"  {label}: {format_mean_and_range(durations[1:])} s, {rate}{memory}; warm-up {durations[0]:.1f} s", flush=True
    )
    return mean_seconds


def print_checks(verify: Callable[[], list[FastPathCheck]]) -> None:
    """Run `verify`, and print its duration and the result of each fast path check."""
    start_time = time.perf_counter()
    outcomes = [f"{check.path} {check.failure or f'{check.max_relative_error:.2g}'}" for check in verify()]
    print(f"  start-up checks in {time.perf_counter() - start_time:.1f} s: {'; '.join(outcomes)}", flush=True)


def build_grpojob_step(workload: Workload) -> Callable[[], int]:
    """Return a function that trains on the workload's batch and returns the count of forwarded tokens."""
    lora = {"rank": LORA_RANK, "alpha": LORA_ALPHA} if workload.lora else None
    settings = {"learningRate": 1e-6, "microBatchTokens": workload.micro_batch_tokens, "lora": lora}
    spec = tiny_models.build_spec(algorithm={"maxStaleness": 64}, trainer=settings)
    model = workload.build_model()
    policy = Policy(model, adapter=LoraAdapter(model, spec) if lora else None)
    print_checks(lambda: verify_trainer_fast_paths(policy, spec))
    trainer = Trainer(policy, spec)
    trainer.version = 1  # the constant sampler logprobs then count as an older policy's, and are not a mismatch
    logprobs = np.full(workload.completion_length, SAMPLER_LOGPROB, np.float32)
    spans = [Span(workload.prompt_length, logprobs, Distribution(), 0)]
    sequences = enumerate(workload.build_sequences())
    batch = [Trajectory([Segment(tokens, spans)], get_advantage(index)) for index, tokens in sequences]
    return lambda: trainer.step(batch).forward_tokens


def compare_training(workload: Workload) -> None:
    """Compare with AsyncGRPOTrainer, eager and compiled. It uses activation checkpointing only if it must."""
    print(f"  trained tokens: {workload.sequence_count * workload.completion_length:,}; forwarded tokens follow")
    seconds = measure_step("grpojob", build_grpojob_step(workload))
    for compiled in (False, True) if HAS_GPU else (False,):
        for recompute in (False, True):  # use the first setting that fits in memory
            label = f"AsyncGRPOTrainer{', recomputing' * recompute}{', blocks compiled' * compiled}"
            try:
                trl_seconds = measure_step(label, build_trl_step(workload, recompute=recompute, compiled=compiled))
            except torch.OutOfMemoryError:
                print(f"  {label}: out of memory")
            else:
                print(f"  speedup: {trl_seconds / seconds:.2f}x")
                break


def compare_sampling(workload: Workload) -> None:
    """Compare with transformers' `generate`, which TRL's GRPOTrainer calls when it has no vLLM."""
    seconds = measure_step("grpojob", build_engine_step(workload))
    model = workload.build_model().eval()
    prompts = torch.as_tensor(workload.build_sequences()[:, : workload.prompt_length]).long().to(model.device)

    def generate() -> int:
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": workload.completion_length}
        with torch.autocast(model.device.type, torch.bfloat16, enabled=HAS_GPU):
            return model.generate(prompts, attention_mask=torch.ones_like(prompts), **options).numel() - prompts.numel()

    print(f"  speedup: {measure_step('generate', generate) / seconds:.2f}x")


def build_engine_step(workload: Workload) -> Callable[[], int]:
    """Return a function that samples the workload's completions and returns the count of sampled tokens."""
    policy = Policy(workload.build_model())
    spec = tiny_models.build_spec()
    print_checks(lambda: verify_trainer_fast_paths(policy, spec) + verify_cuda_graphs(policy))
    sampling = SamplingSpec(maxNewTokens=workload.completion_length)
    prompts = workload.build_sequences()[:, : workload.prompt_length]
    requests = [
        GenerationRequest(
            prompt=prompt,
            sampling=sampling,
            stop_ids=frozenset(),
            seed=seed,
            timeout_seconds=600,
            repetition_detection=RepetitionDetectionSpec(enabled=False),
        )
        for seed, prompt in enumerate(prompts)
    ]

    async def count_sampled_tokens() -> int:
        with ThreadPoolExecutor(1) as executor:
            engine = TransformersEngine(policy, executor, lambda: 0, str)
            scheduler = EmbeddedScheduler([engine], spec)
            completions = await asyncio.gather(*map(scheduler.generate, requests))
        return sum(len(completion.tokens) for completion in completions)

    return lambda: asyncio.run(count_sampled_tokens())


def main() -> None:
    """Run the workloads that the command line names, or all of them."""
    workloads = TRAINING_WORKLOADS | {"sampling": SAMPLING_WORKLOAD}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"default: all of {', '.join(workloads)}")
    parser.add_argument("--torch-attention", action="store_true", help=use_torch_attention.__doc__)
    arguments = parser.parse_args()
    if unknown_names := set(arguments.names) - workloads.keys():
        parser.error(f"unknown workload {min(unknown_names)}")
    print(f"{torch.cuda.get_device_name() if HAS_GPU else 'CPU'}, torch {torch.__version__}")
    with use_torch_attention() if arguments.torch_attention or not HAS_GPU else nullcontext():
        for name in arguments.names or workloads:
            workload = workloads[name].scale_to_device()
            print(f"{name}: {workload}", flush=True)
            torch.compiler.reset()  # each model would count toward the limit on recompilations
            (compare_sampling if name == "sampling" else compare_training)(workload)


if __name__ == "__main__":
    main()
