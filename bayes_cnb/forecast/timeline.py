"""The steps of a forecast, and the scenario in them: hazard ratios and future entrants."""

from collections.abc import Hashable, Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import scipy  # loads `scipy.interpolate`, which is slow to import, on first use

from bayes_cnb._runtime.errors import InputError
from bayes_cnb.forecast.counts import Cohort, sample_strata
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.predictions import get_exit_index, predict_risk_score
from bayes_cnb.forecast.register import YEAR_DAYS, Register
from bayes_cnb.forecast.series import predict_states
from bayes_cnb.io.dates import parse_date
from bayes_cnb.likelihood.prediction import PredictionQuery
from bayes_cnb.spells.monthly import get_month_ends, to_months, to_whole_days
from bayes_cnb.spells.time_units import (
    DAYS_PER_UNIT,
    compute_time_between,
    format_day,
    round_times,
    to_day_numbers,
)

type HazardRatio = float | pd.Series | Mapping[str, float | pd.Series]

_MAX_HAZARD_RATIO = 1_000

type Entrants = float | pd.Series | Mapping[Hashable, float] | Literal["forecast", "last-year"]

_MAX_RATE = 1e9
_SAMPLE_SIZE = 20_000  # rows that represent the entrants, over all groups
_MAX_AGE_COUNT = 96  # at which their curves are evaluated


class Timeline(NamedTuple):
    """Consecutive steps from now. With a date, each lies within one calendar month."""

    times: np.ndarray  # the end of each step, in the model's unit
    days: np.ndarray  # the same as fractional day numbers
    day: float | None  # the day number of now

    @classmethod
    def from_horizons(
        cls, horizons: np.ndarray, day: float | None, unit: str | None, change_days: Any = ()
    ) -> Self:
        """Build with a step that ends at each horizon, and starts on each of `change_days`."""
        if day is None or unit is None:
            times = np.unique(horizons)
            return cls(times, times, None)
        month_count = int(horizons.max() * DAYS_PER_UNIT[unit] / 28) + 2
        month_ends = get_month_ends(to_months(day) + np.arange(month_count))
        all_days = np.append(day, np.arange(int(day) + 1, month_ends[-1] + 1))
        all_times = measure_days(day, all_days, unit)
        cuts = all_times[np.isin(all_days, [*month_ends, *np.subtract(change_days, 1)])]
        times = np.union1d(horizons, cuts[(cuts > 0) & (cuts < horizons.max())])
        return cls(times, np.interp(times, all_times, all_days).round(6), day)

    @property
    def lengths(self) -> np.ndarray:
        """The length of each step, in the model's unit."""
        return np.diff(self.times, prepend=0)

    @property
    def day_counts(self) -> np.ndarray:
        return np.diff(self.days, prepend=self.day or 0)

    @property
    def months(self) -> np.ndarray:
        """The month number of each step; 0 without a date."""
        return to_months(self.days * (self.day is not None))

    @property
    def month_fractions(self) -> np.ndarray:
        """The fraction of its month that each step covers."""
        return self.day_counts / (get_month_ends(self.months) - get_month_ends(self.months - 1))


def measure_days(day: float, later_days: np.ndarray, unit: str) -> np.ndarray:
    """Return the time in `unit` from the day number `day` to each of `later_days`."""
    return round_times(compute_time_between(np.full(len(later_days), day), later_days, unit))


def parse_schedule(values: pd.Series, name: str, has_date: bool, max_value: float) -> pd.Series:
    """Return the Series by date in the parameter `name`, sorted and indexed by day numbers."""
    if not has_date:
        raise InputError(f"`{name}` by date needs the date of the forecast. Pass it as `as_of`.")
    index = values.index
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    days = [int(to_day_numbers(parse_date(day, f"each date in `{name}`"))) for day in index]
    if not days or len(set(days)) < len(days):
        raise InputError(f"`{name}` must have one value for each of one or more distinct dates.")
    numbers = [validate_number(value, name, max_value) for value in values]
    return pd.Series(numbers, days).sort_index()


def validate_number(value: object, name: str, max_value: float) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) <= max_value):
        raise InputError(f"`{name}` must be a number from 0 to {max_value:,.0f}: found {value!r}.")
    return float(value)


