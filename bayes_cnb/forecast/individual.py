"""The result tables of `forecast` and `explain`, with a row and a risk band for each input row."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_cnb._runtime.errors import InputError
from bayes_cnb.forecast.adjustment import BatchForecast, CalendarEffects, forecast_calendar_effects
from bayes_cnb.forecast.attributions import describe_top_contributions
from bayes_cnb.forecast.batches import Batch, ScoringBatches
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.predictions import get_exit_index
from bayes_cnb.forecast.remaining import predict_remaining_columns
from bayes_cnb.io.columns import format_number, get_column
from bayes_cnb.io.writing import write_table
from bayes_cnb.likelihood.prediction import PredictionQuery
from bayes_cnb.spells.product_limit import find_quantile_indices

TIE_TOLERANCE = 1e-12  # risks that differ by less are tied

_EXTRAPOLATION_NOTE = "reaches past the model's follow-up: the last hazard is carried forward"
_TRUNCATION_NOTE = "too little time has elapsed: the training data are left-truncated"

type Columns = dict[str, ArrayLike]


def risk_bands(
    risk: ArrayLike,
    *,
    shares: Sequence[float] | None = None,
    thresholds: Sequence[float] | np.ndarray | None = None,
) -> pd.Series:
    """Return each person's risk band: band 1 is the highest, and the last band is the rest.

    Parameters
    ----------
    risk : array-like
        Each person's probability of a long spell. A missing risk gets no band.
    shares : sequence of float, optional
        Cumulative fractions: (0.1, 0.3) gives the top 10%, the next 20% and the rest.
    thresholds : sequence of float, optional
        The minimum risk of each band, instead of `shares`.

    Returns
    -------
    Series

    Examples
    --------
    >>> from bayes_cnb.assessment import risk_bands
    >>> risk_bands([0.9, 0.2, 0.5, 0.1], shares=[0.25, 0.5]).tolist()
    [1, 3, 2, 3]
    """
    risks = pd.Series(risk, dtype=float)
    if shares is not None and thresholds is None:
        min_risks = compute_thresholds(risks.to_numpy(), shares)
    elif shares is None and thresholds is not None:
        min_risks = validate_fractions(thresholds, "thresholds")
    else:
        raise InputError("risk bands need either `shares` or `thresholds`. Pass exactly one.")
    return pd.Series(assign_bands(risks.to_numpy(), min_risks), risks.index, name="band")


def assign_bands(risks: np.ndarray, thresholds: np.ndarray) -> pd.arrays.IntegerArray:
    """Return 1 plus the number of `thresholds` above each risk, or NA if the risk is NaN."""
    bands = 1 + (risks[:, None] < thresholds.ravel() - TIE_TOLERANCE).sum(axis=1)
    return pd.arrays.IntegerArray(bands, np.isnan(risks))


def compute_thresholds(risks: np.ndarray, shares: ArrayLike) -> np.ndarray:
    """Return the minimum risk in each top fraction `shares` of the risks that are not NaN."""
    sorted_risks = np.sort(risks[~np.isnan(risks)])
    if len(sorted_risks) == 0:
        return np.full(np.size(shares), np.inf)
    return compute_weighted_thresholds(sorted_risks, np.ones(len(sorted_risks)), shares)


def compute_weighted_thresholds(
    sorted_risks: np.ndarray, weights: np.ndarray, shares: ArrayLike
) -> np.ndarray:
    """Return the minimum risk in each top fraction `shares`. `sorted_risks` are ascending."""
    indices = find_quantile_indices(weights[::-1], validate_fractions(shares, "shares"))
    return sorted_risks[::-1][indices]


def validate_fractions(values: ArrayLike, name: str) -> np.ndarray:
    """Return the parameter `name` as an array; raise InputError unless all are in (0, 1]."""
    fractions = np.array(values, float, ndmin=1)
    if len(fractions) == 0 or not ((fractions > 0) & (fractions <= 1)).all():
        raise InputError(
            f"`{name}` must lie between 0 and 1, such as 0.2: found {fractions.tolist()}."
        )
    return fractions


@dataclass(frozen=True, kw_only=True)
class ForecastOptions:
    """The arguments of `model.forecast` that select columns. Times are in the model's unit."""

    horizons: np.ndarray
    ahead: bool = False
    interval: float | None = None
    shares: Sequence[float] | None = None
    thresholds: Sequence[float] | None = None
    target: str | None = None
    remaining: bool = False
    limit: float | None = None


