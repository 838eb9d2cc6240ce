"""The selection of interactions, risk scores and components under the smooth prior."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, load, simulate


class Scenario(NamedTuple):
    X: pd.DataFrame
    outcome: dict
    true_survival: pd.Series  # at time 1


def simulate_scenario(row_count, interaction_effect):
    """Return proportional-hazards data with strong effects and a z × kind interaction."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["x", "z"])
    X["kind"] = np.tile(list("ab"), row_count // 2)
    X["region"] = rng.choice(list("vwxyz"), row_count)
    main_effects = 0.7 * X["x"] + 0.5 * (X["region"] == "w")
    hazard = np.exp(main_effects + interaction_effect * X["z"] * (X["kind"] == "a"))
    event_times, censoring_times = rng.exponential(1 / hazard), rng.uniform(0, 4, row_count)
    outcome = {
        "duration": np.minimum(event_times, censoring_times),
        "event": event_times <= censoring_times,
    }
    return Scenario(X, outcome, np.exp(-hazard))


@pytest.fixture(scope="module")
def nonadditive_scenario():
    return simulate_scenario(10_000, 0.5)


@pytest.fixture(scope="module")
def nonadditive_model(nonadditive_scenario):
    return CensoredNaiveBayes().fit(nonadditive_scenario.X, **nonadditive_scenario.outcome)


@pytest.fixture(scope="module")
def additive_scenario():
    return simulate_scenario(30_000, 0)


@pytest.fixture(scope="module")
def additive_model(additive_scenario):
    return CensoredNaiveBayes().fit(additive_scenario.X, **additive_scenario.outcome)


def test_interaction_is_selected_and_saved(nonadditive_scenario, nonadditive_model, tmp_path):
    X, _, true_survival = nonadditive_scenario
    nonadditive_model.save(tmp_path / "model.nc")
    model = load(tmp_path / "model.nc")
    assert [interaction.name for interaction in model.fitted.design.interactions] == ["z × kind"]
    assert "z × kind" in str(model.summary())
    assert np.std(model.predict_survival(X, [1])[1] - true_survival) < 0.03
    effects = model.effects(1).loc["z × kind", "log_odds_ratio"].to_numpy().reshape(-1, 2)
    assert np.ptp(effects[:, 0]) > 1.5 > 3 * np.ptp(effects[:, 1])


def test_strong_effects_select_risk_score(additive_scenario, additive_model):
    X, _, true_survival = additive_scenario
    assert "risk score" in additive_model.tables_
    assert np.std(additive_model.predict_survival(X, [1])[1] - true_survival) < 0.015


def test_strong_effects_select_no_interaction(additive_scenario, additive_model):
    assert list(additive_model.tables_) == [*additive_scenario.X, "risk score"]


def test_product_of_tables_equals_predict_proba(nonadditive_scenario, nonadditive_model):
    X, model = nonadditive_scenario.X, nonadditive_model
    design, product = model.fitted.design, model.class_prior_
    for table, codes, first_code in zip(
        model.tables_.values(), design.encode(X), design.bounds, strict=False
    ):
        product = product * table.to_numpy().T[codes - first_code]
    np.testing.assert_allclose(product / product.sum(axis=1)[:, None], model.predict_proba(X))


@pytest.mark.usefixtures("allow_boundary_warning")
@pytest.mark.parametrize("prior", ["flat", "dirichlet"])
def test_flat_and_dirichlet_priors_add_no_derived_features(nonadditive_scenario, prior):
    X, outcome, _ = nonadditive_scenario
    assert list(CensoredNaiveBayes(prior=prior).fit(X, **outcome).tables_) == list(X)


def test_class_specific_effects_select_more_components():
    data = simulate(50_000, classes=12, floor=0.2, seed=0)
    model = CensoredNaiveBayes(data.edges).fit(data.X, duration=data.duration, event=data.event)
    assert np.abs(model.predict_proba(data.X) - data.probabilities).mean() < 0.005


def test_fit_is_invariant_to_row_order_column_order_and_level_names():
    X, outcome, _ = simulate_scenario(250_000, 0.3)
    expected = CensoredNaiveBayes().fit(X, **outcome).predict_survival(X, [0.5, 2])
    reversed_X = X.iloc[::-1, ::-1].replace({"kind": {"a": "z"}})
    reversed_outcome = {name: values[::-1] for name, values in outcome.items()}
    model = CensoredNaiveBayes().fit(reversed_X, **reversed_outcome)
    actual = model.predict_survival(reversed_X, [0.5, 2])[::-1]
    np.testing.assert_allclose(actual, expected, atol=1e-6)
