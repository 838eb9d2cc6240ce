"""Parse and validate the dates in each row of a batch, and derive features from them."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from bayes_cnb._runtime.errors import InputError, format_invalid_values, format_list
from bayes_cnb.io.columns import encode_labels, get_column, mask_missing_values
from bayes_cnb.io.dates import parse_timestamps
from bayes_cnb.io.frames import to_frame
from bayes_cnb.io.timestamps import get_local_times
from bayes_cnb.spells.schema import (
    AGE_COLUMN,
    EMPTY_GROUP,
    HISTORY_COLUMNS,
    SEASON_COLUMN,
    DateSchema,
)
from bayes_cnb.spells.spells import CalendarSpells, IndexEntries, InvalidRows
from bayes_cnb.spells.time_units import (
    DAYS_PER_UNIT,
    MISSING_DAY,
    MONTH_NAMES,
    TimeAxis,
    compute_time_between,
    format_day,
    to_day_numbers,
)
from bayes_cnb.spells.validation import MIN_EVIDENCE_ROWS, TRUST_REMEDY, DateStatistics

LINK_PREFIX = "link:"  # of the columns that `links.py` attaches to a table
MIN_HISTORY_DAYS = 183  # of register before a spell, for "no earlier spell" to be informative

# The role of a linked row; 0 is an ordinary row.
CONTINUED = 1  # the spell continues in a later episode
MERGED = 2  # the episode is merged into an earlier one with equal features
OVERLAPPING = 3
INCOMPLETE = 4
INCOMPLETE_REASON = "an episode of the same id is bad or missing"

# The epochs of common databases and statistical packages, and a common far-future date.
_PLACEHOLDER_DAYS = to_day_numbers(
    np.array(
        ["0001-01-01", "1582-10-14", "1601-01-01", "1753-01-01", "1800-01-01", "1899-12-30",
         "1899-12-31", "1900-01-01", "1901-01-01", "1904-01-01", "1960-01-01", "1970-01-01",
         "2099-12-31"]
    )
)  # fmt: skip
_MIN_PLACEHOLDER_ROWS = 5  # rows that share any other date, for it to be a suspected placeholder
_MAX_FUTURE_DAYS = 20 * 365  # an end further past the extract date is a placeholder for "open"
_DAYS_PER_YEAR = DAYS_PER_UNIT["years"]


@dataclass(frozen=True)
class Periods:
    """The parsed rows of a batch. Dates are day numbers on `axis`, or MISSING_DAY."""

    schema: DateSchema
    frame: pd.DataFrame  # with the declared placeholders masked
    axis: TimeAxis
    start: np.ndarray
    end: np.ndarray
    birth: np.ndarray | None
    groups: np.ndarray  # the group index of each exit code
    person: np.ndarray | None
    links: dict[str, np.ndarray]  # by field of `links.Links`; empty if none are attached
    invalid_rows: InvalidRows

    @cached_property
    def origin(self) -> np.ndarray:
        """The start of the spell, which precedes `start` for every episode but the first."""
        offsets = self.links.get("days_since_origin")
        return self.start if offsets is None else (self.start - offsets).astype(self.start.dtype)

    @property
    def continues(self) -> np.ndarray:
        """Whether each row has a continue code."""
        return self.groups >= sum(not group.continues for group in self.schema.code_groups)

    def has_role(self, role: int) -> np.ndarray:
        return self.links["role"] == role if self.links else np.zeros(len(self.start), bool)

    def apply_links(self) -> Self:
        """Set aside the rows with an invalid role, and extend each row over its merged episodes."""
        overlap_reason = "it overlaps or repeats another row of the same id"
        self.invalid_rows.add(self.has_role(OVERLAPPING), overlap_reason)
        self.invalid_rows.add(self.has_role(INCOMPLETE), INCOMPLETE_REASON)
        if "end_shift" not in self.links:
            return self
        end = (self.end + self.links["end_shift"]).astype(self.end.dtype)
        return replace(self, end=end, groups=self.groups + self.links["group_shift"])

    def reject(self, name: str, mask: np.ndarray, constraint: str, location: str = "") -> None:
        """Call `InvalidRows.reject` on the column `name`."""
        self.invalid_rows.reject(get_column(self.frame, name), mask, constraint, location)

    def validate_exit_codes(self) -> None:
        """Reject the rows with an unlisted exit code, and the ended rows with none."""
        schema, name = self.schema, str(self.schema.exit)
        is_closed = (self.end <= schema.extract_day) & ~self.invalid_rows.mask
        lacks_code = is_closed & (self.groups == EMPTY_GROUP)
        schema.validate_codes_listed(get_column(self.frame, name), self.groups, lacks_code)
        self.reject(name, lacks_code, f"must hold a code where {schema.end!r} holds a date")

    def validate_times_of_day(self) -> None:
        """Raise `InputError` if a column holds only dates, but `unit` needs times of day."""
        schema = self.schema
        if schema.trust_spells or not schema.keeps_time_of_day:
            return
        for name, day_numbers in {schema.start: self.start, schema.end: self.end}.items():
            times = self.axis.to_local_times(day_numbers[day_numbers < MISSING_DAY])
            if len(times) >= MIN_EVIDENCE_ROWS and (times == times.astype("M8[D]")).all():
                raise InputError(
                    f"`unit` is {schema.unit!r}, but column {name!r} holds no times of day. Export "
                    f"it with them, or set `unit` to 'days'. {TRUST_REMEDY}"
                )

    def compute_statistics(self) -> DateStatistics:
        start, end, groups = self.start, self.end, self.groups
        if self.invalid_rows.statuses:
            is_valid = ~self.invalid_rows.mask
            start, end, groups = start[is_valid], end[is_valid], groups[is_valid]
        extract_day = self.schema.extract_day
        end_limit = extract_day + _MAX_FUTURE_DAYS
        is_event = self.schema.is_event(groups) | (self.schema.exit is None)
        is_future = (start > extract_day) | (is_event & (end > extract_day) & (end < end_limit))
        end_counts = _count_values(self.axis.to_local_days(end))
        return DateStatistics(
            start_counts=_count_values(self.axis.to_local_days(start)),
            end_counts=end_counts[end_counts.index < end_limit],
            running_count=int(np.count_nonzero((start <= extract_day) & (end > extract_day))),
            future_count=int(np.count_nonzero(is_future)),
            ended_counts=_count_values(groups[end < extract_day]),
            open_counts=_count_values(groups[end == MISSING_DAY]),
        )

    def build_index_entries(self, **columns: np.ndarray) -> IndexEntries:
        """Return the rows' subject index entries. `columns` add to or override the defaults."""
        default_columns = {
            "person": np.asarray(self.person),
            "start": self.start,
            "end": self.end,
            "group": self.groups,
            "continues": self.continues,
        }
        return IndexEntries(self.frame.index, default_columns | columns)

    def to_calendar(
        self, start: np.ndarray, exits: np.ndarray, weights: np.ndarray
    ) -> CalendarSpells:
        """Return the rows in calendar time, observed from the day numbers `start`."""
        origin, start, end = map(self.axis.to_calendar_days, (self.origin, start, self.end))
        return CalendarSpells(origin, start, end, exits, weights)

    def derive_features(self) -> pd.DataFrame:
        """Return the rows with `schema.derived_columns`. An existing column is not replaced."""
        names = [name for name in self.schema.derived_columns if name not in self.frame]
        if not names:
            return self.frame
        origin = self.axis.to_local_days(self.origin)
        columns: dict[str, object] = {}
        if AGE_COLUMN in names and self.birth is not None:
            ages = compute_time_between(np.minimum(self.birth, origin), origin, "years")
            columns[AGE_COLUMN] = np.where(self.birth > origin, np.nan, np.floor(ages))
        if SEASON_COLUMN in names:
            months = origin.astype("M8[D]").astype("M8[M]").view(np.int64) % 12
            columns[SEASON_COLUMN] = pd.Categorical.from_codes(months, MONTH_NAMES, ordered=True)
        if set(HISTORY_COLUMNS) & set(names):
            columns.update(zip(HISTORY_COLUMNS, self._compute_history(), strict=True))
        frame, is_invalid = self.frame.copy(deep=False), self.invalid_rows.mask
        for name in names:
            frame[name] = pd.Series(columns[name], copy=False).mask(is_invalid).array
        return frame

    def _compute_history(self) -> list[np.ndarray]:
        """Return HISTORY_COLUMNS, with NaN where the register is too short to show the history."""
        has_past_spell = self.links["past_spell_count"] > 0
        min_origin = to_day_numbers(str(self.schema.register_start)) + MIN_HISTORY_DAYS
        has_history = has_past_spell | ((self.origin >= min_origin) & (self.person != 0))
        return [
            np.where(has_history, self.links["past_spell_count"], np.float32("nan")),
            np.where(has_history, self.links["past_spell_days"], np.float32("nan")),
            np.where(has_past_spell, self.links["days_since_last_spell"], np.float32("nan")),
        ]


