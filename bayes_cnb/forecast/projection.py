"""Project cohorts of running spells and of entrants through the steps of a forecast."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import scipy  # loads `scipy.interpolate`, which is slow to import, on first use

from bayes_cnb._runtime.threads import map_with_progress, split_rows
from bayes_cnb.forecast.counts import (
    VALUES_PER_CHUNK,
    Cohort,
    compute_count_interval,
    estimate_logit_sd,
)
from bayes_cnb.forecast.dynamics import CalendarPaths, GroupEffects, simulate_paths
from bayes_cnb.forecast.register import Register
from bayes_cnb.forecast.series import convert_to_hazards, convert_to_states, predict_states
from bayes_cnb.forecast.timeline import (
    Entrants,
    Inflow,
    Timeline,
    predict_entrant_states,
    resolve_inflow,
    select_entrants,
)
from bayes_cnb.io.columns import normalize_label
from bayes_cnb.likelihood.prediction import PredictionQuery
from bayes_cnb.spells.monthly import BAND_AGES, BAND_COUNT, MonthGrid, get_bands, to_months

# Running spells form a cohort for each age in months, up to that of the last band.
_AGE_COUNT = BAND_AGES[-1] + 1
_MIN_DRAW_COUNT, _MAX_DRAW_COUNT, _TOTAL_DRAW_COUNT = 400, 2_000, 100_000  # the last over groups
_GROUP_HISTORY_MONTHS = 24
_MAX_PROBE_COUNT = 3  # horizons at which the posterior is drawn; it is interpolated between them


class Conditions(NamedTuple):
    """The calendar effects by step, and how the groups differ."""

    paths: CalendarPaths  # a single draw with no effect, if the forecast has no date
    groups: GroupEffects
    has_inflow: bool  # whether a history gives `paths.entry_rates`

    @classmethod
    def from_register(
        cls, register: Register, timeline: Timeline, entry_counts: np.ndarray
    ) -> Self:
        """Estimate from the fit and the table. `entry_counts` are the groups' recent entrants."""
        fitted, exit_count = register.fitted, register.fitted.grid.exit_count
        feature_keys = {*map(normalize_label, fitted.design.names)}
        in_model = feature_keys >= {*map(normalize_label, register.group_keys)}
        groups = GroupEffects.from_prior(entry_counts * register.weight_scale, exit_count, in_model)
        if timeline.day is None:
            ones = np.ones((1, len(timeline.times), BAND_COUNT, exit_count))
            return cls(CalendarPaths(0 * ones[..., 0, 0], ones, 0 * ones), groups, False)

        series, inflow_series = register.resolve_series()
        draw_count = _TOTAL_DRAW_COUNT // max(register.group_count, 1)
        draw_count = int(np.clip(draw_count, _MIN_DRAW_COUNT, _MAX_DRAW_COUNT))
        paths = simulate_paths(series, timeline.months, draw_count, fitted.seed)
        if inflow_series and inflow_series is not series:
            inflow_paths = simulate_paths(inflow_series, timeline.months, draw_count, fitted.seed)
            paths = paths._replace(entry_rates=inflow_paths.entry_rates)
        bulk_hazards = paths.bulk_hazards * timeline.month_fractions[:, None, None]
        paths = paths._replace(bulk_hazards=bulk_hazards)

        first_day, last_day = register.window
        grid = MonthGrid.ending_on(last_day, _GROUP_HISTORY_MONTHS)
        grid = grid.start_from(min(first_day + 30, last_day))
        if register.group_count > 1 and grid.month_count > 1 and register.has_exits:
            history = register.count_history(grid, True, series.bulk_days)
            exits, expected = history.standardize_exits(register.weight_scale)
            entries = register.weight_scale * history.counts.entries
            groups = GroupEffects.from_history(entries, exits, expected)
        return cls(paths, groups, inflow_series is not None)


class PointForecast(NamedTuple):
    """Counts whose first axis is the groups, and then their total."""

    cohort_counts: np.ndarray  # by cohort, step and state
    running_cumulants: np.ndarray  # of today's spells, by order, period and state
    entrant_counts: np.ndarray  # by period and state, and then the entries
    inflow: Inflow

    @property
    def cumulants(self) -> np.ndarray:
        """The first three cumulants of all counts. Those of the entrants are Poisson."""
        return _pad_states(self.running_cumulants) + self.entrant_counts[:, None]

    @property
    def means(self) -> np.ndarray:
        return self.cumulants[:, 0]


