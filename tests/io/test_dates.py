from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from bayes_cnb import InputError
from bayes_cnb.io.dates import parse_dates


def parse_to_iso(*texts, date_order=None):
    return parse_dates([pd.Series(texts, name="start")], date_order)[0][0].astype(str).tolist()


@pytest.mark.parametrize(
    "text",
    [
        *("2024-01-31", "2024/1/31", "20240131", "31.01.2024", "31/1/2024", "1/31/2024", "1/31/24"),
        *("31 Jan 2024", "31JAN2024", "31-Jan-24", "January 31st, 2024", "Wed, 31 Jan 2024"),
        *("2024-01-31 23:59:00", "2024-01-31T08:00:00+01:00", "1/31/2024 8:00 PM", " 2024-01-31 "),
    ],
)
def test_common_date_formats_are_parsed(text):
    assert parse_to_iso(text, "", "n/a") == ["2024-01-31", "NaT", "NaT"]


def test_ambiguous_date_requires_date_order():
    with pytest.raises(InputError, match=r"day or the month.*03/04/2024.*`date_order`"):
        parse_to_iso("03/04/2024", "05/06/2024")
    assert parse_to_iso("03/04/2024", date_order="mdy") == ["2024-03-04"]
    assert parse_to_iso("03/04/2024", "13/04/2024") == ["2024-04-03", "2024-04-13"]


def test_one_column_determines_order_for_all():
    (start, _), order = parse_dates([pd.Series(["03/04/2024"]), pd.Series(["04/25/2024"])], None)
    assert (start[0], order) == (np.datetime64("2024-03-04"), "mdy")


@pytest.mark.parametrize("texts", [("13/01/2024", "01/13/2024"), ("2024-02-30",), ("45322",)])
def test_invalid_date_raises(texts):
    with pytest.raises(InputError, match=r"column 'start' must hold dates.* in row"):
        parse_to_iso(*texts)


def test_excel_order_parses_serial_numbers():
    assert parse_to_iso("45322", date_order="excel") == ["2024-01-31"]


@pytest.mark.parametrize("text", ["2024-03", "202403", "2024m3", "2024M03", "3/2024", "March 2024"])
def test_month_is_parsed_as_its_first_day(text):
    assert parse_to_iso(text) == parse_to_iso(text, date_order="mdy") == ["2024-03-01"]


def test_date_order_applies_to_named_months():
    assert parse_to_iso("24-Feb-14", date_order="ymd") == ["2024-02-14"]
    assert parse_to_iso("24-Feb-14") == ["2014-02-24"]


def test_two_digit_year_far_in_future_is_previous_century():
    assert parse_to_iso("15.03.62", "15-Mar-62", date_order="dmy") == 2 * ["1962-03-15"]


@pytest.mark.parametrize("text", ["15. marraskuuta 2024", "1 juillet 2024", "March", "Mar-24"])
def test_non_english_or_partial_date_raises(text):
    with pytest.raises(InputError, match=r"must hold dates.*English month names"):
        parse_to_iso(text)


def test_timestamp_keeps_local_day():
    timestamps = ["2024-03-30T00:30:00+01:00", "2024-04-01T23:30:00-05:00"]
    assert (
        parse_to_iso(*timestamps)
        == parse_to_iso(*map(pd.Timestamp, timestamps))
        == ["2024-03-30", "2024-04-01"]
    )
    assert parse_to_iso(pd.Timestamp(timestamps[0])) == ["2024-03-30"]


@pytest.mark.parametrize("arrow_type", [pa.date32(), pa.date64(), pa.timestamp("us", "Asia/Tokyo")])
def test_max_date_in_arrow_column_does_not_overflow(arrow_type):
    column = pd.Series(
        pa.array([date(9999, 12, 31), None]).cast(arrow_type), dtype=pd.ArrowDtype(arrow_type)
    )
    assert parse_dates([column], None)[0][0].astype(str).tolist() == ["9999-12-31", "NaT"]


@pytest.mark.parametrize(
    "text",
    [
        "24-Apr-22 03.11.58.000000000 PM",
        "24-APR-22 11.59.58 PM",
        "24-APR-2022 03.11.58.123456 AM +02:00",
        "24-APR-22 03.11.58.000000000 PM EUROPE/STOCKHOLM",
        "24.04.2022 15.11",
        "24.04.2022 15:11:58,000000000",
        "2022-04-24-15.11.58.000000",
        "24APR2022:15:11:58",
    ],
)
def test_database_timestamp_formats_are_parsed(text):
    assert parse_to_iso(text) == ["2022-04-24"]


@pytest.mark.parametrize("text", ["Wed 31.01.24", "31. 1.24", "31.01.24"])
def test_date_with_points_is_not_removed_as_time_of_day(text):
    assert parse_to_iso(text, date_order="dmy") == ["2024-01-31"]
