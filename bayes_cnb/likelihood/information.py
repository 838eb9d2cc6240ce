"""The Fisher information about the class logits, along given directions: equation (information).

The class is factorized into continuation ratios: given class k or later, it is k with a discrete
hazard. The *contrast* of a direction at class k is its value there minus its mean over later
classes. In the kernels, `k` indexes classes and `d` indexes the first direction of a vector.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from bayes_cnb._runtime.compilation import (
    Indices,
    Integers,
    Matrix,
    OutputMatrix,
    Vector,
    compile_kernel,
)
from bayes_cnb.likelihood.baseline import BaselineHazard
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.prediction import predict_class_probabilities
from bayes_cnb.likelihood.simd import (
    allocate_aligned,
    broadcast_scalar,
    get_lane_count,
    load_vector,
    pad_to_lanes,
    store_vector,
)
from bayes_cnb.likelihood.subsampling import get_patterns


@dataclass(frozen=True)
class CellInformation:
    """The information at `logits` along `directions`, summed over the cells of each pattern."""

    likelihood: Likelihood
    logits: np.ndarray
    directions: np.ndarray

    @property
    def codes(self) -> np.ndarray:
        """Features by patterns."""
        return get_patterns(self.likelihood).codes

    @cached_property
    def contracted_directions(self) -> np.ndarray:
        """`directions`, shortened for the information that interval censoring loses."""
        if self.likelihood.outcomes.intervals is None:
            return np.ascontiguousarray(self.directions)
        cache = self.likelihood.sampling_cache
        if "contraction" not in cache:
            cache["contraction"] = _compute_contraction(self.likelihood)
        return self.directions @ cache["contraction"].T

    def compute_diagonal(self, count: int, joint: bool = False) -> np.ndarray:
        """Return the information along the first `count` directions, by pattern and padded."""
        diagonal = allocate_aligned(len(self._probabilities), count)
        _fill_diagonal(*self._ratios, pad_to_lanes(self.contracted_directions[:count].T), diagonal)
        if joint:  # the distribution of the features is informative about the tables too
            likelihood, means = self.likelihood, self._probabilities @ self.directions[:count].T
            weights = np.bincount(get_patterns(likelihood).indices, likelihood.weight)
            diagonal[:, :count] += likelihood.weight_scale * weights[:, None] * means**2
        return diagonal

    def multiply_direction(self, index: int) -> np.ndarray:
        """Return each pattern's information matrix times a direction, by padded classes."""
        products = allocate_aligned(*self._probabilities.shape)
        _fill_products(*self._ratios, self.contracted_directions[index], products)
        return products

    def compute_total(self) -> np.ndarray:
        """Return the sum over all cells, directions by directions."""
        _, variances = self._ratios
        total = _sum_class_information(self._probabilities, variances)
        return self.contracted_directions @ total @ self.contracted_directions.T

    @cached_property
    def _probabilities(self) -> np.ndarray:
        return predict_class_probabilities(self.logits, self.codes)

    @cached_property
    def _ratios(self) -> np.ndarray:
        """The hazards h and weight · exposure · h (1 − h), both as patterns by classes."""
        likelihood, pattern_indices = self.likelihood, get_patterns(self.likelihood).indices
        _, exposures = tabulate_outcomes(likelihood)
        weight = likelihood.weight_scale * likelihood.weight
        ratios = np.zeros((2, *self._probabilities.shape))
        inputs = (self._probabilities, exposures, pattern_indices, *likelihood.outcomes, weight)
        _fill_ratios(*inputs, *ratios)
        return ratios


def tabulate_outcomes(likelihood: Likelihood) -> tuple[np.ndarray, np.ndarray]:
    """Return each outcome's events and exposure in each class, both as outcomes by classes.

    The exposure is the fraction of the class's interval that was spent at risk. If an event can be
    in several classes, it is shared among them by their pooled probabilities.
    """
    baseline, censored_count = likelihood.baseline, len(likelihood.grid.knots) + 1
    censored, ended = np.vsplit(likelihood.outcome_weights, [censored_count])
    events = ended * baseline.class_probabilities
    events /= events.sum(axis=1, keepdims=True)
    exposures = np.cumsum(events[:, ::-1], axis=1)[:, ::-1]
    return np.vstack([0 * censored, events]), np.vstack([1 - censored, exposures])


def _compute_contraction(likelihood: Likelihood) -> np.ndarray:
    """Return T such that Tᵀ I T is the pooled information I less its missing part: (missing).

    The information of shared events is that of exact ones. By Louis (1982), the covariance of the
    class given the interval must be subtracted, but for a single cell the result can be indefinite.
    """
    events, _ = tabulate_outcomes(likelihood)
    counts = np.bincount(likelihood.outcomes.outcome, likelihood.weight, len(events))
    class_counts = counts @ events
    complete = _compute_count_information(likelihood.baseline.class_probabilities, class_counts)
    missing = np.diag(class_counts) - (events.T * counts) @ events
    metric = complete + 1e-8 * class_counts.sum() * np.eye(len(complete))
    missing_fractions, vectors = linalg.eigh(missing, metric)
    return (vectors * np.sqrt(1 - missing_fractions.clip(0, 1))) @ vectors.T @ metric


