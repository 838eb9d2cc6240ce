"""The flat, Dirichlet and joint estimates against closed forms and other libraries."""

import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import CategoricalNB

from bayes_cnb import CensoredNaiveBayes, FitWarning, simulate
from bayes_cnb.forecast.observed import read_observed


def make_flat_model(edges=None, **settings):
    return CensoredNaiveBayes(edges, prior="flat", **settings)


def test_censoring_within_class_contributes_to_survival(make_featureless_frame):
    # 40 of 200 end at 45, and 16 of the 80 at risk end at 90: S(90) = 0.8 · 0.8.
    duration = np.repeat([45, 45, 90, 90], [40, 80, 16, 64])
    event = np.repeat([1, 0, 1, 0], [40, 80, 16, 64])
    model = make_flat_model([90]).fit(make_featureless_frame(200), duration=duration, event=event)
    survival = model.predict_survival(make_featureless_frame(1), [90]).iloc[0, 0]
    assert survival == pytest.approx(0.64, abs=1e-9)


@pytest.mark.parametrize("objective", ["conditional", "joint"])
@pytest.mark.parametrize("edges", [None, [6, 13, 26], [0.5, 3.7], np.arange(1, 29), [40]])
def test_featureless_fit_equals_kaplan_meier(make_featureless_frame, outcome, edges, objective):
    model = make_flat_model(edges, objective=objective).fit(make_featureless_frame(3343), **outcome)
    survival = model.predict_survival(make_featureless_frame(1), [1, 2, 5, 10, 20, 27]).iloc[0]
    expected = [0.9121, 0.8541, 0.7376, 0.6298, 0.4158, 0.3098]
    np.testing.assert_allclose(survival, expected, atol=5e-5)


@pytest.mark.usefixtures("allow_boundary_warning")
def test_single_feature_fit_equals_stratified_kaplan_meier(X, outcome):
    times = np.unique(outcome["duration"][outcome["event"]])
    model = make_flat_model(times).fit(X[["ui"]], **outcome)
    for level in ("no", "yes"):
        rows = X["ui"] == level
        reference = KaplanMeierFitter().fit(outcome["duration"][rows], outcome["event"][rows])
        actual = model.predict_survival(X[rows][:1], times).iloc[0]
        np.testing.assert_allclose(actual, reference.predict(times), atol=1e-6)


@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # its successor needs scikit-learn 1.10
def test_uncensored_fit_equals_multinomial_logistic_regression():
    data = simulate(3_000, censoring=0, floor=0.2, seed=0)
    dummies = pd.get_dummies(data.X, drop_first=True)
    reference = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12)
    expected = reference.fit(dummies, data.duration).predict_proba(dummies)
    model = make_flat_model(data.edges).fit(data.X, duration=data.duration, event=data.event)
    np.testing.assert_allclose(model.predict_proba(data.X), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "alpha"),
    [({"prior": "flat"}, 1e-10), ({"prior": "dirichlet", "concentration": 3}, 2)],
)
def test_joint_estimate_equals_categorical_naive_bayes(settings, alpha):
    data = simulate(3_000, censoring=0, floor=0.2, seed=0)
    model = CensoredNaiveBayes(data.edges, objective="joint", **settings)
    model.fit(data.X, duration=data.duration)
    class_counts = np.bincount(data.duration)[1:] + alpha
    reference = CategoricalNB(alpha=alpha, class_prior=class_counts / class_counts.sum())
    expected = reference.fit(data.X, data.duration).predict_proba(data.X)
    np.testing.assert_allclose(model.predict_proba(data.X), expected, atol=1e-9)


def test_mode_excludes_jacobian(make_featureless_frame):
    X, duration = make_featureless_frame(4), [1, 1, 1, 2]
    model = make_flat_model([1]).fit(X, duration=duration)
    np.testing.assert_allclose(model.class_prior_, [0.75, 0.25])
    assert model.log_likelihood_ == pytest.approx(np.log(0.75**3 * 0.25))
    # One pseudo-count in each class: (3 + 1) / (4 + 2).
    model = CensoredNaiveBayes([1], prior="dirichlet", concentration=2).fit(X, duration=duration)
    np.testing.assert_allclose(model.class_prior_, [2 / 3, 1 / 3], atol=1e-6)


def test_edge_includes_event_and_excludes_censored_spell(make_featureless_frame):
    model = make_flat_model([5]).fit(make_featureless_frame(2), duration=[5, 5], event=[1, 0])
    np.testing.assert_allclose(model.class_prior_, [0.5, 0.5])


@pytest.mark.parametrize("prior", ["flat", "dirichlet", "smooth"])
def test_predict_proba_has_column_for_empty_class(X, outcome, prior):
    model = CensoredNaiveBayes([3, 3.5, 10], prior=prior).fit(X[["ui"]], **outcome)
    probabilities = model.predict_proba(X)
    assert probabilities.shape[1] == 4
    assert probabilities[:, 1].max() < 1e-6


