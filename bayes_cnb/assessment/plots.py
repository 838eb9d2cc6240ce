"""Plots of forecasts, and the style that all plots share. No plot uses pyplot's global state."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import wcwidth
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase, RendererBase
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bayes_cnb._runtime.errors import InputError, check_limit
from bayes_cnb._runtime.output import replace_atomically
from bayes_cnb.estimator.model import CensoredNaiveBayes
from bayes_cnb.features.feature import MISSING_LEVEL
from bayes_cnb.forecast.caseload import OPTIONAL_COLUMNS, RESULT_COLUMNS
from bayes_cnb.io import columns
from bayes_cnb.io.frames import Table, to_frame

BLUE, ORANGE, RED, GREY = "#0b62a4", "#e08a00", "#c1272d", "#8a8a8a"
EXIT_COLORS = (
    "#4c9be8", "#f2b24e", "#5cc0a0", "#d991b8", "#e8835a", "#9d8fd6",
    "#c9c14f", "#7fd0e8", "#b08968", "#8fb339", "#e57373", "#78909c",
)  # fmt: skip
MAX_PANELS = 12
PANEL_WIDTH, PANEL_HEIGHT = 4.6, 3.4  # inches: readable at the width of a phone
LINE_HEIGHT = 0.16  # inches, of 9-point text
X_LABEL_WIDTH, Y_LABEL_WIDTH = 44, 34  # columns of text; an East Asian character takes two
_MAX_CURVES = 10
_CURVE_POINTS = 200
_COLUMNS_PER_INCH = 11
_LEGEND_KEY_WIDTH = 6  # columns
_DPI = 130
# Matplotlib's own font has no Chinese, Japanese or Korean. These ship with Linux, macOS or Windows.
_CJK_FONTS = (
    "Noto Sans CJK JP", "Hiragino Sans", "PingFang SC", "Apple SD Gothic Neo",
    "Yu Gothic", "Microsoft YaHei", "Malgun Gothic",
)  # fmt: skip


class PlotFigure(Figure):
    """A figure whose text falls back to the installed CJK fonts, with no change to `rcParams`."""

    def draw(self, renderer: RendererBase) -> None:
        fallback_fonts = get_cjk_fonts()
        for text in self.findobj(Text):
            if not text.get_text().isascii():
                text.set_fontfamily([*dict.fromkeys([*text.get_fontfamily(), *fallback_fonts])])
        super().draw(renderer)


def plot_person(
    model: CensoredNaiveBayes, X: Table, interval: float = 0.9, elapsed: float | None = None
) -> Figure:
    """Plot the survival curve of each row of X, with its posterior band.

    Parameters
    ----------
    model : CensoredNaiveBayes
        A fitted model.
    X : DataFrame
        At most ten rows.
    interval : float
        The posterior probability of the band.
    elapsed : float, optional
        The time that the spells have already lasted.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> model = CensoredNaiveBayes([2]).fit([["a"], ["b"]] * 40, duration=[1, 2, 3, 4] * 20)
    >>> figure = assessment.plot_person(model, [["a"], ["b"]])
    """
    frame, grid = to_frame(X, model.fitted.columns), model.fitted.grid
    check_limit(len(frame), _MAX_CURVES, "people in one plot", "Select rows, as in X.iloc[[0]].")
    knots = np.quantile(grid.knots, np.linspace(0, 1, _CURVE_POINTS), method="lower")
    times = np.unique(np.r_[0, knots, grid.follow_up])
    survival = model.predict_survival(frame, times, elapsed=elapsed)
    band = model.predict_interval(frame, times, interval, elapsed=elapsed)
    figure, [axes] = create_figure()
    for row in range(len(frame)):
        [line] = axes.step(times, survival.iloc[row], where="post")
        lower, upper = band["lower"].iloc[row], band["upper"].iloc[row]
        axes.fill_between(times, lower, upper, step="post", fc=line.get_color(), alpha=0.22, lw=0)
    axes.set_title(f"Shading: {interval:.0%} posterior band", fontsize=9, loc="right")
    add_legend(axes, axes.get_lines(), [str(name) for name in frame.index])
    format_survival_axes(axes, model.fitted.unit, "Chance that the spell still runs")
    return figure


def plot_caseload(counts: pd.DataFrame, path: str | Path | None = None) -> Figure:
    """Plot each state's expected count and its interval, with a panel for each group.

    Parameters
    ----------
    counts : DataFrame
        From `model.caseload`. Of more than 12 groups, the 12 largest are drawn.
    path : str or Path, optional
        Save the figure here, in the format of the suffix, such as .png, .svg or .pdf.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> model = CensoredNaiveBayes([2]).fit([[0]] * 400, duration=[1, 2, 3, 4] * 100)
    >>> figure = assessment.plot_caseload(model.caseload([[0]] * 100, [1, 2], elapsed=1))
    """
    if counts.empty or not set(RESULT_COLUMNS) <= set(counts):
        raise InputError(
            "there is nothing to plot. Pass a caseload with running spells and intervals."
        )
    group_columns = [name for name in counts if name not in RESULT_COLUMNS + OPTIONAL_COLUMNS]
    level = counts.attrs.get("interval")
    headings = [level and f"Expected counts, with {level:.0%} intervals", counts.attrs.get("note")]
    figure = plot_groups(counts, group_columns, _draw_counts, headings)
    if path is not None:
        save_figure(figure, path)
    return figure


def plot_groups(
    counts: pd.DataFrame,
    group_columns: list[str],
    draw_panel: Callable[[Axes, pd.DataFrame], list[Line2D]],
    headings: list[str | None],
) -> Figure:
    """Return a figure with a panel for each of the largest groups of `counts`.

    `draw_panel` returns the lines for the legend.
    """
    groups: list[tuple[tuple, pd.DataFrame]] = [((), counts)]
    if group_columns:
        groups = list(counts.groupby(group_columns, dropna=False, sort=False))
    if len(groups) > MAX_PANELS:
        headings = [*headings, f"The {MAX_PANELS} largest of {len(groups):,} groups"]
        groups = sorted(groups, key=lambda group: -group[1]["expected"].sum())[:MAX_PANELS]
    figure, panels = create_figure(len(groups))
    titles = wrap_labels([format_group(group_columns, key) for key, _ in groups], X_LABEL_WIDTH)
    for axes, title, (_, group_counts) in zip(panels, titles, groups, strict=True):
        lines = draw_panel(axes, group_counts)
        axes.set_title(title, fontsize=10)
    add_legend(figure, lines, [str(line.get_label()) for line in lines])
    width = int(_COLUMNS_PER_INCH * figure.get_figwidth())
    paragraphs = [wrap_label(text, width, 8) for text in headings if text]
    figure.suptitle("\n".join(paragraphs), fontsize="medium")
    return figure


def set_date_axis(axes: Axes) -> None:
    locator = AutoDateLocator(minticks=2, maxticks=6)
    axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))


def format_group(column_names: Sequence[str], key: tuple) -> str:
    levels = (MISSING_LEVEL if pd.isna(value) else columns.format_label(value) for value in key)
    return ", ".join(f"{name}: {level}" for name, level in zip(column_names, levels, strict=True))


def _draw_counts(axes: Axes, counts: pd.DataFrame) -> list[Line2D]:
    lines, baselines = [], []
    axes.set_prop_cycle(color=["black", *EXIT_COLORS, RED])
    for state, rows in counts.sort_values("time", kind="stable").groupby("state", sort=False):
        [line] = axes.plot(rows["time"], rows["expected"], "o-", ms=3.5, label=state)
        axes.vlines(rows["time"], rows["lower"], rows["upper"], line.get_color(), lw=7, alpha=0.3)
        lines.append(line)
        if "baseline" in rows:
            color, label = line.get_color(), "without the scenario"
            baselines += axes.plot(rows["time"], rows["baseline"], "x:", color=color, label=label)
    axes.set(ylabel="Spells", ylim=(0, None))
    if counts["time"].dtype.kind == "M":
        set_date_axis(axes)
    else:
        unit = counts.attrs.get("unit") or "in the unit of the data"
        axes.set(xlabel=format_label(f"Time from now ({unit})"), xlim=(0, None))
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    return lines + baselines[:1]


def get_cjk_fonts() -> list[str]:
    """Return the installed fonts for Chinese, Japanese and Korean."""
    installed_fonts = set(get_font_names())
    return [font for font in _CJK_FONTS if font in installed_fonts]


def create_figure(panel_count: int = 1, height: float = PANEL_HEIGHT) -> tuple[Figure, list[Axes]]:
    """Return a figure and its panels, each `height` inches high, in up to three columns."""
    column_count = min(panel_count, 2 if panel_count == 4 else 3)
    row_count = math.ceil(panel_count / column_count)
    figure = PlotFigure((PANEL_WIDTH * column_count, height * row_count), layout="constrained")
    panels = [figure.add_subplot(row_count, column_count, i + 1) for i in range(panel_count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def add_legend(parent: Axes | Figure, handles: Sequence[Artist], texts: Sequence[str]) -> None:
    """Add a legend below `parent`, with `texts` wrapped. A `PlotFigure` grows to hold it."""
    figure = parent.figure
    figure_width = figure.get_figwidth() if isinstance(figure, PlotFigure) else PANEL_WIDTH
    labels = wrap_labels(texts, X_LABEL_WIDTH - _LEGEND_KEY_WIDTH)
    label_width = max(wcwidth.width(line) for label in labels for line in label.split("\n"))
    column_count = int(_COLUMNS_PER_INCH * figure_width) // (label_width + _LEGEND_KEY_WIDTH)
    column_count = max(column_count, 1)
    position: dict[str, Any] = {"loc": "outside lower center"}
    if isinstance(parent, Axes):
        # `borderaxespad`, in units of the font size, clears the tick labels and the axis label.
        padding = 4 + 1.4 * parent.get_xlabel().count("\n")
        position = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": padding}
    parent.legend(handles, labels, ncols=column_count, frameon=False, fontsize=9, **position)
    if isinstance(figure, PlotFigure):
        line_count = sum(label.count("\n") + 1.3 for label in labels) / column_count
        figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * line_count)


def save_figure(figure: Figure, path: str | Path) -> None:
    """Write `figure` atomically, in the format that the suffix of `path` names."""
    file_format = Path(path).suffix.lower().removeprefix(".")
    if file_format not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"cannot write the plot {path}. Use .png, .svg or .pdf.")
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=_DPI)


def format_label(text: str, max_length: int = X_LABEL_WIDTH) -> str:
    """Return `text` on one line of at most `max_length` columns, as in `wrap_label`."""
    return wrap_label(text, max_length, max_lines=1)


def wrap_label(text: str, width: int, max_lines: int = 3) -> str:
    """Return `text` wrapped to `width` columns, with mathtext's `$` escaped.

    Beyond `max_lines` times `width` columns the middle is elided, since names often share a prefix.
    """
    text = " ".join(text.split())
    text_width, half_width = wcwidth.width(text), (width * max_lines - 1) // 2
    if text_width > width * max_lines:
        prefix = wcwidth.clip(text, 0, half_width).rstrip()
        suffix = wcwidth.clip(text, text_width - half_width, text_width).lstrip()
        text = f"{prefix}…{suffix}"
    return "\n".join(wcwidth.wrap(text, width)).replace("$", r"\$")


def wrap_labels(texts: Iterable[str], width: int, max_lines: int = 3) -> list[str]:
    """Return `wrap_label` of each text. Texts that elision makes equal are numbered."""
    texts = list(texts)
    label_by_text = {text: wrap_label(text, width, max_lines) for text in texts}
    label_counts, numbers = Counter(label_by_text.values()), Counter[str]()
    for text, label in label_by_text.items():
        if label_counts[label] > 1:
            numbers[label] += 1
            label_by_text[text] = f"{label} ({numbers[label]})"
    return [label_by_text[text] for text in texts]


def format_survival_axes(axes: Axes, unit: str | None, y_label: str) -> None:
    """Label the x axis with durations in `unit`, and the y axis with percentages."""
    x_label = format_label(f"Duration ({unit or 'in the unit of the data'})")
    axes.set(xlabel=x_label, ylabel=y_label, xmargin=0, ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
