import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, InputWarning, assessment
from bayes_cnb.likelihood.tables import normalize_logits


@pytest.mark.parametrize("elapsed", [None, 4, 20])
def test_contributions_sum_to_prediction(model, X, elapsed):
    rows = X.assign(ui=X["ui"].mask(X.index == 0, "new"))
    with pytest.warns(InputWarning):
        table, survival = (
            assessment.explain(model, rows, 13, elapsed=elapsed),
            model.predict_survival(rows, [13], elapsed=elapsed)[13],
        )
    np.testing.assert_allclose(table["survival"], survival, atol=1e-12)
    np.testing.assert_allclose(table.drop(columns="survival").sum(axis=1), survival, atol=1e-12)
    assert np.ptp(table["reference"]) < 1e-12


def test_contributions_are_invariant_to_equivalent_tables(model, X):
    fitted, equivalent = model.fitted, copy.copy(model)
    tables = normalize_logits(
        fitted.tables + np.random.default_rng(0).normal(size=(len(fitted.tables), 1)),
        fitted.design.bounds,
    )
    equivalent.fitted_ = replace(fitted, estimate=replace(fitted.estimate, tables=tables))
    assert np.abs(equivalent.tables_["ui"] - model.tables_["ui"]).max(axis=None) > 0.01
    pd.testing.assert_frame_equal(
        assessment.explain(equivalent, X, 6), assessment.explain(model, X, 6), atol=1e-12
    )


def test_contributions_match_hand_calculation():
    # Half of the spells survive, at odds of 3 or 1/3 by kind; side has no effect.
    X = pd.DataFrame({"kind": list("aaaabbbb") * 2, "side": list("l" * 8 + "r" * 8)})
    model = CensoredNaiveBayes([1], prior="flat").fit(X, duration=[1, 2, 2, 2, 1, 1, 1, 2] * 2)
    np.testing.assert_allclose(
        assessment.explain(model, X.iloc[[0, -1]], 1),
        [[0.75, 0.5, 0.25, 0], [0.25, 0.5, -0.25, 0]],
        atol=1e-6,
    )


def test_drift_matches_hand_calculation(model, X):
    new_rows = X.assign(ui=np.where(X.index < 1_000, "pending", "yes"))
    table = assessment.drift(model, new_rows)
    top = table.iloc[0]
    assert (top["feature"], top["level"], top["new_levels"]) == ("ui", "no", "pending")
    assert [top["distance"], top["training"], top["now"], top["unseen"]] == pytest.approx(
        [1495 / 3343, 1495 / 3343, 0, 1000 / 3343]
    )
    assert table[["distance", "psi", "unseen"]][1:].max(axis=None) < 1e-12


@pytest.fixture(scope="module")
def derived_features_fit():
    """Return (model, X) for a model with two exits, an interaction and a risk score."""
    rng = np.random.default_rng(0)
    a, b, c = rng.integers(0, [[2], [2], [8]], (3, 8_000))
    exit_times = rng.exponential(np.exp([1.5 * (a ^ b) + 0.4 * c, 3.5 - a]))
    X = pd.DataFrame({"a": np.array(["x", "y"])[a], "b": b, "c": c, "constant": 1})
    exit = np.where(
        exit_times.min(axis=0) < 40, np.array(["job", "other"])[exit_times.argmin(axis=0)], None
    )
    model = CensoredNaiveBayes().fit(X, duration=exit_times.min(axis=0).clip(max=40), exit=exit)
    assert model.fitted.design.interactions and model.fitted.design.risk_scores
    return model, X[:200]


@pytest.mark.parametrize("target", [None, "job", "other"])
@pytest.mark.parametrize("elapsed", [None, 3, 36, 60])
def test_contributions_sum_with_derived_features_exits_and_tail(
    derived_features_fit, target, elapsed
):
    model, X = derived_features_fit
    rows = X.assign(a=X["a"].mask(X.index < 20, "new"), c=X["c"].mask(X.index % 9 == 0))
    arguments = {"elapsed": elapsed, "ahead": elapsed is not None}
    with pytest.warns(InputWarning):
        table = model.explain(rows, 10, target=target, **arguments)
        forecasts = model.forecast(rows, [10], **arguments)
    name = f"{target or 'survival'}{'_ahead' * arguments['ahead']}_10"
    total = table["reference"] + table.filter(like="reason_").sum(axis=1, skipna=False)
    np.testing.assert_allclose([table[name], total], [forecasts[name]] * 2, atol=1e-12)


def test_contributions_sum_to_zero_over_states(derived_features_fit):
    model, X = derived_features_fit
    total = sum(model.explain(X, 10, target=target).to_numpy() for target in (None, "job", "other"))
    np.testing.assert_allclose(total[:, :2], 1)
    np.testing.assert_allclose(total[:, 2:], 0, atol=0.01)


def test_sentences_match_hand_calculation():
    X = pd.DataFrame({"kind_of_job": [*"aaaa", *[None] * 4] * 2, "side": list("l" * 8 + "r" * 8)})
    model = CensoredNaiveBayes([1], prior="flat").fit(X, duration=[1, 2, 2, 2, 1, 1, 1, 2] * 2)
    table = model.explain(X.iloc[[0, -1]], 1, top=5)
    assert table["why_1"].tolist() == [
        "Kind of job “a” raises the chance by 25 points",
        "Having no kind of job on record lowers the chance by 25 points",
    ]
    assert table["why_2"].isna().all()


def test_sentences_show_row_values_in_order_of_magnitude(register, exits_model):
    table = exits_model.explain(register[:100], 180, "2024-12-31", top=7, running=True)
    for index, row in table.iterrows():
        contributions = row.filter(like="reason_").astype(float)
        rank = (contributions.abs() > abs(row["reason_age"])).sum() + 1
        if abs(points := 100 * row["reason_age"]) >= 1:
            verb = "raises" if points > 0 else "lowers"
            expected = f"Age {register['age'][index]} {verb} the chance by {abs(points):.0f} point"
            assert row[f"why_{rank}"].startswith(expected)
