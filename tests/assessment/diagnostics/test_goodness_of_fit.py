from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, Durations, InputError, assessment

RULES = Durations("weeks", "ended", unit="weeks")


def fit_model(table, rules=RULES, **settings):
    features = [name for name in table if name.startswith("x")]
    return CensoredNaiveBayes(features=features, include=features, **settings).fit(table, rules)


@pytest.mark.parametrize("design", ["censoring", "entry", "weights", "ids"])
def test_correct_model_is_rarely_flagged_on_training_or_new_rows(simulate_spells, design):
    def simulate(seed):
        table = simulate_spells(
            1_500, seed, mean_follow_up=(8, 200) if design == "censoring" else (60, 60)
        )
        rng = np.random.default_rng([seed, 1])
        if design == "entry":
            table["entry"] = rng.integers(0, 12, len(table))
            return table[table["weeks"] > table["entry"]]
        if design == "weights":
            return table.assign(weight=rng.lognormal(5, 1, len(table)))
        return pd.concat([table.assign(id=table.index)] * 4) if design == "ids" else table

    column = {"entry": "entry", "weights": "weight", "ids": "id"}.get(design)
    rules = replace(RULES, trust_spells=True, **{column: column} if column else {})
    flagged_count = 0
    for seed in range(3):
        training = simulate(seed)
        model = fit_model(training, rules)
        flagged_count += sum(
            assessment.compare_curves(model, table).misfit
            for table in (training, simulate(seed + 9))
        )
    assert flagged_count <= 1  # at 5%, two or more of six has a probability of 3%


def test_strong_proportional_hazards_flag_dirichlet_but_not_default_prior(simulate_spells):
    table = simulate_spells(20_000, 0, hazard_ratios=(2.7, 0.45, 2.0, 1.6))
    assert assessment.compare_curves(fit_model(table, prior="dirichlet"), table).misfit is True
    assert assessment.compare_curves(fit_model(table), table).misfit is False


def test_verdict_reports_omitted_interaction_and_its_size(simulate_spells):
    table = simulate_spells(6_000, 0, hazard_ratios=(1, 1, 1.5, 1), interaction=3.0)
    comparison = assessment.compare_curves(fit_model(table, prior="dirichlet"), table)
    worst = comparison.gaps.query("kind == 'pair'").iloc[0]
    assert worst["look"] == "x0 × x1"
    assert worst["misfit"]
    assert f"x0 × x1 is {worst['group']}" in comparison.verdict
    assert f"{abs(100 * worst['gap']):.1f} points" in comparison.verdict


def test_late_misfit_is_detected(simulate_spells):
    model, held_out = fit_model(simulate_spells(8_000, 0)), simulate_spells(8_000, 1)
    held_out.loc[held_out["weeks"] > 45, "ended"] = False
    worst = assessment.compare_curves(model, held_out).gaps.iloc[0]
    assert worst["misfit"]
    assert worst["since"] > 20
    assert worst["gap"] > 0.2


def test_significant_gap_below_tolerance_is_not_misfit(make_featureless_frame):
    def make_outcome(event_count):
        weight = [event_count, 1_000_000 - event_count]
        return {"duration": [1, 2], "event": [1, 0], "sample_weight": weight}

    model = CensoredNaiveBayes([1], prior="flat").fit(
        make_featureless_frame(2), **make_outcome(500_000)
    )
    comparison = assessment.compare_curves(
        model, make_featureless_frame(2), **make_outcome(510_000)
    )
    assert not comparison.misfit
    assert "too small to matter" in comparison.verdict
    assert (
        "49.0% still run at 1, and the model says 50.0% (1.0 points too high)" in comparison.verdict
    )
    assert assessment.compare_curves(
        model, make_featureless_frame(2), tolerance=0.005, **make_outcome(510_000)
    ).misfit
    assert assessment.compare_curves(
        model, make_featureless_frame(2), **make_outcome(530_000)
    ).misfit
    with pytest.raises(InputError, match="Write 2% as"):
        assessment.compare_curves(
            model, make_featureless_frame(2), tolerance=2, **make_outcome(510_000)
        )


def test_wrong_exit_mix_is_detected_although_survival_is_correct(simulate_spells):
    def simulate(seed, job_fraction):
        table = simulate_spells(3_000, seed)
        exit = np.where(
            np.random.default_rng([seed, 1]).random(len(table)) < job_fraction, "job", "course"
        )
        return table.assign(ended=np.where(table["ended"], exit, "open"))

    rules = replace(RULES, exits=["job", "course"], censor_codes=["open"])
    model = fit_model(simulate(0, 0.7), rules)
    assert not assessment.compare_curves(model, simulate(1, 0.7)).misfit
    comparison = assessment.compare_curves(model, simulate(1, 0.55))
    assert set(comparison.gaps.query("misfit")["state"]) <= {"job", "course"}
    assert "have left for" in comparison.verdict
    for incidence_column, survival_column in (("aalen_johansen", "kaplan_meier"), ("map", "map")):
        total_incidence = comparison.exits.groupby("time")[incidence_column].sum().to_numpy()
        np.testing.assert_allclose(
            total_incidence + comparison.table[survival_column], 1, atol=1e-9
        )


def test_compare_curves_handles_few_rows_and_unseen_levels(simulate_spells):
    table = simulate_spells(600, 0).astype({"x0": str})
    model = fit_model(table)
    assert "Too few spells" in assessment.compare_curves(model, table[:6]).verdict
    with pytest.warns(UserWarning, match="never saw"):
        comparison = assessment.compare_curves(
            model, table.assign(x0=table["x0"].mask(table.index < 9, "z"))
        )
    assert comparison.table[["mcccle", "map", "lower"]].notna().all(axis=None)
    with pytest.warns(UserWarning, match="never saw"):
        assert len(assessment.compare_curves(model, table.assign(x0="z")).table) == 3
    with pytest.raises(InputError, match="no events"):
        assessment.compare_curves(model, table.assign(ended=False))
