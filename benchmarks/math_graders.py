"""Agreement of the `math` and `dapo_math` built-ins with two public datasets.

python benchmarks/math_graders.py MATH_VERIFY_CHECKOUT MATH_TEST.jsonl

The first argument is a checkout of huggingface/Math-Verify. The second has one JSON object for each problem of MATH's
test split, with its `solution`.
"""

import argparse
import json
import runpy
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from latex2sympy2_extended.math_normalization import extract_boxed_content

from grpojob.reward.builtin.math_graders import grade_dapo_math, grade_math


class Example(NamedTuple):
    """A response, its label, and whether the response is correct."""

    label: str
    response: str
    expected: bool


def read_math_verify_tests(checkout: Path) -> Iterator[Example]:
    """Yield each parametrized test case that has a gold text and a prediction, without its per-case settings."""
    sys.path.insert(0, str(checkout))  # its test modules import each other
    for path in sorted(checkout.glob("tests/test_*.py")):
        for function in runpy.run_path(str(path)).values():
            for mark in getattr(function, "pytestmark", []):
                names = mark.args[0].replace(" ", "").split(",")
                if names[:2] == ["gold", "pred"]:
                    for values in mark.args[1]:
                        parameters = dict(zip(names, values, strict=True))
                        yield Example(
                            parameters["gold"],
                            parameters["pred"],
                            bool(parameters.get("expected", parameters.get("result"))),
                        )


def report_agreement(title: str, examples: list[Example], grade: Callable[[str, str], float]) -> None:
    """Print how many `examples` are graded as expected, the time per example, and the first disagreements."""
    start_time = time.perf_counter()
    disagreements = []
    for example in examples:
        try:
            is_accepted = grade(example.response, example.label) == 1
        except ValueError:
            is_accepted = False
        if is_accepted != example.expected:
            disagreements.append(example)
    milliseconds = 1000 * (time.perf_counter() - start_time) / len(examples)
    print(f"{title}: {len(examples) - len(disagreements)} of {len(examples)}, {milliseconds:.2f} ms each")
    for label, response, expected in disagreements[:40]:
        print(f"  expected {expected:d}: label {label[-80:]!r}, response {response[-100:]!r}")


def get_dapo_score(response: str, label: str) -> float:
    """Return the `dapo_math` score without an overlong penalty."""
    return grade_dapo_math(response, label, completion_tokens=0, max_new_tokens=100)["score"]


def main() -> None:
    """Report the agreement for each dataset and answer format."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("math_verify_checkout", type=Path)
    parser.add_argument("math_test_file", type=Path)
    arguments = parser.parse_args()
    report_agreement(
        "math, Math-Verify's tests", list(read_math_verify_tests(arguments.math_verify_checkout)), grade_math
    )

    solutions = [json.loads(line)["solution"] for line in arguments.math_test_file.read_text().splitlines()]
    answers = [extract_boxed_content(solution[solution.rfind("\\boxed") :]) for solution in solutions]
    for name, grade, template in [
        ("math", grade_math, r"\boxed{%s}"),
        ("math", grade_math, "The final answer is $%s$."),
        ("dapo_math", get_dapo_score, "Answer: %s"),
        ("dapo_math", get_dapo_score, "Answer: $%s$"),
        ("dapo_math", get_dapo_score, r"Answer: \boxed{%s}"),
    ]:
        examples = [Example(answer, template % answer, True) for answer in answers]
        report_agreement(f"{name}, MATH's answers as {template!r}", examples, grade)
    report_agreement("math, MATH's solutions", [Example(text, text, True) for text in solutions], grade_math)


if __name__ == "__main__":
    main()
