"""The CTEs that encode each row's features, as `Feature.encode` does.

A cast of an invalid date would abort the query, so dates are parsed by arithmetic. Zones are
converted by a list of their offsets, so neither the session nor the database's zone files matter.
"""

import re
import unicodedata
from collections.abc import Iterator
from enum import IntEnum
from itertools import batched
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_cnb._runtime.errors import InputError
from bayes_cnb.export.sql_builder import (
    INSTANT_MARK,
    QueryBuilder,
    format_float,
    format_search,
    format_switch,
)
from bayes_cnb.features.feature import NUMBER_PATTERN, Feature
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.io.columns import DAYS_IN_YEAR, get_missing_keys, normalize_label
from bayes_cnb.io.dates import are_dates, parse_date
from bayes_cnb.io.numbers import MISSING_TOKENS
from bayes_cnb.io.timestamps import find_time_zone, get_local_times
from bayes_cnb.spells.rules import Dates
from bayes_cnb.spells.schema import AGE_COLUMN, SEASON_COLUMN
from bayes_cnb.spells.time_units import DAYS_PER_UNIT, MONTH_NAMES

ABSENT = "(absent)"  # the text of a column that the table lacks, or that cannot be derived
INVALID_CODE = -1  # of a value that Python rejects, such as text in a numeric column
_WHITESPACE = "\t\n\r\xa0\u2009\u202f\u3000"
_CASED_CODE_POINTS = range(0x80, 0x2200)  # Latin, Greek, Cyrillic, Armenian and Georgian
_MAX_NESTED_CALLS = 16  # SQLite's parser has a small stack
_BOOLEAN_LABELS = [["no", "yes"], ["n", "y"], ["f", "t"]]  # false, true
_MAX_AGE_DAYS = 125 * DAYS_PER_UNIT["years"]
_ZONE_YEARS = "1900", "2100"


class InputKind(IntEnum):
    """How the query parses a column."""

    LABEL = 0
    NUMERIC = 1
    ELAPSED = 2
    START = 3
    BIRTH = 4


class InputColumn(NamedTuple):
    """A column that the query reads. Its `input_index` counts from 1, and 0 is the class prior."""

    name: str
    kind: InputKind
    is_optional: bool = False  # a derived feature, or a date from which one is derived


def list_input_columns(fitted: Fitted, elapsed_column: str | None) -> list[InputColumn]:
    """Return the features, then the elapsed time and the dates that the query needs.

    With episodes, derived features depend on the spell's first row, so the table must have them.
    """
    rules, derived_names, dates = fitted.rules, set[str](), []
    if isinstance(rules, Dates) and not rules.continue_codes:
        derived_names = {AGE_COLUMN, SEASON_COLUMN} & {*rules.derived_columns}
        derived_names &= {*fitted.design.names}
        if derived_names:
            dates.append(InputColumn(rules.start, InputKind.START, is_optional=True))
        if rules.birth and AGE_COLUMN in derived_names:
            dates.append(InputColumn(rules.birth, InputKind.BIRTH, is_optional=True))
    features = [
        InputColumn(
            feature.name,
            InputKind.LABEL if feature.cuts is None else InputKind.NUMERIC,
            feature.name in derived_names,
        )
        for feature in fitted.design.features
    ]
    elapsed = [InputColumn(elapsed_column, InputKind.ELAPSED)] if elapsed_column else []
    return [*features, *elapsed, *dates]


