"""Finds the labels that no response could match under the built-in judgers that cover their rows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from grpojob.data.schema import Row
from grpojob.process_pool.user_code import load_object
from grpojob.reward.builtin.registry import BUILTINS
from grpojob.reward.types import covers_data_source
from grpojob_api.spec.judgers import JudgerSpec

_MAX_QUOTED_CHARACTERS = 80


def find_unmatchable_labels(judgers: Sequence[JudgerSpec], rows: Iterable[Row]) -> list[str]:
    """Return one message for each judger and cause, with the number of rows and the first of them."""
    checks = [(judger, check) for judger in judgers if (check := _load_label_check(judger))]
    row_counts: Counter[tuple[str, str]] = Counter()
    first_rows: dict[tuple[str, str], Row] = {}
    for row in rows if checks else ():
        for judger, check in checks:
            if covers_data_source(judger, row.data_source):
                try:
                    check(row.label)
                except ValueError as error:
                    row_counts[judger.name, str(error)] += 1
                    first_rows.setdefault((judger.name, str(error)), row)
    return [
        f"judger {name}: no response can match the label of {row_counts[name, cause]} row(s): {cause}. "
        f"The first is {row.location}: {row.label!r:.{_MAX_QUOTED_CHARACTERS}}"
        for (name, cause), row in first_rows.items()
    ]


def _load_label_check(judger: JudgerSpec) -> Any:
    builtin = judger.handler.builtin
    if not builtin or (builtin == "regex" and not judger.options.get("compareToLabel")):
        return None
    name = BUILTINS[builtin].label_check
    return name and load_object(name, f"judger {judger.name}")
