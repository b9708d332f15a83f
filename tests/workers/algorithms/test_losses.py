"""The per-token losses, and the other formulas of docs/algorithms.md."""

import itertools
import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grpojob.algorithms.losses import compute_importance_weights, compute_policy_loss, estimate_kl
from grpojob.observability.records import estimate_pass_at_k
from grpojob.trainer.trainer import compute_learning_rate
from grpojob_api.spec.algorithm import AlgorithmSpec
from tests.utils import tiny_models


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected_gradient"),
    [(1.25, 1, -1.25), (1.3, 1, 0), (1.3, -1, 1.3), (0.85, -1, 0.85), (0.75, -1, 0), (0.75, 1, -0.75)],
)
def test_clipping_applies_only_in_the_direction_of_the_advantage(ratio, advantage, expected_gradient):
    logprob = torch.tensor(math.log(ratio), requires_grad=True)
    loss, is_clipped = compute_policy_loss(logprob, logprob, torch.tensor(advantage), AlgorithmSpec())
    loss.backward()
    assert (logprob.grad.item(), is_clipped.item()) == (pytest.approx(expected_gradient), expected_gradient == 0)


@given(st.tuples(*[st.floats(-200, 0, width=32)] * 3))
def test_loss_and_gradient_are_finite_for_any_logprobs(values):
    logprob, old_logprob, sampler_logprob = map(torch.tensor, values)
    logprob.requires_grad_()
    kl = estimate_kl(logprob, old_logprob, logprob - old_logprob)
    policy_loss, _ = compute_policy_loss(logprob, logprob - old_logprob, torch.tensor(-1.0), AlgorithmSpec())
    loss = policy_loss * compute_importance_weights(old_logprob, sampler_logprob, AlgorithmSpec()) + kl
    loss.backward()
    assert loss.isfinite() and logprob.grad.isfinite()
    assert kl >= -1e-6


@pytest.mark.parametrize(
    ("schedule", "expected_rates"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.854, 0.5, 0.146])],
)
def test_learning_rate_warms_up_and_decays_without_reaching_zero(schedule, expected_rates):
    spec = tiny_models.build_spec(trainer={"steps": 6, "warmupSteps": 2, "schedule": schedule, "learningRate": 1.0})
    rates = [compute_learning_rate(step, spec.trainer) for step in range(1, 7)]
    assert rates == pytest.approx([0.5, 1, *expected_rates], abs=1e-3)


@given(st.lists(st.booleans(), min_size=4, max_size=8), st.integers(1, 4))
def test_pass_at_k_is_the_fraction_of_subsets_with_a_passing_sample(passed, k):
    expected = statistics.fmean(map(any, itertools.combinations(passed, k)))
    assert estimate_pass_at_k(k, sum(passed), len(passed)) == pytest.approx(expected)
