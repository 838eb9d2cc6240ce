"""SQL equals Python, or is NULL where Python refuses the row, for any table and session."""

import sqlite3

import numpy as np
import pandas as pd
import psycopg
import pytest
import sqlglot

from bayes_cnb import CensoredNaiveBayes, Dates, InputError, simulate_register

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cnb.InputWarning")

ZONE = "Europe/Stockholm"
TOWNS = ["Øst", "côte", "cote", "İstanbul", "Istanbul", "Straße", "Нижний Новгород", "ΟΔΟΣ", "50"]
COLLATIONS = {
    "duckdb": ["NOCASE", "NOACCENT", "NOCASE.NOACCENT", "tr"],
    "sqlite": ["NOCASE", "RTRIM"],
    "postgres": ['"tr-x-icu"', '"sv-x-icu"', '"C"', "pg_temp.insensitive"],
}
SESSION_SETTINGS = {
    "duckdb": ["SET default_collation = 'nocase.noaccent'", "SET TimeZone = 'Asia/Kolkata'"],
    "sqlite": ["PRAGMA case_sensitive_like = ON"],
    "postgres": ["SET TimeZone = 'America/St_Johns'", "SET DateStyle = 'SQL, DMY'"],
}
TEXT_VALUES = {
    "town": [
        *(case(town) for town in TOWNS for case in (str, str.upper, str.lower, str.swapcase)),
        *(
            "Ost",
            "côté",
            "co\u0302te",
            "ıstanbul",
            " нижний\xa0 новгород\t",
            "nan",
            "N.N.",
            "",
            None,
        ),
        *("050", "50.0", "+50", "5e1", "50.", "2005-02-30"),
    ],
    "wage": [
        *(
            "5e1",
            "+50",
            "50.",
            ".5e2",
            " 12 ",
            "-0",
            "7E-1",
            "NA",
            "?",
            "",
            None,
            "1e-400",
            "1e308",
        ),
        *(
            "1e999",
            "9" * 400,
            "inf",
            "lots",
            "5e",
            "-+5",
            "0x10",
            "1_0",
            "2005-02-30",
            "0000-00-00",
        ),
    ],
    "born": [
        *("1980-02-29", "1999-12-31 23:30:00", "1975/06/01", "19750601", "1988", "", "NULL", None),
        *("0000-00-00", "1900-01-01", "1981-02-29", "1980-13-01", "2030-01-01", "1801-05-05", "x"),
    ],
    "start": [
        *("2023-02-28", "2024-02-29", "2023-12-31T23:59:00", "2023-07-01 0:30", "20230401"),
        *("2023-06-30T22:00:00Z", "2023-06-30 21:59:59.5+00:00", "2023-12-31 18:00:00-0500"),
        *(
            "2023-02-29",
            "2023-04-31",
            "2023-06-30 25:61",
            "2023-06-30 soon",
            "0000-00-00",
            "",
            None,
        ),
    ],
    "elapsed": ["5e1", "+50", "0", "12.5", " 7 ", "1e-400", "", None, "-1", "inf", "soon"],
}


@pytest.fixture(scope="module")
def spells():
    """Return spells whose hazard depends on every feature, and that start at a local midnight."""
    table = simulate_register(1_500, seed=2)[["start"]]
    rng, row_count = np.random.default_rng(0), len(table)
    start = pd.to_datetime(table["start"]).dt.tz_localize(ZONE)
    table = pd.DataFrame({"start": start, "town": rng.choice([*TOWNS, None], row_count)})
    table["wage"] = rng.choice([0, 0.7, 12, 50, np.nan], row_count)
    ages = pd.to_timedelta(rng.integers(20 * 365, 50 * 365, row_count), "D")
    table["born"] = (start.dt.tz_localize(None) - ages).mask(rng.random(row_count) < 0.1)
    end = start + pd.to_timedelta(rng.geometric(1 / 100, row_count), "D")
    return table.assign(end=end.where(end < pd.Timestamp("2024-12-31", tz=ZONE)))


@pytest.fixture(scope="module")
def dated_model(spells):
    missing = ["0000-00-00", "1900-01-01", "N.N."]
    rules = Dates("start", "end", "2024-12-31", birth="born", derive=["season"], missing=missing)
    return CensoredNaiveBayes([30, 90], prior="dirichlet").fit(spells, rules)


def predict_each_row(model, table):
    """Return the survival of each row on its own, or NaN where Python refuses it."""

    def predict_row(row):
        elapsed = "elapsed" if "elapsed" in row else None
        try:
            return model.predict_survival(row, [90], elapsed=elapsed).iloc[0, 0]
        except InputError:
            return np.nan

    return np.array([predict_row(table.iloc[[index]]) for index in range(len(table))])


def score_table(database, model, **options):
    result = database.run_query(model.to_sql([90], dialect=database.dialect, **options))
    return result["survival_90"].astype(float)


@pytest.fixture(scope="module")
def random_rows(dated_model):
    """Return rows in which every text occurs once among valid values, and then at random."""
    rng = np.random.default_rng(0)

    def draw_row(max_index=None):
        return {name: rng.choice(texts[:max_index]) for name, texts in TEXT_VALUES.items()}

    rows = [draw_row(5) | {name: text} for name, texts in TEXT_VALUES.items() for text in texts]
    table = pd.DataFrame([*rows, *(draw_row() for _ in range(40))], dtype="str")
    return table, predict_each_row(dated_model, table)


