from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sqlglot
from sqlglot import exp

from bayes_cnb import CensoredNaiveBayes, Dates, Durations, InputError, load, simulate_register
from bayes_cnb.export.sql_prediction import factorize_tables

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cnb.InputWarning")


def predict_in_python(model, people, times, elapsed=None):
    predictions = model.predict_survival(people, times, elapsed=elapsed)
    predictions.columns = [f"survival_{time:g}" for time in times]
    if model.fitted.grid.exits:
        for (exit, time), column in model.predict_incidence(people, times, elapsed).items():
            predictions[f"{exit}_{time:g}"] = column
    return predictions


def assert_matches_python(database, model, people, times, elapsed=None, types=None):
    database.load_table(people, types=types)
    actual = database.run_query(model.to_sql(times, dialect=database.dialect, elapsed=elapsed))
    expected = predict_in_python(model, people, times, elapsed)
    assert [*actual] == [*people, "bayes_cnb_row", *expected]
    np.testing.assert_allclose(actual[[*expected]].astype(float), expected, atol=1e-9, rtol=0)
    return expected


def fit_one_column(column, **settings):
    """Return a model in which each distinct value of `column` has a different hazard."""
    rng = np.random.default_rng(0)
    codes, values = pd.factorize(column, use_na_sentinel=False)
    duration = rng.exponential(rng.uniform(1, 9, len(values))[codes]).round(1) + 0.1
    model = CensoredNaiveBayes([1, 3, 6], **{"prior": "dirichlet"} | settings)
    return model.fit(column.to_frame(), duration=duration)


@pytest.fixture(scope="module")
def running_rows(edge_case_rows):
    """Return rows with elapsed times at and near knots, in the tail and beyond it."""
    elapsed = np.random.default_rng(0).uniform(0, 500, len(edge_case_rows))
    elapsed[:100] = elapsed[:100].round()
    elapsed[:8] = [0, 3, 150, 151, 5_000, 1e7, 8 - 1e-13, 15 * (1 - 2e-7)]
    return edge_case_rows.assign(elapsed=elapsed)


@pytest.mark.parametrize("elapsed", [None, 20, 170.5, "elapsed"])
def test_sql_matches_python(database, full_model, running_rows, elapsed):
    assert_matches_python(database, full_model, running_rows, [300, 0, 20.5, 150, 200], elapsed)


