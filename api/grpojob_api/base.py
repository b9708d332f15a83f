"""Base classes of the API types, and helpers that attach CEL validation rules to them."""

from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class Schema(BaseModel):
    """An immutable API type with camelCase field names, which rejects unknown fields.

    The docstring of an attribute is its description in the CRD, the JSON Schema and the field reference.
    """

    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        strict=True,  # Like the API server, do not coerce `true` or "5" to a number.
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        frozen=True,
    )

    def to_wire(self) -> dict[str, Any]:
        """Serialize to the JSON form that manifests and the API server use, omitting fields that are None."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class StatusSchema(Schema):
    """An API type that programs write. Unknown fields are ignored, because the writer may be newer than the reader."""

    model_config = ConfigDict(extra="ignore", strict=False, validate_by_name=True)


def build_cel_config(*rules: tuple[str, str]) -> ConfigDict:
    """Return a model config that makes the API server enforce `rules`, which are (CEL expression, message) pairs.

    Each rule mirrors a pydantic validator of the same class. The object's default, `{}`, must also satisfy the rules,
    and is checked before its fields' defaults are applied. Only baseline fields have CRD defaults (see
    `compatibility`), so an expression must guard any other field with `has()`.
    """
    validations: list[Any] = [{"rule": expression, "message": message} for expression, message in rules]
    return ConfigDict(json_schema_extra={"x-kubernetes-validations": validations})


def build_cel_field_rule(expression: str) -> dict[str, Any]:
    """Return a `json_schema_extra` that makes the API server enforce the CEL `expression` on one field."""
    return {"x-kubernetes-validations": [{"rule": expression}]}
