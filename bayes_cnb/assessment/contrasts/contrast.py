"""Standardised contrasts between the levels of a feature, and the plot of marginal results."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import stdtrit
from sklearn.linear_model import LogisticRegression

from bayes_cnb._runtime.errors import InputError, InputWarning, check_limit, format_list, warn
from bayes_cnb._runtime.threads import limit_blas_threads, track_progress
from bayes_cnb.assessment import plots
from bayes_cnb.assessment.contrasts.one_step import (
    Arm,
    ArmEstimate,
    OneStepEstimator,
    Treatment,
    build_covariates,
)
from bayes_cnb.assessment.evaluation.validation import read_with_outcome
from bayes_cnb.estimator.brier import validate_has_events
from bayes_cnb.estimator.labeling import resolve_horizons
from bayes_cnb.estimator.model import CensoredNaiveBayes
from bayes_cnb.features.cells import Cells
from bayes_cnb.forecast.fitted import Fitted, format_censoring_note
from bayes_cnb.forecast.marginal import (
    MEASURES,
    RESULT_COLUMNS,
    Measure,
    MeasureOptions,
    validate_measure,
)
from bayes_cnb.forecast.observed import read_observed
from bayes_cnb.forecast.predictions import validate_interval
from bayes_cnb.io.columns import normalize_label
from bayes_cnb.io.frames import Table
from bayes_cnb.spells.product_limit import fit_kaplan_meier
from bayes_cnb.spells.rules import Column, Rules

_MAX_CURVES = 10
_MIN_BAND_TIMES = 9  # fewer times are drawn as points with error bars
_Y_LABELS = {  # without an exit, and with one
    "survival": ("Survival", ""),
    "incidence": ("Cumulative incidence", "Cumulative incidence of {exit}"),
    "rmst": ("Restricted mean duration", "Mean time lost to {exit}"),
    "hazard": ("Hazard", "Hazard of {exit}"),
    "cumulative_hazard": ("Cumulative hazard", "Cumulative hazard of {exit}"),
    "difference": ("Difference in survival", "Difference in incidence of {exit}"),
    "rmst_difference": ("Difference in restricted mean", "Difference in time lost to {exit}"),
    "hazard_ratio": ("Hazard ratio", "Hazard ratio of {exit}"),
    "cumulative_hazard_ratio": ("Cumulative hazard ratio", "Cumulative hazard ratio of {exit}"),
}

_CONTRASTS = {
    "difference": "survival",
    "rmst_difference": "rmst",
    "hazard_ratio": "hazard",
    "cumulative_hazard_ratio": "cumulative_hazard",
}
_MAX_UNSUPPORTED_FRACTION = 0.05
_PROPENSITY_SAMPLE_SIZE = 2_000  # rows at a level, and again rows at the other levels
_MIN_PROPENSITY_RATIO = 0.05  # to the frequency of the level


def plot_marginal(
    result: pd.DataFrame, path: str | Path | None = None, *, axes: Axes | None = None
) -> Figure:
    """Plot marginal curves or contrasts, with their pointwise intervals.

    Parameters
    ----------
    result : DataFrame
        From `model.predict_marginal` or `estimate_contrast`, with at most ten groups or levels.
    path : str or Path, optional
        Save the figure here, in the format of the suffix, such as .png, .svg or .pdf.
    axes : matplotlib.axes.Axes, optional
        Draw on these axes, as one panel of a figure of your own.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> X = [["a"], ["b"]] * 10
    >>> model = CensoredNaiveBayes([2]).fit(X, duration=[1, 2, 3, 4] * 5)
    >>> figure = assessment.plot_marginal(model.predict_marginal(X, by="x0"))
    """
    attrs = result.attrs
    if result.empty or "measure" not in attrs or not set(RESULT_COLUMNS) <= set(result):
        raise InputError("there is nothing to plot. Pass marginal curves or a contrast.")
    group_columns = [name for name in result if name not in RESULT_COLUMNS]
    groups: list[tuple[tuple, pd.DataFrame]] = [((), result)]
    if group_columns:
        groups = list(result.groupby(group_columns, dropna=False, sort=False))
    check_limit(len(groups), _MAX_CURVES, "curves in one plot", "Select fewer groups or levels.")
    if axes is None:
        _, [axes] = plots.create_figure()

    for index, (_, rows) in enumerate(groups):
        times, estimate, lower, upper = rows.sort_values("time")[[*RESULT_COLUMNS]].to_numpy().T
        if len(times) >= _MIN_BAND_TIMES:
            [line] = axes.plot(times, estimate)
            axes.fill_between(times, lower, upper, color=line.get_color(), alpha=0.18, lw=0)
            axes.margins(x=0)
        else:  # the groups are offset, so that their bars do not coincide
            times = times + 0.015 * times.max() * (index - (len(groups) - 1) / 2)
            [line] = axes.plot(times, estimate, "o", ms=4)
            axes.vlines(times, lower, upper, line.get_color())
    if group_columns:
        names = [attrs["feature"]] if "feature" in attrs else group_columns
        labels = [plots.format_group(names, key) for key, _ in groups]
        plots.add_legend(axes, axes.get_lines()[-len(groups) :], labels)
    _format_axes(axes, attrs)

    figure = axes.get_figure(root=True)
    assert figure is not None
    if path is not None:
        plots.save_figure(figure, path)
    return figure


def _format_axes(axes: Axes, attrs: dict) -> None:
    measure, title = attrs["measure"], f"{attrs['interval']:.0%} intervals"
    if measure.endswith(("difference", "ratio")):
        axes.axhline(measure.endswith("ratio"), color=plots.GREY, lw=1, zorder=0)
        title = f"Against {plots.format_group([attrs['feature']], (attrs['reference'],))}, {title}"
    else:
        axes.set_ylim(0, 1.02 if measure == "survival" else None)
    if measure in ("survival", "incidence", "difference"):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif measure.endswith("ratio"):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    y_label = _Y_LABELS[measure][attrs["exit"] is not None].format(exit=attrs["exit"])
    axes.set_ylabel(plots.wrap_label(y_label, plots.Y_LABEL_WIDTH))
    axes.set_xlabel(plots.format_label(f"Duration ({attrs['unit'] or 'in the unit of the data'})"))
    axes.set_title(plots.wrap_label(title, plots.X_LABEL_WIDTH), fontsize="medium")


def estimate_contrast(
    model: CensoredNaiveBayes,
    table: Table,
    feature: str,
    times: ArrayLike | None = None,
    reference: Hashable = None,
    levels: Sequence[Hashable] | None = None,
    measure: str = "difference",
    exit: str | None = None,
    interval: float = 0.9,
    *,
    elapsed: float | None = None,
    y: Rules | ArrayLike | None = None,
    duration: Column = None,
    event: Column = None,
    entry: Column = None,
    sample_weight: Column = None,
) -> pd.DataFrame:
    """Compare everyone in `table` at each level of a feature with everyone at the reference.

    The table's outcomes correct the model's mean predictions, so shrinkage does not bias the
    result. It is causal only under the conditions that docs/contrasts.md lists.

    Parameters
    ----------
    model : CensoredNaiveBayes
        A fitted model. The contrast is adjusted for all its other features.
    table : DataFrame or TableFile
        The spells with their outcome, usually the training table.
    feature : str
        One of the model's features.
    times : array-like, optional
        The horizons; by default the quartiles of the event times.
    reference : label or number, optional
        By default the first level, or the lower quartile of a number with over 10 values.
    levels : sequence, optional
        By default the other levels, or the upper quartile.
    measure : str
        "difference" in survival, "rmst_difference", "hazard_ratio" around each time, or
        "cumulative_hazard_ratio" up to it. A measure of `predict_marginal`, such as "survival",
        gives each level's adjusted curve instead.
    exit : str, optional
        One of `exits_`: compare its incidence, the time lost to it, or its hazard.
    interval : float
        The confidence level.
    elapsed : float, optional
        Condition on T > elapsed.
    y, duration, event, entry, sample_weight : optional
        As in `fit`. By default `table` is read as the training table was.

    Returns
    -------
    DataFrame
        The columns `level`, `time`, `estimate`, `lower` and `upper`. `attrs` has the `reference`.

    Examples
    --------
    >>> import pandas as pd
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> trial = pd.DataFrame({"arm": ["a", "b"] * 40, "weeks": [1, 1, 1, 3, 1, 3, 3, 3] * 10})
    >>> model = CensoredNaiveBayes().fit(trial, duration="weeks")
    >>> assessment.estimate_contrast(model, trial, "arm", [2]).round(1)
      level  time  estimate  lower  upper
    0     b   2.0       0.5    0.3    0.7
    """
    fitted = model.fitted
    validate_interval(interval)
    validate_measure(measure, (*_CONTRASTS, *MEASURES))
    feature_index = _find_feature(fitted, feature)
    frame, rules = read_with_outcome(
        model, table, y, duration=duration, event=event, entry=entry, sample_weight=sample_weight
    )
    if exit in fitted.grid.exits and tuple(rules.exit_codes) != fitted.grid.exits:
        raise InputError(
            f"`exit` needs an outcome with the model's exits, {format_list(fitted.grid.exits)}. "
            "Pass `y`, a Durations or Dates with those `exits`."
        )
    data = read_observed(fitted, frame, rules)
    spells = data.cells.spells
    validate_has_events(spells)
    has_frequency_weights = not rules.sampling_weights and bool((spells.weight % 1 == 0).all())
    if not has_frequency_weights:  # the ridge penalty and the bandwidth count rows
        spells = replace(spells, weight=spells.weight / spells.weight.mean())
    treatment = Treatment(fitted.design, feature_index, data.frame, Cells(data.cells.codes, spells))
    arms = _build_arms(treatment, reference, levels)

    name = "incidence" if exit and measure == "difference" else _CONTRASTS.get(measure, measure)
    options = MeasureOptions(name, resolve_horizons(fitted, times), exit, elapsed)
    pooled_curve = fit_kaplan_meier(spells, len(fitted.grid.exits))
    arm_measure = Measure.from_options(fitted, options, pooled_curve).add_steps()
    covariates = build_covariates(fitted, treatment, arms[0])
    estimator = OneStepEstimator(fitted, treatment, covariates, arm_measure, has_frequency_weights)
    with limit_blas_threads():
        _warn_if_no_overlap(estimator, arms)
        result = _tabulate_arms(estimator, arms, measure, interval)
    result.attrs = arm_measure.describe(fitted) | {
        "measure": measure,
        "interval": interval,
        "feature": treatment.feature.name,
        "reference": arms[0].level,
        "note": format_censoring_note(fitted),
    }
    return result


def _find_feature(fitted: Fitted, name: str) -> int:
    names = fitted.design.names
    normalized_names = [*map(normalize_label, names)]
    if (key := normalize_label(str(name))) not in normalized_names:
        raise InputError(
            f"`feature` must be one of the model's features, {format_list(names, 20)}: found "
            f"{name!r}. Correct the name, or fit with that column."
        )
    return names.index(name) if name in names else normalized_names.index(key)


def _build_arms(
    treatment: Treatment, reference: Hashable, levels: Sequence[Hashable] | None
) -> list[Arm]:
    """Return the arm of the reference, followed by those of the other levels."""
    default_levels = treatment.list_levels()
    if reference is None and default_levels:
        reference = default_levels[0]
    arms = [treatment.build_arm(reference)]
    if levels is not None:
        arms += map(treatment.build_arm, levels if pd.api.types.is_list_like(levels) else [levels])
    else:
        candidates = default_levels[-1:] if treatment.is_continuous else default_levels
        other_arms = map(treatment.build_arm, candidates)
        arms += [arm for arm in other_arms if not np.array_equal(arm.rows, arms[0].rows)]
    if len(arms) < 2:
        raise InputError(
            f"there is no level of {treatment.feature.name!r} to compare with {reference!r}. "
            "Pass `levels`, and a table that holds them."
        )
    return arms


def _warn_if_no_overlap(estimator: OneStepEstimator, arms: list[Arm]) -> None:
    treatment, covariates, descriptions = estimator.treatment, estimator.covariates, []
    for arm in track_progress(arms, "overlap"):
        fraction = _estimate_unsupported_fraction(covariates, treatment.spells.weight, arm)
        if fraction > _MAX_UNSUPPORTED_FRACTION:
            descriptions.append(f"{arm.level!r} for {fraction:.0%} of the rows")
    if descriptions:
        warn(
            f"the levels of {treatment.feature.name!r} do not overlap: the other "
            f"features almost rule out {format_list(descriptions, quote=False)}. The result is "
            "extrapolated for them. Restrict the table to rows that could have each level.",
            InputWarning,
        )


def _estimate_unsupported_fraction(
    covariates: sparse.csr_array, weights: np.ndarray, arm: Arm
) -> float:
    """Return the fraction of the table that almost never has the level, by logistic regression."""
    other_rows = np.setdiff1d(np.arange(len(weights)), arm.rows, assume_unique=True)
    if len(other_rows) == 0:
        return 0.0
    groups = other_rows, arm.rows
    strides = np.array([len(rows) // _PROPENSITY_SAMPLE_SIZE + 1 for rows in groups])
    sample = np.concatenate([rows[::stride] for rows, stride in zip(groups, strides, strict=True)])
    is_member = np.isin(sample, arm.rows)
    sample_weights = weights[sample] * strides[is_member.astype(int)] / strides[1]
    regression = LogisticRegression(solver="newton-cg", tol=1e-3, max_iter=1_000)
    regression.fit(covariates[sample], is_member, sample_weights)
    propensities = regression.predict_proba(covariates[sample])[:, 1]
    threshold = _MIN_PROPENSITY_RATIO * np.average(is_member, weights=sample_weights)
    return float(np.average(propensities < threshold, weights=sample_weights))


def _tabulate_arms(
    estimator: OneStepEstimator, arms: list[Arm], measure: str, level: float
) -> pd.DataFrame:
    """Return the contrast of each arm with the first, or else each arm's own measure."""
    estimates: Iterator[ArmEstimate] = map(estimator.estimate, track_progress(arms, "levels"))
    if measure.endswith("ratio"):
        estimates = map(_convert_to_log, estimates)
    reference = ArmEstimate(np.zeros(1), np.zeros(1), np.inf)
    if measure in _CONTRASTS:
        reference, arms = next(estimates), arms[1:]
    tables = []
    for arm, estimate in zip(arms, estimates, strict=True):
        values = estimate.values - reference.values
        sample_size = min(estimate.sample_size, reference.sample_size)
        quantile = stdtrit(max(sample_size - 1, 1), (1 + level) / 2)
        half_widths = quantile * np.linalg.norm(estimate.influence - reference.influence, axis=0)
        results = np.array([values, values - half_widths, values + half_widths])
        if measure.endswith("ratio"):
            results = np.exp(results.clip(max=700))
        elif measure in MEASURES:
            results = results.clip(0, 1 if measure in ("survival", "incidence") else None)
        columns = dict(zip(["estimate", "lower", "upper"], results, strict=True))
        tables.append(pd.DataFrame({"level": arm.level, "time": estimator.measure.times} | columns))
    table = pd.concat(tables, ignore_index=True)
    if len(missing_times := table["time"][table["estimate"].isna()].unique()):
        warn(
            f"some estimates are missing at `times` {format_list(missing_times, quote=False)}: a "
            "level is not followed that long, or has too few events then for a hazard ratio.",
            InputWarning,
        )
    return table


def _convert_to_log(estimate: ArmEstimate) -> ArmEstimate:
    # A value within rounding error of 0 comes from a window without events.
    is_positive = estimate.values > 1e-6 * np.linalg.norm(estimate.influence, axis=0)
    values = np.where(is_positive, estimate.values, np.nan)
    return estimate._replace(values=np.log(values), influence=estimate.influence / values)
