"""Plots of effects: a forest plot for categorical features, and a curve for each numeric one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from bayes_cnb.assessment import plots
from bayes_cnb.assessment.evaluation.groups import MIN_GROUP_SIZE
from bayes_cnb.assessment.plots import BLUE, GREY, X_LABEL_WIDTH, wrap_label, wrap_labels
from bayes_cnb.estimator.model import CensoredNaiveBayes
from bayes_cnb.spells.time_units import convert_to_unit

_MAX_CURVES = 5
_MAX_INTERACTION_LEVELS = 8
_MAX_INSIGNIFICANT_RANK = 5  # within its feature, of a level whose interval includes 0
_MIN_CURVE_BINS = 4  # a numeric feature with fewer bins goes in the forest plot
_MAX_LOG_ODDS_RATIO = 12
_LABEL_WIDTH = 32  # columns of text
_ROW_PADDING = 0.4  # lines of text
_CURVE_HEIGHT, _MIN_FOREST_HEIGHT, _MARGIN_HEIGHT = 2.6, 1.8, 0.9  # inches
_EFFECT_COLUMNS = ["log_odds_ratio", "lower", "upper"]
_AXIS_LABEL = "Odds against the average"


class EffectPanel(NamedTuple):
    draw: Callable[[Axes], None]
    height: float  # inches
    note: str  # on what the panel omits


def plot_effects(
    model: CensoredNaiveBayes,
    time: float | None = None,
    most: int = 24,
    interval: float = 0.9,
    *,
    exit: str | None = None,
) -> Figure:
    """Plot the odds ratios of lasting past `time`, against the average person.

    Parameters
    ----------
    model : CensoredNaiveBayes
        A fitted model.
    time, interval, exit
        As in `CensoredNaiveBayes.effects`.
    most : int
        The first panel shows this many of the most significant levels with 30 spells or more.
        The five strongest numeric features get a curve each, and any interactions share a panel.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> model = CensoredNaiveBayes([2]).fit([["a"], ["b"]] * 40, duration=[1, 2, 3, 4] * 20)
    >>> figure = assessment.plot_effects(model)
    """
    fitted = model.fitted
    panels = build_effect_panels(model, model.effects(time, interval, exit=exit), most)
    figure = draw_effect_panels(list(panels.values()))
    horizon = fitted.baseline.resolve_horizon(convert_to_unit(time, fitted.unit))
    outcome = "lasting past" if exit is None else f"leaving by “{exit}” within"
    title = f"Odds of {outcome} {fitted.format_duration(horizon)}, {interval:.0%} interval"
    figure.suptitle(wrap_label(title, X_LABEL_WIDTH * min(len(panels), 2)), fontsize=11)
    return figure


def draw_effect_panels(panels: Sequence[EffectPanel]) -> Figure:
    """Return a figure of up to three columns, with each panel below the shortest column so far."""
    columns: list[list[EffectPanel]] = [[] for _ in panels[:3]]
    column_heights = np.zeros(len(columns))
    for panel in panels:
        index = int(column_heights.argmin())
        columns[index].append(panel)
        column_heights[index] += panel.height
    height = column_heights.max()
    figure = plots.PlotFigure((plots.PANEL_WIDTH * len(columns), height), layout="constrained")
    grid = figure.add_gridspec(1, len(columns))
    for index, column in enumerate(columns):
        row_heights = [panel.height for panel in column]
        if height - column_heights[index] > _MARGIN_HEIGHT:
            row_heights.append(height - column_heights[index])  # an empty row
        column_grid = grid[index].subgridspec(len(row_heights), 1, height_ratios=row_heights)
        for row, panel in enumerate(column):
            axes = figure.add_subplot(column_grid[row])
            axes.spines[["top", "right"]].set_visible(False)
            axes.set_title(panel.note, fontsize=9, loc="right")
            panel.draw(axes)
    return figure


def build_effect_panels(
    model: CensoredNaiveBayes, effects: pd.DataFrame, max_levels: int = 24
) -> dict[str, EffectPanel]:
    """Return the panels for the table of `model.effects`, keyed by a description."""
    fitted, table = model.fitted, effects.reset_index()
    table[_EFFECT_COLUMNS] = table[_EFFECT_COLUMNS].clip(-_MAX_LOG_ODDS_RATIO, _MAX_LOG_ODDS_RATIO)
    table["center"] = np.nan  # except in the bins of a curve
    for feature in fitted.design.features:
        if feature.centres is not None and len(feature.centres) >= _MIN_CURVE_BINS:
            rows = table.index[table["feature"] == feature.name][: len(feature.centres)]
            table.loc[rows, "center"] = feature.centres
    is_bin = table["center"].notna()
    is_frequent_level = ~is_bin & (table["share"] * fitted.level_weights[0] >= MIN_GROUP_SIZE)
    is_interaction = table["feature"].isin([term.name for term in fitted.design.interactions])

    panels = {}
    levels = _select_significant_levels(table[is_frequent_level & ~is_interaction], max_levels)
    if len(levels) or not is_bin.any():
        texts = (f"{row.feature}: {row.level}" for row in levels.itertuples())
        note = _format_omission(len(levels), (~is_bin & ~is_interaction).sum(), "categories")
        panels["each category"] = _build_forest(levels, wrap_labels(texts, _LABEL_WIDTH), note)

    bins = table[is_bin]
    y_limits = min(bins["lower"].min(), -0.1), max(bins["upper"].max(), 0.1)
    names = compute_effect_variances(bins).index
    note = _format_omission(min(len(names), _MAX_CURVES), len(names), "numeric features")
    for name in names[:_MAX_CURVES]:
        draw = partial(_draw_curve, name, bins[bins["feature"] == name], y_limits)
        panels[f"the amount {name}"] = EffectPanel(draw, _CURVE_HEIGHT, note)
        note = ""

    levels = table[is_frequent_level & is_interaction]
    levels = _select_significant_levels(levels, _MAX_INTERACTION_LEVELS)
    if len(levels):
        note = _format_omission(len(levels), is_interaction.sum(), "combinations")
        panels["combinations"] = _build_forest(levels, _format_interaction_levels(levels), note)
    return panels


def _format_omission(shown_count: int, total_count: int, noun: str) -> str:
    if shown_count == total_count:
        return ""
    return f"The {shown_count} clearest of {total_count:,} {noun}"


def compute_effect_variances(effects: pd.DataFrame) -> pd.Series:
    """Return the variance of each feature's effect over the training rows, in descending order."""
    variance = effects["share"] * effects["log_odds_ratio"] ** 2
    return variance.groupby(effects["feature"]).sum().sort_values(ascending=False)


