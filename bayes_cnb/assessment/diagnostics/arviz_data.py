"""Diagnostics with ArviZ: its groups for a fit, PSIS-LOO and power-scaling prior sensitivity."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Unpack

import arviz_stats
import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats
from arviz_stats.utils import ELPDDataLOO
from scipy import sparse

from bayes_cnb._runtime.errors import MAX_DRAW_ENTRIES, InputError, check_limit, format_list
from bayes_cnb._runtime.threads import split_rows, track_progress
from bayes_cnb.estimator import labeling
from bayes_cnb.estimator.model import CensoredNaiveBayes
from bayes_cnb.estimator.training import OutcomeArguments
from bayes_cnb.features.cells import Cells, merge_cells
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.observed import read_observed
from bayes_cnb.forecast.pointwise import (
    CONSTANT_TOLERANCE,
    PointwiseGroups,
    compute_within_class_log_likelihood,
    group_by_person,
    jitter_constant_columns,
)
from bayes_cnb.io.frames import Table
from bayes_cnb.likelihood.prediction import predict_class_probabilities
from bayes_cnb.spells.rules import Rules
from bayes_cnb.spells.time_units import convert_to_unit

_DEFAULT_GROUPS = ("prior", "log_prior", "log_likelihood", "posterior_predictive")
_GROUPS = (*_DEFAULT_GROUPS, "prior_predictive")
_POINTWISE_GROUPS = {"log_likelihood", "posterior_predictive", "prior_predictive"}
_MAX_CHUNK_ENTRIES = 2_000_000  # draws times rows
_PRIOR_POWERS = (1, 0.5, 2)


def inference_data(
    model: CensoredNaiveBayes,
    X: Table,
    y: Rules | np.ndarray | None = None,
    *,
    groups: Sequence[str] = _DEFAULT_GROUPS,
    seed: int = 0,
    **outcome: Unpack[OutcomeArguments],
) -> xr.DataTree:
    """Return `posterior_` with the observed spells and the requested groups, for ArviZ.

    Parameters
    ----------
    model, X, y, **outcome
        As in `compare_curves`, with the training rows.
    groups : sequence of str
        Any of prior, log_prior, log_likelihood, posterior_predictive and prior_predictive; by
        default all but the last. The last three hold arrays of draws by rows.
    seed : int
        Seeds the prior draws and the replicates.

    Returns
    -------
    DataTree

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> X, weeks = [["a"], ["b"]] * 10, [1, 2, 3, 4] * 5
    >>> model = CensoredNaiveBayes([2]).fit(X, duration=weeks)
    >>> sorted(assessment.inference_data(model, X, duration=weeks, groups=["prior"]).children)
    ['constant_data', 'observed_data', 'posterior', 'prior']
    """
    if unknown := set(groups) - set(_GROUPS):
        raise InputError(
            f"`groups` must be among {format_list(_GROUPS)}; got {format_list(unknown)}."
        )
    fitted, rng = model.fitted, np.random.default_rng(seed)
    frame, cells, _ = read_observed(fitted, X, y, allow_intervals=True, **outcome)
    draws, likelihood = fitted.predictors.pooled_table_draws, fitted.build_likelihood(cells)
    if _POINTWISE_GROUPS.intersection(groups):
        remedy = "Pass a sample of the rows, or request fewer groups."
        check_limit(len(draws) * len(cells), MAX_DRAW_ENTRIES, "draws times rows", remedy)

    tree = model.posterior_
    sample_coords = {dim: tree["posterior"][dim].to_numpy() for dim in ("chain", "draw")}
    pointwise = PointwiseGroups(likelihood, np.asarray(frame.index), sample_coords, rng)

    def predict_draws(table_draws: np.ndarray, description: str) -> Iterator[np.ndarray]:
        for tables in track_progress(table_draws, description):
            yield predict_class_probabilities(tables, cells.codes)

    tree["observed_data"], tree["constant_data"] = pointwise.build_observed().values()
    if "prior" in groups or "prior_predictive" in groups:
        prior_draws = np.array(
            [fitted.prior.draw_tables(likelihood, fitted.estimate, rng) for _ in draws]
        )
    if "prior" in groups:
        tree["prior"] = labeling.build_posterior_dataset(fitted, prior_draws)
    if "log_prior" in groups:
        log_densities = fitted.prior.compute_log_densities(likelihood, fitted.estimate, draws)
        jitter_constant_columns(log_densities, rng)
        names = ["class_prior", *(f"table_{key}" for key in fitted.design.keys)]
        tree["log_prior"] = xr.merge(
            labeling.label_by_draw(fitted, values, name)
            for name, values in zip(names, log_densities.T, strict=True)
        )
    if "log_likelihood" in groups:
        tree["log_likelihood"] = pointwise.build_log_likelihood(predict_draws(draws, "likelihood"))
    if "posterior_predictive" in groups:
        tree["posterior_predictive"] = pointwise.build_predictive(predict_draws(draws, "posterior"))
    if "prior_predictive" in groups:
        tree["prior_predictive"] = pointwise.build_predictive(predict_draws(prior_draws, "prior"))
    return tree


def loo(
    model: CensoredNaiveBayes,
    X: Table,
    y: Rules | np.ndarray | None = None,
    **outcome: Unpack[OutcomeArguments],
) -> ELPDDataLOO:
    """Compute PSIS-LOO on the training rows, in chunks. `az.compare` takes the result.

    If the model has an `id`, all the rows of a person are left out together.

    Parameters
    ----------
    model, X, y, **outcome
        As in `compare_curves`, with the training rows.

    Returns
    -------
    ELPDData
        For each spell's exact time and exit, not only its class. A person's pointwise values
        have the label of their first row.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> X, weeks = [["a"], ["b"]] * 20, [1, 2, 3, 4] * 10
    >>> model = CensoredNaiveBayes([2]).fit(X, duration=weeks)
    >>> assessment.loo(model, X, duration=weeks).n_data_points
    40
    """
    fitted = model.fitted
    frame, cells, _ = read_observed(fitted, X, y, allow_intervals=True, **outcome)
    if fitted.prior.joint:
        raise InputError(
            "leave-one-out needs the conditional objective. Use cross-validation for a joint fit."
        )
    if not fitted.is_training_data(cells):
        raise InputError(
            "leave-one-out needs exactly the rows of the fit. For other rows, use evaluate."
        )
    membership, weight, first_rows = group_by_person(cells.spells)
    # Persons with one row each, equal in features and outcome, share one computation.
    _, cell_indices = cells.find_unique()
    has_one_row = np.diff(membership.indptr) == 1
    keys = np.where(has_one_row, cell_indices[first_rows], len(cells) + first_rows)
    _, distinct_persons, inverse = np.unique(keys, return_index=True, return_inverse=True)
    pointwise_loo = _compute_pointwise_loo(fitted, cells, membership[distinct_persons])
    elpd, pareto_k, p_loo = pointwise_loo[:, inverse]
    elpd += membership @ compute_within_class_log_likelihood(fitted.build_likelihood(cells))
    draw_count = len(fitted.predictors.pooled_table_draws)
    variance = weight @ (elpd - np.average(elpd, weights=weight)) ** 2
    good_k = min(1 - 1 / np.log10(draw_count), 0.7)  # Vehtari et al. (2024)
    coords = {"row": np.asarray(frame.index)[first_rows]}
    return ELPDDataLOO(
        elpd=float(weight @ elpd),
        se=float(np.sqrt(variance)),
        p=float(weight @ p_loo),
        n_samples=draw_count,
        n_data_points=len(weight),
        scale="log",
        warning=bool((pareto_k > good_k).any()),
        good_k=good_k,
        elpd_i=xr.DataArray(weight * elpd, coords, "row"),
        pareto_k=xr.DataArray(pareto_k, coords, "row"),
        observed=xr.DataArray(cells.spells.duration, dims="row"),  # `az.compare` checks it
    )


def _compute_pointwise_loo(
    fitted: Fitted, cells: Cells, membership: sparse.csr_array
) -> np.ndarray:
    """Return three rows, with a column for each person: the elpd, Pareto k and p_loo."""
    draws, convergence = fitted.predictors.pooled_table_draws, fitted.posterior.convergence
    relative_efficiency = 1.0
    if convergence is not None and convergence.ess:
        relative_efficiency = min(convergence.ess / len(draws), 1.0)
    results = np.zeros((3, membership.shape[0]))
    chunk_size = _MAX_CHUNK_ENTRIES * membership.shape[0] // (len(draws) * membership.nnz)
    for persons in track_progress(split_rows(membership.shape[0], chunk_size), "leaving one out"):
        rows = membership[persons].indices
        likelihood = fitted.build_likelihood(cells[rows])
        pointwise = np.stack([likelihood.evaluate_pointwise(tables) for tables in draws], axis=1)
        pointwise = membership[persons][:, rows] @ pointwise
        results[0, persons] = pointwise[:, 0]
        # For a constant row, such as a spell censored at time 0, ArviZ warns and gives k = NaN.
        is_varying = np.ptp(pointwise, axis=1) > CONSTANT_TOLERANCE
        if is_varying.any():
            one_chain = pointwise[is_varying][:, None]
            varying_results = array_stats.loo(one_chain, r_eff=relative_efficiency)
            results[:, persons][:, is_varying] = varying_results
    return results


def compare_fits(
    models: Mapping[str, CensoredNaiveBayes],
    X: Table,
    y: Rules | np.ndarray | None = None,
    **outcome: Unpack[OutcomeArguments],
) -> pd.DataFrame:
    """Rank fits to the same rows on the same edges by PSIS-LOO, with `az.compare`.

    Parameters
    ----------
    models : dict of CensoredNaiveBayes
        Fitted models, keyed by name.
    X, y, **outcome
        As in `compare_curves`, with the training rows.

    Returns
    -------
    DataFrame
        A row for each model, the best first.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> X, weeks = [["a"], ["b"]] * 20, [1, 2, 3, 4] * 10
    >>> models = {"smooth": CensoredNaiveBayes([1]).fit(X, duration=weeks)}
    >>> models["dirichlet"] = CensoredNaiveBayes([1], prior="dirichlet").fit(X, duration=weeks)
    >>> assessment.compare_fits(models, X, duration=weeks)["rank"].tolist()
    [0, 1]
    """
    (reference_name, reference), *others = models.items()
    for name, model in others:
        if not np.array_equal(model.edges_, reference.edges_):
            edges = ",".join(map(repr, reference.edges_.tolist()))
            raise InputError(
                f"{reference_name!r} and {name!r} have different edges, so their likelihoods are "
                f"only roughly comparable. Fit both on the same edges, such as {edges}."
            )
    results = {name: loo(model, X, y, **outcome) for name, model in models.items()}
    return arviz_stats.compare(results, round_to="none")


def prior_sensitivity(
    model: CensoredNaiveBayes,
    X: Table,
    y: Rules | np.ndarray | None = None,
    *,
    time: float | None = None,
    **outcome: Unpack[OutcomeArguments],
) -> pd.DataFrame:
    """Return each effect under a `weaker` and a `stronger` prior, and the larger `shift` in SDs.

    A shift above 0.5 posterior standard deviations means that the effect depends on the prior.
    The model is refitted with the prior raised to the powers 0.5 and 2, because with hundreds of
    parameters the Monte Carlo error of importance reweighting exceeds the shift.

    Parameters
    ----------
    model, X, y, **outcome
        As in `compare_curves`, with the training rows.
    time : float, optional
        The horizon of the effects; by default the median event time.

    Returns
    -------
    DataFrame
        A row for each level.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> X, weeks = [["a"], ["b"]] * 20, [1, 2, 3, 4] * 10
    >>> model = CensoredNaiveBayes([2], prior="flat").fit(X, duration=weeks)
    >>> assessment.prior_sensitivity(model, X, duration=weeks)["shift"].tolist()
    [0.0, 0.0]
    """
    fitted = model.fitted
    cells = read_observed(fitted, X, y, allow_intervals=True, **outcome).cells
    if not fitted.is_training_data(cells):
        raise InputError(
            "prior sensitivity refits the model, so it needs exactly the training rows."
        )
    likelihood = fitted.build_likelihood(merge_cells(cells))
    refit = partial(fitted.prior.refit_power_scaled, likelihood, fitted.estimate)
    horizon = None if time is None else convert_to_unit([time], fitted.unit)[0]
    tables = np.array([fitted.tables, *map(refit, _PRIOR_POWERS)])
    log_odds = labeling.compute_log_odds(fitted, tables, horizon)
    effects, mode_effects, scaled_effects = log_odds[0, 1:], log_odds[1, 1:], log_odds[2:, 1:]
    # After `with_posterior` the estimate is not the mode, so the changes are added to it.
    weaker, stronger = effects + (scaled_effects - mode_effects)
    effect_draws = labeling.compute_log_odds(fitted, fitted.predictors.pooled_table_draws, horizon)
    posterior_sd = np.maximum(effect_draws.std(axis=0)[1:], 1e-6)
    shift = np.maximum(np.abs(weaker - effects), np.abs(stronger - effects)) / posterior_sd
    columns = {"log_odds_ratio": effects, "weaker": weaker, "stronger": stronger, "shift": shift}
    return labeling.label_by_level(fitted, columns)
