"""Rewrites an answer's notation into LaTeX that math-verify parses without losing information."""

import re
from decimal import Decimal
from fractions import Fraction

from grpojob.reward.builtin.prose import SCALE_WORD, SCALE_WORDS
from grpojob.reward.builtin.units import UNIT_SYMBOLS, read_unit_symbols

# `1,200.50`, `.5`, `1.6e-19`
_PLAIN_NUMBER = re.compile(
    r"""
    [-+]?
    (?: (?: [1-9][0-9]{0,2} (?: ,[0-9]{3} )+ | [0-9]+ ) (?: \.[0-9]* )? | \.[0-9]+ )
    (?: [eE] [-+]? [0-9]{1,3} )?
    """,
    re.VERBOSE,
)
# `\text`, `\mathrm`
_TEXT_COMMAND = r"\\ (?: text (?: bf | it | rm | normal )? | math (?: rm | bf | it ) | mbox ) \s*"
# `\text{cm}`
_TEXT = re.compile(rf"{_TEXT_COMMAND} \{{ (?P<content> [^{{}}]* ) \}}", re.VERBOSE)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_CURRENCY_OR_LAYOUT = r"""
    \\?\$ | [€£¥¢]
    | \*\*(?!\d) | ^\*\*                                # bold, but not the power in "2**3"
    | \\ (?: left | right ) (?![A-Za-z]) \.?
    | \\displaystyle | \\boxed[ ] | \\!\s*
"""
# `\text{ or }`, `and`
_CONJUNCTION = rf"""(?:
    {_TEXT_COMMAND} \{{ [ ,]* (?: and | or ) [ ]* \}}
    | (?<![A-Za-z\\]) (?: and | or ) (?![a-z])
)"""
# `\text{ percent}`, `pct`, `%`
_PERCENT = rf"(?: {_TEXT_COMMAND} \{{ [ ]* percent [ ]* \}} | \b (?: percent(?:age)? | pct ) \b | \\?% )"
# `^\circ`, `°`
_DEGREE = r"(?: \^ [ ]* (?: \\circ | \{ [ ]* \\circ [ ]* \} ) | ° | \\degree )"
# Applied in order.
_REWRITES = [
    (re.compile(pattern, re.VERBOSE), replacement)
    for pattern, replacement in [
        (_CURRENCY_OR_LAYOUT, ""),
        (r"\*\*", "^"),  # 2**3
        (r"(?<!\d) \u2013 | \u2013 (?!\d)", "-"),  # an en dash, except in a range between digits
        (r"(\d+) [ ]out[ ]of[ ] (\d+) $", r"\\frac{\1}{\2}"),  # 5 out of 8
        (r"(?<=\d) [ ]and[ ]a[ ]half \b", r"\\frac{1}{2}"),  # 5 and a half
        (r"\\[dtc]frac", r"\\frac"),
        (r"\s* \{ \s* , \s* \} \s*", ","),  # 1{,}200
        (r"(?<=\d) \\, (?= \d{3} \b )", ""),  # 1\,200
        (r"(?<=\d) [ \t]* \n \s* (?= -?\d )", ", "),  # one number per line
        (r"(?<!\\) \\[,;: ] | \\q?quad | ~ | \s", " "),  # every kind of space
        (rf"{_TEXT_COMMAND} \{{ ( [-\d\s.,]* | [ei] ) \}}", r"\1"),  # \text{12}, \mathrm{e}
        (rf",? [ ]* {_CONJUNCTION}", ", "),  # 3 or 8
        (rf"[ ]* {_PERCENT}", r"\\%"),  # 5 percent
        (rf"{_DEGREE} (?: [ ]* [CF] $ )?", ""),  # 45^\circ, -5°C
        (r"(?<![\d.]) (\d+) [ ] (\d+)/(\d+) $", r"\1\\frac{\2}{\3}"),  # 1 1/2
        (r"\b ([A-Za-z]) ' (?![A-Za-z])", r"\1_{p}"),  # f', because the parser drops a prime
        (r"√ [ ]* ( \d+ | [a-z] )", r"\\sqrt{\1}"),  # √2
        (r"√", "sqrt"),  # √(x + 1)
        (r"(?<![A-Za-z\\]) pi \b", r"\\pi"),  # 2pi
        (r"(?<=\d) [ ]* x [ ]* (?= 10\^ )", r" \\times "),  # 6.02 x 10^23
        (r"\^ [ ]* ( -?\d+ (?: \.\d+ )? )", r"^{\1}"),  # 10^23
        (r"[ ]+", " "),
        (r"^[ ] | [ ]? [.,]? [ ]? $", ""),  # a leading space and trailing punctuation
    ]
]
_BASE_NAMES = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
# `10101_{\text{two}}`
_BASE_NAME = re.compile(
    rf"_ \{{? (?: {_TEXT_COMMAND} \{{ | (?<=\{{) ) [ ]* (?P<name> {'|'.join(_BASE_NAMES)} ) \}} \}}?", re.VERBOSE
)
# `1 000 000`
_SPACED_THOUSANDS = re.compile(r"(?<![\d.]) \d{1,3} (?: [ ]\d{3} )+ \b", re.VERBOSE)
# `8 million`, `8 \text{ million dollars}`
_SCALE = re.compile(
    rf"""
    (?<=[\d}}]) [ ]* (?: {_TEXT_COMMAND} \{{ [ ]* )?
    (?P<word> {SCALE_WORD} ) \b
    (?: [ ]* \}} | (?= [ ] [a-z ]* (?P<later_brace> \}} ) ) )?  # the text command ends here, or after a unit
    """,
    re.VERBOSE,
)

