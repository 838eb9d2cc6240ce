"""The Fisher information of a prior's coefficients, and the whitening that factors it.

In the *dense* form, one block holds the intercept and the coefficients that the data inform most.
Otherwise a block holds terms of one component, which is far cheaper. In both forms the remaining
coefficients have only diagonal entries, so the cost is linear in their number.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, sparse

from bayes_cnb._runtime.threads import map_in_threads
from bayes_cnb.inference.parameterization import Parameterization
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.information import CellInformation
from bayes_cnb.likelihood.sparse_products import sum_by_level

MAX_BLOCK_LEVELS = 100  # a feature with more levels has high cardinality
MAX_DENSE_COMPONENTS = 32
_MAX_BLOCK_TERMS = 400
_MIN_DENSE_COEFFICIENTS, _MAX_DENSE_COEFFICIENTS = 400, 2_600
_MIN_INFORMATION_RATIO = 0.05  # to the prior precision; below it, the posterior is the prior

# Damping bounds the step along directions that the likelihood does not identify.
_RELATIVE_DAMPING = 1e-7
_ABSOLUTE_DAMPING = 1e-13
# A larger block is factored in float32, in half the time, if its prior bounds the condition number.
_MAX_FLOAT64_SIZE, _MAX_FLOAT32_RATIO = 250, 1e5


class Block(NamedTuple):
    """A square block of a matrix over the coefficients."""

    indices: np.ndarray  # in the coefficient vector
    matrix: np.ndarray


@dataclass(frozen=True)
class CoefficientInformation:
    """The Fisher information of the coefficients. Each array has one value for each coefficient."""

    parameterization: Parameterization
    diagonal: np.ndarray
    intercept_cross: np.ndarray  # the entry shared with the intercept of the same direction
    term_means: np.ndarray  # the mean of the coefficient's term over the spells
    blocks: list[Block]

    @classmethod
    def from_patterns(
        cls,
        parameterization: Parameterization,
        codes: np.ndarray,
        weights: np.ndarray,
        intercept_diagonal: np.ndarray,
        margins: np.ndarray,
    ) -> Self:
        """Return the information without blocks, from `weights`: patterns by padded components."""
        basis, join = parameterization.transposed_basis, parameterization.join_coefficients
        by_level = sum_by_level(codes, weights, len(margins))[:, : parameterization.component_count]
        term_means = np.broadcast_to(basis @ margins, parameterization.free_mask.shape)
        zeros = np.zeros(parameterization.direction_count)
        diagonal = join(intercept_diagonal, (basis.square_values() @ by_level).T)
        intercept_cross = join(zeros, (basis @ by_level).T)
        return cls(parameterization, diagonal, intercept_cross, join(zeros, term_means), [])

    def compute_ratios(self, precision: np.ndarray) -> np.ndarray:
        """Return the ratios of information to prior `precision`, components by terms.

        They are 0 where correlations are not worth keeping.
        """
        _, ratios = self.parameterization.split_coefficients(self.diagonal / (precision + 1e-12))
        if np.count_nonzero(ratios) > _MIN_DENSE_COEFFICIENTS:
            ratios[ratios <= _MIN_INFORMATION_RATIO] = 0
        return ratios

    def add_component_blocks(
        self, bounds: np.ndarray, codes: np.ndarray, weights: np.ndarray, precision: np.ndarray
    ) -> Self:
        """Return the information with blocks for each component, from `from_patterns`' arrays."""
        parameterization = self.parameterization
        is_high_cardinality = (np.diff(bounds) > MAX_BLOCK_LEVELS)[parameterization.term_features]

        def compute_blocks(component: int) -> list[Block]:
            is_informed = ratios[component] > 0
            is_in_first = is_informed & _mask_largest(ratios[component], _MAX_BLOCK_TERMS)
            other_terms = np.flatnonzero(is_informed & ~is_in_first & ~is_high_cardinality)
            groups = _split_by_feature(other_terms, parameterization.term_features[other_terms])
            return [
                Block(
                    parameterization.coefficient_indices[component, terms],
                    parameterization.compute_gram_matrix(
                        codes, weights[:, component], terms, terms
                    ),
                )
                for terms in (np.flatnonzero(is_in_first), *groups)
                if len(terms)
            ]

        ratios = self.compute_ratios(precision)
        components = range(parameterization.component_count)
        results = map_in_threads(compute_blocks, components, rows_per_item=codes.size)
        return replace(self, blocks=[block for blocks in results for block in blocks])


