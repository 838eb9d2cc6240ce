"""Read delimited text files and workbooks, in which the header row must first be located."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from itertools import batched, groupby, islice
from pathlib import Path
from statistics import mode
from types import SimpleNamespace

import chardet
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv as arrow_csv
from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from bayes_cnb._runtime.errors import InputError, InputWarning, format_list, warn
from bayes_cnb.io.columns import format_label, mark_repeated_names, normalize_label
from bayes_cnb.io.dates import EXCEL_EPOCH
from bayes_cnb.io.numbers import TEXT_DTYPE

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_CELL_TYPES_BY_DTYPE = {"float": (int, float), "M8[s]": (date, datetime), "m8[ms]": (timedelta,)}
_HEADER_SEARCH_ROWS = 200
_TOTAL_LABELS = {"total", "totals", "sum", "grand total"}

_HEAD_BYTES = 1 << 20  # read to detect the encoding, the delimiter and the header
_BLOCK_BYTES = 1 << 22
_TYPICAL_CELL_BYTES = 6  # converts a batch size in rows to a number of blocks
_REQUOTED_ROWS_PER_READ = 999
_DELIMITER_SAMPLE_LINES = 50
_DELIMITERS = "\t;|,"
_QUOTED_VALUE = re.compile(r'"[^"]*"')
_END_OF_FILE = "\x1a"  # appended by DOS programs
# Windows-1252's ø, æ and è, among consonants where Central European ř, ć and č are not found.
_CONSONANT = b"[b-df-hj-np-tv-z]"
_WESTERN_LETTER = re.compile(
    rb"(?:^|(?<=%b))[\xf8\xd8](?![aeiou\x80-\xff])|(?<=%b)(?:\xe6(?=%b)|\xe8(?=%b{1,2}e))"
    % (4 * (_CONSONANT,)),
    re.IGNORECASE,
)
_WORD = re.compile(rb"[A-Za-z\x80-\xff]+")

type _Rows = Sequence[Sequence[object]]


class CsvReader:
    """A delimited text file, whose columns are all read as strings."""

    def __init__(self, path: Path, expected_names: Sequence[str], encoding: str | None) -> None:
        with pa.input_stream(path) as stream:
            head = stream.read(_HEAD_BYTES).rstrip(_END_OF_FILE.encode())
        self.path = path
        self.encoding = encoding or _detect_encoding(head, path)
        text = head.decode(self.encoding, errors="replace").removeprefix("\ufeff").replace("\0", "")
        sample = text[: csv.field_size_limit()]
        self.delimiter = _detect_delimiter(sample)
        self.has_space_before_quote = f'{self.delimiter} "' in text

        rows = list(islice(self._split_rows(io.StringIO(sample, newline="")), _HEADER_SEARCH_ROWS))
        self.header_row, self.column_indices = _find_header(rows, expected_names)
        self.names = list(self.column_indices)
        self.column_count = len(rows[self.header_row - 1])
        self.has_data_rows = len(rows) > self.header_row

    def read_batches(self, names: list[str], batch_rows: int) -> Iterator[pd.DataFrame]:
        """Yield the columns `names`, about `batch_rows` rows at a time, indexed by row number."""
        if not self.has_data_rows:
            return
        ragged_rows: dict[int, arrow_csv.InvalidRow] = {}

        def handle_ragged_row(row: arrow_csv.InvalidRow) -> str:
            ragged_rows[row.number] = row
            is_blank = not row.text.strip(f" \t{self.delimiter}{_END_OF_FILE}")
            return "skip" if is_blank else "error"

        last_row_number = self.header_row
        block_count = 1 + batch_rows * self.column_count * _TYPICAL_CELL_BYTES // _BLOCK_BYTES
        try:
            nonempty_blocks = filter(len, self._open_blocks(handle_ragged_row))
            for blocks in batched(nonempty_blocks, block_count, strict=False):
                table = pa.Table.from_batches(blocks).rename_columns(self.names)
                row_numbers = last_row_number + 1 + np.arange(len(table) + len(ragged_rows))
                row_numbers = row_numbers[~np.isin(row_numbers, list(ragged_rows))][: len(table)]
                last_row_number = row_numbers[-1]
                self._validate_quotes_closed(table, last_row_number)
                frame = table.to_pandas(types_mapper=pd.ArrowDtype).set_axis(row_numbers)
                yield _select_data_rows(frame)[names]
        except (pa.ArrowInvalid, UnicodeError) as error:
            if "columns, got" not in str(error):
                raise InputError(
                    f"{self.path} cannot be read as {self.encoding} text ({error}). Check its "
                    "quotes; save it as CSV UTF-8, or set `encoding`."
                ) from None
            row = ragged_rows[max(ragged_rows)]
            raise InputError(
                f"row {row.number} has {row.actual_columns} values, where the header has "
                f"{self.column_count}. Remove the row if it is a note, and put quotes around any "
                f"value that holds {self.delimiter!r}."
            ) from None

    def _validate_quotes_closed(self, table: pa.Table, row_number: int) -> None:
        """Raise if the last cell contains rows, which is how Arrow reads an unclosed quote."""
        last_cell = table.columns[-1][-1].as_py() or ""
        extra_lines = last_cell.strip().splitlines()[1:]
        if extra_lines and extra_lines[-1].count(self.delimiter) >= self.column_count - 1 > 0:
            raise InputError(f"a quote in row {row_number} is never closed. Close or remove it.")

    def _open_blocks(
        self, handle_ragged_row: Callable[[arrow_csv.InvalidRow], str]
    ) -> Iterable[pa.RecordBatch]:
        """Return Arrow's streaming reader for the named columns below the header."""
        positions = [str(index) for index in range(self.column_count)]
        read_options = arrow_csv.ReadOptions(
            block_size=_BLOCK_BYTES,
            column_names=positions,
            encoding="utf8" if self.has_space_before_quote else self.encoding,
            skip_rows_after_names=self.header_row,
            use_threads=False,  # otherwise a ragged row has no number
        )
        parse_options = arrow_csv.ParseOptions(
            delimiter=self.delimiter,
            invalid_row_handler=handle_ragged_row,
            newlines_in_values=True,
            ignore_empty_lines=False,
        )
        convert_options = arrow_csv.ConvertOptions(
            null_values=[""],
            strings_can_be_null=True,
            column_types=dict.fromkeys(positions, pa.string()),
            include_columns=[positions[index] for index in self.column_indices.values()],
        )
        source = self._open_requoted() if self.has_space_before_quote else self.path
        return arrow_csv.open_csv(source, read_options, parse_options, convert_options)

    def _open_requoted(self) -> SimpleNamespace:
        """Return a stream of the file as standard CSV. Arrow ignores a quote after a space."""
        lines = io.TextIOWrapper(pa.input_stream(self.path), self.encoding, newline="")
        rows = self._split_rows(lines)

        def read(size: int) -> bytes:
            buffer = io.StringIO()
            writer = csv.writer(buffer, delimiter=self.delimiter)
            writer.writerows(islice(rows, _REQUOTED_ROWS_PER_READ))
            return buffer.getvalue().encode()

        return SimpleNamespace(read=read, closed=False)

    def _split_rows(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)


