"""Writes a safetensors file incrementally. The library's `save_file` needs all tensors in host memory at once."""

import json
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from grpojob.models.checkpoint_tensors import TensorMeta
from grpojob.utils.checksums import create_hasher

DEFAULT_CHUNK_BYTES = 64 << 20
_HEADER_ALIGNMENT = 8
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class SafetensorsWriter:
    """A context manager that writes the declared tensors in any order.

    Leaving the context raises `ValueError` if a declared tensor was not written.
    """

    def __init__(
        self,
        path: Path,
        tensors: Iterable[TensorMeta],
        on_write: Callable[[Any], None] = lambda _: None,
        chunk_bytes: int = DEFAULT_CHUNK_BYTES,
    ) -> None:
        """Declare `tensors`. Each is copied to the host `chunk_bytes` at a time; `on_write` receives every buffer."""
        self._path = path
        self._on_write = on_write
        self._chunk_bytes = chunk_bytes
        self._pending: dict[str, tuple[TensorMeta, int]] = {}
        """Each tensor that is not yet written, with its offset after the header."""
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        offset = 0
        # Descending element sizes keep every tensor aligned, as the format allows no padding.
        for tensor in sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize):
            byte_range = [offset, offset + tensor.nbytes]
            header[tensor.name] = {
                "dtype": _DTYPE_NAMES[tensor.dtype],
                "shape": tensor.shape,
                "data_offsets": byte_range,
            }
            self._pending[tensor.name] = (tensor, offset)
            offset += tensor.nbytes
        encoded_header = json.dumps(header).encode()
        encoded_header += b" " * (-len(encoded_header) % _HEADER_ALIGNMENT)
        self._header = struct.pack("<Q", len(encoded_header)) + encoded_header

    def __enter__(self) -> Self:
        self._file = self._path.open("wb")
        self._write(self._header)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._file.close()
        if self._pending and not error_type:
            raise ValueError(f"{self._path} was closed before the tensor {min(self._pending)} was written")

    def list_pending_names(self) -> list[str]:
        """Return the names of the tensors that are not yet written, in file order."""
        return list(self._pending)

    def write_tensor(self, name: str, tensor: Tensor) -> None:
        """Write the tensor `name`. Raise `ValueError` if its dtype or shape differs from the declared one."""
        expected, offset = self._pending.pop(name)
        if (actual := TensorMeta(name, tensor.dtype, tensor.shape)) != expected:
            raise ValueError(f"{self._path} declares {expected}, but received {actual}")
        if not tensor.numel():
            return
        self._file.seek(len(self._header) + offset)
        for chunk in tensor.detach().flatten().view(torch.uint8).split(self._chunk_bytes):
            self._write(chunk.cpu().numpy().data)

    def _write(self, buffer: bytes | memoryview) -> None:
        self._on_write(buffer)
        self._file.write(buffer)


def write_with_checksum(path: Path, tensors: dict[str, Tensor]) -> str:
    """Write `tensors` in file order, and return the file's checksum without reading it back."""
    hasher = create_hasher()
    metadata = [TensorMeta(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]
    with SafetensorsWriter(path, metadata, hasher.update) as writer:
        for name in writer.list_pending_names():
            writer.write_tensor(name, tensors[name])
    return str(hasher.hexdigest())
