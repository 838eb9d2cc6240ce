"""The first pass over the training data: count the values of each column, and screen the columns.

The statistics of batches can be combined in any order. By default, identifiers, dates and copies
of the outcome do not become features.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bayes_cnb._runtime.errors import (
    MAX_FEATURES,
    MAX_LEVELS,
    InputError,
    InputWarning,
    check_limit,
    format_list,
    warn,
)
from bayes_cnb._runtime.threads import map_in_threads
from bayes_cnb.features.feature import Feature
from bayes_cnb.io.columns import (
    REPEAT_SUFFIX,
    encode_labels,
    format_number,
    is_numeric_column,
    match_column_name,
    normalize_label,
    to_numbers,
)
from bayes_cnb.io.dates import are_dates, is_date_column
from bayes_cnb.io.frames import format_column_name
from bayes_cnb.io.numbers import find_malformed_number
from bayes_cnb.spells.rules import OutcomeReader
from bayes_cnb.spells.spells import (
    CENSORED,
    ENDED,
    Account,
    DatedBatch,
    SpellBatch,
    Spells,
    count_rows,
)
from bayes_cnb.spells.validation import MIN_EVIDENCE_ROWS, validate_frequency_weights

_MAX_DISTINCT_VALUES = 16_384  # of a numeric column, that are counted exactly
_PREFIX_LENGTH = 20  # rows that are compared before a whole column is
_MAX_LABELS_PER_ROW = 0.6  # a column with more distinct labels is an identifier
_ID_NAME_PATTERN = re.compile(
    r"(?i:(^|[\W_])(\w?id|uuid|pnr|ssn|key|no|nr|number|identifier)$)|[a-z]I[dD]$"
)


@dataclass(frozen=True)
class FeatureSelection:
    """The user's choice of columns. If `features` is None, screening decides."""

    features: Sequence[str] | None = None
    categorical: Sequence[str] = ()
    include: Sequence[str] = ()
    historical_features: Sequence[Feature] = ()  # of a power prior; their rare labels are retained
    leaks: Sequence[str] = ()  # columns that were found to leak the outcome

    @classmethod
    def from_settings(cls, table: Any, features: Any, categorical: Any, include: Any) -> Self:
        """Convert the estimator's parameters, which hold column names or positions."""
        columns = list(table.columns) if isinstance(table, pd.DataFrame) else []

        def resolve_names(setting: Any) -> list[str]:
            keys: Any = [setting] if isinstance(setting, str | int) else setting
            names = []
            for key in () if keys is None else keys:
                is_position = key in range(len(columns)) and key not in columns
                names.append(format_column_name(columns[key] if is_position else key))
            return names

        feature_names = None if features is None else resolve_names(features)
        return cls(feature_names, resolve_names(categorical), resolve_names(include))

    def is_requested(self, name: str) -> bool:
        """Return whether the column was asked for explicitly, and so is exempt from screening."""
        is_included = normalize_label(name) in map(normalize_label, self.include)
        return self.features is not None or is_included or bool(self.get_historical_feature(name))

    def get_historical_feature(self, name: str) -> Feature | None:
        for feature in self.historical_features:
            if normalize_label(feature.name) == normalize_label(name):
                return feature
        return None

    def get_historical_labels(self, name: str) -> list[str]:
        """Return the labels of the historical feature `name`, if it exists and is categorical."""
        feature = self.get_historical_feature(name)
        return feature.labels if feature and feature.cuts is None else []

    def list_candidates(self, frame: pd.DataFrame, outcome_columns: Sequence[str]) -> list[str]:
        """Return the columns of `frame` that may become features."""
        outcome_names = {match_column_name(frame.columns, name) for name in outcome_columns}
        for name in self.include:
            match_column_name(frame.columns, name)  # raises if the column does not exist
        if self.features is None:
            names = [name for name in frame.columns if name not in outcome_names]
        else:
            matches = (match_column_name(frame.columns, name) for name in self.features)
            names = list(dict.fromkeys(matches))
        if conflicts := outcome_names.intersection(names):
            raise InputError(
                f"{format_list(conflicts)} defines the spells, so it cannot be a feature as well."
            )
        check_limit(len(names), MAX_FEATURES, "features", "Select fewer with `features`.")
        return names


