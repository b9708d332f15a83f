"""Mapping of a record in the plain, TRL, verl or NeMo Gym layout to a `Row`."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from grpojob.data.columns import GYM_COLUMN, ColumnNames, find_column, is_missing, resolve_columns
from grpojob.data.images import extract_images, has_image_parts, is_image_source
from grpojob.data.messages import are_messages, convert_messages, convert_tools, decode_cell, decode_prompt
from grpojob.tokenization.tool_formats import ToolSchema
from grpojob.types import Message
from grpojob_api.spec.data import DataSource, DataSpec

_GYM_SAMPLING = {"temperature": "temperature", "top_p": "topP", "max_output_tokens": "maxNewTokens"}
# Parameters of the Responses API that would change the model's input or output, with the values that would not.
_GYM_UNSUPPORTED_DEFAULTS = {"tool_choice": "auto", "reasoning": None, "text": None, "temperature": None}
_STRUCTURED_COLUMNS = (GYM_COLUMN, "reward_model", "extra_info")


class InvalidRowError(Exception):
    """A record is invalid. The caller prefixes the message with the record's location."""


@dataclass(frozen=True, slots=True)
class Row:
    """One example of a dataset, with its columns resolved and decoded."""

    id: int
    """The zero-based index in the concatenation of a mixture's sources."""
    location: str
    """The file and the line or row number, for error messages."""
    prompt: str | list[Message]
    """The prompt as text or as messages, whichever the record has."""
    messages: list[Message]
    """The prompt as messages, with the system prompt."""
    label: Any
    data_source: str | None
    sampling: dict[str, Any] | None
    tools: list[ToolSchema]
    columns: dict[str, Any]
    images: Sequence[Any] = ()
    """The source of each image: a path, a URL, bytes, or a dict with one of those."""


@dataclass(slots=True)
class RowFields:
    """The values of a record that are validated when its dataset is opened."""

    prompt: Any
    stored_prompt: Any
    """The prompt's value in the file, before it is decoded."""
    label: Any
    data_source: str | None
    sampling: dict[str, Any] | None
    image_column: Any
    has_images: bool
    names: ColumnNames


class RowSchema:
    """The column mapping of one data source. Without `needs_prompt`, a record may have no prompt."""

    def __init__(self, data: DataSpec, source: DataSource, *, needs_prompt: bool) -> None:
        self._prompt_field = source.prompt_field or data.prompt_field
        self._answer_field = source.answer_field or data.answer_field
        resolve = partial(resolve_columns, self._prompt_field, self._answer_field, data.image_field)
        self._resolve_columns = lru_cache(maxsize=256)(resolve)
        self._system_prompt = data.system_prompt
        self._data_source = source.data_source
        self._needs_prompt = needs_prompt

    @property
    def expected_columns(self) -> list[str]:
        """The names by which a CSV header is recognized."""
        return [self._prompt_field, self._answer_field, GYM_COLUMN if self._needs_prompt else "response"]

    def extract_fields(self, record: Any) -> RowFields:
        """Extract the fields of `record`. Raise InvalidRowError or ValueError if it is invalid.

        This runs on every row at startup, so all work that validation does not need belongs in `build_row`.
        """
        if not isinstance(record, dict):
            raise InvalidRowError("a row should be an object with named columns")
        names = self._resolve_columns(tuple(record))
        prompt = stored_prompt = record.get(names.prompt)
        sampling = _get_mapping(record, names.sampling) if names.sampling else None
        if names.gym and (gym := _get_mapping(record, names.gym)):
            if stored_prompt is None:
                prompt = stored_prompt = gym.get("input")
            elif names.prefers_gym_input:
                prompt = gym.get("input") or prompt
            sampling = sampling or {field: gym[name] for name, field in _GYM_SAMPLING.items() if gym.get(name)}
        label = record.get(names.answer)
        if label is None and names.reward_model:
            label = _get_mapping(record, names.reward_model).get("ground_truth")
        if not (are_messages(prompt) if type(prompt) is list else type(prompt) is str and prompt[:1].isalnum()):
            prompt = self._parse_prompt(prompt, record)
        data_source = self._data_source
        if names.data_source and (value := record[names.data_source]) and value == value:  # NaN differs from itself
            data_source = str(value).strip() or data_source
        image_column = _get_image_column(record, names) if names.images or names.single_image else None
        has_images = bool(prompt) if image_column else type(prompt) is list and has_image_parts(prompt)
        sampling = sampling or None
        # Positional, because keyword arguments are slower and this runs once per row.
        return RowFields(prompt, stored_prompt, label, data_source, sampling, image_column, has_images, names)

    def build_row(self, record: dict[str, Any], row_id: int, location: str) -> Row:
        """Convert `record` to a `Row`. Raise InvalidRowError or ValueError if it is invalid."""
        fields = self.extract_fields(record)
        prompt = fields.prompt if isinstance(fields.prompt, str) else convert_messages(fields.prompt)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        gym = _get_mapping(record, fields.names.gym)
        if messages:
            messages = self._add_system_message(messages, gym.get("instructions"))
        tools = convert_tools(gym.get("tools") or (fields.names.tools and record[fields.names.tools]))
        images: list[Any] = []
        if fields.has_images:
            messages, images = extract_images(messages, fields.image_column)
        decoded = {name: mapping for name in _STRUCTURED_COLUMNS if (mapping := _get_mapping(record, name))}
        return Row(
            id=row_id,
            location=location,
            prompt=prompt,
            messages=messages,
            label=fields.label,
            data_source=fields.data_source,
            sampling=fields.sampling,
            tools=tools,
            columns=record | decoded,
            images=images,
        )

    def describe_missing_label(self, record: dict[str, Any]) -> str:
        """Return the error message for a `record` that has no label."""
        return _describe_missing(record, self._answer_field, "data.answerField")

    def _add_system_message(self, messages: list[Message], instructions: Any) -> list[Message]:
        first_message = messages[0]
        if first_message["role"] != "system":
            system = instructions or self._system_prompt
            return [{"role": "system", "content": system}, *messages] if system else messages
        if instructions and instructions != first_message["content"]:
            return [first_message | {"content": f"{instructions}\n\n{first_message['content']}"}, *messages[1:]]
        return messages

    def _parse_prompt(self, prompt: Any, record: dict[str, Any]) -> str | list[Message]:
        """Return `prompt` as text or as a list of messages."""
        if isinstance(prompt, str) and prompt.strip():
            prompt = decode_prompt(prompt)
            if isinstance(prompt, str):
                return prompt
        if isinstance(prompt, list) and prompt:
            if are_messages(prompt := [*map(decode_cell, prompt)]):  # `datasets` stores each message as JSON text
                return prompt
        elif type(prompt) is int or (type(prompt) is float and math.isfinite(prompt)):
            return str(prompt)
        elif is_missing(prompt) or prompt in ([], {}):
            if not self._needs_prompt:
                return []
            if GYM_COLUMN in record:
                raise InvalidRowError(f"{GYM_COLUMN}.input is empty, and {self._describe_missing_prompt(record)}")
            raise InvalidRowError(self._describe_missing_prompt(record))
        raise InvalidRowError(f"{self._prompt_field!r} should be text or a list of messages with role and content")

    def _describe_missing_prompt(self, record: dict[str, Any]) -> str:
        return _describe_missing(record, self._prompt_field, "data.promptField")


