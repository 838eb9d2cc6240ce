"""The records that a reader builds: spells, each row's status, and the index of subjects."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayes_cnb._runtime.compilation import Integers, compile_kernel, readonly_array
from bayes_cnb._runtime.errors import InputError, format_invalid_values
from bayes_cnb.io.columns import format_label
from bayes_cnb.spells.time_units import MISSING_DAY

_MAX_LISTED_PAIRS = 5

ENDED, CENSORED, LEFT_OUT = "ended", "censored", "left out"
NO_EXIT = -1
SET_ASIDE_PREFIX = "set aside: "  # starts the reason of an invalid row

type Account = Counter[tuple[str, str]]  # (outcome, reason) -> row count


class IndexEntries(NamedTuple):
    """One batch's input to a `SubjectIndex`. Rows whose "person" is 0 are not indexed."""

    row_labels: pd.Index
    columns: dict[str, np.ndarray]  # at least "person", "start" and "end"


@dataclass(frozen=True)
class SubjectIndex:
    """The rows of subjects who have more than one, sorted by subject and time.

    The column "position" holds each row's position in the whole table.
    """

    columns: dict[str, np.ndarray]
    row_labels: list[pd.Index]  # of all rows, one index per batch
    closed_counts: pd.Series  # rows with an end date by code group, over all subjects
    missing_id_count: int

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    @property
    def row_count(self) -> int:
        """The number of rows in the whole table."""
        return sum(map(len, self.row_labels))

    @cached_property
    def has_next(self) -> np.ndarray:
        """For each row but the last, whether the next row belongs to the same subject."""
        return np.asarray(self["person"][1:] == self["person"][:-1])

    def select_rows(self, mask: np.ndarray) -> Self:
        return replace(self, columns={name: self[name][mask] for name in self.columns})

    def format_pairs(self, mask: np.ndarray) -> str:
        """Return the labels of the first rows in `mask`, each paired with that of its next row."""
        indices, positions = np.flatnonzero(mask), self["position"]
        listed_indices = indices[np.argsort(positions[indices])[:_MAX_LISTED_PAIRS]]
        labels = self.row_labels[0].append(self.row_labels[1:])
        pairs = (f"{labels[positions[i]]} and {labels[positions[i + 1]]}" for i in listed_indices)
        omitted_count = len(indices) - len(listed_indices)
        suffix = f" (and {omitted_count:,} more pairs)" if omitted_count else ""
        return f"rows {', '.join(pairs)}{suffix}"


class SubjectIndexBuilder:
    """Accumulates entries in one buffer per column, so that the memory can be released whole."""

    def __init__(self) -> None:
        self.row_labels: list[pd.Index] = []
        self._buffers: dict[str, bytearray] = defaultdict(bytearray)
        self._dtypes: dict[str, np.dtype] = {}
        self._closed_counts = pd.Series(dtype=float)

    def add(self, entries: IndexEntries) -> None:
        labels, columns = entries
        if len(labels) and labels.dtype.kind == "i":
            label_range = pd.RangeIndex(labels[0], labels[0] + len(labels))
            labels = label_range if label_range.equals(labels) else labels
        self.row_labels.append(labels)
        for name, values in columns.items():
            self._buffers[name] += np.ascontiguousarray(values).data
            self._dtypes[name] = values.dtype
        if "group" in columns:
            counts = pd.Series(columns["group"][columns["end"] < MISSING_DAY]).value_counts()
            self._closed_counts = self._closed_counts.add(counts, fill_value=0)

    def build(self) -> SubjectIndex:
        """Return the index. The buffers are consumed one at a time, to bound peak memory."""
        positions, subjects, missing_id_count = _find_repeated_subjects(self._pop_column("person"))
        columns = {name: self._pop_column(name)[positions] for name in list(self._buffers)}
        columns |= {"position": positions, "person": subjects}
        del positions, subjects
        tie_breakers = [columns["position"]]
        if "continues" in columns:
            # A zero-length episode precedes the episode that ends the spell on the same day.
            tie_breakers.append(~columns["continues"])
        order = np.lexsort([*tie_breakers, columns["end"], columns["start"], columns["person"]])
        del tie_breakers
        sorted_columns = {name: columns.pop(name)[order] for name in list(columns)}
        return SubjectIndex(sorted_columns, self.row_labels, self._closed_counts, missing_id_count)

    def _pop_column(self, name: str) -> np.ndarray:
        return np.frombuffer(self._buffers.pop(name), self._dtypes[name])


