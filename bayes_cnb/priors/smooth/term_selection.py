"""Build the smooth prior's model in two steps: the pilot with its interactions, then the tables."""

from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from bayes_cnb._runtime.errors import MAX_LEVELS
from bayes_cnb.features.design import Design
from bayes_cnb.inference.information import MAX_DENSE_COMPONENTS
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.information import CellInformation
from bayes_cnb.likelihood.sparse_products import sum_by_level
from bayes_cnb.likelihood.subsampling import (
    draw_subsample,
    get_information_sample,
    get_sampling_keys,
    replace_codes,
)
from bayes_cnb.priors.base import ScoreJacobian
from bayes_cnb.priors.smooth import hyperparameters
from bayes_cnb.priors.smooth.bases import TermKind, build_column_basis, choose_cosine_count
from bayes_cnb.priors.smooth.interactions import coarsen_strongest_columns, screen_interactions
from bayes_cnb.priors.smooth.penalized_model import PenalizedModel, TableLikelihood
from bayes_cnb.priors.smooth.pilot import PilotLikelihood, build_links
from bayes_cnb.priors.smooth.risk_scores import (
    RiskScoreTerms,
    build_risk_scores,
    select_timing_scores,
)

# These limit the cost of a fit.
_SUBSAMPLE_LIMITS = 60_000, 400_000  # terms are selected on an eighth of the cells, within these
_MAX_INTERACTIONS = 8
_SCREENING_ROUNDS = 2
_MAX_ORDERS = 16

_PILOT_TOLERANCE = 0.02  # the Newton decrement for each coefficient; the tables correct the rest
_DEFERRAL_RATIO = 8  # of the log odds of two interactions
_ORDER_Z_THRESHOLD = 2.5  # of the score test for a further time shape


class SelectedModel(NamedTuple):
    """The model of the tables with fitted variances, on the design with its derived features."""

    design: Design
    likelihood: Likelihood
    model: PenalizedModel
    score_jacobians: tuple[ScoreJacobian, ...]


