"""Estimate the smooth prior's variances by empirical Bayes: equation (evidence).

A group's log SD is a default value plus an offset. The offset is normal around its feature's
offset, which is normal around a global one, so groups and features borrow strength from each
other. Each component has a further offset, which determines how much effects vary over time.
"""

import numpy as np
from scipy.special import softmax

from bayes_cnb.priors.smooth.bases import TermGroups, TermKind
from bayes_cnb.priors.smooth.hyperparameters import (
    DEPARTURE_SCALE,
    EFFECT_SD,
    GLOBAL_LOG_SD,
    LOCAL_LOG_SD,
    MAX_UNSCALED_COLUMNS,
    ORDER_DECAY,
)

_SLAB_SDS = EFFECT_SD * np.geomspace(1 / 16, 2, 6)  # equally probable for an interaction
_OFFSET_GRID = np.linspace(-8, 6, 43)  # the quadrature nodes of every level of the hierarchy
_VARIANCE_MULTIPLIERS = np.exp(2 * _OFFSET_GRID)
_COMPONENT_SHIFTS = np.arange(-7, 6)  # a component's offsets, in grid steps

# Row i is the distribution of a child's offset, given that its parent's is at node i.
_TRANSITION = softmax(-(((_OFFSET_GRID - _OFFSET_GRID[:, None]) / LOCAL_LOG_SD) ** 2) / 2, axis=-1)
_GLOBAL_PRIOR = softmax(-((_OFFSET_GRID / GLOBAL_LOG_SD) ** 2) / 2)
_NULL_PRIOR = _TRANSITION[9]  # around the offset −5, at which no feature has an effect


def compute_default_variances(groups: TermGroups, orders: np.ndarray) -> np.ndarray:
    """Return the variances at offset 0, components by groups."""
    variance = EFFECT_SD**2 / max(_count_columns(groups) / MAX_UNSCALED_COLUMNS, 1)
    is_departure = (groups.kinds == TermKind.COSINE) | (groups.kinds > TermKind.INTERACTION)
    order_scales = (1 + orders) ** -ORDER_DECAY * DEPARTURE_SCALE ** (orders > 0)
    return variance * np.outer(order_scales, DEPARTURE_SCALE**is_departure) ** 2


def _count_columns(groups: TermGroups) -> int:
    return len(np.unique(groups.feature_indices[groups.kinds < TermKind.INTERACTION]))


