"""Convert dates and timedeltas to a model's time unit, and remove rounding noise from times."""

import math
from dataclasses import dataclass
from datetime import datetime, timezone, tzinfo
from typing import Any

import numpy as np
import pandas as pd

from bayes_cnb._runtime.compilation import Vector, compile_kernel, inline_kernel
from bayes_cnb._runtime.errors import InputError, format_list
from bayes_cnb.io.timestamps import get_local_times, get_time_zone_name, localize

DAYS_PER_UNIT = {
    "minutes": 1 / 1_440,
    "hours": 1 / 24,
    "days": 1.0,
    "weeks": 7.0,
    "months": 365.25 / 12,
    "years": 365.25,
}
MISSING_DAY = 2**30  # the day number of a missing date; greater than that of any real date
MONTH_NAMES = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]

_ONE_MONTH = np.timedelta64(1, "M")
_MILLISECONDS_PER_DAY = 86_400_000
_SECONDS_PER_UNIT = {"seconds": 1.0} | {unit: 86_400 * days for unit, days in DAYS_PER_UNIT.items()}
_SNAP_TOLERANCE = 3e-7  # relative; a few units in the last place of a float32
_SNAP_DENOMINATOR = 84  # 7 × 12: days as a fraction of a week, months as a fraction of a year


@dataclass(frozen=True)
class TimeAxis:
    """The conversion of timestamps to day numbers: local days, or fractional days if `is_exact`.

    An exact axis keeps the UTC offset that `time_zone` has at the local time `reference`, so that
    a difference of day numbers is the elapsed time even across a change of the clocks.
    """

    time_zone: tzinfo | None
    is_exact: bool
    reference: str

    def convert(self, column: pd.Series) -> np.ndarray:
        """Return the day numbers of a datetime column. A naive timestamp is a local time."""
        if not self.is_exact:
            return to_day_numbers(get_local_times(column, self.time_zone))
        if self.time_zone and not get_time_zone_name(column):
            column = localize(pd.Series(get_local_times(column).astype("M8[us]")), self.time_zone)
        return to_fractional_days(get_local_times(column, self._get_fixed_zone()))

    def convert_date(self, local_time: object) -> np.ndarray:
        """Return the day number of one naive ISO date or timestamp."""
        return np.asarray(self.convert(pd.Series(np.array([str(local_time)], "M8[us]")))[0])

    def to_local_times(self, day_numbers: np.ndarray) -> np.ndarray:
        """Return the naive local times of `day_numbers`, with NaT for MISSING_DAY."""
        milliseconds = np.rint(day_numbers * float(_MILLISECONDS_PER_DAY)).astype("M8[ms]")
        times = np.where(day_numbers < MISSING_DAY, milliseconds, np.datetime64("NaT", "ms"))
        if not (self.is_exact and self.time_zone):
            return times
        zoned_times = pd.Series(times).dt.tz_localize(self._get_fixed_zone())
        return get_local_times(zoned_times, self.time_zone)

    def to_local_days(self, day_numbers: np.ndarray) -> np.ndarray:
        """Return the whole day numbers of the local dates of `day_numbers`."""
        return to_day_numbers(self.to_local_times(day_numbers)) if self.is_exact else day_numbers

    def to_calendar_days(self, day_numbers: np.ndarray) -> np.ndarray:
        """Return `day_numbers` shifted so that the times of day d lie in (d − 1, d]."""
        return day_numbers - 1 if self.is_exact else day_numbers

    def _get_fixed_zone(self) -> tzinfo | None:
        offset = datetime.fromisoformat(self.reference).replace(tzinfo=self.time_zone).utcoffset()
        return None if offset is None else timezone(offset)


def to_fractional_days(times: np.ndarray | str) -> np.ndarray:
    """Return days since 1970-01-01 as floats, to the millisecond, with MISSING_DAY for NaT."""
    milliseconds = np.asarray(times, "M8[ms]")
    days = milliseconds.view(np.int64) / _MILLISECONDS_PER_DAY
    return np.where(np.isnat(milliseconds), MISSING_DAY, days)


def to_day_numbers(dates: np.ndarray | np.datetime64 | str) -> np.ndarray:
    """Return days since 1970-01-01 as int32, with MISSING_DAY for NaT."""
    days = np.asarray(dates, "M8[D]")
    return np.where(np.isnat(days), MISSING_DAY, days.view(np.int64)).astype(np.int32)


def format_rounded_duration(time: float, unit: str | None) -> str:
    """Return `time` with its unit, to three significant digits or the nearest whole number."""
    number = f"{time:,.0f}" if time >= 100 else f"{time:.3g}"
    if number == "1":
        return f"1 {(unit or 'unit of time').removesuffix('s')}"
    return f"{number} {unit or 'units of time'}"


