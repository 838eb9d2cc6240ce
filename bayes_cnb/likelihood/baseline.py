"""The baseline hazard: the pooled distribution of time within each class, and its weight table.

The weight table holds what each class, and the tail, contributes to a prediction at each knot. For
class probabilities p and a time t with knot index i,

    S(t) = (p @ class_weights[i]) · exp(−ratios(p) @ (tail_hazards[i] + rates · excess time))

where the excess time is the part of t after the follow-up. The Numba, PyTensor and SQL back ends
evaluate this formula, and read the baseline hazard only through this table.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from bayes_cnb.likelihood.grid import EventIntervals, TimeGrid
from bayes_cnb.spells.product_limit import (
    SurvivalCurve,
    compute_product_limit,
    discretize_hazards,
    find_quantile_indices,
)
from bayes_cnb.spells.spells import Spells

type KnotIndices = int | np.integer | np.ndarray

# Below 1, because under delayed entry spells can enter after a risk set was exhausted.
_MAX_DISCRETE_HAZARD = 1 - 1e-14
MIN_OUTCOME_WEIGHT = 1e-15  # keeps the likelihood of a held-out spell positive
_MIN_CLASS_PROBABILITY = 1e-9  # keeps its logarithm finite
_MAX_TREND_RATIO = 5  # between an interval's trend hazard and its empirical hazard, either way
_NEGLIGIBLE_HAZARD = 0.05  # cumulative, before the truncation time
_TERMINAL_HAZARD_SCALE = 1e6  # makes a step that ends every spell do so at any hazard ratio

# The rate after the follow-up is estimated on its last quarter, or on its last 30 events if they
# span more time. The quarter prevents tied events at the end from being read as a rate.
_RATE_WINDOW_START, _RATE_EVENT_COUNT = 0.75, 30
_RATE_LOG_SD = 0.3  # of the future rate around that estimate
# The SD of the log hazard ratio between the two halves of the time between visits, around its
# interpolated value.
_INTERPOLATION_LOG_SD = 0.5


class Tail(NamedTuple):
    """Proportional hazards after the last edge, with ratios taken from a reference interval."""

    reference_interval: int  # the last interval with events
    ratio_floors: np.ndarray  # by exit; positive, so that an exit without events has a tail

    @property
    def reference_classes(self) -> slice:
        """The classes of the reference interval, one for each exit."""
        exit_count = len(self.ratio_floors)
        first_class = self.reference_interval * exit_count
        return slice(first_class, first_class + exit_count)

    @property
    def later_classes(self) -> slice:
        """The classes after the reference interval."""
        return slice(self.reference_classes.stop, None)

    def compute_hazard_ratios(self, probabilities: Any, log1p: Callable = np.log1p) -> Any:
        """Return equation (ratio), with exits replacing the last axis of class `probabilities`.

        For a symbolic tensor, pass its library's `log1p`.
        """
        exit_masses = probabilities[..., self.reference_classes]
        reference_mass = exit_masses.sum(axis=-1, keepdims=True) + 1e-300
        later_mass = probabilities[..., self.later_classes].sum(axis=-1, keepdims=True) + 1e-300
        reference_hazard = log1p(reference_mass / later_mass)
        return reference_hazard * exit_masses / reference_mass + self.ratio_floors


class WeightRows(NamedTuple):
    """Rows of the weight table in compact form.

    A class has weight 0 before `interval`, its exit's fraction in `interval`, and 1 after it.
    """

    interval: np.ndarray
    fractions: np.ndarray
    tail_hazards: np.ndarray


class TailSteps(NamedTuple):
    """The steps from a knot index to the next at which the tail hazard of some exit increases."""

    indices: np.ndarray
    cumulative_hazards: np.ndarray  # before the step, steps by exits
    increments: np.ndarray


@dataclass(frozen=True)
class WeightTable:
    """Draws of the baseline hazard, as predictions read it. The `get_` methods read draw 0."""

    grid: TimeGrid
    tail: Tail
    # Draws by knot indices by exits:
    fractions: np.ndarray  # of each class in the current interval that survives: equation (share)
    tail_hazards: np.ndarray  # cumulative since the tail start, at a ratio of 1: equation (tail)
    # Draws by exits:
    rates: np.ndarray  # the hazard per unit of time after the follow-up, at a ratio of 1

    @cached_property
    def class_weights(self) -> np.ndarray:
        """Equation (share) for draw 0 in dense form, knot indices by classes."""
        class_intervals = self.grid.class_intervals
        intervals = self.grid.interval_indices[:, None]
        fractions = self.fractions[0][:, self.grid.class_exits]
        return np.where(class_intervals == intervals, fractions, class_intervals > intervals)

    def select_draws(self, index: slice | np.ndarray) -> Self:
        """Return the table restricted to the draws at `index`."""
        return replace(
            self,
            fractions=np.ascontiguousarray(self.fractions[index]),
            tail_hazards=np.ascontiguousarray(self.tail_hazards[index]),
            rates=np.ascontiguousarray(self.rates[index]),
        )

    def get_rows(self, indices: KnotIndices) -> WeightRows:
        """Return the compact rows at the knot `indices`. Class weights are constant in the tail."""
        clamped = np.minimum(indices, self.grid.tail_start)
        return WeightRows(
            interval=self.grid.interval_indices[clamped],
            fractions=self.fractions[0][clamped],
            tail_hazards=self.tail_hazards[0][indices],
        )

    def get_survival_weights(self, indices: KnotIndices) -> np.ndarray:
        """Return P(T > t | class) up to the tail start, with the classes along a new last axis."""
        return self.class_weights[np.minimum(indices, self.grid.tail_start)]

    def get_incidence_weights(self, indices: KnotIndices, exit: int) -> np.ndarray:
        """Return P(`exit` by t | class) up to the tail start, with the classes along a new axis."""
        return (1 - self.get_survival_weights(indices)) * (self.grid.class_exits == exit)

    def get_tail_steps(self, start: int, stop: int) -> TailSteps:
        """Return the steps of the tail hazard between the knot indices `start` and `stop`."""
        cumulative_hazards = self.tail_hazards[0]
        increments = np.diff(cumulative_hazards[start : stop + 1], axis=0)
        offsets = np.flatnonzero((increments > 0).any(axis=1))
        return TailSteps(start + offsets, cumulative_hazards[start + offsets], increments[offsets])


class Gamma(NamedTuple):
    """Independent gamma distributions, parameterized by mean and shape."""

    mean: np.ndarray
    shape: np.ndarray

    def draw_samples(self, draw_count: int, random_state: np.random.RandomState) -> np.ndarray:
        """Return `draw_count` draws along a new first axis."""
        shape = np.maximum(self.shape, 1e-300)
        return self.mean * (random_state.standard_gamma(shape, (draw_count, *shape.shape)) / shape)


@dataclass(frozen=True)
class BaselineHazard:
    """The hazard of the pooled training spells, at the knots of `grid`."""

    grid: TimeGrid
    curve: SurvivalCurve
    tail_ratios: np.ndarray | None = None  # the mean over the risk set, knot indices by exits
    trend_hazards: np.ndarray | None = None  # fully smoothed `hazards`; used only in fitting
    interpolation_variances: np.ndarray | None = None  # by interval, the open one included

    @cached_property
    def hazards(self) -> np.ndarray:
        """The increment of the cumulative hazard at each knot, knots by exits."""
        total_hazards = -np.log1p(-np.minimum(self.curve.hazards, _MAX_DISCRETE_HAZARD))
        hazard_per_event = total_hazards / np.maximum(self.curve.event_counts, 1e-300)
        return self.curve.counts_by_exit * hazard_per_event[:, None]

    @cached_property
    def event_counts(self) -> np.ndarray:
        """The number of events, closed intervals by exits."""
        return self.grid.sum_by_interval(self.curve.counts_by_exit)

    @property
    def effective_event_counts(self) -> np.ndarray:
        """`event_counts`, reduced to the exact events that tell as much of the times in a class."""
        if self.interpolation_variances is None:
            return self.event_counts
        inflation = 1 + self.event_counts.sum(axis=1) * self.interpolation_variances[:-1]
        return self.event_counts / inflation[:, None]

    @property
    def median_event_time(self) -> float:
        return float(self.curve.times[find_quantile_indices(self.curve.event_counts, 0.5)])

    @property
    def event_time_quartiles(self) -> np.ndarray:
        """The distinct quartiles of the event times."""
        indices = find_quantile_indices(self.curve.event_counts, [0.25, 0.5, 0.75])
        return np.unique(self.curve.times[indices])

    def resolve_horizon(self, time: float | None) -> float:
        """Return the validated `time`, or the median event time if it is None."""
        if time is None:
            return self.median_event_time
        return float(self.grid.validate_horizons([time])[0])

    @cached_property
    def min_elapsed(self) -> float:
        """The smallest elapsed time that a query may have; 0 if the left truncation is negligible.

        The unobserved hazard is assumed to equal that of the equally long period after it.
        """
        truncation_time = self.grid.truncation_time
        start_survival, end_survival = self.curve.get_survival(np.array([1, 2]) * truncation_time)
        hazard = np.log(max(start_survival, 1e-300) / max(end_survival, 1e-300))
        return truncation_time * float(1 - _NEGLIGIBLE_HAZARD / max(hazard, _NEGLIGIBLE_HAZARD))

    @cached_property
    def class_probabilities(self) -> np.ndarray:
        """The marginal probability of each class."""
        return _compute_class_probabilities(self.grid, self.hazards)

    @property
    def trend_class_probabilities(self) -> np.ndarray:
        """`class_probabilities` with each interval's hazard rescaled toward `trend_hazards`."""
        grid = self.grid
        trend_hazards = self.hazards if self.trend_hazards is None else self.trend_hazards
        interval_hazards = np.maximum(grid.sum_by_interval(self.hazards), 1e-300)
        scales = grid.sum_by_interval(trend_hazards) / interval_hazards
        scales = np.clip(scales, 1 / _MAX_TREND_RATIO, _MAX_TREND_RATIO)
        return _compute_class_probabilities(grid, self.hazards * scales[grid.interval_indices[1:]])

    @cached_property
    def tail(self) -> Tail:
        """The reference interval and the floors of equation (ratio)."""
        has_events = np.append(True, self.event_counts[1:].sum(axis=1) > 0)
        reference_interval = int(np.flatnonzero(has_events)[-1])
        start, stop = self.grid.edge_indices[reference_interval : reference_interval + 2]
        at_risk_count = max(self.curve.at_risk_counts[start:stop].max(), 1.0)
        ratio_floors = 1 / at_risk_count / (1 + self.event_counts[reference_interval]) ** 2
        return Tail(reference_interval, ratio_floors)

    @cached_property
    def hazard_posterior(self) -> Gamma:
        """The posterior of `hazards`: equation (gamma).

        Each interval has one pseudo-event, spread over its time, so that no hazard is exactly 0.
        """
        knots = self.grid.knots
        widths = np.diff(knots, prepend=0.0) * (knots <= self.grid.follow_up)
        intervals = np.searchsorted(self.grid.edges, knots)
        interval_widths = np.maximum(np.bincount(intervals, widths), 1e-300)
        pseudo_counts = widths / interval_widths[intervals] / self.grid.exit_count
        max_at_risk = np.ones(intervals[-1] + 1)
        np.maximum.at(max_at_risk, intervals, self.curve.at_risk_counts)
        shape = self.curve.counts_by_exit + pseudo_counts[:, None]
        if self.interpolation_variances is not None:
            totals = np.bincount(intervals, shape.sum(axis=1))[intervals]
            shape /= (1 + totals * self.interpolation_variances[intervals])[:, None]
        return Gamma(self.hazards + (pseudo_counts / max_at_risk[intervals])[:, None], shape)

    def add_interpolation_error(self, spells: Spells) -> Self:
        """Return the baseline with the uncertainty of the times between visits: (interpolation)."""
        if not spells.has_intervals:
            return self
        grid, events = self.grid, spells[spells.event]
        lower, upper, _ = grid.locate_events(events)
        cumulative_counts = np.cumulative_sum(self.curve.event_counts, include_initial=True)
        bounds = cumulative_counts[np.append(grid.edge_indices, -1)]
        lower_counts, upper_counts = cumulative_counts[lower], cumulative_counts[upper]
        # The mean square of the fraction of an interval's events within one event's bounds.
        variances = np.zeros(len(bounds) - 1)
        for interval, (start, stop) in enumerate(pairwise(bounds)):
            overlaps = upper_counts.clip(start, stop) - lower_counts.clip(start, stop)
            weights = events.weight * overlaps / (upper_counts - lower_counts + 1e-300)
            fractions = events.is_interval * overlaps / (stop - start + 1e-300)
            variances[interval] = weights @ fractions**2 / (weights.sum() + 1e-300)
        return replace(self, interpolation_variances=variances * _INTERPOLATION_LOG_SD**2 / 4)

    @cached_property
    def rate_posterior(self) -> Gamma:
        """The posterior of each exit's constant hazard rate after the follow-up."""
        grid, curve = self.grid, self.curve
        later_event_counts = np.cumsum(curve.event_counts[::-1])
        start_by_events = max(int(np.count_nonzero(later_event_counts > _RATE_EVENT_COUNT)) - 1, 0)
        start_by_time = int(grid.count_knots(_RATE_WINDOW_START * grid.follow_up))
        window = slice(min(start_by_events, start_by_time), int(grid.count_knots(grid.follow_up)))

        mean_at_risk = curve.at_risk_counts - curve.event_counts / 2
        exposure = mean_at_risk[window] @ np.diff(grid.knots, prepend=0.0)[window]
        # Half a pseudo-event in all is Jeffreys' prior for the total rate.
        event_counts = curve.counts_by_exit[window].sum(axis=0) + 0.5 / grid.exit_count
        return Gamma(
            mean=event_counts / max(exposure, 1e-300),
            shape=1 / (1 / event_counts + _RATE_LOG_SD**2),
        )

    @cached_property
    def weights(self) -> WeightTable:
        """The weight table of the point estimate, as a single draw."""
        return self._build_weights(self.hazards[None], self.rate_posterior.mean[None])

    @cached_property
    def posterior_mean_weights(self) -> WeightTable:
        """The weight table of the posterior mean hazards, as a single draw."""
        return self._build_weights(self.hazard_posterior.mean[None], self.rate_posterior.mean[None])

    def draw_weights(self, draw_count: int, random_state: np.random.RandomState) -> WeightTable:
        """Return a weight table with `draw_count` draws from the posterior."""
        hazards = self.hazard_posterior.draw_samples(draw_count, random_state)
        rates = self.rate_posterior.draw_samples(draw_count, random_state)
        return self._build_weights(hazards, rates)

    def _build_weights(self, hazards: np.ndarray, rates: np.ndarray) -> WeightTable:
        """Return the weight table for draws of `hazards` and of the `rates` after the follow-up."""
        tail_start = self.grid.tail_start
        fractions = _compute_fractions(self.grid, hazards)
        mean_ratios = self.tail_ratios
        if mean_ratios is None:
            marginal_ratios = self.tail.compute_hazard_ratios(self.class_probabilities)
            mean_ratios = np.broadcast_to(marginal_ratios, fractions.shape[1:])

        increments = hazards[:, tail_start:] / mean_ratios[tail_start:-1]
        if self.curve.reaches_zero:
            increments[:, -1:] *= _TERMINAL_HAZARD_SCALE
        tail_hazards = np.zeros(fractions.shape)
        np.cumsum(increments, axis=1, out=tail_hazards[:, tail_start + 1 :])
        return WeightTable(self.grid, self.tail, fractions, tail_hazards, rates / mean_ratios[-1])

    @cached_property
    def outcome_weights(self) -> np.ndarray:
        """Equation (allowed): a row for censoring at each knot index, then one for each class."""
        last_edge_index = self.grid.edge_indices[-1]
        rows = np.vstack([self.weights.class_weights, np.eye(self.grid.class_count)])
        open_survival = np.exp(-np.cumsum(self.hazards[last_edge_index:].sum(axis=1)))
        open_rows = slice(last_edge_index + 1, len(self.grid.knots) + 1)
        rows[open_rows, -1] = np.maximum(open_survival, MIN_OUTCOME_WEIGHT)
        return rows

    def compute_interval_weights(self, intervals: EventIntervals) -> np.ndarray:
        """Return the pooled P(interval and exit | class), intervals by classes: (allowed)."""
        grid, (lower, upper, exits) = self.grid, intervals
        rows = self.outcome_weights[lower] - self.outcome_weights[upper]
        rows *= grid.class_exits == exits[:, None]
        last_edge_index = grid.edge_indices[-1]
        open_masses = _compute_event_masses(self.hazards[last_edge_index:])
        open_incidence = np.pad(np.cumsum(open_masses, axis=0), [(last_edge_index + 1, 0), (0, 0)])
        rows[:, -1] = open_incidence[upper, exits] - open_incidence[lower, exits]
        last_classes = np.searchsorted(grid.edge_indices[1:], upper) * grid.exit_count + exits
        rows[np.arange(len(rows)), last_classes.clip(max=grid.class_count - 1)] += (
            MIN_OUTCOME_WEIGHT
        )
        return rows

    def get_class_survival(self, times: ArrayLike) -> np.ndarray:
        """Return the pooled P(T > t | class), with the classes along a new last axis."""
        return self.outcome_weights[self.grid.count_knots(times)]