def _select_significant_levels(effects: pd.DataFrame, max_levels: int) -> pd.DataFrame:
    """Return up to `max_levels` rows whose intervals lie farthest from 0, in their given order."""
    distance = np.maximum(effects["lower"], -effects["upper"])
    is_significant = distance > 0
    # Selection is round-robin, so that a feature with many levels does not displace the others.
    rank = distance.groupby(effects["feature"]).rank(ascending=False, method="first")
    order = np.lexsort((-distance, rank + 100 * ~is_significant))
    is_eligible = (is_significant | (rank <= _MAX_INSIGNIFICANT_RANK)).to_numpy()
    selected = order[is_eligible[order]][:max_levels]
    return effects.iloc[np.sort(selected)]


def _format_interaction_levels(effects: pd.DataFrame) -> list[str]:
    """Return a label for each row, with each of its two features on lines of its own."""
    texts = [
        f"{feature}: {level}"
        for names, levels in zip(effects["feature"], effects["level"], strict=True)
        for feature, level in zip(names.split(" × ", 1), levels.split(" × ", 1), strict=True)
    ]
    labels = wrap_labels(texts, _LABEL_WIDTH)
    return [f"{first}\n{second}" for first, second in zip(labels[::2], labels[1::2], strict=True)]


def _build_forest(effects: pd.DataFrame, labels: list[str], note: str) -> EffectPanel:
    """Return a forest plot in which each row is as high as its label."""
    row_heights = np.array([label.count("\n") + 1 + _ROW_PADDING for label in labels])
    height = max(_MARGIN_HEIGHT + plots.LINE_HEIGHT * row_heights.sum(), _MIN_FOREST_HEIGHT)
    positions = row_heights / 2 - np.cumsum(row_heights)

    def draw_forest(axes: Axes) -> None:
        axes.axvline(0, color=GREY, lw=1)
        axes.hlines(positions, effects["lower"], effects["upper"], color=BLUE)
        axes.plot(effects["log_odds_ratio"], positions, "o", color=BLUE, ms=4)
        axes.set_yticks(positions, labels, fontsize=9)
        axes.set(xlabel=_AXIS_LABEL, ylim=(-max(row_heights.sum(), 1), 0), axisbelow=True)
        axes.tick_params(axis="x", labelsize=9)
        axes.grid(axis="y", color="#eeeeee")
        _set_odds_ratio_ticks(axes.xaxis)

    return EffectPanel(draw_forest, height, note)


def _draw_curve(name: str, bins: pd.DataFrame, y_limits: tuple[float, float], axes: Axes) -> None:
    centers = bins["center"]
    axes.axhline(0, color=GREY, lw=1)
    axes.fill_between(centers, bins["lower"], bins["upper"], color=BLUE, alpha=0.2, lw=0)
    axes.plot(centers, bins["log_odds_ratio"], color=BLUE)
    axes.set(xlabel=wrap_label(name, X_LABEL_WIDTH), xmargin=0, ylabel=_AXIS_LABEL, ylim=y_limits)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=bool((centers % 1 == 0).all())))
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
    _set_odds_ratio_ticks(axes.yaxis)


def _set_odds_ratio_ticks(axis: Axis) -> None:
    """Label an axis of log odds ratios with at most six round odds ratios."""
    low, high = axis.get_view_interval()
    candidates = np.geomspace(1 / 4096, 4096, 25)
    if high - low < 2:
        candidates = np.array([0.2, 0.33, 0.5, 0.67, 0.8, 1, 1.25, 1.5, 2, 3, 5])
    ratios = candidates[(low <= np.log(candidates)) & (np.log(candidates) <= high)]
    stride = 1 + len(ratios) // 6
    unit_ratio_index = np.argmin(np.abs(np.log(ratios)))
    ratios = ratios[unit_ratio_index % stride :: stride]
    labels = [f"×{ratio:.4g}" if ratio >= 0.2 else f"×1/{1 / ratio:.0f}" for ratio in ratios]
    axis.set_ticks(np.log(ratios), labels)
    axis.set_minor_locator(NullLocator())
