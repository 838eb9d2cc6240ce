"""The immutable record of a fit, with its predictors. It holds no training row."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from scipy.special import softmax

from bayes_cnb._runtime.errors import format_list
from bayes_cnb.features.cells import Cells
from bayes_cnb.features.design import Design
from bayes_cnb.forecast.series import CalendarSeries
from bayes_cnb.inference.covariance import LogitCovariance
from bayes_cnb.inference.posterior import LaplacePosterior, Posterior
from bayes_cnb.io.columns import normalize_label
from bayes_cnb.likelihood.baseline import BaselineHazard, WeightTable
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.grid import TimeGrid
from bayes_cnb.likelihood.hazard_scale import compute_time_shapes, stack_time_shapes
from bayes_cnb.likelihood.prediction import Predictor
from bayes_cnb.priors.base import Estimate, Prior
from bayes_cnb.spells.contract import ONGOING_CODES, TableContract
from bayes_cnb.spells.rules import Rules
from bayes_cnb.spells.spells import Account

PERTURBATION = 0.05  # the step of a central difference, in posterior deviations
_NOISE_STREAM_COUNT = 1_024
_FINITE_DIFFERENCE = 1e-5


@dataclass(frozen=True)
class PosteriorPredictors:
    """Predictors and draws, each computed on first use and reproducible from `seed`."""

    baseline: BaselineHazard
    estimate: Estimate
    posterior: Posterior
    bounds: np.ndarray
    margins: np.ndarray
    seed: int

    @cached_property
    def point(self) -> Predictor:
        """The predictor at the point estimate."""
        return Predictor.from_logits(self.estimate.tables, self.baseline)

    @cached_property
    def laplace_mean(self) -> Predictor:
        """The predictor at the mean of the Laplace approximation and of the baseline hazard."""
        logits = self.estimate.laplace.parameterization.origin
        return Predictor.from_logits(logits, self.baseline, self.baseline.posterior_mean_weights)

    @cached_property
    def table_draws(self) -> np.ndarray:
        """Posterior draws of the stacked tables: chains by draws by levels by classes."""
        return self.posterior.draw_tables(self.bounds, self.seed)

    @property
    def pooled_table_draws(self) -> np.ndarray:
        """`table_draws` with the chains concatenated."""
        return self.table_draws.reshape(-1, *self.estimate.tables.shape)

    @property
    def uses_delta_method(self) -> bool:
        """Whether intervals come from `covariance`, and not from draws."""
        return isinstance(self.posterior, LaplacePosterior) and self.covariance is not None

    @cached_property
    def covariance(self) -> LogitCovariance | None:
        """The covariance of the Laplace approximation, if it has a dense block."""
        return self.estimate.laplace.build_covariance(self.bounds, self.margins)

    @cached_property
    def discrepancy_factor(self) -> np.ndarray:
        """A matrix F such that FFᵀ is the covariance of the discrepancy in a row's log hazards."""
        return stack_time_shapes(compute_time_shapes(self.baseline)) * self.estimate.discrepancy_sd

    @cached_property
    def row_noise(self) -> np.ndarray:
        """Antithetic standard normal draws for the rows' discrepancies, draws by streams."""
        draw_count = len(self.pooled_table_draws)
        shape = (draw_count - draw_count // 2, _NOISE_STREAM_COUNT)
        noise = np.random.RandomState(self.seed + 2).standard_normal(shape)
        return np.vstack([noise, -noise])[:draw_count]

    @cached_property
    def tail_ratio_jacobian(self) -> np.ndarray:
        """The derivative of the average person's log tail ratios, exits by directions."""
        parameterization = self.estimate.laplace.parameterization
        logits = self.margins @ parameterization.origin
        shifted = self._compute_tail_ratios(
            logits + _FINITE_DIFFERENCE * parameterization.directions
        )
        return np.log(shifted / self._compute_tail_ratios(logits)).T / _FINITE_DIFFERENCE

    @cached_property
    def group_draws(self) -> Predictor:
        """Posterior draws without the discrepancy, which averages out in a sum over many rows."""
        tables = self.pooled_table_draws
        weights = self.baseline.draw_weights(len(tables), np.random.RandomState(self.seed + 1))
        return self._build_predictor(tables, weights)

    @cached_property
    def perturbed_draws(self) -> Predictor:
        """The mean tables plus, and then minus, `PERTURBATION` times each draw's deviation.

        Both halves have the same draws of the baseline hazard, so their difference is linear.
        """
        tables = self.pooled_table_draws
        mean, pair_count = tables.mean(axis=0), len(tables) // 2
        deviations = PERTURBATION * (tables[:pair_count] - mean)
        weights = self.baseline.draw_weights(pair_count, np.random.RandomState(self.seed + 1))
        weights = weights.select_draws(np.tile(np.arange(pair_count), 2))
        return self._build_predictor(np.vstack([mean + deviations, mean - deviations]), weights)

    def _build_predictor(self, tables: np.ndarray, weights: WeightTable) -> Predictor:
        # The tail's pooled hazard is observed, so only a row's ratio to the average moves it.
        mean_ratios = self._compute_tail_ratios(self.margins @ self.estimate.tables)
        scales = mean_ratios / self._compute_tail_ratios(self.margins @ tables)
        weights = replace(
            weights,
            tail_hazards=weights.tail_hazards * scales[:, None],
            rates=weights.rates * scales,
        )
        return Predictor.from_logits(tables, self.baseline, weights)

    def _compute_tail_ratios(self, logits: np.ndarray) -> np.ndarray:
        return self.baseline.tail.compute_hazard_ratios(softmax(logits, axis=-1))


@dataclass(frozen=True)
class Fitted:
    """The estimate and posterior of a fit, with the design and rules that read a table for it."""

    prior: Prior
    design: Design
    baseline: BaselineHazard
    level_weights: np.ndarray  # the training weight of each row of the stacked tables
    weight_scale: float  # the effective number of independent spells per unit of weight
    estimate: Estimate
    posterior: Posterior
    seed: int
    rules: Rules | None
    contract: TableContract
    columns: list[str]  # of the training table; they name the columns of an array
    account: Account
    excluded_columns: dict[str, str]  # column -> reason
    fingerprint: float  # of the training rows
    unit: str | None  # of time
    weight_kind: str | None = None  # "frequency" or "sampling", if the rows had weights
    calendar: CalendarSeries | None = None  # only in a fit from dates

    @property
    def grid(self) -> TimeGrid:
        return self.baseline.grid

    @property
    def tables(self) -> np.ndarray:
        return self.estimate.tables

    @property
    def margins(self) -> np.ndarray:
        """The weighted fraction of the training rows at each level."""
        return self.level_weights / self.level_weights[0]

    @cached_property
    def predictors(self) -> PosteriorPredictors:
        return PosteriorPredictors(
            self.baseline,
            self.estimate,
            self.posterior,
            self.design.bounds,
            self.margins,
            self.seed,
        )

    def format_duration(self, time: float) -> str:
        """Return `time` followed by the unit, if the fit has one."""
        return f"{time:,.6g} {self.unit or ''}".rstrip()

    def is_training_data(self, cells: Cells) -> bool:
        """Return whether `cells` have the fingerprint of the training rows."""
        fingerprint = cells.compute_fingerprint(len(self.design.features))
        return math.isclose(fingerprint, self.fingerprint, rel_tol=1e-11)

    def build_likelihood(self, cells: Cells) -> Likelihood:
        """Return the likelihood of `cells` under this fit's baseline hazard and design."""
        return Likelihood(cells, self.baseline, self.design.bounds, self.weight_scale)

    def __getstate__(self) -> dict[str, object]:
        """Return the fields alone, so that a pickle omits the cached predictors."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


def describe_truncation(fitted: Fitted) -> str:
    """Return the clause that starts each message about left truncation."""
    truncation_time = fitted.format_duration(fitted.grid.truncation_time)
    return (
        f"the training data are left-truncated before {truncation_time}: too few spells were "
        "observed earlier"
    )


def list_censored_exits(rules: Rules, account: Account) -> list[str]:
    """Return the censor codes that occur in training, except those that mean "not ended"."""
    reasons = [reason for (_, reason), row_count in account.items() if row_count]
    codes = map(str, rules.censor_codes)
    exits = [code for code in codes if normalize_label(code) not in ONGOING_CODES]
    return [exit for exit in exits if any(reason.endswith(f" is {exit}") for reason in reasons)]


def format_censoring_note(fitted: Fitted) -> str:
    """Return a sentence that names the exits treated as censoring, or "" if there are none."""
    exits = list_censored_exits(fitted.rules, fitted.account) if fitted.rules else []
    if not exits:
        return ""
    return f"The exits {format_list(exits)} count as censoring: this is as if they did not exist."
