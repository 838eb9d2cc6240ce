"""Predictions for encoded rows: survival and incidence, their intervals, and remaining duration."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtri

from bayes_cnb._runtime.errors import InputError, InputWarning, warn
from bayes_cnb._runtime.threads import (
    limit_blas_threads,
    map_in_threads,
    map_with_progress,
    split_rows,
)
from bayes_cnb.forecast.fitted import Fitted, describe_truncation
from bayes_cnb.forecast.uncertainty import LogitNormal, approximate_posterior, draw_predictions
from bayes_cnb.likelihood.prediction import (
    PredictionQuery,
    predict_class_probabilities,
    predict_probability,
    predict_quantile,
    predict_restricted_mean,
)
from bayes_cnb.likelihood.subsampling import Patterns

_VALUES_PER_THREAD = 1_000_000  # draws (or classes) × rows × horizons
_ROWS_PER_CHUNK = 16_384  # sized for the CPU cache


def predict_point(fitted: Fitted, codes: np.ndarray, query: PredictionQuery) -> np.ndarray:
    """Return the probabilities at the point estimate, rows by horizons."""
    probabilities = predict_probability(fitted.predictors.point, codes, query)[0]
    return _mask_truncated(fitted, query.elapsed, probabilities)


def predict_draws(fitted: Fitted, codes: np.ndarray, query: PredictionQuery) -> np.ndarray:
    """Return posterior draws of the probabilities, draws by rows by horizons."""
    return _mask_truncated(fitted, query.elapsed, draw_predictions(fitted, codes, query))


def predict_interval(
    fitted: Fitted,
    codes: np.ndarray,
    query: PredictionQuery,
    level: float,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return central posterior intervals, rows by horizons by (lower, upper).

    With `weights`, the one interval of each row is that of the weighted mean over the horizons.
    """
    validate_interval(level)
    z_scores = ndtri((1 + level) / 2) * np.array([-1, 1])
    bounds = _summarize_posterior(
        fitted,
        codes,
        query,
        lambda draws: compute_central_interval(draws, level),
        lambda approximation: approximation.compute_quantiles(z_scores),
        weights,
    )
    estimate = predict_point(fitted, codes, query)
    return extend_to_estimate(bounds, estimate if weights is None else estimate @ weights[:, None])


def extend_to_estimate(bounds: np.ndarray, estimate: np.ndarray) -> np.ndarray:
    """Return `bounds` (..., 2), extended where needed to include `estimate`.

    A posterior's central interval can exclude its mode, as it does for an MCCCLE on the boundary.
    """
    lower, upper = np.minimum(bounds[..., 0], estimate), np.maximum(bounds[..., 1], estimate)
    return np.stack([lower, upper], axis=-1)


def predict_exceedance(
    fitted: Fitted, codes: np.ndarray, query: PredictionQuery, thresholds: np.ndarray
) -> np.ndarray:
    """Return the posterior P(prediction ≥ threshold), rows by horizons by `thresholds`."""
    return _summarize_posterior(
        fitted,
        codes,
        query,
        lambda draws: (draws[..., None, :] >= thresholds[:, None]).mean(axis=-1),
        lambda approximation: approximation.compute_exceedance(thresholds),
    )


def predict_remaining(
    fitted: Fitted, codes: np.ndarray, elapsed: np.ndarray | None, limit: float | None
) -> dict[str, np.ndarray]:
    """Return the median remaining duration, and its mean with spells restricted to `limit`."""
    grid, row_count = fitted.grid, codes.shape[1]
    limit = grid.follow_up if limit is None else float(grid.validate_horizons(limit)[0])

    def predict_chunk(rows: slice) -> np.ndarray:
        chunk_codes = np.ascontiguousarray(codes[:, rows])
        chunk_elapsed = None if elapsed is None else elapsed[rows]
        median = predict_quantile(fitted.predictors.point, chunk_codes, chunk_elapsed, 0.5)
        if chunk_elapsed is not None:
            median = median - chunk_elapsed
        return np.column_stack([median, _predict_mean(fitted, chunk_codes, chunk_elapsed, limit)])

    chunks = map_in_threads(predict_chunk, split_rows(row_count, _ROWS_PER_CHUNK), row_count)
    median, mean = _mask_truncated(fitted, elapsed, np.vstack(chunks)).T
    return {"median": median, "restricted_mean": mean}


def predict_risk_score(fitted: Fitted, codes: np.ndarray) -> np.ndarray:
    """Return minus the mean duration, with spells restricted to the follow-up."""

    def predict_chunk(rows: slice) -> np.ndarray:
        return -_predict_mean(fitted, codes[:, rows], None, fitted.grid.follow_up)

    row_count = codes.shape[1]
    chunks = map_in_threads(predict_chunk, split_rows(row_count, _ROWS_PER_CHUNK), row_count)
    return np.concatenate(chunks)


