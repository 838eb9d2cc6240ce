"""The scoring table: the model's logits and weight table as one DataFrame (docs/export.md)."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_cnb._runtime.errors import InputError
from bayes_cnb.features.design import Design, Interaction, RiskScore
from bayes_cnb.features.feature import NUMBER_PATTERN, Feature
from bayes_cnb.forecast.fitted import Fitted, describe_truncation
from bayes_cnb.io.columns import format_number
from bayes_cnb.likelihood.baseline import WeightTable
from bayes_cnb.spells.time_units import convert_to_unit

type Row = dict[str, object]

_KEY_COLUMNS = ["kind", "feature", "level", "above", "up_to"]
_BASIC_KINDS = ["prior", "label", "bin", "missing", "horizon"]


class PointSum(NamedTuple):
    """A derived feature as a binned sum of points: level i if cuts[i] < sum ≤ cuts[i + 1]."""

    points: np.ndarray  # for each row of the stacked tables
    cuts: np.ndarray
    rows: slice  # of the feature's own levels in the stacked tables


def build_point_sums(design: Design) -> list[PointSum]:
    """Return a `PointSum` for each interaction, and then for each risk score."""
    point_sums = []
    for feature, rows in design.spans:
        points = np.zeros(design.row_count)
        if isinstance(feature, Interaction):
            strides, level_count = (len(feature.labels[1]), 1), len(feature)
            # Each parent adds `level_count`, so that one parent alone reaches no level.
            for axis, parent in enumerate(feature.parents):
                _, parent_rows = design.spans[parent]
                points[parent_rows] = level_count + strides[axis] * np.array(feature.groups[axis])
            cuts = 2 * level_count - 0.5 + np.arange(level_count + 1)
            point_sums.append(PointSum(points, cuts, rows))
        elif isinstance(feature, RiskScore):
            points[: len(feature.points)] = feature.points
            point_sums.append(PointSum(points, np.r_[-np.inf, feature.cuts, np.inf], rows))
    return point_sums


def build_scoring_table(fitted: Fitted, times: ArrayLike | None = None) -> pd.DataFrame:
    """Return rows of logits, then rows of weights for `times`, by default the edges."""
    grid, weights = fitted.grid, fitted.baseline.weights
    if fitted.baseline.min_elapsed:
        raise InputError(
            f"{describe_truncation(fitted)}. A scoring table counts from the start of a spell, so "
            "export SQL instead, with `elapsed`."
        )
    if times is None:
        horizons = grid.edges[grid.edges <= grid.follow_up]
    else:
        horizons = grid.validate_horizons(convert_to_unit(times, fitted.unit))

    rows = [*_build_logit_rows(fitted), *_generate_horizon_rows(weights, horizons)]
    table = pd.DataFrame([*rows, *_generate_tail_rows(weights, np.unique(horizons))])
    table = table.reindex(columns=list(dict.fromkeys([*_KEY_COLUMNS, *table])))
    table[["above", "up_to"]] = table[["above", "up_to"]].replace([-np.inf, np.inf], np.nan)
    # Without a `kind` column, a program that implements only the basic steps fails visibly.
    return table if _is_basic(table) else table.rename(columns={"kind": "rule"})


def _build_logit_rows(fitted: Fitted) -> list[Row]:
    """Return one row for each row of the stacked tables, with its logits and points."""
    design, point_sums = fitted.design, build_point_sums(fitted.design)
    rows: list[Row] = [{"kind": "prior"}]
    for feature in design.features:
        rows += _generate_level_rows(feature)
    derived_features = design.all_features[len(design.features) :]
    for derived, point_sum in zip(derived_features, point_sums, strict=True):
        rows += [
            {"kind": "sum", "feature": derived.name, "level": level, "above": low, "up_to": high}
            for level, (low, high) in zip(derived.levels, pairwise(point_sum.cuts), strict=True)
        ]
    points = np.reshape([point_sum.points for point_sum in point_sums], (-1, design.row_count)).T
    for row, logits, row_points in zip(rows, fitted.tables, points, strict=True):
        row |= _enumerate_columns("class", logits) | _enumerate_columns("points", row_points)
    return rows


def _generate_level_rows(feature: Feature) -> Iterator[Row]:
    lower_limit, upper_limit = feature.limits or (-np.inf, np.inf)
    cuts = [np.nextafter(lower_limit, -np.inf), *(feature.cuts or []), upper_limit]
    kinds = ["label" if feature.cuts is None else "bin"] * len(feature.labels)
    kinds += ["other"] * bool(feature.rare) + ["missing"] * feature.has_missing
    for index, (kind, level) in enumerate(zip(kinds, feature.levels, strict=True)):
        bounds = {"above": cuts[index], "up_to": cuts[index + 1]} if kind == "bin" else {}
        yield {"kind": kind, "feature": feature.name, "level": level, **bounds}


def _generate_horizon_rows(weights: WeightTable, horizons: np.ndarray) -> Iterator[Row]:
    """Yield each horizon's class weights. In the tail, they are those of the last edge."""
    for horizon, knot_index in zip(horizons, weights.grid.count_knots(horizons), strict=True):
        level = format_number(horizon)
        yield _build_row("horizon", "class", weights.get_survival_weights(knot_index), level=level)
        for exit_index, exit in enumerate(weights.grid.exits):
            incidence_weights = weights.get_incidence_weights(knot_index, exit_index)
            yield _build_row("incidence", "class", incidence_weights, feature=exit, level=level)


def _generate_tail_rows(weights: WeightTable, sorted_horizons: np.ndarray) -> Iterator[Row]:
    """Yield the terms of equations (ratio) and (tail), if any horizon is in the tail.

    Each increment of the tail hazard is labeled with the first horizon that it affects.
    """
    grid, tail, hazard_rows = weights.grid, weights.tail, []
    index_ranges = pairwise([0, *grid.count_knots(sorted_horizons)])
    for level, (start, stop) in zip(map(format_number, sorted_horizons), index_ranges, strict=True):
        increments = weights.get_tail_steps(start, stop).increments
        if len(increments) and not grid.exits:
            increments = increments.sum(axis=0, keepdims=True)  # only competing exits need steps
        hazard_rows += [_build_row("hazard", "exit", values, level=level) for values in increments]
    if hazard_rows:
        indicators, exits = np.eye(grid.class_count), grid.exits or [None]
        for exit, indicator in zip(exits, indicators[tail.reference_classes], strict=True):
            yield _build_row("ending", "class", indicator, feature=exit)
        yield _build_row("later", "class", indicators[tail.later_classes].sum(axis=0))
        yield _build_row("floor", "exit", tail.ratio_floors)
        yield from hazard_rows


def _build_row(kind: str, prefix: str, values: np.ndarray, **keys: object) -> Row:
    return {"kind": kind} | keys | _enumerate_columns(prefix, values)


def _enumerate_columns(prefix: str, values: np.ndarray) -> Row:
    return {f"{prefix}_{number}": value for number, value in enumerate(values.tolist(), 1)}


def _is_basic(table: pd.DataFrame) -> bool:
    """Return whether steps 1, 2 and 4 of docs/export.md suffice to score with `table`."""
    labels = table["level"][table["kind"] == "label"]
    # A CSV file escapes a label that a spreadsheet would evaluate with a leading apostrophe.
    has_escaped_label = any(
        label.startswith(tuple("=+-@")) and not NUMBER_PATTERN.fullmatch(label) for label in labels
    )
    return bool(table["kind"].isin(_BASIC_KINDS).all()) and not has_escaped_label
