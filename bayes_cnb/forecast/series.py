"""Hazards over steps of time, and a register's monthly counts against those that a fit expects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from bayes_cnb.features.design import Design
from bayes_cnb.likelihood.prediction import PredictionQuery, Predictor, predict_probability
from bayes_cnb.spells.monthly import (
    BAND_AGES,
    BAND_COUNT,
    BatchHistory,
    MonthGrid,
    MonthlyCounts,
    MonthSample,
    get_bands,
    sum_by_index,
    to_months,
    to_whole_days,
)
from bayes_cnb.spells.product_limit import (
    MIN_SPELL_COUNT,
    compute_product_limit,
    discretize_hazards,
)
from bayes_cnb.spells.rules import Dates
from bayes_cnb.spells.spells import NO_EXIT
from bayes_cnb.spells.time_units import compute_time_between, round_times, to_day_numbers

_MIN_SURVIVAL = 1e-14  # over one step; keeps its hazard finite
_SQUARED_VARIATION = 0.5  # assumed squared coefficient of variation of hazards within a band

# Rows are the band series: new spells, all older spells, and each older band among those.
BAND_LOADINGS = np.insert(np.eye(BAND_COUNT), 1, BAND_AGES > 0, axis=0)
_MIN_EXPECTED_COUNT = 8  # months are pooled up to this, so that a log ratio is about normal
_MONTHLY_FIELDS = ("observed", "expected", "null_variances", "stock", "bulk_hazards")

# A bulk closure ends at least `_BULK_MIN_COUNT` spells and `_BULK_MIN_FRACTION` of those at risk,
# and `_BULK_FACTOR` times as many as the busiest day of a typical month in the surrounding year.
_BULK_MIN_COUNT, _BULK_MIN_FRACTION, _BULK_FACTOR = 20, 0.01, 3
_BULK_MAX_FREQUENCY = 0.2  # closures in a greater fraction of the months are routine exits


def predict_states(predictor: Predictor, codes: np.ndarray, query: PredictionQuery) -> np.ndarray:
    """Return P(running) and then each exit's incidence: draws by rows by horizons by states."""
    exits = [None, *range(predictor.grid.exit_count - 1)]
    states = [predict_probability(predictor, codes, query._replace(exit=exit)) for exit in exits]
    return np.stack([*states, np.maximum(1 - sum(states), 0)], axis=-1)


def convert_to_hazards(states: np.ndarray) -> np.ndarray:
    """Return hazards (..., steps, exits) from cumulative `states` (..., steps, 1 + exits).

    `states` may be probabilities or counts.
    """
    exits = np.maximum(np.diff(states[..., 1:], axis=-2, prepend=0), 0)
    exit_totals = np.einsum("...e->...", exits)[..., None]
    survival = 1 - exit_totals / np.maximum(states[..., :1] + exit_totals, 1e-300)
    return -np.log(np.maximum(survival, _MIN_SURVIVAL)) / np.maximum(exit_totals, 1e-300) * exits


def convert_to_states(hazards: np.ndarray) -> np.ndarray:
    """Return the cumulative state probabilities of `hazards`, inverting `convert_to_hazards`."""
    curve = compute_product_limit(discretize_hazards(hazards))
    return np.concatenate([np.maximum(curve.survival, 0)[..., None], curve.incidence], axis=-1)


