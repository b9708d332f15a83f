"""Parsing of tool calls with transformers' content parsers."""

import itertools
import json
import re
from contextlib import suppress
from typing import Any

from grpojob.tokenization.tool_formats import ToolFormat, ToolSchema
from grpojob.utils.literals import parse_literal

MALFORMED = "malformed"
"""The only argument name of an unparsable call. Its value is the call's text, so the history can be rendered."""
MAX_QUOTED_CLOSERS = 64  # in the verbatim strings of one call; the bound keeps parsing linear
_PARSE_ERRORS = (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError)
_WHITESPACE = re.compile(r"\s*")


class ToolCallParser:
    """Parses the tool calls of one `ToolFormat`."""

    def __init__(self, tool_format: ToolFormat) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        template = load_response_template({"start_anchor_pattern": r"\Z", "fields": {"calls": tool_format.field}})
        self.format = tool_format
        self._field = template.fields["calls"]
        self.opener: str = self._field.open_re.pattern
        self.closer = re.compile(self._field.close_re.pattern if self._field.close_re else r"\Z", re.DOTALL)
        options = self._field.content_args
        self._element = re.compile(rf"\s*(?:{options['tag_pattern']})", re.DOTALL) if "tag_pattern" in options else None
        self._values_are_text = self._element is not None and "value_parser_by" not in options

    def parse_calls(self, opening: re.Match[str]) -> tuple[list[dict[str, Any]], int]:
        """Return the calls that start at `opening`, and the index after them.

        A string argument may contain the closing delimiter, so a call ends at the first one where its body parses.
        If there is none, the result is one call whose only argument is `MALFORMED`.
        """
        text, start = opening.string, opening.end()
        captures = {name: value for name, value in opening.groupdict().items() if value is not None}
        closers = (closing.span() for closing in self.closer.finditer(text, self._skip_json(text, start)))
        spans = itertools.islice(itertools.chain(closers, [(len(text), len(text))]), MAX_QUOTED_CLOSERS + 1)
        first_span = next(spans)
        for body_end, call_end in itertools.chain([first_span], spans):
            with suppress(*_PARSE_ERRORS):
                return self._parse_body(text[start:body_end], captures), call_end
        body_end, call_end = first_span
        function = {"name": captures.get("name", MALFORMED), "arguments": {MALFORMED: text[start:body_end].strip()}}
        return [{"function": function}], call_end

    def cast_arguments(self, function: dict[str, Any], tools: list[ToolSchema]) -> dict[str, Any]:
        """Return the arguments of `function`, with text decoded where the tool's schema rules out a string."""
        schemas = (tool.get("function", tool) for tool in tools)
        schema: ToolSchema = next((schema for schema in schemas if schema.get("name") == function["name"]), {})
        parameters = schema.get("parameters") or {}
        properties, arguments = parameters.get("properties") or {}, dict(function["arguments"])
        for name, value in arguments.items():
            if not isinstance(value, str) or not (types := _get_allowed_types(properties.get(name), parameters)):
                continue
            is_null = self._values_are_text and "null" in types and value in ("null", "None")
            if is_null or "string" not in types:
                arguments[name] = _decode_literal(value)
        return arguments

    def _skip_json(self, text: str, start: int) -> int:
        if self._field.content == "json":
            with suppress(*_PARSE_ERRORS):
                return json.JSONDecoder().raw_decode(text, _skip_whitespace(text, start))[1]
        return start

    def _parse_body(self, body: str, captures: dict[str, str]) -> list[dict[str, Any]]:
        from transformers.utils.chat_parsing.content_parsers import process_field

        if self._element:  # the content parser would skip text that is not an element
            position = 0
            while element := self._element.match(body, position):
                position = element.end()
            if body[position:].strip():
                raise ValueError("the call has text outside its parameters")
        parsed = process_field(self.format.normalize(body), self._field, captures)
        return [*map(_normalize_call, parsed if isinstance(parsed, list) and parsed else [parsed])]


def decode_arguments(arguments: Any) -> Any:
    """Return `arguments` as a dict if it is the JSON text of one, as in OpenAI's API; otherwise unchanged."""
    if isinstance(arguments, str):
        with suppress(*_PARSE_ERRORS):
            if isinstance(decoded := json.loads(arguments or "{}"), dict):
                return decoded
    return arguments


def _normalize_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise TypeError("the call has no name")
    if not isinstance(arguments := decode_arguments(function.get("arguments", {})), dict):
        raise TypeError("the arguments are not an object")
    # Some Mistral models write an id, which the result must repeat.
    has_id = isinstance(call.get("id"), str) and re.fullmatch("[A-Za-z0-9]{9}", call["id"])
    return {"function": {"name": function["name"], "arguments": arguments}} | ({"id": call["id"]} if has_id else {})


def _get_allowed_types(schema: Any, root: dict[str, Any]) -> set[str]:
    """Return the JSON types that `schema` allows, or an empty set if it declares none."""
    if not isinstance(schema, dict):
        return set()
    if reference := schema.get("$ref"):
        return _get_allowed_types(root.get("$defs", {}).get(reference.rpartition("/")[2]), {})
    declared = schema.get("type") or []
    types = {declared} if isinstance(declared, str) else set(declared)
    for choice in [*(schema.get("anyOf") or []), *(schema.get("oneOf") or [])]:
        types |= _get_allowed_types(choice, root)
    return types | {"null"} if schema.get("nullable") else types


def _decode_literal(text: str) -> Any:
    """Decode JSON or a Python literal to JSON types. Other text is returned unchanged, for the tool to reject."""
    with suppress(*_PARSE_ERRORS):
        return json.loads(json.dumps(parse_literal(text)))
    return text


def _skip_whitespace(text: str, start: int) -> int:
    whitespace = _WHITESPACE.match(text, start)
    return whitespace.end() if whitespace else start
