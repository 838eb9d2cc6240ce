"""Read the formats that store column types: Parquet, and Stata, SAS and SPSS with pyreadstat."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bayes_cnb._runtime.errors import InputError, InputWarning, format_list, warn
from bayes_cnb.io.columns import ValueLabel, format_label, get_missing_keys, normalize_label

PARQUET_SUFFIXES = (".parquet", ".pq")
_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_INT64_TYPES = (pa.int64(), pa.uint64())
_MAX_EXACT_FLOAT = 2**53

READSTAT_FORMATS = {
    ".dta": "dta",
    ".sas7bdat": "sas7bdat",
    ".xpt": "xport",
    ".sav": "sav",
    ".zsav": "sav",
}
# A numeric column with a smaller fraction of labelled values, such as 0 for "none", stays numeric.
_MIN_LABELLED_FRACTION = 0.8

_SAS_DATE_FORMATS = (
    r"DATE|DAY|DOWNAME|JUL(DAY|IAN)|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|YYMON|MONYY"
    r"|MONNAME|MONTH|QTRR?|YEAR|(WEEK|WORD)DAT[EX]|WEEKDAY|(YY)?WEEK[UVW]|NLDATE[A-Z]*|PDJUL[GI]"
    r"|([BE]|IS|ND)8601DA|[A-Z]{3}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)|NENGO|MINGUO|H(EB)?DATE"
)
_SAS_DATETIME_FORMATS = (
    r"DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|WEEKV|YEAR|YYQC)|NLDATM[A-Z]*|[A-Z]{3}DFDT"
    r"|([BE]|IS|ND)8601(D[NTXZ]|LX)"
)
# By file format: (display format pattern, epoch or None for a time span, NumPy time unit).
_TIME_FORMATS: dict[str, list[tuple[str, str | None, str]]] = {
    "dta": [
        (r"%-?t?d.*", "1960", "D"),
        (r"%-?t[cC].*", "1960", "ms"),
        (r"%-?tw.*", "1960", "W"),
        (r"%-?tm.*", "1960", "M"),
        (r"%-?tq.*", "1960", "3M"),
        (r"%-?th.*", "1960", "6M"),
    ],
    "sav": [
        (r"([AEJS]?DATE|QYR|MOYR|WKYR|DATETIME|YMDHMS)[\d.]*", "1582-10-14", "s"),
        (r"[DM]?TIME[\d.]*", None, "s"),
    ],
    "sas7bdat": [
        (rf"(?i)({_SAS_DATE_FORMATS})[\d.]*", "1960", "D"),
        (rf"(?i)({_SAS_DATETIME_FORMATS})[\d.]*", "1960", "s"),
        (r"(?i)(TIME|HHMM|MMSS|HOUR)[\d.]*", None, "s"),
    ],
}
_TIME_FORMATS["xport"] = _TIME_FORMATS["sas7bdat"]


class ParquetReader:
    """A Parquet file, or a directory of them read as one table with the union of their columns.

    Hive partition keys, such as `year=2024`, are integers where possible, unless in `text_names`.
    """

    def __init__(self, path: Path, text_names: Sequence[str]) -> None:
        from pyarrow.dataset import get_partition_keys

        dataset = _open_dataset(path, text_names)
        files = list(dataset.get_fragments())
        self.partition_keys = {
            file.path: get_partition_keys(file.partition_expression) for file in files
        }
        if not files:
            raise InputError(f"{path} is a directory with no Parquet files. Name the table's file.")
        # The dataset's schema has only the partition keys and the columns of the first file.
        self.types: dict[str, pa.DataType] = {}
        for schema in [dataset.schema, *(file.physical_schema for file in files)]:
            for field in schema:
                self.types.setdefault(field.name, field.type)
        self.names = [name for name in self.types if not name.startswith("__index_level_")]
        # Parquet stores only string categoricals; pandas records the others in its metadata.
        pandas_metadata = dataset.schema.pandas_metadata or {"columns": []}
        self.is_ordered = {
            column["field_name"]: column["metadata"]["ordered"]
            for column in pandas_metadata["columns"]
            if column["pandas_type"] == "categorical"
        }

    def read_batches(self, names: list[str], batch_rows: int) -> Iterator[pd.DataFrame]:
        """Yield the columns `names`, about `batch_rows` rows at a time, indexed from 1."""
        if nested_names := [name for name in names if pa.types.is_nested(self.types[name])]:
            message = f"{format_list(nested_names)} holds lists or records, so it is not read."
            warn(message, InputWarning)
        names = [name for name in names if name not in nested_names]
        pending_tables: list[pa.Table] = []
        row_offset = 0
        for path in self.partition_keys:
            for table in self._read_file(path, names, batch_rows):
                pending_tables.append(table)
                if (row_count := sum(map(len, pending_tables))) >= batch_rows:
                    yield self._to_frame(pending_tables, row_offset)
                    pending_tables, row_offset = [], row_offset + row_count
        if pending_tables:
            yield self._to_frame(pending_tables, row_offset)

    def _read_file(self, path: str, names: list[str], batch_rows: int) -> Iterator[pa.Table]:
        """Yield one file's batches. A column that it lacks is its partition key, or null."""
        metadata = pq.read_metadata(path)
        with pq.ParquetFile(
            path,
            read_dictionary=_list_dictionary_columns(metadata),
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",  # in nanoseconds, 9999-12-31 overflows to 1816
        ) as file:
            file_names = set(file.schema_arrow.names)
            stored_names = [name for name in names if name in file_names]
            if batch_rows >= metadata.num_rows:
                batches = [file.read(stored_names)]
            else:
                batches = file.iter_batches(batch_rows, columns=stored_names)
            for batch in batches:
                for name in set(names) - file_names:
                    key = pa.scalar(self.partition_keys[path].get(name), self.types[name])
                    batch = batch.append_column(name, pa.repeat(key, len(batch)))
                yield pa.table({name: _normalize_type(batch[name]) for name in names})

    def _to_frame(self, tables: list[pa.Table], row_offset: int) -> pd.DataFrame:
        table = pa.concat_tables(tables, promote_options="permissive")
        frame = table.to_pandas(date_as_object=False)
        for name, column in zip(table.column_names, table.columns, strict=True):
            became_float = column.null_count and column.type in _INT64_TYPES
            if name in self.is_ordered and frame[name].dtype != "category":
                frame[name] = pd.Categorical(frame[name], ordered=self.is_ordered[name])
            elif became_float and frame[name].max() >= _MAX_EXACT_FLOAT:
                frame[name] = pd.arrays.ArrowExtensionArray(column)
        frame.index = pd.RangeIndex(row_offset + 1, row_offset + 1 + len(frame))
        return frame


