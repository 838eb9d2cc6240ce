"""Read a table file in batches of typed columns, indexed by spreadsheet row number."""

import codecs
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bayes_cnb._runtime.errors import InputError, InputWarning, format_list, warn
from bayes_cnb._runtime.threads import map_in_threads
from bayes_cnb.io.columns import (
    REPEAT_SUFFIX,
    format_label,
    mask_missing_values,
    match_column_name,
    strip_value_labels,
)
from bayes_cnb.io.dates import is_date_column, parse_timedeltas, parse_timestamps
from bayes_cnb.io.numbers import (
    MAX_DISCRETE_VALUES,
    TEXT_DTYPE,
    NumberParser,
    detect_numeric_column,
)
from bayes_cnb.io.spreadsheets import WORKBOOK_SUFFIXES, CsvReader, ExcelReader
from bayes_cnb.io.typed_files import (
    PARQUET_SUFFIXES,
    READSTAT_FORMATS,
    ParquetReader,
    ReadstatReader,
)

_VALUES_PER_BATCH = 4_000_000
_MIN_BATCH_ROWS = 10_000
_MAX_BATCH_ROWS = 2**31 - 1
_CARDINALITY_SAMPLE_ROWS = 1_000  # text is dictionary-encoded if at most half of these differ


@dataclass(frozen=True)
class TableFile:
    """A CSV, TSV, Excel, Parquet, Stata, SAS or SPSS file. Iterate over it for DataFrames.

    Parameters
    ----------
    path : str or Path
        The file, whose suffix gives the format, or a directory of Parquet files.
    columns, exclude : list of str, optional
        The columns to read, by default all; and those to leave out.
    text, amounts, dates : list of str, optional
        Columns of a declared type. The types of the others are inferred from the file.
    missing : list, optional
        Numbers, texts or dates that mean a missing value; ``"age=99"`` applies to one column.
    decimal : {".", ","}, optional
    date_order : {"dmy", "mdy", "ymd", "excel"}, optional
    encoding, sheet : str, optional
        These four are detected by default, and are required if the file is ambiguous.

    Examples
    --------
    >>> from pathlib import Path
    >>> from tempfile import mkdtemp
    >>> from bayes_cnb import TableFile
    >>> _ = (path := Path(mkdtemp(), "spells.csv")).write_text("id,weeks\\n007,12\\n008,30\\n")
    >>> [batch["weeks"].tolist() for batch in TableFile(path)]
    [[12.0, 30.0]]
    """

    path: str | Path
    _: KW_ONLY
    columns: Sequence[str] | None = None
    exclude: Sequence[str] = ()
    text: Sequence[str] = ()
    amounts: Sequence[str] = ()
    dates: Sequence[str] = ()
    missing: Sequence[object] = ()
    decimal: str | None = None
    date_order: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    _warned_names: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"`decimal` must be '.' or ',': found {self.decimal!r}.")
        if self.encoding:
            try:  # every reader recognises the canonical name
                object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
            except LookupError:
                raise InputError(
                    f"`encoding` must name a codec, such as 'cp1252': found {self.encoding!r}."
                ) from None

    @property
    def names(self) -> list[str]:
        """The names of the columns that are read."""
        selected = self._reader.names if self.columns is None else self._match_names(self.columns)
        headers = [name for name in self._reader.names if REPEAT_SUFFIX not in name]
        excluded = {match_column_name(headers, name) for name in self.exclude}
        return [name for name in selected if name.partition(REPEAT_SUFFIX)[0] not in excluded]

    def __iter__(self) -> Iterator[pd.DataFrame]:
        batch_rows = max(_VALUES_PER_BATCH // len(self._reader.names), _MIN_BATCH_ROWS)
        return self._read_batches(batch_rows)

    def read(self) -> pd.DataFrame:
        """Read all rows into one DataFrame.

        Returns
        -------
        DataFrame

        Examples
        --------
        >>> from pathlib import Path
        >>> from tempfile import mkdtemp
        >>> from bayes_cnb import TableFile
        >>> _ = (path := Path(mkdtemp(), "spells.csv")).write_text("id;wage\\n3;10,5\\n8;12,25\\n")
        >>> TableFile(path).read()["wage"].tolist()
        [10.5, 12.25]
        """
        [frame] = self._read_batches(_MAX_BATCH_ROWS)
        return frame

    @cached_property
    def _reader(self) -> CsvReader | ExcelReader | ParquetReader | ReadstatReader:
        path = Path(self.path)
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"there is no file {path}. Check the name and the directory.")
        suffix = path.suffix.lower()
        expected_names = [*(self.columns or ()), *self.text, *self.amounts, *self.dates]
        with _convert_read_errors(path):
            if path.is_dir() or suffix in PARQUET_SUFFIXES:
                return ParquetReader(path, self.text)
            if suffix in WORKBOOK_SUFFIXES:
                return ExcelReader(path, expected_names, self.sheet)
            if suffix in READSTAT_FORMATS:
                return ReadstatReader(path, self.encoding or None, self.text, self.missing)
            return CsvReader(path, expected_names, self.encoding)

    def _match_names(self, names: Sequence[str]) -> list[str]:
        """Return the file's spelling of each of `names`, without duplicates."""
        return list(dict.fromkeys(match_column_name(self._reader.names, name) for name in names))

    def _read_batches(self, batch_rows: int) -> Iterator[pd.DataFrame]:
        names = self.names
        converter = _BatchConverter(self)
        is_empty = True
        with _convert_read_errors(Path(self.path)):
            # With no column selected, the first column provides the index.
            for batch in self._reader.read_batches(names or self._reader.names[:1], batch_rows):
                if len(batch):
                    is_empty = False
                    yield converter.convert_batch(batch if names else batch[[]])
        if is_empty:
            raise InputError(f"{self.path} has no rows below its header. Check the export.")


