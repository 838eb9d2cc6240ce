"""Diagnostic plots: the data against the posterior predictive band, and the MCMC chains."""

from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bayes_cnb._runtime.errors import InputError, format_list
from bayes_cnb.assessment import plots
from bayes_cnb.assessment.diagnostics.comparison import Comparison
from bayes_cnb.assessment.diagnostics.goodness_of_fit import RUNNING
from bayes_cnb.assessment.diagnostics.stratification import ALL_ROWS, USER_DEFINED
from bayes_cnb.assessment.plots import BLUE, MAX_PANELS, ORANGE, RED, X_LABEL_WIDTH, Y_LABEL_WIDTH
from bayes_cnb.estimator.labeling import compute_log_odds
from bayes_cnb.estimator.model import CensoredNaiveBayes
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.inference.posterior import SampledPosterior

_MIN_GROUP_PANELS = 6
_MAX_STEP_TIMES = 30  # a finer, irregular grid is drawn as a line instead of steps
_CHAIN_PANEL_COUNT = 6
_MIN_DRAW_COUNT = 20  # in each chain


class _Panel(NamedTuple):
    title: str
    curves: pd.DataFrame
    state: str = RUNNING
    gap: pd.Series | None = None


def plot_comparison(comparison: Comparison, groups: Sequence[str] | None = None) -> Figure:
    """Plot the worst-fitting groups first, then the groups of `by`, all spells, and each exit.

    Parameters
    ----------
    comparison : Comparison
        From `compare_curves`.
    groups : list of str, optional
        Show only these groups of its table. By default, a note counts the omitted groups.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> X, weeks = [["a"], ["b"]] * 40, [1, 1, 2, 2, 3, 3, 4, 4] * 10
    >>> model = CensoredNaiveBayes([2]).fit(X, duration=weeks)
    >>> figure = assessment.plot_comparison(assessment.compare_curves(model, X, duration=weeks))
    """
    panel_by_group = {
        group: _Panel("All spells" if group == "all" else f"{comparison.by}: {group}", curves)
        for group, curves in comparison.curves.groupby("group", sort=False)
    }
    if groups is None:
        panels, note = _select_default_panels(comparison, panel_by_group)
    elif len(groups) and set(groups) <= set(panel_by_group):
        panels, note = [panel_by_group[group] for group in groups], ""
    else:
        raise InputError(
            f"`groups` must be among {format_list(panel_by_group)}; got {format_list(groups)}."
        )
    figure, all_axes = plots.create_figure(len(panels))
    titles = plots.wrap_labels((panel.title for panel in panels), X_LABEL_WIDTH)
    for panel, title, axes in zip(panels, titles, all_axes, strict=True):
        axes.set_title(title, fontsize=10)
        _draw_panel(axes, panel, comparison)
    artists = [artist for axes in all_axes for artist in axes.get_legend_handles_labels()[0]]
    handles = list({artist.get_label(): artist for artist in artists}.values())
    column_count = {1: 2, 2: 4, 4: 4}.get(len(panels), 6)  # two for each column of panels
    figure.legend(handles=handles, loc="outside upper center", ncols=column_count, frameon=False)
    if note:
        figure.supxlabel(note, fontsize=9, wrap=True)
    return figure


