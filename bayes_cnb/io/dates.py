"""Parse dates and time spans from text, and raise if the order of day and month is ambiguous."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dateutil.parser import parse, parserinfo
from numpy.typing import ArrayLike

from bayes_cnb._runtime.errors import InputError, format_invalid_values
from bayes_cnb.io.numbers import MISSING_TOKENS, NumberParser, factorize_texts, get_first_values
from bayes_cnb.io.timestamps import (
    WrittenTimestamps,
    assign_time_zones,
    get_local_times,
    parse_times_of_day,
    remove_times,
)

_FIELD_ORDERS = ("dmy", "mdy", "ymd")
DATE_ORDERS = (*_FIELD_ORDERS, "excel")
EXCEL_EPOCH = date(1899, 12, 30)

_SAMPLE_VALUES = 50  # inspected to decide whether a text column holds dates
_MAX_YEARS_AHEAD = 10  # a later two-digit year belongs to the previous century
_MAX_YEARS_AHEAD_IF_INFERRED = 1  # a later two-digit year rules out a candidate order

_ENGLISH_NAMES = parserinfo()  # independent of the locale
_EXCEL_SERIAL = re.compile(r"\d{1,5}(\.\d+)?|2958465")
_ISO_DATE = re.compile(r"(19|20)\d{6}|99991231|\d{4}-\d\d-\d\d")
_YEAR_MONTH = re.compile(r"(?P<year>(19|20|99)\d\d)([-/m ]|(?=\d\d$))(?P<month>\d\d?)")
_MONTH_YEAR = re.compile(r"(?P<month>\d\d?)[-/.](?P<year>(19|20|99)\d\d)")
_YEAR_QUARTER = re.compile(r"(?P<year>(19|20)\d\d)[- ]?q(?P<quarter>[1-4])")
_TIMEDELTA_PATTERN = r"^(-?\d+ days?( \+?\d\d:\d\d:\d\d(\.\d+)?)?|NaT|)$"  # pandas's format


class _DateParser:
    """A text column, parsed under `date_order` or else under each order, once for each day."""

    def __init__(self, column: pd.Series, date_order: str | None, is_birth: bool) -> None:
        self.column = column
        self.codes, texts = factorize_texts(column)  # each row's index in `texts`
        self.texts = pc.utf8_lower(texts)
        encoded_days = remove_times(self.texts).dictionary_encode()
        self.day_codes = encoded_days.indices.to_numpy()  # each text's index in `day_texts`
        self.day_texts = encoded_days.dictionary.to_pylist()
        is_missing = np.asarray(pc.is_in(encoded_days.dictionary, pa.array(MISSING_TOKENS)))

        is_inferred = date_order is None
        rejects_future = is_inferred and not is_birth
        self.days, self.is_invalid = {}, {}  # by order, with one entry for each of `day_texts`
        for order in [date_order] if date_order else _FIELD_ORDERS:
            days = [_parse_day(text, order, is_inferred, rejects_future) for text in self.day_texts]
            self.days[order] = np.array(days, "M8[D]")
            self.is_invalid[order] = np.isnat(self.days[order]) & ~is_missing

    def expand(self, day_values: ArrayLike) -> np.ndarray:
        """Return each row's element of `day_values`, which follow `day_texts`."""
        return np.asarray(day_values)[self.day_codes][self.codes]

    def validate(self, orders: list[str]) -> None:
        """Raise if a text is not a date under the first of `orders`, or if they disagree on it."""
        column = self.column
        if (rows := self.expand(self.is_invalid[orders[0]])).any():
            raise InputError(
                f"column {column.name!r} must hold dates: {format_invalid_values(column[rows])}. "
                "Write it like 2024-12-31 or with English month names, list a placeholder in "
                "`missing`, or set `date_order`. The order 'excel' is only for a spreadsheet's "
                "serial numbers: in Stata, SAS and SPSS, give the column a date format."
            )
        day_ranges = np.ptp([self.days[order] for order in orders], axis=0)
        if (rows := self.expand(day_ranges > np.timedelta64(0, "D"))).any():
            raise InputError(
                f"column {column.name!r} does not show whether the day or the month comes first: "
                f"{format_invalid_values(column[rows])}. Set `date_order` to 'dmy', 'mdy' or 'ymd'."
            )

    def to_timestamps(self, order: str) -> WrittenTimestamps:
        """Return each row's date under `order`, with its time of day and offset."""
        dates = self.days[order][self.day_codes]
        if order == "excel":  # the fraction of a serial number is its time of day
            matches = pc.extract_regex(self.texts, r"^\d+(?P<fraction>\.\d+)$")
            fractions = pc.struct_field(matches, "fraction").fill_null("0").cast(pa.float64())
            seconds = np.minimum(np.rint(fractions.to_numpy() * 86_400), 86_399)
            dates = dates + seconds.astype("m8[s]")
        return parse_times_of_day(self.column, self.codes, self.texts, dates)


