"""Goodness of fit on a set of rows: the tests of all groups, and the curves of any one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import ndtr, rel_entr

from bayes_cnb._runtime.errors import InputError
from bayes_cnb.assessment.diagnostics.event_counts import EventCounts, RiskSets
from bayes_cnb.assessment.diagnostics.stratification import (
    ALL_ROWS,
    BY_RISK,
    Stratification,
    build_stratifications,
    compute_design_effects,
    compute_score_residuals,
)
from bayes_cnb.assessment.evaluation.groups import MIN_GROUP_SIZE
from bayes_cnb.features.cells import Cells
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.predictions import compute_central_interval
from bayes_cnb.forecast.replicates import fit_auxiliary_model
from bayes_cnb.likelihood.prediction import Predictor
from bayes_cnb.priors.dirichlet import FlatPrior
from bayes_cnb.spells.product_limit import (
    compute_product_limit,
    find_quantile_indices,
    fit_kaplan_meier,
)
from bayes_cnb.spells.spells import Spells

RUNNING = "running"
ALPHA = 0.05  # the family-wise error rate of all the tests
# Each window lies between two quantiles of the event times.
_WINDOW_QUANTILES = np.array(
    [(0, 0.1), (0, 0.25), (0, 0.5), (0, 0.75), (0, 1), (0.25, 0.75), (0.5, 1), (0.75, 1), (0.9, 1)]
)
_MIN_AT_RISK = 10  # in effective rows, for a period to count toward a gap
_DRAW_COUNT, _REPLICATES_PER_DRAW = 100, 10
# Subsamples suffice for the difference between a curve and that of the MAP estimate.
_DRAW_SAMPLE_SIZE, _MCCCLE_SAMPLE_SIZE = 1_000, 50_000
_MAX_MCCCLE_EDGES = 16  # with more, a flat fit is slow and gives classes probability 0


class GoodnessOfFit:
    """The observed and expected events of `cells` under a fit, in every stratification.

    A group is identified by its index in the event counts. Group 0 is all rows, and the groups
    of `user_stratifications` come last.
    """

    def __init__(
        self,
        fitted: Fitted,
        cells: Cells,
        period_ends: np.ndarray,
        user_stratifications: Sequence[Stratification] = (),
        seed: int = 0,
    ) -> None:
        self.fitted, self.period_ends, self.seed = fitted, period_ends, seed
        self.states = np.array([RUNNING, *fitted.grid.exits])
        self.is_training_data = fitted.is_training_data(cells)
        rows, spells = _left_truncate(cells.spells, fitted.grid.truncation_time or np.nan)
        if not spells.event.any():
            raise InputError(
                "there are no events in these rows to compare the model with. "
                "Check the event column."
            )
        cells = Cells(np.ascontiguousarray(cells.codes[:, rows]), spells)
        residuals = compute_score_residuals(fitted, cells)
        stratifications = build_stratifications(fitted, cells, residuals)
        for stratification in user_stratifications:
            stratifications.append(stratification._replace(codes=stratification.codes[rows]))
        # `group` is missing for a stratification's unassigned rows.
        groups = [
            (kind, name, level, multiplicity)
            for kind, name, levels, _, multiplicity in stratifications
            for level in (*levels, None)
        ]
        self.groups = pd.DataFrame(groups, columns=["kind", "look", "group", "multiplicity"])

        offsets = np.cumsum([0, *(stratification.code_count for stratification in stratifications)])
        codes = np.array([stratification.codes for stratification in stratifications], np.uint16)
        self.risk_sets = RiskSets(cells, fitted.baseline, period_ends, codes, offsets)
        self.counts = self.risk_sets.count_events(fitted.predictors.point)
        self.map_hazards = self.counts.expected_hazards  # groups by periods by states
        has_sampling_weights = fitted.weight_scale != 1 or bool((spells.weight % 1).any())
        self.has_unequal_weights = has_sampling_weights and bool(np.ptp(spells.weight))
        effects = compute_design_effects(stratifications, spells, residuals, has_sampling_weights)
        self.design_effects = effects[:, None]
        self.effective_at_risk = self.counts.at_risk[..., 0] / self.design_effects

    def find_gaps(self, tolerance: float, min_group_size: int = MIN_GROUP_SIZE) -> pd.DataFrame:
        """Return each group's worst window and state, worst first, indexed by group.

        The p-values are Bonferroni-adjusted, with equal parts of `ALPHA` for the kinds of groups.
        """
        is_large = self.effective_at_risk.max(axis=1) >= min_group_size
        is_reported = (is_large & self.groups["group"].notna()) | (self.groups["kind"] == ALL_ROWS)
        windows = self._select_windows()
        gaps = pd.concat(self._test_window(window, is_reported.to_numpy()) for window in windows)
        gaps["gap"] = gaps["observed"] - gaps["predicted"]
        family = gaps["kind"].replace(ALL_ROWS, BY_RISK)
        family_sizes = gaps["multiplicity"].groupby(family.to_numpy()).transform("sum")
        test_counts = family_sizes.to_numpy() * family.nunique()
        gaps["p_value"] = np.minimum(2 * ndtr(-gaps["z"]) * test_counts, 1)
        is_significant = gaps["p_value"] < ALPHA
        gaps["misfit"] = is_significant & (gaps["gap"].abs() >= tolerance)
        severity = gaps["lower_bound"].where(is_significant, gaps["z"])
        gaps = gaps.iloc[np.lexsort((-severity, ~is_significant, ~gaps["misfit"]))]
        return gaps[~gaps.index.duplicated()].drop(columns=["multiplicity", "z", "lower_bound"])

    def _select_windows(self) -> list[slice]:
        """Return the distinct, non-empty ranges of periods for `_WINDOW_QUANTILES`."""
        curve = self.fitted.baseline.curve
        times = curve.times[find_quantile_indices(curve.event_counts, _WINDOW_QUANTILES)]
        bounds = np.searchsorted(self.period_ends, times) + 1
        bounds[_WINDOW_QUANTILES == 0] = 0
        bounds[_WINDOW_QUANTILES == 1] = len(self.period_ends)
        return [slice(start, stop) for start, stop in np.unique(bounds, axis=0) if start < stop]

    def _test_window(self, window: slice, is_reported: np.ndarray) -> pd.DataFrame:
        """Return each group's and state's z-score, and its gap with the largest lower bound."""
        counts = EventCounts(*(sums[:, window] for sums in self.counts))
        z = self._compute_deviance_residuals(counts, window)
        is_usable = self.effective_at_risk[:, window, None] >= _MIN_AT_RISK
        observed = _compute_state_probabilities(counts.to_hazards(counts.observed) * is_usable)
        predicted = _compute_state_probabilities(counts.expected_hazards * is_usable)

        # Greenwood's variance for survival, and the leading term of Aalen's for an exit.
        count_variances = is_usable * counts.variance * self.design_effects[..., None]
        hazard_variances = count_variances / np.maximum(counts.at_risk, 1e-100) ** 2
        survival = predicted[..., :1]
        conditional_survival = np.maximum(1 - counts.expected_hazards[..., :1], 0.01)
        greenwood_sums = np.cumsum(hazard_variances[..., :1] / conditional_survival**2, axis=1)
        variance = np.cumsum(hazard_variances * survival**2, axis=1)
        variance[..., :1] = survival**2 * greenwood_sums

        gaps = (observed - predicted) * np.sign(z)[:, None]  # in the direction of the excess events
        gaps[..., 0] *= -1  # more events mean lower survival
        is_candidate = is_usable & ((variance > 0) | (gaps > 0))
        lower_bounds = np.where(is_candidate, gaps - 2 * variance**0.5, -np.inf)
        is_tested = is_reported[:, None] & is_usable.any(axis=1)
        group, state = np.nonzero(np.broadcast_to(is_tested, z.shape))
        period = lower_bounds.argmax(axis=1)[group, state]
        return self.groups.iloc[group].assign(
            state=self.states[state],
            since=self.period_ends[window.start - 1] if window.start else np.nan,
            time=self.period_ends[window][period],
            lower_bound=lower_bounds[group, period, state],
            observed=observed[group, period, state],
            predicted=predicted[group, period, state],
            z=np.abs(z[group, state]),
        )

    def _compute_deviance_residuals(self, counts: EventCounts, window: slice) -> np.ndarray:
        """Return the z-scores of the observed against the expected `counts`, groups by states.

        Each is the signed root of the deviance of a binomial count with the same mean and variance.
        Unlike the Pearson residual of a small count, it is close to normal far into the tails.
        """
        totals = EventCounts(*(sums.sum(axis=1) for sums in counts))
        # A continuity correction of half an event keeps the deviance finite at hazards 0 and 1.
        correction = self.design_effects / 2
        observed = totals.observed + correction
        expected = np.maximum(totals.expected + correction, correction)
        binomial_variance = totals.variance + correction
        empirical_variance = self.has_unequal_weights * totals.squared_residuals
        variance = np.maximum(self.design_effects * binomial_variance, empirical_variance)
        if not self.is_training_data:  # estimation error adds to the variance
            deviations = self._posterior_deviations[:, :, window]
            count_deviations = np.einsum("dgts,gts->dgs", deviations, counts.at_risk)
            variance += np.mean(count_deviations**2, axis=0)
        trials = expected / np.maximum(1 - binomial_variance / expected, 1e-6)
        trials = np.maximum(trials, np.maximum(observed, expected) + correction)
        deviance = 2 * rel_entr([observed, trials - observed], [expected, trials - expected]).sum(0)
        dispersion = variance / binomial_variance
        return np.sign(observed - expected) * np.sqrt(np.maximum(deviance, 0) / dispersion)

    def tabulate_curves(
        self, group: int, interval: float, since: float = np.nan
    ) -> dict[str, pd.DataFrame]:
        """Return a table of curves for each state, for the group's spells that outlast `since`."""
        exit_count, times = len(self.fitted.grid.exits), self.period_ends
        _, spells = _left_truncate(self.risk_sets.select_spells(group), since)
        curve = fit_kaplan_meier(spells, exit_count)
        observed = np.c_[curve.get_survival(times), curve.get_incidence(times)[:, :exit_count]]

        def shift_hazards(deviations: np.ndarray | float) -> np.ndarray:
            return ~(times <= since)[:, None] * np.clip(self.map_hazards[group] + deviations, 0, 1)

        at_risk = self.effective_at_risk[group, :, None]
        rng = np.random.default_rng([self.seed, group])
        hazard_draws = shift_hazards(self._posterior_deviations[:, group])
        replicates = _draw_replicate_curves(hazard_draws, at_risk, rng)
        band = compute_central_interval(np.moveaxis(replicates, 0, -1), interval)
        mcccle = _compute_state_probabilities(shift_hazards(self._mcccle_deviations[group]))
        map_estimate = _compute_state_probabilities(shift_hazards(0))
        estimates = np.stack([observed, mcccle, map_estimate], axis=-1)
        # Half an event of tolerance, as the band has no width where no replicate has an event.
        margin = 0.5 / max(at_risk.max(), 1)
        is_outside = (estimates < band[..., :1] - margin) | (estimates > band[..., 1:] + margin)

        tables = {}
        for state, state_name in enumerate(self.states.tolist()):
            names = np.array(["aalen_johansen" if state else "kaplan_meier", "mcccle", "map"])
            values = np.c_[times, estimates[:, state], band[:, state]]
            table = pd.DataFrame(values, columns=["time", *names.tolist(), "lower", "upper"])
            table["outside"] = [", ".join(names[flags]) for flags in is_outside[:, state]]
            tables[state_name] = table[~(times < since) & (times <= spells.duration.max())]
        return tables

    @cached_property
    def _mcccle_deviations(self) -> np.ndarray:
        """The hazards of a flat-prior fit to these rows minus those of the MAP estimate."""
        fitted, cells, grid = self.fitted, self.risk_sets.cells, self.fitted.grid
        if self.is_training_data and fitted.prior == FlatPrior():
            return np.zeros_like(self.map_hazards)
        cells = Cells(cells.codes[: len(fitted.design.features)], cells.spells)
        edges = grid.edges if len(grid.edges) <= _MAX_MCCCLE_EDGES else None
        _, mcccle, codes = fit_auxiliary_model(FlatPrior(), cells, edges, grid.exits)
        rows, sample = self.risk_sets.draw_subsample(_MCCCLE_SAMPLE_SIZE, self.seed)
        recoded_sample = replace(sample, cells=Cells(codes[:, rows], sample.cells.spells))
        hazards = recoded_sample.count_events(mcccle).expected_hazards
        return hazards - sample.count_events(fitted.predictors.point).expected_hazards

    @cached_property
    def _posterior_deviations(self) -> np.ndarray:
        """The hazards of `_DRAW_COUNT` posterior draws minus those of the MAP estimate."""
        baseline, predictors = self.fitted.baseline, self.fitted.predictors
        table_draws, rng = predictors.pooled_table_draws, np.random.default_rng(self.seed)
        weights = baseline.draw_weights(_DRAW_COUNT, np.random.RandomState(rng.integers(2**32)))
        _, sample = self.risk_sets.draw_subsample(_DRAW_SAMPLE_SIZE, self.seed + 1)
        hazards = []
        for draw, index in enumerate(np.resize(rng.permutation(len(table_draws)), _DRAW_COUNT)):
            draw_weights = weights.select_draws(slice(draw, draw + 1))
            predictor = Predictor.from_logits(table_draws[index], baseline, draw_weights)
            hazards.append(sample.count_events(predictor).expected_hazards)
        return np.array(hazards) - sample.count_events(predictors.point).expected_hazards


