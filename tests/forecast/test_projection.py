"""Caseloads and individual forecasts in calendar time: coverage, the planning table, scenarios."""

import io

import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, Dates, InputError, assessment

AS_OF = "2020-12-31"
MONTH_ENDS = pd.date_range("2021-01-31", periods=6, freq="ME")


def count_running(spells, day):
    return ((spells["start"] <= day) & ~(spells["end"] <= day)).sum()


def select_state(counts, state="running"):
    return counts[counts["state"] == state].reset_index(drop=True)


def censor_spells(spells, day):
    spells = spells[spells["start"] <= day]
    return spells.assign(end=spells["end"].where(spells["end"] <= day))


@pytest.fixture(scope="module")
def extract(seasonal_spells):
    return censor_spells(seasonal_spells, AS_OF)


def test_caseload_matches_seasonal_counts(seasonal_model, seasonal_spells, extract):
    counts = select_state(seasonal_model.caseload(extract, MONTH_ENDS, AS_OF, entrants="forecast"))
    actual = np.array([count_running(seasonal_spells, day) for day in MONTH_ENDS])
    assert list(counts["time"]) == list(MONTH_ENDS)
    assert np.ptp(actual) > 0.2 * actual.mean()
    np.testing.assert_allclose(counts["expected"], actual, rtol=0.04)
    assert ((counts["upper"] - counts["lower"]) < 0.2 * actual).all()


def test_last_year_uses_past_inflow_and_its_interval_covers_the_forecast(seasonal_model, extract):
    last_year, forecast = (
        seasonal_model.caseload(extract, [59], AS_OF, entrants=entrants, cumulative=False).iloc[1]
        for entrants in ("last-year", "forecast")
    )
    entry_count = (extract["start"] > "2020-01-01").sum()
    assert last_year["expected"] == pytest.approx(entry_count * 59 / 365)
    assert last_year["lower"] <= last_year["expected"] < forecast["lower"]
    assert last_year["upper"] == pytest.approx(forecast["upper"], rel=0.01)


def test_later_table_extends_the_series(register_benchmark):
    ratios = np.where(np.arange(1_461) < 1_096, 1, 0.6)  # exits slow down from 2020
    spells = register_benchmark["simulate_spells"](np.full(1_461, 15), ratios)
    model = CensoredNaiveBayes(features=["skill"]).fit(spells, Dates("start", "end", "2019-12-31"))
    table = censor_spells(spells, "2020-06-30")
    actual = (spells["end"].between("2020-07-01", "2020-08-29") & (spells.index < len(table))).sum()
    ended = model.caseload(table, [60], "2020-06-30").iloc[1]
    assert ended["expected"] == pytest.approx(actual, rel=0.15)
    survival = model.forecast(table, [60], "2020-06-30", ahead=True)["survival_ahead_60"]
    assert (1 - survival).sum() == pytest.approx(ended["expected"], rel=1e-6)


def test_individual_forecasts_use_the_effects_of_the_caseload(seasonal_model, extract):
    forecasts = seasonal_model.forecast(
        extract, [120], AS_OF, ahead=True, interval=0.9, thresholds=[0.4], running=True
    )
    survival, lower, upper = (
        forecasts[f"survival_ahead_120{end}"] for end in ("", "_lower", "_upper")
    )
    expected = seasonal_model.caseload(extract, [120], AS_OF)["expected"][0]
    assert survival.sum() == pytest.approx(expected, rel=1e-6)
    assert ((lower < survival) & (survival < upper)).all()
    assert ((forecasts["chance_above_cut_1"] > 0.5) == (survival > 0.4)).all()
    running = extract.loc[forecasts.index, ["skill"]]
    average = seasonal_model.forecast(running, [120], elapsed=forecasts["elapsed"], ahead=True)
    assert (survival < average["survival_ahead_120"] - 0.03).all()  # exits are faster in spring

    reasons = seasonal_model.explain(extract, 120, AS_OF, ahead=True, running=True)
    np.testing.assert_allclose(reasons["survival_ahead_120"], survival)
    np.testing.assert_allclose(reasons["reference"] + reasons["reason_skill"], survival, atol=1e-8)
    page = assessment.person_page(
        seasonal_model, extract.loc[running.index[-1:]], 120, AS_OF, ahead=True
    )
    assert f"{survival.iloc[-1]:.0%}" in page


