"""Plausibility checks of a table: its extract date, its values, and each subject's rows."""

import math
import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bayes_cnb._runtime.errors import InputError, format_invalid_values
from bayes_cnb.io.columns import format_number, match_column_name
from bayes_cnb.spells.schema import EMPTY_GROUP, UNLISTED_GROUP, DateSchema, Schema
from bayes_cnb.spells.spells import ENDED, SubjectIndex
from bayes_cnb.spells.time_units import DAYS_PER_UNIT, format_day

TRUST_REMEDY = "If the spells are correct as they are, set `trust_spells`."
MIN_EVIDENCE_ROWS = 20  # a pattern in fewer rows may be chance
_MIN_PLACEHOLDER_RATIO = 3  # of a typical placeholder to the next longest duration
_PLACEHOLDER_PATTERN = re.compile(r"9{2,}(\.9+)?|9{2,}[78]|8{3,}|7{3,}|32767|65535")
_MAX_EPISODE_GAP_DAYS = 31  # an end date may be the last day or the last month of its episode


@dataclass(frozen=True)
class DateStatistics:
    """Counts of the valid rows' dates relative to the extract date. Batches are added with `+`."""

    start_counts: pd.Series  # rows by day number
    end_counts: pd.Series
    running_count: int  # on the extract date
    future_count: int  # rows with a start or an event after the extract date
    ended_counts: pd.Series  # rows that end before the extract date, by code group
    open_counts: pd.Series  # rows with no end date, by code group

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.start_counts.add(other.start_counts, fill_value=0),
            self.end_counts.add(other.end_counts, fill_value=0),
            self.running_count + other.running_count,
            self.future_count + other.future_count,
            self.ended_counts.add(other.ended_counts, fill_value=0),
            self.open_counts.add(other.open_counts, fill_value=0),
        )

    @property
    def last_date(self) -> str:
        return format_day(self.start_counts.index.union(self.end_counts.index).max())


def validate_extract_date(statistics: DateStatistics, schema: DateSchema) -> None:
    """Raise `InputError` if the extract date is too late, or is inherited and too early.

    An early date that the caller chose is valid: it defines a back-test.
    """
    remedy = "Give the date of the extract as `extract_date`."
    is_inherited = schema.inherited_date == schema.extract_date
    min_future_count = max(MIN_EVIDENCE_ROWS / 2, statistics.start_counts.sum() / 100)
    if is_inherited and statistics.future_count >= min_future_count:
        raise InputError(
            f"this table is newer than the model's extract date, {schema.extract_date}: "
            f"{statistics.future_count:,} spells start or end after it, and its last date is "
            f"{statistics.last_date}. {remedy}"
        )
    if not schema.trust_spells and (evidence := detect_stale_table(statistics, schema)):
        raise InputError(f"the extract date seems too late: {evidence}. {remedy} {TRUST_REMEDY}")


def detect_stale_table(statistics: DateStatistics, schema: DateSchema) -> str | None:
    """Return the evidence if exits stop abruptly long before the extract date, or else None."""
    extract_day, all_end_counts = schema.extract_day, statistics.end_counts
    end_counts = all_end_counts[all_end_counts.index <= extract_day].sort_index(ascending=False)
    has_few_rows = min(end_counts.sum(), 2 * statistics.running_count) < MIN_EVIDENCE_ROWS
    has_future_ends = all_end_counts.sum() - end_counts.sum() >= MIN_EVIDENCE_ROWS
    if has_few_rows or has_future_ends or len(end_counts) < 3:
        return None
    end_days = end_counts.index.to_numpy()  # latest first
    cumulative_counts = end_counts.cumsum().to_numpy()
    last_end_day = end_days[0]
    recent_exit_span = last_end_day - end_days[cumulative_counts.searchsorted(MIN_EVIDENCE_ROWS)]
    # Dates rounded to a month or a year, and seasonal exits, cause gaps in valid tables too.
    recent_day_count = cumulative_counts.searchsorted(0.9 * cumulative_counts[-1]) + 2
    max_earlier_gap = np.max(-np.diff(end_days[:recent_day_count]), initial=0)
    # Exits from a closed cohort become rarer over time, so a gap there is weaker evidence.
    is_open_cohort = statistics.start_counts.index.max() >= last_end_day - recent_exit_span
    span_multiplier = 2 if is_open_cohort else 10
    min_gap = 7 if schema.keeps_time_of_day else 62
    max_gap = max(min_gap, 1.5 * max_earlier_gap, span_multiplier * recent_exit_span)
    if extract_day - last_end_day <= max_gap:
        return None
    return (
        f"{statistics.running_count:,} spells would be running on {schema.extract_date}, but none "
        f"has ended since {format_day(last_end_day)}, and the last date in the table is "
        f"{statistics.last_date}"
    )


