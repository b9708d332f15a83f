"""Compare vLLM's throughput through a rollout worker with direct calls, and measure the latency of a weight update.

Run it on a CPU, after `make e2e-setup`: .e2e/venv/bin/python -m benchmarks.ray_overhead
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.jobs import (
    EXAMPLE_DIRECTORY,
    EXAMPLE_REWARD,
    LAYER_COUNTS,
    format_mean_and_range,
    measure_latency,
    read_jsonl,
    save_random_model,
    write_job,
)
from grpojob.distributed.ray_utils import ResourceRequest
from grpojob.driver.job import start_collector
from grpojob.driver.runtime import JobRuntime
from grpojob.entrypoints.manifest import load_manifest
from grpojob.planning.placement import create_placement
from grpojob.rollout.engines.base import EngineConfig
from grpojob.rollout.engines.vllm import build_engine_args
from grpojob.rollout.engines.vllm_protocol import build_sampling_params
from grpojob.rollout.types import GenerationRequest
from grpojob_api.spec.sampling import RepetitionDetectionSpec, SamplingSpec
from tests.e2e.jobs import VLLM

PROMPT_TOKENS = 32
COMPLETION_TOKENS = 64
REPEAT_COUNT = 3


@asynccontextmanager
async def start_runtime(directory: Path, model_size: str) -> AsyncIterator[JobRuntime]:
    """Yield a runtime with one vLLM worker, which has received its first weights."""
    model = save_random_model(directory, num_hidden_layers=LAYER_COUNTS[model_size])
    rows = read_jsonl(EXAMPLE_DIRECTORY / "test.jsonl")
    spec = load_manifest(write_job(directory, rows, EXAMPLE_REWARD, model=model, rollout=VLLM)).spec
    async with JobRuntime(spec, create_placement(spec, rollouts=[ResourceRequest("rollout")])) as runtime:
        await start_collector(await runtime.create_prompt_loader(), runtime)
        await runtime.weight_sync.update_weights(0)
        yield runtime


async def measure_throughput(
    generate: Callable[[GenerationRequest], Awaitable[object]], request_count: int, seed: int
) -> float:
    """Return the generated tokens per second of `request_count` concurrent requests."""
    prompts = np.random.default_rng(seed).integers(100, 40000, (request_count, PROMPT_TOKENS), np.int32)
    requests = [
        GenerationRequest(
            prompt=prompt,
            sampling=SamplingSpec(maxNewTokens=COMPLETION_TOKENS),
            stop_ids=frozenset(),
            seed=seed,
            timeout_seconds=600,
            repetition_detection=RepetitionDetectionSpec(),
        )
        for prompt in prompts
    ]
    start_time = time.monotonic()
    await asyncio.gather(*map(generate, requests))
    return request_count * COMPLETION_TOKENS / (time.monotonic() - start_time)


async def compare_throughput(model_directory: Path, runtime: JobRuntime) -> None:
    """Print the throughput of `runtime.rollout` and of an `AsyncLLM` in this process, from interleaved repeats."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    config = EngineConfig(dtype="float32", context_tokens=1536, weight_backend="gloo", engine_args=VLLM["engineArgs"])
    llm = AsyncLLM.from_engine_args(build_engine_args(model_directory, config))

    async def generate_directly(request: GenerationRequest) -> None:
        params = SamplingParams(**build_sampling_params(request), output_kind=RequestOutputKind.FINAL_ONLY)
        async for _ in llm.generate({"prompt_token_ids": request.prompt.tolist()}, params, str(id(request))):
            pass

    try:
        for generate in (runtime.rollout.generate, generate_directly):  # warm-up
            await measure_throughput(generate, 4, 0)
        for request_count in (8, 80):
            ray_rates, direct_rates = [], []
            for seed in range(request_count, request_count + REPEAT_COUNT):
                ray_rates.append(await measure_throughput(runtime.rollout.generate, request_count, seed))
                direct_rates.append(await measure_throughput(generate_directly, request_count, seed))
            print(
                f"{request_count} requests, tokens/s: {format_mean_and_range(ray_rates)} through Ray, "
                f"{format_mean_and_range(direct_rates)} directly",
                flush=True,
            )
    finally:
        llm.shutdown()


async def measure_model(model_size: str) -> None:
    """Print the measurements for a randomly initialized model of `model_size`."""
    with TemporaryDirectory() as directory:
        async with start_runtime(Path(directory), model_size) as runtime:
            await measure_latency(f"a weight update, {model_size}", lambda: runtime.weight_sync.update_weights(0))
            if model_size == "35M":  # the relative overhead is largest for the fastest model
                await compare_throughput(Path(directory, "model"), runtime)


async def main() -> None:
    """Measure each model size."""
    for model_size in LAYER_COUNTS:
        await measure_model(model_size)


if __name__ == "__main__":
    os.environ |= {"VLLM_LOGGING_LEVEL": "WARNING", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    asyncio.run(main())
