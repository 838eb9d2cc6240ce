"""Breslow's estimator for the tail: the baseline hazard divided by the risk set's mean ratio."""

from dataclasses import replace

import numpy as np

from bayes_cnb.likelihood.baseline import BaselineHazard
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.prediction import predict_class_probabilities
from bayes_cnb.likelihood.subsampling import draw_subsample
from bayes_cnb.spells.product_limit import MIN_SPELL_COUNT

_MAX_TAIL_CELLS = 20_000
_EXTRAPOLATION_START = 0.9  # the fraction of the follow-up whose risk set is used after its end


def estimate_tail_ratios(likelihood: Likelihood, tables: np.ndarray) -> BaselineHazard:
    """Return the baseline with the mean hazard ratio of each risk set: equation (tail)."""
    baseline, grid = likelihood.baseline, likelihood.grid
    reaches_tail = likelihood.cells.spells.duration >= grid.knots[grid.tail_start - 1]
    sample = draw_subsample(likelihood.select_cells(np.flatnonzero(reaches_tail)), _MAX_TAIL_CELLS)
    probabilities = predict_class_probabilities(tables, sample.cells.codes)
    ratios = baseline.tail.compute_hazard_ratios(probabilities)
    at_risk_counts = _sum_over_risk_sets(sample, np.ones(len(ratios)))
    ratio_sums = np.column_stack([_sum_over_risk_sets(sample, column) for column in ratios.T])

    # Pseudo-spells with the marginal ratios stabilize the means of small risk sets.
    marginal_ratios = baseline.tail.compute_hazard_ratios(baseline.class_probabilities)
    pseudo_sums = MIN_SPELL_COUNT * marginal_ratios
    mean_ratios = (ratio_sums + pseudo_sums) / (at_risk_counts[:, None] + MIN_SPELL_COUNT)

    # Row i applies to the step to knot index i + 1, and the last row to times after the follow-up.
    late_index = int(grid.count_knots(_EXTRAPOLATION_START * grid.follow_up))
    tail_ratios = np.vstack([mean_ratios[1:], mean_ratios[max(grid.tail_start, late_index)]])
    tail_ratios[: grid.tail_start] = 1
    return replace(baseline, tail_ratios=tail_ratios)


def _sum_over_risk_sets(likelihood: Likelihood, values: np.ndarray) -> np.ndarray:
    """Return the weighted sum of the cells' `values` over the risk set at each knot index."""
    index_count = len(likelihood.grid.knots) + 1
    weighted_values = likelihood.weight_scale * likelihood.weight * values
    end_indices = likelihood.grid.count_knots(likelihood.cells.spells.duration)
    changes = np.bincount(end_indices, weighted_values, index_count)
    if len(likelihood.outcomes.entry):
        changes -= np.bincount(likelihood.outcomes.entry, weighted_values, index_count)
    return np.cumsum(changes[::-1])[::-1]
