from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bayes_cnb import (
    CensoredNaiveBayes,
    Dates,
    Durations,
    InputError,
    InputWarning,
    assessment,
    simulate_register,
)


def fit_featureless(table, rules):
    return CensoredNaiveBayes(features=[]).fit(table, rules)


def censor_register(register, extract_date):
    """Return the register as it would have been extracted on `extract_date`."""
    table = register[register["start"] <= extract_date].copy()
    table.loc[table["end"] > extract_date, ["end", "exit"]] = None
    return table


@pytest.mark.parametrize("placeholder", ["1900-01-01", "1899-12-30", "1970-01-01", "1950-06-15"])
def test_placeholder_end_raises_unless_declared_missing(
    register, rules, register_model, placeholder
):
    table = register.fillna({"end": pd.Timestamp(placeholder)})
    with pytest.raises(InputError, match=f"'end' .* placeholder.*{placeholder} in `missing`"):
        fit_featureless(table, replace(rules, set_aside=True))
    with pytest.raises(InputError, match=f"{placeholder} in `missing`"):
        register_model.forecast(table, as_of="2024-12-31")
    model = CensoredNaiveBayes().fit(table, replace(rules, missing=[placeholder]))
    options = {"times": [1], "as_of": "2024-12-31", "ahead": True}
    pd.testing.assert_frame_equal(
        model.forecast(table, **options), register_model.forecast(register, **options)
    )


@pytest.mark.parametrize(
    ("placeholder", "row_count"), [("1900-01-01", 1), ("1970-01-01", 1), ("1980-01-01", 30)]
)
def test_placeholder_start_raises(register, rules, store_table, placeholder, row_count):
    starts = register["start"].mask(register.index < row_count, pd.Timestamp(placeholder))
    with pytest.raises(InputError, match=f"'start' .* placeholder.*{placeholder} in `missing`"):
        fit_featureless(store_table(register.assign(start=starts)), rules)


def test_forecast_raises_if_end_precedes_start(register, register_model):
    table = register[:1].assign(end=register["start"][0] - np.timedelta64(1, "D"))
    with pytest.raises(InputError, match="must not be before column 'start'"):
        register_model.forecast(table, as_of="2024-12-31")


def test_stale_table_raises_in_fit_and_warns_in_forecast(
    register, rules, register_model, store_table
):
    stale_table = censor_register(register, "2023-12-31")
    with pytest.raises(InputError, match="the last date in the table is 2023-12-31"):
        fit_featureless(store_table(stale_table), rules)
    assert fit_featureless(store_table(stale_table), replace(rules, trust_spells=True)).converged_
    with pytest.warns(InputWarning, match="as-of date seems later"):
        register_model.forecast(store_table(stale_table), [1], as_of="2024-12-31")


def test_evaluate_requires_extract_date_for_newer_table(register, rules, run_command):
    training_table = censor_register(register, "2023-12-31")
    model = fit_featureless(training_table, replace(rules, extract_date="2023-12-31"))
    with pytest.raises(InputError, match=r"newer than the model's .* last date is 2024-12-31"):
        assessment.evaluate(model, register)
    model.save("model.nc")
    register.to_csv("new.csv", index=False)
    assert "--extract-date" in run_command("evaluate model.nc new.csv", 1).err
    run_command("evaluate model.nc new.csv --extract-date 2023-12-31")
    run_command("evaluate model.nc new.csv --extract-date 2024-12-31")


@pytest.mark.parametrize("row_count", [30, 100, 300, 3_000])
def test_valid_registers_pass_validation(rules, row_count):
    for seed in range(8):
        table = simulate_register(row_count, seed=seed, returning=0.3, slump=0.5 * (seed % 2))
        rules_without_id = replace(rules, id=None)
        for period in "MQY":
            rounded_dates = {
                name: table[name].dt.to_period(period).dt.start_time for name in ("start", "end")
            }
            rules_without_id.read(table.assign(**rounded_dates))
        rules.read(table[table["start"] < "2022-07-01"])  # a closed cohort
        replace(rules, extract_date="2023-06-30").read(table)
        frame, spells, _ = rules.copy_for_new_table().read(table)
        for days_per_unit in (1, 30):
            durations = np.ceil(spells.duration / days_per_unit)
            duration_table = frame.assign(t=durations, ended=spells.event)
            batch = Durations("t", "ended", id="person").read(duration_table)
            assert len(batch.spells) == row_count


def test_historical_dates_and_long_spells_pass_validation():
    starts = pd.date_range("1899-01-01", periods=36, freq="MS")
    table = pd.DataFrame({"start": [*starts, pd.Timestamp("1870-05-05")], "end": None})
    assert len(Dates("start", "end", "1902-01-01").read(table).spells) == 37


@pytest.mark.parametrize(
    "code_settings",
    [
        {"censor_codes": ["training", "moved", "change"]},
        {"event_codes": ["job", "change"]},
        {"exit": None, "event_codes": (), "censor_codes": ()},
        {},
    ],
)
def test_episodes_raise_without_continue_codes(
    register, rules, split_into_episodes, store_table, code_settings
):
    table = store_table(split_into_episodes(register))
    with pytest.raises(InputError, match="`continue_codes`"):
        fit_featureless(table, replace(rules, **code_settings))


@pytest.fixture
def snapshots():
    """Return one row for each month of 200 spells, with the event only in a spell's last row."""
    rng = np.random.default_rng(0)
    durations, events = rng.integers(1, 12, 200), rng.random(200) < 0.5
    persons = np.repeat(np.arange(200), durations)
    months = np.concatenate([np.arange(1, duration + 1) for duration in durations])
    has_ended = events[persons] & (months == durations[persons])
    return pd.DataFrame({"person": persons, "t": months, "ended": has_ended})


def test_snapshots_raise_without_entry(snapshots, store_table):
    irregular_steps = snapshots.assign(t=snapshots["t"] ** 2)
    copied_events = snapshots.assign(ended=snapshots.groupby("person")["ended"].transform("max"))
    for table in (snapshots, irregular_steps, copied_events):
        with pytest.raises(InputError, match="look like snapshots"):
            fit_featureless(store_table(table), Durations("t", "ended", id="person"))


def test_snapshots_with_entry_match_fit_to_last_rows(snapshots, make_featureless_frame):
    rules, X = Durations("t", "ended", id="person"), make_featureless_frame(1)
    segments = snapshots.assign(entry=snapshots["t"] - 1)
    actual = fit_featureless(segments, replace(rules, entry="entry")).predict_survival(X, [6])
    expected = fit_featureless(snapshots.groupby("person").tail(1), rules).predict_survival(X, [6])
    np.testing.assert_allclose(actual, expected, atol=1e-3)