class ExcelReader:
    """The sheet `sheet_name`, or else the visible sheet with the most `expected_names`."""

    def __init__(self, path: Path, expected_names: Sequence[str], sheet_name: str | None) -> None:
        has_merged_ranges = path.suffix.lower() != ".ods"  # calamine does not report them for ODS
        with CalamineWorkbook.from_path(path) as workbook:
            sheets = [
                workbook.get_sheet_by_name(name, load_merged_cells=has_merged_ranges)
                for name in _list_candidate_sheets(workbook, path, sheet_name)
            ]
        sheet = _select_sheet(sheets, expected_names)
        rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        cells = np.array(rows, object, ndmin=2)

        # A merged value fills all of its rows and, below the header, all of its columns too.
        merged_ranges = sheet.merged_cell_ranges if has_merged_ranges else []
        for (top, left), (bottom, _) in merged_ranges:
            first_column = cells[top : bottom + 1, left : left + 1]
            first_column[...] = first_column[:1]
        first_rows = cells[:_HEADER_SEARCH_ROWS].tolist()
        self.header_row, self.column_indices = _find_header(first_rows, expected_names)
        for (top, left), (bottom, right) in merged_ranges:
            if top >= self.header_row:
                merged_cells = cells[top : bottom + 1, left : right + 1]
                merged_cells[...] = merged_cells[:1, :1]
        self.names = list(self.column_indices)
        self.data_cells = cells[self.header_row :]

    def read_batches(self, names: list[str], batch_rows: int) -> Iterator[pd.DataFrame]:
        """Yield the columns `names` as a single batch, indexed by row number."""
        columns = {
            name: _convert_cells(self.data_cells[:, index])
            for name, index in self.column_indices.items()
        }
        row_numbers = self.header_row + 1 + np.arange(len(self.data_cells))
        yield _select_data_rows(pd.DataFrame(columns).set_axis(row_numbers))[names]


