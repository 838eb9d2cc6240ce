"""Time fitting and prediction against the peers, on simulated registers and on real data.

    python benchmarks/speed.py [ROWS ...] [SHAPE ...] [--peers glum xgboost]
    python benchmarks/speed.py real [DATA_DIRECTORY]
    python benchmarks/speed.py intervals [DATA_DIRECTORY]

A number of rows runs every entry of POPULATIONS. `real` times the fit against glum's, on data sets
from packages, and on shelter.parquet and casework.parquet of DATA_DIRECTORY. `intervals` times
intervals against point predictions, on those data sets and on 100,000 rows of each population.
"""

import argparse
import timeit
import warnings
from functools import partial
from time import perf_counter

import learners
import numpy as np
import pandas as pd
import real_data
from skill import compute_brier_skill, compute_kaplan_meier
from tqdm import tqdm
from workload import LEVEL_COUNTS, simulate_workload

from bayes_cnb import CensoredNaiveBayes

PEERS = {"glum": learners.fit_glum_piecewise, "xgboost": learners.fit_xgboost_cox}
REAL_DATA_SETS = ["ebmt2", "flchain", "prostate", "Dialysis", "support2", "hdfail"]
HORIZONS = np.array([90.0, 180.0, 365.0])
POPULATIONS = [
    {"seed": 0},
    {"seed": 7},
    {"seed": 41, "level_counts": (2, 3, 3, 7, 9, 16, 30), "numeric_count": 4},
    {"seed": 12, "level_counts": (2, 2, 5, 40), "numeric_count": 2},
    {"seed": 23, "level_counts": (2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13), "numeric_count": 1},
    {"seed": 34, "level_counts": (2, 4, 8), "numeric_count": 7},
    {"seed": 45, "level_counts": (2, 2, 2, 2, 3, 3, 3, 4, 6, 20, 60), "numeric_count": 5},
    {"seed": 56, "level_counts": (3, 5, 10, 25, 290), "numeric_count": 3},
]
SHAPES = {
    "5000": {"row_count": 5_000, "include_lifelines": True},
    "150-features": {"row_count": 100_000, "level_counts": LEVEL_COUNTS * 14, "numeric_count": 24},
    "1000-levels": {"level_counts": (*LEVEL_COUNTS, 1_000)},
    "50-classes": {"settings": {"edges": np.geomspace(10, 1_000, 49).round()}},
    "text": {"use_strings": True},
    "heavy-censoring": {"followed_fraction": 0.15},
    "flat": {"settings": {"prior": "flat"}},
    "joint": {"settings": {"prior": "dirichlet", "objective": "joint"}},
}


def simulate_data(row_count, use_strings=False, followed_fraction=1.0, seed=7, **options):
    """Return the workload, with all but `followed_fraction` of the spells censored at day 10."""
    X, duration, event = simulate_workload(row_count, seed=seed, **options)
    is_followed = np.random.default_rng(0).random(row_count) < followed_fraction
    censoring_times = np.where(is_followed, np.inf, 10)
    if use_strings:
        X = X.astype(dict.fromkeys(X.filter(like="group"), object))
    return X, np.minimum(duration, censoring_times), event & (duration <= censoring_times)


def time_learners(peers, row_count=1_000_000, settings=None, include_lifelines=False, **options):
    """Return each learner's fit time, prediction time and held-out skill."""
    X, duration, event = simulate_data(2 * row_count, **options)
    train, test = slice(row_count), slice(row_count, None)
    null_survival = compute_kaplan_meier(duration[train], event[train], HORIZONS)
    selected = {"bayes_cnb": learners.make_bayes_cnb_learner(**settings or {})}
    selected |= {name: PEERS[name] for name in peers}
    if include_lifelines:
        selected["lifelines"] = learners.fit_lifelines_cox
    results = {}
    for name, fit_learner in selected.items():
        fit_learner(X[:5_000], duration[:5_000], event[:5_000], HORIZONS)(X[:100])  # warm-up
        start_time = perf_counter()
        predict = fit_learner(X[train], duration[train], event[train], HORIZONS)
        fit_end_time = perf_counter()
        survival = predict(X[test])
        predict_seconds = perf_counter() - fit_end_time
        skill = compute_brier_skill(survival, null_survival, duration[test], event[test], HORIZONS)
        results[name] = {
            "fit_s": fit_end_time - start_time,
            "predict_s": predict_seconds,
            "skill": skill,
        }
    return pd.DataFrame(results).T


def summarize_timings(timings):
    """Return the time and skill of bayes_cnb, and its speedups over the fastest peer."""
    bayes_cnb, peers = timings.loc["bayes_cnb"], timings.drop("bayes_cnb")
    return {
        "fit_s": bayes_cnb["fit_s"],
        "fit_speedup": peers["fit_s"].min() / bayes_cnb["fit_s"],
        "predict_speedup": peers["predict_s"].min() / bayes_cnb["predict_s"],
        "skill": bayes_cnb["skill"],
        "best_peer_skill": peers["skill"].max(),
    }


