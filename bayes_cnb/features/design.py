"""The features of a model, among them derived ones, and the codes that encode a table."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import sparse

from bayes_cnb._runtime.compilation import (
    Codes,
    Indices,
    IntegerMatrix,
    OutputIndices,
    Vector,
    compile_kernel,
)
from bayes_cnb._runtime.errors import InputWarning, format_list, warn
from bayes_cnb._runtime.threads import map_in_threads, split_rows
from bayes_cnb.features.feature import Feature, bin_values
from bayes_cnb.io.columns import format_intervals, get_column

_BLOCK_SIZE = 1_024  # rows whose sums stay in the cache

type AnyFeature = Feature | Interaction | RiskScore


@dataclass(frozen=True)
class Interaction:
    """The product of two features whose levels are grouped. The second parent varies fastest.

    The field names are keys of saved models.
    """

    name: str
    parents: list[int]  # feature indices in the design
    groups: list[list[int]]  # for each parent, the group index of each level
    labels: list[list[str]]  # for each parent, the label of each group

    def __len__(self) -> int:
        return len(self.labels[0]) * len(self.labels[1])

    @cached_property
    def levels(self) -> list[str]:
        return [f"{first} × {second}" for first in self.labels[0] for second in self.labels[1]]

    def encode(
        self, codes: np.ndarray, bounds: np.ndarray, unseen_code: int, out: np.ndarray
    ) -> None:
        """Fill `out` from the `codes` of the preceding features, unseen if either parent is."""
        first_code = bounds[len(codes)]
        strides = (len(self.labels[1]), 1)
        offsets = np.full((2, first_code + 1), unseen_code)  # parents by codes
        for axis, parent in enumerate(self.parents):
            parent_codes = slice(bounds[parent], bounds[parent + 1])
            offsets[axis, parent_codes] = strides[axis] * np.array(self.groups[axis])
        offsets[0] += first_code
        _combine_codes(codes[self.parents[0]], codes[self.parents[1]], offsets, unseen_code, out)


@dataclass(frozen=True)
class RiskScore:
    """The sum of the `points` of a row's other levels, in right-closed bins.

    Points are multiples of a power of two, so their sum is exact in any order, and in SQL.
    The field names are keys of saved models.
    """

    name: str
    points: list[float]  # for each code before that of the first risk score; 0 for code 0
    cuts: list[float]

    def __len__(self) -> int:
        return len(self.cuts) + 1

    @cached_property
    def levels(self) -> list[str]:
        return format_intervals(np.array(self.cuts).round(3))

    def encode(
        self, codes: np.ndarray, bounds: np.ndarray, unseen_code: int, out: np.ndarray
    ) -> None:
        """Fill `out` from the `codes` of the preceding features. An unseen level adds 0 points."""
        first_code = int(bounds[len(codes)])
        bin_codes = [*range(first_code, first_code + len(self)), unseen_code]
        bin_values(sum_points(codes, np.array(self.points)), self.cuts, bin_codes, out)


def sum_points(codes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the sum of `points[codes]` over features, with 0 for a code beyond `points`."""
    return _sum_points(codes, np.append(points, 0.0))


@compile_kernel
def _sum_points(codes: Codes, points: Vector) -> np.ndarray:
    totals = np.zeros(codes.shape[1])
    max_code = np.uint16(len(points) - 1)
    for start in range(0, len(totals), _BLOCK_SIZE):
        block = totals[start : start + _BLOCK_SIZE]
        for feature in range(len(codes)):
            block_codes = codes[feature][start : start + _BLOCK_SIZE]
            for i in range(len(block)):
                block[i] += points[min(block_codes[i], max_code)]
    return totals


@compile_kernel
def _combine_codes(
    first_codes: Indices,
    second_codes: Indices,
    offsets: IntegerMatrix,
    unseen_code: int,
    out: OutputIndices,
) -> None:
    max_code = np.uint16(offsets.shape[1] - 1)
    for row in range(len(out)):
        first_offset = offsets[0, min(first_codes[row], max_code)]
        second_offset = offsets[1, min(second_codes[row], max_code)]
        out[row] = min(first_offset + second_offset, unseen_code)


