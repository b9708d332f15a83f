"""Rendering and tokenization of messages with a chat template."""

import copy
import re
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from grpojob.errors import get_first_line
from grpojob.tokenization.control_tokens import ControlTokens, compile_literals
from grpojob.tokenization.message_format import TemplateMode, adapt_messages
from grpojob.tokenization.model_info import ModelInfo
from grpojob.tokenization.tool_formats import ToolSchema
from grpojob.types import Message, Tokens

SENTINEL = "GRPOJOBMARK"
"""Text that is rendered in a placeholder message, to locate that message in the template's output."""
PLACEHOLDER_USER_MESSAGE = {"role": "user", "content": "?"}
_MAX_CHARACTERS_PER_TOKEN = 64  # a generous bound on the average over a text
_TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]")


class ChatTemplateError(Exception):
    """The chat template or the tokenizer rejected the messages."""


class _TurnMarkup(NamedTuple):
    opening_tags: tuple[str, ...]
    """The tags that precede the text of the first user message."""
    generation_prompt: str
    """The text between a user message and the completion, without whitespace. Empty if it contains no tag."""


class ChatTemplate:
    """A chat template with its variables, its tokenizer and the message adaptations that it needs.

    `source` is a Jinja template, or several templates by name. If it is None, message contents are joined as raw text.
    """

    def __init__(self, model: ModelInfo, variables: dict[str, Any], source: str | dict[str, str] | None) -> None:
        self.model = model
        self.source = source
        self.control_tokens = ControlTokens(model)
        self.mode = TemplateMode(content_parts=model.requires_content_parts and source is not None)
        self._variables = variables
        self._stop_tokens = {model.decode([token_id]) for token_id in model.eos_ids} - {""}
        self._call_closer: re.Pattern[str] | None = None
        self._final_suffixes: dict[bool, str] = {}

    def with_mode(self, mode: TemplateMode, call_closer: re.Pattern[str] | None = None) -> Self:
        """Return a copy that uses `mode`. `call_closer` matches the end of a tool call."""
        template = copy.copy(self)
        template.mode = mode
        template._call_closer = call_closer
        template._final_suffixes = {}
        return template

    def render(self, messages: list[Message], tools: list[ToolSchema], *, add_generation_prompt: bool = True) -> str:
        """Render `messages` and `tools` as text. Raise ChatTemplateError if the template fails."""
        try:
            messages = adapt_messages(messages, tools, self.mode)
            if self.source is None:
                text = "\n\n".join(message["content"] for message in messages)
            else:
                text = self.model.tokenizer.apply_chat_template(
                    messages,
                    tools if tools and self.mode.tool_descriptions else None,
                    # With None, the tokenizer selects one of its named templates.
                    chat_template=self.source if isinstance(self.source, str) else None,
                    tokenize=False,
                    add_generation_prompt=add_generation_prompt,
                    **self._variables,
                )
            text.encode()  # JSON can contain a lone surrogate, which a tokenizer cannot encode
        except Exception as error:  # a Jinja template can raise any exception
            raise ChatTemplateError(get_first_line(error)) from None
        return text

    def check_not_templated(self, prompt: str) -> None:
        """Raise ChatTemplateError if the text `prompt` already contains this template's turn markers."""
        tags, generation_prompt = self._turn_markup
        marker = next((tag for tag in tags if prompt.lstrip().startswith(tag) or f"\n{tag}" in prompt), None)
        # The test of the first character avoids copying most prompts.
        if not marker and generation_prompt and generation_prompt[0] in prompt:
            marker = generation_prompt if generation_prompt in "".join(prompt.split()) else None
        if marker:
            raise ChatTemplateError(
                f"it already has the chat template's turn markers ({marker}), and would be templated twice; "
                "set model.chatTemplate: none to send text prompts unchanged, or give the prompt as messages"
            )

    def encode(self, texts: list[str], *, is_full_prompt: bool = True) -> list[Tokens]:
        """Tokenize `texts`.

        A chat template renders the BOS token itself. Without a template, a full prompt gets the tokenizer's special
        tokens, with at most one BOS token.
        """
        tokenizer = self.model.tokenizer
        add_special_tokens = is_full_prompt and self.source is None
        sequences = tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        if add_special_tokens:
            sequences = [ids[1:] if ids[:2] == [tokenizer.bos_token_id] * 2 else ids for ids in sequences]
        return [np.array(ids, np.int32) for ids in sequences]

    def encode_turn_suffix(
        self, assistant_message: Message, new_messages: list[Message], tools: list[ToolSchema], *, last_token: int
    ) -> Tokens:
        """Return the tokens between a completion, which ends with `last_token`, and the next completion.

        They close `assistant_message`, render `new_messages` and end with the generation prompt. The real history is
        not rendered, so the result is valid for a template that rewrites earlier turns.
        """
        calls = assistant_message.get("tool_calls") or []
        suffix = self._render_suffix(calls, new_messages, tools if self.mode.tool_descriptions else [])
        stop_token = self.model.decode([last_token]) if last_token in self.model.eos_ids else None
        terminator = self.find_terminator(suffix, has_calls=bool(calls), stop_token=stop_token)
        if terminator is None:
            call_end = self._call_closer.search(suffix) if calls and self._call_closer else None
            return self._encode_fragment(suffix[call_end.end() if call_end else 0 :])
        if stop_token is None:
            return self._encode_fragment(suffix[len(suffix[: terminator.start()].rstrip()) :])
        # The terminator is encoded too, because a tokenizer may treat the start of a text differently.
        tokens, terminator_tokens = self.encode([suffix[terminator.start() :], terminator[0]], is_full_prompt=False)
        # The stop token replaces a token that closes a turn, but not one that opens the next, such as GLM's `<|user|>`.
        is_sampled = terminator[0] == stop_token or terminator[0] in self._turn_closers
        return tokens[len(terminator_tokens) :] if is_sampled else tokens

    def find_terminator(self, suffix: str, *, has_calls: bool, stop_token: str | None = None) -> re.Match[str] | None:
        """Find the token that ends an assistant message in `suffix`, the rendering after its last text or argument."""
        max_start = len(self._get_final_suffix(has_calls))
        for candidates in ({stop_token or ""}, self._stop_tokens, self._turn_closers):
            if (match := compile_literals(candidates).search(suffix)) and match.start() <= max_start:
                return match
        return None

    def format_observation(self, text: str, max_tokens: int, character_count: int) -> str:
        """Escape the control tokens in the tool result `text`, and truncate it to `max_tokens`.

        `character_count` is the result's length before any earlier truncation. A truncated result ends with a note.
        """
        max_characters = max_tokens * _MAX_CHARACTERS_PER_TOKEN
        is_complete = character_count == len(text) <= max_characters
        text = text[:max_characters].encode(errors="replace").decode()
        text = self.control_tokens.pattern.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", text)
        tokens = self._encode_fragment(text)
        if len(tokens) <= max_tokens and is_complete:
            return text
        return f"{self.model.decode(tokens[:max_tokens])}\n[cut from {character_count} characters]"

    def _encode_fragment(self, text: str) -> Tokens:
        return self.encode([text], is_full_prompt=False)[0]

    def _render_suffix(
        self,
        calls: list[dict[str, Any]],
        new_messages: list[Message],
        tools: list[ToolSchema],
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """Render a placeholder assistant message with `calls`, followed by `new_messages`.

        Return the text after the placeholder's last text or argument.
        """
        placeholder: Message = {"role": "assistant", "content": "" if calls else SENTINEL}
        if calls:
            calls = calls if self.mode.parallel_calls else calls[:1]
            placeholder["tool_calls"] = [
                build_call(call.get("id", ""), call["function"]["name"], text=SENTINEL if index == len(calls) else "")
                for index, call in enumerate(calls, 1)
            ]
        messages = [PLACEHOLDER_USER_MESSAGE, placeholder, *new_messages]
        text = self.render(messages, tools, add_generation_prompt=add_generation_prompt)
        _, sentinel, suffix = text.partition(SENTINEL)
        if not sentinel:
            raise ChatTemplateError("it omits the assistant's message")
        return suffix

    def _get_final_suffix(self, has_calls: bool) -> str:
        """Return the suffix of an assistant message that ends the conversation."""
        if has_calls not in self._final_suffixes:
            calls = [build_call("call00000", "probe")] if has_calls else []
            self._final_suffixes[has_calls] = self._render_suffix(calls, [], [], add_generation_prompt=False)
        return self._final_suffixes[has_calls]

    @cached_property
    def _turn_closers(self) -> set[str]:
        """The control tokens that close an assistant message. In a base model they need not be stop tokens."""
        closers = set(self.control_tokens.pattern.findall(self._get_final_suffix(has_calls=False)))
        # gpt-oss closes the last assistant message and earlier ones with different tokens.
        history_closer = self.control_tokens.pattern.match(self._render_suffix([], [PLACEHOLDER_USER_MESSAGE], []))
        return closers | {history_closer[0]} if closers and history_closer else closers

    @cached_property
    def _turn_markup(self) -> _TurnMarkup:
        try:
            prefix, _, suffix = self.render([{"role": "user", "content": SENTINEL}], []).partition(SENTINEL)
        except ChatTemplateError:
            return _TurnMarkup((), "")
        # Only the first and last tags count, because a default system message may mention other tags.
        prefix_tags = _TAG.findall(prefix)
        tags = [*prefix_tags[:1], *prefix_tags[-1:], *self.control_tokens.pattern.findall(prefix)]
        generation_prompt = "".join(re.split(r"</?think>|<\|channel>", suffix)[0].split())
        return _TurnMarkup(
            opening_tags=tuple(tag for tag in tags if "think" not in tag),
            generation_prompt=generation_prompt if _TAG.search(generation_prompt) else "",
        )


def build_call(call_id: str, name: str, **arguments: Any) -> dict[str, Any]:
    """Build an entry of an assistant message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