@pytest.mark.parametrize("seed", range(3))
def test_sql_equals_python_for_any_collation_session_and_value(
    database, dated_model, random_rows, seed
):
    (table, expected), rng = random_rows, np.random.default_rng(seed)
    if database.dialect == "postgres":
        options = "provider = icu, locale = 'und-u-ks-level1', deterministic = false"
        database.connection.execute(f"CREATE COLLATION pg_temp.insensitive ({options})")
    collations = np.roll(COLLATIONS[database.dialect], seed)
    types = {
        name: f"TEXT COLLATE {collations[i % len(collations)]}" for i, name in enumerate(table)
    }
    rows = rng.permutation(len(table))
    database.load_table(table.iloc[rows], types=types)
    for setting in SESSION_SETTINGS[database.dialect][:seed]:
        database.connection.execute(setting)
    actual = score_table(database, dated_model, elapsed="elapsed")
    is_wrong = ~np.isclose(actual, expected[rows], rtol=0, atol=1e-9, equal_nan=True)
    assert table.iloc[rows].assign(actual=actual.to_numpy())[is_wrong].to_numpy().tolist() == []
    assert 0.2 < actual.isna().mean() < 0.6


@pytest.mark.parametrize("session_zone", ["UTC", "America/Los_Angeles"])
def test_zoned_start_has_its_local_season_in_any_session(
    database, dated_model, spells, session_zone
):
    starts = pd.date_range("2023-01-01", periods=12, freq="MS", tz=ZONE)
    table = spells[:12].drop(columns="end").assign(start=starts)
    expected = dated_model.predict_survival(table, [90])[90]
    if database.dialect != "sqlite":
        database.connection.execute(f"SET TimeZone = '{session_zone}'")
    database.load_table(
        table.assign(start=starts.tz_convert(session_zone)), types={"start": "TIMESTAMPTZ"}
    )
    np.testing.assert_allclose(score_table(database, dated_model), expected, atol=1e-9)


@pytest.mark.parametrize("database", ["duckdb", "postgres"], indirect=True)
def test_instant_is_null_until_a_model_without_a_zone_is_given_one(database):
    days = pd.date_range("2023-03-20", periods=10).repeat(30)
    duration = np.random.default_rng(0).exponential(days.day * 5.0)
    model = CensoredNaiveBayes([90], prior="dirichlet", include=["hired"])
    model.fit(pd.DataFrame({"hired": days}), duration=duration)
    table = pd.DataFrame({"hired": days.unique().tz_localize(ZONE)})
    database.load_table(table, types={"hired": "TIMESTAMPTZ"})
    assert score_table(database, model).isna().all()
    expected = model.predict_survival(table, [90])[90]
    np.testing.assert_allclose(score_table(database, model, time_zone=ZONE), expected, atol=1e-9)


@pytest.mark.parametrize("id", [None, "town"])
@pytest.mark.parametrize(
    "absent_columns", [[], ["age_at_start"], ["start_month", "born"], ["start", "born"]]
)
def test_table_column_takes_precedence_over_deriving_it(
    database, dated_model, spells, absent_columns, id
):
    table = spells[:4].assign(age_at_start=[21, 48, np.nan, 30], start_month=["Feb", "dec"] * 2)
    table = table.drop(columns=["end", *absent_columns])
    database.load_table(table, types={"start": "TIMESTAMPTZ"} if "start" in table else None)
    expected = dated_model.predict_survival(table, [90])[90]
    np.testing.assert_allclose(score_table(database, dated_model, id=id), expected, atol=1e-9)


@pytest.mark.parametrize("stale_name", ["bayes_cnb_row", "survival_90"])
def test_stale_result_column_is_replaced_or_rejected(database, dated_model, spells, stale_name):
    table = spells[:4].drop(columns="end").assign(**{stale_name: 2}, row_id=1, t=0)
    database.load_table(table, types={"start": "TIMESTAMPTZ"})
    expected = dated_model.predict_survival(table, [90])[90]
    np.testing.assert_allclose(score_table(database, dated_model, id="row_id"), expected, atol=1e-9)
    if database.dialect == "duckdb":
        result = database.run_query(dated_model.to_sql([90]))
        assert [*result] == [*table.drop(columns=stale_name), "bayes_cnb_row", "survival_90"]
        np.testing.assert_allclose(result["survival_90"], expected, atol=1e-9)
    else:
        with pytest.raises((sqlite3.Error, psycopg.Error), match=f"(?=.*ambiguous).*{stale_name}"):
            score_table(database, dated_model)


@pytest.mark.parametrize("database", ["duckdb", "postgres"], indirect=True)
def test_nan_is_missing_and_infinity_is_null_in_a_double_column(database, dated_model, spells):
    table = spells[:3].drop(columns="end").assign(town="NaN", wage=["NaN", "1.7e308", "Infinity"])
    types = {"town": "FLOAT8", "wage": "FLOAT8", "start": "TIMESTAMPTZ"}
    database.load_table(table, types=types)
    expected = predict_each_row(dated_model, table.astype({"town": float, "wage": float}))
    np.testing.assert_allclose(score_table(database, dated_model), expected, atol=1e-9)
    assert np.isnan(expected).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("dialect", "expected_text"),
    [("tsql", "WHEN text_key LIKE '%[0-9]%'"), ("oracle", "\n) s\n")],
)
def test_tsql_rejects_empty_numbers_and_oracle_aliases_without_as(
    dated_model, dialect, expected_text
):
    query = dated_model.to_sql([90], dialect=dialect, elapsed="elapsed")
    assert sqlglot.parse_one(query, dialect).named_selects == ["*", "survival_90"]
    assert expected_text in query
