"""The posterior of one row's prediction: as draws, or by the delta method, equation (delta)."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtr

from bayes_cnb.features.cells import hash_codes
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.likelihood.hazard_scale import convert_to_hazard_gradients
from bayes_cnb.likelihood.prediction import (
    PredictionQuery,
    locate_query,
    predict_class_probabilities,
    predict_probability,
    predict_with_jacobian,
)

# With few events a hazard's posterior is skewed, and a variance of 1 / (events + this) for its
# logarithm puts the upper bound where the gamma distribution has it.
_SKEW_CORRECTION = 0.7
_MIN_PROBABILITY = 1e-15


class LogitNormal(NamedTuple):
    """Probabilities with normal log odds. The arrays are rows by horizons."""

    median: np.ndarray
    shared_variance: np.ndarray  # of the log odds, from the tables and the baseline hazard
    row_variance: np.ndarray  # the further variance that is independent between rows

    @property
    def logit_sd(self) -> np.ndarray:
        # The last digits of a BLAS product depend on the number of rows in the batch.
        return np.sqrt(self.shared_variance + self.row_variance).round(12)

    def compute_quantiles(self, z_scores: np.ndarray) -> np.ndarray:
        """Return the quantile at each of `z_scores`, along a new last axis."""
        return expit(logit(self.median)[..., None] + z_scores * self.logit_sd[..., None])

    def compute_exceedance(self, thresholds: np.ndarray) -> np.ndarray:
        """Return P(p ≥ threshold) for each of `thresholds`, along a new last axis."""
        median = np.clip(self.median, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        thresholds = np.clip(thresholds, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        logit_gap = logit(median)[..., None] - logit(thresholds)
        return ndtr((logit_gap + 1e-12) / (self.logit_sd[..., None] + 1e-15))


def draw_predictions(fitted: Fitted, codes: np.ndarray, query: PredictionQuery) -> np.ndarray:
    """Return posterior draws of the probabilities, draws by rows by horizons.

    Rows with equal levels share their draws of the discrepancy. Those of other rows are
    independent, so that the discrepancy averages out of a mean over many rows.
    """
    draws = predict_probability(fitted.predictors.group_draws, codes, query)
    if not fitted.estimate.discrepancy_sd.any():
        return draws
    row_sds = np.sqrt(approximate_posterior(fitted, codes, query).row_variance)
    noise = fitted.predictors.row_noise
    z_scores = noise[:, hash_codes(codes) % np.uint64(noise.shape[1])]
    draws = expit(logit(draws) + z_scores[..., None] * row_sds)
    if query.times.ndim == 1:  # an SD that changes with the horizon must not reverse a curve
        order = np.argsort(query.times)
        extremum = np.minimum if query.exit is None else np.maximum
        draws[..., order] = extremum.accumulate(draws[..., order], axis=-1)
    return draws


def approximate_posterior(
    fitted: Fitted, codes: np.ndarray, query: PredictionQuery, weights: np.ndarray | None = None
) -> LogitNormal:
    """Return the delta-method approximation around the Laplace mean.

    With `weights`, it is that of the weighted mean over the horizons, as a single horizon.
    """
    predictors, estimate = fitted.predictors, fitted.estimate
    median, jacobian = predict_with_jacobian(predictors.laplace_mean, codes, query)
    baseline_variance, tail_gradient = _compute_baseline_variance(fitted, query, jacobian.baseline)
    gradients = jacobian.logits
    if weights is not None:
        median, gradients = median @ weights[:, None], weights[None] @ gradients
        tail_gradient = None if tail_gradient is None else weights[None] @ tail_gradient
        # The baseline's errors are independent between classes, and at most equal within one.
        horizon_classes = np.searchsorted(fitted.grid.edges, np.atleast_2d(query.times))
        correlations = horizon_classes[..., None] == horizon_classes[:, None]
        sds = weights * np.sqrt(baseline_variance)
        baseline_variance = np.einsum("...i,...ij,...j->...", sds, correlations, sds)[:, None]
    logit_scale = np.maximum(median * (1 - median), _MIN_PROBABILITY) ** -2
    baseline_variance *= logit_scale
    skew = _SKEW_CORRECTION * baseline_variance * np.maximum(median, 1 - median) ** 2
    row_variance = _compute_discrepancy_variance(fitted, codes, gradients)
    table_variance = np.zeros(median.shape)

    if (covariance := predictors.covariance) is not None:
        parameterization = estimate.laplace.parameterization
        loadings = _multiply_last_axis(gradients, parameterization.directions.T)
        term_loadings = loadings[..., : parameterization.component_count]
        if estimate.score_jacobians:
            through_scores = _propagate_through_scores(fitted, codes, gradients, term_loadings)
            term_loadings = np.hstack([term_loadings, through_scores])
        term_variances = covariance.compute_term_variances(codes, term_loadings)
        fixed_scores, moving_scores = np.hsplit(term_variances, [median.shape[1]])
        if estimate.score_jacobians:
            row_variance += np.maximum(moving_scores - fixed_scores, 0)
        if tail_gradient is not None:  # the tail's hazard is relative to the average person's
            loadings -= tail_gradient @ predictors.tail_ratio_jacobian
        table_variance = np.maximum(covariance.compute_mean_variances(loadings) + fixed_scores, 0)
    shared_variance = table_variance * logit_scale + baseline_variance / (1 + skew)
    return LogitNormal(median, shared_variance, row_variance * logit_scale)


def _multiply_last_axis(array: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return `array` @ `matrix` as one BLAS call."""
    return (array.reshape(-1, len(matrix)) @ matrix).reshape(*array.shape[:-1], matrix.shape[1])