def _compute_state_probabilities(hazards: np.ndarray) -> np.ndarray:
    """Return survival and then each exit's incidence, from hazards as (..., periods, states)."""
    curves = compute_product_limit(hazards[..., 1:], hazards[..., 0])
    return np.concatenate([curves.survival[..., None], curves.incidence], axis=-1)


def _draw_replicate_curves(
    hazards: np.ndarray, at_risk: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the curves of binomial event counts, conditional on the observed numbers at risk."""
    hazards = np.repeat(hazards, _REPLICATES_PER_DRAW, axis=0)
    at_risk = np.maximum(np.rint(at_risk), 1).astype(int)
    event_counts = rng.binomial(at_risk, hazards[..., :1])
    exit_fractions = np.minimum(hazards[..., 1:] / np.maximum(hazards[..., :1], 1e-300), 1)
    exit_counts = rng.binomial(event_counts, exit_fractions)
    return _compute_state_probabilities(np.concatenate([event_counts, exit_counts], -1) / at_risk)


def _left_truncate(spells: Spells, time: float) -> tuple[np.ndarray | slice, Spells]:
    """Return the rows with positive weight that last past `time`, and their spells entering then.

    If `time` is NaN, spells of duration 0 are included too.
    """
    is_included = (spells.weight > 0) & ~(spells.duration <= time)
    rows = slice(None) if is_included.all() else np.flatnonzero(is_included)
    if time > 0:
        spells = replace(spells, entry=np.maximum(spells.entry_times, time))
    return rows, spells[rows]
