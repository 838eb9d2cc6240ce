"""Fit normal coefficients and their variances by alternating updates."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol, Self

import numpy as np

from bayes_cnb.inference.density import NormalPrior
from bayes_cnb.inference.information import (
    CoefficientInformation,
    Whitening,
    build_whitening,
    compute_block_information,
)
from bayes_cnb.inference.optimize import (
    FLOAT64_NOISE,
    MAX_ITERATIONS,
    MAX_PRECONDITIONER_AGE,
    OptimizeResult,
    Preconditioner,
    maximize_lbfgs,
)
from bayes_cnb.inference.parameterization import Parameterization
from bayes_cnb.likelihood.baseline import BaselineHazard
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.subsampling import get_information_sample
from bayes_cnb.priors.smooth import hyperparameters
from bayes_cnb.priors.smooth.bases import FeatureBasis, ModelTerms, TermKind, build_directions
from bayes_cnb.priors.smooth.variance_components import (
    compute_default_variances,
    estimate_group_variances,
    estimate_roughness_variances,
)

_VARIANCE_DAMPING = 0.3  # prevents the variances of collinear features from oscillating
_INNER_TOLERANCE = 0.002  # the Newton decrement for each coefficient, before a variance update
_INNER_ITERATIONS = 10
_MAX_LOOKAHEAD_DECREMENT = 50  # with a larger Newton decrement, a full Newton step is unreliable
_FLOAT32_NOISE = 1e-8  # relative rounding error of the log density
# The orders that each kind of term has, if not all. Kinds with many terms have the lowest only, and
# at order 0 a linear term in a risk score would duplicate the other features.
_ORDER_RANGES = {
    TermKind.COSINE: (0, 4),
    TermKind.HIGH_CARDINALITY: (0, 3),
    TermKind.INTERACTION: (0, 3),
    TermKind.RISK_LINEAR: (1, np.inf),
}


class ModelLikelihood(Protocol):
    """A log-likelihood of the matrix that a parameterization gives."""

    @property
    def relative_noise(self) -> float:
        """The relative rounding error of the log-likelihood."""

    def evaluate(self, logits: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log-likelihood and its gradient."""

    def estimate_information(
        self, prior: NormalPrior, logits: np.ndarray
    ) -> CoefficientInformation:
        """Return the Fisher information about the coefficients of `prior`."""


@dataclass(frozen=True)
class TableLikelihood:
    """The log CCCL as a `ModelLikelihood`."""

    likelihood: Likelihood

    @property
    def relative_noise(self) -> float:
        return _FLOAT32_NOISE if self.likelihood.suits_float32 else FLOAT64_NOISE

    def evaluate(self, logits: np.ndarray) -> tuple[float, np.ndarray]:
        return self.likelihood.evaluate_conditional(logits, allow_float32=True)

    def estimate_information(
        self, prior: NormalPrior, logits: np.ndarray
    ) -> CoefficientInformation:
        sample = get_information_sample(self.likelihood)
        return compute_block_information(sample, prior.parameterization, logits, prior.precision)