def sum_probabilities(
    sample: MonthSample,
    predictor: Predictor,
    codes: np.ndarray,
    unit: str,
    groups: np.ndarray | int = 0,
    group_count: int = 1,
) -> np.ndarray:
    """Return the weighted sums of the state probabilities: groups by months by bands by states.

    `codes` has a column, and `groups` an index, for each pair of `sample`.
    """
    spells, grid, boundaries = sample.spells, sample.grid, sample.grid.boundaries
    first_days = np.maximum(boundaries[sample.months], spells.start)
    last_days = boundaries[sample.months + 1]
    last_days = np.where(spells.exit == NO_EXIT, np.minimum(last_days, spells.end), last_days)
    is_new = spells.is_entrant & (spells.start > boundaries[sample.months])
    elapsed = compute_time_between(spells.origin, first_days, unit)
    elapsed = np.where(is_new, -1, round_times(elapsed))
    times = round_times(compute_time_between(spells.origin, last_days, unit))
    states = predict_states(predictor, codes, PredictionQuery(times[:, None], elapsed))[0, :, 0]

    bands = get_bands(sample.months + grid.first_month - to_months(spells.origin))
    indices, shape = (groups, sample.months, bands), (group_count, grid.month_count, BAND_COUNT)
    return np.stack([sum_by_index(indices, spells.weight * p, *shape) for p in states.T], -1)


def compute_expected_exits(counts: MonthlyCounts, probability_sums: np.ndarray) -> np.ndarray:
    """Return the fit's hazard times the actual exposure, so that `counts.exits` over it is a
    hazard ratio: equation (calendar-ratio).
    """
    sample_weights = np.maximum(probability_sums.sum(axis=-1, keepdims=True), 1e-300)
    at_risk = counts.at_risk[..., None]
    exits = at_risk * probability_sums[..., 1:] / sample_weights

    def compute_exposure(exit_counts: np.ndarray) -> np.ndarray:
        fraction = exit_counts.sum(axis=-1, keepdims=True) / (at_risk + 0.5)
        fraction = fraction.clip(1e-12, 1 - 1e-12)
        return np.asarray(fraction / -np.log1p(-fraction))

    return np.asarray(exits * compute_exposure(counts.exits) / compute_exposure(exits))


def compute_precision(
    expected_exits: np.ndarray, probability_sums: np.ndarray, rate: float, weight_scale: float
) -> np.ndarray:
    """Return the factor that gives exits the variance of Poisson counts, despite weights and
    the sampling of months at `rate`. It is 0 in a cell with no sample.
    """
    sample_weights = probability_sums.sum(axis=-1, keepdims=True)
    noise = _SQUARED_VARIATION * (1 - rate) * expected_exits.sum(axis=-1, keepdims=True)
    return np.asarray(weight_scale * sample_weights / np.maximum(sample_weights + noise, 1e-300))


