"""The smooth prior's bases: terms over each feature's levels, and directions over the classes."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.special import ndtr, ndtri

from bayes_cnb.features.feature import Feature
from bayes_cnb.inference.information import MAX_BLOCK_LEVELS
from bayes_cnb.likelihood.baseline import BaselineHazard
from bayes_cnb.likelihood.hazard_scale import compute_time_shapes

# Almost no spell survives an interval with a larger cumulative hazard, and the cap keeps the
# directions on comparable scales.
MAX_INTERVAL_HAZARD = 3.0

_WINSORIZING_LIMIT = 4.0  # of the linear term, in standard deviations
_TAIL_REFINEMENT = 1.4  # near √3, which minimises the rounding error of a normal variable


def build_directions(baseline: BaselineHazard, profiles: np.ndarray | None = None) -> np.ndarray:
    """Return ∂ log p(k) when one exit's log hazard changes by a time shape: equation (components).

    The result is directions by classes, sorted by order, then by exit. The shape of order 0 is
    constant (proportional hazards), unless `profiles` gives it as exits by intervals.
    """
    interval_count, exit_count = baseline.event_counts.shape
    class_count = baseline.grid.class_count
    shapes = compute_time_shapes(baseline)
    if profiles is not None:
        shapes[..., 0] = profiles
    hazards = baseline.grid.sum_by_interval(baseline.hazards)
    exit_fractions = (hazards + 1e-12) / (hazards + 1e-12).sum(axis=1, keepdims=True)
    total_hazards = np.clip(hazards.sum(axis=1, keepdims=True), 1e-9, MAX_INTERVAL_HAZARD)
    class_intervals, class_exits = np.divmod(np.arange(class_count), exit_count)
    is_in_interval = class_intervals == np.arange(interval_count)[:, None]
    is_after_interval = class_intervals > np.arange(interval_count)[:, None]

    directions = np.empty((interval_count, exit_count, class_count))
    for exit_index in range(exit_count):
        fractions = exit_fractions[:, exit_index, None]
        within_interval = fractions * (total_hazards / np.expm1(total_hazards) - 1)
        within_interval = within_interval + (class_exits == exit_index)
        jacobian = is_in_interval * within_interval - is_after_interval * fractions * total_hazards
        directions[:, exit_index] = shapes[exit_index].T @ jacobian
    directions -= (directions @ baseline.class_probabilities)[..., None]
    return directions.reshape(-1, class_count)


class TermKind(IntEnum):
    """The kinds of basis function. Those before INTERACTION belong to input columns."""

    LINEAR = 0
    COSINE = 1
    CONTRAST = 2
    MISSING = 3
    HIGH_CARDINALITY = 4
    INTERACTION = 5
    RISK_LINEAR = 6
    RISK_QUADRATIC = 7
    RISK_COSINE = 8


class FeatureBasis(NamedTuple):
    """One feature's basis functions."""

    columns: dict[TermKind, np.ndarray]  # levels by terms
    level_count: int
    exit_index: int | None = None  # the only exit that the feature affects; None for all exits


class TermGroups(NamedTuple):
    """The groups of terms that share a variance. Each array has one value for each group."""

    sizes: np.ndarray
    kinds: np.ndarray
    feature_indices: np.ndarray
    exit_indices: np.ndarray  # −1 for all exits

    @property
    def starts(self) -> np.ndarray:
        """The index of each group's first term."""
        return np.cumsum(self.sizes) - self.sizes


@dataclass(frozen=True)
class ModelTerms:
    """The bases of all features, with a group for each kind of term in each feature."""

    bases: dict[str, FeatureBasis]  # by feature name, in the order of the design

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """The block-diagonal basis, rows by terms. Row 0, the intercept's, is zero."""
        triplets, row_count, term_count = [np.zeros((3, 0))], 1, 0
        for basis in self.bases.values():
            for columns in basis.columns.values():
                rows, terms = columns.nonzero()
                values = columns.data if sparse.issparse(columns) else columns[rows, terms]
                triplets.append(np.array([values, row_count + rows, term_count + terms]))
                term_count += columns.shape[1]
            row_count += basis.level_count
        values, rows, terms = np.hstack(triplets)
        coordinates = (rows.astype(int), terms.astype(int))
        return sparse.csr_array((values, coordinates), (row_count, term_count))

    @cached_property
    def bounds(self) -> np.ndarray:
        """Feature i has the terms from bounds[i] up to bounds[i + 1]."""
        term_counts = np.bincount(self.groups.feature_indices, self.groups.sizes, len(self.bases))
        return np.append(0, term_counts.cumsum()).astype(int)

    @cached_property
    def groups(self) -> TermGroups:
        records = [
            (columns.shape[1], kind, index, -1 if basis.exit_index is None else basis.exit_index)
            for index, basis in enumerate(self.bases.values())
            for kind, columns in basis.columns.items()
        ]
        return TermGroups(*np.array(records, int).reshape(-1, 4).T)


