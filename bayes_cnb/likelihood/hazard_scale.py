"""Derivatives with respect to a row's own log hazards, and a basis for their course over time."""

import numpy as np
from scipy import linalg

from bayes_cnb._runtime.compilation import Matrix, Tensor, compile_kernel, inline_kernel
from bayes_cnb.likelihood.baseline import BaselineHazard


def compute_time_shapes(baseline: BaselineHazard) -> np.ndarray:
    """Return the functions g of equation (components), exits by intervals by orders.

    They are the principal components of a random walk, weighted by the event counts, so they are
    nearly uncorrelated in the likelihood and nearly constant where events are rare.
    """
    differences = np.diff(np.eye(len(baseline.event_counts)), axis=0)
    shapes = []
    for event_counts in baseline.event_counts.T + 1:
        weights = np.diag(event_counts / event_counts.sum())
        _, eigenvectors = linalg.eigh(differences.T @ differences, weights)
        shapes.append(eigenvectors * np.copysign(1, eigenvectors[0]))
    return np.array(shapes)


def stack_time_shapes(shapes: np.ndarray) -> np.ndarray:
    """Return `shapes` as a matrix of closed classes by directions (by order, then by exit)."""
    exit_count, interval_count, order_count = shapes.shape
    stacked = np.einsum("eko,ef->keof", shapes, np.eye(exit_count))
    return stacked.reshape(interval_count * exit_count, order_count * exit_count)


@inline_kernel
def _convert_gradient(
    probabilities: np.ndarray, gradient: np.ndarray, exit_count: int, out: np.ndarray
) -> None:
    later_mass, later_gradient = probabilities[-1] + 1e-300, gradient[-1]
    for first in range(len(out) - exit_count, -1, -exit_count):
        classes = range(np.uint64(first), np.uint64(first + exit_count))
        interval_mass, interval_gradient = 1e-300, 0.0
        for k in classes:
            interval_mass += probabilities[k]
            interval_gradient += gradient[k]
        later_mass += interval_mass
        later_gradient += interval_gradient
        hazard = interval_mass / later_mass
        # The Padé approximant of −log(1 − hazard) / hazard, which is bounded at hazard = 1.
        link_derivative = (6 - hazard) / (6 - 4 * hazard)
        odds_gradient = interval_gradient - hazard * later_gradient
        shared = (link_derivative * odds_gradient - interval_gradient) / interval_mass
        for k in classes:
            out[k] = gradient[k] + probabilities[k] * shared


@compile_kernel
def convert_to_hazard_gradients(
    probabilities: Matrix, gradients: Tensor, exit_count: int
) -> np.ndarray:
    """Return gradients in the log hazard of each closed class: equation (hazard).

    `gradients` are in the class logits, rows by horizons by classes.
    """
    row_count, horizon_count, class_count = gradients.shape
    converted = np.empty((row_count, horizon_count, class_count - 1))
    for row in range(row_count):
        for horizon in range(horizon_count):
            gradient, out = gradients[row, horizon], converted[row, horizon]
            if exit_count == 1:  # the constant removes the loops over the exits
                _convert_gradient(probabilities[row], gradient, 1, out)
            else:
                _convert_gradient(probabilities[row], gradient, exit_count, out)
    return converted
