"""Keep stored jobs readable by older operators and workers when the spec gains fields.

The API server writes a CRD's defaults into every stored job, and older readers reject unknown fields. The CRD therefore
has defaults only for the fields that had one in the first release. `baseline_defaults.json` lists those fields with
their values in that release, and never changes. Each reader applies the defaults of all other fields itself.
"""

import json
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from pydantic import BaseModel
from pydantic.alias_generators import to_camel

from grpojob_api.openapi import SchemaNode, build_structural_schema
from grpojob_api.spec.job import Spec

BASELINE_DEFAULTS: dict[str, Any] = json.loads(files("grpojob_api").joinpath("baseline_defaults.json").read_bytes())
"""Keyed by field path. `[]` in a path matches any list item or map value."""


def iterate_schema(node: SchemaNode, path: str = "spec") -> Iterator[tuple[str, SchemaNode]]:
    """Yield the path and the schema of `node` and of each of its descendants."""
    yield path, node
    for name, field in node.get("properties", {}).items():
        yield from iterate_schema(field, f"{path}.{name}")
    if element := node.get("items") or node.get("additionalProperties"):
        yield from iterate_schema(element, f"{path}[]")


def build_stored_schema() -> SchemaNode:
    """Return the CRD's schema of the spec, which has defaults for the baseline fields only."""
    schema = build_structural_schema(Spec)
    for path, node in iterate_schema(schema):
        if path not in BASELINE_DEFAULTS:
            node.pop("default", None)
    return schema


def dump_overrides(value: Any, path: str = "spec") -> Any:
    """Return the fields that a job sets to a value other than their baseline default, keyed by attribute name.

    The result does not depend on the current defaults, or on fields that the job omits.
    """
    if isinstance(value, BaseModel):
        overrides = {}
        for name in value.model_fields_set:
            field_path = f"{path}.{to_camel(name)}"
            field_value = dump_overrides(getattr(value, name), field_path)
            if field_value != BASELINE_DEFAULTS.get(field_path):
                overrides[name] = field_value
        return overrides
    if isinstance(value, dict):
        return {key: dump_overrides(item, f"{path}[]") for key, item in value.items()}
    if isinstance(value, list):
        return [dump_overrides(item, f"{path}[]") for item in value]
    return value
