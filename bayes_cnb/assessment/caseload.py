"""Caseload forecasts against what happened: the back-test of counts, and the fan chart."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import StrMethodFormatter
from numpy.typing import ArrayLike

from bayes_cnb._runtime.errors import InputError
from bayes_cnb._runtime.threads import track_progress
from bayes_cnb.assessment import plots
from bayes_cnb.assessment.evaluation.back_testing import (
    CutDates,
    parse_cut_dates,
    read_dated_spells,
)
from bayes_cnb.assessment.evaluation.validation import clone_for_refit
from bayes_cnb.estimator.labeling import resolve_horizons
from bayes_cnb.estimator.model import CensoredNaiveBayes
from bayes_cnb.forecast.caseload import RUNNING
from bayes_cnb.forecast.register import (
    YEAR_DAYS,
    Register,
    find_last_start,
    list_group_columns,
    read_dated_register,
)
from bayes_cnb.forecast.timeline import Entrants, Timeline, measure_days
from bayes_cnb.io.frames import Table
from bayes_cnb.spells.monthly import MonthGrid, get_month_ends, to_months
from bayes_cnb.spells.rules import Dates

_BASELINES = ("same_as_today", "same_as_last_year")
_FAN_COLUMNS = {0.5: ("lower_50", "upper_50"), 0.9: ("lower_90", "upper_90")}
_FAN_HISTORY_MONTHS = 48
_TRACK_RECORD_MONTHS = 3  # the horizon of each past forecast, and the time between them
_MIN_TRAINING_MONTHS = 6


def back_test_caseload(
    model: CensoredNaiveBayes,
    table: Table,
    dates: CutDates,
    times: ArrayLike | None = None,
    by: str | Sequence[str] | None = None,
    *,
    rules: Dates | None = None,
    entrants: Entrants | None = "forecast",
    interval: float = 0.9,
) -> pd.DataFrame:
    """Refit as of each date, forecast the number of running spells, and compare it with the count.

    Parameters
    ----------
    model : CensoredNaiveBayes
        Gives the settings and, if it is fitted, the features and the rules.
    table : DataFrame or TableFile
        Spells with dates, the ended ones included.
    dates : str, date or a list of them
        The dates of the forecasts.
    times : array-like, optional
        The horizons from each date. Those that end after the extract date are left out.
    rules : Dates, optional
        How to read the spells; by default the rules of the fit, up to the table's last start.
    by, entrants, interval
        As in `model.caseload`. With `entrants=None`, only spells running on each date are counted.

    Returns
    -------
    DataFrame
        The columns of `by`, `as_of`, `time`, the `date` of the count, `expected`, `lower`, `upper`,
        `actual`, `covered`, and the naive forecasts `same_as_today` and `same_as_last_year`.
        `attrs` holds the `coverage`, the mean absolute `errors` by forecast, and a `verdict`.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register
    >>> register = simulate_register(2_000, seed=1).drop(columns=["person", "exit"])
    >>> model = CensoredNaiveBayes().fit(register, Dates("start", "end", "2024-12-31"))
    >>> counts = assessment.back_test_caseload(model, register, ["2023-12-31", "2024-06-30"], [90])
    >>> counts["date"].astype(str).tolist()
    ['2024-03-30', '2024-09-28']
    """
    fit_rules = model.fitted.rules if hasattr(model, "fitted_") else None
    if rules is None and isinstance(fit_rules, Dates):
        last_date = max(pd.Timestamp(fit_rules.extract_date), find_last_start(table, fit_rules))
        rules = replace(fit_rules, extract_date=last_date, set_aside=bool(fit_rules.set_aside))
    frame, rules = read_dated_spells(model, table, rules)
    group_columns, tables = list_group_columns(by), []
    for cut_date in track_progress(parse_cut_dates(dates, rules), "back-testing"):
        cut_rules = replace(rules, extract_date=cut_date)
        refit = clone_for_refit(model).fit(frame, cut_rules)
        times = pd.unique(resolve_horizons(refit.fitted, times))  # the first refit sets the default
        counts = refit.caseload(frame, times, cut_date, by=by, interval=interval, entrants=entrants)
        counts = counts[counts["state"] == RUNNING].drop(columns="state")
        counts.insert(len(group_columns), "as_of", pd.Timestamp(cut_date))
        register = read_dated_register(refit.fitted, frame, rules.extract_date, group_columns)
        tables.append(_add_actual_counts(counts, register, cut_rules, entrants is not None))
    result = pd.concat(tables, ignore_index=True)
    if result.empty:
        raise InputError(
            f"every forecast ends after the extract date, {rules.extract_date}. Pass earlier "
            "`dates` or shorter `times`."
        )
    errors = result[["expected", *_BASELINES]].sub(result["actual"], axis=0).abs().mean().dropna()
    coverage = float(result["covered"].mean())
    clauses = [
        f"The {interval:.0%} intervals held {result['covered'].sum():,} of {len(result):,} counts "
        f"({coverage:.0%}). The forecast was off by {errors['expected']:,.1f} on average"
    ]
    for name, error in errors.drop("expected").items():
        clauses.append(f"“{name.replace('_', ' ')}” by {error:,.1f}")
    verdict = "; ".join(clauses) + "."
    result.attrs |= {"coverage": coverage, "errors": errors.to_dict(), "verdict": verdict}
    return result


def _add_actual_counts(
    counts: pd.DataFrame, register: Register, rules: Dates, has_entrants: bool
) -> pd.DataFrame:
    """Return `counts`, forecast on the extract date of `rules`, with those in `register`."""
    spells, cut_day = register.spells, rules.calendar_day
    assert spells is not None
    timeline = Timeline.from_horizons(counts["time"].to_numpy(), cut_day, rules.unit)
    days = timeline.days[timeline.times.searchsorted(counts["time"])]
    groups = register.find_groups(counts[register.group_keys.columns])
    is_counted = has_entrants | (spells.origin <= cut_day)

    def count_running(count_days: np.ndarray) -> np.ndarray:
        unique_days, indices = np.unique(count_days, return_inverse=True)
        stocks = [register.sum_weights(spells.is_running(day) & is_counted) for day in unique_days]
        return np.asarray(np.array(stocks)[indices, groups])

    actual, year_before = count_running(days), days - YEAR_DAYS
    has_last_year = has_entrants & (year_before >= register.window[0]) & (year_before <= cut_day)
    dates = counts["as_of"] + pd.to_timedelta(days - cut_day, "D").round("s")
    counts.insert(list(counts).index("time") + 1, "date", dates)
    return counts.assign(
        actual=actual,
        covered=(counts["lower"] <= actual) & (actual <= counts["upper"]),
        same_as_today=count_running(np.full(len(days), cut_day)),
        same_as_last_year=np.where(has_last_year, count_running(year_before), np.nan),
    )[days <= register.day]


def plot_caseload_back_test(counts: pd.DataFrame, path: str | Path | None = None) -> Figure:
    """Plot past forecasts of the caseload against the actual counts, with a panel for each group.

    Parameters
    ----------
    counts : DataFrame
        From `back_test_caseload`. Of more than 12 groups, the 12 largest are drawn.
    path : str or Path, optional
        Save the figure here, in the format of the suffix, such as .png, .svg or .pdf.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register
    >>> register = simulate_register(2_000, seed=1).drop(columns=["person", "exit"])
    >>> model = CensoredNaiveBayes().fit(register, Dates("start", "end", "2024-12-31"))
    >>> counts = assessment.back_test_caseload(model, register, "2024-06-30", [90])
    >>> figure = assessment.plot_caseload_back_test(counts)
    """
    if counts.empty or not {"as_of", "actual"} <= set(counts):
        raise InputError("there is nothing to plot. Pass a result of `back_test_caseload`.")

    def draw_panel(axes: Axes, rows: pd.DataFrame) -> list[Line2D]:
        stocks = rows.groupby("as_of")["same_as_today"].first()
        actual = pd.concat([stocks, rows.groupby("date")["actual"].first()]).sort_index()
        axes.plot(actual, "o-", color="black", ms=3, lw=1, label="Actual")
        _draw_past_forecasts(axes, rows)
        _format_date_axes(axes)
        return list(axes.get_lines()[:2])

    group_columns = list(counts.columns[: list(counts).index("as_of")])
    figure = plots.plot_groups(counts, group_columns, draw_panel, [counts.attrs.get("verdict")])
    if path is not None:
        plots.save_figure(figure, path)
    return figure


@dataclass(frozen=True, repr=False)
class Outlook:
    """The result of `forecast_outlook`.

    Attributes
    ----------
    history : Series
        The number of running spells at each month's end, up to the date of the forecast.
    forecast : DataFrame
        By date: `expected`, and `lower_50`, `upper_50`, `lower_90` and `upper_90`.
    track_record : DataFrame or None
        The result of `back_test_caseload`, or None if the history is too short.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register
    >>> register = simulate_register(2_000, seed=1).drop(columns=["person", "exit"])
    >>> model = CensoredNaiveBayes().fit(register, Dates("start", "end", "2024-12-31"))
    >>> len(assessment.forecast_outlook(model, register, months=6, refits=0).forecast)
    6
    """

    history: pd.Series
    forecast: pd.DataFrame
    track_record: pd.DataFrame | None

    def plot(self, path: str | Path | None = None) -> Figure:
        """Plot the forecast as a fan chart after its history, with the past forecasts.

        Parameters
        ----------
        path : str or Path, optional
            Save the figure here, in the format of the suffix, such as .png, .svg or .pdf.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register
        >>> register = simulate_register(2_000, seed=1).drop(columns=["person", "exit"])
        >>> model = CensoredNaiveBayes().fit(register, Dates("start", "end", "2024-12-31"))
        >>> figure = assessment.forecast_outlook(model, register, refits=0).plot()
        """
        figure, [axes] = plots.create_figure()
        axes.plot(self.history, color="black", lw=1.3, label="Actual")
        today = pd.DataFrame(self.history.iloc[-1], self.history.index[-1:], self.forecast.columns)
        fan = pd.concat([today, self.forecast])
        axes.plot(fan["expected"], color=plots.BLUE, label="Forecast")
        for level, (lower, upper) in _FAN_COLUMNS.items():
            band = axes.fill_between(fan.index, fan[lower], fan[upper], color=plots.BLUE, lw=0)
            band.set(alpha=0.6 - level / 2, label=f"{level:.0%} interval")
        if self.track_record is not None:
            _draw_past_forecasts(axes, self.track_record)
        _format_date_axes(axes)
        plots.add_legend(figure, *axes.get_legend_handles_labels())
        if path is not None:
            plots.save_figure(figure, path)
        return figure


def forecast_outlook(
    model: CensoredNaiveBayes,
    table: Table,
    as_of: str | date | None = None,
    *,
    months: int = 12,
    refits: int = 4,
) -> Outlook:
    """Forecast the total caseload month by month, with its history and its track record.

    Parameters
    ----------
    model : CensoredNaiveBayes
        A model fitted from dates.
    table : DataFrame or TableFile
        Spells with dates, the ended ones included.
    as_of : date, optional
        The table's extract date; by default that of the fit.
    months : int
        The number of month ends to forecast, as far as the follow-up allows.
    refits : int
        The number of past quarters for which to refit and forecast three months ahead.

    Returns
    -------
    Outlook

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register
    >>> register = simulate_register(2_000, seed=1).drop(columns=["person", "exit"])
    >>> model = CensoredNaiveBayes().fit(register, Dates("start", "end", "2024-12-31"))
    >>> assessment.forecast_outlook(model, register, refits=1).track_record["covered"].size
    3
    """
    fitted, rules = model.fitted, model.fitted.rules
    if not isinstance(rules, Dates):
        raise InputError("an outlook needs a model that was fitted from dates.")
    extract_date = as_of or rules.extract_date
    rules = replace(rules, extract_date=extract_date, set_aside=bool(rules.set_aside))
    as_of, day = str(rules.extract_date), rules.calendar_day

    def to_dates(days: np.ndarray) -> pd.DatetimeIndex:
        return pd.Timestamp(as_of) + pd.to_timedelta(days - day, "D")

    month_ends = get_month_ends(to_months(day + 1) + np.arange(months))
    horizons = measure_days(day, month_ends, rules.unit)
    horizons = horizons[horizons <= fitted.grid.follow_up]
    if len(horizons) == 0:
        raise InputError(f"`months` must be positive and within the follow-up: found {months}.")
    forecast = pd.DataFrame(index=to_dates(month_ends[: len(horizons)]))
    for level, bound_columns in _FAN_COLUMNS.items():
        counts = model.caseload(table, horizons, as_of, interval=level, entrants="forecast")
        counts = counts[counts["state"] == RUNNING].set_axis(forecast.index)
        forecast[["expected", *bound_columns]] = counts[["expected", "lower", "upper"]]

    register = read_dated_register(fitted, table, as_of)
    assert register.spells is not None
    grid = MonthGrid.ending_on(day, _FAN_HISTORY_MONTHS).start_from(min(register.window[0], day))
    stocks = [register.weights @ register.spells.is_running(end) for end in grid.boundaries[1:]]
    history = pd.Series(stocks, to_dates(grid.boundaries[1:]), name=RUNNING)
    cut_dates = history.index[_MIN_TRAINING_MONTHS:][::-_TRACK_RECORD_MONTHS][1 : 1 + refits]
    track_record = None
    if len(cut_dates):
        times = measure_days(day, day + 30 * np.arange(1, 1 + _TRACK_RECORD_MONTHS), rules.unit)
        track_record = back_test_caseload(model, table, [*cut_dates], times, rules=rules)
    return Outlook(history, forecast, track_record)


def _draw_past_forecasts(axes: Axes, counts: pd.DataFrame) -> None:
    """Draw each forecast of a back-test as a path from the count on its date, with its interval."""
    label = f"Past forecasts, with {counts.attrs.get('interval', 0.9):.0%} intervals"
    for index, (as_of, rows) in enumerate(counts.sort_values("date").groupby("as_of")):
        dates, stock = [as_of, *rows["date"]], rows["same_as_today"].iloc[0]
        expected, lower, upper = ([stock, *rows[name]] for name in ("expected", "lower", "upper"))
        axes.plot(dates, expected, color=plots.ORANGE, lw=1.3, label=None if index else label)
        axes.fill_between(dates, lower, upper, color=plots.ORANGE, alpha=0.25, lw=0)


def _format_date_axes(axes: Axes) -> None:
    plots.set_date_axis(axes)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set_ylabel("Running spells")
