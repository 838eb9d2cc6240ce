"""The time grid: the edges that define the classes, and the knots that subdivide them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from bayes_cnb._runtime.errors import MAX_CLASSES, InputError, check_limit
from bayes_cnb.io.columns import format_intervals
from bayes_cnb.spells.life_table import LifeTable
from bayes_cnb.spells.product_limit import SurvivalCurve, factorize_sorted, find_quantile_indices
from bayes_cnb.spells.schema import MAX_EXITS
from bayes_cnb.spells.spells import Spells
from bayes_cnb.spells.time_units import round_times

_MIN_INTERVAL_EVENTS = 3
_MIN_SURVIVOR_COUNT = 10  # spells observed to survive past the last edge
_MAX_SURVIVOR_DIVISOR = 20  # in small data, 1/20 of the largest risk set is enough
_RISK_SET_OFFSET = 1_000  # risk sets well below this size do not affect the quantile edges
_MAX_OUTCOME_ROWS = 2**16  # row indices are uint16
_MAX_INTERVAL_WEIGHTS = 2_000_000  # distinct event intervals times classes


class EventIntervals(NamedTuple):
    """Events by `exit` after the knot index `lower`, and by the knot index `upper`."""

    lower: np.ndarray
    upper: np.ndarray
    exit: np.ndarray


@dataclass(frozen=True)
class Outcomes:
    """Each cell's row indices into `Likelihood.outcome_weights`."""

    outcome: np.ndarray
    entry: np.ndarray  # empty without delayed entry
    intervals: EventIntervals | None = None  # one for each row after those of the classes

    def __iter__(self) -> Iterator[np.ndarray]:
        """Yield the arrays that have an element for each cell, as the kernels take them."""
        return iter((self.outcome, self.entry))

    def select_cells(self, indices: np.ndarray) -> Self:
        """Return the outcomes of the cells at `indices`."""
        entry = self.entry[indices] if len(self.entry) else self.entry
        return replace(self, outcome=self.outcome[indices], entry=entry)


