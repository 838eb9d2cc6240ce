"""Predict class probabilities, survival, incidence and remaining duration for encoded rows."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from bayes_cnb._runtime.threads import CHUNK_ROWS, map_in_threads, split_rows
from bayes_cnb.likelihood.baseline import BaselineHazard, WeightTable
from bayes_cnb.likelihood.grid import TimeGrid
from bayes_cnb.likelihood.kernel import fill_class_probabilities
from bayes_cnb.likelihood.prediction_kernel import MIN_OPEN_CLASS_MASS, SURVIVAL, fill_predictions
from bayes_cnb.likelihood.tables import KernelTables
from bayes_cnb.spells.product_limit import find_quantile_indices

ROUNDING_FACTOR = 1 + 1e-13  # elapsed + horizon can round to just below a knot
_MIN_CHUNK_ROWS = 1_024

# The tail is integrated in segments, each spanning about this much cumulative baseline hazard.
_SEGMENT_HAZARD = 0.04
_MIN_SEGMENT_COUNT, _MAX_SEGMENT_COUNT = 8, 64


class PredictionQuery(NamedTuple):
    """A request for P(T > t | T > elapsed) or, with `exit`, P(that exit by t | T > elapsed)."""

    times: np.ndarray  # horizons, or rows by horizons; measured from the start of the spell
    elapsed: np.ndarray | None = None
    exit: int | None = None  # an index into `TimeGrid.exits`

    def select_rows(self, rows: slice | np.ndarray) -> Self:
        """Return the query restricted to `rows`."""
        times = self.times if self.times.ndim == 1 else self.times[rows]
        elapsed = None if self.elapsed is None else self.elapsed[rows]
        return self._replace(times=times, elapsed=elapsed)


class QueryPosition(NamedTuple):
    """A query's times on the grid. Column 0 is the elapsed time, and the others are the horizons.

    There is one row for each row of the query, or a single row if they are all equal.
    """

    knot_indices: np.ndarray
    excess_times: np.ndarray  # the time after the end of the follow-up


class Predictor(NamedTuple):
    """Paired draws of the tables and of the weight table. A point estimate is a single draw."""

    tables: KernelTables
    weights: WeightTable
    baseline: BaselineHazard

    @classmethod
    def from_logits(
        cls, logits: np.ndarray, baseline: BaselineHazard, weights: WeightTable | None = None
    ) -> Self:
        """Build from one stack of `logits` or draws of it; `weights` defaults to the estimate."""
        tables = KernelTables.from_logits(logits if logits.ndim == 3 else logits[None])
        return cls(tables, baseline.weights if weights is None else weights, baseline)

    @property
    def grid(self) -> TimeGrid:
        return self.baseline.grid

    @property
    def draw_count(self) -> int:
        return len(self.tables.factors)

    def select_draws(self, index: slice | np.ndarray) -> Self:
        """Return the predictor restricted to the draws at `index`."""
        tables = KernelTables(*(np.ascontiguousarray(draws[index]) for draws in self.tables))
        return self._replace(tables=tables, weights=self.weights.select_draws(index))


class Jacobian(NamedTuple):
    """Derivatives of predictions. The first two axes are rows and horizons."""

    logits: np.ndarray  # in each class logit
    # In three groups, each by exit: the fraction at the horizon, the fraction at the elapsed time,
    # and the cumulative tail hazard between them.
    baseline: np.ndarray


def predict_class_probabilities(logits: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return p(k | x), rows by classes: equation (bayes)."""
    tables = KernelTables.from_logits(logits)
    codes = np.ascontiguousarray(codes)
    probabilities = np.empty((codes.shape[1], logits.shape[1]))
    map_in_threads(
        lambda rows: fill_class_probabilities(*tables, codes, rows.start, probabilities[rows]),
        split_rows(len(probabilities)),
    )
    return probabilities