def compute_pooled_information(baseline: BaselineHazard) -> np.ndarray:
    """Return the information of all spells about the class logits of a featureless model."""
    event_counts = np.append(baseline.event_counts, 0)
    return _compute_count_information(baseline.class_probabilities, event_counts)


def _compute_count_information(probabilities: np.ndarray, event_counts: np.ndarray) -> np.ndarray:
    hazards = probabilities / np.cumsum(probabilities[::-1])[::-1]
    return _sum_class_information(probabilities[None], (event_counts * (1 - hazards))[None])


def _sum_class_information(probabilities: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return Σ_cells Σ_k variances[k] c_k c_kᵀ, where c_k maps a direction to its contrast at k."""
    probabilities = np.maximum(probabilities, 1e-100)
    off_diagonal, diagonal = np.empty((2, *variances.shape))
    _fill_semiseparable(probabilities, variances, off_diagonal, diagonal)
    upper = np.triu(off_diagonal.T @ probabilities, 1)
    return upper + upper.T + np.diag(diagonal.sum(axis=0))


@compile_kernel
def _fill_semiseparable(
    probabilities: Matrix, variances: Matrix, off_diagonal: OutputMatrix, diagonal: OutputMatrix
) -> None:
    """Factorize each cell's matrix: entry (i, j) is off_diagonal[i] · p[j] for i < j."""
    open_class = variances.shape[1] - 1
    for cell in range(len(variances)):
        p, later_mass, earlier_sum = probabilities[cell], 0.0, 0.0
        for k in range(open_class, 0, -1):
            later_mass += p[k]
            off_diagonal[cell, k - 1] = 1 / later_mass
        for k in range(open_class + 1):
            inverse_mass = off_diagonal[cell, k] if k < open_class else 0.0
            variance = variances[cell, k] if k < open_class else 0.0
            off_diagonal[cell, k] = p[k] * earlier_sum - variance * inverse_mass
            diagonal[cell, k] = p[k] * p[k] * earlier_sum + variance
            earlier_sum += variance * inverse_mass * inverse_mass


@compile_kernel
def _fill_ratios(
    probabilities: Matrix,
    exposures: Matrix,
    patterns: Integers,
    outcome: Indices,
    entry: Indices,
    weight: Vector,
    hazards: OutputMatrix,
    variances: OutputMatrix,
) -> None:
    for cell in range(len(weight)):
        entry_row = entry[cell] if len(entry) else 0
        for k in range(probabilities.shape[1]):
            exposure = max(exposures[outcome[cell], k] - exposures[entry_row, k], 0.0)
            variances[patterns[cell], k] += weight[cell] * exposure
    for pattern in range(len(probabilities)):
        later_mass = 1e-300
        for k in range(probabilities.shape[1] - 1, -1, -1):
            later_mass += probabilities[pattern, k]
            hazards[pattern, k] = hazard = probabilities[pattern, k] / later_mass
            variances[pattern, k] *= hazard * (1 - hazard)


@compile_kernel
def _fill_diagonal(
    hazards: Matrix, variances: Matrix, directions: Matrix, out: OutputMatrix
) -> None:
    open_class = hazards.shape[1] - 1
    for cell in range(len(hazards)):
        for d in range(0, out.shape[1], get_lane_count(out)):
            later_mean = load_vector(directions, open_class, d)
            information = broadcast_scalar(0.0)
            for k in range(open_class - 1, -1, -1):
                contrast = load_vector(directions, k, d) - later_mean
                variance = broadcast_scalar(variances[cell, k])
                information = information + variance * contrast * contrast
                later_mean = later_mean + broadcast_scalar(hazards[cell, k]) * contrast
            store_vector(out, cell, d, information)


@compile_kernel
def _fill_products(
    hazards: Matrix, variances: Matrix, direction: Vector, out: OutputMatrix
) -> None:
    open_class = hazards.shape[1] - 1
    for cell in range(len(hazards)):
        later_mean, earlier_sum = direction[open_class], 0.0
        for k in range(open_class - 1, -1, -1):
            contrast = direction[k] - later_mean
            out[cell, k] = variances[cell, k] * contrast
            later_mean += hazards[cell, k] * contrast
        for k in range(open_class + 1):
            out[cell, k] -= hazards[cell, k] * earlier_sum
            earlier_sum += out[cell, k]
