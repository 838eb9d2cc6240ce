"""Interval censoring, from the outcome columns to the fitted curve."""

import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter

from bayes_cnb import (
    CensoredNaiveBayes,
    Dates,
    Durations,
    InputError,
    InputWarning,
    assessment,
    load,
)
from bayes_cnb.forecast.observed import read_observed
from bayes_cnb.likelihood import grid
from bayes_cnb.likelihood.information import CellInformation

RULES = Durations("lower", "ended", duration_upper="upper")
pytestmark = pytest.mark.usefixtures("allow_boundary_warning")


def coarsen_to_visits(times, events, gap, rng):
    """Return bounds from visits every `gap`, at a random phase for each spell."""
    phase = rng.integers(gap, size=len(times))
    upper = np.ceil((times - phase) / gap) * gap + phase
    lower = np.where(events, np.maximum(upper - gap, 0), times)
    return pd.DataFrame({"lower": lower, "upper": np.where(events, upper, np.nan), "ended": events})


@pytest.fixture(scope="module")
def visits():
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=400)
    days, follow_up = np.ceil(rng.exponential(40 + 40 * group)), rng.integers(100, 200, 400)
    table = coarsen_to_visits(np.minimum(days, follow_up), days <= follow_up, 25, rng)
    return table.assign(group=group)


def fit_featureless(edges, **outcome):
    return CensoredNaiveBayes(edges, prior="flat").fit(
        pd.DataFrame(index=range(len(outcome["duration"]))), **outcome
    )


def predict_curve(model, times):
    return model.predict_survival(pd.DataFrame(index=[0]), times).to_numpy()[0]


@pytest.mark.parametrize("edges", [[1], [2], [1, 2], [1.5, 2.5]])
def test_flat_fit_matches_hand_calculation(edges):
    # The likelihood p1² · (p1 + p2) · (p2 + p3) · p3 is largest where p2 = 0: p1³ · p3².
    model = fit_featureless(edges, duration=[0, 0, 0, 1, 2], duration_upper=[1, 1, 2, 3, 3])
    np.testing.assert_allclose(predict_curve(model, [1, 2, 3]), [0.4, 0.4, 0], atol=1e-5)


def test_flat_fit_matches_hand_calculation_with_exits():
    # a, a and b end in (0, 1], a in (1, 2], and one more a in (0, 2]: a's 4/5 is split 2 to 1.
    outcome = {"duration": [0, 0, 0, 1, 0], "duration_upper": [1, 1, 1, 2, 2], "exit": [*"aabaa"]}
    incidence = fit_featureless([1, 2], **outcome).predict_incidence(pd.DataFrame(index=[0]), [1])
    np.testing.assert_allclose(incidence[["a", "b"]], [[8 / 15, 1 / 5]], atol=1e-5)


def test_flat_fit_matches_hand_calculation_with_delayed_entry():
    # Given T > 1, the hazard in (1, 2] is estimated with the ten late entrants: h1 · h2 terms are
    # h1¹⁰ (1 − h1)¹⁰ · h2²⁰ (1 − h2)¹⁰ · (1 − (1 − h1)(1 − h2))¹⁰, maximized here on a grid.
    outcome = {
        "duration": [0, 1, 2, 0, 0],
        "duration_upper": [1, 2, np.nan, 2, 2],
        "event": [1, 1, 0, 1, 1],
        "entry": [0, 0, 1, 1, 0],
        "sample_weight": [10] * 5,
    }
    h1, h2 = np.meshgrid(*[np.linspace(0.001, 0.999, 999)] * 2)
    best = np.argmax(h1 * (1 - h1) * h2**2 * (1 - h2) * (1 - (1 - h1) * (1 - h2)))
    expected = np.cumprod([1 - h1.flat[best], 1 - h2.flat[best]])
    actual = predict_curve(fit_featureless([1], **outcome), [1, 2])
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:lifelines")
@pytest.mark.parametrize("edges", [None, [20, 51.5]])
def test_flat_fit_matches_lifelines_turnbull(visits, edges):
    table = visits[:60]
    model = CensoredNaiveBayes(edges, prior="flat", features=[]).fit(table, RULES)
    # The intervals of lifelines are closed on the left.
    lower, upper = table["lower"] + 1e-3, table["upper"].fillna(np.inf)
    expected = KaplanMeierFitter().fit_interval_censoring(lower, upper, tol=1e-9).survival_function_
    times = np.unique(table["upper"].dropna())
    expected = expected.min(axis=1).asof(times + 1e-4)
    np.testing.assert_allclose(predict_curve(model, times), expected, atol=1e-3)


