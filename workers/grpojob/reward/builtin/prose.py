"""Finds the mathematical values that a passage of prose asserts.

The pattern strings in this module are in `re.VERBOSE` syntax, where `[ ]` is a literal space. Bounded and possessive
repetitions keep the matching time linear in the length of a response.
"""

import re
from typing import NamedTuple

from grpojob.reward.builtin.candidates import HEDGE
from grpojob.reward.builtin.units import UNIT_NAME

SCALE_WORDS = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALE_WORD = f"(?i:{'|'.join(SCALE_WORDS)})"
# `-7`, `1,200.50`, `3/4`
NUMBER = r"-? \d{1,99}+ (?: [.,/] \d{1,99}+ ){0,30}+"
MATH_SPAN = r"""(?:
    \$\$ (?s: .{1,2000}? ) \$\$                          # $$x$$
    | \\\[ (?s: (?! (?<!\\) \\\[ ) . ){1,2000}? \\\]     # \[x\]
    | \\\( (?s: (?! \\\( ) . ){1,2000}? \\\)             # \(x\)
    # $x$. As in Pandoc, no digit follows the closing dollar sign, so "$5 and $7" is two prices.
    | (?<![\\\d]) \$ (?: \\. | \{ [^{}$]{0,200} \} | [^$\\\n] ){1,2000}+ \$ (?!\d)
)"""
# A capitalized word that the preceding number counts.
_COUNTED_NOUN = rf"""(?:
    (?i: {UNIT_NAME} | {SCALE_WORD} | people | children | men | women )  # "Feet"
    | [A-Z]{{3}}                                                         # a currency code: "USD"
    # a plural that is not a section title: "Marbles"
    | (?! Result | Step | Note | Example | Detail | Total ) [A-Z] [a-z]{{1,20}} (?<![isu]) (?<!tion|sion) s
) \b"""
# The text after the marker of a numbered Markdown heading: `3. Multiply`
NUMBERED_HEADING = rf"""
    [ ]*+ \**+ \d++
    (?:
        # With punctuation, unless a remark follows an answer: "72. I hope it is correct"
        [.):] \** [ ]+ (?! (?: I | That | This | Hope | (?i:{HEDGE}) ) \b )
        # Without punctuation, a title is followed by a body or starts with an imperative: "3 Multiply the rates"
        | (?: \.\d+ )* [ ]+ (?! {_COUNTED_NOUN} ) (?= [A-Z] (?: .{{0,200}}+ \n+ \S | [a-z]+ [ ]the[ ] ) )
    )
    \** [A-Za-z]
"""
# Words that make the preceding number part of another value.
QUANTITY_CONTINUATION = rf"""(?:
    # "3 out of 4"
    [ ] (?: out[ ]of | in[ ]every | over ) [ ] {NUMBER} (?! [ ]{UNIT_NAME} )
    # "3 and a half"
    | (?: [ ]{UNIT_NAME} )? [ ]and[ ] (?: a | one | two | three ) [ -] (?: half | thirds? | quarters? ) \b
    # "3 hours 30 minutes"
    | [ ]? {UNIT_NAME} [ ] {NUMBER} (?: [ ]? (?: {UNIT_NAME} | (?: in | s ) \b ) )?
)"""