def hash_labels(column: pd.Series) -> np.ndarray:
    """Return a hash of each value that is equal for 7, 7.0 and "7", and 0 for a missing value."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        category_hashes = hash_labels(pd.Series(column.array.categories))
        return np.append(category_hashes, np.uint64(0))[column.array.codes]
    strings = pc.utf8_trim_whitespace(_to_arrow_strings(column)).fill_null("")
    if pc.any(pc.ends_with(strings, ".0")).as_py():
        strings = pc.replace_substring_regex(strings, r"^(-?\d+)\.0$", r"\1")
    if isinstance(strings, pa.ChunkedArray):
        strings = strings.combine_chunks()
    _, offset_buffer, data_buffer = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[strings.offset :][: len(strings) + 1]
    return _hash_strings(np.frombuffer(data_buffer or b"", np.uint8), offsets)


def hash_rows(frame: pd.DataFrame) -> np.ndarray:
    """Return a hash of each row that does not depend on the dtypes of the numeric columns."""
    row_hashes = np.zeros(len(frame), np.uint64)
    for _, column in frame.items():
        if column.dtype.kind in "biuf":
            values = column.to_numpy(float, na_value=np.nan) + 0.0  # adding 0 turns −0 into 0
            column_hashes = np.where(np.isnan(values), np.uint64(0), pd.util.hash_array(values))
        else:
            column_hashes = hash_labels(column)
        row_hashes = pd.util.hash_array(row_hashes ^ column_hashes)
    return row_hashes


def _find_repeated_subjects(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Sort `hashes` in place; return the repeats' positions and subjects, and the count of 0s."""
    positions = hashes.argsort().astype(np.uint32)
    hashes.sort()
    equals_next = (hashes[1:] == hashes[:-1]) & (hashes[1:] != 0)
    equals_previous = np.append(False, equals_next)[: len(hashes)]
    is_repeated = equals_previous | np.roll(equals_previous, -1)
    subjects = np.cumsum(~equals_previous[is_repeated], dtype=np.int32)
    return positions[is_repeated], subjects, int(hashes.searchsorted(np.uint64(1)))


def _to_arrow_strings(column: pd.Series) -> pa.Array | pa.ChunkedArray:
    try:
        values = pa.array(column, from_pandas=True)
        if pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
            values = values.cast(pa.int64())
        return values.cast(pa.large_string())
    except pa.ArrowException, OverflowError:  # mixed types, or non-integer numbers
        labels = column.map(format_label, na_action="ignore")
        return pa.array(labels, pa.large_string(), from_pandas=True)


