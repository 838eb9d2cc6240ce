"""`forecast` and `explain` give the same results for a frame, a file and Dask."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, InputError, InputWarning, TableFile, assessment, load
from bayes_cnb.io import table as table_module

ARGUMENTS_BY_FLAGS = {
    "--interval 0.9 --thresholds 0.5 --limit 200": {
        "interval": 0.9,
        "thresholds": [0.5],
        "limit": 200,
    },
    "--as-of 2023-06-30 --ahead --interval 0.8 --shares 0.1,0.3": {
        "as_of": "2023-06-30",
        "ahead": True,
        "interval": 0.8,
        "shares": [0.1, 0.3],
    },
    "--elapsed age --id sex,region": {"elapsed": "age", "id": ["sex", "region"]},
}


def assert_tables_equal(actual, expected):
    assert list(actual) == list(expected)
    for name, column in expected.items():
        if column.dtype.kind in "fi":
            values = actual[name].to_numpy(float, na_value=np.nan)
            np.testing.assert_allclose(values, column, rtol=1e-9, err_msg=name)
        else:
            assert actual[name].astype("string").fillna("").tolist() == column.fillna("").tolist()


@pytest.fixture
def people(run_command, register, register_model):
    register_model.save("model.nc")
    register[:300].to_csv("people.csv", index=False)
    return register[:300]


@pytest.mark.parametrize("flags", ARGUMENTS_BY_FLAGS)
@pytest.mark.usefixtures("allow_past_as_of")
def test_forecast_matches_command_for_frame_file_and_dask(run_command, people, flags):
    run_command(f"predict model.nc people.csv --times 90,30 {flags} -o scores.csv")
    command_output, model = pd.read_csv("scores.csv", dtype={"person": str}), load("model.nc")
    for table in (people, TableFile("people.csv")):
        assert_tables_equal(
            model.forecast(table, [90, 30], **ARGUMENTS_BY_FLAGS[flags]), command_output
        )
    partitioned = dd.from_pandas(people, npartitions=3)
    assert_tables_equal(
        model.forecast(partitioned, [90, 30], **ARGUMENTS_BY_FLAGS[flags]).compute(), command_output
    )
    model.forecast(partitioned, [90, 30], **ARGUMENTS_BY_FLAGS[flags], output="scores.parquet")
    assert_tables_equal(pd.read_parquet("scores.parquet"), command_output)


@pytest.mark.usefixtures("allow_past_as_of")
def test_explain_matches_command(run_command, people):
    run_command("explain model.nc people.csv --time 90 --as-of 2023-06-30 --ahead -o reasons.csv")
    attributions = load("model.nc").explain(people, 90, as_of="2023-06-30", ahead=True)
    assert_tables_equal(attributions, pd.read_csv("reasons.csv", dtype={"person": str}))


def test_forecast_conditions_on_each_rows_elapsed_time(register, register_model):
    people = register[:3].assign(
        start=pd.to_datetime(["2024-12-01", "2024-10-01", "2024-12-31"]),
        end=pd.to_datetime([None, "2024-12-31", "2025-01-05"]),
        exit=[None, "job", "job"],
    )
    people.index = ["a", "a", "b"]
    forecasts = register_model.forecast(people, [60], as_of=pd.Timestamp("2024-12-31"), ahead=True)
    from_start = register_model.predict_survival(people, [0, 30, 60, 90]).to_numpy()
    expected = [from_start[0, 3] / from_start[0, 1], np.nan, from_start[2, 2] / from_start[2, 0]]
    np.testing.assert_allclose(forecasts["survival_ahead_60"], expected)
    np.testing.assert_array_equal(forecasts["elapsed"], [30, np.nan, 0])
    assert forecasts["note"].notna().tolist() == [False, True, False]
    assert forecasts.index.equals(people.index)


@pytest.mark.usefixtures("allow_past_as_of")
def test_forecast_is_missing_if_no_spell_is_running(register, register_model):
    arguments = {"as_of": "2000-01-01", "ahead": True, "interval": 0.9, "shares": [0.2]}
    forecasts = register_model.forecast(register[:4], [90], **arguments)
    assert forecasts.drop(columns=["person", "note"]).isna().all(axis=None)
    attributions = register_model.explain(register[:4], 90, as_of="2000-01-01", ahead=True)
    assert set(attributions["note"]) == {"the spell starts after the as-of date"}


def test_batched_file_has_global_bands_and_one_warning(people, register, monkeypatch):
    monkeypatch.setattr(table_module, "_VALUES_PER_BATCH", 1)
    large_table = pd.concat([register] * 3).sort_values("age").assign(sex="unheard of")
    large_table.to_parquet("large.parquet", index=False)
    assert len(list(TableFile("large.parquet"))) > 1
    with pytest.warns(InputWarning, match="12,000 rows hold") as warning_records:
        forecasts = load("model.nc").forecast(TableFile("large.parquet"), [180], shares=[0.2])
    assert len(warning_records) == 1
    assert forecasts["band"].equals(assessment.risk_bands(forecasts["survival_180"], shares=[0.2]))


def test_fit_on_file_matches_command(run_command):
    rng = np.random.default_rng(0)
    code = rng.integers(0, 5, 500)
    labels = np.array(["1", "2", "none", "unknown", ""])[code]
    weeks = rng.geometric(0.1 + code / 10)
    pd.DataFrame({"code": labels, "weeks": weeks, "ended": 1}).to_csv("spells.csv", index=False)
    run_command("fit spells.csv --duration weeks --event ended --categorical code -o model.nc")
    file = TableFile("spells.csv")
    model = CensoredNaiveBayes(categorical=["code"]).fit(file, duration="weeks", event="ended")
    assert model.tables_["code"].shape[1] == 5
    pd.testing.assert_frame_equal(model.tables_["code"], load("model.nc").tables_["code"])
    in_memory = pd.DataFrame({"code": labels, "weeks": weeks, "ended": 1})
    np.testing.assert_array_equal(model.predict_proba(file), model.predict_proba(in_memory))
    assert model.score(file) == model.score(in_memory)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ahead": True}, "Pass `as_of` or `elapsed`"),
        ({"start": "start"}, "Pass `as_of` too"),
        ({"as_of": "2024-12-31", "elapsed": 3}, "not both"),
        ({"as_of": "soon"}, "must be a date"),
        ({"as_of": "2024-12-31", "start": "end"}, "must hold a date in every row"),
        ({"shares": [0.2], "thresholds": [0.5]}, "not both"),
        ({"shares": [20]}, "between 0 and 1"),
        ({"thresholds": [30]}, "between 0 and 1"),
        ({"interval": 90}, "between 0 and 1"),
    ],
)
def test_forecast_raises_on_invalid_arguments(register, register_model, arguments, message):
    with pytest.raises(InputError, match=message):
        register_model.forecast(register[:50], [90], **arguments)


def test_threshold_above_one_raises(model, X):
    with pytest.raises(InputError, match="between 0 and 1"):
        model.predict_above(X, 10, 30)
    with pytest.raises(InputError, match="between 0 and 1"):
        assessment.risk_bands([0.1, 0.5], thresholds=[30])


def test_risks_within_rounding_error_share_a_band():
    risks = [0.1 + 0.2, 0.3, 0.2, 0.1]
    assert assessment.risk_bands(risks, shares=[0.25]).tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("ahead", [False, True])
def test_forecast_has_columns_and_bands_for_each_exit(run_command, register, exits_model, ahead):
    exits_model.save("model.nc")
    people, suffix = register[:200], "_ahead" * ahead
    people.to_csv("people.csv", index=False)
    run_command(
        "predict model.nc people.csv --times 90 --elapsed age --interval 0.8 --shares 0.25 "
        f"--target training -o scores.csv {'--ahead' * ahead}"
    )
    forecasts = pd.read_csv("scores.csv")
    states = [f"{state}{suffix}_90" for state in ["survival", *exits_model.exits_]]
    np.testing.assert_allclose(forecasts[states].sum(axis=1), 1)
    name, age = f"training{suffix}_90", people["age"][0]
    arguments = {"X": people[:1], "times": [90 + age * ahead], "elapsed": age}
    expected = [
        exits_model.predict_incidence(**arguments)["training"].iloc[0, 0],
        *exits_model.predict_interval(**arguments, interval=0.8, exit="training").iloc[0],
    ]
    np.testing.assert_allclose(forecasts.loc[0, [name, f"{name}_lower", f"{name}_upper"]], expected)
    assert (
        forecasts["band"].tolist() == assessment.risk_bands(forecasts[name], shares=[0.25]).tolist()
    )
    assert forecasts.groupby("band")["chance_above_cut_1"].mean().is_monotonic_decreasing
    assert (
        "no exit 'jobs'" in run_command("predict model.nc people.csv --target jobs", status=1).err
    )