def tabulate_forecasts(
    batches: ScoringBatches, options: ForecastOptions, output: str | Path | None = None
) -> pd.DataFrame | None:
    """Return each row's survival and incidences, or write them to `output` and return None."""
    fitted = batches.fitted
    if "survival" in fitted.grid.exits:
        raise InputError("an exit cannot be called 'survival'. Fit with another name.")
    target_index = get_exit_index(fitted, options.target)
    effects = forecast_calendar_effects(batches, options.horizons.max())
    thresholds = _resolve_thresholds(batches, options, target_index, effects)

    def compute_columns(batch: Batch, query: PredictionQuery) -> Columns:
        forecast = BatchForecast(fitted, batch, query, effects)
        return _compute_forecast_columns(forecast, options, target_index, thresholds)

    return _tabulate_rows(batches, options.horizons, options.ahead, compute_columns, output)


def tabulate_attributions(
    batches: ScoringBatches,
    horizon: float,
    *,
    ahead: bool = False,
    target: str | None = None,
    top: int = 0,
    output: str | Path | None = None,
) -> pd.DataFrame | None:
    """Return each row's attributions at `horizon`, with the `top` largest as sentences."""
    fitted = batches.fitted
    target_index = get_exit_index(fitted, target)
    prediction_column = format_column_name(fitted, target_index, horizon, ahead)
    effects = forecast_calendar_effects(batches, horizon)

    def compute_columns(batch: Batch, query: PredictionQuery) -> Columns:
        forecast = BatchForecast(fitted, batch, query, effects)
        prediction, reference, contributions = forecast.compute_attributions(target_index)
        columns: Columns = {prediction_column: prediction, "reference": reference}
        columns |= zip(_list_contribution_columns(fitted), contributions, strict=True)
        if top:
            sentences = describe_top_contributions(fitted.design, batch, contributions, top)
            columns |= {f"why_{rank}": column for rank, column in enumerate(sentences, 1)}
        return columns

    return _tabulate_rows(batches, np.array([horizon]), ahead, compute_columns, output)


def select_attribution_columns(
    table: pd.DataFrame | None, fitted: Fitted, target: str | None
) -> pd.DataFrame:
    """Return the attributions in a result of `tabulate_attributions`, without ids or notes.

    The prediction is renamed "survival", or "incidence" if `target` names an exit.
    """
    assert table is not None
    prediction_column = table.columns[table.columns.get_loc("reference") - 1]
    table = table[[prediction_column, "reference", *_list_contribution_columns(fitted)]]
    return table.rename(columns={prediction_column: "survival" if target is None else "incidence"})


def format_column_name(fitted: Fitted, exit_index: int | None, horizon: float, ahead: bool) -> str:
    """Return a result column's name, such as "survival_90" or "job_ahead_30"."""
    state = "survival" if exit_index is None else fitted.grid.exits[exit_index]
    prefix = f"{state}_ahead" if ahead else state
    return f"{prefix}_{format_number(horizon)}"


def _list_contribution_columns(fitted: Fitted) -> list[str]:
    return [f"reason_{name}" for name in fitted.design.names]


def _resolve_thresholds(
    batches: ScoringBatches,
    options: ForecastOptions,
    target_index: int | None,
    effects: CalendarEffects | None,
) -> np.ndarray:
    """Return the minimum risk of each band but the last, in descending order."""
    if options.shares is not None and options.thresholds is not None:
        raise InputError("pass `shares` or `thresholds`, not both.")
    if options.thresholds is not None:
        return np.sort(validate_fractions(options.thresholds, "thresholds"))[::-1]
    if options.shares is None:
        return np.empty(0)

    def predict_risks(batch: Batch) -> np.ndarray:
        query = batch.build_query(options.horizons.max(keepdims=True), options.ahead, target_index)
        forecast = BatchForecast(batches.fitted, batch, query, effects)
        return forecast.predict_point(target_index)[:, 0]

    shares = validate_fractions(options.shares, "shares")
    # Quantiles are over the whole table, so they need a separate pass.
    risks = np.concatenate(batches.map_batches(predict_risks))
    return np.sort(compute_thresholds(risks, shares))[::-1]


