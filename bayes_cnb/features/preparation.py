"""Convert a table to cells in two passes: count each column's values, then encode and merge."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_cnb._runtime.errors import MAX_LEVELS, InputError, check_limit, format_list
from bayes_cnb._runtime.threads import map_in_threads
from bayes_cnb.features import recoding
from bayes_cnb.features.cells import Cells, concatenate_cells, merge_cells
from bayes_cnb.features.column_statistics import (
    CategoricalCounts,
    ColumnStatistics,
    FeatureSelection,
    screen_columns,
)
from bayes_cnb.features.design import Design
from bayes_cnb.features.feature import Feature
from bayes_cnb.features.levels import Resolution, make_feature, merge_rare_levels
from bayes_cnb.io.columns import factorize_column, is_numeric_column, normalize_label
from bayes_cnb.io.frames import is_batched, is_dask, restore_decimals
from bayes_cnb.spells.contract import TableContract
from bayes_cnb.spells.monthly import BatchHistory
from bayes_cnb.spells.rules import Dates, OutcomeReader, Rules
from bayes_cnb.spells.source import SpellSource
from bayes_cnb.spells.spells import (
    CENSORED,
    ENDED,
    LEFT_OUT,
    Account,
    DatedBatch,
    SpellBatch,
    count_rows,
    tabulate_account,
)

_MAX_BIN_TOTAL = MAX_LEVELS * 2 // 3  # over all columns; the rest is left for labels
_MAX_COPIED_CELLS = 3_000_000  # more are copied only if merging removes at least 5% of them
_MAX_REMERGED_CELLS = 200_000  # among more cells, few become equal when levels are merged


class TrainingData(NamedTuple):
    """An encoded training table."""

    design: Design
    cells: Cells  # `spells.person` is nonzero only for subjects with several rows
    columns: list[str]
    account: Account
    excluded_columns: dict[str, str]  # name -> reason
    rules: Rules | None  # including what was inferred from the table
    contract: TableContract
    unit: str | None
    has_sampling_weights: bool
    weight_kind: str | None  # "frequency" or "sampling"; None if the rows have no weights
    weight_scale: float  # effective independent spells per unit of weight
    history: list[BatchHistory]  # empty unless the spells have dates


def prepare_training_data(
    table: Any,
    reader: OutcomeReader,
    selection: FeatureSelection,
    choose_resolution: Callable[[float], Resolution],
) -> TrainingData:
    """Choose the features of `table` and encode it. `choose_resolution` takes the event count."""
    source = reader.open_source(table)
    statistics = _collect_statistics(source, reader, selection)
    has_sampling_weights = statistics.has_sampling_weights
    value_counts, excluded_columns = screen_columns(statistics, selection)
    max_bin_count = _MAX_BIN_TOTAL // max(len(value_counts), 1)
    resolution = choose_resolution(statistics.event_count).limit_bins(max_bin_count)
    for counts in value_counts:
        if isinstance(counts, CategoricalCounts):  # a historical label is never pooled as rare
            historical_labels = selection.get_historical_labels(counts.name)
            counts.weights.update(dict.fromkeys(historical_labels, resolution.min_count))
    features = [make_feature(counts, resolution) for counts in value_counts]
    design = _build_design(features)

    # A candidate is encoded with one level per value, until the outcomes show whether to bin it.
    candidates, unbinned_features = {}, features.copy()
    if resolution.detects_codes:
        for index, counts in recoding.find_code_candidates(design, value_counts).items():
            if not selection.get_historical_feature(counts.name):
                candidates[index] = counts
                unbinned_features[index] = recoding.make_unbinned_feature(counts)
    unbinned_design = Design(tuple(unbinned_features))
    cells, history = _encode_source(source, unbinned_design, statistics, is_batched(table))

    weight_scale, has_repeated_subjects = 1.0, cells.spells.person is not None
    if candidates or has_sampling_weights or has_repeated_subjects:
        exposures = recoding.compute_exposures(cells.spells)
        weight_scale = recoding.estimate_weight_scale(cells.spells, exposures, has_sampling_weights)
        codes = recoding.detect_codes(candidates, unbinned_design, cells, exposures, weight_scale)
        del exposures
        for index, counts in codes.items():
            features[index] = recoding.make_code_feature(counts, resolution.min_count)
        design = Design(tuple(features))
        cells = recoding.recode_cells(cells, unbinned_design, design)
    if has_repeated_subjects and resolution.min_count > 1:
        is_weighted = has_sampling_weights or statistics.has_frequency_weights
        design, cells = _merge_identifying_levels(
            design, cells, selection, resolution.min_count, is_weighted
        )
    if candidates and not has_sampling_weights and len(cells) <= _MAX_REMERGED_CELLS:
        cells = merge_cells(cells)

    rules, weight_kind = source.rules, None
    if reader.values.sample_weight is not None or (rules and rules.weight):
        weight_kind = "sampling" if has_sampling_weights else "frequency"
    if rules and statistics.has_frequency_weights:  # a subset of the rows may look otherwise
        rules = replace(rules, sampling_weights=False)
    return TrainingData(
        design=design,
        cells=cells,
        columns=statistics.columns,
        account=statistics.account,
        excluded_columns=excluded_columns,
        rules=rules,
        contract=source.contract or TableContract(),
        unit=source.unit,
        has_sampling_weights=has_sampling_weights,
        weight_kind=weight_kind,
        weight_scale=weight_scale,
        history=history,
    )


def _collect_statistics(
    source: SpellSource[Rules], reader: OutcomeReader, selection: FeatureSelection
) -> ColumnStatistics:
    """Run the first pass, and raise `InputError` if the table has no usable row or no event."""
    if isinstance(source.table, SpellBatch | DatedBatch):
        frame = source.table.frame
        frame = _convert_text_columns(frame, selection.list_candidates(frame, reader.columns))
        source.table = source.table._replace(frame=frame)
    has_partitions = is_dask(source.table)

    def summarize_batch(batch: SpellBatch | DatedBatch) -> ColumnStatistics:
        if has_partitions:
            batch = batch._replace(frame=restore_decimals(batch.frame, selection.categorical))
        return ColumnStatistics.from_batch(batch, reader, selection)

    statistics = reduce(add, source.map_batches(summarize_batch, "counting values"))
    if statistics.has_sampling_weights and statistics.has_frequency_weights:
        # A batch with no fractional weight has counted each of its rows several times.
        return _collect_statistics(source, replace(reader, sampling_weights=True), selection)

    account = statistics.account
    if not count_rows(account, ENDED, CENSORED):
        reasons = format_list(tabulate_account(account)["reason"])
        cause = f": all were left out ({reasons})" if count_rows(account, LEFT_OUT) else ""
        raise InputError(f"there are no rows to fit{cause}. Check the data and any filter on them.")
    if not statistics.event_count:
        raise InputError(
            "there are no events: every spell is censored, so the data do not show when spells "
            "end. Check the event column, or the event codes."
        )
    return statistics


def _convert_text_columns(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Return `frame` with its text columns as categoricals, so that they are hashed only once."""

    def convert_column(column: pd.Series) -> pd.Series | pd.Categorical:
        if column.dtype == "category" or is_numeric_column(column):
            return column
        codes, values = factorize_column(column)
        return pd.Categorical.from_codes(codes, pd.Index(values, object), validate=False)

    text_names = [name for name in names if frame[name].dtype.kind in "OU"]
    columns = map_in_threads(convert_column, [frame[name] for name in text_names], len(frame))
    frame = frame.copy(deep=False)
    for name, column in zip(text_names, columns, strict=True):
        frame[name] = column
    return frame


