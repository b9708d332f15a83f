"""Lossless conversion of a tool's result and state to built-in types, which can be sent to another process."""

import dataclasses
import itertools
import json
from collections import deque
from collections.abc import Iterator, Mapping, Set, ValuesView
from typing import Any

from pydantic import BaseModel

from grpojob.process_pool.limits import MAX_TOOL_RESULT_CHARACTERS

_SCALAR_TYPES = (bool, int, float, str)


def format_result(value: Any) -> str:
    """Return a tool's result as text, or else as JSON. Raise TypeError, naming the type, if it has no such form."""
    if isinstance(value, bytes | bytearray | memoryview):
        return _decode_bytes(value)
    if isinstance(value, str):
        return str(value)
    return json.dumps(value, ensure_ascii=False, default=_convert_for_json)


def copy_state(value: Any) -> Any:
    """Copy `value` using built-in types alone, since other processes cannot load the user's classes."""
    if _is_array(value):
        return copy_state(value.tolist())
    if isinstance(value, Mapping):
        return {_copy_scalar(key, "key"): copy_state(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(copy_state, value)]
    if isinstance(value, tuple):
        return tuple(map(copy_state, value))
    return _copy_scalar(value, "value")


def _copy_scalar(value: Any, role: str) -> Any:
    if _is_array(value):
        value = value.tolist()
    if value is None or type(value) in _SCALAR_TYPES:
        return value
    if isinstance(value, _SCALAR_TYPES):  # a subclass, such as an enum
        return json.loads(json.dumps(value))
    raise TypeError(f"state cannot hold a {role} of type {type(value).__name__}")


def _convert_for_json(value: Any) -> Any:
    if isinstance(value, bytes | bytearray | memoryview):
        return _decode_bytes(value)
    if isinstance(value, BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "to_dict"):  # pandas, whose `str` omits rows
        return value.to_dict()
    if _is_array(value):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)  # hash order would differ between runs
    if isinstance(value, Set | ValuesView | Iterator | range | deque):
        return list(itertools.islice(value, MAX_TOOL_RESULT_CHARACTERS))  # further items would be truncated
    if any("__str__" in vars(base) for base in type(value).__mro__[:-1]):  # a date, a Decimal, a sympy expression
        return str(value)
    raise TypeError(f"the tool returned a value of type {type(value).__name__}, which has no text or JSON form")


def _is_array(value: Any) -> bool:
    """Check for an array or a scalar of numpy or torch."""
    return hasattr(value, "tolist") and not hasattr(value, "to_dict")


def _decode_bytes(value: bytes | bytearray | memoryview) -> str:
    try:
        return bytes(value).decode()
    except UnicodeDecodeError:
        raise TypeError(f"the tool returned a value of type {type(value).__name__} that is not UTF-8 text") from None