def validate_no_placeholder_durations(durations: np.ndarray, index: pd.Index, name: str) -> None:
    """Raise `InputError` if up to three values lie so far above the rest as 99999999 does."""
    longest = durations.max(initial=0)
    for _ in range(3):
        is_shorter = durations < longest
        upper_bound, longest = longest, durations.max(initial=0, where=is_shorter)
        if upper_bound < _MIN_PLACEHOLDER_RATIO * longest:
            continue
        if np.count_nonzero(is_shorter) < MIN_EVIDENCE_ROWS or longest == 0:
            return
        # The heavier the tail of the other durations, the larger a gap can be by chance.
        tail_ratio = longest / np.median(durations[is_shorter & (durations > 0)])
        is_typical = _PLACEHOLDER_PATTERN.fullmatch(format_number(upper_bound))
        if is_typical or upper_bound > longest * max(100, tail_ratio**2):
            values = pd.Series(durations, index)[~is_shorter].map(format_number)
            raise InputError(
                f"column {name!r} holds a duration that looks like a placeholder, since the "
                f"next longest is {longest:g}: {format_invalid_values(values)}. Correct or remove "
                "those rows, or list the value in `missing` and set `set_aside`; or, if it is "
                "real, set `trust_spells` (in Python, fields of Durations)."
            )


def validate_frequency_weights(frame: pd.DataFrame, weights: np.ndarray, schema: Schema) -> None:
    """Raise `InputError` if integer weights of an undeclared kind cannot plausibly be counts.

    A table of counts has one row for each combination of values. It either fills much of the grid
    of combinations or, where that grid is fine, has many counts of 1.
    """
    if len(weights) < MIN_EVIDENCE_ROWS or np.median(weights) < 5 or (weights == 1).mean() >= 0.1:
        return
    weight_name = match_column_name(frame.columns, str(schema.weight))
    rows = frame.drop(columns=[weight_name, *schema.derived_columns], errors="ignore")
    combination_count = math.prod(rows.nunique(dropna=False).tolist())
    if combination_count > 20 * len(rows) or rows.duplicated().mean() > 0.02:
        raise InputError(
            f"column {weight_name!r} holds whole numbers from {weights.min():,.0f} to "
            f"{weights.max():,.0f}, but the rows look like single people, not like a table of "
            "counts. For survey weights, set `sampling_weights`. If each row does stand for so "
            "many spells, set it to False (at the command line, `frequency_weights`)."
        )


def validate_subjects(index: SubjectIndex, schema: DateSchema) -> None:
    """Validate each subject's valid rows together. Fitting and scoring both call this."""
    if not schema.set_aside:
        _validate_sequence(index, schema)
    if not schema.trust_spells:
        _validate_no_undeclared_episodes(index, schema)


def _validate_sequence(index: SubjectIndex, schema: DateSchema) -> None:
    """Raise `InputError` if a subject's rows repeat or overlap, or if an episode is missing."""
    start, end = index["start"], index["end"]
    is_duplicate = (start[1:] == start[:-1]) & (end[1:] == end[:-1]) & ~index["continues"][:-1]
    is_conflict = index.has_next & (is_duplicate | (start[1:] < end[:-1]))
    if is_conflict.any():
        raise InputError(
            "spells with the same id must not overlap or repeat: they do in "
            f"{index.format_pairs(is_conflict)}, by column {schema.id!r}. Merge them or remove the "
            "repeats; of snapshots of one spell, keep the latest. A few can be excluded with "
            "`set_aside`."
        )
    has_gap = find_episode_gaps(index)
    if has_gap.any():
        raise InputError(
            "after a continue code the id's next row must start immediately: over a month passes "
            f"between {index.format_pairs(has_gap)}. Add the missing episode, or correct the code; "
            "or exclude such persons with `set_aside`."
        )


def find_episode_gaps(index: SubjectIndex) -> np.ndarray:
    """Return, for each row but the last, whether the episode that should follow it is missing."""
    gap_days = index["start"][1:] - index["end"][:-1]
    return index.has_next & index["continues"][:-1] & (gap_days > _MAX_EPISODE_GAP_DAYS)


