"""Produces the scored episodes of training steps and evaluations."""

import asyncio
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from grpojob.agent.episode_runner import EpisodeRunner
from grpojob.algorithms.advantages import compute_advantages, select_trainable_episodes
from grpojob.batch import Batch
from grpojob.data.loader import PromptLoader
from grpojob.data.prompts import Prompt
from grpojob.data.sampler import SamplerState, SourceDraw
from grpojob.reward.manager import RewardManager
from grpojob.reward.types import RewardInput
from grpojob.types import Episode, Trajectory
from grpojob_api.enums import Split
from grpojob_api.spec.algorithm import AlgorithmSpec


@dataclass
class RolloutBatch:
    """The result of one step's rollouts."""

    episodes: list[Episode] = field(default_factory=list)
    trajectories: list[Trajectory] = field(default_factory=list)
    """The episodes to train on."""
    dropped_prompt_count: int = 0
    """The number of prompts that were skipped for their length."""
    source_draws: list[SourceDraw] = field(default_factory=list)
    """The rows that the step consumed."""


class RolloutCollector:
    """Samples prompts, runs and scores their episodes, and prefetches up to `algorithm.maxStaleness` later steps.

    A step waits for every prompt that it has sampled, so slow episodes are never left out. The collector owns the
    data cursor: `trained_state` is the one to store in a checkpoint.
    """

    def __init__(
        self,
        prompt_loader: PromptLoader,
        episode_runner: EpisodeRunner,
        reward_manager: RewardManager,
        *,
        sampler_state: SamplerState | None = None,
        on_group: Callable[[list[Episode], Split], None] | None = None,
    ) -> None:
        """Start at `sampler_state`, or at the first row. `on_group` receives each group once it is scored."""
        self._spec = prompt_loader.spec
        self._prompt_loader = prompt_loader
        self._episode_runner = episode_runner
        self._reward_manager = reward_manager
        self._on_group = on_group
        self.trained_state = sampler_state or prompt_loader.sampler.create_state()
        """Covers the rows of the trained steps only. Concurrent steps resample in any order, so it can have gaps."""
        self._cursor = copy.deepcopy(self.trained_state)
        """Also covers the rows of the steps in flight."""
        self._inflight_steps: dict[int, asyncio.Task[RolloutBatch]] = {}

    async def collect_step(self, step: int) -> RolloutBatch:
        """Return the batch of `step`, and start the rollouts of the later steps within the staleness bound.

        The engines must have the weights of `step - 1`, so that every rollout started here is within that bound.
        """
        last_step = min(step + self._spec.algorithm.max_staleness, self._spec.trainer.steps)
        for upcoming_step in range(step, last_step + 1):
            if upcoming_step not in self._inflight_steps:
                self._inflight_steps[upcoming_step] = asyncio.create_task(self._build_batch(upcoming_step))
        return await self._inflight_steps.pop(step)

    def mark_trained(self, batch: RolloutBatch) -> None:
        """Advance `trained_state` past the rows of `batch`."""
        for draw in batch.source_draws:
            self.trained_state.apply_draw(draw)

    async def collect_evaluation(self, step: int) -> list[Episode]:
        """Return the scored episodes of the evaluation set. The engines must have the weights of `step`."""
        return await self._run_prompts(self._prompt_loader.eval_prompts, Split.EVAL, step)

    async def aclose(self) -> None:
        """Cancel the prefetched steps, and wait until they have stopped."""
        for task in self._inflight_steps.values():
            task.cancel()
        await asyncio.gather(*self._inflight_steps.values(), return_exceptions=True)

    async def _build_batch(self, step: int) -> RolloutBatch:
        """Run a step's prompts. Each resample round replaces only the prompts whose group had no advantage."""
        algorithm = self._spec.algorithm
        prompt_count = self._spec.trainer.prompts_per_step
        batch = RolloutBatch()
        for resample_round in range(1 + algorithm.max_refills):
            draw = self._prompt_loader.draw_prompts(self._cursor, prompt_count)
            episodes = await self._run_prompts(draw.prompts, Split.TRAIN, step, resample_round)
            assign_advantages(episodes, algorithm)
            accepted_groups = {episode.group for episode in episodes if episode.advantage or not algorithm.max_refills}
            batch.dropped_prompt_count += draw.dropped_count
            batch.source_draws += draw.source_draws
            batch.episodes += episodes
            batch.trajectories += [
                Trajectory(episode.segments, episode.advantage)
                for episode in select_trainable_episodes(episodes, algorithm)
                if episode.group in accepted_groups
            ]
            prompt_count = sum(prompt.row.id not in accepted_groups for prompt in draw.prompts)
            if not prompt_count:
                break
        return batch

    async def _run_prompts(
        self, prompts: Sequence[Prompt], split: Split, step: int, resample_round: int = 0
    ) -> list[Episode]:
        """Return one scored group for each prompt, in order. An episode is scored while others still generate."""
        group_size = self._spec.rollout.group_size if split is Split.TRAIN else self._spec.evaluation.samples
        seeds = self._derive_seeds(len(prompts) * group_size, split, step, resample_round)
        samples = Batch(objects={"prompt": prompts}).repeat(group_size).union(Batch(objects={"seed": seeds}))
        try:
            async with asyncio.TaskGroup() as task_group:
                tasks = [
                    task_group.create_task(self._run_group(group, split, step)) for group in samples.split(group_size)
                ]
        except BaseExceptionGroup as errors:
            raise _get_first_error(errors) from None
        episodes = [episode for task in tasks for episode in task.result()]
        self._reward_manager.check_failure_rate(episodes)
        return episodes

    def _derive_seeds(self, count: int, split: Split, step: int, resample_round: int) -> list[int]:
        """Return sampling seeds that depend only on `spec.seed` and the arguments, so a resumed run repeats them."""
        sequence = np.random.SeedSequence(self._spec.seed, spawn_key=(int(split is Split.TRAIN), step))
        if resample_round:
            sequence = sequence.spawn(resample_round)[-1]
        seeds: list[int] = (sequence.generate_state(count, np.uint64) >> 1).tolist()  # vLLM's seeds are signed
        return seeds

    async def _run_group(self, group: Batch, split: Split, step: int) -> list[Episode]:
        async with asyncio.TaskGroup() as task_group:
            tasks = [
                task_group.create_task(self._run_episode(prompt, split, step, seed))
                for prompt, seed in zip(group["prompt"], group["seed"], strict=True)
            ]
        reward_inputs = [task.result() for task in tasks]
        await self._reward_manager.score_group(list(filter(_is_scorable, reward_inputs)))
        episodes = [reward_input.episode for reward_input in reward_inputs]
        if self._on_group:
            self._on_group(episodes, split)
        return episodes

    async def _run_episode(self, prompt: Prompt, split: Split, step: int, seed: int) -> RewardInput:
        episode = await self._episode_runner.run_episode(prompt, split, seed)
        reward_input = RewardInput(
            row=prompt.row,
            episode=episode,
            completion_ids=episode.completion_ids,
            max_new_tokens=self._episode_runner.get_sampling(prompt, split).max_new_tokens,
            step=step - 1 if split is Split.TRAIN else step,  # the number of finished steps
            steps=self._spec.trainer.steps,
        )
        if _is_scorable(reward_input):
            await self._reward_manager.score_episode(reward_input)
        return reward_input


def assign_advantages(episodes: list[Episode], algorithm: AlgorithmSpec) -> None:
    """Store the result of `compute_advantages` in each episode's `advantage`."""
    for episode, advantage in zip(episodes, compute_advantages(episodes, algorithm), strict=True):
        episode.advantage = advantage


def _is_scorable(reward_input: RewardInput) -> bool:
    return not reward_input.episode.stop_reason.is_infrastructure_failure


def _get_first_error(error: BaseException) -> BaseException:
    return _get_first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
