import json
import re
from pathlib import Path

FILINGS = [json.loads(line) for line in Path(__file__).with_name("filings.jsonl").read_text().splitlines()]


def search(query: str, *, state: dict) -> list[dict]:
    """Finds the two annual reports that best match a query.

    Args:
        query: A company's name and a year.
    """
    state["searches"] = state.get("searches", 0) + 1
    return sorted(FILINGS, key=lambda filing: -len(_extract_words(query) & _extract_words(filing["title"])))[:2]


def submit(percent: float) -> str:
    """Gives the final answer, which ends the task.

    Args:
        percent: To one decimal place or more; negative for a fall.
    """
    return "Submitted."


def close_enough(response: str, label: float, state: dict) -> dict:
    """Score the submitted number within a tolerance. `response` is empty if nothing was submitted."""
    is_correct = bool(response) and abs(float(response) - label) <= 0.06
    return {"score": float(is_correct), "searches": state.get("searches", 0)}


def _extract_words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
