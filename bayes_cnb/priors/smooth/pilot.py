"""The pilot likelihood: each exit's hazard depends on the features through one risk score.

Its *logits* are not those of classes. Row 0 holds the parameters of the frailty links, by order and
then by exit. Column e of the other rows holds each level's points in the score of exit e.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from bayes_cnb._runtime.compilation import (
    Codes,
    Indices,
    Matrix,
    OutputMatrix,
    OutputVector,
    Vector,
    compile_kernel,
)
from bayes_cnb._runtime.threads import map_in_threads, split_work
from bayes_cnb.features.design import sum_points
from bayes_cnb.inference.density import NormalPrior
from bayes_cnb.inference.information import Block, CoefficientInformation
from bayes_cnb.inference.optimize import FLOAT64_NOISE
from bayes_cnb.likelihood.baseline import BaselineHazard
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.hazard_scale import compute_time_shapes
from bayes_cnb.likelihood.information import tabulate_outcomes
from bayes_cnb.likelihood.simd import allocate_aligned
from bayes_cnb.likelihood.subsampling import get_information_sample, get_patterns
from bayes_cnb.priors.smooth import hyperparameters
from bayes_cnb.priors.smooth.bases import MAX_INTERVAL_HAZARD

_LOG_VARIANCE_LIMITS = -8.0, 4.0  # keep the exponentials finite
_HAZARD_LIMITS = 1e-12, 600.0  # likewise

# The log-likelihood is tabulated at these scores, and interpolated by a quadratic B-spline.
_MAX_SCORE, _SCORE_STEP = 10.0, 0.25
_SCORE_GRID = np.arange(-_MAX_SCORE, _MAX_SCORE + _SCORE_STEP / 2, _SCORE_STEP)
_PASS_COST = 20  # nanoseconds per cell
_EXPOSURE_STEPS = 4  # per interval; outcomes that agree to this resolution share a table row


class IntervalHazards(NamedTuple):
    """The cumulative hazard within each interval, as scores by intervals, with its derivatives."""

    values: np.ndarray
    score_derivatives: np.ndarray
    parameter_derivatives: np.ndarray  # with the parameters on a last axis


@dataclass(frozen=True)
class FrailtyLink:
    """The gamma frailty link from a risk score to one exit's hazards: equation (frailty).

    Its parameters are the coefficients of the first few time shapes in the log baseline hazard, and
    then log θ. The frailty variance θ is 0 for proportional hazards and 1 for proportional odds.
    At score 0 and baseline coefficients 0 it gives the pooled hazards.
    """

    pooled_hazards: np.ndarray  # of each interval
    event_counts: np.ndarray
    time_shapes: np.ndarray  # intervals by orders

    def compute_hazards(self, parameters: np.ndarray, scores: np.ndarray) -> IntervalHazards:
        """Return the interval hazards at each of `scores`."""
        variance = np.exp(np.clip(parameters[-1], *_LOG_VARIANCE_LIMITS))
        scale, scale_elasticity = self._compute_score_scale(variance)
        increments = self.pooled_hazards * np.exp(self.time_shapes @ parameters[:-1])
        baseline = np.cumsum(increments)
        failure_probability = -np.expm1(-variance * baseline)
        log_odds = scale * scores[:, None] + variance * baseline + np.log(failure_probability)
        cumulative = np.logaddexp(0, log_odds) / variance

        logistic = np.exp(log_odds - variance * cumulative)
        by_baseline = logistic / failure_probability
        by_score = scale * logistic / variance
        by_log_variance = (
            baseline * by_baseline - cumulative + scores[:, None] * by_score * scale_elasticity
        )
        baseline_jacobian = np.cumsum(increments[:, None] * self.time_shapes, axis=0)
        by_parameter = np.dstack([by_baseline[..., None] * baseline_jacobian, by_log_variance])
        return IntervalHazards(
            np.clip(np.diff(cumulative, prepend=0), *_HAZARD_LIMITS),
            np.diff(by_score, prepend=0),
            np.diff(by_parameter, axis=1, prepend=0),
        )

    def _compute_score_scale(self, variance: float) -> tuple[float, float]:
        """Return the factor s of equation (frailty) and d log s / d log θ.

        It makes the information about the score independent of θ. Without it, the penalty on the
        score's coefficients would bias the joint mode toward θ = 0.
        """
        midpoints = np.cumsum(self.pooled_hazards) - self.pooled_hazards / 2
        weights = self.event_counts * np.exp(-2 * variance * (midpoints - midpoints[0]))
        scale = np.exp(variance * midpoints[0]) * np.sqrt(self.event_counts.sum() / weights.sum())
        return scale, variance * (weights @ midpoints) / weights.sum()


def convert_to_class_logits(hazards: np.ndarray, exit_index: int, exit_count: int) -> np.ndarray:
    """Return one exit's additive part of the class logits, scores by classes: equation (offset).

    `hazards` is scores by intervals. A class of another exit takes the mean of this exit's
    survival at the two ends of the interval.
    """
    log_survival = -np.cumsum(hazards, axis=1)
    log_survival_before = log_survival + hazards
    other_exit = log_survival_before + np.log((1 + np.exp(-hazards)) / 2)
    logits = np.repeat(other_exit[..., None], exit_count, axis=2)
    logits[..., exit_index] = log_survival_before + np.log(-np.expm1(-hazards))
    return np.column_stack([logits.reshape(len(hazards), -1), log_survival[:, -1]])


class _GroupedOutcomes(NamedTuple):
    """The cells' outcomes as rows of a life table, which is exits by rows by intervals."""

    outcome: np.ndarray
    entry: np.ndarray
    events: np.ndarray
    survived: np.ndarray  # the fraction of the interval that passed without this exit

    @classmethod
    def from_likelihood(cls, likelihood: Likelihood) -> Self:
        """Return the outcomes. A spell that takes another exit survives half of its interval."""
        grid, (outcome, entry) = likelihood.grid, likelihood.outcomes
        shape = (-1, len(grid.edges), grid.exit_count)
        events, exposures = (
            array[:, :-1].reshape(shape) for array in tabulate_outcomes(likelihood)
        )
        interval_events = events.sum(axis=2, keepdims=True)
        if len(entry):  # an event in the interval of entry counts from that interval's start
            event_starts = grid.edge_indices[(interval_events[..., 0] > 0).argmax(axis=1)]
            latest_entries = np.where(events.any(axis=(1, 2)), event_starts, len(grid.knots))
            entry = np.minimum(entry, latest_entries[outcome])
        at_risk = np.round(_EXPOSURE_STEPS * exposures[..., :1]) / _EXPOSURE_STEPS
        survived = np.maximum(at_risk - (interval_events + events) / 2, 0)
        projection = np.random.RandomState(0).random_sample(events.shape[1:])
        keys = ((survived + np.pi * events) * projection).sum(axis=(1, 2))
        _, first_rows, groups = np.unique(keys, return_index=True, return_inverse=True)
        groups = groups.astype(np.uint16)
        by_exit = (np.moveaxis(array[first_rows], 2, 0).copy() for array in (events, survived))
        return cls(groups[outcome], groups[entry], *by_exit)


