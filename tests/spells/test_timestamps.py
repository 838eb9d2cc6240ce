import numpy as np
import pandas as pd
import pytest

from bayes_cnb import (
    CensoredNaiveBayes,
    Dates,
    InputError,
    TableFile,
    assessment,
    load,
    write_table,
)
from bayes_cnb.cli import main

pytestmark = pytest.mark.usefixtures("allow_boundary_warning")

EXTRACT_TIME = "2024-04-30 12:00"
LOS_ANGELES = "America/Los_Angeles"


@pytest.fixture(scope="module")
def tickets():
    """Tickets with exponential durations of mean 6 hours, and the true `hours`."""
    rng = np.random.default_rng(0)
    offsets = pd.to_timedelta(rng.integers(0, 59 * 86_400, 2_000), "s")
    seconds = rng.exponential(6 * 3_600, len(offsets)).round() + 1
    start = pd.Series(pd.Timestamp("2024-02-25") + offsets)
    end = start + pd.to_timedelta(seconds, "s")
    return pd.DataFrame({"start": start, "end": end, "hours": seconds / 3_600})


def read_durations(table, unit, extract_date=EXTRACT_TIME, **fields):
    return Dates("start", "end", extract_date, unit=unit, **fields).read(table).spells.duration


def convert_zones(tickets, start_zone, end_zone):
    start, end = (tickets[name].dt.tz_localize("UTC") for name in ("start", "end"))
    return pd.DataFrame(
        {"start": start.dt.tz_convert(start_zone), "end": end.dt.tz_convert(end_zone)}
    )


@pytest.mark.parametrize("unit", ["hours", "minutes"])
def test_survival_after_one_hour_matches_timestamps(unit, tickets, store_table, tmp_path):
    rules = Dates("start", "end", EXTRACT_TIME, unit=unit)
    model = CensoredNaiveBayes(prior="flat", features=[]).fit(store_table(tickets), rules)
    model.save(tmp_path / "model.nc")
    survival = load(tmp_path / "model.nc").predict_survival(tickets[:1], [pd.Timedelta(hours=1)])
    assert survival.iloc[0, 0] == pytest.approx((tickets["hours"] > 1).mean(), abs=0.002)


@pytest.mark.parametrize(
    ("unit", "horizon"), [("days", pd.Timedelta(hours=1)), ("days", 0.5), ("weeks", 0.1)]
)
def test_horizon_inside_a_day_raises_if_days_are_counted(unit, horizon, tickets, tmp_path):
    rules = Dates("start", "end", "2024-04-25", unit=unit)
    CensoredNaiveBayes(prior="flat", features=[]).fit(tickets, rules).save(tmp_path / "model.nc")
    model = load(tmp_path / "model.nc")
    with pytest.raises(InputError, match=r"shorter than a day.*'hours' or 'minutes'"):
        model.predict_survival(tickets[:1], [horizon])
    survival = model.predict_survival(tickets[:1], [pd.Timedelta(0), pd.Timedelta(days=1)])
    assert survival.iloc[0, 0] > survival.iloc[0, 1]


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("end_zone", [LOS_ANGELES, "UTC", "Asia/Kolkata"])
def test_durations_do_not_depend_on_end_zone(end_zone, as_text, tickets):
    table = convert_zones(tickets, LOS_ANGELES, end_zone)
    local_days = convert_zones(tickets, LOS_ANGELES, LOS_ANGELES).map(pd.Timestamp.toordinal)
    table = table.astype(str) if as_text else table
    expected_days = local_days["end"] - local_days["start"]
    np.testing.assert_array_equal(read_durations(table, "days", "2024-05-31"), expected_days)
    np.testing.assert_allclose(read_durations(table, "hours"), tickets["hours"], rtol=1e-6)


def test_file_keeps_times_and_offsets(tickets, tmp_path):
    convert_zones(tickets, LOS_ANGELES, "UTC").to_csv(tmp_path / "tickets.csv", index=False)
    table = TableFile(tmp_path / "tickets.csv", dates=["start", "end"]).read()
    np.testing.assert_allclose(read_durations(table, "hours"), tickets["hours"], rtol=1e-6)


def test_local_midnights_keep_their_dates_across_daylight_saving():
    start, end = ["2024-01-01T00:00:00+01:00"] * 2, ["2024-07-01T00:00:00+02:00", None]
    table = pd.DataFrame({"start": start, "end": end})
    assert read_durations(table, "days", "2024-12-31").tolist() == [182, 365]


@pytest.mark.parametrize(
    ("start", "end", "fields", "expected_minutes"),
    [
        ("24-APR-22 12.11.00.5 AM", "24-APR-22 12.11.30.5 PM", {}, 720.5),
        ("24.04.2022 9.05", "24.04.2022 15:11:00,0", {}, 366),
        ("2022-04-24 23:00 PDT", "2022-04-25T07:30:00Z", {}, 90),
        ("2022-04-24 23:00 Europe/Stockholm", "2022-04-24 23:00 GMT+1", {}, 60),
        ("2022-03-27 01:30", "2022-03-27 03:30", {"time_zone": "Europe/Stockholm"}, 60),
        ("45000.25", "45000.5", {"date_order": "excel"}, 360),
        ("2024-04-30 11:15", None, {}, 45),
    ],
)
def test_times_of_day_are_parsed(start, end, fields, expected_minutes):
    table = pd.DataFrame({"start": [start], "end": [end]})
    assert read_durations(table, "minutes", **fields).tolist() == [expected_minutes]


