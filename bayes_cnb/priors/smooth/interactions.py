"""Screen the residuals for interactions between pairs of columns: equation (screen)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from bayes_cnb._runtime.compilation import Indices, Matrix, OutputTensor, compile_kernel
from bayes_cnb._runtime.threads import map_in_threads
from bayes_cnb.features.design import Design, Interaction
from bayes_cnb.features.feature import Feature
from bayes_cnb.inference.information import MAX_BLOCK_LEVELS
from bayes_cnb.io.columns import format_intervals
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.subsampling import get_sampling_keys
from bayes_cnb.priors.smooth import hyperparameters
from bayes_cnb.priors.smooth.bases import (
    FeatureBasis,
    TermKind,
    build_column_basis,
    compute_feature_sds,
    compute_tail_quantiles,
    sort_levels_by_frequency,
)
from bayes_cnb.priors.smooth.variance_components import compute_log_bayes_factor
from bayes_cnb.spells.product_limit import MIN_SPELL_COUNT, find_quantile_indices

_MAX_PARENTS = 16
_MAX_ORDINAL_GROUPS, _MAX_NOMINAL_GROUPS = 10, 48
_EVENTS_PER_GROUP_PAIR = 20
_MIN_COVERED_FRACTION = 0.3  # of the spells, in the levels that have a group each
_COSINE_COUNT = 4


@dataclass(frozen=True, eq=False)
class CoarsenedFeature:
    """A column with its levels merged into groups, and an uncorrelated basis over the groups."""

    feature_index: int
    groups: np.ndarray  # the group of each level
    labels: list[str]
    basis: np.ndarray  # groups by terms

    def encode_groups(self, likelihood: Likelihood) -> np.ndarray:
        """Return the group of each cell."""
        groups_by_code = np.pad(self.groups, (likelihood.bounds[self.feature_index], 0))
        return groups_by_code.astype(np.uint16)[likelihood.cells.codes[self.feature_index]]


type ParentPair = tuple[CoarsenedFeature, CoarsenedFeature]


class InteractionCandidate(NamedTuple):
    """Two coarsened features, and the evidence that they interact."""

    parents: ParentPair
    log_odds: float  # the posterior odds of an interaction

    def build_interaction(
        self, design: Design, likelihood: Likelihood
    ) -> tuple[Interaction, FeatureBasis]:
        """Return the derived feature and its basis.

        That is a tensor product, or for many levels an indicator of each one that is not rare.
        """
        parents = sorted(self.parents, key=lambda parent: parent.feature_index)
        indices = [parent.feature_index for parent in parents]
        name = " × ".join(design.features[index].name for index in indices)
        interaction = Interaction(
            design.make_unique_name(name),
            parents=indices,
            groups=[parent.groups.tolist() for parent in parents],
            labels=[parent.labels for parent in parents],
        )
        if len(interaction) <= MAX_BLOCK_LEVELS or min(p.basis.shape[1] for p in parents) <= 5:
            basis = np.kron(parents[0].basis, parents[1].basis)
        else:
            first, second = (parent.encode_groups(likelihood) for parent in parents)
            levels = first * len(parents[1].labels) + second
            spell_counts = likelihood.weight_scale * np.bincount(levels, likelihood.weight)
            is_common = spell_counts >= MIN_SPELL_COUNT
            basis = sparse.eye_array(len(interaction), format="csr")[:, np.flatnonzero(is_common)]
        return interaction, FeatureBasis({TermKind.INTERACTION: basis}, len(interaction))


class _Grouping(NamedTuple):
    """A partition of a feature's levels."""

    groups: np.ndarray  # the group of each level
    labels: list[str]
    feature: Feature  # has one level for each group


def coarsen_strongest_columns(
    likelihood: Likelihood, design: Design, effects: np.ndarray
) -> list[CoarsenedFeature]:
    """Return the columns with the largest `effects`, in more groups if there are more events."""
    margins, level_keys = likelihood.margins, get_sampling_keys(likelihood).levels
    event_count = likelihood.weight_scale * likelihood.weight @ likelihood.cells.spells.event
    ordinal_count = int(np.clip(event_count**0.25, 4, _MAX_ORDINAL_GROUPS))
    nominal_count = np.sqrt(event_count / _EVENTS_PER_GROUP_PAIR)
    nominal_count = int(np.clip(nominal_count, _MAX_ORDINAL_GROUPS, _MAX_NOMINAL_GROUPS))
    sds, parents = compute_feature_sds(effects, margins, design.bounds), []
    for index in np.argsort(-sds)[:_MAX_PARENTS].tolist():
        feature, rows = design.column_spans[index]
        is_ordinal = feature.ordered and len(feature.labels) >= 3
        group_count = ordinal_count if is_ordinal else nominal_count
        parents.append(
            _coarsen_feature(index, feature, margins[rows], level_keys[rows], group_count)
        )
    return [parent for parent in parents if parent]


