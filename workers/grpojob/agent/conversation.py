"""The token history of one episode, and the context that each turn is generated from."""

import asyncio
import copy
import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from pydantic import ValidationError

from grpojob.data.loader import PromptLoader
from grpojob.data.prompts import Prompt
from grpojob.rollout.output_processor import derive_seed
from grpojob.rollout.types import Completion, GenerationRequest, RolloutBackend
from grpojob.tokenization.chat_template import ChatTemplateError
from grpojob.tokenization.message_format import normalize_message
from grpojob.tokenization.tool_formats import ToolSchema
from grpojob.types import Episode, Message, Segment, Tokens
from grpojob_api.enums import StopReason
from grpojob_api.spec.agent import ContextSpec
from grpojob_api.spec.sampling import SamplingSpec
from grpojob_api.validation import format_validation_error

_FINISHED_REASONS = (StopReason.EOS, StopReason.STOP_STRING)
_HIDDEN_OBSERVATION = "[no longer shown]"


class EpisodeTerminated(Exception):
    """The episode has a final stop reason and accepts no more turns."""


class Conversation:
    """Generates the turns of one episode, and records their tokens in `episode` exactly as they were sampled.

    The caller owns the message list and passes all of it to each `generate` call. A turn whose context extends the last
    segment is appended to that segment. Any other turn forks the episode, which starts a new segment.
    """

    def __init__(
        self, prompt_loader: PromptLoader, backend: RolloutBackend, prompt: Prompt, sampling: SamplingSpec, seed: int
    ) -> None:
        self.row = prompt.row
        self.tools = prompt.tools
        self.episode = Episode(
            group=prompt.row.id,
            messages=list(prompt.row.messages),
            response="",
            stop_reason=StopReason.EOS,
            segments=[],
            turn_count=0,
        )
        self.is_terminated = False
        self._prompt_loader = prompt_loader
        self._backend = backend
        self._prompt = prompt
        self._sampling = sampling
        self._seed = seed
        self._rollout = prompt_loader.spec.rollout
        self._agent = self._rollout.agent
        self._deadline = time.monotonic() + self._agent.max_time_seconds if self._agent else math.inf
        # The messages and tools that the last segment represents.
        self._recorded_messages: list[Message] = []
        self._recorded_tools = prompt.tools

    @property
    def remaining_seconds(self) -> float:
        """The time until `agent.maxTimeSeconds` expires. It is infinite without an agent."""
        return self._deadline - time.monotonic()

    def terminate(self, reason: StopReason, error: str | None = None) -> NoReturn:
        """Raise EpisodeTerminated. Only the first call sets the episode's stop reason and error."""
        if not self.is_terminated:
            self.is_terminated = True
            self.episode.stop_reason = reason
            self.episode.error = error
        raise EpisodeTerminated

    async def generate(
        self, messages: list[Message], tools: list[ToolSchema] | None = None, **sampling: Any
    ) -> Message:
        """Generate and record the assistant message that follows `messages`.

        `tools` replaces the prompt's tools, and `sampling` overrides sampling parameters, for this turn only. Raise
        EpisodeTerminated if a limit prevents or truncates the turn; the tokens of a truncated turn are still recorded.
        """
        if self.is_terminated:
            await asyncio.sleep(0)  # lets a custom loop that swallows EpisodeTerminated be cancelled
            raise EpisodeTerminated
        if self._agent and self.episode.turn_count >= self._agent.max_steps:
            self.terminate(StopReason.MAX_TURNS)
        tools = self.tools if tools is None else tools
        prompt_length = len(self.row.messages)
        messages = [*messages[:prompt_length], *map(normalize_message, messages[prompt_length:])]

        context = self._build_context(messages, tools)
        completion = await self._request_completion(context, sampling)
        assistant_message = self._parse_completion(completion, context, tools, messages)
        self._record_turn(context, completion, [*messages, assistant_message], tools)
        if completion.stop_reason not in _FINISHED_REASONS:
            self.terminate(completion.stop_reason, completion.error)
        return assistant_message

    def decode_completion(self) -> str:
        """Decode the last segment after the prompt, without special tokens."""
        segment = self.episode.segments[-1]
        prompt_tokens = self._prompt.tokens
        has_prompt = np.array_equal(segment.tokens[: len(prompt_tokens)], prompt_tokens)
        start = len(prompt_tokens) if has_prompt else segment.spans[0].start
        return self._prompt_loader.model.decode(segment.tokens[start:], keep_special_tokens=False)

    def _build_context(self, messages: list[Message], tools: list[ToolSchema]) -> Tokens:
        """Return the prompt tokens of a turn, by extending the last segment or by rendering all messages.

        `rollout.enforceMonotonicity` selects the preferred method. The other is the fallback, because a model can
        generate a message that its own template rejects.
        """
        if messages == self.row.messages and tools == self.tools:
            return self._prompt.tokens
        recorded = self._recorded_messages
        if not recorded or tools != self._recorded_tools or messages[: len(recorded)] != recorded:
            builders = [self._render_context]
        elif self._rollout.enforce_monotonicity:
            builders = [self._extend_context, self._render_context]
        else:
            builders = [self._render_context, self._extend_context]
        for build_context in builders[:-1]:
            with suppress(ChatTemplateError):
                return build_context(messages, tools)
        try:
            return builders[-1](messages, tools)
        except ChatTemplateError as error:
            self.terminate(StopReason.ERROR, f"the chat template rejects the conversation: {error}")

    def _render_context(self, messages: list[Message], tools: list[ToolSchema]) -> Tokens:
        if self._agent and self._agent.context:
            messages = _apply_context_window(messages, len(self.row.messages), self._agent.context)
        template = self._prompt_loader.chat_template
        (tokens,) = template.encode([template.render(messages, tools)])
        try:
            return self._prompt.images.expand(tokens) if self._prompt.images else tokens
        except ValueError as error:
            raise ChatTemplateError(error) from None

    def _extend_context(self, messages: list[Message], tools: list[ToolSchema]) -> Tokens:
        history = self.episode.segments[-1].tokens
        new_messages = messages[len(self._recorded_messages) :]
        suffix = self._prompt_loader.chat_template.encode_turn_suffix(
            self._recorded_messages[-1], new_messages, tools, last_token=int(history[-1])
        )
        return np.concatenate([history, suffix])

    async def _request_completion(self, context: Tokens, overrides: dict[str, Any]) -> Completion:
        """Generate within the episode's remaining tokens and time. If one of those ends it, report that limit."""
        remaining_tokens = self._prompt_loader.context_tokens - len(context)
        remaining_seconds = self.remaining_seconds
        if remaining_tokens <= 0:
            self.terminate(StopReason.CONTEXT_LENGTH)
        if remaining_seconds <= 0:
            self.terminate(StopReason.MAX_TIME)
        try:
            sampling = self._sampling.with_overrides(overrides)
        except ValidationError as error:
            self.terminate(StopReason.ERROR, f"generate: {format_validation_error(error, type(self._sampling))}")

        episode_reasons: dict[StopReason, StopReason] = {}
        timeout_seconds = self._rollout.timeout_seconds or math.inf
        if remaining_seconds < timeout_seconds:
            timeout_seconds = remaining_seconds
            episode_reasons[StopReason.TIMEOUT] = StopReason.MAX_TIME
        if remaining_tokens < sampling.max_new_tokens:
            sampling = sampling.model_copy(update={"max_new_tokens": remaining_tokens})
            episode_reasons[StopReason.LENGTH] = StopReason.CONTEXT_LENGTH

        # A sampled image placeholder stops generation: as input, the model would expect another image for it.
        processor = self._prompt_loader.multimodal_processor
        placeholder_ids = processor.placeholder_ids if self._prompt.images and processor else frozenset()
        turn_index = self.episode.turn_count
        self.episode.turn_count += 1
        completion = await self._backend.generate(
            GenerationRequest(
                prompt=context,
                sampling=sampling,
                stop_ids=self._prompt_loader.model.eos_ids | placeholder_ids,
                seed=derive_seed(self._seed, turn_index) if turn_index else self._seed,
                timeout_seconds=timeout_seconds,
                repetition_detection=self._rollout.loop_detection,
                group=self.row.id,
                images=self._prompt.images,
                may_continue=bool(self._agent),
            )
        )
        if placeholder_ids.intersection(completion.tokens[-1:].tolist()):
            return replace(completion, stop_reason=StopReason.ERROR, error="the model sampled an image placeholder")
        # The timeout of an unresponsive engine, which has an error, is not the episode's time limit.
        if completion.stop_reason in episode_reasons and not completion.error:
            return replace(completion, stop_reason=episode_reasons[completion.stop_reason])
        return completion

    def _parse_completion(
        self, completion: Completion, context: Tokens, tools: list[ToolSchema], history: list[Message]
    ) -> Message:
        """Return the assistant message, and make it the episode's response unless the episode has terminated."""
        reason = completion.stop_reason
        message, raw_text = self._prompt_loader.parser.parse(
            completion.tokens[:-1] if reason is StopReason.EOS else completion.tokens,
            context,
            tools,
            finished=reason in _FINISHED_REASONS,
            call_count=sum(len(previous.get("tool_calls") or []) for previous in history),
        )
        if not self.is_terminated:
            self.episode.response = message["content"]
            self.episode.reasoning = message.get("reasoning_content", "")
            self.episode.raw_response = raw_text
            self.episode.stop_reason = reason
        return message

    def _record_turn(
        self, context: Tokens, completion: Completion, messages: list[Message], tools: list[ToolSchema]
    ) -> None:
        self.episode.messages = messages
        if not (spans := completion.spans):
            return
        segments = self.episode.segments
        if segments and np.array_equal(segments[-1].tokens, context[: len(segments[-1].tokens)]):
            spans = segments.pop().spans + spans
        segments.append(Segment(np.concatenate([context, completion.tokens]), spans, self._prompt.images))
        self._recorded_tools = tools
        # A custom loop may modify its messages in place.
        self._recorded_messages = copy.deepcopy(messages) if self._agent and self._agent.python else list(messages)


def _apply_context_window(messages: list[Message], prompt_length: int, window: ContextSpec) -> list[Message]:
    """Keep the prompt and the last `keepTurns` turns, and hide tool results before the last `keepObservations` turns.

    A turn is an assistant message and the messages up to the next one.
    """
    turn_starts = [index for index in range(prompt_length, len(messages)) if messages[index]["role"] == "assistant"]

    def get_window_start(turn_count: int | None) -> int:
        return turn_starts[-turn_count] if turn_count and turn_count < len(turn_starts) else prompt_length

    turns_start = get_window_start(window.keep_turns)
    observations_start = get_window_start(window.keep_observations)
    return messages[:prompt_length] + [
        message | {"content": _HIDDEN_OBSERVATION}
        if message["role"] == "tool" and index < observations_start
        else message
        for index, message in enumerate(messages[turns_start:], turns_start)
    ]
