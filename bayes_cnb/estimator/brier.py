"""The Brier skill over Kaplan-Meier, with inverse probability of censoring weights (IPCW)."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bayes_cnb._runtime.errors import InputError
from bayes_cnb.features.cells import Cells
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.predictions import predict_point
from bayes_cnb.likelihood.prediction import PredictionQuery
from bayes_cnb.spells.product_limit import (
    factorize_sorted,
    find_quantile_indices,
    fit_censoring_curve,
    fit_kaplan_meier,
)
from bayes_cnb.spells.spells import Spells
from bayes_cnb.spells.time_units import round_times

# The censoring distribution is estimated within strata of entry time.
_MAX_DELAYED_STRATA = 5
_ROWS_PER_STRATUM = 500  # enough for a stable censoring curve
# Spells with and without delayed entry form separate strata only if each has this many rows.
# With fewer, a stratum's longest follow-up would reflect noise more than the study design.
_MIN_SEPARATE_ROWS = 50


@dataclass(frozen=True)
class FollowUp:
    """Spells with time measured from their entry, at which the prediction is made."""

    spells: Spells
    window: np.ndarray  # the time from each spell's entry to the horizon
    stratum: np.ndarray  # the index of each spell's censoring curve

    @classmethod
    def from_spells(
        cls, spells: Spells, horizon: float, ahead: bool = False
    ) -> tuple[np.ndarray, Self]:
        """Return the indices of the rows that can be evaluated at `horizon`, and their follow-up.

        A row is dropped if it enters after the horizon, or if its stratum is not observed that far.
        """
        entry_times, shifted = spells.entry_times, shift_to_entry(spells)
        if ahead:
            window = np.full(len(spells), horizon)
            # An extract often ends exactly at the horizon; spells censored there have survived it.
            duration = np.where(shifted.event, 1, 1 + 1e-9) * shifted.duration
            shifted = replace(shifted, duration=duration)
        else:
            window = round_times(horizon - entry_times)
        has_entered = (entry_times == 0) | (window > 0)
        stratum = _assign_strata(np.where(has_entered, entry_times, 0))
        max_durations = np.zeros(_MAX_DELAYED_STRATA + 1)
        np.maximum.at(max_durations, stratum, shifted.duration * has_entered)
        rows = np.flatnonzero(has_entered & (window < max_durations[stratum]))
        return rows, cls(shifted, window, stratum)[rows]

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(self.spells[rows], self.window[rows], self.stratum[rows])

    @cached_property
    def survived(self) -> np.ndarray:
        """Whether each spell was observed to last past the horizon."""
        return self.spells.duration > self.window

    def get_outcomes(self, exit_index: int | None) -> np.ndarray:
        """Return whether each spell survived or, given `exit_index`, took that exit in time."""
        if exit_index is None:
            return self.survived
        return ~self.survived & self.spells.event & (self.spells.exit == exit_index)

    def split_strata(self) -> list[np.ndarray | slice]:
        """Return a row selector for each non-empty stratum."""
        stratum_indices = np.flatnonzero(np.bincount(self.stratum))
        if len(stratum_indices) <= 1:
            return [slice(None)]
        return [self.stratum == index for index in stratum_indices]

    @cached_property
    def censoring_weights(self) -> np.ndarray:
        """1 / G(min(T, horizon)), as in scikit-survival; 0 if censored before the horizon."""
        censoring_survival = np.empty(len(self.spells))
        for rows in self.split_strata():
            spells = self.spells[rows]
            times, time_indices = factorize_sorted(np.minimum(spells.duration, self.window[rows]))
            censoring_survival[rows] = fit_censoring_curve(spells).get_survival(times)[time_indices]
        is_observed = (self.survived | self.spells.event) & (censoring_survival > 0)
        return np.divide(1, censoring_survival, out=np.zeros(len(is_observed)), where=is_observed)

    def compute_brier_losses(
        self, probabilities: np.ndarray, exit_index: int | None = None
    ) -> np.ndarray:
        """Return each spell's squared error, multiplied by its censoring weight."""
        return self.censoring_weights * (self.get_outcomes(exit_index) - probabilities) ** 2


def shift_to_entry(spells: Spells) -> Spells:
    """Return the spells with durations measured from entry."""
    if not spells.entry_times.any():
        return replace(spells, entry=None)
    return replace(spells, duration=round_times(spells.duration - spells.entry), entry=None)


