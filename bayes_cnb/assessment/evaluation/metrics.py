"""Accuracy, calibration, concordance and selection rates of ranked predictions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from bayes_cnb._runtime.compilation import Integers, Vector, compile_kernel
from bayes_cnb._runtime.threads import map_in_threads
from bayes_cnb.assessment.evaluation.groups import (
    MIN_GROUP_SIZE,
    Groups,
    Sample,
    Statistic,
    Values,
    flag_significant_groups,
    split_by_group,
)
from bayes_cnb.estimator.brier import FollowUp, compute_skill
from bayes_cnb.forecast.individual import TIE_TOLERANCE, compute_weighted_thresholds
from bayes_cnb.spells.product_limit import (
    compute_product_limit,
    factorize_sorted,
    find_quantile_indices,
)
from bayes_cnb.spells.spells import Spells

_RANK_TOLERANCE = 1e-8  # predictions this close are tied, as in scikit-survival


def compute_pseudo_values(
    follow_up: FollowUp, exit_index: int | None, group: np.ndarray | None = None
) -> np.ndarray:
    """Return each spell's infinitesimal-jackknife pseudo-value, computed within its `group`.

    A group's mean is its Kaplan-Meier survival, or its Aalen-Johansen incidence of the exit, and
    the variance of that mean is Greenwood's. A group whose curve is undefined at the horizon,
    because its follow-up ends in censoring before then, gets NaN.
    """
    values = follow_up.get_outcomes(exit_index).astype(float)
    is_censored = ~follow_up.survived & ~follow_up.spells.event
    for rows in [np.arange(len(values))] if group is None else split_by_group(group):
        if not is_censored[rows].any():
            continue
        group_follow_up = follow_up[rows]
        spells, window = group_follow_up.spells, group_follow_up.window
        is_longest = spells.duration == spells.duration.max()
        if not (spells.duration >= window).any() and not spells.event[is_longest].all():
            values[rows] = np.nan
            continue
        is_case = spells.event if exit_index is None else spells.event & (spells.exit == exit_index)
        for stratum in group_follow_up.split_strata():
            incidence = _linearize_incidence(spells[stratum], window[stratum], is_case[stratum])
            values[rows[stratum]] = 1 - incidence if exit_index is None else incidence
    return values


def _linearize_incidence(spells: Spells, window: np.ndarray, is_case: np.ndarray) -> np.ndarray:
    """Return the incidence F of the `is_case` events by each window w, plus the spell's influence.

    The influence is ∫₀ʷ S(u−) / Y(u) dMₖ(u) − ∫₀ʷ (F(w) − F(u)) / Y(u+) dM(u), where Y is the
    fraction at risk, and Mₖ and M are the spell's martingales for the cases and for all events.
    """
    max_window, weight = window.max(), spells.weight / spells.weight.sum()
    times, time_index = factorize_sorted(np.minimum(spells.duration, max_window))
    has_event = spells.event & (spells.duration <= max_window)
    at_risk = np.cumsum(np.bincount(time_index, weight)[::-1])[::-1]
    total_hazard = np.bincount(time_index, weight * has_event) / at_risk
    case_hazard = np.bincount(time_index, weight * (has_event & is_case)) / at_risk
    curve = compute_product_limit(case_hazard[:, None], total_hazard)
    incidence = curve.incidence[:, 0]
    at_risk_after = at_risk * np.where(total_hazard < 1 - 1e-12, 1 - total_hazard, np.inf)

    # If all windows are equal, one search serves for every spell.
    window_end = window if window.min() < max_window else max_window
    step_count = np.searchsorted(times, window_end, "right")
    estimate = np.append(0, incidence)[step_count]

    # Each martingale is the jump at the spell's event, minus the compensator while it is at risk.
    jump = is_case * (curve.survival_before / at_risk)[time_index]
    jump -= (estimate - incidence[time_index]) / at_risk_after[time_index]
    jump *= has_event & (time_index < step_count)
    steps_at_risk = np.minimum(time_index + 1, step_count)
    intercepts = curve.increments[:, 0] / at_risk + incidence * total_hazard / at_risk_after
    compensator = np.append(0, np.cumsum(intercepts))[steps_at_risk]
    compensator -= estimate * np.append(0, np.cumsum(total_hazard / at_risk_after))[steps_at_risk]
    return estimate + jump - compensator


def _compute_dense_ranks(values: np.ndarray) -> np.ndarray:
    """Return ranks from 0, equal for values within `_RANK_TOLERANCE` of each other."""
    unique_values, value_index = factorize_sorted(values)
    return np.append(0, np.cumsum(np.diff(unique_values) > _RANK_TOLERANCE))[value_index]


def compute_auc(
    scores: np.ndarray,
    is_case: np.ndarray,
    censoring_weights: np.ndarray,
    sample: Sample,
    stratum: np.ndarray,
) -> Statistic:
    """Return the IPCW probability that a case has a higher score than a control of its `stratum`.

    Ties count half. The standard error treats `censoring_weights` as known, which is slightly
    conservative.
    """
    weight, pair_weights = sample.weight * censoring_weights, np.zeros((2, len(scores)))
    for rows in filter(len, split_by_group(stratum)):
        ranks = _compute_dense_ranks(scores[rows])
        cases = np.bincount(ranks, weight[rows] * is_case[rows])
        controls = np.bincount(ranks, weight[rows] * ~is_case[rows])
        controls_below = np.cumsum(controls) - controls / 2
        cases_above = cases.sum() - np.cumsum(cases) + cases / 2
        pair_weights[0, rows] = np.where(is_case[rows], controls_below[ranks], cases_above[ranks])
        pair_weights[1, rows] = np.where(is_case[rows], controls.sum(), cases.sum())
    sample_size = min(sample.compute_size(is_case), sample.compute_size(~is_case))
    return _estimate_concordant_fraction(censoring_weights * pair_weights, sample, sample_size)


def compute_concordance(spells: Spells, risk: np.ndarray, stratum: np.ndarray) -> Statistic:
    """Return Harrell's C: the fraction of comparable pairs whose earlier event has the higher risk.

    An event is comparable with the spells of its `stratum` that are at risk at its time and have
    no event then. Tied risks count half. The time complexity is O(n log n).
    """
    pair_weights = np.zeros((2, len(spells)))
    for rows in filter(len, split_by_group(stratum)):
        pair_weights[:, rows] = _sum_risk_set_pairs(spells[rows], risk[rows])
    sample = Sample(spells.weight, spells.person)
    return _estimate_concordant_fraction(pair_weights, sample, sample.compute_size(spells.event))


def _estimate_concordant_fraction(
    pair_weights: np.ndarray, sample: Sample, sample_size: Values
) -> Statistic:
    """Return the U-statistic, given each row's weight of concordant and of comparable partners."""
    concordant, comparable = pair_weights @ sample.weight / 2  # each pair has two rows
    if not comparable > 0:
        return Statistic(np.nan, np.nan)
    fraction = np.clip(concordant / comparable, 0, 1)
    influence = (pair_weights[0] - fraction * pair_weights[1]) / comparable
    return Statistic(fraction, sample.compute_standard_error(influence), sample_size)


