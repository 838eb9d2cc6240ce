"""The life table of all spells, and its curve on a bounded set of knots, empirical or smoothed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bayes_cnb.spells.product_limit import (
    MIN_SPELL_COUNT,
    ImputedEvents,
    SurvivalCurve,
    factorize_sorted,
    find_quantile_indices,
    impute_events,
    interpolate_counts,
)
from bayes_cnb.spells.spells import Spells

_MAX_EXACT_KNOTS = 8_192  # distinct event times that an empirical curve keeps exactly
_MAX_INTEGER_KNOTS = 4_096  # up to this follow-up, integer durations get a knot at every integer
_MAX_SUBDIVIDED_FOLLOW_UP = 100  # up to it, integer intervals get a knot at every tenth
_MAX_HEAPED_KNOTS = 2_048  # knots at times where many spells end together
_SEGMENT_COUNT = 40  # of the follow-up; the scale of smoothing between the trend and single knots
_TERMINAL_HAZARD = 40  # integrated over one step, it leaves a survival below machine precision


@dataclass(frozen=True)
class LifeTable:
    """The weighted counts of exits, censorings and delayed entries at the increasing `times`."""

    times: np.ndarray
    exit_counts: np.ndarray  # times by exits
    censored_counts: np.ndarray
    entry_counts: np.ndarray
    imputed: ImputedEvents | None = None  # the part of `exit_counts` that is interval-censored

    @classmethod
    def from_spells(
        cls,
        spells: Spells,
        exit_count: int = 1,
        weight_scale: float = 1.0,
        nonparametric: bool = True,
    ) -> Self:
        """Tabulate `spells`. `weight_scale` converts their weights to effective sample size.

        Interval-censored events are imputed by `impute_events`, which takes `nonparametric`.
        """
        delayed_rows, all_times = np.zeros(0, int), spells.duration
        if spells.entry is not None:
            delayed_rows = np.flatnonzero(spells.entry)
            all_times = np.append(all_times, spells.entry[delayed_rows])
        imputed, weights = None, spells.weight
        if spells.has_intervals:
            imputed = impute_events(spells, exit_count, nonparametric, weight_scale)
            all_times, weights = np.append(all_times, imputed.times), weights * ~spells.is_interval
        times, time_indices = factorize_sorted(all_times)
        duration_indices, entry_indices, imputed_indices = np.split(
            time_indices, [len(spells), len(spells) + len(delayed_rows)]
        )
        entry_counts = np.bincount(entry_indices, spells.weight[delayed_rows], len(times))

        state_count = exit_count + 1  # state 0 is censoring, and state e + 1 is exit e
        flat_indices = duration_indices * state_count + spells.event
        if spells.exit is not None:
            flat_indices += spells.exit * spells.event
        flat_counts = np.bincount(flat_indices, weights, len(times) * state_count)
        counts = weight_scale * flat_counts.reshape(len(times), -1)
        if imputed is not None:
            counts[imputed_indices, 1:] += imputed.counts
        return cls(times, counts[:, 1:], counts[:, 0], weight_scale * entry_counts, imputed)

    @cached_property
    def event_counts(self) -> np.ndarray:
        """The events at each time, excluding those up to a positive `truncation_time`."""
        is_truncated = (self.times <= self.truncation_time) & (self.truncation_time > 0)
        return np.where(is_truncated, 0, self.exit_counts.sum(axis=1))

    @cached_property
    def at_risk_counts(self) -> np.ndarray:
        """The count at risk at time 0, followed by the count just after each time."""
        net_removals = self.exit_counts.sum(axis=1) + self.censored_counts - self.entry_counts
        return np.maximum(np.append(np.cumsum(net_removals[::-1])[::-1], 0), 0)

    @cached_property
    def truncation_time(self) -> float:
        """The first time at which the risk set is too large for one spell to dominate the curve."""
        min_at_risk = min(MIN_SPELL_COUNT, self.at_risk_counts.max() / 100)
        time = float(np.append(0, self.times)[np.argmax(self.at_risk_counts >= min_at_risk)])
        return time if self.exit_counts[self.times > time].any() else 0.0

    @cached_property
    def follow_up(self) -> float:
        """The longest duration, rounded up to four digits so that it identifies no person."""
        max_duration = float(self.times[-1])
        if self._has_integer_times or float(f"{max_duration:.3e}") == max_duration:
            return max_duration
        step = 10 ** (np.floor(np.log10(max_duration)) - 3)
        return float(f"{np.ceil(max_duration / step) * step:.3e}")

    def compute_positions(self, times: np.ndarray, end_time: float) -> np.ndarray:
        """Map `times` to 0 at `truncation_time` and 1 at `end_time`: equation (position)."""
        table_offsets = self.times - self.truncation_time
        offsets = np.clip(times - self.truncation_time, 0, None)
        span = max(end_time - self.truncation_time, 1e-300)

        cumulative_events = np.cumsum(self.event_counts)
        total_events = max(np.interp(span, table_offsets, cumulative_events), 1e-300)
        event_fractions = np.interp(offsets, table_offsets, cumulative_events) / total_events

        first_percentile = table_offsets[find_quantile_indices(self.event_counts, 0.01)]
        time_scale = max(first_percentile / 3, span / 10_000)
        log_fractions = np.log1p(offsets / time_scale) / np.log1p(span / time_scale)
        return event_fractions / 2 + offsets / span / 4 + log_fractions / 4

    def select_knots(self, edges: np.ndarray | None, exact: bool) -> np.ndarray:
        """Return a grid of round times, the `edges`, and the times at which many spells end.

        If `exact`, every event time is a knot, unless there are more than 8,192 of them.
        """
        event_counts = self.event_counts
        if self.imputed is not None:  # the times of visits
            event_counts = event_counts.copy()
            visit_indices = np.searchsorted(self.times, self.imputed.times)
            event_counts[visit_indices] += self.imputed.bound_counts
        if self._has_integer_times and self.follow_up <= _MAX_INTEGER_KNOTS:
            is_coarse = self.imputed is not None and self.follow_up <= _MAX_SUBDIVIDED_FOLLOW_UP
            subdivisions = 10 if is_coarse else 1
            grid = np.arange(1, subdivisions * self.follow_up + 1) / subdivisions
        else:
            grid = self._build_grid(1_024 if event_counts.sum() > 500 else 256)
        is_knot = event_counts > 0
        if not exact or is_knot.sum() > _MAX_EXACT_KNOTS:
            is_knot = event_counts >= MIN_SPELL_COUNT
            if is_knot.sum() > _MAX_HEAPED_KNOTS:
                is_knot = event_counts > np.sort(event_counts)[-_MAX_HEAPED_KNOTS]
            is_knot[0] |= self.times[0] == 0 and event_counts[0] > 0
        last_time = self.times[-1] if exact else self.follow_up
        edges = np.empty(0) if edges is None else edges
        return np.unique(np.r_[grid[grid < last_time], last_time, self.times[is_knot], edges])

    def align_edges(self, edges: np.ndarray, knots: np.ndarray) -> np.ndarray:
        """Return `edges`, each moved back to a visit if most events are interval-censored.

        Between visits that all spells share, an edge would leave its two classes unidentified.
        """
        if self.imputed is None or 2 * self.imputed.counts.sum() < self.exit_counts.sum():
            return edges
        visits = self.imputed.times[self.imputed.bound_counts > 0]
        visits = visits[visits > self.truncation_time]
        previous_visits = visits[np.maximum(np.searchsorted(visits, edges, "right") - 1, 0)]
        return np.unique(knots[np.searchsorted(knots, previous_visits)])

    def build_curve(self, knots: np.ndarray) -> SurvivalCurve:
        """Return the Kaplan-Meier curve on `knots`.

        An event moves to the next knot; a censoring or an entry moves to the previous knot.
        """
        censoring_bins = np.searchsorted(knots, self.times, "right")
        exit_counts = self._sum_exits(knots, self.event_counts > 0)
        event_counts = exit_counts.sum(axis=1)
        net_censored = self.censored_counts - self.entry_counts
        net_removals = np.bincount(censoring_bins, net_censored, len(knots) + 1)[1:]
        net_removals += self._sum_exits(knots, np.ones(len(self.times), bool)).sum(axis=1)
        at_risk_counts = np.maximum(np.cumsum(net_removals[::-1])[::-1], event_counts)
        at_risk_counts = np.where(knots < self.truncation_time, 0, at_risk_counts)
        return SurvivalCurve(knots, event_counts, at_risk_counts, exit_counts)

    def _sum_exits(self, knots: np.ndarray, is_included: np.ndarray) -> np.ndarray:
        """Return the exits at the included times as knots by exits, imputed ones interpolated."""
        counts = self.exit_counts * is_included[:, None]
        sums = np.zeros((len(knots), counts.shape[1]))
        if (imputed := self.imputed) is not None:
            rows = np.searchsorted(self.times, imputed.times)
            step_counts = imputed.counts * (is_included[rows] & ~imputed.is_point_mass)[:, None]
            counts[rows] -= step_counts
            sums = interpolate_counts(imputed.times, step_counts, knots)
        bins = np.searchsorted(knots, self.times)
        columns = [np.bincount(bins, column, len(knots) + 1)[:-1] for column in counts.T]
        return sums + np.column_stack(columns)

    @cached_property
    def _has_integer_times(self) -> bool:
        return bool((self.times % 1 == 0).all())

    def _build_grid(self, size: int) -> np.ndarray:
        """Return `size` times with equally spaced positions, each rounded to the local spacing."""
        span = self.follow_up - self.truncation_time
        fractions = np.union1d(np.linspace(0, 1, 2_000), np.geomspace(1e-7, 1, 2_000))
        dense_times = self.truncation_time + span * fractions
        positions = self.compute_positions(dense_times, dense_times[-1])
        grid = np.interp(np.linspace(0, 1, size + 1), positions, dense_times)

        spacings = np.maximum(np.diff(grid), 1e-9 * grid[1:] + 1e-300)
        decimals = -np.round(np.log10(spacings))
        scale = 10.0 ** (np.minimum(decimals, 0) if self._has_integer_times else decimals)
        multiples = np.round(grid[1:] * scale)
        # A negative power of ten is inexact in binary, so multiply by its exact reciprocal.
        grid = np.where(scale < 1, multiples * np.round(1 / scale), multiples / scale)
        return grid[grid > 0]


def smooth_hazards(
    life_table: LifeTable, empirical_curve: SurvivalCurve, edges: np.ndarray
) -> tuple[SurvivalCurve, np.ndarray]:
    """Shrink the hazards toward a Poisson regression trend, by credibility: equation (pooled).

    Return the smoothed curve, and the trend's hazards integrated over each step, knots by exits.
    """
    knots, exit_counts = empirical_curve.times, empirical_curve.counts_by_exit
    widths = np.diff(knots, prepend=0.0)
    widths[0] = widths[0] or (widths[1] if len(knots) > 1 else 1.0)  # for spells that end at 0
    widths[knots > life_table.follow_up] = 0
    positions = life_table.compute_positions(knots, life_table.follow_up)
    segments = np.unique(np.ceil(positions * _SEGMENT_COUNT), return_inverse=True)[1]
    exposures = _compute_exposures(empirical_curve)
    midpoints = np.maximum(knots - widths / 2, max(life_table.truncation_time, widths[0] / 4))
    basis = _build_trend_basis(midpoints, positions)

    hazards, trends = np.empty((2, *exit_counts.shape))
    for exit_index, counts in enumerate(exit_counts.T):
        trend = widths * _fit_poisson_rates(counts, exposures * widths, basis)
        trends[:, exit_index] = trend
        hazards[:, exit_index] = _shrink_to_trend(counts, exposures, trend, segments)

    # A closed interval with no events, where many are expected, has a structural zero hazard.
    intervals = np.searchsorted(edges, knots)
    observed_counts = np.bincount(intervals, empirical_curve.event_counts)
    expected_counts = np.bincount(intervals, exposures * trends.sum(axis=1))
    is_gap = (observed_counts == 0) & (expected_counts > MIN_SPELL_COUNT)
    hazards[is_gap[intervals] & (intervals < len(edges))] = 0
    if empirical_curve.reaches_zero:
        hazards[-1] = _TERMINAL_HAZARD * exit_counts[-1] / empirical_curve.event_counts[-1]

    # Interpolating between the ends of segments hides the durations of individual spells.
    anchors = np.flatnonzero(np.diff(segments, append=-1) | np.diff(segments, prepend=-1))
    at_risk_counts = np.interp(knots, knots[anchors], empirical_curve.at_risk_counts[anchors])
    at_risk_counts = np.maximum(at_risk_counts, 1.0)
    total_hazards = np.maximum(hazards.sum(axis=1, keepdims=True), 1e-300)
    fitted_counts = at_risk_counts[:, None] * -np.expm1(-total_hazards) * hazards / total_hazards
    return SurvivalCurve(knots, fitted_counts.sum(axis=1), at_risk_counts, fitted_counts), trends


def _compute_exposures(curve: SurvivalCurve) -> np.ndarray:
    """Return exposures such that events / exposure is the hazard integrated over each step."""
    hazards = np.minimum(curve.hazards, 0.99)
    ratios = np.divide(hazards, -np.log1p(-hazards), out=np.ones(len(hazards)), where=hazards > 0)
    return curve.at_risk_counts * ratios


def _build_trend_basis(times: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return an intercept, log time and four cosines, each scaled by its prior deviation."""
    log_times = np.log(times)
    cosines = np.cos(np.pi * np.outer(np.minimum(positions, 1), np.arange(1, 5)))
    return np.column_stack(
        [np.full(len(times), 10.0), log_times - log_times.mean(), cosines / np.arange(2, 6)]
    )