def condition_on_elapsed(
    fitted: Fitted, probabilities: np.ndarray, elapsed: np.ndarray
) -> np.ndarray:
    """Return the class probabilities given T > elapsed."""
    masses = probabilities * fitted.baseline.get_class_survival(elapsed)
    masses[:, -1] += 1e-300  # the open class takes a row whose masses all underflow
    return masses / masses.sum(axis=1, keepdims=True)


def get_exit_index(fitted: Fitted, exit: str | None) -> int | None:
    """Return the index of the named exit, or None (survival) if `exit` is None."""
    exits = fitted.grid.exits
    if exit is None:
        return None
    if exit in exits:
        return exits.index(exit)
    if exits:
        remedy = f"its exits are {', '.join(map(repr, exits))}. Name one of those, or none."
    else:
        remedy = "it has one kind of event. Name no exit."
    raise InputError(f"the model has no exit {exit!r}: {remedy}")


def validate_interval(level: float) -> None:
    if not 0 < level < 1:
        raise InputError(f"`interval` must lie between 0 and 1, such as 0.9: found {level}.")


def validate_elapsed(fitted: Fitted, elapsed: np.ndarray | None) -> None:
    """Raise InputError if all rows have the same `elapsed`, and it is below `min_elapsed`."""
    min_elapsed = fitted.baseline.min_elapsed
    if min_elapsed and (elapsed is None or elapsed.min() == elapsed.max() < min_elapsed):
        raise InputError(
            f"{describe_truncation(fitted)}. Predict for spells that have lasted that long, with "
            "`elapsed` or `as_of`, or fit with spells observed from their start."
        )


def compute_central_interval(values: np.ndarray, level: float) -> np.ndarray:
    """Return the equal-tailed interval over the last axis, which becomes (lower, upper)."""
    validate_interval(level)
    sorted_values = np.sort(values)  # several times faster than np.quantile's selection
    positions = (values.shape[-1] - 1) * np.array([1 - level, 1 + level]) / 2
    below = sorted_values[..., np.floor(positions).astype(int)]
    above = sorted_values[..., np.ceil(positions).astype(int)]
    return below + (above - below) * (positions % 1)


def _predict_mean(
    fitted: Fitted, codes: np.ndarray, elapsed: np.ndarray | None, limit: float
) -> np.ndarray:
    if elapsed is None:
        elapsed = np.array([-1.0])  # before the start, so that a spell can still end at time 0
    probabilities = predict_class_probabilities(fitted.tables, codes)
    return predict_restricted_mean(probabilities, fitted.baseline, elapsed, limit)


def _summarize_posterior(
    fitted: Fitted,
    codes: np.ndarray,
    query: PredictionQuery,
    summarize_draws: Callable[[np.ndarray], np.ndarray],
    summarize_approximation: Callable[[LogitNormal], np.ndarray],
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return statistics of each prediction's posterior, rows by horizons by statistics.

    The delta method is used for a Laplace approximation. Otherwise `summarize_draws`
    receives rows by horizons by draws.
    """
    predictors, row_indices = fitted.predictors, np.arange(codes.shape[1])
    if query.times.ndim == 1 and (query.elapsed is None or len(np.unique(query.elapsed)) == 1):
        codes, row_indices = Patterns.from_codes(codes)  # rows with equal levels are computed once
    row_count, values_per_prediction = codes.shape[1], 4 * fitted.grid.class_count
    if predictors.covariance is not None:
        predictors.covariance.precompute(row_count)
    if not predictors.uses_delta_method:
        values_per_prediction += predictors.group_draws.draw_count

    def summarize_chunk(rows: slice) -> np.ndarray:
        chunk_codes, chunk_query = np.ascontiguousarray(codes[:, rows]), query.select_rows(rows)
        if predictors.uses_delta_method:
            return summarize_approximation(
                approximate_posterior(fitted, chunk_codes, chunk_query, weights)
            )
        draws = draw_predictions(fitted, chunk_codes, chunk_query)
        if weights is not None:
            draws = draws @ weights[:, None]
        return summarize_draws(np.ascontiguousarray(draws.transpose(1, 2, 0)))

    values_per_row = values_per_prediction * query.times.shape[-1]
    chunks = split_rows(row_count, _VALUES_PER_THREAD // values_per_row)
    with limit_blas_threads():
        statistics = np.concatenate(map_with_progress(summarize_chunk, chunks, "intervals"))
    masked = _mask_truncated(fitted, query.elapsed, np.moveaxis(statistics[row_indices], -1, 0))
    return np.moveaxis(masked, 0, -1)


def _mask_truncated(fitted: Fitted, elapsed: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    """Return `values` (..., rows, horizons) with NaN where `elapsed` is below `min_elapsed`."""
    if not fitted.baseline.min_elapsed or not values.size:
        return values
    validate_elapsed(fitted, elapsed)
    if elapsed is not None and (is_truncated := elapsed < fitted.baseline.min_elapsed).any():
        warn(
            f"{describe_truncation(fitted)}. Rows with less time elapsed have no prediction.",
            InputWarning,
        )
        values[..., is_truncated, :] = np.nan
    return values