@pytest.mark.parametrize("prior", ["smooth", "dirichlet", "flat"])
def test_coarsened_real_durations_give_exact_mean_curve(X, outcome, prior):
    features, times = X[["ui", "age"]], np.arange(2, 22)
    table = coarsen_to_visits(*outcome.values(), 3, np.random.default_rng(0))
    exact = CensoredNaiveBayes(prior=prior).fit(features, **outcome)
    coarse = CensoredNaiveBayes(prior=prior).fit(features.join(table), RULES)
    gaps = coarse.predict_survival(features, times) - exact.predict_survival(features, times)
    assert gaps.mean().abs().max() < 0.02


@pytest.mark.parametrize("prior", ["smooth", "dirichlet"])
def test_intervals_between_shared_visits_cover_exact_curve(prior, tmp_path):
    days = np.random.default_rng(0).weibull(1.5, 4_000) * 60
    upper, rows = np.ceil(days / 40) * 40, pd.DataFrame(index=range(len(days)))
    CensoredNaiveBayes(prior=prior).fit(rows, duration=upper - 40, duration_upper=upper).save(
        tmp_path / "model.nc"
    )
    model, times = load(tmp_path / "model.nc"), np.array([10, 20, 40, 60, 100])
    assert (model.edges_ % 40 == 0).all()
    bounds = model.forecast(rows[:1], times, interval=0.9)
    lower, upper = (bounds.filter(like=side).to_numpy()[0] for side in ("lower", "upper"))
    expected = (days > times[:, None]).mean(axis=1)
    assert ((lower < expected) & (expected < upper)).all()
    assert (upper - lower)[2] < 0.03  # at a visit, as for a binomial proportion


def test_information_matches_hessian_with_intervals(visits):
    model = CensoredNaiveBayes([15, 30, 45, 60, 90], prior="flat", features=[]).fit(visits, RULES)
    cells = read_observed(model.fitted, visits, allow_intervals=True).cells
    likelihood, logits = model.fitted.build_likelihood(cells), model.fitted.tables
    actual = CellInformation(likelihood, logits, np.eye(6)).compute_total()
    _, gradient = likelihood.evaluate_conditional(logits)
    expected = [
        gradient - likelihood.evaluate_conditional(logits + step)[1] for step in 1e-5 * np.eye(6)
    ]
    np.testing.assert_allclose(actual, np.vstack(expected) / 1e-5, atol=0.02 * actual.max())


@pytest.mark.parametrize("prior", ["smooth", "dirichlet"])
def test_missing_or_equal_upper_bounds_change_nothing(visits, prior):
    outcome = {"duration": visits["lower"] + 1, "event": visits["ended"]}
    upper = outcome["duration"].where(visits["group"] == 0)
    expected = CensoredNaiveBayes(prior=prior).fit(visits[["group"]], **outcome)
    actual = CensoredNaiveBayes(prior=prior).fit(visits[["group"]], duration_upper=upper, **outcome)
    assert actual.predict_survival(visits, [30]).equals(expected.predict_survival(visits, [30]))


def test_other_notations_give_same_spells(visits):
    table = visits.assign(
        lower=visits["lower"].replace(0, np.nan), upper=visits["upper"].fillna(np.inf)
    )
    actual = Durations("lower", duration_upper="upper").read(table).spells
    np.testing.assert_equal(vars(actual), vars(RULES.read(visits).spells))
    with pytest.warns(InputWarning, match="If those spells are censored, give `event`"):
        Durations("lower", duration_upper="upper").read(visits)


@pytest.mark.parametrize(
    ("upper", "ended", "message"),
    [
        (1, 1, "at least 'lower'"),
        (3, 0, "empty for a censored"),
        (np.inf, 1, "finite for an event"),
    ],
)
def test_read_raises_if_upper_bound_contradicts_row(upper, ended, message):
    table = pd.DataFrame({"lower": [1, 2], "upper": [2, upper], "ended": [1, ended]})
    with pytest.raises(InputError, match=f"'upper' must be {message}.*row 1"):
        RULES.read(table)


