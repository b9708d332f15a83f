"""Tool call formats, written as transformers response templates so that its content parsers can parse them.

The templates that transformers and TRL ship for some of these families trim string arguments or decode them as JSON,
so they fail the round trip that `template_loader.py` requires.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

type ToolSchema = dict[str, Any]
"""A tool in OpenAI's format: `{"type": "function", "function": {"name", "description", "parameters"}}`."""


@dataclass(frozen=True)
class ToolFormat:
    """The syntax in which one model family writes tool calls."""

    name: str
    field: dict[str, Any]
    """The `tool_calls` field of a response template."""
    wrapper: str | None = None
    """A regular expression for the markup around a group of calls, which is not part of the answer."""
    normalize: Callable[[str], str] = str
    """A function that converts the body of a call to the syntax of the field's content parser."""


_NAME = r"(?P<name>[\w.:/-]{1,128})"
_NAMED_CALL = {"name": "{name}", "arguments": "{content}"}
_GEMMA_QUOTE = '<|"|>'
_DEEPSEEK_TAG = "<\uff5ctool▁{}\uff5c>".format
_DSML = "\uff5cDSML\uff5c ?"


def _build_field(opener: str, closer: str, content: str = "json", **options: Any) -> dict[str, Any]:
    transform = {"transform": _NAMED_CALL} if _NAME in opener else {}
    return {"open_pattern": opener, "close_pattern": closer, "content": content} | transform | options


def _build_xml_field(opener: str, closer: str, element: str, next_element: str, **options: Any) -> dict[str, Any]:
    """Build a field whose values are unescaped, and end only at a closing tag before `next_element` or the end."""
    arguments = {"tag_pattern": rf"{element}(?=\s*(?:{next_element}|\Z))"} | options
    return _build_field(opener, closer, "xml-inline", content_args=arguments)


def _convert_gemma_to_json(body: str) -> str:
    """Convert Gemma 4's syntax: unescaped strings between quote tokens, bare keys and, in some templates, `None`."""
    fragments = body.split(_GEMMA_QUOTE)
    for index, fragment in enumerate(fragments):
        if index % 2:
            fragments[index] = json.dumps(fragment)
        else:
            quoted = re.sub(r"(?<=[{,])([^{}\[\],:]+):", lambda key: json.dumps(key[1].strip(' \n"')) + ":", fragment)
            fragments[index] = re.sub(r"(?<=[:,\[])None(?=[,\]}])", "null", quoted)
    return "".join(fragments)


def _convert_lines_to_list(body: str) -> str:
    return "[" + re.sub(r"\)\s*\n(?=[ \t]*[\w.-]+\()", "),", body) + "]"


HERMES = ToolFormat("Hermes", _build_field("<tool_call>", "</tool_call>"))
TOOL_FORMATS = (
    HERMES,
    ToolFormat(
        "Qwen XML",
        _build_xml_field(
            rf"<tool_call>(?:\s*<function={_NAME}>)?",
            r"</function>(?:\s*</tool_call>)?",
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
            "<parameter=",
        ),
    ),
    ToolFormat(
        "GLM",
        _build_xml_field(
            rf"<tool_call>\s*{_NAME}?",
            "</tool_call>",
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
            "<arg_key>",
        ),
    ),
    ToolFormat(
        "Gemma 4",
        _build_field(rf"<\|tool_call>(?:call:{_NAME})?", r"<tool_call\|>"),
        normalize=_convert_gemma_to_json,
    ),
    ToolFormat(
        "Harmony",
        _build_field(rf"(?:<\|channel\|>\w+)? ?to=functions\.{_NAME}.{{0,80}}?<\|message\|>", r"<\|(?:call|end)\|>"),
    ),
    ToolFormat(
        "Llama 3",
        _build_field(rf'\{{\s*(?:"type":\s*"function",\s*)?"name":\s*"{_NAME}",\s*"parameters":', r"\}(?:\s*;)?"),
    ),
    ToolFormat(
        "Mistral",
        _build_field(rf"\[TOOL_CALLS\](?:{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\])?", r"(?=\[TOOL_CALLS\])"),
    ),
    ToolFormat("Mistral list", _build_field(r"\[TOOL_CALLS\]", r"(?=\[TOOL_CALLS\])")),
    ToolFormat("LFM2", _build_field(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python-call-list")),
    ToolFormat(
        "OLMo 3",
        _build_field("<function_calls>", "</function_calls>", "python-call-list"),
        normalize=_convert_lines_to_list,
    ),
    ToolFormat(
        "DeepSeek-V3",
        _build_field(
            rf"{_DEEPSEEK_TAG('call▁begin')}function{_DEEPSEEK_TAG('sep')}{_NAME}\s*```json",
            rf"```{_DEEPSEEK_TAG('call▁end')}",
        ),
        wrapper=_DEEPSEEK_TAG("calls▁(?:begin|end)"),
    ),
    ToolFormat(
        "DeepSeek-V3.1",
        _build_field(f"{_DEEPSEEK_TAG('call▁begin')}{_NAME}{_DEEPSEEK_TAG('sep')}", _DEEPSEEK_TAG("call▁end")),
        wrapper=_DEEPSEEK_TAG("calls▁(?:begin|end)"),
    ),
    ToolFormat(
        "DSML",
        _build_xml_field(
            f'<{_DSML}invoke name="{_NAME}">',
            f"</{_DSML}invoke>",
            f'<{_DSML}parameter name="(?P<key>[^"]+)" string="(?P<string>true|false)">'
            f"(?P<value>.*?)</{_DSML}parameter>",
            f"<{_DSML}parameter",
            value_parser_by={"group": "string", "parsers": {"false": {"name": "json"}}},
        ),
        wrapper=rf"</?{_DSML}\w*calls>",
    ),
    ToolFormat(
        "Invoke XML",
        _build_xml_field(
            f'<(?:atem:)?invoke name="{_NAME}">',
            "</(?:atem:)?invoke>",
            '<(?:atem:)?parameter name="(?P<key>[^"]+)">(?P<value>.*?)</(?:atem:)?parameter>',
            "<(?:atem:)?parameter",
        ),
        wrapper="</?(?:atem:function_calls|minimax:tool_call)>",
    ),
    ToolFormat(
        "MiniCPM",
        _build_xml_field(
            f'<function name="{_NAME}">',
            "</function>",
            r'<param name="(?P<key>[^"]+)">(?P<cdata><!\[CDATA\[)?(?P<value>.*?)(?(cdata)\]\]>)</param>',
            "<param ",
        ),
    ),
    ToolFormat(
        "Inkling",
        _build_field(
            r"(?:(?:\A|<\|message_model\|>)[\w.-]{1,128})?<\|content_invoke_tool_json\|>",
            r"<\|end_message\|>",
            transform={"name": "{content.name}", "arguments": "{content.args}"},
        ),
    ),
)