def _coarsen_feature(
    feature_index: int,
    feature: Feature,
    margins: np.ndarray,
    level_keys: np.ndarray,
    max_group_count: int,
) -> CoarsenedFeature | None:
    """Return the coarsened feature, or None if it has one group or its groups cover few spells."""
    if feature.ordered and len(feature.labels) >= 3:
        grouping = _group_ordinal_levels(feature, margins, max_group_count)
    else:
        level_count = len(feature)
        frequent_count = level_count if level_count <= max_group_count else max_group_count - 1
        frequent_levels = np.sort(sort_levels_by_frequency(margins, level_keys)[:frequent_count])
        if margins[frequent_levels].sum() < _MIN_COVERED_FRACTION:
            return None
        grouping = _group_nominal_levels(feature, frequent_levels)
    group_margins = np.bincount(grouping.groups, margins)
    group_keys = np.bincount(grouping.groups, level_keys)
    columns = build_column_basis(grouping.feature, group_margins, group_keys, _COSINE_COUNT).columns
    if not columns:
        return None
    basis = np.hstack(list(columns.values()))
    variances, eigenvectors = linalg.eigh(basis.T @ (group_margins[:, None] * basis))
    is_retained = variances > 1e-3 * variances[-1]
    basis = basis @ eigenvectors[:, is_retained]
    return CoarsenedFeature(feature_index, grouping.groups, grouping.labels, basis)


def _group_ordinal_levels(feature: Feature, margins: np.ndarray, max_group_count: int) -> _Grouping:
    """Merge adjacent levels at quantiles. The missing and other levels remain separate groups."""
    label_count = len(feature.labels)
    special_count = len(feature) - label_count
    margins = margins[:label_count]
    split_indices = np.arange(label_count - 1)  # the last level of each group but the final one
    if len(feature) > max_group_count:
        bin_count = max(max_group_count - special_count, 2)
        quantiles = compute_tail_quantiles(bin_count)
        split_indices = np.unique(find_quantile_indices(margins, quantiles))
        split_indices = split_indices[split_indices < label_count - 1]
    groups = np.searchsorted(split_indices, np.arange(label_count))
    labels = _format_group_labels(feature, split_indices)
    values = np.arange(label_count) if feature.centres is None else feature.centres
    means = np.bincount(groups, margins * values) / np.bincount(groups, margins)
    grouped_feature = Feature(
        "", labels, special_count > 0, ordered=True, centres=means.tolist(), rare=special_count > 1
    )
    return _Grouping(
        np.append(groups, len(labels) + np.arange(special_count)),
        [*labels, *feature.levels[label_count:]],
        grouped_feature,
    )


def _format_group_labels(feature: Feature, split_indices: np.ndarray) -> list[str]:
    """Return a label for each range of levels; a range of one level keeps that level's label."""
    labels = feature.labels
    ranges = list(zip([0, *(split_indices + 1)], [*split_indices, len(labels) - 1], strict=True))
    range_labels = [f"{labels[first]} to {labels[last]}" for first, last in ranges]
    if feature.cuts is not None and len(split_indices):
        range_labels = format_intervals(np.array(feature.cuts)[split_indices])
    return [
        labels[first] if first == last else range_label
        for (first, last), range_label in zip(ranges, range_labels, strict=True)
    ]


def _group_nominal_levels(feature: Feature, frequent_levels: np.ndarray) -> _Grouping:
    """Give each of `frequent_levels` a group, and merge the remaining levels into one."""
    groups = np.full(len(feature), len(frequent_levels))
    groups[frequent_levels] = range(len(frequent_levels))
    labels = [feature.levels[level] for level in frequent_levels]
    if len(feature) > len(frequent_levels):
        labels.append("(the rest)")
    return _Grouping(groups, labels, Feature("", labels, False))


def screen_interactions(
    likelihood: Likelihood, pairs: list[ParentPair], residuals: np.ndarray, candidate_count: int
) -> list[InteractionCandidate]:
    """Return those of `pairs` whose posterior odds exceed 1, strongest first.

    `residuals` is exits by cells. The prior odds are shared among `candidate_count` pairs.
    """
    weighted = likelihood.weight_scale * likelihood.weight * residuals
    values = np.vstack([weighted, weighted * residuals]).T.copy()
    groups = {parent: parent.encode_groups(likelihood) for parent in set().union(*pairs)}
    log_prior_odds = np.log(hyperparameters.EXPECTED_INTERACTION_COUNT / candidate_count)

    def test_pair(pair: ParentPair) -> InteractionCandidate:
        first, second = pair
        sums = np.zeros((len(first.basis), len(second.basis), values.shape[1]))
        _cross_tabulate(groups[first], groups[second], values, sums)
        residual_sums, square_sums = np.split(np.moveaxis(sums, 2, 0), 2)
        gradient = first.basis.T @ residual_sums @ second.basis
        information = first.basis.T**2 @ square_sums @ second.basis**2
        log_bayes_factor = compute_log_bayes_factor(gradient, information)
        return InteractionCandidate(pair, log_prior_odds + log_bayes_factor)

    candidates = map_in_threads(test_pair, pairs, rows_per_item=2 * values.size)
    supported = [candidate for candidate in candidates if candidate.log_odds > 0]
    return sorted(supported, key=lambda candidate: -candidate.log_odds)


@compile_kernel
def _cross_tabulate(
    first_groups: Indices, second_groups: Indices, values: Matrix, sums: OutputTensor
) -> None:
    """Add each row of `values` to the entry of `sums` for its two groups."""
    for cell in range(len(values)):
        for column in range(values.shape[1]):
            sums[first_groups[cell], second_groups[cell], column] += values[cell, column]
