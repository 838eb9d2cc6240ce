"""A scoring table in memory as encoded rows in groups, and the monthly history that it shows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from bayes_cnb.forecast.batches import Batch, ScoringBatches, ScoringOptions
from bayes_cnb.forecast.column_types import declare_outcome_columns, restrict_columns
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.series import CalendarSeries, History, find_observed_days, sum_probabilities
from bayes_cnb.io.columns import encode_labels, format_label, get_column, normalize_label
from bayes_cnb.io.frames import Table, to_frame
from bayes_cnb.spells.monthly import (
    MonthGrid,
    MonthSample,
    count_by_month,
    find_month_ranges,
    to_whole_days,
)
from bayes_cnb.spells.rules import Dates
from bayes_cnb.spells.spells import NO_EXIT, CalendarSpells
from bayes_cnb.spells.time_units import compute_time_between, to_day_numbers

YEAR_DAYS = 365
_MAX_SAMPLE_SIZE = 600_000  # pairs of a row and a month for which the expected exits are computed
_STOCK_TOLERANCE = 0.05  # relative; within it, a table is the register that the model was fitted on


@dataclass(frozen=True)
class Register:
    """The rows of a table that are running or, with a date, have ended by then."""

    fitted: Fitted
    codes: np.ndarray
    weights: np.ndarray
    elapsed: np.ndarray  # since the start; −1 for a spell that starts now
    is_running: np.ndarray
    groups: np.ndarray
    group_keys: pd.DataFrame  # one row per group, with the columns of `by`
    spells: CalendarSpells | None  # None without `as_of`
    day: float  # `as_of`, as in `TimeAxis.to_calendar_days`
    weight_scale: float  # independent spells per unit of weight
    has_exits: bool  # whether the table shows how its spells ended

    @property
    def group_count(self) -> int:
        return len(self.group_keys)

    def sum_weights(self, mask: np.ndarray) -> np.ndarray:
        """Return the weight of the rows in `mask`, by group."""
        return np.bincount(self.groups, self.weights * mask, self.group_count).astype(float)

    def find_groups(self, keys: pd.DataFrame) -> np.ndarray:
        """Return the group index of each row of `keys`, or −1. Case and spacing are ignored."""
        indices = {key: index for index, key in enumerate(_normalize_keys(self.group_keys))}
        return np.array([indices.get(key, -1) for key in _normalize_keys(keys)], int)

    def rewind(self, day: float) -> Self:
        """Return the register as of the earlier `day`, with the same groups, for its history."""
        assert self.spells is not None
        rows = np.flatnonzero(self.spells.start <= day)
        spells = self.spells.select_rows(rows)
        return replace(
            self,
            codes=self.codes[:, rows],
            weights=self.weights[rows],
            elapsed=compute_time_between(spells.origin, np.array(day), str(self.fitted.unit)),
            is_running=spells.is_running(day),
            groups=self.groups[rows],
            spells=spells,
            day=day,
        )

    @property
    def min_day(self) -> float:
        """The day after the fit's `window_start`, or −∞ if it has none before `day`."""
        rules = self.fitted.rules
        if not isinstance(rules, Dates) or rules.window_start is None:
            return -np.inf
        window_day = int(to_day_numbers(str(rules.window_start)))
        return window_day + 1 if window_day < self.day else -np.inf

    @cached_property
    def window(self) -> tuple[float, float]:
        """The first and last day on which the table holds every spell, judging by the ended ones.

        If none has ended, the first is the day after `day`.
        """
        if self.spells is None or self.is_running.all():
            return self.day + 1, self.day
        ends = to_whole_days(self.spells.end[~self.is_running])
        first_day, last_day = find_observed_days(np.bincount(ends - ends.min()), int(ends.min()))
        return max(first_day, self.min_day), min(last_day, self.day)

    def count_history(self, grid: MonthGrid, by_group: bool, bulk_days: np.ndarray) -> History:
        """Return the counts in the months of `grid`. Exits on `bulk_days` count as censoring."""
        assert self.spells is not None and self.fitted.unit is not None
        # A table that selects ended spells by their start shows only the survivors of older ones.
        first_origin = self.spells.origin[~self.is_running].min(initial=self.day)
        is_used = (self.spells.end > grid.boundaries[0]) & (self.spells.origin >= first_origin)
        rows = np.flatnonzero(is_used)
        spells, codes = self.spells.select_rows(rows), self.codes[:, rows]
        spells.exit[np.isin(to_whole_days(spells.end), bulk_days)] = NO_EXIT
        groups, group_count = self.groups[rows] * by_group, self.group_count if by_group else 1
        counts = count_by_month(spells, grid, self.fitted.grid.exit_count, groups, group_count)

        starts, stops = find_month_ranges(spells, grid)
        rate = min(_MAX_SAMPLE_SIZE / max((stops - starts).sum(), 1), 1.0)
        sample = MonthSample.draw(spells, codes, grid, rate)
        predictor, unit = self.fitted.predictors.point, self.fitted.unit
        codes, groups = codes[:, sample.rows], groups[sample.rows]
        sums = sum_probabilities(sample, predictor, codes, unit, groups, group_count)
        return History(counts, sums * self.has_exits, rate)

    def build_series(self, first_day: float, entry_rate: float = 0.0) -> CalendarSeries:
        """Return the table's own series, from `first_day` or from the start of its window."""
        first_day, last_day = max(first_day, self.window[0]), self.window[1]
        grid = MonthGrid.ending_on(last_day).start_from(min(first_day, last_day))
        history = self.count_history(grid, False, np.empty(0))
        return CalendarSeries.from_history(history, grid, first_day, self.weight_scale, entry_rate)

    def continues(self, series: CalendarSeries) -> bool:
        """Return whether the table had the same stock as `series` on the last day of that."""
        if self.spells is None or len(series.stock) == 0:
            return False
        stock = self.weights @ self.spells.is_running(series.grid.last_day)
        return bool(abs(stock - series.stock[-1]) <= 5 + _STOCK_TOLERANCE * stock)

    def extend_series(self, series: CalendarSeries) -> CalendarSeries:
        """Return `series`, which the table `continues`, with the table's later months."""
        last_day = series.grid.last_day
        if self.window[1] <= last_day or self.window[0] > last_day + 1:
            return series
        # The year before is read again, because bulk closures are found against typical months.
        first_day = max(last_day - YEAR_DAYS, int(series.grid.boundaries[0]) + 1)
        return series.extend(self.build_series(first_day, series.entry_rate))

    def resolve_series(self) -> tuple[CalendarSeries, CalendarSeries | None]:
        """Return the series that forecasts the hazards, and the one for the inflow, if any."""
        stored = self.fitted.calendar and self.fitted.calendar.truncate(self.day)
        if stored and self.continues(stored):
            series = self.extend_series(stored)
            return series, series
        series = self.build_series(self.window[0])
        inflow_series = series if series.entry_rate else None
        is_sufficient = series.grid.month_count >= 12 and self.has_exits
        return series if is_sufficient else stored or series, inflow_series


