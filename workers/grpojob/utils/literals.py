"""Parsing of values that are serialized as JSON or as Python literals."""

import ast
import json
import warnings
from contextlib import suppress
from typing import Any

MAX_PYTHON_LITERAL_CHARACTERS = 1 << 20
_PYTHON_LITERAL_ERRORS = (SyntaxError, ValueError, TypeError, MemoryError, RecursionError)


def parse_literal(text: str) -> Any:
    """Parse `text` as JSON, or else as a Python literal of at most `MAX_PYTHON_LITERAL_CHARACTERS`.

    Raise ValueError if it is neither, and RecursionError if it is nested too deeply for the JSON decoder.
    """
    with suppress(ValueError):
        return json.loads(text)
    if len(text) <= MAX_PYTHON_LITERAL_CHARACTERS:
        # An invalid escape sequence, as in LaTeX, emits a SyntaxWarning.
        with suppress(*_PYTHON_LITERAL_ERRORS), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text.strip())
    raise ValueError("the text is neither JSON nor a Python literal")
