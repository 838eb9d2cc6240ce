"""Turn the pilot's scores into binned features, whose tables are centred on the pilot's curves."""

from typing import NamedTuple

import numpy as np

from bayes_cnb.features.design import Design, RiskScore, sum_points
from bayes_cnb.inference.information import MAX_BLOCK_LEVELS
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.priors.base import ScoreJacobian
from bayes_cnb.priors.smooth.bases import (
    FeatureBasis,
    TermKind,
    build_risk_basis,
    choose_cosine_count,
)
from bayes_cnb.priors.smooth.penalized_model import PenalizedModel
from bayes_cnb.priors.smooth.pilot import FrailtyLink, PilotLikelihood, convert_to_class_logits
from bayes_cnb.priors.smooth.variance_components import compute_log_bayes_factor

_POINT_RESOLUTION = 2.0**-20  # sums of its multiples are exact in floating point
_MIN_SCORE_SD = 0.05  # as a log hazard ratio; below it, nonlinearity is negligible
_BINS_PER_SD = 9
_MAX_GRID_INDEX = 64
_MIN_BIN_SPELLS = 10
_MIN_BIN_COUNT = 4
_MIN_SCORED_LEVEL_SPELLS = 100  # for a level of a high-cardinality feature to have points
_SCREENED_ORDER_COUNT = 3
_MIN_LOG_BAYES_FACTOR = 3.0  # of a timing score: odds of 20
_MIN_LOGIT = -30.0  # relative to a bin's most probable class
_SCORE_INCREMENT = 0.05  # of the central difference


class RiskScoreTerms(NamedTuple):
    """A risk score with the prior of its table."""

    feature: RiskScore
    basis: FeatureBasis
    offset: np.ndarray  # the prior mean of the table, bins by classes
    jacobian: ScoreJacobian


def build_risk_scores(
    objective: PilotLikelihood,
    design: Design,
    pilot_logits: np.ndarray,
    directions: np.ndarray,
) -> list[RiskScoreTerms]:
    """Return the terms of each exit's score, unless that score is nearly constant."""
    likelihood, links = objective.likelihood, objective.links
    exit_count, scores = len(links), []
    for exit_index, link in enumerate(links):
        points = _convert_to_points(likelihood, pilot_logits[:, exit_index])
        cuts, bin_means, margins = _bin_scores(likelihood, points, _BINS_PER_SD)
        if len(bin_means) < _MIN_BIN_COUNT:
            continue
        name = ", ".join(["risk score", *likelihood.grid.exits[exit_index : exit_index + 1]])
        parameters = pilot_logits[0, exit_index::exit_count]
        at_bins, above, below = (
            _compute_logits(link, parameters, bin_means + shift, exit_index, exit_count)
            for shift in (0, _SCORE_INCREMENT, -_SCORE_INCREMENT)
        )
        pooled = _compute_logits(link, 0 * parameters, np.zeros(1), exit_index, exit_count)
        # The other features' tables carry the part that is linear in the score.
        linear_part = np.outer(bin_means, directions[exit_index])
        terms = RiskScoreTerms(
            RiskScore(design.make_unique_name(name), points.tolist(), cuts),
            build_risk_basis(
                bin_means, margins, choose_cosine_count(link.event_counts.sum()), exit_index
            ),
            offset=at_bins - pooled - linear_part,
            jacobian=ScoreJacobian(exit_index, (above - below) / (2 * _SCORE_INCREMENT)),
        )
        scores.append(terms)
    return scores