def add_codes(
    builder: QueryBuilder, fitted: Fitted, inputs: list[InputColumn], zone_name: str | None
) -> None:
    """Add `cnb_codes`: the number in each value, and its index in the stacked tables.

    `zone_name` defaults to the time zone of the training starts, if they had one.
    """
    if zone_name is None and isinstance(fitted.rules, Dates):
        zone_name = fitted.rules.time_zone
    design, replacements = fitted.design, _select_replacements(fitted, inputs)
    _add_lookup_tables(builder, fitted, inputs, replacements)
    _add_keys(builder, len(inputs), replacements)
    _add_dates(builder, zone_name)

    text_key, derived_join = "k.text_key", ""
    derived_cases = [
        f"WHEN k.input_index = {index} AND k.text_key = '{ABSENT}' THEN x.{column.name}"
        for index, column in enumerate(inputs[: len(design.features)], 1)
        if column.is_optional
    ]
    if derived_cases:
        _add_derived_features(builder)
        text_key = f"CASE {' '.join(derived_cases)} ELSE k.text_key END"
        derived_join = "LEFT JOIN cnb_derived AS x ON x.row_id = k.row_id"
    # A label matches as a number only in plain notation, or in that of a floating-point column.
    mantissa = "REPLACE(REPLACE(text_key, 'e+', ''), 'e-', '')"
    is_plain = f"""SUBSTRING(REPLACE(text_key, '-', ''), 1, 1) NOT IN ('+', '.')
        AND SUBSTRING(text_key, LENGTH(text_key), 1) <> '.'
        AND REPLACE({mantissa}, 'e', '') = {mantissa}"""
    bin_searches = [
        _format_bin_search(feature, rows.start, design.row_count)
        for feature, rows in design.column_spans
    ]
    builder.add_ctes(f"""
        -- Each value's key, and a date as a decimal year.
        cnb_values AS (SELECT k.row_id, k.input_index, k.kind,
            COALESCE(AS_ISO_DATE(d.day_number), {text_key}) AS text_key,
            1970 + d.day_number / {format_float(DAYS_IN_YEAR)} AS decimal_year
            FROM cnb_keys AS k {derived_join}
            LEFT JOIN cnb_dates AS d ON d.row_id = k.row_id AND d.input_index = k.input_index),
        -- Each value as a number, if it is one.
        cnb_numbers AS (SELECT row_id, input_index, text_key,
            CASE WHEN kind <> {InputKind.LABEL} OR ({is_plain})
                THEN COALESCE(decimal_year, AS_NUMBER(text_key)) END AS numeric_value
            FROM cnb_values),
        -- Each value's level. The code {INVALID_CODE} makes the row's predictions NULL.
        cnb_codes AS (SELECT v.row_id, v.input_index, v.numeric_value, COALESCE(s.code, n.code,
            CASE WHEN v.text_key IS NULL THEN i.missing_code
                WHEN i.kind <> {InputKind.NUMERIC} THEN i.unlisted_code
                WHEN v.numeric_value IS NULL THEN {INVALID_CODE}
                ELSE {format_switch("v.input_index", ["0", *bin_searches])} END) AS code
            FROM cnb_numbers AS v
            LEFT JOIN cnb_inputs AS i ON i.input_index = v.input_index
            LEFT JOIN cnb_text_codes AS s
                ON s.input_index = v.input_index AND s.text_key = v.text_key
            LEFT JOIN cnb_number_codes AS n
                ON n.input_index = v.input_index AND n.numeric_value = v.numeric_value)""")


def _add_lookup_tables(
    builder: QueryBuilder, fitted: Fitted, inputs: list[InputColumn], replacements: dict[str, str]
) -> None:
    """Add `cnb_inputs`, `cnb_text_codes` and `cnb_number_codes`."""
    unseen_code, spans = fitted.design.row_count, fitted.design.column_spans
    # The value of the class prior is always missing, and its rows keep each table non-empty.
    input_rows = [(0, 0, 0, 0)]
    text_rows, number_rows = [(0, "?", 0)], [(0, 0.0, 0)]
    for index, column in enumerate(inputs, 1):
        # A column that is no feature is either missing or has the code 0.
        missing_code, unlisted_code, codes = INVALID_CODE, 0, dict[str | float, int]()
        if index <= len(spans):
            feature, rows = spans[index - 1]
            missing_code = rows.stop - 1 if feature.has_missing else unseen_code
            unlisted_code = rows.start + len(feature.labels) if feature.rare else unseen_code
            codes = _map_values_to_codes(feature, rows.start, unseen_code, replacements)
            if column.is_optional:
                codes[ABSENT] = INVALID_CODE
        if column.kind != InputKind.LABEL:
            codes |= dict.fromkeys(filter(None, MISSING_TOKENS), missing_code)
        for placeholder in _list_placeholders(fitted, column.name):
            codes |= dict.fromkeys(_generate_text_keys(placeholder, replacements), missing_code)
            if NUMBER_PATTERN.fullmatch(placeholder):
                codes[float(placeholder)] = missing_code
        input_rows.append((index, int(column.kind), missing_code, unlisted_code))
        text_rows += [(index, key, code) for key, code in codes.items() if isinstance(key, str)]
        number_rows += [(index, key, code) for key, code in codes.items() if isinstance(key, float)]
    kinds = ", ".join(f"{kind} {kind.name.lower()}" for kind in InputKind)
    comment = f"Input 0 is the class prior; the others are those of cnb_columns. Kinds: {kinds}."
    input_columns = ["input_index", "kind", "missing_code", "unlisted_code"]
    builder.add_table("cnb_inputs", comment, pd.DataFrame(input_rows, columns=input_columns))
    text_codes = pd.DataFrame(text_rows, columns=["input_index", "text_key", "code"])
    builder.add_table("cnb_text_codes", "Labels and placeholders.", text_codes)
    number_codes = pd.DataFrame(number_rows, columns=["input_index", "numeric_value", "code"])
    builder.add_table("cnb_number_codes", "Those that are numbers.", number_codes)


