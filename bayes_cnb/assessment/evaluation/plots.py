"""Plots of an evaluation: calibration, capacity and stacked cumulative incidence."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bayes_cnb.assessment import plots
from bayes_cnb.assessment.evaluation.result import Evaluation
from bayes_cnb.estimator.brier import shift_to_entry
from bayes_cnb.spells.product_limit import fit_kaplan_meier

_CAPACITY_FRACTIONS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0)
_RULE_STYLES = {
    "model": ("The model", plots.BLUE, "-"),
    "longest wait": ("Longest wait first", plots.ORANGE, "--"),
}
_RUNNING_COLOR = "#e3e3e3"


def plot_calibration(
    evaluation: Evaluation, time: float | None = None, axes: Axes | None = None
) -> Figure:
    """Plot observed against predicted proportions, for up to ten groups of similar risk.

    Parameters
    ----------
    evaluation : Evaluation
        From `evaluate`, `cross_validate` or `back_test`.
    time : float, optional
        One of its horizons; by default the longest.
    axes : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> X, weeks = [["a"], ["b"]] * 50, [1, 2, 3, 3] * 25
    >>> result = assessment.cross_validate(CensoredNaiveBayes(), X, duration=weeks)
    >>> figure = assessment.plot_calibration(result)
    """
    evaluation = evaluation.at(time)
    table = evaluation.calibration()
    figure, axes = _resolve_axes(axes)
    axes.axline((0, 0), slope=1, color=plots.GREY, lw=1, label="Predictions come true")
    predicted, lower, upper = table["predicted"], table["lower"], table["upper"]
    axes.vlines(predicted, lower, upper, color=plots.BLUE)
    label = "People of similar risk, 95% interval"
    axes.plot(predicted, table["observed"], "o", color=plots.BLUE, ms=5, label=label, clip_on=False)
    low, high = np.nanmin([predicted, lower]), np.nanmax([predicted, upper])
    margin = 0.01 + 0.05 * (high - low)
    limits = max(low - margin, 0), min(high + margin, 1)
    x_label = plots.wrap_label(f"Predicted share who {evaluation.outcome}", plots.X_LABEL_WIDTH)
    axes.set(xlim=limits, ylim=limits, xlabel=x_label, ylabel="Share in the data")
    _format_percent_axes(axes)
    return figure


def plot_capacity(
    evaluation: Evaluation, time: float | None = None, axes: Axes | None = None
) -> Figure:
    """Plot recall against the fraction selected, for the model and the baseline rules.

    Parameters
    ----------
    evaluation, time, axes
        As in `plot_calibration`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> X, weeks = [["a"], ["b"]] * 50, [1, 2, 3, 3] * 25
    >>> result = assessment.cross_validate(CensoredNaiveBayes(), X, duration=weeks)
    >>> figure = assessment.plot_capacity(result)
    """
    evaluation = evaluation.at(time)
    baselines = evaluation.baselines(_CAPACITY_FRACTIONS)
    figure, axes = _resolve_axes(axes)
    for rule, rows in baselines[baselines["rule"] != "chance"].groupby("rule", sort=False):
        label, color, line_style = _RULE_STYLES[str(rule)]
        curves = rows[["selected", "reached", "reached_lower", "reached_upper"]].to_numpy()
        selected, recall, lower, upper = np.insert(curves, 0, 0, axis=0).T  # from the origin
        axes.fill_between(selected, lower, upper, color=color, alpha=0.2, lw=0)
        axes.plot(selected, recall, color=color, ls=line_style, label=label)
    axes.axline((0, 0), slope=1, color=plots.GREY, lw=1, label="Chance")
    outcome = plots.wrap_label(evaluation.outcome, plots.Y_LABEL_WIDTH)
    axes.set(xlabel="Share of people chosen", ylabel=f"Share reached, of those who\n{outcome}")
    axes.set(xlim=(0, 1), ylim=(0, 1))
    _format_percent_axes(axes)
    return figure


def plot_exits(evaluation: Evaluation, axes: Axes | None = None) -> Figure:
    """Plot the cumulative incidence of each exit and the survival, stacked.

    The areas are the Aalen-Johansen estimate. The dots are the model's stack at each horizon.

    Parameters
    ----------
    evaluation, axes
        As in `plot_calibration`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> X, weeks = [["a"], ["b"]] * 50, [1, 2, 3, 3] * 25
    >>> result = assessment.cross_validate(CensoredNaiveBayes(), X, duration=weeks)
    >>> figure = assessment.plot_exits(result)
    """
    figure, axes = _resolve_axes(axes)
    exit_names = evaluation.exits or ("ended",)
    spells = shift_to_entry(evaluation.spells) if evaluation.ahead else evaluation.spells
    times = np.linspace(0, min(1.25 * evaluation.horizons.max(), spells.duration.max()), 300)
    incidence = fit_kaplan_meier(spells, len(evaluation.exits)).get_incidence(times).T
    colors = [*plots.EXIT_COLORS[: len(exit_names)], _RUNNING_COLOR]
    survival = 1 - incidence.sum(axis=0)
    handles: list[Artist] = [*axes.stackplot(times, [*incidence, survival], colors=colors)]
    labels = [*exit_names, "still running"]
    # With delayed entry the predictions are conditional on entry, so no single curve matches them.
    if not spells.entry_times.any():
        predicted = np.average(evaluation.predictions.probabilities, axis=-1, weights=spells.weight)
        stacked = np.cumsum(predicted[1:], axis=0) if evaluation.exits else 1 - predicted
        horizons = np.broadcast_to(evaluation.horizons, stacked.shape)
        handles += axes.plot(horizons.ravel(), stacked.ravel(), "ko", ms=4, label="predicted")
        labels.append("predicted")
    time_origin = "they were scored" if evaluation.ahead else "the start"
    x_label = plots.format_label(f"{(evaluation.unit or 'time').capitalize()} since {time_origin}")
    axes.set(xlim=(0, times[-1]), ylim=(0, 1), xlabel=x_label, ylabel="Share of spells")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    plots.add_legend(axes, handles, labels)
    return figure


def _resolve_axes(axes: Axes | None) -> tuple[Figure, Axes]:
    """Return `axes` and their figure, or a new figure with one panel if `axes` is None."""
    if axes is None:
        _, [axes] = plots.create_figure()
    assert isinstance(axes.figure, Figure)
    return axes.figure, axes


def _format_percent_axes(axes: Axes) -> None:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
    plots.add_legend(axes, *axes.get_legend_handles_labels())
