"""Error and interval coverage on real covariates with a known truth: a plasmode simulation.

    python benchmarks/plasmode.py [DATA_SET ...] [--trials COUNT]

A neural network is fitted to a real data set as piecewise-constant, cause-specific hazards, and is
then the truth. Each trial draws new outcomes from it for the real rows, fits the default model, and
compares the predictions for held-out rows with the network's.

The targets are survival from the start, survival of a running spell, and each exit's cumulative
incidence. All figures are in percentage points:

    error       the root mean square error
    coverage    the 90% intervals that contain the truth, to within COVERAGE_TOLERANCE
    width       the mean width of the intervals
    score       the interval score: the width, plus 20 times the distance to a truth outside it
    outside     the intervals that exclude their own estimate
    converged   the fits that converged
"""

import argparse
import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from real_data import build_outcome_arguments, load_package_data_sets
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer
from tqdm import trange

from bayes_cnb import CensoredNaiveBayes

DATA_SETS = ["Dialysis", "Framingham", "nwtco", "mgus2", "ebmt4", "flchain"]
PERIOD_COUNT = 10
MAX_TEST_ROW_COUNT = 500
LEVEL = 0.9
COVERAGE_TOLERANCE = 0.001  # so that a miss of a probability near 0 or 1 by rounding is no miss


@dataclass(frozen=True)
class Truth:
    """Piecewise-constant, cause-specific hazards for each row."""

    edges: np.ndarray  # periods + 1, from 0
    exit_names: np.ndarray
    hazards: np.ndarray  # rows × periods × exits

    def select_rows(self, rows):
        return replace(self, hazards=self.hazards[rows])

    def compute_curves(self, times):
        """Return survival (rows × times) and cumulative incidence (rows × times × exits)."""
        starts, ends = self.edges[:-1], self.edges[1:]
        exposures = np.clip(times[:, None], starts, ends) - starts
        total_hazards = self.hazards.sum(axis=2)
        survival = np.exp(-np.cumsum(total_hazards[:, None] * exposures, axis=2))
        period_masses = -np.diff(survival, axis=2, prepend=1)
        return survival[..., -1], period_masses @ (self.hazards / total_hazards[..., None])

    def draw_outcomes(self, rng):
        """Return (duration, exit), under uniform censoring and censoring at the last edge."""
        rows, follow_up = np.arange(len(self.hazards)), self.edges[-1]
        waiting_times = rng.exponential(size=self.hazards.shape) / self.hazards
        ends_in_period = waiting_times.min(axis=2) < np.diff(self.edges)
        period = ends_in_period.argmax(axis=1)
        exit_times = self.edges[period, None] + waiting_times[rows, period]
        event_times = np.where(ends_in_period.any(axis=1), exit_times.min(axis=1), np.inf)
        censoring_times = np.minimum(rng.uniform(0, 3 * follow_up, len(rows)), follow_up)
        exit = self.exit_names[exit_times.argmin(axis=1)]
        has_ended = event_times <= censoring_times
        return np.minimum(event_times, censoring_times), np.where(has_ended, exit, None)