def test_flows_balance_and_groups_sum_to_total(seasonal_model, extract):
    table = seasonal_model.caseload(
        extract, MONTH_ENDS, AS_OF, by="office", entrants="forecast", cumulative=False, total=True
    )
    assert list(table["state"][:3]) == ["running", "entered", "ended"]
    running, entered, ended = (select_state(table, state) for state in table["state"][:3])
    closing = running["opening"] + entered["expected"] - ended["expected"]
    np.testing.assert_allclose(running["expected"], closing)
    total, groups = (running[(running["office"] == "total") == flag] for flag in (True, False))
    assert total["opening"].iloc[0] == count_running(extract, AS_OF)
    np.testing.assert_allclose(total["expected"], groups.groupby("time")["expected"].sum())
    ungrouped = select_state(
        seasonal_model.caseload(extract, MONTH_ENDS, AS_OF, entrants="forecast")
    )
    bounds = ["expected", "lower", "upper"]
    np.testing.assert_allclose(total[bounds], ungrouped[bounds], rtol=0.01)


def test_hazard_ratio_matches_hand_calculation(make_featureless_frame):
    spells = pd.DataFrame({"days": [1, 1, 2], "way": ["job", "moved", None]})
    model = CensoredNaiveBayes([1], prior="flat")
    model.fit(spells[[]], duration=spells["days"], exit=spells["way"], sample_weight=[1, 1, 2])
    table = model.caseload(make_featureless_frame(80), [1], hazard_ratio={"job": 3}, interval=None)
    # Both hazards are log(2) / 2, so their sum doubles, and 3 of 4 exits are jobs.
    np.testing.assert_allclose(table["expected"], [20, 45, 15], rtol=1e-4)
    np.testing.assert_allclose(table["baseline"], [40, 20, 20], rtol=1e-4)


def test_scenarios_apply_from_their_dates(seasonal_model, extract):
    table = seasonal_model.caseload(
        extract,
        MONTH_ENDS[:4],
        AS_OF,
        entrants=pd.Series([500, 900], pd.to_datetime(["2021-02-01", "2021-04-30"])),
        hazard_ratio=pd.Series({"2021-03-01": 0.0, "2021-04-01": 1}),
        cumulative=False,
    )
    entered, ended = select_state(table, "entered"), select_state(table, "ended")
    np.testing.assert_allclose(entered["expected"], [entered["baseline"][0], 500, 500, 900])
    assert ended["expected"][0] == pytest.approx(ended["baseline"][0])
    assert ended.loc[2, ["expected", "upper"]].tolist() == [0, 0]
    baseline = seasonal_model.caseload(extract, MONTH_ENDS[:4], AS_OF, entrants="forecast")
    np.testing.assert_allclose(select_state(table)["baseline"], select_state(baseline)["expected"])


def test_command_matches_python_for_scenarios(run_command, register, exits_model):
    exits_model.save("model.nc")
    register.sort_values("sex").to_csv("register.csv", index=False)
    output = run_command(
        "caseload model.nc register.csv --as-of 2024-12-31 --times 2025-02-28,2025-04-30 --by sex "
        "--entrants 2025-02-01=90 --hazard-ratio job:2025-03-01=0.8,moved=2 --flows --total "
        "--plot plan.png"
    )
    expected = exits_model.caseload(
        register,
        ["2025-02-28", "2025-04-30"],
        "2024-12-31",
        by="sex",
        entrants=pd.Series({"2025-02-01": 90}),
        hazard_ratio={"job": pd.Series({"2025-03-01": 0.8}), "moved": 2},
        cumulative=False,
        total=True,
    )
    actual = pd.read_csv(io.StringIO(output.out), parse_dates=["time"])
    pd.testing.assert_frame_equal(actual, expected.astype({"sex": str}), check_dtype=False)


def test_running_spells_alone_use_the_series_of_the_fit(seasonal_model, extract):
    running = extract[extract["end"].isna()]
    actual, expected = (
        seasonal_model.caseload(table, [90], AS_OF, entrants="forecast")
        for table in (running, extract)
    )
    np.testing.assert_allclose(actual["expected"], expected["expected"], rtol=0.02)
    with pytest.raises(InputError, match="holds the ended spells too"):
        seasonal_model.caseload(running[running["office"] == "A"], [90], AS_OF, entrants="forecast")


