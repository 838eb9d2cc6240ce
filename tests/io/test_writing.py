import csv
import subprocess
import sys
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from python_calamine import CalamineWorkbook

from bayes_cnb import InputError, read_table
from bayes_cnb.io.writing import write_table

TEXTS = ["00123", "{=1+1}", "<b>", 'a "b", c', "NA", "http://example.invalid", "-5", "+4.5e3"]
FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1"]


def read_cells(path):
    if path.suffix == ".xlsx":
        with CalamineWorkbook.from_path(path) as workbook:
            return workbook.get_sheet_by_index(0, load_merged_cells=False).to_python()
    if path.suffix == ".parquet":
        frame = pd.read_parquet(path)
        return [list(frame), *map(list, frame.itertuples(index=False))]
    with path.open(newline="") as file:
        return list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


@pytest.mark.parametrize("dtype", [object, "string", "category"])
@pytest.mark.parametrize(
    ("suffix", "prefix"), [("csv", "'"), ("tsv", "'"), ("xlsx", ""), ("parquet", "")]
)
def test_formula_like_text_is_written_as_text(tmp_path, suffix, prefix, dtype):
    batch = pd.DataFrame({"=name": pd.Series(TEXTS + FORMULAS, dtype=dtype), "value": -0.1})
    write_table([batch, batch], path := tmp_path / f"out.{suffix}")
    header, *rows = read_cells(path)
    assert header == [f"{prefix}=name", "value"]
    assert [text for text, _ in rows] == 2 * [*TEXTS, *(prefix + text for text in FORMULAS)]
    assert {float(value) for _, value in rows} == {-0.1}


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
@pytest.mark.parametrize("declared_types", [{}, {"text": ["pnr"]}])
def test_identifiers_keep_every_digit(tmp_path, suffix, declared_types):
    pyreadstat.write_sav(pd.DataFrame({"pnr": [199001010010.0]}), source := tmp_path / "in.sav")
    frame = read_table(source, **declared_types).assign(long=123456789012345678)
    write_table([frame], path := tmp_path / f"out.{suffix}")
    assert [*map(int, read_cells(path)[1])] == [199001010010, 123456789012345678]


def test_workbook_writes_infinity_as_text_and_raises_on_long_cell(tmp_path):
    write_table([pd.DataFrame({"a": [np.inf, np.nan, 1.5]})], path := tmp_path / "out.xlsx")
    assert read_cells(path) == [["a"], ["inf"], [""], [1.5]]
    with pytest.raises(InputError, match=r"32,767 characters: column 'id' has 40,000 in row 3"):
        write_table([pd.DataFrame({"id": ["a", "b" * 40_000]})], path)


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files through POSIX")
def test_full_disk_raises_oserror_and_keeps_previous_files(tmp_path):
    names = [
        f"{row_count}.{suffix}"
        for row_count in (180, 9_000)
        for suffix in ("csv", "xlsx", "parquet")
    ]
    for name in names:
        (tmp_path / name).write_text("old")
    script = """if True:
        import gc, resource, sys, numpy, pandas, xlsxwriter
        from bayes_cnb.io.writing import write_table
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000, 1_000))
        for name in sys.argv[1:]:
            try:
                write_table([pandas.DataFrame(numpy.random.rand(int(name.split(".")[0]), 1))], name)
            except OSError as error:
                print(error)
            gc.collect()
    """
    process = subprocess.run(
        [sys.executable, "-c", script, *names], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.stderr == ""
    assert [line.split(":")[0] for line in process.stdout.splitlines()] == [
        f"cannot write {name}" for name in names
    ]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(
        names, "old"
    )


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_single_dataframe_is_written(tmp_path, suffix):
    write_table(pd.DataFrame({"weeks": [3, 8]}), path := tmp_path / f"out.{suffix}")
    assert read_table(path)["weeks"].tolist() == [3, 8]


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pd.PeriodIndex(["2024-03", None], freq="M"), "2024-03"),
        (pd.IntervalIndex.from_tuples([(0, 5), None]), "(0.0, 5.0]"),
        (pd.cut([1, np.nan], [0, 5]), "(0, 5]"),
        (pd.to_timedelta(["36h", None]), "1 days 12:00:00"),
        ([UUID(int=1), None], str(UUID(int=1))),
        ([b"007", None], "007"),
        ([b"\xff\x00", None], "ff00"),
        ([["a", "b"], None], "['a', 'b']"),
    ],
)
def test_dtype_without_spreadsheet_equivalent_is_written_as_text(
    tmp_path, suffix, values, expected
):
    frame = pd.DataFrame({"value": values, "row": ["a", "b"]})
    write_table(frame, path := tmp_path / f"out.{suffix}")
    assert read_cells(path) == [["value", "row"], [expected, "a"], ["", "b"]]


def test_parquet_keeps_periods_intervals_and_timedeltas(tmp_path):
    frame = pd.DataFrame(
        {
            "period": pd.PeriodIndex(["2024-03"], freq="M"),
            "interval": pd.IntervalIndex.from_tuples([(0, 5)]),
            "timedelta": pd.to_timedelta(["36h"]),
        }
    )
    write_table(frame, path := tmp_path / "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(path), frame)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
@pytest.mark.parametrize("declared_types", [{}, {"text": ["id"]}])
def test_parquet_uuid_is_written_in_canonical_form(tmp_path, suffix, declared_types):
    uuid = UUID(int=2**127 + 1)
    pq.write_table(pa.table({"id": pa.array([uuid.bytes], pa.uuid())}), tmp_path / "in.parquet")
    frame = read_table(tmp_path / "in.parquet", **declared_types)
    write_table(frame, path := tmp_path / f"out.{suffix}")
    assert read_cells(path) == [["id"], [str(uuid)]]


def test_workbook_raises_above_column_limit(tmp_path):
    with pytest.raises(InputError, match=r"at most 16,384 columns in a sheet.*found 16,400"):
        write_table(pd.DataFrame(np.zeros((1, 16_400))), tmp_path / "out.xlsx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "at least one DataFrame"),
        ([[1, 2]], "must be pandas DataFrames: found list"),
        ([pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]})], "must all have the columns 'a'"),
    ],
)
def test_invalid_batches_raise(tmp_path, batches, message):
    with pytest.raises(InputError, match=message):
        write_table(batches, tmp_path / "out.csv")
