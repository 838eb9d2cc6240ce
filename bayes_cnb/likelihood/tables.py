"""Operations on stacked tables: row 0 is log π, and the other rows are log θ, levels by classes.

*Logits* are any stack that gives the same class probabilities, normalized or not. Feature i
occupies rows bounds[i] to bounds[i + 1]. Leading axes, such as draws, are preserved.
"""

from typing import NamedTuple, Self

import numpy as np

from bayes_cnb._runtime.compilation import StridedMatrix, compile_kernel
from bayes_cnb.likelihood.simd import allocate_aligned


class KernelTables(NamedTuple):
    """Stacked tables in the kernels' layout: each row scaled to a maximum of 1, and padded.

    An extra last row of ones is the factor of a level that was not in the training data.
    """

    factors: np.ndarray
    log_factors: np.ndarray  # −inf in the padding

    @classmethod
    def from_logits(cls, logits: np.ndarray, dtype: str = "float64") -> Self:
        *draw_shape, row_count, class_count = logits.shape
        shape = (2, *draw_shape, row_count + 1, class_count)
        factors, log_factors = allocate_aligned(*shape, dtype=dtype)
        shifted = _subtract_maxima(logits.reshape(-1, class_count))
        log_factors[..., :row_count, :class_count] = shifted.reshape(logits.shape)
        np.exp(log_factors[..., :class_count], out=factors[..., :class_count])
        log_factors[..., class_count:] = -np.inf
        return cls(factors, log_factors)


@compile_kernel
def _subtract_maxima(logits: StridedMatrix) -> np.ndarray:
    """Return each row less its maximum. NumPy is several times slower on short rows."""
    shifted = np.empty(logits.shape)
    for row in range(len(logits)):
        maximum = -np.inf
        for k in range(logits.shape[1]):
            maximum = max(maximum, logits[row, k])
        for k in range(logits.shape[1]):
            shifted[row, k] = logits[row, k] - maximum
    return shifted


def repeat_per_level(feature_values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Repeat each feature's row of `feature_values` once for each of its levels."""
    return np.repeat(feature_values, bounds[1:] - bounds[:-1], axis=-2)


def logsumexp_levels(logits: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return log Σ_v exp(logits[v, k]) over each feature's levels v, as features by classes."""
    if len(bounds) == 1:
        return logits[..., :0, :]
    starts = bounds[:-1] - 1
    level_logits = logits[..., 1:, :]
    maxima = np.maximum.reduceat(level_logits, starts, axis=-2)
    scaled = np.exp(level_logits - repeat_per_level(maxima, bounds))
    return maxima + np.log(np.add.reduceat(scaled, starts, axis=-2))


def logsumexp_classes(logits: np.ndarray) -> np.ndarray:
    """Return log Σ_k exp(logits[k]) over the classes, keeping their axis with length 1."""
    maxima = logits.max(axis=-1, keepdims=True)
    return maxima + np.log(np.exp(logits - maxima).sum(axis=-1, keepdims=True))


def normalize_logits(logits: np.ndarray, bounds: np.ndarray, joint: bool = False) -> np.ndarray:
    """Return the normalized log tables equivalent to `logits`: equation (linear).

    Each table's normalizing constants are absorbed into π, which preserves p(k | x). With `joint`,
    the logits are log π and log θ up to a constant each, and nothing is absorbed.
    """
    log_normalizers = logsumexp_levels(logits, bounds)
    absorbed = 0 if joint else log_normalizers.sum(axis=-2, keepdims=True)
    prior_logits = logits[..., :1, :] + absorbed
    log_prior = prior_logits - logsumexp_classes(prior_logits)
    log_tables = logits[..., 1:, :] - repeat_per_level(log_normalizers, bounds)
    return np.concatenate([log_prior, log_tables], axis=-2)


def center_logits(logits: np.ndarray, bounds: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Return equivalent logits in which each feature has mean 0 under `margins`.

    Row 0 then holds the logits of the reference person: equation (average).
    """
    logits = logits - logits.mean(axis=-1, keepdims=True)
    if len(bounds) == 1:
        return logits
    feature_means = np.add.reduceat(margins[:, None] * logits, bounds[:-1], axis=-2)
    reference_logits = logits[..., :1, :] + feature_means.sum(axis=-2, keepdims=True)
    level_logits = logits[..., 1:, :] - repeat_per_level(feature_means, bounds)
    return np.concatenate([reference_logits, level_logits], axis=-2)


def compute_log_odds(logits: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
    """Return each row's log odds of an event whose probability in each class is `class_weights`."""
    masses = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.log(masses @ class_weights + 1e-300) - np.log(masses @ (1 - class_weights) + 1e-300)


def compute_log_odds_ratios(
    logits: np.ndarray, bounds: np.ndarray, margins: np.ndarray, class_weights: np.ndarray
) -> np.ndarray:
    """Return the reference person's log odds, followed by each level's log odds ratio.

    The result is identified: it is the same for all equivalent tables.
    """
    profile_logits = center_logits(logits, bounds, margins)
    profile_logits[..., 1:, :] += profile_logits[..., :1, :]
    log_odds = compute_log_odds(profile_logits, class_weights)
    log_odds[..., 1:] -= log_odds[..., :1]
    return log_odds
