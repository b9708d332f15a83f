"""Rendering and tokenization of rows into prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from grpojob.data.images import read_image
from grpojob.data.messages import STANDARD_ROLES
from grpojob.data.schema import Row
from grpojob.errors import UserError, get_first_line
from grpojob.tokenization.chat_template import ChatTemplate, ChatTemplateError
from grpojob.tokenization.multimodal import MultimodalProcessor
from grpojob.tokenization.tool_formats import ToolSchema
from grpojob.types import Images, Tokens

_BATCH_CHARACTERS = 1 << 19
_SLICE_CHARACTERS = 1 << 14
_SLICE_BOUNDARY_TOKENS = 32  # an upper bound on the tokens that splitting a word adds


@dataclass(frozen=True, slots=True)
class Prompt:
    """A row with its tool schemas and its tokens, in which image placeholders are expanded."""

    row: Row
    tools: list[ToolSchema]
    tokens: Tokens
    images: Images | None = None


class _RenderedRow(NamedTuple):
    row: Row
    tools: list[ToolSchema]
    text: str


def build_prompts(
    rows: Sequence[Row],
    template: ChatTemplate,
    tools: list[ToolSchema],
    max_tokens: int,
    processor: MultimodalProcessor | None,
) -> list[Prompt]:
    """Return the prompts of `rows` that have at most `max_tokens` tokens.

    Each offers `tools` and its row's own tools. Raise UserError, naming the row, if one cannot be rendered.
    """
    prompts: list[Prompt] = []
    for batch in _render_batches(rows, template, tools, max_tokens):
        sequences = template.encode([rendered.text for rendered in batch])
        for (row, row_tools, text), tokens in zip(batch, sequences, strict=True):
            if not len(tokens):
                raise UserError(f"{row.location}: the prompt has no tokens; check the model's tokenizer files")
            prompt = Prompt(row, row_tools, tokens)
            if processor and len(tokens) <= max_tokens:
                prompt = _attach_images(prompt, text, processor)
            if len(prompt.tokens) <= max_tokens:
                prompts.append(prompt)
    return prompts


def _render_batches(
    rows: Sequence[Row], template: ChatTemplate, tools: list[ToolSchema], max_tokens: int
) -> Iterator[list[_RenderedRow]]:
    """Yield the rendered rows in bounded batches, because tokenization allocates about 200 bytes per character."""
    tool_names = {tool["function"]["name"] for tool in tools}
    batch: list[_RenderedRow] = []
    character_count = 0
    for row in rows:
        _check_part_types(row)
        row_tools = tools + [tool for tool in row.tools if tool["function"]["name"] not in tool_names]
        text = _render_row(row, template, row_tools)
        _check_custom_roles(row, text)
        if not _is_far_over_limit(text, template, max_tokens):
            batch.append(_RenderedRow(row, row_tools, text))
            character_count += len(text)
        if character_count >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            character_count = 0
    if batch:
        yield batch


def _is_far_over_limit(text: str, template: ChatTemplate, max_tokens: int) -> bool:
    """Count the tokens of a long text slice by slice, and stop as soon as they exceed `max_tokens`."""
    if len(text) <= max(_SLICE_CHARACTERS, 4 * max_tokens):
        return False
    token_count = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        (tokens,) = template.encode([text[start : start + _SLICE_CHARACTERS]], is_full_prompt=False)
        token_count += len(tokens) - _SLICE_BOUNDARY_TOKENS
        if token_count > max_tokens:
            return True
    return False


def _check_part_types(row: Row) -> None:
    """Reject video, audio and file parts, which a chat template would omit or replace by an empty placeholder."""
    for message in row.messages:
        if isinstance(parts := message["content"], list):
            for part in parts:
                if isinstance(part, dict) and part.get("type", "text") not in ("text", "image"):
                    raise UserError(
                        f"{row.location}: a message has a part of type {part['type']!r}, not text or an image"
                    )


def _check_custom_roles(row: Row, text: str) -> None:
    """Reject a message that is missing from the rendered `text` because the template does not know its role."""
    for message in row.messages:
        role, content = message["role"], message["content"]
        if role not in STANDARD_ROLES and isinstance(content, str) and content.strip() not in text:
            raise UserError(
                f"{row.location}: the chat template omits the role {role!r}; use {', '.join(STANDARD_ROLES)}"
            )


def _render_row(row: Row, template: ChatTemplate, tools: list[ToolSchema]) -> str:
    try:
        if isinstance(row.prompt, str):
            template.check_not_templated(row.prompt)
        return template.render(row.messages, tools)
    except ChatTemplateError as error:
        raise UserError(f"{row.location}: cannot render the prompt: {error}") from None


def _attach_images(prompt: Prompt, text: str, processor: MultimodalProcessor) -> Prompt:
    if not prompt.row.images:
        return prompt
    try:
        images = processor.expand_placeholders([*map(read_image, prompt.row.images)], text, prompt.tokens)
    except Exception as error:  # a decoder or a processor can fail in any way
        raise UserError(f"{prompt.row.location}: cannot use its images: {get_first_line(error)}") from None
    return replace(prompt, tokens=images.expand(prompt.tokens), images=images)