@dataclass(frozen=True)
class NumericCounts:
    """The increasing `values` of a numeric column, with their weights.

    Beyond 16,384 values, those with equal leading bits share a bucket, represented by its maximum.
    The buckets are the finest within that limit, so they do not depend on the batches.
    """

    name: str
    values: np.ndarray
    weights: np.ndarray
    missing_weight: float
    distinct_count: int = 0  # summed over the batches
    dropped_bit_count: int = 0  # trailing bits that a bucket ignores


@dataclass(frozen=True)
class CategoricalCounts:
    """The weight of each label of a categorical column."""

    name: str
    weights: Counter[str]
    missing_weight: float
    order: tuple[str, ...] | None  # of an ordered categorical dtype


type ValueCounts = NumericCounts | CategoricalCounts


@dataclass(frozen=True)
class ColumnStatistics:
    """The result of the first pass. Batches are combined with `+`."""

    columns: list[str]  # all columns of the table
    value_counts: list[ValueCounts]  # one for each candidate column
    categorical_names: set[str]  # declared as categorical
    outcome_copies: set[str]  # columns equal to the duration or the event
    date_names: set[str]  # date columns that were not requested
    account: Account
    total_weight: float  # each row counts once under sampling weights
    event_count: float  # weighted likewise
    has_sampling_weights: bool
    has_frequency_weights: bool  # in any batch
    segment_count: int  # the rows, or more if a half-life splits their spells

    @classmethod
    def from_batch(
        cls, batch: SpellBatch | DatedBatch, reader: OutcomeReader, selection: FeatureSelection
    ) -> Self:
        frame, spells, account = batch[:3]
        names = selection.list_candidates(frame, reader.columns)
        columns = {name: frame[name] for name in names}
        categorical_names = {match_column_name(frame.columns, key) for key in selection.categorical}
        categorical_names.update(filter(selection.get_historical_labels, names))
        screened_names = [name for name in names if not selection.is_requested(name)]
        date_names = {name for name in screened_names if is_date_column(columns[name])}
        is_unweighted = (spells.weight == 1).all()
        has_integer_weights = is_unweighted or (spells.weight % 1 == 0).all()
        has_sampling_weights = reader.sampling_weights or not has_integer_weights
        has_frequency_weights = not (is_unweighted or has_sampling_weights)
        if has_frequency_weights and reader.rules and reader.rules.sampling_weights is None:
            validate_frequency_weights(frame, spells.weight, reader.rules)
        # A row with an id is one person, who must not pass for several.
        weights = spells.weight if has_frequency_weights and spells.person is None else None

        def count_column(name: str) -> ValueCounts:
            if name in date_names:  # screening excludes it, so its values need no counting
                return count_values(columns[name].iloc[:0], None, is_categorical=True)
            return count_values(columns[name], weights, name in categorical_names)

        return cls(
            columns=list(frame),
            value_counts=map_in_threads(count_column, names, len(frame)),
            categorical_names=categorical_names,
            outcome_copies={name for name in names if _is_outcome_copy(columns[name], spells)},
            date_names=date_names,
            account=account,
            total_weight=len(spells) if weights is None else weights.sum(),
            event_count=spells.event.sum() if weights is None else weights @ spells.event,
            has_sampling_weights=bool(has_sampling_weights),
            has_frequency_weights=has_frequency_weights,
            segment_count=len(spells),
        )

    def __add__(self, other: Self) -> Self:
        return replace(
            self,
            value_counts=[*map(_add_counts, self.value_counts, other.value_counts, strict=True)],
            outcome_copies=self.outcome_copies & other.outcome_copies,
            date_names=self.date_names | other.date_names,
            account=self.account + other.account,
            total_weight=self.total_weight + other.total_weight,
            event_count=self.event_count + other.event_count,
            has_sampling_weights=self.has_sampling_weights or other.has_sampling_weights,
            has_frequency_weights=self.has_frequency_weights or other.has_frequency_weights,
            segment_count=self.segment_count + other.segment_count,
        )


