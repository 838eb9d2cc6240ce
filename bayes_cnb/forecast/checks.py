"""Check a table to score against the whole of a fit: its columns, its date and its margins.

`spells/` holds the checks that need only the rules and the `TableContract`.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_cnb._runtime.errors import InputError, InputWarning, format_invalid_values, warn
from bayes_cnb.features.design import warn_unseen
from bayes_cnb.forecast.column_types import exclude_names
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.io.columns import get_column, mask_missing_values
from bayes_cnb.io.dates import is_date_column
from bayes_cnb.io.frames import is_batched, map_batches
from bayes_cnb.io.table import TableFile
from bayes_cnb.spells.contract import find_exit_codes, is_excess, warn_if_exits_incomplete
from bayes_cnb.spells.rules import Dates
from bayes_cnb.spells.schema import HISTORY_COLUMNS
from bayes_cnb.spells.source import report_invalid_rows
from bayes_cnb.spells.spells import CENSORED, count_rows
from bayes_cnb.spells.time_units import compute_time_between, format_day, to_day_numbers
from bayes_cnb.spells.validation import MIN_EVIDENCE_ROWS, TRUST_REMEDY, DateStatistics

_AGE_GRID_SIZE = 1_000


class BatchEvidence(NamedTuple):
    """One batch's input to `report_evidence`."""

    row_count: int
    scored_count: int
    unseen: tuple[int, list[str]]  # the rows with an unseen value, and their columns
    missing_counts: Counter[str]  # scored rows by feature
    invalid_counts: Counter[str]  # rows that are set aside with no note in the result, by reason
    row_hashes: pd.Series | None  # of the scored rows, if a repeat would be counted twice


def count_missing_values(fitted: Fitted, codes: np.ndarray) -> Counter[str]:
    """Return the rows at the missing level of each input column that has one."""
    counts = Counter[str]()
    for (feature, rows), column_codes in zip(fitted.design.column_spans, codes, strict=False):
        if feature.has_missing and feature.name not in HISTORY_COLUMNS:
            counts[feature.name] = int(np.count_nonzero(column_codes == rows.stop - 1))
    return counts


def report_evidence(fitted: Fitted, batches: Sequence[BatchEvidence], is_summed: bool) -> None:
    """Warn of rows that are set aside, and of unseen and missing values.

    If the rows are summed, raise `InputError` when too many are set aside.
    """
    invalid_counts = sum((batch.invalid_counts for batch in batches), Counter[str]())
    row_count = sum(batch.row_count for batch in batches)
    report_invalid_rows(invalid_counts, row_count, has_limit=is_summed)
    unseen_columns = dict.fromkeys(name for batch in batches for name in batch.unseen[1])
    warn_unseen(sum(batch.unseen[0] for batch in batches), [*unseen_columns])

    missing_counts = sum((batch.missing_counts for batch in batches), Counter[str]())
    scored_count = sum(batch.scored_count for batch in batches)
    for feature, rows in fitted.design.column_spans:
        count, missing_code = missing_counts[feature.name], rows.stop - 1
        if count < MIN_EVIDENCE_ROWS:
            continue
        # Running spells are mostly long ones, so the limit is the highest fraction in any class.
        max_fraction = max(np.exp(fitted.tables[missing_code].max()), fitted.margins[missing_code])
        if is_excess(count, max_fraction * scored_count):
            warn(
                f"column {feature.name!r} is empty in {count:,} of {scored_count:,} rows, against "
                f"{fitted.margins[missing_code]:.0%} in training. They are scored as those "
                "training rows were. If the values were lost, export the table again.",
                InputWarning,
            )


def validate_no_repeats(row_hashes: pd.Series, id_column: str | None, is_dated: bool) -> None:
    """Raise `InputError` if rows with the same id repeat; warn if all repeat but have no id.

    If `is_dated`, an id is one person, who has one spell with a given elapsed time. Otherwise only
    a table that consists of whole copies of itself counts as repeated.
    """
    is_repeat = row_hashes.duplicated()
    if not is_repeat.any():
        return
    counts = row_hashes.value_counts().to_numpy()
    is_stacked = len(counts) >= MIN_EVIDENCE_ROWS and np.gcd.reduce(counts) > 1
    if not (is_stacked or (id_column and is_dated)):
        return
    evidence = (
        f"{is_repeat.sum():,} of {len(row_hashes):,} rows repeat an earlier row, as row "
        f"{is_repeat.idxmax()} does, and would be counted again. Remove the repeats. {TRUST_REMEDY}"
    )
    if id_column:
        raise InputError(f"by column {id_column!r} and the features, {evidence}")
    warn(f"by the features and the elapsed time, {evidence}", InputWarning)


def validate_without_end_column(
    fitted: Fitted, rules: Dates, table: Any, columns: Sequence[str]
) -> None:
    """Raise `InputError` if a table that lacks `rules.end` may not hold running spells only."""
    if rules.continue_codes and not rules.trust_spells:
        raise InputError(
            f"there is no column {rules.end!r}, so the table cannot show earlier episodes, from "
            "whose start the model counts time. Include each spell's earlier rows, with columns "
            f"{rules.end!r} and {rules.exit!r}. If every row starts a spell, set `trust_spells`."
        )
    has_exit_column = rules.exit is not None and not exclude_names([rules.exit], columns)
    unknown_columns = exclude_names(columns, [*fitted.columns, *rules.columns])
    names = [str(rules.exit)] if has_exit_column else unknown_columns
    if not names or (rules.trust_spells and not has_exit_column):
        return

    def validate_batch(frame: pd.DataFrame) -> None:
        frame = pd.DataFrame({name: get_column(frame, name) for name in names})
        for name, column in mask_missing_values(frame, rules.missing).items():
            if has_exit_column:
                evidence = "shows ended spells"
                is_ended = find_exit_codes(column, rules, fitted.contract)
            else:
                evidence = "may hold the end dates"
                is_ended = column.notna() & bool(column.hasnans and is_date_column(column))
            if is_ended.any():
                raise InputError(
                    f"there is no column {rules.end!r}, but column {name!r} {evidence}: "
                    f"{format_invalid_values(column[is_ended])}. Give the end dates as column "
                    f"{rules.end!r}; it is empty for a running spell."
                )

    if isinstance(table, TableFile):
        table = replace(table, columns=names, exclude=(), text=names, amounts=(), dates=())
    if is_batched(table):
        list(map_batches(table, validate_batch, "checking columns"))
    else:
        validate_batch(table)


