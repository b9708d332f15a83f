"""Resource requests and limits, in Kubernetes quantity notation."""

import math
import re
from decimal import Decimal
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

from grpojob_api.base import Schema

GPU = "nvidia.com/gpu"

_DECIMAL_MULTIPLIERS = {suffix: 1000**exponent for exponent, suffix in enumerate("kMGTP", 1)}
_BINARY_MULTIPLIERS = {f"{prefix}i": 1024**exponent for exponent, prefix in enumerate("KMGTP", 1)}
_SUFFIX_MULTIPLIERS = {"m": 1e-3, "": 1} | _DECIMAL_MULTIPLIERS | _BINARY_MULTIPLIERS
_QUANTITY_PATTERN = rf"^([0-9]+(?:\.[0-9]+)?)({'|'.join(_SUFFIX_MULTIPLIERS)})$"

# A structural schema has no type for "number or string". This schema is untyped, and each keyword applies to one JSON
# type; the contradictory bounds reject objects and arrays.
_QUANTITY_SCHEMA = {
    "x-kubernetes-preserve-unknown-fields": True,
    "pattern": _QUANTITY_PATTERN,
    "minimum": 0,
    "not": {"enum": [True, False]},
    "minProperties": 1,
    "maxProperties": 0,
    "minItems": 1,
    "maxItems": 0,
}


def parse_quantity(quantity: int | str) -> float:
    """Return the numeric value of a non-negative Kubernetes quantity. Raise `ValueError` if it is malformed."""
    if not (match := re.fullmatch(_QUANTITY_PATTERN, str(quantity))):
        raise ValueError("should be a Kubernetes quantity such as 2, 500m or 16Gi")
    return float(match[1]) * _SUFFIX_MULTIPLIERS[match[2]]


def _validate_quantity(quantity: int | str) -> int | str:
    parse_quantity(quantity)
    return quantity


def _format_float(value: object) -> object:
    """Convert a float to a decimal string without an exponent. Return any other value unchanged."""
    return f"{Decimal(str(value)):f}" if isinstance(value, float) else value


Quantity = Annotated[
    int | str, BeforeValidator(_format_float), AfterValidator(_validate_quantity), WithJsonSchema(_QUANTITY_SCHEMA)
]


class Resources(Schema):
    """The resource requests and limits of one pod."""

    limits: dict[str, Quantity] = {}
    """Resource limits, such as `{nvidia.com/gpu: 1, memory: 64Gi}`."""
    requests: dict[str, Quantity] = {}
    """Resource requests, which the scheduler reserves for the pod."""

    def get_reserved(self, name: str) -> float:
        """Return the amount of resource `name` that the scheduler reserves: its request, else its limit, else 0."""
        return parse_quantity((self.limits | self.requests).get(name, 0))

    def get_count(self, name: str) -> int:
        """Return the usable units of resource `name`, rounded up: its limit, else its request, else 0."""
        return math.ceil(parse_quantity((self.requests | self.limits).get(name, 0)))
