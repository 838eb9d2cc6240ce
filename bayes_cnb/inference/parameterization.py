"""The linear map from a prior's coefficients to logits, and the canonical tables of logits."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from bayes_cnb.inference.optimize import OptimizeResult, Preconditioner, maximize_lbfgs
from bayes_cnb.likelihood.simd import allocate_aligned
from bayes_cnb.likelihood.sparse_products import (
    SparseMatrix,
    fill_cross_products,
    fill_design_matrix,
)
from bayes_cnb.likelihood.tables import logsumexp_classes, normalize_logits, repeat_per_level


def canonicalize_tables(logits: np.ndarray, bounds: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Return the tables equivalent to `logits` with Σ_k π[k] θ[k, v] = `margins`[v].

    Each level's logits are shifted by a constant that solves equation (canonical).
    """
    if len(bounds) == 1:
        return normalize_logits(logits, bounds)
    margins = np.maximum(margins, 1e-300)
    centered = logits - logsumexp_classes(logits + logits[0])
    start = normalize_logits(centered + np.log(margins)[:, None], bounds)
    theta, level_margins = np.exp(start[1:]), margins[1:]

    def evaluate_objective(shifts: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = theta * np.exp(shifts)[:, None]
        totals = np.add.reduceat(scaled, bounds[:-1] - 1)
        class_logits = start[0] + np.log(totals).sum(axis=0)
        log_normalizer = logsumexp_classes(class_logits)[0]
        class_weights = repeat_per_level(np.exp(class_logits - log_normalizer) / totals, bounds)
        implied_margins = np.einsum("vk,vk->v", scaled, class_weights)
        return float(level_margins @ shifts - log_normalizer), level_margins - implied_margins

    def build_preconditioner(point: np.ndarray, gradient: np.ndarray) -> Preconditioner:
        return lambda vector: vector / level_margins

    no_shifts = OptimizeResult(np.zeros(len(theta)))
    result = maximize_lbfgs(evaluate_objective, no_shifts, build_preconditioner, tolerance=1e-20)
    return normalize_logits(start + np.append(0, result.point)[:, None], bounds)


@dataclass(frozen=True)
class Parameterization:
    """logits = origin + basis · βᵀ · directions, with an intercept in row 0: equation (space).

    The intercept has a coefficient for every direction, and the terms only for the first few, the
    *components*. A coefficient vector holds the intercept, then the free entries of β.
    """

    origin: np.ndarray  # rows by classes
    basis: sparse.csr_array  # rows by terms, with one block for each feature
    directions: np.ndarray  # directions by classes
    term_bounds: np.ndarray  # feature i has the terms from term_bounds[i] to term_bounds[i + 1]
    free_mask: np.ndarray  # components by terms; β is 0 elsewhere

    @property
    def component_count(self) -> int:
        return len(self.free_mask)

    @property
    def direction_count(self) -> int:
        return len(self.directions)

    @cached_property
    def coefficient_count(self) -> int:
        return self.direction_count + int(self.free_mask.sum())

    @cached_property
    def coefficient_indices(self) -> np.ndarray:
        """The index of each entry of β in a coefficient vector; −1 if the entry is not free."""
        indices = np.full(self.free_mask.shape, -1)
        indices[self.free_mask] = np.arange(self.direction_count, self.coefficient_count)
        return indices

    @cached_property
    def direction_indices(self) -> np.ndarray:
        """The index of each coefficient's direction."""
        return np.append(np.arange(self.direction_count), np.nonzero(self.free_mask)[0])

    @cached_property
    def term_features(self) -> np.ndarray:
        """The index of each term's feature."""
        return np.repeat(np.arange(len(self.term_bounds) - 1), np.diff(self.term_bounds))

    @cached_property
    def transposed_basis(self) -> SparseMatrix:
        return SparseMatrix.from_scipy(self.basis.T)

    @cached_property
    def _kernel_basis(self) -> SparseMatrix:
        return SparseMatrix.from_scipy(self.basis)

    def split_coefficients(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the intercept and β of one vector, or of each row of a matrix."""
        beta = np.where(self.free_mask, coefficients.take(self.coefficient_indices, axis=-1), 0)
        return coefficients[..., : self.direction_count], beta

    def join_coefficients(self, intercept: np.ndarray, beta: np.ndarray) -> np.ndarray:
        """Return the vector of `intercept` and the free entries of `beta`."""
        return np.concatenate([intercept, beta[self.free_mask]])

    def compute_logits(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the logits, rows by classes, of one vector or of each row of a matrix."""
        intercept, beta = self.split_coefficients(coefficients)
        if coefficients.ndim == 1:
            effects = self._kernel_basis @ beta.T
        else:
            effects = self._kernel_basis @ beta.reshape(len(beta) * self.component_count, -1).T
            effects = effects.reshape(len(effects), len(beta), -1).swapaxes(0, 1)
        logits = effects @ self.directions[: self.component_count]
        logits[..., 0, :] = intercept @ self.directions
        logits += self.origin
        return logits

    def pull_back_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Return the gradient in the coefficients, given the `gradient` in the logits."""
        effect_gradient = gradient @ self.directions[: self.component_count].T
        beta_gradient = (self.transposed_basis @ effect_gradient).T
        return self.join_coefficients(self.directions @ gradient[0], beta_gradient)

    def compute_gram_matrix(
        self,
        codes: np.ndarray,
        weights: np.ndarray,
        row_terms: np.ndarray,
        column_terms: np.ndarray,
    ) -> np.ndarray:
        """Return the weighted sum over the columns of `codes` of the products of sorted terms."""
        union = np.union1d(row_terms, column_terms)
        is_symmetric = len(union) ** 2 < 1.6 * len(row_terms) * len(column_terms)  # so cheaper
        terms = (union, union) if is_symmetric else (row_terms, column_terms)
        matrix = np.zeros([*map(len, terms)])
        buffers = allocate_aligned(2, len(self.origin) + 1, 1)
        design = (*self.transposed_basis, self.term_features, buffers, codes)
        fill_cross_products(*design, np.ascontiguousarray(weights), *terms, is_symmetric, matrix)
        return matrix[terms[0].searchsorted(row_terms)][:, terms[1].searchsorted(column_terms)]

    def build_design_matrix(self, terms: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return the values of `terms` in float32, terms by rows. An unseen level has 0."""
        design = np.empty((len(terms), codes.shape[1]), np.float32)
        basis = (*self.transposed_basis, self.term_features, len(self.origin) + 1)
        fill_design_matrix(*basis, codes, terms, design)
        return design