def encode_features(X):
    """Return numbers as their quantiles, with the median for missing values, and one-hot levels."""
    quantiles = QuantileTransformer(n_quantiles=50, random_state=0)
    numeric = make_pipeline(SimpleImputer(strategy="median"), quantiles)
    return make_column_transformer(
        (numeric, make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(min_frequency=20),
        sparse_threshold=0,
    ).fit_transform(X)


def fit_truth(X, duration, exit):
    """Fit a network to person-period rows, whose class is 0 for survival or 1 + the exit's code."""
    exit_codes, exit_names = pd.factorize(exit, sort=True)
    event_quantiles = np.quantile(duration[exit_codes >= 0], np.linspace(0.1, 0.95, PERIOD_COUNT))
    edges = np.unique(np.r_[0, event_quantiles])
    periods, features = np.arange(len(edges) - 1), encode_features(X)
    period_features = np.c_[np.eye(len(periods)), periods / len(periods)]

    def build_inputs(is_selected):
        rows, columns = np.nonzero(is_selected)
        return np.c_[features[rows], period_features[columns]].astype(np.float32)

    last_period = np.searchsorted(edges, duration)[:, None] - 1
    classes = np.where(periods == last_period, exit_codes[:, None] + 1, 0)
    is_observed = (periods < last_period) | (classes > 0)
    network = MLPClassifier(
        hidden_layer_sizes=(16,),
        activation="tanh",
        alpha=2_000 / is_observed.sum(),
        batch_size=256,
        learning_rate_init=0.005,
        max_iter=25,
        random_state=0,
    ).fit(build_inputs(is_observed), classes[is_observed])

    probabilities = network.predict_proba(build_inputs(np.ones_like(is_observed)))
    by_exit = probabilities[:, 1:].astype(float).reshape(*is_observed.shape, len(exit_names))
    total = by_exit.sum(axis=2, keepdims=True)
    total_hazards = -np.log1p(-total.clip(max=0.999)) / np.diff(edges)[:, None]
    return Truth(edges, exit_names, total_hazards * by_exit / total)


def score_predictions(expected, estimates, intervals, weights=None):
    """Return each figure's mean over rows and times; `error` is still squared."""
    estimates = estimates.to_numpy()
    lower, upper = intervals["lower"].to_numpy(), intervals["upper"].to_numpy()
    miss = np.abs(expected - np.clip(expected, lower, upper))
    figures = {
        "error": (estimates - expected) ** 2,
        "coverage": miss <= COVERAGE_TOLERANCE,
        "width": upper - lower,
        "score": upper - lower + 2 / (1 - LEVEL) * miss,
        "outside": (estimates < lower - 1e-9) | (estimates > upper + 1e-9),
    }
    row_means = pd.DataFrame({name: values.mean(axis=1) for name, values in figures.items()})
    return row_means.apply(np.average, weights=weights)


def run_trial(X, truth, seed):
    """Return the figures of one simulated sample, with a row for each target."""
    rng = np.random.default_rng(seed)
    test_row_count = min(MAX_TEST_ROW_COUNT, len(X) // 5)
    test_rows, train_rows = np.split(rng.permutation(len(X)), [test_row_count])
    outcome = build_outcome_arguments(*truth.select_rows(train_rows).draw_outcomes(rng))
    model = CensoredNaiveBayes(features=list(X), include=list(X), random_state=seed)
    model.fit(X.take(train_rows), **outcome)

    X_test, edge_count = X.take(test_rows), len(truth.edges)
    times = truth.edges[[1, edge_count // 3, 2 * edge_count // 3, -2]]
    survival, incidence = truth.select_rows(test_rows).compute_curves(times)

    def score_survival(expected, horizons, weights=None, elapsed=None):
        estimates = model.predict_survival(X_test, horizons, elapsed=elapsed)
        intervals = model.predict_interval(X_test, horizons, LEVEL, elapsed=elapsed)
        return score_predictions(expected, estimates, intervals, weights)

    running_probability = survival[:, 1]
    conditional_survival = survival[:, 2:] / running_probability[:, None]
    results = {
        "entrants": score_survival(survival, times),
        "running": score_survival(conditional_survival, times[2:], running_probability, times[1]),
    }
    if len(truth.exit_names) > 1:
        estimates, exit_scores = model.predict_incidence(X_test, times), []
        for index, name in enumerate(truth.exit_names):
            intervals = model.predict_interval(X_test, times, LEVEL, exit=name)
            exit_scores.append(score_predictions(incidence[..., index], estimates[name], intervals))
        results["exits"] = pd.DataFrame(exit_scores).mean()
    return pd.DataFrame(results).T.assign(converged=float(model.converged_))


def score_data_sets(names, trial_count):
    """Return the mean figures over `trial_count` trials, by data set and target."""
    results = {}
    for name, (X, duration, exit) in load_package_data_sets(names).items():
        truth = fit_truth(X, duration, exit)
        seeds = trange(trial_count, desc=name, leave=False, disable=None)
        means = sum(run_trial(X, truth, seed) for seed in seeds) / trial_count
        results[name] = 100 * means.assign(error=np.sqrt(means["error"]))
    return pd.concat(results)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data_sets", nargs="*")
    parser.add_argument("--trials", type=int, default=6)
    arguments = parser.parse_args()
    scores = score_data_sets(arguments.data_sets or DATA_SETS, arguments.trials)
    coverage = scores["coverage"]
    print(scores.round(1).to_string())
    print(f"coverage: median {coverage.median():.1f}, worst {coverage.min():.1f}", end=" ")
    print(f"({', '.join(coverage.idxmin())}); mean score {scores['score'].mean():.1f}")
