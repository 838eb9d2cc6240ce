"""Drift: each feature against its training margin, and entries and exits against forecasts."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtri, ndtri

from bayes_cnb._runtime.errors import InputError, format_list
from bayes_cnb.assessment.evaluation.validation import read_split
from bayes_cnb.estimator.model import CensoredNaiveBayes
from bayes_cnb.features.feature import MISSING_LEVEL
from bayes_cnb.forecast.batches import Batch, ScoringBatches, ScoringOptions
from bayes_cnb.forecast.caseload import ENTERED
from bayes_cnb.forecast.column_types import exclude_names, list_file_columns
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.observed import read_frame
from bayes_cnb.forecast.predictions import validate_interval
from bayes_cnb.forecast.projection import Conditions
from bayes_cnb.forecast.register import (
    Register,
    find_last_start,
    list_group_columns,
    read_dated_register,
)
from bayes_cnb.forecast.series import compute_expected_exits, compute_precision
from bayes_cnb.forecast.timeline import Timeline, measure_days
from bayes_cnb.io.columns import encode_labels, format_label, get_column
from bayes_cnb.io.dates import parse_date, parse_dates
from bayes_cnb.io.frames import Table, to_frame
from bayes_cnb.io.table import TableFile
from bayes_cnb.spells.monthly import MonthGrid, to_months
from bayes_cnb.spells.rules import Dates
from bayes_cnb.spells.schema import AGE_COLUMN
from bayes_cnb.spells.time_units import to_day_numbers

ENDED = "ended"
ALPHA = 0.01  # the family-wise error rate; low, as a scheduled job runs often
_FLOW_COLUMNS = ["month", "state", "actual", "expected", "lower", "upper", "drifted"]
_RECENT_MONTHS = 3  # tested as one sum, besides the whole period
_MIN_RELATIVE_GAP = 0.05  # a smaller gap is not flagged, even if it is significant

_COLUMNS = "feature distance psi level training now unseen new_levels drifted"
_MAX_LISTED_LEVELS = 8


def compare_flows(
    model: CensoredNaiveBayes,
    table: Table,
    by: str | Sequence[str] | None = None,
    *,
    since: str | date | None = None,
    until: str | date | None = None,
    interval: float = 0.9,
    set_aside: bool = False,
    trust_spells: bool = False,
) -> pd.DataFrame:
    """Compare each month's entries and exits after the fit's extract date with the forecast.

    Parameters
    ----------
    model : CensoredNaiveBayes
        A model fitted from dates.
    table : DataFrame or TableFile
        A later extract, the ended spells included. It is taken to end on its last start date.
    by : str or sequence of str, optional
        The columns to group by.
    since : str or date, optional
        Begin with the month of this date.
    until : str or date, optional
        End on this date.
    interval : float
        The probability of each count's interval.
    set_aside, trust_spells : bool
        As in `CensoredNaiveBayes.forecast`.

    Returns
    -------
    DataFrame
        The columns of `by`, `month`, `state`, `actual`, `expected`, `lower`, `upper` and `drifted`.
        A state is "entered", "ended" or an exit. Exits are expected among the spells actually at
        risk. `drifted` marks the last three months, or all, if their sum differs significantly.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register
    >>> register = simulate_register(2_000, seed=1).drop(columns=["person", "exit"])
    >>> model = CensoredNaiveBayes().fit(register, Dates("start", "end", "2024-09-30"))
    >>> assessment.compare_flows(model, register)["month"].unique().tolist()
    ['2024-10', '2024-11', '2024-12']
    """
    validate_interval(interval)
    fitted, rules, group_columns = model.fitted, model.fitted.rules, list_group_columns(by)
    if not isinstance(rules, Dates):
        raise InputError("entries and exits by month need a model that was fitted from dates.")
    last_date = find_last_start(table, rules)
    if until is not None:
        last_date = min(last_date, pd.Timestamp(parse_date(until, "`until`", rules.date_order)))
    first_month = int(to_months(rules.calendar_day)) + 1
    if since is not None:
        since_day = to_day_numbers(parse_date(since, "`since`", rules.date_order))
        first_month = max(first_month, int(to_months(since_day)))
    if pd.isna(last_date) or to_months(to_day_numbers(last_date.to_numpy())) < first_month:
        return pd.DataFrame(columns=group_columns + _FLOW_COLUMNS).astype({"drifted": bool})

    register = read_dated_register(
        fitted, table, last_date, group_columns, set_aside=set_aside, trust_spells=trust_spells
    )
    grid = MonthGrid(first_month, register.day)
    grid = grid.start_from(min(register.window[0] + 30, register.day))
    states, actual, draws = _simulate_flows(register, rules.calendar_day, grid)
    bounds = np.quantile(draws, [(1 - interval) / 2, (1 + interval) / 2], axis=0).round()
    groups, months, state_indices = np.indices(actual.shape).reshape(3, -1)
    values = (
        (grid.first_month + months).astype("M8[M]").astype(str),
        np.array(states, object)[state_indices],
        *(array.ravel() for array in (actual, draws.mean(axis=0), *bounds)),
        _flag_drifted_months(actual, draws).ravel(),
    )
    flows = register.group_keys.iloc[groups].reset_index(drop=True)
    return flows.assign(**dict(zip(_FLOW_COLUMNS, values, strict=True)))


def _simulate_flows(
    register: Register, fit_day: float, grid: MonthGrid
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the states that the table records, their counts by group and month, and draws."""
    fitted, past = register.fitted, register.rewind(fit_day)
    month_ends = measure_days(fit_day, grid.boundaries[1:], str(fitted.unit))
    timeline = Timeline.from_horizons(month_ends, fit_day, fitted.unit)
    steps = timeline.times.searchsorted(month_ends)
    entry_counts = past.sum_weights(np.ones(len(past.weights), bool))
    paths, effects, has_inflow = Conditions.from_register(past, timeline, entry_counts)
    counts, sums, rate = register.count_history(grid, True, np.empty(0))
    expected = compute_expected_exits(counts, sums)
    precision = compute_precision(expected, sums, rate, register.weight_scale)
    expected_total = np.maximum(expected.sum(), 1e-300)
    scale = max((precision * expected).sum() / expected_total, 1e-3) if expected.any() else 1.0

    generator, draw_count = np.random.default_rng(fitted.seed), len(paths.entry_rates) - 1
    normal_draws = generator.standard_normal((draw_count, effects.ratios.shape[1]))
    # A group's hazard multiplier has a variance of 1 / its exit count before the fit.
    past_exit_counts = register.weight_scale * past.sum_weights(~past.is_running)
    means = np.empty((draw_count, *counts.entries.shape, 1 + expected.shape[-1]))
    for group, exit_count in enumerate(past_exit_counts):
        inflow_factors, factors = effects.draw_deviations(group, steps + 1, normal_draws)
        if exit_count:
            factors *= generator.gamma(exit_count, 1 / exit_count, (draw_count, 1, 1, 1))
        fraction = effects.ratios[group, 0] / max(effects.ratios[:, 0].sum(), 1e-300)
        entries = paths.entry_rates[1:, steps] * np.diff(grid.boundaries)
        means[:, group, :, 0] = fraction * inflow_factors * entries
        ratios = paths.hazard_ratios[1:, steps] * effects.hazard_ratios[group] * factors
        means[:, group, :, 1:] = np.einsum("mbe,dmbe->dme", expected[group], ratios)
    scales = np.r_[register.weight_scale, [scale] * expected.shape[-1]]
    draws = generator.poisson(means * scales) / scales

    def add_total_exits(values: np.ndarray) -> np.ndarray:
        return np.insert(values, 1, values[..., 1:].sum(axis=-1), axis=-1)

    actual = np.dstack([counts.entries, counts.exits.sum(axis=2)])
    states = [ENTERED, ENDED, *fitted.grid.exits]
    has_entries = has_inflow and not register.is_running.all()
    indices = np.flatnonzero([has_entries] + [register.has_exits] * len(states[1:]))
    actual, draws = (add_total_exits(values)[..., indices] for values in (actual, draws))
    return [states[index] for index in indices], actual, draws


