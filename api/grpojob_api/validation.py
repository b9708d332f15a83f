"""Format validation errors with the field paths of the manifest, and suggest a remedy."""

import difflib
import reprlib
import shlex
import sys
from collections.abc import Iterator

from pydantic import BaseModel, ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from grpojob_api.framework_fields import find_equivalent_fields
from grpojob_api.openapi import SchemaNode, build_structural_schema
from grpojob_api.spec.fields import PATTERN_DESCRIPTIONS
from grpojob_api.spec.job import GRPOJob

MAX_REPORTED_ERRORS = 10


def format_validation_error(error: ValidationError, model: type[BaseModel] = GRPOJob) -> str:
    """Return one `field path: cause` line for each of the first `MAX_REPORTED_ERRORS` errors of validating `model`.

    The operator parses the field paths from a head's log, so the line format must not change.
    """
    reported_errors = error.errors()[:MAX_REPORTED_ERRORS]
    lines = (f"{_format_path(details['loc'])}: {_format_cause(details, model)}" for details in reported_errors)
    return "\n".join(dict.fromkeys(lines))


def format_missing_extra_error(feature: str, extra: str) -> str:
    """Return a message that `feature` is unavailable, with the pip command that installs the package extra `extra`."""
    command = shlex.join([sys.executable, "-m", "pip", "install", f"grpojob[{extra}]"])
    return f"{feature} is not installed; run: {command}"


def _format_path(location: tuple[int | str, ...]) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    return "".join(parts).removeprefix(".")


def _format_cause(details: ErrorDetails, model: type[BaseModel]) -> str:
    match details["type"]:
        case "missing":
            return "is required"
        case "extra_forbidden":
            return f"unknown field; {_suggest_field(details['loc'], model)}"
        case "value_error":
            return str(details["ctx"]["error"])
        case "model_type":
            return f"should be a mapping, not {reprlib.repr(details['input'])}"
        case "string_pattern_mismatch" if description := PATTERN_DESCRIPTIONS.get(details["ctx"]["pattern"]):
            return f"should be {description}, not {reprlib.repr(details['input'])}"
        case _:
            return f"{details['msg'].removeprefix('Input ')}, not {reprlib.repr(details['input'])}"


def _suggest_field(location: tuple[int | str, ...], model: type[BaseModel]) -> str:
    """Return the best replacement for the unknown field at `location`.

    In order of preference: the equivalent of another framework's setting, a sibling with a similar name, a field of
    the same name in another section, and the list of all siblings.
    """
    root = build_structural_schema(model)
    parent = root
    for part in location[:-1]:
        parent = parent.get("items") or parent.get("additionalProperties") or parent["properties"][part]
    sibling_names = list(parent["properties"])
    unknown_name = str(location[-1])
    camel_name = to_camel(unknown_name)
    if camel_name not in sibling_names and (equivalent_paths := find_equivalent_fields(unknown_name)):
        return f"the equivalent field is {' or '.join(f'spec.{path}' for path in equivalent_paths)}"
    if similar_names := difflib.get_close_matches(camel_name, sibling_names, n=1):
        return f"did you mean {similar_names[0]}?"
    if matching_paths := [path for path in _iterate_field_paths(root) if path.endswith(f".{camel_name}")]:
        return f"did you mean {matching_paths[0]}?"
    return f"valid fields are {', '.join(sibling_names)}"


def _iterate_field_paths(node: SchemaNode) -> Iterator[str]:
    for name, field in node.get("properties", {}).items():
        yield name
        prefix = f"{name}[]" if "items" in field else name
        for child_path in _iterate_field_paths(field.get("items", field)):
            yield f"{prefix}.{child_path}"