# A known unit, or any word of four or more letters with a vowel: `cm`, `apples`
_BARE_UNIT = rf"""(?:
    (?: {"|".join(name for name in UNIT_SYMBOLS if len(name) > 1)} | mph ) s?
    | (?= [a-z]* [aeiou] ) [a-z]{{4,}}
)"""
_OPTIONAL_POWER = r"(?: \^ \{? -?\d \}? )?"
# `5 \text{ cm}^2`, `5 square feet`, `5 m`, `5th`
_UNIT = re.compile(
    rf"""
    (?<= [\d}})\]] | (?<=\\p)i )  # after a digit, a closing bracket or \pi
    (?P<unit>
        (?: [ ]? /? [ ]? {_TEXT_COMMAND} \{{ [A-Za-z /.]+ (?: \^\d )? \}} {_OPTIONAL_POWER} )+
        | (?: [ ] {_BARE_UNIT} {_OPTIONAL_POWER} )+ (?: /[a-z]+ )?
        | (?<=\d) (?: [ ][mgsL] | [ckm]m | kg | st | nd | rd | th ) {_OPTIONAL_POWER}
    )
    (?= [ ]? (?: , | $ ) )        # at the end of a value
    """,
    re.VERBOSE,
)
# Words that change the preceding value, and so are not units: `or more`, `fifths`, `squared`
_VALUE_MODIFIER = re.compile(
    r"""
    \b (?:
        or | not | maybe | perhaps | possibly | than | least | most | more | less  # hedges and bounds
        | plus | minus | times                                                     # operators
        | half | halves | thirds? | quarters
        | (?: four | fif | six | seven | eigh | nin | ten | hundred | thousand ) ths?
        | squared | cubed | root | sqrt | factorial                                # functions
        | pi | (?-i: [ijkxyz] ) | alpha | beta | gamma | theta                     # symbols
        | \w+illions? | thousands | hundreds                                       # scales
    ) \b
    """,
    re.VERBOSE | re.IGNORECASE,
)
# `10101_2`, `(3A)_{16}`
_NUMBER_WITH_BASE = re.compile(
    r"""
    (?<![\w\\^.])
    \(? (?P<digits> (?= [A-F.]* \d ) [\dA-F.]+ ) \)?
    _ (?: \{ [ ]? (?P<braced_base> \d+ ) [ ]? \} | (?P<bare_base> \d+ ) )
    """,
    re.VERBOSE,
)
# `0.1\overline{6}`
_REPEATING_DECIMAL = re.compile(
    r"(?P<integer> \d* ) \. (?P<fixed> \d* ) \\ (?: overline | bar ) [ ]? \{ (?P<period> \d+ ) \}", re.VERBOSE
)
# `0.5`, `1.6e-19`, `2E-3`
_DECIMAL = re.compile(
    r"(?<![\d.]) (?: \d* \. \d+ (?: [eE] [-+]? \d{1,3} \b )? | \d+ (?: E[-+]? | e ) \d{1,3} \b )", re.VERBOSE
)
# `1,200`, but not the tuple (1,200)
_GROUPED_NUMBER = re.compile(r"(?<![\d,.(\[]) [1-9]\d{0,2} (?: ,\d{3} )+ (?! [\d)\]] | ,\d )", re.VERBOSE)
# The parser reads any two adjacent numbers as a mixed number and adds them, as in the product `2(3)`.
_NUMERIC_FACTOR = re.compile(r"(?P<number> (?<![\w^.]) \d+ ) [ ]? (?= \( (?: [\d /{}] | \\frac )+ \) )", re.VERBOSE)
# `2 3`, but not the arguments in \frac 2 3
_ADJACENT_NUMBERS = re.compile(
    r"(?P<number> (?<![\w^.]) (?<!frac[ ]) (?<!sqrt[ ]) (?<![\^_][ ]) [\d.]+ ) [ ] (?=\d)", re.VERBOSE
)