def _map_values_to_codes(
    feature: Feature, first_code: int, unseen_code: int, replacements: dict[str, str]
) -> dict[str | float, int]:
    """Return the code of each text key, and of each number that is matched instead of binned."""
    boolean_codes = np.empty(2, np.uint16)
    feature.encode(pd.Series([0.0, 1.0]), first_code, unseen_code, boolean_codes)
    false_code, true_code = boolean_codes.tolist()
    codes: dict[str | float, int] = {"false": false_code, "true": true_code}
    if feature.cuts is not None:
        return codes

    label_keys = list(map(normalize_label, feature.labels))
    if sorted(label_keys) in _BOOLEAN_LABELS:  # a database may load these labels as booleans
        for boolean, key in zip(["false", "true"], sorted(label_keys), strict=True):
            codes[boolean] = first_code + label_keys.index(key)
    for spelling, level in feature.spellings.items():
        if level is not None and isinstance(spelling, str):
            codes |= dict.fromkeys(_generate_text_keys(spelling, replacements), first_code + level)
        elif level is not None:
            codes[spelling] = first_code + level
    return codes | {key: first_code + level for level, key in enumerate(label_keys)}


def _select_replacements(fitted: Fitted, inputs: list[InputColumn]) -> dict[str, str]:
    """Return the replacements, in order, that complete `normalize_label` after an ASCII LOWER.

    They cover the other cases and the decomposed forms of the characters in the model's labels.
    """
    labels = [label for feature in fitted.design.features for label in feature.labels]
    labels += [key for column in inputs for key in _list_placeholders(fitted, column.name)]
    keys = " ".join(map(normalize_label, labels))
    decomposed_keys = unicodedata.normalize("NFD", keys)
    characters = {char for char in map(chr, _CASED_CODE_POINTS) if char.casefold() != char}
    replacements = dict.fromkeys(_WHITESPACE, " ")
    for char in sorted({*filter(str.isalpha, characters), *"".join(labels)}):
        key = unicodedata.normalize("NFKC", char).casefold()
        if key != char and not char.isascii() and (key in keys or key in decomposed_keys):
            replacements[char] = key
    decompositions = {unicodedata.normalize("NFD", char): char for char in sorted(set(keys))}
    for text in sorted(decompositions, key=len, reverse=True):
        if len(text) > 1 and unicodedata.combining(text[-1]):
            replacements[text] = decompositions[text]
    return replacements


def _generate_text_keys(text: str, replacements: dict[str, str]) -> Iterator[str]:
    """Yield the keys that `_add_keys` can compute for a column that holds `text`."""
    text = text.replace("\0", "").encode().lower().decode()
    for old, new in replacements.items():
        text = text.replace(old, new)
    text = re.sub(" +", " ", text)
    yield text
    if re.fullmatch(r"-?\d+", text):
        yield f"{text}.0"
    if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
        yield from (f"{text} 00:00:00", f"{text}t00:00:00")
    elif re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:.*", text):
        yield text.replace(" ", "t")


