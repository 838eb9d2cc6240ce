import numpy as np
import pytest
from lifelines import KaplanMeierFitter

from bayes_cnb.spells.product_limit import (
    compute_product_limit,
    discretize_hazards,
    fit_censoring_curve,
    fit_kaplan_meier,
)
from bayes_cnb.spells.spells import Spells


def test_compute_product_limit_matches_hand_calculation():
    # Half leave at step 1. Of the other half, 20% take exit 0 and 40% take exit 1.
    result = compute_product_limit(np.array([[0.25, 0.25], [0.2, 0.4]]))
    np.testing.assert_allclose(result.survival, [0.5, 0.2])
    np.testing.assert_allclose(result.survival_before, [1, 0.5])
    np.testing.assert_allclose(result.increments, [[0.25, 0.25], [0.1, 0.2]])
    np.testing.assert_allclose(result.incidence, [[0.25, 0.25], [0.35, 0.45]])


@pytest.mark.parametrize("shape", [(5, 1), (2, 3, 5, 4), (2, 0, 3)])
def test_compute_product_limit_conserves_probability_over_leading_axes(shape):
    integrated_hazards = np.random.default_rng(0).exponential(0.3, shape)
    result = compute_product_limit(discretize_hazards(integrated_hazards))
    expected_survival = np.exp(-integrated_hazards.sum(axis=-1).cumsum(axis=-1))
    assert result.increments.shape == shape
    np.testing.assert_allclose(result.survival, expected_survival)
    np.testing.assert_allclose(result.incidence.sum(axis=-1), 1 - expected_survival)


def test_compute_product_limit_accepts_subset_of_exits():
    hazards = np.array([[0.25, 0.25], [0.2, 0.4]])
    result = compute_product_limit(hazards[:, 1:], total_hazards=hazards.sum(axis=1))
    np.testing.assert_allclose(result.incidence, [[0.25], [0.45]])


def test_survival_curve_matches_hand_calculation():
    # At risk: 4 at time 1 and 3 at time 2, where one spell ends and one is censored; 1 at time 3.
    events, exits = np.array([True, True, False, True]), np.array([0, 1, 0, 0], np.uint8)
    spells = Spells(np.array([1.0, 2, 2, 3]), events, np.ones(4), exit=exits)
    curve = fit_kaplan_meier(spells, exit_count=2)
    np.testing.assert_allclose(curve.get_survival([0, 1, 2, 3]), [1, 3 / 4, 1 / 2, 0])
    np.testing.assert_allclose(curve.get_survival([2], side="left"), [3 / 4])
    np.testing.assert_allclose(curve.get_incidence([0, 3]), [[0, 0], [3 / 4, 1 / 4]])
    np.testing.assert_allclose(curve.get_cumulative_hazard([2]), [1 / 4 + 1 / 3])
    # The event at time 2 precedes the censoring, so one of two spells is censored there.
    np.testing.assert_allclose(fit_censoring_curve(spells).get_survival([1, 2]), [1, 1 / 2])


def test_fit_kaplan_meier_matches_lifelines_with_weights_and_delayed_entry():
    rng, row_count = np.random.default_rng(0), 300
    entries = rng.exponential(1, row_count) * (rng.random(row_count) < 0.5)
    durations = entries + rng.exponential(2, row_count)
    events, weights = rng.random(row_count) < 0.7, rng.integers(1, 4, row_count).astype(float)
    times = [0.5, 1, 2, 5]
    expected = KaplanMeierFitter().fit(durations, events, entry=entries, weights=weights)
    curve = fit_kaplan_meier(Spells(durations, events, weights, entries))
    np.testing.assert_allclose(curve.get_survival(times), expected.predict(times))