class History(NamedTuple):
    """A table's counts by group and month, and `sum_probabilities` of a sample of its months."""

    counts: MonthlyCounts
    probability_sums: np.ndarray
    sampling_rate: float

    def standardize_exits(self, weight_scale: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the observed and expected exits, scaled to the variance of Poisson counts."""
        counts, probability_sums, rate = self
        expected = compute_expected_exits(counts, probability_sums)
        precision = compute_precision(expected, probability_sums, rate, weight_scale)
        return precision * counts.exits, precision * expected


@dataclass(frozen=True, eq=False)
class CalendarSeries:
    """Observed and expected counts, months by series.

    The series are the inflow, each exit, and the rows of `BAND_LOADINGS`. No count is from 1 to 4:
    a sparse month is added to the next, and a count that is still so small is NaN.
    """

    grid: MonthGrid
    entry_rate: float  # per day; the expected inflow
    weight_scale: float  # independent spells per unit of weight
    observed: np.ndarray
    expected: np.ndarray
    null_variances: np.ndarray  # of `observed`, if there is no calendar effect
    stock: np.ndarray  # running at the end of each month, rounded to tens
    bulk_hazards: np.ndarray  # months by bands by exits; `observed` excludes these exits
    bulk_days: np.ndarray

    @classmethod
    def from_history(
        cls,
        history: History,
        grid: MonthGrid,
        first_day: float,
        weight_scale: float,
        entry_rate: float = 0.0,
    ) -> Self:
        """Build from a `history` of one group, in the months that begin on or after `first_day`.

        If `entry_rate` is 0, it is their mean inflow.
        """
        counts, boundaries = history.counts, grid.boundaries
        start = int(np.searchsorted(boundaries[:-1] + 1, first_day))
        day_indices = _find_bulk_days(counts, to_whole_days(boundaries), start, weight_scale)
        bulk_days = int(boundaries[0]) + 1 + day_indices
        bulk_months = to_months(bulk_days) - grid.first_month
        bulk_exits = np.zeros(counts.exits.shape[1:])
        np.add.at(bulk_exits, bulk_months, counts.daily_exits[day_indices])
        bulk_exits *= (BAND_AGES > 0)[:, None] & (bulk_exits * weight_scale >= MIN_SPELL_COUNT)
        bulk_fractions = bulk_exits / (counts.at_risk[0, ..., None] + 0.5)

        counts = counts._replace(exits=np.maximum(counts.exits - bulk_exits, 0))
        exits, expected_exits = history._replace(counts=counts).standardize_exits(weight_scale)
        exit_series = _split_exits(exits[0], expected_exits[0])
        entries, days = counts.entries[0], np.diff(boundaries)
        mean_rate = entries[start:].sum() / max(days[start:].sum(), 1)
        entry_rate = entry_rate or float(f"{mean_rate:.2g}")
        inflow_series = weight_scale * np.stack([entries, entry_rate * days, entry_rate * days])
        series = np.concatenate([inflow_series[..., None], exit_series], axis=-1)
        observed, expected, null_variances = _pool_sparse_months(series[:, start:])
        return cls(
            grid=grid._replace(first_month=grid.first_month + start),
            entry_rate=entry_rate,
            weight_scale=weight_scale,
            observed=np.where((observed > 0) & (observed < MIN_SPELL_COUNT), np.nan, observed),
            expected=expected,
            null_variances=null_variances,
            stock=counts.stock[0, start:].round(-1),
            bulk_hazards=-np.log1p(-np.minimum(bulk_fractions[start:], 0.99)).round(4),
            bulk_days=bulk_days,
        )

    def truncate(self, last_day: float) -> Self:
        """Return the series restricted to the months that end by `last_day`."""
        if last_day >= self.grid.last_day:
            return self
        boundaries = self.grid.boundaries
        count = int(np.searchsorted(boundaries[1:], last_day, "right"))
        arrays = {name: getattr(self, name)[:count] for name in _MONTHLY_FIELDS}
        grid = self.grid._replace(last_day=boundaries[count].item())
        bulk_days = self.bulk_days[self.bulk_days <= grid.last_day]
        return replace(self, grid=grid, bulk_days=bulk_days, **arrays)

    def extend(self, later: Self) -> Self:
        """Return the series with the months of `later`, which must leave no gap, at its end."""
        earlier = self.truncate(int(later.grid.boundaries[0]))
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(earlier, name), getattr(later, name)])
            for name in (*_MONTHLY_FIELDS, "bulk_days")
        }
        return replace(self, grid=self.grid._replace(last_day=later.grid.last_day), **arrays)


def build_training_series(
    batches: Sequence[BatchHistory],
    rules: Dates,
    design: Design,
    predictor: Predictor,
    has_sampling_weights: bool,
) -> CalendarSeries:
    """Return the series of a training table, under the fit's `design` and `predictor`."""
    grid, sampling_rate = batches[0].sample.grid, batches[0].sample.rate
    counts_by_field = zip(*(batch.counts for batch in batches), strict=True)
    counts = MonthlyCounts._make(np.sum(arrays, axis=0) for arrays in counts_by_field)
    sums = np.zeros((*counts.at_risk.shape, 1 + predictor.grid.exit_count))
    for _, sample, frame in batches:
        codes = design.encode(frame)[:, sample.rows]
        sums += sum_probabilities(sample, predictor, codes, rules.unit)
    daily_exits = counts.daily_exits.sum(axis=(1, 2))
    first_day, last_day = find_observed_days(daily_exits, int(grid.boundaries[0]) + 1)
    if rules.window_start is not None:
        first_day = max(first_day, int(to_day_numbers(str(rules.window_start))))
    weights = np.concatenate([batch.sample.spells.weight for batch in batches])
    weight_scale = 1.0
    if has_sampling_weights and weights.any():
        weight_scale = float(weights.sum() / (weights @ weights))  # Kish's effective sample size
    history = History(counts, sums, sampling_rate)
    return CalendarSeries.from_history(history, grid, first_day, weight_scale).truncate(last_day)


def find_observed_days(daily_counts: np.ndarray, first_day: int) -> tuple[int, int]:
    """Return the first and last day that a table covers, judging by its counts from `first_day`.

    Stray records are ignored, and a gap that chance or a holiday explains is included.
    """
    cumulative_counts = np.cumsum(daily_counts)
    total = cumulative_counts[-1]
    first = int(np.searchsorted(cumulative_counts, total / 1_000, "right"))
    last = int(np.searchsorted(cumulative_counts, total * (1 - 1e-12)))
    mean_gap = (last - first) / max(len(np.flatnonzero(daily_counts[first : last + 1])) - 1, 1)
    tolerance = int(min(3 + 4 * mean_gap, 31))
    return first_day + first - tolerance, first_day + last + tolerance


def _find_bulk_days(
    counts: MonthlyCounts, boundaries: np.ndarray, start: int, weight_scale: float
) -> np.ndarray:
    """Return the indices of the days of bulk closures, from the month at index `start`."""
    days, exits = np.diff(boundaries), counts.daily_exits[:, 1:].sum(axis=(1, 2))
    maxima = pd.Series(np.maximum.reduceat(exits, boundaries[:-1] - boundaries[0]))
    typical_maxima = maxima[start:].rolling(13, min_periods=3, center=True).median()
    thresholds = np.maximum(
        _BULK_FACTOR * typical_maxima.reindex(maxima.index).to_numpy(),  # NaN flags no day
        _BULK_MIN_FRACTION * counts.at_risk[0].sum(axis=-1),
    )
    thresholds = np.maximum(thresholds, _BULK_MIN_COUNT / weight_scale)
    is_routine = (maxima >= thresholds).sum() > max(_BULK_MAX_FREQUENCY * (len(days) - start), 2)
    return np.flatnonzero((exits >= np.repeat(thresholds, days)) & ~is_routine)


def _split_exits(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return (observed, expected, null variance) by months by series, from arrays by band and exit.

    A band's expectation is conditional on the exits of the bands that it is compared with.
    """

    def condition(bands: slice) -> np.ndarray:
        totals = [counts[:, bands].sum(axis=1, keepdims=True) for counts in (observed, expected)]
        return np.asarray((expected * totals[0] / np.maximum(totals[1], 1e-9)).sum(axis=-1))

    among_all, among_older = condition(slice(None)), condition(slice(1, None))[:, 1:]
    splits = [among_all @ BAND_LOADINGS[:2].T, among_older]
    fractions = np.hstack([split / np.maximum(split.sum(1)[:, None], 1e-9) for split in splits])
    band_expected = np.hstack(splits)
    band_variances = band_expected * np.maximum(1 - fractions, 0.02)  # multinomial
    band_series = np.stack([observed.sum(axis=-1) @ BAND_LOADINGS.T, band_expected, band_variances])
    exit_series = np.stack([observed, expected, expected]).sum(axis=2)
    return np.concatenate([exit_series, band_series], axis=-1)


def _pool_sparse_months(series: np.ndarray) -> np.ndarray:
    """Add each month with a small expected count to the next, and set it to 0."""
    series = series.copy()
    for month in range(series.shape[1] - 1):
        is_sparse = series[1, month] < _MIN_EXPECTED_COUNT
        series[:, month + 1, is_sparse] += series[:, month, is_sparse]
        series[:, month, is_sparse] = 0
    return series.round(2)
