"""Spells in calendar time, and their counts by calendar month and age band."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_cnb.spells.schema import DateSchema
from bayes_cnb.spells.spells import NO_EXIT, CalendarSpells

# The first age of each band. A spell's age is the number of calendar months since its first one.
BAND_AGES = np.array([0, 1, 3, 12])
BAND_COUNT = len(BAND_AGES)
_HISTORY_MONTHS = 120
_SAMPLED_ROW_COUNT = 40_000  # a fit samples as many months as this number of its rows have


def to_whole_days(days: ArrayLike) -> np.ndarray:
    """Return the whole day number of each of `days`, which may have a time of day."""
    day_numbers = np.asarray(days)
    return np.ceil(day_numbers).astype(int) if day_numbers.dtype.kind == "f" else day_numbers


def to_months(days: ArrayLike) -> np.ndarray:
    """Return the month number, counted from January 1970, of each day number."""
    day_numbers = to_whole_days(days)
    if day_numbers.size > 10_000 and np.ptp(day_numbers) < day_numbers.size // 2:
        first_day = day_numbers.min()  # a lookup is several times faster than the conversion
        return to_months(np.arange(first_day, day_numbers.max() + 1)).take(day_numbers - first_day)
    return day_numbers.astype("M8[D]").astype("M8[M]").astype(np.int64)


def get_month_ends(months: ArrayLike) -> np.ndarray:
    """Return the day number of the last day of each month number."""
    return (np.asarray(months) + 1).astype("M8[M]").astype("M8[D]").astype(np.int64) - 1


def get_bands(ages: np.ndarray) -> np.ndarray:
    """Return the band index of each age in months."""
    return np.searchsorted(BAND_AGES[1:], ages, "right")


class MonthGrid(NamedTuple):
    """Consecutive calendar months. The last one ends on `last_day`, so it may be incomplete."""

    first_month: int
    last_day: float

    @classmethod
    def ending_on(cls, last_day: float, month_count: int = _HISTORY_MONTHS) -> Self:
        return cls(int(to_months(last_day)) + 1 - month_count, last_day)

    def start_from(self, day: float) -> Self:
        """Return the grid without the months before that of `day`."""
        return self._replace(first_month=max(self.first_month, int(to_months(day))))

    @property
    def month_count(self) -> int:
        return int(to_months(self.last_day)) + 1 - self.first_month

    @property
    def boundaries(self) -> np.ndarray:
        """Day numbers such that month m is (boundaries[m], boundaries[m + 1]]."""
        months = self.first_month + np.arange(-1, self.month_count)
        return np.minimum(get_month_ends(months), self.last_day)


class MonthlyCounts(NamedTuple):
    """Weighted counts. The leading axes are groups and months, except in `daily_exits`."""

    entries: np.ndarray
    stock: np.ndarray  # running at the end of the month
    at_risk: np.ndarray  # by band: at risk on any day of the month
    exits: np.ndarray  # by band and exit
    daily_exits: np.ndarray  # of all groups: days by bands by exits


class MonthSample(NamedTuple):
    """A sample of the pairs of a row and a month in which it is at risk."""

    rows: np.ndarray
    months: np.ndarray  # indices into `grid`
    spells: CalendarSpells  # one for each pair
    grid: MonthGrid
    rate: float

    @classmethod
    def draw(cls, spells: CalendarSpells, codes: np.ndarray, grid: MonthGrid, rate: float) -> Self:
        """Sample each row's months systematically, from an offset that is a hash of the row."""
        end_keys = (1_000 * spells.end.astype(float)).astype(int)
        keys = (spells.origin.astype(np.int64) << 32) + end_keys
        for feature_codes in codes:
            keys = keys * 1_000_003 + feature_codes
        offsets = (pd.util.hash_array(keys) >> np.uint64(40)) / 2**24
        starts, stops = find_month_ranges(spells, grid)
        counts = np.ceil((stops - starts) * rate - offsets).astype(int)
        rows = np.repeat(np.arange(len(counts)), counts)
        ranks = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
        months = starts[rows] + ((ranks + offsets[rows]) / rate).astype(int)
        return cls(rows, np.minimum(months, stops[rows] - 1), spells.select_rows(rows), grid, rate)