_MATH_DELIMITER = re.compile(
    r"""
    \\[\\$]                               # kept: a line break or an escaped currency sign
    | ^\$ (?= [\d.,]+ $ )                 # kept: the only dollar sign of a price
    | (?P<delimiter> \$ | \\[()\[\]] )
    """,
    re.VERBOSE,
)
# `$1$ $2$`
_SPAN_AND_GAP = re.compile(rf"(?P<span> {MATH_SPAN} ) (?P<gap> \s+ (?= \$ | \\[(\[] ) )?", re.VERBOSE)
_TERM = r"""(?:
    [(\[] [-\d., /]{1,80} [)\]]           # a tuple or an interval: "(1, 2]"
    | (?<=\d) [ ] (?= \d{3} \b )          # a space between thousands: "1 000"
    | , (?=\d)                            # a comma between digits
    | [^\s,;]
)++"""
# `+`, `<=`, `\times`
_OPERATOR = r"""(?:
    [-+*/^=<>\u00d7\u00f7\u2212\u2260±·] | [<>!]= | x (?= [ ]+ \d ) | \\ (?: times | cdot | pm | div )
)"""
# Words that change the preceding value: "5 %", "5 squared", "5 million"
_VALUE_SUFFIX = rf"""(?:
    [ ]? %
    | [ ] (?: percent | pct | pi | squared | cubed | factorial | {SCALE_WORD} ) \b
    | (?<=[\d$]) {QUANTITY_CONTINUATION}
)*"""
# `\begin{align*}`
_DERIVATION_START = r"\\begin \{ (?: align | gather | eqnarray | equation ) [a-z*]* \}"
_DERIVATION = rf"{_DERIVATION_START} (?s: (?! {_DERIVATION_START} ) . ){{1,2000}}? \\end \{{ [a-z*]+ \}}"
_VALUE = re.compile(
    rf"""
    ["(]? (?P<span> {MATH_SPAN} | {_DERIVATION} ) (?P<suffix> {_VALUE_SUFFIX} )  # "$5$ million"
    | {_TERM} (?: [ ]+ {_OPERATOR} [ ]+ {_TERM} )* {_VALUE_SUFFIX}               # "3 + 4 = 7", and any single word
    """,
    re.VERBOSE,
)
_NUMERIC_VALUE = re.compile(
    r"""
    [-+\u2212±(\[{$€£]* (?: \.?\d | \\[A-Za-z] | [√π] )  # "-5", "$.50", "\pi"
    | .* [-+*/^<>\u2260] [ ]* \d                         # "x+1"
    """,
    re.VERBOSE,
)
# `1. $x$`, `2) Multiply`
_LIST_ITEM_NUMBER = re.compile(rf"\d+[.)] [ ]+ [$\\\d] | (?= \d+[.)][ ] ) {NUMBERED_HEADING}", re.VERBOSE)
# `5cm²`, `60mph`, `8100/day`
_ATTACHED_UNIT = re.compile(
    r"(?<=\d) (?: [ckm]?m[²³] | mph | (?: [ckm]?m | k?g )? / (?: [a-z]{3,} | hr? | s | kg ) ) $", re.VERBOSE
)
# The unit after a number in prose: `8 square feet`, `8 meters per second`
_UNIT_PHRASE = re.compile(
    rf"""
    (?<=\d) [ ] (?: (?: square | sq | cubic ) [ ] )? {UNIT_NAME}
    (?: (?: [ ]per[ ] | [ ]an?[ ] | / ) (?: {UNIT_NAME} | s\b ) )?
    (?: [ ]squared | [ ]cubed | \^[23] )?
    (?! [\^/²³] )
    """,
    re.VERBOSE,
)
# `n`, `a_{1}`, `f(x)`
_VARIABLE_NAME = re.compile(r"\s* \\?[A-Za-z]+ (?: _ \{? \w+ \}? )? (?: \( [a-z, ]+ \) )? [\s.,]*", re.VERBOSE)
# `$x$`, `\text{cm}`, `\alpha`, `sqrt`
_MATH_MARKUP = re.compile(
    rf"""
    {MATH_SPAN}
    | \\ (?: text\w* | math\w+ | mbox | operatorname | begin | end ) \s* \{{ [^{{}}]* \}}
    | \\ [A-Za-z]+
    | \b (?: sqrt | sin | cos | tan | log | exp | inf | and ) \b
    """,
    re.VERBOSE,
)
_PROSE_WORD = re.compile(
    r"""
    (?<![\w^{}])
    (?:
        # Three or more letters with a vowel, unless they are a function or an operand: "apples"
        (?= [A-Za-z]* [aeiouAEIOU] ) [A-Za-z]{3,} (?! [\w^{}(] ) (?! [ ]* [-+*/^] )
        | (?: [Ii][stn] | of | to | be | [Ss]o ) \b
    )
    """,
    re.VERBOSE,
)
# Whitespace, emphasis and opening math delimiters between a phrase and its value.
_OPENING_MARKUP = r"(?: [\s$*:] | \\[(\[] )*"
# `not $`, `don't think the answer is`
_NEGATION_BEFORE = re.compile(
    rf"""
    (?: \b (?: not | never | cannot | neither | nor ) | n't )
    (?: [ ] (?:
        be | equal | to | exactly | really | actually | just | think | believe | that | it | it's | the | answer | is
    ) )*
    {_OPENING_MARKUP} $
    """,
    re.VERBOSE | re.IGNORECASE,
)
# `is wrong`, `is not the final answer`, ` or more`, `❌`
_NEGATION_AFTER = re.compile(
    r"""
    (?: [\s$*] | \\[)\]] ){0,9}
    (?:
        (?: is | was | would[ ]be ) [ ] (?: wrong | incorrect )
        | (?: is[ ]not | isn't | cannot[ ]be ) [ ] (?: it | right | correct | the[ ] (?: \w+[ ] )? answer )
    ) \b
    | [\s$]{1,3} or[ ] (?: more | less | fewer | so ) \b
    | [ $*]{0,4} [❌✗✘]
    """,
    re.VERBOSE,
)
# "Suppose the answer is 10" and "Checking the answer: 34 / 2" assert nothing. The match ends at the answer marker or
# at the value: `Suppose the answer is `, `Checking the `
_SUPPOSITION_BEFORE = re.compile(
    rf"""
    \b (?:
        suppos(?:e|ing) | assum(?:e|ing) | imagine | let's[ ]say | if | whether | (?: check | verify | test ) (?:ing)?
    )
    (?: [ ]that )? [ ] (?: the | my | our | this ) [ ] (?: final[ ] | correct[ ] )?
    (?: answer[ ] (?: is | was | were ) {_OPENING_MARKUP} )? $
    """,
    re.VERBOSE | re.IGNORECASE,
)
# The next number is a bound, an operand or a reference: `more than `, `half of `, `problem `, `is at least `
_QUALIFIER_BEFORE = re.compile(
    r"""
    (?:
        \b (?:
            than | except | anything[ ]but | minus | negative | half[ ]of | twice | root[ ]of
            | problem | question | exercise
        )
        | (?: ^ | \bis[ ] ) (?: at[ ]least | at[ ]most | over | under )
    )
    [\s*]* $
    """,
    re.VERBOSE | re.IGNORECASE,
)
# `\begin{align*}`, `\equiv`
_DERIVATION_OR_CONGRUENCE = re.compile(rf"{_DERIVATION_START} | \\equiv", re.VERBOSE)
# `\end{align*}`, `\pmod{7}`
_DERIVATION_MARKUP = re.compile(
    r"""
    \\ (?: begin | end ) \{ (?! [a-z]*matrix ) [a-z*]+ \}
    | \\pmod [ ]* \{ [^{}]* \}
    | ^ \s* &                 # an alignment point
    | \\\\ \s* $              # a final line break
    """,
    re.VERBOSE,
)


