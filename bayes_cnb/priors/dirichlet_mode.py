"""The Dirichlet density of the logits, and the posterior mode by L-BFGS or by EM.

Under the flat prior there can be several local modes, and a mode can be at infinity.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg, sparse

from bayes_cnb._runtime.compilation import Integers, StridedMatrix, compile_kernel, inline_kernel
from bayes_cnb._runtime.threads import track_progress
from bayes_cnb.inference.density import LogPosterior, NormalPrior
from bayes_cnb.inference.optimize import MAX_ITERATIONS, Objective, OptimizeResult
from bayes_cnb.inference.parameterization import Parameterization
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.information import compute_pooled_information
from bayes_cnb.likelihood.tables import normalize_logits

_RIDGE_PENALTIES = (1, 1e-2, 1e-4, 1e-6, 1e-8, 1e-10)
_RESTART_COUNT = 4
_MAX_RESTART_CELLS = 2_000
_MAX_RESTART_COEFFICIENTS = 2_000
_MIN_RESTART_IMPROVEMENT = 1e-4  # in the log density
_MIN_COUNT_FRACTION = 1e-40  # of a level's margin; keeps the logarithm of a zero count finite

type _Stage = tuple[LogPosterior, float]  # a problem in a continuation sequence, and its tolerance


@dataclass(frozen=True)
class DirichletDensity:
    """Σ pseudo_counts · log(tables), with α − 1 for the mode and α for the density of the logits.

    The tables' normalising constants are not identified. A normal density with the precision
    `normalizer_precision` on their logarithms makes the density proper.
    """

    parameterization: Parameterization
    bounds: np.ndarray
    pseudo_counts: np.ndarray  # rows by classes
    normalizer_precision: np.ndarray  # 1 + features by classes
    joint: bool

    @classmethod
    def from_pseudo_counts(
        cls, likelihood: Likelihood, pseudo_counts: np.ndarray, joint: bool
    ) -> Self:
        """Return the density in coordinates in which the classes are nearly uncorrelated."""
        bounds, probabilities = likelihood.bounds, likelihood.baseline.class_probabilities
        row_count, class_count = pseudo_counts.shape
        class_counts = likelihood.weight_scale * likelihood.level_weights[0] * probabilities
        table_totals = np.vstack([pseudo_counts[0], np.add.reduceat(pseudo_counts, bounds[:-1])])
        origin = np.log(np.maximum(likelihood.margins, 1e-12))[:, None] + np.zeros(class_count)
        origin[0] = np.log(probabilities)
        if pseudo_counts.any():
            metric = np.diag(class_counts + 1) if joint else None
            directions = linalg.eigh(compute_pooled_information(likelihood.baseline), metric)[1].T
            directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        else:
            # Single entries can diverge to −∞ under the flat prior, so each class is a direction.
            directions = np.eye(class_count)
        basis = sparse.eye_array(row_count, row_count - 1, k=-1, format="csr")
        free_mask = np.ones((class_count, row_count - 1), bool)
        parameterization = Parameterization(origin, basis, directions, bounds - 1, free_mask)
        normalizer_precision = table_totals + joint * class_counts
        return cls(parameterization, bounds, pseudo_counts, normalizer_precision, joint)

    @cached_property
    def precision(self) -> np.ndarray:
        """The approximate diagonal of the negative Hessian of the log density."""
        diagonal = self.parameterization.directions**2 @ self.pseudo_counts.T
        return self.parameterization.join_coefficients(diagonal[:, 0], diagonal[:, 1:])

    def compute_coefficients(self, tables: np.ndarray) -> np.ndarray:
        """Return the coefficients whose logits are `tables`."""
        offsets = tables - self.parameterization.origin
        coordinates = np.linalg.solve(self.parameterization.directions.T, offsets.T)
        return self.parameterization.join_coefficients(coordinates[:, 0], coordinates[:, 1:])

    def evaluate_posterior(
        self, evaluate_likelihood: Objective, coefficients: np.ndarray
    ) -> tuple[float, np.ndarray]:
        logits = self.parameterization.compute_logits(coefficients)
        value, gradient = evaluate_likelihood(logits)
        if self._has_counts:
            constants = self.pseudo_counts, self.normalizer_precision, self.bounds, self.joint
            log_prior, prior_gradient = _evaluate_density(logits, *constants)
            value, gradient = value + log_prior, gradient + prior_gradient
        return value, self.parameterization.pull_back_gradient(gradient)

    @cached_property
    def _has_counts(self) -> bool:
        return bool(self.pseudo_counts.any())


@inline_kernel
def _normalize_in_place(logits: np.ndarray) -> float:
    """Subtract their log normalizer from `logits`, and return it."""
    maximum, total = logits.max(), 0.0
    for logit in logits:
        total += np.exp(logit - maximum)
    log_normalizer = maximum + np.log(total)
    for index in range(len(logits)):
        logits[index] -= log_normalizer
    return log_normalizer


@compile_kernel
def _evaluate_density(
    logits: StridedMatrix,
    counts: StridedMatrix,
    precision: StridedMatrix,
    bounds: Integers,
    joint: bool,
) -> tuple[float, np.ndarray]:
    """Return the value of `DirichletDensity`, and its gradient in `logits`."""
    feature_count, class_count = len(bounds) - 1, logits.shape[1]
    tables, log_normalizers = logits.copy(), np.empty((feature_count, class_count))
    for feature in range(feature_count):
        for k in range(class_count):
            log_normalizer = _normalize_in_place(tables[bounds[feature] : bounds[feature + 1], k])
            log_normalizers[feature, k] = log_normalizer
            tables[0, k] += 0.0 if joint else log_normalizer
    class_log_normalizer = _normalize_in_place(tables[0])

    penalty_gradient = precision[0].sum() * class_log_normalizer
    value = (counts * tables).sum() - penalty_gradient * class_log_normalizer / 2
    gradient, class_total = np.empty(logits.shape), counts[0].sum() + penalty_gradient
    for k in range(class_count):
        gradient[0, k] = counts[0, k] - class_total * np.exp(tables[0, k])
        for feature in range(feature_count):
            start, stop = bounds[feature], bounds[feature + 1]
            penalty_gradient = precision[1 + feature, k] * log_normalizers[feature, k]
            value -= penalty_gradient * log_normalizers[feature, k] / 2
            total = (
                counts[start:stop, k].sum() + penalty_gradient - (0.0 if joint else gradient[0, k])
            )
            for row in range(start, stop):
                gradient[row, k] = counts[row, k] - total * np.exp(tables[row, k])
    return value, gradient


def find_dirichlet_mode(
    likelihood: Likelihood, pseudo_counts: np.ndarray, joint: bool, tolerance: float
) -> OptimizeResult:
    """Maximise the log-likelihood plus Σ `pseudo_counts` · log(tables). The point is the tables."""
    density = DirichletDensity.from_pseudo_counts(likelihood, pseudo_counts, joint)
    parameterization = density.parameterization
    if joint:
        return _maximize_by_em(likelihood, pseudo_counts, parameterization.origin, tolerance)
    if pseudo_counts.any():
        log_posterior = LogPosterior(likelihood, density)
        stages = [(log_posterior, 1e-5), (log_posterior, tolerance)]
    else:
        stages = _build_ridge_path(likelihood, parameterization, tolerance)
    # The starting points are compared after the coarse stages, and only the best one continues.
    coarse_stages = stages[: min(3, len(stages) - 1)]
    best_result = _run_stages(coarse_stages, np.zeros(parameterization.coefficient_count))
    for start in _draw_restart_points(likelihood, parameterization.coefficient_count):
        restart_result = _run_stages(coarse_stages[-2:], start)
        if restart_result.value > best_result.value + _MIN_RESTART_IMPROVEMENT:
            best_result = restart_result
    result = _run_stages(stages[len(coarse_stages) :], best_result.point)
    logits = parameterization.compute_logits(result.point)
    return result._replace(point=normalize_logits(logits, likelihood.bounds))


def _build_ridge_path(
    likelihood: Likelihood, parameterization: Parameterization, tolerance: float
) -> list[_Stage]:
    """Return stages with decreasing ridge penalties, which can approach a maximum at infinity."""
    stages = []
    for penalty in _RIDGE_PENALTIES:
        if penalty >= tolerance / 200:
            precision = np.full(parameterization.coefficient_count, penalty)
            log_posterior = LogPosterior(likelihood, NormalPrior(parameterization, precision))
            stages.append((log_posterior, max(penalty / 100, tolerance)))
    return stages


def _draw_restart_points(likelihood: Likelihood, coefficient_count: int) -> np.ndarray:
    """Return random starting points; none if the problem is concave or large."""
    spells = likelihood.cells.spells
    is_concave = spells.event.all() and spells.entry is None and not spells.has_intervals
    is_small = len(spells) <= _MAX_RESTART_CELLS and coefficient_count <= _MAX_RESTART_COEFFICIENTS
    restart_count = _RESTART_COUNT if is_small and not is_concave else 0
    return np.random.RandomState(0).standard_normal((restart_count, coefficient_count))


def _run_stages(stages: list[_Stage], start: np.ndarray) -> OptimizeResult:
    """Maximise each stage, starting from the result of the previous one."""
    result = OptimizeResult(start)
    for log_posterior, tolerance in stages:
        result = log_posterior.find_mode(result.point, tolerance)
    return result


def _maximize_by_em(
    likelihood: Likelihood, pseudo_counts: np.ndarray, start: np.ndarray, tolerance: float
) -> OptimizeResult:
    """Maximise equation (joint) plus Σ `pseudo_counts` · log(tables) by EM.

    The iteration is accelerated by squared extrapolation (SQUAREM; Varadhan and Roland, 2008).
    """
    bounds, min_counts = likelihood.bounds, _MIN_COUNT_FRACTION * likelihood.margins[:, None]

    def run_em_step(tables: np.ndarray) -> tuple[OptimizeResult, np.ndarray]:
        """Return the state at `tables`, and the updated tables."""
        log_likelihood, counts = likelihood.compute_expected_counts(tables)
        counts = np.maximum(counts + pseudo_counts, min_counts)
        updated_tables = normalize_logits(np.log(counts), bounds, joint=True)
        value = log_likelihood + float(np.vdot(pseudo_counts, tables))
        increase = float(np.vdot(counts, updated_tables - tables))
        return OptimizeResult(tables, value, increase), updated_tables

    result, first_update = run_em_step(normalize_logits(start, bounds, joint=True))
    for _ in track_progress(range(MAX_ITERATIONS), "fitting"):
        if result.newton_decrement <= tolerance:
            break
        first_result, second_update = run_em_step(first_update)
        extrapolated = _extrapolate_iterates(result.point, first_update, second_update)
        _, stabilized = run_em_step(normalize_logits(extrapolated, bounds, joint=True))
        result, first_update = run_em_step(stabilized)
        if not result.value >= first_result.value:  # also true for NaN
            result, first_update = run_em_step(second_update)
    return result._replace(point=first_update)


def _extrapolate_iterates(start: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the SQUAREM extrapolation of three consecutive iterates, within 3 of `second`."""
    first_difference = first - start
    second_difference = second - 2 * first + start
    weights = np.exp(second)  # entries that tend to probability 0 must not determine the step size
    first_norm = np.vdot(weights, first_difference**2)
    second_norm = np.vdot(weights, second_difference**2)
    step_size = np.sqrt(first_norm / (second_norm + 1e-300)).clip(1, 1e3)
    extrapolated = start + 2 * step_size * first_difference + step_size**2 * second_difference
    return second + np.clip(extrapolated - second, -3, 3)