def compute_block_information(
    likelihood: Likelihood,
    parameterization: Parameterization,
    logits: np.ndarray,
    precision: np.ndarray,
    joint: bool = False,
) -> CoefficientInformation:
    """Return the information at `logits` in blocks by component. With `joint` it is diagonal."""
    cell_information = CellInformation(likelihood, logits, parameterization.directions)
    codes, component_count = cell_information.codes, parameterization.component_count
    weights = cell_information.compute_diagonal(component_count, joint)
    # `compute_total` also covers the directions beyond the components, but omits the joint term.
    totals = np.diag(cell_information.compute_total()).copy()
    totals[:component_count] = weights.sum(axis=0)[:component_count]
    information = CoefficientInformation.from_patterns(
        parameterization, codes, weights, totals, likelihood.margins
    )
    if joint:
        zeros = np.zeros_like(information.diagonal)
        return replace(information, intercept_cross=zeros, term_means=zeros)
    return information.add_component_blocks(likelihood.bounds, codes, weights, precision)


def compute_dense_information(
    likelihood: Likelihood,
    parameterization: Parameterization,
    logits: np.ndarray,
    precision: np.ndarray,
    max_count: int = _MAX_DENSE_COEFFICIENTS,
) -> CoefficientInformation:
    """Return the information at `logits` in the dense form, given the prior's `precision`."""
    cell_information = CellInformation(likelihood, logits, parameterization.directions)
    codes, intercept_block = cell_information.codes, cell_information.compute_total()
    weights = cell_information.compute_diagonal(parameterization.component_count)
    information = CoefficientInformation.from_patterns(
        parameterization, codes, weights, np.diag(intercept_block), likelihood.margins
    )
    ratios = information.compute_ratios(precision)
    is_dense = (ratios > 0) & _mask_largest(ratios, max_count)
    terms = [np.flatnonzero(mask) for mask in is_dense]
    offsets = np.cumsum([len(intercept_block), *map(len, terms)])
    spans, intercept = [slice(*pair) for pair in pairwise(offsets)], slice(offsets[0])
    matrix = np.empty((offsets[-1], offsets[-1]))
    matrix[intercept, intercept] = intercept_block
    directions = cell_information.contracted_directions

    def fill_rows(i: int) -> None:
        """Fill the entries of component `i` with the intercept and the components up to `i`."""
        products, class_count = cell_information.multiply_direction(i), directions.shape[1]
        by_level = sum_by_level(codes, products, len(logits))[:, :class_count]
        cross = (parameterization.transposed_basis @ by_level)[terms[i]] @ directions.T
        matrix[spans[i], intercept], matrix[intercept, spans[i]] = cross, cross.T
        for j, pair_weights in enumerate(directions[: i + 1] @ products[:, :class_count].T):
            gram = parameterization.compute_gram_matrix(codes, pair_weights, terms[j], terms[i])
            matrix[spans[j], spans[i]], matrix[spans[i], spans[j]] = gram, gram.T

    components = np.flatnonzero(is_dense.any(axis=1))[::-1].tolist()
    map_in_threads(fill_rows, components, rows_per_item=codes.size * len(components))
    indices = np.append(np.arange(offsets[0]), parameterization.coefficient_indices[is_dense])
    return replace(information, blocks=[Block(indices, matrix)])


def _mask_largest(values: np.ndarray, count: int) -> np.ndarray:
    mask = np.zeros(values.shape, bool)
    mask.flat[np.argsort(-values, axis=None, stable=True)[:count]] = True
    return mask


def _split_by_feature(terms: np.ndarray, features: np.ndarray) -> list[np.ndarray]:
    """Split `terms` between `features`, into groups of about half of _MAX_BLOCK_TERMS."""
    group_indices = np.searchsorted(features, features) // (_MAX_BLOCK_TERMS // 2)
    return np.split(terms, 1 + np.flatnonzero(np.diff(group_indices)))