def _fit_poisson_rates(counts: np.ndarray, exposures: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return the rates of a Poisson regression with standard normal priors, by damped Newton."""
    mean_rate = (counts.sum() + 0.5) / exposures.sum()
    coefficients = np.zeros(basis.shape[1])
    for _ in range(30):
        expected_counts = mean_rate * exposures * np.exp(basis @ coefficients)
        hessian = basis.T @ (expected_counts[:, None] * basis) + np.eye(len(coefficients))
        gradient = basis.T @ (counts - expected_counts) - coefficients
        step = np.linalg.solve(hessian, gradient)
        max_change = np.abs(basis @ step).max()
        coefficients += step / max(max_change / 2, 1)
        if max_change < 1e-4:
            break
    return mean_rate * np.exp(basis @ coefficients)


def _shrink_to_trend(
    counts: np.ndarray, exposures: np.ndarray, trend: np.ndarray, segments: np.ndarray
) -> np.ndarray:
    """Return one exit's hazards: segments shrink toward `trend`, and knots toward their segment."""
    segment_counts = np.bincount(segments, counts)
    segment_expected = np.bincount(segments, exposures * trend)
    segment_ratios = (segment_counts + 1e-9) / (segment_expected + 1e-9)
    one_group = np.zeros(len(segment_counts), int)
    segment_credibility = _compute_credibility(segment_counts, segment_expected, one_group)
    segment_hazards = trend * (1 + segment_credibility * (segment_ratios - 1))[segments]

    knot_expected = exposures * trend * segment_ratios[segments]
    knot_ratios = (counts + 1e-9) / (knot_expected + 1e-9)
    knot_credibility = _compute_credibility(counts, knot_expected, segments)
    return segment_hazards * (1 + knot_credibility * (knot_ratios - 1))


def _compute_credibility(
    counts: np.ndarray, expected_counts: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Return each count's credibility weight, 1 − 1 / (the Pearson dispersion of its group)."""
    is_informative = expected_counts > 1e-6
    squared_residuals = is_informative * (counts - expected_counts) ** 2
    chi_squares = np.bincount(groups, squared_residuals / np.maximum(expected_counts, 1e-6))
    degrees_of_freedom = np.maximum(np.bincount(groups, is_informative) - 1, 0)
    pooled_dispersion = (chi_squares.sum() + 3) / (degrees_of_freedom.sum() + 1)
    dispersions = (chi_squares + 4 * pooled_dispersion) / (degrees_of_freedom + 4)
    return (1 - 1 / np.maximum(dispersions, 1))[groups]