def read_periods(frame: pd.DataFrame, schema: DateSchema) -> Periods:
    """Parse and validate the dates of a batch. Fitting and scoring both read dates here."""
    frame = to_frame(frame)
    link_names = [name for name in frame if name.startswith(LINK_PREFIX)]
    links = {name.removeprefix(LINK_PREFIX): frame[name].to_numpy() for name in link_names}
    frame = mask_missing_values(frame.drop(columns=link_names) if links else frame, schema.missing)
    columns = [get_column(frame, name) for name in (schema.start, schema.end) if name]
    birth_index = len(columns)
    if schema.birth:
        columns.append(_convert_birth_years(get_column(frame, schema.birth)))
    timestamps, _ = parse_timestamps(columns, schema.date_order, birth_index)
    birth = to_day_numbers(get_local_times(timestamps.pop())) if schema.birth else None
    axis = schema.build_time_axis(timestamps)
    start = axis.convert(timestamps[0])
    end = axis.convert(timestamps[1]) if schema.end else np.full_like(start, MISSING_DAY)

    groups = np.full(len(frame), EMPTY_GROUP, np.int16)
    if schema.exit is not None:
        groups = schema.find_groups(get_column(frame, schema.exit))
    subjects, invalid_rows = schema.hash_ids(frame), InvalidRows(len(frame), bool(schema.set_aside))
    periods = Periods(schema, frame, axis, start, end, birth, groups, subjects, links, invalid_rows)
    if not (schema.trust_spells or links):  # the pass that computed the links has run this check
        _validate_no_placeholders(periods)
    _validate_rows(periods)
    if not invalid_rows.statuses:
        return periods
    # Arbitrary dates in the rows that are set aside could overflow the date arithmetic.
    is_invalid = invalid_rows.mask
    return replace(periods, start=np.where(is_invalid, 0, start), end=np.where(is_invalid, 0, end))


