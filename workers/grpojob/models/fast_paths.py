"""The optional fast paths, and the result of comparing one with its reference path. It imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from grpojob.errors import get_first_line


class FastPath(StrEnum):
    """The values of the `path` label of `grpojob_fast_path_enabled`."""

    PREFIX_TREE = "prefix_tree"
    FLASH_ATTENTION = "flash_attention"
    COMPILED_BLOCKS = "compiled_blocks"
    CUDA_GRAPHS = "cuda_graphs"


class MismatchError(Exception):
    """A result differs from the reference path's by more than rounding explains."""


@dataclass
class FastPathCheck:
    """The outcome of all comparisons of one fast path with its reference path."""

    path: FastPath
    max_relative_error: float = 0.0
    failure: str | None = None

    def run(self, compare: Callable[[], float]) -> None:
        """Record the relative error that `compare` returns, or its exception. Do nothing after a failure."""
        if self.failure:
            return
        try:
            self.max_relative_error = max(self.max_relative_error, compare())
        except MismatchError as error:
            self.failure = str(error)
        except Exception as error:  # a kernel, a compiler or an unknown architecture can raise anything
            cause = getattr(error, "inner_exception", error)  # torch.compile's first line only names its backend
            self.failure = f"{type(cause).__name__}: {get_first_line(cause)}"
