"""Read a table of spells batch by batch, and run the checks that span its batches."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any, NamedTuple, Self
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from bayes_cnb._runtime.errors import InputError, InputWarning, warn
from bayes_cnb.io.columns import get_column, mask_missing_values, match_column_name
from bayes_cnb.io.dates import parse_timestamps
from bayes_cnb.io.frames import is_batched, map_batches, to_frame
from bayes_cnb.io.table import TableFile
from bayes_cnb.io.timestamps import localize
from bayes_cnb.io.writing import write_table
from bayes_cnb.spells import validation
from bayes_cnb.spells.contract import TableContract
from bayes_cnb.spells.links import link_table, needs_links, scan_table
from bayes_cnb.spells.parsing import OutcomeColumns, parse_nonnegative, read_durations
from bayes_cnb.spells.periods import (
    CONTINUED,
    INCOMPLETE_REASON,
    MERGED,
    MIN_HISTORY_DAYS,
    Periods,
    read_periods,
)
from bayes_cnb.spells.schema import EMPTY_GROUP, DateSchema, DurationSchema, Schema
from bayes_cnb.spells.spells import (
    CENSORED,
    ENDED,
    LEFT_OUT,
    NO_EXIT,
    DatedBatch,
    IndexEntries,
    InvalidRows,
    RowStatus,
    SpellBatch,
    Spells,
    SubjectIndexBuilder,
    count_statuses,
)
from bayes_cnb.spells.time_units import (
    DAYS_PER_UNIT,
    MISSING_DAY,
    compute_time_between,
    infer_unit,
    round_times,
    to_day_numbers,
)

# More invalid rows than both of these limits cannot be set aside without risk of bias.
_MAX_INVALID_COUNT = 20
_MAX_INVALID_PERCENT = 10
# The bounds of the calendar bands of constant weight, in half-lives before the extract date.
_BAND_AGES = np.array([12, 8, 6, 4, 3, 2, 1, 0])


class _BatchSummary(NamedTuple):
    """One batch's contribution to the checks of the whole table."""

    row_count: int
    unit: str | None
    invalid_table: pd.DataFrame | None  # None unless `set_aside` is set
    index_entries: IndexEntries | None
    date_statistics: validation.DateStatistics | None = None
    time_zone: str | None = None


@dataclass
class SpellSource[SchemaT: Schema]:
    """The spells of a table in memory, in a file or in Dask.

    After the first pass, `rules` and `unit` include what was inferred from the table, such as
    `register_start`. A fitted model stores them, and the `contract` of a table of dates.
    """

    table: Any  # a table in memory is read once, and held as its SpellBatch
    rules: SchemaT | None
    unit: str | None = None
    for_fitting: bool = False
    contract: TableContract | None = None
    is_validated: bool = False

    @classmethod
    def from_table(cls, table: Any, rules: SchemaT, for_fitting: bool = False) -> Self:
        """Open `table`. If `for_fitting`, a half-life splits spells into weighted segments."""
        is_in_memory = not is_batched(table)
        if is_in_memory:
            table = to_frame(table).copy(deep=False)
        if isinstance(table, TableFile) and not isinstance(rules.set_aside, bool):
            path = Path(rules.set_aside)
            if path.exists() and path.samefile(table.path):
                raise InputError(f"`set_aside` would overwrite the input {path}. Give a new path.")
        contract = None
        if isinstance(rules, DateSchema) and needs_links(rules):
            scan = scan_table(table, rules, merge_episodes=bool(rules.continue_codes))
            table, linked_rules = link_table(table, rules, scan)
            if for_fitting:
                _validate_history_length(linked_rules)
                contract = TableContract.measure(scan.statistics, rules, scan.subject_index)
            rules = linked_rules
            del scan
        source = cls(table, rules, rules.unit, for_fitting, contract)
        if is_in_memory:
            [source.table] = source._validate_batches([_read_batch(table, rules, for_fitting)])
        return source

    @property
    def batch(self) -> SpellBatch:
        """The only batch of a table in memory."""
        return SpellBatch(*self.table[:3])

    def map_batches[Result](
        self, function: Callable[[SpellBatch | DatedBatch], Result], description: str
    ) -> Iterator[Result]:
        """Apply `function` to each batch. The first pass ends by validating the whole table."""
        if self.rules is None or isinstance(self.table, SpellBatch | DatedBatch):
            return map(function, [self.table])
        rules = replace(self.rules, trust_spells=True) if self.is_validated else self.rules
        for_fitting = self.for_fitting  # Dask serializes the closure, so it must not hold `self`

        def process_batch(frame: pd.DataFrame) -> tuple[Result, _BatchSummary]:
            batch, summary = _read_batch(frame, rules, for_fitting)
            return function(batch), summary

        if self.is_validated:
            return iter(map_batches(self.table, lambda frame: process_batch(frame)[0], description))
        return self._validate_batches(map_batches(self.table, process_batch, description))

    def _validate_batches[Result](
        self, results: Iterable[tuple[Result, _BatchSummary]]
    ) -> Iterator[Result]:
        """Yield each result, and validate the table after the last."""
        rules = self.rules
        assert rules is not None
        index_builder, summaries = SubjectIndexBuilder(), []
        for result, summary in results:
            if summary.index_entries is not None:
                index_builder.add(summary.index_entries)
            summaries.append(summary._replace(index_entries=None))
            yield result

        self.unit = summaries[-1].unit if summaries else self.unit
        changes: dict[str, Any] = {"unit": self.unit, "set_aside": bool(rules.set_aside)}
        if isinstance(rules, DateSchema):
            if index_builder.row_labels:
                validation.validate_subjects(index_builder.build(), rules)
            statistics = reduce(add, (summary.date_statistics for summary in summaries))
            assert statistics is not None
            validation.validate_extract_date(statistics, rules)
            if self.for_fitting and self.contract is None:
                self.contract = TableContract.measure(statistics, rules)
            time_zones = filter(None, [rules.time_zone, *(batch.time_zone for batch in summaries)])
            changes |= {"inherited_date": None, "time_zone": next(time_zones, None)}
        elif index_builder.row_labels and not rules.trust_spells:
            validation.validate_no_snapshots(index_builder.build())
        _report_set_aside(summaries, rules.set_aside)
        self.rules, self.is_validated = replace(rules, **changes), True


