"""Maximise a smooth function by preconditioned L-BFGS with a backtracking line search.

SciPy's L-BFGS takes no preconditioner, and with one a fit needs tens of iterations, not hundreds.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from bayes_cnb._runtime.threads import track_progress

type Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]  # point -> value, gradient
type Preconditioner = Callable[[np.ndarray], np.ndarray]  # gradient -> approximate Newton step

MAX_ITERATIONS = 500
FLOAT64_NOISE = 1e-13  # relative rounding error of an objective's value
_HISTORY_SIZE = 20
_MAX_STEP = 4.0  # in any coordinate; all are on a log scale
_MAX_BACKTRACKS = 25
_ARMIJO_FRACTION = 1e-4  # of the predicted increase that a step must achieve
MAX_PRECONDITIONER_AGE = 30  # iterations


class CorrectionPair(NamedTuple):
    """One entry of the L-BFGS history."""

    step: np.ndarray
    gradient_change: np.ndarray  # the gradient before the step minus the gradient after it
    curvature: float  # step · gradient_change

    @classmethod
    def from_step(cls, step: np.ndarray, gradient_change: np.ndarray) -> Self:
        """Return the pair with its curvature computed."""
        return cls(step, gradient_change, float(np.vdot(step, gradient_change)))


class OptimizeResult(NamedTuple):
    """The state of an optimisation. With `point` alone it is a starting point."""

    point: np.ndarray
    value: float = -np.inf
    newton_decrement: float = np.inf  # gᵀH⁻¹g / 2: the predicted increase of a Newton step
    gradient: np.ndarray | None = None  # None if the objective has not been evaluated at `point`
    history: tuple[CorrectionPair, ...] = ()  # warm-starts a later optimisation

    def add_penalty(self, precision: np.ndarray) -> Self:
        """Return the state at the same point for the objective minus ½ Σ `precision` · point²."""
        penalty_gradient = precision * self.point
        history = [
            CorrectionPair.from_step(step, gradient_change + precision * step)
            for step, gradient_change, _ in self.history
        ]
        return self._replace(
            value=self.value - float(np.vdot(penalty_gradient, self.point)) / 2,
            gradient=None if self.gradient is None else self.gradient - penalty_gradient,
            history=tuple(pair for pair in history if pair.curvature > 0),
        )


def maximize_lbfgs(
    objective: Objective,
    start: OptimizeResult,
    build_preconditioner: Callable[[np.ndarray, np.ndarray], Preconditioner],
    tolerance: float,
    max_iterations: int = MAX_ITERATIONS,
    relative_noise: float = FLOAT64_NOISE,
    *,
    rescale: bool = False,
    first_rebuild: int = 3,
) -> OptimizeResult:
    """Maximise `objective` until the Newton decrement is at most `tolerance`.

    `build_preconditioner(point, gradient)` is called at the start, at iteration `first_rebuild`,
    and then at increasing intervals. No interval exceeds `MAX_PRECONDITIONER_AGE`. The line search
    ignores a decrease of less than `relative_noise` times the value. `rescale` shrinks a
    preconditioner that overshoots because it omits correlations.
    """
    point, value, gradient = start.point, start.value, start.gradient
    if gradient is None:
        value, gradient = objective(point)
    history = deque(start.history, _HISTORY_SIZE)
    next_rebuild = 0
    for iteration in track_progress(range(max_iterations + 1), "fitting"):
        if iteration == next_rebuild:
            apply_preconditioner = build_preconditioner(point, gradient)
            next_rebuild += min(first_rebuild + iteration, MAX_PRECONDITIONER_AGE)
        direction = _compute_search_direction(gradient, history, apply_preconditioner, rescale)
        directional_derivative = float(np.vdot(gradient, direction))
        if directional_derivative / 2 <= tolerance or iteration == max_iterations:
            break
        step_size = min(1.0, _MAX_STEP / np.abs(direction).max())
        for _ in range(_MAX_BACKTRACKS):
            step = step_size * direction
            new_value, new_gradient = objective(point + step)
            min_increase = _ARMIJO_FRACTION * step_size * directional_derivative
            if new_value - value >= min_increase - relative_noise * max(abs(value), 1):
                break
            step_size /= 3
        else:
            break
        pair = CorrectionPair.from_step(step, gradient - new_gradient)
        if pair.curvature > 1e-10 * step_size * directional_derivative:
            history.append(pair)
        point, value, gradient = point + step, new_value, new_gradient
    return OptimizeResult(point, value, directional_derivative / 2, gradient, tuple(history))


def _compute_search_direction(
    gradient: np.ndarray,
    history: deque[CorrectionPair],
    apply_preconditioner: Preconditioner,
    rescale: bool,
) -> np.ndarray:
    """Return the ascent direction by the two-loop recursion (Nocedal and Wright, algorithm 7.4)."""
    residual, alphas = gradient.copy(), []
    for step, gradient_change, curvature in reversed(history):
        alpha = np.vdot(step, residual) / curvature
        residual -= alpha * gradient_change
        alphas.append(alpha)
    direction = apply_preconditioner(residual)
    if rescale and history:  # the scaling of their equation 7.20, capped at 1
        _, gradient_change, curvature = history[-1]
        preconditioned_norm = np.vdot(gradient_change, apply_preconditioner(gradient_change))
        direction *= min(curvature / preconditioned_norm, 1)
    for step, gradient_change, curvature in history:
        beta = np.vdot(gradient_change, direction) / curvature
        direction += (alphas.pop() - beta) * step
    return direction
