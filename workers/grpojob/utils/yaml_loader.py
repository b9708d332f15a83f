"""Parses YAML 1.2 with libyaml, within limits of size and nesting."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import yaml

from grpojob.errors import UserError, get_first_line

MAX_YAML_BYTES = 3 << 20  # the request size limit of a Kubernetes API server
MAX_YAML_NODES = 20_000
MAX_YAML_DEPTH = 64

_TAG_PREFIX = "tag:yaml.org,2002:"
_PLAIN_SCALAR_PATTERNS = {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "[-+]?([0-9][0-9_]*|0x[0-9a-fA-F_]+|0o[0-7_]+|0b[01_]+)",
    "float": r"[-+]?(([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
    "merge": "<<",
}


class _Loader(yaml.CSafeLoader):  # type: ignore[misc]
    """Resolve scalars by YAML 1.2, where `1e-5` is a number and `no` is a string, and reject duplicate keys."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        text = node.value.replace("_", "")
        return int(text, 10 if text.lstrip("+-").isdecimal() else 0)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Check the keys that `node` declares, before `<<` adds keys that they may override."""
        keys: set[Hashable] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in keys:
                    raise yaml.MarkedYAMLError(None, None, f"found duplicate key {key.value!r}", key.start_mark)
                keys.add(key.value)
        super().flatten_mapping(node)
        # A mapping is flattened again each time that it is merged, so overridden keys must not remain.
        node.value = [*{_get_identity(key): (key, value) for key, value in node.value}.values()]


def _get_identity(key: yaml.Node) -> Hashable:
    return key.value if isinstance(key, yaml.ScalarNode) else key


for _name, _pattern in _PLAIN_SCALAR_PATTERNS.items():
    _Loader.add_implicit_resolver(_TAG_PREFIX + _name, re.compile(rf"({_pattern})\Z"), None)
_Loader.add_constructor(_TAG_PREFIX + "int", _Loader.construct_integer)


def parse_yaml(text: str | bytes, source: str) -> list[Any]:
    """Return the documents in `text`. Raise UserError, with `source` as the location, if it is invalid or too large."""
    try:
        _check_expanded_size(text, source)
        return list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context = f" ({error.context})" if error.context else ""
        raise UserError(f"{source}, line {line}: {error.problem}{context}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # the last two: `!!bool x` and the like
        raise UserError(f"{source} is not valid YAML: {get_first_line(error)}") from None


@dataclass
class _Size:
    """The size of a node once its aliases are expanded."""

    node_count: int = 1
    character_count: int = 0
    depth: int = 0


def _check_expanded_size(text: str | bytes, source: str) -> None:
    """Apply the limits to the event stream, because constructing a document expands its merge keys."""
    total = _Size(node_count=0)
    anchors: dict[str | None, _Size] = {}
    open_collections: list[tuple[str | None, _Size]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, size = open_collections.pop()
            size.depth += 1
            anchors[anchor] = size
        elif isinstance(event, yaml.NodeEvent):
            if not isinstance(event, yaml.AliasEvent):
                size = anchors[event.anchor] = _Size(character_count=len(getattr(event, "value", "")))
            elif event.anchor in anchors:
                size = anchors[event.anchor]
            else:
                raise yaml.MarkedYAMLError(None, None, f"*{event.anchor} names no earlier node", event.start_mark)
            total.node_count += size.node_count
            total.character_count += size.character_count
            _check_limits(total, len(open_collections) + size.depth, source)
            if isinstance(event, yaml.CollectionStartEvent):
                del anchors[event.anchor]  # an alias inside the collection would make it recursive
                open_collections.append((event.anchor, size))
                continue
        else:
            continue
        if open_collections:
            parent = open_collections[-1][1]
            parent.node_count += size.node_count
            parent.character_count += size.character_count
            parent.depth = max(parent.depth, size.depth)


def _check_limits(total: _Size, depth: int, source: str) -> None:
    if total.node_count > MAX_YAML_NODES:
        raise UserError(f"{source} expands to over {MAX_YAML_NODES:,} keys and values, too many for a manifest")
    if total.character_count > MAX_YAML_BYTES:
        raise UserError(f"{source} expands to over {MAX_YAML_BYTES >> 20} MiB, too large for a manifest")
    if depth > MAX_YAML_DEPTH:
        raise UserError(f"{source} is nested over {MAX_YAML_DEPTH} levels deep")
