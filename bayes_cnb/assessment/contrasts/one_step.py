"""The one-step estimate of a standardised curve: the mean prediction plus weighted residuals.

The residuals are those of the rows at one level, weighted to balance the table's covariates.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, sparse
from scipy.special import ndtri

from bayes_cnb._runtime.errors import InputError, format_list
from bayes_cnb._runtime.threads import split_rows
from bayes_cnb.assessment.evaluation.groups import factorize_persons
from bayes_cnb.features.cells import Cells
from bayes_cnb.features.design import Design
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.marginal import Measure
from bayes_cnb.forecast.predictions import predict_risk_score
from bayes_cnb.forecast.uncertainty import approximate_posterior
from bayes_cnb.io.columns import get_column, to_numbers
from bayes_cnb.likelihood.prediction import predict_probability
from bayes_cnb.spells.product_limit import factorize_sorted, find_quantile_indices

_MAX_DISCRETE_VALUES = 10  # a numeric feature with more values is compared through a kernel
_BANDWIDTH_FACTOR = 2.34  # Silverman's rule for the Epanechnikov kernel
_MAX_COVARIATES = 1_000
_INDICATOR_SCALE = 2.0  # gives a balanced binary covariate the variance of a normal score, 1
_RIDGE_PENALTY = 20.0  # in rows: imbalance is reduced by about this / (this + rows at risk)
_MAX_CLUSTERS = 20_000  # more persons are merged with random signs; the SE's error is then 0.5%
_LEVERAGE_SAMPLE_SIZE, _MAX_LEVERAGE = 2_000, 0.5
_MIN_SURVIVAL = 1e-12
_BEFORE_START = -1.0  # so that a spell of duration 0 is at risk
_DIFFERENCE_STEP = 1e-3


class Arm(NamedTuple):
    """One level, and the rows whose outcomes inform it."""

    level: Hashable
    code: int
    rows: np.ndarray
    kernel: np.ndarray  # each row's weight: 1, unless the feature is continuous
    offsets: np.ndarray  # each row's distance from the level, in bandwidths


class Treatment:
    """The feature at `index` of `design`, whose levels are compared, in a table with outcomes."""

    def __init__(self, design: Design, index: int, frame: pd.DataFrame, cells: Cells) -> None:
        self.design, self.index, self.feature = design, index, design.features[index]
        self.frame, self.codes, self.spells = frame, cells.codes, cells.spells
        self.values = self.read_values(index)
        self.distinct_values = np.unique(self.values[~np.isnan(self.values)])
        has_many_values = len(self.distinct_values) > _MAX_DISCRETE_VALUES
        self.is_continuous = self.feature.cuts is not None and has_many_values

    def read_values(self, index: int) -> np.ndarray:
        """Return each row's number or label code in the feature at `index`; NaN if it has none."""
        feature, codes = self.design.features[index], self.codes[index]
        values = codes if feature.cuts is None else to_numbers(get_column(self.frame, feature.name))
        return np.where(codes < self.design.bounds[index] + len(feature.labels), values, np.nan)

    def list_levels(self) -> list[Hashable]:
        """Return the levels as the table spells them, or the outer quartiles if continuous."""
        rows = np.flatnonzero(~np.isnan(self.values))
        rows = rows[np.argsort(self.values[rows], kind="stable")]
        if self.is_continuous:
            rows = rows[find_quantile_indices(self.spells.weight[rows], [0.25, 0.75])]
        values, first_indices = np.unique(self.values[rows], return_index=True)
        if self.feature.cuts is not None:
            return [_parse_number(value, self.feature.name) for value in values]
        return get_column(self.frame, self.feature.name).iloc[rows[first_indices]].tolist()

    def build_arm(self, level: Hashable) -> Arm:
        """Return the rows at `level`, or for a continuous feature, those near it in rank."""
        if self.feature.cuts is not None:
            level = _parse_number(level, self.feature.name)
        column, codes = pd.Series([level], name=self.feature.name), np.empty(1, np.uint16)
        self.feature.encode(column, self.design.bounds[self.index], self.design.row_count, codes)
        value = codes[0] if self.feature.cuts is None else column.item()
        if not self.is_continuous:
            offsets = np.where(self.values == value, 0.0, np.nan)
        elif self.distinct_values[0] <= value <= self.distinct_values[-1]:
            scores = _compute_normal_scores(self.values, self.spells.weight)
            level_score = np.interp(value, self.distinct_values, np.unique(scores[scores < np.inf]))
            # Between tied values, the bandwidth must reach the neighbours on both sides.
            gap = np.nanmin(np.abs(scores - level_score))
            bandwidth = max(_BANDWIDTH_FACTOR * self.spells.weight.sum() ** -0.2, 3 * gap)
            offsets = (scores - level_score) / bandwidth
        else:
            raise InputError(
                f"`reference` and `levels` must lie in the range of {self.feature.name!r}, from "
                f"{self.distinct_values[0]:g} to {self.distinct_values[-1]:g}: found {level!r}."
            )
        rows = np.flatnonzero(np.abs(offsets) < 1)
        if len(rows) == 0:
            raise InputError(
                f"`reference` and `levels` must be levels of {self.feature.name!r} in the model "
                f"and in the table: found {level!r}. Use {format_list(self.list_levels())}."
            )
        return Arm(level, int(codes[0]), rows, 1 - offsets[rows] ** 2, offsets[rows])

    def assign_level(self, arm: Arm, rows: slice | np.ndarray) -> np.ndarray:
        """Return the codes of `rows` at the level of `arm`, with the derived features updated."""
        codes = self.codes[:, rows].copy()
        codes[self.index] = arm.code
        return self.design.extend_codes(codes)


