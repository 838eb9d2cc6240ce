"""Convert a column of any dtype to labels or to numbers, and mask its placeholder values."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self, SupportsFloat

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import infer_dtype, is_list_like

from bayes_cnb._runtime.errors import InputError, format_invalid_values, format_list
from bayes_cnb.io.dates import (
    are_dates,
    is_date_column,
    match_dates,
    parse_date,
    parse_dates,
    parse_timedeltas,
)
from bayes_cnb.io.numbers import (
    MISSING_TOKENS,
    TAGGED_NAN_BITS,
    NumberParser,
    are_amounts,
    factorize_texts,
    get_first_values,
)

DAYS_IN_YEAR = 365.2425
REPEAT_SUFFIX = " (repeated name)"  # of each column that has the name of an earlier one

_ONE_DAY = np.timedelta64(1, "D")
_INTEGER_WITH_DECIMALS = re.compile(r"(-?\d+)\.0+")
_BOOLEAN_KEYS = {"true": "1", "false": "0"}
# Results of `infer_dtype` for an object column.
_NUMERIC_TYPES = {"integer", "floating", "mixed-integer-float", "decimal"}
_TEMPORAL_TYPES = {"date", "datetime", "timedelta"}


class ValueLabel(str):
    """A Stata, SAS or SPSS value label. Lookups match either its text or its `code`."""

    code: str

    def __new__(cls, text: str, code: str = "") -> Self:
        self = super().__new__(cls, text)
        self.code = code
        return self


def get_column(frame: pd.DataFrame, name: str) -> pd.Series:
    """Return the column that `match_column_name` selects."""
    return frame[match_column_name(frame.columns, name)]


def match_column_name(names: Iterable[str], name: str) -> str:
    """Return `name` if it is in `names`, or else the one name that differs in case or spacing."""
    matches = [name]
    if name not in names:
        matches = [other for other in names if normalize_label(other) == normalize_label(name)]
    if len(matches) != 1:
        raise InputError(
            f"there is no column {name!r}: the columns are {format_list(names, 20)}. "
            "Add it, or correct the name."
        )
    if f"{matches[0]}{REPEAT_SUFFIX}" in names:
        raise InputError(f"the column name {matches[0]!r} repeats. Rename one of the columns.")
    return matches[0]


def mark_repeated_names(names: Iterable[str]) -> list[str]:
    """Return unique names. A repeated name is an error only if `match_column_name` selects it."""
    counts, unique_names = Counter[str](), []
    for name in names:
        unique_names.append(name + counts[name] * REPEAT_SUFFIX)
        counts[name] += 1
    return unique_names


def format_label(value: Any) -> str:
    """Return the label of a value: 3, 3.0 and " 3" all give "3"."""
    if isinstance(value, ValueLabel):
        return value
    return format_number(value) if isinstance(value, float | np.floating) else str(value).strip()


def format_number(value: SupportsFloat) -> str:
    """Return the shortest text that parses back to `value`."""
    return repr(float(value) + 0.0).removesuffix(".0")  # adding 0.0 turns −0.0 into 0.0


def format_intervals(edges: np.ndarray) -> list[str]:
    """Return labels for the right-closed intervals that `edges` define, and the unbounded last."""
    edge_texts = [format_number(edge) for edge in edges]
    bounded_labels = [f"{lower} to {upper}" for lower, upper in pairwise(edge_texts)]
    return [f"up to {edge_texts[0]}", *bounded_labels, f"over {edge_texts[-1]}"]


def normalize_label(text: str) -> str:
    """Return a key that ignores case, spacing, Unicode form and the spelling of an integer."""
    text = unicodedata.normalize("NFKC", text).replace("\0", "")
    key = " ".join(text.split()).casefold()
    if match := _INTEGER_WITH_DECIMALS.fullmatch(key):
        return match[1]
    return _BOOLEAN_KEYS.get(key, key)


def look_up_label[T](mapping: Mapping[Any, T], label: str, default: T) -> T:
    """Return the entry for the normalised `label`, or else for the code of a `ValueLabel`."""
    if isinstance(label, ValueLabel):
        default = mapping.get(normalize_label(label.code), default)
    return mapping.get(normalize_label(label), default)


def encode_labels(column: pd.Series, max_labels: int | None = None) -> tuple[np.ndarray, list[str]]:
    """Return each row's code and the first `max_labels` labels. Code −1 and "" mean missing."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        if max_labels is not None and len(column.array.categories) > max_labels:
            column = column.cat.remove_unused_categories()
        codes, values = column.array.codes, column.array.categories
    else:
        codes, values = factorize_column(column)
    labels = [format_label(value) for value in values[:max_labels].tolist()]
    if column.dtype == float and (nan_rows := np.flatnonzero(codes < 0)).size:
        # Each tagged NaN becomes the missing token that it was parsed from.
        nan_bits = column.to_numpy()[nan_rows].view(np.int64)
        token_indices = pd.Index(TAGGED_NAN_BITS).get_indexer(nan_bits)
        has_token = token_indices > 0
        token_codes, distinct_indices = pd.factorize(token_indices[has_token])
        codes[nan_rows[has_token]] = len(values) + token_codes
        labels += [MISSING_TOKENS[index] for index in distinct_indices]
    return codes, labels[:max_labels]


