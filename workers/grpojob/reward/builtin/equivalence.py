"""Decides whether a math answer equals a reference. math-verify compares the expressions."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from grpojob.reward.builtin import notation
from grpojob.reward.builtin.extraction import Answer
from grpojob.reward.builtin.units import have_different_currencies

MAX_ANSWER_CHARACTERS = 2_000

# math-verify warns that its timeouts are disabled. The judger's timeout replaces them, and also interrupts C code.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# math-verify's unit removal would turn `2t` into `2`, and `5 \text{ cm}, 6 \text{ cm}` into `5`.
_LATEX = LatexExtractionConfig(
    normalization_config=replace(LatexExtractionConfig().normalization_config, units=False, boxed="none")
)
_RELATIVE_TOLERANCE = 1e-5
# A reference with more digits than this is the output of a floating-point calculation.
_MAX_EXACT_DIGITS = 12
_DEFAULT_PRECISION = 15
_MIN_PRECISION = 100
_MAX_PRECISION = 2_000

# A multiple-choice option and its value: `(C) 12`, `Option C: the liver`, `C`
_OPTION = re.compile(
    r"""
    (?i: (?: option | choice ) [ ] )?
    (?:
        \( (?P<enclosed_letter> [A-J] ) \)
        | (?P<bare_letter> [A-J] )
        (?:
            [):] | \.(?!\d) | $
            | (?<![AI]) [ ] (?= [a-z]{3} )    # before a word, "A" and "I" are words themselves
            | [ ] (?= \([a-z]{3} | -[ ] )
        )
    )
    [:.]? (?P<value> .* )
    """,
    re.VERBOSE,
)
# A second option in the value of the first: `(D)`, `D: the lung`, `, D`, `maybe option D`
_OTHER_OPTION = re.compile(
    r"""
    \([A-J]\)
    | \b [A-J] [):]
    | (?: [,/] | \b (?: maybe | perhaps | possibly ) ) [ ]* (?: option[ ] )? [A-J] \b
    """,
    re.VERBOSE,
)
# Text that makes the preceding letter a variable in a formula: ` + B`, `(x)`
_FORMULA_CONTINUATION = re.compile(r"[ ]? [-+*/=^(:] [^ ] | [ ]? [+*/=^:] | [A-Z] \b", re.VERBOSE)
_PLAIN_INTEGER = re.compile(r"-?[0-9]+")
# `04:30pm`
_CLOCK_TIME = re.compile(r"0? (?P<time> \d{1,2} : [0-5]\d ) (?: (?P<period> [ap] ) m )?", re.VERBOSE)
# `3,14`, `0,125`. In contrast, "4,9" is two answers and "1,000" is a thousand.
_DECIMAL_COMMA = re.compile(r"-? (?: 0,\d{2,} | \d+ , (?: \d\d | \d{4,} ) )", re.VERBOSE)
# `^{-19}`, `e23`
_EXPONENT = re.compile(r"(?: \^\{ | [eE] ) -? (?P<digits> \d{1,4} )", re.VERBOSE)


def is_equivalent(reference: str, answer: Answer) -> bool:
    """Return whether `answer` equals `reference` as text, as a multiple-choice option or as a quantity."""
    if max(len(reference), len(answer.value)) > MAX_ANSWER_CHARACTERS:
        return reference == answer.value
    if _PLAIN_INTEGER.fullmatch(reference) and _PLAIN_INTEGER.fullmatch(answer.value):
        return int(reference) == int(answer.value)
    if have_different_currencies(reference, answer.value):
        return False
    expected, actual = _normalize_notation(reference), _normalize_notation(answer.value)
    statement = _normalize_notation(answer.statement) if 0 < len(answer.statement) <= MAX_ANSWER_CHARACTERS else actual
    if _fold_text(expected) and _fold_text(expected) in (_fold_text(actual), _fold_text(statement)):
        return True
    expected_letter, expected = _split_option(expected)
    actual_letter, actual = _split_option(actual)
    if expected_letter and (letter := _split_option(statement)[0] or actual_letter):
        return letter == expected_letter
    return bool(expected and actual) and _compare_quantities(expected, actual)


_normalize_notation = lru_cache(maxsize=1024)(notation.normalize_notation)


def _fold_text(text: str) -> str:
    """Return a form in which equal text is equal. Case is kept in formulas, where `R` and `r` differ."""
    text = notation.unwrap_text(text)
    if re.fullmatch(r"[A-Za-z][\w .,']*", text):
        text = text.casefold()
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _split_option(text: str) -> tuple[str | None, str]:
    """Split "(C) 12" into the letter of a multiple-choice option and its value."""
    match = _OPTION.fullmatch(notation.unwrap_text(text))
    if not match or _OTHER_OPTION.search(match["value"]) or _FORMULA_CONTINUATION.match(match["value"]):
        return None, text
    letter = match["enclosed_letter"] or match["bare_letter"]
    return letter, match["value"].strip() or letter


def _compare_quantities(expected: str, actual: str) -> bool:
    expected_time, actual_time = [
        _CLOCK_TIME.fullmatch(re.sub(r"[ .]", "", notation.unwrap_text(text).lower())) for text in (expected, actual)
    ]
    if expected_time and actual_time:  # as ratios, 4:30 would equal 2:15
        periods = {expected_time["period"], actual_time["period"]}
        return expected_time["time"] == actual_time["time"] and periods != {"a", "p"}
    expected, expected_units = notation.split_units(expected)
    actual, actual_units = notation.split_units(actual)
    if expected_units and actual_units and expected_units != actual_units:
        return False
    return any(_compare_values(*pair) for pair in _iterate_interpretations(expected, actual))


def _iterate_interpretations(expected: str, actual: str) -> Iterator[tuple[str, str]]:
    """Yield the pair as written, and without the notation that the question usually implies."""
    yield expected, actual
    if "\\%" in expected and "\\%" not in actual:
        yield expected.replace("\\%", ""), actual
    elif "\\%" in actual and "\\%" not in expected and not actual.startswith(("0.", ".")):
        yield expected, actual.replace("\\%", "")
    if "_" in expected and "_" not in actual:
        yield notation.remove_bases(expected), actual
    if "." in actual and _DECIMAL_COMMA.fullmatch(expected):
        yield expected.replace(",", "."), actual
    if "." in expected and _DECIMAL_COMMA.fullmatch(actual):
        yield expected, actual.replace(",", ".")


def _compare_values(expected: str, actual: str) -> bool:
    expected_decimals, actual_decimals = notation.find_decimals(expected), notation.find_decimals(actual)
    is_floating_point = any(len(decimal.as_tuple().digits) > _MAX_EXACT_DIGITS for decimal in expected_decimals)
    numbers = [notation.parse_plain_number(text) for text in (expected, actual)]
    if None not in numbers and (numbers[0] == numbers[1] or not is_floating_point):
        return numbers[0] == numbers[1]
    if numbers[1] is not None and "e" in actual:  # in a formula, `2e-3` is 2e minus 3
        actual = actual.upper()
    words = [notation.unwrap_text(text).replace(" ", "") for text in (expected, actual)]
    if all(word.isalpha() for word in words) and max(map(len, words)) > 2:  # as algebra, anagrams would be equal
        return words[0].casefold() == words[1].casefold()
    disambiguated = [notation.disambiguate_numbers(text) for text in (expected, actual)]
    exact_expressions = [_parse_latex(notation.rationalize_decimals(text)) for text in disambiguated]
    if _verify_expressions(
        exact_expressions[0], exact_expressions[1], numeric_precision=_select_precision(expected + actual)
    ):
        return True
    # A decimal may approximate a fraction or a root, but not another short decimal.
    if not is_floating_point and bool(expected_decimals) == bool(actual_decimals):
        return False
    return _verify_expressions(*map(_parse_latex, disambiguated)) and _are_relatively_close(
        exact_expressions[0][0], exact_expressions[1][0]
    )


def _select_precision(latex: str) -> int:
    """Return the number of decimal digits that resolves the numbers in `latex`.

    math-verify treats any smaller difference as 0.
    """
    if re.search(r"\\(?:sum|prod|int)", latex):  # evaluating these takes seconds at a higher precision
        return _DEFAULT_PRECISION
    exponents = _EXPONENT.findall(latex)
    return min(_MIN_PRECISION + sum(map(int, exponents)), _MAX_PRECISION)


@lru_cache(maxsize=1024)
def _parse_latex(latex: str) -> list[Any]:
    """Return the expression if `latex` parses, followed by its normalized text."""
    return list(parse(f"$${latex}$$", [_LATEX], extraction_mode="first_match", parsing_timeout=None))


def _verify_expressions(expected: list[Any], actual: list[Any], **settings: int) -> bool:
    return bool(verify(expected, actual, allow_set_relation_comp=True, timeout_seconds=None, **settings))


def _are_relatively_close(expected: Any, actual: Any) -> bool:
    """Compare by relative error, because math-verify's rounding to six decimals makes all small numbers equal."""
    expected_values, actual_values = list(_iterate_values(expected)), list(_iterate_values(actual))
    matches = [[_is_close(first, second) for second in actual_values] for first in expected_values]
    return bool(matches) and all(map(any, matches)) and all(map(any, zip(*matches, strict=True)))


def _is_close(expected: Any, actual: Any) -> bool:
    if expected == actual:
        return True
    if expected.is_Integer or not all(value.is_number and value.is_finite for value in (expected, actual)):
        return False
    return bool(abs(sympy.N(expected - actual)) <= _RELATIVE_TOLERANCE * abs(sympy.N(expected)))


def _iterate_values(node: Any) -> Iterator[Any]:
    """Yield the scalars in a tuple, set, interval, matrix or relation, without lone variables."""
    if isinstance(node, sympy.MatrixBase):
        for element in node:
            yield from _iterate_values(element)
    elif isinstance(node, sympy.Equality):
        yield from _iterate_values(node.rhs)
    elif isinstance(node, sympy.Expr):
        if not node.is_Symbol:
            yield node.doit()
    elif isinstance(node, sympy.Basic):
        for argument in node.args:
            yield from _iterate_values(argument)


# The parser builds its tables on first use, which must not count toward the timeout of a call.
_compare_values("x + 1", "1 + x")
