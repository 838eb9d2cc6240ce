import arviz as az
import numpy as np
import pymc as pm
import pytest

from bayes_cnb import InputError, assessment, load

TIMES = [2, 6, 13]


@pytest.fixture(scope="module")
def trace(sampled_model, X, outcome):
    pymc_model = sampled_model.to_pymc(X, **outcome)
    return pm.sample(250, tune=150, model=pymc_model, chains=2, random_seed=0, progressbar=False)


def test_trace_predictions_match_built_in_sampler(sampled_model, trace, X):
    rows, traced_model = X.drop_duplicates(["ui", "age"]), sampled_model.with_posterior(trace)
    datasets = [
        model.survival_draws(rows, TIMES).to_dataset(name="survival")
        for model in (traced_model, sampled_model)
    ]
    for mcse_method, statistic in {"mean": "mean", "sd": "std"}.items():
        error = np.hypot(*(az.mcse(draws, method=mcse_method)["survival"] for draws in datasets))
        actual, expected = (
            getattr(draws["survival"], statistic)(("chain", "draw")) for draws in datasets
        )
        assert (abs(actual - expected) / error).max() < 4
    np.testing.assert_allclose(
        traced_model.predict_survival(rows, TIMES),
        sampled_model.predict_survival(rows, TIMES),
        atol=0.01,
    )
    assert sampled_model.posterior_["posterior"].attrs["method"] == "NUTS"


def test_traced_model_supports_saving_and_diagnostics(sampled_model, trace, X, outcome, tmp_path):
    traced_model = sampled_model.with_posterior(trace)
    traced_model.save(tmp_path / "model.nc")
    loaded_model = load(tmp_path / "model.nc")
    expected = traced_model.forecast(X[:9], TIMES, interval=0.9)
    assert loaded_model.forecast(X[:9], TIMES, interval=0.9).equals(expected)
    np.testing.assert_allclose(
        loaded_model.posterior_["posterior"]["table_ui"], trace["posterior"]["table_ui"]
    )
    assert "PyMC trace" in str(loaded_model.summary())
    expected_elpd = assessment.loo(sampled_model, X, **outcome).elpd
    assert assessment.loo(loaded_model, X, **outcome).elpd == pytest.approx(expected_elpd, abs=1.5)
    assert assessment.prior_sensitivity(loaded_model, X, **outcome)["shift"].max() < 2


def test_point_estimate_reflects_intervention(sampled_model, X, outcome):
    uniform_tables = {
        f"table_{name}": np.full(table.shape, 1 / table.shape[1])
        for name, table in sampled_model.tables_.items()
        if name != "age"
    }
    pymc_model = pm.do(sampled_model.to_pymc(X, **outcome), uniform_tables)
    options = {"compile_kwargs": {"mode": "FAST_COMPILE"}, "progressbar": False}
    approximation = pm.fit(30, model=pymc_model, random_seed=0, **options)
    rows = X.iloc[[0, 0]].assign(ui=["no", "yes"])
    survival = sampled_model.with_posterior(approximation).predict_survival(rows, TIMES).to_numpy()
    np.testing.assert_allclose(survival[0], survival[1])


def test_with_posterior_matches_levels_by_name(sampled_model, trace, X):
    reordered = trace["posterior"].to_dataset().isel(ui_level=[1, 0]).transpose(..., "class")
    expected = sampled_model.with_posterior(trace).predict_proba(X[:9])
    actual = sampled_model.with_posterior(reordered).predict_proba(X[:9])
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize(
    ("modify_draws", "message"),
    [
        (lambda draws: draws.isel(age_level=slice(3)), r"'table_age' must have the shape \(4, "),
        (
            lambda draws: draws.isel({"class": slice(3)}),
            r"'class_prior' must have the shape \(4,\)",
        ),
        (lambda draws: draws.drop_vars("table_ui"), "has no 'table_ui'"),
        (
            lambda draws: draws.assign(table_sex=draws["table_ui"]),
            "'table_sex', which this model lacks",
        ),
        (
            lambda draws: draws.assign_coords(ui_level=["x", "y"]),
            "must have the coordinates 'no', 'yes'",
        ),
        (
            lambda draws: draws.assign_coords({"class": [*"abc", "over 9"]}),
            "must have the coordinates 'up to 2'",
        ),
        (lambda draws: draws.assign(table_ui=np.log(draws["table_ui"])), "must hold probabilities"),
        (lambda draws: draws.mean("draw"), "by chain and draw"),
    ],
)
def test_with_posterior_raises_if_trace_incompatible(sampled_model, trace, modify_draws, message):
    with pytest.raises(InputError, match=message):
        sampled_model.with_posterior(modify_draws(trace["posterior"].to_dataset()))


def test_posterior_round_trips_with_exits_and_interactions(interaction_table, interaction_model):
    traced_model = interaction_model.with_posterior(interaction_model.posterior_)
    np.testing.assert_allclose(
        traced_model.predict_incidence(interaction_table[:20], [3, 30]),
        interaction_model.predict_incidence(interaction_table[:20], [3, 30]),
        atol=1e-6,
    )
