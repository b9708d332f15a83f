"""Size limits on the results of user code, applied in its process before a result is sent to the driver."""

import json
from collections.abc import Mapping
from typing import Any

from grpojob.utils.redaction import redact_json, redact_secrets

MAX_RESULT_BYTES = 64 << 20
"""The maximum size of one call's serialized result, including a tool's `state`."""
MAX_TOOL_RESULT_CHARACTERS = 4 << 20
MAX_EXTRAS_BYTES = 64 << 10
"""The maximum size of one judgement's extra keys, as JSON."""
MAX_EXTRAS_DEPTH = 32
_ITEM_BYTES = 4  # separators and quotes
_NUMBER_BYTES = 16


class TruncatedText(str):
    """The prefix of a tool result that exceeded MAX_TOOL_RESULT_CHARACTERS."""

    character_count: int
    """The length before truncation."""


def sanitize_tool_text(text: str) -> str:
    """Return a tool's result within MAX_TOOL_RESULT_CHARACTERS, and without this job's own credentials.

    Text that merely has the format of a credential is kept, since an environment may give the model a token to use.
    """
    redacted = redact_secrets(text[:MAX_TOOL_RESULT_CHARACTERS], known_only=True)
    if len(text) <= MAX_TOOL_RESULT_CHARACTERS:
        return redacted
    truncated = TruncatedText(redacted)
    truncated.character_count = len(text)
    return truncated


def estimate_json_size(value: Any, max_bytes: int, max_depth: int = 200) -> int:
    """Estimate the size of `value` as JSON, in time proportional to `max_bytes` at most.

    The result is above `max_bytes` if `value` is larger than that, or nested more deeply than `max_depth`.
    """
    size = 0
    stack = [(value, 0)]
    while stack and size <= max_bytes:
        item, depth = stack.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, Mapping | list | tuple | set):
            size += _ITEM_BYTES * len(item) if depth < max_depth else max_bytes + 1
            if size <= max_bytes:
                children = [*item.keys(), *item.values()] if isinstance(item, Mapping) else item
                stack.extend((child, depth + 1) for child in children)
        else:
            size += 2 * getattr(item, "nbytes", _NUMBER_BYTES // 2)  # arrays and tensors have `nbytes`
    return size


def sanitize_extras(extras: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a handler's extra keys as plain JSON data, redacted and within MAX_EXTRAS_BYTES.

    The smallest values are kept. The key `omitted` reports the others.
    """
    sizes = {key: estimate_json_size((key, value), MAX_EXTRAS_BYTES, MAX_EXTRAS_DEPTH) for key, value in extras.items()}
    remaining_bytes = MAX_EXTRAS_BYTES
    encoded_members = {}
    omitted_keys = []
    for key in sorted(sizes, key=sizes.__getitem__):
        # The encoded size also covers objects whose `str` is large.
        encoded = _encode_json({key: extras[key]}) if sizes[key] <= remaining_bytes else None
        if encoded and len(encoded) <= remaining_bytes:
            remaining_bytes -= len(encoded)
            encoded_members[key] = encoded[1:-1]
        else:
            omitted_keys.append(key)
    members = ",".join(encoded_members[key] for key in extras if encoded_members.get(key))
    result = json.loads(f"{{{members}}}", parse_constant=lambda _: None)
    if omitted_keys:
        names = ", ".join(f"{key!s:.100}" for key in omitted_keys[-10:])
        limit = f"{MAX_EXTRAS_BYTES >> 10} KiB or {MAX_EXTRAS_DEPTH} levels"
        result["omitted"] = f"{len(omitted_keys)} of {len(extras)} extra keys exceed the limit of {limit}: {names}"
    return dict(redact_json(result))


def _encode_json(value: Any) -> str:
    text = json.dumps(value, default=_convert_to_json_value, skipkeys=True, ensure_ascii=False)
    return text.encode(errors="replace").decode()  # a lone surrogate cannot be written to a rollout file


def _convert_to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