def _validate_history_length(schema: DateSchema) -> None:
    """Raise `InputError` if history features are requested from too short a register."""
    if "history" not in schema.derive:
        return
    register_days = schema.extract_day - to_day_numbers(str(schema.register_start))
    if 0 < register_days <= MIN_HISTORY_DAYS:
        raise InputError(
            "history needs more than half a year of register: this one runs from "
            f"{schema.register_start} to {schema.extract_date}. Remove history from `derive`."
        )


def _report_set_aside(summaries: list[_BatchSummary], set_aside: bool | str | Path) -> None:
    """Report the invalid rows, and write them to `set_aside` if it is a path."""
    tables = [summary.invalid_table for summary in summaries if summary.invalid_table is not None]
    if not tables:
        return
    invalid_table, location = pd.concat([*filter(len, tables)] or tables[:1]), ""
    if not isinstance(set_aside, bool):
        # An empty file is written too, so that the file of an earlier run cannot mislead.
        write_table([invalid_table], set_aside)
        location = f" They are in {set_aside}."
    row_count = sum(summary.row_count for summary in summaries)
    report_invalid_rows(Counter(invalid_table["bad_row_reason"]), row_count, location)


def report_invalid_rows(
    reason_counts: Counter[str], row_count: int, location: str = "", has_limit: bool = True
) -> None:
    """Warn of the rows that were set aside, or raise `InputError` if there are too many."""
    invalid_count = reason_counts.total()
    if invalid_count == 0:
        return
    reasons = "; ".join(f"{reason} ({count:,})" for reason, count in reason_counts.most_common())
    subject = f"{invalid_count:,} of the {row_count:,} rows"
    max_count = max(_MAX_INVALID_COUNT, row_count * _MAX_INVALID_PERCENT / 100)
    if has_limit and invalid_count > max_count:
        raise InputError(
            f"{subject} are invalid, too many to set aside without biasing the rest: "
            f"{reasons}.{location} Correct them, or remove them from the table."
        )
    warn(f"{subject} were set aside: {reasons}.{location}", InputWarning)


def _read_batch(
    frame: pd.DataFrame, schema: Schema, for_fitting: bool
) -> tuple[SpellBatch | DatedBatch, _BatchSummary]:
    if isinstance(schema, DurationSchema):
        return _read_duration_batch(frame, schema)
    return _read_date_batch(frame, schema, for_fitting)


