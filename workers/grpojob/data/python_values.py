"""Conversion of the rows and settings that `grpojob.notebook` receives as Python objects to JSON."""

import base64
import datetime
import io
import json
import os
from collections.abc import Iterable, Mapping, Set
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
from PIL import Image

from grpojob.errors import UserError


def write_rows(rows: Any, path: Path, parameter: str) -> None:
    """Write `rows` to `path` as JSONL. Raise UserError, naming `parameter`, if they cannot be converted."""
    with path.open("w") as file:
        for index, row in enumerate(_iterate_rows(rows, parameter)):
            if not hasattr(row, "keys"):
                raise UserError(f"{parameter}[{index}] should be a dict of columns, not {type(row).__name__}")
            file.write(json.dumps(to_json_value(dict(row), f"{parameter}[{index}]")) + "\n")


def _iterate_rows(rows: Any, parameter: str) -> Iterable[Any]:
    if hasattr(rows, "isna") and hasattr(rows, "columns"):  # pandas; `to_dict` would turn float32 3.14 into 3.1400001
        columns = [zip(column.array, column.isna(), strict=True) for _, column in rows.items()]
        return (
            {name: None if is_null else value for name, (value, is_null) in zip(rows.columns, cells, strict=True)}
            for cells in zip(*columns, strict=True)
        )
    if hasattr(rows, "to_pylist"):  # Arrow
        return rows.to_pylist()
    if hasattr(rows, "to_dicts"):  # Polars
        return rows.to_dicts()
    if isinstance(rows, Mapping | str) or not (isinstance(rows, Iterable) or hasattr(rows, "__getitem__")):
        raise UserError(f"{parameter} should be a list of dicts, a DataFrame or a Dataset, not {type(rows).__name__}")
    return rows


def to_json_value(value: Any, location: str) -> Any:
    """Return `value` in JSON's types. Raise UserError, naming `location`, for a type that has no equivalent."""
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    match value:
        case None | str() | int() | float():
            return value
        case np.floating():
            return float(str(value))  # the shortest decimal that identifies it: 3.14 for a float32
        case np.datetime64() | Decimal() | Fraction() | UUID():
            return str(value)
        case np.generic():
            return to_json_value(value.item(), location)
        case Mapping():
            return {_to_json_key(key, location): to_json_value(item, location) for key, item in value.items()}
        case np.ndarray() if not value.ndim:
            return to_json_value(value[()], location)
        case list() | tuple() | range() | np.ndarray():
            return [to_json_value(item, location) for item in value]
        case Set():
            return sorted((to_json_value(item, location) for item in value), key=repr)
        case datetime.date() | datetime.time():
            return value.isoformat()
        case os.PathLike():
            return os.fspath(value)
        case Image.Image():
            buffer = io.BytesIO()
            image = value.convert("RGB") if value.mode in ("CMYK", "YCbCr") else value  # PNG lacks these modes
            image.save(buffer, "PNG", exif=value.getexif())
            return to_json_value(buffer.getvalue(), location)
        case bytes():
            return f"data:;base64,{base64.b64encode(value).decode()}"
    if hasattr(value, "tolist"):  # a tensor or a Series
        return to_json_value(value.tolist(), location)
    raise UserError(f"{location} has a value of type {type(value).__name__}, which JSON cannot represent")


def _to_json_key(key: Any, location: str) -> Any:
    if isinstance(converted := to_json_value(key, location), list | dict):
        raise UserError(f"{location} has a key of type {type(key).__name__}, which JSON cannot represent")
    return converted
