"""Revise the levels once the outcomes and ids are known.

This detects integer columns that are categorical codes, counts the distinct subjects in each
level, and estimates the effective sample size.
"""

import numpy as np
import pandas as pd

from bayes_cnb._runtime.errors import MAX_LEVELS
from bayes_cnb.features.cells import Cells
from bayes_cnb.features.column_statistics import NumericCounts, ValueCounts
from bayes_cnb.features.design import Design
from bayes_cnb.features.feature import Feature
from bayes_cnb.features.levels import merge_rare_levels
from bayes_cnb.io.columns import format_number
from bayes_cnb.spells.product_limit import factorize_sorted, fit_kaplan_meier
from bayes_cnb.spells.spells import Spells

_MIN_CODE_COUNT = 8
_MIN_SPELLS_PER_CODE = 3
_MIN_CODE_Z_SCORE = 4.5  # of the excess variance between the effects of adjacent values


type CodeCandidates = dict[int, NumericCounts]  # by feature index


def find_code_candidates(design: Design, value_counts: list[ValueCounts]) -> CodeCandidates:
    """Return the columns of repeated integers, smallest first, as far as MAX_LEVELS permits."""
    candidates, spare_level_count = {}, MAX_LEVELS - design.row_count
    by_size = sorted(enumerate(value_counts), key=lambda item: (len(item[1].weights), item[1].name))
    for index, counts in by_size:
        if not isinstance(counts, NumericCounts) or counts.dropped_bit_count:
            continue
        max_code_count = min(counts.weights.sum() / _MIN_SPELLS_PER_CODE, spare_level_count)
        values = counts.values
        if _MIN_CODE_COUNT <= len(values) <= max_code_count and (values % 1 == 0).all():
            candidates[index] = counts
            spare_level_count -= len(values)
    return candidates


def make_unbinned_feature(counts: NumericCounts) -> Feature:
    """Return a numeric feature with one level for each integer value."""
    values, cuts = counts.values.tolist(), (counts.values[:-1] + 0.5).tolist()
    labels = [*map(format_number, values)]
    return Feature(counts.name, labels, bool(counts.missing_weight), cuts=cuts, centres=values)


def make_code_feature(counts: NumericCounts, min_count: int) -> Feature:
    """Return a categorical feature whose codes with a weight below `min_count` are pooled."""
    labels = [*map(format_number, counts.values)]
    feature = Feature(counts.name, labels, bool(counts.missing_weight))
    return merge_rare_levels(feature, np.append(counts.weights, counts.missing_weight), min_count)


def detect_codes(
    candidates: CodeCandidates,
    design: Design,
    cells: Cells,
    exposures: np.ndarray,
    weight_scale: float,
) -> CodeCandidates:
    """Return the candidates whose effect on the hazard is unrelated to the order of their values.

    `cells` are encoded by `design`, which holds the candidates' unbinned features.
    """
    if not candidates:
        return {}
    weights, residuals = cells.spells.weight, cells.spells.event - exposures
    # The second term treats a cell as one observation, so that weights cannot inflate evidence.
    weighted_squares = weights * residuals**2
    variance = max(weighted_squares.sum() / weight_scale, weights @ weighted_squares)
    dispersion = variance / max(weights @ exposures, 1e-300)
    candidate_cells = Cells(cells.codes[list(candidates)], cells.spells)
    residual_sums = candidate_cells.sum_by_level(weights * residuals, design.row_count)
    expected_counts = candidate_cells.sum_by_level(weights * exposures, design.row_count)
    codes = {}
    for index, counts in candidates.items():
        rows = slice(design.bounds[index], design.bounds[index] + len(counts.values))
        if _has_unordered_effects(residual_sums[rows], expected_counts[rows], dispersion):
            codes[index] = counts
    return codes


def compute_exposures(spells: Spells) -> np.ndarray:
    """Return each spell's expected number of events under the pooled Nelson-Aalen estimate."""
    curve = fit_kaplan_meier(spells)

    def get_cumulative_hazard(times: np.ndarray) -> np.ndarray:
        unique_times, inverse = factorize_sorted(times)
        return curve.get_cumulative_hazard(unique_times)[inverse]

    exposures = get_cumulative_hazard(spells.duration)
    if spells.entry is None:
        return exposures
    return exposures - get_cumulative_hazard(spells.entry) * (spells.entry > 0)


