import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import psycopg
import pytest

from bayes_cnb import CensoredNaiveBayes

SQL_TYPES = {"f": "DOUBLE PRECISION", "i": "BIGINT", "b": "BOOLEAN", "M": "TIMESTAMP"}


@pytest.fixture(scope="session")
def competing_risks_data():
    """Return (X, duration, exit) with an interaction, rare labels and missing values."""
    rng, row_count = np.random.default_rng(5), 6_000
    X = pd.DataFrame(
        {
            "age": rng.integers(18, 65, row_count).astype(float),
            "wage": rng.normal(size=row_count).round(3),
            "town": rng.choice(["Örebro", "St. John's", "Upper Town", "=1+1"], row_count),
            "insured": rng.random(row_count) < 0.5,
        }
    )
    log_scale = 0.05 * (X["age"] - 40) + X["wage"] + 2 * (X["insured"] ^ (X["town"] == "Örebro"))
    job_time, course_time = rng.exponential([30 * np.exp(log_scale), 150 * np.exp(-X["wage"])])
    censoring_time = rng.uniform(1, 400, row_count)
    duration = np.ceil(np.minimum.reduce([job_time, course_time, censoring_time]))
    is_exit = [np.ceil(job_time) == duration, np.ceil(course_time) == duration]
    exit = np.select(is_exit, ["job", "course"], "")
    X.loc[:11, "town"] = [f"hamlet {i // 2}" for i in range(12)]
    X.loc[20:99, ["town", "wage"]] = np.nan
    X.loc[100, "age"] = 71.25
    return X, duration, pd.Series(exit).replace("", None)


@pytest.fixture(scope="session", params=["one exit", "two exits"])
def full_model(request, competing_risks_data):
    """Return a model with every type of feature, and a long tail after its last edge."""
    X, duration, exit = competing_risks_data
    outcome = {"event": exit.notna()} if request.param == "one exit" else {"exit": exit}
    model = CensoredNaiveBayes([3, 8, 15, 30, 60, 100, 150]).fit(X, duration=duration, **outcome)
    design = model.fitted.design
    assert design.interactions and design.risk_scores and design.features[2].rare
    return model


@pytest.fixture(scope="session")
def edge_case_rows(competing_risks_data):
    """Return rows with missing, unseen, rare and out-of-range values."""
    rows = competing_risks_data[0].iloc[:200].copy()
    rows.loc[110:115, "age"] = [np.nan, 999, -9, 66, 17.5, 0]
    rows.loc[114:118, "town"] = "abroad"
    rows.loc[118:120, "wage"] = [1e6, -1e6, 0]
    return rows


@pytest.fixture(scope="session")
def postgres_socket_directory():
    """Yield the directory of a temporary server's Unix socket. It listens on no TCP port."""
    candidates = [shutil.which("pg_ctl"), *Path("/usr/lib/postgresql").glob("*/bin/pg_ctl")]
    if not (pg_ctl := next(filter(None, candidates), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed")
    user = "nobody" if os.geteuid() == 0 else None  # the server does not run as root
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)

        def run_pg_ctl(*arguments):
            command = [pg_ctl, "--silent", "-D", f"{directory}/data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=directory)

        run_pg_ctl("init", "-o", "--username=tester --auth=trust -E UTF8 --locale=C --no-sync")
        settings = "-c listen_addresses= -c fsync=off -c jit=off"
        run_pg_ctl("start", "-l", "log", "-o", f"-k {directory} {settings}")
        yield directory
        run_pg_ctl("stop", "-m", "immediate")


def quote_name(name):
    return '"' + name.replace('"', '""') + '"'


def format_literal(value):
    if pd.isna(value):
        return "NULL"
    if isinstance(value, bool):
        return str(value)
    return "'" + str(value).replace("'", "''") + "'"


class Database:
    def __init__(self, dialect, connection):
        self.dialect, self.connection = dialect, connection

    def load_table(self, frame, table="people", types=None):
        """Create `table` from `frame`. `types` overrides the SQL type that a dtype implies."""
        default_types = {name: SQL_TYPES.get(frame[name].dtype.kind, "TEXT") for name in frame}
        types = default_types | (types or {})
        columns = ", ".join(f"{quote_name(name)} {sql_type}" for name, sql_type in types.items())
        rows = [", ".join(map(format_literal, row)) for row in frame.astype(object).to_numpy()]
        self.connection.execute(f"DROP TABLE IF EXISTS {quote_name(table)}")
        self.connection.execute(f"CREATE TEMPORARY TABLE {quote_name(table)} ({columns})")
        self.connection.execute(f"INSERT INTO {quote_name(table)} VALUES ({'), ('.join(rows)})")

    def run_query(self, query):
        cursor = self.connection.execute(query)
        return pd.DataFrame(cursor.fetchall(), columns=[column[0] for column in cursor.description])


@pytest.fixture(params=["sqlite", "duckdb", "postgres"])
def database(request):
    if request.param == "postgres":
        host = request.getfixturevalue("postgres_socket_directory")
        connection = psycopg.connect(host=host, user="tester", dbname="postgres", autocommit=True)
    else:
        connection = {"sqlite": sqlite3, "duckdb": duckdb}[request.param].connect(":memory:")
    with closing(connection):
        yield Database(request.param, connection)
