"""The power prior, with historical data that resemble or contradict the new data."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from bayes_cnb import CensoredNaiveBayes, Durations, InputError, assessment, load

RULES, TIMES = Durations("days", "ended"), np.array([60, 180])


def simulate_spells(row_count, seed, effect_scale=1.0, log_rate_shift=0.0, follow_up=700):
    """Return a table of Weibull spells, and their true survival at TIMES."""
    rng = np.random.default_rng(seed)
    trade, age = rng.integers(0, 40, row_count), rng.integers(18, 65, row_count)
    rate = np.exp(log_rate_shift + effect_scale * (0.6 * np.cos(trade**2) - (age - 40) / 30)) / 200
    event_times = rng.weibull(1.3, row_count) / rate
    censoring_times = rng.uniform(1, follow_up, row_count)
    table = pd.DataFrame({"trade": [f"trade {index}" for index in trade], "age": age})
    table["days"] = np.ceil(np.minimum(event_times, censoring_times))
    table["ended"] = event_times <= censoring_times
    return table, np.exp(-(np.outer(rate, TIMES) ** 1.3))


def compute_test_error(model, **scenario):
    """Return the mean absolute error of the predicted survival on new spells."""
    table, true_survival = simulate_spells(1_000, 99, **scenario)
    return np.abs(model.predict_survival(table, TIMES).to_numpy() - true_survival).mean()


def fit_model(table, **settings):
    return CensoredNaiveBayes(**settings).fit(table, RULES)


@pytest.fixture(scope="module")
def historical_model():
    return fit_model(simulate_spells(10_000, 0)[0])


@pytest.mark.parametrize(
    "scenario", [{}, {"log_rate_shift": -0.5}, {"follow_up": 250}, {"follow_up": 2_000}]
)
def test_power_prior_reduces_error_on_small_similar_sample(historical_model, scenario):
    table, _ = simulate_spells(300, 1, **scenario)
    error = compute_test_error(fit_model(table, prior=historical_model), **scenario)
    assert error < 0.6 * compute_test_error(fit_model(table), **scenario)


def test_large_conflicting_sample_overrides_power_prior(historical_model):
    table, _ = simulate_spells(30_000, 1, effect_scale=-1)
    error = compute_test_error(fit_model(table, prior=historical_model), effect_scale=-1)
    assert error < 1.1 * compute_test_error(fit_model(table), effect_scale=-1)


def test_rejected_historical_model_is_reported_and_fit_supports_loo(historical_model):
    table, _ = simulate_spells(300, 1, effect_scale=0)
    model = fit_model(table, prior=historical_model)
    assert "the data outweigh the earlier model" in str(model.summary())
    assert assessment.loo(model, table).n_data_points == 300


@pytest.mark.filterwarnings("ignore:.*training never saw")
def test_prior_weight_interpolates_between_default_and_historical_prior(historical_model):
    table, _ = simulate_spells(300, 2)
    errors = [
        compute_test_error(fit_model(table, prior=historical_model, prior_weight=weight))
        for weight in (0, 0.05, 1)
    ]
    assert errors == sorted(errors, reverse=True)
    assert errors[0] == pytest.approx(compute_test_error(fit_model(table)), rel=0.02)


def test_power_prior_accepts_added_and_removed_levels_and_columns(historical_model):
    table = simulate_spells(600, 3)[0].query("trade != 'trade 5'").drop(columns="age")
    table["course"] = table.index % 2
    table.loc[table["course"] == 1, "days"] *= 2
    table.loc[:40, "trade"] = "new trade"
    model = fit_model(table, prior=historical_model)
    X = pd.DataFrame({"trade": ["trade 5", "trade 3", "new trade"], "course": 0})
    survival = model.forecast(X, [180], interval=0.9)["survival_180"]
    assert survival[0] < survival[2] < survival[1]  # cos(25) > 0 > cos(9)
    assert model.effects(180).loc["course", "log_odds_ratio"].diff().iloc[1] > 0.5


@pytest.mark.parametrize("ordered", [False, True])
def test_absent_levels_keep_historical_effects(register, rules, ordered):
    register = register.assign(education=pd.Categorical(register["education"], ordered=ordered))
    historical_model = CensoredNaiveBayes().fit(register[1_000:], rules)
    training_table = register[:600].query("education == 'primary'")
    model = CensoredNaiveBayes(prior=historical_model).fit(training_table, rules)
    actual = model.predict_survival(register[600:1_000], [180])
    expected = historical_model.predict_survival(register[600:1_000], [180])
    assert (actual - expected).abs().mean(axis=None) < 0.06


def test_power_prior_transfers_exits_and_interactions(interaction_table, interaction_model):
    model = CensoredNaiveBayes(prior=interaction_model).fit(
        interaction_table[["c", "b", "a", "weeks", "way"]][:150],
        Durations("weeks", "way", exits=["job", "course"]),
    )
    assert set(model.tables_) == set(interaction_model.tables_)
    actual = model.predict_incidence(interaction_table[:50], [3, 8])
    expected = interaction_model.predict_incidence(interaction_table[:50], [3, 8])
    assert (actual - expected).abs().mean(axis=None) < 0.03
    with pytest.raises(InputError, match="same competing exits"):
        CensoredNaiveBayes(prior=interaction_model).fit(
            interaction_table[["a"]], duration=interaction_table["weeks"]
        )


def test_historical_model_is_preserved_by_clone_save_and_cli(historical_model, run_command):
    table, _ = simulate_spells(300, 4)
    model = fit_model(table, prior=historical_model, prior_weight=0.5)
    model.save("office.nc")
    historical_model.save("all.nc")
    table.to_csv("office.csv", index=False)
    output = run_command(
        "fit office.csv --duration days --event ended --prior all.nc --prior-weight 0.5 -o cli.nc"
    )
    assert "earlier model with weight 0.5" in output.out
    equivalent_models = [
        clone(model).fit(table, RULES),
        clone(load("office.nc")).fit(table, RULES),
        fit_model(table, prior=clone(FrozenEstimator(historical_model)), prior_weight=0.5),
        load("office.nc"),
        load("cli.nc"),
    ]
    expected = model.predict_proba(table)
    for equivalent_model in equivalent_models:
        np.testing.assert_allclose(equivalent_model.predict_proba(table), expected)

    def compute_skill(estimator):
        evaluation = assessment.cross_validate(estimator, table, times=[180])
        return pd.Series(evaluation.to_dict()["skill"]).iloc[0]

    assert compute_skill(model) > compute_skill(fit_model(table))


def test_fit_raises_if_historical_model_is_invalid(historical_model):
    table, _ = simulate_spells(100, 5)
    settings_by_message = {
        "must be a fitted": {"prior": CensoredNaiveBayes()},
        "no model file": {"prior": "absent.nc"},
        "from 0 to 1": {"prior": historical_model, "prior_weight": 2},
        "applies only when `prior` is a fitted model": {"prior_weight": 0.5},
    }
    for message, settings in settings_by_message.items():
        with pytest.raises(InputError, match=message):
            fit_model(table, **settings)
    with pytest.raises(InputError, match="none of those is a feature"):
        fit_model(table[["days", "ended"]], prior=historical_model)