def _add_keys(builder: QueryBuilder, input_count: int, replacements: dict[str, str]) -> None:
    """Add `cnb_keys`: a row for each value, as `normalize_label` gives it; NULL if it is empty."""

    def format_replace(text: str, old: str, new: str) -> str:
        pattern = f"CHR({ord(old)})" if old < " " else builder.quote_text(old)
        return f"REPLACE({text}, {pattern}, {builder.quote_text(new)})"

    texts = ["NULL", *(f"c.input_{index}" for index in range(1, input_count + 1))]
    text = format_switch("i.input_index", texts) if input_count else "NULLIF('?', '?')"
    text = format_replace(text, "İ", "İ".casefold())  # a Unicode LOWER would drop its dot
    builder.add_ctes(f"""
        -- A row for each value, in lower case.
        cnb_texts_0 AS NOT MATERIALIZED (SELECT c.row_id, i.input_index, i.kind,
            LOWER({text}) AS text_key FROM cnb_columns AS c CROSS JOIN cnb_inputs AS i)""")
    stages = list(batched(replacements.items(), _MAX_NESTED_CALLS, strict=False))
    for index, stage in enumerate(stages):
        text = "text_key"
        for old, new in stage:
            text = format_replace(text, old, new)
        builder.add_ctes(f"""
            -- White space, and other forms of the letters in the labels.
            cnb_texts_{index + 1} AS NOT MATERIALIZED (
                SELECT row_id, input_index, kind, {text} AS text_key FROM cnb_texts_{index})""")
    # To collapse runs of spaces, replace each with "<>", delete every "><", and restore the rest.
    text = "REPLACE(REPLACE(text_key, ' ', CHR(1) || CHR(2)), CHR(2) || CHR(1), '')"
    builder.add_ctes(f"""
        -- The same with single spaces, or NULL if it is empty.
        cnb_keys AS (SELECT row_id, input_index, kind,
            NULLIF(TRIM(REPLACE({text}, CHR(1) || CHR(2), ' ')), '') AS text_key
            FROM cnb_texts_{len(stages)})""")


def _format_bin_search(feature: Feature, first_code: int, unseen_code: int) -> str:
    """Return the code of the bin that holds `v.numeric_value`; 0 for a categorical feature."""
    if feature.cuts is None:
        return "0"
    conditions = [f"<= {format_float(cut)}" for cut in feature.cuts]
    codes = list(range(first_code, first_code + len(feature.labels))) or [unseen_code]
    if feature.limits:
        lower_limit, upper_limit = map(format_float, feature.limits)
        conditions = [f"< {lower_limit}", *conditions, f"<= {upper_limit}"]
        codes = [unseen_code, *codes, unseen_code]
    return format_search("v.numeric_value", conditions, codes)


def _list_placeholders(fitted: Fitted, column: str) -> list[str]:
    """Return the values that the fit treats as missing in `column`, with dates also in ISO form."""
    keys = get_missing_keys(column, fitted.rules.missing if fitted.rules else ()) - {""}
    iso_dates = {str(parse_date(key, "a missing date")) for key in keys if are_dates([key])}
    return sorted(keys | iso_dates)