def count_values(
    column: pd.Series, weights: np.ndarray | None, is_categorical: bool
) -> ValueCounts:
    """Count the values of `column`. `weights` default to 1; `is_categorical` applies to numbers."""
    if not is_categorical and (is_numeric_column(column) or is_date_column(column)):
        return _count_numbers(str(column.name), to_numbers(column), weights)
    label_indices, labels = encode_labels(column, max_labels=MAX_LEVELS + 1)
    shifted_indices = np.add(label_indices, 1, dtype=np.intp)  # a missing value has the index −1
    totals: list[Any] = np.bincount(shifted_indices, weights, len(labels) + 1).tolist()
    label_weights: Counter[str] = Counter()
    for label, total in zip(["", *labels], totals, strict=False):
        if total:
            label_weights[label] += total
    missing_weight = label_weights.pop("", 0)
    order = tuple(labels) if getattr(column.dtype, "ordered", False) else None
    return CategoricalCounts(str(column.name), label_weights, missing_weight, order)


def _count_numbers(
    name: str, values: np.ndarray, weights: np.ndarray | None, dropped_bit_count: int = 0
) -> NumericCounts:
    """Group equal `values`, dropping further trailing bits if there are too many groups."""
    if weights is None:
        values = np.sort(values)
    else:
        order = np.argsort(values)
        values, weights = values[order], weights[order]
    end = int(np.searchsorted(values, np.nan))  # NaN sorts last
    missing_weight = len(values) - end if weights is None else weights[end:].sum()
    if end == 0:
        return NumericCounts(name, np.empty(0), np.empty(0), missing_weight)

    values += 0.0  # turns −0 into 0
    bits = values[:end].view(np.uint64)
    changed_bits = bits[1:] ^ bits[:-1]
    last_indices = np.flatnonzero(changed_bits >= 2**dropped_bit_count)
    distinct_count = len(last_indices) + 1
    if distinct_count > _MAX_DISTINCT_VALUES:
        changes = changed_bits[last_indices]
        max_ignored_change = np.partition(changes, -_MAX_DISTINCT_VALUES)[-_MAX_DISTINCT_VALUES]
        dropped_bit_count = int(max_ignored_change).bit_length()
        last_indices = last_indices[changes >= 2**dropped_bit_count]
    bounds = np.r_[0, last_indices + 1, end]
    totals = np.diff(bounds) if weights is None else np.add.reduceat(weights[:end], bounds[:-1])
    maxima, totals = values[bounds[1:] - 1], totals.astype(float)
    return NumericCounts(name, maxima, totals, missing_weight, distinct_count, dropped_bit_count)


def _add_counts(first: ValueCounts, second: ValueCounts) -> ValueCounts:
    name, missing_weight = first.name, first.missing_weight + second.missing_weight
    if isinstance(first, CategoricalCounts) and isinstance(second, CategoricalCounts):
        # Beyond MAX_LEVELS the column is rejected or excluded, so more labels only cost memory.
        exceeds_limit = len(first.weights) > MAX_LEVELS
        label_weights = first.weights if exceeds_limit else first.weights + second.weights
        return CategoricalCounts(name, label_weights, missing_weight, first.order or second.order)
    if isinstance(first, NumericCounts) and isinstance(second, NumericCounts):
        values, weights = np.r_[first.values, second.values], np.r_[first.weights, second.weights]
        bit_count = max(first.dropped_bit_count, second.dropped_bit_count)
        counts = _count_numbers(name, values, weights, bit_count)
        distinct_count = first.distinct_count + second.distinct_count
        return replace(counts, missing_weight=missing_weight, distinct_count=distinct_count)
    if len(first.weights) and len(second.weights):
        raise InputError(
            f"column {name!r} holds numbers in some rows and text in others. Correct the text, "
            "or list the column in `categorical` if its values are labels."
        )
    return replace(first if len(first.weights) else second, missing_weight=missing_weight)


