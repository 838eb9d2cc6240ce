"""The log posterior density of the coefficients, for the optimiser and the sampler."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bayes_cnb.inference.information import (
    MAX_DENSE_COMPONENTS,
    Whitening,
    build_whitening,
    compute_block_information,
    compute_dense_information,
)
from bayes_cnb.inference.optimize import Objective, OptimizeResult, Preconditioner, maximize_lbfgs
from bayes_cnb.inference.parameterization import Parameterization
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.subsampling import get_information_sample


class LogPrior(Protocol):
    """A prior density over the coefficients of a parameterization."""

    @property
    def parameterization(self) -> Parameterization: ...

    @property
    def precision(self) -> np.ndarray:
        """The diagonal of the negative Hessian of the log density."""

    def evaluate_posterior(
        self, evaluate_likelihood: Objective, coefficients: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Return the log posterior up to a constant, and its gradient in the coefficients.

        `evaluate_likelihood` takes the logits.
        """


@dataclass(frozen=True)
class NormalPrior:
    """Independent normal coefficients with mean 0: equation (smooth)."""

    parameterization: Parameterization
    precision: np.ndarray

    def compute_log_density(self, coefficients: np.ndarray) -> float:
        """Return the log density up to a constant."""
        return -float(self.precision @ coefficients**2) / 2

    def evaluate_posterior(
        self, evaluate_likelihood: Objective, coefficients: np.ndarray
    ) -> tuple[float, np.ndarray]:
        value, gradient = evaluate_likelihood(self.parameterization.compute_logits(coefficients))
        gradient = (
            self.parameterization.pull_back_gradient(gradient) - self.precision * coefficients
        )
        return value + self.compute_log_density(coefficients), gradient


@dataclass(frozen=True)
class LogPosterior:
    """The sum of a log prior and the conditional or joint log-likelihood."""

    likelihood: Likelihood
    prior: LogPrior
    joint: bool = False

    def evaluate(self, coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log density up to a constant, and its gradient in the coefficients."""
        likelihood = self.likelihood
        evaluate = likelihood.evaluate_joint if self.joint else likelihood.evaluate_conditional
        return self.prior.evaluate_posterior(evaluate, coefficients)

    def compute_whitening(self, coefficients: np.ndarray) -> Whitening:
        """Return the whitening at `coefficients`, dense unless there are too many components."""
        parameterization, precision = self.prior.parameterization, self.prior.precision
        subsample = get_information_sample(self.likelihood)
        logits = parameterization.compute_logits(coefficients)
        inputs = subsample, parameterization, logits, precision
        if self.joint or parameterization.component_count > MAX_DENSE_COMPONENTS:
            return build_whitening(compute_block_information(*inputs, self.joint), precision)
        return build_whitening(compute_dense_information(*inputs), precision)

    def find_mode(self, start: np.ndarray, tolerance: float) -> OptimizeResult:
        """Maximise the density from `start` until the Newton decrement is at most `tolerance`."""

        def build_preconditioner(point: np.ndarray, gradient: np.ndarray) -> Preconditioner:
            # The information vanishes in an exponential tail; |gradient| keeps steps near 1 there.
            precision = self.prior.precision + np.abs(gradient)
            parameterization = self.prior.parameterization
            subsample = get_information_sample(self.likelihood)
            logits = parameterization.compute_logits(point)
            information = compute_block_information(
                subsample, parameterization, logits, self.prior.precision, self.joint
            )
            return build_whitening(information, precision).apply_inverse_hessian

        return maximize_lbfgs(self.evaluate, OptimizeResult(start), build_preconditioner, tolerance)
