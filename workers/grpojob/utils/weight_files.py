"""A model directory's weight files, and the fingerprint that serves as a local model's revision."""

import json
from pathlib import Path

from grpojob.errors import UserError, get_first_line
from grpojob.utils.checksums import hash_files, hash_json

_SINGLE_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_FINGERPRINT_PREFIX = "xxh3:"  # a git reference cannot contain a colon


def list_weight_files(model_directory: Path) -> list[Path]:
    """Return the files that transformers would load, even if some are missing. Without an index there is one."""
    index_path = model_directory / _INDEX_FILE
    if (model_directory / _SINGLE_FILE).exists() or not index_path.exists():
        return [model_directory / _SINGLE_FILE]
    file_names = set(json.loads(index_path.read_bytes())["weight_map"].values())
    return [model_directory / name for name in sorted(file_names)]


def is_fingerprint(revision: str) -> bool:
    """Return whether `revision` is a local model's fingerprint, as opposed to a git reference."""
    return revision.startswith(_FINGERPRINT_PREFIX)


def compute_fingerprint(model_directory: Path, previous_fingerprint: str | None = None) -> str:
    """Return `xxh3:CONTENT@METADATA`, the checksums of the weight files' bytes and of their `stat` results.

    If the metadata equals that of `previous_fingerprint`, the files are not read again.
    """
    try:
        paths = [path for path in list_weight_files(model_directory) if path.exists()]
        stats = [path.stat() for path in paths]
        metadata = hash_json([(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])
        if previous_fingerprint and previous_fingerprint.endswith(f"@{metadata}"):
            return previous_fingerprint
        return f"{_FINGERPRINT_PREFIX}{hash_json(hash_files(paths))}@{metadata}"
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"model.name: cannot read the weights in {model_directory}: {get_first_line(error)}") from None


def get_content_id(revision: str) -> str:
    """Return the part of a commit or fingerprint that survives copying the files."""
    return revision.partition("@")[0]