def _count_values(values: np.ndarray) -> pd.Series:
    return pd.Series(values, copy=False).value_counts()


def _convert_birth_years(births: pd.Series) -> pd.Series:
    """Return a column of years as 1 July of each year, and any other column unchanged."""
    if births.dtype.kind == "M":
        return births
    label_indices, labels = encode_labels(births)
    if not all(re.fullmatch(r"((18|19|20)\d\d)?", label) for label in labels):
        return births
    dates = np.array([f"{year}-07-01" if year else "NaT" for year in [*labels, ""]], "M8[s]")
    return pd.Series(dates[label_indices], births.index, name=births.name)


def _validate_rows(periods: Periods) -> None:
    """Reject the rows whose dates, exit code and id are inconsistent."""
    schema, start, end, birth = periods.schema, periods.start, periods.end, periods.birth
    reject = periods.reject
    reject(schema.start, start == MISSING_DAY, "must hold a date in every row")
    is_reversed = (end < start) & (start < MISSING_DAY)
    if is_reversed.any():
        row_labels = format_list(periods.frame.index[is_reversed], quote=False)
        location = f"it is in {'rows' if is_reversed.sum() > 1 else 'row'} {row_labels}"
        reject(schema.end, is_reversed, f"must not be before column {schema.start!r}", location)
    if schema.birth and birth is not None:
        is_below_0 = (birth > periods.axis.to_local_days(start)) & (birth < MISSING_DAY)
        is_over_125 = start - birth > 125 * _DAYS_PER_YEAR
        reject(
            schema.birth, is_below_0 | is_over_125, "must give an age from 0 to 125 at the start"
        )
    if schema.exit is not None:
        is_undated = schema.is_event(periods.groups) & (end == MISSING_DAY)
        reject(schema.exit, is_undated, f"needs a date in column {schema.end!r} for an event code")
    if schema.id and schema.continue_codes:
        lacks_id = periods.continues & (periods.person == 0)
        reject(schema.id, lacks_id, "must say whose spell a continue code continues")


