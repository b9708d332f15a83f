"""Execution of one episode's tool calls.

The failure messages in this module are tool results. They become part of the model's context.
"""

import asyncio
import json
import time
from contextlib import nullcontext
from typing import Any

from grpojob.agent.conversation import Conversation
from grpojob.agent.tools.nemo_gym import GymSession
from grpojob.agent.tools.pool import ToolPool
from grpojob.process_pool.limits import TruncatedText
from grpojob.process_pool.types import CallFailure
from grpojob.tokenization.chat_template import ChatTemplate
from grpojob.tokenization.message_format import normalize_message
from grpojob.tokenization.tool_parser import MALFORMED
from grpojob.types import Message
from grpojob_api.enums import StopReason
from grpojob_api.spec.agent import AgentSpec

MAX_CALLS_PER_TURN = 64


class ToolExecutor:
    """Dispatches the tool calls of one conversation to the tool pool or to its NeMo Gym session."""

    def __init__(
        self,
        *,
        agent: AgentSpec,
        conversation: Conversation,
        chat_template: ChatTemplate,
        tool_pool: ToolPool,
        gym_session: GymSession | None,
    ) -> None:
        self._agent = agent
        self._conversation = conversation
        self._episode = conversation.episode
        self._chat_template = chat_template
        self._tool_pool = tool_pool
        self._gym_session = gym_session
        self._tool_names = list(dict.fromkeys(tool["function"]["name"] for tool in conversation.tools))
        self._state_lock = asyncio.Lock()

    async def call_tools(self, message: Message) -> list[Message]:
        """Run the calls of an assistant `message`, and return one tool message per call, in order.

        Calls run concurrently, except those that use the episode's state. A failed call yields an error message.
        Raise EpisodeTerminated if a done tool succeeded or the episode's deadline has passed.
        """
        calls = normalize_message(message).get("tool_calls") or []
        results = await asyncio.gather(*(self._run_call(index, **call["function"]) for index, call in enumerate(calls)))
        messages = [self._build_tool_message(call, result) for call, result in zip(calls, results, strict=True)]
        self._episode.messages = self._episode.messages + messages
        for call, result in zip(calls, results, strict=True):
            if call["function"]["name"] in self._agent.done_tools and not isinstance(result, CallFailure):
                self._episode.set_response(_extract_answer(call["function"]["arguments"]))
                self._conversation.terminate(StopReason.DONE_TOOL)
        if self._conversation.remaining_seconds <= 0:
            self._conversation.terminate(StopReason.MAX_TIME)
        return messages

    async def _run_call(self, index: int, name: str, arguments: dict[str, Any]) -> str | CallFailure:
        """Dispatch a call, and record it in the pool's in-flight count and the episode's timings."""
        start_time = time.monotonic()
        self._tool_pool.inflight_count += 1
        try:
            return await self._dispatch_call(index, name, arguments)
        finally:
            self._tool_pool.inflight_count -= 1
            self._episode.tool_seconds.append(time.monotonic() - start_time)

    async def _dispatch_call(self, index: int, name: str, arguments: dict[str, Any]) -> str | CallFailure:
        if not isinstance(arguments, dict) or arguments.keys() == {MALFORMED}:
            return CallFailure("the call cannot be parsed: it needs a name and arguments, in the format shown")
        if name not in self._tool_names:
            return CallFailure(f"there is no tool {name}; the tools are {', '.join(self._tool_names)}")
        if index >= MAX_CALLS_PER_TURN:
            return CallFailure(f"a turn may have at most {MAX_CALLS_PER_TURN} calls")
        if signature := self._tool_pool.signatures.get(name):
            async with self._state_lock if "state" in signature.injected_names else nullcontext():
                row = self._conversation.row.columns
                return await self._tool_pool.call_tool(name, arguments, self._episode, row, self._get_timeout())
        if self._gym_session:
            async with self._state_lock:
                return await self._gym_session.call_tool(name, arguments, self._get_timeout())
        if name not in self._agent.done_tools:
            return CallFailure(f"the tool {name} has no implementation in rollout.agent.tools")
        return "Submitted." if "answer" in arguments else CallFailure("wrong arguments: answer is required")

    def _get_timeout(self) -> float:
        return max(min(self._agent.tool_timeout_seconds, self._conversation.remaining_seconds), 0)

    def _build_tool_message(self, call: dict[str, Any], result: str | CallFailure) -> Message:
        if isinstance(result, CallFailure):
            self._episode.tool_timeouts += result.timed_out
            result = f"Error: {result.message}"
        character_count = result.character_count if isinstance(result, TruncatedText) else len(result)
        content = self._chat_template.format_observation(result, self._agent.max_observation_tokens, character_count)
        return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": content}


def _extract_answer(arguments: dict[str, Any]) -> str:
    """Return a done tool's `answer` argument, or its only argument, or else all arguments, as text or JSON."""
    value = arguments.get("answer", next(iter(arguments.values())) if len(arguments) == 1 else arguments)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
