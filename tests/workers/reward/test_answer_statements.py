"""How the built-in graders read sentences, revisions, quantities and typography."""

import time

import pytest

from grpojob.reward.builtin.gsm8k import grade_gsm8k
from grpojob.reward.builtin.labels import read_label
from grpojob.reward.builtin.math_graders import grade_dapo_math, grade_geo3k, grade_math
from grpojob.reward.builtin.text import RegexGrader, grade_exact
from grpojob.reward.label_check import find_unmatchable_labels
from tests.utils import tiny_models
from tests.utils.judgers import make_judger_spec, make_reward_input


def get_dapo_accuracy(response, label):
    return grade_dapo_math(response, label, 0, 100)["accuracy"]


def get_geo3k_accuracy(response, label):
    return grade_geo3k(response, label)["accuracy"]


def grade_statement(statement, label):
    """Return the set of scores of `statement` in each form of announcement."""
    return {
        grade_math(f"Final answer: {statement}", label),
        grade_math(f"<answer>{statement}</answer>", label),
        get_dapo_accuracy(f"Answer: {statement}", label),
    }


MATH_FORMS = [(grade_math, r"So $\boxed{26}$."), (grade_math, "The answer is 26."), (grade_math, "<answer>26</answer>")]
REQUIRED_FORMS = [(get_dapo_accuracy, "Answer: 26\n"), (grade_gsm8k, "#### 26\n"), (get_geo3k_accuracy, r"\boxed{26}.")]


@pytest.mark.parametrize(
    "statement",
    [
        "The remainder is 26 when the sum is divided by 7.",
        "When the sum is divided by 7, the remainder is 26.",
        "The remainder when $N$ is divided by 7 is 26.",
        "The value is 26 if the side is 7.",
        "If $x = 7$, the area is 26.",
        "There are 26 ways to seat 7 guests.",
        "The number of ways to seat 7 guests is 26.",
        "The cyclist covers 26 km in 7 hours.",
        "In 7 hours the cyclist covers 26 km.",
        "He saves $26 over 7 weeks.",
        "He saves a total of $26 in 7 weeks.",
        "7 tickets cost $26.",
        "26 tickets for 7 families.",
    ],
)
def test_sentence_is_graded_by_its_result(statement):
    assert (grade_statement(statement, 26), grade_statement(statement, 7)) == ({1}, {0})


@pytest.mark.parametrize(
    "statement",
    ["The 7 friends share 26 apples.", "It is 7 apples but she may have 26.", "It is 7 here and it is 26 there."],
)
def test_ambiguous_sentence_scores_zero_for_each_value(statement):
    assert grade_statement(statement, 26) == grade_statement(statement, 7) == {0}


@pytest.mark.parametrize(
    "response",
    [
        "Tom earns **$26** a week from walking 7 dogs.",
        "The 7 friends end up with 26 apples.",
        "It starts at 7 and then rises to 26.",
        "Assume the answer is 7. Then the sum is too small, so n = 26.",
        r"If the answer is $\boxed{7}$, the sum is odd. Hence we get 26.",
        "The answer is 26. Let me check whether the answer is 7 instead: no.",
        "<answer>26</answer> The <answer></answer> tags hold 7 characters at most.",
    ],
)
def test_conditions_and_suppositions_are_not_the_answer(response):
    assert (grade_math(response, 26), grade_math(response, 7)) == (1, 0)


@pytest.mark.parametrize(
    "correction",
    [
        "Wait, actually 27.",
        "No, it should be 27.",
        "Oops, I miscounted: there are 27.",
        "Hmm, 4 + 5 is odd, so that's wrong. We get 27.",
        "I made an arithmetic error. The total is 27.",
        "That doesn\u2019t work, so n = 27.",
        "The correct answer is 27.",
        "Correction: 27",
    ],
)
def test_retracted_answer_scores_zero_and_only_math_reads_the_correction(correction):
    for forms, expected in [(MATH_FORMS, (0, 1)), (REQUIRED_FORMS, (0, 0))]:
        for grade, answer in forms:
            response = f"{answer} {correction}"
            assert (grade(response, 26), grade(response, 27)) == expected, response


@pytest.mark.parametrize(
    "continuation",
    [
        "However, it might also be 27.",
        "Although the answer could be $27$ if the ends count.",
        "Or perhaps 27.",
        "Another possibility is 27.",
        "But 27 is also possible.",
        "Wait, that is not right.",
    ],
)
def test_hedged_or_withdrawn_answer_scores_zero(continuation):
    for grade, answer in MATH_FORMS + REQUIRED_FORMS:
        response = f"{answer} {continuation}"
        assert grade(response, 26) == grade(response, 27) == 0, response


@pytest.mark.parametrize(
    "continuation",
    [
        "Wait, let me verify: 26 - 6 = 20. Yes.",
        "Wait, $26 - 6 = 20$. Good.",
        "Actually, 2 times 13 confirms it.",
        "Let me see if I made a mistake. No, 2 checks agree.",
        "A common result would be 27, but that is wrong.",
        "It could also be written as 2 times 13.",
        "Sorry, I made a mistake in step 2, but the result is still 26.",
        "Verifying the answer: 26 / 2 = 13.",
        "So the correct answer is 26.",
    ],
)
def test_verified_answer_keeps_its_score(continuation):
    for grade, answer in MATH_FORMS + REQUIRED_FORMS:
        assert grade(f"{answer} {continuation}", 26) == 1, answer


@pytest.mark.parametrize(
    "quantity",
    ["5¼", "5 ½ cups", "$5M", "5k", "5 Million", "5 out of 8", "5 and a half", "5 hours 15 minutes", "5 feet 2 inches"],
)
def test_longer_quantity_does_not_equal_its_first_number(quantity):
    assert {
        grade_gsm8k(f"#### {quantity}", 5),
        grade_math(rf"\boxed{{{quantity}}}", 5),
        *grade_statement(quantity, 5),
    } == {0}


