"""Dirichlet priors on the class prior and on each row of each table; α = 1 is the flat prior."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_cnb._runtime.errors import FitWarning, InputError, format_list, warn
from bayes_cnb.features.design import Design
from bayes_cnb.features.levels import Resolution, make_quantile_resolution
from bayes_cnb.inference.density import LogPosterior
from bayes_cnb.inference.parameterization import canonicalize_tables
from bayes_cnb.inference.posterior import LaplacePosterior, apply_sandwich_correction
from bayes_cnb.io.columns import format_label, normalize_label
from bayes_cnb.likelihood.baseline import BaselineHazard
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.grid import TimeGrid, compute_quantile_edges
from bayes_cnb.likelihood.tables import normalize_logits
from bayes_cnb.priors.base import Estimate, FitResult
from bayes_cnb.priors.dirichlet_mode import DirichletDensity, find_dirichlet_mode
from bayes_cnb.spells.life_table import LifeTable

CLASS_PRIOR = "class_prior"
_MAX_CONCENTRATION = 1e12
_LABELED_TYPES = (Mapping, pd.Series, pd.DataFrame)

type ValuesByLevel = Mapping[str, ArrayLike] | pd.Series | pd.DataFrame
type Concentration = float | Mapping[str, ArrayLike | ValuesByLevel]

_PSEUDO_ROW_COUNT = 30  # in each class, under the default concentration
_MAX_BINS = 16
_MAX_INTERVALS = 16


def stack_concentration(
    concentration: Concentration, design: Design, defaults: np.ndarray
) -> np.ndarray:
    """Return the Dirichlet parameters, stacked like the tables, with `defaults` where unset."""
    alphas = defaults.copy()
    if not isinstance(concentration, Mapping):
        if np.ndim(concentration):
            raise InputError(
                "`concentration` must be a number from 1 up, or a dict with values for each "
                f"feature: found {concentration!r}."
            )
        _assign_values(alphas, concentration, "`concentration`")
        return alphas
    for name, values in concentration.items():
        table_index = _find_label(name, [*design.names, CLASS_PRIOR], "`concentration`")
        parameter = f"`concentration` of {name!r}"
        if table_index == len(design.features):
            _assign_values(alphas[0], values, parameter)
            continue
        feature, rows = design.spans[table_index]
        if isinstance(values, _LABELED_TYPES):
            for level, level_values in values.items():
                level_index = _find_label(level, feature.levels, parameter)
                _assign_values(alphas[rows][level_index], level_values, parameter)
        else:
            _assign_values(alphas[rows].T, values, parameter)
    return alphas


def serialize_concentration(concentration: Concentration | None) -> object:
    """Return `concentration` as JSON-compatible dicts, lists and numbers."""
    if not isinstance(concentration, Mapping):
        return concentration
    tables: dict[str, object] = {}
    for name, values in concentration.items():
        if isinstance(values, _LABELED_TYPES) and name != CLASS_PRIOR:
            tables[format_label(name)] = {
                format_label(level): np.asarray(level_values).tolist()
                for level, level_values in values.items()
            }
        else:
            tables[format_label(name)] = np.asarray(values).tolist()
    return tables


def _find_label(label: object, labels: list[str], parameter: str) -> int:
    """Return the index of `label` in `labels`, or raise an InputError that names `parameter`."""
    keys = [normalize_label(candidate) for candidate in labels]
    key = normalize_label(format_label(label))
    if key not in keys:
        raise InputError(f"{parameter} can name {format_list(labels, 30)}: found {label!r}.")
    return keys.index(key)


def _assign_values(target: np.ndarray, values: object, parameter: str) -> None:
    """Broadcast `values` into `target`, or raise an InputError that names `parameter`."""
    numbers = np.asarray(values)
    is_numeric = numbers.dtype.kind in "iuf"
    if not is_numeric or not ((numbers >= 1) & (numbers < _MAX_CONCENTRATION)).all():
        raise InputError(
            f"{parameter} must be a number from 1 up: found {values!r}. "
            "Below 1 the posterior has no mode."
        )
    try:
        target[...] = numbers
    except ValueError:
        axes = "classes by levels" if target.ndim == 2 else "one for each class"
        raise InputError(
            f"{parameter} must be one number or have the shape {target.shape}, {axes}: found "
            f"{numbers.shape}. A fitted model's tables_ list the classes and levels."
        ) from None


@dataclass(frozen=True)
class DirichletPrior:
    """Classical naive Bayes on the user's columns, with no pooling between levels or classes."""

    joint: bool = False
    concentration: Concentration | None = None  # None is proportional to the margins
    resolved_alphas: list[list[float]] | None = None  # replaces a concentration given by table

    name = "dirichlet"

    @property
    def title(self) -> str:
        return f"{'joint estimate' if self.joint else 'MAP'}, {self.name} prior"

    def choose_resolution(self, event_count: float) -> Resolution:
        """Return equal-frequency bins, whose number grows as the cube root of `event_count`."""
        return make_quantile_resolution(min(max(round(event_count ** (1 / 3) / 2), 2), _MAX_BINS))

    def build_baseline(
        self, life_table: LifeTable, edges: np.ndarray | None, exits: tuple[str, ...]
    ) -> BaselineHazard:
        """Return the unsmoothed baseline hazard, by default with edges at event quantiles."""
        curve = life_table.build_curve(life_table.select_knots(edges, exact=True))
        if edges is None:
            events_per_exit = curve.event_counts.sum() / (len(exits) or 1)
            interval_count = min(max(round(0.8 * events_per_exit ** (1 / 3)), 3), _MAX_INTERVALS)
            edges = compute_quantile_edges(curve, interval_count)
            edges = life_table.align_edges(edges, curve.times)
        follow_up = float(life_table.times[-1])
        grid = TimeGrid(edges, curve.times, follow_up, exits, life_table.truncation_time)
        return BaselineHazard(grid, curve)

    def compute_alphas(self, likelihood: Likelihood) -> np.ndarray:
        """Return the Dirichlet parameters, stacked like the tables: equation (dirichlet)."""
        if self.resolved_alphas is not None:
            return np.array(self.resolved_alphas)
        margins, class_count = likelihood.margins, likelihood.grid.class_count
        if isinstance(self.concentration, Real):
            return np.full((len(margins), class_count), float(self.concentration))
        alphas = 1 + np.outer(_PSEUDO_ROW_COUNT * margins, np.ones(class_count))
        alphas[0] = 1 + likelihood.baseline.class_probabilities
        return alphas

    def resolve_concentration(self, likelihood: Likelihood, design: Design) -> Self:
        """Return the prior with its concentration validated and aligned with `design`."""
        if self.concentration is None or self.resolved_alphas is not None:
            return self
        alphas = stack_concentration(self.concentration, design, self.compute_alphas(likelihood))
        if isinstance(self.concentration, Real):
            return self
        return replace(self, concentration=None, resolved_alphas=alphas.tolist())

    def fit(self, likelihood: Likelihood, design: Design, has_sampling_weights: bool) -> FitResult:
        """Return the mode on the simplex, and the Laplace approximation in the logits."""
        prior = self.resolve_concentration(likelihood, design)
        alphas, bounds = prior.compute_alphas(likelihood), likelihood.bounds
        tolerance = 1e-12 if likelihood.is_small else 1e-4
        optimum = find_dirichlet_mode(likelihood, alphas - 1, self.joint, tolerance)
        tables = optimum.point
        if (alphas == 1).all():
            if not self.joint:
                tables = canonicalize_tables(tables, bounds, likelihood.margins)
            _warn_if_on_boundary(likelihood, design, tables)

        # The Jacobian makes the pseudo-counts α, so this mode is finite even if the MCCCLE is not.
        density = DirichletDensity.from_pseudo_counts(likelihood, alphas, self.joint)
        log_posterior = LogPosterior(likelihood, density, self.joint)
        class_counts = likelihood.weight_scale * likelihood.level_weights[0] * np.exp(tables[0])
        counts = np.vstack([class_counts, class_counts * np.exp(tables[1:])]) + alphas
        start = density.compute_coefficients(normalize_logits(np.log(counts), bounds, joint=True))
        mode = log_posterior.find_mode(start, 1e-3 if likelihood.is_small else 0.05).point
        whitening = log_posterior.compute_whitening(mode)
        whitening = apply_sandwich_correction(log_posterior, mode, whitening, has_sampling_weights)
        mean = normalize_logits(density.parameterization.compute_logits(mode), bounds, self.joint)
        parameterization = replace(density.parameterization, origin=mean)
        estimate = Estimate(
            tables=tables,
            log_likelihood=likelihood.evaluate_conditional(tables)[0] / likelihood.weight_scale,
            newton_decrement=optimum.newton_decrement,
            laplace=LaplacePosterior(parameterization, whitening.round_to_float32(), self.joint),
            mode=mode,
            precision=density.precision,
            discrepancy_sd=np.zeros(parameterization.direction_count),
            release_factors=np.ones(parameterization.coefficient_count),
        )
        return FitResult(design, likelihood, likelihood.level_weights, estimate, prior)

    def build_log_posterior(self, likelihood: Likelihood, estimate: Estimate) -> LogPosterior:
        """Return the posterior density of the logits, including the Jacobian."""
        alphas = self.compute_alphas(likelihood)
        density = DirichletDensity.from_pseudo_counts(likelihood, alphas, self.joint)
        return LogPosterior(likelihood, density, self.joint)

    def refit_power_scaled(
        self, likelihood: Likelihood, estimate: Estimate, power: float
    ) -> np.ndarray:
        """Return the tables at the mode with the pseudo-counts multiplied by `power`."""
        pseudo_counts = self.compute_alphas(likelihood) - 1
        if not pseudo_counts.any():
            return estimate.tables
        return find_dirichlet_mode(likelihood, power * pseudo_counts, self.joint, 1e-5).point

    def draw_tables(
        self, likelihood: Likelihood, estimate: Estimate, rng: np.random.Generator
    ) -> np.ndarray:
        """Return one draw of the tables from the prior, as normalised gamma variates."""
        variates = rng.gamma(self.compute_alphas(likelihood))
        return normalize_logits(np.log(variates), likelihood.bounds, joint=True)

    def compute_log_densities(
        self, likelihood: Likelihood, estimate: Estimate, tables: np.ndarray
    ) -> np.ndarray:
        """Return Σ (α − 1) · log θ over the class prior and over each table, for each draw."""
        row_sums = np.einsum("drk,rk->dr", tables, self.compute_alphas(likelihood) - 1)
        return np.add.reduceat(row_sums, np.append(0, likelihood.bounds[:-1]), axis=1)


@dataclass(frozen=True)
class FlatPrior(DirichletPrior):
    """The uniform prior, whose conditional estimate is the MCCCLE of Wijayatunga and de Luna."""

    concentration: Concentration | None = 1.0

    name = "flat"

    @property
    def title(self) -> str:
        return super().title if self.joint else "MCCCLE (flat prior)"


def _warn_if_on_boundary(likelihood: Likelihood, design: Design, tables: np.ndarray) -> None:
    """Warn of the levels that have probability 0 in a class that other levels populate."""
    _, counts = likelihood.compute_expected_counts(tables)
    counts = counts / likelihood.weight_scale / likelihood.weight.min()
    is_zero = (counts < 0.01) | (tables < np.log(1e-7 * likelihood.margins[:, None] + 1e-300))
    is_populated = counts[0] > 0.5
    is_on_boundary = (is_zero[1:] & is_populated).any(axis=1)
    if is_on_boundary.any():
        names = np.array([f"{name} = {level}" for name, level in design.levels])[is_on_boundary]
        warn(
            "the estimate is on the boundary: some class has probability 0 for "
            f"{format_list(names)}. Use the smooth prior, or fewer edges, if that is implausible.",
            FitWarning,
        )