def _sum_risk_set_pairs(spells: Spells, risk: np.ndarray) -> np.ndarray:
    """Return each spell's weight of concordant partners, and of comparable partners."""
    # A copy with negative weight, censored at the entry time, cancels a spell until it enters.
    entry_times = spells.entry_times
    delayed_rows = np.flatnonzero(entry_times)
    _, time_index = factorize_sorted(np.append(spells.duration, entry_times[delayed_rows]))
    time_keys = 2 * time_index + np.append(~spells.event, np.ones(len(delayed_rows), bool))
    order = np.argsort(time_keys.astype(np.min_scalar_type(time_keys.max())), kind="stable")
    rows = np.append(np.arange(len(spells)), delayed_rows)[order]
    sign = np.where(order < len(spells), 1.0, -1.0)
    time_keys, ranks = time_keys[order], _compute_dense_ranks(risk)[rows]
    weight, has_event = sign * spells.weight[rows], time_keys % 2 == 0

    # One scan counts each spell's pairs as the earlier member, and one as the later member.
    backward = [np.ascontiguousarray(values[::-1]) for values in (time_keys, ranks, weight)]
    forward = [time_keys, ranks.max() - ranks, weight * has_event]
    as_earlier, as_later = map_in_threads(
        lambda arguments: _count_pairs(*arguments), [backward, forward], len(spells)
    )
    pair_weights = as_earlier[:, ::-1] * has_event + as_later * sign
    return np.array([np.bincount(rows, values) for values in pair_weights])