def compute_log_marginal_likelihood(
    gradient: np.ndarray, information: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """Return a normal coefficient's log marginal likelihood, relative to that of variance 0.

    `gradient` and `information` are those of the coefficient's log-likelihood at 0.
    """
    variance_inflation = 1 + information * variances
    return (gradient**2 * variances / variance_inflation - np.log(variance_inflation)) / 2


def compute_log_bayes_factor(gradient: np.ndarray, information: np.ndarray) -> float:
    """Return the log Bayes factor for nonzero coefficients with a common, unknown variance."""
    log_likelihoods = compute_log_marginal_likelihood(
        gradient.reshape(-1, 1), information.reshape(-1, 1), _SLAB_SDS**2
    )
    return float(np.logaddexp.reduce(log_likelihoods.sum(axis=0)) - np.log(len(_SLAB_SDS)))


def estimate_group_variances(
    groups: TermGroups,
    orders: np.ndarray,
    gradient: np.ndarray,
    information: np.ndarray,
) -> np.ndarray:
    """Return the posterior mean of each group's variance, components by groups.

    `gradient` and `information` describe each coefficient's marginal likelihood, as components by
    terms.
    """
    node_count, grid_step = len(_OFFSET_GRID), _OFFSET_GRID[1] - _OFFSET_GRID[0]
    default_variances = compute_default_variances(groups, orders)
    is_informed = information > 0
    term_variances = np.repeat(default_variances, groups.sizes, axis=1)[is_informed, None]
    log_likelihoods = np.zeros((*gradient.shape, node_count))
    log_likelihoods[is_informed] = compute_log_marginal_likelihood(
        gradient[is_informed, None],
        information[is_informed, None],
        term_variances * _VARIANCE_MULTIPLIERS,
    )
    group_likelihoods = softmax(np.add.reduceat(log_likelihoods, groups.starts, axis=1), axis=-1)

    # Many columns for few events may all be noise. A standardised term's information counts events.
    excess_column_count = max(_count_columns(groups) - MAX_UNSCALED_COLUMNS, 0)
    null_odds = excess_column_count**2 / (information.max() + 1)
    global_prior = _GLOBAL_PRIOR + null_odds * _NULL_PRIOR

    # Subscripts: component, group, shift, node.
    shifted_nodes = np.clip(np.arange(node_count) + _COMPONENT_SHIFTS[:, None], 0, node_count - 1)
    shifted_likelihoods = group_likelihoods[..., shifted_nodes]
    cavity = _compute_cavity_distributions(groups, group_likelihoods, global_prior)
    shift_likelihoods = np.einsum("cgsn,cgn->cgs", shifted_likelihoods, cavity)
    shift_log_likelihoods = np.log(shift_likelihoods + 1e-300).sum(axis=1)
    shift_posterior = np.zeros(shift_log_likelihoods.shape)
    shift_posterior[orders == 0] = _COMPONENT_SHIFTS == 0
    shift_posterior[orders > 0] = _compute_shift_posterior(shift_log_likelihoods[orders > 0])

    group_likelihoods = np.einsum("cgsn,cs->cgn", shifted_likelihoods, shift_posterior)
    cavity = _compute_cavity_distributions(groups, group_likelihoods, global_prior)
    posterior = shifted_likelihoods * cavity[:, :, None] + 1e-300
    posterior /= posterior.sum(axis=-1, keepdims=True)
    multipliers = np.exp(2 * (_OFFSET_GRID + grid_step * _COMPONENT_SHIFTS[:, None]))
    return default_variances * np.einsum("cgsn,sn,cs->cg", posterior, multipliers, shift_posterior)


def estimate_roughness_variances(
    orders: np.ndarray, bands: np.ndarray, gradient: np.ndarray, information: np.ndarray
) -> np.ndarray:
    """Return the variances of the intercept's high-order directions, with one offset per band."""
    default_variances = (EFFECT_SD / (1 + orders)) ** 2
    log_likelihoods = compute_log_marginal_likelihood(
        gradient[:, None], information[:, None], default_variances[:, None] * _VARIANCE_MULTIPLIERS
    )
    band_log_likelihoods = np.equal.outer(bands, bands) @ log_likelihoods
    log_prior = -((_OFFSET_GRID / (2 * LOCAL_LOG_SD)) ** 2) / 2
    posterior = softmax(band_log_likelihoods + log_prior, axis=-1)
    return default_variances * (posterior @ _VARIANCE_MULTIPLIERS)


def _compute_shift_posterior(log_likelihoods: np.ndarray) -> np.ndarray:
    """Return the posterior of each time-varying component's offset, normal around a common one."""
    shifts = (_OFFSET_GRID[1] - _OFFSET_GRID[0]) * _COMPONENT_SHIFTS
    transition = softmax(-(((shifts - shifts[:, None]) / (LOCAL_LOG_SD / 2)) ** 2) / 2, axis=-1)
    likelihoods = softmax(log_likelihoods, axis=-1)
    messages = likelihoods @ transition.T + 1e-300
    common = softmax(np.log(messages).sum(axis=0) - (shifts / (GLOBAL_LOG_SD / 2)) ** 2 / 2)
    return likelihoods * ((common / messages) @ transition)


def _compute_cavity_distributions(
    groups: TermGroups, group_likelihoods: np.ndarray, global_prior: np.ndarray
) -> np.ndarray:
    """Return the distribution of each group's offset given all other groups, by sum-product."""
    _, feature_starts, feature_indices = np.unique(
        groups.feature_indices, return_index=True, return_inverse=True
    )
    # The upward pass: from groups to features, then to the global offset.
    group_messages = group_likelihoods @ _TRANSITION.T + 1e-300
    feature_log_likelihoods = np.add.reduceat(np.log(group_messages).sum(axis=0), feature_starts)
    feature_likelihoods = softmax(feature_log_likelihoods, axis=-1)
    feature_messages = feature_likelihoods @ _TRANSITION.T + 1e-300
    global_posterior = softmax(np.log(feature_messages).sum(axis=0) + np.log(global_prior))
    # The downward pass divides out each child's message.
    feature_cavity = (global_posterior / feature_messages) @ _TRANSITION
    feature_posterior = feature_likelihoods * feature_cavity
    cavity = (feature_posterior[feature_indices] / group_messages) @ _TRANSITION
    return cavity / cavity.sum(axis=-1, keepdims=True)