@dataclass(frozen=True)
class Design:
    """The features of a model, and the layout of their levels in the stacked tables.

    Row 0 is the class prior. The levels of the columns follow, then those of the interactions, then
    those of the risk scores. The code `row_count` marks a value that is absent from training.
    """

    features: tuple[Feature, ...]  # one for each column
    interactions: tuple[Interaction, ...] = ()
    risk_scores: tuple[RiskScore, ...] = ()

    @property
    def all_features(self) -> tuple[AnyFeature, ...]:
        return (*self.features, *self.interactions, *self.risk_scores)

    @property
    def names(self) -> list[str]:
        """The names of the input columns."""
        return [feature.name for feature in self.features]

    @property
    def categorical_names(self) -> list[str]:
        """The names of the categorical input columns."""
        return [feature.name for feature in self.features if feature.cuts is None]

    @property
    def keys(self) -> list[str]:
        """A unique name for each of `all_features` that is valid in PyMC and netCDF."""
        keys = [re.sub(r"[/:]", "_", feature.name) for feature in self.all_features]
        return [key if keys.index(key) == i else f"{key}_{i}" for i, key in enumerate(keys)]

    @property
    def levels(self) -> list[tuple[str, str]]:
        """The feature name and level of each row after row 0."""
        return [(feature.name, level) for feature in self.all_features for level in feature.levels]

    @cached_property
    def bounds(self) -> np.ndarray:
        """The row offsets: feature i has the rows bounds[i]:bounds[i + 1]."""
        return np.cumsum([1, *map(len, self.all_features)])

    @property
    def row_count(self) -> int:
        return int(self.bounds[-1])

    @property
    def spans(self) -> list[tuple[AnyFeature, slice]]:
        """Each of `all_features` with the slice of its rows."""
        slices = (slice(start, stop) for start, stop in pairwise(self.bounds.tolist()))
        return list(zip(self.all_features, slices, strict=True))

    @property
    def column_spans(self) -> list[tuple[Feature, slice]]:
        """Each of `features` with the slice of its rows."""
        slices = (rows for _, rows in self.spans)
        return list(zip(self.features, slices, strict=False))

    def add_interaction(self, interaction: Interaction) -> Design:
        """Return a design with `interaction` appended. Its levels add 0 to the risk scores."""
        zeros = [0.0] * len(interaction)
        risk_scores = (replace(score, points=score.points + zeros) for score in self.risk_scores)
        return Design(self.features, (*self.interactions, interaction), tuple(risk_scores))

    def make_unique_name(self, name: str) -> str:
        """Return `name`, in as many parentheses as make it differ from every feature's name."""
        existing_names = {feature.name for feature in self.all_features}
        while name in existing_names:
            name = f"({name})"
        return name

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the codes of `frame`, features by rows. Columns are matched by name."""
        columns = [get_column(frame, name) for name in self.names]
        codes = np.empty((len(self.all_features), len(frame)), np.uint16)

        def encode_column(index: int) -> None:
            first_code = int(self.bounds[index])
            self.features[index].encode(columns[index], first_code, self.row_count, codes[index])

        map_in_threads(encode_column, range(len(columns)), len(frame))
        self._encode_derived(codes)
        return codes

    def extend_codes(self, codes: np.ndarray) -> np.ndarray:
        """Return the codes of all features, given codes of the columns with no unseen value."""
        column_count = len(self.features)
        if column_count == len(self.all_features):
            return codes[:column_count]
        extended_codes = np.empty((len(self.all_features), codes.shape[1]), np.uint16)
        extended_codes[:column_count] = codes[:column_count]
        self._encode_derived(extended_codes)
        return extended_codes

    def count_unseen(self, codes: np.ndarray) -> tuple[int, list[str]]:
        """Return the number of rows with a value absent from training, and the columns affected.

        Labels in "(other)" count only if they are significantly more frequent than in training.
        """
        column_codes = codes[: len(self.features)]
        has_unseen = column_codes.max(axis=1, initial=0) == self.row_count
        masks = {i: column_codes[i] == self.row_count for i in np.flatnonzero(has_unseen).tolist()}
        for i, feature in enumerate(self.features):
            expected_count = feature.rare * column_codes.shape[1]
            if not expected_count:
                continue
            is_other = column_codes[i] == self.bounds[i] + len(feature.labels)
            if is_other.sum() > 2 * expected_count + 3 * expected_count**0.5:
                masks[i] = is_other | masks.get(i, False)
        unseen_count = np.any([*masks.values()], axis=0).sum()
        return int(unseen_count), [self.features[i].name for i in sorted(masks)]

    def build_profile_matrix(self, margins: np.ndarray) -> sparse.csr_array:
        """Return the map from centred logits to the logits of each profile: equation (average).

        Profile 0 is the average person, and profile i is that person with level i. The level of an
        interaction includes the mean main effects of its parents, weighted by `margins`.
        """
        spans, column_count = self.spans, len(self.features)
        first_score_index = column_count + len(self.interactions)
        profile_count = int(self.bounds[first_score_index])
        matrix = sparse.lil_array((profile_count, self.row_count))
        matrix.setdiag(1.0)
        matrix[:, 0] = 1.0
        for index, interaction in enumerate(self.interactions, column_count):
            _, interaction_rows = spans[index]
            level_groups = np.indices([*map(len, interaction.labels)]).reshape(2, -1)
            for axis, parent in enumerate(interaction.parents):
                _, parent_rows = spans[parent]
                is_in_group = level_groups[axis][:, None] == interaction.groups[axis]
                weights = is_in_group * margins[parent_rows]
                matrix[interaction_rows, parent_rows] = weights / weights.sum(axis=1, keepdims=True)
        profiles = matrix.tocsr()
        for index, score in enumerate(self.risk_scores, first_score_index):
            points = profiles[:, :profile_count] @ np.array(score.points)
            score_codes = self.bounds[index] + np.searchsorted(score.cuts, points)
            indicators = (np.ones(profile_count), (range(profile_count), score_codes))
            profiles += sparse.csr_array(indicators, matrix.shape)
        return profiles

    def _encode_derived(self, codes: np.ndarray) -> None:
        """Fill in the codes of the interactions and risk scores, in place."""
        column_count = len(self.features)
        derived_features: list[Interaction | RiskScore] = [*self.interactions, *self.risk_scores]

        def encode_chunk(rows: slice) -> None:
            chunk = np.ascontiguousarray(codes[:, rows])
            for index, feature in enumerate(derived_features, column_count):
                feature.encode(chunk[:index], self.bounds, self.row_count, chunk[index])
            codes[column_count:, rows] = chunk[column_count:]

        if derived_features:
            map_in_threads(encode_chunk, split_rows(codes.shape[1]))


def warn_unseen(row_count: int, column_names: list[str]) -> None:
    """Issue an `InputWarning` about the result of `Design.count_unseen`, if it is nonzero."""
    if row_count:
        warn(
            f"{row_count:,} {'row holds' if row_count == 1 else 'rows hold'} a level or a missing "
            "value that training never saw, or a number far outside its range, in "
            f"{format_list(column_names)}. The prediction for such a row is averaged over that "
            "feature.",
            InputWarning,
        )