@compile_kernel
def _hash_strings(
    data: Annotated[np.ndarray, readonly_array("uint8")], offsets: Integers
) -> np.ndarray:
    hashes = np.zeros(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        state = np.uint64(offsets[row + 1] - offsets[row]) << np.uint64(8)
        for byte in data[offsets[row] : offsets[row + 1]]:
            state = (state ^ np.uint64(byte)) * np.uint64(0x9E3779B97F4A7C15)
            state ^= state >> np.uint64(32)
        hashes[row] = state
    return hashes


@dataclass(frozen=True)
class Spells:
    """Validated outcomes, with one element per row in each array."""

    duration: np.ndarray
    event: np.ndarray  # False where the spell is right-censored, which means T > duration
    weight: np.ndarray
    entry: np.ndarray | None = None  # the row is observed only because T > entry; 0 if untruncated
    exit: np.ndarray | None = None  # uint8: an index into the exit names; also 0 where censored
    person: np.ndarray | None = None  # uint64: a hash of the id; 0 for a row with no id
    # Where it is not NaN, the event is interval-censored: duration_lower < T ≤ duration.
    duration_lower: np.ndarray | None = None

    @property
    def entry_times(self) -> np.ndarray:
        """`entry`, or zeros without delayed entry."""
        return np.zeros(len(self)) if self.entry is None else self.entry

    @property
    def lower_bounds(self) -> np.ndarray:
        """`duration_lower`, or NaN throughout without interval censoring."""
        return np.full(len(self), np.nan) if self.duration_lower is None else self.duration_lower

    @property
    def is_interval(self) -> np.ndarray:
        """Whether each row's event is interval-censored."""
        return ~np.isnan(self.lower_bounds)

    @property
    def has_intervals(self) -> bool:
        return self.duration_lower is not None and bool(self.is_interval.any())

    def clip_lower_bounds(self) -> Self:
        """Return the spells with no interval that starts before the entry, or that is empty."""
        if self.duration_lower is None:
            return self
        lower = np.maximum(self.duration_lower, self.entry_times)
        return replace(self, duration_lower=np.where(lower < self.duration, lower, np.nan))

    def validate_exact_times(self) -> None:
        """Raise `InputError` if an event is interval-censored."""
        if self.has_intervals:
            raise InputError(
                f"this assessment needs exact event times, but {self.is_interval.sum():,} events "
                "are interval-censored by `duration_upper` or `last_seen`. Assess the model on "
                "spells with exact times, or compare fits with assessment.loo."
            )

    def __len__(self) -> int:
        return len(self.duration)

    def __getitem__(self, rows: Any) -> Self:
        arrays = {name: values[rows] for name, values in vars(self).items() if values is not None}
        return type(self)(**arrays)


class CalendarSpells(NamedTuple):
    """Rows in calendar time. Dates are as in `TimeAxis.to_calendar_days`."""

    origin: np.ndarray  # the start of the spell, also for a later episode
    start: np.ndarray  # of the row's observation
    end: np.ndarray  # far in the future if the row is still open
    exit: np.ndarray  # the exit index, or NO_EXIT if the row is censored
    weight: np.ndarray

    @property
    def is_entrant(self) -> np.ndarray:
        """Whether each row is observed from the start of its spell."""
        return np.asarray(self.start == self.origin)

    def is_running(self, day: float) -> np.ndarray:
        return (self.start <= day) & (day < self.end)

    def select_rows(self, rows: np.ndarray) -> Self:
        return type(self)(*(values[rows] for values in self))


class SpellBatch(NamedTuple):
    """The rows that define a spell, their spells, and the account of all input rows."""

    frame: pd.DataFrame
    spells: Spells
    account: Account


class DatedBatch(NamedTuple):
    """A `SpellBatch` of a fit from dates, with its rows in calendar time."""

    frame: pd.DataFrame
    spells: Spells
    account: Account
    calendar: CalendarSpells


class RowStatus(NamedTuple):
    """One line of the account, and the rows that it applies to."""

    outcome: str  # ENDED, CENSORED or LEFT_OUT
    reason: str
    mask: np.ndarray


@dataclass
class InvalidRows:
    """The invalid rows of a batch. Unless `set_aside` is true, the first one raises an error."""

    row_count: int
    set_aside: bool = False
    statuses: list[RowStatus] = field(default_factory=list)

    @property
    def mask(self) -> np.ndarray:
        mask = np.zeros(self.row_count, bool)
        for status in self.statuses:
            mask |= status.mask
        return mask

    def reject(
        self, column: pd.Series, mask: np.ndarray, constraint: str, location: str = ""
    ) -> None:
        """Raise `InputError` for the rows in `mask`, which violate `constraint`, or set them aside.

        `location` replaces the first invalid value and its row in the message.
        """
        if not mask.any():
            return
        reason = f"column {column.name!r} {constraint}"
        if not self.set_aside:
            raise InputError(
                f"{reason}: {location or format_invalid_values(column[mask])}. Correct those "
                "rows, or exclude them with `set_aside`."
            )
        self.add(mask, reason)

    def add(self, mask: np.ndarray, reason: str) -> None:
        """Set the rows in `mask` aside without raising."""
        if mask.any():
            self.statuses.append(RowStatus(LEFT_OUT, SET_ASIDE_PREFIX + reason, mask))

    def tabulate(self, frame: pd.DataFrame) -> pd.DataFrame | None:
        """Return the invalid rows of `frame` with index and reason, or None unless `set_aside`."""
        if not self.set_aside:
            return None
        mask = self.mask
        rows = frame[mask]
        reasons = np.full(len(rows), "", object)
        for status in reversed(self.statuses):  # the first status takes precedence
            reasons[status.mask[mask]] = status.reason.removeprefix(SET_ASIDE_PREFIX)
        labels = pd.DataFrame({"bad_row": rows.index.to_flat_index(), "bad_row_reason": reasons})
        return pd.concat([labels, rows.astype("string").reset_index(drop=True)], axis=1)


def count_statuses(
    spells: Spells, statuses: Sequence[RowStatus], invalid_rows: InvalidRows
) -> tuple[Account, np.ndarray]:
    """Count each row under its first status; return the account and the mask of rows to use."""
    account: Account = Counter()
    is_uncounted = np.ones(len(spells), bool)
    is_used = np.ones(len(spells), bool)
    zero_weight = RowStatus(LEFT_OUT, "weight is 0", spells.weight == 0)
    for outcome, reason, mask in [*invalid_rows.statuses, zero_weight, *statuses]:
        if not mask.any():
            continue
        account[outcome, reason] += int(np.count_nonzero(mask & is_uncounted))
        if outcome == LEFT_OUT:
            is_used &= ~mask
        is_uncounted &= ~mask
    return +account, is_used  # the unary plus drops zero counts


def tabulate_account(account: Account) -> pd.DataFrame:
    """Return the nonzero row counts, sorted by outcome and then by reason."""
    outcomes = [ENDED, CENSORED, LEFT_OUT]
    keys = sorted(+account, key=lambda key: (outcomes.index(key[0]), key[1]))
    records = [(*key, account[key]) for key in keys]
    return pd.DataFrame(records, columns=["outcome", "reason", "rows"])


def count_rows(account: Account, *outcomes: str) -> int:
    """Return the number of rows that have one of the `outcomes`."""
    return sum(count for (outcome, _), count in account.items() if outcome in outcomes)
