"""Helpers for the nested dicts and lists that JSON and YAML parse to."""

from typing import Any

MAX_JSON_DEPTH = 100
MAX_DEPTH_MESSAGE = f"the value is nested over {MAX_JSON_DEPTH} levels deep"


def drop_null_values(value: Any) -> Any:
    """Return a copy of `value` without the dict entries, at any depth, whose value is None."""
    if isinstance(value, dict):
        return {key: drop_null_values(item) for key, item in value.items() if item is not None}
    return [drop_null_values(item) for item in value] if isinstance(value, list) else value


def exceeds_max_depth(value: Any, max_depth: int = MAX_JSON_DEPTH) -> bool:
    """Return whether `value` has over `max_depth` levels, which could overflow the stack when it is copied."""
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(max_depth):
        if not containers:
            break
        containers = [
            child
            for container in containers
            for child in (container.values() if isinstance(container, dict) else container)
            if isinstance(child, (dict, list))
        ]
    return bool(containers)