def list_group_columns(by: str | Sequence[str] | None) -> list[str]:
    return [by] if isinstance(by, str) else [*dict.fromkeys(() if by is None else by)]


def find_last_start(table: Table, rules: Dates) -> pd.Timestamp:
    """Return the latest start date in `table`, which stands for an unknown extract date; or NaT."""
    dates_only = Dates(
        rules.start,
        rules.end,
        rules.extract_date,
        date_order=rules.date_order,
        missing=rules.missing,
    )
    frame = to_frame(declare_outcome_columns(restrict_columns(table), dates_only))
    return pd.Series(rules.parse_date_columns(frame)[0]).max()


def read_dated_register(
    fitted: Fitted,
    table: Table,
    as_of: Any,
    by: Sequence[str] = (),
    *,
    set_aside: bool = False,
    trust_spells: bool = False,
) -> Register:
    """Return the register of `table` on `as_of`, weighted if it has the fit's weight column."""
    options = ScoringOptions(
        as_of=as_of, extra_columns=by, weighted=True, set_aside=set_aside, trust_spells=trust_spells
    )
    return read_register(ScoringBatches(fitted, table, options), by)


def read_register(batches: ScoringBatches, by: Sequence[str] = ()) -> Register:
    """Gather the rows with positive weight from `batches`, and group them by the columns `by`."""
    fitted = batches.fitted
    has_date = batches.options.as_of is not None
    day = batches.date_rules.calendar_day if batches.date_rules and has_date else 0

    def read_columns(batch: Batch) -> tuple[Any, ...]:
        frame, codes, spells, mask = batch.frame, batch.codes, batch.spells, batch.is_running
        elapsed = np.full(len(frame), -1.0) if batch.elapsed is None else batch.elapsed
        if spells is not None and batch.time_since_start is not None:
            mask = mask | ((spells.end <= day) & (spells.weight > 0))
            frame, spells = frame[mask], spells.select_rows(mask)
            spells = spells._replace(exit=_decode_exits(fitted, frame, spells))
            codes, elapsed = fitted.design.encode(frame), batch.time_since_start[mask]
        keys = pd.DataFrame({name: get_column(frame, name).array for name in by}, range(len(frame)))
        weights = batches.read_weights(frame)
        return keys, codes, weights, elapsed, batch.is_running[mask], *(spells or ())

    key_frames, *array_batches = zip(*batches.map_batches(read_columns), strict=True)
    arrays = [*map(np.hstack, array_batches)]
    has_weight = arrays[1] > 0
    codes, weights, elapsed, is_running, *days = (values[..., has_weight] for values in arrays)
    spells = CalendarSpells(*days)._replace(weight=weights) if days else None
    groups, group_keys = index_groups(pd.concat(key_frames)[has_weight])
    return Register(
        fitted=fitted,
        codes=codes,
        weights=weights,
        elapsed=elapsed,
        is_running=is_running,
        groups=groups,
        group_keys=group_keys,
        spells=spells,
        day=day,
        weight_scale=fitted.calendar.weight_scale
        if fitted.calendar and batches.weight_column
        else 1.0,
        has_exits=spells is not None and bool((spells.exit[~is_running] != NO_EXIT).any()),
    )


