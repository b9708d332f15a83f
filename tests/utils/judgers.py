"""Scores synthetic episodes with real judgers, without a model."""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import patch

import numpy as np

from grpojob.data.schema import RowSchema
from grpojob.driver.runtime import JobRuntime
from grpojob.planning.placement import Placement
from grpojob.reward.argument_binding import build_arguments
from grpojob.reward.handler import LoadedHandler
from grpojob.reward.types import RewardInput
from grpojob.tokenization.reasoning import split_reasoning
from grpojob.types import Episode
from grpojob_api.enums import StopReason
from tests.utils import tiny_models

_DATA_SPEC = tiny_models.build_spec().data
_ROW_SCHEMA = RowSchema(_DATA_SPEC, _DATA_SPEC.train, needs_prompt=False)


def make_reward_input(response, *, completion_ids=(), stop_reason="eos", **columns):
    row = _ROW_SCHEMA.build_row({"prompt": "Question?"} | columns, 0, "row 1")
    reasoning, answer = split_reasoning(response)
    messages = [*row.messages, {"role": "assistant", "content": answer}]
    episode = Episode(
        group=0,
        messages=messages,
        response=answer,
        stop_reason=StopReason(stop_reason),
        segments=[],
        reasoning=reasoning,
        raw_response=response,
    )
    return RewardInput(
        row=row,
        episode=episode,
        completion_ids=np.array(completion_ids, np.int32),
        max_new_tokens=100,
        step=3,
        steps=10,
    )


def make_judger_spec(handler, name="one", **settings):
    kind = "url" if handler.startswith("http") else "python" if ":" in handler else "builtin"
    return {"name": name, "handler": {kind: handler} | settings.pop("handler_extras", {})} | settings


def call_handler(handler, inputs, transcript=False, **options):
    """Return the judgements of a built-in or a function, which is called in this process."""
    name = handler if isinstance(handler, str) else f"{handler.__module__}:{handler.__name__}"
    with patch("multiprocessing.set_start_method"):  # it would apply to every later test in this process
        loaded = LoadedHandler(tiny_models.build_spec(judgers=[make_judger_spec(name, options=options)]).judgers[0])
    return loaded(build_arguments(inputs, loaded.signature, transcript=transcript))


@asynccontextmanager
async def start_reward_manager(judgers, resolve_placement=lambda spec: Placement(), **overrides):
    spec = tiny_models.build_spec(judgers=judgers, **overrides)
    async with JobRuntime(spec, resolve_placement(spec)) as runtime:
        await runtime.start_judgers()
        yield runtime.reward_manager


async def score_group(manager, group):
    await asyncio.gather(*map(manager.score_episode, group))
    await manager.score_group(group)
    return [reward_input.episode for reward_input in group]


def score_episodes(judgers, group, **overrides):
    async def run_group():
        async with start_reward_manager(judgers, **overrides) as manager:
            return await score_group(manager, group)

    return asyncio.run(run_group())


def compute_rewards(judgers, group, **overrides):
    return [episode.reward for episode in score_episodes(judgers, group, **overrides)]


def get_outcomes(episodes, name="one"):
    return [(episode.judgements[name].outcome, episode.reward) for episode in episodes]