def parse_hazard_ratio(fitted: Fitted, ratio: HazardRatio | None, has_date: bool) -> pd.DataFrame:
    """Return a scenario's ratio for each exit, from each day number in the index onwards."""
    first_day = np.iinfo(np.int32).min
    exit_indices = range(fitted.grid.exit_count)
    if isinstance(ratio, Mapping):
        ratios = {get_exit_index(fitted, str(exit)): value for exit, value in ratio.items()}
    else:
        ratios = dict.fromkeys(exit_indices, 1.0 if ratio is None else ratio)
    schedules = {
        exit: parse_schedule(value, "hazard_ratio", has_date, _MAX_HAZARD_RATIO)
        if isinstance(value, pd.Series)
        else pd.Series([validate_number(value, "hazard_ratio", _MAX_HAZARD_RATIO)], [first_day])
        for exit, value in ratios.items()
    }
    table = pd.DataFrame(schedules, columns=exit_indices, dtype=float)
    return table.reindex(table.index.union([first_day])).ffill().fillna(1.0)


class Inflow(NamedTuple):
    """Entrants by group and step.

    A draw of them is `fixed_counts` plus `fractions` of a draw of the register's inflow.
    """

    expected_counts: np.ndarray
    fixed_counts: np.ndarray
    fractions: np.ndarray
    has_group_rate: np.ndarray  # by group: whether `entrants` names it


def is_schedule(entrants: object) -> bool:
    """Return whether `entrants` is a Series by date, and not by group."""
    if not isinstance(entrants, pd.Series):
        return False
    if entrants.index.inferred_type == "string":
        return bool(entrants.index.str.fullmatch(r"\d{4}-\d\d-\d\d").all())
    return entrants.index.inferred_type in ("date", "datetime", "datetime64", "period")


def select_entrants(register: Register) -> Cohort:
    """Return weighted rows that represent the features of future entrants: first episodes."""
    fitted, spells, weights = register.fitted, register.spells, register.weights
    is_selected = np.ones(len(weights), bool) if spells is None else spells.is_entrant
    if spells is not None and not register.is_running.all():
        first_day = max(register.day + 1 - YEAR_DAYS, register.window[0])
        is_selected = is_selected & (spells.origin >= first_day)
    rows = np.flatnonzero(is_selected)
    if len(rows) == 0:
        raise InputError("the table has no spell that could represent `entrants`. Check `as_of`.")
    codes, weights = np.ascontiguousarray(register.codes[:, rows]), weights[rows]
    if register.is_running.all() and register.elapsed.min() >= 0:
        # Running spells are a length-biased sample, so each is weighted by 1 / its mean duration.
        weights = weights / np.maximum(-predict_risk_score(fitted, codes), 1e-9)
        weights *= register.weights[rows].sum() / weights.sum()
    query = PredictionQuery(np.array([fitted.baseline.median_event_time]))
    return Cohort(codes, register.groups[rows], weights, query, register.group_count)


