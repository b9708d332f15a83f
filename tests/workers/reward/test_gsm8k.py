"""The `gsm8k` built-in."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpojob.reward.builtin.gsm8k import grade_gsm8k


@pytest.mark.parametrize(
    ("response", "label"),
    [
        ("#### 72", "She sold 48 + 24 = 72.\n#### 72"),
        ("3*5 = 15\n#### **21**", 21),
        ("#### 5\nNo, wait.\n#### 007 apples.", "7"),
        ("#### $1,200.00", 1200),
        ("####\n\\boxed{1{,}200}", "1,200"),
        ("#### -$3", -3.0),
        ("#### 0", 0),
        ("#### 1/2", 0.5),
        ("#### 72\n\n#### 3. Check the result\nIt holds.", 72),
        ("#### 72. I hope it is correct.", 72),
        ("#### 72 clips in 2 months", 72),
        ("#### 72\n#### 72", 72),
        ("#### 0.5 or 1/2", 0.5),
        ("#### 3 million", 3_000_000),
        ("#### 72", '["72"]'),
        ("#### 72", {"target": [72]}),
        ("#### 3.14", 3.140000104904175),
        ("#### 0.00001", 1e-5),
    ],
)
def test_correct_answer_scores_one_in_any_format(response, label):
    assert grade_gsm8k(response, label) == 1


@pytest.mark.parametrize(
    "response", ["72", "#### 7", "#### 720", "#### -72", "#### 72.5", "#### 72 + 1", "#### 72,5", "#### 72\n#### 1"]
)
def test_incorrect_or_unmarked_answer_scores_zero(response):
    assert grade_gsm8k(response, 72) == 0


@pytest.mark.parametrize(
    "response",
    [
        "#### 3. Multiply",
        "#### 3) Multiply the two\n6 * 2 = 12",
        "#### **3. Multiply**",
        "#### 3 Multiplication\n\n6 * 2 = 12",
        "#### 3 or 4",
        "#### 3 apples, or maybe 4",
        "#### 3 (or 4)",
        "#### 3, 4",
        "#### 3 and 4",
        "#### 3 to 4",
        "#### 3\n4\n5",
        "#### 3. Or 4.",
        "#### **3** or **4**",
        "#### \\boxed{3} \\boxed{4}",
        "#### 4 or #### 3",
        "#### 1\n#### 2\n#### 3",
        "#### 3 is wrong",
        "#### 3 \\times 4",
        "#### 3\\pi",
    ],
)
def test_headings_and_listed_guesses_score_zero(response):
    assert grade_gsm8k(response, 3, formatScore=0.1) == 0


def test_format_score_applies_only_to_an_incorrect_number_after_the_marker():
    assert [grade_gsm8k(text, 8, formatScore=0.1) for text in ("#### 8", "#### 9", "#### no", "9")] == [1, 0.1, 0, 0]


def test_label_without_a_number_raises():
    with pytest.raises(ValueError, match="no number"):
        grade_gsm8k("#### ", "")


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "**{}**", "{}.0", "{} eggs"]), st.text())
def test_integer_matches_itself_and_not_its_successor(integer, template, prefix):
    response = f"{prefix}\n#### {template.format(integer)}"
    assert (grade_gsm8k(response, integer), grade_gsm8k(response, integer + 1)) == (1, 0)


@pytest.mark.parametrize("filler", ["9", " ", "1,000", "*", "#"])
def test_response_of_a_million_repetitions_scores_zero(filler):
    assert grade_gsm8k("#### " + filler * 1_000_000, 9) == 0