class _ExitEvaluation(NamedTuple):
    """One exit's log-likelihood and its derivatives."""

    value: float
    link_gradient: np.ndarray
    point_gradient: np.ndarray
    residuals: np.ndarray  # each cell's unweighted derivative in its score
    hazards: IntervalHazards  # at _SCORE_GRID
    at_risk: np.ndarray  # the weight at risk, scores by intervals


def build_links(baseline: BaselineHazard) -> list[FrailtyLink]:
    """Return the link of each exit."""
    hazards = np.clip(baseline.grid.sum_by_interval(baseline.hazards), 1e-9, MAX_INTERVAL_HAZARD)
    shapes = compute_time_shapes(baseline)[..., : hyperparameters.PILOT_ORDER_COUNT]
    return list(map(FrailtyLink, hazards.T, baseline.event_counts.T + 1e-3, shapes, strict=True))


@dataclass(frozen=True)
class PilotLikelihood:
    """The likelihood of equation (pilot) for the cells of `likelihood`."""

    likelihood: Likelihood
    links: list[FrailtyLink]

    relative_noise = FLOAT64_NOISE

    def with_likelihood(self, likelihood: Likelihood) -> Self:
        """Return the pilot likelihood of other cells, with the same links."""
        return self if likelihood is self.likelihood else type(self)(likelihood, self.links)

    def evaluate(self, logits: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log-likelihood and its gradient."""
        exit_count, gradient = len(self.links), np.zeros(logits.shape)
        evaluations = self._evaluate_exits(logits)
        for exit_index, evaluation in enumerate(evaluations):
            gradient[:, exit_index] = evaluation.point_gradient
            gradient[0, exit_index::exit_count] = evaluation.link_gradient
        value = sum(evaluation.value for evaluation in evaluations)
        return self.likelihood.weight_scale * value, self.likelihood.weight_scale * gradient

    def compute_residuals(self, logits: np.ndarray) -> np.ndarray:
        """Return each cell's unweighted derivative in each score, exits by cells."""
        return np.array([evaluation.residuals for evaluation in self._evaluate_exits(logits)])

    def compute_time_profiles(self, logits: np.ndarray) -> np.ndarray:
        """Return the mean effect of a score on the log hazard, exits by intervals."""
        profiles = []
        for *_, hazards, at_risk in self._evaluate_exits(logits):
            weights = at_risk * hazards.values**2 / np.expm1(hazards.values)
            weights += 1e-12 * np.exp(-(_SCORE_GRID[:, None] ** 2))  # if no spell is at risk
            effects = hazards.score_derivatives / hazards.values
            profiles.append(np.average(effects, axis=0, weights=weights))
        return np.array(profiles)

    def estimate_information(
        self, prior: NormalPrior, logits: np.ndarray
    ) -> CoefficientInformation:
        """Return the Fisher information, with a block for the links and one for each score."""
        sample, exit_count = self._information_sample, len(self.links)
        evaluations, patterns = sample._evaluate_exits(logits), get_patterns(sample.likelihood)
        weights = allocate_aligned(patterns.codes.shape[1], exit_count)
        for exit_index, row in enumerate(sample._compute_cell_information(logits, evaluations)):
            weights[:, exit_index] = np.bincount(patterns.indices, row)
        link_information = linalg.block_diag(*map(_compute_link_information, evaluations))
        by_order = np.arange(len(link_information)).reshape(exit_count, -1).T.ravel()
        link_information = sample.likelihood.weight_scale * link_information[by_order][:, by_order]
        # The terms are decorrelated from the level of their score, which the first shape shifts.
        intercept_diagonal = np.diag(link_information).copy()
        intercept_diagonal[:exit_count] = weights[:, :exit_count].sum(axis=0)
        information = CoefficientInformation.from_patterns(
            prior.parameterization, patterns.codes, weights, intercept_diagonal, 0 * logits[:, 0]
        ).add_component_blocks(self.likelihood.bounds, patterns.codes, weights, prior.precision)
        link_block = Block(np.arange(len(link_information)), link_information)
        return replace(information, blocks=[link_block, *information.blocks])

    @cached_property
    def _outcomes(self) -> _GroupedOutcomes:
        return _GroupedOutcomes.from_likelihood(self.likelihood)

    @cached_property
    def _information_sample(self) -> Self:
        return self.with_likelihood(get_information_sample(self.likelihood))

    def _evaluate_exits(self, logits: np.ndarray) -> list[_ExitEvaluation]:
        return [self._evaluate_exit(logits, exit_index) for exit_index in range(len(self.links))]

    def _evaluate_exit(self, logits: np.ndarray, exit_index: int) -> _ExitEvaluation:
        features, weight = self.likelihood.merged_features, self.likelihood.weight
        outcomes = self._outcomes
        events, survived = outcomes.events[exit_index], outcomes.survived[exit_index]
        link_parameters = logits[0, exit_index :: len(self.links)]
        hazards = self.links[exit_index].compute_hazards(link_parameters, _SCORE_GRID)
        table = events @ np.log(-np.expm1(-hazards.values)).T - survived @ hazards.values.T
        points = features.merge_logits(logits[:, exit_index].copy())
        residuals = np.empty(len(weight))

        def accumulate_chunk(chunk: slice) -> tuple[np.ndarray, np.ndarray]:
            counts, gradient = np.zeros(table.shape), np.zeros(len(points))
            inputs = (features.codes, points, outcomes.outcome, outcomes.entry, weight, table)
            _accumulate_cells(*inputs, chunk.start, chunk.stop, counts, gradient, residuals)
            return counts, gradient

        chunks = map_in_threads(accumulate_chunk, split_work(len(weight), _PASS_COST))
        counts, point_gradient = (np.sum(arrays, axis=0) for arrays in zip(*chunks, strict=True))
        event_counts, survivor_counts = counts.T @ events, counts.T @ survived
        hazard_gradient = event_counts / np.expm1(hazards.values) - survivor_counts
        return _ExitEvaluation(
            value=float(np.vdot(counts, table)),
            link_gradient=np.tensordot(hazard_gradient, hazards.parameter_derivatives),
            point_gradient=features.split_gradient(point_gradient),
            residuals=residuals,
            hazards=hazards,
            at_risk=np.maximum(event_counts + survivor_counts, 0),
        )

    def _compute_cell_information(
        self, logits: np.ndarray, evaluations: list[_ExitEvaluation]
    ) -> np.ndarray:
        """Return each cell's weighted information about each score, exits by cells."""
        likelihood, outcomes = self.likelihood, self._outcomes
        information = np.empty((len(evaluations), len(likelihood.cells)))
        for exit_index, (*_, hazards, _) in enumerate(evaluations):
            exposures = outcomes.events[exit_index] + outcomes.survived[exit_index]
            table = exposures @ (hazards.score_derivatives**2 / np.expm1(hazards.values)).T
            scores = sum_points(likelihood.cells.codes, logits[:, exit_index])
            nodes = np.rint((scores.clip(-_MAX_SCORE, _MAX_SCORE) + _MAX_SCORE) / _SCORE_STEP)
            information[exit_index] = table[outcomes.outcome, nodes.astype(int)]
            if len(outcomes.entry):
                information[exit_index] -= table[outcomes.entry, nodes.astype(int)]
        return likelihood.weight_scale * likelihood.weight * np.maximum(information, 0)


def _compute_link_information(evaluation: _ExitEvaluation) -> np.ndarray:
    """Return the binomial information about one link's parameters."""
    jacobian = evaluation.hazards.parameter_derivatives
    weights = evaluation.at_risk / np.expm1(evaluation.hazards.values)
    return np.tensordot(jacobian * weights[..., None], jacobian, axes=([0, 1], [0, 1]))


@compile_kernel
def _accumulate_cells(
    codes: Codes,
    points: Vector,
    outcome: Indices,
    entry: Indices,
    weight: Vector,
    table: Matrix,
    start: int,
    stop: int,
    counts: OutputMatrix,
    gradient: OutputVector,
    residuals: OutputVector,
) -> None:
    """Add each cell's spline weights to `counts`, and its derivative to its levels' `gradient`."""
    last_node = table.shape[1] - 2
    for cell in range(np.uint64(start), np.uint64(stop)):
        score = 0.0
        for feature in range(len(codes)):
            score += points[codes[feature, cell]]
        position = (score + _MAX_SCORE) / _SCORE_STEP
        clipped = min(position, last_node) if position > 1 else 1.0
        node = np.uint64(clipped + 0.5)
        before, after = node - np.uint64(1), node + np.uint64(1)
        offset, derivative = clipped - node, 0.0
        for side in range(2 if len(entry) else 1):
            row, sign = (entry[cell], -1.0) if side else (outcome[cell], 1.0)
            derivative += sign * (offset - 0.5) * table[row, before]
            derivative -= sign * 2 * offset * table[row, node]
            derivative += sign * (offset + 0.5) * table[row, after]
            counts[row, before] += sign * weight[cell] * (0.5 - offset) ** 2 / 2
            counts[row, node] += sign * weight[cell] * (0.75 - offset**2)
            counts[row, after] += sign * weight[cell] * (0.5 + offset) ** 2 / 2
        residuals[cell] = derivative / _SCORE_STEP if clipped == position else 0.0
        weighted_residual = weight[cell] * residuals[cell]
        for feature in range(len(codes)):
            gradient[codes[feature, cell]] += weighted_residual