def read_table(
    path: str | Path,
    *,
    columns: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    text: Sequence[str] = (),
    amounts: Sequence[str] = (),
    dates: Sequence[str] = (),
    missing: Sequence[object] = (),
    decimal: str | None = None,
    date_order: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a whole file into a DataFrame, with the parser that the commands use.

    Parameters
    ----------
    path, columns, exclude, text, amounts, dates, missing, decimal, date_order, encoding, sheet
        As for `TableFile`.

    Returns
    -------
    DataFrame
        Its index is the row number that a spreadsheet shows.

    Examples
    --------
    >>> from pathlib import Path
    >>> from tempfile import mkdtemp
    >>> from bayes_cnb import read_table
    >>> _ = (path := Path(mkdtemp(), "spells.csv")).write_text("id;wage\\n007;1,5\\n008;-9\\n")
    >>> read_table(path, missing=[-9])
        id  wage
    2  007   1.5
    3  008   NaN
    """
    file = TableFile(**locals())
    file._match_names(file.names)  # raises if a name repeats
    return file.read()


class _BatchConverter:
    """Type inference for one pass over a file. What a batch determines holds for later batches."""

    def __init__(self, file: TableFile) -> None:
        self.file = file
        self.is_untyped = isinstance(file._reader, CsvReader | ExcelReader)
        # Files with semicolons come from locales where a point may separate thousands.
        has_semicolons = isinstance(file._reader, CsvReader) and file._reader.delimiter == ";"
        self.default_mark = None if has_semicolons else "."
        names = file.names
        self.date_names = [name for name in file._match_names(file.dates) if name in names]
        self.declared_numeric = [name for name in file._match_names(file.amounts) if name in names]
        self.numeric_names = set(self.declared_numeric)
        self.text_names = set(file._match_names(file.text))
        self.decimal_marks: set[str] = set()
        self.date_order = file.date_order

    def convert_batch(self, batch: pd.DataFrame) -> pd.DataFrame:
        """Return `batch` with typed columns, and with its placeholders masked."""
        batch = mask_missing_values(batch, self.file.missing)
        for name in self.declared_numeric:
            if name not in self.date_names and is_date_column(batch[name]):
                self.date_names.append(name)
        date_columns = [batch[name] for name in self.date_names]
        timestamps, self.date_order = parse_timestamps(date_columns, self.date_order)
        columns: dict[str, object] = dict(zip(self.date_names, timestamps, strict=True))

        other_columns = [batch[name] for name in batch if name not in columns]
        converted_columns = map_in_threads(self._convert_column, other_columns, len(batch))
        for column, values in zip(other_columns, converted_columns, strict=True):
            # Parsers are resolved last, because any column may determine the decimal mark.
            is_parser = isinstance(values, NumberParser)
            columns[column.name] = self._resolve_numbers(values) if is_parser else values
        frame = pd.DataFrame({name: columns[name] for name in batch}, batch.index, copy=False)
        return mask_missing_values(frame, self.file.missing)  # other spellings, now parsed

    def _convert_column(self, column: pd.Series) -> Any:
        """Return the column's typed values or its `NumberParser`, and record its type."""
        name = str(column.name)
        if name in self.text_names:
            return self._convert_labels(column)
        is_numeric = name in self.numeric_names
        if column.dtype.kind not in "OU" or not (is_numeric or self.is_untyped):
            return column
        timedeltas = parse_timedeltas(column)
        if timedeltas is not None and (is_numeric or column.nunique() > MAX_DISCRETE_VALUES):
            self.numeric_names.add(name)
            return timedeltas
        numbers = detect_numeric_column(strip_value_labels(column), is_numeric, self.file.decimal)
        if numbers is None:
            self.text_names.add(name)
            return self._convert_labels(column)
        if not column.array.isna().all():
            self.numeric_names.add(name)
        self.decimal_marks.update(numbers.decimal_marks)
        return numbers.values

    def _resolve_numbers(self, parser: NumberParser) -> np.ndarray:
        """Return the parser's numbers, and warn once for each column that has missing tokens."""
        name = str(parser.column.name)
        is_declared = name in self.declared_numeric
        remedy = "" if is_declared else " If it holds labels, list it in `categorical`."
        decimal_marks = set(self.file.decimal or parser.decimal_marks or self.decimal_marks)
        values = parser.to_numbers(decimal_marks, self.default_mark, remedy)
        if parser.missing_tokens and name not in self.file._warned_names:
            self.file._warned_names.add(name)
            tokens = format_list(parser.missing_tokens)
            warn(f"column {name!r} holds numbers, so {tokens} is read as missing.", InputWarning)
        return values

    def _convert_labels(self, column: pd.Series) -> Any:
        """Return labels or identifiers in a dtype that every output format writes unchanged."""
        if column.dtype.kind == "f" and not (column % 1 > 0).any() and column.abs().max() < 2**63:
            return pd.arrays.ArrowExtensionArray(pa.array(column).cast(pa.int64(), safe=False))
        if column.dtype == object and self.is_untyped:
            column = column.map(format_label, na_action="ignore").astype(TEXT_DTYPE)
        if column.dtype == TEXT_DTYPE:
            texts = pa.array(column)
            if len(texts[:_CARDINALITY_SAMPLE_ROWS].unique()) <= _CARDINALITY_SAMPLE_ROWS / 2:
                return texts.dictionary_encode().to_pandas().array
        return column


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    """Re-raise a reader library's exception as `InputError`."""
    try:
        yield
    except InputError, Warning, MemoryError:
        raise
    except ImportError:
        raise InputError(f"{path} needs the 'stats' extra. Install bayes-cnb[stats].") from None
    except Exception as error:  # each library has its own exceptions for a corrupt file
        kind = "a directory of Parquet files" if path.is_dir() else f"a {path.suffix} file"
        raise InputError(f"{path} cannot be read as {kind} ({error}). Export it again.") from error