def test_inflow_of_subset_is_estimated_from_its_rows(seasonal_model, extract):
    office = extract[extract["office"] == "A"]
    actual, whole = (
        seasonal_model.caseload(table, [90], AS_OF, entrants="forecast")
        for table in (office, extract)
    )
    np.testing.assert_allclose(actual["expected"], whole["expected"] / 8, rtol=0.15)


def test_last_year_raises_if_table_lacks_that_years_ended_spells(seasonal_model, extract):
    table = extract[~(extract["end"] < "2020-10-01")]
    with pytest.raises(InputError, match="lacks those before about 2020-09"):
        seasonal_model.caseload(table, [90], AS_OF, entrants="last-year")
    actual, expected = (
        seasonal_model.caseload(rows, [90], AS_OF, entrants="forecast") for rows in (table, extract)
    )
    np.testing.assert_allclose(actual["expected"], expected["expected"], rtol=0.02)


def test_short_history_widens_the_interval(seasonal_model, seasonal_spells, extract):
    rules = Dates("start", "end", AS_OF, window_start="2020-09-30")
    table = extract[~(extract["end"] <= "2020-09-30")]
    model = CensoredNaiveBayes(features=["skill"]).fit(table, rules)
    short, long = (
        fit.caseload(rows, MONTH_ENDS[-1:], AS_OF, entrants="forecast").iloc[0]
        for fit, rows in ((model, table), (seasonal_model, extract))
    )
    assert short["upper"] - short["lower"] > 3 * (long["upper"] - long["lower"])
    assert short["lower"] <= count_running(seasonal_spells, MONTH_ENDS[-1]) <= short["upper"]


def test_spellings_form_one_group_and_unnamed_groups_keep_their_rate(seasonal_model, extract):
    table = extract.assign(
        office=extract["office"].mask(extract.index % 3 == 0, extract["office"].str.lower())
    )
    arguments = {"as_of": AS_OF, "by": "office", "cumulative": False}
    actual = select_state(
        seasonal_model.caseload(table, [10], entrants={"a": 8}, **arguments), "entered"
    )
    last_year = seasonal_model.caseload(extract, [10], entrants="last-year", **arguments)
    assert list(actual["office"]) == list("ABCDEFGH")
    np.testing.assert_allclose(
        actual["expected"], [80, *select_state(last_year, "entered")["expected"][1:]]
    )


def test_entrants_have_features_of_first_episodes():
    generator, count = np.random.default_rng(0), 1_500
    starts = pd.Timestamp("2019-01-01") + pd.to_timedelta(generator.integers(0, 730, count), "D")
    ends = starts + pd.to_timedelta(generator.geometric(1 / 90, count), "D")
    changes = starts + pd.Timedelta(days=40)
    first = pd.DataFrame(
        {"id": range(count), "start": starts, "end": ends, "plan": "basic", "code": "left"}
    )
    second = first.assign(start=changes, plan="plus")[ends > changes]
    first.loc[second.index, ["end", "code"]] = second.assign(code="moved")[
        ["start", "code"]
    ].to_numpy()
    table = pd.concat([first, second], ignore_index=True)
    rules = Dates(
        "start", "end", AS_OF, "code", id="id", event_codes=["left"], continue_codes=["moved"]
    )
    model = CensoredNaiveBayes([40, 120], features=["plan"]).fit(table, rules)
    counts = model.caseload(table, [30], AS_OF, by="plan", entrants="forecast", cumulative=False)
    np.testing.assert_allclose(
        select_state(counts, "entered")["expected"], [30 * count / 730, 0], rtol=0.1
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"times": ["2020-12-30"]}, "must not precede `as_of`"),
        ({"times": ["2021-01-31"], "as_of": None, "elapsed": 0}, "Pass it as `as_of`"),
        ({"hazard_ratio": pd.Series({"soon": 0.8})}, "each date in `hazard_ratio`"),
        ({"entrants": pd.Series({"2021-01-01": np.nan})}, "must be a number from 0"),
    ],
)
def test_caseload_raises_on_invalid_dates(seasonal_model, extract, arguments, message):
    with pytest.raises(InputError, match=message):
        seasonal_model.caseload(extract, **{"times": [30], "as_of": AS_OF} | arguments)