@dataclass(frozen=True)
class Whitening:
    """The linear map R from noise to coefficients, with R Rᵀ ≈ H⁻¹: equation (whitening).

    It is the optimiser's preconditioner, the Laplace approximation and the sampler's coordinates.
    """

    scale: np.ndarray  # the SD of each coefficient that is in no block
    shear: np.ndarray  # the decrease of the intercept per unit of each coefficient
    direction_indices: np.ndarray  # the entry of the intercept that each coefficient shears
    blocks: list[Block]

    @property
    def dense_block(self) -> Block | None:
        """The block that includes the intercept, or None if no block does."""
        return self.blocks[0] if self.blocks and self.blocks[0].indices[0] == 0 else None

    def round_to_float32(self) -> Self:
        """Return a copy whose blocks are exact in float32, which halves a saved model's size."""
        blocks = [
            Block(indices, matrix.astype(np.float32).astype(float, "C"))
            for indices, matrix in self.blocks
        ]
        return replace(self, blocks=blocks)

    def transform_noise(self, noise: np.ndarray) -> np.ndarray:
        """Return R z for one vector z, or for each row z of `noise`."""
        deviations = self.scale * noise
        for indices, matrix in self.blocks:
            deviations[..., indices] = (
                noise[..., indices].astype(matrix.dtype, copy=False) @ matrix.T
            )
        if noise.ndim == 1:
            intercept_shift = np.bincount(self.direction_indices, self.shear * deviations)
        else:
            row_offsets = range(len(self.shear) + 1)
            shear_matrix = sparse.csr_array((self.shear, self.direction_indices, row_offsets))
            intercept_shift = deviations @ shear_matrix
        deviations[..., : intercept_shift.shape[-1]] -= intercept_shift
        return deviations

    def pull_back_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Return Rᵀ `gradient`, the gradient in the whitened coordinates."""
        sheared = gradient - self.shear * gradient[self.direction_indices]
        whitened = self.scale * sheared
        for indices, matrix in self.blocks:
            whitened[indices] = sheared[indices].astype(matrix.dtype, copy=False) @ matrix
        return whitened

    def apply_inverse_hessian(self, gradient: np.ndarray) -> np.ndarray:
        """Return R Rᵀ `gradient`, an approximate Newton step."""
        return self.transform_noise(self.pull_back_gradient(gradient))

    def compute_variances(self) -> np.ndarray:
        """Return the diagonal of R Rᵀ, excluding the shear's contribution to the intercept."""
        variances = self.scale**2
        for indices, matrix in self.blocks:
            variances[indices] = np.einsum("ij,ij->i", matrix, matrix)
        return variances


def build_whitening(information: CoefficientInformation, precision: np.ndarray) -> Whitening:
    """Factor the Hessian H, the sum of `information` and a prior's diagonal `precision`."""
    direction_indices = information.parameterization.direction_indices
    direction_count = information.parameterization.direction_count
    term_means = information.term_means
    damped_precision = precision + _RELATIVE_DAMPING * information.diagonal + _ABSOLUTE_DAMPING
    hessian_diagonal = information.diagonal + damped_precision
    # The intercept's prior applies at the mean of the terms, like a pseudo-observation there.
    intercept_precision = damped_precision[direction_indices]
    intercept_hessian = hessian_diagonal[direction_indices]
    intercept_cross = information.intercept_cross + intercept_precision * term_means
    shear = intercept_cross / intercept_hessian
    pseudo_observation = np.sqrt(intercept_precision) * term_means
    schur_update = intercept_cross / np.sqrt(intercept_hessian)

    def factor_block(block: Block) -> Block:
        indices, size = block.indices, len(block.indices)
        terms = indices[indices >= direction_count]
        is_conditioned = information.diagonal[terms] < _MAX_FLOAT32_RATIO * precision[terms]
        dtype = np.float32 if size > _MAX_FLOAT64_SIZE and is_conditioned.all() else np.float64
        hessian, added_diagonal = block.matrix.astype(dtype).T, damped_precision[indices]
        add_outer_products = linalg.get_blas_funcs("syrk", dtype=dtype)
        add_outer_products = partial(add_outer_products, beta=1, lower=True, overwrite_c=True)
        if indices[0] > 0:
            # Add the pseudo-observation, and eliminate the intercept (the Schur complement).
            hessian = add_outer_products(1, pseudo_observation[indices, None], c=hessian)
            hessian = add_outer_products(-1, schur_update[indices, None], c=hessian)
        else:
            mean_design = np.eye(size, direction_count)
            mean_design[range(size), direction_indices[indices]] += term_means[indices]
            mean_design *= np.sqrt(damped_precision[:direction_count])
            hessian = add_outer_products(1, mean_design, c=hessian)
            added_diagonal[:direction_count] = 0
            shear[indices] = 0
        hessian[np.diag_indices(size)] += added_diagonal
        return Block(indices, _compute_inverse_root(hessian))

    blocks = [*map(factor_block, information.blocks)]
    return Whitening(1 / np.sqrt(hessian_diagonal), shear, direction_indices, blocks)


def _compute_inverse_root(matrix: np.ndarray) -> np.ndarray:
    """Return R with R Rᵀ = `matrix`⁻¹, given the lower triangle of `matrix`."""
    try:
        factor = linalg.cholesky(matrix, lower=True, check_finite=False)
    except linalg.LinAlgError:  # numerically singular
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
        min_eigenvalue = _RELATIVE_DAMPING * eigenvalues[-1] + _ABSOLUTE_DAMPING
        return eigenvectors / np.sqrt(np.maximum(eigenvalues, min_eigenvalue))
    invert_triangle = linalg.get_lapack_funcs("trtri", [factor])
    return invert_triangle(factor, lower=True, overwrite_c=True)[0].T