def _read_duration_batch(
    frame: pd.DataFrame, schema: DurationSchema
) -> tuple[SpellBatch, _BatchSummary]:
    frame = mask_missing_values(to_frame(frame), schema.missing)
    event, exit = (None, schema.event) if schema.has_codes else (schema.event, None)
    names = (schema.duration, event, schema.entry, schema.weight, exit, schema.duration_upper)
    columns = OutcomeColumns(*(None if name is None else get_column(frame, name) for name in names))
    invalid_rows = InvalidRows(len(frame), bool(schema.set_aside))
    batch = read_durations(frame, columns, schema, invalid_rows)
    spells, index_entries = batch.spells, None
    if spells.person is not None and not schema.trust_spells:
        entries = np.zeros(len(spells), np.float32) if spells.entry is None else spells.entry
        index_columns = {
            "person": spells.person,
            "event": spells.event,
            "start": entries.astype(np.float32, copy=False),
            "end": spells.duration.astype(np.float32),
        }
        index_entries = IndexEntries(batch.frame.index, index_columns)
    unit = infer_unit(columns.duration, schema.unit)
    return batch, _BatchSummary(len(frame), unit, invalid_rows.tabulate(frame), index_entries)


def _read_date_batch(
    frame: pd.DataFrame, schema: DateSchema, for_fitting: bool
) -> tuple[SpellBatch | DatedBatch, _BatchSummary]:
    """Read a batch of dates. A later episode is a row with delayed entry into its spell."""
    episodes = read_periods(frame, schema)
    episodes.validate_times_of_day()
    periods = episodes.apply_links()
    day_spells, statuses = _build_day_spells(episodes, periods)
    account, is_used = count_statuses(day_spells, statuses, periods.invalid_rows)

    index_entries, time_zone = None, periods.axis.time_zone
    if periods.person is not None and not periods.links:  # linking has validated the subjects
        index_entries = periods.build_index_entries(person=periods.person * is_used)
    summary = _BatchSummary(
        row_count=len(periods.frame),
        unit=schema.unit,
        invalid_table=periods.invalid_rows.tabulate(periods.frame),
        index_entries=index_entries,
        date_statistics=episodes.compute_statistics(),
        # A fixed offset other than UTC may be only one season's, so it is not stored.
        time_zone=str(time_zone) if isinstance(time_zone, ZoneInfo) or time_zone == UTC else None,
    )

    frame, origin = periods.derive_features(), periods.origin
    if schema.continue_codes:  # a row ends when the last episode merged into it does
        end_times = pd.Series(periods.axis.to_local_times(periods.end), frame.index)
        frame = frame.copy(deep=False)
        end_name = match_column_name(frame.columns, schema.end)
        frame[end_name] = localize(end_times, time_zone) if time_zone else end_times
    calendar = None
    if for_fitting:
        exit_indices = 0 if day_spells.exit is None else day_spells.exit.view(np.int8)
        exits = np.where(day_spells.event, exit_indices, np.int8(NO_EXIT))
        calendar = periods.to_calendar(day_spells.entry_times, exits, day_spells.weight)
    if not is_used.all():
        frame, day_spells, origin = frame[is_used], day_spells[is_used], origin[is_used]
        calendar = calendar and calendar.select_rows(is_used)
    has_entries = schema.window_start is not None or bool(schema.continue_codes)
    if calendar and schema.half_life is not None:
        rows, day_spells = _split_by_recency(day_spells, schema)
        frame, origin, calendar = frame.iloc[rows], origin[rows], calendar.select_rows(rows)
        calendar.weight[np.diff(rows, prepend=-1) == 0] = 0  # a spell counts once
        has_entries = True

    def convert_days(days: np.ndarray) -> np.ndarray:
        return round_times(compute_time_between(origin, days, schema.unit))

    entries = convert_days(day_spells.entry_times) if has_entries else None
    spells = replace(day_spells, duration=convert_days(day_spells.duration), entry=entries)
    if spells.duration_lower is not None:
        spells = replace(spells, duration_lower=convert_days(spells.duration_lower))
        spells = spells.clip_lower_bounds()
    if calendar:
        return DatedBatch(frame, spells, account, calendar), summary
    return SpellBatch(frame, spells, account), summary


