"""The posterior of the tables: a Laplace approximation with its corrections, or MCMC draws."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayes_cnb._runtime.threads import limit_blas_threads, map_in_threads, split_rows
from bayes_cnb.inference.covariance import LogitCovariance
from bayes_cnb.inference.density import LogPosterior
from bayes_cnb.inference.information import Block, Whitening
from bayes_cnb.inference.parameterization import Parameterization
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.subsampling import get_sampling_keys
from bayes_cnb.likelihood.tables import normalize_logits

_MAX_VARIATIONAL_EVENTS = 400  # with more, the posterior is close to normal
_MAX_VARIATIONAL_COEFFICIENTS = 300
_MAX_VARIATIONAL_CELLS = 5_000
_VARIATIONAL_ITERATIONS = 3
_ANTITHETIC_PAIRS_PER_COEFFICIENT = 1.5
_MIN_ANTITHETIC_PAIRS = 30
_SANDWICH_CELL_COUNT = 12_000

MAX_DRAW_COUNT = 1_000
_ENTRIES_PER_BATCH = 200_000  # table entries, when draws are converted to tables
_MIN_DRAW_COUNT = 100
_MAX_TOTAL_ENTRIES = 20_000_000  # over all draws, so a very large model gets fewer draws
_MAX_RHAT = 1.05  # for the maximum over many quantities, which exceeds 1.01 by chance
_MIN_ESS = 100


def apply_variational_correction(
    log_posterior: LogPosterior, mode: np.ndarray, whitening: Whitening
) -> tuple[np.ndarray, Whitening]:
    """Return the mean and whitening of a Gaussian variational fit: equation (variational).

    It takes Newton steps on the gradient and Hessian averaged over the current approximation.
    Beyond the size limits, `mode` and `whitening` are returned unchanged.
    """
    likelihood, block, size = log_posterior.likelihood, whitening.dense_block, len(mode)
    if (
        block is None
        or len(block.indices) != size
        or size > _MAX_VARIATIONAL_COEFFICIENTS
        or likelihood.baseline.curve.event_counts.sum() >= _MAX_VARIATIONAL_EVENTS
        or len(likelihood.cells) >= _MAX_VARIATIONAL_CELLS
    ):
        return mode, whitening

    def evaluate_gradients(points: np.ndarray) -> np.ndarray:
        return np.array([log_posterior.evaluate(point)[1] for point in points])

    rng, mean, factor = np.random.RandomState(0), mode, block.matrix
    pair_count = max(int(_ANTITHETIC_PAIRS_PER_COEFFICIENT * size), _MIN_ANTITHETIC_PAIRS)
    for _ in range(_VARIATIONAL_ITERATIONS):
        # Orthogonal columns make the sample covariance of the noise exactly the identity.
        noise = np.linalg.qr(rng.standard_normal((pair_count, size))).Q * np.sqrt(pair_count)
        deviations = noise @ factor.T
        forward_gradients = evaluate_gradients(mean + deviations) @ factor
        backward_gradients = evaluate_gradients(mean - deviations) @ factor
        mean_gradient = (forward_gradients + backward_gradients).mean(axis=0) / 2
        hessian = noise.T @ (backward_gradients - forward_gradients) / (2 * pair_count)
        eigenvalues, eigenvectors = np.linalg.eigh((hessian + hessian.T) / 2)
        eigenvalues = np.clip(eigenvalues, 0.5, None)
        mean = mean + factor @ eigenvectors @ (mean_gradient @ eigenvectors / eigenvalues)
        # The update is damped (the full exponent is −0.5): draws in a steep tail inflate `hessian`.
        factor = factor @ (eigenvectors * eigenvalues**-0.35) @ eigenvectors.T
    return mean, replace(whitening, blocks=[Block(block.indices, factor)])


def apply_sandwich_correction(
    log_posterior: LogPosterior, mode: np.ndarray, whitening: Whitening, has_sampling_weights: bool
) -> Whitening:
    """Return the whitening of the cluster-robust sandwich covariance: equation (sandwich).

    A cluster is one subject's spells. Coefficients outside the dense block are corrected only
    through the likelihood's `weight_scale`.
    """
    likelihood, block = log_posterior.likelihood, whitening.dense_block
    has_subjects = likelihood.cells.spells.person is not None
    if block is None or not (has_sampling_weights or has_subjects):
        return whitening
    indices, factor = block
    cell_indices, cluster_matrix = _sample_clusters(likelihood, has_sampling_weights)
    gradients = cluster_matrix @ _compute_cell_gradients(log_posterior, mode, cell_indices, indices)
    # In whitened coordinates, where the model-based information is the identity.
    outer_products = factor.T @ (gradients.T @ gradients).astype(float) @ factor
    prior_precision = (factor.T * log_posterior.prior.precision[indices]) @ factor
    empirical = likelihood.weight_scale**2 * outer_products + prior_precision
    # The estimator is biased downward with few clusters, so it may widen but never narrow.
    eigenvalues, eigenvectors = np.linalg.eigh(empirical)
    correction = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 1))) @ eigenvectors.T
    return replace(whitening, blocks=[Block(indices, factor @ correction)])


def _sample_clusters(
    likelihood: Likelihood, has_sampling_weights: bool
) -> tuple[np.ndarray, sparse.csr_array]:
    """Return the cell indices of a Poisson sample of clusters, and the matrix that sums them."""
    weights, subjects = likelihood.weight, likelihood.cells.spells.person
    subjects = np.zeros(len(weights), int) if subjects is None else subjects.view(np.int64)
    is_singleton = subjects == 0
    clusters = np.where(is_singleton, subjects.max() + np.cumsum(is_singleton), subjects) - 1
    multipliers = weights
    if not has_sampling_weights:  # a frequency weight with no subject counts independent rows
        multipliers = np.where(is_singleton, np.sqrt(weights), weights)
    cluster_sizes = np.bincount(clusters)
    inclusion_probabilities = cluster_sizes > 0
    if len(weights) > _SANDWICH_CELL_COUNT:
        squared_weights = np.bincount(clusters, multipliers**2)
        inclusion_probabilities = np.minimum(
            _SANDWICH_CELL_COUNT * squared_weights / (squared_weights @ cluster_sizes), 1
        )
    cluster_keys = np.bincount(clusters, get_sampling_keys(likelihood).cells) % 1
    is_included = cluster_keys < inclusion_probabilities
    cell_indices = np.flatnonzero(is_included[clusters])
    clusters = clusters[cell_indices]
    values = multipliers[cell_indices] / np.sqrt(inclusion_probabilities[clusters])
    coordinates = (np.cumsum(is_included)[clusters] - 1, np.arange(len(cell_indices)))
    return cell_indices, sparse.csr_array((values.astype(np.float32), coordinates))


def _compute_cell_gradients(
    log_posterior: LogPosterior,
    mode: np.ndarray,
    cell_indices: np.ndarray,
    coefficient_indices: np.ndarray,
) -> np.ndarray:
    """Return the unweighted log-likelihood gradients at `mode`, cells by coefficients."""
    parameterization = log_posterior.prior.parameterization
    direction_count = parameterization.direction_count
    likelihood = log_posterior.likelihood.select_cells(cell_indices)
    logits = parameterization.compute_logits(mode)
    residuals = likelihood.compute_residuals(logits, parameterization.directions)

    beta_indices = coefficient_indices[direction_count:] - direction_count
    terms = np.nonzero(parameterization.free_mask)[1][beta_indices]
    unique_terms, term_indices = np.unique(terms, return_inverse=True)
    design = parameterization.build_design_matrix(unique_terms, likelihood.cells.codes)
    direction_indices = parameterization.direction_indices[coefficient_indices]
    gradients = residuals.T.astype(np.float32)[:, direction_indices]
    gradients[:, direction_count:] *= design[term_indices].T
    return gradients


class ConvergenceDiagnostics(NamedTuple):
    """The maximum R-hat and minimum ESS of the log odds ratios, and the divergence count."""

    rhat: float
    ess: float
    divergences: int

    @property
    def converged(self) -> bool:
        return self.rhat <= _MAX_RHAT and self.ess >= _MIN_ESS and not self.divergences

    def __str__(self) -> str:
        statistics = (
            f"worst R-hat {self.rhat:.3f}, lowest ESS {self.ess:,.0f}, "
            f"{self.divergences:,} divergences"
        )
        if self.converged:
            return f"the chains mixed ({statistics})"
        remedy = "Use fewer edges and levels" if self.divergences else "Ask for more draws"
        return f"the chains did not mix ({statistics}), so do not trust the intervals. {remedy}"


def convert_to_tables(
    parameterization: Parameterization, coefficients: np.ndarray, bounds: np.ndarray, joint: bool
) -> np.ndarray:
    """Return the normalized tables of each row of `coefficients`."""
    tables = np.empty((len(coefficients), *parameterization.origin.shape))

    def convert_batch(batch: slice) -> None:
        logits = parameterization.compute_logits(coefficients[batch])
        tables[batch] = normalize_logits(logits, bounds, joint)

    with limit_blas_threads():
        map_in_threads(convert_batch, split_rows(len(tables), _ENTRIES_PER_BATCH // tables[0].size))
    return tables


@dataclass(frozen=True)
class LaplacePosterior:
    """The Laplace approximation, whose mean is the origin of `parameterization`."""

    parameterization: Parameterization
    whitening: Whitening
    joint: bool = False

    name = "Laplace"
    convergence = None

    def draw_deviations(self, seed: int) -> np.ndarray:
        """Return antithetic draws of the coefficients' deviations: the second half is negated.

        Adjacent antithetic pairs would make ArviZ count three effective draws for each draw.
        """
        entry_count = self.parameterization.origin.size
        draw_count = min(max(_MAX_TOTAL_ENTRIES // entry_count, _MIN_DRAW_COUNT), MAX_DRAW_COUNT)
        # RandomState's stream is frozen, so a saved model gives the same draws in any NumPy.
        shape = (draw_count // 2, self.parameterization.coefficient_count)
        deviations = self.whitening.transform_noise(
            np.random.RandomState(seed).standard_normal(shape)
        )
        return np.vstack([deviations, -deviations])

    def draw_tables(self, bounds: np.ndarray, seed: int) -> np.ndarray:
        """Return the tables of `draw_deviations`, as one chain."""
        return convert_to_tables(
            self.parameterization, self.draw_deviations(seed), bounds, self.joint
        )[None]

    def draw_logits(self, draw_count: int, rng: np.random.RandomState) -> np.ndarray:
        """Return independent draws of the logits."""
        noise = rng.standard_normal((draw_count, self.parameterization.coefficient_count))
        return self.parameterization.compute_logits(self.whitening.transform_noise(noise))

    def build_covariance(self, bounds: np.ndarray, margins: np.ndarray) -> LogitCovariance | None:
        """Return the covariance for the delta method, or None if there is no dense block."""
        if (block := self.whitening.dense_block) is None:
            return None
        variances = self.whitening.compute_variances()
        return LogitCovariance(self.parameterization, bounds, margins, block, variances)


@dataclass(frozen=True)
class SampledPosterior:
    """Draws of the tables from an MCMC sampler."""

    tables: np.ndarray  # chains by draws by rows by classes
    statistics: dict[str, np.ndarray]  # of the sampler, chains by draws
    convergence: ConvergenceDiagnostics
    name: str = "NUTS"

    def draw_tables(self, bounds: np.ndarray, seed: int) -> np.ndarray:
        """Return the stored draws."""
        return self.tables


type Posterior = LaplacePosterior | SampledPosterior
