"""Sum, compare and format byte counts that are broken down by component."""

from collections.abc import Iterable

type Components = dict[str, int]

GIB = 1 << 30


def get_total(components: Components) -> int:
    """Return the sum of `components`, in bytes."""
    return sum(components.values())


def get_largest(alternatives: Iterable[Components]) -> Components:
    """Return the alternative with the largest total."""
    return max(alternatives, key=get_total)


def format_bytes(byte_count: float) -> str:
    """Return `byte_count` in GiB, or in MiB if it is smaller than 1 GiB."""
    return f"{byte_count / GIB:.1f} GiB" if byte_count >= GIB else f"{byte_count / (1 << 20):.1f} MiB"
