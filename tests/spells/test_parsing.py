import numpy as np
import pandas as pd
import pytest

from bayes_cnb import Durations, InputError
from bayes_cnb.spells.parsing import OutcomeColumns, read_durations

INDEX = pd.Index([10, 11, 12])


def parse_columns(*columns):
    return read_durations(
        pd.DataFrame(index=INDEX), OutcomeColumns(*columns), Durations("t")
    ).spells


@pytest.mark.parametrize(
    "event",
    [
        [1, 0, 1],
        [1.0, 0.0, 1.0],
        [True, False, True],
        ["yes", " No", "YES"],
        ["True", "false", "TRUE"],
    ],
)
def test_read_durations_accepts_common_event_spellings(event):
    assert parse_columns([1, 2, 3], event).event.tolist() == [True, False, True]


@pytest.mark.parametrize("event", [[1, 2, 1], ["dead", "alive", "dead"]])
def test_read_durations_raises_if_event_coding_is_ambiguous(event):
    with pytest.raises(InputError, match="Which value is the event"):
        parse_columns([1, 2, 3], event)


@pytest.mark.parametrize("invalid_value", [-3, np.nan, np.inf, None, "soon"])
def test_read_durations_reports_row_of_invalid_duration(invalid_value):
    with pytest.raises(InputError, match=r"column 'spell' .* in row 11"):
        parse_columns(pd.Series([1, invalid_value, 3], INDEX, name="spell"), [1, 1, 0])


def test_read_durations_accepts_zero_duration():
    assert parse_columns([0, 0, 3], [1, 0, 1]).duration.tolist() == [0, 0, 3]


def test_read_durations_aligns_series_by_index():
    assert parse_columns(pd.Series([3, 2, 1], [12, 11, 10])).duration.tolist() == [1, 2, 3]
    with pytest.raises(InputError, match="does not match the index"):
        parse_columns(pd.Series([1, 2, 3]))


def test_read_durations_keeps_entry_below_duration_if_rounding_ties_them():
    spells = parse_columns([1, 2, 3], [1, 1, 1], [0, 2 - 1e-11, 0])
    assert spells.entry.tolist() == [0, np.nextafter(2, 0), 0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (([1, 2],), "one value for each of the 3 rows"),
        (([1, 2, 3], [1, None, 0]), "in row 11"),
        (([1, 2, 3], [1, 1, 1], [0, 2, 0]), "less than the duration.* row 11"),
        (([1, 2, 3], [1, 1, 1], None, [1, -1, 1]), "not be negative.* row 11"),
        ((pd.date_range("2024", periods=3),), "numbers, not dates"),
    ],
)
def test_read_durations_raises_on_invalid_columns(columns, message):
    with pytest.raises(InputError, match=message):
        parse_columns(*columns)
