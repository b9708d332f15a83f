"""Maps each value of `rollout.engine` to its capabilities and factories.

No other module of this package compares engine names. To add an engine, write a module that defines an
`EngineDefinition` without importing the engine's library at module level, and add it to `_ENGINES`.
"""

from grpojob.rollout.engines import sglang, vllm
from grpojob.rollout.engines.base import EngineCapabilities, EngineDefinition

DEFAULT_ENGINE = "vllm"
EMBEDDED_ENGINE = "transformers"

_TRANSFORMERS = EngineDefinition(
    capabilities=EngineCapabilities(display_name="transformers", is_embedded=True, supports_images=True),
    is_installed=lambda: True,
)
_ENGINES = {
    "vllm": vllm.ENGINE,
    "sglang": sglang.ENGINE,
    "transformers": _TRANSFORMERS,
}
ENGINE_NAMES = tuple(_ENGINES)
"""In order of preference."""


def resolve_engine_name(requested_name: str, *, prefer_embedded: bool = False) -> str:
    """Return `requested_name`, or for `auto` either the embedded or the default engine."""
    if requested_name != "auto":
        return requested_name
    return EMBEDDED_ENGINE if prefer_embedded else DEFAULT_ENGINE


def get_engine_definition(name: str) -> EngineDefinition:
    """Return the registry entry of a resolved engine name."""
    return _ENGINES[name]


def get_capabilities(name: str) -> EngineCapabilities:
    """Return the capabilities of a resolved engine name."""
    return _ENGINES[name].capabilities


def is_engine_installed(name: str) -> bool:
    """Return whether this machine can start the engine."""
    return _ENGINES[name].is_installed()