def normalize_notation(text: str) -> str:
    """Remove the layout and the currency signs, and use one spelling for each symbol."""
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda match: f"^{{{match[0].translate(_SUPERSCRIPTS)}}}", text)
    text = _BASE_NAME.sub(lambda match: f"_{{{_BASE_NAMES.index(match['name']) + 2}}}", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return _SPACED_THOUSANDS.sub(lambda match: match[0].replace(" ", ""), text)


def unwrap_text(text: str) -> str:
    r"""Replace `\text{...}` and its variants by their contents."""
    return _TEXT.sub(r"\1", text).strip()


def parse_plain_number(text: str) -> Decimal | None:
    """Return the value of `text`, or None if it is not a single decimal number."""
    return Decimal(text.replace(",", "")) if _PLAIN_NUMBER.fullmatch(text) else None


def split_units(text: str) -> tuple[str, set[str]]:
    """Return `text` without the units that follow its values, and the standard symbols of those that are known."""
    symbols: set[str] = set()

    def remove_unit(match: re.Match[str]) -> str:
        unit = unwrap_text(match["unit"])
        known_symbols = read_unit_symbols(unit)
        if _VALUE_MODIFIER.search(re.sub(r"\b(?:squared|cubed)\b", "", unit) if known_symbols else unit):
            return match[0]
        symbols.update(known_symbols)
        return ""

    def expand_scale(match: re.Match[str]) -> str:
        return rf" \cdot {SCALE_WORDS[match['word'].lower()]}" + (r"\text{" if match["later_brace"] else "")

    return _UNIT.sub(remove_unit, _SCALE.sub(expand_scale, text)), symbols


def remove_bases(text: str) -> str:
    """Remove the base subscript of each number: `10101_2` becomes `10101`."""
    return _NUMBER_WITH_BASE.sub(r"\1", text)


def disambiguate_numbers(text: str) -> str:
    """Rewrite the numbers that the parser would misread: bases, digit groups, percentages and adjacent numbers."""

    def rewrite_base(match: re.Match[str]) -> str:
        digits = match["digits"]
        base = match["braced_base"] or match["bare_base"]
        return digits if base == "10" else rf"\text{{{digits.replace('.', 'point')}base{base}}}"

    def rewrite_repeating(match: re.Match[str]) -> str:
        integer, fixed, period = match.groups()
        repeating_part = Fraction(int(period), 10 ** len(fixed) * (10 ** len(period) - 1))
        return _format_fraction(Fraction(f"0{integer}.{fixed}0") + repeating_part)

    text = _GROUPED_NUMBER.sub(lambda match: match[0].replace(",", ""), _NUMBER_WITH_BASE.sub(rewrite_base, text))
    text = _REPEATING_DECIMAL.sub(rewrite_repeating, text).replace(r"\%", r" \cdot \frac{1}{100}")
    return _ADJACENT_NUMBERS.sub(r"\1, ", _NUMERIC_FACTOR.sub(r"\1 \\cdot ", text))


def find_decimals(text: str) -> list[Decimal]:
    """Return the numbers in `text` that have a decimal point or an exponent."""
    return [Decimal(number) for number in _DECIMAL.findall(text)]


def rationalize_decimals(text: str) -> str:
    """Write each decimal as a fraction, which is compared exactly."""
    return _DECIMAL.sub(lambda match: _format_fraction(Fraction(match[0])), text)


def _format_fraction(value: Fraction) -> str:
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
