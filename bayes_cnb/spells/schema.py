"""Which columns define the spells, and what each exit code means.

A schema only describes a table. `rules.py` adds the reader, and documents every field.
The field names are keys of saved models.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from bayes_cnb._runtime.errors import InputError, check_limit, format_list
from bayes_cnb.io.columns import (
    encode_labels,
    format_label,
    get_column,
    look_up_label,
    mask_missing_values,
    normalize_label,
)
from bayes_cnb.io.dates import parse_date, parse_timestamp, parse_timestamps
from bayes_cnb.io.timestamps import find_time_zone, get_time_zone_name
from bayes_cnb.spells.spells import CENSORED, ENDED, RowStatus, hash_labels
from bayes_cnb.spells.time_units import DAYS_PER_UNIT, TimeAxis, to_day_numbers, to_fractional_days

MAX_EXITS = 12
EMPTY_GROUP, UNLISTED_GROUP = -1, -2  # the group index of a missing code and of an unknown code
AGE_COLUMN, SEASON_COLUMN = "age_at_start", "start_month"
HISTORY_COLUMNS = ("past_spells", "days_in_past_spells", "days_since_last_spell")

_DERIVABLE_COLUMNS = {"season": (SEASON_COLUMN,), "history": HISTORY_COLUMNS}
_RESERVED_EXIT_NAMES = {"running", "censored", "survival"}
_EXIT_NUMBER = re.compile(r"[1-9]\d*")

type Day = str | date | np.datetime64
# Each row's event indicator and exit index, and the lines of the account.
type DecodedOutcomes = tuple[np.ndarray, np.ndarray | None, list[RowStatus]]
type Schema = DurationSchema | DateSchema


class CodeGroup(NamedTuple):
    """Exit codes that have the same meaning, and share one line of the account."""

    outcome: str  # ENDED or CENSORED
    name: str
    codes: Sequence[str]
    continues: bool = False  # whether the spell continues in a later episode


@dataclass(frozen=True, kw_only=True)
class BaseSchema:
    """The fields that tables of durations and tables of dates have in common."""

    event_codes: Sequence[object] = ()
    censor_codes: Sequence[object] = ()
    exits: Mapping[str, object] | Sequence[object] = field(default=(), hash=False)
    weight: str | None = None
    sampling_weights: bool | None = None
    id: str | None = None
    missing: Sequence[object] = ()
    set_aside: bool | str | Path = False
    trust_spells: bool = False

    def __post_init__(self) -> None:
        for name in ("event_codes", "censor_codes", "missing"):
            object.__setattr__(self, name, to_labels(getattr(self, name)))
        object.__setattr__(self, "exits", self.exit_codes)
        if self.sampling_weights is None and self.weight and self.id:  # a row is one person
            object.__setattr__(self, "sampling_weights", True)
        self._validate_codes()

    @property
    def exit_codes(self) -> dict[str, tuple[str, ...]]:
        """The codes of each exit, by exit name."""
        if isinstance(self.exits, Mapping):
            return {format_label(name): to_labels(codes) for name, codes in self.exits.items()}
        return {code: (code,) for code in to_labels(self.exits)}

    @property
    def code_groups(self) -> list[CodeGroup]:
        """The groups of the exits or event codes, followed by those of the censor codes."""
        exit_codes = [code for codes in self.exit_codes.values() for code in codes]
        has_numbered_exits = exit_codes and all(map(_EXIT_NUMBER.fullmatch, exit_codes))
        censor_codes = to_labels(self.censor_codes) or (["0"] if has_numbered_exits else [])
        return [
            *(CodeGroup(ENDED, name, codes) for name, codes in self.exit_codes.items()),
            *(CodeGroup(ENDED, code, [code]) for code in to_labels(self.event_codes)),
            *(CodeGroup(CENSORED, code, [code]) for code in censor_codes),
        ]

    @property
    def has_codes(self) -> bool:
        return bool(self.code_groups)

    @property
    def resolution(self) -> float:
        """The length of a day in the unit if durations are counted in calendar days, or else 0."""
        return 0.0

    def find_groups(self, column: pd.Series) -> np.ndarray:
        """Return each row's index in `code_groups`, or EMPTY_GROUP or UNLISTED_GROUP."""
        group_by_code = {"": EMPTY_GROUP}
        for group_index, group in enumerate(self.code_groups):
            group_by_code |= dict.fromkeys(map(normalize_label, group.codes), group_index)
        label_indices, labels = encode_labels(column)
        groups = [look_up_label(group_by_code, label, UNLISTED_GROUP) for label in [*labels, ""]]
        return np.asarray(np.array(groups, np.int16)[label_indices])

    def is_event(self, groups: np.ndarray) -> np.ndarray:
        return (groups >= 0) & (groups < len(self.exits) + len(self.event_codes))

    def decode_groups(self, column_name: object, groups: np.ndarray) -> DecodedOutcomes:
        """Return the event indicator, exit index and status that each group index stands for."""
        events = self.is_event(groups)
        exits = (groups * events).astype(np.uint8) if self.exits else None
        statuses = [
            RowStatus(group.outcome, f"{column_name} is {group.name or 'empty'}", groups == index)
            for index, group in enumerate(self.code_groups)
        ]
        statuses.append(RowStatus(CENSORED, f"{column_name} is empty", groups == EMPTY_GROUP))
        return events, exits, statuses

    def validate_codes_listed(
        self, column: pd.Series, groups: np.ndarray, lacks_code: np.ndarray
    ) -> None:
        """Raise `InputError` for unlisted codes, and for `lacks_code` unless `set_aside` is set."""
        is_unlisted = (groups == UNLISTED_GROUP) | (lacks_code & (not self.set_aside))
        if not is_unlisted.any():
            return
        label_indices, labels = encode_labels(column[is_unlisted])
        counts = Counter(np.array([*labels, ""], object)[label_indices]).most_common(20)
        count_text = ", ".join(
            f"{repr(code) if code else 'empty'} ({count:,})" for code, count in counts
        )
        parameter = "`exits`" if self.exits else "`event_codes`"
        extra_remedy = ""
        if isinstance(self, DateSchema):
            extra_remedy = " (or `continue_codes`, if the spell continues)"
        if any("," in code for code, _ in counts):
            extra_remedy += " (at the command line, in double quotes if it has a comma)"
        raise InputError(
            f"column {column.name!r} holds codes that are in neither list, with these counts: "
            f"{count_text}; the first is in row {column.index[is_unlisted.argmax()]}. Add each to "
            f"{parameter} or `censor_codes`{extra_remedy}, or correct the rows."
        )

    def hash_ids(self, frame: pd.DataFrame) -> np.ndarray | None:
        """Return the hash of each row's id, or None if no id column is set."""
        return None if self.id is None else hash_labels(get_column(frame, self.id))

    def _validate_codes(self) -> None:
        if self.exits and self.event_codes:
            raise InputError("give either `event_codes`, for a single event, or `exits`, not both.")
        remedy = (
            "Group the rare codes in `exits`: job,other=moved+ill on the command line, or a dict "
            "of lists in Python."
        )
        check_limit(len(self.exits), MAX_EXITS, "exits", remedy)
        for name, codes in self.exit_codes.items():
            if normalize_label(name) in _RESERVED_EXIT_NAMES:
                raise InputError(
                    f"{name!r} cannot name an exit. If it marks spells that have not ended, make "
                    "it a censor code, or leave the label missing."
                )
            if not (name and codes):
                raise InputError(f"an exit needs a name and a code: found {name!r} with {codes}.")
        meanings = {
            (normalize_label(code), group.outcome, group.continues, normalize_label(group.name))
            for group in self.code_groups
            for code in group.codes
        }
        meaning_counts = Counter(code for code, *_ in meanings)
        if ambiguous_codes := sorted(code for code, count in meaning_counts.items() if count > 1):
            raise InputError(
                f"{format_list(ambiguous_codes)} cannot be both an event code and a censor code, "
                "belong to two exits, or both continue a spell and end or censor it."
            )


