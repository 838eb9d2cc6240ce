"""Product-limit estimators (Kaplan-Meier, Aalen-Johansen, Turnbull), with weights and late entry.

For Turnbull's, step j is (times[j − 1], times[j]], so a time's *step index* is the number of steps
that end at or before it. The curve of the expected counts is the maximum-likelihood estimate.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_cnb.spells.spells import Spells

MIN_SPELL_COUNT = 5  # a smaller count is treated as noise, and could identify a person

_MAX_STEP_COUNT = 4_096
_MAX_SEGMENT_COUNT = 40
_MIN_EXPECTED_COUNT = 1e-7  # the optimizer approaches a count of 0 without reaching it
_OPTIMIZER_OPTIONS = {"ftol": 1e-14, "gtol": 1e-6, "maxiter": 3_000}

type Side = Literal["left", "right"]  # "left" gives the limit from the left, f(t−)


class ProductLimit(NamedTuple):
    """The product integral of discrete hazards. Leading axes are those of the hazards."""

    survival: np.ndarray  # S(u), (..., steps)
    survival_before: np.ndarray  # S(u−), (..., steps)
    increments: np.ndarray  # S(u−) hazard_e(u), (..., steps, exits)

    @property
    def incidence(self) -> np.ndarray:
        """The cumulative incidence F_e(u), (..., steps, exits)."""
        return np.cumsum(self.increments, axis=-2)


def compute_product_limit(
    hazards: np.ndarray, total_hazards: np.ndarray | None = None
) -> ProductLimit:
    """Return S(t) = Π_{u ≤ t} (1 − hazard(u)) and the Aalen-Johansen increments of each exit.

    `hazards` are discrete and cause-specific, with shape (..., steps, exits). `total_hazards`,
    with shape (..., steps), defaults to their sum; pass it if `hazards` omits some exits.
    """
    if total_hazards is None:
        total_hazards = hazards.sum(axis=-1)
    survival = np.cumulative_prod(1 - total_hazards, axis=-1, include_initial=True)
    survival_before = survival[..., :-1]
    return ProductLimit(survival[..., 1:], survival_before, survival_before[..., None] * hazards)


def discretize_hazards(integrated_hazards: np.ndarray) -> np.ndarray:
    """Convert hazards integrated over each step, with exits on the last axis, to discrete ones.

    The exits' rates are assumed proportional within a step.
    """
    total = integrated_hazards.sum(axis=-1, keepdims=True)
    return -np.expm1(-total) * integrated_hazards / np.maximum(total, 1e-300)


@dataclass(frozen=True)
class SurvivalCurve:
    """A product-limit curve, held as weighted counts at each of the increasing `times`."""

    times: np.ndarray
    event_counts: np.ndarray
    at_risk_counts: np.ndarray
    exit_counts: np.ndarray | None = None  # `event_counts` split by exit, times by exits

    @property
    def counts_by_exit(self) -> np.ndarray:
        """The event counts, times by exits, with one column if exits are not distinguished."""
        return self.event_counts[:, None] if self.exit_counts is None else self.exit_counts

    @property
    def hazards(self) -> np.ndarray:
        """The discrete all-cause hazard at each time."""
        return self.event_counts / np.maximum(self.at_risk_counts, 1e-300)

    @property
    def reaches_zero(self) -> bool:
        """Whether all spells at risk at the last time end there, and are at least 5."""
        min_event_count = max(self.at_risk_counts[-1] * (1 - 1e-9), MIN_SPELL_COUNT)
        return bool(self.event_counts[-1] >= min_event_count)

    def get_survival(self, times: ArrayLike, side: Side = "right") -> np.ndarray:
        """Return the Kaplan-Meier estimate of S(t)."""
        return self.evaluate_steps(1.0, self._compute_product_limit().survival, times, side)

    def get_incidence(self, times: ArrayLike) -> np.ndarray:
        """Return the Aalen-Johansen estimate of F_e(t), with the exits on a last axis."""
        return self.evaluate_steps(0.0, self._compute_product_limit().incidence, times)

    def get_cumulative_hazard(self, times: ArrayLike) -> np.ndarray:
        """Return the Nelson-Aalen estimate of the all-cause cumulative hazard."""
        return self.evaluate_steps(0.0, np.cumsum(self.hazards), times)

    def evaluate_steps(
        self, initial_value: float, values: np.ndarray, times: ArrayLike, side: Side = "right"
    ) -> np.ndarray:
        """Evaluate the step function that starts at `initial_value` and jumps to `values`."""
        initial_row = np.full((1, *values.shape[1:]), initial_value)
        return np.concatenate([initial_row, values])[np.searchsorted(self.times, times, side)]

    def _compute_product_limit(self) -> ProductLimit:
        exit_hazards = self.counts_by_exit / np.maximum(self.at_risk_counts, 1e-300)[:, None]
        return compute_product_limit(exit_hazards, self.hazards)


def fit_kaplan_meier(spells: Spells, exit_count: int = 0) -> SurvivalCurve:
    """Return the curve of durations, with counts by exit if `exit_count` is positive.

    A spell is at risk on the interval (entry, duration].
    """
    times, event_counts, _, at_risk_counts = _count_risk_sets(spells)
    curve = _build_curve(times, event_counts, at_risk_counts)
    if not exit_count or spells.exit is None:
        return curve
    time_indices = np.searchsorted(curve.times, spells.duration[spells.event])
    flat_indices = time_indices * exit_count + spells.exit[spells.event]
    counts = np.bincount(flat_indices, spells.weight[spells.event], len(curve.times) * exit_count)
    return replace(curve, exit_counts=counts.reshape(-1, exit_count))


def fit_censoring_curve(spells: Spells) -> SurvivalCurve:
    """Return the reverse Kaplan-Meier curve. At a tied time, events precede censorings."""
    times, event_counts, removal_counts, at_risk_counts = _count_risk_sets(spells)
    return _build_curve(times, removal_counts - event_counts, at_risk_counts - event_counts)


def factorize_sorted(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `np.unique(values, return_inverse=True)`, by hashing, which is faster with ties."""
    codes, unique_values = pd.factorize(values)
    order = np.argsort(unique_values)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return unique_values[order], ranks[codes]


