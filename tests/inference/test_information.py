"""The Fisher information, the whitening and the delta method against dense calculations."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import softmax

from bayes_cnb.features.cells import Cells
from bayes_cnb.inference.information import (
    build_whitening,
    compute_block_information,
    compute_dense_information,
)
from bayes_cnb.inference.parameterization import Parameterization
from bayes_cnb.inference.posterior import LaplacePosterior
from bayes_cnb.likelihood.baseline import BaselineHazard
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.grid import TimeGrid
from bayes_cnb.spells.life_table import LifeTable
from bayes_cnb.spells.spells import Spells

LEVEL_COUNTS, TERM_COUNTS = [3, 50, 40], [2, 4, 3]
CLASS_COUNT, COMPONENT_COUNT, ROW_COUNT = 6, 3, 500


@pytest.fixture(scope="module")
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def likelihood(rng):
    """Return the likelihood of random spells that end or are censored on an edge."""
    bounds = np.cumsum([1, *LEVEL_COUNTS])
    codes = np.array([rng.integers(*bounds[i : i + 2], ROW_COUNT) for i in range(3)], np.uint16)
    duration = rng.integers(1, CLASS_COUNT + 1, ROW_COUNT).astype(float)
    event = (rng.random(ROW_COUNT) < 0.7) | (duration == CLASS_COUNT)
    spells = Spells(duration, event, np.ones(ROW_COUNT))
    edges, life_table = np.arange(1.0, CLASS_COUNT), LifeTable.from_spells(spells)
    curve = life_table.build_curve(life_table.select_knots(edges, exact=True))
    baseline = BaselineHazard(TimeGrid(edges, curve.times, CLASS_COUNT), curve)
    return Likelihood(Cells(codes, spells), baseline, bounds)


@pytest.fixture(scope="module")
def parameterization(likelihood, rng):
    """Return a random parameterization with centred terms."""
    blocks = []
    for index, shape in enumerate(zip(LEVEL_COUNTS, TERM_COUNTS, strict=True)):
        block = rng.normal(size=shape)
        margins = likelihood.margins[slice(*likelihood.bounds[index : index + 2])]
        blocks.append(block - margins @ block)
    return Parameterization(
        origin=rng.normal(0, 0.5, (likelihood.bounds[-1], CLASS_COUNT)),
        basis=sparse.csr_array(sparse.block_diag([sparse.coo_array((1, 0)), *blocks])),
        directions=rng.normal(size=(CLASS_COUNT - 1, CLASS_COUNT)),
        term_bounds=np.cumsum([0, *TERM_COUNTS]),
        free_mask=rng.random((COMPONENT_COUNT, sum(TERM_COUNTS))) < 0.8,
    )


def compute_jacobians(parameterization, codes):
    """Return the derivatives of the class logits, cells by coefficients by classes."""
    identity = np.eye(parameterization.coefficient_count)
    derivatives = parameterization.compute_logits(identity) - parameterization.origin
    return (derivatives[:, :1] + derivatives[:, codes].sum(axis=1)).transpose(1, 0, 2)


@pytest.fixture(scope="module")
def expected_information(likelihood, parameterization):
    """Return the information of one Bernoulli trial for each class that a spell reached."""
    codes, origin = likelihood.cells.codes, parameterization.origin
    probabilities = softmax(origin[0] + origin[codes].sum(axis=0), axis=1)
    jacobians = compute_jacobians(parameterization, codes)
    durations = likelihood.cells.spells.duration
    information = 0
    for p, jacobian, duration in zip(probabilities, jacobians, durations, strict=True):
        for k in range(min(int(duration), CLASS_COUNT - 1)):
            hazard = p[k] / p[k:].sum()
            gradient = jacobian[:, k] - jacobian[:, k + 1 :] @ p[k + 1 :] / p[k + 1 :].sum()
            information = information + hazard * (1 - hazard) * np.outer(gradient, gradient)
    return information


@pytest.fixture(scope="module")
def dense_information(likelihood, parameterization):
    precision = np.ones(parameterization.coefficient_count)
    return compute_dense_information(
        likelihood, parameterization, parameterization.origin, precision
    )


@pytest.fixture(scope="module")
def block_information(likelihood, parameterization):
    precision = np.ones(parameterization.coefficient_count)
    return compute_block_information(
        likelihood, parameterization, parameterization.origin, precision
    )


@pytest.mark.parametrize("dense", [True, False])
def test_information_matches_dense_calculation(
    dense_information, block_information, expected_information, dense
):
    actual = dense_information if dense else block_information
    assert len(actual.blocks) == (1 if dense else COMPONENT_COUNT)
    np.testing.assert_allclose(actual.diagonal, np.diag(expected_information))
    for indices, matrix in actual.blocks:
        expected = expected_information[np.ix_(indices, indices)]
        np.testing.assert_allclose(matrix, expected, atol=1e-9)


def test_dense_whitening_is_square_root_of_inverse_hessian(dense_information, expected_information):
    precision = np.linspace(1, 30, len(expected_information))
    whitening = build_whitening(dense_information, precision)
    expected = np.linalg.inv(expected_information + np.diag(precision))
    factor = whitening.transform_noise(np.eye(len(precision))).T
    np.testing.assert_allclose(factor @ factor.T, expected, atol=1e-7)
    np.testing.assert_allclose(whitening.compute_variances(), np.diag(expected), rtol=1e-5)
    np.testing.assert_allclose(
        whitening.apply_inverse_hessian(precision), expected @ precision, atol=1e-5
    )


def test_block_whitening_inverts_each_component_with_its_intercept(
    block_information, parameterization, expected_information
):
    precision = np.linspace(1, 30, parameterization.coefficient_count)
    whitening = build_whitening(block_information, precision)
    directions = parameterization.direction_indices
    hessian = np.equal.outer(directions, directions) * expected_information + np.diag(precision)
    factor = whitening.transform_noise(np.eye(len(precision))).T
    np.testing.assert_allclose(factor @ factor.T, np.linalg.inv(hessian), atol=1e-7)
    np.testing.assert_allclose(whitening.pull_back_gradient(precision), factor.T @ precision)


@pytest.mark.parametrize("row_count", [5, 100])
@pytest.mark.parametrize("max_table_entries", [0, 10**6])
def test_delta_method_variances_match_dense_calculation(
    likelihood, parameterization, dense_information, row_count, max_table_entries, monkeypatch
):
    monkeypatch.setattr("bayes_cnb.inference.covariance._MAX_TABLE_ENTRIES", max_table_entries)
    whitening = build_whitening(dense_information, np.ones(parameterization.coefficient_count))
    covariance = LaplacePosterior(parameterization, whitening).build_covariance(
        likelihood.bounds, likelihood.margins
    )
    codes = np.ascontiguousarray(likelihood.cells.codes[:, :row_count])
    gradients = np.random.default_rng(1).normal(size=(row_count, 2, CLASS_COUNT))
    intercept_directions = parameterization.directions[COMPONENT_COUNT:]
    gradients -= gradients @ np.linalg.pinv(intercept_directions) @ intercept_directions
    factor = whitening.transform_noise(np.eye(parameterization.coefficient_count))
    jacobians = compute_jacobians(parameterization, codes)
    expected = (np.einsum("zp,rpk,rhk->rhz", factor, jacobians, gradients) ** 2).sum(axis=-1)
    loadings = gradients @ parameterization.directions.T
    actual = covariance.compute_mean_variances(loadings)
    actual += covariance.compute_term_variances(codes, loadings[..., :COMPONENT_COUNT])
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_levels_without_dense_terms_have_the_variances_of_the_row_calculation(
    likelihood, monkeypatch
):
    level_count = likelihood.bounds[-1]
    parameterization = Parameterization(
        origin=np.zeros((level_count, CLASS_COUNT)),
        basis=sparse.eye_array(level_count, level_count - 1, k=-1, format="csr"),
        directions=np.eye(CLASS_COUNT)[1:],
        term_bounds=likelihood.bounds - 1,
        free_mask=np.ones((COMPONENT_COUNT, level_count - 1), bool),
    )
    precision = np.ones(parameterization.coefficient_count)
    information = compute_dense_information(
        likelihood, parameterization, parameterization.origin, precision, max_count=40
    )
    posterior = LaplacePosterior(parameterization, build_whitening(information, precision))
    loadings = np.random.default_rng(2).normal(size=(ROW_COUNT, 2, COMPONENT_COUNT))

    def compute_variances():
        covariance = posterior.build_covariance(likelihood.bounds, likelihood.margins)
        return covariance.compute_term_variances(likelihood.cells.codes, loadings)

    actual = compute_variances()
    monkeypatch.setattr("bayes_cnb.inference.covariance._MAX_TABLE_ENTRIES", 0)
    np.testing.assert_allclose(actual, compute_variances(), atol=1e-4)