def find_unused_inputs(record: dict[str, Any], fields: RowFields, known_names: Container[str]) -> Iterator[str]:
    """Yield the names, except `known_names`, of values that look like model input and do not reach the model."""
    names, gym = fields.names, _get_mapping(record, fields.names.gym)
    for name in names.possible_inputs:
        value = record[name]
        if name in known_names or is_missing(value) or value in ([], {}, "[]", "{}"):
            continue
        if name == names.tools:
            is_used = bool(gym.get("tools")) or _are_all_functions(value)
        elif name == names.sampling:
            is_used = fields.sampling is not None
        elif name == names.single_image:
            is_used = fields.image_column is value
        else:
            is_used = _is_in_prompt(value, fields.prompt)
        if not is_used:
            yield name
    for name, default in _GYM_UNSUPPORTED_DEFAULTS.items():
        if gym.get(name) not in (None, default, {}) and not (name in _GYM_SAMPLING and gym[name]):
            yield f"{GYM_COLUMN}.{name}"
    if gym.get("tools") and not _are_all_functions(gym["tools"]):
        yield f"{GYM_COLUMN}.tools"


def _are_all_functions(tools: Any) -> bool:
    decoded = decode_cell(tools)
    return isinstance(decoded, list) and len(convert_tools(decoded)) == len(decoded)


def _is_in_prompt(value: Any, prompt: str | list[Message]) -> bool:
    """Return whether the prompt already has the text of `value`, as when it was built from that column."""
    if value == prompt:
        return True
    texts = [prompt] if isinstance(prompt, str) else [str(message["content"]) for message in convert_messages(prompt)]
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, str) and any(item.strip() in text for text in texts) for item in items)


def _get_mapping(record: dict[str, Any], name: str | None) -> dict[str, Any]:
    """Return the dict that a column holds or serializes as text, or an empty one."""
    value = record.get(name) if name else None
    if isinstance(value, str):
        value = decode_cell(value)
    return value if isinstance(value, dict) else {}


def _get_image_column(record: dict[str, Any], names: ColumnNames) -> Any:
    if names.images and not is_missing(images := decode_cell(record[names.images])) and images:
        return images
    # In software engineering data sets, `image` names a container image.
    return record[names.single_image] if names.single_image and is_image_source(record[names.single_image]) else None


def _describe_missing(record: dict[str, Any], column: str, setting: str) -> str:
    if find_column(tuple(record), column) is not None:
        return f"{column!r} is empty"
    return f"no column {column!r}; set {setting} to one of {', '.join(map(repr, record))}"