def _validate_no_undeclared_episodes(index: SubjectIndex, schema: DateSchema) -> None:
    """Raise `InputError` if a code is almost always followed at once by the subject's next row."""
    gap_days = index["start"][1:] - index["end"][:-1]
    max_gap_days = 1.001 * DAYS_PER_UNIT["minutes"] if schema.keeps_time_of_day else 1
    is_adjacent = (gap_days >= 0) & (gap_days <= max_gap_days)
    is_adjacent &= index.has_next & ~index["continues"][:-1]
    groups, code_groups = index["group"][:-1], schema.code_groups
    # With recurrent events, every event starts the next spell at once, so adjacency is expected.
    has_one_event = sum(group.outcome == ENDED for group in code_groups) <= 1
    may_be_recurrent = has_one_event or is_adjacent.sum() >= 0.9 * index.closed_counts.sum()
    for group_index, count in pd.Series(groups[is_adjacent]).value_counts().items():
        closed_count = index.closed_counts[group_index]
        fraction = count / closed_count
        is_mostly_adjacent = fraction >= 0.8 and count >= MIN_EVIDENCE_ROWS / 4
        if schema.exit is None:
            is_suspect = fraction >= 0.3 and count >= 5 * MIN_EVIDENCE_ROWS
            description = "an end date"
        elif group_index in (EMPTY_GROUP, UNLISTED_GROUP):
            is_suspect = is_mostly_adjacent and group_index == UNLISTED_GROUP
            description = f"an unlisted code in column {schema.exit!r}"
        else:
            group = code_groups[group_index]
            is_split = fraction >= 0.95 and count >= MIN_EVIDENCE_ROWS and not may_be_recurrent
            is_suspect = is_split if group.outcome == ENDED else is_mostly_adjacent
            description = f"the code {group.name!r}"
        if is_suspect:
            examples = index.format_pairs(is_adjacent & (groups == group_index))
            raise InputError(
                f"these rows look like episodes of longer spells: after {count:,} of the "
                f"{closed_count:,.0f} rows with {description}, the same id starts again at once, "
                f"as in {examples}. Join them by listing the code in `continue_codes`. "
                f"{TRUST_REMEDY}"
            )


def validate_no_snapshots(index: SubjectIndex) -> None:
    """Raise `InputError` if a subject's rows look like repeated observations of one spell.

    Their durations then grow in equal steps, or only the longest row has the event.
    """
    durations, events = index["end"], index["event"]
    pair_count = index.has_next.sum()
    steps = np.diff(durations)
    is_growing = index.has_next & (steps > 0) & (index["start"][1:] < durations[:-1])
    if is_growing.sum() < max(MIN_EVIDENCE_ROWS / 2, 0.8 * pair_count):
        return
    median_step = np.median(steps[is_growing])
    is_last = ~np.append(index.has_next, False)
    subject_count = is_last.sum()
    is_regular = is_growing & (np.abs(steps - median_step) <= 0.15 * median_step)
    if pair_count < 3 * subject_count:  # with more rows, the event may be copied into each
        is_regular &= ~events[:-1]
    has_regular_steps = is_regular.sum() >= 0.8 * pair_count
    min_last_events = max(MIN_EVIDENCE_ROWS, 50 * events[~is_last].sum())
    if has_regular_steps or events[is_last].sum() >= min_last_events:
        raise InputError(
            f"these rows look like snapshots of the same spells: {subject_count:,} ids have "
            f"several rows whose durations grow, typically by {median_step:g}, as in "
            f"{index.format_pairs(is_growing)}. Keep the latest row of each spell, or give each "
            f"row the duration of the previous row as its `entry`. {TRUST_REMEDY}"
        )


def validate_one_running_spell(index: SubjectIndex, schema: DateSchema) -> None:
    """Raise `InputError` if a subject has two valid rows that are running on the extract date."""
    is_running = (index["start"] <= schema.extract_day) & (index["end"] > schema.extract_day)
    running = index.select_rows(is_running)
    if running.has_next.any():
        raise InputError(
            f"a person can have only one running spell, but on {schema.extract_date} column "
            f"{schema.id!r} holds the same id twice, in {running.format_pairs(running.has_next)}. "
            "Close the older spell, or remove the repeat."
        )
