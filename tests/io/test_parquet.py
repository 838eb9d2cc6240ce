from datetime import datetime
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bayes_cnb import InputWarning, TableFile, read_table


def test_max_date_in_int96_timestamp_does_not_overflow(tmp_path):
    table = pa.table({"end": [datetime(9999, 12, 31), datetime(2024, 1, 2), None]})
    int96_options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(table, path := tmp_path / "file.parquet", **int96_options)
    days = read_table(path, dates=["end"])["end"].to_numpy("M8[D]")
    assert days.astype(str).tolist() == ["9999-12-31", "2024-01-02", "NaT"]


def test_ordered_categories_are_preserved(tmp_path):
    order, values = ["low", "mid", "high"], ["high", "low", "mid"]
    frame = pd.DataFrame({"a": pd.Categorical(values, order, True), "b": [3, 1, 2]})
    frame["b"] = pd.Categorical(frame["b"], ordered=True)
    frame.to_parquet(path := tmp_path / "file.parquet", row_group_size=2)
    pd.testing.assert_frame_equal(read_table(path).reset_index(drop=True), frame)
    pl.DataFrame({"a": pl.Series(values, dtype=pl.Enum(order))}).write_parquet(path)
    assert read_table(path)["a"].cat.categories.tolist() == order


@pytest.mark.parametrize("encoding", ["DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY", "PLAIN"])
def test_database_types_and_encodings_are_read(tmp_path, encoding):
    columns = {"town": ["007", "Lund"], "id": [2**60 + 1, None], "wage": [Decimal("2.10"), None]}
    table = pa.table(columns | {"tags": [["a"], []], "home": [{"town": "x"}, None]})
    options = {"use_dictionary": False, "column_encoding": {"town": encoding}}
    pq.write_table(table, path := tmp_path / "file.parquet", **options)
    with pytest.warns(InputWarning, match="'tags', 'home' holds lists or records"):
        assert read_table(path).iloc[0].tolist() == ["007", 2**60 + 1, 2.1]
    assert read_table(path, exclude=["tags", "home"]).shape == (2, 3)


def test_partitioned_directory_is_one_table(tmp_path):
    frame = pd.DataFrame({"weeks": [1, 2, 3], "job": [*"aba"], "town": ["Lund", "Lund", "Umeå"]})
    frame.assign(year=2024).to_parquet(tmp_path / "spells", partition_cols=["year", "town"])
    (tmp_path / "spells" / "_SUCCESS").touch()
    table = read_table(tmp_path / "spells")
    assert table.to_dict("list") == frame.assign(year=2024).to_dict("list")
    assert read_table(tmp_path / "spells", columns=[]).index.tolist() == [1, 2, 3]
    assert read_table(tmp_path / "spells", columns=["town"])["town"].tolist() == [*frame["town"]]


@pytest.mark.parametrize(
    "value", ["x", 1.5, 7, True, pd.Timestamp("2024-01-31")], ids=lambda value: type(value).__name__
)
def test_column_added_by_later_file_is_read(tmp_path, value):
    pd.DataFrame({"weeks": [1]}).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"weeks": [2], "added": [value]}).to_parquet(tmp_path / "1.parquet")
    for table in (read_table(tmp_path), pd.concat(TableFile(tmp_path)._read_batches(1))):
        assert table["added"].isna().tolist() == [True, False]
        assert table["added"].iloc[1] == value


def test_partition_key_listed_as_text_keeps_leading_zeros(tmp_path):
    frame = pd.DataFrame({"weeks": [1, 2], "reg": ["01", "12"], "month": ["03", "04"]})
    frame.to_parquet(path := tmp_path / "spells", partition_cols=["reg", "month"])
    table = read_table(path, text=["REG"])
    assert table.to_dict("list") == {"weeks": [1, 2], "reg": ["01", "12"], "month": [3, 4]}