def _flag_drifted_months(actual: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return a mask of the months whose sum differs significantly, by a z-test of square roots."""
    is_drifted = np.zeros(actual.shape, bool)
    test_count = 2 * max(actual[:, 0].size, 1)
    for months in (slice(None), slice(-_RECENT_MONTHS, None)):
        totals, total_draws = actual[:, months].sum(axis=1), draws[:, :, months].sum(axis=2)
        roots, means = np.sqrt(total_draws + 3 / 8), total_draws.mean(axis=0)
        sds = np.maximum(roots.std(axis=0), 0.5)  # 0.5 is that of a Poisson count
        z_scores = np.abs(np.sqrt(totals + 3 / 8) - roots.mean(axis=0)) / sds
        is_significant = z_scores > -ndtri(ALPHA / 2 / test_count)
        is_large = np.abs(totals - means) > _MIN_RELATIVE_GAP * means
        is_drifted[:, months] |= (is_significant & is_large)[:, None]
    return is_drifted


def drift(
    model: CensoredNaiveBayes,
    X: Table,
    *,
    since: str | date | None = None,
    until: str | date | None = None,
    limit: float = 0.1,
    by: str | Sequence[str] | None = None,
    set_aside: bool = False,
    trust_spells: bool = False,
) -> pd.DataFrame:
    """Compare new rows with the training rows, and their entries and exits with the forecast.

    Parameters
    ----------
    model : CensoredNaiveBayes
        A fitted model.
    X : DataFrame or TableFile
        The new rows.
    since, until : str or date, optional
        Compare only the spells that started on or after `since`, and on or before `until`.
    limit : float
        A feature has drifted if its population stability index is above this, and significant.
    by : str or sequence of str, optional
        Compare the entries and exits of each of these groups too.
    set_aside, trust_spells : bool
        As in `CensoredNaiveBayes.forecast`.

    Returns
    -------
    DataFrame
        A row for each feature, the most changed first, and a sentence in `attrs["verdict"]`.
        `distance` is the fraction of rows that would have to change level to restore the training
        margin. `level` changed most, from its `training` fraction to its fraction `now`. `unseen`
        is the fraction of rows in `new_levels`. A flow that has drifted in `compare_flows` adds a
        row such as "(ended)", with the group as `level`, the expected count as `training`, and the
        actual one as `now`.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register
    >>> register = simulate_register(2_000, seed=1).drop(columns=["person", "exit"])
    >>> model = CensoredNaiveBayes().fit(register, Dates("start", "end", "2024-12-31"))
    >>> table = assessment.drift(model, register.assign(sex="female"), since="2024-07-01")
    >>> table.loc[table["drifted"], "feature"].tolist()
    ['sex']
    """
    if not limit >= 0:
        raise InputError(f"`limit` must be a non-negative number, such as 0.1; got {limit}.")
    fitted = model.fitted
    overrides: dict[str, Any] = {"set_aside": set_aside, "trust_spells": trust_spells}
    options = ScoringOptions(for_drift=True, weighted=True, batched=False, **overrides)
    batch, weight = _read_entrants(ScoringBatches(fitted, X, options), since, until)
    table = _compare_margins(fitted, batch, weight, limit)
    if table["drifted"].any() and _is_training_table(fitted, X):
        table["drifted"] = False
        table.attrs["verdict"] = "No drift: these are the rows that the model was fitted on."
        return table

    flow_rows, month_count = [], 0
    if _has_date_columns(fitted, X):
        for columns in dict.fromkeys([(), tuple(list_group_columns(by))]):
            flows = compare_flows(model, X, columns, since=since, until=until, **overrides)
            flow_rows += _summarize_flows(flows, list(columns))
            month_count = flows["month"].nunique()
    drifted_features = table.loc[table["drifted"], "feature"]
    if flow_rows:
        table = pd.DataFrame([*flow_rows, *table.to_dict("records")], columns=table.columns)
    table.attrs["verdict"] = _format_verdict(drifted_features, len(weight), flow_rows, month_count)
    return table


def _compare_margins(
    fitted: Fitted, batch: Batch, weight: np.ndarray, limit: float
) -> pd.DataFrame:
    """Return the rows of the result of `drift` for the features."""
    design = fitted.design
    # Season and history change with the calendar, even if the population does not.
    calendar_features = set(fitted.rules.derived_columns if fitted.rules else ()) - {AGE_COLUMN}
    effective_size = weight.sum() ** 2 / (weight @ weight)
    training_size = max(fitted.level_weights[0], 1)
    min_fraction = 0.5 / min(effective_size, training_size)  # keeps the logarithm finite
    # With no drift, the index is this multiple of a chi-squared variable.
    null_scale = 1 / effective_size + 1 / training_size

    rows = []
    for (feature, span), codes in zip(design.column_spans, batch.codes, strict=False):
        if feature.name in calendar_features:
            continue
        # The last entry of both margins is for the levels that are not in the training data.
        fractions = np.bincount(codes, weight, design.row_count + 1) / weight.sum()
        current = np.append(fractions[span], fractions[-1])
        training = np.append(fitted.margins[span], 0)
        change = current - training
        psi = change @ np.log(current.clip(min_fraction) / training.clip(min_fraction))
        critical_value = null_scale * chdtri(len(feature), ALPHA / len(design.features))
        level_index = int(np.abs(change[:-1]).argmax())
        unseen_values = get_column(batch.frame, feature.name)[codes == design.row_count]
        rows.append(
            {
                "feature": feature.name,
                "distance": np.abs(change).sum() / 2,
                "psi": psi,
                "level": feature.levels[level_index],
                "training": training[level_index],
                "now": current[level_index],
                "unseen": current[-1],
                "new_levels": _format_frequent_levels(unseen_values),
                "drifted": psi > max(limit, critical_value),
            }
        )
    table = pd.DataFrame(rows, columns=_COLUMNS.split()).astype({"drifted": bool})
    return table.sort_values("distance", ascending=False, ignore_index=True)


def _is_training_table(fitted: Fitted, X: Table) -> bool:
    if fitted.rules is not None:
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            source, _ = read_split(fitted, read_frame(fitted, X, fitted.rules), fitted.rules)
            return source == "training"
    return False


def _has_date_columns(fitted: Fitted, X: Table) -> bool:
    if not isinstance(fitted.rules, Dates):
        return False
    columns = list_file_columns(X) if isinstance(X, TableFile) else to_frame(X, fitted.columns)
    return not exclude_names([fitted.rules.start, fitted.rules.end], list(columns))


def _summarize_flows(flows: pd.DataFrame, by: list[str]) -> list[dict[str, Any]]:
    """Return a row of the result of `drift` for each group and state that has drifted."""
    rows = []
    for (*key, state), months in flows[flows["drifted"]].groupby([*by, "state"], dropna=False):
        expected, actual = months["expected"].sum(), months["actual"].sum()
        rows.append(
            {
                "feature": f"({state})",
                "distance": abs(actual - expected) / max(expected, 1),
                "level": ", ".join(map(format_label, key)) or "all",
                "training": expected,
                "now": actual,
                "drifted": True,
            }
        )
    return sorted(rows, key=lambda row: -abs(row["now"] - row["training"]))


def _read_entrants(
    batches: ScoringBatches, since: str | date | None, until: str | date | None
) -> tuple[Batch, np.ndarray]:
    """Return the rows that start from `since` to `until`, and their weights."""
    batch, rules = batches.read_batch(batches.table), batches.fitted.rules
    if since is not None or until is not None:
        if not isinstance(rules, Dates):
            raise InputError(
                "`since` and `until` need a model that was fitted from dates. Filter the rows "
                "instead."
            )
        [start], _ = parse_dates([get_column(batch.frame, rules.start)], rules.date_order)
        first_date = start if since is None else parse_date(since, "`since`", rules.date_order)
        last_date = start if until is None else parse_date(until, "`until`", rules.date_order)
        batch = batch.select_rows((first_date <= start) & (start <= last_date))
    frame = batch.frame
    if len(frame) == 0:
        raise InputError("there are no rows to compare. Check the data, the period and any filter.")
    return batch, batches.read_weights(frame)


def _format_frequent_levels(values: pd.Series) -> str:
    codes, labels = encode_labels(values)
    labels = [*labels, MISSING_LEVEL]  # for the code −1
    codes_by_frequency = pd.Series(codes).value_counts().index
    names = [labels[code] or MISSING_LEVEL for code in codes_by_frequency[:_MAX_LISTED_LEVELS]]
    suffix = " and more" if len(codes_by_frequency) > _MAX_LISTED_LEVELS else ""
    return format_list(names, quote=False) + suffix


def _format_verdict(
    drifted_features: pd.Series, row_count: int, flow_rows: list[dict[str, Any]], month_count: int
) -> str:
    sentences = []
    if len(drifted_features):
        sentences.append(
            f"Drift in {format_list(drifted_features)}, among {row_count:,} rows. "
            "Check how the data are coded, and fit the model again."
        )
    if flow_rows:
        gaps = [
            f"{row['feature'][1:-1]} {row['now']:,.0f} for {row['training']:,.0f} expected "
            f"({row['level']})"
            for row in flow_rows
        ]
        sentences.append(
            f"Drift in the entries or exits since the fit: {format_list(gaps, quote=False)}. "
            "Check that the extract is complete, and fit the model again."
        )
    months = f"{month_count} months" if month_count > 1 else "1 month"
    scope = f", or in the entries and exits of {months}" if month_count else ""
    return " ".join(sentences) or f"No drift, among {row_count:,} rows{scope}."