def _select_default_panels(
    comparison: Comparison, panel_by_group: dict[Hashable, _Panel]
) -> tuple[list[_Panel], str]:
    """Return the panels to draw, and a note on the groups that are omitted."""
    gaps, overall = comparison.gaps, panel_by_group.pop("all")
    # With no misfit, the two least probable gaps show the size of the sampling noise.
    worst_count = gaps["misfit"].sum() or (0 if comparison.by else 2)
    worst_panels = []
    for (_, gap), curves in zip(gaps[:worst_count].iterrows(), comparison.worst, strict=False):
        title = overall.title if gap["kind"] == ALL_ROWS else f"{gap['look']}: {gap['group']}"
        worst_panels.append(_Panel(title, curves, gap["state"], gap))

    tested_groups = gaps["group"][(gaps["kind"] == USER_DEFINED) & (gaps["look"] == comparison.by)]
    ranked_groups = dict.fromkeys([*tested_groups, *panel_by_group])
    group_panels = [panel_by_group[group] for group in ranked_groups if group in panel_by_group]
    overall_panels = [overall]
    overall_incidence = comparison.exit_curves[comparison.exit_curves["group"] == "all"]
    for exit, curves in overall_incidence.groupby("exit", sort=False):
        overall_panels.append(_Panel(overall.title, curves, str(exit)))

    duplicates = {
        (panel.title, panel.state) for panel in worst_panels if panel.curves["time"].min() == 0
    }
    group_panels, overall_panels = (
        [panel for panel in panels if (panel.title, panel.state) not in duplicates]
        for panels in (group_panels, overall_panels)
    )
    max_groups = max(MAX_PANELS - len(worst_panels) - len(overall_panels), _MIN_GROUP_PANELS)
    notes = []
    if 0 < len(worst_panels) < len(gaps):
        notes.append(f"The worst of {len(gaps):,} groups are shown first.")
    if len(group_panels) > max_groups:
        notes.append(
            f"{len(group_panels) - max_groups:,} of the {len(panel_by_group):,} groups by "
            f"{plots.format_label(str(comparison.by))} fit better and are not shown."
        )
    if comparison.suppressed:
        notes.append(f"{comparison.suppressed:,} small groups are suppressed.")
    return [*worst_panels, *group_panels[:max_groups], *overall_panels], " ".join(notes)


def _draw_panel(axes: Axes, panel: _Panel, comparison: Comparison) -> None:
    _, curves, state, gap = panel
    times, lower, upper = curves["time"], curves["lower"], curves["upper"]
    is_coarse = comparison.curves["time"].nunique() <= _MAX_STEP_TIMES
    is_stepped = is_coarse or times.diff().nunique() == 1
    step: Literal["post"] | None = "post" if is_stepped else None
    draw_style = "steps-post" if is_stepped else "default"
    label = f"{comparison.interval:.0%} predictive band"
    axes.fill_between(times, lower, upper, step=step, color=BLUE, alpha=0.22, lw=0, label=label)
    line_styles = [("map", "Fitted model (MAP)", BLUE, "-"), ("mcccle", "MCCCLE", ORANGE, "--")]
    if state == RUNNING:
        line_styles.append(("kaplan_meier", "Kaplan-Meier", "black", ":"))
        y_label = "Share still running"
    else:
        line_styles.append(("aalen_johansen", "Aalen-Johansen", "black", "-."))
        y_label = plots.wrap_label(f"Share that left by “{state}”", Y_LABEL_WIDTH)
    for column, label, color, style in line_styles:
        axes.plot(times, curves[column], style, color=color, lw=1.3, ds=draw_style, label=label)

    if gap is not None and not np.isnan(gap["since"]):
        y_label += f",\nof those that last past {gap['since']:g}"
    if gap is not None and gap["misfit"]:
        time, observed, predicted = gap[["time", "observed", "predicted"]]
        axes.vlines(time, observed, predicted, RED, lw=2.5, label="Misfit", clip_on=False)
        text = f"{abs(100 * gap['gap']):.1f} points off at {time:g}"
        axes.text(0.98, 0.95, text, color=RED, ha="right", va="top", transform=axes.transAxes)
    plots.format_survival_axes(axes, comparison.unit, y_label)
    if state != RUNNING:
        max_incidence = curves[["upper", "aalen_johansen"]].max(axis=None)
        axes.set_ylim(0, min(1.25 * max_incidence + 0.01, 1.02))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))


