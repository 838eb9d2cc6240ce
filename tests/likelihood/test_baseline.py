"""The baseline hazard and its weight table, against lifelines and hand-worked cases."""

import numpy as np
import pytest
from lifelines import KaplanMeierFitter

from bayes_cnb.likelihood.baseline import BaselineHazard
from bayes_cnb.likelihood.grid import TimeGrid
from bayes_cnb.spells.product_limit import fit_kaplan_meier
from bayes_cnb.spells.spells import Spells

FOUR_EVENTS = Spells(np.array([1.0, 2, 3, 4]), np.ones(4, bool), np.ones(4))


@pytest.fixture
def two_exit_baseline():
    """One edge at 3. Exits a, b, a at times 1 to 3, then b at 4, and censoring at 5."""
    exit = np.array([0, 1, 0, 1, 0], np.uint8)
    spells = Spells(np.arange(1.0, 6), np.arange(5) < 4, np.ones(5), None, exit)
    curve = fit_kaplan_meier(spells, 2)
    return BaselineHazard(TimeGrid(np.array([3.0]), curve.times, 5.0, ("a", "b")), curve)


def test_kaplan_meier_matches_lifelines_and_binomial_variance():
    rng = np.random.default_rng(0)
    entry = rng.integers(0, 5, 500).astype(float)
    duration, event = entry + rng.integers(1, 20, 500), rng.random(500) < 0.7
    weight, times = rng.integers(1, 4, 500).astype(float), np.arange(1.0, 20)
    expected = KaplanMeierFitter().fit(duration, event, entry=entry, weights=weight).predict(times)
    curve = fit_kaplan_meier(Spells(duration, event, weight, entry))
    np.testing.assert_allclose(curve.get_survival(times), expected)


def test_class_survival_interpolates_with_pooled_curve():
    curve = fit_kaplan_meier(FOUR_EVENTS)
    baseline = BaselineHazard(TimeGrid(np.array([3.0]), curve.times, 4.0), curve)
    # S(1) = 3/4 and S(3) = 1/4, so P(T > 1 | T ≤ 3) = (3/4 − 1/4) / (1 − 1/4).
    expected = [[1, 1], [2 / 3, 1], [0, 1], [0, 0]]
    np.testing.assert_allclose(baseline.get_class_survival([0, 1, 3, 4]), expected, atol=1e-12)


def test_class_weights_are_constant_after_tail_start(two_exit_baseline):
    weights, indices = two_exit_baseline.weights, np.arange(5)
    # Half of exit a occurs at time 1 and half at time 3; all of exit b occurs at time 2.
    survival = [[1, 1, 1], [0.5, 1, 1], [0.5, 0, 1], [0, 0, 1], [0, 0, 1]]
    incidence = [[0, 0, 0], [0.5, 0, 0], [0.5, 0, 0], [1, 0, 0], [1, 0, 0]]
    np.testing.assert_allclose(weights.get_survival_weights(indices), survival)
    np.testing.assert_allclose(weights.get_incidence_weights(indices, 0), incidence)
    np.testing.assert_allclose(weights.get_rows(indices).fractions, np.array(survival)[:, :2])


def test_tail_steps_reproduce_pooled_hazard_at_marginal_ratios(two_exit_baseline):
    steps = two_exit_baseline.weights.get_tail_steps(0, 4)
    ratios = two_exit_baseline.tail.compute_hazard_ratios(two_exit_baseline.class_probabilities)
    assert steps.indices.tolist() == [3]
    # At time 4, one of the two spells at risk takes exit b: a cumulative hazard of log 2.
    np.testing.assert_allclose(steps.increments * ratios, [[0, np.log(2)]])