def _decode_exits(fitted: Fitted, frame: pd.DataFrame, spells: CalendarSpells) -> np.ndarray:
    """Return the exit indices by the fit's codes; NO_EXIT if the table lacks their column."""
    rules = fitted.rules
    if not isinstance(rules, Dates) or rules.exit is None:
        return spells.exit
    if normalize_label(rules.exit) not in map(normalize_label, frame):
        return np.full_like(spells.exit, NO_EXIT)
    code_groups = rules.find_groups(get_column(frame, rules.exit))
    events, exits, _ = rules.decode_groups(rules.exit, code_groups)
    return np.where(events, 0 if exits is None else exits.astype(np.int8), np.int8(NO_EXIT))


def index_groups(keys: pd.DataFrame) -> tuple[np.ndarray, pd.DataFrame]:
    """Return each row's group index, and the sorted unique `keys`. Missing values form a group."""
    if keys.columns.empty:
        return np.zeros(len(keys), int), pd.DataFrame(index=range(1))
    keys = pd.DataFrame({name: _unify_spellings(keys[name]) for name in keys})
    groups = keys.groupby(list(keys), dropna=False).ngroup().to_numpy(int)
    _, first_rows = np.unique(groups, return_index=True)
    return groups, keys.iloc[first_rows].reset_index(drop=True)


def _normalize_keys(keys: pd.DataFrame) -> list[tuple[str, ...]]:
    rows = keys.astype(object).where(keys.notna(), "").to_numpy()
    return [tuple(normalize_label(format_label(value)) for value in row) for row in rows]


def _unify_spellings(column: pd.Series) -> pd.Series:
    """Replace labels that differ only in case or spacing by the most frequent, unpadded."""
    label_indices, labels = encode_labels(column)
    indices, first_rows, counts = np.unique(label_indices, return_index=True, return_counts=True)
    names = np.array([*labels, ""], object)[indices]
    spellings = pd.DataFrame({"count": -counts, "name": names, "row": first_rows}, indices)
    spellings = spellings.sort_values(["count", "name"])
    rows = spellings["row"].groupby(spellings["name"].map(normalize_label)).transform("first")
    column = column.iloc[rows.loc[label_indices].to_numpy()].reset_index(drop=True)
    first_values = column.iloc[first_rows]
    if any(isinstance(value, str) and value != value.strip() for value in first_values):
        return column.map(format_label, na_action="ignore")
    return column