def select_timing_scores(
    likelihood: Likelihood, design: Design, model: PenalizedModel
) -> list[tuple[RiskScore, FeatureBasis]]:
    """Return the early and the late score of a single exit, if the residuals support them.

    They are the main score plus and minus the first principal component of the time-varying
    effects. Their squares span the product of the two, which crossing hazards need.
    """
    if model.exit_count > 1 or model.component_count < 2 or not design.risk_scores:
        return []
    main_points = np.array(design.risk_scores[0].points)
    margins = likelihood.margins[: len(main_points)]
    time_varying = (model.parameterization.basis @ model.beta[1:].T)[: len(main_points)]
    variances, eigenvectors = np.linalg.eigh((time_varying.T * margins) @ time_varying)
    if variances[-1] < _MIN_SCORE_SD**2:
        return []
    timing = time_varying @ eigenvectors[:, -1] * np.sign(eigenvectors[0, -1])
    timing *= np.sqrt(margins @ main_points**2 / variances[-1])
    directions = model.directions[: min(model.component_count, _SCREENED_ORDER_COUNT)]
    residuals = likelihood.compute_residuals(model.logits, directions)
    weighted = likelihood.weight_scale * likelihood.weight * residuals

    selected = []
    for name, sign in (("early risk score", 1), ("late risk score", -1)):
        points = _convert_to_points(likelihood, (main_points + sign * timing) / np.sqrt(2))
        cuts, bin_means, bin_margins = _bin_scores(likelihood, points, _BINS_PER_SD / 2)
        if len(bin_means) < _MIN_BIN_COUNT:
            continue
        basis = build_risk_basis(bin_means, bin_margins, choose_cosine_count(0), exit_index=0)
        quadratic_term = basis.columns[TermKind.RISK_QUADRATIC][:, 0]
        values = quadratic_term[np.searchsorted(cuts, sum_points(likelihood.cells.codes, points))]
        gradient, information = weighted @ values, (weighted * residuals) @ values**2
        if compute_log_bayes_factor(gradient, information) > _MIN_LOG_BAYES_FACTOR:
            selected.append(
                (RiskScore(design.make_unique_name(name), points.tolist(), cuts), basis)
            )
    return selected


def _convert_to_points(likelihood: Likelihood, effects: np.ndarray) -> np.ndarray:
    """Return `effects` rounded, with 0 for the rare levels of high-cardinality features.

    Such an effect is overfitted to its level's outcomes, which a score would leak.
    """
    level_counts = np.diff(likelihood.bounds)
    is_high_cardinality = np.repeat(level_counts > MAX_BLOCK_LEVELS, level_counts)
    is_rare = likelihood.weight_scale * likelihood.level_weights[1:] < _MIN_SCORED_LEVEL_SPELLS
    is_scored = np.append(False, ~(is_high_cardinality & is_rare))[: len(effects)]
    return np.round(is_scored * effects / _POINT_RESOLUTION) * _POINT_RESOLUTION


def _compute_logits(
    link: FrailtyLink, parameters: np.ndarray, scores: np.ndarray, exit_index: int, exit_count: int
) -> np.ndarray:
    """Return one exit's part of the class logits at `scores`, bounded below."""
    hazards = link.compute_hazards(parameters, scores).values
    logits = convert_to_class_logits(hazards, exit_index, exit_count)
    return np.maximum(logits - logits.max(axis=1, keepdims=True), _MIN_LOGIT)


def _bin_scores(
    likelihood: Likelihood, points: np.ndarray, bins_per_sd: float
) -> tuple[list[float], np.ndarray, np.ndarray]:
    """Return the cuts for the sum of `points`, and each bin's mean score and margin."""
    scores = sum_points(likelihood.cells.codes, points)
    weights = likelihood.weight / likelihood.weight.sum()
    sd = np.sqrt(weights @ (scores - weights @ scores) ** 2)
    if sd < _MIN_SCORE_SD:
        return [], np.zeros(1), np.ones(1)
    # Rounded, equally spaced cuts disclose no row's score, and minimise error on steep slopes.
    step = float(f"{sd / bins_per_sd:.2g}")
    grid_indices = np.clip(np.ceil(scores / step - 0.5), -_MAX_GRID_INDEX, _MAX_GRID_INDEX)
    grid_indices = grid_indices.astype(int) + _MAX_GRID_INDEX
    cumulative_weights = np.cumsum(np.bincount(grid_indices, weights))
    spell_count = likelihood.weight_scale * likelihood.weight.sum()
    min_weight = max(_MIN_BIN_SPELLS / spell_count, 1 / 2_000) * (1 - 1e-9)
    cut_indices, binned_weight = list[int](), 0.0
    for index, cumulative_weight in enumerate(cumulative_weights):
        is_large_enough = (
            min(cumulative_weight - binned_weight, 1 - cumulative_weight) >= min_weight
        )
        if is_large_enough and len(cut_indices) < MAX_BLOCK_LEVELS - 1:
            cut_indices.append(index)
            binned_weight = cumulative_weight
    bins = np.searchsorted(cut_indices, np.arange(len(cumulative_weights)))[grid_indices]
    margins = np.bincount(bins, weights)
    cuts = [round((index - _MAX_GRID_INDEX + 0.5) * step, 9) for index in cut_indices]
    return cuts, np.bincount(bins, weights * scores) / margins, margins
