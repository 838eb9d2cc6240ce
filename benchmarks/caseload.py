"""The coverage of a caseload's 90% intervals for the counts that later occur.

    python benchmarks/caseload.py [--runs 3] [--large]

The registers are not naive Bayes. Each is censored at EXTRACT_DATE for fitting.
"""

import argparse
import time
from itertools import product

import numpy as np
import pandas as pd

from bayes_cnb import CensoredNaiveBayes, Dates

EXTRACT_DATE, DAY = np.datetime64("2024-12-31"), np.timedelta64(1, "D")
EXITS, TIMES = ["job", "training", "inactive"], [30, 90, 180]
SCENARIOS = ["proportional", "accelerated", "frail"]
RULES = Dates("start", "end", str(EXTRACT_DATE), exit="exit", exits=EXITS)


def simulate_spells(
    scenario: str, row_count: int, office_count: int, office_sd: float, seed: int
) -> pd.DataFrame:
    """Return uncensored spells: about `row_count` in the three years to EXTRACT_DATE, then more.

    Offices differ in size. Their effects on the log hazards have the SD `office_sd`, and are
    shared by all exits only in the accelerated scenario.
    """
    rng = np.random.default_rng(seed)
    row_count = rng.poisson(row_count * (1 + max(TIMES) / 1095))
    office_sizes = rng.lognormal(0, 0.6, office_count)
    office = rng.choice(office_count, row_count, p=office_sizes / office_sizes.sum())
    age, skill = rng.integers(18, 65, row_count), rng.integers(0, 3, row_count)
    ill, scaled_age = rng.random(row_count) < 0.15, (age - 40) / 13
    log_rates = np.column_stack(
        [
            0.35 * skill - 0.35 * scaled_age - 0.7 * ill,
            -0.3 * skill - 0.4 * scaled_age,
            0.25 * scaled_age**2 + 0.8 * ill,
        ]
    )
    office_effects = rng.normal(0, office_sd, (office_count, 1 if scenario == "accelerated" else 3))
    log_rates += office_effects[office] - np.log([330, 800, 1500])
    if scenario == "frail":  # an interaction and a gamma frailty
        log_rates[:, 0] += 0.5 * scaled_age * (skill - 1) + np.log(rng.gamma(2, 0.5, row_count))
    if scenario == "accelerated":
        latent_times = np.exp(rng.normal(-0.4, 1.1, log_rates.shape) - log_rates)
    else:
        exponential_times = rng.exponential(size=log_rates.shape) / np.exp(log_rates)
        latent_times = exponential_times ** [1.05, 0.98, 0.95]
    start = EXTRACT_DATE + DAY * rng.integers(-1094, max(TIMES) + 1, row_count)
    days = np.ceil(latent_times.min(axis=1).clip(max=9_000)).astype(int)
    return pd.DataFrame(
        {
            "start": start,
            "end": start + DAY * days,
            "age": age,
            "skill": skill,
            "ill": ill,
            "exit": np.array(EXITS)[latent_times.argmin(axis=1)],
            "office": [f"office {index}" for index in office],
        }
    )


def censor_spells(spells: pd.DataFrame) -> pd.DataFrame:
    """Return the spells as observed on EXTRACT_DATE."""
    started = spells[spells["start"] <= EXTRACT_DATE]
    ended = started["end"] <= EXTRACT_DATE
    return started.assign(end=started["end"].where(ended), exit=started["exit"].where(ended))


def evaluate_caseload(
    model: CensoredNaiveBayes, spells: pd.DataFrame, by: list[str], entrants: str | None = None
) -> pd.DataFrame:
    """Return the caseload forecast, with the `actual` counts and whether each is `covered`."""
    forecast = model.caseload(
        censor_spells(spells), TIMES, str(EXTRACT_DATE), by=by, entrants=entrants
    )

    def get_states(days: int) -> pd.DataFrame:
        date = EXTRACT_DATE + days * DAY
        last_start = date if entrants else EXTRACT_DATE
        cohort = spells[(spells["end"] > EXTRACT_DATE) & (spells["start"] <= last_start)]
        state = cohort["exit"].mask(cohort["end"] > date, "running")
        return cohort.assign(time=float(days), state=state)

    keys = [*by, "time", "state"]
    actual_counts = pd.concat(map(get_states, TIMES)).value_counts(keys).rename("actual")
    actual = forecast.join(actual_counts, on=keys)["actual"].fillna(0)
    return forecast.assign(actual=actual, covered=actual.between(forecast.lower, forecast.upper))


def measure_coverage(run_count: int) -> pd.DataFrame:
    """Return the fraction of counts inside their interval, over offices, times, states and runs."""
    records = []
    sizes = {"small": (6_000, 100), "large": (40_000, 15)}
    kinds = {"alike": (0, False), "differ, in model": (0.2, True), "differ, left out": (0.2, False)}
    for scenario, size, kind, seed in product(SCENARIOS, sizes, kinds, range(run_count)):
        office_sd, includes_office = kinds[kind]
        spells = simulate_spells(scenario, *sizes[size], office_sd, seed)
        features = ["age", "skill", "ill"] + (["office"] if includes_office else [])
        model = CensoredNaiveBayes(features=features).fit(censor_spells(spells), RULES)
        results = {
            "offices": evaluate_caseload(model, spells, ["office"]),
            "with entrants": evaluate_caseload(model, spells, ["office"], "forecast"),
            "total": evaluate_caseload(model, spells, []),
        }
        coverages = {name: result["covered"].mean() for name, result in results.items()}
        records.append({"scenario": scenario, "size": size, "kind": kind, **coverages})
    return pd.DataFrame(records).groupby(["scenario", "size", "kind"]).mean()


def benchmark_large_register() -> None:
    spells = simulate_spells("proportional", 1_800_000, 300, 0.2, 0)
    observed = censor_spells(spells)
    tables = {"running spells": observed[observed["end"].isna()], "whole register": observed}
    month_ends = pd.date_range(EXTRACT_DATE + DAY, periods=12, freq="ME")
    print(f"{len(tables['running spells']):,} of {len(observed):,} spells run, in 300 offices")
    for features in (["age", "skill", "ill", "office"], ["age", "skill", "ill"]):
        model = CensoredNaiveBayes(features=features).fit(observed, RULES)
        print(features)
        for name, table in tables.items():
            start_time = time.perf_counter()
            model.caseload(table, month_ends, str(EXTRACT_DATE), by="office", entrants="forecast")
            print(f"  a year by month, from the {name}: {time.perf_counter() - start_time:.1f} s")
        for name, by in {"offices": ["office"], "total": []}.items():
            result = evaluate_caseload(model, spells, by)
            error = (result["expected"] - result["actual"]).abs().sum() / result["actual"].sum()
            print(f"  {name}: coverage {result['covered'].mean():.1%}, relative error {error:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="registers for each row of the table")
    parser.add_argument("--large", action="store_true", help="time a national register instead")
    options = parser.parse_args()
    if options.large:
        benchmark_large_register()
    else:
        print(measure_coverage(options.runs).to_string(float_format="{:.1%}".format))
