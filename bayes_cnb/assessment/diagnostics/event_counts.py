"""Observed and expected events over each row's time at risk, summed by group and period.

The counts are conditional on each row's entry and censoring time, so neither needs a model.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, NamedTuple, Self

import numba
import numpy as np

from bayes_cnb._runtime.compilation import IntegerMatrix, OutputMatrix, Tensor, compile_kernel
from bayes_cnb._runtime.threads import map_with_progress, split_rows
from bayes_cnb.features.cells import Cells
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.likelihood.baseline import BaselineHazard
from bayes_cnb.likelihood.prediction import PredictionQuery, Predictor, predict_probability
from bayes_cnb.spells.product_limit import find_quantile_indices
from bayes_cnb.spells.spells import Spells

_QUANTILE_PERIODS, _UNIFORM_PERIODS = 24, 16  # if there are more event times than their sum
_BLOCK_ROWS = 4_096
_MIN_CHUNK_ROWS, _CHUNK_COUNT = 65_536, 16  # each chunk allocates a full array of sums
_MIN_SAMPLED_ROWS = 20  # expected in each group, and at risk in each period
# A row's time at risk. Each pair of values is for its entry and its end.
_EXPOSURE = np.dtype(
    [
        ("times", float, 2),
        ("periods", int, 2),
        ("remaining", float, 2),  # the fraction of the period's pooled risk that follows the time
        ("end_state", int),  # 0 if censored; otherwise 1 + the exit index
        ("weight", float),
    ]
)


class EventCounts(NamedTuple):
    """Weighted sums, groups by periods by states. State 0 is any exit, and each exit follows."""

    at_risk: np.ndarray  # a row that is observed for part of a period counts fractionally
    observed: np.ndarray
    expected: np.ndarray
    variance: np.ndarray  # of `observed`, under frequency weights
    squared_residuals: np.ndarray  # the empirical variance, for sampling weights

    def to_hazards(self, events: np.ndarray) -> np.ndarray:
        return np.clip(events / np.maximum(self.at_risk, 1e-300), 0, 1) * (self.at_risk > 0)

    @property
    def expected_hazards(self) -> np.ndarray:
        return self.to_hazards(self.expected)


_SUM_COUNT = len(EventCounts._fields)


def select_period_ends(fitted: Fitted) -> np.ndarray:
    """Return 0, the event times and the follow-up; many event times are thinned."""
    curve, follow_up = fitted.baseline.curve, fitted.grid.follow_up
    times = curve.times[(curve.event_counts > 0) & (curve.times <= follow_up)]
    if len(times) > _QUANTILE_PERIODS + _UNIFORM_PERIODS:
        quantiles = np.linspace(0, 1, _QUANTILE_PERIODS + 1)[1:]
        quantile_times = curve.times[find_quantile_indices(curve.event_counts, quantiles)]
        uniform_times = np.linspace(0, times[-1], _UNIFORM_PERIODS + 1)[1:]
        times = np.union1d(quantile_times, times[np.searchsorted(times, uniform_times)])
    return np.unique(np.r_[0, times, follow_up])


@dataclass(frozen=True)
class RiskSets:
    """The rows at risk in each period. Period i is (period_ends[i − 1], period_ends[i]].

    Period 0 is the time 0. Groups are numbered consecutively through all stratifications.
    """

    cells: Cells
    baseline: BaselineHazard
    period_ends: np.ndarray
    group_codes: np.ndarray  # stratifications by rows
    group_offsets: np.ndarray  # each stratification's first group, and then the number of groups

    def count_events(self, predictor: Predictor) -> EventCounts:
        """Return the counts under the first draw of `predictor`, in one pass over the rows."""
        exposure, row_count = self._exposure, len(self.cells)
        group_count, state_count = self.group_offsets[-1], 1 + len(self.baseline.grid.exits)

        def count_chunk(chunk: slice) -> np.ndarray:
            sums = np.zeros((group_count, len(self.period_ends), state_count, _SUM_COUNT))
            for block in split_rows(chunk.stop - chunk.start, _BLOCK_ROWS):
                rows = slice(chunk.start + block.start, chunk.start + block.stop)
                codes = np.ascontiguousarray(self.cells.codes[:, rows])
                _accumulate_counts(
                    _predict_states(predictor, codes, self.period_ends),
                    _predict_states(predictor, codes, exposure["times"][rows]),
                    exposure[rows],
                    self.group_codes[:, rows] + self.group_offsets[:-1, None],
                    sums.reshape(group_count, -1),
                )
            return sums

        chunks = split_rows(row_count, max(row_count // _CHUNK_COUNT, _MIN_CHUNK_ROWS))
        totals = np.sum(map_with_progress(count_chunk, chunks, "comparing"), axis=0)
        return EventCounts(*np.moveaxis(totals, -1, 0))

    def draw_subsample(self, size: int, seed: int) -> tuple[np.ndarray | slice, Self]:
        """Return the rows and the reweighted risk sets of a Poisson sample of about `size` rows.

        Small groups and long spells are oversampled.
        """
        if len(self.cells) <= size:
            return slice(None), self
        weight, last_periods = self.cells.spells.weight, self._exposure["periods"][:, 1]
        # The total weight of the smallest risk set or group that contains each row.
        min_totals = np.cumsum(np.bincount(last_periods, weight)[::-1])[::-1][last_periods]
        for codes in self.group_codes:
            totals = np.bincount(codes, weight)
            if totals[totals > 0].min() * size < _MIN_SAMPLED_ROWS * totals.sum():
                min_totals = np.minimum(min_totals, totals[codes])
        rates = np.maximum(size / weight.sum(), _MIN_SAMPLED_ROWS / min_totals)
        inclusion = np.minimum(weight * rates, 1)
        rows = np.flatnonzero(np.random.default_rng(seed).random(len(inclusion)) < inclusion)
        cells = self.cells[rows]
        spells = replace(cells.spells, weight=cells.spells.weight / inclusion[rows])
        group_codes = self.group_codes.take(rows, axis=1)
        return rows, replace(self, cells=Cells(cells.codes, spells), group_codes=group_codes)

    def select_spells(self, group: int) -> Spells:
        index = np.searchsorted(self.group_offsets, group, "right") - 1
        code = int(group - self.group_offsets[index])
        return self.cells.spells[np.flatnonzero(self.group_codes[index] == code)]

    @cached_property
    def _exposure(self) -> np.ndarray:
        spells, period_ends, grid = self.cells.spells, self.period_ends, self.baseline.grid
        entry = np.where(spells.entry_times > 0, spells.entry_times, -1)  # at risk at time 0 too
        end = np.minimum(spells.duration, period_ends[-1])
        exposure = np.empty(len(spells), _EXPOSURE)
        times = np.c_[entry, end]
        periods = np.c_[period_ends.searchsorted(entry, "right"), period_ends.searchsorted(end)]
        exposure["times"], exposure["periods"], exposure["weight"] = times, periods, spells.weight

        pooled_hazard = np.append(0, np.cumsum(self.baseline.hazards.sum(axis=1)))  # cumulative
        end_hazards = pooled_hazard[grid.count_knots(period_ends)]
        clipped = np.minimum(periods, len(period_ends) - 1)
        period_risk = -np.expm1(-np.diff(end_hazards, prepend=0))[clipped]
        remaining_risk = -np.expm1(pooled_hazard[grid.count_knots(times)] - end_hazards[clipped])
        fractions = remaining_risk / np.maximum(period_risk, 1e-300)
        exposure["remaining"] = np.where(period_risk > 0, fractions, [1.0, 0.0])

        exit_index = spells.exit if spells.exit is not None and grid.exits else 0
        has_event = spells.event & (spells.duration <= period_ends[-1])
        exposure["end_state"] = has_event * (np.int64(1) + exit_index)
        return exposure


def _predict_states(predictor: Predictor, codes: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return survival and then each exit's incidence under one draw: states by rows by times."""
    exit_indices = [None, *range(len(predictor.grid.exits))]
    queries = [PredictionQuery(times, None, exit_index) for exit_index in exit_indices]
    return np.concatenate([predict_probability(predictor, codes, query) for query in queries])


