"""The smooth prior: normal coefficients on smooth bases, with terms selected from the data."""

from dataclasses import dataclass, replace

import numpy as np

from bayes_cnb.features.design import Design
from bayes_cnb.features.levels import Resolution
from bayes_cnb.inference.density import LogPosterior, NormalPrior
from bayes_cnb.inference.information import (
    MAX_BLOCK_LEVELS,
    Whitening,
    build_whitening,
    compute_dense_information,
)
from bayes_cnb.inference.parameterization import canonicalize_tables
from bayes_cnb.inference.posterior import (
    LaplacePosterior,
    apply_sandwich_correction,
    apply_variational_correction,
)
from bayes_cnb.likelihood.baseline import BaselineHazard
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.grid import TimeGrid, compute_spanning_edges
from bayes_cnb.likelihood.subsampling import get_information_sample
from bayes_cnb.likelihood.tables import normalize_logits
from bayes_cnb.priors.base import CONVERGENCE_TOLERANCE, Estimate, FitResult
from bayes_cnb.priors.smooth import hyperparameters
from bayes_cnb.priors.smooth.bases import TermKind, compute_tail_quantiles
from bayes_cnb.priors.smooth.discrepancy import estimate_discrepancy_sd
from bayes_cnb.priors.smooth.penalized_model import PenalizedModel, TableLikelihood
from bayes_cnb.priors.smooth.term_selection import select_model
from bayes_cnb.spells.life_table import LifeTable, smooth_hazards
from bayes_cnb.spells.product_limit import MIN_SPELL_COUNT

_MIN_BINS, _MAX_BINS = 32, 96
_MIN_EDGES, _MAX_EDGES = 8, 31
_MAX_EXACT_COEFFICIENTS = 2_000
_MAX_DENSE_COEFFICIENTS = 1_200
_MAX_RELEASED_LEVELS = 6