def _assign_strata(entry_times: np.ndarray) -> np.ndarray:
    """Return stratum 0 for entry at time 0, and quantile groups from 1 for delayed entry."""
    delayed_times = entry_times[entry_times > 0]
    stratum_count = min(len(delayed_times) // _ROWS_PER_STRATUM, _MAX_DELAYED_STRATA)
    edges = np.zeros(0)
    if stratum_count > 1:
        edges = np.quantile(delayed_times, np.arange(1, stratum_count) / stratum_count)
    if min(len(delayed_times), len(entry_times) - len(delayed_times)) >= _MIN_SEPARATE_ROWS:
        edges = np.append(0, edges)
    return np.searchsorted(edges, entry_times).astype(np.uint8)


def predict_model_probabilities(
    fitted: Fitted,
    cells: Cells,
    horizons: np.ndarray,
    ahead: bool = False,
    exit_index: int | None = None,
) -> np.ndarray:
    """Return survival, or an exit's incidence, conditional on entry: horizons by rows."""
    entry_times = cells.spells.entry_times
    is_delayed = entry_times > 0
    probabilities = np.empty((len(horizons), len(cells)))
    if not is_delayed.all():
        codes = cells.codes.compress(~is_delayed, axis=1) if is_delayed.any() else cells.codes
        query = PredictionQuery(horizons, None, exit_index)
        probabilities[:, ~is_delayed] = predict_point(fitted, codes, query).T
    if is_delayed.any():
        codes, elapsed = cells.codes.compress(is_delayed, axis=1), entry_times[is_delayed]
        times = round_times(elapsed[:, None] + horizons) if ahead else horizons
        query = PredictionQuery(times, elapsed, exit_index)
        probabilities[:, is_delayed] = predict_point(fitted, codes, query).T
    return probabilities


def predict_null_probabilities(
    fitted: Fitted,
    spells: Spells,
    horizons: np.ndarray,
    ahead: bool = False,
    exit_index: int | None = None,
) -> np.ndarray:
    """Return what `predict_model_probabilities` does, from the pooled training curve.

    With `ahead`, a window that ends past the follow-up is shifted back to end there.
    """
    curve = fitted.baseline.curve
    entry_times, entry_indices = factorize_sorted(spells.entry_times)
    times = horizons[:, None]
    if ahead:
        entry_times = np.minimum(entry_times, np.maximum(fitted.grid.follow_up - times, 0))
        times = round_times(entry_times + times)
    elapsed = np.where(entry_times > 0, entry_times, -1)  # -1 keeps the events at time 0
    if exit_index is None:
        joint = curve.get_survival(times)
    else:
        joint = (curve.get_incidence(times) - curve.get_incidence(elapsed))[..., exit_index]
    conditional = joint / np.maximum(curve.get_survival(elapsed), 1e-300)
    return conditional[:, entry_indices]


def select_predictable_rows(
    fitted: Fitted, cells: Cells, ahead: bool = False
) -> tuple[np.ndarray, Cells]:
    """Return the indices and the cells of the rows that the model can predict.

    A model fitted to left-truncated data has a minimum elapsed time. An earlier entry is moved to
    that time; with `ahead` that would shift the horizons, so the row is dropped instead.
    """
    min_elapsed, spells = fitted.baseline.min_elapsed, cells.spells
    if not min_elapsed:
        return np.arange(len(cells)), cells
    entry_times = spells.entry_times
    is_predictable = entry_times >= min_elapsed
    if not ahead:
        is_predictable |= spells.duration > min_elapsed
    rows = np.flatnonzero(is_predictable)
    truncated_spells = replace(spells, entry=np.maximum(entry_times, min_elapsed))
    return rows, Cells(cells.codes, truncated_spells)[rows]


def validate_has_events(spells: Spells) -> None:
    """Raise InputError if every spell is censored."""
    if not spells.event.any():
        raise InputError(
            "there are no events to evaluate the model on. Check the event column, or use more "
            "rows."
        )


def compute_skill(loss: float, null_loss: float) -> float:
    """Return 1 − loss / null_loss, or 0 if `null_loss` is 0."""
    return float(1 - loss / null_loss) if null_loss else 0.0


def compute_brier_skill(fitted: Fitted, cells: Cells) -> float:
    """Return 1 − Brier(model) / Brier(training Kaplan-Meier), summed over event time deciles."""
    _, cells = select_predictable_rows(fitted, cells)
    validate_has_events(cells.spells)
    curve = fit_kaplan_meier(cells.spells)
    deciles = curve.times[find_quantile_indices(curve.event_counts, np.arange(1, 10) / 10)]
    horizons = np.unique(np.minimum(deciles, fitted.grid.follow_up))
    model_survival = predict_model_probabilities(fitted, cells, horizons)
    null_survival = predict_null_probabilities(fitted, cells.spells, horizons)
    loss = null_loss = 0.0
    for index, horizon in enumerate(horizons):
        rows, follow_up = FollowUp.from_spells(cells.spells, horizon)
        if len(rows):
            weights = follow_up.spells.weight
            loss += weights @ follow_up.compute_brier_losses(model_survival[index, rows])
            null_loss += weights @ follow_up.compute_brier_losses(null_survival[index, rows])
    return compute_skill(loss, null_loss)
