import tracemalloc

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from arviz_stats.survival import generate_survival_curves
from lifelines import KaplanMeierFitter
from scipy import stats

from bayes_cnb import CensoredNaiveBayes, Durations, InputError, assessment, simulate
from bayes_cnb.assessment.diagnostics import arviz_data
from bayes_cnb.assessment.diagnostics.arviz_data import loo
from bayes_cnb.forecast.observed import read_observed


@pytest.fixture(scope="module")
def subset(X, outcome):
    return {"X": X[["ui", "age"]][:500], **{name: values[:500] for name, values in outcome.items()}}


@pytest.fixture(scope="module")
def tree(subset):
    return assessment.inference_data(CensoredNaiveBayes().fit(**subset), **subset)


def test_arviz_survival_curves_match_kaplan_meier(tree, subset):
    expected = KaplanMeierFitter().fit(subset["duration"], subset["event"])
    times, survival = az.kaplan_meier(tree, "duration")["duration"].to_numpy()
    np.testing.assert_allclose(survival, expected.predict(times))
    replicate_curves = generate_survival_curves(tree, "uncensored", num_samples=20)[
        "uncensored"
    ].to_numpy()
    for time in (2, 6, 13):
        survival_draws = [y[x <= time][-1] for x, y in zip(*replicate_curves, strict=True)]
        assert np.mean(survival_draws) == pytest.approx(expected.predict(time), abs=0.04)


def test_plot_ppc_censored_curves_end_at_the_follow_up(tree, subset):
    collection = az.plot_ppc_censored(
        tree, var_names=["uncensored"], num_samples=20, backend="matplotlib"
    )
    figure = collection.viz["figure"].item()
    plt.close(figure)
    times, survival = np.vstack([line.get_xydata() for line in figure.axes[0].lines]).T
    assert np.nanmax(times) <= subset["duration"].max()
    assert np.nanmin(survival) > 0


def test_arviz_prior_posterior_and_sensitivity_accept_the_tree(tree):
    prior_sd, posterior_sd = (
        tree[group]["effect_ui"].std(("chain", "draw")) for group in ("prior", "posterior")
    )
    assert (prior_sd > 2 * posterior_sd).all()
    az.plot_prior_posterior(tree, var_names=["effect_ui"])
    plt.close("all")
    assert np.isfinite(az.psense_summary(tree, var_names=["effect_ui"])["prior"]).all()


@pytest.mark.xfail(strict=True, reason="importance sampling finds the prior about as influential")
def test_strong_effect_is_more_sensitive_to_likelihood_than_to_prior(tree):
    table = az.psense_summary(tree, var_names=["effect_ui"])
    assert (table["likelihood"] > table["prior"]).all()


def test_laplace_ess_does_not_exceed_draw_count(tree):
    ess = az.ess(tree, var_names=["effect_age"])["effect_age"]
    assert ess.max() < 1.25 * tree["posterior"].sizes["draw"]  # allows for the error of the ESS


def test_smooth_log_prior_is_chi_squared_under_the_prior(interaction_table, interaction_model):
    fitted = interaction_model.fitted
    likelihood, prior = (
        fitted.build_likelihood(read_observed(fitted, interaction_table).cells),
        fitted.prior,
    )
    rng = np.random.default_rng(0)
    tables = np.array([prior.draw_tables(likelihood, fitted.estimate, rng) for _ in range(2_000)])
    # Under the prior, minus twice the log density is chi-squared, with the tables' rank.
    chi_squared = -2 * prior.compute_log_densities(likelihood, fitted.estimate, tables).sum(axis=1)
    rank = round(chi_squared.mean())
    parameterization = fitted.estimate.laplace.parameterization
    logit_changes = (
        parameterization.compute_logits(np.eye(parameterization.coefficient_count))
        - parameterization.origin
    )
    assert rank == np.linalg.matrix_rank(
        logit_changes.reshape(parameterization.coefficient_count, -1), rtol=1e-8
    )
    assert stats.kstest(chi_squared, stats.chi2(rank).cdf).pvalue > 0.001


def test_dirichlet_log_prior_matches_scipy_and_flat_prior_has_no_sensitivity(subset):
    def build_tree(concentration):
        model = CensoredNaiveBayes([3], prior="dirichlet", concentration=concentration).fit(
            **subset
        )
        return assessment.inference_data(model, groups=["log_prior", "log_likelihood"], **subset)

    tree = build_tree(3)
    expected = stats.dirichlet([3, 3]).logpdf(tree["posterior"]["class_prior"][0].to_numpy().T)
    assert np.ptp(expected - tree["log_prior"]["class_prior"][0].to_numpy()) < 1e-9
    assert (az.psense_summary(build_tree(1), var_names=["effect_ui"])["prior"] == 0).all()