def plot_trace(model: CensoredNaiveBayes) -> Figure:
    """Plot the chains of the six log odds with the lowest effective sample size.

    Parameters
    ----------
    model : CensoredNaiveBayes
        Fitted with `draws`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment, simulate
    >>> data = simulate(500, seed=0)
    >>> model = CensoredNaiveBayes(draws=500, chains=2, random_state=0)
    >>> figure = assessment.plot_trace(model.fit(data.X, duration=data.duration, event=data.event))
    """
    return _plot_chains(model.fitted, "trace", "Draw", "Log odds (ratio)")


def plot_rank(model: CensoredNaiveBayes) -> Figure:
    """Plot the ranks of the six log odds of `plot_trace`. Chains that agree stay near 0.

    With one chain, its two halves are compared.

    Parameters
    ----------
    model : CensoredNaiveBayes
        Fitted with `draws`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment, simulate
    >>> data = simulate(500, seed=0)
    >>> model = CensoredNaiveBayes(draws=500, chains=2, random_state=0)
    >>> figure = assessment.plot_rank(model.fit(data.X, duration=data.duration, event=data.event))
    """
    return _plot_chains(model.fitted, "rank", "Fractional rank", "ECDF − uniform")


def _plot_chains(
    fitted: Fitted, kind: Literal["trace", "rank"], x_label: str, y_label: str
) -> Figure:
    """Return ArviZ's plot of the log odds with the lowest effective sample size."""
    import arviz as az  # slow to import, and `plot_comparison` does not need it
    from matplotlib import pyplot

    if not isinstance(fitted.posterior, SampledPosterior):
        raise InputError("there are no chains to plot. Fit the model with `draws` set to 1000.")
    log_odds = compute_log_odds(fitted, fitted.predictors.pooled_table_draws)
    chain_count, draw_count = fitted.predictors.table_draws.shape[:2]
    if draw_count < _MIN_DRAW_COUNT:
        raise InputError(
            f"a plot of the chains needs at least {_MIN_DRAW_COUNT} draws in each; got "
            f"{draw_count}. Fit the model with `draws` set to 1000."
        )
    log_odds = log_odds.reshape(chain_count, draw_count, -1)
    level_names = ["average person", *(f"{name}: {level}" for name, level in fitted.design.levels)]
    # A DataTree reads a slash in a variable's name as a path separator.
    names = [name.replace("/", "∕") for name in plots.wrap_labels(level_names, 34)]
    varying = np.flatnonzero(log_odds.std(axis=(0, 1)) > 1e-9)
    if not len(varying):
        raise InputError("the draws are all equal, so there is nothing to plot. Check the sampler.")
    ess = az.ess(log_odds[..., varying], chain_axis=0, draw_axis=1)
    selected = np.sort(varying[np.argsort(ess)[:_CHAIN_PANEL_COUNT]])
    if kind == "rank" and chain_count == 1:  # split the chain, as split R-hat does
        log_odds = log_odds[0, : draw_count - draw_count % 2].reshape(2, draw_count // 2, -1)
    groups = {"posterior": {names[index]: log_odds[..., index] for index in selected}}
    layout = {"figsize": (12, 5.5), "layout": "constrained"}
    options = {"backend": "matplotlib", "col_wrap": 3, "figure_kwargs": layout}
    if kind == "rank":
        collection = az.plot_rank(az.from_dict(groups), visuals={"remove_axis": False}, **options)
    else:
        # Variational draws have no sampler statistics.
        diverging = fitted.posterior.statistics.get("diverging", np.zeros(log_odds.shape[:2], bool))
        groups["sample_stats"] = {"diverging": diverging}
        collection = az.plot_trace(az.from_dict(groups), **options)
    figure: Figure = collection.viz["figure"].item()
    pyplot.close(figure)  # ArviZ registers it with pyplot, so a notebook would show it twice
    for axes in figure.axes:
        if axes.axison:
            axes.set(xlabel=x_label, ylabel=y_label)
    return figure