def factorize_column(column: pd.Series) -> tuple[np.ndarray, Any]:
    """Return each row's code, which is −1 for a missing value, and the distinct values."""
    return column.array.factorize()


def is_numeric_column(column: pd.Series) -> bool:
    """Return whether the column holds numbers, dates, time spans, or text such as "12 kr"."""
    if column.dtype.kind not in "OU":
        return bool(column.dtype.kind in "iufmM")
    if _infer_object_type(column) in _NUMERIC_TYPES | _TEMPORAL_TYPES:
        return True
    sample = get_first_values(column)
    return not getattr(column.dtype, "ordered", False) and len(sample) > 0 and are_amounts(sample)


def to_numbers(column: pd.Series) -> np.ndarray:
    """Return the column as contiguous floats, with NaN for a missing value.

    A date becomes a decimal year, such as 1985.5, and a time span becomes a number of days.
    """
    object_type = _infer_object_type(column)
    if column.dtype.kind in "biuf" or object_type in _NUMERIC_TYPES or object_type == "boolean":
        values = column.to_numpy(float, na_value=np.nan)
    elif column.dtype.kind == "m" or object_type == "timedelta":
        values = np.asarray(pa.array(column)) / _ONE_DAY
    elif is_date_column(column):
        [days], _ = parse_dates([column], None)
        values = 1970 + (days - np.datetime64("1970-01-01")) / _ONE_DAY / DAYS_IN_YEAR
    elif (timedeltas := parse_timedeltas(column)) is not None:
        values = timedeltas / _ONE_DAY
    else:
        parser = NumberParser(strip_value_labels(column))
        values = parser.to_numbers(parser.decimal_marks)
    if (is_infinite := np.isinf(values)).any():
        raise InputError(
            f"column {column.name!r} must hold finite numbers: "
            f"{format_invalid_values(column[is_infinite])}. "
            "Correct the value, or leave it empty if it is missing."
        )
    return np.ascontiguousarray(values)


def strip_value_labels(column: pd.Series) -> pd.Series:
    """Return the column with codes in place of value labels, unless the labels are numbers."""
    labels: Sequence[ValueLabel] = getattr(column.dtype, "categories", [])
    if not (len(labels) and isinstance(labels[0], ValueLabel)):
        return column
    if NumberParser(pd.Series(labels)).is_number[:-1].all():
        return column
    return column.cat.rename_categories([label.code for label in labels])


def get_missing_keys(name: str, missing: Sequence[object]) -> set[str]:
    """Return the normalised `missing` values for column `name`, where "name=value" is "value"."""
    if isinstance(missing, Mapping):
        raise InputError("`missing` must be a list. For one column, write a value like 'age=99'.")
    values = missing if is_list_like(missing) else [missing]
    keys = {normalize_label(format_label(value)) for value in values if value is not None}
    prefix = f"{normalize_label(name)}=" if keys else ""
    return {key.removeprefix(prefix) for key in keys}


def mask_missing_values(frame: pd.DataFrame, missing: Sequence[object]) -> pd.DataFrame:
    """Return `frame` with NA wherever it holds one of the `missing` numbers, texts or dates."""
    masked_frame = frame
    for name in frame:
        keys = get_missing_keys(name, missing)
        if keys and (rows := _match_keys(frame[name], keys)).any():
            if masked_frame is frame:
                masked_frame = frame.copy(deep=False)
            masked_frame[name] = frame[name].mask(rows)
    return masked_frame


def _infer_object_type(column: pd.Series) -> str | None:
    """Return the `infer_dtype` of an object or Arrow decimal column, or None for other dtypes."""
    if isinstance(column.dtype, pd.ArrowDtype) and pa.types.is_decimal(column.dtype.pyarrow_dtype):
        return "decimal"
    return infer_dtype(column) if column.dtype == object else None


def _match_keys(column: pd.Series, keys: set[str]) -> np.ndarray:
    """Return a mask of the rows that equal one of `keys` as a number, a label or a date."""
    days = [parse_date(key, "a missing date") for key in keys if are_dates([key])]
    if column.dtype.kind == "M":
        return match_dates(column, days)
    if column.dtype.kind in "iuf":
        numbers = NumberParser(pd.Series([*keys], dtype=object)).point_values
        yyyymmdd_numbers = [float(str(day).replace("-", "")) for day in days]
        return np.isin(column.to_numpy(float, na_value=np.nan), [*numbers, *yyyymmdd_numbers])
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, labels = encode_labels(column)
        is_key = dict.fromkeys(keys, True)
        is_match = [look_up_label(is_key, label, False) for label in labels]
        rows = np.array([*is_match, False])[codes]
    else:
        codes, texts = factorize_texts(column)
        text_keys = pc.replace_substring_regex(pc.utf8_lower(texts), r"^(-?\d+)[.,]0+$", r"\1")
        rows = np.asarray(pc.is_in(text_keys, pa.array(keys)))[codes]
    return rows | match_dates(column, days) if days else rows