@pytest.mark.parametrize(
    ("start", "end", "message"),
    [
        ("2024-04-01 10:00", "2024-04-01 25:00", "'end' holds an invalid time of day"),
        ("2024-04-01 10:00", "2024-04-01 11:00Z", "'start' has no time zone.*`time_zone`"),
        ("2024-04-01 10:00", "2024-04-02", "'end' holds no times of day"),
    ],
)
def test_uncertain_times_raise(start, end, message):
    with pytest.raises(InputError, match=message):
        read_durations(pd.DataFrame({"start": [start] * 20, "end": end}), "hours")


def test_window_and_episodes_keep_their_hours():
    times = ["2024-03-09 20:00", "2024-03-09 22:30", "2024-03-10 08:00", "2024-03-10 09:15"]
    times = pd.to_datetime(times).tz_localize(LOS_ANGELES)  # the clocks skip an hour that night
    table = pd.DataFrame({"start": times[:-1], "end": times[1:], "id": 1, "team": [*"abb"]})
    table["exit"] = ["moved", "moved", "closed"]
    fields = {"id": "id", "event_codes": "closed", "continue_codes": "moved", "unit": "hours"}
    rules = Dates("start", "end", "2024-03-11", "exit", "2024-03-09 21:00", **fields)
    spells = rules.read(table).spells
    assert (spells.entry.tolist(), spells.duration.tolist()) == ([1, 2.5], [2.5, 12.25])


@pytest.mark.usefixtures("allow_past_as_of")
def test_as_of_keeps_its_time_and_zone(tickets):
    table = convert_zones(tickets, LOS_ANGELES, "UTC")
    rules = Dates("start", "end", EXTRACT_TIME, unit="hours")
    model = CensoredNaiveBayes(prior="flat", features=[]).fit(table, rules)
    assert model.fitted.rules.time_zone == LOS_ANGELES
    as_of = pd.Timestamp("2024-03-10 14:30", tz="UTC")
    running = table[(table["start"] <= as_of) & (table["end"] > as_of)]
    expected = (as_of - running["start"]) / pd.Timedelta(hours=1)
    for value in (as_of, "2024-03-10 07:30"):
        forecast = model.forecast(table, ahead=[1], as_of=value, running=True)
        np.testing.assert_allclose(forecast["elapsed"], expected, rtol=1e-6)


def test_back_test_cuts_at_a_time_of_day(tickets):
    rules, cut = Dates("start", "end", EXTRACT_TIME, unit="hours"), "2024-04-10 15:00"
    model = CensoredNaiveBayes(prior="flat", features=[])
    result = assessment.back_test(model, tickets, cut, rules, times=[2])
    assert len(result.spells) == (tickets["start"] > cut).sum()


def test_commands_count_in_hours(tickets, tmp_path):
    table, model, output = (str(tmp_path / name) for name in ("t.csv", "m.nc", "out.csv"))
    tickets[["start", "end"]].to_csv(table, index=False)
    spell_options = ["--start", "start", "--end", "end", "--extract-date", EXTRACT_TIME]
    spell_options += ["--unit", "hours", "--time-zone", "UTC"]
    assert not main(["fit", table, *spell_options, "--prior", "flat", "-o", model])
    as_of = pd.Timestamp("2024-04-10 15:00")
    options = ["--as-of", str(as_of), "--running", "--ahead", "--times", "1", "-o", output]
    assert not main(["predict", model, table, *options])
    running = tickets[(tickets["start"] <= as_of) & (tickets["end"] > as_of)]
    expected = (as_of - running["start"]) / pd.Timedelta(hours=1)
    np.testing.assert_allclose(pd.read_csv(output)["elapsed"], expected, rtol=1e-4)


@pytest.mark.parametrize("date_order", [None, "mdy"])
def test_two_digit_birth_year_precedes_start(date_order):
    births = ["04/17/66", "04/17/30", "04/17/24", "04/17/05", "17-Apr-66"]
    table = pd.DataFrame({"start": "2024-03-01", "end": None, "born": births})
    rules = Dates("start", "end", "2024-12-31", birth="born", date_order=date_order)
    assert rules.read(table).frame["age_at_start"].tolist() == [57, 93, 99, 18, 57]


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_written_table_keeps_times_and_zones(tickets, suffix, tmp_path):
    path = tmp_path / f"tickets.{suffix}"
    write_table(convert_zones(tickets[:50], LOS_ANGELES, "UTC"), path)
    durations = read_durations(TableFile(path).read(), "hours")
    np.testing.assert_allclose(durations, tickets["hours"][:50], rtol=1e-6)


@pytest.mark.parametrize("as_text", [False, True])
def test_far_future_end_in_a_time_zone_is_censored(as_text):
    times = pd.DataFrame(
        {"start": ["2024-04-30 10:00"], "end": ["9999-12-31 23:59"]}, dtype="M8[s]"
    )
    table = convert_zones(times, "Europe/Berlin", "UTC")
    table = table.astype(str) if as_text else table
    assert read_durations(times, "hours", time_zone=LOS_ANGELES).tolist() == [2]
    assert read_durations(table, "days").tolist() == read_durations(table, "hours").tolist() == [0]