def _find_header(rows: _Rows, expected_names: Sequence[str]) -> tuple[int, dict[str, int]]:
    """Return the header's row number, from 1, and the index of each named column.

    The header is the first row with the most `expected_names`, preferring a full row to a title.
    """
    filled_columns = [
        {index for index, cell in enumerate(row) if str(cell).strip()} for row in rows
    ]
    if not any(filled_columns):
        raise InputError("the file is empty. It needs a header row and a row for each spell.")
    modal_width = mode(len(columns) for columns in filled_columns if columns)
    min_width = max(modal_width - 1, min(modal_width, 2))  # a title fills fewer cells
    match_counts = _count_expected_names(rows, expected_names)
    row_index = max(
        range(len(rows)),
        key=lambda index: (match_counts[index], len(filled_columns[index]) >= min_width),
    )
    while rows[row_index + 1 : row_index + 2] == [rows[row_index]]:  # vertically merged cells
        row_index += 1

    cells, row_number = rows[row_index], row_index + 1
    names = {
        index: " ".join(format_label(cells[index]).split())
        for index in sorted(filled_columns[row_index])
    }
    used_columns = set().union(*filled_columns[row_index:])
    for index in range(len(cells)):
        if index in used_columns and index not in names:
            message = f"column {index + 1} has no name in row {row_number}, so it is not read."
            warn(message, InputWarning)
    return row_number, dict(zip(mark_repeated_names(names.values()), names, strict=True))


def _count_expected_names(rows: _Rows, expected_names: Sequence[str]) -> list[int]:
    """Return the number of `expected_names` in each row."""
    if not expected_names:
        return [0] * len(rows)
    expected_keys = {normalize_label(name) for name in expected_names}
    return [len(expected_keys & {normalize_label(str(cell)) for cell in row}) for row in rows]