@pytest.mark.parametrize("elapsed", [350, "elapsed"])
def test_sql_ahead_matches_python_beyond_follow_up(database, full_model, running_rows, elapsed):
    database.load_table(running_rows)
    query = full_model.to_sql([7, 180], dialect=database.dialect, elapsed=elapsed, ahead=True)
    expected = full_model.forecast(running_rows, [7, 180], elapsed=elapsed, ahead=True)
    expected, actual = (
        table.filter(like="_ahead_") for table in (expected, database.run_query(query))
    )
    assert expected.shape[1] == 2 + 2 * len(full_model.fitted.grid.exits)
    pd.testing.assert_frame_equal(actual, expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize(
    ("training_values", "scoring_values"),
    [
        (["1", "3", "2.5", "07", "x"], [1.0, 3.0, 2.5, 7.0, 4.0, np.nan]),
        (["1", "3", "07", "7", "1000000000000000"], [7.0, 1e15, 3.0]),
        ([1, 3, 7, 0], ["3", "3.0", " 03 ", "true", "FALSE", "3.5", "1e0", "", None, "3-1"]),
        (["1", "3", "07"], [1, 3, 7, 0]),
        (["1", "0"], [True, False]),
        ([True, False], [1, 0, 2]),
        ([True, False], ["True", "false", "1.0", "yes"]),
        (["A.1", "A.10", "1.1", "1.10"], ["a.1", "A.10", "1.1", "1.10", "1.100"]),
        (
            ["Upper Town", "Örebro", "Straße", "nan", None],
            ["UPPER   town", "\tupper\xa0town\n", "ÖREBRO", "örebro", "STRASSE", "nan", " ", "x"],
        ),
    ],
)
def test_labels_match_for_any_column_type(database, training_values, scoring_values):
    model = fit_one_column(pd.Series(training_values * 60, name="code"), categorical=["code"])
    expected = assert_matches_python(database, model, pd.DataFrame({"code": scoring_values}), [3])
    assert expected["survival_3"].nunique() > 1


def test_yes_no_labels_match_boolean_column(database):
    model = fit_one_column(pd.Series(["Yes", "No"] * 60, name="insured"))
    database.load_table(pd.DataFrame({"insured": ["true", "false"]}), types={"insured": "BOOLEAN"})
    actual = database.run_query(model.to_sql([3], dialect=database.dialect))
    expected = model.predict_survival(pd.DataFrame({"insured": ["Yes", "No"]}), [3])
    np.testing.assert_allclose(actual[["survival_3"]], expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("unit", [1e-3, 7, 1e4])
def test_elapsed_column_is_located_among_uneven_knots(database, make_featureless_frame, unit):
    duration = np.append(np.random.default_rng(0).lognormal(3, 1.5, 300), [0, 0]) / unit
    model = CensoredNaiveBayes(prior="flat").fit(make_featureless_frame(302), duration=duration)
    people = pd.DataFrame({"elapsed": [*duration, *(duration * 1.01)]})
    assert_matches_python(
        database, model, people, [float(f"{np.quantile(duration, 0.99):.3g}")], "elapsed"
    )


def test_numeric_values_match_at_cuts_and_as_text_or_booleans(database):
    model = fit_one_column(pd.Series([0, 1, 2.5, 7, None] * 60, name="x", dtype=float))
    feature = model.fitted.design.features[0]
    boundaries = np.array([*feature.cuts, *feature.limits])
    boundary_values = [*boundaries, *(boundaries + 1e-13), *(boundaries - 1e-13), 1e-20, 1e200]
    for values in (boundary_values, ["2.5", " 7 ", "NA", "", "-0.1", None], [True, False]):
        assert_matches_python(database, model, pd.DataFrame({"x": values}), [3])


def test_invalid_row_has_null_prediction(database):
    model = fit_one_column(pd.Series([0, 1, 2.5] * 60, name="x"))
    database.load_table(pd.DataFrame({"x": ["1", "lots", "1", "1"], "elapsed": [1, 1, -1, None]}))
    actual = database.run_query(model.to_sql([3], dialect=database.dialect, elapsed="elapsed"))
    assert actual["survival_3"].notna().tolist() == [True, False, False, False]


def test_elapsed_below_min_entry_has_null_prediction(database, make_featureless_frame):
    duration = 5 + np.random.default_rng(0).exponential(3, 300)
    model = CensoredNaiveBayes().fit(
        make_featureless_frame(300), duration=duration, entry=np.full(300, 5)
    )
    expected = assert_matches_python(
        database, model, pd.DataFrame({"elapsed": [1.0, 6.0]}), [7], "elapsed"
    )
    assert expected["survival_7"].isna().tolist() == [True, False]
    with pytest.raises(InputError, match="left-truncated before 5"):
        model.to_sql([7])


def test_declared_placeholders_are_missing(database):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"age": rng.choice([20, 30, 99], 300), "job": rng.choice(["a", "b", "N.N."], 300)}
    )
    spells = table.assign(weeks=rng.exponential(table["age"]), ended=1)
    rules = Durations("weeks", "ended", missing=["age=99", "N.N."])
    model = CensoredNaiveBayes([10, 30], prior="dirichlet").fit(spells, rules)
    assert_matches_python(database, model, table[:30], [10])


@pytest.mark.parametrize("sql_type", ["DATE", "TIMESTAMP", "TEXT"])
def test_date_feature_is_numeric(database, sql_type):
    days = pd.Series(pd.date_range("1969-12-01", periods=60, freq="D").repeat(10), name="hired")
    model = fit_one_column(days, include=["hired"])
    people = pd.DataFrame({"hired": [*days.unique(), None]})
    expected = assert_matches_python(database, model, people, [3], types={"hired": sql_type})
    assert expected["survival_3"].nunique() > 2


