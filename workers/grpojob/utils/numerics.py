"""Arithmetic on rewards, which may be any finite floats."""

import math
import sys
from collections.abc import Sequence

_OVERFLOW_SCALE = 2.0**-64


def clamp_to_finite(value: float) -> float:
    """Replace an infinity with the largest finite float of the same sign."""
    return math.copysign(sys.float_info.max, value) if math.isinf(value) else value


def compute_sum(values: Sequence[float], divisor: int = 1) -> float:
    """Return the correctly rounded sum of `values` over `divisor`, saturating at the largest finite float."""
    try:
        return math.fsum(values) / divisor
    except OverflowError:
        return clamp_to_finite(math.fsum(value * _OVERFLOW_SCALE for value in values) / divisor / _OVERFLOW_SCALE)


def compute_mean(values: Sequence[float]) -> float:
    """Return the mean of `values`, which must not be empty, even if their sum overflows."""
    return compute_sum(values, len(values))