def locate_query(grid: TimeGrid, query: PredictionQuery) -> QueryPosition:
    """Return the positions of the elapsed time and of the horizons on `grid`."""
    # −1 precedes a knot at 0, so that spells of duration 0 are not conditioned away.
    elapsed = np.array([[-1.0]]) if query.elapsed is None else query.elapsed[:, None]
    horizons = np.maximum(np.atleast_2d(query.times), elapsed)
    times = np.column_stack([np.broadcast_to(elapsed, (len(horizons), 1)), horizons])
    knot_indices = grid.count_knots(np.minimum(times * ROUNDING_FACTOR, grid.follow_up))
    return QueryPosition(knot_indices, np.maximum(times - grid.follow_up, 0))


def predict_probability(
    predictor: Predictor, codes: np.ndarray, query: PredictionQuery
) -> np.ndarray:
    """Return equation (survival) or (incidence), draws by rows by horizons."""
    codes = np.ascontiguousarray(codes)
    row_count = codes.shape[1]
    predictions = np.empty((predictor.draw_count, row_count, query.times.shape[-1]))
    empty_jacobian = Jacobian(np.empty((0, 0, 0)), np.empty((0, 0, 0)))
    map_in_threads(
        lambda rows: _call_kernel(predictor, codes, query, rows, predictions, empty_jacobian),
        split_rows(row_count, max(CHUNK_ROWS // predictor.draw_count, _MIN_CHUNK_ROWS)),
    )
    return predictions


def predict_with_jacobian(
    predictor: Predictor, codes: np.ndarray, query: PredictionQuery
) -> tuple[np.ndarray, Jacobian]:
    """Return the predictions of a single-draw `predictor`, rows by horizons, and their Jacobian."""
    codes = np.ascontiguousarray(codes)
    shape = (codes.shape[1], query.times.shape[-1])
    predictions = np.empty((1, *shape))
    jacobian = Jacobian(
        logits=np.empty((*shape, predictor.grid.class_count)),
        baseline=np.zeros((*shape, 3 * predictor.grid.exit_count)),
    )
    _call_kernel(predictor, codes, query, slice(0, shape[0]), predictions, jacobian)
    return predictions[0], jacobian


def _call_kernel(
    predictor: Predictor,
    codes: np.ndarray,
    query: PredictionQuery,
    rows: slice,
    out: np.ndarray,
    jacobian: Jacobian,
) -> None:
    weights, grid = predictor.weights, predictor.grid
    position = locate_query(grid, query.select_rows(rows))
    exit = SURVIVAL if query.exit is None else query.exit
    fill_predictions(
        *predictor.tables, codes,
        weights.fractions, weights.tail_hazards, weights.rates, grid.interval_indices,
        weights.tail.ratio_floors, grid.tail_start, weights.tail.reference_interval,
        *position, exit, rows.start, rows.stop,
        out, *jacobian,
    )  # fmt: skip


def predict_quantile(
    predictor: Predictor,
    codes: np.ndarray,
    elapsed: np.ndarray | None,
    survival_level: float | np.ndarray,
) -> np.ndarray:
    """Return the first t with P(T > t | T > elapsed) ≤ `survival_level`; NaN past the follow-up."""

    def predict_survival(query: PredictionQuery) -> np.ndarray:
        return predict_probability(predictor, codes, query)[0]

    shape, survival_levels = (codes.shape[1], 1), np.reshape(survival_level, (-1, 1))
    return find_quantile(predictor.grid, predict_survival, shape, elapsed, survival_levels)[:, 0]


def find_quantile(
    grid: TimeGrid,
    predict_survival: Callable[[PredictionQuery], np.ndarray],
    shape: tuple[int, int],
    elapsed: np.ndarray | None,
    survival_level: float | np.ndarray,
) -> np.ndarray:
    """Return the first knot with `predict_survival` ≤ `survival_level`, or NaN: rows by curves."""
    knots = grid.knots[: grid.count_knots(grid.follow_up)]
    # A binary search for the number of knots that precede each row's quantile.
    knot_counts = np.zeros(shape, int)
    for step in 2 ** np.arange(len(knots).bit_length())[::-1]:
        trial_counts = np.minimum(knot_counts + step, len(knots))
        survival = predict_survival(PredictionQuery(knots[trial_counts - 1], elapsed))
        knot_counts = np.where(survival > survival_level * (1 + 1e-12), trial_counts, knot_counts)
    return np.append(knots, np.nan)[knot_counts]


def predict_restricted_mean(
    probabilities: np.ndarray, baseline: BaselineHazard, elapsed: np.ndarray, limit: float
) -> np.ndarray:
    """Return E[min(T, limit) − elapsed | T > elapsed], or 0 where `elapsed` exceeds `limit`.

    `elapsed` has one value, or one for each row. The value −1 does not condition on T > 0.
    """
    grid, weights = baseline.grid, baseline.weights
    step_times = np.append(0.0, grid.knots)
    tail_time = step_times[grid.tail_start]
    start_times = np.clip(elapsed, 0, limit)
    class_weights = weights.class_weights[: grid.tail_start + 1]

    end_areas = integrate_steps(step_times, class_weights, np.array([min(limit, tail_time)]))
    start_areas = integrate_steps(step_times, class_weights, np.minimum(start_times, tail_time))
    area = np.einsum("...k,...k->...", probabilities, end_areas - start_areas)
    if limit > tail_time:
        ratios = weights.tail.compute_hazard_ratios(probabilities)
        tail_area = _integrate_tail(ratios, baseline, np.maximum(start_times, tail_time), limit)
        area += (probabilities @ class_weights[-1] + MIN_OPEN_CLASS_MASS) * tail_area

    start_weights = weights.get_survival_weights(grid.count_knots(elapsed))
    start_survival = np.einsum("...k,...k->...", probabilities, start_weights)
    return area / (start_survival + MIN_OPEN_CLASS_MASS)


def _integrate_tail(
    ratios: np.ndarray, baseline: BaselineHazard, start_times: np.ndarray, limit: float
) -> np.ndarray:
    """Return ∫ exp(−ratios · tail hazard since `start_times`) dt, from then to `limit`.

    Within each segment, the cumulative hazard is approximated by its mean.
    """
    step_times = np.append(0.0, baseline.grid.knots)
    tail_hazards = baseline.weights.tail_hazards[0]
    start_hazards = tail_hazards[baseline.grid.count_knots(start_times)]
    boundaries = _find_segment_boundaries(baseline)

    area = np.zeros(len(ratios))
    lower_times = start_times
    lower_integrals = integrate_steps(step_times, tail_hazards, start_times)
    for boundary in [*boundaries[boundaries < limit], limit]:
        upper_times = np.maximum(start_times, boundary)
        integral = integrate_steps(step_times, tail_hazards, np.array([boundary]))
        upper_integrals = np.where((start_times < boundary)[:, None], integral, lower_integrals)
        widths = upper_times - lower_times
        mean_hazards = (upper_integrals - lower_integrals) / np.maximum(widths, 1e-300)[:, None]
        hazards = np.maximum(mean_hazards - start_hazards, 0)
        area += widths * np.exp(-(ratios * hazards).sum(axis=1))
        lower_times, lower_integrals = upper_times, upper_integrals
    return area


def _find_segment_boundaries(baseline: BaselineHazard) -> np.ndarray:
    """Return knots that split the tail into segments of about equal cumulative hazard."""
    tail_start = baseline.grid.tail_start
    hazards = np.minimum(baseline.hazards[tail_start:].sum(axis=1), 1)
    event_times = baseline.grid.knots[tail_start:][hazards > 0]
    hazards = hazards[hazards > 0]
    segment_count = int(
        np.clip(hazards.sum() / _SEGMENT_HAZARD, _MIN_SEGMENT_COUNT, _MAX_SEGMENT_COUNT)
    )
    if len(event_times) <= segment_count:
        return event_times
    quantiles = np.linspace(0, 1, segment_count + 1)
    return event_times[np.unique(find_quantile_indices(hazards, quantiles))]


def integrate_steps(step_times: np.ndarray, heights: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return ∫₀ᵗ at `times` of the step functions equal to heights[i] from step_times[i] on."""
    widths = np.diff(step_times[: len(heights)])
    areas = np.zeros(heights.shape)
    np.cumsum(widths[:, None] * heights[:-1], axis=0, out=areas[1:])
    indices = np.minimum(np.searchsorted(step_times, times, "right"), len(heights)) - 1
    return areas[indices] + (times - step_times[indices])[:, None] * heights[indices]