def print_simulated_timings(names, peers):
    for name in names:
        if name in SHAPES:
            cases = [SHAPES[name]]
        else:
            cases = [{"row_count": int(name)} | population for population in POPULATIONS]
        table = pd.DataFrame([summarize_timings(time_learners(peers, **case)) for case in cases])
        if len(table) > 1:
            table = pd.concat([table, table.agg(["min", "median", "max"])])
        print(f"{name}\n{table.round(2).to_string()}", flush=True)


def time_call(call):
    """Return the minimum seconds of two calls, so that the first call is also the warm-up."""
    return min(timeit.repeat(call, number=1, repeat=2))


def time_real_fits(X, duration, exit, is_register=False):
    """Return the shape of a data set, the fit times, and their ratio, which is best below 1.

    glum's periods have equal numbers of events. A register is measured in days, so glum is also
    timed on the simulated registers' periods, which give it fewer rows if most spells are short.
    """
    model = CensoredNaiveBayes(features=list(X), include=list(X))
    fit_seconds = time_call(
        partial(model.fit, X, **real_data.build_outcome_arguments(duration, exit))
    )
    probabilities = np.linspace(0, 1, len(learners.DAY_PERIOD_STARTS), endpoint=False)[1:]
    quantile_starts = np.unique(np.r_[0, np.quantile(duration[pd.notna(exit)], probabilities)])
    fit_glum = partial(learners.fit_glum_exits, X, duration, exit)
    glum_seconds = time_call(partial(fit_glum, quantile_starts))
    result = {
        "rows": len(X),
        "features": X.shape[1],
        "max_levels": max(X.select_dtypes(exclude="number").nunique()),
        "exits": pd.Series(exit).nunique(),
        "converged": model.converged_,
        "fit_s": fit_seconds,
        "glum_s": glum_seconds,
        "time_ratio": fit_seconds / glum_seconds,
    }
    if is_register:
        day_period_seconds = time_call(partial(fit_glum, learners.DAY_PERIOD_STARTS))
        result["day_period_ratio"] = fit_seconds / day_period_seconds
    return result


def time_intervals(X, outcome):
    """Return the times of two kinds of interval, each over that of its point prediction."""
    model = CensoredNaiveBayes(features=list(X), include=list(X)).fit(X, **outcome)
    first_seconds = timeit.timeit(partial(model.predict_interval, X), number=1)
    point_seconds = time_call(partial(model.predict_survival, X))
    predict_remaining = partial(model.predict_remaining, X)
    remaining_seconds = timeit.timeit(partial(predict_remaining, interval=0.9), number=1)
    return {
        "point_s": point_seconds,
        "first_interval_ratio": first_seconds / point_seconds,
        "interval_ratio": time_call(partial(model.predict_interval, X)) / point_seconds,
        "remaining_ratio": remaining_seconds / time_call(predict_remaining),
    }


def print_interval_timings(data_directory=None):
    data_sets = real_data.load_package_data_sets(REAL_DATA_SETS)
    data_sets |= real_data.load_registers(data_directory) if data_directory else {}
    results = {
        name: time_intervals(X, real_data.build_outcome_arguments(duration, exit))
        for name, (X, duration, exit) in data_sets.items()
    }
    for index, population in enumerate(POPULATIONS):
        X, duration, event = simulate_data(100_000, **population)
        results[f"population {index}"] = time_intervals(X, {"duration": duration, "event": event})
    table = pd.DataFrame.from_dict(results, orient="index")
    print(pd.concat([table, table.agg(["median", "max"])]).round(3).to_string())


def print_real_timings(data_directory=None):
    data_sets = real_data.load_package_data_sets(REAL_DATA_SETS)
    registers = real_data.load_registers(data_directory) if data_directory else {}
    progress = tqdm((data_sets | registers).items(), leave=False, disable=None)
    results = {name: time_real_fits(*data, name in registers) for name, data in progress}
    table = pd.DataFrame.from_dict(results, orient="index")
    print(table.round(2).to_string(na_rep=""))
    ratios = table["time_ratio"]
    print(f"time ratio: median {ratios.median():.2f}, worst {ratios.max():.2f} ({ratios.idxmax()})")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("cases", nargs="*", default=["1000000", "100000", *SHAPES])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    arguments = parser.parse_args()
    if arguments.cases[0] == "real":
        print_real_timings(*arguments.cases[1:])
    elif arguments.cases[0] == "intervals":
        print_interval_timings(*arguments.cases[1:])
    else:
        print_simulated_timings(arguments.cases, arguments.peers)
