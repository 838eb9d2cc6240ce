"""Posterior intervals for the median and the restricted mean of the remaining duration."""

import numpy as np

from bayes_cnb.forecast import predictions
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.likelihood.prediction import PredictionQuery, find_quantile
from bayes_cnb.likelihood.subsampling import Patterns

_NODE_COUNT = 8  # of the Gauss-Legendre quadrature of a survival curve


def predict_remaining_columns(
    fitted: Fitted,
    codes: np.ndarray,
    elapsed: np.ndarray | None,
    limit: float | None,
    level: float | None,
) -> dict[str, np.ndarray]:
    """Return `predict_remaining` and, unless `level` is None, the bounds of both its columns."""
    columns = predictions.predict_remaining(fitted, codes, elapsed, limit)
    if level is None:
        return columns
    predictions.validate_interval(level)
    median, mean = columns.values()
    start_times = np.zeros(len(mean)) if elapsed is None else elapsed
    # Rows with equal levels and times are computed once, and left-truncated rows not at all.
    row_keys = Patterns.from_codes(codes).indices + 1j * start_times
    _, rows, inverse = np.unique(row_keys, return_index=True, return_inverse=True)
    has_prediction = ~np.isnan(mean[rows])
    rows = rows[has_prediction]
    bounds = np.full((len(has_prediction), 4), np.nan)
    if len(rows):
        arguments = codes.take(rows, axis=1), None if elapsed is None else elapsed[rows]
        median_bounds = _find_median_bounds(fitted, *arguments, level) - start_times[rows, None]
        median_bounds[:, 0] = np.fmin(median_bounds[:, 0], median[rows])
        median_bounds[:, 1] = np.maximum(median_bounds[:, 1], median[rows])
        end_time = fitted.grid.follow_up if limit is None else float(np.squeeze(limit))
        widths = np.maximum(end_time - start_times[rows], 0)
        mean_bounds = _compute_mean_bounds(fitted, *arguments, widths, mean[rows], level)
        bounds[has_prediction] = np.hstack([median_bounds, mean_bounds])
    names = [f"{name}_{bound}" for name in columns for bound in ("lower", "upper")]
    return columns | dict(zip(names, bounds[inverse].T, strict=True))


def _find_median_bounds(
    fitted: Fitted, codes: np.ndarray, elapsed: np.ndarray | None, level: float
) -> np.ndarray:
    """Return where the bounds of survival cross ½, since P(median ≤ t) = P(S(t) ≤ ½)."""

    def predict_bounds(query: PredictionQuery) -> np.ndarray:
        """Return the lower bound at the first horizon, and the upper bound at the second."""
        return predictions.predict_interval(fitted, codes, query, level).diagonal(axis1=1, axis2=2)

    return find_quantile(fitted.grid, predict_bounds, (codes.shape[1], 2), elapsed, 0.5)


def _compute_mean_bounds(
    fitted: Fitted,
    codes: np.ndarray,
    elapsed: np.ndarray | None,
    widths: np.ndarray,
    means: np.ndarray,
    level: float,
) -> np.ndarray:
    """Return the interval of the area under each row's curve, over its `widths` from `elapsed`."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODE_COUNT)
    nodes = (nodes + 1) / 2
    # Integrating in √time resolves a curve that falls early.
    times, weights = np.outer(widths, nodes**2), weights * nodes
    query = PredictionQuery(times if elapsed is None else elapsed[:, None] + times, elapsed)

    # A ratio to the estimate under the same quadrature cancels the quadrature's error.
    estimates = np.maximum(predictions.predict_point(fitted, codes, query) @ weights, 1e-12)
    bounds = predictions.predict_interval(fitted, codes, query, level, weights)[:, 0]
    bounds = np.minimum(bounds * (means / estimates)[:, None], widths[:, None])
    return predictions.extend_to_estimate(bounds, means)
