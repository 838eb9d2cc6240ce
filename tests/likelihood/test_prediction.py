"""Incidence against Aalen-Johansen, the tail by hand, and the Jacobian by finite differences."""

import numpy as np
import pandas as pd
import pytest
from sksurv.nonparametric import cumulative_incidence_competing_risks

from bayes_cnb import CensoredNaiveBayes, Durations, load
from bayes_cnb.forecast.batches import read_scoring_batch
from bayes_cnb.likelihood.prediction import (
    PredictionQuery,
    Predictor,
    predict_probability,
    predict_with_jacobian,
)

EXITS = np.array(["job", "moved", "training"])
pytestmark = pytest.mark.usefixtures("allow_boundary_warning")


def simulate_competing_risks(row_count, seed=0, integer_times=True):
    """Return features, the outcome, and each row's constant hazards for three exits."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"x": rng.normal(size=row_count), "kind": rng.choice([*"abc"], row_count)})
    hazards = np.exp(np.c_[0.5 * X["x"], -0.4 * X["x"], X["kind"] == "a"]) * [0.03, 0.004, 0.01]
    latent_times = rng.exponential(1 / hazards)
    censoring_times = rng.uniform(0, 80, row_count)
    event_times = latent_times.min(axis=1)
    duration = np.minimum(event_times, censoring_times)
    duration = np.ceil(duration) if integer_times else duration.round(5)
    exit = EXITS[latent_times.argmin(axis=1)].astype(object)
    exit[event_times > censoring_times] = None
    return X, {"duration": duration, "exit": exit}, hazards


def compute_aalen_johansen(duration, exit, entry, times):
    """Return the cumulative incidence, exits by times, from a direct loop over the event times."""
    survival, incidences = 1.0, [np.zeros(len(EXITS))]
    event_times = np.unique(duration[pd.notna(exit)])
    for time in event_times:
        event_counts = (exit[duration == time, None] == EXITS).sum(axis=0)
        hazards = event_counts / ((entry < time) & (duration >= time)).sum()
        incidences.append(incidences[-1] + survival * hazards)
        survival *= 1 - hazards.sum()
    return np.array(incidences)[np.searchsorted(event_times, times, "right")].T


@pytest.mark.parametrize("objective", ["conditional", "joint"])
@pytest.mark.parametrize("edges", [None, [10], [0.5, 3.3, 20, 41], [500]])
@pytest.mark.parametrize(("integer_times", "delayed"), [(True, False), (True, True), (False, True)])
def test_featureless_fit_equals_aalen_johansen(
    make_featureless_frame, edges, integer_times, delayed, objective
):
    _, outcome, _ = simulate_competing_risks(600, integer_times=integer_times)
    entry = np.floor(outcome["duration"] * np.tile([0, 0.6], 300)) * delayed
    model = CensoredNaiveBayes(edges, prior="flat", objective=objective)
    model.fit(make_featureless_frame(600), **outcome, entry=entry)
    times = np.linspace(0, outcome["duration"].max(), 57)
    actual = model.predict_incidence(make_featureless_frame(1), times).to_numpy().reshape(3, -1)
    expected = compute_aalen_johansen(**outcome, entry=entry, times=times)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_reference_aalen_johansen_matches_scikit_survival():
    _, outcome, _ = simulate_competing_risks(300)
    exit_codes = (outcome["exit"][:, None] == EXITS) @ [1, 2, 3]
    times, expected = cumulative_incidence_competing_risks(exit_codes, outcome["duration"])
    actual = compute_aalen_johansen(**outcome, entry=0, times=times)
    np.testing.assert_allclose(actual, expected[1:])


@pytest.mark.parametrize("prior", ["smooth", "flat", "dirichlet"])
def test_single_named_exit_matches_fit_without_exits(X, outcome, prior):
    expected = CensoredNaiveBayes(prior=prior).fit(X, **outcome).predict_survival(X, [3, 25])
    exit = np.where(outcome["event"], "job", None)
    model = CensoredNaiveBayes(prior=prior).fit(X, duration=outcome["duration"], exit=exit)
    np.testing.assert_allclose(1 - model.predict_incidence(X, [3, 25]), expected, atol=1e-6)


@pytest.mark.parametrize(
    "settings", [{}, {"prior": "flat", "edges": [5, 30]}, {"prior": "dirichlet"}]
)
def test_incidence_is_monotone_and_sums_to_one_with_survival(settings, tmp_path):
    X, outcome, _ = simulate_competing_risks(3_000)
    CensoredNaiveBayes(**settings).fit(X, **outcome).save(tmp_path / "model.nc")
    model, times = load(tmp_path / "model.nc"), np.arange(80)
    assert model.exits_ == [*EXITS]
    for elapsed in [None, 7.5, 55]:
        incidence = model.predict_incidence(X[:50], times, elapsed).to_numpy().reshape(50, 3, -1)
        survival = model.predict_survival(X[:50], times, elapsed=elapsed)
        assert (np.diff(incidence) >= -1e-12).all()
        np.testing.assert_allclose(incidence.sum(axis=1) + survival, 1)


@pytest.fixture(scope="module")
def incidence_coverage():
    coverages, times = [], np.array([5, 20, 60])
    for seed in range(6):
        X, outcome, hazards = simulate_competing_risks(5_000, seed)
        model = CensoredNaiveBayes().fit(X, **outcome)
        total_hazards = hazards.sum(axis=1, keepdims=True)
        event_probabilities = -np.expm1(-total_hazards * times)
        for exit, exit_hazards in zip(EXITS, hazards.T, strict=True):
            truth = (exit_hazards[:, None] / total_hazards * event_probabilities)[:300]
            interval = model.predict_interval(X[:300], times, exit=exit)
            is_covered = (interval["lower"] <= truth) & (truth <= interval["upper"])
            coverages.append(is_covered.mean(axis=None))
    return np.mean(coverages)


def test_intervals_cover_true_incidence(incidence_coverage):
    assert incidence_coverage > 0.85


@pytest.mark.xfail(strict=True, reason="where the form is exactly right, 90% intervals cover 99%")
def test_intervals_of_incidence_are_not_too_wide(incidence_coverage):
    assert incidence_coverage < 0.97


@pytest.mark.parametrize("prior", ["smooth", "flat", "dirichlet"])
def test_fit_converges_with_rare_and_unobserved_exits(prior):
    X, outcome, _ = simulate_competing_risks(2_000)
    outcome["exit"][np.flatnonzero(outcome["exit"] == "moved")[2:]] = None
    table = X.assign(**outcome).fillna({"exit": "running"})
    rules = Durations("duration", "exit", exits=[*EXITS, "died"], censor_codes=["running"])
    model = CensoredNaiveBayes(prior=prior).fit(table, rules)
    incidence = model.predict_incidence(X, [60])
    assert model.converged_
    assert incidence["died"].mean(axis=None) < 0.002 < incidence["training"].mean(axis=None)
    assert np.isfinite(model.predict_interval(X, [60], exit="moved")).all(axis=None)


def test_tail_preserves_hazard_ratio_of_reference_interval():
    # By the edge, 1/2 of a and 3/4 of b have ended: cumulative hazards of log 2 and 2 log 2.
    X = pd.DataFrame({"kind": np.repeat(["a", "b"], 4_000)})
    duration = np.repeat([1, 2, 3, 1, 2, 3], [2_000, 1_000, 1_000, 3_000, 750, 250])
    model = CensoredNaiveBayes([1], prior="flat").fit(X, duration=duration, event=duration < 3)
    survival_a, survival_b = model.predict_survival(X.iloc[[0, -1]], [2], elapsed=1)[2]
    assert survival_b == pytest.approx(survival_a**2, rel=1e-6)
    assert (2 * survival_a + survival_b) / 3 == pytest.approx(1_250 / 3_000, abs=0.025)


@pytest.fixture(scope="module")
def fitted_with_codes():
    """A fit with competing exits and a tail after time 30, and the codes of nine rows."""
    X, outcome, _ = simulate_competing_risks(3_000)
    fitted = CensoredNaiveBayes([5, 15, 30], prior="dirichlet").fit(X, **outcome).fitted
    return fitted, read_scoring_batch(fitted, X[:9]).codes


@pytest.mark.parametrize("exit", [None, 0, 2])
@pytest.mark.parametrize(("time", "elapsed"), [(12, None), (25, 12), (60, 12), (120, 50)])
def test_jacobian_matches_finite_differences(fitted_with_codes, time, elapsed, exit):
    fitted, codes = fitted_with_codes
    query = PredictionQuery(np.array([time], float), elapsed and np.full(9, float(elapsed)), exit)
    step = np.zeros(fitted.tables.shape)
    step[0] = 1e-6 * np.random.default_rng(0).normal(size=step.shape[1])
    upper, lower = (
        predict_probability(Predictor.from_logits(logits, fitted.baseline), codes, query)[0]
        for logits in (fitted.tables + step, fitted.tables - step)
    )
    # In the tail, the Jacobian of an incidence approximates the exits' hazards as proportional.
    tolerance = 5e-8 if exit is not None and time > 30 else 1e-13
    _, jacobian = predict_with_jacobian(fitted.predictors.point, codes, query)
    np.testing.assert_allclose(jacobian.logits @ step[0], (upper - lower) / 2, atol=tolerance)
