"""Partition spells into groups, and estimate and compare means with cluster-robust errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtri

from bayes_cnb._runtime.errors import MAX_LEVELS, check_limit
from bayes_cnb.features.column_statistics import count_values
from bayes_cnb.features.design import Design
from bayes_cnb.features.levels import make_feature, make_quantile_resolution
from bayes_cnb.io.columns import get_column
from bayes_cnb.spells.parsing import align_column

type Values = np.ndarray | float

_Z_95 = 1.959964  # the 97.5% quantile of the standard normal distribution

MIN_GROUP_SIZE = 30  # a smaller group could identify a person
_BIN_COUNT = 5  # for a numeric column with many values

type Grouping = str | Sequence[str] | ArrayLike


class Statistic(NamedTuple):
    """An estimate and its standard error; arrays if there is one for each group."""

    value: Values
    standard_error: Values
    sample_size: Values | None = None  # set for a proportion only
    limits: tuple[float, float] = (-np.inf, np.inf)  # of the values that the estimand can take

    @property
    def interval(self) -> tuple[Values, Values]:
        """The 95% confidence interval: Wilson's for a proportion, and otherwise Wald's."""
        value, standard_error, sample_size, limits = self
        if sample_size is None:
            margin = _Z_95 * standard_error
            return np.clip(value - margin, *limits), np.clip(value + margin, *limits)
        unit_variance = value * (1 - value)
        with np.errstate(divide="ignore", invalid="ignore"):
            has_variance = unit_variance * standard_error > 1e-12
            implied_size = unit_variance / np.square(standard_error)
            shrinkage = _Z_95**2 / np.where(has_variance, implied_size, sample_size)
            center = (value + shrinkage / 2) / (1 + shrinkage)
            half_width = np.sqrt(shrinkage * (unit_variance + shrinkage / 4)) / (1 + shrinkage)
        return np.clip(center - half_width, 0, value), np.clip(center + half_width, value, 1)

    def with_limits(self, lower: float, upper: float) -> Statistic:
        """Return the statistic with its interval clipped to these limits."""
        return self._replace(limits=(lower, upper))

    def to_columns(self, name: str) -> dict[str, Values]:
        """Return the estimate and its confidence limits, keyed by column name."""
        lower, upper = self.interval
        prefix = "" if name == "observed" else f"{name}_"
        return {name: self.value, f"{prefix}lower": lower, f"{prefix}upper": upper}


@dataclass(frozen=True)
class Sample:
    """A sampling design in which the rows of one `person` form a cluster.

    If `person` is None, `weight` holds frequency weights. If `group` is set, every method returns
    one value for each group. Persons and groups are numbered from 0.
    """

    weight: np.ndarray
    person: np.ndarray | None = None
    group: np.ndarray | None = None

    def compute_total(self, values: Values) -> Values:
        weighted = self.weight * values
        return weighted.sum() if self.group is None else np.bincount(self.group, weighted)

    def compute_size(self, membership: Values) -> Values:
        """Return the number of spells in a subpopulation. Sampling weights count as rows."""
        size = self.compute_total(membership)
        if self.person is None:
            return size
        return size * self.compute_total(1.0) / self.compute_total(self.weight)

    def compute_standard_error(self, influence: np.ndarray) -> Values:
        """Return the standard error of the weighted total of `influence`, whose mean is 0."""
        if self.person is None:
            return np.sqrt(self.compute_total(influence**2))
        if self.group is None:
            person_totals = np.bincount(self.person, self.weight * influence)
            return np.sqrt(np.sum(person_totals**2))
        row_clusters, cluster_groups = self._clusters
        cluster_totals = np.bincount(row_clusters, self.weight * influence)
        return np.sqrt(np.bincount(cluster_groups, cluster_totals**2))

    def estimate_mean(self, values: np.ndarray, membership: Values = 1.0) -> Statistic:
        """Return the mean of `values` in the subpopulation with these `membership` weights."""
        size = self.compute_total(membership)
        size = np.where(size > 1e-9 * self.compute_total(1.0), size, np.nan)
        mean = self.compute_total(values * membership) / size
        residuals = values - (mean if self.group is None else mean[self.group])
        return Statistic(mean, self.compute_standard_error(residuals * membership) / size)

    def estimate_proportion(self, values: np.ndarray, membership: Values = 1.0) -> Statistic:
        """Return `estimate_mean` of indicators or their pseudo-values, with the effective size."""
        mean = self.estimate_mean(values, membership)
        size = self.compute_size(membership)
        return Statistic(np.clip(mean.value, 0, 1), mean.standard_error, size)

    @cached_property
    def _clusters(self) -> tuple[np.ndarray, np.ndarray]:
        """The index of each row's (person, group) cluster, and the group of each cluster."""
        assert self.person is not None and self.group is not None
        group_count = int(self.group.max()) + 1
        row_clusters, cluster_keys = pd.factorize(self.person * group_count + self.group)
        return row_clusters, cluster_keys % group_count


