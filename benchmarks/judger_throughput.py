"""Measures judgements per second, and least-loaded routing against round-robin.

python benchmarks/judger_throughput.py
"""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from grpojob.data.schema import Row
from grpojob.distributed.ray_utils import start_ray_head
from grpojob.driver.runtime import JobRuntime
from grpojob.planning.placement import resolve_local_placement
from grpojob.reward.judger_pool import JudgerPool, RayJudgerReplica
from grpojob.reward.types import RewardInput
from grpojob.types import Episode
from grpojob_api.enums import StopReason
from grpojob_api.spec.job import Spec

REPEAT_COUNT = 5
GROUP_SIZE = 8
REASONING = "She sells 16 - 3 - 4 = 9 eggs a day, and makes 9 * 2 = 18 dollars from them.\n" * 8


def score_after_delay(response: str) -> float:
    """Sleep for the number of seconds in `response`, and return 1."""
    time.sleep(float(response))
    return 1.0


def build_spec(**judger: Any) -> Spec:
    """Return a spec with one judger, named `one`."""
    body = {"model": {"name": "unused"}, "data": {"train": {"path": "unused"}}, "judgers": [{"name": "one"} | judger]}
    return Spec.model_validate(body)


def build_reward_input(index: int) -> RewardInput:
    """Return a GSM8K episode that is correct if `index` is even."""
    row = Row(
        id=index,
        location="",
        prompt="?",
        messages=[],
        label=f"{REASONING}#### {index}",
        data_source=None,
        sampling=None,
        tools=[],
        columns={},
    )
    response = f"{REASONING}#### {index - index % 2}"
    episode = Episode(group=index, messages=[], response=response, stop_reason=StopReason.EOS, segments=[])
    return RewardInput(row=row, episode=episode, completion_ids=np.empty(0, np.int32), max_new_tokens=512)


async def measure_seconds(run: Callable[[], Awaitable[Any]]) -> float:
    """Return the wall-clock duration of `run()`."""
    start_time = time.perf_counter()
    await run()
    return time.perf_counter() - start_time


def format_median_and_range(values: list[float], digits: int) -> str:
    """Format `values` as `median (min to max)`."""
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


async def report_throughput(judger_type: str, replica_count: int) -> None:
    """Print the `gsm8k` judgements per second, scoring each episode and then each group as the driver does."""
    spec = build_spec(type=judger_type, replicas=replica_count, handler={"builtin": "gsm8k"})
    async with JobRuntime(spec, resolve_local_placement(spec, 0)) as runtime:
        await runtime.start_judgers()

        async def score_group(group: list[RewardInput]) -> None:
            await asyncio.gather(*map(runtime.reward_manager.score_episode, group))
            await runtime.reward_manager.score_group(group)

        async def measure_rate(sample_count: int) -> float:
            groups = [
                [build_reward_input(start + offset) for offset in range(GROUP_SIZE)]
                for start in range(0, sample_count, GROUP_SIZE)
            ]
            elapsed_seconds = await measure_seconds(lambda: asyncio.gather(*map(score_group, groups)))
            assert sum(item.episode.reward or 0 for group in groups for item in group) == sample_count / 2
            return sample_count / elapsed_seconds

        for sample_count in (4_096, 40_960):
            rates = format_median_and_range([await measure_rate(sample_count) for _ in range(REPEAT_COUNT)], 0)
            print(f"gsm8k, {judger_type} x {replica_count}, {sample_count} samples: {rates} per second")


async def report_tail_latency(sample_count: int = 1000, actor_count: int = 4) -> None:
    """Print the time to score samples of which 1% are slow, with the router and with round-robin.

    Both use the same actors and samples. Round-robin sends each actor its whole partition in one call.
    """
    spec = build_spec(type="router", replicas=actor_count, handler={"python": f"{__file__}:score_after_delay"})
    placement = resolve_local_placement(spec, 0)
    (judger,) = spec.judgers
    with start_ray_head(placement.resource_requests):
        replicas = [RayJudgerReplica(request, judger) for request in placement.judgers["one"]]
        pool = JudgerPool(judger, replicas)
        await pool.start()

        async def measure_both(seed: int) -> tuple[float, float]:
            slow_indices = set(random.Random(seed).sample(range(sample_count), sample_count // 100))
            calls = [{"response": str(int(index in slow_indices))} for index in range(sample_count)]
            partitions = [(replica, calls[offset::actor_count]) for offset, replica in enumerate(replicas)]
            return (
                await measure_seconds(lambda: asyncio.gather(*map(pool.call_handler, calls))),
                await measure_seconds(
                    lambda: asyncio.gather(*(replica.call_handler(partition) for replica, partition in partitions))
                ),
            )

        durations = [await measure_both(seed) for seed in range(REPEAT_COUNT)]
    router, round_robin = (format_median_and_range(list(seconds), 2) for seconds in zip(*durations, strict=True))
    print(f"{sample_count} samples, 1% taking 1 s, {actor_count} actors:")
    print(f"  router {router} s, round-robin {round_robin} s")


if __name__ == "__main__":
    asyncio.run(report_throughput("native", 1))
    asyncio.run(report_throughput("router", 2))
    asyncio.run(report_tail_latency())