class ReadstatReader:
    """A Stata, SAS or SPSS file. The columns in `text_names` always take their value labels."""

    def __init__(
        self, path: Path, encoding: str | None, text_names: Sequence[str], missing: Sequence[object]
    ) -> None:
        import pyreadstat

        self.file_format = READSTAT_FORMATS[path.suffix.lower()]
        self.missing = missing
        read_file = partial(
            getattr(pyreadstat, f"read_{self.file_format}"),
            encoding=encoding,
            disable_datetime_conversion=True,
        )
        self.read_chunks = partial(pyreadstat.read_file_in_chunks, read_file, path)
        _, self.metadata = read_file(path, metadataonly=True)
        self.names = self.metadata.column_names

        label_sets, set_names = self.metadata.value_labels, self.metadata.variable_to_label
        if self.file_format in ("sas7bdat", "xport"):
            label_sets = _read_sas_catalogue(path, encoding)
            set_names = {  # without the format's width
                name: set_name.upper().rstrip("0123456789.") for name, set_name in set_names.items()
            }
        self.value_labels = {name: label_sets.get(set_names[name], {}) for name in set_names}
        # By normalised column name. The first batch decides for the columns not listed.
        self.uses_labels = dict.fromkeys(map(normalize_label, text_names), True)

    def read_batches(self, names: list[str], batch_rows: int) -> Iterator[pd.DataFrame]:
        """Yield the columns `names`, `batch_rows` rows at a time, indexed from 1."""
        row_offset = 0
        for frame, _ in self.read_chunks(batch_rows, usecols=names):
            frame.index = pd.RangeIndex(row_offset + 1, row_offset + 1 + len(frame))
            row_offset += len(frame)
            columns = {name: self._convert_column(frame[name]) for name in names}
            yield pd.DataFrame(columns, frame.index)

    def _convert_column(self, column: pd.Series) -> pd.Series | pd.Categorical | np.ndarray:
        """Return the column as datetimes, timedeltas, labelled categories or its stored values."""
        name = str(column.name)
        labels = self.value_labels.get(name, {})
        is_string = self.metadata.readstat_variable_types[name] == "string"
        column = column.where(column != "") if is_string else pd.to_numeric(column)
        if missing_keys := get_missing_keys(name, self.missing):
            codes = [code for code in labels if normalize_label(labels[code]) in missing_keys]
            column = column.mask(column.isin(codes))

        display_format = self.metadata.original_variable_types[name] or ""
        for pattern, epoch, unit in _TIME_FORMATS[self.file_format]:
            if not is_string and re.fullmatch(pattern, display_format):
                return _convert_times(column.to_numpy(float), epoch, unit)
        if not labels:
            return column

        distinct_values = pd.Index(column.dropna().unique())
        min_labelled_count = _MIN_LABELLED_FRACTION * len(distinct_values)
        is_coded = len(labels) > 1 and distinct_values.isin(labels).sum() >= min_labelled_count
        if not self.uses_labels.setdefault(normalize_label(name), is_string or is_coded):
            return column
        is_ordered = self.metadata.variable_measure[name] == "ordinal"
        return _apply_value_labels(column, labels, is_ordered)