def _add_dates(builder: QueryBuilder, zone_name: str | None) -> None:
    """Add `cnb_dates`: the local day of each value in `cnb_keys` that is a valid date."""
    has_date_form = "SUBSTRING(REPLACE(text_key, '/', '-'), 1, 10) LIKE '____-__-__'"
    is_candidate = f"kind >= {InputKind.START} OR (kind = {InputKind.NUMERIC} AND {has_date_form})"
    # The Gregorian calendar, in years that start in March.
    year, month = "(y + FLOOR((m - 3) / 12))", "(m - 3 - 12 * FLOOR((m - 3) / 12))"
    leap_days = f"FLOOR({year} / 4) - FLOOR({year} / 100) + FLOOR({year} / 400)"
    # As in Python, a written zone is converted only for a start, and only if the model has a zone.
    needs_conversion, offset = f"REPLACE(zone_text, '{INSTANT_MARK}', '') <> zone_text", "NULL"
    if zone_name is not None:
        needs_conversion += f""" OR (kind = {InputKind.START}
            AND LENGTH(zone_text) > 0 AND zone_text NOT IN ('am', 'pm'))"""
        offset = _format_utc_offset("1440 * written_day + utc_minute", zone_name)
    builder.add_ctes(f"""
        -- Dates as YYYY-MM-DD and a time of day. A birth year is 1 July.
        cnb_date_texts AS (SELECT row_id, input_index, kind, CASE
            WHEN {has_date_form} THEN REPLACE(SUBSTRING(text_key, 1, 10), '/', '-')
            WHEN AS_NUMBER(text_key) BETWEEN 19000000 AND 20999999 THEN SUBSTRING(text_key, 1, 4)
                || '-' || SUBSTRING(text_key, 5, 2) || '-' || SUBSTRING(text_key, 7, 2)
            WHEN kind = {InputKind.BIRTH} AND AS_NUMBER(text_key) BETWEEN 1800 AND 2099
                AND AS_NUMBER(text_key) = AS_NUMBER(SUBSTRING(text_key, 1, 4))
                THEN SUBSTRING(text_key, 1, 4) || '-07-01' END AS date_text,
            CASE WHEN LENGTH(text_key) <= 10 OR AS_NUMBER(text_key) IS NOT NULL THEN '00:00'
                WHEN SUBSTRING(text_key, 11, 1) NOT IN (' ', 't') THEN NULL
                WHEN SUBSTRING(text_key, 13, 1) = ':' THEN '0' || SUBSTRING(text_key, 12, 60)
                ELSE SUBSTRING(text_key, 12, 60) END AS clock
            FROM cnb_keys WHERE AS_FILTER({is_candidate})),
        -- The fields of each date.
        cnb_date_fields AS (SELECT row_id, input_index, kind, date_text,
            AS_NUMBER(SUBSTRING(date_text, 1, 4)) AS y, AS_NUMBER(SUBSTRING(date_text, 6, 2)) AS m,
            AS_NUMBER(SUBSTRING(date_text, 9, 2)) AS d, AS_NUMBER(SUBSTRING(clock, 1, 2)) AS hh,
            AS_NUMBER(SUBSTRING(clock, 4, 2)) AS mi,
            REPLACE(AFTER_CLOCK(clock), ':', '') AS zone_text
            FROM cnb_date_texts WHERE AS_FILTER(SUBSTRING(clock, 3, 1) = ':')),
        -- Days since 1970 as written, and the minutes from that midnight to the time in UTC.
        cnb_days AS (SELECT row_id, input_index, date_text,
            CASE WHEN y BETWEEN 1 AND 9999 AND m BETWEEN 1 AND 12 AND d BETWEEN 1 AND 31
                AND hh BETWEEN 0 AND 23 AND mi BETWEEN 0 AND 59
                THEN 365 * {year} + {leap_days} + FLOOR((153 * {month} + 2) / 5) + d - 719469
                END AS written_day,
            CASE WHEN {needs_conversion} THEN 1 ELSE 0 END AS needs_conversion,
            60 * hh + mi - CASE WHEN zone_text IN ('z', 'utc', 'gmt') THEN 0
                WHEN SUBSTRING(zone_text, 1, 1) IN ('+', '-')
                THEN 60 * AS_NUMBER(SUBSTRING(zone_text, 1, 3))
                + COALESCE(AS_NUMBER(SUBSTRING(zone_text, 1, 1) || SUBSTRING(zone_text, 4, 2)), 0)
                END AS utc_minute
            FROM cnb_date_fields),
        -- The local day of each valid date. A day that its month lacks fails the round trip.
        cnb_dates AS (SELECT row_id, input_index, written_day + CASE WHEN needs_conversion = 0
            THEN 0 ELSE FLOOR((utc_minute + {offset}) / 1440) END AS day_number
            FROM cnb_days WHERE AS_FILTER(AS_ISO_DATE(written_day) = date_text))""")


