"""The PyTensor back end of the weight table, with the uncertainty of the baseline hazard.

The knots are grouped into segments, and the events of each segment are reweighted by a smooth
function of a standard normal variable, as in the Bayesian bootstrap. At 0, the weight table is the
point estimate. No likelihood reads these variables, so a sampler draws them independently.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from bayes_cnb.likelihood.baseline import BaselineHazard

# Each interval has 1.5·√events segments per exit, within a budget that all intervals share.
_SEGMENTS_PER_ROOT_EVENT = 1.5
_MIN_SEGMENT_LIMIT, _MAX_SEGMENT_LIMIT, _SEGMENT_BUDGET = 4, 16, 64


@dataclass(frozen=True)
class SymbolicBaseline:
    """Rows of the weight table as expressions, which share one random variable of `model`."""

    baseline: BaselineHazard
    model: pm.Model
    name: str  # of the random variable, which is added when a prediction first depends on it

    def build_weights(
        self, indices: np.ndarray, probabilities: TensorVariable
    ) -> tuple[TensorVariable, TensorVariable]:
        """Return the class weights and the tail hazards at the knot `indices`, for `probabilities`.

        They are constant on the edges, and for probabilities that depend on no random variable.
        """
        grid, weights = self.baseline.grid, self.baseline.weights
        is_fixed = set(self.model.free_RVs).isdisjoint(ancestors([probabilities]))
        if is_fixed or np.isin(indices, grid.edge_indices).all():
            tail_hazards = weights.get_rows(indices).tail_hazards
            return pt.as_tensor(weights.get_survival_weights(indices)), pt.as_tensor(tail_hazards)

        intervals = weights.get_rows(indices).interval[:, None]
        knot_indices = np.arange(1, len(grid.knots) + 1)
        in_interval = np.searchsorted(grid.edges, grid.knots) == intervals
        is_later = knot_indices > np.minimum(indices, grid.tail_start)[:, None]
        # A fraction is 0 at the end of an interval, and restarts from 1.
        masses = -np.diff(weights.fractions[0], axis=0)
        masses[grid.edge_indices[1:-1]] += 1
        later_masses = self._sum_reweighted(masses, in_interval & is_later)
        fractions = (later_masses / self._sum_reweighted(masses, in_interval))[:, grid.class_exits]
        is_current = grid.class_intervals == intervals
        class_weights = fractions * is_current + (grid.class_intervals > intervals)
        tail_increments = np.diff(weights.tail_hazards[0], axis=0)
        is_reached = knot_indices <= indices[:, None]
        return class_weights, self._sum_reweighted(tail_increments, is_reached)

    def _sum_reweighted(self, values: np.ndarray, knot_masks: np.ndarray) -> TensorVariable:
        """Return the reweighted sum of `values`, knots by exits, over each of `knot_masks`."""
        segments, multipliers = self._segments, self._multipliers
        exit_membership = np.zeros((segments.max() + 1, segments.shape[1]))
        exit_membership[segments, np.arange(segments.shape[1])] = 1
        sums = [np.bincount(segments.ravel(), (values.T * mask).T.ravel()) for mask in knot_masks]
        return (multipliers * np.array(sums)) @ exit_membership

    @cached_property
    def _segments(self) -> np.ndarray:
        """The segment of each knot and exit. Segments are shortest at the ends of an interval."""
        grid, counts = self.baseline.grid, self.baseline.hazard_posterior.shape
        intervals = np.searchsorted(grid.edges, grid.knots)
        by_interval = pd.DataFrame(counts).groupby(intervals)
        totals = by_interval.transform("sum").to_numpy() + 1e-9
        quantiles = (by_interval.cumsum().to_numpy() - counts / 2) / totals
        limit = np.clip(_SEGMENT_BUDGET // len(grid.edges), _MIN_SEGMENT_LIMIT, _MAX_SEGMENT_LIMIT)
        segment_counts = np.minimum(np.ceil(_SEGMENTS_PER_ROOT_EVENT * np.sqrt(totals)), limit)
        ranks = (segment_counts * np.arccos(1 - 2 * quantiles) / np.pi).astype(int)
        classes = intervals[:, None] * grid.exit_count + np.arange(grid.exit_count)
        return np.unique(classes * (limit + 1) + ranks, return_inverse=True)[1]

    @cached_property
    def _multipliers(self) -> TensorVariable:
        """Equation (gamma) for each segment, relative to its mean, by the square-root transform."""
        counts = np.bincount(self._segments.ravel(), self.baseline.hazard_posterior.shape.ravel())
        with self.model:
            noise = pm.Normal(self.name, shape=len(counts))
        return (1 + noise / (2 * np.sqrt(np.maximum(counts, 1)))) ** 2