@dataclass(frozen=True)
class TimeGrid:
    """The partition of durations and exits into classes.

    Interval k is (edges[k − 1], edges[k]], and has one class for each exit. The last class, after
    the last edge, is open. The *knot index* of a time is the number of knots at or before it.
    """

    edges: np.ndarray
    knots: np.ndarray  # the step times of the baseline hazard, which include the edges
    follow_up: float
    exits: tuple[str, ...] = ()  # empty without competing exits
    truncation_time: float = 0.0  # earlier risk sets were too small to use
    resolution: float = 0.0  # the length of a day, if the durations are whole calendar days

    @property
    def exit_count(self) -> int:
        """The number of classes in each closed interval."""
        return len(self.exits) or 1

    @property
    def class_count(self) -> int:
        return len(self.edges) * self.exit_count + 1

    @property
    def class_intervals(self) -> np.ndarray:
        """The interval index of each class; len(edges) for the open class."""
        return np.arange(self.class_count) // self.exit_count

    @property
    def class_exits(self) -> np.ndarray:
        """The exit index of each class; 0 for the open class."""
        return np.arange(self.class_count) % self.exit_count

    @property
    def labels(self) -> list[str]:
        """The display name of each class."""
        *closed_labels, open_label = format_intervals(self.edges)
        if self.exits:
            closed_labels = [f"{exit}, {label}" for label in closed_labels for exit in self.exits]
        return [*closed_labels, open_label]

    @cached_property
    def edge_indices(self) -> np.ndarray:
        """0, followed by the knot index of each edge."""
        return np.append(0, self.count_knots(self.edges))

    @cached_property
    def tail_start(self) -> int:
        """The knot index of the last edge, or of the end of the follow-up if that is earlier."""
        return int(min(self.edge_indices[-1], self.count_knots(self.follow_up)))

    @cached_property
    def interval_indices(self) -> np.ndarray:
        """The closed interval of each knot index; the last one for indices in the open class."""
        return np.searchsorted(self.edge_indices[1:-1], np.arange(len(self.knots) + 1))

    def count_knots(self, times: ArrayLike) -> np.ndarray:
        """Return the knot index of each of `times`."""
        return np.searchsorted(self.knots, times, "right")

    def sum_by_interval(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, knots by exits, into closed intervals by exits."""
        return np.add.reduceat(values[: self.edge_indices[-1]], self.edge_indices[:-1], axis=0)

    def classify_spells(self, spells: Spells) -> Outcomes:
        """Return the rows of equation (allowed) for each spell's outcome and entry.

        A spell that ends by `truncation_time` enters and is censored there, so it contributes 0.
        """
        min_index = int(self.count_knots(self.truncation_time)) if self.truncation_time else 0
        outcome = self._classify_outcomes(spells, min_index)
        intervals = self._classify_intervals(spells, outcome) if spells.has_intervals else None
        if spells.entry is None:
            entry = np.full(len(spells) if min_index else 0, min_index, np.uint16)
            return Outcomes(outcome, entry, intervals)
        times, time_indices = factorize_sorted(spells.entry)
        entry_rows = np.maximum(self.count_knots(times) * (times > 0), min_index)
        return Outcomes(outcome, entry_rows.astype(np.uint16)[time_indices], intervals)

    def locate_events(self, spells: Spells) -> EventIntervals:
        """Return the knots that the event of each of `spells` allows: at least one."""
        first_knots = np.searchsorted(self.knots, spells.duration)
        lower_bounds = np.maximum(spells.lower_bounds, self.truncation_time)
        lower = np.minimum(self.count_knots(lower_bounds), first_knots).clip(
            max=len(self.knots) - 1
        )
        upper = np.maximum(self.count_knots(spells.duration), lower + 1)
        return EventIntervals(lower, upper, 0 * lower if spells.exit is None else spells.exit)

    def _classify_intervals(self, spells: Spells, outcome: np.ndarray) -> EventIntervals | None:
        """Return the distinct event intervals that span an edge, and write their `outcome` rows.

        An interval inside one class has the row of that class, as an exact event does.
        """
        first_edges = np.searchsorted(self.edges, spells.lower_bounds, "right")
        spans_edge = first_edges < np.searchsorted(self.edges, spells.duration)
        cells = np.flatnonzero(spans_edge & (outcome > len(self.knots)))
        if not len(cells):
            return None
        lower, upper, exits = self.locate_events(spells[cells])
        first_row = len(self.knots) + 1 + self.class_count
        max_count = min(_MAX_OUTCOME_ROWS - first_row, _MAX_INTERVAL_WEIGHTS // self.class_count)
        shape = (len(self.knots) + 1, len(self.knots) + 1, MAX_EXITS)
        # If the intervals are too many, their bounds are rounded outward to every second knot, etc.
        for stride in 2 ** np.arange(len(self.knots).bit_length() + 1):
            bounds = lower - lower % stride, np.minimum(upper + -upper % stride, len(self.knots))
            keys, rows = factorize_sorted(np.ravel_multi_index((*bounds, exits), shape))
            if len(keys) <= max_count:
                break
        outcome[cells] = first_row + rows
        return EventIntervals(*np.unravel_index(keys, shape))

    def _classify_outcomes(self, spells: Spells, min_index: int) -> np.ndarray:
        # The lookup table has a row for each distinct duration: censoring, then each exit.
        times, lookup_indices = factorize_sorted(spells.duration)
        first_classes = np.searchsorted(self.edges, times)[:, None] * self.exit_count
        classes = np.minimum(first_classes + np.arange(self.exit_count), self.class_count - 1)
        censoring_rows = np.maximum(self.count_knots(times), min_index)
        lookup = np.column_stack([censoring_rows, len(self.knots) + 1 + classes])
        if min_index:
            lookup[times <= self.truncation_time] = min_index

        lookup_indices *= self.exit_count + 1
        lookup_indices += spells.event
        if spells.exit is not None and self.exits:
            lookup_indices += spells.exit * spells.event
        return lookup.astype(np.uint16).ravel()[lookup_indices]

    def validate_horizons(self, times: ArrayLike) -> np.ndarray:
        """Return `times` as an array; raise InputError if one lies outside the follow-up."""
        horizons = validate_times(times, "times")
        if len(horizons) == 0 or (horizons < 0).any():
            raise InputError(f"`times` must be one or more non-negative numbers: found {horizons}.")
        if (is_too_short := (horizons > 0) & (horizons < self.resolution * (1 - 1e-6))).any():
            raise InputError(
                f"the horizon {horizons[is_too_short][0]:g} is shorter than a day, and the model "
                "counts calendar days. Fit timestamps with `unit` set to 'hours' or 'minutes'."
            )
        if horizons.max() > self.follow_up:
            raise InputError(
                f"the horizon {horizons.max():g} is past the longest follow-up in training, "
                f"{self.follow_up:g}. Pass a horizon of at most {self.follow_up:g}."
            )
        return horizons


def validate_times(values: ArrayLike, name: str) -> np.ndarray:
    """Return the parameter `name` as a rounded 1-D array; raise InputError unless it is finite."""
    try:
        is_temporal = np.asarray(values).dtype.kind in "mM"  # would convert in an arbitrary unit
        times = np.array(np.nan if is_temporal else values, float, ndmin=1)
    except TypeError, ValueError:
        times = np.array([np.nan])
    if times.ndim != 1 or not np.isfinite(times).all():
        raise InputError(f"`{name}` must be a list of finite numbers: found {values!r}.")
    return round_times(times)


def validate_edges(edges: ArrayLike, exit_count: int = 1) -> np.ndarray:
    """Return `edges` as an array; raise InputError unless they are non-negative and increasing."""
    times = validate_times(edges, "edges")
    check_limit(len(times) * exit_count + 1, MAX_CLASSES, "classes", "Pass fewer `edges`.")
    if len(times) == 0 or times[0] < 0 or (np.diff(times) <= 0).any():
        raise InputError(
            f"`edges` must be one or more increasing, non-negative numbers: found {times}. "
            "Sort them and remove duplicates, or omit `edges` to select them automatically."
        )
    return times


def compute_quantile_edges(curve: SurvivalCurve, interval_count: int) -> np.ndarray:
    """Return edges at quantiles of the event times, or at all of them if they are few enough."""
    final_survival = float(curve.get_survival(np.inf))
    has_events = curve.event_counts > 0
    edges = event_times = curve.times[has_events]
    if len(event_times) > interval_count:
        # Spells that survive the follow-up populate the open class, so it needs fewer events.
        max_quantile = 1 - (1 - final_survival) ** 2 / interval_count
        quantiles = np.linspace(0, max_quantile, interval_count)[1:]
        # Upweight late events, so that large data get narrower intervals at long durations.
        weights = curve.event_counts / np.cbrt(curve.at_risk_counts + _RISK_SET_OFFSET)
        edges = event_times[np.unique(find_quantile_indices(weights[has_events], quantiles))]
    is_open_class_empty = final_survival < 1e-9 and edges[-1] == event_times[-1]
    return edges[:-1] if is_open_class_empty and len(edges) > 1 else edges


def compute_spanning_edges(
    life_table: LifeTable, curve: SurvivalCurve, max_edge_count: int
) -> np.ndarray:
    """Return edges evenly spaced in equation (position), up to the last adequate risk set."""
    survivor_counts = curve.at_risk_counts - curve.event_counts
    min_survivors = min(_MIN_SURVIVOR_COUNT, curve.at_risk_counts.max() / _MAX_SURVIVOR_DIVISOR)
    candidates = np.flatnonzero(curve.event_counts)
    is_adequate = np.append(True, survivor_counts[candidates[1:]] >= min_survivors)
    candidates = candidates[: np.flatnonzero(is_adequate)[-1] + 1]
    times = curve.times[candidates]
    cumulative_events = np.cumsum(curve.event_counts)[candidates]
    positions = life_table.compute_positions(times, times[-1])

    # Edges are selected sequentially, because tied events can span several even intervals.
    edge_indices, previous_events, previous_position = [], 0.0, 0.0
    for remaining_count in range(max_edge_count, 1, -1):
        index = int(np.searchsorted(cumulative_events, previous_events + _MIN_INTERVAL_EVENTS))
        if len(times) - index > remaining_count:
            target_position = previous_position + (1 - previous_position) / remaining_count
            index = max(index, int(np.searchsorted(positions, target_position)))
        if index >= len(times) - 1:
            break
        if cumulative_events[-1] - cumulative_events[index] < _MIN_INTERVAL_EVENTS:
            break
        edge_indices.append(index)
        previous_events, previous_position = cumulative_events[index], positions[index]
    return times[[*edge_indices, -1]]
