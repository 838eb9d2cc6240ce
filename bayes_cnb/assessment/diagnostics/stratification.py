"""Stratifications for goodness-of-fit tests: by predicted risk, by feature and by feature pair."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_cnb.assessment.evaluation.groups import factorize_persons
from bayes_cnb.features.cells import Cells
from bayes_cnb.features.feature import Feature
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.io.columns import format_intervals
from bayes_cnb.likelihood.prediction import PredictionQuery, predict_probability
from bayes_cnb.spells.product_limit import find_quantile_indices
from bayes_cnb.spells.spells import Spells

# The values of the column `kind` of `Comparison.gaps`.
ALL_ROWS, BY_RISK, BY_FEATURE, BY_PAIR, USER_DEFINED = "all", "risk", "feature", "pair", "by"
# The maximum numbers of groups for an ordered and for an unordered feature.
_SINGLE_FEATURE_LIMITS, _PAIRED_FEATURE_LIMITS = (6, 30), (3, 6)
_RISK_GROUP_COUNT = 8
_PAIR_COUNT = 3
_MAX_PAIRED_FEATURES = 30
_MAX_SCREENING_ROWS = 100_000


class Stratification(NamedTuple):
    """A partition of the rows into groups."""

    kind: str
    name: str
    levels: list[str]
    codes: np.ndarray  # each row's index in `levels`; len(levels) if it is in no group
    multiplicity: float = 1.0  # the number of groups that were screened for each of these

    @property
    def code_count(self) -> int:
        return len(self.levels) + 1


def build_stratifications(
    fitted: Fitted, cells: Cells, residuals: np.ndarray
) -> list[Stratification]:
    """Return the default stratifications, starting with the single group of all rows."""
    pairable_features = _stratify_by_features(fitted, cells, *_PAIRED_FEATURE_LIMITS)
    return [
        Stratification(ALL_ROWS, "all", ["all"], np.zeros(len(cells), np.uint16)),
        *_stratify_by_risk(fitted, cells),
        *_stratify_by_features(fitted, cells, *_SINGLE_FEATURE_LIMITS),
        *_screen_pairs([*pairable_features], residuals, cells.spells.weight),
    ]


def compute_score_residuals(fitted: Fitted, cells: Cells) -> np.ndarray:
    """Return score residuals, directions by rows: for an earlier event, and then for each exit."""
    grid = fitted.grid
    class_intervals, class_exits = np.divmod(np.arange(grid.class_count), grid.exit_count)
    interval_probabilities = np.bincount(class_intervals, fitted.baseline.class_probabilities)
    midranks = np.cumsum(interval_probabilities) - interval_probabilities / 2
    is_closed = class_intervals < class_intervals[-1]
    exit_directions = [is_closed & (class_exits == index) for index in range(len(grid.exits))]
    directions = np.array([-midranks[class_intervals], *exit_directions])
    return fitted.build_likelihood(cells).compute_residuals(fitted.tables, directions)


def compute_design_effects(
    stratifications: list[Stratification],
    spells: Spells,
    residuals: np.ndarray,
    has_sampling_weights: bool,
) -> np.ndarray:
    """Return Kish's design effects: the weight of one independent spell in each group.

    Rows are clustered by person, with the largest intraclass correlation among the `residuals`.
    """
    weight = spells.weight
    variance_weight = weight**2 if has_sampling_weights else weight
    person = factorize_persons(spells.person, len(spells))
    clustered_rows = np.flatnonzero(np.bincount(person)[person] > 1)
    person, clustered_weight = person[clustered_rows], weight[clustered_rows]

    pair_weight = _sum_cross_products(clustered_weight, person).sum()
    correlations = []
    for values in residuals:
        covariance = _sum_cross_products(clustered_weight * values[clustered_rows], person).sum()
        variance = pair_weight * np.average(values**2, weights=weight)
        correlations.append(covariance / max(variance, 1e-300))
    correlation = np.clip(max(correlations), 0, 1)

    effects = []
    for stratification in stratifications:
        codes, code_count = stratification.codes, stratification.code_count
        clusters, _ = pd.factorize(person * code_count + codes[clustered_rows])
        pair_weights = _sum_cross_products(clustered_weight, clusters)
        variances = np.bincount(codes, variance_weight, code_count)
        variances += correlation * np.bincount(codes[clustered_rows], pair_weights, code_count)
        totals = np.bincount(codes, weight, code_count)
        effects.append(np.divide(variances, totals, out=np.ones(code_count), where=totals > 0))
    return np.concatenate(effects)


def _sum_cross_products(values: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Return each value times the sum of the other values in its cluster."""
    return values * (np.bincount(clusters, values)[clusters] - values)


