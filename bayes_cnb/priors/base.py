"""The interface of a prior, and the records that its fit returns."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from bayes_cnb.features.design import Design
from bayes_cnb.features.levels import Resolution
from bayes_cnb.inference.density import LogPosterior
from bayes_cnb.inference.posterior import LaplacePosterior
from bayes_cnb.likelihood.baseline import BaselineHazard
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.spells.life_table import LifeTable

# At this Newton decrement, every estimate is within 0.05 standard errors of the optimum.
CONVERGENCE_TOLERANCE = 1e-3


class ScoreJacobian(NamedTuple):
    """The derivative of the class logits in one exit's risk score."""

    exit_index: int
    derivatives: np.ndarray  # bins by classes


@dataclass(frozen=True)
class Estimate:
    """The point estimate of the tables, and the Laplace approximation of their posterior."""

    tables: np.ndarray
    log_likelihood: float  # the log CCCL, for either objective
    newton_decrement: float  # the predicted increase of one more Newton step
    laplace: LaplacePosterior
    mode: np.ndarray  # the mean of `laplace`, as coefficients of the prior
    precision: np.ndarray  # of the prior, for each coefficient
    discrepancy_sd: np.ndarray  # of a row's log hazard along each direction: equation (discrepancy)
    # For each coefficient, the factor by which `effects` undoes its shrinkage: equation (release).
    release_factors: np.ndarray
    score_jacobians: tuple[ScoreJacobian, ...] = ()  # of the first risk scores

    @property
    def converged(self) -> bool:
        return bool(self.newton_decrement <= CONVERGENCE_TOLERANCE)


@dataclass(frozen=True)
class FitResult:
    """The design with any derived features, the likelihood on that design, and the estimate."""

    design: Design
    likelihood: Likelihood
    level_weights: np.ndarray  # safe to publish: rare levels of derived features are masked
    estimate: Estimate
    prior: Prior | None = None  # the updated prior, if the fit changed it


class Prior(Protocol):
    """A prior on the tables, with its default discretisation and its fitting algorithm."""

    @property
    def name(self) -> str:
        """The identifier of the prior in a saved model."""

    @property
    def title(self) -> str:
        """The name of the estimator in a summary."""

    @property
    def joint(self) -> bool:
        """Whether the objective is the joint likelihood."""

    def choose_resolution(self, event_count: float) -> Resolution:
        """Return the binning of numeric columns that suits `event_count` events."""

    def build_baseline(
        self, life_table: LifeTable, edges: np.ndarray | None, exits: tuple[str, ...]
    ) -> BaselineHazard:
        """Return the baseline hazard on `edges`, or on default edges if `edges` is None."""

    def fit(self, likelihood: Likelihood, design: Design, has_sampling_weights: bool) -> FitResult:
        """Return the posterior mode and its Laplace approximation."""

    def build_log_posterior(self, likelihood: Likelihood, estimate: Estimate) -> LogPosterior:
        """Return the density that NUTS samples. Its mode is at or near `estimate.mode`."""

    def refit_power_scaled(
        self, likelihood: Likelihood, estimate: Estimate, power: float
    ) -> np.ndarray:
        """Return the logits at the mode when the prior density is raised to `power`."""

    def draw_tables(
        self, likelihood: Likelihood, estimate: Estimate, rng: np.random.Generator
    ) -> np.ndarray:
        """Return one draw of the tables from the prior."""

    def compute_log_densities(
        self, likelihood: Likelihood, estimate: Estimate, tables: np.ndarray
    ) -> np.ndarray:
        """Return the log prior density of the class prior and of each table, for each draw."""