def parse_dates(
    columns: Sequence[pd.Series], date_order: str | None
) -> tuple[list[np.ndarray], str | None]:
    """Return each column as `datetime64[D]` as it is written, and the date order if it is known.

    The columns share one order, so one day above 12 determines it for all. Missing values become
    NaT, and times of day are dropped.
    """
    parsers, orders = _parse_text_columns(columns, date_order)
    days = {index: parser.expand(parser.days[orders[0]]) for index, parser in parsers.items()}
    dates = [
        days[index] if index in days else _get_local_days(column)
        for index, column in enumerate(columns)
    ]
    return dates, orders[0] if len(orders) == 1 else None


def parse_timestamps(
    columns: Sequence[pd.Series], date_order: str | None, birth_index: int | None = None
) -> tuple[list[pd.Series], str | None]:
    """Return datetime columns that keep their times of day and zones; otherwise as `parse_dates`.

    In the column at `birth_index`, a two-digit year is the latest that precedes the first column.
    """
    parsers, orders = _parse_text_columns(columns, date_order, birth_index)
    written = {index: parser.to_timestamps(orders[0]) for index, parser in parsers.items()}
    results = list(columns)
    for index, column in zip(written, assign_time_zones([*written.values()]), strict=True):
        results[index] = column.set_axis(columns[index].index).rename(columns[index].name)

    if birth_index in parsers and date_order != "excel":
        parser, births = parsers[birth_index], results[birth_index]
        is_too_late = parser.expand([*map(_has_short_year, parser.day_texts)])
        is_too_late &= _get_local_days(births) > _get_local_days(results[0])
        if is_too_late.any():
            results[birth_index] = births.mask(is_too_late, births - pd.DateOffset(years=100))
    return results, orders[0] if len(orders) == 1 else None


def parse_date(value: object, name: str, date_order: str | None = None) -> np.datetime64:
    """Return the parameter `value` as a day. `name` identifies it in the error message."""
    return np.datetime64(parse_timestamp(value, name, date_order).tz_localize(None).asm8, "D")


def parse_timestamp(value: object, name: str, date_order: str | None = None) -> pd.Timestamp:
    """Return the parameter `value` with its time of day and zone, as `parse_date` does its day."""
    with suppress(InputError):
        [[timestamp]], _ = parse_timestamps([pd.Series([str(value)])], date_order)
        if timestamp is not pd.NaT:
            return timestamp
    raise InputError(f"{name} must be a date written like 2024-12-31: found {value!r}.")


def parse_timedeltas(column: pd.Series) -> np.ndarray | None:
    """Return the column as timedeltas, or None unless every value is like "8 days 12:00:00"."""
    if not len(column):
        return None
    first_value = column.array[int(column.array.isna().argmin())]
    if " day" not in str(first_value):
        return None
    codes, texts = factorize_texts(column)
    if not pc.all(pc.match_substring_regex(texts, _TIMEDELTA_PATTERN)).as_py():
        return None
    return pd.to_timedelta(texts.to_pylist()).to_numpy()[codes]


def are_dates(texts: Sequence[str]) -> bool:
    """Return whether the non-missing `texts` are all dates under a single order."""
    _, distinct_texts = factorize_texts(pd.Series(texts, dtype=object))
    day_texts = set(remove_times(pc.utf8_lower(distinct_texts)).to_pylist()) - set(MISSING_TOKENS)
    return bool(day_texts) and any(
        all(_parse_day(text, order) is not None for text in day_texts) for order in _FIELD_ORDERS
    )


def is_date_column(column: pd.Series) -> bool:
    """Return whether the column has a date dtype, or begins with dates that are not numbers."""
    if column.dtype.kind not in "OU":
        return bool(column.dtype.kind == "M")
    texts = [str(value) for value in get_first_values(column, _SAMPLE_VALUES)]
    first_text = next((text for text in texts if text.strip().lower() not in MISSING_TOKENS), "")
    if sum(map(str.isdigit, first_text)) < 2:  # no year; much faster than parsing
        return False
    return are_dates(texts) and not NumberParser(pd.Series(texts, dtype=object)).is_number.any()


