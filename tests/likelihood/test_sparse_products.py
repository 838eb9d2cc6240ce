"""The sparse products against dense calculations."""

import numpy as np
import pytest
from scipy import sparse

from bayes_cnb.inference.parameterization import Parameterization
from bayes_cnb.likelihood.simd import pad_to_lanes
from bayes_cnb.likelihood.sparse_products import SparseMatrix, sum_by_level

ROW_COUNT = 300
BOUNDS = np.cumsum([1, 3, 120, 30])
TERM_BOUNDS = np.cumsum([0, 2, 120, 19])


@pytest.fixture(scope="module")
def basis():
    """Return two dense bases with the indicators of 120 levels between them."""
    rng = np.random.default_rng(0)
    blocks = [np.zeros((1, 0)), rng.normal(size=(3, 2)), np.eye(120), rng.normal(size=(30, 19))]
    return sparse.csr_array(sparse.block_diag([*map(sparse.coo_array, blocks)]))


@pytest.fixture(scope="module")
def codes():
    return (
        np.random.default_rng(1)
        .integers(BOUNDS[:-1], BOUNDS[1:], (ROW_COUNT, 3))
        .T.astype(np.uint16, "C")
    )


@pytest.mark.parametrize("column_shape", [(), (0,), (1,), (16,), (37,)])
def test_sparse_matrix_product_matches_scipy(basis, column_shape):
    dense = np.random.default_rng(2).normal(size=(*column_shape, basis.shape[1])).T
    np.testing.assert_allclose(SparseMatrix.from_scipy(basis) @ dense, basis @ dense, atol=1e-12)


def test_sum_by_level_matches_indicator_matrix(codes):
    values = np.random.default_rng(3).normal(size=(ROW_COUNT, 20))
    indicators = (codes[:, None] == np.arange(BOUNDS[-1])[:, None]).sum(axis=0)
    indicators[0] = 1
    actual = sum_by_level(codes, pad_to_lanes(values), BOUNDS[-1])
    np.testing.assert_allclose(actual[:, :20], indicators @ values, atol=1e-12)


@pytest.mark.parametrize(
    ("row_fraction", "column_fraction"), [(1, 1), (0.95, 0.9), (0.2, 0.9), (0.6, 0.1), (0, 0.5)]
)
def test_gram_matrix_matches_design_matrix(basis, codes, row_fraction, column_fraction):
    rng, term_count = np.random.default_rng(4), basis.shape[1]
    rows = np.flatnonzero(rng.random(term_count) < row_fraction)
    columns = np.flatnonzero(rng.random(term_count) < column_fraction)
    origin, free_mask = np.zeros((BOUNDS[-1], 1)), np.ones((1, term_count), bool)
    parameterization = Parameterization(origin, basis, np.eye(1), TERM_BOUNDS, free_mask)
    weights, design = rng.normal(size=ROW_COUNT), basis.toarray()[codes].sum(axis=0)
    actual = parameterization.compute_gram_matrix(codes, weights, rows, columns)
    np.testing.assert_allclose(actual, design.T[rows] * weights @ design[:, columns], atol=1e-10)
