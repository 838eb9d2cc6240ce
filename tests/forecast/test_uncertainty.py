"""Intervals: over the whole follow-up, with repeated spells, weights and left truncation."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, Durations, InputError, simulate_register

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
PRIORS = ["smooth", "dirichlet", "flat"]
pytestmark = pytest.mark.usefixtures("allow_boundary_warning")


def compute_widths(model, X, times, **options):
    bounds = model.predict_interval(X, times, **options)
    return (bounds["upper"] - bounds["lower"]).to_numpy()


def test_intervals_cover_under_misspecification(monkeypatch):
    """Run the coverage benchmark on five scenarios."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    truth = runpy.run_path(str(BENCHMARKS / "truth.py"))
    names = ["proportional", "interacting", "repeated", "surveyed", "dependent_censoring"]
    scores = truth["score_learner"](truth["fit_default"], names, {20_000: 2})
    coverage = scores.xs("cover", axis=1, level=1)
    assert 86 < coverage.mean(axis=None) < 95
    assert coverage.min(axis=None) > 75
    assert scores["entrants", "error"].mean() < 1.9
    assert scores["running", "error"].mean() < 3.5


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize(("time", "elapsed"), [(1, None), (9, 8), (27, 18), (27, 25)])
def test_survival_varies_and_has_uncertainty_at_every_time(X, outcome, prior, time, elapsed):
    model = CensoredNaiveBayes([3, 7, 13], prior=prior).fit(X, **outcome)
    survival = model.predict_survival(X, [time], elapsed=elapsed)[time]
    assert survival.max() > 1.01 * survival.min()
    assert (
        np.median(
            compute_widths(model, X, [time], elapsed=elapsed) / (1 - survival.to_numpy()[:, None])
        )
        > 0.2
    )


@pytest.mark.parametrize("prior", PRIORS)
def test_featureless_interval_matches_greenwood(make_featureless_frame, prior):
    rng = np.random.default_rng(0)
    duration, times = rng.exponential(size=2_000), np.array([0.05, 0.3, 1.3, 3])
    model = CensoredNaiveBayes([1, 2], prior=prior).fit(
        make_featureless_frame(2_000), duration=duration
    )
    survival = (duration[:, None] > times).mean(axis=0)
    expected = 2 * 1.645 * np.sqrt(survival * (1 - survival) / 2_000)
    np.testing.assert_allclose(
        compute_widths(model, make_featureless_frame(1), times)[0], expected, rtol=0.25
    )


def test_tail_survival_is_calibrated_by_tertile(rules):
    register = simulate_register(60_000, seed=0)
    model, spells = CensoredNaiveBayes().fit(register, rules), rules.read(register).spells
    is_long = spells.duration > 600
    survival = model.predict_survival(register[is_long], [780], elapsed=600)[780].to_numpy()
    has_event = (spells.event & (spells.duration <= 780))[is_long]
    exposure = np.minimum(spells.duration[is_long], 780) - 600
    for tertile in np.array_split(np.argsort(survival), 3):
        observed = np.exp(-180 * has_event[tertile].sum() / exposure[tertile].sum())
        assert survival[tertile].mean() == pytest.approx(observed, abs=0.05)


@pytest.mark.parametrize("elapsed", [None, 200])
def test_delta_method_matches_draws_within_one_point(rules, elapsed):
    register = simulate_register(20_000, seed=0)
    model, people, times = CensoredNaiveBayes().fit(register, rules), register[:100], [250, 365]
    draws = model.survival_draws(people, times, elapsed=elapsed).to_numpy()[0]
    draw_quantiles = np.hstack(np.quantile(draws, [0.05, 0.95], axis=0))
    np.testing.assert_allclose(
        model.predict_interval(people, times, elapsed=elapsed), draw_quantiles, atol=0.01
    )
    exceedance = model.predict_above(people, 365, 0.4, elapsed=elapsed)
    np.testing.assert_allclose(exceedance, (draws[..., 1] >= 0.4).mean(axis=0), atol=0.1)


@pytest.mark.parametrize("prior", PRIORS)
def test_duplicated_spells_of_a_person_do_not_narrow_intervals(X, outcome, prior):
    table = X[["ui"]].assign(**outcome, person=range(len(X)))
    original, duplicated = (
        CensoredNaiveBayes([3, 9], prior=prior).fit(
            pd.concat([table] * copies), Durations("duration", "event", id="person")
        )
        for copies in (1, 5)
    )
    assert np.median(
        compute_widths(duplicated, X, [3, 9]) / compute_widths(original, X, [3, 9])
    ) == pytest.approx(1, abs=0.15)


def test_only_frequency_weights_narrow_intervals(X, outcome):
    X = X[["ui"]]
    model = CensoredNaiveBayes().fit(X, **outcome)

    def compute_width_ratio(weight, **options):
        weighted_model = CensoredNaiveBayes(model.edges_).fit(
            X, **outcome, sample_weight=np.full(len(X), weight), **options
        )
        return np.median(compute_widths(weighted_model, X, [6]) / compute_widths(model, X, [6]))

    assert compute_width_ratio(250.5) == pytest.approx(1, abs=0.15)
    assert compute_width_ratio(250, sampling_weights=True) == pytest.approx(
        compute_width_ratio(0.001)
    )
    assert compute_width_ratio(4) < 0.7


@pytest.mark.parametrize("prior", PRIORS)
def test_single_early_entry_does_not_dominate_fit(make_featureless_frame, prior):
    rng = np.random.default_rng(0)
    entry = rng.integers(4, 300, 13_000)
    duration = entry + np.ceil(rng.exponential(300, len(entry)))
    model = CensoredNaiveBayes(prior=prior).fit(
        make_featureless_frame(13_001), duration=[3, *duration], entry=[0, *entry]
    )
    assert model.predict_survival(make_featureless_frame(1), [180]).iloc[0, 0] == pytest.approx(
        np.exp(-0.6), abs=0.04
    )


@pytest.mark.parametrize("prior", PRIORS)
def test_predict_survival_raises_if_elapsed_below_min_entry(make_featureless_frame, prior):
    duration = 0.5 + np.random.default_rng(0).exponential(size=3_000)
    model = CensoredNaiveBayes(prior=prior).fit(
        make_featureless_frame(3_000), duration=duration, entry=np.full(3_000, 0.5)
    )
    for time in (0.4, 1):
        with pytest.raises(InputError, match=r"left-truncated before 0\.5.*elapsed"):
            model.predict_survival(make_featureless_frame(1), [time])
    later = model.predict_survival(make_featureless_frame(1), [1.5], elapsed=0.5).iloc[0, 0]
    assert later == pytest.approx(np.exp(-1), abs=0.03)


def test_group_with_short_follow_up_has_wide_later_interval():
    rng, short_follow_up = np.random.default_rng(0), np.arange(20_000) % 2
    event_times = rng.exponential(1 / (1 + short_follow_up / 2))
    censoring_times = np.where(short_follow_up, 0.6, 4)
    X = pd.DataFrame({"short_follow_up": short_follow_up})
    model = CensoredNaiveBayes().fit(
        X, duration=np.minimum(event_times, censoring_times), event=event_times <= censoring_times
    )
    (_, lower), (_, upper) = (
        model.predict_interval(X[:2], [3])[bound][3] for bound in ("lower", "upper")
    )
    assert lower < np.exp(-4.5) < upper
    assert upper > 2 * lower