def _build_design(features: Sequence[Feature]) -> Design:
    """Return the design of `features`, or raise `InputError` if they exceed MAX_LEVELS."""
    design = Design(tuple(features))
    if features:
        largest_name = max(features, key=len).name
        remedy = f"Group the rare levels of column {largest_name!r}, or leave it out."
        check_limit(design.row_count - 1, MAX_LEVELS, "levels over all features", remedy)
    return design


def _encode_source(
    source: SpellSource[Rules], design: Design, statistics: ColumnStatistics, has_batches: bool
) -> tuple[Cells, list[BatchHistory]]:
    """Run the second pass. Equal rows are merged, unless they have sampling weights."""
    rules, can_merge = source.rules, not statistics.has_sampling_weights
    row_count = count_rows(statistics.account, ENDED, CENSORED)
    history: list[BatchHistory] = []

    def encode_batch(batch: SpellBatch | DatedBatch) -> tuple[Cells, BatchHistory | None]:
        cells, batch_history = Cells(design.encode(batch.frame), batch.spells), None
        if isinstance(batch, DatedBatch) and isinstance(rules, Dates):
            batch_history = BatchHistory.from_rows(
                batch.frame, batch.calendar, cells.codes, rules, row_count
            )
        # Rows with ids stay separate until it is known which subjects have several.
        if has_batches and can_merge and batch.spells.person is None:
            cells = merge_cells(cells, min_reduction=0.1)
        return cells, batch_history

    def iterate_cells() -> Iterator[Cells]:
        for batch_cells, batch_history in source.map_batches(encode_batch, "encoding"):
            if batch_history is not None:
                history.append(batch_history)
            yield batch_cells

    if has_batches:
        cells = concatenate_cells(iterate_cells(), len(design.features), statistics.segment_count)
    else:
        [cells] = iterate_cells()
    subjects = recoding.renumber_repeated_subjects(cells.spells.person)
    cells = Cells(cells.codes, replace(cells.spells, person=subjects))
    if can_merge:
        cells = merge_cells(cells, min_reduction=0.05 if len(cells) > _MAX_COPIED_CELLS else 0)
    return cells, history


def _merge_identifying_levels(
    design: Design, cells: Cells, selection: FeatureSelection, min_count: int, is_weighted: bool
) -> tuple[Design, Cells]:
    """Merge the levels that have fewer than `min_count` distinct subjects, and recode `cells`."""
    subject_counts = recoding.count_subjects_by_level(
        cells, design.row_count, min_count, is_weighted
    )
    features = []
    for feature, rows in design.column_spans:
        historical_keys = [*map(normalize_label, selection.get_historical_labels(feature.name))]
        is_historical = np.isin([*map(normalize_label, feature.levels)], historical_keys)
        level_counts = subject_counts[rows] + min_count * is_historical
        features.append(merge_rare_levels(feature, level_counts, min_count))
    merged_design = _build_design(features)
    return merged_design, recoding.recode_cells(cells, design, merged_design)
