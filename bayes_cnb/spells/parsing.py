"""Read spells from outcome columns: durations, events or exit codes, entry times and weights."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_cnb._runtime.errors import (
    InputError,
    InputWarning,
    format_invalid_values,
    format_list,
    warn,
)
from bayes_cnb.io.columns import format_label, get_column, look_up_label, to_numbers
from bayes_cnb.io.dates import is_date_column, parse_timedeltas
from bayes_cnb.spells.schema import EMPTY_GROUP, DecodedOutcomes, DurationSchema
from bayes_cnb.spells.spells import (
    CENSORED,
    ENDED,
    InvalidRows,
    RowStatus,
    SpellBatch,
    Spells,
    count_statuses,
)
from bayes_cnb.spells.time_units import convert_to_unit, infer_unit, is_timedelta, round_times
from bayes_cnb.spells.validation import validate_no_placeholder_durations

# Labels are normalised before the lookup, which turns true and false into 1 and 0.
_EVENT_INDICATORS = {"1": True, "yes": True, "0": False, "no": False}
_STRICT = InvalidRows(0)  # raises on the first invalid row, so it never holds any state


class OutcomeColumns(NamedTuple):
    """The outcome arguments of a call. Each is a value per row, a column name or None."""

    duration: Any = None
    event: Any = None
    entry: Any = None
    sample_weight: Any = None
    exit: Any = None
    duration_upper: Any = None

    def resolve_names(self, frame: pd.DataFrame) -> OutcomeColumns:
        """Return a copy in which each column name is replaced by that column of `frame`."""
        values = (get_column(frame, value) if isinstance(value, str) else value for value in self)
        return OutcomeColumns(*values)


def read_durations(
    frame: pd.DataFrame,
    columns: OutcomeColumns,
    schema: DurationSchema,
    invalid_rows: InvalidRows = _STRICT,
) -> SpellBatch:
    """Return the rows that define a spell. `columns` hold values, and `schema` decodes the exit."""
    exits, statuses = None, list[RowStatus]()
    if columns.exit is not None:
        events, exits, statuses = _decode_exits(frame.index, columns, schema, invalid_rows)
        columns = columns._replace(event=events)
    spells = _parse_spells(frame.index, columns, schema.unit, invalid_rows)
    spells = replace(spells, exit=exits, person=schema.hash_ids(frame))
    statuses = statuses or [
        RowStatus(ENDED, "event", spells.event),
        RowStatus(CENSORED, "no event", ~spells.event),
    ]
    account, is_used = count_statuses(spells, statuses, invalid_rows)
    if not is_used.all():
        frame, spells = frame[is_used], spells[is_used]
    if not schema.trust_spells:
        validate_no_placeholder_durations(spells.duration, frame.index, schema.duration)
    return SpellBatch(frame, spells, account)


def align_exit_labels(
    index: pd.Index, columns: OutcomeColumns
) -> tuple[pd.Series, np.ndarray | None]:
    """Return the exit labels, masked where `columns.event` is false, and the event indicators."""
    labels = align_column(columns.exit, index, "exit")
    if columns.event is None:
        return labels, None
    events = _parse_events(columns.event, index, _STRICT)
    return labels.where(events), events


def _decode_exits(
    index: pd.Index, columns: OutcomeColumns, schema: DurationSchema, invalid_rows: InvalidRows
) -> DecodedOutcomes:
    codes, stated_events = align_exit_labels(index, columns)
    groups = schema.find_groups(codes)
    lacks_code = (groups == EMPTY_GROUP) & bool(schema.censor_codes or not schema.exits)
    schema.validate_codes_listed(codes, groups, lacks_code)
    invalid_rows.reject(codes, lacks_code, "must hold a code in every row")
    if stated_events is not None and (lacks_exit := stated_events & ~schema.is_event(groups)).any():
        raise InputError(
            f"{codes.name!r} must name the exit of every spell that ended: "
            f"{format_invalid_values(codes[lacks_exit])}. Correct or remove those rows."
        )
    return schema.decode_groups(codes.name, groups)


def _parse_spells(
    index: pd.Index, columns: OutcomeColumns, unit: str | None, invalid_rows: InvalidRows
) -> Spells:
    """Return the spells of the rows in `index`. If `columns.event` is None, every spell ended."""
    duration_column = align_column(columns.duration, index, "duration")
    unit = infer_unit(duration_column, unit)
    events = np.ones(len(index), bool)
    if columns.event is not None:
        events = _parse_events(columns.event, index, invalid_rows)
    weights = np.ones(len(index))
    if columns.sample_weight is not None:
        weights = parse_nonnegative(columns.sample_weight, index, "sample_weight", invalid_rows)
    lower_bounds = None
    if columns.duration_upper is None:
        durations = parse_times(duration_column, index, "duration", unit, invalid_rows)
    else:
        upper_column = align_column(columns.duration_upper, index, "duration_upper")
        stated_events = None if columns.event is None else events
        lower_bounds, durations, events = _parse_bounds(
            duration_column, upper_column, stated_events, unit, invalid_rows
        )
    spells = Spells(durations, events, weights, duration_lower=lower_bounds)
    if columns.entry is None:
        return spells

    entry_column = align_column(columns.entry, index, "entry")
    entries = parse_times(entry_column, index, "entry", unit, invalid_rows)
    is_tied = events & (entries == durations) & (entries > 0)
    if is_tied.any():
        # Where only rounding made the entry equal the duration, keep a nonzero time at risk.
        raw_entries = _parse_numbers(entry_column[is_tied], unit)
        raw_durations = _parse_numbers(duration_column[is_tied], unit)
        separable_rows = np.flatnonzero(is_tied)[raw_entries < raw_durations]
        entries[separable_rows] = np.nextafter(entries[separable_rows], 0)
        is_tied[separable_rows] = False
    invalid_rows.reject(
        entry_column,
        (entries > durations) | is_tied,
        "is the time that had passed when observation began, and must be less than the duration",
    )
    return replace(spells, entry=entries).clip_lower_bounds()


def _parse_bounds(
    lower_column: pd.Series,
    upper_column: pd.Series,
    events: np.ndarray | None,
    unit: str | None,
    invalid_rows: InvalidRows,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the lower bounds, durations and indicators of events that lie in (lower, upper].

    Below an upper bound, a missing lower bound is 0. An infinite upper bound means censoring.
    """
    is_unbounded = upper_column.isin([np.inf]).to_numpy()
    upper = round_times(_parse_numbers(upper_column.mask(is_unbounded), unit))
    lower = round_times(_parse_numbers(lower_column, unit))
    lower[np.isnan(lower) & (upper > 0)] = 0
    _validate_nonnegative(lower_column, lower, invalid_rows)
    if events is None:
        events = ~is_unbounded
        if 0 < (np.isnan(upper) & events).sum() < len(upper):
            warn(
                f"where column {upper_column.name!r} is missing, the spell is read as ending at "
                f"exactly {lower_column.name!r}. If those spells are censored, give `event`.",
                InputWarning,
            )
    is_interval = upper > lower
    invalid_rows.reject(upper_column, upper < lower, f"must be at least {lower_column.name!r}")
    invalid_rows.reject(upper_column, is_interval & ~events, "must be empty for a censored spell")
    invalid_rows.reject(upper_column, is_unbounded & events, "must be finite for an event")
    return np.where(is_interval, lower, np.nan), np.fmax(lower, upper), events


