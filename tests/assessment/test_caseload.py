"""The back-test of caseload counts, and the outlook that the report shows."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, Dates, InputError, assessment

RULES = Dates("start", "end", "2021-12-31")


def count_running(spells, day):
    return ((spells["start"] <= day) & ~(spells["end"] <= day)).sum()


def test_back_test_returns_actual_counts_and_naive_forecasts(seasonal_model, seasonal_spells):
    dates = ["2021-03-31", "2021-09-30"]
    counts = assessment.back_test_caseload(
        seasonal_model, seasonal_spells, dates, [30, 180], "skill"
    )
    assert len(counts) == 3 * 3  # the last forecast ends after the extract date
    for row in counts.itertuples():
        spells = seasonal_spells[seasonal_spells["skill"] == row.skill]
        assert row.date == row.as_of + pd.Timedelta(days=row.time)
        assert row.actual == count_running(spells, row.date)
        assert row.same_as_today == count_running(spells, row.as_of)
        assert row.same_as_last_year == count_running(spells, row.date - pd.Timedelta(days=365))
    errors = counts.attrs["errors"]
    assert errors["expected"] < errors["same_as_today"]
    assert len(assessment.plot_caseload_back_test(counts).axes) == 3


def test_back_test_forecast_is_independent_of_later_spells(seasonal_model, seasonal_spells):
    is_later = seasonal_spells["start"] > "2020-06-30"
    changed = seasonal_spells[~is_later | (seasonal_spells.index % 2 == 0)]
    first, second = (
        assessment.back_test_caseload(seasonal_model, spells, "2020-06-30", [90])
        for spells in (seasonal_spells, changed)
    )
    pd.testing.assert_frame_equal(first.loc[:, :"upper"], second.loc[:, :"upper"])
    assert second["actual"][0] < second["lower"][0]


def test_intervals_cover_under_a_business_cycle(register_benchmark):
    spells = register_benchmark["simulate_scenario"](season=0.2, cycle=0.15, seed=10, years=5)
    model = CensoredNaiveBayes([30, 90, 200, 400], features=["skill"])
    dates = list(pd.date_range("2018-12-31", "2021-09-30", freq="QE"))
    counts = assessment.back_test_caseload(model, spells, dates, [30, 90], "office", rules=RULES)
    assert 0.78 <= counts.attrs["coverage"] <= 0.97


def test_back_test_raises_if_no_count_is_known(seasonal_model, seasonal_spells):
    with pytest.raises(InputError, match="ends after the extract date"):
        assessment.back_test_caseload(seasonal_model, seasonal_spells, "2021-12-01", [90])


def test_command_back_tests_counts(run_command, register, exits_model):
    exits_model.save("model.nc")
    register.to_csv("register.csv", index=False)
    output = run_command(
        "caseload model.nc register.csv --back-test 2024-06-30 --times 92 --plot b.png"
    )
    assert pd.read_csv(io.StringIO(output.out))["actual"][0] == count_running(
        register, "2024-09-30"
    )
    assert "same as today" in output.err
    assert Path("b.png").read_bytes().startswith(b"\x89PNG")


def test_outlook_joins_history_forecast_and_track_record(seasonal_model, seasonal_spells):
    outlook = assessment.forecast_outlook(seasonal_model, seasonal_spells, months=3, refits=1)
    assert outlook.history["2020-12-31"] == count_running(seasonal_spells, "2020-12-31")
    assert list(outlook.forecast.index) == list(pd.date_range("2021-01-31", periods=3, freq="ME"))
    bounds = outlook.forecast[["lower_90", "lower_50", "expected", "upper_50", "upper_90"]]
    assert (np.diff(bounds) > 0).all()
    assert outlook.track_record["as_of"].unique().tolist() == [pd.Timestamp("2020-09-30")]
    assert len(outlook.plot().axes[0].collections) == 3


def test_report_shows_outlook_with_track_record(register, exits_model):
    page = assessment.report(exits_model, register, folds=2)
    assert f"These data had {register['end'].isna().sum():,} running spells" in page
    assert "of 12 counts" in page