def select_model(likelihood: Likelihood, design: Design) -> SelectedModel:
    """Fit the pilot, centre the tables on it, and estimate their variances."""
    sample = _draw_selection_sample(likelihood)

    def extend_to_all_cells(extended_sample: Likelihood) -> Likelihood:
        is_complete = len(extended_sample.cells) == len(likelihood.cells)
        return extended_sample if is_complete else _extend_likelihood(likelihood, design)

    objective = PilotLikelihood(sample, build_links(likelihood.baseline))
    pilot = _build_pilot(likelihood, design, objective.links[0].time_shapes.shape[1])
    pilot = pilot.fit_variances(objective, 3, is_cold_start=True)
    design, objective, pilot = _add_interactions(design, objective, pilot)
    full_objective = objective.with_likelihood(extend_to_all_cells(objective.likelihood))
    pilot = pilot.find_mode(full_objective, _PILOT_TOLERANCE * len(pilot.coefficients))

    profiles = objective.compute_time_profiles(pilot.logits)
    model = PenalizedModel.from_baseline(likelihood.baseline, profiles)
    scores = build_risk_scores(objective, design, pilot.logits, model.directions)
    design = replace(design, risk_scores=tuple(score.feature for score in scores))
    sample = _extend_likelihood(objective.likelihood, design)
    model = _fit_tables(sample, model, pilot, scores)
    order_count, bases = _test_further_orders(sample, model), {}
    for score, basis in select_timing_scores(sample, design, model):
        design, bases[score.name] = replace(design, risk_scores=(*design.risk_scores, score)), basis
    if order_count or bases:
        sample = _extend_likelihood(sample, design)
        model = model.extend_terms(bases, order_count or model.component_count // model.exit_count)
        model = model.fit_variances(TableLikelihood(sample), 2)
    jacobians = tuple(score.jacobian for score in scores)
    return SelectedModel(design, extend_to_all_cells(sample), model, jacobians)


def _draw_selection_sample(likelihood: Likelihood) -> Likelihood:
    """Return the cells on which terms are selected, without scaling them up to the full data."""
    size = int(np.clip(len(likelihood.cells) / 8, *_SUBSAMPLE_LIMITS))
    if len(likelihood.cells) < 1.3 * size:
        return likelihood
    sample = draw_subsample(likelihood, size)
    return replace(sample, weight_scale=min(sample.weight_scale, max(likelihood.weight_scale, 1)))


def _fit_tables(
    likelihood: Likelihood,
    model: PenalizedModel,
    pilot: PenalizedModel,
    scores: list[RiskScoreTerms],
) -> PenalizedModel:
    """Return `model` with the terms of `pilot` and of `scores`, along the first time shapes."""
    baseline, exit_count = likelihood.baseline, pilot.exit_count
    column_offsets = np.zeros((len(pilot.logits) - 1, baseline.grid.class_count))
    offset = np.vstack([model.offset, column_offsets, *(score.offset for score in scores)])
    order_count = int(np.clip(0.7 * (baseline.event_counts.sum() / exit_count) ** 0.25, 3, 5))
    bases = {score.feature.name: score.basis for score in scores}
    # The scores carry the pilot's effects, so the tables cannot judge the variances of those again.
    fixed_group_count = len(pilot.terms.groups.sizes) if scores else 0
    model = replace(model, offset=offset, fixed_group_count=fixed_group_count)
    model = model.extend_terms(bases, min(order_count, _get_max_order_count(model)), start=pilot)
    return model.fit_variances(TableLikelihood(likelihood), 2)


def _get_max_order_count(model: PenalizedModel) -> int:
    direction_count = min(MAX_DENSE_COMPONENTS, len(model.directions))
    return min(direction_count // model.exit_count, _MAX_ORDERS)


def _build_pilot(likelihood: Likelihood, design: Design, order_count: int) -> PenalizedModel:
    """Return the pilot with the columns' main effects, at its prior mean."""
    exit_count = likelihood.grid.exit_count
    means = np.append(np.zeros(order_count), np.log(hyperparameters.FRAILTY_MEDIAN))
    directions = np.eye(len(means) * exit_count)
    model = PenalizedModel.from_intercept(means.repeat(exit_count), directions, exit_count)
    model.intercept_variances[-exit_count:] = hyperparameters.FRAILTY_LOG_SD**2

    margins, level_keys = likelihood.margins, get_sampling_keys(likelihood).levels
    cosine_count = choose_cosine_count(likelihood.baseline.event_counts.sum())
    bases = {
        feature.name: build_column_basis(feature, margins[rows], level_keys[rows], cosine_count)
        for feature, rows in design.column_spans
    }
    return model.extend_terms(bases, order_count=1)


def _add_interactions(
    design: Design, objective: PilotLikelihood, pilot: PenalizedModel
) -> tuple[Design, PilotLikelihood, PenalizedModel]:
    """Add the interactions that the pilot's residuals support, and refit it, a few times."""
    likelihood = objective.likelihood
    parents = coarsen_strongest_columns(likelihood, design, pilot.logits[:, : pilot.exit_count])
    pairs = list(combinations(parents, 2))
    pair_count = len(pairs)
    for _ in range(_SCREENING_ROUNDS if pairs else 0):
        candidates = screen_interactions(
            likelihood, pairs, objective.compute_residuals(pilot.logits), pair_count
        )
        if candidates and not design.interactions:
            # Time-varying effects look like interactions to the pilot, but not to the tables.
            model = _fit_tables(
                likelihood, PenalizedModel.from_baseline(likelihood.baseline), pilot, []
            )
            residuals = likelihood.compute_residuals(
                model.logits, model.directions[: model.exit_count]
            )
            supported_pairs = [candidate.parents for candidate in candidates]
            if not screen_interactions(likelihood, supported_pairs, residuals, candidate_count=1):
                break
        bases = {}
        for candidate in candidates[: _MAX_INTERACTIONS - len(design.interactions)]:
            # A strong interaction inflates those that share a parent, so much weaker ones wait.
            if candidate.log_odds < candidates[0].log_odds / _DEFERRAL_RATIO:
                break
            interaction, basis = candidate.build_interaction(design, likelihood)
            if design.row_count + len(interaction) <= MAX_LEVELS / 2:
                design, bases[interaction.name] = design.add_interaction(interaction), basis
                pairs.remove(candidate.parents)
        if not bases:
            break
        likelihood = _extend_likelihood(likelihood, design)
        objective = objective.with_likelihood(likelihood)
        pilot = pilot.extend_terms(bases, order_count=1).fit_variances(objective, 2)
    return design, objective, pilot


def _extend_likelihood(likelihood: Likelihood, design: Design) -> Likelihood:
    """Return `likelihood` with the codes of the derived features of `design`."""
    if len(likelihood.cells.codes) == len(design.all_features):
        return likelihood
    return replace_codes(likelihood, design.extend_codes(likelihood.cells.codes), design.bounds)


def _test_further_orders(likelihood: Likelihood, model: PenalizedModel) -> int:
    """Return the number of orders up to the last that a score test asks for, or 0 if none does."""
    stop = _get_max_order_count(model) * model.exit_count
    directions = model.directions[model.component_count : stop]
    kinds = np.repeat(model.terms.groups.kinds, model.terms.groups.sizes)
    is_tested = np.isin(kinds, (TermKind.LINEAR, TermKind.CONTRAST))
    if not len(directions) or not is_tested.any():
        return 0
    basis, sample = model.parameterization.transposed_basis, get_information_sample(likelihood)
    level_gradient = likelihood.evaluate_conditional(model.logits, allow_float32=True)[1]
    gradient = (basis @ (level_gradient @ directions.T))[is_tested]
    cell_information = CellInformation(sample, model.logits, directions)
    diagonal = cell_information.compute_diagonal(len(directions))
    level_information = sum_by_level(cell_information.codes, diagonal, len(model.logits))
    information = (basis.square_values() @ level_information)[is_tested, : len(directions)]
    # χ² − 1 for each term, damped where few events make it heavy-tailed.
    excess = (gradient**2 - information) / (information + 2)
    z_scores = excess.sum(axis=0) / np.sqrt(2 * len(excess))
    significant = model.component_count + np.flatnonzero(z_scores > _ORDER_Z_THRESHOLD)
    return int(model.orders[significant[-1]]) + 1 if len(significant) else 0
