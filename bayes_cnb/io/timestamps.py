"""Parse times of day and time zones, and convert timestamps between zones."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayes_cnb._runtime.errors import InputError, format_invalid_values

_TIME_PATTERN = (
    r"(?:[\st,:]+(?P<colon_time>\d\d?:\d\d(?::\d\d)?)"
    r"|(?P<date_end>\d)[-\st]+(?P<point_time>\d\d?\.\d\d(?:\.\d\d)?))"  # Oracle, Db2
    r"(?:[.,](?P<fraction>\d+))?\s*(?:(?P<meridiem>[ap])\.?m\.?)?"
    r"\s*(?P<zone>(?:[a-z]{0,4}|[a-z]+/[a-z_/]+)\s*(?:[+-]\d\d?:?\d*)?)$"
)
_OFFSET_PATTERN = re.compile(r"[a-z]*\s*([+-])(\d\d?):?([0-5]\d)?")
# Abbreviations with several meanings, such as CST and IST, are absent.
_OFFSET_HOURS = {
    "z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2, "eet": 2,
    "eest": 3, "edt": -4, "est": -5, "mdt": -6, "mst": -7, "pdt": -7, "pst": -8,
}  # fmt: skip
_COMMON_ZONES = (
    "America/Chicago", "America/Denver", "America/Los_Angeles", "America/New_York",
    "Australia/Sydney", "Europe/Athens", "Europe/Berlin", "Europe/London",
)  # fmt: skip
_EVIDENCE_PERIOD = np.array(["1971", "2099"], "M8[us]")  # dates outside it may be placeholders


class WrittenTimestamps(NamedTuple):
    """A column of timestamps as they were written."""

    local_times: np.ndarray
    offsets: np.ndarray  # from UTC; NaT where none is written


def remove_times(texts: pa.Array) -> pa.Array:
    """Return the lower-case `texts` without their times of day and time zones."""
    return pc.replace_substring_regex(texts, _TIME_PATTERN, r"\2")


def parse_times_of_day(
    column: pd.Series, codes: np.ndarray, texts: pa.Array, dates: np.ndarray
) -> WrittenTimestamps:
    """Return each row's timestamp. `codes` index the distinct lower-case `texts` and `dates`."""
    matches = pc.extract_regex(texts, _TIME_PATTERN)
    offsets = np.full(len(texts), np.timedelta64("NaT", "s"))
    if matches.null_count == len(matches):
        return WrittenTimestamps(dates[codes], offsets[codes])

    def get_field(name: str) -> pa.Array:
        return pc.struct_field(matches, name).fill_null("")

    clock_texts = pc.binary_join_element_wise(get_field("colon_time"), get_field("point_time"), "")
    digits = pc.replace_substring_regex(clock_texts, r"^(\d)\D", r"0\1")
    digits = pc.utf8_rpad(pc.replace_substring_regex(digits, r"\D", ""), 6, "0")
    hours, minutes, seconds = np.unravel_index(digits.cast(pa.int64()).to_numpy(), (100, 100, 100))
    meridiems = np.asarray(get_field("meridiem"))
    hours = np.where(meridiems == "", hours, hours % 12 + 12 * ((meridiems == "p") | (hours > 12)))
    seconds_of_day = 3_600 * hours + 60 * minutes + seconds
    if (rows := ((minutes > 59) | (seconds > 60) | (seconds_of_day > 86_400))[codes]).any():
        raise InputError(
            f"column {column.name!r} holds an invalid time of day: "
            f"{format_invalid_values(column[rows])}. Write it like 2024-12-31 23:59:00."
        )
    microseconds = pc.utf8_slice_codeunits(pc.utf8_rpad(get_field("fraction"), 6, "0"), 0, 6)
    local_times = dates + seconds_of_day.astype("m8[s]")
    local_times = local_times + microseconds.cast(pa.int64()).to_numpy().astype("m8[us]")

    zone_names = get_field("zone").dictionary_encode()
    for index, name in enumerate(zone_names.dictionary.to_pylist()):
        if time_zone := find_time_zone(name):
            has_zone = zone_names.indices.to_numpy() == index
            zoned_times = localize(pd.Series(local_times[has_zone]), time_zone)
            offsets[has_zone] = local_times[has_zone] - get_local_times(zoned_times, UTC)
    return WrittenTimestamps(local_times[codes], offsets[codes])


