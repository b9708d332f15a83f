"""Recognizes units and currencies. The graders compare them, and never convert between them."""

import re

# The standard symbol of each unit, and its other spellings. A plural "s" is removed before the lookup.
_SPELLINGS = {
    "mm": ("millimeter", "millimetre"),
    "cm": ("centimeter", "centimetre"),
    "m": ("meter", "metre"),
    "km": ("kilometer", "kilometre"),
    "in": ("inch", "inche"),
    "ft": ("foot", "feet"),
    "yd": ("yard",),
    "mi": ("mile",),
    "mg": ("milligram",),
    "g": ("gram",),
    "kg": ("kilogram",),
    "lb": ("pound",),
    "oz": ("ounce",),
    "ml": ("milliliter", "millilitre"),
    "l": ("liter", "litre"),
    "s": ("sec", "second"),
    "min": ("minute",),
    "h": ("hr", "hour"),
    "day": (),
    "week": (),
    "month": (),
    "yr": ("year",),
    "dollar": (),
    "cent": (),
    "deg": ("degree",),
    "rad": ("radian",),
}
UNIT_SYMBOLS = {name: symbol for symbol, names in _SPELLINGS.items() for name in (symbol, *names)}
"""Maps each spelling to its standard symbol."""
UNIT_NAME = rf"(?:{'|'.join(name for name in UNIT_SYMBOLS if name not in ('in', 's'))})s?\b"
"""A pattern for a unit in prose, where "in" is a preposition: `km`, `hours`."""

_POWERS = {
    "^2": re.compile(r"\^\{?-?2|\bsq(?:uared?)?\b"),  # `^{2}`, `sq`, `squared`
    "^3": re.compile(r"\^\{?-?3|\bcu(?:bic|bed)?\b"),  # `^3`, `cubic`
}
_CURRENCIES = {
    "dollar": re.compile(r"\\\$|^\$[\d.,]+$|\bdollars?\b"),  # `\$5`, `$5`, `5 dollars`
    "cent": re.compile(r"¢|(?<!per )\bcents?\b"),  # `5 cents`, but not "5 per cent"
    "euro": re.compile(r"€|\beuros?\b"),
    "pound": re.compile("£"),
}


def read_unit_symbols(unit: str) -> set[str]:
    """Return the symbols of the known units in `unit` and their power: `{"cm", "^2"}` for "square centimeters"."""
    words = [word if word in UNIT_SYMBOLS else word.removesuffix("s") for word in re.findall("[a-z]+", unit.lower())]
    symbols = {UNIT_SYMBOLS[word] for word in words if word in UNIT_SYMBOLS}
    return symbols and symbols | {power for power, pattern in _POWERS.items() if pattern.search(unit)}


def have_different_currencies(first: str, second: str) -> bool:
    """Return whether both texts name a currency, and the currencies differ."""
    currencies = [{name for name, pattern in _CURRENCIES.items() if pattern.search(text)} for text in (first, second)]
    return all(currencies) and currencies[0] != currencies[1]