def _validate_no_placeholders(periods: Periods) -> None:
    """Raise `InputError` for a well-known or repeated date that lies far from the other dates."""
    schema, birth = periods.schema, periods.birth
    start, end = map(periods.axis.to_local_days, (periods.start, periods.end))
    extract_day = to_day_numbers(str(schema.extract_date))
    candidates = [(schema.start, start, _find_outlying_starts(start, end, extract_day))]
    has_start = start < MISSING_DAY
    days, counts = np.unique(end[has_start & (end < start - _DAYS_PER_YEAR)], return_counts=True)
    is_suspect = np.isin(days, _PLACEHOLDER_DAYS) | (counts >= _MIN_PLACEHOLDER_ROWS)
    candidates.append((schema.end, end, days[is_suspect]))
    if schema.birth and birth is not None:
        days = np.unique(birth[has_start & (start - birth > 100 * _DAYS_PER_YEAR)])
        candidates.append((schema.birth, birth, days[np.isin(days, _PLACEHOLDER_DAYS)]))

    for name, column_days, suspect_days in candidates:
        if len(suspect_days) == 0:
            continue
        placeholder = format_day(suspect_days[0])
        occurrences = pd.Series(placeholder, periods.frame.index[column_days == suspect_days[0]])
        extra_remedy = ", and exclude those rows with `set_aside`" if name == schema.start else ""
        raise InputError(
            f"column {name!r} holds a date that looks like a placeholder: "
            f"{format_invalid_values(occurrences)}. List {placeholder} in `missing`{extra_remedy}; "
            "or, if the date is real, set `trust_spells`."
        )


def _find_outlying_starts(
    start: np.ndarray, end: np.ndarray, extract_day: np.ndarray
) -> np.ndarray:
    """Return the start days that are implausibly far from every other date in the batch.

    The limit is 5 years for a well-known placeholder, 20 for a repeated date, and otherwise 100.
    """
    counts = _count_values(start).drop(MISSING_DAY, errors="ignore")
    start_days = counts.index.to_numpy(np.int64)
    all_days = np.union1d(start_days, [*pd.unique(end), extract_day])
    real_days = np.r_[-MISSING_DAY, np.setdiff1d(all_days, _PLACEHOLDER_DAYS), MISSING_DAY]
    previous_days = real_days[real_days.searchsorted(start_days) - 1]
    next_days = real_days[real_days.searchsorted(start_days, "right")]
    gap_years = np.minimum(start_days - previous_days, next_days - start_days) / _DAYS_PER_YEAR
    is_repeated = (counts.to_numpy() >= _MIN_PLACEHOLDER_ROWS) & (len(start_days) > 1)
    max_gap_years = np.select([np.isin(start_days, _PLACEHOLDER_DAYS), is_repeated], [5, 20], 100)
    return np.asarray(start_days[(gap_years > max_gap_years) & (start_days != extract_day)])
