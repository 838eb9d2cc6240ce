"""Parse numbers from text with either decimal mark, and detect the numeric columns of a file."""

import re
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayes_cnb._runtime.errors import InputError, format_invalid_values, format_list

TEXT_DTYPE = pd.ArrowDtype(pa.string())
MAX_DISCRETE_VALUES = 20  # a numeric column with at most this many values gets one level for each
MISSING_TOKENS = [
    *("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none", "unknown"),
    *("missing", ".", "..", "-", "--", "–", "—", "?", "\\n"),
]
# Each token has its own NaN payload, as in Stata and haven, so that it can be restored as a level
# if the column is later treated as categorical.
TAGGED_NAN_BITS = np.array(np.nan).view(np.int64) + np.arange(len(MISSING_TOKENS))

_SAMPLE_ROWS = 256  # rows inspected to decide whether to parse a whole column
_MAX_UNCHECKED_LEVELS = 50  # a column with more labels is checked for malformed numbers

_MANTISSA_PATTERNS = {  # by decimal mark
    ".": r"(\d+|[1-9]\d{0,2}([,' ]\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?|\.\d+",
    ",": r"(\d+|[1-9]\d{0,2}([.' ]\d{3})+)(,\d*)?|,\d+",
}
_NUMBER_PATTERNS = {
    mark: rf"^[-+]?({mantissa})([eE][-+]?\d+)?$" for mark, mantissa in _MANTISSA_PATTERNS.items()
}
_CURRENCY_PATTERN = (
    r"(?:US|[ACR])?\p{Sc}|EUR|USD|GBP|CHF|SEK|NOK|DKK|ISK|PLN|CZK|HUF|RON|CAD|AUD|NZD|JPY|CNY|INR|BRL"
    r"|MXN|ZAR|[Ee]uros?|[Kk]r\.?|Fr\.|Rs\.?|zł|Kč|Ft|元|円"
)
_UNIT_PATTERN = rf"(?P<unit>%|{_CURRENCY_PATTERN})"
_SUBSTITUTIONS = {
    "’": "'",
    "[−–]": "-",
    r"^'|\s*%$|[:,.]-$": "",
    rf"^([-+(]?)(?:{_CURRENCY_PATTERN})\s*|\s*(?:{_CURRENCY_PATTERN})([-)]?)$": r"\1\2",
    r"^\((.*)\)$|^([^-]*\d)-$": r"-\1\2",  # accounting notation for a negative number
}
_NUMBER_WITH_UNIT_PATTERN = r"^[-+]?\d[\d.,' ]*\s(?P<unit>\pL[^\s\d]*)$"