def assign_time_zones(columns: Sequence[WrittenTimestamps]) -> list[pd.Series]:
    """Return datetime columns, in one time zone if any explains all of the written offsets."""
    zoned_columns = [column for column in columns if not np.isnat(column.offsets).all()]
    common_zone = None
    if zoned_columns:
        all_rows = map(np.concatenate, zip(*zoned_columns, strict=True))
        common_zone = _infer_time_zone(WrittenTimestamps(*all_rows))

    def assign_time_zone(column: WrittenTimestamps) -> pd.Series:
        local_times, offsets = column
        if np.isnat(offsets).all():
            return pd.Series(local_times, dtype=np.result_type(local_times, "M8[s]"))
        # In the easternmost of several zones, every local midnight keeps its date.
        time_zone = common_zone or _infer_time_zone(column) or timezone(np.nanmax(offsets).item())
        zoned_times = pd.Series(local_times - offsets).dt.tz_localize(UTC).dt.tz_convert(time_zone)
        if (lacks_offset := np.isnat(offsets) & ~np.isnat(local_times)).any():
            zoned_times[lacks_offset] = localize(pd.Series(local_times)[lacks_offset], time_zone)
        return zoned_times

    return [*map(assign_time_zone, columns)]


def find_time_zone(name: str) -> tzinfo | None:
    """Return the zone for an IANA name, an abbreviation or an offset such as "+01:00", or None."""
    key = name.lower().strip()
    if key in _OFFSET_HOURS:
        return timezone(timedelta(hours=_OFFSET_HOURS[key]))
    if (match := _OFFSET_PATTERN.fullmatch(key)) and int(match[2]) < 24:
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(offset if match[1] == "+" else -offset)
    return _load_time_zones().get(key) if key else None


def get_time_zone_name(column: pd.Series) -> str | None:
    """Return the name of a datetime column's time zone, or None if it has none."""
    time_zone = getattr(getattr(column.dtype, "pyarrow_dtype", column.dtype), "tz", None)
    return time_zone and str(pa.array(column.iloc[:0]).type.tz)


def get_local_times(column: pd.Series, time_zone: tzinfo | None = None) -> np.ndarray:
    """Return a datetime column as naive times in `time_zone`, by default its own.

    A column that has no time zone is returned as it is written.
    """
    times = pa.array(column)  # pandas would overflow on a placeholder such as 9999-12-31 23:59
    if getattr(times.type, "tz", None):
        zoned_type = pa.timestamp(times.type.unit, time_zone or times.type.tz)
        times = pc.local_timestamp(times.cast(zoned_type))
    return np.asarray(times)


def localize(column: pd.Series, time_zone: tzinfo) -> pd.Series:
    """Return naive times in `time_zone`. A repeated hour is read as its first occurrence."""
    name = pa.timestamp("s", time_zone).tz
    times = pc.assume_timezone(pa.array(column), name, ambiguous="earliest", nonexistent="latest")
    return times.to_pandas().set_axis(column.index)


@cache
def _load_time_zones() -> dict[str, ZoneInfo]:
    """Return the IANA zones by lower-case name, those with the most widely shared rules first."""
    names = sorted(
        available_timezones(), key=lambda name: (not name.startswith(_COMMON_ZONES), name)
    )
    return {name.lower(): ZoneInfo(name) for name in names}


def _infer_time_zone(timestamps: WrittenTimestamps) -> tzinfo | None:
    """Return a fixed offset or the first IANA zone that gives every written offset, or None."""
    instants = timestamps.local_times - timestamps.offsets
    is_evidence = (instants > _EVIDENCE_PERIOD[0]) & (instants < _EVIDENCE_PERIOD[1])
    local_times, instants = timestamps.local_times[is_evidence], instants[is_evidence]
    offsets, first_rows = np.unique(timestamps.offsets[is_evidence], return_index=True)
    if len(offsets) < 2:
        return timezone(offsets[0].item()) if len(offsets) else None
    utc_times = pd.Series(instants).dt.tz_localize(UTC)
    samples: list[datetime] = [time.to_pydatetime() for time in utc_times[first_rows]]
    for time_zone in _load_time_zones().values():
        sample_offsets = [time.astimezone(time_zone).utcoffset() for time in samples]
        is_candidate = sample_offsets == offsets.tolist()
        if is_candidate and (get_local_times(utc_times, time_zone) == local_times).all():
            return time_zone
    return None