@pytest.mark.parametrize(
    ("statement", "label", "expected"),
    [
        (r"8 \text{ m}", r"8 \text{ m}^2", 0),
        (r"8 \text{ ft}^2", r"8 \text{ ft}^3", 0),
        ("8 square feet", r"8 \text{ ft}", 0),
        ("It is 8 meters long.", r"8 \text{ cm}", 0),
        ("8 cents", r"\$8", 0),
        (r"\$8", r"8 \text{ cents}", 0),
        ("€8", "$8", 0),
        ("8 square feet", r"8 \text{ ft}^2", 1),
        ("8 m²", r"8 \text{ square meters}", 1),
        ("It is 8 meters per second.", r"8 \text{ m/s}", 1),
        ("8 dollars per hour", r"\$8", 1),
        ("8 cents", 8, 1),
        ("5 out of 8", r"\frac58", 1),
        ("5 and a half", 5.5, 1),
        ("5¼", 5.25, 1),
        ("⅔", r"\frac23", 1),
        ("\u20138", -8, 1),
        ("\u20138", 8, 0),
        ("9\u20138", 1, 0),
        ("8 ✔️", 8, 1),
        ("**8** 🎉", 8, 1),
        ("8 ❌", 8, 0),
        (r"8 \(\square\)", 8, 1),
        (r"$8 \blacksquare$", 8, 1),
        ("\uff18\u3002", 8, 1),
    ],
)
def test_units_and_typography(statement, label, expected):
    assert grade_statement(statement, label) == {expected}


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        ("#### 45\n\n#### Why it works\nAdd 40 and 5.", 45, 1),
        ("#### 45\n#### Step 4: Check\nIt holds.", 45, 1),
        ("#### 45 ####", 45, 1),
        ("#### **Answer:** $45", 45, 1),
        ("#### The final answer is 45.", 45, 1),
        ("#### Answer\uff1a\u201345", -45, 1),
        ("#### 40 + 5 = 45", 45, 1),
        ("#### 40 + 5 = 45", 40, 0),
        ("#### 45 Marbles\nThanks for asking.", 45, 1),
        ("#### 45 Feet\n\nThat is the height.", 45, 1),
        ("#### $45k", 45_000, 1),
        ("#### $4.5m", 4_500_000, 1),
        ("#### 45m", 45, 1),
        ("#### 45 km", 45, 1),
        ("#### €**45**", 45, 1),
        ("#### 4 Add the costs", 4, 0),
        ("#### 4 Results\nThe sum is 45.", 4, 0),
        ("#### Answer\n\n4 boxes hold 45.", 4, 0),
        ("#### 45\n#### Total: 46", 45, 0),
        ("#### 45\n#### Final Answer\n46", 45, 0),
    ],
)
def test_gsm8k_distinguishes_answers_from_headings(response, label, expected):
    assert grade_gsm8k(response, label) == expected


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        ("b", "b*", 0),
        ("args", "*args", 0),
        ("6'", '6"', 0),
        ("f", "f'", 0),
        ("**b***", "b*", 1),
        ("**\u201cOslo.\u201d**", "Oslo", 1),
        ("`Oslo`.", "Oslo", 1),
        ("d\u2019Artagnan", "d'Artagnan", 1),
        ("東京\u3002", "東京", 1),
        ("1914\u20131918", "1914-1918", 1),
    ],
)
def test_exact_removes_only_paired_marks(response, label, expected):
    assert grade_exact(response, label) == expected


@pytest.mark.parametrize("response", ["**Answer:** Oslo", "**Answer: Oslo**", "Answer: **Oslo**"])
def test_regex_ignores_bold_that_starts_before_the_group(response):
    assert RegexGrader(r"Answer:\s*(.+)", compareToLabel=True)(response, "Oslo") == 1


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("['7' 'seven']", ["7", "seven"]),
        ("['a b' \"it's\"\n 'c']", ["a b", "it's", "c"]),
        ("{'target': ['7' 'seven']}", ["7", "seven"]),
        ("""["a' 'b", "c"]""", ["a' 'b", "c"]),
    ],
)
def test_numpy_array_text_is_read_as_separate_items(label, expected):
    assert read_label(label) == expected


@pytest.mark.parametrize("builtin", ["math", "dapo_math", "geo3k", "gsm8k", "exact"])
def test_exported_missing_values_are_reported(builtin):
    rows = [make_reward_input("", answer=label).row for label in ("4", "nan", "#N/A", "None", "<NA>")]
    [message] = find_unmatchable_labels(tiny_models.build_spec(judgers=[make_judger_spec(builtin)]).judgers, rows)
    assert "of 4 row(s)" in message


@pytest.mark.parametrize(
    "filler", ["Wait, 1. ", "That is wrong. ", "it could be ", "####abc", "#### 1 A", "in 2 ", "*"]
)
def test_long_continuation_is_graded_in_linear_time(filler):
    response = "Answer: \\boxed{5}\n#### 5\n" + filler * (100_000 // len(filler))
    start_time = time.process_time()
    assert [grade(response, 7) for grade in (grade_math, get_dapo_accuracy, grade_gsm8k, grade_exact)] == [0] * 4
    assert time.process_time() - start_time < 2


@pytest.mark.parametrize(
    ("response", "expected"),
    [("I cannot solve problem 12.", 0), ("See Exercise 12", 0), ("I get 12 for question 3.", 1)],
)
def test_number_of_a_problem_is_not_an_answer(response, expected):
    assert grade_math(response, "12") == expected
