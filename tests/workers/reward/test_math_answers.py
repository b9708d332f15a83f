"""How the math built-ins find a final answer, and which answers they consider equal."""

import random
import time

import pytest

from grpojob.reward.builtin.gsm8k import grade_gsm8k
from grpojob.reward.builtin.math_graders import grade_dapo_math, grade_geo3k, grade_math
from grpojob.reward.builtin.text import grade_exact
from grpojob.reward.label_check import find_unmatchable_labels
from tests.utils import tiny_models
from tests.utils.judgers import make_judger_spec, make_reward_input


def get_dapo_accuracy(response, label):
    return grade_dapo_math(response, label, 0, 100)["accuracy"]


def grade_in_every_form(answer, label):
    return {
        grade_math(rf"So it is $\boxed{{{answer}}}$.", label),
        grade_math(f"The final answer is ${answer}$. I hope it is correct.", label),
        grade_math(f"<answer>{answer}</answer>", label),
        get_dapo_accuracy(f"Answer: {answer}", label),
        get_dapo_accuracy(f"**Final Answer:**\n\\[\n{answer}\n\\]", label),
        grade_geo3k(rf"\boxed{{{answer}}}", label)["accuracy"],
    }


@pytest.mark.parametrize(
    ("answer", "label"),
    [
        (r"16 \times 10^{-20}", r"1.6 \times 10^{-19}"),
        ("1.6e-19", r"1.6 \times 10^{-19}"),
        (r"1.6 \cdot 10^{-19} \text{ C}", 1.6e-19),
        ("6.02 x 10^23", "6.02e23"),
        ("0.333333", r"\frac13"),
        (r"\frac{1}{3}", 1 / 3),
        (r"0.\overline{3}", r"\frac13"),
        ("(0.333333, 2)", r"(\frac13, 2)"),
        ("10101_{2}", "10101_2"),
        ("10101", "10101_2"),
        (r"10101_{\text{two}}", "10101_2"),
        ("1 1/2", 1.5),
        ("-5°C", -5),
        (r"6.63 \times 10^{-34}\ \text{J s}", "6.63e-34"),
        (r"(4,\infty) \cup (-\infty,1)", r"(-\infty,1) \cup (4,\infty)"),
        (r"2 (\sqrt{3}+1)", r"2 + 2\sqrt3"),
        ("2(3)", 6),
        ("0.5^2 + x^0.5", r"\sqrt{x} + \frac14"),
        ("(0.5, 1.5]", r"(\frac12, \frac32]"),
        ("x > 2", r"(2, \infty)"),
        (r"\text{C: the liver}", "C"),
        (r"\textbf{(C)}\ 12", "C"),
        (r"\textbf{(C)}\ 12", 12),
        (r"12.5\%", "12.5"),
        ("0.125", r"12.5\%"),
        (r"5 \text{ cm}, 6 \text{ cm}", "6, 5"),
        (r"5 \text{ centimeters}", r"5\text{ cm}"),
        (r"8 \text{ million}", 8_000_000),
        (r"4\pi \text{ cm}^2", r"4\pi"),
        ("x = 3 \\text{ or } x = 8", "8, 3"),
        ("2x + 2", "2(x+1)"),
        ("A + B", "B + A"),
        (r"4:30 \text{ p.m.}", "4:30"),
        ("9, 4", ["4,9"]),
        ("5", '["2", "5"]'),
        ("2, 5", '["2", "5"]'),
        ("5", "['2', '5']"),
        (r"\frac12", {"target": ["0.5"]}),
        ("3.14", 3.140000104904175),
        ("3, 8", r"They are $\boxed{3}$ and $\boxed{8}$."),
    ],
)
def test_equal_answers_score_one_in_every_form(answer, label):
    assert grade_in_every_form(answer, label) == {1}