@pytest.mark.parametrize("exits", [False, True])
def test_loo_is_insensitive_to_the_edges(make_featureless_frame, exits):
    rng = np.random.default_rng(0)
    days, follow_up, entry = rng.exponential([[100], [300], [10]], (3, 1_000))
    outcome = {
        "duration": entry + np.minimum(days, follow_up),
        "entry": entry * (np.arange(1_000) % 2),
    }
    outcome |= (
        {"exit": np.where(days < follow_up, rng.choice(["a", "b"], 1_000), None)}
        if exits
        else {"event": days < follow_up}
    )
    fits = [
        CensoredNaiveBayes(edges, prior="dirichlet").fit(make_featureless_frame(1_000), **outcome)
        for edges in ([100], [20, 40, 70, 100, 150, 220])
    ]
    coarse, fine = (
        assessment.loo(fit, make_featureless_frame(1_000), **outcome).elpd for fit in fits
    )
    assert coarse == pytest.approx(fine, abs=4)  # ArviZ calls a smaller difference negligible


def test_loo_matches_hand_calculation_with_spell_censored_at_zero(make_featureless_frame):
    # With one left out, a class with n of 40 spells has probability (n − 1 + 1) / (39 + 2).
    spells = {"duration": [1] * 30 + [2] * 10 + [0], "event": [1] * 40 + [0]}
    model = CensoredNaiveBayes([1], prior="flat", draws=2_000, chains=2, random_state=0).fit(
        make_featureless_frame(41), **spells
    )
    elpd = loo(model, make_featureless_frame(41), **spells).elpd_i
    np.testing.assert_allclose(elpd[[0, 30, 40]], np.log([30 / 41, 10 / 41, 1]), atol=0.03)


def test_loo_memory_is_far_below_draws_times_rows():
    data = simulate(100_000, levels=(2, 3, 3, 4), floor=0.3, seed=0)
    spells = {"duration": data.duration, "event": data.event}
    model = CensoredNaiveBayes(data.edges, prior="flat").fit(data.X, **spells)
    tracemalloc.start()
    result = loo(model, data.X, **spells)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 1_000 * 100_000 / 10
    # 2 · (1 + 1 + 2 + 2 + 3) parameters are identified, and each costs about 1.
    assert model.log_likelihood_ - result.elpd == pytest.approx(18, abs=2)


def test_loo_leaves_out_all_start_stop_rows_of_a_person(monkeypatch):
    # Splitting a spell in two rows leaves its likelihood, and so its elpd, unchanged.
    rng = np.random.default_rng(0)
    stop, group = rng.integers([[2], [0]], [[6], [2]], (2, 60))
    spells = pd.DataFrame({"id": range(60), "x": group, "start": 0, "stop": stop, "ended": True})
    intervals = pd.concat([spells.assign(stop=1, ended=False), spells.assign(start=1)])
    rules = Durations("stop", "ended", "start", id="id")
    model = CensoredNaiveBayes([2, 3, 4], prior="dirichlet", concentration=2, random_state=0)
    expected = loo(model.fit(spells, rules), spells)
    monkeypatch.setattr(arviz_data, "_MAX_CHUNK_ENTRIES", 25_000)
    actual = loo(model.fit(intervals, rules), intervals)
    assert actual.n_data_points == 60
    np.testing.assert_allclose(actual.elpd_i, expected.elpd_i, atol=0.02)
    tree = assessment.inference_data(model, intervals, groups=["log_likelihood"])
    assert az.loo(tree).elpd == pytest.approx(actual.elpd, abs=0.05)


def test_compare_fits_ranks_models_and_requires_same_edges_and_rows(
    sampled_model, model, X, outcome
):
    age_model = CensoredNaiveBayes([2, 6, 13]).fit(X[["age"]], **outcome)
    ranking = assessment.compare_fits({"age": age_model, "both": sampled_model}, X, **outcome)
    assert ranking.index.tolist() == ["both", "age"]
    assert abs(ranking["elpd_diff"]["age"]) > 5 * ranking["dse"]["age"]
    with pytest.raises(InputError, match="different edges"):
        assessment.compare_fits({"one": sampled_model, "other": model}, X, **outcome)
    with pytest.raises(InputError, match="exactly the rows of the fit"):
        loo(age_model, X, duration=outcome["duration"])


def test_prior_sensitivity_matches_refit_and_is_zero_for_flat_prior(X, outcome):
    def fit_model(concentration):
        return CensoredNaiveBayes([2, 6], prior="dirichlet", concentration=concentration).fit(
            X[["ui"]], **outcome
        )

    table = assessment.prior_sensitivity(fit_model(101), X, **outcome)
    np.testing.assert_allclose(
        table["stronger"], fit_model(201).effects()["log_odds_ratio"], atol=1e-3
    )
    assert (table["shift"] > 0.5).all()
    assert (assessment.prior_sensitivity(fit_model(1), X, **outcome)["shift"] == 0).all()
    smooth = CensoredNaiveBayes([2, 6]).fit(X[["ui"]], **outcome)
    assert assessment.prior_sensitivity(smooth, X, **outcome)["shift"].between(0.001, 0.5).all()
