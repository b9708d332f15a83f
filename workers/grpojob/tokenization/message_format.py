"""Adaptation of messages to the features that a chat template supports."""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from grpojob.tokenization.tool_formats import ToolSchema
from grpojob.tokenization.tool_parser import decode_arguments
from grpojob.types import Message

_INSTRUCTIONS = "You can use these tools:\n{tools}\n\nTo call one, write:\n{example}"
_EXAMPLE_FUNCTION = {"name": "the tool's name", "arguments": {"a parameter": "its value"}}


@dataclass(frozen=True)
class TemplateMode:
    """The features of a chat template, which `template_loader.py` detects by rendering probe conversations."""

    content_parts: bool = False
    """Whether it requires content as a list of parts."""
    system_role: bool = True
    """Whether it renders system messages."""
    tool_descriptions: bool = True
    """Whether it renders the schemas in `tools`."""
    tool_roles: bool = True
    """Whether it renders tool calls and results. Otherwise they are converted to text in Hermes tags."""
    parallel_calls: bool = True
    """Whether it renders several calls in one message."""
    json_arguments: bool = False
    """Whether it requires a call's arguments as JSON text."""
    call_example: str | None = None
    """An example call in its native format, for a template with `tool_roles` and without `tool_descriptions`."""


def adapt_messages(messages: list[Message], tools: list[ToolSchema], mode: TemplateMode) -> list[Message]:
    """Return `messages` in a form that a template with `mode` renders completely. The input is not modified."""
    messages = [*map(_add_reasoning_aliases, map(normalize_message, messages))]
    if not mode.tool_roles:
        messages = [*_convert_tool_roles_to_text(messages)]
    elif not mode.parallel_calls:
        messages = _split_parallel_calls(messages)
    if mode.json_arguments:
        messages = [_map_arguments(message, _dump_json) for message in messages]
    if tools and not mode.tool_descriptions:
        messages = _add_tool_descriptions(messages, tools, mode.call_example or _format_hermes_call(_EXAMPLE_FUNCTION))
    if not mode.system_role:
        messages = _merge_system_into_user(messages)
    return [*map(_convert_to_parts, messages)] if mode.content_parts else messages


def normalize_message(message: Message) -> Message:
    """Convert OpenAI's form of a message with calls, which has JSON text for arguments and may have no content."""
    if not message.get("tool_calls"):
        return message
    return _map_arguments(message, decode_arguments) | {"content": message.get("content") or ""}


def _map_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    def convert_call(call: dict[str, Any]) -> dict[str, Any]:
        if "arguments" not in call.get("function", {}):
            return call
        return call | {"function": call["function"] | {"arguments": convert(call["function"]["arguments"])}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": [*map(convert_call, calls)]} if calls else message


def _add_reasoning_aliases(message: Message) -> Message:
    """Copy `reasoning_content` to the two other keys from which templates read reasoning."""
    reasoning = message.get("reasoning_content")
    return {"thinking": reasoning, "reasoning": reasoning} | message if reasoning else message


def _convert_tool_roles_to_text(messages: list[Message]) -> Iterator[Message]:
    """Merge tool results with adjacent user messages, because some templates require alternating roles."""
    for is_input, group in itertools.groupby(messages, lambda message: message["role"] in ("tool", "user")):
        adjacent_messages = list(group)
        if is_input and any(message["role"] == "tool" for message in adjacent_messages):
            contents = (
                _join_contents(["<tool_response>", message["content"], "</tool_response>"], "\n")
                if message["role"] == "tool"
                else message["content"]
                for message in adjacent_messages
            )
            yield {"role": "user", "content": _join_contents([*contents], "\n")}
        else:
            yield from map(_convert_calls_to_text, adjacent_messages)


def _convert_calls_to_text(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = [_format_hermes_call(call.get("function", call)) for call in message["tool_calls"]]
    content = _join_contents([message["content"], *calls] if message["content"] else calls, "\n")
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def _split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Give each call its own assistant message, followed by its result."""
    sequential: list[Message] = []
    pending_calls: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            sequential += [message, *pending_calls[:1]]
            del pending_calls[:1]
            continue
        calls = message.get("tool_calls") or []
        sequential += [*pending_calls, message | {"tool_calls": calls[:1]} if calls else message]
        pending_calls = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
    return sequential + pending_calls


def _add_tool_descriptions(messages: list[Message], tools: list[ToolSchema], example: str) -> list[Message]:
    text = _INSTRUCTIONS.format(tools="\n".join(_dump_json(tool["function"]) for tool in tools), example=example)
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": _join_contents([messages[0]["content"], text], "\n\n")}, *messages[1:]]


def _merge_system_into_user(messages: list[Message]) -> list[Message]:
    merged: list[Message] = []
    previous_role = None
    for message in messages:
        role = message["role"]
        if {previous_role, role} in ({"system"}, {"system", "user"}):
            merged[-1] = merged[-1] | {"content": _join_contents([merged[-1]["content"], message["content"]], "\n\n")}
        else:
            merged.append(message | {"role": "user"} if role == "system" else message)
        previous_role = role
    return merged


def _join_contents(contents: list[Any], separator: str) -> Any:
    """Join message contents, each of which is text or a list of parts."""
    if all(isinstance(content, str) for content in contents):
        return separator.join(contents)
    separated = [item for content in contents for item in (separator, content)][1:]
    return [part for content in separated for part in _convert_to_parts({"content": content})["content"]]


def _convert_to_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _format_hermes_call(function: dict[str, Any]) -> str:
    # Some templates drop a message's content up to a closing think tag. JSON can escape the slash.
    body = _dump_json(function).replace("</think>", r"<\/think>")
    return f"<tool_call>\n{body}\n</tool_call>"


def _dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