@compile_kernel
def _count_pairs(time_keys: Integers, ranks: Integers, weight: Vector) -> np.ndarray:
    """Return, for each row, the weight of preceding rows with a lower rank, and of all of them.

    Rows with the same time key do not precede each other. An equal rank counts half.
    """
    rank_count = ranks.max() + 1
    fenwick_tree, weight_by_rank = np.zeros(rank_count + 1), np.zeros(rank_count)
    pair_weights = np.empty((2, len(time_keys)))
    next_row, total_weight = 0, 0.0
    for row in range(len(time_keys)):
        while time_keys[next_row] != time_keys[row]:
            node = ranks[next_row] + 1
            while node <= rank_count:
                fenwick_tree[node] += weight[next_row]
                node += node & -node
            weight_by_rank[ranks[next_row]] += weight[next_row]
            total_weight += weight[next_row]
            next_row += 1
        node, lower_weight = ranks[row], weight_by_rank[ranks[row]] / 2
        while node > 0:
            lower_weight += fenwick_tree[node]
            node &= node - 1
        pair_weights[0, row], pair_weights[1, row] = lower_weight, total_weight
    return pair_weights


class Predictions(NamedTuple):
    """Predictions for the evaluated spells. Each array has the rows along its last axis."""

    probabilities: np.ndarray  # states by horizons by rows: survival, then each exit's incidence
    null_probabilities: np.ndarray  # the same from the pooled training curve
    auc_scores: np.ndarray  # the same, as if the spells of an `auc_stratum` entered together
    auc_stratum: np.ndarray  # the AUC compares only spells of one fit and similar entry times
    risk: np.ndarray  # higher for spells that are predicted to end earlier
    log_likelihood: np.ndarray
    fit_index: np.ndarray  # of the fold or back-test date; each has a separate selection threshold

    def select_rows(self, rows: np.ndarray) -> Self:
        return type(self)(*(values[..., rows] for values in self))

    def select_horizon(self, index: int) -> Self:
        return self._replace(
            probabilities=self.probabilities[:, index, None],
            null_probabilities=self.null_probabilities[:, index, None],
            auc_scores=self.auc_scores[:, index, None],
        )


class Selection(NamedTuple):
    """The spells that a rule selects, and every spell's outcome as a pseudo-value."""

    fraction: float  # the target; ties can exceed it
    selected: np.ndarray  # an indicator, or under random selection a probability
    outcomes: np.ndarray
    threshold: float = np.nan  # the mean over the fits


