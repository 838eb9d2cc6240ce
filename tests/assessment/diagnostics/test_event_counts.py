import numpy as np
import pytest
from lifelines import KaplanMeierFitter

from bayes_cnb import CensoredNaiveBayes, Durations, assessment


def test_saturated_fit_matches_group_kaplan_meier_with_ties_and_delayed_entry(simulate_spells):
    table = simulate_spells(3_000, 0, mean_follow_up=(8, 200))
    table["ended"] &= table["weeks"] <= 6
    table = table.assign(weeks=table["weeks"].clip(upper=7), entry=table.index % 3)
    table = table[table["weeks"] > table["entry"]]
    model = CensoredNaiveBayes(range(1, 7), prior="flat", features=["x0"], include=["x0"])
    model.fit(table, Durations("weeks", "ended", entry="entry"))
    curves = assessment.compare_curves(model, table, by="x0", times=[1, 3, 6]).table
    for level, group in [("all", table), *table.groupby("x0")]:
        expected = KaplanMeierFitter().fit(group["weeks"], group["ended"], entry=group["entry"])
        for name in ("kaplan_meier", "map", "mcccle"):
            actual = curves[name][curves["group"] == str(level)]
            np.testing.assert_allclose(actual, expected.predict([1, 3, 6]), atol=1e-5)


def test_point_curves_match_kaplan_meier_under_covariate_dependent_censoring(simulate_spells):
    table = simulate_spells(10_000, 0, hazard_ratios=(4, 1), mean_follow_up=(6, 200))
    model = CensoredNaiveBayes().fit(table, Durations("weeks", "ended"))
    row = assessment.compare_curves(model, table, times=[20]).table.iloc[0]
    assert model.predict_survival(table, [20])[20].mean() - row["kaplan_meier"] > 0.1
    assert [row["map"], row["mcccle"]] == pytest.approx([row["kaplan_meier"]] * 2, abs=0.01)
    assert row["outside"] == ""


def test_band_width_matches_beta_binomial(make_featureless_frame):
    # 200 of 400 end. A replicate's proportion has twice the binomial variance: 2 · 0.25 / 400.
    spells = {"duration": [1] * 200 + [2] * 200, "event": [1] * 200 + [0] * 200}
    model = CensoredNaiveBayes([1], prior="flat").fit(make_featureless_frame(400), **spells)
    row = assessment.compare_curves(
        model, make_featureless_frame(400), times=[1], **spells
    ).table.iloc[0]
    assert row["upper"] - row["lower"] == pytest.approx(2 * 1.96 * (0.5 / 400) ** 0.5, rel=0.15)


def test_frequency_weights_match_repeated_rows(simulate_spells):
    table = simulate_spells(2_000, 0)
    model = CensoredNaiveBayes().fit(table, Durations("weeks", "ended"))
    aggregated = table.value_counts().reset_index()
    expected = assessment.compare_curves(model, table)
    actual = assessment.compare_curves(
        model, aggregated, Durations("weeks", "ended", weight="count")
    )
    columns = ["kaplan_meier", "map", "mcccle"]
    np.testing.assert_allclose(actual.table[columns], expected.table[columns], atol=1e-6)
    np.testing.assert_allclose(actual.gaps["gap"], expected.gaps["gap"], atol=1e-9)
