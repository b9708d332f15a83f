"""Resolves a model name to a local directory, downloading from the Hugging Face hub, and loads the model's config."""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, override

from grpojob.errors import UserError, get_first_line
from grpojob.utils.hub_retry import call_with_retries
from grpojob.utils.model_config import CONFIG_FILE, check_not_quantized
from grpojob.utils.weight_files import compute_fingerprint, get_content_id, is_fingerprint, list_weight_files
from grpojob_api.spec.model import ModelSpec

_METADATA_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_VOCABULARY_PATTERNS = ["tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json"]
_WEIGHTS_PATTERN = "*.safetensors"
# Subdirectories and `consolidated` files duplicate the weights in the formats of other runtimes.
_IGNORED_PATTERNS = ["*/*", "consolidated*"]


def resolve_model_directory(model: ModelSpec, *, weights: bool = True, field: str = "model.name") -> Path:
    """Return the model's absolute directory, after downloading it if `model.name` is a hub id.

    Unless `weights` is set, only the config and tokenizer files are required. Raise `UserError`, which names the
    manifest's `field`, if files are missing or differ from a pinned revision, and `JobError` if the hub is unavailable.
    """
    directory = Path(model.name).expanduser()
    if not directory.is_dir():
        if is_fingerprint(model.revision):
            raise UserError(f"{field}: the run's base model directory {directory.absolute()} does not exist")
        directory = _download_model(model, _METADATA_PATTERNS + ([_WEIGHTS_PATTERN] if weights else []), field)
    if not (directory / CONFIG_FILE).is_file():
        if (directory / "adapter_config.json").is_file():
            raise UserError(f"{field}: {model.name} is an adapter; run its job again with trainer.lora.export=merged")
        remedy = f"; did you mean {directory / 'model'}?" if (directory / "model" / CONFIG_FILE).is_file() else ""
        raise UserError(f"{field}: {model.name} is not a transformers model: it has no config.json{remedy}")
    if weights and not any(directory.glob(_WEIGHTS_PATTERN)):
        raise UserError(f"{field}: {model.name} has no .safetensors weights")
    if weights and is_fingerprint(model.revision):
        actual_fingerprint = compute_fingerprint(directory, model.revision)
        if get_content_id(actual_fingerprint) != get_content_id(model.revision):
            raise UserError(
                f"{field}: the weights in {directory.absolute()} differ from those that the run started with"
            )
    return directory.absolute()


def pin_revision(model: ModelSpec, stored_revision: str | None) -> ModelSpec:
    """Return `model` with an immutable revision, so that every process loads the same weights.

    A hub model gets the commit `stored_revision`, or else the one that its revision names now. A directory gets the
    fingerprint of its current weights, which `resolve_model_directory` verifies.
    """
    if (directory := Path(model.name).expanduser()).is_dir():
        revision = compute_fingerprint(directory, stored_revision)
    else:
        revision = (
            stored_revision or resolve_model_directory(model, weights=False).name
        )  # a snapshot is named after its commit
    return model.model_copy(update={"revision": revision})


def _download_model(model: ModelSpec, patterns: list[str], field: str) -> Path:
    from huggingface_hub import repo_info, snapshot_download
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def download_snapshot() -> Path:
        """Fall back to the cached snapshot, without waiting, if the hub fails."""
        filters: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": _IGNORED_PATTERNS}
        return Path(snapshot_download(model.name, revision=model.revision, **filters))

    def download_complete_snapshot() -> Path:
        snapshot = download_snapshot()
        if _has_required_files(snapshot, weights=_WEIGHTS_PATTERN in patterns):
            return snapshot
        # Either the repository lacks them, or the hub failed and the cache is partial, in which case this raises.
        repo_info(model.name, revision=model.revision)
        return download_snapshot()

    try:
        with nullcontext() if _WEIGHTS_PATTERN in patterns and sys.stderr.isatty() else disable_progress_bars():
            return call_with_retries(download_complete_snapshot, f"{field}: {model.name} at revision {model.revision}")
    except HFValidationError:
        raise UserError(f"{field}: there is no directory {Path(model.name).absolute()}") from None


def _has_required_files(snapshot: Path, *, weights: bool) -> bool:
    """Check a snapshot's files. huggingface_hub does so only if it has cached the repository's file list too."""
    has_vocabulary = any(any(snapshot.glob(pattern)) for pattern in _VOCABULARY_PATTERNS)
    if not (has_vocabulary and (snapshot / CONFIG_FILE).is_file()):
        return False
    return not weights or all(path.is_file() for path in list_weight_files(snapshot))


def supports_images(config: Any) -> bool:
    """Return whether `config` is that of a decoder-only vision-language model."""
    if not hasattr(config, "vision_config"):
        return False
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder


def load_config(model_directory: Path, model_name: str) -> Any:
    """Return transformers' config of a model. Raise UserError if it is invalid or declares quantization."""
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig

    try:
        check_not_quantized(model_directory, model_name)
        return AutoConfig.from_pretrained(model_directory, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ArithmeticError, StrictDataclassError) as error:
        cause = error.__cause__ if isinstance(error, StrictDataclassError) else None  # it names the invalid value
        raise UserError(
            f"model.name: cannot read config.json of {model_name}: {get_first_line(cause or error)}"
        ) from None


def hide_torch_from_transformers(model: ModelSpec) -> None:
    """Import transformers in its mode without PyTorch, unless `model` needs an image processor.

    For a process that loads no weights: the Auto classes import torch whenever transformers finds it, which takes
    seconds. transformers looks for it once, on import, so this has no effect after either has been imported.
    Other code can still import torch, but not transformers' model classes.
    """
    if b'"vision_config"' in (resolve_model_directory(model, weights=False) / CONFIG_FILE).read_bytes():
        return
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # "PyTorch was not found"
    _replace_finder(PathFinder, _PathFinderWithoutTorch)
    try:
        import transformers

        transformers.is_torch_available()  # caches its result
    finally:
        _replace_finder(_PathFinderWithoutTorch, PathFinder)


class _PathFinderWithoutTorch(PathFinder):
    @override
    @classmethod
    def find_spec(
        cls, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return None if fullname == "torch" else super().find_spec(fullname, path, target)


def _replace_finder(current: type[PathFinder], replacement: type[PathFinder]) -> None:
    sys.meta_path[:] = [replacement if finder is current else finder for finder in sys.meta_path]
