"""Marginal curves, and the intervals of remaining durations."""

import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter
from lifelines.utils import restricted_mean_survival_time

from bayes_cnb import CensoredNaiveBayes, InputError, TableFile
from bayes_cnb.forecast import marginal


def get_widths(result):
    return (result["upper"] - result["lower"]).to_numpy()


def test_groups_have_mean_of_row_predictions(model, X):
    result = model.predict_marginal(X[:300], [13, 4], by="ui")
    expected = model.predict_survival(X[:300], [13, 4]).groupby(X["ui"]).mean()
    assert list(result) == ["ui", "time", "estimate", "lower", "upper"]
    assert result["ui"].tolist() == ["no", "no", "yes", "yes"]
    np.testing.assert_allclose(result["estimate"], expected.to_numpy().ravel())
    assert result["estimate"].between(result["lower"], result["upper"], "neither").all()


def test_conditional_rmst_is_mean_of_remaining_durations(model, X):
    result = model.predict_marginal(X[:40], [20], "rmst", elapsed=3)
    expected = model.predict_remaining(X[:40], elapsed=3, limit=20)["restricted_mean"].mean()
    assert result["estimate"][0] == pytest.approx(expected)


def test_featureless_flat_fit_has_kaplan_meier_measures(make_featureless_frame):
    rng, X = np.random.default_rng(0), make_featureless_frame(4_000)
    times, censoring_times = rng.exponential(10, 4_000), rng.uniform(0, 40, 4_000)
    durations, events = np.minimum(times, censoring_times), times <= censoring_times
    model = CensoredNaiveBayes([5, 12], prior="flat").fit(X, duration=durations, event=events)
    curve = KaplanMeierFitter(alpha=0.1).fit(durations, events)

    survival = model.predict_marginal(X, [8, 20])
    bounds = curve.confidence_interval_.asof([8, 20]).to_numpy()
    np.testing.assert_allclose(survival[["lower", "upper"]], bounds, atol=0.003)
    rmst = model.predict_marginal(X, [20], "rmst")["estimate"][0]
    assert rmst == pytest.approx(restricted_mean_survival_time(curve, 20), rel=1e-4)
    hazard = model.predict_marginal(X, [0, 8, 20], "hazard")
    np.testing.assert_allclose(hazard["estimate"], 0.1, rtol=0.12)  # three standard errors
    cumulative_hazard = model.predict_marginal(X, [8], "cumulative_hazard")["estimate"][0]
    assert cumulative_hazard == pytest.approx(-np.log(curve.predict(8)))


@pytest.mark.parametrize("prior", ["smooth", "flat", "dirichlet"])
def test_interval_matches_kaplan_meier(prior, X, outcome, allow_boundary_warning):
    # The real censoring depends on the features, which would bias Kaplan-Meier.
    censoring_times = np.random.default_rng(0).integers(1, 40, len(X))
    durations = np.minimum(outcome["duration"], censoring_times)
    events = outcome["duration"] <= censoring_times
    model = CensoredNaiveBayes(prior=prior).fit(X, duration=durations, event=events)
    result = model.predict_marginal(X, [4, 13])
    curve = KaplanMeierFitter(alpha=0.1).fit(durations, events)
    bounds = curve.confidence_interval_.loc[[4, 13]].to_numpy()
    widths = np.diff(bounds).ravel()
    np.testing.assert_allclose(get_widths(result), widths, rtol=0.2)
    assert (np.abs(result[["lower", "upper"]] - bounds).max(axis=1) < widths / 4).all()


def test_uncertain_levels_do_not_widen_interval_of_total():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"office": rng.integers(0, 90, 1_500)}).astype(str)
    durations = rng.exponential(np.exp(rng.normal(0, 2, 90))[X["office"].astype(int)])
    model = CensoredNaiveBayes().fit(X, duration=durations)
    result = model.predict_marginal(X, [np.quantile(durations, 0.9)])
    assert get_widths(result) < 1.2 * 2 * 1.645 * np.sqrt(0.1 * 0.9 / 1_500)


def test_one_row_has_its_individual_interval(model, X):
    draws = model.survival_draws(X[:1], [13])
    bounds = model.predict_marginal(X[:1], [13])[["lower", "upper"]].iloc[0]
    np.testing.assert_allclose(bounds, draws.quantile([0.05, 0.95]))