def choose_cosine_count(event_count: float) -> int:
    """Return the number of cosines in a curve, which grows with the cube root of the events."""
    return int(np.clip(np.cbrt(event_count) / 2, 8, 16))


def build_column_basis(
    feature: Feature, margins: np.ndarray, level_keys: np.ndarray, cosine_count: int
) -> FeatureBasis:
    """Return the basis of an input column, with at most `cosine_count` cosines."""
    level_count, label_count = len(feature), len(feature.labels)
    if level_count == 1:
        return FeatureBasis({}, level_count)
    if level_count > MAX_BLOCK_LEVELS:
        indicators = sparse.eye_array(level_count, format="csr")
        return FeatureBasis({TermKind.HIGH_CARDINALITY: indicators}, level_count)
    if not feature.ordered or label_count < 3:
        # Ranking by frequency makes the Helmert contrasts independent of the levels' names.
        ranks = np.argsort(sort_levels_by_frequency(margins, level_keys))
        columns = {TermKind.CONTRAST: linalg.helmert(level_count).T[ranks]}
    else:
        values = np.arange(label_count) if feature.centres is None else np.array(feature.centres)
        weights = margins[:label_count] / margins[:label_count].sum()
        linear_term, cosines = _build_ordinal_terms(values, weights, cosine_count)
        padding = ((0, level_count - label_count), (0, 0))
        columns = {
            TermKind.LINEAR: np.pad(linear_term, padding),
            TermKind.COSINE: np.pad(cosines, padding),
        }
        if level_count > label_count:
            columns[TermKind.MISSING] = np.eye(level_count)[:, label_count:]
    centered = {kind: matrix - margins @ matrix for kind, matrix in columns.items()}
    return FeatureBasis(centered, level_count)


def build_risk_basis(
    bin_means: np.ndarray, margins: np.ndarray, cosine_count: int, exit_index: int
) -> FeatureBasis:
    """Return a risk score's terms, which vanish with the score's standard deviation."""
    linear_term, cosines = _build_ordinal_terms(bin_means, margins, cosine_count)
    quadratic_term = _orthogonalize_columns(linear_term**2, linear_term, margins)
    quadratic_term /= np.sqrt(margins @ quadratic_term**2) + 1e-12
    scale = min(np.sqrt(np.cov(bin_means, aweights=margins, bias=True)), 1)
    columns = {
        TermKind.RISK_LINEAR: scale * linear_term,
        TermKind.RISK_QUADRATIC: scale * quadratic_term,
        TermKind.RISK_COSINE: scale * _orthogonalize_columns(cosines, quadratic_term, margins),
    }
    return FeatureBasis(columns, len(margins), exit_index)


def compute_feature_sds(effects: np.ndarray, margins: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the SD over the spells of each feature's `effects`, which are levels by components."""
    effects, margins = effects[: bounds[-1]], margins[: bounds[-1], None]
    means, squares = (np.add.reduceat(margins * effects**power, bounds[:-1]) for power in (1, 2))
    return np.sqrt(np.maximum(squares - means**2, 0).sum(axis=1))


def compute_tail_quantiles(bin_count: int) -> np.ndarray:
    """Return the quantile levels of bins that are finer in the tails than equal bins."""
    return ndtr(_TAIL_REFINEMENT * ndtri(np.arange(1, bin_count) / bin_count))


def sort_levels_by_frequency(margins: np.ndarray, level_keys: np.ndarray) -> np.ndarray:
    """Return the level indices by decreasing `margins`, with ties broken by `level_keys`."""
    return np.lexsort((level_keys, -margins.round(12)))


def _build_ordinal_terms(
    values: np.ndarray, weights: np.ndarray, cosine_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a standardised linear term, and cosines that shrink with their frequency."""
    level_count = len(weights)
    z_scores = _standardize_values(values / np.abs(values).max(), weights)
    winsorized = np.clip(z_scores, -_WINSORIZING_LIMIT, _WINSORIZING_LIMIT)
    linear_term = _standardize_values(winsorized, weights)[:, None]
    # The mean of a level's relative index and its midrank among the spells.
    relative_indices = (np.arange(level_count) + 0.5) / level_count
    positions = (relative_indices + np.cumsum(weights) - weights / 2) / 2
    frequencies = np.arange(1, min(cosine_count, level_count - 1) + 1)
    cosines = np.cos(np.pi * np.outer(positions, frequencies)) / (1 + frequencies)
    return linear_term, _orthogonalize_columns(cosines, linear_term, weights)


def _orthogonalize_columns(
    columns: np.ndarray, unit_column: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return `columns` minus their weighted means and their projections on `unit_column`."""
    return columns - weights @ columns - unit_column @ ((weights * unit_column.T) @ columns)


def _standardize_values(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `values` shifted and scaled to weighted mean 0 and variance 1."""
    centered = values - weights @ values
    return centered / np.sqrt(weights @ centered**2)