def test_complete_separation_warns_only_under_flat_prior():
    X = pd.DataFrame({"kind": ["separated"] * 10 + ["other"] * 30})
    duration = np.r_[np.ones(10), np.tile([1, 2, 3], 10)]
    with pytest.warns(FitWarning, match="'kind = separated'"):
        flat_model = make_flat_model([1, 2]).fit(X, duration=duration)
    probabilities = flat_model.predict_proba(X.iloc[[0, -1]])
    np.testing.assert_allclose(probabilities, [[1, 0, 0], [1 / 3] * 3], atol=1e-6)
    assert np.isfinite(flat_model.predict_interval(X)).all(axis=None)
    smooth_model = CensoredNaiveBayes([1, 2]).fit(X, duration=duration)
    assert 0.55 < smooth_model.predict_proba(X)[0, 0] < 0.99


def test_flat_prior_tables_are_canonical(X, outcome):
    model = make_flat_model([3, 9]).fit(X[["ui", "tenure", "age"]], **outcome)
    np.testing.assert_allclose(model.class_prior_ @ model.tables_["ui"], [1495 / 3343, 1848 / 3343])
    for table in model.tables_.values():
        np.testing.assert_allclose(table.sum(axis=1), 1)


@pytest.mark.usefixtures("allow_boundary_warning")
@pytest.mark.parametrize("seed", range(8))
def test_scipy_multistart_finds_no_higher_likelihood(X, outcome, seed):
    """Small censored samples can have several local optima, and optima at infinity."""
    rng = np.random.default_rng(seed)
    rows = rng.choice(len(X), 300, replace=False)
    sample_outcome = {name: values[rows] for name, values in outcome.items()}
    model = make_flat_model([1, 2, 3, 5, 7, 13, 19]).fit(X.iloc[rows], **sample_outcome)
    cells = read_observed(model.fitted, X.iloc[rows], **sample_outcome).cells
    likelihood, shape = model.fitted.build_likelihood(cells), model.fitted.tables.shape

    def compute_loss(logits):
        value, gradient = likelihood.evaluate_conditional(logits.reshape(shape))
        return -value, -gradient.ravel()

    restart_values = [
        -minimize(compute_loss, rng.normal(size=shape).ravel(), jac=True, method="L-BFGS-B").fun
        for _ in range(4)
    ]
    assert model.converged_
    assert model.log_likelihood_ >= max(restart_values) - 1e-3


@pytest.mark.usefixtures("allow_boundary_warning")
@pytest.mark.parametrize("objective", ["conditional", "joint"])
@pytest.mark.parametrize("censoring", [0.2, 0.9])
def test_error_decreases_at_root_n_rate(objective, censoring):
    def compute_errors(row_count, seed):
        data = simulate(row_count, censoring=censoring, floor=0.3, seed=seed)
        model = make_flat_model(data.edges, objective=objective)
        model.fit(data.X, duration=data.duration, event=data.event)
        table_error = max(
            np.abs(model.tables_[name] - table).max(axis=None)
            for name, table in data.tables.items()
        )
        return np.abs(model.predict_proba(data.X) - data.probabilities).mean(), table_error

    small_sample_errors = np.mean([compute_errors(2_000, seed) for seed in range(12)], axis=0)
    large_sample_errors = np.mean([compute_errors(200_000, seed) for seed in range(12)], axis=0)
    exponents = np.log(large_sample_errors / small_sample_errors) / np.log(100)
    np.testing.assert_allclose(exponents, -0.5, atol=0.08)


@pytest.mark.usefixtures("allow_boundary_warning")
def test_conditional_to_joint_likelihood_ratio_matches_published_experiment():
    def compute_log_probabilities(data, objective):
        model = make_flat_model(data.edges, objective=objective)
        model.fit(data.X[:10_000], duration=data.duration[:10_000])
        return np.log(model.predict_proba(data.X)[np.arange(20_000), data.duration - 1])

    log_ratios = []
    for seed in range(100):
        data = simulate(20_000, censoring=0, seed=seed)
        conditional = compute_log_probabilities(data, "conditional")
        joint = compute_log_probabilities(data, "joint")
        log_ratios.append((conditional - joint).reshape(2, -1).sum(axis=1))
    training_mean, test_mean = np.mean(log_ratios, axis=0)
    # Both the published means and these have standard errors of about 0.054 and 0.19.
    assert training_mean == pytest.approx(np.log(2.15), abs=2 * 0.054 * 2**0.5)
    assert test_mean == pytest.approx(np.log(0.51), abs=2 * 0.19 * 2**0.5)