def test_time_lost_to_exits_and_rmst_sum_to_horizon(interaction_model, interaction_table):
    def predict(measure, exit=None):
        result = interaction_model.predict_marginal(interaction_table, [10], measure, exit=exit)
        return result["estimate"][0]

    assert predict("rmst") + predict("rmst", "job") + predict("rmst", "course") == pytest.approx(10)
    for measure in ("incidence", "cumulative_hazard"):
        assert predict(measure, "job") + predict(measure, "course") == pytest.approx(
            predict(measure)
        )


def test_sampled_rows_give_interval_of_all_rows(model, X, monkeypatch):
    X = X[:1_200]
    expected = get_widths(model.predict_marginal(X, [13]))
    monkeypatch.setattr(marginal, "_SAMPLE_SIZE", 200)
    np.testing.assert_allclose(get_widths(model.predict_marginal(X, [13])), expected, rtol=0.1)


def test_weighted_file_equals_repeated_rows(jobless, tmp_path):
    table = jobless[["ui", "age", "spell", "censor1"]][:600].assign(count=np.arange(600) % 3)
    model = CensoredNaiveBayes().fit(
        table, duration="spell", event="censor1", sample_weight="count"
    )
    table.to_csv(tmp_path / "spells.csv", index=False)
    repeated = table.loc[table.index.repeat(table["count"]), ["ui", "age"]]
    pd.testing.assert_frame_equal(
        model.predict_marginal(TableFile(tmp_path / "spells.csv"), [6], by="ui"),
        model.predict_marginal(repeated, [6], by="ui"),
        check_dtype=False,
        check_categorical=False,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"measure": "mean"}, "`measure` must be one of"),
        ({"measure": "survival", "exit": "job"}, "measure incidence"),
        ({"measure": "incidence", "exit": "job"}, "no exit 'job'"),
        ({"elapsed": 9}, "`elapsed` must be one number from 0"),
        ({"interval": 90}, "`interval` must lie between"),
        ({"by": "office"}, "no column 'office'"),
        ({"by": "time"}, "has the name of a result"),
    ],
)
def test_invalid_arguments_raise(model, X, arguments, message):
    with pytest.raises(InputError, match=message):
        model.predict_marginal(X[:5], [4], **arguments)


def test_empty_table_raises(model, X):
    with pytest.raises(InputError, match="no rows"):
        model.predict_marginal(X[:0], [4])


@pytest.mark.parametrize("fixture_name", ["model", "sampled_model"])
def test_remaining_intervals_match_draws_of_whole_curve(fixture_name, X, request):
    model, rows, times = request.getfixturevalue(fixture_name), X[:20], np.arange(2, 29)
    result = model.predict_remaining(rows, elapsed=2, interval=0.9)
    draws = model.survival_draws(rows, times, elapsed=2).to_numpy().reshape(-1, 20, len(times))
    mean_bounds = np.quantile(draws[..., :-1].sum(axis=-1), [0.05, 0.95], axis=0).T
    actual = result[["restricted_mean_lower", "restricted_mean_upper"]].to_numpy()
    assert (np.abs(actual - mean_bounds) < 0.1 * np.diff(mean_bounds)).all()
    # The median is discrete, and ill-conditioned where the curve is flat, so compare probabilities.
    medians = (draws > 0.5).sum(axis=-1)
    lower, upper = result[["median_lower", "median_upper"]].fillna(len(times)).to_numpy().T
    assert ((lower <= medians) & (medians <= upper)).mean(axis=0).min() > 0.85
    assert ((lower < medians) & (medians < upper)).mean(axis=0).max() < 0.95


def test_forecast_has_remaining_intervals_only_on_request(model, X):
    expected = model.predict_remaining(X[:3], elapsed=[0, 5, 40], interval=0.8)
    result = model.forecast(X[:3], [6], elapsed=[0, 5, 40], interval=0.8, remaining=True)
    np.testing.assert_allclose(result["median_remaining_lower"], expected["median_lower"])
    assert result["restricted_mean_remaining_upper"].iloc[2] == 0  # past the limit
    assert "median_remaining_lower" not in model.forecast(X[:3], [6], elapsed=5, interval=0.8)
