"""The caseload forecast: the number of spells running, entered and ended by each exit, by group."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_cnb._runtime.errors import InputError, format_list
from bayes_cnb.forecast.batches import ScoringBatches
from bayes_cnb.forecast.fitted import describe_truncation, format_censoring_note
from bayes_cnb.forecast.predictions import validate_interval
from bayes_cnb.forecast.projection import Projection, append_total
from bayes_cnb.forecast.register import Register, read_register
from bayes_cnb.forecast.timeline import (
    Entrants,
    HazardRatio,
    Timeline,
    is_schedule,
    measure_days,
    parse_hazard_ratio,
)
from bayes_cnb.io.dates import parse_timestamp

RUNNING, ENTERED, TOTAL = "running", "entered", "total"
RESULT_COLUMNS = ("time", "state", "expected", "lower", "upper")
OPTIONAL_COLUMNS = ("opening", "baseline")


@dataclass(frozen=True, kw_only=True)
class CaseloadOptions:
    """The arguments of `model.caseload`. `times` holds horizons in the model's unit, or dates."""

    times: np.ndarray
    by: Sequence[str] = ()
    interval: float | None = 0.9
    entrants: Entrants | None = None
    hazard_ratio: HazardRatio | None = None
    cumulative: bool = True
    total: bool = False


def parse_dated_times(times: Any) -> np.ndarray | None:
    """Return `times` as an array of timestamps if it holds dates, and otherwise None."""
    values = pd.Index(np.ravel(np.asarray(times, object))).infer_objects()
    if values.inferred_type not in ("date", "datetime", "datetime64", "string"):
        return None
    if values.inferred_type == "string" and pd.to_numeric(values, "coerce").notna().all():
        return None
    name = "each of `times` that is not a number"
    return np.array([parse_timestamp(value, name).tz_localize(None) for value in values], "M8[s]")


def forecast_caseload(batches: ScoringBatches, options: CaseloadOptions) -> pd.DataFrame:
    """Return the expected count and its interval for each group, time and state."""
    _validate_options(batches, options)
    fitted, register = batches.fitted, read_register(batches, options.by)
    has_entrants = options.entrants is not None
    elapsed = np.zeros(1) if has_entrants else register.elapsed[register.is_running]
    if (np.maximum(elapsed, 0) < fitted.baseline.min_elapsed).any():
        raise InputError(
            f"{describe_truncation(fitted)}. Shorter spells and `entrants` cannot be counted: "
            "omit them, or fit with spells observed from their start."
        )
    day = None if register.spells is None else register.day
    horizons = _resolve_horizons(batches, options.times)
    scenario = parse_hazard_ratio(fitted, options.hazard_ratio, day is not None)
    timeline = Timeline.from_horizons(horizons, day, fitted.unit, scenario.index)
    horizon_steps, periods = np.unique(timeline.times.searchsorted(horizons), return_inverse=True)
    projection = Projection(register, timeline, horizon_steps, options.cumulative, has_entrants)

    step_ratios = scenario.reindex(np.ceil(timeline.days), method="ffill").to_numpy()
    forecast = projection.forecast_counts(options.entrants, step_ratios)
    means, stocks = forecast.means, append_total(register.sum_weights(register.is_running))
    columns = {"expected": means}
    if options.interval is not None:
        has_total = bool(options.by) and options.total
        lower, upper = projection.compute_bounds(forecast, options.interval, has_total)
        # Rounding can put a certain count outside its interval.
        columns = {"expected": means.clip(lower, upper), "lower": lower, "upper": upper}
    if not options.cumulative:
        opening = np.column_stack([stocks, columns["expected"][:, :-1, 0]])
        columns["opening"] = np.broadcast_to(opening[..., None], means.shape)
    replaces_inflow = is_schedule(options.entrants) and projection.conditions.has_inflow
    if options.hazard_ratio is not None or replaces_inflow:
        entrants = "forecast" if replaces_inflow else options.entrants
        columns["baseline"] = projection.forecast_counts(entrants, np.ones_like(step_ratios)).means

    is_listed = stocks + append_total(projection.entry_counts) > 0
    is_listed[-1] = options.total
    groups = np.flatnonzero(is_listed) if options.by else np.zeros(1, int)
    columns = {name: values[groups][:, periods] for name, values in columns.items()}
    table = _tabulate_counts(register, options, groups, columns)
    note = format_censoring_note(fitted)
    table.attrs = {"unit": fitted.unit, "interval": options.interval, "note": note}
    return table


def _validate_options(batches: ScoringBatches, options: CaseloadOptions) -> None:
    if reserved := [name for name in options.by if name in RESULT_COLUMNS + OPTIONAL_COLUMNS]:
        raise InputError(
            f"the `by` column {format_list(reserved)} has the name of a result. Rename it."
        )
    for state in (RUNNING,) if options.cumulative else (RUNNING, ENTERED):
        if state in batches.fitted.grid.exits:
            raise InputError(f"an exit cannot be called {state!r} here. Fit with another name.")
    if batches.has_start_column and not batches.options.is_conditional:
        raise InputError(
            "a caseload counts the spells that are running on a date. Pass that date as `as_of`, "
            "or set `elapsed` to 0 if all these spells start now."
        )
    if options.interval is not None:
        validate_interval(options.interval)


def _resolve_horizons(batches: ScoringBatches, times: np.ndarray) -> np.ndarray:
    """Return `times` in the model's unit, measured from `as_of` if they are dates."""
    if times.dtype.kind != "M":
        return times
    rules = batches.date_rules
    if rules is None or batches.options.as_of is None:
        raise InputError("dates in `times` need the date of the forecast. Pass it as `as_of`.")
    days, day = rules.build_time_axis([]).convert(pd.Series(times)), rules.extract_day.item()
    if days.min() < day:
        raise InputError(
            f"the dates in `times` must not precede `as_of`, {rules.extract_date}: found "
            f"{times.min()}."
        )
    return batches.fitted.grid.validate_horizons(measure_days(day, days, rules.unit))


def _tabulate_counts(
    register: Register, options: CaseloadOptions, groups: np.ndarray, columns: dict[str, np.ndarray]
) -> pd.DataFrame:
    """Return the long table of `columns`, which are by `groups`, time and state."""
    states = np.array([RUNNING, *(register.fitted.grid.exits or ["ended"]), ENTERED])
    exit_indices = range(1, len(states) - 1)
    listed_states = [0, *exit_indices] if options.cumulative else [0, -1, *exit_indices]
    shape = (len(groups), len(options.times), len(listed_states))
    group_indices, time_indices, state_indices = np.indices(shape).reshape(3, -1)
    keys = register.group_keys
    if options.by and options.total:
        if (keys.astype(object) == TOTAL).all(axis=1).any():
            raise InputError(f"a group is already called {TOTAL!r}. Rename it, or omit `total`.")
        keys = pd.concat([keys.astype(object), pd.DataFrame(TOTAL, [0], keys.columns)])
    table = keys.iloc[groups[group_indices]].reset_index(drop=True)
    counts = {name: values[..., listed_states].ravel() for name, values in columns.items()}
    row_states = states[listed_states][state_indices]
    return table.assign(time=options.times[time_indices], state=row_states, **counts)
