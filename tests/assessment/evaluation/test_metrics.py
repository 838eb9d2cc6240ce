import numpy as np
import pytest
from lifelines import KaplanMeierFitter
from sksurv.nonparametric import cumulative_incidence_competing_risks

from bayes_cnb.assessment.evaluation.groups import Sample, Statistic
from bayes_cnb.assessment.evaluation.metrics import compute_concordance, compute_pseudo_values
from bayes_cnb.estimator.brier import FollowUp
from bayes_cnb.spells.spells import Spells


@pytest.fixture(scope="module")
def tied_spells():
    rng = np.random.default_rng(0)
    event_time, censoring_time = rng.geometric(0.15, 500), rng.integers(1, 15, 500)
    exit = rng.choice(3, 500, p=[0.6, 0.3, 0.1]) * (event_time <= censoring_time)
    return Spells(
        np.minimum(event_time, censoring_time).astype(float),
        event_time <= censoring_time,
        np.ones(500),
        exit=exit,
    )


def test_pseudo_values_match_kaplan_meier_and_greenwood(tied_spells):
    expected = KaplanMeierFitter().fit(tied_spells.duration, tied_spells.event)
    table = expected.event_table.loc[:6]
    greenwood = (
        table["observed"] / table["at_risk"] / (table["at_risk"] - table["observed"])
    ).sum()
    actual = Sample(tied_spells.weight).estimate_mean(
        compute_pseudo_values(FollowUp.from_spells(tied_spells, 6)[1], None)
    )
    assert actual.value == pytest.approx(expected.predict(6), abs=1e-12)
    assert actual.standard_error == pytest.approx(
        expected.predict(6) * np.sqrt(greenwood), abs=1e-12
    )


@pytest.mark.parametrize("exit", range(3))
def test_pseudo_values_match_aalen_johansen_and_its_interval(tied_spells, exit):
    codes = (tied_spells.exit + 1) * tied_spells.event
    times, incidence, bounds = cumulative_incidence_competing_risks(
        codes, tied_spells.duration, conf_type="log-log", var_type="Dinse"
    )
    actual = Sample(tied_spells.weight).estimate_proportion(
        compute_pseudo_values(FollowUp.from_spells(tied_spells, 6)[1], exit)
    )
    assert actual.value == pytest.approx(incidence[exit + 1, times == 6].item(), abs=1e-12)
    np.testing.assert_allclose(actual.interval, bounds[exit + 1][:, times == 6].ravel(), atol=0.004)


def test_pseudo_values_are_nan_if_group_follow_up_ends_before_horizon():
    spells = Spells(np.array([1.0, 2, 1, 5]), np.array([1, 0, 1, 0], bool), np.ones(4))
    values = compute_pseudo_values(FollowUp.from_spells(spells, 3)[1], None, np.array([0, 0, 1, 1]))
    np.testing.assert_array_equal(values, [np.nan, np.nan, 0, 1])


def test_wilson_interval_has_positive_width_at_zero_proportion():
    # 0 of 10: the upper limit is z² / (10 + z²).
    assert Statistic(0.0, 0.0, 10).interval == pytest.approx((0, 0.27753), abs=1e-5)


def test_duplicate_rows_of_a_person_leave_standard_error_unchanged():
    values = np.random.default_rng(0).random(100)
    original = Sample(np.ones(100)).estimate_mean(values)
    triplicated = Sample(np.ones(300), np.tile(np.arange(100), 3)).estimate_mean(np.tile(values, 3))
    assert triplicated[:2] == pytest.approx(original[:2])


def test_concordance_is_exact_on_a_million_rows():
    # Risks fall with the duration in tied pairs: of the N(N − 1)/2 pairs, N/2 count half.
    row_count = 1_000_000
    spells = Spells(np.arange(row_count, dtype=float), np.ones(row_count, bool), np.ones(row_count))
    concordance = compute_concordance(spells, -(spells.duration // 2), np.zeros(row_count, int))
    assert concordance.value == pytest.approx(1 - 0.5 / (row_count - 1), abs=1e-12)


def test_concordance_matches_pair_enumeration_with_entry_ties_weights_and_strata():
    rng = np.random.default_rng(0)
    entry, risk, stratum, weight = rng.integers([[0], [0], [0], [1]], 5, (4, 300))
    duration, event = entry + rng.integers(entry > 0, 6), rng.random(300) < 0.7
    spells = Spells(duration.astype(float), event, weight.astype(float), entry.astype(float))
    time = duration[:, None]  # of the earlier member of a pair
    has_entered = (entry < time) | (entry == 0)
    is_at_risk = has_entered & ((duration > time) | ((duration == time) & ~event))
    pairs = np.outer(weight * event, weight) * is_at_risk * (stratum[:, None] == stratum)
    expected = np.average((1 + np.sign(risk[:, None] - risk)) / 2, weights=pairs)
    assert compute_concordance(spells, risk.astype(float), stratum).value == pytest.approx(expected)