class NumberParser:
    """The distinct texts of a column, parsed under each decimal mark.

    Every array but `codes` has one entry for each distinct text. `point_values` and `comma_values`
    are NaN where the text is not a number under that mark.
    """

    def __init__(self, column: pd.Series) -> None:
        self.column = column
        self.codes, self.texts = factorize_texts(column)
        token_indices = pc.index_in(pc.utf8_lower(self.texts), pa.array(MISSING_TOKENS))
        self.token_indices = np.asarray(token_indices, float)  # NaN if not a missing token
        self.point_values, self.comma_values = _parse_numbers(self.texts)
        if column.dtype == object:  # a numeric cell keeps its value under either mark
            is_real = np.array([isinstance(cell, Real) for cell in column], bool)
            rows = is_real & (self.codes >= 0)
            self.point_values[self.codes[rows]] = column[rows]
            self.comma_values[self.codes[rows]] = column[rows]
        self.is_number = ~np.isnan(self.point_values) | ~np.isnan(self.comma_values)
        self.is_invalid = ~self.is_number & np.isnan(self.token_indices)

    @property
    def decimal_marks(self) -> set[str]:
        """The marks that some text requires, because it is not a number under the other mark."""
        invalid_under_other_mark = {".": self.comma_values, ",": self.point_values}
        return {
            mark
            for mark, values in invalid_under_other_mark.items()
            if (self.is_number & np.isnan(values)).any()
        }

    @property
    def missing_tokens(self) -> list[str]:
        """The non-empty `MISSING_TOKENS` in the column, as they are spelled there."""
        return sorted(self.texts.filter(self.token_indices > 0).to_pylist())

    @property
    def units(self) -> set[str]:
        """The currency symbols and percent signs attached to the numbers, in lower case."""
        number_texts = self.texts.filter(self.is_number)
        matches = pc.extract_regex(number_texts, _UNIT_PATTERN)
        return {unit.lower().rstrip(".") for unit in _get_distinct_units(matches)}

    @property
    def is_numeric(self) -> bool:
        """Whether the column is numeric.

        With invalid texts, it is numeric only if its numbers look continuous and outnumber those
        texts four to one. A few integer codes with a word among them are categorical.
        """
        values = np.fmax(self.point_values, self.comma_values)[self.is_number]
        if invalid_count := self.is_invalid.sum():
            is_continuous = len(values) > MAX_DISCRETE_VALUES or (values % 1).any()
            has_numbers = is_continuous and invalid_count <= len(values) / 4
        else:
            has_numbers = len(values) > 0 or not self.token_indices.any()
        return bool(has_numbers) and not _contains_identifiers(self.texts)

    def to_numbers(
        self, decimal_marks: set[str], default_mark: str | None = ".", remedy: str = ""
    ) -> np.ndarray:
        """Return the number in each row, or raise with `remedy` appended to the message.

        If `decimal_marks` is empty, `default_mark` applies, unless it would make a comma a
        thousands separator.
        """
        point_values, comma_values = self.point_values, self.comma_values
        if not decimal_marks and default_mark and not (point_values > comma_values).any():
            decimal_marks = {default_mark}
        if len(decimal_marks) != 1:
            self._validate_unambiguous()
        if len(units := self.units) > 1:
            raise InputError(
                f"column {self.column.name!r} must hold amounts in one unit: found "
                f"{format_list(sorted(units))}. Convert them.{remedy}"
            )

        if not self.is_number.any():
            booleans = pc.index_in(pc.utf8_lower(self.texts), pa.array(["false", "true"]))
            values = np.asarray(booleans, float)
        elif len(decimal_marks) == 1:
            values = point_values if "." in decimal_marks else comma_values
        else:
            values = np.fmax(point_values, comma_values)

        is_missing = ~np.isnan(self.token_indices)
        if (is_invalid := np.isnan(values) & ~is_missing).any():
            raise InputError(
                f"column {self.column.name!r} must hold numbers: {self._format_rows(is_invalid)}. "
                f"Correct the value, or list it in `missing` if it is a placeholder.{remedy}"
            )
        tagged_nans = TAGGED_NAN_BITS[np.nan_to_num(self.token_indices).astype(int)].view(float)
        return np.where(is_missing, tagged_nans, values)[self.codes]

    def _validate_unambiguous(self) -> None:
        """Raise if some text has different values under the two decimal marks."""
        if (is_ambiguous := abs(self.point_values - self.comma_values) > 0).any():
            raise InputError(
                f"column {self.column.name!r} does not show whether its separator marks decimals "
                f"or thousands: {self._format_rows(is_ambiguous)}. Set `decimal` to '.' or ','."
            )

    def _format_rows(self, text_mask: np.ndarray) -> str:
        return format_invalid_values(self.column[text_mask[self.codes]])


class NumericColumn(NamedTuple):
    """A numeric column's floats, or its parser if the values depend on the file's decimal mark."""

    values: np.ndarray | NumberParser
    decimal_marks: set[str]


def detect_numeric_column(
    column: pd.Series, is_declared: bool, decimal: str | None
) -> NumericColumn | None:
    """Return the text column as numeric, or None if it is categorical and not `is_declared`."""
    can_cast = column.dtype == TEXT_DTYPE and decimal != ","
    if can_cast and (numeric_column := _cast_to_floats(column, is_declared)):
        return numeric_column
    if not is_declared and NumberParser(column.iloc[:_SAMPLE_ROWS]).is_invalid.mean() > 0.5:
        return None
    parser = NumberParser(column)
    return NumericColumn(parser, parser.decimal_marks) if is_declared or parser.is_numeric else None


