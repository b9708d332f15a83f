"""Parsing of sampled tokens into the assistant message that judgers, rollout files and agent loops receive."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from grpojob.tokenization.chat_template import ChatTemplate
from grpojob.tokenization.control_tokens import ESCAPE, remove_escapes
from grpojob.tokenization.reasoning import CompletionSplitter, ReasoningFormat, join_fragments
from grpojob.tokenization.tool_formats import ToolSchema
from grpojob.tokenization.tool_parser import ToolCallParser
from grpojob.types import Message, Tokens

_PROMPT_SUFFIX_TOKEN_COUNT = 64


class ParsedCompletion(NamedTuple):
    """A completion as an assistant message and as unparsed text."""

    message: Message
    raw_text: str
    """The whole completion without special tokens, as verl and TRL decode it."""


class CompletionParser:
    """Splits completions into reasoning, content and tool calls.

    Without a `tool_parser`, as in a job with no agent, a tool call remains part of the content.
    """

    def __init__(
        self, template: ChatTemplate, formats: Sequence[ReasoningFormat], tool_parser: ToolCallParser | None = None
    ) -> None:
        self._model = template.model
        self._control_tokens = template.control_tokens
        self._splitter = CompletionSplitter(formats)
        self._tool_parser = tool_parser

    def parse(
        self, tokens: Tokens, context: Tokens, tools: list[ToolSchema], *, finished: bool, call_count: int = 0
    ) -> ParsedCompletion:
        """Parse `tokens`, the completion of `context` without its stop token.

        A truncated completion is not `finished` and has no tool calls. Call ids are numbered from `call_count`.
        """
        open_block, open_tag = self._find_open_block(context)
        text, raw_text = self._control_tokens.decode_completion(tokens, open_tag)
        message = self.parse_text(text, tools, open_block, finished=finished, call_count=call_count)
        return ParsedCompletion(message, raw_text)

    def parse_text(
        self,
        text: str,
        tools: list[ToolSchema],
        open_block: int | None = None,
        *,
        finished: bool = True,
        call_count: int = 0,
    ) -> Message:
        """Parse a decoded completion. `open_block` is the index of the reasoning format that the prompt opened."""
        tool_parser = self._tool_parser if finished else None
        parts = self._splitter.split(text, open_block, finished=finished, tool_parser=tool_parser)
        fragments = parts.answer
        if tool_parser and tool_parser.format.wrapper:
            fragments = [re.sub(tool_parser.format.wrapper, "", fragment) for fragment in fragments]
        fragments = [*map(self._control_tokens.remove_special, fragments)]
        # A completion without reasoning or tools keeps its leading and trailing whitespace.
        is_plain = not (parts.reasoning or self._tool_parser)
        content = "".join(fragments) if is_plain else join_fragments(fragments)
        message: Message = {"role": "assistant", "content": content}
        if reasoning := join_fragments([*map(self._control_tokens.remove_special, parts.reasoning)]):
            message["reasoning_content"] = reasoning
        if tool_parser and parts.calls:
            message["tool_calls"] = [
                {
                    "id": call.get("id", f"call{index:05d}"),  # Mistral's templates require 9 alphanumeric characters
                    "type": "function",
                    "function": call["function"] | {"arguments": tool_parser.cast_arguments(call["function"], tools)},
                }
                for index, call in enumerate(parts.calls, call_count)
            ]
        return remove_escapes(message) if ESCAPE in text else message

    def _find_open_block(self, context: Tokens) -> tuple[int | None, str]:
        """Return the reasoning block that `context` leaves open, and the control token that opened it, if any."""
        prompt_suffix = self._model.decode(context[-_PROMPT_SUFFIX_TOKEN_COUNT:])
        matches = list(self._control_tokens.pattern.finditer(prompt_suffix))
        last_token, last_start = (matches[-1][0], matches[-1].start()) if matches else ("", 0)
        # A tag that ends before the last control token belongs to an earlier message.
        open_block = self._splitter.find_open_block(prompt_suffix, last_start)
        return open_block, "" if open_block is None else last_token