def _stratify_by_risk(fitted: Fitted, cells: Cells) -> Iterator[Stratification]:
    """Yield quantile groups of survival and of each exit's incidence at the median event time."""
    time, exits = fitted.baseline.median_event_time, fitted.grid.exits
    quantiles = np.arange(1, _RISK_GROUP_COUNT) / _RISK_GROUP_COUNT
    for exit_index in (None, *range(len(exits))):
        query = PredictionQuery(np.array([time]), None, exit_index)
        probabilities = predict_probability(fitted.predictors.point, cells.codes, query)[0, :, 0]
        per_mille = np.ceil(probabilities * 1_000).astype(int)  # so that the labels are exact
        histogram = np.bincount(per_mille, cells.spells.weight)
        edges = np.unique(find_quantile_indices(histogram, quantiles))
        edges = edges[edges < len(histogram) - 1]
        if len(edges):
            codes = np.searchsorted(edges, np.arange(len(histogram))).astype(np.uint16)[per_mille]
            outcome = "lasting past" if exit_index is None else f"{exits[exit_index]} by"
            name = f"predicted % {outcome} {fitted.format_duration(time)}"
            yield Stratification(BY_RISK, name, format_intervals(edges / 10), codes)


def _stratify_by_features(
    fitted: Fitted, cells: Cells, max_ordered: int, max_unordered: int
) -> Iterator[Stratification]:
    """Yield the levels of each feature that has several, merged if they exceed the maximum."""
    for (feature, span), codes in zip(fitted.design.column_spans, cells.codes, strict=False):
        names, level_groups, margin = feature.levels, np.arange(len(feature)), fitted.margins[span]
        if feature.ordered and len(feature.labels) > max_ordered:
            names, level_groups = _merge_adjacent_levels(feature, margin, max_ordered)
        elif not feature.ordered and len(feature) > max_unordered:
            frequent = np.sort(np.argsort(-margin, kind="stable")[: max_unordered - 1])
            names = [*(names[index] for index in frequent), "(the rest)"]
            level_groups = np.full(len(feature), len(frequent))
            level_groups[frequent] = range(len(frequent))
        if len(names) > 1:
            # Clipping maps the code of an unseen level to the last entry, which is no group.
            lookup = np.r_[np.zeros(span.start), level_groups, len(names)].astype(np.uint16)
            yield Stratification(BY_FEATURE, feature.name, names, lookup.take(codes, mode="clip"))


def _merge_adjacent_levels(
    feature: Feature, margin: np.ndarray, group_count: int
) -> tuple[list[str], np.ndarray]:
    """Return the names of quantile groups of the ordered levels, and each level's group."""
    ordered_count = len(feature.labels)
    ends = find_quantile_indices(margin[:ordered_count], np.arange(1, group_count) / group_count)
    ends = np.unique(np.minimum(ends, ordered_count - 2))
    if feature.cuts is None:
        runs = np.split(np.array(feature.labels), ends + 1)
        names = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    else:
        names = format_intervals(np.array(feature.cuts)[ends])
    # Levels outside the order, such as the missing level, each remain a group.
    names += feature.levels[ordered_count:]
    ordered_groups = np.searchsorted(ends, np.arange(ordered_count))
    return names, np.append(ordered_groups, np.arange(len(ends) + 1, len(names)))


def _screen_pairs(
    features: list[Stratification], residuals: np.ndarray, weight: np.ndarray
) -> list[Stratification]:
    """Return the cross-classifications with the largest standardized residual chi-squared."""
    rows = slice(None, None, math.ceil(len(weight) / _MAX_SCREENING_ROWS))
    weighted_residuals = residuals[:, rows] * weight[rows]

    def compute_chi_squared(pair: tuple[Stratification, Stratification]) -> float:
        codes = _cross_classify(*pair, rows).codes
        sums = np.array([np.bincount(codes, values) for values in weighted_residuals])
        variances = np.array([np.bincount(codes, values**2) for values in weighted_residuals])
        chi_squared = (sums**2 / np.maximum(variances, 1e-300)).sum()
        degrees_of_freedom = int(np.count_nonzero(variances)) or 1
        return float((chi_squared - degrees_of_freedom) / degrees_of_freedom**0.5)

    def compute_levene_statistic(feature: Stratification) -> float:
        """Return how much the absolute residuals differ between levels, as interactions cause."""
        magnitudes, codes = np.abs(weighted_residuals[0]), feature.codes[rows]
        sums = np.bincount(codes, magnitudes - magnitudes.mean())
        return float(np.sum(sums**2 / (np.bincount(codes) + 1)))

    level_counts = np.array([len(feature.levels) for feature in features])
    screened_count = (level_counts.sum() ** 2 - level_counts @ level_counts) / 2
    if len(features) > _MAX_PAIRED_FEATURES:
        features = sorted(features, key=compute_levene_statistic)[-_MAX_PAIRED_FEATURES:]
    pairs = sorted(combinations(features, 2), key=compute_chi_squared, reverse=True)
    selected = [_cross_classify(*pair, slice(None)) for pair in pairs[:_PAIR_COUNT]]
    selected_count = sum(len(pair.levels) for pair in selected)
    return [pair._replace(multiplicity=screened_count / selected_count) for pair in selected]


def _cross_classify(first: Stratification, second: Stratification, rows: slice) -> Stratification:
    levels = [f"{left} × {right}" for left in first.levels for right in second.levels]
    first_codes, second_codes = first.codes[rows], second.codes[rows]
    has_group = (first_codes < len(first.levels)) & (second_codes < len(second.levels))
    codes = np.where(has_group, first_codes * len(second.levels) + second_codes, len(levels))
    return Stratification(BY_PAIR, f"{first.name} × {second.name}", levels, codes)