def renumber_repeated_subjects(id_hashes: np.ndarray | None) -> np.ndarray | None:
    """Number the subjects with several rows from 1, and the rest 0; or None if there are none."""
    if id_hashes is None:
        return None
    sorted_hashes = np.sort(id_hashes)
    is_repeat = (sorted_hashes[1:] == sorted_hashes[:-1]) & (sorted_hashes[1:] > 0)
    repeated_hashes = np.unique(sorted_hashes[1:][is_repeat])
    if len(repeated_hashes) == 0:
        return None
    return (pd.Index(repeated_hashes).get_indexer(id_hashes) + 1).astype(np.uint64)


def estimate_weight_scale(
    spells: Spells, exposures: np.ndarray, has_sampling_weights: bool
) -> float:
    """Return the effective number of independent spells per unit of weight: equation (power).

    It is the model-based variance of the martingale residuals over their cluster-robust variance.
    """
    weights, subjects = spells.weight, spells.person
    if subjects is None and not has_sampling_weights:
        return 1.0
    residuals = spells.event - exposures
    weighted_squares = weights * residuals**2
    row_variances = weights * weighted_squares if has_sampling_weights else weighted_squares
    if subjects is None:
        robust_variance = row_variances.sum()
    else:
        subject_sums = np.bincount(subjects.view(np.int64), weights * residuals)[1:]
        robust_variance = row_variances[subjects == 0].sum() + np.sum(subject_sums**2)
    scale = weighted_squares.sum() / robust_variance if robust_variance else 1.0
    # Negatively correlated residuals must not raise the sample size above that of independence.
    kish_bound = weights.sum() / (weights @ weights) if subjects is None else np.inf
    return float(min(scale, kish_bound if has_sampling_weights else 1.0))


def count_subjects_by_level(
    cells: Cells, row_count: int, min_count: int, is_weighted: bool
) -> np.ndarray:
    """Return the number of subjects in each level, exact wherever it may be below `min_count`."""
    subjects = cells.spells.person
    assert subjects is not None
    weights = np.ones(len(cells)) if is_weighted else cells.spells.weight
    spell_counts = cells.sum_by_level(weights, row_count)
    max_spells_per_subject = np.bincount(subjects.view(np.int64), weights)[1:].max()
    may_be_rare = spell_counts < min_count * max_spells_per_subject

    subject_counts = cells.sum_by_level(weights * (subjects == 0), row_count)
    for codes in cells.codes:
        indices = np.flatnonzero(may_be_rare[codes] & (subjects > 0))
        subject_code_pairs = np.unique(
            subjects[indices].astype(np.int64) * row_count + codes[indices]
        )
        subject_counts += np.bincount(subject_code_pairs % row_count, minlength=row_count)
    return np.where(may_be_rare, subject_counts, np.maximum(spell_counts, min_count))


def recode_cells(cells: Cells, old_design: Design, new_design: Design) -> Cells:
    """Convert the codes of `cells` in place to `new_design`, whose levels merge the old ones."""
    new_codes = np.zeros(old_design.row_count, np.uint16)  # by old code
    span_pairs = zip(old_design.column_spans, new_design.column_spans, strict=True)
    for (old_feature, old_rows), (new_feature, new_rows) in span_pairs:
        if old_feature is new_feature:
            new_codes[old_rows] = range(new_rows.start, new_rows.stop)
        else:
            values = old_feature.example_values
            new_feature.encode(values, new_rows.start, new_design.row_count, new_codes[old_rows])
    for codes, (_, rows) in zip(cells.codes, old_design.spans, strict=True):
        if (new_codes[rows] != np.arange(rows.start, rows.stop)).any():
            np.take(new_codes, codes, out=codes, mode="clip")
    return cells


def _has_unordered_effects(
    residual_sums: np.ndarray, expected_counts: np.ndarray, dispersion: float
) -> bool:
    """Return whether adjacent values' effects differ significantly, and about as much as any two.

    The arrays have one element per value. `dispersion` is the residual variance per expected event.
    """
    # The mean of the expected and observed counts makes the effects less skewed.
    mean_counts = expected_counts + residual_sums / 2
    is_informative = mean_counts > dispersion
    effects = residual_sums[is_informative] / mean_counts[is_informative]
    variances = dispersion / mean_counts[is_informative]
    if len(effects) < _MIN_CODE_COUNT - 2:
        return False
    difference_variances = variances[1:] + variances[:-1]
    excess_chi_square = np.sum(np.diff(effects) ** 2 / difference_variances - 1)
    standard_error = np.sqrt(3 * len(difference_variances))
    # Two moment estimates of the variance of the true effects.
    adjacent_variance = excess_chi_square / np.sum(2 / difference_variances)
    overall_variance = np.sum(effects**2 / variances - 1) / np.sum(1 / variances)
    is_significant = excess_chi_square > _MIN_CODE_Z_SCORE * standard_error
    return bool(is_significant and adjacent_variance > overall_variance / 2)
