"""The loops that run an episode: single-turn, the built-in agent loop, and a custom agent loop."""

import asyncio
import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from grpojob.agent.conversation import Conversation, EpisodeTerminated
from grpojob.agent.tools.executor import ToolExecutor
from grpojob.agent.tools.nemo_gym import GymSession
from grpojob.agent.tools.pool import ToolPool
from grpojob.data.loader import PromptLoader
from grpojob.data.prompts import Prompt
from grpojob.errors import JobError, UserError
from grpojob.process_pool.user_code import format_user_exception, is_async_callable, load_object
from grpojob.rollout.types import RolloutBackend
from grpojob.tokenization.tool_formats import ToolSchema
from grpojob.types import Episode
from grpojob.utils.http import HttpClient
from grpojob_api.enums import Split, StopReason
from grpojob_api.spec.agent import AgentSpec
from grpojob_api.spec.sampling import SamplingSpec

# Generation and tool calls stop at the episode's deadline and keep their partial results. Any other work is cancelled
# this much later.
_GRACE_SECONDS = 2.0
# The parameters that a custom loop may declare. They are bound by name.
_LOOP_ARGUMENTS: dict[str, Callable[[Conversation, ToolExecutor], Any]] = {
    "generate": lambda conversation, _: conversation.generate,
    "call_tools": lambda _, executor: executor.call_tools,
    "messages": lambda conversation, _: copy.deepcopy(conversation.row.messages),
    "row": lambda conversation, _: copy.deepcopy(conversation.row.columns),
    "state": lambda conversation, _: conversation.episode.state,
}


class AgentResources:
    """The tool processes, NeMo Gym client and custom loop that all episodes of a job share.

    They start before the `PromptLoader`, because prompts contain the tool schemas. The constructor raises UserError if
    the custom loop is invalid.
    """

    def __init__(self, spec: AgentSpec) -> None:
        self.spec = spec
        self.tool_pool = ToolPool(spec)
        self.gym_client = HttpClient(spec.gym.url) if spec.gym else None
        self.custom_loop = _load_custom_loop(spec.python) if spec.python else None

    @property
    def inflight_count(self) -> int:
        """The number of queued or running tool calls."""
        return self.tool_pool.inflight_count

    async def start(self) -> list[ToolSchema]:
        """Load the tools and return their schemas."""
        return await self.tool_pool.start()

    async def close(self) -> None:
        """Stop the tool processes and close the NeMo Gym client."""
        self.tool_pool.close()
        if self.gym_client:
            await self.gym_client.close()


class EpisodeRunner:
    """Runs episodes on a rollout backend. Without `agent`, an episode is a single completion."""

    def __init__(self, prompt_loader: PromptLoader, backend: RolloutBackend, agent: AgentResources | None) -> None:
        spec = prompt_loader.spec
        self._prompt_loader = prompt_loader
        self._backend = backend
        self._agent = agent
        self._sampling = {Split.TRAIN: spec.rollout.sampling, Split.EVAL: spec.eval_sampling}
        self._continues_without_call = {
            Split.TRAIN: bool(spec.rollout.agent and spec.rollout.agent.continue_if_not_tool_call),
            Split.EVAL: spec.evaluation.continue_if_not_tool_call,
        }

    def get_sampling(self, prompt: Prompt, split: Split) -> SamplingSpec:
        """Return the sampling parameters of `split`, with the overrides of the prompt's row."""
        return self._sampling[split].with_overrides(prompt.row.sampling)

    async def run_episode(self, prompt: Prompt, split: Split, seed: int) -> Episode:
        """Run one episode and return it unscored.

        An exception in an agent loop ends only this episode, with the stop reason `error`. JobError propagates.
        """
        conversation = Conversation(self._prompt_loader, self._backend, prompt, self.get_sampling(prompt, split), seed)
        with self._backend.track_episode(), suppress(EpisodeTerminated):
            if self._agent:
                await self._run_agent(self._agent, conversation, split)
            else:
                await conversation.generate(prompt.row.messages)
        return conversation.episode

    async def _run_agent(self, agent: AgentResources, conversation: Conversation, split: Split) -> None:
        spec = agent.spec
        episode = conversation.episode
        gym_session = GymSession(agent.gym_client, episode) if agent.gym_client else None
        executor = ToolExecutor(
            agent=spec,
            conversation=conversation,
            chat_template=self._prompt_loader.chat_template,
            tool_pool=agent.tool_pool,
            gym_session=gym_session,
        )
        try:
            async with asyncio.timeout(conversation.remaining_seconds + _GRACE_SECONDS) as timeout:
                if gym_session:
                    await gym_session.seed_session(conversation.row.columns, spec.tool_timeout_seconds)
                if agent.custom_loop:
                    await _run_custom_loop(agent.custom_loop, spec, conversation, executor)
                else:
                    await _run_builtin_loop(spec, conversation, executor, self._continues_without_call[split])
        except JobError:
            raise
        except Exception as error:
            with suppress(EpisodeTerminated):  # a terminated conversation keeps its first stop reason
                if timeout.expired():
                    conversation.terminate(StopReason.MAX_TIME)
                else:
                    conversation.terminate(StopReason.ERROR, format_user_exception(error))
        if spec.done_tools and conversation.is_terminated and episode.stop_reason is not StopReason.DONE_TOOL:
            episode.set_response("")
        elif not (spec.done_tools or agent.custom_loop) and episode.turn_count > 1 and episode.segments:
            episode.raw_completion = conversation.decode_completion()


async def _run_builtin_loop(
    spec: AgentSpec, conversation: Conversation, executor: ToolExecutor, continues_without_call: bool
) -> None:
    """Alternate between generation and tool calls until a turn has no call or the conversation terminates."""
    messages = conversation.row.messages
    while True:
        assistant_message = await conversation.generate(messages)
        if assistant_message.get("tool_calls"):
            new_messages = await executor.call_tools(assistant_message)
        elif not spec.done_tools:
            return
        elif continues_without_call:
            new_messages = [{"role": "user", "content": spec.nudge}]
        else:
            conversation.terminate(StopReason.TEXT_ONLY)
        messages = [*messages, assistant_message, *new_messages]


async def _run_custom_loop(
    loop: Callable[..., Any], spec: AgentSpec, conversation: Conversation, executor: ToolExecutor
) -> None:
    """Call the user's `loop`. Its return value, unless None, becomes the episode's response."""
    parameters = inspect.signature(loop).parameters
    arguments = {name: getter(conversation, executor) for name, getter in _LOOP_ARGUMENTS.items() if name in parameters}
    response = await loop(**arguments)
    if response is not None and not conversation.is_terminated:
        conversation.episode.set_response(str(response))
    elif spec.done_tools:
        conversation.terminate(StopReason.TEXT_ONLY)


def _load_custom_loop(reference: str) -> Callable[..., Any]:
    loop = load_object(reference, "rollout.agent.python")
    try:
        if not is_async_callable(loop):
            raise TypeError("it is not async")
        signature = inspect.signature(loop)
        signature.bind(**{name: None for name in _LOOP_ARGUMENTS if name in signature.parameters or name == "generate"})
    except TypeError as error:
        raise UserError(
            f"rollout.agent.python: {reference}: {error}. It should be an async function that takes generate, "
            "and any of call_tools, messages, row and state"
        ) from None
    return loop