@dataclass(frozen=True)
class SmoothPrior:
    """The default prior, whose variances and terms are estimated by empirical Bayes."""

    name = "smooth"
    title = "MAP, smooth prior"
    joint = False

    def choose_resolution(self, event_count: float) -> Resolution:
        """Return quantile bins that are finer in the tails, and more numerous with more events."""
        bin_count = min(max(round(4 * event_count ** (1 / 3)), _MIN_BINS), _MAX_BINS)
        quantiles = compute_tail_quantiles(bin_count)
        return Resolution(bin_count, quantiles, MIN_SPELL_COUNT, detects_codes=True)

    def build_baseline(
        self, life_table: LifeTable, edges: np.ndarray | None, exits: tuple[str, ...]
    ) -> BaselineHazard:
        """Return the smoothed baseline hazard, by default with edges that span the follow-up."""
        empirical_curve = life_table.build_curve(life_table.select_knots(edges, exact=False))
        if edges is None:
            scaled_event_count = empirical_curve.event_counts.sum() / (len(exits) or 1) ** 2
            edge_count = min(max(round(3 * scaled_event_count ** (1 / 3)), _MIN_EDGES), _MAX_EDGES)
            edges = compute_spanning_edges(life_table, empirical_curve, edge_count)
            edges = life_table.align_edges(edges, empirical_curve.times)
        curve, trend_hazards = smooth_hazards(life_table, empirical_curve, edges)
        grid = TimeGrid(edges, curve.times, life_table.follow_up, exits, life_table.truncation_time)
        return BaselineHazard(grid, curve, trend_hazards=trend_hazards)

    def fit(self, likelihood: Likelihood, design: Design, has_sampling_weights: bool) -> FitResult:
        """Select the terms and their variances, find the mode, and estimate the discrepancy."""
        design, likelihood, model, score_jacobians = select_model(likelihood, design)
        level_weights = _mask_rare_level_weights(likelihood, design)
        estimate = compute_estimate(likelihood, model, level_weights, has_sampling_weights)
        effects = model.parameterization.basis @ model.beta.T
        discrepancy_sd = estimate_discrepancy_sd(likelihood, design, estimate.laplace, effects)
        estimate = replace(estimate, discrepancy_sd=discrepancy_sd, score_jacobians=score_jacobians)
        return FitResult(design, likelihood, level_weights, estimate)

    def build_normal_prior(self, estimate: Estimate) -> NormalPrior:
        """Return the fitted prior, with an origin that maps `estimate.mode` to the Laplace mean."""
        parameterization = estimate.laplace.parameterization
        origin = parameterization.compute_logits(-estimate.mode)
        return NormalPrior(replace(parameterization, origin=origin), estimate.precision)

    def build_log_posterior(self, likelihood: Likelihood, estimate: Estimate) -> LogPosterior:
        """Return the posterior density of the coefficients, given the fitted variances."""
        return LogPosterior(likelihood, self.build_normal_prior(estimate))

    def refit_power_scaled(
        self, likelihood: Likelihood, estimate: Estimate, power: float
    ) -> np.ndarray:
        """Return the logits at the mode with the prior precision multiplied by `power`."""
        prior = replace(self.build_normal_prior(estimate), precision=power * estimate.precision)
        mode = LogPosterior(likelihood, prior).find_mode(estimate.mode, 1e-5).point
        return prior.parameterization.compute_logits(mode)

    def draw_tables(
        self, likelihood: Likelihood, estimate: Estimate, rng: np.random.Generator
    ) -> np.ndarray:
        """Return one draw of the tables from the fitted prior."""
        prior = self.build_normal_prior(estimate)
        coefficients = rng.standard_normal(len(prior.precision)) / np.sqrt(prior.precision)
        logits = prior.parameterization.compute_logits(coefficients)
        return normalize_logits(logits, likelihood.bounds)

    def compute_log_densities(
        self, likelihood: Likelihood, estimate: Estimate, tables: np.ndarray
    ) -> np.ndarray:
        """Return the log prior density of the intercept and of each table, for each draw."""
        prior = self.build_normal_prior(estimate)
        return -_compute_squared_distances(prior, likelihood.bounds, tables) / 2


def compute_estimate(
    likelihood: Likelihood,
    model: PenalizedModel,
    level_weights: np.ndarray,
    has_sampling_weights: bool,
) -> Estimate:
    """Return the mode and Laplace approximation, starting at `model`, with no discrepancy."""
    is_cheap = likelihood.is_small and len(model.coefficients) <= _MAX_EXACT_COEFFICIENTS
    tolerance = 1e-6 if is_cheap else CONVERGENCE_TOLERANCE
    objective = TableLikelihood(likelihood)
    parameterization, sample = model.parameterization, get_information_sample(likelihood)
    information = compute_dense_information(
        sample, parameterization, model.logits, model.prior.precision, _MAX_DENSE_COEFFICIENTS
    )
    model = model.run_round(objective, information)
    whitening = build_whitening(information, model.prior.precision)
    optimum = model.find_mode(objective, tolerance, whitening).state
    log_posterior = LogPosterior(likelihood, model.prior)
    release_factors = _compute_release_factors(model, whitening)
    logits = parameterization.compute_logits(optimum.point)
    tables = canonicalize_tables(logits, likelihood.bounds, level_weights / level_weights[0])
    log_prior = model.prior.compute_log_density(optimum.point)

    parameterization = replace(parameterization, origin=tables)
    mean, whitening = apply_variational_correction(log_posterior, optimum.point, whitening)
    if mean is not optimum.point:
        mean_logits = parameterization.compute_logits(mean - optimum.point)
        parameterization = replace(parameterization, origin=mean_logits)
    whitening = apply_sandwich_correction(log_posterior, mean, whitening, has_sampling_weights)
    return Estimate(
        tables=tables,
        log_likelihood=(optimum.value - log_prior) / likelihood.weight_scale,
        newton_decrement=optimum.newton_decrement,
        laplace=LaplacePosterior(parameterization, whitening.round_to_float32()),
        mode=mean,
        precision=model.prior.precision,
        discrepancy_sd=np.zeros(parameterization.direction_count),
        release_factors=release_factors,
    )


