"""Write batches of rows as CSV, Excel or Parquet, within the limits of each format."""

import csv
import io
import math
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from bayes_cnb._runtime.errors import InputError, check_limit, format_list
from bayes_cnb._runtime.output import replace_atomically
from bayes_cnb._runtime.threads import map_in_threads, split_rows
from bayes_cnb.io.columns import format_label
from bayes_cnb.io.typed_files import PARQUET_SUFFIXES

_DELIMITERS_BY_SUFFIX = {"": ",", ".csv": ",", ".txt": ",", ".tsv": "\t"}
_FORMULA_PATTERN = r"^\s*[-+=@]"
_NUMBER_PATTERN = r"^\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*$"
_MIN_EXPONENT_NOTATION = 1e9  # Arrow may write a larger float with an exponent

# Excel's limits.
_MAX_SHEET_ROWS = 1_048_575  # below the header
_MAX_SHEET_COLUMNS = 16_384
_MAX_CELL_CHARACTERS = 32_767
_MAX_CELL_DIGITS = 15


def write_table(
    batches: pd.DataFrame | Iterable[pd.DataFrame], path: str | Path | None = None
) -> None:
    """Write one or more DataFrames as one table, without their index.

    Parameters
    ----------
    batches : DataFrame or iterable of DataFrame
        The rows. Every batch must have the same columns.
    path : str or Path, optional
        A `.csv`, `.tsv`, `.xlsx` or `.parquet` file, which is replaced atomically. By default,
        CSV is written to standard output.

    Returns
    -------
    None

    Examples
    --------
    >>> from pathlib import Path
    >>> from tempfile import TemporaryDirectory
    >>> import pandas as pd
    >>> from bayes_cnb import write_table
    >>> with TemporaryDirectory() as directory:
    ...     write_table(pd.DataFrame({"weeks": [3, 8]}), Path(directory, "spells.csv"))
    ...     pd.read_csv(Path(directory, "spells.csv"))["weeks"].tolist()
    [3, 8]
    """
    suffix = Path(path or "").suffix.lower()
    if suffix not in (*_DELIMITERS_BY_SUFFIX, ".xlsx", *PARQUET_SUFFIXES):
        raise InputError(f"cannot write a {suffix} table. Use .csv, .tsv, .xlsx or .parquet.")
    is_parquet = suffix in PARQUET_SUFFIXES
    tables = _convert_batches(
        [batches] if isinstance(batches, pd.DataFrame) else batches, is_parquet
    )
    if path is None:
        sys.stdout.flush()
        _write_delimited(tables, sys.stdout.buffer, ",")
        sys.stdout.buffer.flush()
        return
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if is_parquet:
            _write_parquet(tables, file)
        elif suffix == ".xlsx":
            _write_workbook(tables, file)
        else:
            _write_delimited(tables, file, _DELIMITERS_BY_SUFFIX[suffix])


def _convert_batches(batches: Iterable[pd.DataFrame], is_parquet: bool) -> Iterator[pa.Table]:
    """Yield each batch as an Arrow table. Raise if there is none, or if their columns differ."""
    expected_names = None
    for batch in batches:
        if not isinstance(batch, pd.DataFrame):
            raise InputError(f"`batches` must be pandas DataFrames: found {type(batch).__name__}.")
        names = [str(name) for name in batch]
        expected_names = names if expected_names is None else expected_names
        if names != expected_names:
            raise InputError(
                f"`batches` must all have the columns {format_list(expected_names)}, in that "
                f"order: found {format_list(names)}."
            )
        yield pa.table([_convert_column(column, is_parquet) for _, column in batch.items()], names)
    if expected_names is None:
        raise InputError("`batches` must hold at least one DataFrame: found none.")


def _convert_column(column: pd.Series, is_parquet: bool) -> pa.Array:
    """Return the column in a type that the output format supports, or else as strings."""
    try:
        array = pa.array(column, from_pandas=True)
        if pa.types.is_dictionary(array.type):
            array = array.cast(array.type.value_type)
    except pa.ArrowException, OverflowError:  # mixed types, or integers of more than 64 bits
        return _format_column(column)
    if pa.types.is_timestamp(array.type):
        local_times = pc.local_timestamp(array)
        are_dates = pc.all(pc.equal(local_times, pc.floor_temporal(local_times)), min_count=0)
        return local_times.cast(pa.date32()) if are_dates.as_py() else array
    if array.type in (pa.null(), pa.string(), pa.large_string(), pa.string_view()):
        return array.cast(pa.string())
    is_scalar = pa.types.is_primitive(array.type) or pa.types.is_decimal(array.type)
    if is_parquet or (is_scalar and not pa.types.is_duration(array.type)):
        return array
    return _format_column(column)


def _format_column(column: pd.Series) -> pa.Array:
    """Return the values as strings, with nulls for those that are missing."""
    texts = column.astype(object).map(_format_value, na_action="ignore")
    return pa.array(texts, pa.string(), from_pandas=True)