def _open_dataset(path: Path, text_names: Sequence[str]) -> Any:
    """Return the Arrow dataset at `path`, with string partition keys for `text_names`."""
    from pyarrow import dataset as arrow_dataset

    dataset = arrow_dataset.dataset(path, partitioning="hive" if path.is_dir() else None)
    if all(file.partition_expression.equals(pc.scalar(True)) for file in dataset.get_fragments()):
        return dataset  # not partitioned
    text_keys = {normalize_label(name) for name in text_names}
    key_fields = [
        field.with_type(pa.string()) if normalize_label(field.name) in text_keys else field
        for field in dataset.partitioning.schema
    ]
    partitioning = arrow_dataset.partitioning(pa.schema(key_fields), flavor="hive")
    return arrow_dataset.dataset(path, partitioning=partitioning)


def _list_dictionary_columns(metadata: pq.FileMetaData) -> list[str]:
    """Return the string columns that Arrow can read as dictionaries: those not delta-encoded."""
    delta_encoded_names = set()
    for row_group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(row_group.column, range(row_group.num_columns)):
            if "DELTA" in str(chunk.encodings):
                delta_encoded_names.add(chunk.path_in_schema)
    return [
        field.name
        for field in metadata.schema.to_arrow_schema()
        if field.type in _STRING_TYPES and field.name not in delta_encoded_names
    ]


def _normalize_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return strings and UUIDs dictionary-encoded, and decimals as floats or integers."""
    if column.type == pa.uuid():
        uuids: list[UUID | None] = column.to_pylist()
        column = pa.array([uuid and str(uuid) for uuid in uuids], pa.string())
    elif pa.types.is_decimal(column.type):
        if column.type.scale:
            return column.cast(pa.string()).cast(pa.float64())  # correctly rounded
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.int64())
    elif column.type not in _STRING_TYPES:
        return column
    return column.cast(pa.string()).dictionary_encode()


def _read_sas_catalogue(path: Path, encoding: str | None) -> dict[str, dict[float, str]]:
    """Return the label sets, by upper-case format name, of the catalogues next to `path`."""
    from pyreadstat import PyreadstatError, ReadstatError, read_sas7bcat

    label_sets: dict[str, dict[float, str]] = {}
    for catalogue_path in (path.with_name("formats.sas7bcat"), path.with_suffix(".sas7bcat")):
        if not catalogue_path.exists():
            continue
        try:
            _, metadata = read_sas7bcat(catalogue_path, encoding=encoding)
        except (PyreadstatError, ReadstatError, UnicodeError) as error:
            raise InputError(
                f"the catalogue {catalogue_path} cannot be read ({error}). Export it again, or "
                "remove it to read the codes without their labels."
            ) from None
        label_sets |= {name.upper(): labels for name, labels in metadata.value_labels.items()}
    return label_sets


def _convert_times(counts: np.ndarray, epoch: str | None, unit: str) -> np.ndarray:
    """Return counts of `unit` since `epoch` as datetimes, or seconds as timedeltas if no epoch."""
    if epoch is None:
        return (counts * 1000).round().astype("m8[ms]")
    if unit == "W":  # a Stata year has 52 weeks, starting on 1 January
        return _convert_times(counts // 52, epoch, "Y") + (counts % 52 * 7).astype("m8[D]")
    return (np.datetime64(epoch) + np.floor(counts).astype(f"m8[{unit}]")).astype("M8[s]")


def _apply_value_labels(
    column: pd.Series, labels: Mapping[Any, str], is_ordered: bool
) -> pd.Categorical:
    """Return categories sorted by code. Codes that share a label remain distinct categories."""
    # Stata and SAS also label their extended missing values, whose codes are letters.
    is_numeric = column.dtype.kind in "iuf"
    labelled_codes = [
        code for code in labels if isinstance(code, str) != is_numeric and pd.notna(code)
    ]
    codes = sorted({*column.dropna().unique().tolist(), *labelled_codes})
    texts = [format_label(labels.get(code, "")) or format_label(code) for code in codes]
    key_counts = Counter(map(normalize_label, texts))
    categories = [
        ValueLabel(text if key_counts[normalize_label(text)] == 1 else f"{text} ({code})", code)
        for text, code in zip(texts, map(format_label, codes), strict=True)
    ]
    category_indices = pd.Index(codes).get_indexer(column)
    return pd.Categorical.from_codes(category_indices, pd.Index(categories, object), is_ordered)
