"""Extraction of a row's images from its image column and its message parts."""

import base64
import mimetypes
import os
import re
from pathlib import Path
from typing import Any

from grpojob.types import Message

MAX_IMAGE_BYTES = 64 << 20
_IMAGE_TAG = re.compile("(<image>)")
_IMAGE_PART_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path")
_PLACEHOLDER_PART = {"type": "image"}


def has_image_parts(messages: list[Message]) -> bool:
    """Return whether any of `messages` has a content part that is an image."""
    for message in messages:
        if isinstance(content := message.get("content"), list) and any(map(_is_image_part, content)):
            return True
    return False


def is_image_source(value: Any) -> bool:
    """Return whether `value` is image bytes, a URL, an image's path, or a list or dict of those."""
    if isinstance(value, list):
        return any(map(is_image_source, value))
    if isinstance(value, dict):
        return _get_inline_source(value) is not None
    if isinstance(value, str):
        is_url = value.startswith(("data:", "file://", "http://", "https://"))
        return is_url or (mimetypes.guess_type(value)[0] or "").startswith("image/") or os.path.isfile(value)  # noqa: PTH113
    return isinstance(value, bytes)


def extract_images(messages: list[Message], column: Any) -> tuple[list[Message], list[Any]]:
    """Return `messages` with a placeholder part for each image, and the sources of those images in order.

    The images of `column` fill the `<image>` tags and the image parts without a source. If there are none of either,
    they are prepended to the first user message. Raise ValueError if the counts differ.
    """
    column_sources = list(column) if isinstance(column, list) else [column] if column else []
    contents = [_split_content(message["content"], has_tags=bool(column_sources)) for message in messages]
    if column_sources and not any(_is_image_part(part) for parts in contents for part in parts):
        user_index = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        contents[user_index][:0] = [_PLACEHOLDER_PART] * len(column_sources)
    inline_sources = [_get_inline_source(part) for parts in contents for part in parts if _is_image_part(part)]
    if (placeholder_count := inline_sources.count(None)) != len(column_sources):
        raise ValueError(
            f"the prompt has {placeholder_count} image placeholders, but the row has {len(column_sources)} images"
        )
    converted_messages = [
        message | {"content": [_PLACEHOLDER_PART if _is_image_part(part) else part for part in parts]}
        if any(map(_is_image_part, parts))
        else message
        for message, parts in zip(messages, contents, strict=True)
    ]
    return converted_messages, [source or column_sources.pop(0) for source in inline_sources]


def read_image(source: Any) -> bytes:
    """Return the encoded image at `source`. Raise ValueError for an HTTP URL or a file over `MAX_IMAGE_BYTES`."""
    if isinstance(source, dict):
        return read_image(_get_inline_source(source))
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str) or source.startswith(("http://", "https://")):
        raise ValueError("an image should be a file path, a data: URL or bytes; HTTP URLs are not fetched")
    if source.startswith("data:"):
        return base64.b64decode(source.partition(",")[2])
    with Path(source.removeprefix("file://")).expanduser().open("rb") as file:
        if len(content := file.read(MAX_IMAGE_BYTES + 1)) > MAX_IMAGE_BYTES:
            raise ValueError(f"{source} is over {MAX_IMAGE_BYTES >> 20} MiB")
    return content


def _split_content(content: Any, *, has_tags: bool) -> list[Any]:
    """Return `content` as a new list of parts. With `has_tags`, each `<image>` in a text becomes a placeholder."""
    if isinstance(content, list):
        return list(content)
    fragments = filter(None, _IMAGE_TAG.split(str(content)) if has_tags else [content])
    return [
        _PLACEHOLDER_PART if has_tags and _IMAGE_TAG.fullmatch(fragment) else {"type": "text", "text": fragment}
        for fragment in fragments
    ]


def _is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_PART_TYPES


def _get_inline_source(part: dict[str, Any]) -> Any:
    return next(filter(None, map(part.get, _SOURCE_KEYS)), None)