@dataclass(frozen=True)
class PenalizedModel:
    """Terms with normal coefficients, and the current estimates of coefficients and variances."""

    offset: np.ndarray  # the prior mean of the logits; rows beyond it have 0
    directions: np.ndarray  # sorted by order, then by exit
    exit_count: int
    intercept_variances: np.ndarray
    state: OptimizeResult  # its point holds the coefficients
    terms: ModelTerms
    group_variances: np.ndarray  # components by groups
    fixed_group_count: int = 0  # the first groups keep their variances of order 0
    likelihood: ModelLikelihood | None = None  # the one that `state` was computed with

    @classmethod
    def from_intercept(cls, mean: np.ndarray, directions: np.ndarray, exit_count: int) -> Self:
        """Return the model without terms, at its prior mean."""
        orders = np.arange(len(directions)) // exit_count
        variances = (hyperparameters.INTERCEPT_SD / (1 + orders)) ** 2
        no_terms = ModelTerms({}), np.zeros((0, 0))
        return cls(
            mean[None], directions, exit_count, variances, OptimizeResult(0 * variances), *no_terms
        )

    @classmethod
    def from_baseline(cls, baseline: BaselineHazard, profiles: np.ndarray | None = None) -> Self:
        """Return the model of the class logits without terms, centred on the pooled trend."""
        directions = build_directions(baseline, profiles)
        mean = np.log(baseline.trend_class_probabilities)
        return cls.from_intercept(mean, directions, baseline.grid.exit_count)

    @property
    def coefficients(self) -> np.ndarray:
        return self.state.point

    @property
    def component_count(self) -> int:
        return len(self.group_variances)

    @property
    def orders(self) -> np.ndarray:
        """The order of each direction; higher orders oscillate faster."""
        return np.arange(len(self.directions)) // self.exit_count

    @property
    def beta(self) -> np.ndarray:
        """The coefficients of the terms, components by terms."""
        return self.parameterization.split_coefficients(self.coefficients)[1]

    @cached_property
    def parameterization(self) -> Parameterization:
        terms, groups = self.terms, self.terms.groups
        origin = np.zeros((terms.matrix.shape[0], self.offset.shape[1]))
        origin[: len(self.offset)] = self.offset
        orders, exit_indices = np.divmod(np.arange(self.component_count)[:, None], self.exit_count)
        order_ranges = np.array([_ORDER_RANGES.get(kind, (0, np.inf)) for kind in TermKind])
        first_orders, order_stops = order_ranges[groups.kinds].T
        has_order = (first_orders <= orders) & (orders < order_stops)
        affects_exit = (groups.exit_indices < 0) | (groups.exit_indices == exit_indices)
        free_mask = np.repeat(has_order & affects_exit, groups.sizes, axis=1)
        return Parameterization(origin, terms.matrix, self.directions, terms.bounds, free_mask)

    @cached_property
    def prior(self) -> NormalPrior:
        term_variances = np.repeat(self.group_variances, self.terms.groups.sizes, axis=1)
        variances = self.parameterization.join_coefficients(
            self.intercept_variances, term_variances
        )
        return NormalPrior(self.parameterization, 1 / variances)

    @cached_property
    def logits(self) -> np.ndarray:
        return self.parameterization.compute_logits(self.coefficients)

    def extend_terms(
        self, bases: dict[str, FeatureBasis], order_count: int, start: Self | None = None
    ) -> Self:
        """Return the model with the terms of `start` (by default itself), followed by `bases`.

        The existing terms keep their coefficients and variances.
        """
        start = start or self
        terms = ModelTerms(start.terms.bases | bases)
        orders = self.orders[: order_count * self.exit_count]
        variances = compute_default_variances(terms.groups, orders)
        beta = np.zeros((len(orders), terms.bounds[-1]))
        if start.group_variances.size:
            component_count, group_count = start.group_variances.shape
            variances[:component_count, :group_count] = start.group_variances
            beta[:component_count, : start.terms.bounds[-1]] = start.beta
        model = replace(self, terms=terms, group_variances=variances)
        intercept = self.coefficients[: len(self.directions)]
        coefficients = model.parameterization.join_coefficients(intercept, beta)
        return model._replace_estimates(state=OptimizeResult(coefficients))

    def fit_variances(
        self, likelihood: ModelLikelihood, round_count: int, is_cold_start: bool = False
    ) -> Self:
        """Alternate a few L-BFGS iterations with an empirical Bayes update, `round_count` times.

        The Fisher information is computed in the first round, and on a cold start in the second.
        """
        model = self
        for round_index in range(round_count):
            if round_index == 0 or (is_cold_start and round_index == 1):
                information = likelihood.estimate_information(model.prior, model.logits)
            model = model.run_round(likelihood, information, is_damped=round_index > 0)
        return model

    def run_round(
        self,
        likelihood: ModelLikelihood,
        information: CoefficientInformation,
        is_damped: bool = True,
    ) -> Self:
        """Return the model after a few L-BFGS iterations and one update of the variances."""
        whitening = build_whitening(information, self.prior.precision)
        tolerance = _INNER_TOLERANCE * len(self.coefficients)
        model = self.find_mode(likelihood, tolerance, whitening, _INNER_ITERATIONS)
        return model._update_variances(whitening, _VARIANCE_DAMPING if is_damped else 0)

    def find_mode(
        self,
        likelihood: ModelLikelihood,
        tolerance: float,
        whitening: Whitening | None = None,
        max_iterations: int = MAX_ITERATIONS,
    ) -> Self:
        """Return the model after L-BFGS on its coefficients, starting with `whitening`."""

        def build_preconditioner(point: np.ndarray, gradient: np.ndarray) -> Preconditioner:
            if whitening is not None and point is self.coefficients:  # at the start
                return whitening.apply_inverse_hessian
            logits = self.parameterization.compute_logits(point)
            information = likelihood.estimate_information(self.prior, logits)
            return build_whitening(information, self.prior.precision).apply_inverse_hessian

        is_resumed = self.likelihood is likelihood
        state = maximize_lbfgs(
            partial(self.prior.evaluate_posterior, likelihood.evaluate),
            self.state if is_resumed else OptimizeResult(self.coefficients),
            build_preconditioner,
            tolerance,
            max_iterations,
            likelihood.relative_noise,
            rescale=True,
            first_rebuild=MAX_PRECONDITIONER_AGE,
        )
        return self._replace_estimates(state=state, likelihood=likelihood)

    def _update_variances(self, whitening: Whitening, damping: float) -> Self:
        """Return the model with empirical Bayes variances, from one Newton step past `state`."""
        result = self.state
        assert result.gradient is not None
        mode, variances = result.point, self.group_variances
        newton_step = whitening.apply_inverse_hessian(result.gradient)
        if newton_step @ result.gradient / 2 < _MAX_LOOKAHEAD_DECREMENT:
            mode = mode + newton_step
        # Dividing each marginal posterior by its prior gives the coefficient's likelihood.
        posterior_precision = 1 / whitening.compute_variances()
        information = np.maximum(posterior_precision - self.prior.precision, 0)
        gradient = mode * posterior_precision
        if variances.size:
            _, beta_gradient = self.parameterization.split_coefficients(gradient)
            _, beta_information = self.parameterization.split_coefficients(information)
            estimates = estimate_group_variances(
                self.terms.groups,
                self.orders[: self.component_count],
                beta_gradient,
                beta_information,
            )
            fixed = np.s_[: self.exit_count, : self.fixed_group_count]
            estimates[fixed] = variances[fixed]
            variances = estimates * (variances / estimates) ** damping

        rough = np.flatnonzero(self.orders >= hyperparameters.DIFFUSE_ORDER_COUNT)
        octaves = np.log2(1 + self.orders[rough] / hyperparameters.DIFFUSE_ORDER_COUNT).astype(int)
        bands = octaves * self.exit_count + rough % self.exit_count
        intercept_variances = self.intercept_variances.copy()
        intercept_variances[rough] = estimate_roughness_variances(
            self.orders[rough], bands, gradient[rough], information[rough]
        )
        model = self._replace_estimates(
            group_variances=variances, intercept_variances=intercept_variances
        )
        state = result.add_penalty(model.prior.precision - self.prior.precision)
        return model._replace_estimates(state=state)

    def _replace_estimates(self, **changes: Any) -> Self:
        """Return a copy with `changes` that shares the cached parameterization."""
        model = replace(self, **changes)
        vars(model)["parameterization"] = self.parameterization
        return model