def find_quantile_indices(weights: np.ndarray, fractions: ArrayLike) -> np.ndarray:
    """Return the first index at which the cumulative weight reaches each fraction of the total."""
    cumulative_weights = np.cumsum(weights)
    targets = np.multiply(fractions, cumulative_weights[-1] * (1 - 1e-12))
    return np.searchsorted(cumulative_weights, targets)


def _count_risk_sets(spells: Spells) -> tuple[np.ndarray, ...]:
    """Return the distinct durations, and their events, removals and weights at risk."""
    times, time_indices = factorize_sorted(spells.duration)
    event_counts = np.bincount(time_indices, spells.weight * spells.event, len(times))
    removal_counts = np.bincount(time_indices, spells.weight, len(times))
    entry_counts = np.zeros(len(times))  # between each time and the next
    if spells.entry is not None:
        is_delayed = spells.entry > 0
        first_indices = np.searchsorted(times, spells.entry[is_delayed], "right")
        entry_counts += np.bincount(first_indices, spells.weight[is_delayed], len(times) + 1)[1:]
    at_risk_counts = np.cumsum((removal_counts - entry_counts)[::-1])[::-1]
    return times, event_counts, removal_counts, at_risk_counts


def _build_curve(
    times: np.ndarray, event_counts: np.ndarray, at_risk_counts: np.ndarray
) -> SurvivalCurve:
    has_events = event_counts > 0
    # Rounding error in sums of fractional weights must not give a hazard above 1.
    at_risk_counts = np.maximum(at_risk_counts, event_counts)
    return SurvivalCurve(times[has_events], event_counts[has_events], at_risk_counts[has_events])


class ImputedEvents(NamedTuple):
    """The expected counts of the interval-censored events in each step."""

    times: np.ndarray
    counts: np.ndarray  # steps by exits
    is_point_mass: np.ndarray  # where the step's events lie at its end, as exact events do
    bound_counts: np.ndarray  # the events that have each of `times` as their upper bound


