"""Check the evaluation tools: gaps between groups, the choice of half-life, and large registers.

python benchmarks/decisions.py [groups] [half_lives] [large]
"""

import sys
import time
import warnings
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd

from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register

CODES = {"event_codes": ["job"], "censor_codes": ["training", "moved"]}
RULES = Dates("start", "end", "2024-12-31", "exit", id="person", **CODES)
EXITS = ["job", "training", "moved"]
COMPETING_RULES = Dates("start", "end", "2024-12-31", "exit", id="person", exits=EXITS)
METRICS = ["observed", "selected", "missed", "false_alarms"]


def scale_durations(table, mask, factor):
    """Return the register with the durations of the rows in `mask` multiplied by `factor`."""
    days = np.ceil((table["end"] - table["start"]).dt.days * factor)
    return table.assign(end=table["end"].mask(mask, table["start"] + pd.to_timedelta(days, "D")))


def compute_coverages(groups, truth):
    """Return, for each of METRICS, the fraction of groups whose interval contains the truth."""
    groups = groups.rename(columns={"lower": "observed_lower", "upper": "observed_upper"})
    coverages = []
    for name in METRICS:
        lower, upper = groups[f"{name}_lower"], groups[f"{name}_upper"]
        is_covered = (lower <= truth[name]) & (truth[name] <= upper)
        coverages.append(is_covered[groups[name].notna()].mean())
    return coverages


def benchmark_groups(run_count=400):
    """Print the false-positive rate and the power of the test for gaps between offices."""
    model = CensoredNaiveBayes().fit(simulate_register(50_000, seed=0), RULES)
    population = assessment.evaluate(model, simulate_register(1_000_000, seed=1), times=[180])
    truth = population.groups(np.zeros(1_000_000)).iloc[0]
    for office_count, office_size, returning in ((5, 670, 0), (100, 50, 0), (5, 670, 0.4)):
        false_positives, detections, coverages = [], [], []
        for seed in range(2, run_count + 2):
            table = simulate_register(office_count * office_size, seed=seed, returning=returning)
            person = pd.factorize(table["person"])[0]
            office = np.random.default_rng([seed, 1]).integers(0, office_count, len(table))[person]
            groups = assessment.evaluate(model, table, times=[180]).groups(office.astype(str))
            groups = groups.dropna(subset="gap")
            false_positives.append(groups["gap"].any())
            coverages.append(compute_coverages(groups, truth))
            if not returning:
                biased_table = scale_durations(table, office == 0, 1.35)
                biased = assessment.evaluate(model, biased_table, RULES, times=[180])
                detections.append("calibration_gap" in biased.groups(office.astype(str))["gap"][0])
        report = f"{office_count} offices of {office_size}, {returning:.0%} second spells: "
        report += f"false-positive rate {np.mean(false_positives):.1%}"
        if not returning:
            report += f"; power {np.mean(detections):.1%}"
            report += f"; coverage {np.mean(coverages, 0).round(3)}"
        print(report)


def benchmark_half_lives(run_count=10):
    """Choose a half-life on 30 September by a back-test at 30 June; evaluate the next 90 days."""
    september_rules = replace(RULES, extract_date="2024-09-30")
    query = {"times": [90], "ahead": True}
    for row_count, slump in product((20_000, 100_000), (1 / 3, 0)):
        results = []
        for seed in range(run_count):
            table = simulate_register(row_count, seed=seed, slump=slump)
            model = CensoredNaiveBayes()
            candidates = assessment.choose_half_life(
                model, table, "2024-06-30", september_rules, **query
            )
            [half_life] = candidates.loc[candidates["chosen"], "half_life"]
            weighted_rules = replace(RULES, half_life=None if np.isnan(half_life) else half_life)
            unweighted, weighted = (
                assessment.back_test(model, table, "2024-09-30", rules, **query).overall().iloc[0]
                for rules in (RULES, weighted_rules)
            )
            gaps = 100 * np.abs([unweighted["calibration_gap"], weighted["calibration_gap"]])
            cost = 100 * (weighted["brier"] / unweighted["brier"] - 1) * (1 - unweighted["skill"])
            results.append((half_life, *gaps, gaps[1] / gaps[0], cost))
        summary = pd.DataFrame(results, columns=["half_life", "gap", "gap_after", "ratio", "cost"])
        print(f"{row_count:,} rows, slump {slump:.2f}; chosen: {summary.pop('half_life').tolist()}")
        print(summary.agg(["median", "max"]).round(2))


def benchmark_large_register(row_count=1_000_000):
    """Print the CPU seconds of each evaluation function."""
    table, times = simulate_register(row_count, seed=0, offices=300), [90, 180, 365]
    calls = {
        assessment.evaluate: {},
        assessment.back_test: {"cut": "2023-12-31", "ahead": True},
        assessment.cross_validate: {},
    }
    for name, rules in (("one exit", RULES), ("three exits", COMPETING_RULES)):
        model = CensoredNaiveBayes().fit(table, rules)
        for function, options in calls.items():
            start_time = time.process_time()
            result = function(model, table, times=times, **options)
            skill = result.to_dict()["skill"]["180"]
            result.tables()
            seconds = time.process_time() - start_time
            print(f"{name}, {function.__name__}: {seconds:.1f} s, skill {100 * skill:.2f}")
        start_time = time.process_time()
        assessment.report(model, table, by="office", times=times)
        print(f"{name}, report: {time.process_time() - start_time:.1f} s")


BENCHMARKS = {
    "groups": benchmark_groups,
    "half_lives": benchmark_half_lives,
    "large": benchmark_large_register,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