def _compute_release_factors(model: PenalizedModel, whitening: Whitening) -> np.ndarray:
    """Return equation (release) for the order-0 contrasts of features with few levels, else 1."""
    groups, precision = model.terms.groups, model.prior.precision
    has_few_levels = (groups.kinds == TermKind.CONTRAST) & (groups.sizes < _MAX_RELEASED_LEVELS)
    indices = model.parameterization.coefficient_indices[: model.exit_count]
    indices = indices[:, np.repeat(has_few_levels, groups.sizes)].ravel()
    information = np.maximum(1 / whitening.compute_variances() - precision, 0)
    released_precision = np.minimum(precision, hyperparameters.RELEASED_SD**-2)
    factors = np.ones(len(precision))
    factors[indices] = ((information + precision) / (information + released_precision))[indices]
    return factors


def _mask_rare_level_weights(likelihood: Likelihood, design: Design) -> np.ndarray:
    """Return the level weights, with those of each derived feature's rare levels made equal."""
    level_weights = likelihood.level_weights.copy()
    min_weight = MIN_SPELL_COUNT / likelihood.weight_scale / 2
    for _, rows in design.spans[len(design.features) :]:
        weights = level_weights[rows]
        is_rare = weights * likelihood.weight_scale < MIN_SPELL_COUNT
        if is_rare.any():
            weights[is_rare] = max(weights[is_rare].mean(), min_weight)
            weights *= level_weights[0] / weights.sum()
    return level_weights


def _compute_squared_distances(
    prior: NormalPrior, bounds: np.ndarray, tables: np.ndarray
) -> np.ndarray:
    """Return squared Mahalanobis distances of the intercept and each table: draws by 1 + features.

    Several coefficient vectors can give the same tables; the one of minimum norm is used.
    """
    parameterization = prior.parameterization
    directions, term_bounds = parameterization.directions, parameterization.term_bounds
    projection = np.linalg.pinv(directions - directions.mean(axis=1, keepdims=True))
    coordinates = (tables - parameterization.origin) @ projection  # draws by rows by directions
    intercept_sds, beta_sds = parameterization.split_coefficients(prior.precision**-0.5)
    intercept, distances = coordinates[:, 0].copy(), np.zeros((len(tables), len(bounds)))
    for feature in range(len(bounds) - 1):
        rows = slice(bounds[feature], bounds[feature + 1])
        terms = slice(term_bounds[feature], term_bounds[feature + 1])
        basis = parameterization.basis[rows][:, terms]
        # A table's mean is absorbed by the intercept, so only contrasts between levels count.
        table_means = coordinates[:, rows].mean(axis=1)
        intercept += table_means
        for component, sds in enumerate(beta_sds[:, terms]):
            if not sds.any():
                continue
            effects = coordinates[:, rows, component] - table_means[:, [component]]
            scaled_basis = basis * sds
            term_means = scaled_basis.mean(axis=0)
            if basis.nnz == len(sds) and basis.shape[0] > MAX_BLOCK_LEVELS:  # indicators
                has_term = np.diff(basis.indptr) > 0
                if not has_term.all():
                    effects = effects - effects[:, [has_term.argmin()]]
                z_scores = effects[:, has_term] / sds
            else:
                centered_basis = scaled_basis.toarray() - term_means
                z_scores = effects @ np.linalg.pinv(centered_basis, rcond=1e-9).T
            distances[:, feature + 1] += (z_scores**2).sum(axis=1)
            intercept[:, component] -= z_scores @ term_means
    distances[:, 0] = ((intercept / intercept_sds) ** 2).sum(axis=1)
    return distances