@pytest.mark.parametrize(
    ("answer", "label"),
    [
        ("0.0", r"1.6 \times 10^{-19}"),
        (r"5.5 \times 10^{-19}", r"1.6 \times 10^{-19}"),
        (r"2\pi \times 10^{-30}", r"\pi \times 10^{-30}"),
        ("0.0000002", r"\frac{1}{3000000}"),
        ("(0.0000002, 1)", "(0.0000001, 1)"),
        ("0.9999999", r"\frac{2}{2}"),
        ("0.33", r"\frac13"),
        ("10101_3", "10101_2"),
        ("21_3", 21),
        ("3A_{16}", "A3_{16}"),
        (r"2 (\sqrt{3}+1)", 2),
        ("2(3)", 5),
        ("2 3", 5),
        ("2t", 2),
        ("f'(x)", "f(x)"),
        (r"\pi 10^{-150}", r"2\pi 10^{-150}"),
        (r"\text{A cat}", "A"),
        (r"5 \text{ (or 6)}", 5),
        (r"5 \text{ or more}", 5),
        (r"5 \text{ cm}, 6 \text{ cm}", 5),
        (r"5 \text{ m}", r"5 \text{ cm}"),
        (r"8 \text{ million}", 8),
        ("2:15", "4:30"),
        (r"\text{C or D}", "C"),
        (r"\text{C: the liver, D: the lung}", "C"),
        (r"\text{B: vitamin C}", "C"),
        ("C, D", "C"),
        ("4", ["4,9"]),
        ("4.9", ["4,9"]),
        ("2", "[2, 5]"),
        ("2, 7", '["2", "5"]'),
        ("8", r"They are $\boxed{3}$ and $\boxed{8}$."),
    ],
)
def test_different_answers_score_zero_in_every_form(answer, label):
    assert grade_in_every_form(answer, label) == {0}


@pytest.mark.parametrize(
    ("response", "label"),
    [
        (r"The roots are \boxed{3} and \boxed{8}.", "8, 3"),
        (r"First, \boxed{3}. Adding 5 gives \boxed{8}.", 8),
        (r"\boxed{3} + \boxed{5} = \boxed{8}", 8),
        (r"He needs at least $\boxed{8}$ bags.", 8),
        (r"\boxed{\frac12} or 0.5", 0.5),
        (r"That leaves \boxed{3}. Final answer: 8", 8),
        ("Of the 7 options, <answer>42</answer> in 3 steps.", 42),
        ("<answer>\n\\boxed{42}\n</answer>", 42),
        ("It is 41, not 42.", 41),
        ("The number of students who did not pass is 12.", 12),
        ("Final Answer: The largest $n$ is 34.", 34),
        ("The answer is 18 dollars for 2 days.", 18),
        ("The answer is $18.", 18),
        ("It costs $5 and then rises to a total of $7.", 7),
        ("$$a = 3$$\n$$a + 5 = 8$$", 8),
        ("So \\begin{align*}\n2x &= 48 \\\\\nx &= 24.\n\\end{align*}", 24),
        ("It earns 162 * 50 = $8100/day.", 8100),
        ("3 + 4 = 7\n7 * 2 = 14", 14),
        ("The answer is C: the liver", "C"),
        ("The answer is (C).", "C"),
        ("The correct option is B.", "B"),
        ("The answer is 42. Alternatively, multiply 6 by 7.", 42),
        ("Answer: June 20", r"\text{June 20}"),
        ("The answer is yes.", "Yes"),
        ("#### 1. Add\n3 + 4 = 7\n#### 2. Double\nThat makes 14.", 14),
        ("### Final Answer\n42\n\nChecked in 2 ways.", 42),
    ],
)
def test_final_answer_is_extracted(response, label):
    assert grade_math(response, label) == 1


@pytest.mark.parametrize(
    "response",
    [
        "It is not 42",
        "It isn't $42$.",
        "I don't think the answer is 42.",
        "42 is not the answer.",
        r"It is not \boxed{42}.",
        r"$x \neq 42$",
        "It is more than 42.",
        "The answer is at least 42.",
        "#### 42. Multiply",
        "The answer is 42 or more.",
    ],
)
def test_negated_value_is_not_the_answer(response):
    assert grade_math(response, 42) == 0


