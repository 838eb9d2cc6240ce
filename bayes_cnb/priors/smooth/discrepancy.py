"""Estimate how far the model's form is from the data's: equation (discrepancy).

Rows with similar features share their discrepancy, so their residuals covary. The rows are grouped
into the leaves of random partitions, and that covariance is estimated by the method of moments.
"""

from functools import partial

import numpy as np
from scipy.special import erfcx

from bayes_cnb._runtime.compilation import Integers, Matrix, Vector, compile_kernel
from bayes_cnb._runtime.threads import map_in_threads
from bayes_cnb.features.design import Design, sum_points
from bayes_cnb.inference.posterior import LaplacePosterior
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.hazard_scale import compute_time_shapes, stack_time_shapes
from bayes_cnb.likelihood.subsampling import get_sampling_keys
from bayes_cnb.priors.smooth import hyperparameters
from bayes_cnb.priors.smooth.bases import compute_feature_sds

_DIGITS_PER_COLUMN = 10
_KEY_BITS = 61  # of a key below 2 and its cell index, in an int64
_PARTITION_COUNT = 8
_MAX_CELLS = 100_000


def estimate_discrepancy_sd(
    likelihood: Likelihood, design: Design, laplace: LaplacePosterior, effects: np.ndarray
) -> np.ndarray:
    """Return the SD of the discrepancy in a row's log hazard, along each direction.

    `effects` are the fitted effects, levels by components.
    """
    baseline, exit_count = likelihood.baseline, likelihood.grid.exit_count
    decay = np.arange(1, len(baseline.grid.edges) + 1) ** -hyperparameters.ORDER_DECAY
    if not laplace.parameterization.free_mask.any():
        return np.zeros(len(decay) * exit_count)
    sample = _sample_patterns(likelihood)
    weights = sample.weight_scale * sample.weight
    # Small leaves resolve more of the discrepancy, and large ones hold more pairs of rows.
    leaf_count = (weights @ sample.cells.spells.event) ** (2 / 3)
    shapes = compute_time_shapes(baseline)[..., : hyperparameters.DISCREPANCY_ORDER_COUNT]
    order_count = shapes.shape[2]
    # Scaled so, all orders of an exit have the same discrepancy variance.
    basis = stack_time_shapes(shapes * decay[:order_count])

    # Residuals at the mode are too small, since the mode was fitted to them. At a posterior draw
    # they have the variance that they would have at the true parameters.
    rng, moments = np.random.RandomState(0), []
    draw_count = 4 if likelihood.is_small else 1
    codes = sample.cells.codes[: len(design.features)]

    def compute_moments(residuals: np.ndarray, points: np.ndarray) -> np.ndarray:
        # Sorting keys with the index in their low bits is several times faster than `argsort`.
        index_bits = len(weights).bit_length()
        keys = sum_points(codes, np.floor(points * 2.0 ** (_KEY_BITS - index_bits))).astype(int)
        packed_keys = np.sort(keys << index_bits | np.arange(len(keys)))
        leaf_sums = _sum_by_leaf(packed_keys, index_bits, weights, residuals, max(leaf_count, 2))
        return _compute_pair_moments(leaf_sums)

    for logits in laplace.draw_logits(draw_count, rng):
        residuals = sample.compute_hazard_residuals(logits, basis)
        curves = [
            _draw_sort_key(likelihood, design, effects, rng)
            for _ in range(_PARTITION_COUNT // draw_count)
        ]
        moments += map_in_threads(partial(compute_moments, residuals), curves, 4 * len(weights))
    by_exit = np.reshape(moments, (-1, 3, order_count, exit_count)).sum(axis=2)
    products, information, _ = by_exit.swapaxes(0, 1)
    exit_variances = (products / (information + 1e-9)).mean(axis=0)
    variances = np.maximum(exit_variances, _estimate_pooled_variance(*by_exit.sum(axis=2).T))
    return np.outer(decay, np.sqrt(variances)).ravel()


def _sample_patterns(likelihood: Likelihood) -> Likelihood:
    """Return about _MAX_CELLS cells. Rows with equal levels stay together, with their weights."""
    if len(likelihood.cells) <= _MAX_CELLS:
        return likelihood
    modulus = 2**20
    keys = sum_points(likelihood.cells.codes, get_sampling_keys(likelihood).levels % modulus)
    is_selected = keys.astype(int) & (modulus - 1) < modulus * _MAX_CELLS / len(likelihood.cells)
    return likelihood.select_cells(np.flatnonzero(is_selected)) if is_selected.any() else likelihood


def _draw_sort_key(
    likelihood: Likelihood, design: Design, effects: np.ndarray, rng: np.random.RandomState
) -> np.ndarray:
    """Return points whose sum over a row's levels is its position on a random Z-order curve.

    The curve interleaves the binary digits of each column's midrank. A column's next digit comes
    after an exponential wait, whose rate is the part of its effects that the digit resolves.
    """
    bounds, margins = design.bounds[: len(design.features) + 1], likelihood.margins
    level_keys = get_sampling_keys(likelihood).levels
    # Sorting by key makes the curve independent of the order of the columns.
    columns = np.argsort(np.maximum.reduceat(level_keys[: bounds[-1]], bounds[:-1]), stable=True)
    # A digit halves the variation that is left in a smooth effect, and less of a nominal one.
    decay = np.array([0.5 if design.features[column].ordered else 0.7 for column in columns])
    sds = compute_feature_sds(effects, margins, bounds)[columns] + 1e-9
    rates = sds[:, None] * decay[:, None] ** np.arange(_DIGITS_PER_COLUMN)
    arrival_times = np.cumsum(rng.standard_exponential(rates.shape) / rates, axis=1)
    ranks = np.argsort(np.argsort(arrival_times, axis=None)).reshape(rates.shape)
    place_values = np.where(ranks < _KEY_BITS, 0.5 ** np.minimum(ranks, _KEY_BITS), 0)

    points, spans = np.zeros(design.row_count), design.column_spans
    for index in np.flatnonzero(place_values[:, 0]):
        feature, rows = spans[columns[index]]
        order = np.arange(rows.start, rows.stop)
        if not feature.ordered:
            order = order[np.argsort(effects[rows] @ rng.standard_normal(effects.shape[1]))]
        midranks = (np.cumsum(margins[order]) - margins[order] / 2).round(9)
        digits = np.outer(midranks, 2 ** np.arange(1, _DIGITS_PER_COLUMN + 1)).astype(int) % 2
        points[order] = digits @ place_values[index]
    return points


@compile_kernel
def _sum_by_leaf(
    packed_keys: Integers, index_bits: int, weights: Vector, residuals: Matrix, leaf_count: float
) -> np.ndarray:
    """Return each leaf's weight, and its sums of the residuals to the powers 1, 2 and 4.

    A leaf is a run of about equal weight in the sorted `packed_keys`, which never splits a tie.
    """
    direction_count, leaves_per_weight = residuals.shape[1], leaf_count / weights.sum()
    sums = np.zeros((int(leaf_count) + 1, 1 + 3 * direction_count))
    keys, order = packed_keys >> index_bits, packed_keys & (2**index_bits - 1)
    start, earlier_weight = 0, 0.0
    while start < len(order):
        stop, tie_weight = start, 0.0
        while stop < len(order) and keys[stop] == keys[start]:
            tie_weight += weights[order[stop]]
            stop += 1
        leaf = np.uint64((earlier_weight + tie_weight / 2) * leaves_per_weight)
        sums[leaf, 0] += tie_weight
        for index in range(start, stop):
            cell, weight = np.uint64(order[index]), weights[order[index]]
            for d in range(direction_count):
                residual = residuals[cell, d]
                sums[leaf, 1 + 3 * d] += weight * residual
                sums[leaf, 2 + 3 * d] += weight * residual**2
                sums[leaf, 3 + 3 * d] += weight * residual**4
        start, earlier_weight = stop, earlier_weight + tie_weight
    return sums


def _compute_pair_moments(leaf_sums: np.ndarray) -> np.ndarray:
    """Return sums over pairs of rows in one leaf, as 3 by directions.

    They are those of the residuals' products, of the informations' products, and the variance of
    the first under no discrepancy. A leaf is divided by its size, so that each row counts equally.
    """
    leaf_sums = leaf_sums[leaf_sums[:, 0] > 0]
    inverse_sizes = 1 / leaf_sums[:, 0]
    sums, squares, fourth_powers = (leaf_sums[:, offset::3] for offset in (1, 2, 3))
    pair_information = np.maximum(squares**2 - fourth_powers, 0)
    return np.array(
        [
            inverse_sizes @ (sums**2 - squares),
            inverse_sizes @ pair_information,
            2 * inverse_sizes**2 @ pair_information,
        ]
    )


def _estimate_pooled_variance(
    products: np.ndarray, information: np.ndarray, null_variances: np.ndarray
) -> float:
    """Return the posterior mean variance under a flat prior, from each partition's moments."""
    information = information + 1e-9
    estimates, partition_count = products / information, len(products)
    variance = (null_variances / information**2).mean()
    # Averaging removes only the part of the sampling variance that differs between partitions.
    removable = estimates.var(ddof=1) * (1 - 1 / partition_count)
    standard_error = np.sqrt(max(variance - removable, variance / partition_count)) + 1e-12
    z_score = estimates.mean() / standard_error
    inverse_mills_ratio = np.sqrt(2 / np.pi) / erfcx(-z_score / np.sqrt(2))
    truncated_mean = standard_error * max(z_score + inverse_mills_ratio, 0)
    # Very few events identify nothing, and then the discrepancy is the size of an effect.
    return min(truncated_mean, max(estimates.mean(), hyperparameters.EFFECT_SD**2))