class Span(NamedTuple):
    """A range of character indices, and the value that was read from it."""

    start: int
    end: int
    text: str


def strip_delimiters(text: str) -> str:
    """Remove the math delimiters. Formulas that are separated only by whitespace become a comma-separated list."""
    text = _SPAN_AND_GAP.sub(lambda match: match["span"] + (", " if match["gap"] else ""), text)
    return _MATH_DELIMITER.sub(lambda match: "" if match["delimiter"] else match[0], text).strip()


def is_formula(text: str) -> bool:
    """Return whether `text` has no words outside of math."""
    return not _PROSE_WORD.search(_MATH_MARKUP.sub(" ", text))


def is_negated(text: str, start: int, end: int) -> bool:
    """Return whether the words around `text[start:end]` deny that it is the answer."""
    return bool(_NEGATION_BEFORE.search(text, max(start - 60, 0), start) or _NEGATION_AFTER.match(text, end))


def is_supposed(text: str, start: int) -> bool:
    """Return whether the answer, or its marker, at index `start` is only a hypothesis or the subject of a check."""
    match = _SUPPOSITION_BEFORE.search(text, max(start - 60, 0), start)
    return match is not None and "answer" in text[match.start() : start + len("final answer")].lower()


def find_values(text: str) -> list[Span]:
    """Return the formulas and numbers that are not negated.

    A variable name, such as `$n$`, is returned only if there is no other value.
    """
    values: list[Span] = []
    names: list[Span] = []
    for match in _VALUE.finditer(text):
        if match["span"]:
            value = _extract_result(strip_delimiters(match["span"])) + match["suffix"]
            end = match.end()
        else:
            value = match[0].rstrip(".:!?\"'")
            end = match.start() + len(value)
            value = re.split(r"(?<![<>!])=", value)[-1].strip(" *_`\"'")
            value = _ATTACHED_UNIT.sub("", value)
            if not _NUMERIC_VALUE.match(value) or _is_list_marker(text, match):
                continue
            if value.count("(") + value.count("[") != value.count(")") + value.count("]"):
                value = value.strip("()")
            if unit := _UNIT_PHRASE.match(text, end):
                value += rf"\text{{{unit[0]}}}"
        is_qualified = _QUALIFIER_BEFORE.search(text, max(match.start() - 20, 0), match.start())
        if not (is_qualified or is_negated(text, match.start(), end) or is_supposed(text, match.start())):
            is_name = _VARIABLE_NAME.fullmatch(value) and value not in ("\\pi", "\\infty")
            (names if is_name else values).append(Span(match.start(), end, value))
    return values or names


def _extract_result(formula: str) -> str:
    """Return the last right-hand side of a multi-line derivation or a congruence, and any other formula unchanged."""
    if not _DERIVATION_OR_CONGRUENCE.search(formula):
        return formula
    return _DERIVATION_MARKUP.sub("", re.split(r"=|\\equiv", formula)[-1]).strip()


def _is_list_marker(text: str, match: re.Match[str]) -> bool:
    """Return whether `match` is the number of a list item or a heading."""
    line_prefix = text[max(match.start() - 10, 0) : match.start()].rpartition("\n")[2]
    return not line_prefix.strip("# ") and bool(_LIST_ITEM_NUMBER.match(text, match.start()))
