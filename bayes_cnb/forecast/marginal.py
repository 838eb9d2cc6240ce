"""Marginal curves: measures of the mean prediction over a table or its groups, with intervals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from bayes_cnb._runtime.errors import InputError, check_limit, format_list
from bayes_cnb._runtime.threads import limit_blas_threads, map_with_progress, split_rows
from bayes_cnb.forecast import predictions
from bayes_cnb.forecast.batches import Batch, ScoringBatches
from bayes_cnb.forecast.fitted import PERTURBATION, Fitted, format_censoring_note
from bayes_cnb.forecast.predictions import get_exit_index, validate_elapsed
from bayes_cnb.forecast.register import index_groups
from bayes_cnb.inference.posterior import LaplacePosterior
from bayes_cnb.io.columns import get_column
from bayes_cnb.likelihood.grid import validate_times
from bayes_cnb.likelihood.prediction import PredictionQuery, integrate_steps, predict_probability
from bayes_cnb.likelihood.subsampling import Patterns
from bayes_cnb.spells.product_limit import SurvivalCurve, find_quantile_indices
from bayes_cnb.spells.time_units import convert_to_unit

MEASURES = ("survival", "incidence", "rmst", "hazard", "cumulative_hazard")
_STEP_COUNT = 32
_WINDOW_EXPONENT = 4 / 5  # the rate that minimises a nearest-neighbour smoother's squared error

RESULT_COLUMNS = ("time", "estimate", "lower", "upper")
_MAX_GROUPS = 10_000
_SAMPLE_SIZE, _MIN_GROUP_SAMPLE_SIZE = 2_000, 200  # rows evaluated under the posterior draws
_MIN_POPULATION_SIZE = 100  # rows; the fit makes their discrepancies cancel in a larger group
_VALUES_PER_CHUNK = 1_000_000  # draws × rows × nodes


class MeasureOptions(NamedTuple):
    """The arguments that `predict_marginal` and `estimate_contrast` share."""

    name: str
    times: np.ndarray | None  # None for the whole curve
    exit: str | None
    elapsed: float | None


@dataclass(frozen=True)
class Measure:
    """A function of a group's mean curves at `nodes`, with a value at each of `times`.

    Curves have the shape (queries, ..., nodes): survival, then the incidence of `exit`, if any.
    """

    name: str  # one of MEASURES
    times: np.ndarray
    exit: int | None
    elapsed: float | None
    pooled_curve: SurvivalCurve  # gives the shape between nodes, and the hazard's windows
    extra_nodes: tuple[float, ...] = ()

    @classmethod
    def from_options(cls, fitted: Fitted, options: MeasureOptions, curve: SurvivalCurve) -> Self:
        name, times, exit, elapsed = options
        validate_measure(name, MEASURES)
        if name == "survival" and exit is not None:
            raise InputError("survival means no exit of any kind. With `exit`, measure incidence.")
        last_start = fitted.grid.follow_up if times is None else times.min()
        if elapsed is not None:
            values = validate_times(convert_to_unit(elapsed, fitted.unit), "elapsed")
            if len(values) != 1 or not 0 <= values[0] <= last_start:
                raise InputError(
                    f"`elapsed` must be one number from 0 to the first of `times`, {last_start:g}"
                    f": found {elapsed!r}."
                )
            elapsed = float(values[0])
        validate_elapsed(fitted, None if elapsed is None else np.array([elapsed]))
        if times is None:
            times = _select_steps(curve, elapsed or 0.0, fitted.grid.follow_up)
        return cls(name, times, get_exit_index(fitted, exit), elapsed, curve)

    @property
    def start(self) -> float:
        return self.elapsed or 0.0

    @cached_property
    def nodes(self) -> np.ndarray:
        """The increasing times at which `evaluate` needs the curves."""
        required = self.windows.ravel() if self.name == "hazard" else self.times
        extra = [node for node in self.extra_nodes if self.start < node < required.max()]
        return np.unique([self.start, *required, *extra])

    @cached_property
    def windows(self) -> np.ndarray:
        """The period around each time that holds the nearest n^(4/5) of n events, 2 by times."""
        curve = self.pooled_curve
        is_usable = (curve.times > self.start) & (curve.get_survival(curve.times) > 1e-9)
        event_counts = self._select_exit(curve.counts_by_exit)[is_usable]
        if not event_counts.any():
            raise InputError("there are too few events to estimate a hazard. Measure incidence.")
        bounds = np.append(self.start, curve.times[is_usable])
        fraction = min(event_counts.sum() ** (_WINDOW_EXPONENT - 1), 1)
        windows = []
        for time in self.times:
            order = np.argsort(np.maximum(bounds[:-1] - time, time - bounds[1:]), kind="stable")
            nearest = order[: find_quantile_indices(event_counts[order], fraction) + 1]
            windows.append(bounds[[nearest.min(), nearest.max() + 1]])
        return np.transpose(windows)

    def add_steps(self, *edges: float) -> Self:
        """Return the measure with nodes at `edges`, and throughout its period."""
        steps = _select_steps(self.pooled_curve, self.start, self.nodes[-1])
        return replace(self, extra_nodes=(*steps, *edges))

    def build_queries(self, row_count: int) -> list[PredictionQuery]:
        """Return the queries whose mean predictions are the curves."""
        elapsed = None if self.elapsed is None else np.full(row_count, self.elapsed)
        exits = [None] if self.exit is None else [None, self.exit]
        return [PredictionQuery(self.nodes, elapsed, exit) for exit in exits]

    def evaluate(self, curves: np.ndarray) -> np.ndarray:
        """Return the measure, with `times` on the last axis."""
        survival = curves[0]
        incidence = 1 - survival if self.exit is None else curves[1]
        match self.name:
            case "survival":
                values = survival
            case "incidence":
                values = incidence
            case "rmst":
                values = self._integrate(curves[-1])
            case _:
                values = _compute_cumulative_hazard(survival, incidence)
        if self.name == "hazard":
            starts, stops = np.searchsorted(self.nodes, self.windows)
            return (values[..., stops] - values[..., starts]) / np.diff(self.windows, axis=0)[0]
        return values[..., np.searchsorted(self.nodes, self.times)]

    def describe(self, fitted: Fitted) -> dict[str, object]:
        """Return the `attrs` of a result table."""
        exit = None if self.exit is None else fitted.grid.exits[self.exit]
        attrs = {"measure": self.name, "exit": exit, "unit": fitted.unit}
        return attrs | ({"windows": self.windows.T.tolist()} if self.name == "hazard" else {})

    def _integrate(self, values: np.ndarray) -> np.ndarray:
        """Return the area up to each node. Between nodes, `values` follow the pooled curve."""
        curve, widths = self.pooled_curve, np.diff(self.nodes)
        step_times = np.append(0.0, curve.times)
        pooled = np.append(0.0, self._select_exit(curve.get_incidence(curve.times)))
        pooled_at_nodes = pooled[np.searchsorted(curve.times, self.nodes, "right")]
        pooled_areas = np.diff(integrate_steps(step_times, pooled[:, None], self.nodes)[:, 0])
        increments = np.diff(pooled_at_nodes)
        # The mean time from an event in each segment to the end of that segment.
        lags = (pooled_areas - pooled_at_nodes[:-1] * widths) / np.maximum(increments, 1e-9)
        areas = values[..., :-1] * widths + np.diff(values) * lags.clip(0, widths)
        return np.cumulative_sum(areas, axis=-1, include_initial=True)

    def _select_exit(self, values: np.ndarray) -> np.ndarray:
        return values.sum(axis=1) if self.exit is None else values[:, self.exit]


def validate_measure(name: str, choices: tuple[str, ...]) -> None:
    if name not in choices:
        raise InputError(f"`measure` must be one of {format_list(choices)}: found {name!r}.")


def _select_steps(curve: SurvivalCurve, start: float, stop: float) -> np.ndarray:
    """Return times from `start` to `stop` that are evenly spaced in events plus time."""
    is_inside = (curve.times > start) & (curve.times <= stop)
    steps, event_counts = curve.times[is_inside], curve.event_counts[is_inside]
    if len(steps) > _STEP_COUNT:
        widths = np.diff(steps, prepend=start)
        weights = event_counts / max(event_counts.sum(), 1e-300) + widths / widths.sum()
        steps = steps[find_quantile_indices(weights, np.arange(1, _STEP_COUNT) / _STEP_COUNT)]
    return np.unique([start, *steps, stop])


def _compute_cumulative_hazard(survival: np.ndarray, incidence: np.ndarray) -> np.ndarray:
    """Return −log survival, of which an exit gets its fraction of the events between two nodes."""
    survival = np.maximum(survival, 1e-12)
    hazards, masses = -np.diff(np.log(survival), prepend=0), -np.diff(survival, prepend=1)
    hazard_per_mass = np.divide(hazards, masses, out=1 / survival, where=np.abs(masses) > 1e-12)
    return np.cumsum(hazard_per_mass * np.diff(incidence, prepend=0), axis=-1)


class _Rows(NamedTuple):
    """Weighted, encoded rows, and their values in the columns of `by`."""

    keys: pd.DataFrame
    codes: np.ndarray
    weights: np.ndarray

    def merge_duplicates(self) -> _Rows:
        """Return the distinct rows of each group that have a positive total weight."""
        patterns = Patterns.from_codes(self.codes).indices
        row_keys = index_groups(self.keys)[0] * len(patterns) + patterns
        _, first_rows, inverse = np.unique(row_keys, return_index=True, return_inverse=True)
        weights = np.bincount(inverse, self.weights)
        rows = first_rows[weights > 0]
        return _Rows(self.keys.iloc[rows], self.codes.take(rows, axis=1), weights[weights > 0])


class _Group(NamedTuple):
    """The distinct rows of one group, over which `measure` is averaged."""

    fitted: Fitted
    measure: Measure
    codes: np.ndarray
    weights: np.ndarray  # (..., rows), summing to 1 over the rows

    def average_curves(self, predict: Callable[..., np.ndarray], draw_count: int) -> np.ndarray:
        """Return `weights` @ predict(codes, query) for each query, summed over chunks of rows."""
        chunk_size, sums = _VALUES_PER_CHUNK // draw_count // len(self.measure.nodes), []
        for rows in split_rows(self.codes.shape[1], chunk_size):
            codes = np.ascontiguousarray(self.codes[:, rows])
            queries = self.measure.build_queries(codes.shape[1])
            sums.append([self.weights[..., rows] @ predict(codes, query) for query in queries])
        return np.sum(sums, axis=0)

    def compute_estimate(self) -> np.ndarray:
        predict = partial(predictions.predict_point, self.fitted)
        return self.measure.evaluate(self.average_curves(predict, draw_count=1))

    def draw_measure(self) -> np.ndarray:
        """Return posterior draws. Under a Laplace approximation the curves are linear in log odds.

        The exact posterior constrains a mean of many rows; a normal one does so to first order.
        """
        predictors = self.fitted.predictors
        is_laplace = isinstance(self.fitted.posterior, LaplacePosterior)
        draws = predictors.perturbed_draws if is_laplace else predictors.group_draws
        curves = self.average_curves(partial(predict_probability, draws), draws.draw_count)
        if is_laplace:
            above, below = np.split(logit(curves.clip(1e-15, 1 - 1e-15)), 2, axis=1)
            center, deviations = (above + below) / 2, (above - below) / (2 * PERTURBATION)
            curves = expit(np.hstack([center + deviations, center - deviations]))
        return self.measure.evaluate(curves)

    def draw_sampled_deviations(self, size: int) -> np.ndarray:
        """Return draws minus the estimate, from a systematic sample of rows in order of risk.

        Sampling adds variance. The difference of a half-sample estimates it, and it is removed.
        """
        order = np.argsort(predictions.predict_risk_score(self.fitted, self.codes))
        positions = (np.arange(size) + 0.5) / size
        rows = order[np.searchsorted(np.cumsum(self.weights[order]), positions)]
        is_in_half = np.arange(size) % 2 == 0
        weights = np.array([np.full(size, 1 / size), is_in_half / is_in_half.sum()])
        sample = self._replace(codes=self.codes.take(rows, axis=1), weights=weights)
        whole, half = (sample.draw_measure() - sample.compute_estimate()).swapaxes(0, 1)
        sampling_variance = (half - whole).var(axis=0) * (1 - size / len(self.weights))
        retained_fraction = 1 - sampling_variance / np.maximum(whole.var(axis=0), 1e-300)
        return whole * np.sqrt(np.maximum(retained_fraction, 0.25))


def tabulate_marginal(
    batches: ScoringBatches, options: MeasureOptions, by: Sequence[str], level: float
) -> pd.DataFrame:
    """Return the estimate and its posterior interval for each group and time."""
    fitted = batches.fitted
    predictions.validate_interval(level)
    if reserved := [name for name in by if name in RESULT_COLUMNS]:
        raise InputError(
            f"the `by` column {format_list(reserved)} has the name of a result. Rename it."
        )
    measure = Measure.from_options(fitted, options, fitted.baseline.curve)
    if measure.name in ("rmst", "cumulative_hazard"):
        measure = measure.add_steps(*fitted.grid.edges)
    keys, codes, weights = _read_rows(batches, by)
    group_indices, group_keys = index_groups(keys)
    check_limit(len(group_keys), _MAX_GROUPS, "groups", "Pass coarser columns as `by`.")
    sample_size = max(_SAMPLE_SIZE // len(group_keys), _MIN_GROUP_SAMPLE_SIZE)

    def summarize_group(rows: np.ndarray) -> np.ndarray:
        total_weight = weights[rows].sum()
        group = _Group(fitted, measure, codes.take(rows, axis=1), weights[rows] / total_weight)
        estimate = group.compute_estimate()
        if len(rows) == 1 or max(len(rows), total_weight) < _MIN_POPULATION_SIZE:
            predict = partial(predictions.predict_draws, fitted)  # with the rows' discrepancies
            draw_count = len(fitted.predictors.pooled_table_draws)
            draws = measure.evaluate(group.average_curves(predict, draw_count))
        elif len(rows) > sample_size:
            draws = estimate + group.draw_sampled_deviations(sample_size)
        else:
            draws = group.draw_measure()
        # Jensen's inequality moves a mean of many rows off its estimate. One row is not shifted.
        draws += (1 - group.weights @ group.weights) * (estimate - np.median(draws, axis=0))
        bounds = predictions.compute_central_interval(draws.T, level)
        return np.column_stack([estimate, predictions.extend_to_estimate(bounds, estimate)])

    group_rows = np.split(np.argsort(group_indices), np.cumsum(np.bincount(group_indices))[:-1])
    with limit_blas_threads():
        results = np.vstack(map_with_progress(summarize_group, group_rows, "groups", 1))
    results = results.clip(0, 1 if measure.name in ("survival", "incidence") else None)
    table = group_keys.iloc[np.repeat(range(len(group_keys)), len(measure.times))]
    table = table.reset_index(drop=True)
    table[[*RESULT_COLUMNS]] = np.column_stack([np.tile(measure.times, len(group_keys)), results])
    table.attrs = measure.describe(fitted) | {"interval": level}
    table.attrs["note"] = format_censoring_note(fitted)
    return table


def _read_rows(batches: ScoringBatches, by: Sequence[str]) -> _Rows:
    def read_batch(batch: Batch) -> _Rows:
        frame = batch.frame
        keys = pd.DataFrame({name: get_column(frame, name).array for name in by}, range(len(frame)))
        return _Rows(keys, batch.codes, batches.read_weights(frame)).merge_duplicates()

    key_frames, codes, weights = zip(*batches.map_batches(read_batch), strict=True)
    keys = pd.concat(key_frames)
    # A file's categories are in order of appearance, so groups are sorted by value instead.
    unordered = [name for name in keys.select_dtypes("category") if not keys[name].cat.ordered]
    keys = keys.astype(dict.fromkeys(unordered, object))
    rows = _Rows(keys, np.hstack(codes), np.hstack(weights)).merge_duplicates()
    if len(rows.weights) == 0:
        raise InputError("there are no rows to average. Check the data and any filter on them.")
    return rows