def _add_derived_features(builder: QueryBuilder) -> None:
    """Add `cnb_derived`: each row's season and age as text, or `ABSENT` for invalid dates."""
    is_start, is_birth = f"k.kind = {InputKind.START}", f"k.kind = {InputKind.BIRTH}"
    # Outside leap years, a birthday on 29 February falls on the 28th.
    leap_day = """CASE WHEN birth_date - 10000 * FLOOR(birth_date / 10000) = 229
        AND FLOOR(start_date / 10000) <> 4 * FLOOR(start_date / 40000) THEN 1 ELSE 0 END"""
    age = f"CAST(FLOOR((start_date - birth_date + {leap_day}) / 10000) AS INT)"
    month = "FLOOR(start_date / 100) - 100 * FLOOR(start_date / 10000)"
    names = " ".join(f"WHEN {i} THEN '{name.lower()}'" for i, name in enumerate(MONTH_NAMES, 1))
    builder.add_ctes(f"""
        -- Each row's start and birth. A placeholder counts as missing.
        cnb_spell_dates AS (SELECT k.row_id,
            MAX(CASE WHEN {is_start} AND s.code IS NULL THEN d.day_number END) AS start_day,
            MAX(CASE WHEN {is_birth} THEN d.day_number END) AS birth_day,
            MAX(CASE WHEN {is_birth} AND (k.text_key IS NULL OR s.code IS NOT NULL)
                THEN 1 ELSE 0 END) AS lacks_birth
            FROM cnb_keys AS k
            LEFT JOIN cnb_dates AS d ON d.row_id = k.row_id AND d.input_index = k.input_index
            LEFT JOIN cnb_text_codes AS s ON s.input_index = k.input_index
                AND s.text_key = COALESCE(AS_ISO_DATE(d.day_number), k.text_key)
            WHERE AS_FILTER(k.kind >= {InputKind.START}) GROUP BY k.row_id),
        -- The same dates as YYYYMMDD.
        cnb_date_numbers AS (SELECT row_id, lacks_birth, start_day - birth_day AS age_days,
            AS_NUMBER(REPLACE(AS_ISO_DATE(start_day), '-', '')) AS start_date,
            AS_NUMBER(REPLACE(AS_ISO_DATE(birth_day), '-', '')) AS birth_date
            FROM cnb_spell_dates),
        -- The features start_month and age_at_start, for a table that lacks them.
        cnb_derived AS (SELECT row_id, CASE {month} {names} ELSE '{ABSENT}' END AS start_month,
            CASE WHEN lacks_birth = 1 AND start_date IS NOT NULL THEN NULL
                WHEN age_days BETWEEN 0 AND {_MAX_AGE_DAYS} THEN CAST({age} AS VARCHAR(9))
                ELSE '{ABSENT}' END AS age_at_start
            FROM cnb_date_numbers)""")


def _format_utc_offset(utc_minute: str, zone_name: str) -> str:
    """Return the zone's offset in minutes at `utc_minute`, an expression for minutes since 1970."""
    time_zone = find_time_zone(str(zone_name))
    if time_zone is None:
        raise InputError(
            f"`time_zone` must be a name such as 'Europe/Stockholm' or 'UTC': found {zone_name!r}."
        )

    def get_offsets(instants: np.ndarray) -> np.ndarray:
        local_times = get_local_times(pd.Series(instants).dt.tz_localize("UTC"), time_zone)
        return np.asarray((local_times - instants) // np.timedelta64(1, "m"))

    days = np.arange(*_ZONE_YEARS, dtype="M8[D]").astype("M8[s]")
    transition_days = days[np.flatnonzero(np.diff(get_offsets(days)))]
    minutes = transition_days[:, None] + np.arange(1, 1_441) * np.timedelta64(1, "m")
    instants = np.append(days[0], minutes)
    offsets = get_offsets(instants)
    indices = np.flatnonzero(np.diff(offsets)) + 1
    conditions = [f"< {minute}" for minute in instants[indices].astype("M8[m]").astype(int)]
    return format_search(utc_minute, conditions, [offsets[0], *offsets[indices]])