def match_dates(column: pd.Series, days: Sequence[np.datetime64]) -> np.ndarray:
    """Return a mask of the rows that equal one of `days` under any date order."""
    if column.dtype.kind == "M":
        return np.isin(_get_local_days(column), days)
    codes, texts = factorize_texts(column)
    day_texts = remove_times(pc.utf8_lower(texts)).dictionary_encode()
    year_pattern = re.compile("|".join(str(day.item().year) for day in days))
    is_match = [
        bool(year_pattern.search(text))  # much faster than parsing
        and any(_parse_day(text, order) in days for order in _FIELD_ORDERS)
        for text in day_texts.dictionary.to_pylist()
    ]
    return np.array(is_match)[day_texts.indices][codes]


def _parse_text_columns(
    columns: Sequence[pd.Series], date_order: str | None, birth_index: int | None = None
) -> tuple[dict[int, _DateParser], list[str]]:
    """Return the parsers of the untyped columns by index, and the orders that fit them all."""
    if date_order is not None and date_order not in DATE_ORDERS:
        raise InputError(
            f"`date_order` must be one of {', '.join(DATE_ORDERS)}: found {date_order!r}."
        )
    parsers = {
        index: _DateParser(column, date_order, is_birth=index == birth_index)
        for index, column in enumerate(columns)
        if column.dtype.kind != "M"
    }
    invalid_counts = {
        order: sum(parser.is_invalid[order].sum() for parser in parsers.values())
        for order in ([date_order] if date_order else _FIELD_ORDERS)
    }
    min_count = min(invalid_counts.values())
    orders = [order for order, count in invalid_counts.items() if count == min_count]
    for parser in parsers.values():
        parser.validate(orders[:1] if min_count else orders)
    return parsers, orders


def _get_local_days(column: pd.Series) -> np.ndarray:
    return get_local_times(column).astype("M8[D]")


def _has_short_year(text: str) -> bool:
    return not re.search(r"\d{4}", text)


@lru_cache(1 << 17)  # the batches of a file repeat the same few thousand days
def _parse_day(
    text: str, date_order: str, is_inferred: bool = False, rejects_future: bool = False
) -> np.datetime64 | None:
    """Return `text` as a day, or None. `is_inferred` means that `date_order` is a candidate.

    A month or a quarter, such as "2024m3" or "2024q1", gives its first day.
    """
    day: date | None
    try:
        if date_order == "excel" and _EXCEL_SERIAL.fullmatch(text):
            day = EXCEL_EPOCH + timedelta(int(float(text)))
        elif _ISO_DATE.fullmatch(text):
            day = date.fromisoformat(text)
        elif match := _YEAR_MONTH.fullmatch(text) or _MONTH_YEAR.fullmatch(text):
            day = date(int(match["year"]), int(match["month"]), 1)
        elif match := _YEAR_QUARTER.fullmatch(text):
            day = date(int(match["year"]), 3 * int(match["quarter"]) - 2, 1)
        else:
            day = _parse_fields(text, date_order, is_inferred, rejects_future)
    except ValueError, IndexError, OverflowError:
        return None
    return np.datetime64(day) if day else None


def _parse_fields(text: str, order: str, is_inferred: bool, rejects_future: bool) -> date | None:
    """Return a date with a named or numeric month, or None if its year is absent or implausible."""
    tokens = re.findall(r"\d+|[^\W\d]+", text)
    tokens = [token for token in tokens if _ENGLISH_NAMES.weekday(token) is None]
    has_short_year = _has_short_year(text)
    if any(map(_ENGLISH_NAMES.month, tokens)):
        year_first = order == "ymd" and not is_inferred
        parsed = parse(text, default=datetime.min, yearfirst=year_first, ignoretz=True)
    else:
        # dateutil would swap a day and a month that contradict `order`; strptime raises.
        fields = "ymd" if len(tokens[0]) == 4 else order
        directives = fields if has_short_year else fields.replace("y", "Y")
        parsed = datetime.strptime(" ".join(tokens), "%" + " %".join(directives))

    years_ahead = parsed.year - date.today().year if has_short_year else 0
    if parsed.year == datetime.min.year:
        return None
    if rejects_future and years_ahead > _MAX_YEARS_AHEAD_IF_INFERRED:
        return None
    if years_ahead > _MAX_YEARS_AHEAD:
        parsed = parsed.replace(year=parsed.year - 100)
    return parsed.date()