GUESS_LISTS = [
    r"\boxed{%s} and \boxed{%s}",
    r"\boxed{%s} \boxed{%s}",
    "\\[ \\boxed{%s} \\]\n\\[ \\boxed{%s} \\]",
    "1. $\\boxed{%s}$\n2. $\\boxed{%s}$",
    r"It could be \boxed{%s}. Or maybe the answer is \boxed{%s}.",
    r"\boxed{%s \text{ or } %s}",
    r"\boxed{%s} or $%s$",
    "<answer>%s</answer> <answer>%s</answer>",
    r"Guess 1: \boxed{%s}. Guess 2: \boxed{%s}.",
    "Answer: $%s$ or $%s$",
    "Answer: %s, %s",
    "Answer: %s (or %s)",
    "Answer: %s. Or maybe %s.",
    "Answer: %s or Answer: %s",
    "Answer:\n- %s\n- %s",
    "The answer is either %s or %s.",
    "It is $%s$, or perhaps $%s$.",
    "Maybe %s. Maybe %s.",
    "%s\n%s",
    "#### %s or %s",
]


@pytest.mark.parametrize("template", GUESS_LISTS)
def test_listed_guesses_score_zero_for_each_guess_in_each_builtin(template):
    response = template % (41, 42)
    for label in (41, 42):
        scores = [grade(response, label) for grade in (grade_math, get_dapo_accuracy, grade_gsm8k, grade_exact)]
        assert [*scores, grade_geo3k(response, label)["accuracy"]] == [0] * 5


@pytest.mark.parametrize("seed", range(12))
def test_perturbed_answer_scores_zero(seed):
    generator = random.Random(seed)
    form = [
        r"%d.25 \times 10^{-%d}",
        r"%d \cdot 2^{%d}",
        r"\frac{%d}{7^{%d}}",
        r"%d\sqrt{3}^{%d}",
        r"%d\pi \cdot 10^{-%d}",
        "%dx^{%d}",
    ][seed % 6]
    coefficient, exponent = generator.randint(2, 99), generator.randint(2, 40)
    label = form % (coefficient, exponent)
    incorrect_answer = form % (coefficient + 1, exponent)
    factor = generator.choice([r"\pi", r"(\sqrt{3}+1)", r"\cdot 2", "t"])
    candidates = generator.sample([label, incorrect_answer], 2)
    perturbed = [
        form % (coefficient, exponent + generator.choice([-1, 1])),
        f"-{label}",
        f"{label} {factor}",
        generator.choice([", ", r" \text{ or } "]).join(candidates),
    ]
    assert grade_in_every_form(rf"1 \cdot {label}", label) == {1}
    assert [grade_in_every_form(answer, label) for answer in perturbed] == [{0}] * len(perturbed)


@pytest.mark.parametrize("filler", ["9", " ", "$", "1, ", "\\boxed{", "Answer: ", "(", "\\[", "<answer>", "not "])
def test_repetitive_response_is_graded_in_linear_time(filler):
    start_time = time.process_time()
    assert grade_math("The " + filler * 20_000, 7) == get_dapo_accuracy("Answer: " + filler * 20_000, 7) == 0
    assert time.process_time() - start_time < 2


def test_unmatchable_labels_are_reported_for_the_judger_that_covers_them():
    judgers = [
        make_judger_spec("math", "math", dataSources=["math"]),
        make_judger_spec("gsm8k", "gsm8k", dataSources=["gsm8k"]),
    ]
    solution = "First add 3 and 4 to get the total, and then double the total. " * 2
    labels = {
        "math": ["5", ["4,9"], {"id": 3}, {"id": 4}, r"\frac{1}{2", solution],
        "gsm8k": ["5", "five"],
        "other": [[]],
    }
    rows = [
        make_reward_input("", answer=label, data_source=source).row for source in labels for label in labels[source]
    ]
    messages = find_unmatchable_labels(tiny_models.build_spec(judgers=judgers).judgers, rows)
    expected = [
        "judger math: no response can match the label of 2 row(s): the label is an object with none of the keys",
        "judger math: no response can match the label of 1 row(s): the label has unbalanced braces",
        "judger math: no response can match the label of 1 row(s): the label is a solution that marks no final answer",
        "judger gsm8k: no response can match the label of 1 row(s): the label has no number",
    ]
    assert [message[: len(start)] for message, start in zip(messages, expected, strict=True)] == expected
    assert messages[0].endswith("The first is row 1: {'id': 3}")
