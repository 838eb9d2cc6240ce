"""Predictions for individual running spells under the calendar effects that follow `as_of`."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from bayes_cnb._runtime.threads import map_in_threads, split_rows
from bayes_cnb.forecast.attributions import Attributions, compute_attributions
from bayes_cnb.forecast.batches import Batch, ScoringBatches
from bayes_cnb.forecast.counts import VALUES_PER_CHUNK
from bayes_cnb.forecast.dynamics import simulate_paths
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.predictions import (
    extend_to_estimate,
    predict_exceedance,
    predict_interval,
    predict_point,
)
from bayes_cnb.forecast.register import read_register
from bayes_cnb.forecast.series import convert_to_hazards, convert_to_states, predict_states
from bayes_cnb.forecast.timeline import Timeline
from bayes_cnb.likelihood.prediction import PredictionQuery
from bayes_cnb.spells.monthly import get_bands, to_months

_DRAW_COUNT = 1_000
_MIN_PROBABILITY = 1e-12  # keeps log odds finite


class CalendarEffects(NamedTuple):
    """Hazard ratios by step, band and exit. The last step has no end."""

    timeline: Timeline
    ratios: np.ndarray
    log_sds: np.ndarray  # increments of the SD of the cumulative log ratio, per unit of time


def forecast_calendar_effects(batches: ScoringBatches, horizon: float) -> CalendarEffects | None:
    """Return the effects up to `horizon` from now, or None if there is no date or no effect."""
    fitted, rules = batches.fitted, batches.date_rules
    if batches.options.as_of is None or rules is None or fitted.calendar is None or horizon <= 0:
        return None
    series = fitted.calendar.truncate(rules.calendar_day)
    if rules.end and rules.calendar_day > fitted.calendar.grid.last_day:
        register = read_register(batches)
        series = register.extend_series(series) if register.continues(series) else series
    timeline = Timeline.from_horizons(np.array([horizon]), rules.calendar_day, fitted.unit)
    ratios = simulate_paths(series, timeline.months, _DRAW_COUNT, fitted.seed).hazard_ratios
    if (ratios[0] == 1).all():
        return None
    lengths = timeline.lengths[:, None, None]
    cumulative_sds = np.cumsum(np.log(ratios[1:]) * lengths, axis=1).std(axis=0)
    log_sds = np.diff(cumulative_sds, axis=0, prepend=0) / lengths
    return CalendarEffects(timeline, ratios[0], log_sds)


@dataclass(frozen=True)
class BatchForecast:
    """The predictions of `query` for the running rows of `batch`, rows by horizons.

    An `exit` is an index, or None for survival. With no `effects`, conditions are average.
    """

    fitted: Fitted
    batch: Batch
    query: PredictionQuery
    effects: CalendarEffects | None

    def predict_point(self, exit: int | None) -> np.ndarray:
        average = predict_point(self.fitted, self.batch.codes, self.query._replace(exit=exit))
        if self.effects is None:
            return average
        return np.where(np.isnan(average), np.nan, self._states[0, ..., _get_state(exit)])

    def predict_interval(self, exit: int | None, level: float) -> np.ndarray:
        """Return (lower, upper) on a last axis. The variances add on the scale of the log odds."""
        query = self.query._replace(exit=exit)
        bounds = predict_interval(self.fitted, self.batch.codes, query, level)
        if self.effects is None:
            return bounds
        estimate, average, shifted = self._states[..., _get_state(exit), None]
        widths = _to_log_odds(bounds) - _to_log_odds(average)
        calendar_widths = ndtri((1 + level) / 2) * (_to_log_odds(shifted) - _to_log_odds(estimate))
        bounds = expit(_to_log_odds(estimate) + np.hypot(widths, calendar_widths) * [-1, 1])
        return extend_to_estimate(bounds, estimate[..., 0])

    def predict_exceedance(
        self, exit: int | None, index: int, thresholds: np.ndarray
    ) -> np.ndarray:
        """Return P(prediction ≥ threshold) at the horizon `index`, rows by `thresholds`."""
        if self.effects is None:
            query = self.query._replace(times=self.query.times[..., [index]], exit=exit)
            return predict_exceedance(self.fitted, self.batch.codes, query, thresholds)[:, 0]
        estimate = _to_log_odds(self.predict_point(exit)[:, [index]])
        one_sd_bounds = self.predict_interval(exit, 2 * ndtr(1) - 1)[:, index]
        sds = np.maximum(np.abs(_to_log_odds(one_sd_bounds) - estimate), 1e-12)
        gaps = estimate - _to_log_odds(thresholds)
        return np.asarray(ndtr(gaps / np.where(gaps > 0, sds[:, :1], sds[:, 1:])))

    def shift_reference(self, exit: int | None, reference: np.ndarray) -> np.ndarray:
        """Return the average person's `reference` with its log odds shifted as each row's are."""
        if self.effects is None:
            return reference
        estimate, average, _ = _to_log_odds(self._states[..., _get_state(exit)])
        return np.asarray(expit(_to_log_odds(reference) + estimate - average))

    def compute_attributions(self, exit: int | None) -> Attributions:
        """Return the attributions at the only horizon. The reference holds the calendar effects."""
        query = self.query._replace(exit=exit)
        average = compute_attributions(self.fitted, self.batch.codes, query)
        if self.effects is None:
            return average
        prediction = self.predict_point(exit)[:, 0]
        reference = self.shift_reference(exit, average.reference[:, None])[:, 0]
        gaps = average.prediction - average.reference
        scales = np.ones(len(gaps))
        np.divide(prediction - reference, gaps, out=scales, where=np.abs(gaps) > 1e-9)
        return Attributions(prediction, reference, average.contributions * scales)

    @cached_property
    def _states(self) -> np.ndarray:
        """State probabilities by row, horizon and state: under the effects, under average
        conditions, and with the effects on that state raised by one SD.
        """
        batch, effects, elapsed = self.batch, self.effects, self.query.elapsed
        assert effects is not None and batch.spells is not None and elapsed is not None
        row_count, horizon_count = len(elapsed), self.query.times.shape[-1]
        horizons = np.maximum(self.query.times, elapsed[:, None]).ravel()
        origin_months = to_months(batch.spells.origin[batch.is_running])
        step_ends = np.append(effects.timeline.times[:-1], np.inf)
        predictor = self.fitted.predictors.point
        steps, exit_count = np.arange(len(step_ends)), self.fitted.grid.exit_count

        def predict_chunk(pairs: slice) -> np.ndarray:
            rows = np.arange(pairs.start, pairs.stop) // horizon_count
            times = np.minimum(elapsed[rows, None] + step_ends, horizons[pairs, None])
            query = PredictionQuery(times, elapsed[rows])
            average = convert_to_hazards(predict_states(predictor, batch.codes[:, rows], query)[0])
            bands = get_bands(effects.timeline.months - origin_months[rows, None])
            hazards, log_sds = average * effects.ratios[steps, bands], effects.log_sds[steps, bands]
            masks = np.vstack([np.ones(exit_count), np.eye(exit_count)])
            shifted = [
                convert_to_states(hazards * np.exp(log_sds * mask))[:, -1, state]
                for state, mask in enumerate(masks)
            ]
            states = [convert_to_states(values)[:, -1] for values in (hazards, average)]
            return np.stack([*states, np.column_stack(shifted)])

        chunks = split_rows(len(horizons), VALUES_PER_CHUNK // len(steps))
        states = np.concatenate(map_in_threads(predict_chunk, chunks), axis=1)
        return states.reshape(3, row_count, horizon_count, 1 + exit_count).clip(0, 1)


def _get_state(exit: int | None) -> int:
    return 0 if exit is None else 1 + exit


def _to_log_odds(probabilities: np.ndarray) -> np.ndarray:
    return np.asarray(logit(probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)))