def resolve_inflow(
    entrants: Entrants | None,
    register: Register,
    timeline: Timeline,
    group_weights: np.ndarray,
    entry_rates: np.ndarray | None,
) -> Inflow:
    """Return the inflow that `entrants` specifies, shared in proportion to `group_weights`.

    `entry_rates` is the forecast of the register's entries per day, if its history is known.
    """
    fractions = group_weights / max(group_weights.sum(), 1e-300)
    counts = np.full((len(fractions), len(timeline.times)), np.nan)  # NaN where none is specified
    has_group_rate, uses_last_year = np.zeros(len(fractions), bool), False
    if isinstance(entrants, str):
        if entrants not in ("forecast", "last-year"):
            raise InputError(
                f"`entrants` must be 'forecast', 'last-year' or a rate: found {entrants!r}."
            )
        uses_last_year = entrants == "last-year"
    elif is_schedule(entrants):
        schedule = parse_schedule(entrants, "entrants", timeline.day is not None, _MAX_RATE)
        monthly_counts = schedule.groupby(to_months(schedule.index)).sum()
        step_counts = monthly_counts.reindex(timeline.months, method="ffill").to_numpy()
        counts = np.outer(fractions, step_counts * timeline.month_fractions)
    elif isinstance(entrants, Mapping | pd.Series):
        rates, uses_last_year = dict(entrants.items()), True
        keys = pd.DataFrame([np.ravel(np.array(key, object)) for key in rates])
        for (key, rate), group in zip(rates.items(), register.find_groups(keys), strict=True):
            if group < 0 or not fractions[group]:
                raise InputError(
                    f"`entrants` names the group {key!r}, but the table has no recent spell in it "
                    "that could represent them. Name groups by their values in the columns of `by`."
                )
            counts[group] = validate_number(rate, "entrants", _MAX_RATE) * timeline.lengths
            has_group_rate[group] = True
    else:
        rate = 0 if entrants is None else validate_number(entrants, "entrants", _MAX_RATE)
        counts = np.outer(rate * fractions, timeline.lengths)

    is_missing, fixed_counts = np.isnan(counts), np.nan_to_num(counts)
    missing_fractions = fractions[:, None] * is_missing
    if not missing_fractions.any():
        return Inflow(fixed_counts, fixed_counts, missing_fractions, has_group_rate)
    if entry_rates is None:
        raise InputError(
            "forecasting `entrants` needs `as_of`, and a table that holds the ended spells too, of "
            "at least one whole month. Add them, or give a rate for every group and month."
        )
    default_rates = missing_fractions * entry_rates
    if uses_last_year:
        default_rates = _compute_last_year_rates(register)[:, None]
    expected_counts = np.where(is_missing, default_rates * timeline.day_counts, counts)
    return Inflow(expected_counts, fixed_counts, missing_fractions, has_group_rate)


def predict_entrant_states(register: Register, entrants: Cohort, timeline: Timeline) -> np.ndarray:
    """Return the state probabilities of entrants: groups by arrival steps by steps by states.

    Arrivals are uniform within a step. Before their arrival, all entrants count as running.
    """
    predictor, grid, times = register.fitted.predictors.point, register.fitted.grid, timeline.times
    knots = np.union1d(grid.knots[grid.knots < times[-1]], [0, max(times[-1], 1e-9)])
    if len(knots) > _MAX_AGE_COUNT:
        indices = np.linspace(0, np.sqrt(len(knots) - 1), _MAX_AGE_COUNT) ** 2
        knots = np.unique(knots[indices.round().astype(int)])
    sample, _ = sample_strata(entrants, predictor, _SAMPLE_SIZE)
    query = PredictionQuery((knots[1:] + knots[:-1]) / 2)
    curves = sample.sum_by_group(predict_states(predictor, sample.codes, query)[0])
    curves /= np.maximum(curves.sum(axis=-1, keepdims=True), 1e-300)
    areas = np.cumulative_sum(curves * np.diff(knots)[:, None], axis=1, include_initial=True)

    ages = np.maximum(times - np.append(0, times)[:, None], 0)
    states = -np.diff(scipy.interpolate.make_interp_spline(knots, areas, k=1, axis=1)(ages), axis=1)
    states /= np.maximum(timeline.lengths, 1e-300)[:, None, None]
    states[..., 0] = 1 - states[..., 1:].sum(axis=-1)
    return np.maximum(states, 0)


def _compute_last_year_rates(register: Register) -> np.ndarray:
    """Return each group's entries per day in the last year, or since the register began."""
    spells = register.spells
    assert spells is not None
    oldest_day = int(to_whole_days(spells.origin.min()))
    first_day = max(register.day + 1 - YEAR_DAYS, oldest_day, register.min_day)
    # A new register has few exits in its first month.
    tolerance = 31 if first_day == oldest_day and not register.is_running.all() else 0
    if register.window[0] > first_day + tolerance:
        raise InputError(
            f"last year's rate of `entrants` needs that year's ended spells too, from "
            f"{format_day(int(first_day))}, but the table lacks those before about "
            f"{format_day(int(register.window[0]))}. Add them, or pass 'forecast' or a rate."
        )
    entry_counts = register.sum_weights(spells.is_entrant & (spells.origin > first_day - 1))
    return entry_counts / (register.day + 1 - first_day)
