"""Replaces typographic characters and removes decorative symbols, so that other patterns match one spelling."""

import re
import unicodedata

_FULL_WIDTH_OFFSET = 0xFEE0  # from a printable ASCII character to its full-width form
_PUNCTUATION = {code + _FULL_WIDTH_OFFSET: chr(code) for code in range(ord("!"), ord("~") + 1)} | str.maketrans(
    {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u2212": "-", "\u00a0": " "}
    | {"\u3002": ". ", "\uff0c": ", "}  # the CJK full stop and comma include their space
)
# An en dash before a value is a minus sign. After a value, it is a range or a pause.
_DASH_AS_SIGN = re.compile(r"(?<![\w)}%]) \u2013 (?= [\w\\$.(] )", re.VERBOSE)
# `¾`, and the space in `5 ½`
_VULGAR_FRACTION = re.compile(r"(?: (?<=\d) [ ] )? (?P<fraction> [¼-¾⅐-⅞] )", re.VERBOSE)
_EMOJI = re.compile(r"[✅✓✔☑✨⭐∎■\ufe0f\U0001f300-\U0001faff]")  # includes check marks and end-of-proof symbols
_PROOF_COMMAND = re.compile(r"\\(?:blacksquare|square|Box|qed|checkmark)")
# `\qed`, `$\square$`
_PROOF_END = re.compile(
    rf"""
    (?: (?P<dollar> \$ ) | (?P<parenthesis> \\\( ) )?
    {_PROOF_COMMAND.pattern}
    (?(dollar) \$ ) (?(parenthesis) \\\) )  # the matching closing delimiter
    (?= [ .$]{{0,4}} (?: $ | </ ) )         # \square can also be an operator, so it must end a line or a tag
    """,
    re.VERBOSE | re.MULTILINE,
)


def normalize_punctuation(text: str) -> str:
    """Replace full-width characters, typographic quotes and the minus sign by their ASCII forms."""
    return text if text.isascii() else text.translate(_PUNCTUATION)


def normalize_math_text(text: str) -> str:
    """Normalize the punctuation, write `¾` as a LaTeX fraction and remove emoji and end-of-proof symbols."""
    if not text.isascii():
        text = _DASH_AS_SIGN.sub("-", normalize_punctuation(_EMOJI.sub("", text)))
        text = _VULGAR_FRACTION.sub(_format_fraction, text)
    # _PROOF_COMMAND has a literal prefix, so it scans faster than _PROOF_END.
    return _PROOF_END.sub("", text) if _PROOF_COMMAND.search(text) else text


def _format_fraction(match: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", match["fraction"]).split("\u2044")
    return rf"\frac{{{numerator}}}{{{denominator}}}"