@pytest.mark.parametrize("births", ["dates", "years"])
def test_age_and_season_are_derived_in_query(database, births):
    register = simulate_register(1_500, seed=2, birth=True)
    register["born"] = pd.to_datetime(register["start"]) - pd.to_timedelta(
        np.random.default_rng(0).integers(20 * 365, 26 * 365, len(register)), "D"
    )
    rules = Dates(
        "start", "end", "2024-12-31", birth="born", derive=["season"], missing=["1900-01-01"]
    )
    model = CensoredNaiveBayes(prior="dirichlet", features=["age_at_start", "start_month"])
    model.fit(register, rules)
    people = register[["start", "born"]][:60].apply(pd.to_datetime)
    people.loc[:4, "start"] = pd.to_datetime(["2023-02-27", "2023-02-28", *["2024-02-28"] * 3])
    people.loc[:4, "born"] = pd.to_datetime(["2000-02-29"] * 3 + [None, "1900-01-01"])
    if births == "years":
        people = people[5:].assign(born=people["born"][5:].dt.year)
    assert_matches_python(database, model, people, [90], types={"start": "DATE"})


def test_query_scales_to_many_levels_classes_and_columns(database):
    rng = np.random.default_rng(0)
    codes = pd.Series([f"p{i}" for i in range(3_000)] * 5, name="postcode")
    assert_matches_python(
        database, fit_one_column(codes, include=["postcode"]), codes[::40].to_frame(), [3]
    )
    X = pd.DataFrame(rng.integers(0, 2, (400, 600))).add_prefix("x")
    duration = np.arange(400) + 1.0
    model = CensoredNaiveBayes([200], prior="dirichlet", objective="joint")
    assert_matches_python(database, model.fit(X, duration=duration), X[:3], [100])
    model = CensoredNaiveBayes(duration[:300], prior="dirichlet", objective="joint")
    assert_matches_python(
        database, model.fit(X[["x0"]], duration=duration), X[["x0"]][:3], [100], 20
    )


@pytest.mark.filterwarnings("ignore::bayes_cnb.FitWarning")
def test_extreme_logits_do_not_overflow_or_underflow(database):
    X = pd.DataFrame({f"x{i}": ["short", "long"] * 100 for i in range(150)})
    model = CensoredNaiveBayes([1], prior="dirichlet", concentration=1.001, objective="joint")
    model.set_params(include=[*X]).fit(X, duration=[1, 2] * 100)
    assert np.ptp(model.fitted.tables[1::2].sum(axis=0)) > 800
    assert_matches_python(database, model, X[:2], [1, 2])


SPECIAL_NAME, SPECIAL_LABEL = """a "b" ] `c` 'd' \\ %s; --""", "x'); DROP TABLE people; -- \\' :y ?"


@pytest.fixture(scope="module")
def quoting_model():
    X = pd.DataFrame({SPECIAL_NAME: [SPECIAL_LABEL, "b\\", "é"] * 40})
    exits = [SPECIAL_NAME, "job", "job", "job", None] * 24
    return CensoredNaiveBayes([2], prior="dirichlet").fit(X, duration=[1, 2, 3] * 40, exit=exits)


def test_names_and_labels_are_escaped(database, quoting_model):
    people = pd.DataFrame(
        {SPECIAL_NAME: [SPECIAL_LABEL, "b\\", "é"], "order": [3, 2, 1], SPECIAL_LABEL: [0, 1, 0]}
    )
    database.load_table(people, SPECIAL_LABEL)
    query = quoting_model.to_sql(
        [2], SPECIAL_LABEL, database.dialect, SPECIAL_LABEL, id=["order", SPECIAL_NAME]
    )
    expected = people[["order", SPECIAL_NAME]].join(
        predict_in_python(quoting_model, people, [2], SPECIAL_LABEL)
    )
    pd.testing.assert_frame_equal(database.run_query(query), expected, atol=1e-9, check_dtype=False)


@pytest.mark.parametrize("dialect", ["tsql", "oracle"])
def test_tsql_and_oracle_parse_as_one_select_with_text_intact(quoting_model, dialect):
    sql = quoting_model.to_sql([2], ["hr", "a.b"], dialect, elapsed="Elapsed", ahead=True)
    (query,) = sqlglot.parse(sql, dialect)
    assert isinstance(query, exp.Select) and f"{SPECIAL_NAME}_ahead_2" in query.named_selects
    assert {SPECIAL_NAME, "Elapsed"} <= {column.name for column in query.find_all(exp.Column)}
    assert SPECIAL_LABEL.lower() in {
        text.name for text in query.find_all(exp.Literal, exp.National)
    }
    assert "a.b" in {table.name for table in query.find_all(exp.Table)}
    assert "MATERIALIZED" not in sql