def _compute_event_masses(hazards: np.ndarray) -> np.ndarray:
    """Return the Aalen-Johansen increments for cumulative-hazard increments, knots by exits."""
    total_hazards = -np.expm1(-hazards.sum(axis=-1))  # a sum over the exits could round above 1
    return compute_product_limit(discretize_hazards(hazards), total_hazards).increments


def _compute_class_probabilities(grid: TimeGrid, hazards: np.ndarray) -> np.ndarray:
    """Return the strictly positive class probabilities implied by `hazards`, knots by exits."""
    closed_hazards = hazards[: grid.edge_indices[-1]]
    closed_masses = grid.sum_by_interval(_compute_event_masses(closed_hazards))
    masses = np.append(closed_masses, np.exp(-closed_hazards.sum()))
    masses = np.maximum(masses, _MIN_CLASS_PROBABILITY)
    return masses / masses.sum()


def _compute_fractions(grid: TimeGrid, hazards: np.ndarray) -> np.ndarray:
    """Return equation (share) for draws of `hazards`, as draws by knot indices by exits.

    A class without events keeps all its probability until its upper edge.
    """
    fractions = np.zeros((len(hazards), len(grid.knots) + 1, grid.exit_count))
    for start, stop in pairwise(grid.edge_indices):
        masses = _compute_event_masses(hazards[:, start:stop])
        later_masses = np.cumsum(masses[:, ::-1], axis=1)[:, ::-1]
        class_masses = later_masses[:, :1]
        is_empty = class_masses == 0
        fractions[:, start + 1 : stop] = (later_masses[:, 1:] + is_empty) / (
            class_masses + is_empty
        )
    fractions[:, 0] = 1
    return fractions
