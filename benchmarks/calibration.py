"""Check the uncertainty: simulation-based calibration, interval coverage, and skill on noise.

python benchmarks/calibration.py
"""

import warnings

import numpy as np
import pandas as pd
from scipy import stats

from bayes_cnb import CensoredNaiveBayes, simulate

THINNED_DRAW_COUNT = 19  # the true value is ranked among these draws
WEIBULL_HORIZONS = np.array([0.3, 0.7, 1.2])


def compute_rank_statistics(seed, row_count=100, thinning=10):
    """Simulate from a Dirichlet(2) prior, and return the ranks of true values among the draws."""
    rng = np.random.default_rng(seed)
    prior = rng.dirichlet([2] * 3)
    tables = [rng.dirichlet([2] * level_count, 3) for level_count in (2, 3)]
    codes = np.array([rng.permutation(row_count) % level_count for level_count in (2, 3)])
    masses = prior * tables[0].T[codes[0]] * tables[1].T[codes[1]]
    probabilities = masses / masses.sum(axis=1, keepdims=True)
    event_times = 1 + (rng.random((row_count, 1)) > probabilities.cumsum(axis=1)[:, :2]).sum(axis=1)
    censoring_times, X = rng.integers(1, 5, row_count), pd.DataFrame(codes.T)
    model = CensoredNaiveBayes(
        [1, 2],
        prior="dirichlet",
        concentration=2,
        draws=THINNED_DRAW_COUNT * thinning,
        chains=1,
        random_state=seed,
    )
    duration = np.minimum(event_times, censoring_times)
    model.fit(X, duration=duration, event=event_times <= censoring_times)
    posterior = model.posterior_["posterior"]
    quantities = {
        "class prior": (posterior["class_prior"][..., 0], prior[0]),
        "table entry": (posterior["table_x1"][..., 2, 1], tables[1][2, 1]),
        "survival": (model.survival_draws(X[:1], [2]), probabilities[0, 2]),
    }
    return {
        name: int((draws.to_numpy().ravel()[::thinning] < truth).sum())
        for name, (draws, truth) in quantities.items()
    }


def compute_uniformity_p_values(trial_count, bin_count):
    """Return the chi-squared p-value for the uniformity of each quantity's ranks."""
    ranks = pd.DataFrame(map(compute_rank_statistics, range(trial_count)))
    bins = ranks * bin_count // (THINNED_DRAW_COUNT + 1)
    return bins.apply(
        lambda column: stats.chisquare(np.bincount(column, minlength=bin_count)).pvalue
    )


def simulate_weibull(row_count, rng, feature_count=6, signal=1.0):
    """Return features, the outcome, and the true survival at WEIBULL_HORIZONS."""
    X = rng.normal(size=(row_count, feature_count))
    rate = np.exp(signal * (0.5 * X[:, 0] - 0.3 * np.abs(X[:, 1]) + 0.4 * (X[:, 2] > 0)))
    event_times = (rng.exponential(size=row_count) / rate) ** (1 / 1.3)
    censoring_times = rng.exponential(2.5, row_count)
    outcome = {
        "duration": np.minimum(event_times, censoring_times),
        "event": event_times <= censoring_times,
    }
    return X, outcome, np.exp(-np.outer(rate, WEIBULL_HORIZONS**1.3))


def measure_coverage(scenario, row_count, seed):
    if scenario == "Weibull":
        X, outcome, truth = simulate_weibull(row_count, np.random.default_rng(seed))
        times = WEIBULL_HORIZONS
    else:
        data = simulate(row_count, classes=5, levels=(2, 3, 4, 6), floor=0.2, seed=seed)
        X, outcome, times = data.X, {"duration": data.duration, "event": data.event}, data.edges
        truth = 1 - data.probabilities.cumsum(axis=1)[:, :-1]
    interval = CensoredNaiveBayes().fit(X, **outcome).predict_interval(X[:300], times)
    is_covered = (interval["lower"] <= truth[:300]) & (truth[:300] <= interval["upper"])
    return is_covered.mean(axis=None)


def measure_skill_on_noise(seed):
    rng = np.random.default_rng(seed)
    X, outcome, _ = simulate_weibull(200, rng, feature_count=50, signal=0)
    test_X, test_outcome, _ = simulate_weibull(5_000, rng, feature_count=50, signal=0)
    return 100 * CensoredNaiveBayes().fit(X, **outcome).score(test_X, **test_outcome)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for scenario in ("naive Bayes", "Weibull"):
        for row_count in (500, 3_000, 20_000):
            coverage = np.mean([measure_coverage(scenario, row_count, seed) for seed in range(40)])
            print(f"90% intervals, {scenario}, {row_count:,} rows: coverage {coverage:.1%}")
    skills = np.array([measure_skill_on_noise(seed) for seed in range(100)])
    print(
        f"200 rows of 50 noise features: mean skill {skills.mean():.2f}, "
        f"worst {skills.min():.2f}, {(skills < -1).sum()} of 100 below -1",
        flush=True,
    )
    p_values = compute_uniformity_p_values(trial_count=500, bin_count=20)
    print(f"p-values of uniform ranks, 500 trials:\n{p_values.round(3).to_string()}")