def _build_day_spells(episodes: Periods, periods: Periods) -> tuple[Spells, list[RowStatus]]:
    """Return spells whose times are day numbers, and the statuses of their rows.

    `periods` are the `episodes` after merging, so their end dates and exit codes may differ.
    """
    schema, frame, start, end = periods.schema, periods.frame, periods.start, periods.end
    extract_day, invalid_rows = schema.extract_day, periods.invalid_rows
    weights = np.ones(len(frame))
    if schema.weight is not None:
        column = get_column(frame, schema.weight)
        weights = parse_nonnegative(column, frame.index, "weight", invalid_rows)

    is_closed = end <= extract_day
    is_merged, is_continued = periods.has_role(MERGED), periods.has_role(CONTINUED)
    statuses = [
        RowStatus(LEFT_OUT, "started after the extract date", start > extract_day),
        RowStatus(LEFT_OUT, "joined to the episode before it", is_merged),
    ]
    if schema.window_start is not None:
        window_day = periods.axis.convert_date(schema.window_start)
        is_before_window = (periods.origin < window_day) & (end <= window_day)
        statuses.append(RowStatus(LEFT_OUT, "ended by the window start", is_before_window))
        start = np.maximum(start, window_day)
    statuses.append(RowStatus(CENSORED, "still running at the extract date", ~is_closed))
    statuses.append(RowStatus(CENSORED, "goes on in the next episode", is_continued))

    events, exits, code_statuses = is_closed, None, [RowStatus(ENDED, "has an end date", is_closed)]
    if schema.exit is not None:
        episodes.validate_exit_codes()
        invalid_rows.add(is_closed & (periods.groups == EMPTY_GROUP), INCOMPLETE_REASON)
        groups = np.where(is_closed, periods.groups, EMPTY_GROUP)
        exit_name = match_column_name(frame.columns, schema.exit)
        events, exits, code_statuses = schema.decode_groups(exit_name, groups)
    spells = Spells(np.minimum(end, extract_day), events, weights, start, exits, periods.person)
    if schema.last_seen is not None:
        last_seen = _read_last_seen(periods, ~is_merged & ~is_continued & (start <= extract_day))
        lower = np.where(last_seen < MISSING_DAY, np.maximum(last_seen, start), spells.duration)
        lower = np.minimum(lower, spells.duration)
        durations = np.where(events, spells.duration, lower)
        spells = replace(spells, duration=durations, duration_lower=lower)
    return spells, statuses + code_statuses


def _read_last_seen(periods: Periods, is_used: np.ndarray) -> np.ndarray:
    """Return the validated day numbers of `last_seen`, with MISSING_DAY unless the row is used."""
    schema, name = periods.schema, str(periods.schema.last_seen)
    # The columns are parsed together, because they share their order of day and month.
    columns = [get_column(periods.frame, column) for column in (schema.start, schema.end, name)]
    timestamps, _ = parse_timestamps(columns, schema.date_order)
    days = periods.axis.convert(timestamps[-1])
    has_date = is_used & (days < MISSING_DAY) & ~periods.invalid_rows.mask
    constraints = {
        f"must not be before column {schema.start!r}": days < periods.origin,
        f"must not be after column {schema.end!r}": days > periods.end,
        f"must not be after `extract_date`, {schema.extract_date}": days > schema.extract_day,
    }
    for constraint, is_violated in constraints.items():
        periods.reject(name, has_date & is_violated, constraint)
    return np.where(has_date, days, MISSING_DAY)


def _split_by_recency(spells: Spells, schema: DateSchema) -> tuple[np.ndarray, Spells]:
    """Split spells in day numbers at the calendar bands; return each segment's row, and segments.

    A segment's weight is its band's mean of 2^(−age / half_life), relative to the newest band.
    Weighting whole spells by their start would instead discount the long spells that still run.
    """
    assert spells.entry is not None and schema.half_life is not None
    cut_ages = np.rint(_BAND_AGES[1:-1] * schema.half_life * DAYS_PER_UNIT[schema.unit])
    cut_days = schema.extract_day - cut_ages.astype(np.int64)
    band_means = np.diff(0.5**_BAND_AGES) / -np.diff(_BAND_AGES)
    band_weights = band_means / band_means[-1]

    first_bands = cut_days.searchsorted(spells.entry, "right")
    last_bands = np.maximum(cut_days.searchsorted(spells.duration), first_bands)
    segment_counts = last_bands - first_bands + 1
    rows = np.repeat(np.arange(len(spells)), segment_counts)
    later_segment_counts = np.cumsum(segment_counts)[rows] - 1 - np.arange(len(rows))
    bands = last_bands[rows] - later_segment_counts
    is_first, is_last = bands == first_bands[rows], bands == last_bands[rows]

    # A row with no id is a subject of its own. The salt keeps it distinct across batches.
    row_numbers = np.arange(len(spells))
    salt = (spells.entry.astype(np.int64) @ row_numbers + int(spells.duration.sum())) << 32
    subjects = pd.util.hash_array(salt + row_numbers)
    if spells.person is not None:
        subjects = np.where(spells.person == 0, subjects, spells.person)
    return rows, Spells(
        duration=np.where(is_last, spells.duration[rows], cut_days.take(bands, mode="clip")),
        event=spells.event[rows] & is_last,
        weight=spells.weight[rows] * band_weights[bands],
        entry=np.where(is_first, spells.entry[rows], cut_days[bands - 1]),
        exit=None if spells.exit is None else spells.exit[rows] * is_last,
        person=subjects[rows],
    )
