"""XXH3-128 checksums, as `xxhsum -H2` prints them.

They detect accidental changes only, and are computed faster than a disk reads.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

create_hasher: Callable[..., Any] = xxh3_128


def hash_files(paths: Sequence[Path]) -> list[str]:
    """Return each file's checksum. The files are read in parallel."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(_hash_file, paths))


def hash_json(value: object) -> str:
    """Return a checksum of `value` that is the same in every process."""
    return str(create_hasher(json.dumps(value, skipkeys=True, default=_to_json).encode()).hexdigest())


def _hash_file(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, create_hasher).hexdigest()


def _to_json(value: Any) -> object:
    if isinstance(value, bytes):
        return create_hasher(value).hexdigest()
    if hasattr(value, "tolist"):
        return value.tolist()
    return type(value).__name__  # its `repr` may contain a memory address
