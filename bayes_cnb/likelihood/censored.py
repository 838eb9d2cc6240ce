"""The censored likelihood of a set of cells, as a function of the logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from bayes_cnb._runtime.threads import map_in_threads, split_rows, split_work
from bayes_cnb.features.cells import Cells
from bayes_cnb.likelihood.baseline import MIN_OUTCOME_WEIGHT, BaselineHazard
from bayes_cnb.likelihood.grid import Outcomes, TimeGrid
from bayes_cnb.likelihood.hazard_scale import convert_to_hazard_gradients
from bayes_cnb.likelihood.kernel import (
    LOG_LIKELIHOOD_KERNELS,
    compute_cell_gradients,
    fill_class_probabilities,
)
from bayes_cnb.likelihood.simd import allocate_aligned, pad_to_lanes
from bayes_cnb.likelihood.sparse_products import SparseMatrix
from bayes_cnb.likelihood.tables import KernelTables, normalize_logits, repeat_per_level

_VALUES_PER_CHUNK = 32_768  # sized for the CPU cache
_MAX_MERGED_CELLS = 5_000_000  # above this, a second copy of the codes costs too much memory
_JOINT_TABLE_SIZES = (512, 256, 128, 64, 32, 16)  # candidate limits on the rows of a joint table
_MIN_CELLS_PER_JOINT_ROW = 60  # amortizes building the joint tables
_READS_PER_ROW = 50  # the cost of merging and splitting one row of the tables
_MAX_CACHED_ROWS = 2_048  # joint rows that, with their gradient, fit in one core's cache
_SMALL_TABLE_SIZE = 64  # joint tables up to this size are worthwhile even outside the cache
_MAX_CODE = 2**16 - 2  # codes are uint16, and one is reserved for unseen levels

_MAX_SMALL_CELLS = 20_000
# float32 is faster only on many cells, with more classes than one float64 vector holds. The
# products of many features would underflow.
_FLOAT32_MIN_ENTRIES, _FLOAT32_MIN_CLASSES, _FLOAT32_MAX_FEATURES = 700_000, 16, 40


class MergedFeatures(NamedTuple):
    """Small features combined into joint tables, so that the kernel reads fewer rows per cell."""

    codes: np.ndarray
    # A 0/1 matrix, joint rows by original rows, and its transpose; None if nothing was merged.
    membership: SparseMatrix | None = None
    transposed_membership: SparseMatrix | None = None

    def merge_logits(self, logits: np.ndarray) -> np.ndarray:
        """Return the logits of the joint tables."""
        return logits if self.membership is None else self.membership @ logits

    def split_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Return the gradient in the original logits, given that in the joint tables."""
        if self.transposed_membership is None:
            return gradient
        return self.transposed_membership @ gradient