def _compute_forecast_columns(
    forecast: BatchForecast, options: ForecastOptions, target: int | None, thresholds: np.ndarray
) -> Columns:
    """Return the result columns for one batch. `target` is the exit of the risk bands."""
    fitted, codes, query = forecast.fitted, forecast.batch.codes, forecast.query
    longest_index = int(options.horizons.argmax())
    names_by_exit = {
        exit: [format_column_name(fitted, exit, time, options.ahead) for time in options.horizons]
        for exit in [None, *range(len(fitted.grid.exits))]
    }
    columns: Columns = {}
    for exit, names in names_by_exit.items():
        columns |= zip(names, forecast.predict_point(exit).T, strict=True)
    if len(thresholds):
        risks = np.asarray(columns[names_by_exit[target][longest_index]])
        columns["band"] = assign_bands(risks, thresholds)
    if options.interval is not None:
        for exit, names in names_by_exit.items():
            bounds = forecast.predict_interval(exit, options.interval)
            for index, name in enumerate(names):
                columns[f"{name}_lower"], columns[f"{name}_upper"] = bounds[:, index].T
    if len(thresholds):
        exceedance = forecast.predict_exceedance(target, longest_index, thresholds)
        columns |= {f"chance_above_cut_{i}": column for i, column in enumerate(exceedance.T, 1)}
    if options.remaining or options.limit is not None or query.elapsed is not None:
        level = options.interval if options.remaining else None
        remaining = predict_remaining_columns(fitted, codes, query.elapsed, options.limit, level)
        for name, column in remaining.items():
            columns[re.sub("(median|mean)", r"\1_remaining", name)] = column
    return columns


def _tabulate_rows(
    batches: ScoringBatches,
    horizons: np.ndarray,
    ahead: bool,
    compute_columns: Callable[[Batch, PredictionQuery], Columns],
    output: str | Path | None,
) -> pd.DataFrame | None:
    """Return the ids, the result of `compute_columns` and a note for each row; lazy for Dask.

    If `output` is given, write the batches there ("-" is standard output) and return None.
    """

    def tabulate_batch(batch: Batch) -> pd.DataFrame:
        query = batch.build_query(horizons, ahead)
        columns = compute_columns(batch, query)
        table = pd.DataFrame(columns, np.flatnonzero(batch.is_running), copy=False)
        if batch.elapsed is not None:
            table.insert(0, "elapsed", batch.elapsed)
            table = table.reindex(range(len(batch.frame)))
            table["note"] = _build_notes(batches.fitted, batch, query)
        table.index = batch.frame.index
        for name in reversed(dict.fromkeys(batches.id_columns)):
            if name in table:
                raise InputError(f"the id column {name!r} has the name of a result. Rename it.")
            table.insert(0, name, get_column(batch.frame, name).array)
        return table[batch.is_running] if batches.options.running else table

    if output is None:
        return batches.map_to_table(tabulate_batch)
    write_table(map(tabulate_batch, batches), None if output == "-" else output)
    return None


def _build_notes(fitted: Fitted, batch: Batch, query: PredictionQuery) -> pd.Series:
    """Return the note of each row of `batch`, or NaN. A later note takes precedence."""
    assert query.elapsed is not None
    notes = np.full(len(batch.frame), np.nan, object)
    running_rows = np.flatnonzero(batch.is_running)
    is_extrapolated = query.times.max(axis=-1) > fitted.grid.follow_up
    notes[running_rows[np.broadcast_to(is_extrapolated, running_rows.shape)]] = _EXTRAPOLATION_NOTE
    notes[running_rows[query.elapsed < fitted.baseline.min_elapsed]] = _TRUNCATION_NOTE
    for note, mask in batch.inactive_rows.items():
        notes[mask] = note
    return pd.Series(notes, dtype=object)
