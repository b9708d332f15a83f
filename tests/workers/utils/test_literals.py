"""Parsing of JSON and Python literals."""

import pytest

from grpojob.utils.literals import MAX_PYTHON_LITERAL_CHARACTERS, parse_literal


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "expected"),
    [('{"a": [true, null]}', {"a": [True, None]}), (" {'a': (True,)}", {"a": (True,)}), (r"['\pi']", [r"\pi"])],
)
def test_json_and_python_literals_are_parsed_without_warnings(text, expected):
    assert parse_literal(text) == expected


@pytest.mark.parametrize("text", ["", "many", "[1,", "print(1)", "{[1]: 2}"])
def test_other_text_raises_value_error(text):
    with pytest.raises(ValueError, match="neither JSON nor"):
        parse_literal(text)


def test_length_limit_applies_only_to_python_syntax():
    value = "x" * MAX_PYTHON_LITERAL_CHARACTERS
    assert parse_literal(f'"{value}"') == value
    with pytest.raises(ValueError, match="neither JSON nor"):
        parse_literal(f"'{value}'")