@dataclass(frozen=True)
class _ObservedSteps:
    """The data as step indices. Each distinct event lies in the steps from `lower` to `upper`."""

    survivor_counts: np.ndarray  # the weight that is known to survive each step
    lower: np.ndarray
    upper: np.ndarray  # exclusive
    exit: np.ndarray
    weight: np.ndarray
    interval_weight: np.ndarray  # the part of `weight` that is interval-censored

    @classmethod
    def from_spells(cls, spells: Spells, times: np.ndarray, weight: np.ndarray) -> Self:
        event, index_count = spells.event, len(times) + 1
        upper = np.searchsorted(times, spells.duration[event]) + 1
        lower = np.searchsorted(times, np.fmin(spells.duration, spells.lower_bounds), "right")
        lower[event] = np.minimum(lower[event], upper - 1)
        entry = np.searchsorted(times, spells.entry_times, "right") * (spells.entry_times > 0)
        changes = np.bincount(np.minimum(entry, lower), weight, index_count)
        changes -= np.bincount(lower, weight, index_count)

        exits = 0 * upper if spells.exit is None else spells.exit[event]
        shape = (index_count, index_count, int(exits.max()) + 1)
        keys, groups = factorize_sorted(np.ravel_multi_index((lower[event], upper, exits), shape))
        return cls(
            np.maximum(np.cumsum(changes)[:-1], 0),
            *np.unravel_index(keys, shape),
            weight=np.bincount(groups, weight[event]),
            interval_weight=np.bincount(groups, (weight * spells.is_interval)[event]),
        )  # type: ignore[misc]

    def expect_events(self, hazards: np.ndarray, weight: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log-likelihood, and the expected counts of the events with `weight` (E-step).

        `hazards` are integrated over each step. They and the counts are steps by exits.
        """
        total_hazards = hazards.sum(axis=1)
        curve = compute_product_limit(discretize_hazards(hazards), -np.expm1(-total_hazards))
        # Sums from the end keep their relative precision where survival is small.
        later_masses = np.cumulative_sum(curve.increments[::-1], axis=0, include_initial=True)[::-1]
        lower_masses = later_masses[self.lower, self.exit]
        masses = lower_masses - later_masses[self.upper, self.exit]
        masses = np.maximum(masses, 1e-15 * lower_masses + 1e-200)
        survival = np.maximum(curve.survival_before[self.lower], 1e-100)
        log_likelihood = weight @ np.log(masses / survival) - self.survivor_counts @ total_hazards

        changes = np.zeros(later_masses.shape)
        np.add.at(changes, (self.lower, self.exit), weight / masses)
        np.subtract.at(changes, (self.upper, self.exit), weight / masses)
        counts = curve.increments * np.maximum(np.cumsum(changes, axis=0)[:-1], 0)
        return float(log_likelihood), counts

    def expect_survivors(self, event_counts: np.ndarray) -> np.ndarray:
        """Return the expected weight that survives each step, given its expected events."""
        opened_counts = np.bincount(self.lower, self.weight, len(event_counts))
        return self.survivor_counts + np.maximum(np.cumsum(opened_counts - event_counts), 0)


def impute_events(
    spells: Spells, exit_count: int, nonparametric: bool, weight_scale: float
) -> ImputedEvents:
    """Return the expected counts under the maximum-likelihood hazards: equation (turnbull).

    If `nonparametric`, every step has hazards of its own, as in Turnbull (1976). Otherwise the
    rates are constant within ∛events segments, which removes that estimate's spurious spikes.
    """
    bounds = np.concatenate([spells.duration, spells.lower_bounds[spells.is_interval]])
    times, _ = factorize_sorted(np.append(bounds, spells.entry_times))
    if len(times) > _MAX_STEP_COUNT:
        times = times[np.linspace(0, len(times) - 1, _MAX_STEP_COUNT, dtype=int)]
    mean_weight = spells.weight.mean()
    steps = _ObservedSteps.from_spells(spells, times, spells.weight / mean_weight)

    widths, segments = np.ones(len(times)), np.arange(len(times))
    if not nonparametric:
        widths[1:] = np.diff(times)
        segments = _assign_segments(steps, weight_scale * spells.weight @ spells.event)
    hazards = _maximize_likelihood(steps, widths, segments, exit_count)
    _, counts = steps.expect_events(hazards, steps.interval_weight)
    counts[counts < _MIN_EXPECTED_COUNT] = 0
    exact_counts = np.bincount(steps.lower, steps.weight - steps.interval_weight, len(times))
    is_point_mass = (exact_counts > 0) & nonparametric
    bound_counts = np.bincount(steps.upper - 1, steps.interval_weight, len(times))
    scale = weight_scale * mean_weight
    return ImputedEvents(times, scale * counts, is_point_mass, scale * bound_counts)


def interpolate_counts(times: np.ndarray, counts: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return `counts`, steps by exits, as knots by exits, by a monotone cubic in their sums."""
    from scipy.interpolate import PchipInterpolator  # slow to import, and rarely needed

    interpolator = PchipInterpolator(times, np.cumsum(counts, axis=0))
    cumulative_counts = interpolator(knots.clip(times[0], times[-1]))
    return np.diff(np.maximum.accumulate(cumulative_counts), axis=0, prepend=0)


def _assign_segments(steps: _ObservedSteps, event_count: float) -> np.ndarray:
    """Return each step's segment. Segments end at time 0 and at quantiles of the events' bounds."""
    step_count = len(steps.survivor_counts)
    bound_counts = np.bincount(steps.upper - 1, steps.weight, step_count)
    bound_counts[:-1] += np.bincount(steps.lower, steps.weight, step_count)[1:]
    bound_counts[0] = 0
    segment_count = int(np.clip(np.cbrt(event_count), 2, _MAX_SEGMENT_COUNT))
    last_steps = find_quantile_indices(bound_counts, np.linspace(0, 1, segment_count + 1)[:-1])
    return np.searchsorted(np.unique(last_steps), np.arange(step_count))


def _maximize_likelihood(
    steps: _ObservedSteps, widths: np.ndarray, segments: np.ndarray, exit_count: int
) -> np.ndarray:
    """Return the hazards, steps by exits, that are proportional to `widths` within `segments`.

    EM converges sublinearly here, so L-BFGS runs on the square roots of the segments' event counts.
    They need no bounds, and their complete-data information is a multiple of the identity.
    """
    from scipy.optimize import minimize

    starts = np.flatnonzero(np.diff(segments, prepend=-1))
    initial_hazards = np.outer(widths / widths.sum(), np.ones(exit_count))
    _, initial_counts = steps.expect_events(initial_hazards, steps.weight)
    event_counts = initial_counts.sum(axis=1)
    exposures = widths * (steps.expect_survivors(event_counts) + event_counts / 2)
    scales = (widths / (np.bincount(segments, exposures)[segments] + 1e-12))[:, None]

    def compute_hazards(roots: np.ndarray) -> np.ndarray:
        return scales * roots.reshape(-1, exit_count)[segments] ** 2

    def evaluate_loss(roots: np.ndarray) -> tuple[float, np.ndarray]:
        hazards = compute_hazards(roots)
        log_likelihood, counts = steps.expect_events(hazards, steps.weight)
        # Fisher's identity: the gradient is that of the expected complete-data log-likelihood.
        event_counts, totals = counts.sum(axis=1), hazards.sum(axis=1).clip(1e-6, 500)
        shared_gradient = event_counts * (1 / np.expm1(totals) - 1 / totals)
        shared_gradient -= steps.expect_survivors(event_counts)
        gradient = counts / np.maximum(hazards, 1e-300) + shared_gradient[:, None]
        return -log_likelihood, -2 * roots * np.add.reduceat(scales * gradient, starts).ravel()

    initial_roots = np.sqrt(np.add.reduceat(initial_counts, starts)).ravel()
    optimum = minimize(
        evaluate_loss, initial_roots, jac=True, method="L-BFGS-B", options=_OPTIMIZER_OPTIONS
    )
    return compute_hazards(optimum.x)