def align_column(values: Any, index: pd.Index, default_name: str) -> pd.Series:
    """Return `values` as a Series on `index`: a Series is aligned by label, others by position."""
    name = getattr(values, "name", None) or default_name
    if isinstance(values, pd.Series):
        if not values.index.equals(index):
            if not (values.index.is_unique and index.is_unique and index.isin(values.index).all()):
                raise InputError(
                    f"the index of {name!r} does not match the index of X. "
                    "Give both the same index, or pass an array to align them by position."
                )
            values = values.reindex(index)
        return values if values.name == name else values.rename(name)
    array = np.asarray(values)
    if array.dtype.kind == "U":  # a string array would hold a missing value as the text "nan"
        array = np.asarray(values, object)
    if array.shape != (len(index),):
        raise InputError(
            f"{name!r} must have one value for each of the {len(index):,} rows of X: "
            f"its shape is {array.shape}."
        )
    return pd.Series(array, index=index, name=name, copy=False)


def parse_nonnegative(
    values: Any, index: pd.Index, default_name: str, invalid_rows: InvalidRows = _STRICT
) -> np.ndarray:
    """Return one finite, non-negative number for each row of `index`."""
    column = align_column(values, index, default_name)
    numbers = _parse_numbers(column, None)
    _validate_nonnegative(column, numbers, invalid_rows)
    return numbers


def parse_times(
    values: Any,
    index: pd.Index,
    default_name: str,
    unit: str | None,
    invalid_rows: InvalidRows = _STRICT,
) -> np.ndarray:
    """Return one rounded time in `unit` for each row of `index`, from numbers or timedeltas."""
    column = align_column(values, index, default_name)
    times = round_times(_parse_numbers(column, unit))
    _validate_nonnegative(column, times, invalid_rows)
    return times


def _parse_events(values: Any, index: pd.Index, invalid_rows: InvalidRows) -> np.ndarray:
    """Return one boolean for each row of `index`, from 1/0, true/false or yes/no."""
    column = align_column(values, index, "event")
    if column.dtype == bool:
        return column.to_numpy()
    codes, unique_values = pd.factorize(column)
    invalid_rows.reject(column, codes < 0, "must say in every row whether the spell ended")
    indicators = [
        look_up_label(_EVENT_INDICATORS, format_label(value), None) for value in unique_values
    ]
    # In both lookups the extra last element serves the code −1 of a missing value.
    if None in indicators:
        is_unknown = np.array([*(indicator is None for indicator in indicators), False])[codes]
        raise InputError(
            f"column {column.name!r} must be 1/0, true/false or yes/no: "
            f"{format_invalid_values(column[is_unknown])}. Which value is the event? It holds "
            f"{format_list(unique_values)}. List them in `event_codes` and `censor_codes`, or in "
            "Python pass event=(column == value). If several values are competing exits, list "
            "them in `exits`, or in Python pass their labels as exit=."
        )
    return np.array([*indicators, False], bool)[codes]


def _parse_numbers(column: pd.Series, unit: str | None) -> np.ndarray:
    if is_date_column(column):
        raise InputError(
            f"column {column.name!r} must hold numbers, not dates. For spells with dates, give "
            "`start` and `end` (in Python, to Dates)."
        )
    if column.dtype.kind in "OU" and (timedeltas := parse_timedeltas(column)) is not None:
        return np.asarray(convert_to_unit(timedeltas, unit))
    return np.asarray(convert_to_unit(column, unit)) if is_timedelta(column) else to_numbers(column)


def _validate_nonnegative(
    column: pd.Series, numbers: np.ndarray, invalid_rows: InvalidRows
) -> None:
    invalid_rows.reject(column, ~np.isfinite(numbers), "must hold a finite number in every row")
    invalid_rows.reject(column, numbers < 0, "must not be negative")