@compile_kernel
def _accumulate_counts(
    at_period_ends: Tensor,
    at_row_times: Tensor,
    exposure: Annotated[np.ndarray, numba.from_dtype(_EXPOSURE)[::1]],
    groups: IntegerMatrix,
    sums: OutputMatrix,
) -> None:
    """Add each row's terms of `EventCounts` to the `sums` of each of its `groups`.

    The first two arrays hold state probabilities. A row's expected count in a period is its
    conditional event probability, minus that of the rest of the period if it is censored there.
    Observed minus expected then has a mean of exactly 0, with or without ties.
    """
    state_count, terms = len(at_period_ends), np.empty(sums.shape[1])
    for row, spell in enumerate(exposure):
        first_period, last_period = spell["periods"][0], spell["periods"][1]
        weight, end_state, term_count = spell["weight"], spell["end_state"], 0
        for period in range(first_period, last_period + 1):
            is_first = period == first_period
            is_censored = period == last_period and end_state == 0
            has_event = period == last_period and not is_censored
            at_risk = spell["remaining"][0] if is_first else 1.0
            if is_censored:
                at_risk -= spell["remaining"][1]
            survival = at_row_times[0, row, 0] if is_first else at_period_ends[0, row, period - 1]
            for state in range(state_count):
                if is_first:
                    start = at_row_times[state, row, 0]
                else:
                    start = at_period_ends[state, row, period - 1]
                end = at_period_ends[state, row, period]
                expected = hazard = min(abs(end - start) / (survival + 1e-300), 1.0)
                if is_censored:
                    unobserved = abs(end - at_row_times[state, row, 1])
                    expected -= min(unobserved / (at_row_times[0, row, 1] + 1e-300), 1.0)
                observed = 1.0 * (has_event and state in (0, end_state))
                terms[term_count] = weight * at_risk
                terms[term_count + 1] = weight * observed
                terms[term_count + 2] = weight * expected
                terms[term_count + 3] = weight * abs(expected) * (1 - hazard)
                terms[term_count + 4] = (weight * (observed - expected)) ** 2
                term_count += _SUM_COUNT
        offset = _SUM_COUNT * state_count * first_period
        for stratification in range(len(groups)):
            group_sums = sums[groups[stratification, row], offset:]
            for index in range(term_count):
                group_sums[index] += terms[index]