def test_last_seen_bounds_events_and_censors_other_spells():
    table = pd.DataFrame(
        {
            "start": ["2024-01-01"] * 5 + ["2023-12-01"],
            "seen": ["2024-01-11", None, "2024-01-21", "2024-01-31", None, "2023-12-21"],
            "end": ["2024-01-21", "2024-01-21", "2024-01-21", None, None, "2024-01-11"],
        }
    )
    rules = Dates("start", "end", "2024-02-10", window_start="2024-01-01", last_seen="seen")
    spells = rules.read(table).spells
    assert spells.duration.tolist() == [20, 20, 20, 30, 40, 41]
    np.testing.assert_array_equal(spells.duration_lower, [10, *[np.nan] * 4, 31])
    for day, message in [("2023-12-31", "before column 'start'"), ("2024-01-22", "after column")]:
        with pytest.raises(InputError, match=f"'seen' must not be {message}.*row 0"):
            rules.read(table[:1].assign(seen=day))


def test_files_of_durations_and_dates_match_frame(visits, run_command):
    start = pd.Timestamp("2024-01-01")
    dates = visits[["lower", "upper"]].apply(pd.to_timedelta, unit="D") + start
    dates.assign(start=start, group=visits["group"]).to_csv("dates.csv", index=False)
    visits.to_csv("durations.csv", index=False)
    run_command("fit durations.csv --duration lower --duration-upper upper --event ended -o a.nc")
    run_command(
        "fit dates.csv --start start --end upper --last-seen lower -o b.nc"
        " --extract-date 2024-07-31"
    )
    expected = CensoredNaiveBayes().fit(visits, RULES).predict_survival(visits, [30, 90])
    for path in ("a.nc", "b.nc"):
        np.testing.assert_allclose(load(path).predict_survival(visits, [30, 90]), expected)
    pd.read_csv("dates.csv").drop(columns="lower").to_csv("scoring.csv", index=False)
    run_command("predict b.nc scoring.csv --as-of 2024-01-31 --times 90 --running -o scores.csv")
    assert len(pd.read_csv("scores.csv")) == (~(visits["upper"] <= 30)).sum()
    assert "needs exact event times" in run_command("evaluate a.nc durations.csv", status=1).err


@pytest.mark.parametrize("function", ["evaluate", "compare_curves", "cross_validate"])
def test_assessment_raises_if_events_interval_censored(visits, function):
    outcome = {"duration": visits["lower"], "duration_upper": visits["upper"].to_numpy()}
    outcome["event"] = visits["ended"]
    model = CensoredNaiveBayes(prior="dirichlet").fit(visits[["group"]], **outcome)
    with pytest.raises(InputError, match="needs exact event times"):
        getattr(assessment, function)(model, visits[["group"]], **outcome)


def test_loo_scores_each_interval_whatever_the_edges(visits):
    fits = [
        CensoredNaiveBayes(edges, prior="dirichlet", features=[]).fit(visits[:100], RULES)
        for edges in ([60], [30, 60, 120])
    ]
    coarse, fine = (assessment.loo(fit, visits[:100]).elpd for fit in fits)
    assert coarse == pytest.approx(fine, abs=4)  # ArviZ calls a smaller difference negligible
    with pytest.warns(InputWarning, match="no replicates"):
        tree = assessment.inference_data(fits[0], visits[:100], groups=["posterior_predictive"])
    assert not tree["posterior_predictive"].data_vars


def test_interval_likelihood_is_difference_of_survival(visits):
    model = CensoredNaiveBayes([30, 60, 140], prior="dirichlet").fit(visits, RULES)
    table = visits.query("lower < 60 < upper")
    cells = read_observed(model.fitted, table, allow_intervals=True).cells
    actual = np.exp(model.fitted.build_likelihood(cells).evaluate_pointwise(model.fitted.tables))
    lower, upper = (
        np.diag(model.predict_survival(table, table[name])) for name in table[["lower", "upper"]]
    )
    np.testing.assert_allclose(actual, lower - upper)


def test_rounding_many_distinct_intervals_preserves_predictions(visits, monkeypatch):
    expected = CensoredNaiveBayes([30, 60, 120]).fit(visits, RULES)
    monkeypatch.setattr(grid, "_MAX_INTERVAL_WEIGHTS", 4 * 40)
    actual = CensoredNaiveBayes([30, 60, 120]).fit(visits, RULES)
    gaps = actual.predict_survival(visits, [30, 90]) - expected.predict_survival(visits, [30, 90])
    assert 0 < gaps.abs().max(axis=None) < 0.01
