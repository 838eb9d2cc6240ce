"""Convert a fit's arrays to the labelled pandas, xarray and scikit-survival results."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import logit

from bayes_cnb._runtime.threads import limit_blas_threads, map_in_threads, split_rows
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.predictions import (
    compute_central_interval,
    extend_to_estimate,
    predict_point,
)
from bayes_cnb.inference.posterior import LaplacePosterior, SampledPosterior
from bayes_cnb.likelihood.prediction import PredictionQuery, Predictor, predict_probability
from bayes_cnb.likelihood.tables import center_logits
from bayes_cnb.spells.time_units import convert_to_unit

if TYPE_CHECKING:
    import xarray as xr

_MIN_PROBABILITY = 1e-15  # keeps log odds finite
_MAX_BATCH_ROWS = 8_000  # of the tables, over a batch of draws; their codes are uint16


@dataclass(frozen=True)
class CurveFunction:
    """One row's curve as a function of time. As in scikit-survival, `y` holds its values at `x`."""

    x: np.ndarray
    evaluate: Callable[[ArrayLike], np.ndarray]

    def __call__(self, times: ArrayLike) -> np.ndarray:
        return self.evaluate(np.ravel(times)).reshape(np.shape(times))[()]

    @property
    def y(self) -> np.ndarray:
        return self(self.x)


def resolve_horizons(fitted: Fitted, times: ArrayLike | None) -> np.ndarray:
    """Return `times` validated and in the model's unit, or by default the event time quartiles."""
    if times is None:
        return fitted.baseline.event_time_quartiles
    return fitted.grid.validate_horizons(convert_to_unit(times, fitted.unit))


def get_curve_times(fitted: Fitted) -> np.ndarray:
    """Return the edges below the follow-up, and the follow-up."""
    return np.unique(np.minimum([*fitted.grid.edges, np.inf], fitted.grid.follow_up))


def predict_curves(
    fitted: Fitted, codes: np.ndarray, as_array: bool, as_hazard: bool = False
) -> np.ndarray:
    """Return survival or the cumulative hazard: a `CurveFunction` per row, or rows by times."""

    def evaluate(row_codes: np.ndarray, times: np.ndarray) -> np.ndarray:
        survival = predict_point(fitted, row_codes, PredictionQuery(times))
        with np.errstate(divide="ignore"):  # the hazard is infinite where survival is 0
            return np.log(1 / survival) if as_hazard else survival

    def evaluate_row(row: int, times: ArrayLike) -> np.ndarray:
        return evaluate(codes.take([row], axis=1), resolve_horizons(fitted, times))

    curve_times, rows = get_curve_times(fitted), range(codes.shape[1])
    if as_array:
        return evaluate(codes, curve_times)
    return np.array([CurveFunction(curve_times, partial(evaluate_row, row)) for row in rows])


def label_by_time(
    blocks: dict[str, np.ndarray], key_name: str, index: pd.Index, times: np.ndarray
) -> pd.DataFrame:
    """Join `blocks`, each rows by times, into one frame with the columns (key, time)."""
    columns = pd.MultiIndex.from_product([list(blocks), times], names=[key_name, "time"])
    return pd.DataFrame(np.hstack(list(blocks.values())), index, columns)


def label_tables(fitted: Fitted) -> dict[str, pd.DataFrame]:
    """Return p(level | class) for each feature, as classes by levels."""
    class_index, tables = pd.Index(fitted.grid.labels, name="class"), {}
    for feature, rows in fitted.design.spans:
        levels = pd.Index(feature.levels, name=feature.name)
        tables[feature.name] = pd.DataFrame(np.exp(fitted.tables[rows].T), class_index, levels)
    return tables


def compute_log_odds(
    fitted: Fitted, tables: np.ndarray, time: float | None = None, exit_index: int | None = None
) -> np.ndarray:
    """Return the log odds of survival at `time`, or of an exit by then, for each draw in `tables`.

    Column 0 is the average person's log odds. The other columns are log odds ratios against it,
    one per level of the features and interactions.
    """
    return _compute_batched_log_odds(fitted, tables.__getitem__, len(tables), time, exit_index)


