"""The rate at which `compare_curves` reports misfit, for correct and for misspecified models.

python benchmarks/misfit.py RUNS PRIOR [CASE ...]
"""

import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
from scenarios import SCENARIOS, draw_sample
from scipy.special import softmax

from bayes_cnb import CensoredNaiveBayes, Durations
from bayes_cnb.assessment.diagnostics.event_counts import select_period_ends
from bayes_cnb.assessment.diagnostics.goodness_of_fit import GoodnessOfFit
from bayes_cnb.forecast.observed import read_observed

EDGES = np.array([30, 60, 120, 240, 480])
LEVEL_COUNTS = (2, 3, 4, 6)
VARIANTS = ("plain", "dependent", "late entry", "ties", "weights", "repeated", "exits")


def simulate_naive_bayes(seed, sample_index, row_count, variant):
    """Return spells from naive Bayes on EDGES, with durations uniform within each class."""
    parameter_rng, rng = np.random.default_rng(seed), np.random.default_rng([seed, sample_index])
    person = np.arange(row_count) // (4 if variant == "repeated" else 1)
    codes = [rng.integers(0, level_count, row_count)[person] for level_count in LEVEL_COUNTS]
    effects = [parameter_rng.normal(0, 0.4, level_count) for level_count in LEVEL_COUNTS]
    score = sum(effect[column] for effect, column in zip(effects, codes, strict=True))
    probabilities = softmax(np.outer(score, np.linspace(-1, 1, len(EDGES) + 1)), axis=1)
    # 70% of a person's spells share one uniform variate, which correlates their durations.
    is_shared = rng.random(row_count) < 0.7
    variates = np.where(is_shared, rng.random(row_count)[person], rng.random(row_count))
    interval = (probabilities.cumsum(axis=1) < variates[:, None]).sum(axis=1)
    days = rng.uniform(np.r_[0, EDGES][interval], np.r_[EDGES, 1e3][interval])
    days += np.where(interval < len(EDGES), 0, 1e9)

    censoring_times = rng.uniform(1, 900, row_count)
    if variant == "dependent":
        censoring_times = rng.exponential(np.where(codes[0], 60, 900) * np.exp(score / 2))
    table = pd.DataFrame({f"x{index}": column.astype(str) for index, column in enumerate(codes)})
    if variant == "late entry":
        table["entry"] = rng.uniform(0, 200, row_count) * (rng.random(row_count) < 0.7)
        censoring_times += table["entry"]
    if variant == "ties":
        days, censoring_times = 30 * np.ceil(days / 30), 30 * np.ceil(censoring_times / 30)
    table = table.assign(days=np.minimum(days, censoring_times), ended=days <= censoring_times)
    if variant == "repeated":
        table["person"] = person
    if variant == "weights":
        table["weight"] = rng.lognormal(5, 1, row_count)
    if variant == "exits":
        exit = np.where(rng.random(row_count) < 0.7, "job", "course")
        table["ended"] = np.where(table["ended"], exit, "running")
    return table[table["days"] > table.get("entry", 0)]


def fit_model(table, prior, edges=None):
    optional_columns = {"entry": "entry", "id": "person", "weight": "weight"}
    options = {option: column for option, column in optional_columns.items() if column in table}
    if table["ended"].dtype != bool:
        options |= {"exits": ["job", "course"], "censor_codes": ["running"]}
    features = [name for name in table if name not in {"days", "ended", *optional_columns.values()}]
    model = CensoredNaiveBayes(edges, prior=prior, features=features, include=features)
    return model.fit(table, Durations("days", "ended", **options))


def fit_correct_model(variant, seed, prior):
    training, test = (simulate_naive_bayes(seed, index, 3_000, variant) for index in (0, 1))
    return fit_model(training, prior, EDGES if prior == "dirichlet" else None), training, test


def fit_misspecified_model(scenario, seed, prior):
    training, test = (draw_sample(SCENARIOS[scenario], seed, index, 20_000)[0] for index in (0, 1))
    return fit_model(training, prior), training, test


def detect_misfit(fitted, table):
    """Return the verdict of `compare_curves`, without computing its curves."""
    times = np.union1d(select_period_ends(fitted), fitted.baseline.event_time_quartiles)
    goodness_of_fit = GoodnessOfFit(fitted, read_observed(fitted, table).cells, times)
    return goodness_of_fit.find_gaps(0.02)["misfit"].any()


CASES = {variant: partial(fit_correct_model, variant) for variant in VARIANTS}
CASES |= {name: partial(fit_misspecified_model, name) for name in ("interacting", "four_switches")}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_count, prior, *cases = sys.argv[1:]
    for case in cases or CASES:
        verdicts = []
        for seed in range(int(run_count)):
            model, *tables = CASES[case](seed, prior)
            verdicts.append([detect_misfit(model.fitted, table) for table in tables])
        training_rate, test_rate = np.mean(verdicts, axis=0)
        rates = f"training {training_rate:6.1%}  new {test_rate:6.1%}"
        print(f"{case:14} {prior:10} {rates}", flush=True)
