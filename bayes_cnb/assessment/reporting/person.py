"""Render one person's prediction, attributions and curve as a printable HTML page."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bayes_cnb._runtime.errors import InputError
from bayes_cnb.assessment import plots
from bayes_cnb.assessment.reporting.rendering import format_percent, render_page, validate_page_path
from bayes_cnb.estimator.model import CensoredNaiveBayes
from bayes_cnb.forecast.adjustment import BatchForecast, CalendarEffects, forecast_calendar_effects
from bayes_cnb.forecast.attributions import describe_top_contributions, predict_reference
from bayes_cnb.forecast.batches import Batch, ScoringBatches, ScoringOptions
from bayes_cnb.forecast.column_types import exclude_names, list_file_columns
from bayes_cnb.forecast.fitted import Fitted, describe_truncation, list_censored_exits
from bayes_cnb.forecast.predictions import get_exit_index
from bayes_cnb.io.columns import encode_labels, format_label, get_column
from bayes_cnb.io.frames import Table
from bayes_cnb.io.table import TableFile
from bayes_cnb.spells.monthly import to_whole_days
from bayes_cnb.spells.rules import Column, Dates, Durations
from bayes_cnb.spells.time_units import (
    DAYS_PER_UNIT,
    compute_time_between,
    convert_to_unit,
    format_rounded_duration,
    to_day_numbers,
)

_INTERVAL = 0.9
_CURVE_POINT_COUNT = 241
_MIN_BAR_SCALE = 0.1  # the smallest contribution whose bar has the full width
_MIN_PROBABILITY = 1e-9  # a forecast is never certain, so the page shows neither 0% nor 100%
_MAX_DAY_ERROR = 4  # between calendar months or years and those of mean length


@dataclass(frozen=True)
class PersonSpell:
    """A spell for which the table records no end."""

    fitted: Fitted
    batch: Batch  # of one row
    person_id: str
    min_duration: float = 0.0  # a lower bound on the time since its start
    start_date: np.datetime64 | None = None
    as_of: np.datetime64 | None = None
    effects: CalendarEffects | None = None

    def get_horizon_date(self, horizon: float, ahead: bool) -> np.datetime64 | None:
        """Return the last date up to `horizon`; None without dates, or for a unit under a day."""
        origin, unit = self.as_of if ahead else self.start_date, self.fitted.unit
        if origin is None or unit is None or DAYS_PER_UNIT[unit] < 1:
            return None
        day, mean_offset = to_day_numbers(origin), round(horizon * DAYS_PER_UNIT[unit])
        offsets = mean_offset + np.arange(-_MAX_DAY_ERROR, _MAX_DAY_ERROR + 1)
        times = compute_time_between(day, day + offsets, unit)
        return origin + np.timedelta64(offsets[times <= horizon + 1e-6].max(), "D")

    def validate_horizon(self, horizon: float, ahead: bool) -> None:
        """Raise `InputError` unless `horizon` lies in the future."""
        if horizon <= 0:
            raise InputError(f"`time` must be above 0; got {horizon:g}.")
        if not ahead and horizon <= self.min_duration:
            format_duration = self.fitted.format_duration
            options = "`ahead`"
            if self.batch.elapsed is None:
                options += " with `elapsed`" if self.start_date is None else " with `as_of`"
            raise InputError(
                f"the horizon, {format_duration(horizon)} after the start, has passed: the spell "
                f"began {format_duration(round(self.min_duration, 2))} ago. Pass a longer "
                f"`time`, or {options} to count it from now."
            )


def person_page(
    model: CensoredNaiveBayes,
    table: Table,
    time: float | None = None,
    as_of: str | date | None = None,
    elapsed: Column = None,
    ahead: bool = False,
    *,
    person: object = None,
    target: str | None = None,
    top: int = 5,
    state: str = "registered",
    name: str | None = None,
    id: str | Sequence[str] | None = None,
    start: str | None = None,
    set_aside: bool = False,
    trust_spells: bool = False,
    path: str | Path | None = None,
) -> str:
    """Render one person's prediction, largest contributions and curve as an HTML page.

    A spell that has ended and a horizon that has passed raise `InputError`.

    Parameters
    ----------
    model : CensoredNaiveBayes
        A fitted model.
    table, as_of, elapsed, ahead, start, trust_spells
        As in `CensoredNaiveBayes.forecast`.
    time : float, optional
        The horizon; by default the median event time.
    person : optional
        The person's value in the id column. If omitted, the table must have one spell to score.
    target : str, optional
        One of `exits_`: show its incidence instead of survival.
    top : int
        The number of contributions to list. The others are summed.
    state : str
        The words for a running spell, as in "still registered"; for example "in hospital".
    name : str, optional
        The model's name, which the page shows beside its checksum.
    id : str or sequence of str, optional
        The id column; by default the fit's id, if the table has it.
    set_aside : bool
        Skip rows with invalid dates, as in `Dates`; by default as in the fit.
    path : path, optional
        The .html file to write.

    Returns
    -------
    str
        The HTML. It holds no data from any other row.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> model = CensoredNaiveBayes([2]).fit([["a"], ["b"]] * 50, duration=[1, 3, 2, 4] * 25)
    >>> "X0 “b” raises the chance" in assessment.person_page(model, [["b"]], 2)
    True
    """
    validate_page_path(path)
    if not state.strip():
        raise InputError("`state` must be the words that follow 'still', such as 'registered'.")
    fitted = model.fitted
    options = ScoringOptions(
        as_of=as_of,
        elapsed=elapsed,
        start=start,
        id=id,
        set_aside=set_aside,
        trust_spells=trust_spells,
    )
    spell = _find_spell(fitted, table, options, person)
    batch, exit_index = spell.batch, get_exit_index(fitted, target)
    horizon = fitted.baseline.resolve_horizon(convert_to_unit(time, fitted.unit))
    query = batch.build_query(np.array([horizon]), ahead, exit_index)
    spell.validate_horizon(horizon, ahead)

    forecast = BatchForecast(fitted, batch, query, spell.effects)
    attributions = forecast.compute_attributions(exit_index)
    bounds = forecast.predict_interval(exit_index, _INTERVAL)[0, 0]
    values = [*attributions.prediction, *attributions.reference, *bounds]
    probability, reference, lower, upper = np.clip(values, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    descriptions = describe_top_contributions(fitted.design, batch, attributions.contributions, top)
    sentences = [sentence for [sentence] in descriptions if pd.notna(sentence)]
    contributions = attributions.contributions[:, 0]
    contributions = contributions[np.argsort(-np.abs(contributions), kind="stable")]
    bar_lengths = contributions / np.abs(contributions).max(initial=_MIN_BAR_SCALE)

    time_origin = "after the start"
    if ahead:
        time_origin = "later" if spell.as_of else "from now"
    censored_exits = list_censored_exits(fitted.rules, fitted.account) if fitted.rules else []
    return render_page(
        "person.html",
        fitted,
        name,
        path,
        spell=spell,
        state=state,
        elapsed=None
        if batch.elapsed is None
        else format_rounded_duration(batch.elapsed[0], fitted.unit),
        horizon=f"{format_rounded_duration(horizon, fitted.unit)} {time_origin}",
        horizon_date=spell.get_horizon_date(horizon, ahead),
        target=target,
        probability=probability,
        reference=reference,
        interval=_INTERVAL,
        bounds=_format_bounds(lower, upper),
        reasons=[*zip(sentences, bar_lengths, strict=False)],
        remainder=100 * contributions[len(sentences) :].sum(),
        figure=_plot_curves(spell, horizon, ahead, exit_index, state),
        is_extrapolated=query.times.max() > fitted.grid.follow_up,
        censored_exits=[f"“{exit}”" for exit in censored_exits],
    )


def _find_spell(
    fitted: Fitted, table: Table, options: ScoringOptions, person: object
) -> PersonSpell:
    """Return the one running spell of `person`, or of `table` if `person` is None."""
    if options.as_of is None and isinstance(table, TableFile) and fitted.rules:
        absent_columns = exclude_names(fitted.rules.columns, list_file_columns(table))
        outcome_columns = exclude_names(fitted.rules.columns, absent_columns)
        options = replace(options, extra_columns=outcome_columns)
    batches = ScoringBatches(fitted, table, options)
    batch, person_id = _select_running_row(batches, person), ""
    if batches.id_columns:
        person_id = format_label(get_column(batch.frame, batches.id_columns[0]).iloc[0])
    spell = PersonSpell(fitted, batch, person_id)

    if options.as_of is None and isinstance(fitted.rules, Dates):
        date_order = getattr(batches.table, "date_order", None) or fitted.rules.date_order
        spell = _read_dates(spell, replace(fitted.rules, date_order=date_order))
    elif options.as_of is None and isinstance(fitted.rules, Durations):
        spell = _read_duration(spell, fitted.rules)
    if batch.elapsed is None:
        return spell
    elapsed = float(batch.elapsed[0])
    if elapsed < fitted.baseline.min_elapsed:
        raise InputError(
            f"{describe_truncation(fitted)}, and this spell has lasted only "
            f"{fitted.format_duration(elapsed)}. Fit with spells that were seen from their start."
        )
    if batch.spells is None or batches.date_rules is None:
        return replace(spell, min_duration=elapsed, start_date=None)
    as_of = np.datetime64(str(batches.date_rules.extract_date))
    effects = forecast_calendar_effects(batches, fitted.grid.follow_up)
    start_date = np.datetime64(int(to_whole_days(batch.spells.origin[0])), "D")
    return PersonSpell(fitted, batch, person_id, elapsed, start_date, as_of, effects)


def _select_running_row(batches: ScoringBatches, person: object) -> Batch:
    if person is not None and not batches.id_columns:
        raise InputError("`person` requires an id column. Pass its name as `id`.")

    def select_person_rows(batch: Batch) -> Batch:
        if person is None:
            return batch
        codes, labels = encode_labels(get_column(batch.frame, batches.id_columns[0]))
        is_match = [label == format_label(person) for label in labels]
        return batch.select_rows(np.array([*is_match, False])[codes])  # code -1 is a missing id

    matches = batches.map_batches(select_person_rows, warn_unseen=False)
    running_count = sum(batch.is_running.sum() for batch in matches)
    if running_count == 1:
        batch = next(batch for batch in matches if batch.is_running.any())
        return batch.select_rows(batch.is_running)
    subject = "the table" if person is None else f"the person {format_label(person)!r}"
    if running_count:
        raise InputError(
            f"the page requires one spell, but {subject} has {running_count:,}. Pass `person`, "
            "and `as_of` to select the spell that was running on that date."
        )
    if any(len(batch.frame) for batch in matches):
        raise InputError(
            f"{subject} has no running spell on {batches.options.as_of}. Pass as `as_of` a date "
            "on which the spell was running."
        )
    raise InputError(
        f"there is no row for {subject}. Pass `person` as the table has it, with any leading zeros."
    )


def _read_dates(spell: PersonSpell, rules: Dates) -> PersonSpell:
    """Return `spell` with the start date in its row. Raise `InputError` if it has an end date."""
    frame = spell.batch.frame
    absent_columns = exclude_names([rules.start, rules.end], map(str, frame.columns))
    frame = frame.assign(**dict.fromkeys(absent_columns, np.datetime64("NaT", "s")))
    [start_date], [end_date] = rules.parse_date_columns(frame)
    if not np.isnat(end_date):
        raise InputError(
            f"this spell ended on {end_date}, so there is nothing to forecast. Choose another "
            "`person`, or pass as `as_of` a date on which it was running."
        )
    # The start of an episode is not always that of its spell.
    if np.isnat(start_date) or rules.continue_codes:
        return spell
    start_day = rules.build_time_axis([]).convert_date(start_date)
    duration = compute_time_between(start_day, rules.extract_day, rules.unit)
    return replace(spell, start_date=start_date, min_duration=float(duration))


def _read_duration(spell: PersonSpell, rules: Durations) -> PersonSpell:
    """Return `spell` with the duration in its row. Raise `InputError` if it has an event."""
    rules = replace(rules, entry=None, weight=None, id=None, set_aside=False, trust_spells=True)
    try:
        spells = rules.read(spell.batch.frame).spells
    except InputError:  # the row has no outcome
        return spell
    if rules.event is None or not len(spells):
        return spell
    if spells.event[0]:
        raise InputError(
            f"column {rules.event!r} shows that this spell has ended, so there is nothing to "
            "forecast. Choose another `person`, or remove that column to see the forecast."
        )
    return replace(spell, min_duration=float(spells.duration[0]))


def _format_bounds(lower: float, upper: float) -> str:
    """Return an interval in words, such as "between 5% and 9%" or "3% or less"."""
    lower_text, upper_text = format_percent(lower), format_percent(upper)
    if lower_text == upper_text:
        return f"about {lower_text}" if lower_text[0].isdigit() else lower_text
    if lower < 0.01 and upper <= 0.99:
        return f"{upper_text} or less"
    if upper > 0.99 and lower >= 0.01:
        return f"{lower_text} or more"
    return f"between {lower_text} and {upper_text}"


def _plot_curves(
    spell: PersonSpell, horizon: float, ahead: bool, exit_index: int | None, state: str
) -> Figure:
    """Plot the person's curve with its interval, and the average person's curve."""
    fitted, batch = spell.fitted, spell.batch
    start_time = 0.0 if ahead or batch.elapsed is None else float(batch.elapsed[0])
    end_time = min(start_time + 2 * (horizon - start_time), fitted.grid.follow_up)
    end_time = max(end_time, horizon)
    times = np.union1d(np.linspace(start_time, end_time, _CURVE_POINT_COUNT), [horizon])
    query = batch.build_query(times, ahead, exit_index)
    forecast = BatchForecast(fitted, batch, query, spell.effects)
    prediction = forecast.predict_point(exit_index)[0]
    lower, upper = forecast.predict_interval(exit_index, _INTERVAL)[0].T
    reference = forecast.shift_reference(exit_index, predict_reference(fitted, query)[None])[0]

    figure, [axes] = plots.create_figure(height=3)
    y_label = f"Chance of being still {state}"
    if exit_index is not None:
        y_label = f"Chance of having left for the reason “{fitted.grid.exits[exit_index]}”"
    plots.format_survival_axes(axes, fitted.unit, plots.wrap_label(y_label, 30))
    time_origin = "from now" if ahead else "since the start"
    axes.set_xlabel(plots.format_label(f"{(fitted.unit or 'time').capitalize()} {time_origin}"))
    x, horizon_date = times, spell.get_horizon_date(horizon, ahead)
    if horizon_date is not None:
        days = (times - horizon) * DAYS_PER_UNIT[str(fitted.unit)]
        x = (pd.Timestamp(horizon_date) + pd.to_timedelta(days, "D")).to_numpy()
        plots.set_date_axis(axes)
        axes.set_xlabel("Date")

    band = axes.fill_between(x, lower, upper, step="post", color=plots.BLUE, alpha=0.2, lw=0)
    marker_index = np.searchsorted(times, horizon)
    style: dict[str, Any] = {"where": "post", "marker": "o", "markevery": [marker_index]}
    [line] = axes.step(x, prediction, color=plots.BLUE, clip_on=False, **style)
    [reference_line] = axes.step(x, reference, "--", color=plots.GREY, clip_on=False, **style)
    labels = ["This person", f"Likely range ({_INTERVAL:.0%} sure)", "The average person"]
    plots.add_legend(axes, [line, band, reference_line], labels)
    return figure
