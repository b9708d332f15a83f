"""Loading of a job's chat template, and detection of its mode and parser with probe conversations."""

import inspect
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpojob.errors import UserError, get_first_line
from grpojob.tokenization.chat_template import (
    PLACEHOLDER_USER_MESSAGE,
    SENTINEL,
    ChatTemplate,
    ChatTemplateError,
    build_call,
)
from grpojob.tokenization.completion_parser import CompletionParser
from grpojob.tokenization.message_format import TemplateMode
from grpojob.tokenization.model_info import ModelInfo
from grpojob.tokenization.reasoning import ReasoningFormat, select_reasoning_formats
from grpojob.tokenization.tool_formats import HERMES, TOOL_FORMATS, ToolFormat, ToolSchema
from grpojob.tokenization.tool_parser import ToolCallParser
from grpojob.types import Message

log = logging.getLogger(__name__)

NO_TEMPLATE = "none"
_USER_TEXT = "PROBEUSER"
_SYSTEM_TEXT = "PROBESYSTEM"
_REASONING_TEXT = "PROBEREASONING"
_DESCRIPTION = "PROBETOOL"
_USER_MESSAGE = {"role": "user", "content": _USER_TEXT}
_SYSTEM_MESSAGE = {"role": "system", "content": _SYSTEM_TEXT}
_PARAMETER_TYPES = {"code": "string", "count": "integer", "digits": "string", "items": "array", "text": "string"}
_PROBE_TOOL: ToolSchema = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": _DESCRIPTION,
        "parameters": {
            "type": "object",
            "properties": {
                name: {"type": type_name, "description": "Any."} for name, type_name in _PARAMETER_TYPES.items()
            },
            "required": ["text"],
        },
    },
}
_PROBE_CALLS = [
    build_call(
        "call00000",
        "probe",
        code='  if a < b:\n\tprint("é", \'x\', "\\n", {k: [1]})\n',
        count=3,
        digits="1.50",
        items=[1.5, True, None, {"key": "value"}],
        text=SENTINEL,
    ),
    build_call("call00001", "probe", text=SENTINEL),
]
_PROBE_RESULTS = [
    {"role": "tool", "name": "probe", "tool_call_id": call["id"], "content": f"PROBERESULT{index}"}
    for index, call in enumerate(_PROBE_CALLS)
]


def load_template_and_parser(
    model: ModelInfo, variables: dict[str, Any], template_path: str | None = None, *, has_agent: bool = False
) -> tuple[ChatTemplate, CompletionParser]:
    """Return a job's chat template and completion parser. `template_path` is the value of `model.chatTemplate`.

    Raise UserError if the template is invalid, or if `has_agent` is set and no tool format passes the round trip.
    """
    template = ChatTemplate(model, variables, _read_source(model, template_path))
    _report_unused_variables(template, variables)
    template = template.with_mode(_detect_roles(template))
    template = template.with_mode(_detect_tool_support(template))
    formats = _detect_reasoning_formats(template)
    if not has_agent:
        return template, CompletionParser(template, formats)
    for mode, tool_parser in _iterate_candidates(template):
        candidate = template.with_mode(mode, tool_parser.closer)
        parser = CompletionParser(candidate, formats, tool_parser)
        if (error_message := _find_round_trip_error(candidate, parser)) is None:
            described_by = "the chat template" if mode.tool_descriptions else "the system message"
            log.info("tools are described by %s, and called in the %s format", described_by, tool_parser.format.name)
            return candidate, parser
    raise UserError(
        f"rollout.agent: the chat template cannot render a multi-turn conversation: {error_message}; "
        "set model.chatTemplate to a template that can"
    )


def _read_source(model: ModelInfo, template_path: str | None) -> str | dict[str, str] | None:
    if template_path is None:
        return model.tokenizer.chat_template or None
    if template_path == NO_TEMPLATE:
        return None
    try:
        source = Path(template_path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"model.chatTemplate: cannot read a Jinja file: {get_first_line(error)}") from None
    try:
        model.tokenizer.apply_chat_template([PLACEHOLDER_USER_MESSAGE], chat_template=source, tokenize=False)
    except Exception as error:  # only syntax errors count: the template may require fields of the job's rows
        if line_number := getattr(error, "lineno", None):
            raise UserError(
                f"model.chatTemplate: {template_path}, line {line_number}: {get_first_line(error)}"
            ) from None
    if "messages" not in source:
        raise UserError(f"model.chatTemplate: {template_path} is not a chat template: it never reads `messages`")
    return source


def _report_unused_variables(template: ChatTemplate, variables: dict[str, Any]) -> None:
    parameters = inspect.signature(template.model.tokenizer.apply_chat_template).parameters
    for name in variables:
        if name not in parameters and name not in str(template.source):
            log.warning("rollout.chatTemplateKwargs.%s has no effect: the chat template never reads it", name)


def _render_probe(template: ChatTemplate, messages: list[Message], *, with_tools: bool = False, **changes: Any) -> str:
    """Render `messages` with `changes` to the mode. Return an empty string if the template rejects them."""
    try:
        return template.with_mode(replace(template.mode, **changes)).render(
            messages, [_PROBE_TOOL] if with_tools else [], add_generation_prompt=messages[-1]["role"] != "assistant"
        )
    except ChatTemplateError:
        return ""


def _detect_roles(template: ChatTemplate) -> TemplateMode:
    for content_parts in (template.mode.content_parts, True):
        if _USER_TEXT in _render_probe(template, [_USER_MESSAGE], content_parts=content_parts):
            messages = [_SYSTEM_MESSAGE, _USER_MESSAGE]
            system_role = _SYSTEM_TEXT in _render_probe(template, messages, content_parts=content_parts)
            return TemplateMode(content_parts=content_parts, system_role=system_role)
    return template.mode  # the template may require fields of the job's rows


