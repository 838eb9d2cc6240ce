"""Read and encode a table to score, batch by batch, with the time elapsed in each spell.

`ScoringBatches` is the single entry point: every table to score passes through its constructor,
and every batch through its `read_batch`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_cnb._runtime.errors import InputError
from bayes_cnb._runtime.threads import track_progress
from bayes_cnb.forecast import checks, column_types
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.io.columns import get_column, mask_missing_values
from bayes_cnb.io.dates import parse_timestamp
from bayes_cnb.io.frames import Table, is_batched, is_dask, map_batches, to_frame
from bayes_cnb.io.table import TableFile
from bayes_cnb.likelihood.prediction import PredictionQuery
from bayes_cnb.spells import links, validation
from bayes_cnb.spells.contract import (
    EPISODES,
    build_scoring_rules,
    list_dependencies,
    list_derivable_features,
    read_snapshot,
)
from bayes_cnb.spells.parsing import parse_nonnegative, parse_times
from bayes_cnb.spells.rules import Column, Dates
from bayes_cnb.spells.spells import SET_ASIDE_PREFIX, CalendarSpells, hash_rows
from bayes_cnb.spells.time_units import DAYS_PER_UNIT


@dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    """How to read a table to score. Fields without a comment are those of `model.forecast`."""

    as_of: str | date | None = None
    elapsed: Column = None
    start: str | None = None
    id: str | Sequence[str] | None = None
    running: bool = False
    set_aside: bool = False
    trust_spells: bool = False
    extra_columns: Sequence[str] = ()  # read from a file, as text, besides the required columns
    weighted: bool = False  # the rows will be summed, with the fit's weights if the table has them
    for_drift: bool = False  # validate any dates without `as_of`, and require no earlier rows
    inherit_id: bool = True  # if `id` is empty, read the fit's id column, if the table has it
    batched: bool = True  # if False, load a file or a Dask DataFrame as one batch

    def __post_init__(self) -> None:
        if self.as_of is not None and self.elapsed is not None:
            raise InputError("pass `as_of` or `elapsed`, not both.")
        if self.as_of is None and (self.start is not None or self.running):
            name = "running" if self.running else "start"
            raise InputError(f"`{name}` needs a date. Pass `as_of` too.")

    @property
    def is_conditional(self) -> bool:
        """Whether predictions are conditional on a time elapsed."""
        return self.as_of is not None or self.elapsed is not None

    @property
    def has_elapsed_array(self) -> bool:
        return np.ndim(self.elapsed) > 0  # type: ignore[arg-type]

    @property
    def has_row_times(self) -> bool:
        """Whether each row has an elapsed time of its own."""
        return self.as_of is not None or isinstance(self.elapsed, str) or self.has_elapsed_array


class Batch(NamedTuple):
    """Rows of a table. `codes` and `elapsed` cover only the rows where `is_running` is True."""

    frame: pd.DataFrame
    is_running: np.ndarray
    codes: np.ndarray
    elapsed: np.ndarray | None
    inactive_rows: Mapping[str, np.ndarray]  # why a spell is not running -> mask of rows
    time_since_start: np.ndarray | None  # for every row; None without `as_of`
    spells: CalendarSpells | None = None  # likewise

    def select_rows(self, mask: np.ndarray) -> Batch:
        running_mask = mask[self.is_running]
        return Batch(
            self.frame[mask],
            self.is_running[mask],
            self.codes.compress(running_mask, axis=1),
            None if self.elapsed is None else self.elapsed[running_mask],
            {note: rows[mask] for note, rows in self.inactive_rows.items()},
            None if self.time_since_start is None else self.time_since_start[mask],
            self.spells and self.spells.select_rows(mask),
        )

    def build_query(
        self, horizons: np.ndarray, ahead: bool, exit_index: int | None = None
    ) -> PredictionQuery:
        """Return the query at `horizons`, counted from now if `ahead`, else from the start."""
        if not ahead:
            return PredictionQuery(horizons, self.elapsed, exit_index)
        if self.elapsed is None:
            raise InputError("`ahead` applies to running spells. Pass `as_of` or `elapsed`.")
        return PredictionQuery(self.elapsed[:, None] + horizons, self.elapsed, exit_index)


def read_scoring_batch(fitted: Fitted, table: Table, elapsed: Column = None) -> Batch:
    """Return the whole of `table` as one batch, with a warning if it has unseen values."""
    options = ScoringOptions(elapsed=elapsed, inherit_id=False, batched=False)
    [batch] = ScoringBatches(fitted, table, options)
    return batch


class ScoringBatches:
    """An iterable of the encoded batches of a table.

    A file is read only in the columns that the fit and `options` require. The constructor validates
    the dates and ids of the whole table, and the first pass ends with the checks of the features.
    """

    def __init__(self, fitted: Fitted, table: Table, options: ScoringOptions) -> None:
        self.fitted, self.options, self._is_checked = fitted, options, False
        # An array of elapsed times cannot be aligned with batches.
        is_streamed = options.batched and is_batched(table) and not options.has_elapsed_array
        self.table: Any = table
        if isinstance(table, TableFile):
            self._columns = column_types.list_file_columns(table)
        else:
            self.table = table if is_streamed else to_frame(table, fitted.columns)
            self._columns = list(map(str, self.table.columns))

        rules = fitted.rules
        self.id_columns = [options.id] if isinstance(options.id, str) else options.id or []
        if not self.id_columns and options.inherit_id and rules:
            self.id_columns = [*filter(None, [self._find_column(rules.id)])]
        self.weight_column = self._find_column(rules.weight) if rules and options.weighted else None
        derived = list_derivable_features(rules, fitted.design.names, self._columns)
        self.date_rules: Dates | None = None
        if options.as_of is not None or derived or (options.for_drift and self.has_start_column):
            self.date_rules = self._build_date_rules()
        if isinstance(table, TableFile):
            file = self._declare_file_columns(table, derived)
            self.table = file if is_streamed else to_frame(file)
        if self.date_rules is not None:
            self._validate_and_link(self.date_rules)
        if options.weighted:
            checks.warn_if_weights_missing(fitted, self._columns)

    @property
    def has_start_column(self) -> bool:
        """Whether the table has the fit's column of start dates."""
        rules = self.fitted.rules
        return isinstance(rules, Dates) and self._find_column(rules.start) is not None

    def read_batch(self, frame: pd.DataFrame) -> Batch:
        """Return one batch of `table`, encoded, with placeholders masked and features derived."""
        design, rules = self.fitted.design, self.date_rules
        if rules is None or self.options.as_of is None:
            frame = self._derive_batch(to_frame(frame))
            codes, elapsed = design.encode(frame), self._read_elapsed(frame)
            return Batch(frame, np.ones(len(frame), bool), codes, elapsed, {}, None)
        frame, times, inactive_rows, spells = read_snapshot(frame, rules, self.fitted.contract)
        is_running = ~np.any(list(inactive_rows.values()), axis=0)
        codes = design.encode(frame).compress(is_running, axis=1)
        return Batch(frame, is_running, codes, times[is_running], inactive_rows, times, spells)

    def read_weights(self, frame: pd.DataFrame) -> np.ndarray:
        """Return each row's value in `weight_column`, or 1 if there is none."""
        if self.weight_column is None:
            return np.ones(len(frame))
        return parse_nonnegative(get_column(frame, self.weight_column), frame.index, "weight")

    def derive_features(self) -> Any:
        """Return a table in memory or in Dask with the derived features, and not encoded."""
        if not is_dask(self.table):
            return self._derive_batch(self.table)
        if self.date_rules is None:
            return self.table
        meta = self._derive_batch(self.table._meta)
        return self.table.map_partitions(lambda frame: self._derive_batch(frame), meta=meta)

    def __iter__(self) -> Iterator[Batch]:
        frames = [self.table] if isinstance(self.table, pd.DataFrame) else self.table
        if is_dask(self.table):
            frames = (partition.compute() for partition in self.table.partitions)
        evidence = []
        for batch in map(self.read_batch, track_progress(frames, "scoring")):
            if not self._is_checked:
                evidence.append(self._collect_evidence(batch))
            yield batch
        self._check_once(evidence)

    def map_batches[R](self, function: Callable[[Batch], R], warn_unseen: bool = True) -> list[R]:
        """Return `function` of each batch. Only the results leave the Dask workers."""
        self._is_checked |= not warn_unseen
        if not is_dask(self.table):
            return list(map(function, self))

        def map_partition(frame: pd.DataFrame) -> tuple[R, checks.BatchEvidence]:
            batch = self.read_batch(frame)
            return function(batch), self._collect_evidence(batch)

        results, evidence = zip(*map_batches(self.table, map_partition, "scoring"), strict=True)
        self._check_once(evidence)
        return list(results)

    def map_to_table(self, function: Callable[[Batch], pd.DataFrame]) -> pd.DataFrame:
        """Return the concatenated `function` of each batch. For Dask, the result is lazy."""
        if not is_dask(self.table):
            return pd.concat(self.map_batches(function))

        def map_partition(frame: pd.DataFrame) -> pd.DataFrame:
            batch = self.read_batch(frame)
            checks.report_evidence(self.fitted, [self._collect_evidence(batch)], is_summed=False)
            return function(batch)

        return self.table.map_partitions(map_partition, meta=map_partition(self.table._meta))

    def __getstate__(self) -> dict[str, object]:
        """Return the state without `table`: a Dask worker receives only its own partition."""
        return vars(self) | {"table": None}

    def _find_column(self, name: str | None) -> str | None:
        """Return `name` if the table has that column, ignoring case and spacing; else None."""
        return name if name and not column_types.exclude_names([name], self._columns) else None

    def _build_date_rules(self) -> Dates:
        """Return the rules that read spells as of `as_of`, by default the fit's extract date."""
        options = self.options
        file_date_order = self.table.date_order if isinstance(self.table, TableFile) else None
        rules = _get_date_rules(self.fitted, options, file_date_order)
        as_of, date_order = options.as_of or rules.extract_date, file_date_order or rules.date_order
        rules = replace(
            rules,
            start=options.start or rules.start,
            extract_date=parse_timestamp(as_of, "`as_of`", date_order),
            window_start=None,
            date_order=date_order,
            set_aside=options.set_aside or rules.set_aside,
            trust_spells=options.trust_spells or rules.trust_spells,
        )
        has_as_of, has_end = options.as_of is not None, bool(self._find_column(rules.end))
        if has_as_of and rules.end and not has_end:
            checks.validate_without_end_column(self.fitted, rules, self.table, self._columns)
        reads_spells = has_as_of or (options.for_drift and has_end)
        return build_scoring_rules(rules, self.fitted.design.names, self._columns, reads_spells)

    def _validate_and_link(self, rules: Dates) -> None:
        """Run the checks that span rows, and link `table` so that its batches are independent."""
        fitted, has_as_of = self.fitted, self.options.as_of is not None
        if not has_as_of and rules.id is None:
            return
        scan = links.scan_table(self.table, rules)
        if self.options.running:
            id_rules, id_scan = rules, scan
            if rules.id is None and len(self.id_columns) == 1:  # for this check only
                id_rules = replace(rules, id=self.id_columns[0])
                id_scan = links.scan_table(self.table, id_rules)
            if id_scan.subject_index is not None:
                validation.validate_one_running_spell(id_scan.subject_index, id_rules)
        self.table, self.date_rules = links.link_table(self.table, rules, scan)
        if self.options.for_drift:
            return
        # With no date, each row is scored from its own start, whichever episode it is.
        kinds = [kind for kind in list_dependencies(rules) if has_as_of or kind != EPISODES]
        fitted.contract.validate_links(scan, self.date_rules, kinds)
        if has_as_of:
            checks.warn_about_as_of_date(fitted, scan.statistics, rules)

    def _declare_file_columns(self, file: TableFile, derived: Sequence[str]) -> TableFile:
        """Return `file` restricted to the required columns, each with its type."""
        elapsed, rules = self.options.elapsed, self.date_rules or self.fitted.rules
        text = [*self.id_columns, *column_types.exclude_names(self.options.extra_columns, derived)]
        file = column_types.restrict_columns(file)
        file = column_types.declare_columns(file, text=text, numeric=[self.weight_column])
        file = column_types.declare_outcome_columns(file, self.date_rules)
        file = column_types.declare_feature_columns(file, self.fitted.design, rules)
        if isinstance(elapsed, str):
            file = column_types.declare_columns(file, numeric=[elapsed])
        return file

    def _derive_batch(self, frame: pd.DataFrame) -> pd.DataFrame:
        if self.date_rules is not None:
            return read_snapshot(frame, self.date_rules, self.fitted.contract).frame
        rules = self.fitted.rules
        return mask_missing_values(frame, rules.missing) if rules else frame

    def _read_elapsed(self, frame: pd.DataFrame) -> np.ndarray | None:
        """Return each row's elapsed time, from a number, a column name or an array."""
        elapsed = self.options.elapsed
        if elapsed is None:
            return None
        values = get_column(frame, elapsed) if isinstance(elapsed, str) else elapsed
        if not np.ndim(values):
            values = np.full(len(frame), values)
        return parse_times(values, frame.index, "elapsed", self.fitted.unit)

    def _collect_evidence(self, batch: Batch) -> checks.BatchEvidence:
        invalid_counts = Counter[str]()
        if self.options.weighted or self.options.running:  # otherwise each row has a note
            is_counted = np.zeros(len(batch.frame), bool)
            for note, mask in reversed([*batch.inactive_rows.items()]):
                if note.startswith(SET_ASIDE_PREFIX):
                    invalid_counts[note.removeprefix(SET_ASIDE_PREFIX)] = (mask & ~is_counted).sum()
                    is_counted |= mask
        return checks.BatchEvidence(
            row_count=len(batch.frame),
            scored_count=batch.codes.shape[1],
            unseen=self.fitted.design.count_unseen(batch.codes),
            missing_counts=checks.count_missing_values(self.fitted, batch.codes),
            invalid_counts=invalid_counts,
            row_hashes=self._hash_rows(batch) if self._may_count_repeats else None,
        )

    @property
    def _may_count_repeats(self) -> bool:
        """Whether rows are summed, and repeats can be recognised but have not been ruled out."""
        options, rules = self.options, self.fitted.rules
        is_validated = self.date_rules is not None and self.date_rules.id is not None
        is_trusted = options.trust_spells or (rules is not None and rules.trust_spells)
        has_key = bool(self.id_columns) or options.has_row_times
        return options.weighted and has_key and not (is_validated or is_trusted)

    def _hash_rows(self, batch: Batch) -> pd.Series:
        """Return a hash of each running row's features, elapsed time and id."""
        columns = pd.DataFrame(batch.codes.T, batch.frame.index[batch.is_running])
        columns["elapsed"] = 0.0 if batch.elapsed is None else batch.elapsed
        if self.id_columns:
            columns["id"] = get_column(batch.frame, self.id_columns[0]).array[batch.is_running]
        return pd.Series(hash_rows(columns), columns.index)

    def _check_once(self, evidence: Sequence[checks.BatchEvidence]) -> None:
        if self._is_checked:
            return
        self._is_checked = True
        if self._may_count_repeats:
            id_column = self.id_columns[0] if self.id_columns else None
            is_dated = self.options.has_row_times and isinstance(self.fitted.rules, Dates)
            row_hashes = pd.concat([batch.row_hashes for batch in evidence])
            checks.validate_no_repeats(row_hashes, id_column, is_dated)
        checks.report_evidence(self.fitted, evidence, self.options.weighted)


def _get_date_rules(fitted: Fitted, options: ScoringOptions, date_order: str | None) -> Dates:
    """Return the fit's `Dates`, or for a fit on durations, rules that read only `start`."""
    if isinstance(fitted.rules, Dates):
        return fitted.rules
    if options.start is None or fitted.unit not in DAYS_PER_UNIT:
        raise InputError(
            "scoring with `as_of` needs the start dates and the unit of time. Fit from dates; or "
            "fit with a unit (from minutes to years) and name the column of start dates "
            "with `start`; or pass `elapsed`."
        )
    missing = fitted.rules.missing if fitted.rules else ()
    as_of = str(options.as_of)
    return Dates(options.start, "", as_of, unit=fitted.unit, date_order=date_order, missing=missing)
