"""Numbers in CSV cells: values that are both text and number, and decimal commas.

A CSV file does not declare whether a cell is text or a number. Spreadsheets write semicolon-separated files in locales
where the comma is the decimal mark.
"""

import operator
import re
from collections.abc import Callable, Sequence
from numbers import Number
from pathlib import Path
from typing import Any

from grpojob.errors import UserError

_NUMBER = re.compile(r"[-+]?[0-9]{1,99}(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_LOCALIZED_NUMBER = re.compile(
    r"-?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?"  # 1234,5
    r"|-?[1-9][0-9]{0,2}(\.[0-9]{3})+,[0-9]+"  # 1.234,5
    r"|-?[1-9][0-9]{0,2}([\xa0\u202f][0-9]{3})+(,[0-9]+)?"  # 1 234,5 with a no-break space
)
_TO_DECIMAL_POINT = str.maketrans(",", ".", ".\xa0\u202f")
_THOUSANDS_OR_DECIMAL = re.compile("-?[1-9][0-9]{0,2}[.,][0-9]{3}")


def _define_operator(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    """Return a method that applies `function` to the cell's number if the operand is a number, else to its text."""

    def apply_operator(cell: "NumericText", operand: Any) -> Any:
        value = cell.to_number() if isinstance(operand, Number) else str(cell)
        return function(operand, value) if reflected else function(value, operand)

    return apply_operator


class NumericText(str):
    """A string that acts as a number if the other operand is one: the cell `2.50` equals both `"2.50"` and `2.5`.

    With either plain type, handlers that expect the other would score every response 0 without an error.
    """

    __slots__ = ()
    __hash__ = str.__hash__
    __eq__ = _define_operator(operator.eq)
    __ne__ = _define_operator(operator.ne)
    __lt__ = _define_operator(operator.lt)
    __le__ = _define_operator(operator.le)
    __gt__ = _define_operator(operator.gt)
    __ge__ = _define_operator(operator.ge)
    __add__ = _define_operator(operator.add)
    __radd__ = _define_operator(operator.add, reflected=True)
    __sub__ = _define_operator(operator.sub)
    __rsub__ = _define_operator(operator.sub, reflected=True)
    __mul__ = _define_operator(operator.mul)
    __rmul__ = _define_operator(operator.mul, reflected=True)
    __truediv__ = _define_operator(operator.truediv)
    __rtruediv__ = _define_operator(operator.truediv, reflected=True)

    def to_number(self) -> int | float:
        """Return the value as an int if the text is an integer, and otherwise as a float."""
        return int(self) if self.lstrip("+-").isdecimal() else float(self)

    def __float__(self) -> float:
        return float(str(self))

    def __abs__(self) -> float:
        return abs(self.to_number())


def convert_cell(cell: str) -> str:
    """Return `cell` as NumericText if it is a numeric literal, and otherwise unchanged."""
    return NumericText(cell) if _NUMBER.fullmatch(cell) else cell


def normalize_number(cell: str) -> str:
    """Return `1234.5` for `1234,5` or `1.234,5`, and any other text unchanged."""
    return cell.translate(_TO_DECIMAL_POINT) if _LOCALIZED_NUMBER.fullmatch(cell) else cell


class AmbiguousNumberChecker:
    """Rejects `1,234` in a semicolon-separated file, and `1.234` if the file also has decimal commas."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._has_decimal_comma = False
        self._first_error: UserError | None = None

    def check_rows(self, line_numbers: Sequence[int], rows: Sequence[Sequence[str]]) -> None:
        """Raise UserError if these rows, together with those of earlier calls, contain an ambiguous number."""
        for line_number, cells in zip(line_numbers, rows, strict=True):
            for cell in cells:
                if _LOCALIZED_NUMBER.fullmatch(cell):
                    self._has_decimal_comma = True
                if not self._first_error and _THOUSANDS_OR_DECIMAL.fullmatch(cell):
                    self._first_error = UserError(
                        f"{self._path}, line {line_number}: {cell} could be a decimal or thousands; "
                        "write the file's numbers with decimal points and without thousands separators"
                    )
        if self._first_error and self._has_decimal_comma:
            raise self._first_error
