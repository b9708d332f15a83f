"""Reads a GRPOJob from YAML and applies `--set` overrides."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from grpojob.errors import UserError
from grpojob.utils.dicts import drop_null_values
from grpojob.utils.yaml_loader import MAX_YAML_BYTES, MAX_YAML_DEPTH, parse_yaml
from grpojob_api.constants import KIND
from grpojob_api.openapi import SchemaNode, build_structural_schema
from grpojob_api.spec.job import GRPOJob
from grpojob_api.validation import format_validation_error

_YAML_NULLS = ("null", "Null", "NULL", "~")


def load_manifest(path: Path, overrides: Sequence[str] = ()) -> GRPOJob:
    """Return the validated job in `path`, with each `PATH=VALUE` override applied. Raise `UserError` if invalid."""
    document = _read_job_document(path)
    for override in overrides:
        _apply_override(document, override)
    try:
        # kubectl drops null values, so those fields take their defaults. The same file must behave identically here.
        return GRPOJob.model_validate(drop_null_values(document))
    except ValidationError as error:
        raise UserError(f"{path} is not a valid GRPOJob:\n{format_validation_error(error)}") from None


def _read_job_document(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_YAML_BYTES:
        raise UserError(f"{path} is over {MAX_YAML_BYTES >> 20} MiB, too large for a manifest")
    documents = parse_yaml(content, str(path))
    jobs = [document for document in documents if isinstance(document, dict)]
    if len(jobs) > 1:  # the file may also contain a ConfigMap or a PersistentVolumeClaim
        jobs = [document for document in jobs if document.get("kind") == KIND]
    if len(jobs) != 1:
        raise UserError(f"{path} should contain one {KIND}, but contains {len(jobs)}")
    return jobs[0]


def _apply_override(document: dict[str, Any], override: str) -> None:
    path, separator, text = override.partition("=")
    if not separator or not path:
        raise UserError(f"--set {override}: expected a path under spec and a value, as in trainer.steps=5")
    keys = ["spec", *path.replace("[", ".").replace("]", "").split(".")]
    if len(keys) > MAX_YAML_DEPTH:
        raise UserError(f"--set: the path is nested over {MAX_YAML_DEPTH} levels deep")
    value = _parse_override_value(text, _get_field_type(keys), f"--set {path}")
    node: Any = document
    for depth, name in enumerate(keys, 1):
        key: int | str
        if isinstance(node, list) and name.isdecimal() and int(name) < len(node):
            key, child = int(name), node[int(name)]
        elif isinstance(node, dict):
            key, child = name, node.get(name)
        else:
            raise UserError(f"--set {override}: {'.'.join(keys[: depth - 1])} has no {name}")
        # A copy, since a YAML alias may share the child with another field.
        node[key] = value if depth == len(keys) else copy.copy({} if child is None else child)
        node = node[key]


def _parse_override_value(text: str, field_type: str | None, source: str) -> Any:
    """Parse `text` as YAML, but return it verbatim wherever YAML would truncate, fold or retype a string."""
    stripped = text.strip()
    if stripped in _YAML_NULLS:
        return None
    is_collection = stripped.startswith(("[", "{"))
    if field_type not in ("string", None) or (field_type is None and is_collection):
        return next(iter(parse_yaml(text, source)), "")
    is_quoted = stripped.startswith(("'", '"'))
    if is_quoted or field_type is None:
        # Inside brackets, a comment or any other text after the scalar is a syntax error, so it cannot be dropped.
        with suppress(UserError, ValueError):
            ((value,),) = parse_yaml(f"[{text}]", source)
            if (is_quoted and isinstance(value, str)) or isinstance(value, int | float):
                return value
    return text


def _get_field_type(keys: Sequence[str]) -> str | None:
    """Return the JSON Schema type of the field at `keys`, or None if it has none, as in a judger's `options`."""
    node = _get_job_schema()
    for key in keys:
        node = node.get("items") or node.get("additionalProperties") or node.get("properties", {}).get(key, {})
    return node.get("type")


@cache
def _get_job_schema() -> SchemaNode:
    return build_structural_schema(GRPOJob)