class ArmEstimate(NamedTuple):
    """A measure at each time, if every row had one level."""

    values: np.ndarray  # NaN past the arm's follow-up
    influence: np.ndarray  # clusters by times; the sum of its squares is the variance
    sample_size: float  # the effective number of persons in the arm


@dataclass(frozen=True)
class OneStepEstimator:
    """Equation (one-step) on one table."""

    fitted: Fitted
    treatment: Treatment
    covariates: sparse.csr_array
    measure: Measure
    has_frequency_weights: bool

    @cached_property
    def cluster_matrix(self) -> sparse.csc_array:
        """Clusters by rows: sums of squares of its products are cluster-robust variances."""
        weights = self.treatment.spells.weight
        persons = factorize_persons(self.treatment.spells.person, len(weights))
        if self.has_frequency_weights:  # a person's only row stands for independent spells
            weights = np.where(np.bincount(persons)[persons] == 1, np.sqrt(weights), weights)
        signs = np.random.default_rng(0).choice([-1, 1], persons.max() + 1)[persons]
        coordinates = persons % _MAX_CLUSTERS, np.arange(len(weights))
        return sparse.csc_array((signs * weights, coordinates))

    @cached_property
    def leverage(self) -> float:
        """The mean leverage of a row: its prediction's posterior variance over its outcome's."""
        codes = self.treatment.codes
        codes = np.ascontiguousarray(codes[:, :: codes.shape[1] // _LEVERAGE_SAMPLE_SIZE + 1])
        query = self.measure.build_queries(codes.shape[1])[0]
        query = query._replace(times=query.times[-1:])
        posterior = approximate_posterior(self.fitted, codes, query)
        leverages = posterior.shared_variance * posterior.median * (1 - posterior.median)
        return float(np.minimum(leverages, _MAX_LEVERAGE).mean())

    def estimate(self, arm: Arm) -> ArmEstimate:
        weights, clusters = self.treatment.spells.weight, self.cluster_matrix
        nodes = self.measure.nodes
        total = cluster_totals = targets = np.zeros(1)
        for rows in split_rows(len(weights)):
            curves = self._predict_curves(self.treatment.assign_level(arm, rows), nodes)
            total = total + weights[rows] @ curves
            cluster_totals = cluster_totals + [clusters[:, rows] @ curve for curve in curves]
            targets = targets + self.covariates[rows].T @ (weights[rows, None] * curves[0])
        corrections, arm_clusters = self._compute_corrections(arm, targets), clusters[:, arm.rows]
        mean = (total + weights[arm.rows] @ corrections)[:, None] / weights.sum()
        corrections /= 1 - self.leverage  # fitted residuals are too small: the HC3 correction
        cluster_totals += [arm_clusters @ correction for correction in corrections]
        influence = (cluster_totals - clusters.sum(axis=1)[:, None] * mean) / weights.sum()

        spells = self.treatment.spells[arm.rows]
        follow_up = spells.duration.max()
        if not spells.event[spells.duration == follow_up].all():
            mean[..., nodes > follow_up] = np.nan
        mean = mean.clip(0, 1)
        [values] = self.measure.evaluate(mean)
        perturbed_values = self.measure.evaluate(mean + _DIFFERENCE_STEP * influence)
        sample_size = (spells.weight @ arm.kernel) ** 2 / np.sum((arm_clusters @ arm.kernel) ** 2)
        return ArmEstimate(values, (perturbed_values - values) / _DIFFERENCE_STEP, sample_size)

    def _predict_curves(self, codes: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the model's curves, queries by rows by `times`, with positive survival."""
        predictor, row_count = self.fitted.predictors.point, codes.shape[1]
        queries = [query._replace(times=times) for query in self.measure.build_queries(row_count)]
        curves = np.vstack([predict_probability(predictor, codes, query) for query in queries])
        curves[0] = np.maximum(curves[0], _MIN_SURVIVAL)
        return curves

    def _compute_corrections(self, arm: Arm, targets: np.ndarray) -> np.ndarray:
        """Return each row's weighted residuals up to each node, queries by rows by nodes.

        `targets` holds the table's totals of the covariates times the predicted survival.
        """
        measure, spells = self.measure, self.treatment.spells[arm.rows]
        origin = _BEFORE_START if measure.elapsed is None else measure.elapsed
        bounds = np.append(origin, measure.nodes)
        entry = np.where(spells.entry_times > 0, spells.entry_times, origin)
        entry = entry.clip(origin, bounds[-1])
        end = spells.duration.clip(origin, bounds[-1])
        codes = self.treatment.assign_level(arm, arm.rows)
        curves = self._predict_curves(codes, bounds).transpose(2, 0, 1)
        at_entry, at_end = self._predict_curves(codes, np.c_[entry, end]).transpose(2, 0, 1)
        outcomes = np.zeros(at_end.shape)
        outcomes[1:] = spells.exit == measure.exit

        covariates = self.covariates[arm.rows]
        balancer = _Balancer(covariates, arm, spells.weight)
        targets = np.column_stack([self.treatment.spells.weight @ self.covariates, targets])
        # A censored row's exposure is the fraction of the step's pooled hazard that it spans.
        positions = self._compute_positions(bounds)
        entry_positions = self._compute_positions(entry)
        end_positions = np.where(spells.event, np.inf, self._compute_positions(end))
        corrections = np.zeros(curves.shape)
        for step in np.flatnonzero(np.diff(bounds)):
            start, stop = bounds[step : step + 2]
            is_at_risk = (entry < stop) & (end > start)
            low, high = positions[step : step + 2]
            spans = end_positions.clip(low, high) - entry_positions.clip(low, high)
            previous = corrections[step]
            target = targets[:, step] + (spells.weight * previous[0]) @ covariates
            row_weights = balancer.solve(is_at_risk * spans / (high - low), target)

            before, after = curves[step], curves[step + 1]
            expected = _condition(after, np.where(entry > start, at_entry, before))
            observed = _condition(after, np.where(end < stop, at_end, after))
            observed = np.where(spells.event & (spells.duration <= stop), outcomes, observed)
            corrections[step + 1] = is_at_risk * row_weights * (observed - expected)
            corrections[step + 1] += previous[0] * _condition(after, before)
            corrections[step + 1, 1:] += previous[1:]
        return corrections[1:].transpose(1, 2, 0)

    def _compute_positions(self, times: np.ndarray) -> np.ndarray:
        """Return the pooled cumulative hazard, plus a small term that makes it increase."""
        curve = self.measure.pooled_curve
        return curve.get_cumulative_hazard(times) + 1e-6 * times / (curve.times[-1] or 1)


class _Balancer:
    """Solves equation (balance) for a sequence of risk sets, with an updated Gram matrix."""

    def __init__(self, covariates: sparse.csr_array, arm: Arm, weights: np.ndarray) -> None:
        # Balancing the offsets at 0 makes the kernel smoother local linear.
        offsets = sparse.csr_array(_RIDGE_PENALTY**0.5 * arm.offsets[:, None])
        self.terms = sparse.hstack([covariates, offsets], format="csr")
        self.kernel, self.weights = arm.kernel, weights * arm.kernel
        self.exposures = np.zeros(len(weights))
        self.gram = np.diag([0, *[_RIDGE_PENALTY] * covariates.shape[1]])

    def solve(self, exposures: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Return row weights under which the exposed rows' covariates sum to about `target`."""
        changes = (exposures - self.exposures) * self.weights
        if len(rows := np.flatnonzero(changes)):
            terms = self.terms[rows]
            weighted_terms = terms.copy()
            weighted_terms.data *= np.repeat(changes[rows], np.diff(terms.indptr))
            self.gram += (terms.T @ weighted_terms).toarray()
        self.exposures, gram = exposures, self.gram.copy()
        gram[0, 0] = max(gram[0, 0], min(self.weights.max(), 1))  # the risk set may be empty
        coefficients = linalg.cho_solve(linalg.cho_factor(gram), np.append(target, 0))
        return self.kernel * (self.terms @ coefficients)


def build_covariates(fitted: Fitted, treatment: Treatment, reference: Arm) -> sparse.csr_array:
    """Return an intercept, and terms of the model's risk and of the other features, by row.

    A number is read from the table, because balance on its bins would leave some confounding.
    """
    weights = treatment.spells.weight
    risks = predict_risk_score(fitted, treatment.assign_level(reference, slice(None)))
    blocks = [sparse.csc_array(np.ones((len(weights), 1))), _expand_numbers(risks, weights)]
    for index, feature in enumerate(treatment.design.features):
        if index == treatment.index:
            continue
        if feature.cuts is None or len(feature) <= 2:
            _, columns = factorize_sorted(treatment.codes[index])
            values = np.full(len(columns), _INDICATOR_SCALE)
            blocks.append(sparse.csc_array((values, (np.arange(len(columns)), columns))))
        else:
            blocks.append(_expand_numbers(treatment.read_values(index), weights))
    covariates = sparse.hstack(blocks, format="csc")
    # Beyond the limit, the rarest levels are balanced only through the risk.
    frequencies = weights @ (covariates != 0)
    order = np.argsort(-frequencies.round(6), kind="stable")[:_MAX_COVARIATES]
    return covariates[:, order[frequencies[order] > 0]].tocsr()


def _condition(later_curves: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """Return `later_curves` given survival to the time of `curves`. Both are queries by rows."""
    masses = np.vstack([later_curves[:1], later_curves[1:] - curves[1:]])
    return (masses / curves[0]).clip(0, 1)


def _compute_normal_scores(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the normal quantile of each value's weighted mid-rank. NaN stays NaN."""
    is_present, scores = ~np.isnan(values), np.full(len(values), np.nan)
    _, indices = factorize_sorted(values[is_present])
    totals = np.bincount(indices, weights[is_present])
    scores[is_present] = ndtri((np.cumsum(totals) - totals / 2) / totals.sum())[indices]
    return scores


def _parse_number(level: Any, name: str) -> float:
    """Return `level` as a Python number: an int if it is whole."""
    try:
        value = float(level)
    except TypeError, ValueError:
        raise InputError(
            f"`reference` and `levels` must be numbers, as {name!r} is numeric: found {level!r}."
        ) from None
    return int(value) if value.is_integer() else value


def _expand_numbers(values: np.ndarray, weights: np.ndarray) -> sparse.csc_array:
    """Return the first two Hermite polynomials of the normal scores, and a missing indicator."""
    scores = _compute_normal_scores(values, weights)
    terms = [scores, (scores**2 - 1) / np.sqrt(2), _INDICATOR_SCALE * np.isnan(scores)]
    return sparse.csc_array(np.nan_to_num(np.column_stack(terms)))