class Ranking:
    """Spells ranked by their probability of surviving one horizon, or of one exit by then."""

    def __init__(
        self,
        spells: Spells,
        predictions: Predictions,
        horizon: float,
        ahead: bool,
        exit_index: int | None,
    ) -> None:
        """Keep the `rows` that can be evaluated at `horizon`, the only one in `predictions`."""
        self.rows, self.follow_up = FollowUp.from_spells(spells, horizon, ahead)
        self.sample = Sample(self.follow_up.spells.weight, self.follow_up.spells.person)
        self.exit_index = exit_index
        state = 0 if exit_index is None else exit_index + 1
        self.probabilities = predictions.probabilities[state, 0, self.rows]
        self.null_probabilities = predictions.null_probabilities[state, 0, self.rows]
        self.auc_scores = predictions.auc_scores[state, 0, self.rows]
        self.auc_stratum = predictions.auc_stratum[self.rows]
        self.fit_index = predictions.fit_index[self.rows]
        self.elapsed = spells.entry_times[self.rows]

    @cached_property
    def outcomes(self) -> np.ndarray:
        return self._compute_pseudo_values()

    @cached_property
    def brier_losses(self) -> np.ndarray:
        return self.follow_up.compute_brier_losses(self.probabilities, self.exit_index)

    @cached_property
    def calibration_gap(self) -> Statistic:
        return self.sample.estimate_mean(self.probabilities - self.outcomes).with_limits(-1, 1)

    @cached_property
    def scores(self) -> dict[str, Statistic]:
        null_losses = self.follow_up.compute_brier_losses(self.null_probabilities, self.exit_index)
        null_brier = float(self.sample.estimate_mean(null_losses).value)
        brier = self.sample.estimate_mean(self.brier_losses)
        skill = compute_skill(float(brier.value), null_brier)
        # The delta method for a ratio of two means.
        linearized = self.sample.estimate_mean(self.brier_losses - (1 - skill) * null_losses)
        skill_error = linearized.standard_error / (null_brier or np.nan)
        return {
            "brier": brier.with_limits(0, 1),
            "skill": Statistic(skill, skill_error).with_limits(-np.inf, 1),
            "auc": self._compute_auc(self.auc_scores),
            "calibration_gap": self.calibration_gap,
        }

    def tabulate_overall(self) -> pd.DataFrame:
        """Return one row with the predicted and the observed proportion, and the scores."""
        predicted = self.sample.estimate_mean(self.probabilities)
        observed = self.sample.estimate_proportion(self.outcomes)
        row = {"rows": len(self.rows), "predicted": predicted.value}
        for name, statistic in {"observed": observed, **self.scores}.items():
            row |= statistic.to_columns(name)
        return pd.DataFrame([row])

    def tabulate_calibration(self, max_bins: int) -> pd.DataFrame:
        """Return the predicted and the observed proportion in quantile bins of the prediction."""
        bins = self._assign_quantile_bins(max_bins)
        sample = replace(self.sample, group=bins)
        predicted = sample.estimate_mean(self.probabilities)
        observed = sample.estimate_proportion(self._compute_pseudo_values(bins))
        columns = {"rows": np.bincount(bins), "predicted": predicted.value}
        return pd.DataFrame(columns | observed.to_columns("observed"))

    def tabulate_capacity(self, fractions: Sequence[float]) -> pd.DataFrame:
        """Return the precision and recall of selecting each top fraction by the prediction."""
        rows = []
        for selection in self._select_top_rows(self.probabilities, fractions):
            row = {"share": selection.fraction, "threshold": selection.threshold}
            predicted = self.sample.estimate_mean(self.probabilities, selection.selected)
            rows.append(row | self._compute_rates(selection) | {"predicted": predicted.value})
        return pd.DataFrame(rows)

    def tabulate_baselines(self, fractions: Sequence[float]) -> pd.DataFrame:
        """Return precision and recall under each selection rule, and the model's gain over it."""
        selectors = {"model": self._select_top_rows(self.probabilities, fractions)}
        aucs = {"model": self._compute_auc(self.auc_scores).value, "chance": 0.5}
        if np.ptp(self.elapsed) > 0:
            selectors["longest wait"] = self._select_top_rows(self.elapsed, fractions)
            aucs["longest wait"] = self._compute_auc(self.elapsed).value
        rows = []
        for fraction in fractions:
            selections = {rule: next(selector) for rule, selector in selectors.items()}
            probabilities = np.full(len(self.rows), fraction)
            selections["chance"] = Selection(fraction, probabilities, self.outcomes)
            model_precision = self._linearize_precision(selections["model"])
            for rule, selection in selections.items():
                gains = model_precision - self._linearize_precision(selection)
                gain = self.sample.estimate_mean(gains).with_limits(-1, 1)
                row = {"share": fraction, "rule": rule, "auc": aucs[rule]}
                rows.append(row | self._compute_rates(selection) | gain.to_columns("model_gain"))
        return pd.DataFrame(rows)

    def tabulate_groups(self, groups: Groups, fraction: float, alpha: float) -> pd.DataFrame:
        """Return calibration and error rates by group, tested at family-wise error rate `alpha`."""
        present_codes, group = np.unique(groups.codes[self.rows], return_inverse=True)
        sample = replace(self.sample, group=group)
        [selection] = self._select_top_rows(self.probabilities, [fraction], group)
        selected, positives = selection.selected, selection.outcomes
        outcomes = self._compute_pseudo_values(group)
        negatives = 1 - positives
        calibration_gap = sample.estimate_mean(self.probabilities - outcomes).with_limits(-1, 1)
        # Each statistic, with the rows' membership of its denominator.
        statistics: dict[str, tuple[Statistic, Values]] = {
            "calibration_gap": (calibration_gap, 1.0),
            "selected": (sample.estimate_proportion(selected), 1.0),
            "missed": (sample.estimate_proportion(~selected, positives), positives),
            "false_alarms": (sample.estimate_proportion(selected, negatives), negatives),
        }
        columns = {
            "group": np.array([*groups.levels, ""], object)[present_codes],
            "rows": np.bincount(group),
            **sample.estimate_mean(self.probabilities).with_limits(0, 1).to_columns("predicted"),
            **sample.estimate_proportion(outcomes).to_columns("observed"),
        }
        bonferroni_alpha = alpha / (len(statistics) * max(len(groups.levels), 1))
        is_significant = []
        for name, (statistic, membership) in statistics.items():
            columns |= statistic.to_columns(name)
            sizes = sample.compute_total(membership)
            is_significant.append(flag_significant_groups(statistic, sizes, bonferroni_alpha))
        names = np.array(list(statistics))
        gaps = [", ".join(names[flags]) for flags in np.transpose(is_significant)]
        return pd.DataFrame(columns).assign(gap=gaps)[present_codes < len(groups.levels)]

    def _compute_pseudo_values(self, group: np.ndarray | None = None) -> np.ndarray:
        return compute_pseudo_values(self.follow_up, self.exit_index, group)

    def _compute_auc(self, priority: np.ndarray) -> Statistic:
        is_case = self.follow_up.get_outcomes(self.exit_index)
        censoring_weights = self.follow_up.censoring_weights
        return compute_auc(priority, is_case, censoring_weights, self.sample, self.auc_stratum)

    def _assign_quantile_bins(self, max_bins: int) -> np.ndarray:
        """Return each row's bin. No bin splits a tie, or has under `MIN_GROUP_SIZE` rows."""
        row_count = len(self.rows)
        order = np.argsort(self.probabilities)
        sorted_probabilities = self.probabilities[order]
        bin_count = max(min(max_bins, row_count // MIN_GROUP_SIZE), 1)
        quantiles = np.arange(1, bin_count) / bin_count
        edges = sorted_probabilities[find_quantile_indices(self.sample.weight[order], quantiles)]
        bin_starts = [0]
        for start in np.searchsorted(sorted_probabilities, edges, "right"):
            if min(start - bin_starts[-1], row_count - start) >= MIN_GROUP_SIZE:
                bin_starts.append(start)
        return np.searchsorted(sorted_probabilities[bin_starts[1:]], self.probabilities, "right")

    def _select_top_rows(
        self, priority: np.ndarray, fractions: Sequence[float], group: np.ndarray | int = 0
    ) -> Iterator[Selection]:
        """Yield each fraction's selection, with pseudo-values stratified by it and by `group`.

        Censoring may differ between the selected spells and the others.
        """
        fit_index = self.fit_index
        if fit_index.any():
            _, fit_index = np.unique(fit_index, return_inverse=True)
        orders = (rows[np.argsort(priority[rows])] for rows in split_by_group(fit_index))
        thresholds_by_fit = [
            compute_weighted_thresholds(priority[order], self.sample.weight[order], fractions)
            for order in orders
        ]
        for fraction, thresholds in zip(fractions, np.transpose(thresholds_by_fit), strict=True):
            selected = priority >= thresholds[fit_index] - TIE_TOLERANCE
            outcomes = self._compute_pseudo_values(2 * group + selected)
            yield Selection(fraction, selected, outcomes, thresholds.mean())

    def _compute_rates(self, selection: Selection) -> dict[str, Values]:
        """Return the selection rate, precision and recall, keyed by column name."""
        selected, outcomes = selection.selected, selection.outcomes
        precision = self.sample.estimate_proportion(np.where(selected, outcomes, 0), selected)
        recall = self.sample.estimate_proportion(selected, outcomes)
        return {
            "selected": self.sample.estimate_mean(selected).value,
            **precision.to_columns("long_term" if self.exit_index is None else "exited"),
            **recall.to_columns("reached"),
        }

    def _linearize_precision(self, selection: Selection) -> np.ndarray:
        """Return the precision plus each row's influence on it."""
        selected, outcomes = selection.selected, selection.outcomes
        precision = self.sample.estimate_mean(outcomes, selected).value
        selection_rate = self.sample.estimate_mean(selected).value
        return precision + selected * (outcomes - precision) / selection_rate