@dataclass(frozen=True)
class Evaluator:
    """The data arguments of the kernels, converted once to the layout that they read."""

    codes: np.ndarray
    bounds: np.ndarray
    outcome_weights: np.ndarray
    outcomes: Outcomes
    weight: np.ndarray
    _padded_weights: dict[str, np.ndarray] = field(default_factory=dict, init=False)  # by dtype

    def sum_log_likelihood(
        self,
        logits: np.ndarray,
        offset: float = 0.0,
        joint: bool = False,
        dtype: str = "float64",
        likelihoods: np.ndarray | None = None,
    ) -> tuple[float, np.ndarray]:
        """Return `offset` plus the weighted log-likelihood, and its gradient in `logits`.

        `joint` omits the denominators. `likelihoods`, if given, receives each cell's likelihood.
        """
        merged_logits = self.merged_features.merge_logits(logits)
        row_count, class_count = merged_logits.shape
        if dtype not in self._padded_weights:
            self._padded_weights[dtype] = pad_to_lanes(self.outcome_weights, dtype)
        tables = KernelTables.from_logits(merged_logits, dtype)
        data = self.merged_features.codes, self._padded_weights[dtype], *self.outcomes, self.weight
        out = np.empty(0) if likelihoods is None else likelihoods
        kernel = LOG_LIKELIHOOD_KERNELS[dtype]

        def sum_chunk(chunk: slice) -> tuple[float, np.ndarray]:
            padded_gradient = allocate_aligned(row_count + 1, class_count, dtype=dtype)
            chunk_value = kernel(
                *tables, *data, joint, chunk.start, chunk.stop, padded_gradient, out
            )
            return chunk_value, padded_gradient[:row_count, :class_count]

        value, gradient = offset, np.zeros((row_count, class_count))
        for chunk_value, chunk_gradient in map_in_threads(sum_chunk, self._chunks):
            value += chunk_value
            gradient += chunk_gradient
        if joint:  # the row scaling of `KernelTables` cancels only in a ratio
            value += float(merged_logits.max(axis=1) @ gradient.sum(axis=1))
        return value, self.merged_features.split_gradient(gradient)

    def transform_gradients(
        self, logits: np.ndarray, transform: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Return `transform` of the cells' class probabilities and unweighted gradients."""
        tables = KernelTables.from_logits(self.merged_features.merge_logits(logits))
        (outcome, entry), class_count = self.outcomes, logits.shape[1]

        def transform_chunk(cells: slice) -> np.ndarray:
            probabilities = np.empty((cells.stop - cells.start, class_count))
            fill_class_probabilities(
                *tables, self.merged_features.codes, cells.start, probabilities
            )
            outcomes = self.outcome_weights, outcome[cells], entry[cells]
            return transform(probabilities, compute_cell_gradients(probabilities, *outcomes))

        chunks = split_rows(len(outcome), _VALUES_PER_CHUNK // class_count)
        return np.vstack(map_in_threads(transform_chunk, chunks, len(outcome) * class_count // 8))

    @cached_property
    def merged_features(self) -> MergedFeatures:
        return _merge_features(self.codes, self.bounds)

    @cached_property
    def _chunks(self) -> list[slice]:
        entry_count = (len(self.merged_features.codes) + 4) * self.outcome_weights.shape[1]
        return split_work(len(self.weight), nanoseconds_per_row=entry_count / 8)


def _merge_features(codes: np.ndarray, bounds: np.ndarray) -> MergedFeatures:
    """Merge small features, unless that would save no time or a cell has an unseen level."""
    level_counts, cell_count = np.diff(bounds).tolist(), codes.shape[1]
    groups = _group_features(level_counts, cell_count)
    saved_reads = (len(level_counts) - len(groups)) * cell_count
    is_worthwhile = saved_reads > _READS_PER_ROW * bounds[-1] and cell_count <= _MAX_MERGED_CELLS
    if not is_worthwhile or codes.max() >= bounds[-1]:
        return MergedFeatures(codes)

    shapes = [[level_counts[feature] for feature in group] for group in groups]
    joint_bounds = np.cumsum([1, *map(math.prod, shapes)])
    joint_rows, original_rows = [np.zeros(1, int)], [np.zeros(1, int)]  # row 0 is the class prior
    for group, shape, start in zip(groups, shapes, joint_bounds[:-1], strict=True):
        for feature, levels in zip(group, np.indices(shape), strict=True):
            joint_rows.append(start + np.arange(levels.size))
            original_rows.append(bounds[feature] + levels.ravel())
    indices = (np.concatenate(joint_rows), np.concatenate(original_rows))
    entries = np.ones(len(indices[0]))
    membership = sparse.csr_array((entries, indices), (joint_bounds[-1], bounds[-1]))

    joint_codes = np.zeros((len(groups), cell_count), np.uint16)

    def encode_group(index: int) -> None:
        for feature in groups[index]:
            joint_codes[index] *= level_counts[feature]
            joint_codes[index] += codes[feature] - int(bounds[feature])
        joint_codes[index] += int(joint_bounds[index])

    map_in_threads(encode_group, range(len(groups)), cell_count)
    return MergedFeatures(joint_codes, *map(SparseMatrix.from_scipy, (membership, membership.T)))


def _group_features(level_counts: list[int], cell_count: int) -> list[list[int]]:
    """Return the coarsest grouping whose joint tables fit the cache and amortize their cost."""
    for max_size in _JOINT_TABLE_SIZES:
        groups = _pack_features(level_counts, max_size)
        sizes = [math.prod(level_counts[feature] for feature in group) for group in groups]
        joint_row_count = sum(size for size in sizes if size <= max_size)
        is_amortized = max_size * _MIN_CELLS_PER_JOINT_ROW <= cell_count
        fits_cache = joint_row_count <= _MAX_CACHED_ROWS or max_size <= _SMALL_TABLE_SIZE
        if is_amortized and fits_cache and sum(sizes) < _MAX_CODE:
            return groups
    return [[feature] for feature in range(len(level_counts))]


def _pack_features(level_counts: list[int], max_size: int) -> list[list[int]]:
    """Return groups of at most `max_size` joint levels, by first-fit decreasing bin packing."""
    groups: list[list[int]] = []
    capacities: list[int] = []
    for feature in sorted(range(len(level_counts)), key=lambda feature: -level_counts[feature]):
        level_count = level_counts[feature]
        fitting = (index for index, capacity in enumerate(capacities) if level_count <= capacity)
        index = next(fitting, len(groups))
        if index == len(groups):
            groups.append([])
            capacities.append(max_size)
        capacities[index] //= max(level_count, 2)  # constant features must use up capacity too
        groups[index].append(feature)
    return groups


@dataclass(frozen=True)
class Likelihood:
    """The log CCCL times `weight_scale`, which converts weights to effective numbers of spells."""

    cells: Cells
    baseline: BaselineHazard
    bounds: np.ndarray
    weight_scale: float = 1.0
    precomputed_outcomes: Outcomes | None = None
    # Used by the subsampling module. `replace` does not copy it.
    sampling_cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def grid(self) -> TimeGrid:
        return self.baseline.grid

    @cached_property
    def outcomes(self) -> Outcomes:
        return self.precomputed_outcomes or self.grid.classify_spells(self.cells.spells)

    @cached_property
    def outcome_weights(self) -> np.ndarray:
        """Those of the baseline, followed by a row for each event interval that spans an edge."""
        baseline, intervals = self.baseline, self.outcomes.intervals
        if intervals is None:
            return baseline.outcome_weights
        return np.vstack([baseline.outcome_weights, baseline.compute_interval_weights(intervals)])

    @cached_property
    def weight(self) -> np.ndarray:
        """The weight of each cell, as a contiguous array."""
        return np.ascontiguousarray(self.cells.spells.weight)

    @cached_property
    def level_weights(self) -> np.ndarray:
        """The total weight of each level; that of all cells in row 0."""
        return self.cells.sum_by_level(self.weight, int(self.bounds[-1]))

    @property
    def margins(self) -> np.ndarray:
        """Each level's fraction of the total weight; 1 in row 0."""
        return self.level_weights / self.level_weights[0]

    @property
    def is_small(self) -> bool:
        """Whether evaluation is cheap enough to optimize to machine precision."""
        return len(self.cells) <= _MAX_SMALL_CELLS

    @property
    def suits_float32(self) -> bool:
        class_count = self.grid.class_count
        return (
            len(self.cells) * class_count > _FLOAT32_MIN_ENTRIES
            and class_count > _FLOAT32_MIN_CLASSES
            and len(self.cells.codes) <= _FLOAT32_MAX_FEATURES
        )

    @property
    def merged_features(self) -> MergedFeatures:
        return self._evaluator.merged_features

    def select_cells(self, indices: np.ndarray) -> Self:
        """Return the likelihood of the cells at `indices`."""
        outcomes = self.outcomes.select_cells(indices)
        return replace(self, cells=self.cells[indices], precomputed_outcomes=outcomes)

    def evaluate_conditional(
        self, logits: np.ndarray, allow_float32: bool = False
    ) -> tuple[float, np.ndarray]:
        """Return the log CCCL and its gradient: equations (cccl) and (gradient).

        With `allow_float32`, large data are evaluated to about seven significant digits.
        """
        dtype = "float32" if allow_float32 and self.suits_float32 else "float64"
        value, gradient = self._evaluator.sum_log_likelihood(logits, self._offset, dtype=dtype)
        return self.weight_scale * value, self.weight_scale * gradient

    def evaluate_joint(self, logits: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the joint log-likelihood and its gradient: equation (joint)."""
        tables = normalize_logits(logits, self.bounds, joint=True)
        value, counts = self.compute_expected_counts(tables)
        prior_totals = np.full(self.grid.class_count, counts[0].sum())
        table_totals = repeat_per_level(np.add.reduceat(counts, self.bounds[:-1]), self.bounds)
        return value, counts - np.exp(tables) * np.vstack([prior_totals, table_totals])

    def compute_expected_counts(self, tables: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the joint log-likelihood and the E-step's expected counts, levels by classes.

        Under delayed entry, row 0 includes the expected number of left-truncated spells.
        """
        value, counts = self._evaluator.sum_log_likelihood(tables, self._offset, joint=True)
        if (entries := self._entry_evaluator) is not None:
            survival = np.empty(len(entries.weight))
            log_survival, gradient = entries.sum_log_likelihood(tables[:1], likelihoods=survival)
            truncated_count = (entries.weight / survival - entries.weight).sum()
            value -= log_survival
            counts[0] += np.exp(tables[0]) * truncated_count - gradient[0]
        return self.weight_scale * value, self.weight_scale * counts

    def evaluate_pointwise(self, logits: np.ndarray) -> np.ndarray:
        """Return each cell's unweighted term of the log CCCL."""
        likelihoods = np.empty(len(self.cells))
        self._evaluator.sum_log_likelihood(logits, likelihoods=likelihoods)
        log_likelihoods = np.log(likelihoods)
        cell_indices, log_fractions = self._delayed_event_terms
        log_likelihoods[cell_indices] += log_fractions
        return log_likelihoods

    def compute_cell_terms(self, probabilities: Any, log: Callable = np.log) -> Any:
        """Return `evaluate_pointwise` for any class `probabilities`, cells by classes.

        For a symbolic tensor, pass its library's `log`.
        """
        outcome, entry = self.outcomes
        cell_indices, log_fractions = self._delayed_event_terms
        terms = log((probabilities * self.outcome_weights[outcome]).sum(axis=1))
        if len(entry):
            terms -= log((probabilities * self.outcome_weights[entry]).sum(axis=1))
            terms += np.bincount(cell_indices, log_fractions, len(entry))
        return terms

    def compute_residuals(self, logits: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return each cell's unweighted gradient along `directions`, directions by cells."""
        return self._evaluator.transform_gradients(
            logits, lambda _, gradients: gradients @ directions.T
        ).T

    def compute_hazard_residuals(self, logits: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """Return each cell's unweighted gradient in its own log hazards, times `basis`."""

        def project_gradients(probabilities: np.ndarray, gradients: np.ndarray) -> np.ndarray:
            inputs = probabilities, gradients[:, None], self.grid.exit_count
            return convert_to_hazard_gradients(*inputs)[:, 0] @ basis

        return self._evaluator.transform_gradients(logits, project_gradients)

    @cached_property
    def _evaluator(self) -> Evaluator:
        codes = self.cells.codes
        return Evaluator(codes, self.bounds, self.outcome_weights, self.outcomes, self.weight)

    @cached_property
    def _entry_evaluator(self) -> Evaluator | None:
        """The featureless likelihood of surviving until entry; None without delayed entry."""
        entry = self.outcomes.entry
        if not entry.any():
            return None
        entry_weights = np.bincount(entry, self.weight)
        knot_indices = 1 + np.flatnonzero(entry_weights[1:])
        return Evaluator(
            codes=np.empty((0, len(knot_indices)), np.uint16),
            bounds=self.bounds[:1],
            outcome_weights=self.baseline.outcome_weights,
            outcomes=Outcomes(knot_indices.astype(np.uint16), entry[:0]),
            weight=entry_weights[knot_indices],
        )

    @cached_property
    def _delayed_event_terms(self) -> tuple[np.ndarray, np.ndarray]:
        """The cells with delayed entry and an event in one class, and log d of (allowed) for each.

        The kernel omits these terms, which do not depend on the logits.
        """
        outcome, entry = self.outcomes
        first_class_row = len(self.grid.knots) + 1
        cell_indices = np.flatnonzero((entry > 0) & (outcome[: len(entry)] >= first_class_row))
        cell_indices = cell_indices[outcome[cell_indices] < first_class_row + self.grid.class_count]
        classes = outcome[cell_indices] - first_class_row
        fractions = self.baseline.outcome_weights[entry[cell_indices], classes]
        return cell_indices, np.log(np.maximum(fractions, MIN_OUTCOME_WEIGHT))

    @cached_property
    def _offset(self) -> float:
        cell_indices, log_fractions = self._delayed_event_terms
        return float(self.weight[cell_indices] @ log_fractions)
