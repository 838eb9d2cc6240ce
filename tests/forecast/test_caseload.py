"""A caseload sums the individual forecasts, and its interval covers the future count."""

import io
import runpy
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bayes_cnb import (
    CensoredNaiveBayes,
    Dates,
    Durations,
    InputError,
    TableFile,
    assessment,
    simulate_register,
)
from bayes_cnb.forecast.counts import Cohort, compute_count_interval, estimate_logit_sd
from bayes_cnb.forecast.series import predict_states
from bayes_cnb.io import table as table_module
from bayes_cnb.likelihood.prediction import PredictionQuery

AS_OF = "2024-12-31"
BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "caseload.py"))


@pytest.fixture(scope="module")
def uniform_model():
    """Return a model of durations uniform on days 1 to 4, with negligible posterior variance."""
    spells = pd.DataFrame({"days": [1, 2, 3, 4], "event": 1, "n": 1_000_000})
    rules = Durations("days", "event", unit="days", weight="n")
    return CensoredNaiveBayes([2], prior="flat").fit(spells, rules)


@pytest.mark.parametrize("name", ["register_model", "exits_model"])
def test_expected_counts_equal_sums_of_forecasts(request, register, name):
    model = request.getfixturevalue(name)
    table = register.assign(sex=register["sex"].astype(object), team=register["age"] // 20)
    table.loc[::7, "team"] = np.nan
    counts = model.caseload(table, [180, 30], AS_OF, by=["team", "sex"])
    assert list(counts) == ["team", "sex", "time", "state", "expected", "lower", "upper"]
    assert list(counts["state"].unique()) == ["running", *(model.exits_ or ["ended"])]
    forecasts = model.forecast(table, [180, 30], AS_OF, ahead=True)
    for time in (180, 30):
        forecasts[f"running_ahead_{time}"] = forecasts[f"survival_ahead_{time}"]
        forecasts[f"ended_ahead_{time}"] = 1 - forecasts[f"survival_ahead_{time}"]
    for row in counts.fillna(-1).itertuples():
        in_group = (table["team"].fillna(-1) == row.team) & (table["sex"] == row.sex)
        assert row.expected == pytest.approx(
            forecasts[f"{row.state}_ahead_{row.time:g}"][in_group].sum()
        )
        assert row.lower <= row.expected <= row.upper <= forecasts["elapsed"][in_group].count()
    assert counts["expected"].sum() == pytest.approx(2 * table["end"].isna().sum())


def test_caseload_matches_command_for_frame_file_and_dask(
    run_command, register, exits_model, monkeypatch
):
    monkeypatch.setattr(table_module, "_VALUES_PER_BATCH", 1)
    large_table = simulate_register(12_000, seed=2)
    large_table.to_parquet("large.parquet")
    exits_model.save("model.nc")
    arguments = {"as_of": AS_OF, "by": "region", "interval": 0.8, "entrants": "last-year"}
    output = run_command(
        f"caseload model.nc large.parquet --times 90 --as-of {AS_OF} --by region --interval 0.8 "
        "--entrants last-year --plot counts.png"
    )
    command_output = (
        pd.read_csv(io.StringIO(output.out)).set_index(["region", "state"]).sort_index()
    )
    assert Path("counts.png").read_bytes().startswith(b"\x89PNG")
    assert not output.err
    for table in (
        large_table[::-1],
        TableFile("large.parquet"),
        dd.from_pandas(large_table, npartitions=3),
    ):
        counts = exits_model.caseload(table, [90], **arguments).astype({"region": str})
        np.testing.assert_allclose(
            counts.set_index(["region", "state"]).sort_index(), command_output
        )


def test_command_notes_censored_exits(run_command, register, register_model):
    register_model.save("model.nc")
    register.to_csv("register.csv", index=False)
    output = run_command(
        f"caseload model.nc register.csv --as-of {AS_OF} --times 90 --entrants 2.5"
    )
    assert "as if they did not exist" in output.err
    run_command(f"caseload model.nc register.csv --as-of {AS_OF} --plot counts.doc", status=1)


def test_interval_is_binomial_without_parameter_uncertainty(uniform_model, make_featureless_frame):
    running = uniform_model.caseload(make_featureless_frame(400), [1], elapsed=2).iloc[0]
    assert running["expected"] == pytest.approx(200)
    assert [running["lower"], running["upper"]] == list(stats.binom.interval(0.9, 400, 0.5))


def test_weighted_rows_equal_repeated_rows(uniform_model, make_featureless_frame):
    weighted = uniform_model.caseload(pd.DataFrame({"n": [150, 0, 250]}), [1], elapsed=2)
    pd.testing.assert_frame_equal(
        weighted, uniform_model.caseload(make_featureless_frame(400), [1], elapsed=2)
    )


@pytest.mark.parametrize("trial_count", [10, 30, 200])
def test_small_count_intervals_have_nominal_coverage(trial_count):
    p = np.linspace(0.03, 0.97, 400)
    mean, variance = trial_count * p, trial_count * p * (1 - p)
    cumulants = np.array([mean, variance, variance * (1 - 2 * p)])
    lower, upper = compute_count_interval(cumulants, 0 * p, 0.9, trial_count)
    coverage = stats.binom.cdf(upper, trial_count, p) - stats.binom.cdf(lower - 1, trial_count, p)
    assert coverage.mean() == pytest.approx(0.9, abs=0.02)


def test_stratified_sample_estimates_parameter_variance(exits_model, register):
    rows, fitted = register[:1_500], exits_model.fitted
    elapsed, group = np.arange(1_500.0) % 500, rows["region"].cat.codes.to_numpy(int)
    query = PredictionQuery(elapsed[:, None] + [90], elapsed)
    # With 500 groups, each is sampled with the minimum of 8 strata.
    cohort = Cohort(fitted.design.encode(rows), group, np.ones(1_500), query, 500)
    draws = np.moveaxis(predict_states(fitted.predictors.group_draws, cohort.codes, query), 0, -1)
    means = draws.mean(axis=-1)
    exact = cohort.sum_by_group(draws)[:5].std(axis=-1)
    estimate = (estimate_logit_sd(fitted, cohort) * cohort.sum_by_group(means * (1 - means)))[:5]
    assert np.median(estimate / exact) == pytest.approx(1, abs=0.15)


def test_entrants_at_given_rate_match_hand_calculation(uniform_model):
    # Arrivals over four days survive with a mean probability of (1 + 3/4 + 1/2 + 1/4) / 4.
    table = pd.DataFrame({"office": list("aaab")})
    total_rate = uniform_model.caseload(table, [4], by="office", entrants=100)
    np.testing.assert_allclose(
        total_rate["expected"], [187.5, 112.5 + 3, 62.5, 37.5 + 1], rtol=1e-6
    )
    group_rate = uniform_model.caseload(table, [4], by="office", entrants={"a": 0, "b": 100})
    np.testing.assert_allclose(group_rate["expected"], [0, 3, 250, 151], atol=1e-3)
    bounds = group_rate.loc[2, ["lower", "upper"]].astype(int)
    np.testing.assert_allclose(bounds, stats.poisson.interval(0.9, 250), atol=1)


@pytest.mark.usefixtures("allow_past_as_of")
def test_last_year_entrants_are_counted_by_group(exits_model, register):
    arguments = {"as_of": "2024-06-30", "by": "sex"}
    entrant_counts = exits_model.caseload(register, [73], **arguments, entrants="last-year")
    entrant_counts["expected"] -= exits_model.caseload(register, [73], **arguments)["expected"]
    entrant_sexes = register["sex"][register["start"].between("2023-07-02", "2024-06-30")]
    totals = entrant_counts.groupby("sex", observed=True)["expected"].sum()
    np.testing.assert_allclose(totals, entrant_sexes.value_counts().sort_index() * 73 / 365)


def test_file_can_be_grouped_by_derived_column(tmp_path):
    register = simulate_register(600, seed=0)
    register.to_csv(tmp_path / "spells.csv", index=False)
    rules = Dates("start", "end", AS_OF, derive=["season"])
    model = CensoredNaiveBayes([90], features=["sex"]).fit(register, rules)
    counts = model.caseload(TableFile(tmp_path / "spells.csv"), [30], AS_OF, by="start_month")
    assert counts["expected"].sum() == pytest.approx(register["end"].isna().sum())


@pytest.mark.parametrize(("by", "row_count"), [(None, 4), ("sex", 0)])
@pytest.mark.usefixtures("allow_past_as_of")
def test_counts_are_zero_if_no_spell_is_running(exits_model, register, by, row_count):
    counts = exits_model.caseload(register, [90], "2000-01-01", by=by)
    assert len(counts) == row_count
    assert not counts[["expected", "lower", "upper"]].any(axis=None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"as_of": None}, "Pass that date as `as_of`"),
        ({"by": "office"}, "no column 'office'"),
        ({"by": "state"}, "name of a result"),
        ({"interval": 90}, "between 0 and 1"),
        ({"entrants": -1}, "must be a number from 0"),
        ({"entrants": "last-year"}, "ended spells too"),
        ({"entrants": 1e300}, "must be a number from 0"),
        ({"entrants": "next-year"}, "'forecast', 'last-year' or a rate"),
        ({"hazard_ratio": -1}, "must be a number from 0"),
        ({"hazard_ratio": {"retired": 2}}, "no exit 'retired'"),
        ({"entrants": {"unknown": 1}, "by": "sex"}, "names the group 'unknown'"),
    ],
)
def test_caseload_raises_on_invalid_arguments(exits_model, register, arguments, message):
    running = register[register["end"].isna()].drop(columns="end")
    with pytest.raises(InputError, match=message):
        exits_model.caseload(running, [90], **{"as_of": AS_OF} | arguments)


