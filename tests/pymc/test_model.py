from copy import copy

import numpy as np
import pymc as pm
import pytensor.gradient
import pytest
from pymc.model.transform.conditioning import remove_value_transforms
from pytensor.graph.traversal import ancestors

from bayes_cnb import CensoredNaiveBayes, simulate
from bayes_cnb.forecast.observed import read_observed
from bayes_cnb.priors.dirichlet import DirichletPrior
from bayes_cnb.priors.smooth.prior import SmoothPrior
from bayes_cnb.pymc.model import DensityOp

COMPILE_MODE = "FAST_COMPILE"


def find_mode(pymc_model):
    with pymc_model:
        result = pm.find_MAP(
            jitter=False,
            return_inferencedata=True,
            progressbar=False,
            tol=1e-12,
            compile_kwargs={"mode": COMPILE_MODE},
        )
    return result["posterior"].to_dataset().squeeze(["chain", "draw"])


def compile_log_density(pymc_model):
    return pymc_model.compile_fn(pymc_model.logp(jacobian=False), mode=COMPILE_MODE)


def build_log_posterior(fitted, X, **outcome):
    likelihood = fitted.build_likelihood(read_observed(fitted, X, **outcome).cells)
    return fitted.prior.build_log_posterior(likelihood, fitted.estimate)


def test_find_map_omits_jacobian(make_featureless_frame):
    estimator = CensoredNaiveBayes([1], prior="flat")
    pymc_model = estimator.to_pymc(make_featureless_frame(4), duration=[1, 1, 1, 2])
    np.testing.assert_allclose(find_mode(pymc_model)["class_prior"], [0.75, 0.25], atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [{"prior": "flat"}, {"prior": "dirichlet"}, {}, {"prior": "flat", "objective": "joint"}],
)
def test_find_map_matches_fit(settings):
    data = simulate(800, levels=(2, 3), floor=0.3, seed=0)
    outcome = {"duration": data.duration, "event": data.event}
    estimator = CensoredNaiveBayes(data.edges, **settings)
    pymc_model = estimator.to_pymc(data.X, **outcome)
    assert len(pymc_model.potentials) == 1
    assert pymc_model.named_vars_to_dims["table_x2"] == ("class", "x2_level")

    mode = find_mode(pymc_model)
    masses = mode["class_prior"].to_numpy()
    design = estimator.fit(data.X, **outcome).fitted.design
    for key, codes, first_code in zip(
        design.keys, design.encode(data.X), design.bounds, strict=False
    ):
        masses = masses * mode[f"table_{key}"].to_numpy().T[codes - first_code]
    expected = masses / masses.sum(axis=1, keepdims=True)
    actual = estimator.predict_proba(data.X)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("prior", ["smooth", "dirichlet", "flat"])
def test_intervention_on_table_changes_likelihood(X, outcome, prior):
    pymc_model = CensoredNaiveBayes([6], prior=prior).to_pymc(X[["ui"]], **outcome)
    featureless_model = CensoredNaiveBayes([6], prior=prior).to_pymc(X[[]], **outcome)
    assert {pymc_model["class_prior"], pymc_model["table_ui"]} <= {
        *ancestors(pymc_model.potentials)
    }

    def evaluate_intervention(model, **tables):
        intervened = pm.do(model, {"class_prior": np.array([0.3, 0.7]), **tables})
        return intervened["cccl"].eval(mode=COMPILE_MODE)

    # A table with equal rows is uninformative, so p(k | x) is the class prior.
    uninformative = evaluate_intervention(pymc_model, table_ui=np.full((2, 2), 0.5))
    informative = evaluate_intervention(pymc_model, table_ui=np.eye(2) * 0.8 + 0.1)
    assert uninformative == pytest.approx(evaluate_intervention(featureless_model))
    assert abs(informative - uninformative) > 10


def test_smooth_density_matches_built_in_log_posterior(interaction_table, interaction_model):
    fitted = interaction_model.fitted
    log_posterior = build_log_posterior(fitted, interaction_table)
    pymc_density = compile_log_density(interaction_model.to_pymc(interaction_table))
    intercept_count = fitted.grid.class_count - 1
    differences = []
    for standardized in np.random.default_rng(0).normal(0, 0.5, (4, len(fitted.estimate.mode))):
        intercept, coefficients = np.split(standardized, [intercept_count])
        actual = pymc_density({"intercept": intercept, "coefficients": coefficients})
        expected, _ = log_posterior.evaluate(standardized / np.sqrt(fitted.estimate.precision))
        differences.append(actual - expected)
    assert np.ptp(differences) < 1e-6


def test_dirichlet_density_plus_jacobian_matches_built_in_log_posterior(X, outcome):
    estimator = CensoredNaiveBayes([2, 6], prior="dirichlet").fit(X[["ui"]], **outcome)
    log_posterior = build_log_posterior(estimator.fitted, X, **outcome)
    pymc_density = compile_log_density(remove_value_transforms(estimator.to_pymc(X, **outcome)))
    differences = []
    for tables in estimator.fitted.predictors.pooled_table_draws[:4]:
        point = {"class_prior": np.exp(tables[0]), "table_ui": np.exp(tables[1:].T)}
        log_jacobian = tables.sum()
        expected, _ = log_posterior.evaluate(log_posterior.prior.compute_coefficients(tables))
        differences.append(pymc_density(point) + log_jacobian - expected)
    assert np.ptp(differences) < 1e-6


def test_to_pymc_fits_only_smooth_prior_on_new_data(model, X, outcome, monkeypatch):
    fit_calls, original_fit = [], SmoothPrior.fit

    def record_fit(*arguments, **keywords):
        fit_calls.append(arguments)
        return original_fit(*arguments, **keywords)

    monkeypatch.setattr(SmoothPrior, "fit", record_fit)
    monkeypatch.delattr(DirichletPrior, "fit")
    CensoredNaiveBayes(prior="dirichlet").to_pymc(X, **outcome)
    model.to_pymc(X, **outcome)
    assert not fit_calls
    model.to_pymc(X[:500], **{name: values[:500] for name, values in outcome.items()})
    assert len(fit_calls) == 1
    pymc_model = copy(model).set_params(edges=[6]).to_pymc(X, **outcome)
    assert pymc_model.coords["class"] == ("up to 6", "over 6")


def test_op_gradient_matches_finite_differences(model, X, outcome):
    cells = read_observed(model.fitted, X, **outcome).cells[:50]
    op = DensityOp(model.fitted.build_likelihood(cells).evaluate_conditional)
    pytensor.gradient.verify_grad(
        op,
        [model.fitted.tables],
        rng=np.random.default_rng(0),
        mode=COMPILE_MODE,
    )
