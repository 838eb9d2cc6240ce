"""Choose a feature's levels from the counts of its values."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from bayes_cnb.features.column_statistics import CategoricalCounts, NumericCounts, ValueCounts
from bayes_cnb.features.feature import NUMBER_PATTERN, Feature
from bayes_cnb.io.columns import format_intervals, format_number, normalize_label
from bayes_cnb.io.numbers import MAX_DISCRETE_VALUES
from bayes_cnb.spells.product_limit import find_quantile_indices


class Resolution(NamedTuple):
    """How finely a prior discretises a column."""

    bin_count: int
    quantiles: np.ndarray  # the probabilities at which the bins end
    min_count: int  # of subjects in a level
    detects_codes: bool  # whether an integer column is tested for being categorical

    def limit_bins(self, max_bin_count: int) -> Resolution:
        """Return a resolution with at most `max_bin_count` bins, on a subset of the quantiles."""
        if self.bin_count <= max_bin_count:
            return self
        indices = np.linspace(0, len(self.quantiles) - 1, max_bin_count - 1).round().astype(int)
        return self._replace(bin_count=max_bin_count, quantiles=self.quantiles[indices])


def make_quantile_resolution(bin_count: int) -> Resolution:
    """Return equal-frequency bins, with finer tails from 12 bins up, and no merging of levels."""
    tails = np.array([0.1, 0.25, 0.55]) / bin_count if bin_count >= 12 else np.array([])
    quantiles = np.r_[tails, np.arange(1, bin_count) / bin_count, 1 - tails]
    return Resolution(bin_count, quantiles, min_count=1, detects_codes=False)


def make_feature(counts: ValueCounts, resolution: Resolution) -> Feature:
    """Return a categorical feature for labels, and a binned one for numbers."""
    if len(counts.weights) == 0:
        return Feature(counts.name, [], has_missing=True)
    if isinstance(counts, CategoricalCounts):
        return _make_categorical_feature(counts, resolution.min_count)
    values, weights = counts.values, counts.weights
    bin_ends = np.arange(len(values) - 1)
    if len(values) > max(MAX_DISCRETE_VALUES, resolution.bin_count):
        bin_ends = _find_quantile_bin_ends(weights, resolution)
    bin_ends = _merge_small_bins(bin_ends, weights, resolution.min_count)
    cuts = [_find_round_number(*values[end : end + 2].tolist()) for end in bin_ends]
    labels, centres = _describe_bins(
        values, weights, bin_ends, cuts, lambda index: format_number(values[index])
    )
    has_missing, limits = bool(counts.missing_weight), _compute_limits(counts)
    return Feature(counts.name, labels, has_missing, True, cuts, centres, limits)


def merge_rare_levels(feature: Feature, subject_counts: np.ndarray, min_count: float) -> Feature:
    """Merge adjacent bins, or pool labels into "(other)", where a count is below `min_count`.

    `subject_counts` has one element for each level.
    """
    label_counts = subject_counts[: len(feature.labels)]
    is_frequent = label_counts >= min_count
    if is_frequent.all():
        return feature
    if feature.cuts is None:
        labels = list(compress(feature.labels, is_frequent))
        rare_fraction = feature.rare + label_counts[~is_frequent].sum() / subject_counts.sum()
        return replace(feature, labels=labels, rare=float(rare_fraction))

    bin_ends = _merge_small_bins(np.arange(len(feature.cuts)), label_counts, min_count)
    cuts = [feature.cuts[end] for end in bin_ends]
    labels, centres = _describe_bins(
        np.array(feature.centres), label_counts, bin_ends, cuts, lambda index: feature.labels[index]
    )
    return replace(feature, labels=labels, cuts=cuts, centres=centres)


def _make_categorical_feature(counts: CategoricalCounts, min_count: int) -> Feature:
    """Return one level for each normalised label, named by its most frequent spelling."""
    spellings = defaultdict(list)
    for label in sorted(counts.weights):
        spellings[normalize_label(label)].append(label)
    label_weights = {}
    for variants in spellings.values():
        most_frequent = max(variants, key=lambda label: counts.weights[label])
        label_weights[most_frequent] = sum(counts.weights[label] for label in variants)
    if counts.order is None:
        labels = sorted(label_weights, key=_get_natural_sort_key)
    else:
        ranks = {label: rank for rank, label in enumerate(counts.order)}
        labels = sorted(label_weights, key=lambda label: ranks.get(label, len(ranks)))
    feature = Feature(counts.name, labels, bool(counts.missing_weight), counts.order is not None)
    level_weights = np.array([*(label_weights[label] for label in labels), counts.missing_weight])
    return merge_rare_levels(feature, level_weights, min_count)


def _get_natural_sort_key(label: str) -> tuple[int, float, str]:
    """Return a key that sorts numbers by value, before all other labels."""
    key = normalize_label(label)
    return (0, float(key), key) if NUMBER_PATTERN.fullmatch(key) else (1, 0, key)


def _describe_bins(
    values: np.ndarray,
    weights: np.ndarray,
    bin_ends: np.ndarray,
    cuts: list[float],
    get_label: Callable[[int], str],
) -> tuple[list[str], list[float]]:
    """Return the label and centre of each bin of `values`. All but the last end at `bin_ends`.

    A centre is a round number near the weighted mean. A bin with one value takes `get_label` of
    that value's index, and the value as its centre.
    """
    starts, ends = np.append(0, bin_ends + 1), np.append(bin_ends, len(values) - 1)
    minima, maxima = values[starts], values[ends]
    means = np.add.reduceat(values * weights, starts) / np.add.reduceat(weights, starts)
    edge_distances = np.minimum(means - minima, maxima - means)
    tolerances = np.maximum(edge_distances, (maxima - minima) / 50) / 5
    labels = format_intervals(np.array(cuts)) if cuts else ["any"]
    centres = minima.astype(float).tolist()
    for i, (mean, tolerance) in enumerate(zip(means, tolerances, strict=True)):
        if starts[i] == ends[i]:
            labels[i] = get_label(starts[i])
        else:
            centres[i] = _find_round_number(mean - tolerance, mean + tolerance)
    return labels, centres


def _find_quantile_bin_ends(weights: np.ndarray, resolution: Resolution) -> np.ndarray:
    """Return the last index of each quantile bin. A very frequent value gets exactly one bin."""
    capped_weights = weights
    for _ in range(3):
        capped_weights = np.minimum(capped_weights, capped_weights.sum() / resolution.bin_count)
    frequent_indices = np.flatnonzero(capped_weights < weights)
    quantile_indices = find_quantile_indices(capped_weights, resolution.quantiles)
    bin_ends = np.unique(np.r_[quantile_indices, frequent_indices - 1, frequent_indices])
    return bin_ends[(bin_ends >= 0) & (bin_ends < len(weights) - 1)]


def _merge_small_bins(bin_ends: np.ndarray, weights: np.ndarray, min_weight: float) -> np.ndarray:
    """Return a subset of `bin_ends`, chosen greedily, that gives each bin at least `min_weight`."""
    cumulative_weights = np.cumsum(weights)
    selected_ends, preceding_weight = [], 0.0
    for end in bin_ends:
        bin_weight = cumulative_weights[end] - preceding_weight
        remaining_weight = cumulative_weights[-1] - cumulative_weights[end]
        if min(bin_weight, remaining_weight) >= min_weight:
            selected_ends.append(end)
            preceding_weight = cumulative_weights[end]
    return np.array(selected_ends, int)


def _compute_limits(counts: NumericCounts) -> list[float] | None:
    """Return round limits outside which a value is more likely a placeholder than a measurement.

    The margin is half the range for integers. It is wider for continuous values, a small sample, a
    long tail, or large values such as years.
    """
    values = counts.values
    if len(values) == 1:
        return None
    minimum, maximum = values[0], values[-1]
    lower_decile, upper_decile = values[find_quantile_indices(counts.weights, [0.1, 0.9])]
    is_integer, total_weight = (values % 1 == 0).all(), counts.weights.sum()
    range_multiplier = (0.5 if is_integer else 3) + 500 / total_weight
    min_margin = max((maximum - minimum) * range_multiplier, abs(minimum) / 20, abs(maximum) / 20)
    lower_margin = max(min_margin, 5 * (lower_decile - minimum))
    upper_margin = max(min_margin, 5 * (maximum - upper_decile))
    if minimum >= 0 and total_weight >= 100:  # the quantity is evidently non-negative
        lower_margin = min(lower_margin, minimum + (0.5 if is_integer else maximum / 10))
    lower_limit = minimum - lower_margin
    return [
        _find_round_number(lower_limit - abs(lower_limit) / 5 - lower_margin / 99, lower_limit),
        _find_round_number(maximum + upper_margin, maximum + 1.2 * upper_margin),
    ]


def _find_round_number(low: float, high: float) -> float:
    """Return the number with the fewest digits in the middle half of [low, high), or else `low`.

    Rounding in a file then moves no value across it.
    """
    midpoint = low / 2 + high / 2
    for digits in range(17):
        candidate = float(f"{midpoint:.{digits}e}")
        if abs(candidate - midpoint) <= high / 4 - low / 4 and low <= candidate < high:
            return candidate
    return float(low)