def _is_outcome_copy(column: pd.Series, spells: Spells) -> bool:
    """Return whether `column` equals the duration, the event indicator or its negation."""
    if column.dtype.kind not in "biuf":
        return False
    outcomes = [spells.duration]
    if not spells.event.all():
        outcomes += [spells.event, ~spells.event]
    prefix = column.iloc[:_PREFIX_LENGTH].to_numpy(float, na_value=np.nan)
    return any(
        np.array_equal(prefix, values[:_PREFIX_LENGTH])
        and np.array_equal(column.to_numpy(float, na_value=np.nan), values)
        for values in outcomes
    )


def screen_columns(
    statistics: ColumnStatistics, selection: FeatureSelection
) -> tuple[list[ValueCounts], dict[str, str]]:
    """Return the counts of the columns to use, and the reason for excluding each other column."""
    accepted_counts, exclusion_reasons = [], {}
    for counts in statistics.value_counts:
        name = counts.name
        if isinstance(counts, CategoricalCounts) and name not in statistics.categorical_names:
            _validate_no_malformed_numbers(counts)
        reason = _find_exclusion_reason(counts, statistics)
        if name in selection.leaks:
            reason = "it seems to leak the outcome"
        header = name.partition(REPEAT_SUFFIX)[0]
        if header + REPEAT_SUFFIX in statistics.columns:
            if not reason and len(counts.weights) + bool(counts.missing_weight) > 1:
                raise InputError(
                    f"the column name {header!r} repeats. Rename one, "
                    "or leave both out with `features` or, for a file, `exclude`."
                )
            exclusion_reasons[header] = "its name repeats"
            continue
        if reason is None or selection.is_requested(name):
            accepted_counts.append(counts)
            continue
        exclusion_reasons[name] = reason
        remedy = "To use it anyway, list it in `include`."
        warn(f"column {name!r} is not used as a feature: {reason}. {remedy}", InputWarning)
    return accepted_counts, exclusion_reasons


def _find_exclusion_reason(counts: ValueCounts, statistics: ColumnStatistics) -> str | None:
    row_count = count_rows(statistics.account, ENDED, CENSORED)
    if counts.name in statistics.date_names:
        return "it holds dates"
    if counts.name in statistics.outcome_copies and row_count >= MIN_EVIDENCE_ROWS:
        return "it repeats the outcome"
    if len(counts.weights) < MIN_EVIDENCE_ROWS:
        return None
    if isinstance(counts, CategoricalCounts):
        observed_row_count = counts.weights.total() * row_count / statistics.total_weight
        is_identifier = len(counts.weights) > _MAX_LABELS_PER_ROW * observed_row_count
    elif (counts.values != counts.values.round()).any():
        return None
    elif counts.values[0] > 1e7 and are_dates([*map(format_number, counts.values[:50])]):
        return "it holds dates"  # such as 20240131
    else:
        is_identifier = _is_integer_identifier(counts, row_count)
    return "it looks like an identifier" if is_identifier else None


def _is_integer_identifier(counts: NumericCounts, row_count: int) -> bool:
    # By the birthday bound, measurements in so narrow a range would have many ties.
    expects_ties = row_count**2 > 20 * (counts.values[-1] - counts.values[0])
    if expects_ties and counts.distinct_count == row_count:
        return True
    return bool(_ID_NAME_PATTERN.search(counts.name)) and counts.distinct_count > row_count / 5


def _validate_no_malformed_numbers(counts: CategoricalCounts) -> None:
    """Raise `InputError` if a few malformed values would make a numeric column categorical."""
    if example := find_malformed_number(list(counts.weights)):
        raise InputError(
            f"column {counts.name!r} holds numbers as text, such as {example!r}, and would become "
            f"{len(counts.weights):,} levels. Convert it to plain numbers, or list it in "
            "`categorical` if its values are labels."
        )
