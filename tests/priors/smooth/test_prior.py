"""The accuracy, invariance and interval coverage of the smooth prior."""

import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, simulate


def simulate_outcome(log_hazard, rng):
    """Return exponential durations with independent exponential censoring."""
    event_times = rng.exponential(np.exp(-log_hazard))
    censoring_times = rng.exponential(3, len(log_hazard))
    duration = np.minimum(event_times, censoring_times)
    return {"duration": duration, "event": event_times <= censoring_times}


@pytest.mark.usefixtures("allow_boundary_warning")
def test_smooth_prior_outperforms_mcccle_on_small_real_sample(X, outcome):
    is_training = np.random.default_rng(0).random(len(X)) < 0.15
    training_outcome = {name: values[is_training] for name, values in outcome.items()}
    test_outcome = {name: values[~is_training] for name, values in outcome.items()}
    skills = {}
    for prior in ("smooth", "flat"):
        model = CensoredNaiveBayes(prior=prior).fit(X[is_training], **training_outcome)
        skills[prior] = model.score(X[~is_training], **test_outcome)
    assert skills["smooth"] > max(skills["flat"], 0.08)


def test_fifty_noise_features_reduce_skill_by_under_one_percent():
    skills = []
    for seed in range(15):
        rng = np.random.default_rng(seed)
        training_X = rng.normal(size=(200, 50))
        model = CensoredNaiveBayes().fit(training_X, **simulate_outcome(np.zeros(200), rng))
        test_X = rng.normal(size=(5_000, 50))
        skills.append(model.score(test_X, **simulate_outcome(np.zeros(5_000), rng)))
    assert np.min(skills) > -0.01


def test_partial_pooling_outperforms_unpooled_estimates_of_rare_levels():
    rng = np.random.default_rng(0)
    effects, codes = rng.normal(0, 0.3, 1_000), rng.integers(0, 1_000, 20_000)
    outcome = simulate_outcome(effects[codes], rng)
    model = CensoredNaiveBayes(categorical=["job"]).fit(pd.DataFrame({"job": codes}), **outcome)
    survival = model.predict_survival(pd.DataFrame({"job": range(1_000)}), [1]).to_numpy()[:, 0]
    unpooled_rates = np.bincount(codes, outcome["event"]) / np.bincount(codes, outcome["duration"])
    true_survival = np.exp(-np.exp(effects))
    assert np.std(survival - true_survival) < 0.85 * np.std(np.exp(-unpooled_rates) - true_survival)


def test_ordered_categorical_is_smoothed_across_adjacent_levels():
    labels, errors = list("QWERTYUIOPASDFGHJKLZ"), {True: 0, False: 0}
    for seed in range(5):
        rng = np.random.default_rng(seed)
        grades = rng.integers(0, 20, 600)
        outcome = simulate_outcome(grades / 10 - 1, rng)
        for ordered in errors:
            X = pd.DataFrame({"grade": pd.Categorical.from_codes(grades, labels, ordered)})
            survival = CensoredNaiveBayes().fit(X, **outcome).predict_survival(X, [1])[1]
            errors[ordered] += np.std(survival - np.exp(-np.exp(grades / 10 - 1)))
    assert errors[True] < 0.6 * errors[False]


def test_predictions_are_invariant_to_level_names():
    rng = np.random.default_rng(0)
    codes = rng.choice(5, 500, p=[0.1, 0.3, 0.05, 0.4, 0.15])
    outcome = simulate_outcome(codes / 3, rng)

    def predict_with_labels(labels):
        X = pd.DataFrame({"region": np.array(list(labels))[codes]})
        return CensoredNaiveBayes().fit(X, **outcome).predict_proba(X)

    np.testing.assert_allclose(
        predict_with_labels("abcde"), predict_with_labels("debac"), atol=1e-9
    )


def test_nonmonotonic_effect_is_recovered():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 5_000)
    model = CensoredNaiveBayes().fit(x[:, None], **simulate_outcome(np.abs(x) - 1, rng))
    survival = model.predict_survival([[-1.5], [0.1], [1.5]], [1]).to_numpy()[:, 0]
    np.testing.assert_allclose(survival, np.exp(-np.exp([0.5, -0.9, 0.5])), atol=0.06)


@pytest.mark.usefixtures("allow_boundary_warning")
def test_predictions_converge_to_mcccle_with_sample_size():
    def compute_mean_difference(row_count):
        data = simulate(row_count, classes=6, floor=0.2, seed=0)
        probabilities = {}
        for prior in ("smooth", "flat"):
            model = CensoredNaiveBayes(data.edges, prior=prior)
            model.fit(data.X, duration=data.duration, event=data.event)
            probabilities[prior] = model.predict_proba(data.X)
        return np.abs(probabilities["smooth"] - probabilities["flat"]).mean()

    assert compute_mean_difference(200_000) < min(compute_mean_difference(2_000) / 10, 0.001)


@pytest.mark.usefixtures("allow_boundary_warning")
@pytest.mark.parametrize("prior", ["smooth", "dirichlet", "flat"])
def test_laplace_intervals_have_nominal_coverage(prior):
    coverages = []
    for seed in range(25):
        data = simulate(3_000, classes=4, floor=0.3, seed=seed)
        model = CensoredNaiveBayes(data.edges, prior=prior)
        model.fit(data.X, duration=data.duration, event=data.event)
        intervals = model.predict_interval(data.X[:200], data.edges)
        true_survival = 1 - data.probabilities[:200].cumsum(axis=1)[:, :-1]
        is_covered = (intervals["lower"] <= true_survival) & (true_survival <= intervals["upper"])
        coverages.append(is_covered.mean(axis=None))
    assert 0.85 < np.mean(coverages) < 0.95
