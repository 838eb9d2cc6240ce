from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter

from bayes_cnb import CensoredNaiveBayes, Dates, Durations, InputError

RULES = Dates("start", "end", "2024-01-31", "exit", event_codes=["job"], censor_codes=["training"])


def make_table(*rows):
    """Return a table whose index starts at 2, like the line numbers of a file with a header."""
    return pd.DataFrame(rows, columns=["start", "end", "exit"], index=range(2, 2 + len(rows)))


def test_read_censors_at_extract_date():
    spells = RULES.read(make_table(("2024-01-01", "2024-03-01", "job"))).spells
    assert (spells.duration[0], spells.event[0]) == (30, False)


def test_read_reports_counts_of_unlisted_codes():
    codes = ("job", "died", "died", "left", None)
    table = make_table(*[("2024-01-01", "2024-01-09", code) for code in codes])
    with pytest.raises(InputError, match=r"'died' \(2\), 'left' \(1\), empty \(1\).* row 3"):
        RULES.read(table)


def test_account_counts_every_row_once():
    table = make_table(
        ("2024-01-01", "2024-01-15", " JOB"),
        ("2023-12-18", "2024-01-22", "training"),
        ("2024-01-24", None, None),
        ("2024-02-05", None, None),
        ("2023-10-01", "2023-11-01", "job"),
    )
    _, spells, account = replace(RULES, window_start="2024-01-01", unit="weeks").read(table)
    assert spells.duration.tolist() == [2, 5, 1]
    assert spells.entry.tolist() == [0, 2, 0]
    assert spells.event.tolist() == [True, False, False]
    assert +account == {
        ("ended", "exit is job"): 1,
        ("censored", "exit is training"): 1,
        ("censored", "still running at the extract date"): 1,
        ("left out", "started after the extract date"): 1,
        ("left out", "ended by the window start"): 1,
    }


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("2024-01-20", "2024-01-10", "job"), "must not be before column 'start': it is in row 2"),
        ((None, "2024-01-10", "job"), "a date in every row.* row 2"),
        (("2024-01-01", None, "job"), "needs a date in column 'end'.* row 2"),
    ],
)
def test_read_reports_row_of_invalid_dates(row, message):
    with pytest.raises(InputError, match=message):
        RULES.read(make_table(row))


@pytest.mark.parametrize(
    "conflicting_dates",
    [("2024-01-05", "2024-01-20"), ("2024-01-01", "2024-01-10"), ("2023-12-01", None)],
)
def test_fit_reports_rows_of_overlapping_or_duplicate_spells(conflicting_dates):
    table = make_table(
        ("2024-01-01", "2024-01-10", "job"),
        ("2024-01-01", "2024-01-10", "job"),
        (*conflicting_dates, "training"),
    )
    with pytest.raises(InputError, match=r"overlap or repeat: they do in rows (2 and 4|4 and 2)"):
        CensoredNaiveBayes().fit(table.assign(person=["a", "b", "a"]), replace(RULES, id="person"))


def test_fit_accepts_spell_starting_on_previous_end_date():
    table = make_table(("2024-01-01", "2024-01-10", "job"), ("2024-01-10", "2024-01-20", "job"))
    model = CensoredNaiveBayes().fit(table.assign(person="a"), replace(RULES, id="person"))
    assert model.converged_


def test_durations_matches_codes_across_types():
    table = pd.DataFrame({"t": [1, 2, 3], "status": [2.0, 1.0, 2.0]})
    spells = Durations("t", "status", event_codes=[2], censor_codes=["1"]).read(table).spells
    assert spells.event.tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exits": range(13)}, "at most 12 exits"),
        ({"exits": {"a": [1, 2], "b": [2]}}, "two exits"),
        ({"exits": [1], "event_codes": [2]}, "not both"),
        ({"exits": ["job", "running"]}, "censor code"),
    ],
)
def test_durations_raises_on_invalid_exits(settings, message):
    with pytest.raises(InputError, match=message):
        Durations("t", "reason", **settings)


@pytest.mark.parametrize("objective", ["conditional", "joint"])
def test_flat_fit_with_window_equals_left_truncated_kaplan_meier(register, rules, objective):
    window_start, extract_date = pd.Timestamp("2023-06-30"), pd.Timestamp("2024-12-31")
    model = CensoredNaiveBayes(prior="flat", objective=objective, features=[])
    model.fit(register, replace(rules, window_start=window_start))

    is_truncated = (register["end"] <= window_start) & (register["start"] < window_start)
    observed_rows = register[~is_truncated]
    durations = (observed_rows["end"].fillna(extract_date) - observed_rows["start"]).dt.days
    entries = (window_start - observed_rows["start"]).dt.days.clip(lower=0)
    kaplan_meier = KaplanMeierFitter().fit(durations, observed_rows["exit"] == "job", entry=entries)

    times = [10, 45, 100, 365, 700]
    actual = model.predict_survival(register[:1], times).iloc[0]
    np.testing.assert_allclose(actual, kaplan_meier.predict(times), atol=1e-6)
