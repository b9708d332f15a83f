"""Finds where the text after an answer retracts it, or offers an alternative to it."""

import re

from grpojob.reward.builtin.candidates import HEDGE
from grpojob.reward.builtin.prose import MATH_SPAN, NUMBER, strip_delimiters

# A cue must start its clause, which excludes "check whether I made a mistake".
_CLAUSE_START = r"""
    (?: ^ | (?<=[.,;:!?(\n\u2013\u2014-]) | \b (?: but | so | wait | no | oops | actually | I[ ]think ) \b )
    [ *]{0,4}
"""
_INTERJECTION = r"\b (?: wait | actually | oops | sorry | hmm+ | no | I[ ]mean | on[ ]second[ ]thoughts? ) \b"
# `it`, `the final result`
_SUBJECT = r"(?: it | that | this | the[ ] (?: \w+[ ] )? (?: answer | result | total ) )"
_CANDIDATE = rf"""(?:
    # A formula, except an equation such as "$12 - 7 = 5$", which verifies the answer
    (?! [$\\(]{{1,2}} [^=$\n]{{0,80}} \d [ )}}]{{0,3}} = ) {MATH_SPAN}
    | \$? {NUMBER} %?
    | (?-i: \([A-E]\) | [B-E] | A(?![ ]) )  # the letter of a multiple-choice option
)"""

# `I made an arithmetic mistake`, `I miscounted`, `scratch that`
_ADMISSION = r"""(?:
    I (?: 've | [ ]have )? [ ]
    (?: made[ ]an?[ ] (?: \w+[ ] )? (?: mistake | error ) | was[ ]wrong | mis (?: calculated | counted | read ) )
    | my[ ] (?: mistake | bad )
    | scratch[ ]that
    | correction (?=:)
)"""
# `That is wrong`, `it doesn't work`. The subject may be a value other than the answer.
_REJECTION = rf"""
    {_SUBJECT}
    (?:
        (?: 's | [ ]is | [ ]was ) [ ] (?: wrong | incorrect | a[ ]mistake | not[ ] (?: right | correct ) )
        | [ ] (?: isn't | can't[ ]be | cannot[ ]be ) [ ] (?: right | correct )
        | [ ]fails
        | [ ] (?: does[ ]not | doesn't ) [ ]work
    )
"""
# `Wait, actually 43.`, `No, it should be 43.` The match ends before the new value.
_REPLACEMENT = rf"""
    {_INTERJECTION} [,.:!\u2013\u2014 ]{{1,5}}
    (?: {_SUBJECT} (?: 's | [ ]is | [ ]should[ ]be | [ ]must[ ]be ) [ ] | make[ ]that[ ] )?
    (?: actually[ ] )?
    (?=
        # The value ends its sentence, with at most a unit or a reason after it.
        \** {_CANDIDATE} \** (?: [ ][a-z]+ )?
        (?: [.!] (?!\d) | [ ]? (?: \n | $ ) | ,? [ ] (?: not | because | since ) \b )
    )
"""
_RETRACTION = re.compile(
    rf"{_CLAUSE_START} (?: {_ADMISSION} | (?P<rejection> {_REJECTION} ) ) \b | {_REPLACEMENT}",
    re.VERBOSE | re.IGNORECASE,
)
_DOUBT = re.compile(r"\b(?:wait|actually|oops|hmm+)\b", re.IGNORECASE)
_DIGIT = re.compile(r"\d")

# Directly after the answer: `(or 13)`
_ADJACENT_HEDGE = rf"^ (?: \\[)\]] | [$*\s,.(] ){{0,9}} (?: {HEDGE} ,? [ ] ){{1,2}} (?: it[ ]is[ ] | it's[ ] )?"
# In any later clause: `However, it could also be 13`, `Another possibility is 13`
_HEDGING_CLAUSE = rf"""
    (?: {_CLAUSE_START} | \b (?: or | (?:al)?though ) [ ] )
    (?:
        {_SUBJECT} [ ] (?: could | might | may ) [ ] (?: also[ ] | instead[ ] | well[ ] )? be
        | (?: maybe | perhaps | possibly | alternatively,? ) [ ] {_SUBJECT} (?: 's | [ ]is )
        | another[ ] (?: possible[ ]answer | possibility ) [ ]is
    ) [ ]
"""
_ALTERNATIVE = re.compile(
    rf"""
    (?: {_ADJACENT_HEDGE} | {_HEDGING_CLAUSE} ) \** (?P<value> {_CANDIDATE} ) (?!\w)
    # "13 is also possible"
    | {_CLAUSE_START} (?P<subject> \$? {NUMBER} ) \$? [ ]is[ ] (?: also[ ]possible | possible[ ]too )
    """,
    re.VERBOSE | re.IGNORECASE,
)


def find_retraction(continuation: str) -> int | None:
    """Return the index after the last retraction in `continuation`, which is the text that follows an answer."""
    # After another number, "that is wrong" refers to the answer only if the response has expressed doubt.
    digit_index = _find_index(_DIGIT, continuation)
    doubt_index = _find_index(_DOUBT, continuation)
    ends = [
        match.end()
        for match in _RETRACTION.finditer(continuation)
        if not match["rejection"] or match.end() <= digit_index or doubt_index < match.end()
    ]
    return ends[-1] if ends else None


def find_alternatives(continuation: str) -> list[str]:
    """Return the values that `continuation` offers as alternatives to the answer that it follows."""
    return [strip_delimiters(match["value"] or match["subject"]) for match in _ALTERNATIVE.finditer(continuation)]


def _find_index(pattern: re.Pattern[str], text: str) -> int:
    return match.start() if (match := pattern.search(text)) else len(text)
