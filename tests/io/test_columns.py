from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from bayes_cnb import InputError
from bayes_cnb.io.columns import is_numeric_column, mask_missing_values, normalize_label, to_numbers
from bayes_cnb.io.numbers import find_malformed_number


@pytest.mark.parametrize("dtype", [object, "string", "category"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, 1200) for text in ["1200 kr", "EUR 1200", "₹1200", "1 200,00 zł", "US$1,200.00"]),
        *[("12.5%", 0.125), ("12,5 %", 0.125), ("-€3", -3), ("($3.50)", -3.5)],
    ],
)
def test_currencies_and_percentages_are_numeric(text, expected, dtype):
    column = pd.Series([text, None], dtype=dtype)
    assert is_numeric_column(column)
    np.testing.assert_array_equal(to_numbers(column), [expected, np.nan])


@pytest.mark.parametrize("texts", [["1", "2"], ["FR10", "FR21"], ["CAD001"], ["under 5%", "5%"]])
def test_text_without_unit_is_not_numeric(texts):
    assert not is_numeric_column(pd.Series(texts))


def test_to_numbers_raises_on_mixed_currencies():
    with pytest.raises(InputError, match="'wage' must hold amounts in one unit: found 'eur', 'kr'"):
        to_numbers(pd.Series(["EUR 120", "1200 kr"], name="wage"))


def test_find_malformed_number_reports_unknown_unit():
    assert find_malformed_number([f"{i} kg" for i in range(60)]) == "0 kg"
    assert find_malformed_number([f"region {i}" for i in range(60)]) is None


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(pd.to_datetime(["1985-07-02", None])),
        pd.Series([date(1985, 7, 2), None]),
        pd.Series([date(1985, 7, 2), None], dtype=pd.ArrowDtype(pa.date32())),
        pd.Series(["2 July 1985", ""]),
    ],
)
def test_to_numbers_converts_dates_to_decimal_years(column):
    np.testing.assert_allclose(to_numbers(column), [1985.5, np.nan], atol=0.003)


@pytest.mark.parametrize("dtype", [object, "m8[s]", pd.ArrowDtype(pa.duration("us"))])
def test_to_numbers_converts_timedeltas_to_days(dtype):
    column = pd.Series([timedelta(weeks=8), timedelta(hours=36), None], dtype=dtype)
    assert is_numeric_column(column)
    np.testing.assert_array_equal(to_numbers(column), [56, 1.5, np.nan])


@pytest.mark.parametrize("dtype", [object, pd.ArrowDtype(pa.decimal128(5, 2))])
def test_to_numbers_converts_decimals_to_nearest_floats(dtype):
    column = pd.Series([Decimal("2.10"), Decimal("0.07"), None], dtype=dtype)
    assert is_numeric_column(column)
    np.testing.assert_array_equal(to_numbers(column), [2.1, 0.07, np.nan])


def test_mask_missing_values_handles_every_dtype_without_mutating_input():
    days = [date(1900, 1, 1), date(2024, 1, 1)]
    frame = pd.DataFrame(
        {
            "number": [-9, 9],
            "digits": [19000101, 20240101],
            "text": [" Refused", "cook"],
            "category": pd.Categorical(["-9.0", "1"]),
            "date": days,
            "timestamp": pd.to_datetime(days, utc=True),
            "arrow": pd.array(days, pd.ArrowDtype(pa.date32())),
            "date_text": ["1 Jan 1900 00:00", "not a date"],
        }
    )
    is_missing = mask_missing_values(frame, [-9, "refused", date(1900, 1, 1)]).isna()
    assert is_missing.iloc[0].all() and not is_missing.iloc[1].any()
    assert not frame.isna().any(axis=None)


@pytest.mark.parametrize(
    ("first", "second"), [("Umeå", "UMEA\u030a "), ("3", "3.00"), ("True", "1"), ("a  b", "A b")]
)
def test_normalize_label_maps_equivalent_spellings_to_one_key(first, second):
    assert normalize_label(first) == normalize_label(second)
