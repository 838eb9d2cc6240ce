"""Error and interval coverage in the scenarios of scenarios.py, compared with two peers.

    python benchmarks/truth.py [--peers] [SCENARIO ...]

Two kinds of query are scored, on 500 new rows:

    entrants    P(T > t) at each of HORIZONS
    running     P(T > s + 180 | T > s) at each of ELAPSED_TIMES, weighted by P(T > s)

`error` is the root mean square error, and `width` the mean width of the 90% intervals, both in
percentage points. `cover` is the percentage of those intervals that contain the truth.

A learner maps a training table to a function (X, times, elapsed) -> (survival, lower, upper).
"""

import sys

import numpy as np
import pandas as pd
from scenarios import OUTCOME_COLUMNS, SCENARIOS, draw_sample

from bayes_cnb import CensoredNaiveBayes, Durations

HORIZONS, ELAPSED_TIMES, DAYS_AHEAD = [7, 30, 90, 180, 365, 730, 900], [90, 365, 700], 180
REPEATS = {2_000: 12, 20_000: 6, 300_000: 3}  # row count -> number of trials


def select_features(table):
    return table.drop(columns=OUTCOME_COLUMNS, errors="ignore")


def fit_default(table):
    optional_columns = {"entry": "entry", "id": "person", "weight": "weight"}
    options = {option: column for option, column in optional_columns.items() if column in table}
    model = CensoredNaiveBayes(features=list(select_features(table)))
    model.fit(table, Durations("days", "ended", **options))

    def predict(X, times, elapsed):
        interval = model.predict_interval(X, times, 0.9, elapsed=elapsed)
        survival = model.predict_survival(X, times, elapsed=elapsed)
        return survival.to_numpy(), interval["lower"].to_numpy(), interval["upper"].to_numpy()

    return predict


def fit_breslow(table, ratios):
    """Return the distinct durations, each row's index into them, and the cumulative hazard."""
    durations, indices = np.unique(table["days"], return_inverse=True)
    risk_set_sums = np.bincount(indices, ratios)[::-1].cumsum()[::-1]
    return durations, indices, np.cumsum(np.bincount(indices, table["ended"]) / risk_set_sums)


def make_cox_predictor(predict_ratios, table):
    durations, _, cumulative_hazard = fit_breslow(table, predict_ratios(table))
    cumulative_hazard = np.r_[0, cumulative_hazard]

    def predict(X, times, elapsed):
        end_hazards = cumulative_hazard[np.searchsorted(durations, times, "right")]
        start_hazard = cumulative_hazard[np.searchsorted(durations, elapsed or 0, "right")]
        return [np.exp(-np.outer(predict_ratios(X), end_hazards - start_hazard))] * 3

    return predict


def fit_spline_cox(table):
    """Fit a Cox model with splines, alternating Breslow's estimator and a Poisson regression."""
    from glum import GeneralizedLinearRegressor
    from sklearn.preprocessing import SplineTransformer

    numeric_columns = [name for name in select_features(table) if name.startswith("measure")]
    splines = SplineTransformer(5, knots="quantile", extrapolation="linear", include_bias=False)
    if numeric_columns:
        splines.fit(table[numeric_columns])

    def build_design_matrix(frame):
        categorical = select_features(frame).drop(columns=numeric_columns)
        dummies = pd.get_dummies(categorical, dtype=float).to_numpy(float)
        if not numeric_columns:
            return dummies
        return np.c_[dummies, splines.transform(frame[numeric_columns])]

    design_matrix, ratios = build_design_matrix(table), np.ones(len(table))
    model = GeneralizedLinearRegressor(family="poisson", alpha=1 / len(table), l1_ratio=0)
    for _ in range(8):
        _, indices, cumulative_hazard = fit_breslow(table, ratios)
        offset = np.log(cumulative_hazard[indices] + 1e-12)
        model.fit(design_matrix, table["ended"].to_numpy(float), offset=offset)
        ratios = model.predict(design_matrix)
    return make_cox_predictor(lambda frame: model.predict(build_design_matrix(frame)), table)


def fit_boosted_cox(table):
    """Fit XGBoost's Cox model, with early stopping on a fifth of the rows."""
    from xgboost import XGBRegressor

    X, target = select_features(table), np.where(table["ended"], 1, -1) * table["days"]
    validation, training = slice(len(table) // 5), slice(len(table) // 5, None)
    model = XGBRegressor(
        objective="survival:cox", n_estimators=1000, learning_rate=0.1, max_depth=3,
        subsample=0.7, min_child_weight=5, early_stopping_rounds=20, enable_categorical=True,
    )  # fmt: skip
    eval_set = [(X[validation], target[validation])]
    model.fit(X[training], target[training], eval_set=eval_set, verbose=False)
    return make_cox_predictor(
        lambda frame: model.predict(select_features(frame)).astype(float), table
    )


def run_trial(fit_learner, scenario, seed, row_count):
    """Return (squared error, coverage, width) for entrants and for running spells."""
    table, _ = draw_sample(scenario, seed, 0, row_count)
    predict = fit_learner(table[table["days"] > table.get("entry", -1)])
    test_table, survival = draw_sample(scenario, seed, 1, 500)

    def evaluate_query(times, elapsed):
        weights = survival(np.array([elapsed], float)) if elapsed else np.ones((len(test_table), 1))
        truth = survival(np.array(times, float)) / np.maximum(weights, 1e-300)
        estimate, lower, upper = predict(select_features(test_table), times, elapsed)
        metrics = (estimate - truth) ** 2, (lower <= truth) & (truth <= upper), upper - lower
        return [(weights * metric).mean() / weights.mean() for metric in metrics]

    running = [evaluate_query([elapsed + DAYS_AHEAD], elapsed) for elapsed in ELAPSED_TIMES]
    return evaluate_query(HORIZONS, None), np.mean(running, axis=0)


def score_learner(fit_learner, scenario_names, repeats=REPEATS):
    scores = {}
    for name in scenario_names:
        for row_count, trial_count in repeats.items():
            trials = [
                run_trial(fit_learner, SCENARIOS[name], seed, row_count)
                for seed in range(trial_count)
            ]
            means = np.mean(trials, axis=0)
            means[:, 0] **= 0.5
            scores[name, row_count] = 100 * means.ravel()
    columns = pd.MultiIndex.from_product([["entrants", "running"], ["error", "cover", "width"]])
    return pd.DataFrame(scores, index=columns).T


if __name__ == "__main__":
    names = [name for name in sys.argv[1:] if name != "--peers"] or list(SCENARIOS)
    results = score_learner(fit_default, names)
    if "--peers" in sys.argv:
        supported_names = [name for name in names if name not in ("surveyed", "late_entry")]
        peers = {"spline_cox": fit_spline_cox, "boosted_cox": fit_boosted_cox}
        for peer_name, fit_peer in peers.items():
            peer_errors = score_learner(fit_peer, supported_names).xs("error", axis=1, level=1)
            for query_kind, errors in peer_errors.items():
                results[query_kind, peer_name] = errors
    print(results.sort_index(axis=1, level=0, sort_remaining=False).round(1).to_string())
