"""The empirical Bayes variances against brute-force summation."""

import numpy as np
import pytest
from scipy import stats

from bayes_cnb.priors.smooth.bases import FeatureBasis, ModelTerms, TermKind
from bayes_cnb.priors.smooth.variance_components import (
    compute_default_variances,
    compute_log_marginal_likelihood,
    estimate_group_variances,
)

OFFSET_GRID = np.linspace(-8, 6, 43)


def build_transition_matrix(sd):
    """Return the matrix whose row i is a normal distribution on the grid, centred on node i."""
    densities = stats.norm.pdf(OFFSET_GRID, OFFSET_GRID[:, None], sd)
    return densities / densities.sum(axis=1, keepdims=True)


def test_marginal_likelihood_equals_ratio_of_normal_densities():
    gradient, information, variance = 7.0, 20.0, 0.3
    estimate, standard_error = gradient / information, information**-0.5
    alternative = stats.norm.logpdf(estimate, 0, np.hypot(standard_error, variance**0.5))
    null = stats.norm.logpdf(estimate, 0, standard_error)
    actual = compute_log_marginal_likelihood(gradient, information, variance)
    assert actual == pytest.approx(alternative - null)


@pytest.mark.parametrize("seed", range(3))
def test_group_variances_match_summation_over_joint_posterior(seed):
    bases = {
        "numeric": FeatureBasis(
            {TermKind.LINEAR: np.ones((4, 1)), TermKind.COSINE: np.ones((4, 2))}, 4
        ),
        "categorical": FeatureBasis({TermKind.CONTRAST: np.ones((4, 3))}, 4),
    }
    groups, orders = ModelTerms(bases).groups, np.zeros(1, int)
    rng = np.random.default_rng(seed)
    information = rng.uniform(20, 200, (1, 6))
    gradient = information * rng.normal(0, 0.3, 6)
    [default_variances] = compute_default_variances(groups, orders)
    variances = default_variances[:, None] * np.exp(2 * OFFSET_GRID)

    likelihoods = []
    for group_variances, terms in zip(variances, ([0], [1, 2], [3, 4, 5]), strict=True):
        estimates = (gradient / information)[0, terms]
        marginal_sds = np.sqrt(1 / information[0, terms] + group_variances[:, None])
        likelihoods.append(stats.norm.pdf(estimates, 0, marginal_sds).prod(axis=1))
    # Subscripts: the global offset c, the features' offsets f and g, and the groups' x, y and z.
    priors = [
        stats.norm.pdf(OFFSET_GRID, 0, 2),
        *5 * [build_transition_matrix(0.7)],
    ]
    joint = np.einsum("c,cf,cg,fx,fy,gz,x,y,z->xyz", *priors, *likelihoods, optimize=True)
    marginals = [joint.sum(axis=axes) / joint.sum() for axes in ((1, 2), (0, 2), (0, 1))]
    expected = np.sum(marginals * variances, axis=1)
    actual = estimate_group_variances(groups, orders, gradient, information)
    np.testing.assert_allclose(actual[0], expected, rtol=1e-6)
