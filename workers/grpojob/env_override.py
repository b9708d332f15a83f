"""Environment defaults that libraries read at import time.

The `grpojob` package applies them before any other import, and child processes inherit them. A variable that is
already set keeps its value, except for a hub timeout that the operating system would reject.
"""

import os
import sys

_TELEMETRY_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "USE_HUB_KERNELS": "NO",  # transformers would download compiled kernels from the hub as it loads a model
}
_MEMORY_DEFAULTS = {
    # Allocate large tensors in huge pages. On a CPU, page faults otherwise take a tenth of an update.
    "THP_MEM_ALLOC_ENABLE": "1",
    # oneDNN and torch each cache one kernel per matmul shape. Their default of 1,024 entries takes 700 MB.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256",
    "LRU_CACHE_CAPACITY": "256",
}
_HUB_TIMEOUT_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
# poll() takes a 32-bit count of milliseconds, so a timeout above 24 days raises OverflowError.
MAX_HUB_TIMEOUT_SECONDS = 24 * 60 * 60


def apply_environment_overrides() -> None:
    """Apply every default and limit of this module to `os.environ`."""
    disable_telemetry()
    clamp_hub_timeouts()
    _set_defaults(_MEMORY_DEFAULTS)


def disable_telemetry() -> None:
    """Turn off the usage reports, error reports and implicit downloads that dependencies enable by default."""
    _set_defaults(_TELEMETRY_DEFAULTS)


def clamp_hub_timeouts() -> None:
    """Lower each Hugging Face hub timeout to `MAX_HUB_TIMEOUT_SECONDS`.

    Some mirrors set a very large value to mean "no timeout".
    """
    for name in _HUB_TIMEOUT_VARIABLES:
        try:
            timeout_seconds = int(os.environ[name])
        except (KeyError, ValueError):
            continue
        if timeout_seconds <= MAX_HUB_TIMEOUT_SECONDS:
            continue
        os.environ[name] = str(MAX_HUB_TIMEOUT_SECONDS)
        # huggingface_hub reads the variables at import, which in a notebook can precede that of grpojob.
        if constants := sys.modules.get("huggingface_hub.constants"):
            setattr(constants, name, MAX_HUB_TIMEOUT_SECONDS)


def _set_defaults(defaults: dict[str, str]) -> None:
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
