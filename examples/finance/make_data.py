"""Writes filings.jsonl, train.jsonl and test.jsonl beside this file. Every company and figure is fictional."""

import json
import random
from pathlib import Path

COMPANIES = [
    f"{prefix} {industry}"
    for prefix in ("Example", "Sample", "Specimen")
    for industry in ("Mills", "Freight", "Optics", "Dairy")
]
EVAL_COMPANIES = COMPANIES[::4]
YEARS = (2021, 2022, 2023)


def build_files() -> dict[str, str]:
    rng = random.Random(0)
    files: dict[str, list[dict]] = {"filings.jsonl": [], "train.jsonl": [], "test.jsonl": []}
    for company in COMPANIES:
        questions = files["test.jsonl" if company in EVAL_COMPANIES else "train.jsonl"]
        previous_revenue = None
        for year in YEARS:
            revenue = rng.randrange(400, 900)
            profit = rng.randrange(20, 150)
            text = f"Revenue was ${revenue} million. Operating profit was ${profit} million."
            files["filings.jsonl"].append({"title": f"{company} annual report {year}", "text": text})
            answers = {f"What was the operating margin of {company} in {year}": profit / revenue}
            if previous_revenue:
                answers[f"By how much did the revenue of {company} change from {year - 1} to {year}"] = (
                    revenue / previous_revenue - 1
                )
            questions += [
                {"prompt": f"{question}, in percent?", "answer": round(100 * ratio, 2)}
                for question, ratio in answers.items()
            ]
            previous_revenue = revenue
    return {name: "".join(json.dumps(row) + "\n" for row in rows) for name, rows in files.items()}


if __name__ == "__main__":
    for name, text in build_files().items():
        Path(__file__).with_name(name).write_text(text)
