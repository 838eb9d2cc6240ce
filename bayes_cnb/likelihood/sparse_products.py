"""Products with sparse matrices, among them the indicator matrix Z of the cells' levels.

SciPy's products have a scalar inner loop, which is several times slower for a few columns.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from bayes_cnb._runtime.compilation import (
    Codes,
    Integers,
    Matrix,
    OutputFloat32Matrix,
    OutputMatrix,
    OutputTensor,
    StridedMatrix,
    Vector,
    compile_kernel,
    inline_kernel,
)
from bayes_cnb.likelihood.simd import (
    allocate_aligned,
    broadcast_scalar,
    get_lane_count,
    load_vector,
    store_vector,
)


class SparseMatrix(NamedTuple):
    """A matrix in CSR format."""

    offsets: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def from_scipy(cls, matrix: sparse.sparray) -> Self:
        matrix = matrix.tocsr()
        return cls(matrix.indptr.astype(int), matrix.indices.astype(int), matrix.data)

    def square_values(self) -> Self:
        return self._replace(values=self.values**2)

    def __matmul__(self, dense: np.ndarray) -> np.ndarray:
        product = _multiply_dense(*self, dense if dense.ndim == 2 else dense[:, None])
        return product if dense.ndim == 2 else product[:, 0]


def sum_by_level(codes: np.ndarray, values: np.ndarray, row_count: int) -> np.ndarray:
    """Return Zᵀ `values`, with the sum over all cells in row 0. `values` is padded to vectors."""
    sums = allocate_aligned(row_count + 1, values.shape[1])
    _accumulate_levels(codes, values, sums)
    return sums[:row_count]


@inline_kernel
def _multiply_row(matrix: SparseMatrix, row: int, dense: np.ndarray, column: int) -> object:
    """Return one vector of `matrix` @ `dense`."""
    total = broadcast_scalar(0.0)
    for entry in range(np.uint64(matrix.offsets[row]), np.uint64(matrix.offsets[row + 1])):
        value = broadcast_scalar(matrix.values[entry])
        total = total + value * load_vector(dense, matrix.columns[entry], column)
    return total


@compile_kernel
def _multiply_dense(
    offsets: Integers, columns: Integers, values: Vector, dense: StridedMatrix
) -> np.ndarray:
    matrix, lane_count = SparseMatrix(offsets, columns, values), get_lane_count(dense)
    product = np.empty((len(offsets) - 1, dense.shape[1]))
    tile, lanes = np.zeros((len(dense), lane_count)), np.empty((1, lane_count))
    for start in range(0, dense.shape[1], lane_count):
        width = min(lane_count, dense.shape[1] - start)
        for row in range(len(dense)):
            for lane in range(width):
                tile[row, lane] = dense[row, start + lane]
        for row in range(len(product)):
            store_vector(lanes, 0, 0, _multiply_row(matrix, row, tile, 0))
            for lane in range(width):
                product[row, start + lane] = lanes[0, lane]
    return product


@compile_kernel
def _accumulate_levels(codes: Codes, values: Matrix, out: OutputMatrix) -> None:
    for cell in range(len(values)):
        for column in range(0, out.shape[1], get_lane_count(out)):
            vector = load_vector(values, cell, column)
            store_vector(out, 0, column, load_vector(out, 0, column) + vector)
            for feature in range(len(codes)):
                row = codes[feature, cell]
                store_vector(out, row, column, load_vector(out, row, column) + vector)


@inline_kernel
def _find_distinct(sorted_values: np.ndarray) -> np.ndarray:
    distinct, count = np.empty(len(sorted_values), np.uint64), 0
    for index, value in enumerate(sorted_values):
        if index == 0 or value != sorted_values[index - 1]:
            distinct[count] = value
            count += 1
    return distinct[:count]


@compile_kernel
def fill_cross_products(
    offsets: Integers,
    levels: Integers,
    values: Vector,
    term_features: Integers,
    buffers: OutputTensor,
    codes: Codes,
    weights: Vector,
    row_terms: Integers,
    column_terms: Integers,
    is_symmetric: bool,
    out: OutputMatrix,
) -> None:
    """Fill `out` with Bᵀ Zᵀ diag(`weights`) Z B, for sorted terms. The first three are Bᵀ.

    Summing by level first costs one addition per feature, where the design matrix Z B would cost
    one per term. With `is_symmetric`, the two sets of terms are equal, which halves the work.
    """
    basis, lane_count = SparseMatrix(offsets, levels, values), get_lane_count(out)
    tile, sums = buffers[0], buffers[1]  # levels by lanes
    lanes, is_in_tile = np.empty((1, lane_count)), np.empty(len(tile), np.bool_)
    for start in range(0, len(column_terms), lane_count):
        terms, first_row = column_terms[start : start + lane_count], start * is_symmetric
        tile.fill(0.0)
        sums.fill(0.0)
        is_in_tile.fill(False)
        for lane, term in enumerate(terms):
            for entry in range(offsets[term], offsets[term + 1]):
                tile[levels[entry], lane] = values[entry]
                is_in_tile[levels[entry]] = True
        tile_features = _find_distinct(term_features[terms])
        row_features = _find_distinct(term_features[row_terms[first_row:]])
        for cell in range(np.uint64(len(weights))):
            if len(tile_features) == 1 and not is_in_tile[codes[tile_features[0], cell]]:
                continue  # most cells, if the terms are indicators
            vector = broadcast_scalar(0.0)
            for feature in tile_features:
                vector = vector + load_vector(tile, codes[feature, cell], 0)
            vector = vector * broadcast_scalar(weights[cell])
            for feature in row_features:
                level = codes[feature, cell]
                store_vector(sums, level, 0, load_vector(sums, level, 0) + vector)
        for row in range(first_row, len(row_terms)):
            store_vector(lanes, 0, 0, _multiply_row(basis, row_terms[row], sums, 0))
            for lane in range(len(terms)):
                out[row, start + lane] = lanes[0, lane]
                if is_symmetric:
                    out[start + lane, row] = lanes[0, lane]


@compile_kernel
def fill_design_matrix(
    offsets: Integers,
    levels: Integers,
    values: Vector,
    term_features: Integers,
    level_count: int,
    codes: Codes,
    terms: Integers,
    out: OutputFloat32Matrix,
) -> None:
    """Fill `out` with the rows `terms` of (Z B)ᵀ. The first three parameters are Bᵀ."""
    level_values = np.zeros(level_count, np.float32)
    for row, term in enumerate(terms):
        entries = range(offsets[term], offsets[term + 1])
        for entry in entries:
            level_values[levels[entry]] = values[entry]
        for cell, level in enumerate(codes[term_features[term]]):
            out[row, cell] = level_values[level]
        for entry in entries:
            level_values[levels[entry]] = 0