def factorize_persons(id_hashes: np.ndarray | None, row_count: int) -> np.ndarray:
    """Return each row's person index. A row with no id (hash 0) gets a unique index."""
    if id_hashes is None:
        return np.arange(row_count)
    has_id = id_hashes != 0
    person = np.empty(row_count, np.int64)
    person[has_id], unique_ids = pd.factorize(id_hashes[has_id])
    person[~has_id] = len(unique_ids) + np.arange(row_count - has_id.sum())
    return person


def split_by_group(group: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each group, in order of group index."""
    # NumPy's stable sort is a radix sort for integers of at most 16 bits.
    order = np.argsort(group.astype(np.min_scalar_type(int(group.max()))), kind="stable")
    return np.split(order, np.cumsum(np.bincount(group))[:-1])


class Groups(NamedTuple):
    """A partition of the rows, with the small groups suppressed."""

    name: str
    levels: list[str]
    codes: np.ndarray  # each row's index in `levels`; len(levels) if its group is suppressed
    suppressed_count: int  # of groups


def parse_group_columns(by: str, columns: Sequence[object] | pd.Index) -> list[str]:
    """Return `[by]` if it is in `columns`, and otherwise its parts between plus signs."""
    return [by] if by in columns else [name.strip() for name in by.split("+")]


def build_groups(
    frame: pd.DataFrame,
    by: Grouping,
    min_size: int = MIN_GROUP_SIZE,
    person: np.ndarray | None = None,
) -> Groups:
    """Partition `frame` by a column name, by several names, or by a value for each row.

    A numeric column with many values is cut at its quintiles. The rows of one `person` count once
    toward `min_size`.
    """
    columns = _get_group_columns(frame, by)
    codes, group_levels = np.zeros(len(frame), np.int64), [list[str]()]
    for column in columns:
        counts = count_values(column, None, is_categorical=False)
        feature = make_feature(counts, make_quantile_resolution(_BIN_COUNT))
        levels = feature.levels
        check_limit(len(levels), MAX_LEVELS, "groups", "Group by a column with fewer values.")
        [level_codes] = Design((feature,)).encode(column.to_frame(feature.name)) - 1
        codes, keys = pd.factorize(codes * len(levels) + level_codes, sort=True)
        group_levels = [
            [*group_levels[key // len(levels)], levels[key % len(levels)]] for key in keys
        ]
    group_count, member_codes = len(group_levels), codes
    if person is not None:
        member_codes = pd.unique(person * group_count + codes) % group_count
    is_reported = np.bincount(member_codes) >= min_size
    reported_codes = np.where(is_reported, np.cumsum(is_reported) - 1, is_reported.sum())
    return Groups(
        name=" + ".join(str(column.name) for column in columns),
        levels=[", ".join(group_levels[code]) for code in np.flatnonzero(is_reported)],
        codes=reported_codes[codes],
        suppressed_count=int((~is_reported).sum()),
    )


def _get_group_columns(frame: pd.DataFrame, by: Grouping) -> list[pd.Series]:
    if isinstance(by, str):
        return [get_column(frame, name) for name in parse_group_columns(by, frame.columns)]
    if isinstance(by, list | tuple) and len(by) != len(frame):
        return [get_column(frame, name) for name in by]
    return [align_column(by, frame.index, "group")]


def flag_significant_groups(statistic: Statistic, sizes: Values, alpha: float) -> np.ndarray:
    """Return whether each group differs from the others, by a two-sided z-test at level `alpha`.

    A group's variance is at least the pooled variance scaled to its size, because a small group
    can have a sample rate of 0 or 1, and so a sample variance of 0.
    """
    is_finite = np.isfinite(statistic.value) & np.isfinite(statistic.standard_error)
    if is_finite.sum() < 2:
        return np.zeros(len(is_finite), bool)
    values = np.where(is_finite, statistic.value, 0)
    standard_errors = np.where(is_finite, statistic.standard_error, 0)
    sizes = np.where(is_finite, sizes, 0)
    fractions = np.maximum(sizes / np.sum(sizes), 1e-300)
    pooled_variance = np.sum((fractions * standard_errors) ** 2)
    variances = np.maximum(standard_errors**2, pooled_variance / fractions)
    other_variances = np.sum(fractions**2 * variances) - fractions**2 * variances
    contrasts = values - fractions @ values
    contrast_errors = np.sqrt((1 - fractions) ** 2 * variances + other_variances)
    return is_finite & (np.abs(contrasts) > ndtri(1 - alpha / 2) * contrast_errors + 1e-9)
