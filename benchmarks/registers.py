"""Back-test caseload forecasts on registers that change over time, beside exponential smoothing.

    python benchmarks/registers.py [REGISTER ...] [--data DIRECTORY] [--by COLUMN]

At each quarter's end from the second year on, a refit forecasts two counts 30, 91 and 182 days
ahead: the `stock` of that day's spells that still run, and the `total` with entrants. `error` is
the mean absolute error and `score` the 90% interval score (Gneiting and Raftery 2007), both as
percentages of the mean count. `--data` adds shelter.parquet and casework.parquet, if it has them.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from bayes_cnb import CensoredNaiveBayes, Dates, assessment

FIRST_DATE = pd.Timestamp("2017-01-01")
HORIZONS = [30, 91, 182]
REAL_COLUMNS = {
    "shelter": ["intake_date", "outcome_date", "animal_type", "intake_condition", "intake_type"],
    "casework": ["opendate", "closedate", "account", "complaint_type", "borough"],
}


def simulate_spells(
    inflow: np.ndarray, hazard_ratios: np.ndarray, seed: int = 0, mean_days: float = 120
) -> pd.DataFrame:
    """Return the spells of a register with the given expected entries and hazard ratio each day.

    Spells have a gamma frailty, and the feature `skill`. `office` has no effect.
    """
    generator, day_count = np.random.default_rng(seed), len(inflow)
    starts = np.repeat(np.arange(day_count), generator.poisson(inflow))
    skills = generator.integers(0, 3, len(starts))
    hazards = np.exp(0.3 * skills) * generator.gamma(3, 1 / 3, len(starts)) / mean_days
    operational_times = np.cumsum(hazard_ratios)
    end_times = operational_times[starts] + generator.exponential(1 / hazards)
    ends = operational_times.searchsorted(end_times).astype(float)
    ends[ends == day_count] = np.nan
    return pd.DataFrame(
        {
            "start": FIRST_DATE + pd.to_timedelta(starts, "D"),
            "end": FIRST_DATE + pd.to_timedelta(ends, "D"),
            "skill": np.array(["low", "middle", "high"])[skills],
            "office": generator.choice(list("ABCDEFGH"), len(starts)),
        }
    )


def simulate_scenario(
    season: float, cycle: float, closure_count: int = 0, seed: int = 0, years: int = 6
) -> pd.DataFrame:
    """Return a register with seasons of amplitude `season` and a business cycle of SD `cycle`.

    Each of `closure_count` bulk closures ends the spells older than a year in two offices.
    """
    generator, days = np.random.default_rng([seed, 1]), np.arange(round(365.25 * years))
    trend = lfilter([1], np.poly([0.994, 0.994]), generator.normal(size=len(days)))
    trend *= cycle / trend.std()
    angles = 2 * np.pi * days / 365.25
    inflow = 25 * np.exp(season * np.cos(angles) - trend)
    spells = simulate_spells(inflow, np.exp(season * np.sin(angles) + trend), seed)
    for day in FIRST_DATE + pd.to_timedelta(generator.choice(days[500:], closure_count), "D"):
        is_old = (spells["start"] < day - pd.Timedelta(days=365)) & ~(spells["end"] <= day)
        offices = generator.choice(spells["office"].unique(), 2)
        spells.loc[is_old & spells["office"].isin(offices), "end"] = day
    return spells


def read_real_register(path: Path) -> pd.DataFrame:
    start, end, *features = REAL_COLUMNS[path.stem]
    spells = pd.read_parquet(path, columns=[start, end, *features])
    spells = spells.rename(columns={start: "start", end: "end"})
    spells = spells.astype({"start": "M8[s]", "end": "M8[s]"})
    return spells[~(spells["end"] < spells["start"])]


def forecast_by_smoothing(spells: pd.DataFrame, counts: pd.DataFrame) -> pd.DataFrame:
    """Return `counts` with the forecasts of the ETS model of the log total that AICc prefers."""
    from statsmodels.tsa.exponential_smoothing.ets import ETSModel

    month_ends = pd.date_range(spells["start"].min(), spells["start"].max(), freq="ME")
    totals = [((spells["start"] <= end) & ~(spells["end"] <= end)).sum() for end in month_ends]
    log_totals = pd.Series(np.log1p(totals), month_ends)
    trends = [{}, {"trend": "add", "damped_trend": True}]
    forms = trends + [trend | {"seasonal": "add", "seasonal_periods": 12} for trend in trends]
    forecasts = []
    for as_of, rows in counts.groupby("as_of"):
        history = log_totals[:as_of]
        with warnings.catch_warnings(action="ignore"):
            fits = [ETSModel(history, **form).fit(disp=False) for form in forms]
        prediction = min(fits, key=lambda fit: fit.aicc).get_prediction(end=len(history) + 5)
        frame = prediction.summary_frame(alpha=0.1)[["mean", "pi_lower", "pi_upper"]]
        forecasts.append(
            np.expm1(frame.to_numpy()[len(history) - 1 + rows["time"].astype(int) // 30])
        )
    expected, lower, upper = np.vstack(forecasts).T
    return counts.assign(expected=expected, lower=lower, upper=upper)


def score_forecasts(counts: pd.DataFrame) -> dict[str, float]:
    actual, lower, upper = counts["actual"], counts["lower"], counts["upper"]
    misses = np.maximum(lower - actual, actual - upper).clip(lower=0)
    return {
        "coverage": 100 * (misses == 0).mean(),
        "error": 100 * (counts["expected"] - actual).abs().mean() / actual.mean(),
        "score": 100 * (upper - lower + 20 * misses).mean() / actual.mean(),
        "same as today": 100 * (counts["same_as_today"] - actual).abs().mean() / actual.mean(),
    }


def back_test_register(spells: pd.DataFrame, by: str | None) -> pd.DataFrame:
    """Return the scores of the stock, the total and, without `by`, the smoothed total."""
    first_date, last_date = spells["start"].min(), spells["start"].max()
    first_cut, last_cut = first_date + pd.DateOffset(months=23), last_date - pd.DateOffset(months=6)
    features = [name for name in spells if name not in ("start", "end")]
    back_test = partial(
        assessment.back_test_caseload,
        CensoredNaiveBayes(features=features, include=features),
        spells,
        list(pd.date_range(first_cut, last_cut, freq="QE")),
        HORIZONS,
        by,
        rules=Dates("start", "end", last_date),
    )
    counts = {"stock": back_test(entrants=None), "total": back_test(entrants="forecast")}
    if by is None:
        counts["total, smoothing"] = forecast_by_smoothing(spells, counts["total"])
    return pd.DataFrame({name: score_forecasts(rows) for name, rows in counts.items()}).T


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("registers", nargs="*", help="by default all")
    parser.add_argument("--data", type=Path, help="a directory of real registers")
    parser.add_argument("--by", help="score the counts by this column")
    options = parser.parse_args()
    loaders: dict[str, Callable[[], pd.DataFrame]] = {
        "steady": partial(simulate_scenario, 0, 0),
        "seasons": partial(simulate_scenario, 0.25, 0, seed=1),
        "cycle": partial(simulate_scenario, 0.2, 0.15, seed=2),
        "closures": partial(simulate_scenario, 0.1, 0.1, closure_count=5, seed=3),
    }
    for path in options.data.glob("*.parquet") if options.data else ():
        if path.stem in REAL_COLUMNS:
            loaders[path.stem] = partial(read_real_register, path)
    names = options.registers or loaders
    scores = {name: back_test_register(loaders[name](), options.by) for name in names}
    print(pd.concat(scores).round(1).to_string())
