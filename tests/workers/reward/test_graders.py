"""The scores of the math, text and reward model built-ins."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification

from grpojob.errors import UserError
from grpojob.reward.builtin.math_graders import grade_dapo_math, grade_geo3k, grade_math
from grpojob.reward.builtin.text import RegexGrader, grade_exact
from grpojob.tokenization.reasoning import split_reasoning
from tests.utils import tiny_models
from tests.utils.judgers import call_handler, compute_rewards, make_judger_spec, make_reward_input


@pytest.mark.parametrize(
    ("response", "label"),
    [
        ("3*5 = 15, so the answer is **21**", 21),
        (r"\boxed{007}", "7"),
        (r"\boxed{3}. No: \boxed{4}. Checking: 4 + 5 = 9.", 4),
        (r"\boxed{\dfrac{1}{2}}", "0.5"),
        (r"\boxed{0.5}", r"So $\boxed{\frac12}$."),
        (r"\boxed{2\sqrt{2}}", r"\sqrt{8}"),
        (r"\boxed{x = 5}", "5"),
        (r"\boxed{\$1{,}200.00}", 1200),
        (r"\boxed{12 \text{ cm}}", "12"),
        (r"\boxed{45^\circ}", "45"),
        (r"\boxed{(1, 2]}", "(1,2]"),
        (r"\boxed{\{2, 1\}}", r"\{1,2\}"),
        (r"\boxed{\text{Yes}}", "yes"),
        (r"\boxed{\text{(B)}}", "B"),
        (r"\boxed{1+x^2}", "x^2+1"),
        (r"\boxed{0}", 0),
        (r"\boxed{5}", 5.0),
        (r"\boxed{0.00001}", 1e-5),
        (r"\boxed{8} and an unfinished \boxed{", 8),
        (r"The final answer is $\frac{3}{4}$. I hope it is correct, in 2 ways.", "3/4"),
        ("Answer: 18 dollars (after 2 discounts)", 18),
        ("**Answer:** \u22123", -3),
        ("The answer is:\n\n42", 42),
        ("The answer is that she has 7 apples.", 7),
        ("#### 72", "48 + 24 = 72\n#### 72"),
        ("She has 3 + 4, which makes 7.", 7),
    ],
)
def test_math_scores_one_for_a_correct_answer(response, label):
    assert grade_math(response, label) == 1


@pytest.mark.parametrize(
    ("response", "label"),
    [
        (r"\boxed{9}", 8),
        (r"\boxed{8} is wrong, so \boxed{9}", 8),
        (r"\boxed{8, 9}", 8),
        (r"\boxed{-8}", 8),
        (r"\boxed{0.0000001}", 0),
        (r"\boxed{3.14}", r"\pi"),
        (r"\boxed{(2, 1)}", "(1,2)"),
        (r"\boxed{2\pi}", 2),
        (r"\boxed{\text{evil}}", "live"),
        ("The answer is 8 or 9", 8),
        ("The answer is 9 or 8", 8),
        ("The answer is 8 million", 8),
        ("The answer is not 8", 8),
        ("3*5 = 15, so the answer is **21**", 15),
        ("", 0),
    ],
)
def test_math_scores_zero_for_an_incorrect_answer(response, label):
    assert grade_math(response, label) == 0


@given(
    st.integers(-(10**15), 10**15),
    st.sampled_from([r"\boxed{{{}}}", "Answer: {:,}.", "The answer is ${}$", "#### {}.0"]),
)
def test_integer_matches_itself_and_not_its_successor(integer, template):
    assert (grade_math(template.format(integer), integer), grade_math(template.format(integer), integer + 1)) == (1, 0)


def test_empty_label_raises():
    with pytest.raises(ValueError, match="empty"):
        grade_math(r"\boxed{}", " ")


@pytest.mark.parametrize(
    ("response", "token_count", "expected"),
    [
        ("Answer: 3\nAnswer: $34$\nThanks for 1 question.", 80, 1),
        (r"**Answer:** \boxed{34}", 90, 0.5),
        ("Answer: 34", 100, 0),
        ("Answer: 34\nAnswer: 3", 10, -1),
        ("34", 500, -2),
    ],
)
def test_dapo_math_grades_the_last_answer_line_and_penalizes_length(response, token_count, expected):
    assert grade_dapo_math(response, "34", token_count, 100)["score"] == pytest.approx(expected)


def test_dapo_math_penalty_uses_the_completion_token_count():
    assert compute_rewards(
        [make_judger_spec("dapo_math")], [make_reward_input("Answer: 1", completion_ids=range(95), answer=1)]
    ) == [0.25]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (r"<think>Hm.</think> \boxed{48}", 1),
        (r"Hm.</think> \boxed{48}", 1),
        (r"\boxed{48}", 0.9),
        (r"<think></think>\boxed{4}", 0.1),
        ("48", 0),
        (r"<think>Hm.</think> \boxed{4} or \boxed{48}", 0.1),
    ],
)
def test_geo3k_weighs_accuracy_and_format(response, expected):
    assert grade_geo3k(split_reasoning(response)[1], "48", response)["score"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        (" **Paris**.\n", "paris", 1),
        ("Paris", ["Lutetia", "Paris"], 1),
        ("5", 5.0, 1),
        ("7", "007", 0),
        ("Not Paris", "Paris", 0),
        ("-5", 5, 0),
        ("1,000", 1000, 1),
        ("1000", "1,000", 1),
        ("5", "5.0", 1),
        ("1,00", 100, 0),
        ("3.1", "3.10", 0),
        ("3.14", 3.140000104904175, 1),
        ("Lutetia", '["Paris", "Lutetia"]', 1),
        ('["a", "b"]', '["a", "b"]', 1),
        ("Paris", {"target": ["Lutetia", "Paris"]}, 1),
        ("Paris or Lyon", ["Paris"], 0),
    ],
)
def test_exact_ignores_only_formatting(response, label, expected):
    assert grade_exact(response, label) == expected


def test_regex_matches_a_format_or_extracts_an_answer():
    assert [RegexGrader(r"<a>.+</a>")(text) for text in ("so <a>1</a>", "1")] == [1, 0]
    assert [RegexGrader(r"<a>(.*?)</a>", True)("<a>1</a><a>2</a>", label) for label in (2, 1)] == [1, 0]


@pytest.mark.parametrize("response", ["<a>1</a> or <a>2</a>", "<a>1</a>, <a>2</a>", "<a>0</a>\n<a>1</a>\n<a>2</a>"])
def test_regex_scores_zero_for_listed_guesses(response):
    assert RegexGrader(r"<a>(.*?)</a>", True)(response, 2) == 0


@pytest.mark.parametrize("template", [{}, {"chat_template": None}], ids=["chat", "pair"])
def test_reward_model_batch_scores_match_unbatched_scores(tmp_path, template):
    tokenizer = tiny_models.build_tokenizer(**template)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForSequenceClassification.from_config(tiny_models.build_model(num_labels=1).config).eval()
    for component in (model, tokenizer):
        component.save_pretrained(tmp_path)
    group = [make_reward_input("Short."), make_reward_input("A much longer response than that.")]
    if template:
        inputs = [tokenizer("Question?", item.episode.response, return_tensors="pt") for item in group]
    else:
        inputs = [tokenizer.apply_chat_template(item.episode.messages, return_tensors="pt") for item in group]
    expected = [model(**item).logits.item() for item in inputs]
    if template:
        scores = [judgement.score for judgement in call_handler("reward_model", group, model=str(tmp_path))]
    else:  # this variant also runs the model in a judger's child process
        scores = compute_rewards([make_judger_spec("reward_model", options={"model": str(tmp_path)})], group)
    assert scores == pytest.approx(expected, abs=1e-5)


def test_reward_model_without_a_trained_head_is_rejected(tiny_llama):
    with pytest.raises(UserError, match="not a trained reward model"):
        call_handler("reward_model", [], model=str(tiny_llama))