@pytest.mark.parametrize("name", ["mcccle", "smooth"])
def test_format_1_models_match_python(database, name):
    models_directory = Path(__file__).parents[2] / "models"
    assert_matches_python(
        database,
        load(models_directory / f"{name}.nc"),
        pd.read_csv(models_directory / "people.csv"),
        [6, 27],
        2,
    )


def test_low_rank_tables_are_factorized_exactly_and_others_are_not():
    rng = np.random.default_rng(0)
    components = rng.normal(size=(4, 60))
    tables = [rng.normal(size=(count, 4)) @ components + rng.normal(size=60) for count in (30, 50)]
    full_rank_tables = [rng.normal(size=(30, 60))]
    for block, rank in [(tables, 4), (full_rank_tables, 0)]:
        offset_indices, offsets, factors, values, components = factorize_tables(block)
        assert len(values) == rank
        actual = offsets[offset_indices] + factors / values @ components
        np.testing.assert_allclose(actual, np.vstack(block), atol=1e-12)


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_query_for_five_exits_of_a_real_register_is_under_a_megabyte(database):
    path = Path(__file__).parents[3] / "shared" / "data" / "shelter.parquet"
    if not path.exists():
        pytest.skip("the shelter data set is absent")
    table = pd.read_parquet(path).dropna(subset="outcome_date")
    days = (pd.to_datetime(table["outcome_date"]) - pd.to_datetime(table["intake_date"])).dt.days
    table, exits = table[days >= 0], ["adoption", "euthanasia", "return to owner", "rescue"]
    X = table.filter(regex="^(animal_type|sex|intake_(condition|type|subtype)|jurisdiction)$")
    exit = table["outcome_type"].astype("str").where(lambda names: names.isin(exits), "other")
    model = CensoredNaiveBayes().fit(X, duration=days[days >= 0] + 1, exit=exit)
    query = model.to_sql([30, 90], elapsed="elapsed", ahead=True)
    assert len(query.encode()) < 1_000_000
    assert query.count("\n") < 10_000
    people = X[:100].astype("str").assign(elapsed=np.arange(100.0))
    assert_matches_python(database, model, people, [30, 400], "elapsed")


def test_query_omits_rare_values(full_model):
    query = full_model.to_sql([50], elapsed="elapsed")
    assert "'upper town'" in query and "hamlet" not in query and "71.25e" not in query


def test_export_command_writes_query(register_model, run_command):
    register_model.save("model.nc")
    run_command(
        "export model.nc --times 90 --sql sqlserver --table hr.now --elapsed days -o score.sql"
    )
    expected = register_model.to_sql([90], "hr.now", "tsql", "days")
    assert Path("score.sql").read_text("utf-8") == f"{expected}\n"
    output = run_command(
        "export model.nc --times 90 --sql postgres --elapsed 14 --ahead --id person"
    ).out
    options = {"elapsed": timedelta(weeks=2), "ahead": True}
    assert output == f"{register_model.to_sql([90], dialect='postgres', id='person', **options)}\n"
    assert "Give --sql too" in run_command("export model.nc --elapsed days", status=1).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dialect": "excel"}, "must be one of 'duckdb'"),
        ({"ahead": True}, "Pass `elapsed`"),
        ({"elapsed": -1}, "must not be negative"),
        ({"elapsed": [1, 2]}, "one number"),
        ({"table": ""}, "need names"),
        ({"id": "Survival_90"}, "two columns would be called"),
        ({"id": "x" * 64, "dialect": "postgres"}, "too long a name"),
        ({"time_zone": "Mars"}, "`time_zone` must be a name"),
        ({"table": "CNB_codes"}, "write the schema before it"),
        ({"times": np.linspace(1, 300, 1_700), "dialect": "postgres"}, "postgres allows 1,664"),
        ({"times": [1e6]}, "past the longest follow-up"),
    ],
)
def test_to_sql_raises_on_invalid_arguments(register_model, arguments, message):
    with pytest.raises(InputError, match=message):
        register_model.to_sql(**{"times": [90]} | arguments)