def _compute_batched_log_odds(
    fitted: Fitted,
    get_logits: Callable[[slice], np.ndarray],
    draw_count: int,
    time: float | None,
    exit_index: int | None,
) -> np.ndarray:
    design, class_count = fitted.design, fitted.grid.class_count
    query = PredictionQuery(np.array([fitted.baseline.resolve_horizon(time)]), None, exit_index)
    profiles = design.build_profile_matrix(fitted.margins)

    def predict_batch(batch: slice) -> np.ndarray:
        centered = center_logits(get_logits(batch), design.bounds, fitted.margins)
        products = profiles @ np.concatenate(centered, axis=1)  # profiles by (draw, class)
        # The profiles are scored as the levels of one feature, under a class prior of 0 logits.
        logits = np.vstack([np.zeros(class_count), products.reshape(-1, class_count)])
        codes = np.arange(1, len(logits), dtype=np.uint16)[None]
        predictor = Predictor.from_logits(logits, fitted.baseline)
        return predict_probability(predictor, codes, query).reshape(len(products), -1).T

    batches = split_rows(draw_count, _MAX_BATCH_ROWS // len(fitted.tables))
    with limit_blas_threads():
        probabilities = np.vstack(map_in_threads(predict_batch, batches))
    log_odds = logit(np.clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
    log_odds[:, 1:] -= log_odds[:, :1]
    return log_odds


def tabulate_effects(
    fitted: Fitted, time: float | None, interval: float, exit_index: int | None = None
) -> pd.DataFrame:
    """Return each level's training frequency and log odds ratio, with a posterior interval."""
    estimate, posterior = fitted.estimate, fitted.posterior
    parameterization = estimate.laplace.parameterization
    compute_shift = replace(parameterization, origin=np.zeros(fitted.tables.shape)).compute_logits
    tables = fitted.tables + compute_shift((estimate.release_factors - 1) * estimate.mode)
    if isinstance(posterior, LaplacePosterior) and not posterior.joint:
        # Logits need no normalization, so their draws are never held all at once.
        coefficients = posterior.draw_deviations(fitted.seed)
        coefficients += _draw_release_shifts(fitted, len(coefficients))

        def get_logits(batch: slice) -> np.ndarray:
            return parameterization.compute_logits(coefficients[batch])
    else:
        table_draws = fitted.predictors.pooled_table_draws
        coefficients = _draw_release_shifts(fitted, len(table_draws))

        def get_logits(batch: slice) -> np.ndarray:
            return table_draws[batch] + compute_shift(coefficients[batch])

    [estimates] = compute_log_odds(fitted, tables[None], time, exit_index)
    draws = _compute_batched_log_odds(fitted, get_logits, len(coefficients), time, exit_index)
    bounds = extend_to_estimate(compute_central_interval(draws.T[1:], interval), estimates[1:])
    columns = {"share": fitted.margins[1 : len(estimates)], "log_odds_ratio": estimates[1:]}
    return label_by_level(fitted, columns | {"lower": bounds[:, 0], "upper": bounds[:, 1]})


def _draw_release_shifts(fitted: Fitted, draw_count: int) -> np.ndarray:
    """Return what equation (release) adds to each posterior draw of the coefficients."""
    estimate, excess = fitted.estimate, fitted.estimate.release_factors - 1
    if not excess.any():
        return np.zeros((draw_count, len(excess)))
    noise = np.random.RandomState(fitted.seed + 3).standard_normal((draw_count, len(excess)))
    variances = estimate.laplace.whitening.compute_variances()
    return excess * estimate.mode + noise * np.sqrt(excess * variances)


def label_by_level(fitted: Fitted, columns: dict[str, np.ndarray]) -> pd.DataFrame:
    """Return `columns` as a frame indexed by the levels of the features and interactions."""
    table = pd.DataFrame(columns)
    levels = fitted.design.levels[: len(table)]
    return table.set_axis(pd.MultiIndex.from_tuples(levels, names=["feature", "level"]))


def label_by_draw(
    fitted: Fitted, values: np.ndarray, name: str, **coords: ArrayLike
) -> xr.DataArray:
    """Split the first axis of `values` into chain and draw, and label the others with `coords`."""
    import xarray as xr

    chain_count, draw_count = fitted.predictors.table_draws.shape[:2]
    labels = {"chain": np.arange(chain_count), "draw": np.arange(draw_count)}
    labels |= {dim: np.asarray(coordinate) for dim, coordinate in coords.items()}
    values = values.reshape(chain_count, draw_count, *values.shape[1:])
    return xr.DataArray(values, labels, list(labels), name)


def build_posterior_dataset(fitted: Fitted, table_draws: np.ndarray) -> xr.Dataset:
    """Return the tables and identified effects of `table_draws`, one per pooled posterior draw."""
    import xarray as xr

    log_odds = compute_log_odds(fitted, table_draws)
    class_coords = {"class": fitted.grid.labels}
    variables = [
        label_by_draw(fitted, np.exp(table_draws[:, 0]), "class_prior", **class_coords),
        label_by_draw(fitted, log_odds[:, 0], "average_log_odds"),
    ]
    for key, (feature, rows) in zip(fitted.design.keys, fitted.design.spans, strict=True):
        level_coords = {f"{key}_level": feature.levels}
        table_coords = class_coords | level_coords
        table = np.exp(table_draws[:, rows].swapaxes(1, 2))
        variables.append(label_by_draw(fitted, table, f"table_{key}", **table_coords))
        if rows.stop <= log_odds.shape[1]:  # risk scores have no effects
            effects = log_odds[:, rows]
            variables.append(label_by_draw(fitted, effects, f"effect_{key}", **level_coords))
    return xr.Dataset({variable.name: variable for variable in variables})


def build_posterior_tree(fitted: Fitted) -> xr.DataTree:
    """Return the ArviZ groups `posterior` and, after sampling, `sample_stats`."""
    import xarray as xr

    posterior = fitted.posterior
    dataset = build_posterior_dataset(fitted, fitted.predictors.pooled_table_draws)
    attrs = {"method": posterior.name, "horizon": fitted.baseline.median_event_time}
    groups = {"posterior": dataset.assign_attrs(attrs)}
    if isinstance(posterior, SampledPosterior) and posterior.statistics:
        statistics = {
            name: label_by_draw(fitted, values.ravel(), name)
            for name, values in posterior.statistics.items()
        }
        groups["sample_stats"] = xr.Dataset(statistics)
    return xr.DataTree.from_dict(groups)