def test_interval_none_omits_bounds(exits_model, register):
    counts = exits_model.caseload(register, [90], AS_OF, by="sex")
    pd.testing.assert_frame_equal(
        exits_model.caseload(register, [90], AS_OF, by="sex", interval=None),
        counts.drop(columns=["lower", "upper"]),
    )


def test_plot_caseload_shows_largest_groups(exits_model, register):
    counts = exits_model.caseload(register, [180, 90], AS_OF, by="age")
    figure = assessment.plot_caseload(counts)
    largest = register["age"][register["end"].isna()].value_counts().sort_index().idxmax()
    assert [len(figure.axes), figure.axes[0].get_title()] == [12, f"age: {largest}"]
    running = counts.query("age == @largest and state == 'running'")
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), running["expected"][::-1])


@pytest.mark.parametrize("entrants", [None, "last-year"])
def test_intervals_cover_future_counts_by_office(entrants):
    spells = BENCHMARK["simulate_spells"]("frail", 10_000, 80, 0.2, seed=100)
    model = CensoredNaiveBayes().fit(BENCHMARK["censor_spells"](spells), BENCHMARK["RULES"])
    assert (
        0.85
        <= BENCHMARK["evaluate_caseload"](model, spells, ["office"], entrants)["covered"].mean()
        <= 0.95
    )


def test_intervals_cover_with_unmodeled_office_effects():
    spells = BENCHMARK["simulate_spells"]("proportional", 40_000, 30, 0.3, seed=100)
    model = CensoredNaiveBayes(features=["age", "ill"]).fit(
        BENCHMARK["censor_spells"](spells), BENCHMARK["RULES"]
    )
    assert (
        0.85 <= BENCHMARK["evaluate_caseload"](model, spells, ["office"])["covered"].mean() <= 0.95
    )