def format_day(day_number: int | np.integer) -> str:
    """Return the ISO date of a day number."""
    return str(np.datetime64(int(day_number), "D"))


def compute_time_between(start: np.ndarray, end: np.ndarray, unit: str) -> np.ndarray:
    """Return the time in `unit` between two arrays of day numbers.

    A month ends on the same day of the next month, or on its last day if that month is shorter.
    """
    if DAYS_PER_UNIT[unit] < 1:
        milliseconds = np.rint((end - start) * float(_MILLISECONDS_PER_DAY))
        return np.asarray(milliseconds / (1_000 * _SECONDS_PER_UNIT[unit]))
    if unit in ("days", "weeks"):
        return (end - start) / DAYS_PER_UNIT[unit]
    start_month = start.astype("M8[D]").astype("M8[M]")
    end_month = end.astype("M8[D]").astype("M8[M]")
    day_of_month = start - to_day_numbers(start_month)

    def get_anniversary(month: np.ndarray) -> np.ndarray:
        last_day = to_day_numbers(month + _ONE_MONTH) - 1
        return np.asarray(np.minimum(to_day_numbers(month) + day_of_month, last_day))

    anniversary_month = end_month - (get_anniversary(end_month) > end).astype("m8[M]")
    anniversary = get_anniversary(anniversary_month)
    month_length = get_anniversary(anniversary_month + _ONE_MONTH) - anniversary
    months = (anniversary_month - start_month).astype(float) + (end - anniversary) / month_length
    return np.asarray(months if unit == "months" else months / 12)


def is_timedelta(values: object) -> bool:
    """Return whether a scalar or array holds timedeltas of Python, NumPy, pandas or Arrow."""
    kind = getattr(getattr(values, "dtype", None), "kind", "O")
    if kind != "O":
        return kind == "m"
    return pd.api.types.infer_dtype(np.ravel(np.array(values, object))).startswith("timedelta")


def infer_unit(durations: object, unit: str | None) -> str | None:
    """Return `unit` if it is set, "days" if `durations` are timedeltas, and None otherwise."""
    return unit or ("days" if is_timedelta(durations) else None)


def convert_to_unit(values: Any, unit: str | None) -> Any:
    """Return timedeltas as an array of numbers in `unit`, and any other `values` unchanged.

    A timedelta has no start date, so months and years have their mean length.
    """
    if not is_timedelta(values):
        return values
    plural_unit = str(unit).lower().removesuffix("s") + "s"
    if plural_unit not in _SECONDS_PER_UNIT:
        actual = f"it is {unit!r}" if unit else "it has none"
        raise InputError(
            f"a time span needs a model whose unit is one of {format_list(_SECONDS_PER_UNIT)}: "
            f"{actual}. Pass numbers, or fit with `unit`."
        )
    timedeltas = np.asarray(values)
    seconds = pd.to_timedelta(timedeltas.ravel()).total_seconds().to_numpy()
    return np.asarray(seconds / _SECONDS_PER_UNIT[plural_unit]).reshape(timedeltas.shape)


def round_times(values: np.ndarray) -> np.ndarray:
    """Round elementwise, so that times that differ only by floating-point error become equal.

    A time keeps nine significant digits. If it is within a relative 3e-7 of a five-digit decimal,
    or of a multiple of 1/7 or 1/12, it becomes that value: float32(0.1) and 0.3 − 0.2 give 0.1.
    """
    times = np.asarray(values, float)
    return _round_times(np.ascontiguousarray(times).ravel()).reshape(times.shape)


@inline_kernel
def _round_significant(time: float, digits: int) -> float:
    scale = 10.0 ** max(digits - 1 - math.floor(math.log10(abs(time))), 0)
    return np.rint(time * scale) / scale


@compile_kernel
def _round_times(times: Vector) -> np.ndarray:
    rounded = times + 0.0  # a copy in which −0 is 0
    for row, time in enumerate(times):
        if abs(time) < 1e-12:
            rounded[row] = 0.0
        elif np.isfinite(time) and time != np.rint(time):
            seven_digits = _round_significant(time, 7)
            was_float32 = np.float32(seven_digits) == time
            time = seven_digits if was_float32 else _round_significant(time, 9)
            decimal = _round_significant(time, 5)
            fraction = np.rint(time * _SNAP_DENOMINATOR) / _SNAP_DENOMINATOR
            if abs(decimal - time) <= _SNAP_TOLERANCE * abs(time):
                time = decimal
            elif abs(fraction - time) <= _SNAP_TOLERANCE * abs(time) and abs(time) < 1_000:
                time = fraction
            rounded[row] = time
    return rounded