def _format_value(value: object) -> str:
    """Return the label of `value`. Bytes are decoded as UTF-8, or else written in hexadecimal."""
    if not isinstance(value, bytes):
        return format_label(value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex()


def _write_parquet(tables: Iterator[pa.Table], file: BinaryIO) -> None:
    first_table = next(tables)
    with pyarrow.parquet.ParquetWriter(file, first_table.schema) as writer:
        for table in chain([first_table], tables):
            for field, column in zip(first_table.schema, table.columns, strict=True):
                if pa.types.is_date(field.type) and pa.types.is_timestamp(column.type):
                    raise InputError(
                        f"column {field.name!r} has times of day only after the first of the "
                        "`batches`. Concatenate them, or write CSV."
                    )
            writer.write_table(table.cast(first_table.schema))


def _write_delimited(tables: Iterator[pa.Table], file: BinaryIO, delimiter: str) -> None:
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter)

    def serialize_rows(table: pa.Table) -> pa.Buffer:
        columns = [_prepare_csv_column(column) for column in table.columns]
        buffer = pa.BufferOutputStream()
        pyarrow.csv.write_csv(pa.table(columns, table.column_names), buffer, options)
        return buffer.getvalue()

    first_table = next(tables)
    names = _prepare_csv_column(pa.array(first_table.column_names)).to_pylist()
    header = io.StringIO()
    csv.writer(header, delimiter=delimiter, lineterminator="\n").writerow(names)
    file.write(header.getvalue().encode())
    for table in chain([first_table], tables):
        chunks = [table[rows] for rows in split_rows(len(table))]
        file.writelines(map_in_threads(serialize_rows, chunks))


def _prepare_csv_column(column: pa.Array) -> pa.Array:
    """Return large integral floats as integers, and formula-like text escaped by an apostrophe."""
    if (
        pa.types.is_floating(column.type)
        and (pc.max(column).as_py() or 0) >= _MIN_EXPONENT_NOTATION
    ):
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.int64())
    if column.type != pa.string():
        return column
    has_formula_prefix = pc.match_substring_regex(column, _FORMULA_PATTERN)
    if not pc.any(has_formula_prefix).as_py():
        return column
    is_formula = pc.and_not(has_formula_prefix, pc.match_substring_regex(column, _NUMBER_PATTERN))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)


def _write_workbook(tables: Iterator[pa.Table], file: BinaryIO) -> None:
    import xlsxwriter

    # The archive is built in memory, because XlsxWriter leaves it open if the disk is full.
    archive = io.BytesIO()
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        options = {
            "constant_memory": True,
            "tmpdir": directory,
            "default_date_format": "yyyy-mm-dd",
        }
        workbook = xlsxwriter.Workbook(archive, options)
        sheet = workbook.add_worksheet()
        # By default, XlsxWriter converts strings to formulas and hyperlinks.
        sheet.add_write_handler(str, lambda sheet, *cell: sheet.write_string(*cell))
        try:
            for row_index, row in enumerate(_generate_sheet_rows(tables)):
                sheet.write_row(row_index, 0, row)
            workbook.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            os_error = error.args[0]
            # Finalise the open ZipFile now: the garbage collector might close `archive` first.
            traceback.clear_frames(os_error.__traceback__)
            raise os_error from None
        finally:
            with suppress(OSError):
                sheet.row_data_fh.close()
    file.write(archive.getbuffer())


def _generate_sheet_rows(tables: Iterator[pa.Table]) -> Iterator[list[object]]:
    """Yield the header and each row, or raise if the table exceeds one of Excel's limits."""
    remedy = "Write CSV or Parquet."
    first_table = next(tables)
    names = first_table.column_names
    check_limit(len(names), _MAX_SHEET_COLUMNS, "columns in a sheet", remedy)
    yield names
    row_count = 0
    for table in chain([first_table], tables):
        check_limit(row_count + len(table), _MAX_SHEET_ROWS, "rows in a sheet", remedy)
        for row in zip(*(column.to_pylist() for column in table.columns), strict=True):
            row_count += 1
            for name, cell in zip(names, row, strict=True):
                if isinstance(cell, str) and len(cell) > _MAX_CELL_CHARACTERS:
                    raise InputError(
                        f"a workbook's cell holds at most {_MAX_CELL_CHARACTERS:,} characters: "
                        f"column {name!r} has {len(cell):,} in row {row_count + 1}. {remedy}"
                    )
            yield [_prepare_sheet_cell(cell) for cell in row]


def _prepare_sheet_cell(cell: object) -> object:
    """Return `cell`, or its string if Excel would round it or cannot represent it."""
    if isinstance(cell, float):
        return cell if math.isfinite(cell) else str(cell)
    if isinstance(cell, int | Decimal):
        return cell if abs(cell) < 10**_MAX_CELL_DIGITS else str(cell)
    if isinstance(cell, date):
        return cell if cell.year > 1900 and not isinstance(cell, datetime) else str(cell)
    return cell if cell is None else str(cell)