class Projection:
    """The cohorts of a register in the steps of `timeline`.

    Counts are reported for the periods that end with the increasing `horizon_steps`.
    """

    def __init__(
        self,
        register: Register,
        timeline: Timeline,
        horizon_steps: np.ndarray,
        is_cumulative: bool,
        has_entrants: bool,
    ) -> None:
        self.register, self.timeline, self.is_cumulative = register, timeline, is_cumulative
        self.steps, self.horizon_steps = np.arange(len(timeline.times)), horizon_steps
        arrays = (register.codes, register.groups, register.weights, register.elapsed)
        codes, groups, weights, elapsed = (values[..., register.is_running] for values in arrays)
        query = PredictionQuery(np.maximum(elapsed, 0)[:, None] + timeline.times, elapsed)
        self.running = Cohort(codes, groups, weights, query, register.group_count)
        self.entrants = select_entrants(register) if has_entrants else None
        self.entry_counts = np.zeros(register.group_count)
        if self.entrants is not None:
            self.entry_counts = self.entrants.sum_by_group(np.ones(len(self.entrants.groups)))
        self.conditions = Conditions.from_register(register, timeline, self.entry_counts)
        # The cohorts are the running spells by age, and then the entrants by arrival step.
        first_months = np.append(to_months(register.day) - np.arange(_AGE_COUNT), timeline.months)
        self.bands = get_bands(timeline.months - first_months[:, None])  # by cohort and step

    def forecast_counts(self, entrants: Entrants | None, step_ratios: np.ndarray) -> PointForecast:
        """Return the forecast with the hazards times `step_ratios`, by step and exit."""
        register, timeline = self.register, self.timeline
        paths, effects, has_inflow = self.conditions
        group_weights = effects.ratios[:, 0] * (self.entry_counts > 0)
        entry_rates = paths.entry_rates[0] if has_inflow else None
        inflow = resolve_inflow(entrants, register, timeline, group_weights, entry_rates)
        ratios = paths.hazard_ratios[0] * effects.hazard_ratios[:, None] * step_ratios[:, None]
        running_counts, cumulants = self._project_running(ratios)
        states = np.zeros((len(ratios), len(self.steps), *running_counts.shape[2:]))
        if self.entrants is not None:
            hazards = convert_to_hazards(predict_entrant_states(register, self.entrants, timeline))
            states = convert_to_states(hazards * ratios[:, self.steps, self.bands[_AGE_COUNT:]])
        has_arrived = self.steps[:, None] <= self.steps
        counts = np.einsum("ga,as,gask->gsk", inflow.expected_counts, has_arrived, states)
        counts = np.dstack([counts, np.cumsum(inflow.expected_counts, axis=1)])
        # A cohort with no expected entrant keeps its hazards, because a draw may have entrants.
        cohort_counts = states * np.maximum(inflow.expected_counts, 1e-9)[..., None, None]
        return PointForecast(
            cohort_counts=append_total(np.concatenate([running_counts, cohort_counts], axis=1)),
            running_cumulants=append_total(cumulants),
            entrant_counts=append_total(self._select_periods(counts)),
            inflow=Inflow._make(map(append_total, inflow)),
        )

    def compute_bounds(self, forecast: PointForecast, level: float, has_total: bool) -> np.ndarray:
        """Return (lower, upper) by group, period and state."""
        register, timeline, inflow = self.register, self.timeline, forecast.inflow
        paths, effects, _ = self.conditions
        cumulants, sds = forecast.cumulants, self._estimate_parameter_sds(forecast, has_total)
        max_counts = append_total(register.sum_weights(register.is_running))
        max_counts += 0 if self.entrants is None else np.inf
        entry_draws = paths.entry_rates[1:] * timeline.day_counts
        ratio_draws = paths.hazard_ratios[1:] / paths.hazard_ratios[0]
        leads = timeline.months - timeline.months[0] + 1
        shape = (len(ratio_draws), effects.ratios.shape[1])
        normal_draws = np.random.default_rng(register.fitted.seed).standard_normal(shape)

        def compute_interval(group: int) -> np.ndarray:
            moments, ratios = (cumulants[group], sds[group]), ratio_draws
            if timeline.day is None:
                return compute_count_interval(*moments, level, max_counts[group])
            entries = inflow.fixed_counts[group] + inflow.fractions[group] * entry_draws
            if group < register.group_count:  # the total does not deviate
                inflow_factors, factors = effects.draw_deviations(group, leads, normal_draws)
                entries *= 1 if inflow.has_group_rate[group] else inflow_factors
                ratios = ratios * factors
            draws = self._simulate_means(forecast.cohort_counts[group], entries, ratios)
            return compute_count_interval(*moments, level, max_counts[group], draws)

        bounds = np.zeros((2, *forecast.entrant_counts.shape), np.int64)
        groups = range(register.group_count + has_total)
        for group, interval in enumerate(map_with_progress(compute_interval, groups, "simulating")):
            bounds[:, group] = interval
        return bounds

    def _select_periods(self, states: np.ndarray) -> np.ndarray:
        """Return cumulative `states` (..., steps, states) at the horizons, or as flows."""
        states = states[..., self.horizon_steps, :]
        if not self.is_cumulative:
            states[..., 1:] = np.maximum(np.diff(states[..., 1:], axis=-2, prepend=0), 0)
        return states

    def _project_running(self, ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the running spells' `cohort_counts` and `running_cumulants`, without a total.

        `ratios` multiplies the hazards, by group, step, band and exit.
        """
        register, predictor = self.register, self.register.fitted.predictors.point
        ages = np.zeros(len(self.running.groups), int)
        if register.spells is not None:
            ages = to_months(register.day) - to_months(register.spells.origin[register.is_running])
            ages = np.minimum(ages, _AGE_COUNT - 1)

        def project_chunk(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            chunk = self.running.select_rows(rows)
            hazards = convert_to_hazards(predict_states(predictor, chunk.codes, chunk.query)[0])
            hazards *= ratios[chunk.groups[:, None], self.steps, self.bands[ages[rows]]]
            states = convert_to_states(hazards)
            cells = chunk.groups * _AGE_COUNT + ages[rows]
            by_age = replace(chunk, groups=cells, group_count=chunk.group_count * _AGE_COUNT)
            p = self._select_periods(states)
            variances = p * (1 - p)
            cumulants = [*map(chunk.sum_by_group, (p, variances, variances * (1 - 2 * p)))]
            return by_age.sum_by_group(states), np.stack(cumulants, axis=1)

        chunks = split_rows(len(ages), VALUES_PER_CHUNK // len(self.steps))
        results = map_with_progress(project_chunk, chunks, "counting")
        counts, cumulants = (np.sum(arrays, axis=0) for arrays in zip(*results, strict=True))
        return counts.reshape(-1, _AGE_COUNT, *counts.shape[1:]), cumulants

    def _estimate_parameter_sds(self, forecast: PointForecast, has_total: bool) -> np.ndarray:
        """Return the posterior SD of the expected counts, by group, period and state."""
        fitted, running, steps = self.register.fitted, self.running, self.horizon_steps
        probes = np.unique(np.linspace(0, len(steps) - 1, _MAX_PROBE_COUNT).round().astype(int))
        degree = min(len(probes) - 1, 1)

        def interpolate_logit_sds(cohort: Cohort, query: PredictionQuery) -> np.ndarray:
            cohort = replace(cohort, query=query)
            total = replace(cohort, groups=np.zeros_like(cohort.groups), group_count=1)
            sds = estimate_logit_sd(fitted, cohort)
            sds = np.vstack([sds, estimate_logit_sd(fitted, total) if has_total else 0 * sds[:1]])
            spline = scipy.interpolate.make_interp_spline(probes, sds, degree, axis=1)
            return np.asarray(spline(np.arange(len(steps))))

        variances = forecast.running_cumulants[:, 1]
        sds = np.zeros(variances.shape)
        if len(running.groups):
            query = running.query._replace(times=running.query.times[:, steps[probes]])
            sds += interpolate_logit_sds(running, query) * variances
        if self.entrants is not None:
            # An entrant's spell has run for about half of the horizon. Both errors have one sign.
            query = PredictionQuery(self.timeline.times[steps[probes]] / 2)
            counts = forecast.entrant_counts[..., :-1]
            fractions = counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1e-300)
            sds += interpolate_logit_sds(self.entrants, query) * counts * (1 - fractions)
        return _pad_states(sds)

    def _simulate_means(
        self, cohort_counts: np.ndarray, entry_counts: np.ndarray, ratios: np.ndarray
    ) -> np.ndarray:
        """Return one group's expected counts under each draw, by period and state, then entries.

        `cohort_counts` is the point forecast, and `ratios` holds the draws' hazard ratios to it.
        `entry_counts` is draws by steps.
        """
        hazards = convert_to_hazards(cohort_counts).astype(np.float32)  # halves the time
        draw_count, step_count = entry_counts.shape
        running = np.tile(cohort_counts[:, 0].sum(axis=-1)[:, None], draw_count).astype(np.float32)
        running[_AGE_COUNT:] = entry_counts.T
        ratios = np.moveaxis(ratios, 0, -1).astype(np.float32, "C")
        bulk_hazards = self.conditions.paths.bulk_hazards[1:]
        bulk_hazards = np.moveaxis(bulk_hazards, 0, -1).astype(np.float32, "C")
        states = np.empty((step_count, hazards.shape[-1] + 2, draw_count))
        for step in range(step_count):
            cohorts = slice(_AGE_COUNT + step + 1)
            bands = self.bands[cohorts, step]
            step_hazards = hazards[cohorts, step, :, None] * ratios[step, bands]
            step_hazards += bulk_hazards[step, bands]
            totals = step_hazards.sum(axis=1) + 1e-30
            exits = running[cohorts] * -np.expm1(-totals)
            running[cohorts] -= exits
            states[step, 0] = running[cohorts].sum(axis=0)
            states[step, 1:-1] = np.einsum("cd,ced->ed", exits / totals, step_hazards)
        states[:, -1] = entry_counts.T
        states[:, 1:] = np.cumsum(states[:, 1:], axis=0)
        return self._select_periods(np.moveaxis(states, -1, 0))


def append_total(values: np.ndarray) -> np.ndarray:
    """Return `values` by group, and then their sum."""
    return np.concatenate([values, values.sum(axis=0, keepdims=True)])


def _pad_states(values: np.ndarray) -> np.ndarray:
    """Return `values` with a last state of zeros, for the entries."""
    return np.concatenate([values, np.zeros_like(values[..., :1])], axis=-1)