@dataclass(frozen=True)
class DurationSchema(BaseSchema):
    """The schema of a table with a column of durations."""

    duration: str
    event: str | None = None
    entry: str | None = None
    unit: str | None = None
    duration_upper: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.exits and self.event is None:
            raise InputError("`exits` needs the column that holds the codes. Name it in `event`.")

    @property
    def columns(self) -> list[str]:
        """The columns that define the spells."""
        names = (self.duration, self.duration_upper, self.event, self.entry, self.weight, self.id)
        return [*filter(None, names)]

    @property
    def derived_columns(self) -> list[str]:
        return []

    def copy_for_new_table(self) -> Self:
        """Return the copy that a fitted model applies to another table."""
        return replace(self, set_aside=bool(self.set_aside))


@dataclass(frozen=True)
class DateSchema(BaseSchema):
    """The schema of a table with start dates, end dates and exit codes."""

    start: str
    end: str
    extract_date: Day
    exit: str | None = None
    window_start: Day | None = None
    unit: str = "days"
    date_order: str | None = None
    _: KW_ONLY
    continue_codes: Sequence[object] = ()
    birth: str | None = None
    derive: Sequence[str] = ()
    register_start: Day | None = field(default=None, compare=False)
    half_life: float | None = None
    last_seen: str | None = None
    time_zone: str | None = None
    # Equal to `extract_date` if that date comes from a fitted model, not from the caller.
    inherited_date: Day | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("continue_codes", "derive"):
            object.__setattr__(self, name, to_labels(getattr(self, name)))
        super().__post_init__()
        if self.unit not in DAYS_PER_UNIT:
            raise InputError(
                f"`unit` must be one of {format_list(DAYS_PER_UNIT)}: found {self.unit!r}."
            )
        if self.time_zone is not None:
            object.__setattr__(self, "time_zone", str(self.time_zone))
            if not find_time_zone(self.time_zone):
                raise InputError(
                    "`time_zone` must be a name such as 'Europe/Stockholm' or 'UTC', or an offset "
                    f"such as '+01:00': found {self.time_zone!r}."
                )
        for name in ("extract_date", "window_start", "register_start"):
            day = getattr(self, name)
            if day is None and name != "extract_date":
                continue
            if self.keeps_time_of_day and self.time_zone is None:
                timestamp = parse_timestamp(day, f"`{name}`", self.date_order)
                object.__setattr__(self, "time_zone", get_time_zone_name(pd.Series([timestamp])))
            object.__setattr__(self, name, self.format_date(day, f"`{name}`"))
        self._validate_fields()
        if self.half_life is not None:
            object.__setattr__(self, "half_life", float(self.half_life))

    @property
    def code_groups(self) -> list[CodeGroup]:
        """The groups of `BaseSchema.code_groups`, followed by those of the continue codes."""
        codes = to_labels(self.continue_codes)
        return super().code_groups + [CodeGroup(CENSORED, code, [code], True) for code in codes]

    @property
    def columns(self) -> list[str]:
        """The columns that define the spells."""
        names = (self.start, self.end, self.last_seen, self.exit, self.weight, self.id, self.birth)
        return [*filter(None, names)]

    @property
    def derived_columns(self) -> list[str]:
        """The feature columns that the reader adds to a table."""
        kinds = [kind for kind in _DERIVABLE_COLUMNS if kind in self.derive]
        names = [name for kind in kinds for name in _DERIVABLE_COLUMNS[kind]]
        return names if self.birth is None else [AGE_COLUMN, *names]

    @property
    def extract_day(self) -> np.ndarray:
        """The day number of `extract_date`, as a zero-dimensional array."""
        convert = to_fractional_days if self.keeps_time_of_day else to_day_numbers
        return convert(str(self.extract_date))

    @property
    def keeps_time_of_day(self) -> bool:
        """Whether `unit` is shorter than a day. If not, spells are counted in calendar days."""
        return DAYS_PER_UNIT[self.unit] < 1

    @property
    def resolution(self) -> float:
        days_per_unit = 31 if self.unit == "months" else np.ceil(DAYS_PER_UNIT[self.unit])
        return 0.0 if self.keeps_time_of_day else float(1 / days_per_unit)  # the shortest day

    def format_date(self, value: object, name: str) -> str:
        """Return the parameter `value` as an ISO date, or a local time if `keeps_time_of_day`."""
        if not self.keeps_time_of_day:
            return str(parse_date(value, name, self.date_order))
        timestamp = parse_timestamp(value, name, self.date_order)
        if timestamp.tz and self.time_zone:
            timestamp = timestamp.tz_convert(find_time_zone(self.time_zone))
        return str(timestamp.tz_localize(None).isoformat())

    @property
    def calendar_day(self) -> float:
        """`extract_day` as in `TimeAxis.to_calendar_days`."""
        return float(self.extract_day) - 1 if self.keeps_time_of_day else int(self.extract_day)

    def build_time_axis(self, timestamps: Sequence[pd.Series]) -> TimeAxis:
        """Return the axis in `time_zone`, or else in the zone of the first column that has one."""
        zone_names = [*filter(None, [self.time_zone, *map(get_time_zone_name, timestamps)])]
        if zone_names and self.keeps_time_of_day and not self.time_zone:
            for column in timestamps:
                if not get_time_zone_name(column) and column.notna().any():
                    raise InputError(
                        f"column {column.name!r} has no time zone, but another date column has "
                        f"{zone_names[0]}. Give the zone of its times as `time_zone`."
                    )
        time_zone = find_time_zone(zone_names[0]) if zone_names else None
        return TimeAxis(time_zone, self.keeps_time_of_day, str(self.extract_date))

    def parse_date_columns(self, frame: pd.DataFrame) -> list[np.ndarray]:
        """Return each row's local start and end, as `format_date` rounds them, or NaT."""
        dates = pd.DataFrame({name: get_column(frame, name) for name in (self.start, self.end)})
        dates = mask_missing_values(dates, self.missing)
        timestamps, _ = parse_timestamps([dates[self.start], dates[self.end]], self.date_order)
        axis = self.build_time_axis(timestamps)
        dtype = "M8[ms]" if self.keeps_time_of_day else "M8[D]"
        return [axis.to_local_times(axis.convert(column)).astype(dtype) for column in timestamps]

    def copy_for_new_table(self) -> Self:
        """Return the copy that a fitted model applies to another table, possibly a newer one."""
        return replace(self, set_aside=bool(self.set_aside), inherited_date=self.extract_date)

    def _validate_fields(self) -> None:
        if self.window_start is not None and str(self.window_start) >= str(self.extract_date):
            raise InputError(
                f"`window_start` must be before `extract_date`, {self.extract_date}: found "
                f"{self.window_start}. Check the two dates."
            )
        if self.exit is None and self.has_codes:
            raise InputError("exit codes need the column that holds them. Name it in `exit`.")
        if unknown_kinds := [kind for kind in self.derive if kind not in _DERIVABLE_COLUMNS]:
            raise InputError(
                f"`derive` takes {format_list(_DERIVABLE_COLUMNS)}: found "
                f"{format_list(unknown_kinds)}."
            )
        if self.id is None and (self.continue_codes or "history" in self.derive):
            raise InputError(
                "`continue_codes` and the history features need the column that identifies the "
                "person. Name it in `id`."
            )
        if self.half_life is not None and self.last_seen is not None:
            raise InputError(
                "`half_life` cannot be combined with `last_seen`, because it needs the date of "
                "each exit. To use recent time only, set `window_start`."
            )
        days_per_unit = DAYS_PER_UNIT[self.unit]
        if self.half_life is not None and not 1 <= self.half_life * days_per_unit < np.inf:
            raise InputError(f"`half_life` must be at least one day: found {self.half_life}.")


def to_labels(values: object) -> tuple[str, ...]:
    """Return None, a scalar or an iterable as a tuple of the strings that a saved model stores."""
    if values is None:
        return ()
    if isinstance(values, str) or not isinstance(values, Iterable):
        return (format_label(values),)
    return tuple(map(format_label, values))
