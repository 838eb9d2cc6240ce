"""Build the likelihood from a table and its outcome, and fit a prior to it.

The `fit` command imports this module and not the estimator, so it must not import scikit-learn.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from bayes_cnb._runtime.errors import (
    MAX_PARAMETERS,
    FitWarning,
    InputError,
    InputWarning,
    check_limit,
    warn,
)
from bayes_cnb._runtime.threads import limit_blas_threads
from bayes_cnb.features.cells import merge_cells
from bayes_cnb.features.column_statistics import FeatureSelection
from bayes_cnb.features.leaks import find_leaks
from bayes_cnb.features.preparation import TrainingData, prepare_training_data
from bayes_cnb.forecast.column_types import declare_training_columns
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.series import build_training_series
from bayes_cnb.inference.posterior import Posterior
from bayes_cnb.io.frames import Table, to_frame
from bayes_cnb.likelihood.breslow import estimate_tail_ratios
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.grid import validate_edges
from bayes_cnb.likelihood.prediction import Predictor
from bayes_cnb.likelihood.subsampling import get_subsample
from bayes_cnb.priors.base import Prior
from bayes_cnb.priors.dirichlet import DirichletPrior, FlatPrior
from bayes_cnb.priors.factory import PRIORS, create_prior
from bayes_cnb.priors.power_prior import HistoricalModel, PowerPrior
from bayes_cnb.priors.smooth.prior import SmoothPrior
from bayes_cnb.spells.life_table import LifeTable
from bayes_cnb.spells.rules import Column, Dates, OutcomeColumns, OutcomeReader
from bayes_cnb.spells.time_units import convert_to_unit

if TYPE_CHECKING:
    import pymc as pm

_SEED_COUNT = 2**31

type Settings = Mapping[str, Any]  # the estimator's parameters, by name
# The likelihood is that of the input columns, before the prior adds derived features.
type _Problem = tuple[Prior, TrainingData, Likelihood]


class OutcomeArguments(TypedDict, total=False):
    """The outcome keywords of `fit`, each an array with one value per row or a column name."""

    duration: Column
    duration_upper: Column
    event: Column
    exit: Column
    entry: Column
    sample_weight: Column


def fit_model(table: Table, reader: OutcomeReader, settings: Settings) -> Fitted:
    """Find the posterior mode and, if `draws` > 0, sample the posterior with NUTS."""
    draw_count = _validate_count("draws", settings["draws"], minimum=0)
    chain_count = _validate_count("chains", settings["chains"], minimum=1)
    with limit_blas_threads():
        problem = _prepare_problem(table, reader, settings)
        seed = _draw_seed(settings["random_state"], draw_count)
        return _fit_problem(problem, draw_count, chain_count, seed)


def _fit_problem(problem: _Problem, draw_count: int, chain_count: int, seed: int) -> Fitted:
    prior, data, likelihood = problem
    result = prior.fit(likelihood, data.design, data.has_sampling_weights)
    prior, likelihood, estimate = result.prior or prior, result.likelihood, result.estimate
    if not estimate.converged:
        alternative = "" if isinstance(prior, SmoothPrior) else ", or the smooth prior"
        warn(
            f"the optimiser stopped about {estimate.newton_decrement:.2g} below the maximum log "
            f"density. Use fewer `edges` and levels{alternative}.",
            FitWarning,
        )

    posterior: Posterior = estimate.laplace
    if draw_count:
        from bayes_cnb.inference.nuts import sample_posterior  # nutpie takes seconds to import

        log_posterior = prior.build_log_posterior(likelihood, estimate)
        posterior = sample_posterior(log_posterior, estimate.mode, draw_count, chain_count, seed)
        if not posterior.convergence.converged:
            warn(f"{posterior.convergence}.", FitWarning)

    baseline = estimate_tail_ratios(likelihood, estimate.tables)
    grid = replace(baseline.grid, resolution=data.rules.resolution if data.rules else 0.0)
    calendar = None
    if isinstance(data.rules, Dates):
        predictor = Predictor.from_logits(estimate.tables, baseline)
        calendar = build_training_series(
            data.history, data.rules, result.design, predictor, data.has_sampling_weights
        )
    return Fitted(
        prior=prior,
        design=result.design,
        baseline=replace(baseline, grid=grid, trend_hazards=None),
        level_weights=result.level_weights,
        weight_scale=data.weight_scale,
        estimate=estimate,
        posterior=posterior,
        seed=seed,
        rules=data.rules,
        contract=data.contract,
        unit=data.unit,
        columns=data.columns,
        account=data.account,
        excluded_columns=data.excluded_columns,
        fingerprint=likelihood.cells.compute_fingerprint(len(data.design.features)),
        weight_kind=data.weight_kind,
        calendar=calendar,
    )


def build_pymc_model(table: Table, reader: OutcomeReader, settings: Settings) -> pm.Model:
    """Return the PyMC model of the spells. A smooth prior is first estimated by a fit."""
    from bayes_cnb.pymc.model import build_model

    with limit_blas_threads():
        prior, data, likelihood = _prepare_problem(table, reader, settings)
        if isinstance(prior, DirichletPrior):
            prior = prior.resolve_concentration(likelihood, data.design)
            return build_model(prior, likelihood, data.design)
        result = prior.fit(likelihood, data.design, data.has_sampling_weights)
        return build_model(prior, result.likelihood, result.design, result.estimate)


def rebuild_pymc_model(
    fitted: Fitted, table: Table, y: object, outcome: OutcomeColumns
) -> pm.Model | None:
    """Return the PyMC model of `fitted` if `table` is its training data, and otherwise None."""
    from bayes_cnb.forecast.observed import read_observed
    from bayes_cnb.pymc.model import build_model

    try:
        with warnings.catch_warnings(action="ignore"):
            cells = read_observed(fitted, table, y, allow_intervals=True, **outcome._asdict()).cells
    except InputError:
        return None
    if not fitted.is_training_data(cells):
        return None
    likelihood = fitted.build_likelihood(merge_cells(cells))
    return build_model(fitted.prior, likelihood, fitted.design, fitted.estimate)


def _validate_count(name: str, value: object, minimum: int) -> int:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"`{name}` must be an integer of at least {minimum}; got {value!r}.")
    return int(value)


def _draw_seed(random_state: Any, draw_count: int) -> int:
    """Return the seed of the draws; by default 0 for a Laplace fit, so its intervals repeat."""
    if random_state is None:
        return int(np.random.randint(_SEED_COUNT)) if draw_count else 0
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(_SEED_COUNT))
    if not hasattr(random_state, "randint"):
        random_state = np.random.RandomState(_validate_count("random_state", random_state, 0))
    return int(random_state.randint(_SEED_COUNT))


def _prepare_problem(table: Table, reader: OutcomeReader, settings: Settings) -> _Problem:
    prior_setting = _resolve_historical_model(settings["prior"])
    prior = create_prior(
        prior_setting, settings["prior_weight"], settings["concentration"], settings["objective"]
    )
    selection = FeatureSelection.from_settings(
        table, settings["features"], settings["categorical"], settings["include"]
    )
    return _build_problem(table, reader, selection, prior, settings["edges"])


def _resolve_historical_model(prior: object) -> object:
    """Return a `HistoricalModel` for a fitted estimator or its path, and otherwise `prior`."""
    fitted = getattr(prior, "fitted_", None)
    if isinstance(prior, str | Path) and prior not in PRIORS:
        from bayes_cnb.estimator.storage import read_model

        if Path(prior).suffix or Path(prior).is_file():
            fitted, _ = read_model(prior)
    if isinstance(fitted, Fitted):
        return HistoricalModel(
            fitted.design, fitted.baseline, fitted.tables, fitted.margins, fitted.unit
        )
    if hasattr(prior, "get_params"):  # a scikit-learn estimator
        raise InputError(
            "a model given as `prior` must be a fitted CensoredNaiveBayes. Fit it first; in a "
            "parameter grid, wrap it in sklearn.frozen.FrozenEstimator."
        )
    return prior


def _build_problem(
    table: Table,
    reader: OutcomeReader,
    selection: FeatureSelection,
    prior: Prior,
    edges: ArrayLike | None,
) -> _Problem:
    """Select the features, their bins and the edges, and merge equal rows into cells."""
    table, selection = declare_training_columns(table, reader.rules, selection)
    if reader.rules is None:  # it is read again if a column leaks
        table = to_frame(table)
    if isinstance(prior, PowerPrior):
        selection = replace(selection, historical_features=prior.historical_model.design.features)
    data = prepare_training_data(table, reader, selection, prior.choose_resolution)
    if isinstance(prior, PowerPrior):
        prior.historical_model.validate_compatibility(data.design, reader.exits, data.unit)

    exit_count = len(reader.exits) or 1
    if edges is not None:
        edges = validate_edges(convert_to_unit(edges, data.unit), exit_count)
    nonparametric = isinstance(prior, FlatPrior)
    life_table = LifeTable.from_spells(
        data.cells.spells, exit_count, data.weight_scale, nonparametric
    )
    baseline = prior.build_baseline(life_table, edges, reader.exits)
    baseline = baseline.add_interpolation_error(data.cells.spells)
    entry_count = data.design.row_count * baseline.grid.class_count
    remedy = "Give fewer `edges`, or group rare levels."
    check_limit(entry_count, MAX_PARAMETERS, "table entries", remedy)
    likelihood = Likelihood(data.cells, baseline, data.design.bounds, data.weight_scale)

    is_weighted = data.has_sampling_weights or data.weight_kind is not None
    leaks = find_leaks(get_subsample(likelihood).cells, data.design, reader.exits, is_weighted)
    leaks = {name: evidence for name, evidence in leaks.items() if not selection.is_requested(name)}
    if not leaks:
        return prior, data, likelihood
    message = " ".join(
        f"column {name!r} seems to leak the outcome: {leaks[name]}." for name in leaks
    )
    if reader.rules is not None:
        raise InputError(
            f"{message} If a column is unknown when a spell starts, drop it (at the command line, "
            f"`exclude` {','.join(leaks)}); otherwise list it in `include`."
        )
    # With the outcome apart from X, as in scikit-learn's pipelines, a fit must not fail.
    remedy = "Such a column is not used as a feature, unless it is listed in `include`."
    warn(f"{message} {remedy}", InputWarning)
    selection = replace(selection, leaks=(*selection.leaks, *leaks))
    with warnings.catch_warnings(action="ignore", category=InputWarning):  # issued already
        return _build_problem(table, reader, selection, prior, edges)