def find_malformed_number(labels: Sequence[str]) -> str | None:
    """Return a label that prevents a mostly numeric column from being parsed, or None."""
    if len(labels) <= _MAX_UNCHECKED_LEVELS:
        return None
    parser = NumberParser(pd.Series(labels, dtype=TEXT_DTYPE))
    unit_matches = pc.extract_regex(parser.texts, _NUMBER_WITH_UNIT_PATTERN)
    has_one_unit = len(_get_distinct_units(unit_matches)) <= 2  # singular and plural
    if unit_matches.null_count < 0.1 * len(labels) and has_one_unit:
        is_malformed = np.asarray(unit_matches.is_valid())
    elif parser.is_number.sum() > 0.9 * len(labels) and not _contains_identifiers(parser.texts):
        is_malformed = parser.is_invalid | (parser.token_indices > 0)
        if not is_malformed.any():
            is_fractional = parser.point_values % 1 != 0
            is_malformed = parser.is_number & (bool(parser.units) | is_fractional)
    else:
        return None
    return parser.texts[is_malformed.argmax()].as_py() if is_malformed.any() else None


def are_amounts(column: pd.Series) -> bool:
    """Return whether all texts are numbers, some with a currency symbol or a percent sign."""
    _, texts = factorize_texts(column)
    if not pc.any(pc.match_substring_regex(texts, _UNIT_PATTERN)).as_py():
        return False  # much faster than parsing
    parser = NumberParser(column)
    return bool(parser.units) and not parser.is_invalid.any() and parser.is_numeric


def get_first_values(column: pd.Series, max_count: int = _SAMPLE_ROWS) -> pd.Series:
    """Return at most `max_count` non-missing values from the start of `column`."""
    head = column.iloc[:max_count].dropna()
    return head if len(head) else column.dropna().iloc[:max_count]


def factorize_texts(column: pd.Series) -> tuple[np.ndarray, pa.Array]:
    """Return each row's code and the trimmed distinct texts. Code −1 indexes a final ""."""
    codes, values = column.array.factorize()
    if not isinstance(column.dtype, pd.StringDtype) and column.dtype != TEXT_DTYPE:
        values = [str(value).removesuffix(".0") for value in values]
    texts = pa.table({"text": values})["text"].cast(pa.string())
    return codes, pc.utf8_trim_whitespace(pa.concat_arrays([*texts.chunks, pa.array([""])]))


def _cast_to_floats(column: pd.Series, is_declared: bool) -> NumericColumn | None:
    """Return the column as cast by Arrow, or None if it needs the slower `NumberParser`."""
    texts = pa.chunked_array(pa.array(column))
    sample = texts[:_SAMPLE_ROWS]
    try:
        sample.cast(pa.float64())  # fails early for most text columns
        values = texts.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    has_points = any(b"." in bytes(chunk.buffers()[2] or b"") for chunk in texts.chunks)
    sample_texts = sample.drop_null().to_pylist()
    if has_points and all(re.match(_NUMBER_PATTERNS[","], text) for text in sample_texts):
        return None  # the points may be thousands separators
    candidates = texts.filter(pc.or_(pc.starts_with(texts, "0"), values >= 1e15)).unique()
    if not is_declared and _contains_identifiers(candidates):
        return None
    return NumericColumn(values, {"."} if has_points else set())


def _contains_identifiers(texts: pa.Array) -> bool:
    """Return whether a float would lose the leading zeros or the last digits of some text."""
    return bool(pc.any(pc.match_substring_regex(texts, r"^([A-Z]*0\d+|\d{16,})$")).as_py())


def _get_distinct_units(matches: pa.StructArray) -> list[str]:
    units: list[str] = matches.drop_null().field("unit").unique().to_pylist()
    return units


def _parse_numbers(texts: pa.Array) -> list[np.ndarray]:
    """Return the values of `texts` with a decimal point and with a decimal comma."""
    divisors = np.where(pc.ends_with(texts, "%"), 100.0, 1.0)
    if pc.any(pc.match_substring_regex(texts, r"[^-\d.,]|-$")).as_py():
        texts = pc.utf8_normalize(texts, "NFKC")
        for pattern, replacement in _SUBSTITUTIONS.items():
            texts = pc.replace_substring_regex(texts, pattern, replacement)
    values_by_mark = []
    for mark, pattern in _NUMBER_PATTERNS.items():
        number_texts = pc.if_else(pc.match_substring_regex(texts, pattern), texts, None)
        for thousands_separator in ".,' ".replace(mark, ""):
            number_texts = pc.replace_substring(number_texts, thousands_separator, "")
        values = pc.replace_substring(number_texts, ",", ".").cast(pa.float64())
        values_by_mark.append(np.asarray(values) / divisors)
    return values_by_mark