def warn_about_as_of_date(fitted: Fitted, statistics: DateStatistics, rules: Dates) -> None:
    """Warn if the table is implausible on the as-of date of `rules`, or the fit is more recent."""
    if not rules.trust_spells:
        warn_if_exits_incomplete(statistics, rules)
        fitted.contract.warn_if_dates_rounded(statistics, rules)
        _warn_if_spells_too_old(fitted, statistics, rules)
    if isinstance(fitted.rules, Dates) and rules.extract_day < fitted.rules.extract_day:
        warn(
            f"`as_of` is {rules.extract_date}, but the model was fitted on data up to "
            f"{fitted.rules.extract_date}. It has seen what followed, so the result looks better "
            "than a forecast made on that date. To test the model, run a back-test.",
            InputWarning,
        )


def _warn_if_spells_too_old(fitted: Fitted, statistics: DateStatistics, rules: Dates) -> None:
    """Warn if no row has an end date, but the start dates are those of ended spells too.

    Under a steady inflow, the elapsed time of a running spell has a density proportional to S(t).
    """
    day = np.floor(rules.extract_day).astype(np.int32)
    start_counts = statistics.start_counts[statistics.start_counts.index < day]
    if len(statistics.end_counts) or start_counts.sum() < 5 * MIN_EVIDENCE_ROWS:
        return
    # Whole days, so a spell may have started as late as the next midnight.
    elapsed = compute_time_between(start_counts.index.to_numpy(np.int32) + 1, day, rules.unit)
    times = np.linspace(0, elapsed.max(), _AGE_GRID_SIZE)
    curve, row_count = fitted.baseline.curve, start_counts.sum()
    cumulative = curve.get_survival(times).cumsum()
    median, upper_quartile = times[cumulative.searchsorted(cumulative[-1] * np.array([0.5, 0.75]))]
    old_count = start_counts[elapsed > upper_quartile].sum()
    # With a long tail, that density is nearly uniform, so the table's size must be suspect too.
    density_ratios = curve.get_survival(elapsed) * _AGE_GRID_SIZE / cumulative[-1]
    is_uniform = start_counts @ np.log(np.maximum(density_ratios, 0.01)) < 0
    is_large = is_excess(row_count, count_rows(fitted.account, CENSORED))
    is_too_old = is_excess(old_count, row_count / 4) or (is_uniform and is_large)
    # A table with no recent spell is a selection of long spells, and not a whole register.
    if is_too_old and elapsed.min() < median:
        location = f" in column {fitted.rules.end!r}" if isinstance(fitted.rules, Dates) else ""
        warn(
            f"no row has an end date{location}, so all count as running, but "
            f"{old_count:,.0f} of {row_count:,.0f} have lasted over "
            f"{fitted.format_duration(round(upper_quartile))}, where the model expects a quarter. "
            f"Add the end dates, or remove the ended spells. {TRUST_REMEDY}",
            InputWarning,
        )


def warn_if_early_exits_missing(fitted: Fitted, statistics: DateStatistics, rules: Dates) -> None:
    """Warn if many spells should have ended before the first end date, as in a truncated table."""
    if statistics.end_counts.empty or rules.last_seen:  # then an end date is only an upper bound
        return
    # Whole days, so the time at risk is counted from the next midnight to the day before.
    last_day = np.int32(statistics.end_counts.index.min() - 1)
    start_counts = statistics.start_counts[statistics.start_counts.index < last_day]
    start_days = start_counts.index.to_numpy(np.int32) + 1
    entry_days = start_days
    if rules.window_start is not None:
        entry_days = start_days.clip(to_day_numbers(str(rules.window_start)) + 1).clip(max=last_day)
    entry_survival, survival = (
        fitted.baseline.curve.get_survival(compute_time_between(start_days, days, rules.unit))
        for days in (entry_days, np.asarray(last_day))
    )
    hazards = (entry_survival - survival) / np.maximum(entry_survival, 1e-300)
    if (expected_count := start_counts @ hazards) >= MIN_EVIDENCE_ROWS:
        warn(
            f"column {rules.end!r} holds no date up to {format_day(last_day)}, but about "
            f"{expected_count:,.0f} of the spells should have ended by then. If the table omits "
            f"those that did, give that date as `window_start`. {TRUST_REMEDY}",
            InputWarning,
        )


def warn_if_weights_missing(fitted: Fitted, columns: Sequence[str]) -> None:
    """Warn if a table has every column of the training table except that of the weights."""
    weight = fitted.rules.weight if fitted.rules else None
    absent_columns = exclude_names(fitted.columns, columns)
    if weight and absent_columns and not exclude_names(absent_columns, [weight]):
        warn(
            f"there is no column {weight!r}, which weighted the rows of the fit, so each row "
            "counts once. Add that column.",
            InputWarning,
        )
