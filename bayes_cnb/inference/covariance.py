"""The posterior covariance of one row's class logits: equation (delta).

A row's logits are a sum over its levels, so their covariance is a sum over pairs of levels, which
a lookup table holds. Where that table would be too large, the row's terms are multiplied out.
The covariance of a level with the intercept's directions beyond the components is omitted.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Annotated

import numpy as np
from scipy import sparse

from bayes_cnb._runtime.compilation import (
    Codes,
    Float32Matrix,
    IntegerMatrix,
    Integers,
    Matrix,
    OutputFloat32Matrix,
    OutputMatrix,
    Tensor,
    Vector,
    compile_kernel,
    readonly_array,
    writable_array,
)
from bayes_cnb.inference.information import Block
from bayes_cnb.inference.parameterization import Parameterization
from bayes_cnb.likelihood.simd import (
    allocate_aligned,
    broadcast_scalar,
    get_lane_count,
    load_vector,
    store_vector,
)
from bayes_cnb.likelihood.sparse_products import SparseMatrix

_MAX_TABLE_ENTRIES = 100_000_000  # half of them are stored, in float32
_MAX_PARTIAL_TABLE_ROWS = 16  # a query this small builds a table of only its own levels


@dataclass(frozen=True)
class LogitCovariance:
    """The covariance of class logits under a Laplace approximation with a dense block."""

    parameterization: Parameterization
    bounds: np.ndarray
    margins: np.ndarray
    dense_block: Block  # its matrix is a square root of the coefficients' covariance
    coefficient_variances: np.ndarray  # used for the coefficients outside `dense_block`

    def compute_mean_variances(self, loadings: np.ndarray) -> np.ndarray:
        """Return the average person's variances. `loadings` is rows by horizons by directions."""
        flattened = loadings.reshape(-1, loadings.shape[-1])
        variances = np.einsum("rd,rd->r", flattened @ self._mean_covariance, flattened)
        return variances.reshape(loadings.shape[:-1])

    def compute_term_variances(self, codes: np.ndarray, loadings: np.ndarray) -> np.ndarray:
        """Return what the rows' levels add. `loadings` is rows by horizons by components."""
        variances = np.zeros(loadings.shape[:2])
        if self._level_variances.any():
            independent = sum(self._level_variances[levels] for levels in codes)
            variances += np.einsum("rhc,rhc,rc->rh", loadings, loadings, independent)
        if not len(self._block_levels):
            return variances
        if not self._is_tabulated:
            covariances = self._compute_row_covariances(codes)
            return variances + np.einsum("rhc,rhc->rh", loadings @ covariances, loadings)
        level_indices = self._table_indices.take(codes[self._block_features])
        if len(loadings) > _MAX_PARTIAL_TABLE_ROWS or "_full_table" in vars(self):
            table = self._full_table
        else:
            unique_indices, inverse = np.unique(level_indices, return_inverse=True)
            table = self._build_table(unique_indices)
            level_indices = inverse.reshape(level_indices.shape).astype(np.uint16)
        _add_quadratic_forms(table, level_indices, np.ascontiguousarray(loadings), variances)
        return variances

    def precompute(self, row_count: int) -> None:
        """Build what `row_count` rows need, so that threads share one copy."""
        if row_count > _MAX_PARTIAL_TABLE_ROWS and len(self._block_levels):
            getattr(self, "_full_table" if self._is_tabulated else "_coefficient_covariances")

    @property
    def _is_tabulated(self) -> bool:
        component_count = self.parameterization.component_count
        pair_count = component_count * (component_count + 1) // 2
        return len(self._block_levels) ** 2 * max(pair_count, 32) <= _MAX_TABLE_ENTRIES

    @cached_property
    def _is_dense(self) -> np.ndarray:
        """Whether each entry of β is in the dense block."""
        return np.isin(self.parameterization.coefficient_indices, self.dense_block.indices)

    @cached_property
    def _block_terms(self) -> np.ndarray:
        return np.flatnonzero(self._is_dense.any(axis=0))

    @cached_property
    def _term_features(self) -> np.ndarray:
        return self.parameterization.term_features[self._block_terms]

    @cached_property
    def _block_features(self) -> np.ndarray:
        return np.unique(self._term_features)

    @cached_property
    def _representatives(self) -> np.ndarray:
        """The level that stands for each code in the table; 0 if the code adds nothing.

        The levels of a feature that have no dense term are equivalent, so the first stands for all.
        """
        is_dense_term = self._is_dense.any(axis=0)
        has_term = abs(self.parameterization.basis) @ is_dense_term > 0
        representatives = np.zeros(self.bounds[-1] + 1, int)
        for feature in self._block_features:
            levels = np.arange(*self.bounds[feature : feature + 2])
            shared_level = levels[has_term[levels].argmin()]
            representatives[levels] = np.where(has_term[levels], levels, shared_level)
        return representatives

    @cached_property
    def _block_levels(self) -> np.ndarray:
        return np.unique(self._representatives)[1:]

    @cached_property
    def _free_mask(self) -> np.ndarray:
        return self._is_dense[:, self._block_terms]

    @cached_property
    def _table_indices(self) -> np.ndarray:
        """Each code's index in the table. Index 0 is for an unseen level, which adds nothing."""
        return np.unique(self._representatives, return_inverse=True)[1].astype(np.uint16)

    @cached_property
    def _level_variances(self) -> np.ndarray:
        """Each level's variance from the terms outside the dense block, codes by components."""
        _, beta_variances = self.parameterization.split_coefficients(self.coefficient_variances)
        variances = self.parameterization.basis.power(2) @ (beta_variances * ~self._is_dense).T
        return np.vstack([variances, np.zeros(self.parameterization.component_count)])

    @cached_property
    def _term_means(self) -> np.ndarray:
        return (self.parameterization.transposed_basis @ self.margins)[self._block_terms]

    @cached_property
    def _centered_basis(self) -> sparse.csr_array:
        """The basis by table index, with a last term for each feature that subtracts its mean."""
        features = self._block_features
        basis = self.parameterization.basis[self._block_levels][:, self._block_terms]
        level_features = np.searchsorted(self.bounds, self._block_levels, "right") - 1
        centered = sparse.hstack([basis, -1.0 * np.equal.outer(level_features, features)])
        return sparse.csr_array(sparse.vstack([np.zeros((1, centered.shape[1])), centered]))

    @cached_property
    def _factors(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Rows of the covariance's square root: for the mean logits, and for each component."""
        direction_count, factor = self.parameterization.direction_count, self.dense_block.matrix
        offsets = np.cumsum(self._free_mask.sum(axis=1))[:-1]
        component_factors = np.split(factor[direction_count:], offsets)
        mean_factor = factor[:direction_count].copy()
        for component, is_dense in enumerate(self._free_mask):
            mean_factor[component] += self._term_means[is_dense] @ component_factors[component]
        return mean_factor, component_factors

    @cached_property
    def _mean_covariance(self) -> np.ndarray:
        """The covariance of the average person's logits, directions by directions."""
        mean_factor, _ = self._factors
        return mean_factor @ mean_factor.T

    @cached_property
    def _coefficient_covariances(self) -> tuple[np.ndarray, np.ndarray]:
        """The covariance of the dense entries of β with each other, and with the mean."""
        mean_factor, factors = self._factors
        factor = np.vstack(factors, dtype=np.float32)
        return factor @ factor.T, factor @ mean_factor[: len(factors)].T.astype(np.float32)

    def _compute_row_covariances(self, codes: np.ndarray) -> np.ndarray:
        """Return a matrix of components for each row, whose quadratic form is its variance."""
        between_terms, with_mean = self._coefficient_covariances
        design = self.parameterization.build_design_matrix(self._block_terms, codes)
        is_seen = (codes < self.bounds[-1])[self._term_features]
        design -= self._term_means.astype(np.float32)[:, None] * is_seen
        design = design[np.nonzero(self._free_mask)[1]]
        offsets = np.append(0, np.cumsum(self._free_mask.sum(axis=1)))
        spans = [slice(*pair) for pair in pairwise(offsets)]
        covariances = np.zeros((len(spans), len(spans), codes.shape[1]), np.float32)
        for i, span in enumerate(spans):
            covariances[i] = 2 * with_mean[span].T @ design[span]
            products = between_terms[: span.stop, span] @ design[span]
            for j, other in enumerate(spans[: i + 1]):
                multiplicity = 1 if i == j else 2  # (i, j) also stands for (j, i)
                covariances[i, j] += multiplicity * np.einsum(
                    "tr,tr->r", products[other], design[other]
                )
        return covariances.transpose(2, 0, 1).astype(float, "C")

    @cached_property
    def _term_covariances(self) -> tuple[np.ndarray, np.ndarray]:
        """For each pair of components, the covariance between terms, and of terms with the mean.

        The terms are those of `_centered_basis`.
        """
        mean_factor, factors = self._factors
        mean_weights = self._term_means * np.equal.outer(self._block_features, self._term_features)
        means = [mean_weights[:, mask] @ factors[i] for i, mask in enumerate(self._free_mask)]
        stacked = [part for parts in zip(factors, means, strict=True) for part in parts]
        factor = np.vstack([*stacked, np.zeros(mean_factor.shape[1])])
        is_stacked = np.pad(self._free_mask, [(0, 0), (0, len(mean_weights))], constant_values=True)
        # Each entry's row of `factor`; −1 reads its row of zeros.
        indices = np.where(is_stacked, is_stacked.cumsum().reshape(is_stacked.shape) - 1, -1)
        rows, columns = np.tril_indices(len(factors))
        term_count = indices.shape[1]
        between_terms = allocate_aligned(term_count, term_count, len(rows), dtype=np.float32)
        _fill_term_pairs(factor @ factor.T, indices.T.copy(), between_terms)
        cross = (factor @ mean_factor.T)[indices]  # components by terms by directions
        multiplicities = np.where(rows == columns, 1, 2)[:, None]  # (i, j) also stands for (j, i)
        return between_terms, multiplicities * (cross[rows, :, columns] + cross[columns, :, rows])

    @cached_property
    def _full_table(self) -> np.ndarray:
        return self._build_table(np.arange(len(self._block_levels) + 1))

    def _build_table(self, table_indices: np.ndarray) -> np.ndarray:
        """Return covariances as level pairs by component pairs, both in packed lower triangles."""
        level_count = len(table_indices)
        basis = self._centered_basis[table_indices]
        between_terms, with_mean = self._term_covariances
        table = allocate_aligned(
            level_count * (level_count + 1) // 2, between_terms.shape[-1], dtype=np.float32
        )
        _fill_table(between_terms, *SparseMatrix.from_scipy(basis), table)
        diagonal = np.arange(level_count) * (np.arange(level_count) + 3) // 2
        table[diagonal] /= 2
        table[diagonal, : len(with_mean)] += basis @ with_mean.T
        return table


@compile_kernel
def _fill_term_pairs(
    covariance: Matrix,
    indices: IntegerMatrix,
    out: Annotated[np.ndarray, writable_array("float32", 3)],
) -> None:
    """Fill `out`, terms by terms by component pairs. `indices` is terms by components."""
    for term in range(len(indices)):
        for other_term in range(len(indices)):
            pair = 0
            for i in range(indices.shape[1]):
                for j in range(i + 1):
                    total = covariance[indices[term, i], indices[other_term, j]]
                    total += covariance[indices[term, j], indices[other_term, i]]
                    out[term, other_term, pair] = total if i == j else 2 * total
                    pair += 1


@compile_kernel
def _fill_table(
    between_terms: Annotated[np.ndarray, readonly_array("float32", 3)],
    offsets: Integers,
    terms: Integers,
    values: Vector,
    table: OutputFloat32Matrix,
) -> None:
    """Fill `table` with the packed lower triangle of B · `between_terms` · Bᵀ. B is in CSR."""
    row_product, weights = np.empty(between_terms.shape[1:], np.float32), values.astype(np.float32)
    flat_product = row_product.ravel()
    for row in range(len(offsets) - 1):
        row_product.fill(0)
        for entry in range(offsets[row], offsets[row + 1]):
            term_row = between_terms[terms[entry]].ravel()
            for index in range(len(flat_product)):
                flat_product[index] += weights[entry] * term_row[index]
        for column in range(row + 1):
            for offset in range(0, table.shape[1], get_lane_count(table)):
                total = broadcast_scalar(np.float32(0))
                for entry in range(offsets[column], offsets[column + 1]):
                    product = load_vector(row_product, terms[entry], offset)
                    total = total + broadcast_scalar(weights[entry]) * product
                store_vector(table, row * (row + 1) // 2 + column, offset, total)


@compile_kernel
def _add_quadratic_forms(
    table: Float32Matrix, level_indices: Codes, loadings: Tensor, variances: OutputMatrix
) -> None:
    """Add loadingsᵀ C loadings to `variances`, where C sums `table` over a row's level pairs."""
    batch_size, level_pairs = 256, np.empty(len(level_indices), np.int64)
    covariances = np.empty((batch_size, table.shape[1]), np.float32)
    for start in range(0, len(variances), batch_size):
        row_count = min(batch_size, len(variances) - start)
        covariances[:] = 0
        for feature in range(len(level_indices)):
            for index in range(row_count):
                row = np.uint64(start + index)
                level = np.int64(level_indices[feature, row])
                for other_feature in range(feature + 1):
                    other_level = np.int64(level_indices[other_feature, row])
                    max_level = max(level, other_level)
                    min_level = min(level, other_level)
                    level_pairs[other_feature] = max_level * (max_level + 1) // 2 + min_level
                for offset in range(0, table.shape[1], get_lane_count(table)):
                    total = load_vector(covariances, index, offset)
                    for other_feature in range(feature + 1):
                        total = total + load_vector(table, level_pairs[other_feature], offset)
                    store_vector(covariances, index, offset, total)
        for index in range(row_count):
            for horizon in range(variances.shape[1]):
                variance, pair = 0.0, 0
                for i in range(loadings.shape[2]):
                    inner_sum = 0.0
                    for j in range(i + 1):
                        loading = loadings[start + index, horizon, j]
                        inner_sum += covariances[index, pair + j] * loading
                    variance += inner_sum * loadings[start + index, horizon, i]
                    pair += i + 1
                variances[start + index, horizon] += variance