def _propagate_through_scores(
    fitted: Fitted, codes: np.ndarray, gradients: np.ndarray, loadings: np.ndarray
) -> np.ndarray:
    """Return `loadings` if a change in order 0 moves the row's risk scores: equation (two-step)."""
    loadings, jacobians = loadings.copy(), fitted.estimate.score_jacobians
    first_score = len(codes) - len(fitted.design.risk_scores)
    for feature, (exit_index, derivatives) in enumerate(jacobians, first_score):
        row_derivatives = derivatives[codes[feature] - fitted.design.bounds[feature]]
        loadings[..., exit_index] = np.einsum("rhk,rk->rh", gradients, row_derivatives)
    return loadings


def _compute_discrepancy_variance(
    fitted: Fitted, codes: np.ndarray, gradients: np.ndarray
) -> np.ndarray:
    """Return the variance of each prediction from equation (discrepancy)."""
    if not fitted.estimate.discrepancy_sd.any():
        return np.zeros(gradients.shape[:2])
    probabilities = predict_class_probabilities(fitted.tables, codes)
    gradients = convert_to_hazard_gradients(probabilities, gradients, fitted.grid.exit_count)
    loadings = _multiply_last_axis(gradients, fitted.predictors.discrepancy_factor)
    return np.einsum("rhd,rhd->rh", loadings, loadings)


def _compute_baseline_variance(
    fitted: Fitted, query: PredictionQuery, jacobian: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the variance from the baseline: Dirichlet fractions in a class, gamma tail hazards.

    The second result is the gradient in each exit's log tail hazard, or None before the tail.
    """
    baseline, grid, weights = fitted.baseline, fitted.grid, fitted.predictors.laplace_mean.weights
    end_gradient, start_gradient, hazard_gradient = np.split(jacobian, 3, axis=-1)
    indices, excess_times = locate_query(grid, query)
    closed_indices = np.minimum(indices, grid.tail_start)
    fractions = weights.fractions[0][closed_indices]
    intervals = grid.interval_indices[closed_indices]
    start, end = fractions[:, :1], fractions[:, 1:]
    concentration = baseline.effective_event_counts[intervals] + 2
    variance, tail_gradient = end_gradient**2 * (end * (1 - end) / concentration[:, 1:]), None
    if query.elapsed is not None:
        is_same_interval = (intervals[:, 1:] == intervals[:, :1])[..., None]
        cross_term = start_gradient * start + 2 * end_gradient * (end * is_same_interval)
        variance += start_gradient * cross_term * ((1 - start) / concentration[:, :1])
    if indices.max(initial=0) > grid.tail_start or excess_times.any():
        shapes = np.vstack([np.zeros(grid.exit_count), baseline.hazard_posterior.shape])
        cumulative_shapes, tail_hazards = np.cumsum(shapes, axis=0), weights.tail_hazards[0]
        first, last = np.hsplit(np.maximum(indices, grid.tail_start), [1])
        hazard = tail_hazards[last] - tail_hazards[first]
        event_count = cumulative_shapes[last] - cumulative_shapes[first]
        extrapolated = weights.rates[0] * (excess_times[:, 1:] - excess_times[:, :1])[..., None]
        variance += hazard_gradient**2 * (
            hazard**2 / (event_count + 1e-12) + extrapolated**2 / baseline.rate_posterior.shape
        )
        tail_gradient = hazard_gradient * (hazard + extrapolated)
    return np.maximum(variance.sum(axis=-1), 0), tail_gradient
