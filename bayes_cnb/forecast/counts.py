"""The moments and prediction interval of the number of spells in each state, by group."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
import scipy  # loads `scipy.stats`, which is slow to import, on first use
from scipy import sparse

from bayes_cnb._runtime.threads import map_with_progress
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.series import predict_states
from bayes_cnb.likelihood.prediction import PredictionQuery, Predictor, predict_probability

VALUES_PER_CHUNK = 250_000  # draws × rows × horizons
_SAMPLE_SIZE = 2_400  # rows evaluated under the posterior draws, over all groups
_MIN_STRATA, _MAX_STRATA = 8, 400  # per group; each stratum contributes one row
_DRAW_COUNT = 125


@dataclass(frozen=True)
class Cohort:
    """Weighted, encoded rows in groups, with a prediction query."""

    codes: np.ndarray
    groups: np.ndarray
    weights: np.ndarray
    query: PredictionQuery
    group_count: int

    def select_rows(self, rows: slice | np.ndarray) -> Self:
        codes, groups, weights = self.codes[:, rows], self.groups[rows], self.weights[rows]
        return type(self)(codes, groups, weights, self.query.select_rows(rows), self.group_count)

    def sum_by_group(self, values: np.ndarray) -> np.ndarray:
        """Return the weighted sum of the rows of `values` in each group."""
        row_count = len(self.groups)
        coordinates = (self.groups, np.arange(row_count))
        membership = sparse.csr_array((self.weights, coordinates), (self.group_count, row_count))
        sums = np.asarray(membership @ values.reshape(row_count, math.prod(values.shape[1:])))
        return sums.reshape(self.group_count, *values.shape[1:])


def compute_count_interval(
    cumulants: np.ndarray,
    parameter_sd: np.ndarray,
    level: float,
    max_count: float,
    mean_draws: np.ndarray | None = None,
) -> np.ndarray:
    """Return integer (lower, upper) bounds, on the first axis, from a Pearson type III fit.

    They approximate the mid-p interval, whose mean coverage of a small count is `level`. The three
    `cumulants` are given the parameters, and `parameter_sd` is the posterior SD of the first. With
    `mean_draws`, draws of the mean on a first axis, the distribution is a mixture of such fits.
    """
    mean, conditional_variance, third_cumulant = cumulants
    variance = np.maximum(conditional_variance + parameter_sd**2, 1e-12)
    # An uncertain mean skews the count, as it turns a Poisson into a negative binomial.
    overdispersion = parameter_sd**2 / np.maximum(conditional_variance, 1e-12)
    third_cumulant = third_cumulant * (1 + overdispersion) * (1 + 2 * overdispersion)
    skewness = np.clip(third_cumulant / variance**1.5, -4, 4)
    probabilities = np.array([1 - level, 1 + level]) / 2
    if mean_draws is None:
        sd = np.sqrt(variance)
        lower, upper = (scipy.stats.pearson3.ppf(p, skewness, mean, sd) for p in probabilities)
    else:
        scores = scipy.stats.norm.ppf((np.arange(len(mean_draws)) + 0.5) / len(mean_draws))
        scores = scores.reshape(-1, *[1] * skewness.ndim)
        noise = scores + skewness.clip(-2, 2) * (scores**2 - 1) / 6  # Cornish-Fisher
        noise *= np.sqrt(variance * (mean_draws + 0.5) / (mean + 0.5))
        lower, upper = np.quantile(mean_draws + noise, probabilities, axis=0, method="hazen")
    mean = mean.round(9)
    lower = np.ceil(np.minimum(lower, np.floor(mean)))
    upper = np.floor(np.maximum(upper, np.ceil(mean)))
    return np.clip([lower, upper], 0, np.ceil(np.round(max_count, 9))).astype(np.int64)


def estimate_logit_sd(fitted: Fitted, cohort: Cohort) -> np.ndarray:
    """Return the posterior SD of each group's expected counts over their binomial variance.

    That is the SD of a common shift in the log odds: groups by horizons by states.
    """
    sample, stratum_sizes = sample_strata(cohort, fitted.predictors.point, _SAMPLE_SIZE)
    draws = fitted.predictors.group_draws
    # The step is even, because Laplace draws are antithetic pairs.
    step = 2 * max(draws.draw_count // (2 * _DRAW_COUNT), 1)
    predictor = draws.select_draws(slice(None, None, step))
    group_starts = np.searchsorted(sample.groups, np.arange(cohort.group_count + 1))

    def estimate_chunk(groups: slice) -> np.ndarray:
        rows = slice(group_starts[groups.start], group_starts[groups.stop])
        chunk = sample.select_rows(rows)
        group_count = groups.stop - groups.start
        chunk = replace(chunk, groups=chunk.groups - groups.start, group_count=group_count)
        states = np.moveaxis(predict_states(predictor, chunk.codes, chunk.query), 0, -1)
        variance = chunk.sum_by_group(states).var(axis=-1)
        variance -= _estimate_sampling_variance(chunk, states, stratum_sizes[rows])
        means = states.mean(axis=-1)
        binomial_variance = chunk.sum_by_group(means * (1 - means))
        return np.asarray(np.sqrt(np.maximum(variance, 0)) / np.maximum(binomial_variance, 1e-9))

    values_per_group = _DRAW_COUNT * cohort.query.times.shape[-1] * np.diff(group_starts).max()
    groups_per_chunk = max(VALUES_PER_CHUNK // values_per_group, 1)
    # Chunks are split at non-empty groups, so that each has at least one row.
    splits = np.unique(sample.groups)[groups_per_chunk::groups_per_chunk]
    chunks = [slice(start, stop) for start, stop in pairwise([0, *splits, cohort.group_count])]
    return np.concatenate(map_with_progress(estimate_chunk, chunks, "intervals"))


def sample_strata(cohort: Cohort, predictor: Predictor, size: int) -> tuple[Cohort, np.ndarray]:
    """Return each stratum's median row with the stratum's weight, and each stratum's row count.

    Strata are equal-weight quantile ranges of survival in a group, so row order has no effect.
    """
    query = cohort.query._replace(times=cohort.query.times[..., -1:])
    survival = predict_probability(predictor, cohort.codes, query)[0, :, 0]
    strata_per_group = int(np.clip(size // cohort.group_count, _MIN_STRATA, _MAX_STRATA))
    order = np.lexsort([survival, cohort.groups])
    groups, weights = cohort.groups[order], cohort.weights[order]
    group_weights = np.bincount(groups, weights, cohort.group_count)
    group_offsets = np.cumsum(group_weights) - group_weights
    quantiles = (np.cumsum(weights) - weights / 2 - group_offsets[groups]) / group_weights[groups]
    within_group = np.clip(quantiles * strata_per_group, 0, strata_per_group - 1).astype(int)
    strata = groups * strata_per_group + within_group
    _, starts, sizes = np.unique(strata, return_index=True, return_counts=True)
    sample = cohort.select_rows(order[starts + sizes // 2])
    return replace(sample, weights=np.add.reduceat(weights, starts)), sizes


def _estimate_sampling_variance(
    sample: Cohort, states: np.ndarray, stratum_sizes: np.ndarray
) -> np.ndarray:
    """Return the successive-difference estimate of the variance that sampling adds to sums."""
    has_predecessor = np.diff(sample.groups, prepend=-1) == 0
    row_variances = np.diff(states, axis=0, prepend=states[:1]).var(axis=-1) / 2
    pair_counts = np.bincount(sample.groups, has_predecessor, sample.group_count)
    finite_population_correction = 1 - 1 / stratum_sizes
    factors = sample.sum_by_group(sample.weights * finite_population_correction)
    weights = has_predecessor * (factors / np.maximum(pair_counts, 1))[sample.groups]
    return replace(sample, weights=weights).sum_by_group(row_variances)