def _select_data_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` without its empty rows, or raise if its last row holds totals."""
    empty_rows = np.arange(len(frame))
    for name in frame:
        cells = frame[name] if len(empty_rows) == len(frame) else frame[name].iloc[empty_rows]
        is_blank = cells.str.isspace().fillna(True) if cells.dtype == TEXT_DTYPE else cells.isna()
        empty_rows = empty_rows[is_blank.to_numpy(bool)]
        if not len(empty_rows):
            break
    if len(empty_rows):
        frame = frame.drop(frame.index[empty_rows])

    if len(frame) > 1:
        last_row = frame.iloc[-1].dropna()
        name, first_cell = last_row.index[0], last_row.iloc[0]
        is_total_label = normalize_label(str(first_cell)).rstrip(":") in _TOTAL_LABELS
        if is_total_label and (frame[name] == first_cell).sum() == 1:
            raise InputError(f"row {frame.index[-1]} holds totals ({first_cell!r}). Remove it.")
    return frame


def _detect_encoding(head: bytes, path: Path) -> str:
    """Return the Unicode encoding of `head` or "cp1252", or raise if it may have another one."""
    # chardet scores letter frequencies, which digits and repeated labels distort. A file with NUL
    # bytes is UTF-16 or binary, and is passed whole.
    words = [word for word in dict.fromkeys(_WORD.findall(head)) if not word.isascii()]
    sample = head if b"\0" in head else b" ".join(words)
    encoding = chardet.detect(
        sample,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=_HEAD_BYTES,
        compat_names=False,
    )["encoding"]
    if encoding is None:
        raise InputError(
            f"{path} is not a table in text. If it is Excel, Parquet, Stata, SAS or SPSS, give "
            "it that format's suffix; if it is UTF-16, set `encoding` to 'utf-16-le'."
        )
    if encoding.startswith(("utf", "ascii")):
        return encoding.replace("ascii", "utf-8")

    # On a few words, chardet confuses code pages. Windows-1252 is accepted only if neither its
    # guess nor UTF-8 gives a word another spelling.
    if encoding == "cp1252" and not re.search("[áéíóúæ]", sample.decode("cp1252", "replace")):
        encoding = "cp1254"  # without Icelandic's other letters, ð, þ and ý may be Turkish
    for word in words:
        cp1252_text = word.decode("cp1252", "replace")
        if len(word) == 1 and not cp1252_text.isalpha():
            continue  # a lone symbol, such as £, says nothing about the language
        if _WESTERN_LETTER.sub(b"", word).isascii():
            continue
        is_utf8 = "\ufffd" not in word.decode("utf-8", "replace")
        other_encoding = "utf-8" if is_utf8 else encoding
        if (other_text := word.decode(other_encoding, "replace")) != cp1252_text:
            raise InputError(
                f"{path} is not valid UTF-8, and its encoding is ambiguous: {other_text!r} in "
                f"{other_encoding} is {cp1252_text!r} in cp1252. Set `encoding`, or save the "
                "file as CSV UTF-8."
            )
    return "cp1252"


def _detect_delimiter(text: str) -> str:
    """Return the delimiter of `text`, or a comma if it has one column."""
    sample = "\n".join(text.splitlines()[:_DELIMITER_SAMPLE_LINES])
    # CleverCSV gives the header no special weight, and alone would split "Berg, A;1,5" at its
    # commas. The candidates are the delimiters in the longest run of lines, header included.
    lines = [line for line in _QUOTED_VALUE.sub('""', sample).splitlines() if line.strip()]
    run_lengths = dict.fromkeys(_DELIMITERS, 0)
    for delimiter in _DELIMITERS:
        for has_delimiter, run in groupby(delimiter in line for line in lines + lines[-1:]):
            if has_delimiter:
                run_lengths[delimiter] = max(run_lengths[delimiter], len(list(run)))
    min_length = max(*run_lengths.values(), 2)  # a single line may be a title
    candidates = [delimiter for delimiter in _DELIMITERS if run_lengths[delimiter] == min_length]
    if len(candidates) < 2:
        return candidates[0] if candidates else ","
    from clevercsv import Detector

    dialect = Detector().detect(sample, candidates)
    return (dialect and dialect.delimiter) or candidates[0]


def _list_candidate_sheets(workbook: CalamineWorkbook, path: Path, name: str | None) -> list[str]:
    """Return the sheet `name`, or else the visible worksheets, or else all of them."""
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    names = [sheet.name for sheet in sheets]
    if name and name not in names:
        raise InputError(f"{path} has no sheet {name!r}: its sheets are {format_list(names)}.")
    visible_names = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    return [name] if name else visible_names or names


def _select_sheet(sheets: list[CalamineSheet], expected_names: Sequence[str]) -> CalamineSheet:
    """Return the sheet with the most `expected_names` in one row, or raise if tables tie."""
    scores = {}
    for sheet in sheets:
        rows = sheet.to_python(skip_empty_area=False, nrows=_HEADER_SEARCH_ROWS)
        match_count = max(_count_expected_names(rows, expected_names), default=0)
        is_table = min(sheet.height, sheet.width) > 1
        scores[sheet.name] = match_count, is_table
    best_score = max(scores.values())
    _, is_table = best_score
    best_sheets = [sheet for sheet in sheets if scores[sheet.name] == best_score]
    if len(best_sheets) > 1 and is_table:
        names = format_list(sheet.name for sheet in best_sheets)
        raise InputError(f"the sheets {names} could each hold the table. Select one with `sheet`.")
    return best_sheets[0]


def _convert_cells(cells: np.ndarray) -> pd.Series:
    """Return the cells in their common dtype. In a mixed column, numeric cells stay numbers."""
    values = [None if isinstance(cell, str) and not cell.strip() else cell for cell in cells]
    if any(isinstance(value, date) for value in values):  # calamine reads serial 0 as midnight
        values = [EXCEL_EPOCH if value == time() else value for value in values]
    value_types = {type(value) for value in values if value is not None}
    for dtype, cell_types in _CELL_TYPES_BY_DTYPE.items():
        if value_types.issubset(cell_types):
            return pd.Series(np.array(values, dtype))
    values = [
        value if value is None or type(value) in (int, float) else str(value) for value in values
    ]
    return pd.Series(values, dtype=object if value_types & {int, float} else TEXT_DTYPE)
