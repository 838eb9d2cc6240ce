from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, Dates, InputError, assessment, simulate_register

CUT_DATE = pd.Timestamp("2023-12-31")


def test_back_test_fit_ignores_data_after_cut_date(register, rules):
    modified = register.copy()
    starts_later = register["start"] > CUT_DATE
    ends_later = ~(register["end"] <= CUT_DATE)
    modified.loc[ends_later, ["end", "exit"]] = [pd.Timestamp("2024-12-31"), "job"]
    modified["region"] = modified["region"].astype(str).mask(starts_later, "new")
    modified.loc[starts_later, ["age", "last_wage"]] = [99, 1.0]
    original_fit, modified_fit = (
        assessment.fit_as_of(CensoredNaiveBayes(), table, CUT_DATE, rules)
        for table in (register, modified[::-1])
    )
    np.testing.assert_array_equal(original_fit.edges_, modified_fit.edges_)
    pd.testing.assert_frame_equal(
        original_fit.predict_survival(register), modified_fit.predict_survival(register), rtol=1e-12
    )

    result = assessment.back_test(CensoredNaiveBayes(), register, CUT_DATE, rules, times=[180])
    assert (result.source, len(result.spells)) == ("back-test", starts_later.sum())
    np.testing.assert_array_equal(
        result.predictions.probabilities[0].T,
        original_fit.predict_survival(register[starts_later], [180]),
    )


def test_back_test_raises_without_dates_or_if_cut_is_after_extract_date(
    model, X, register_model, register
):
    with pytest.raises(InputError, match="needs spells with dates"):
        assessment.back_test(model, X, CUT_DATE)
    with pytest.raises(InputError, match="before the extract date"):
        assessment.back_test(register_model, register, "2025-01-01")


@pytest.fixture(scope="module")
def all_cause_fit(register):
    """A model and its table, in which every end is an event, so outcomes can be counted."""
    table = register.drop(columns="exit")
    return CensoredNaiveBayes().fit(table, Dates("start", "end", "2024-12-31", id="person")), table


def test_back_test_ahead_baselines_match_direct_counts(all_cause_fit):
    model, table = all_cause_fit
    result = assessment.back_test(model, table, CUT_DATE, times=[180], ahead=True)
    cut_model = assessment.fit_as_of(model, table, CUT_DATE)
    forecasts = cut_model.forecast(table, [180], as_of=CUT_DATE, ahead=True)
    stock = forecasts.dropna(subset="elapsed")
    np.testing.assert_allclose(result.predictions.probabilities[0, 0], stock["survival_ahead_180"])

    survived = ~(table["end"][stock.index] <= CUT_DATE + np.timedelta64(180, "D"))
    baselines = result.baselines([0.2]).set_index("rule")
    for rule, priority in (("model", "survival_ahead_180"), ("longest wait", "elapsed")):
        selected = assessment.risk_bands(stock[priority] / 1_000, shares=[0.2]) == 1
        assert baselines["long_term"][rule] == pytest.approx(survived[selected].mean())
        assert baselines["reached"][rule] == pytest.approx(selected[survived].mean())
    assert baselines["long_term"]["chance"] == pytest.approx(survived.mean())
    assert baselines["reached"]["chance"] == pytest.approx(0.2)
    np.testing.assert_allclose(
        baselines["model_gain"],
        baselines["long_term"]["model"] - baselines["long_term"],
        atol=1e-12,
    )


def test_back_test_allows_horizon_up_to_extract_date(all_cause_fit):
    model, table = all_cause_fit
    result = assessment.back_test(model, table, CUT_DATE, times=[366], ahead=True)
    assert result.overall()["observed"][0] == pytest.approx(result.frame["end"].isna().mean())
    with pytest.raises(InputError, match="cannot evaluate the horizon 367"):
        assessment.back_test(model, table, CUT_DATE, times=[367], ahead=True)


@pytest.mark.parametrize("ahead", [False, True])
def test_rolling_back_test_fits_and_selects_per_date(all_cause_fit, ahead):
    model, table = all_cause_fit
    dates = ["2023-06-30", "2023-12-31"]
    rolling = assessment.back_test(model, table, dates[::-1], times=[90], ahead=ahead)
    last = assessment.back_test(model, table, dates[1], times=[90], ahead=ahead)
    by_date = rolling.by_date()
    assert by_date["date"].tolist() == dates
    assert by_date["brier"][1] == pytest.approx(last.to_dict()["brier"]["90"])
    assert by_date["rows"].sum() == len(rolling.spells)
    assert rolling.frame.index.is_unique != ahead
    assert rolling.capacity([0.2])["selected"][0] == pytest.approx(0.2, abs=0.005)


@pytest.mark.parametrize("ahead", [False, True])
def test_back_test_merges_episodes_into_spells(register, rules, ahead):
    split_date = register["start"] + np.timedelta64(40, "D")
    is_split = register["end"].fillna(pd.Timestamp(rules.extract_date)) > split_date
    first_episodes = register[is_split].assign(end=split_date, exit="change", step="first")
    start = split_date.where(is_split, register["start"])
    last_episodes = register.assign(start=start, step=is_split.map(str))
    episodes = pd.concat(
        [last_episodes.astype({"exit": object}), first_episodes], ignore_index=True
    )
    model, options = CensoredNaiveBayes(features=["age"]), {"times": [90], "ahead": ahead}
    expected = assessment.back_test(model, register, CUT_DATE, rules, **options).overall()
    actual = assessment.back_test(
        model, episodes, CUT_DATE, replace(rules, continue_codes=["change"]), **options
    ).overall()
    pd.testing.assert_frame_equal(actual[["rows", "observed"]], expected[["rows", "observed"]])


@pytest.mark.parametrize("slump", [1 / 3, 0])
def test_choose_half_life_reduces_bias_under_shift_without_raising_brier(rules, slump):
    table, model = simulate_register(40_000, seed=0, slump=slump), CensoredNaiveBayes()
    earlier_rules, options = (
        replace(rules, extract_date="2024-09-30"),
        {"times": [90], "ahead": True},
    )
    candidates = assessment.choose_half_life(
        model, table, "2024-06-30", earlier_rules, half_lives=[90, 365], **options
    )
    [chosen_half_life] = candidates.loc[candidates["chosen"], "half_life"]
    unweighted, weighted = (
        assessment.back_test(
            model, table, "2024-09-30", replace(rules, half_life=half_life), **options
        )
        .overall()
        .iloc[0]
        for half_life in (None, None if np.isnan(chosen_half_life) else chosen_half_life)
    )
    if slump:
        assert abs(weighted["calibration_gap"]) < abs(unweighted["calibration_gap"]) / 2
    assert weighted["brier"] < unweighted["brier"] * 1.002
