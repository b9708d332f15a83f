"""Conversion of a row's messages and tools to the chat format, from serialized text and OpenAI's Responses API."""

import re
from typing import Any

from grpojob.tokenization.tool_formats import ToolSchema
from grpojob.types import Message
from grpojob.utils.dicts import MAX_DEPTH_MESSAGE, drop_null_values, exceeds_max_depth
from grpojob.utils.literals import parse_literal

# The start of a list of objects that has a `role` key, in JSON or as pandas prints one.
_SERIALIZED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|type)\1\s*:""")
_RESPONSE_ITEM_TYPES = ("function_call", "function_call_output", "reasoning")
STANDARD_ROLES = ("system", "user", "assistant", "tool")
_ROLES = {role: role for role in STANDARD_ROLES} | {"developer": "system"}
_TEXT_PART_TYPES = ("input_text", "output_text")


def decode_cell(value: Any) -> Any:
    """Return the list or dict that `value` serializes in JSON or Python syntax, or else `value` itself.

    Raise ValueError if it is nested too deeply.
    """
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{")):
        return value
    try:
        decoded = parse_literal(text.replace("}\n {", "}, {"))  # NumPy prints an array without commas
    except RecursionError:
        raise ValueError(MAX_DEPTH_MESSAGE) from None
    except ValueError:
        return value
    if exceeds_max_depth(decoded):
        raise ValueError(MAX_DEPTH_MESSAGE)
    return decoded if isinstance(decoded, list | dict) else value


def decode_prompt(text: str) -> str | list[Any]:
    """Return the messages if `text` is a serialized list of them, and otherwise `text`."""
    if not _SERIALIZED_MESSAGES.match(text) or not text.rstrip().endswith("]"):
        return text
    decoded = decode_cell(text)
    if isinstance(decoded, list):
        return decoded if any(isinstance(item, dict) and "role" in item for item in decoded) else text
    if re.search(r"""["']role["']\s*:""", text):
        raise ValueError("the prompt looks like a list of messages, but is not valid JSON")
    return text


def are_messages(items: list[Any]) -> bool:
    """Return whether `items` is a non-empty list of chat messages or Responses items."""
    for item in items:
        if not isinstance(item, dict):
            return False
        if not isinstance(item.get("role"), str):
            if item.get("type") not in _RESPONSE_ITEM_TYPES:
                return False
        elif (content := item.get("content")) is None:
            if not item.get("tool_calls"):
                return False
        elif content != content:  # NaN differs from itself
            return False
    return bool(items)


def convert_messages(items: list[dict[str, Any]]) -> list[Message]:
    """Return chat messages. The reasoning, text and calls of one Responses turn become one assistant message."""
    messages: list[Message] = []
    tool_names: dict[str, str] = {}
    # In Arrow, every struct of a column has the union of all keys, with nulls for the missing ones.
    for item in map(drop_null_values, items):
        item_type = item.get("type")
        previous = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
        if item_type == "reasoning":
            parts = item.get("content") or item.get("summary") or []
            messages.append({"role": "assistant", "content": "", "reasoning_content": _convert_content(parts)})
        elif item_type == "function_call":
            call_id, name = item.get("call_id", ""), item.get("name", "")
            tool_names[call_id] = name
            if not previous:
                messages.append({"role": "assistant", "content": ""})
            function = {"name": name, "arguments": item.get("arguments", {})}
            messages[-1].setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
        elif item_type == "function_call_output":
            call_id, content = item.get("call_id", ""), _convert_content(item.get("output", ""))
            name = tool_names.get(call_id, "")
            messages.append({"role": "tool", "name": name, "tool_call_id": call_id, "content": content})
        else:
            role = _ROLES.get(item["role"].strip().casefold(), item["role"])
            message = {"role": role, "content": ""} | item
            message |= {"role": role, "content": _convert_content(message["content"])}
            if role == "assistant" and previous and "reasoning_content" in previous and not previous["content"]:
                message = messages.pop() | message
            messages.append(message)
    return messages


def _convert_content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        return "".join(part["text"] for part in content)
    return [
        {"type": "text", "text": part.get("text", "")}
        if isinstance(part, dict) and part.get("type") in _TEXT_PART_TYPES
        else part
        for part in content
    ]


def convert_tools(column: Any) -> list[ToolSchema]:
    """Return the function schemas in a `tools` value, in OpenAI's chat or Responses format, Anthropic's or MCP's."""
    tools = decode_cell(column)
    if not isinstance(tools, list):
        return []
    schemas = []
    for tool in map(decode_cell, tools):
        function = tool.get("function") or tool if isinstance(tool, dict) else None
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            parameters = function.get("parameters") or function.get("input_schema") or function.get("inputSchema")
            converted = {
                "name": function["name"],
                "description": function.get("description") or "",
                "parameters": decode_cell(parameters) or {"type": "object", "properties": {}},
            }
            schemas.append({"type": "function", "function": drop_null_values(converted)})
    return schemas