class BatchHistory(NamedTuple):
    """What a fit keeps of one batch until it can compute the expected exits."""

    counts: MonthlyCounts
    sample: MonthSample  # its `rows` index `frame`
    frame: pd.DataFrame

    @classmethod
    def from_rows(
        cls,
        frame: pd.DataFrame,
        spells: CalendarSpells,
        codes: np.ndarray,
        schema: DateSchema,
        table_row_count: int,
    ) -> Self:
        grid, exit_count = MonthGrid.ending_on(schema.calendar_day), len(schema.exits) or 1
        counts = count_by_month(spells, grid, exit_count, np.zeros(len(frame), int), 1)
        sample = MonthSample.draw(spells, codes, grid, min(_SAMPLED_ROW_COUNT / table_row_count, 1))
        rows, indices = np.unique(sample.rows, return_inverse=True)
        return cls(counts, sample._replace(rows=indices), frame.iloc[rows])


def find_month_ranges(spells: CalendarSpells, grid: MonthGrid) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop indices of the months of `grid` in which each row is at risk."""
    last_days = np.minimum(spells.end, grid.last_day)
    starts = np.clip(to_months(spells.start) - grid.first_month, 0, grid.month_count)
    stops = np.maximum(to_months(last_days) + 1 - grid.first_month, starts)
    return starts, np.where(spells.start <= last_days, stops, starts)


def sum_by_index(indices: tuple, weights: np.ndarray, *shape: int) -> np.ndarray:
    """Return an array of `shape` that holds the sums of `weights` at `indices`."""
    flat_indices = np.ravel_multi_index(indices, shape)
    return np.bincount(flat_indices, weights, int(np.prod(shape))).astype(float).reshape(shape)


def count_by_month(
    spells: CalendarSpells, grid: MonthGrid, exit_count: int, groups: np.ndarray, group_count: int
) -> MonthlyCounts:
    """Return the counts of `spells`, whose group indices are `groups`, in each month of `grid`."""
    month_count, weights = grid.month_count, spells.weight
    origin_months = to_months(spells.origin) - grid.first_month
    starts, stops = find_month_ranges(spells, grid)

    def count_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        starts = starts.clip(0, month_count)
        changes = sum_by_index((groups, starts), weights, group_count, month_count + 1)
        changes -= sum_by_index((groups, stops.clip(starts, month_count)), weights, *changes.shape)
        return np.maximum(np.cumsum(changes, axis=1)[:, :-1], 0).round(6)

    at_least_age = [
        count_ranges(np.maximum(starts, origin_months + age), stops) for age in BAND_AGES
    ]
    at_risk = np.maximum(-np.diff(np.stack(at_least_age, axis=-1), append=0), 0)
    has_entered = spells.is_entrant & (spells.origin <= grid.last_day)
    stock_stops = np.where(spells.end > grid.last_day, month_count, stops - 1)
    stock_stops[spells.start > grid.last_day] = 0

    has_exited = (spells.exit != NO_EXIT) & (spells.end <= grid.last_day) & (stops > starts)
    rows = np.flatnonzero(has_exited)
    exit_months, exits, exit_weights = stops[rows] - 1, spells.exit[rows], weights[rows]
    bands = get_bands(exit_months - origin_months[rows])
    boundaries = to_whole_days(grid.boundaries)
    exit_days = to_whole_days(spells.end[rows]) - int(boundaries[0]) - 1
    monthly_indices = (groups[rows], exit_months, bands, exits)
    daily_shape = (np.ptp(boundaries), BAND_COUNT, exit_count)
    return MonthlyCounts(
        entries=count_ranges(origin_months, origin_months + has_entered),
        stock=count_ranges(starts, stock_stops),
        at_risk=at_risk,
        exits=sum_by_index(monthly_indices, exit_weights, *at_risk.shape, exit_count),
        daily_exits=sum_by_index((exit_days, bands, exits), exit_weights, *daily_shape),
    )
