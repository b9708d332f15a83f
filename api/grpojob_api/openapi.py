"""Convert a pydantic model to a structural OpenAPI schema, the only kind that a CRD accepts."""

from typing import Any

from pydantic import BaseModel

SchemaNode = dict[str, Any]


def build_structural_schema(model: type[BaseModel], *, with_defaults: bool = True) -> SchemaNode:
    """Return the JSON Schema of `model` with references inlined and unsupported keywords converted or removed."""
    root = model.model_json_schema()
    definitions = root.pop("$defs", {})

    def convert_node(node: SchemaNode) -> SchemaNode:
        node = dict(node)
        if "anyOf" in node:  # `X | None` becomes `X`, because the API server prunes null values.
            (non_null_type,) = (option for option in node.pop("anyOf") if option != {"type": "null"})
            node = non_null_type | node
        if "$ref" in node:
            node = definitions[node.pop("$ref").rpartition("/")[2]] | node
        for unsupported_keyword in ("title", "propertyNames"):
            node.pop(unsupported_keyword, None)
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if "exclusiveMinimum" in node:
            node |= {"minimum": node["exclusiveMinimum"], "exclusiveMinimum": True}
        if not with_defaults or node.get("default") is None:
            node.pop("default", None)
        if "items" in node:
            node["items"] = convert_node(node["items"])
        value_schema = node.pop("additionalProperties", None)
        if value_schema is True:
            node["x-kubernetes-preserve-unknown-fields"] = True
        elif value_schema:
            node["additionalProperties"] = convert_node(value_schema)
        if "properties" in node:
            node["properties"] = {name: convert_node(field) for name, field in node["properties"].items()}
            if "default" in node:
                node["default"] = {}  # The API server then applies the default of each field.
        return node

    return convert_node(root)