def _detect_tool_support(template: ChatTemplate) -> TemplateMode:
    mode = replace(
        template.mode,
        tool_descriptions=_DESCRIPTION in _render_probe(template, [PLACEHOLDER_USER_MESSAGE], with_tools=True),
    )
    for call_count in (2, 1):
        results = _PROBE_RESULTS[:call_count]
        messages = [PLACEHOLDER_USER_MESSAGE, _build_assistant_message(_PROBE_CALLS[:call_count]), *results]
        for json_arguments in (False, True):
            text = _render_probe(template, messages, with_tools=True, json_arguments=json_arguments)
            if text.count(SENTINEL) >= call_count and all(result["content"] in text for result in results):
                mode = replace(mode, parallel_calls=call_count > 1, json_arguments=json_arguments)
                if mode.tool_descriptions:
                    return mode
                return replace(mode, call_example=_render_call_example(template.with_mode(mode)))
    return replace(mode, tool_roles=False)


def _render_call_example(template: ChatTemplate) -> str | None:
    call = build_call("call00000", "tool_name", parameter_name=SENTINEL)
    text = _render_probe(
        template, [PLACEHOLDER_USER_MESSAGE, _build_assistant_message([call]) | {"content": _USER_TEXT}]
    )
    example = _remove_terminator(template, text.partition(_USER_TEXT)[2])
    return example.replace(SENTINEL, "value").strip() if SENTINEL in example else None


def _detect_reasoning_formats(template: ChatTemplate) -> list[ReasoningFormat]:
    """Return the known formats that the model mentions, and any other pair of tags that its template renders."""
    formats = select_reasoning_formats("".join([str(template.source), *template.control_tokens.text_by_id.values()]))
    message = {"role": "assistant", "content": SENTINEL, "reasoning_content": _REASONING_TEXT}
    text = _render_probe(template, [_USER_MESSAGE, message]).partition(_USER_TEXT)[2]
    tag = r"(<[^<>\s]+>|\[[^\[\]\s]+\]|◁[^▷\s]+▷)"
    is_known = any(re.search(rf"(?:{known.opener})\s*{_REASONING_TEXT}", text) for known in formats)
    if not is_known and (tags := re.search(rf"{tag}\s*{_REASONING_TEXT}\s*{tag}", text)):
        formats.append(ReasoningFormat.from_tags(tags[1], tags[2]))
    return formats


def _iterate_candidates(template: ChatTemplate) -> Iterator[tuple[TemplateMode, ToolCallParser]]:
    """Yield the tokenizer's format, the built-in formats, and finally Hermes as text, which needs no tool support."""
    mode = template.mode
    if mode.tool_roles and (mode.tool_descriptions or mode.call_example):
        # Mistral's older templates drop the system message while a tool result is the last message.
        messages = [_SYSTEM_MESSAGE, _USER_MESSAGE, _build_assistant_message(_PROBE_CALLS[:1]), _PROBE_RESULTS[0]]
        if _SYSTEM_TEXT not in _render_probe(template, messages, with_tools=True):
            mode = replace(mode, system_role=False)
        response_template = getattr(template.model.tokenizer, "response_template", None) or {}
        if field := response_template.get("fields", {}).get("tool_calls"):
            # Its patterns are for the `regex` package, and may use syntax that `re` lacks.
            with suppress(ValueError, AttributeError, re.error):
                tool_parser = ToolCallParser(ToolFormat("tokenizer's", field))
                re.compile(f"|{tool_parser.opener}")
                yield mode, tool_parser
        yield from ((mode, ToolCallParser(tool_format)) for tool_format in TOOL_FORMATS)
    text_mode = TemplateMode(
        content_parts=mode.content_parts,
        system_role=template.mode.system_role,
        tool_descriptions=False,
        tool_roles=False,
    )
    yield text_mode, ToolCallParser(HERMES)


def _find_round_trip_error(template: ChatTemplate, parser: CompletionParser) -> str | None:
    """Describe why calls do not round-trip, or results are lost under either `enforceMonotonicity`, or return None."""
    call_count = 2 if template.mode.parallel_calls else 1
    message = _build_assistant_message(_PROBE_CALLS[:call_count])
    results = _PROBE_RESULTS[:call_count]
    tools = [_PROBE_TOOL]
    try:
        text = template.render([_USER_MESSAGE, message], tools, add_generation_prompt=False).partition(_USER_TEXT)[2]
        if parser.parse_text(_remove_terminator(template, text), tools).get("tool_calls") != message["tool_calls"]:
            return "it alters or omits a tool call"
        contexts = [template.render([_USER_MESSAGE, message, *results], tools)]
        for last_token in template.model.eos_ids:
            suffix_tokens = template.encode_turn_suffix(message, results, tools, last_token=last_token)
            contexts.append(template.model.decode(suffix_tokens))
    except ChatTemplateError as error:
        return str(error)
    if any(context.count(result["content"]) != 1 for context in contexts for result in results):
        return "it omits or repeats a tool result"
    return None if _USER_TEXT in contexts[0] else "it omits earlier messages"


def _remove_terminator(template: ChatTemplate, text: str) -> str:
    """Truncate a rendered assistant message, whose last argument is `SENTINEL`, where a model would stop."""
    prefix, sentinel, suffix = text.rpartition(SENTINEL)
    with suppress(ChatTemplateError):
        if terminator := template.find_terminator(suffix, has_calls=True):
            return prefix + sentinel + suffix[: terminator.start()]
    return text


def _build_assistant_message(calls: list[dict[str, Any]]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": calls}
