import os
import signal
from decimal import Decimal

import dask
import dask.array as da
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from dask.distributed import Client, LocalCluster

from bayes_cnb import CensoredNaiveBayes, Durations, InputError, TableFile, simulate_register
from bayes_cnb.io import table
from bayes_cnb.io.frames import to_frame

COLUMNS = {"age": [30, 41], "town": ["Lund", "Umeå"]}


@pytest.fixture(scope="module")
def extract():
    """Return a sorted register with more distinct wages than are counted exactly."""
    rows = simulate_register(40_000, seed=2)
    rows["last_wage"] += np.random.default_rng(0).random(len(rows))
    return rows.sort_values(["region", "last_wage"], ignore_index=True)


def assert_same_fit(actual, expected, extract):
    np.testing.assert_array_equal(actual.edges_, expected.edges_)
    assert actual.fitted.design == expected.fitted.design
    pd.testing.assert_frame_equal(actual.account_, expected.account_)
    np.testing.assert_allclose(
        actual.predict_proba(extract), expected.predict_proba(extract), atol=1e-9
    )


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_sorted_file_in_batches_matches_in_memory_fit(
    extract, rules, tmp_path, monkeypatch, suffix
):
    monkeypatch.setattr(table, "_VALUES_PER_BATCH", 1)
    monkeypatch.setattr("bayes_cnb.io.spreadsheets._BLOCK_BYTES", 100_000)
    path = tmp_path / f"extract.{suffix}"
    getattr(extract, f"to_{suffix}")(path, index=False)
    file = TableFile(path)
    assert len(list(file)) >= 4
    assert_same_fit(
        CensoredNaiveBayes().fit(file, rules), CensoredNaiveBayes().fit(extract, rules), extract
    )


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_dask_matches_in_memory_fit_after_worker_failure(extract, rules, tmp_path):
    def kill_worker_in_second_pass(partition, partition_info=None):
        if partition_info and partition_info["number"] == 3:
            read_count = len(list(tmp_path.glob("read*")))
            (tmp_path / f"read{read_count}").touch()
            if read_count == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        return partition

    in_memory_model = CensoredNaiveBayes().fit(extract, rules)
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        local_directory=tmp_path,
    )
    with cluster, Client(cluster):
        frame = dd.from_pandas(extract, npartitions=6)
        assert_same_fit(CensoredNaiveBayes().fit(frame, rules), in_memory_model, extract)
        failing_frame = frame.map_partitions(kill_worker_in_second_pass, meta=frame._meta)
        assert_same_fit(CensoredNaiveBayes().fit(failing_frame, rules), in_memory_model, extract)
        assert len(list(tmp_path.glob("read*"))) >= 3

        lazy_survival = in_memory_model.predict_survival(frame, [90, 365])
        pd.testing.assert_frame_equal(
            lazy_survival.compute(), in_memory_model.predict_survival(extract, [90, 365])
        )
        np.testing.assert_allclose(
            in_memory_model.predict_proba(frame).compute(), in_memory_model.predict_proba(extract)
        )
        np.testing.assert_allclose(
            in_memory_model.predict(frame).compute(), in_memory_model.predict(extract)
        )
        pd.testing.assert_frame_equal(
            in_memory_model.predict_remaining(frame).compute(),
            in_memory_model.predict_remaining(extract),
        )


@pytest.mark.parametrize(
    "make_table",
    [
        pl.DataFrame,
        pl.LazyFrame,
        pa.table,
        pa.record_batch,
        lambda columns: pa.table(columns).to_reader(),
        lambda columns: duckdb.from_arrow(pa.table(columns)),
        lambda columns: dd.from_pandas(pd.DataFrame(columns), npartitions=2),
    ],
)
def test_to_frame_accepts_eager_and_lazy_tables(make_table):
    assert to_frame(make_table(COLUMNS)).to_dict("list") == COLUMNS


@pytest.mark.parametrize("make_table", [pl.DataFrame, pl.LazyFrame, pa.table, pd.DataFrame])
def test_to_frame_drops_list_and_struct_columns(make_table):
    nested_columns = {"tags": [None, ["a"]], "home": [{"town": "x"}, {"town": "y"}]}
    assert to_frame(make_table(nested_columns | COLUMNS)).to_dict("list") == COLUMNS


def test_to_frame_converts_int128_without_losing_digits():
    columns = {"count": [1, -2], "id": [2**100, 1]}
    frame = to_frame(pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.Int128)))
    assert frame.to_dict("list") == {"count": [1, -2], "id": [str(2**100), "1"]}


@pytest.mark.parametrize(
    "value", ["spells.csv", None, COLUMNS, [1, 2], [[1], [2, 3]], pl.Series([1]), da.ones(3)]
)
def test_to_frame_raises_if_not_a_table(value):
    with pytest.raises(InputError, match="X must be a table"):
        to_frame(value)


def test_lazy_tables_and_dask_array_match_pandas_fit(jobless, outcome):
    frame = jobless[["age", "tenure"]]
    expected = CensoredNaiveBayes([6]).fit(frame, **outcome).predict_proba(frame)
    polars_frame = pl.from_pandas(frame).with_columns(
        pl.col("age").cast(pl.Int128), tags=pl.concat_list("age"), home=pl.struct("tenure")
    )
    for X in (polars_frame.lazy(), duckdb.from_df(frame), da.from_array(frame.to_numpy(), 1_000)):
        actual = CensoredNaiveBayes([6]).fit(X, **outcome).predict_proba(X)
        np.testing.assert_allclose(actual, expected)


def test_dask_decimal_column_matches_pandas_fit(jobless, tmp_path):
    wages = [Decimal(f"{wage:.2f}") for wage in jobless["logwage"]]
    frame = jobless[["spell", "censor1"]].assign(wage=wages)
    frame.to_parquet(path := tmp_path / "spells.parquet")
    rules = Durations("spell", "censor1")
    expected = CensoredNaiveBayes([6]).fit(frame, rules).predict_survival(frame, [6])
    with dask.config.set({"dataframe.convert-string": False}):
        object_frame = dd.from_pandas(frame, npartitions=2)
    for dask_frame in (dd.read_parquet(path), object_frame):
        model = CensoredNaiveBayes([6]).fit(dask_frame, rules)
        np.testing.assert_allclose(model.predict_survival(dask_frame, [6]).compute(), expected)


def test_dask_predictions_are_written_to_parquet_with_string_names(model, X, tmp_path):
    survival = model.predict_survival(dd.from_pandas(X, npartitions=2), [6, 13])
    survival.rename(columns=str).to_parquet(tmp_path / "scores")
    np.testing.assert_allclose(
        pd.read_parquet(tmp_path / "scores"), model.predict_survival(X, [6, 13])
    )
