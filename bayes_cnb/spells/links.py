"""Link each row to the subject's other rows: the episodes of its spell, and the earlier spells.

A first pass over the table computes the links. They are then attached as columns, so that every
batch can be read independently.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise
from operator import add
from typing import Annotated, Any, NamedTuple

import numba
import numpy as np
import pandas as pd

from bayes_cnb._runtime.compilation import compile_kernel, writable_array
from bayes_cnb._runtime.errors import InputError
from bayes_cnb.io.columns import get_column, mask_missing_values, match_column_name
from bayes_cnb.io.frames import is_batched, is_dask, map_batches
from bayes_cnb.io.table import TableFile
from bayes_cnb.spells import validation
from bayes_cnb.spells.periods import (
    CONTINUED,
    INCOMPLETE,
    LINK_PREFIX,
    MERGED,
    OVERLAPPING,
    read_periods,
)
from bayes_cnb.spells.schema import DateSchema
from bayes_cnb.spells.spells import (
    IndexEntries,
    SubjectIndex,
    SubjectIndexBuilder,
    hash_labels,
    hash_rows,
)
from bayes_cnb.spells.time_units import format_day


class TableScan(NamedTuple):
    """The result of a first pass over a table's dates."""

    subject_index: SubjectIndex | None  # of the valid rows; None if the schema has no id
    invalid_subjects: np.ndarray  # the indexed subjects that have an invalid row
    statistics: validation.DateStatistics
    order_checksums: list[int]  # of the sequence of ids in each batch


class Links(NamedTuple):
    """The link columns, with one element per table row."""

    role: np.ndarray
    days_since_origin: np.ndarray  # from the start of the spell to that of this episode
    end_shift: np.ndarray  # added to the end date, to cover the episodes merged into this row
    group_shift: np.ndarray  # added to the code group, to give that of the last merged episode
    past_spell_count: np.ndarray
    past_spell_days: np.ndarray
    days_since_last_spell: np.ndarray


_LINK_DTYPES = ("int8", "float64", "float64", "int16", "uint16", "uint16", "uint16")
_ROW_DTYPES = ("uint32", "int32", "float64", "float64", "int16", "boolean", "uint64")
_MAX_UINT16 = 65_535


def scan_table(table: Any, schema: DateSchema, merge_episodes: bool = False) -> TableScan:
    """Run the first pass. Only `merge_episodes` needs columns beyond `schema.columns`."""
    if isinstance(table, TableFile) and not merge_episodes:
        table = replace(table, columns=schema.columns, exclude=())
    elif is_dask(table) and not merge_episodes:
        table = table[[*{match_column_name(table.columns, name) for name in schema.columns}]]
    scan = partial(_scan_batch, schema, merge_episodes)
    results = map_batches(table, scan, "reading dates") if is_batched(table) else [scan(table)]
    builder, statistics, checksums = SubjectIndexBuilder(), [], []
    for entries, batch_statistics in results:
        statistics.append(batch_statistics)
        if entries is not None:
            builder.add(entries)
            checksums.append(_compute_order_checksum(entries.columns["person"]))
    index, invalid_subjects = None, np.empty(0, np.int32)
    if schema.id:
        index = builder.build()
        invalid_subjects = index["person"][index["invalid"]]
        index = index.select_rows(~index["invalid"]) if len(invalid_subjects) else index
    return TableScan(index, invalid_subjects, reduce(add, statistics), checksums)


def needs_links(schema: DateSchema) -> bool:
    """Return whether a row's features, clock or validity depend on the subject's other rows."""
    uses_other_rows = schema.continue_codes or "history" in schema.derive or schema.set_aside
    return schema.id is not None and bool(uses_other_rows)


def link_table[SchemaT: DateSchema](
    table: Any, schema: SchemaT, scan: TableScan
) -> tuple[Any, SchemaT]:
    """Validate the subjects of `scan`; return `table` with any links, and the completed schema."""
    index = scan.subject_index
    if index is not None:
        validation.validate_subjects(index, schema)
    if index is None or not needs_links(schema):
        return table, schema
    if "history" in schema.derive and schema.register_start is None:
        start_days = scan.statistics.start_counts.index
        first_start = format_day(start_days.min()) if len(start_days) else schema.extract_date
        schema = replace(schema, register_start=schema.window_start or first_start)
    links = _compute_links(index, scan.invalid_subjects, schema)
    if isinstance(table, TableFile):
        return _LinkedFile(table, links), schema
    if not is_dask(table):
        return table.assign(**links), schema
    import dask
    import dask.dataframe as dd

    offsets = np.cumsum([0, *map(len, index.row_labels)])
    partition_links = [_slice_links(links, start, stop) for start, stop in pairwise(offsets)]
    attach = dask.delayed(partial(_attach_to_partition, schema))
    partitions = map(attach, table.to_delayed(), partition_links, scan.order_checksums, strict=True)
    meta = table._meta.assign(**_slice_links(links, 0, 0))
    return dd.from_delayed([*partitions], meta, table.divisions, verify_meta=False), schema


def _scan_batch(
    schema: DateSchema, merge_episodes: bool, frame: pd.DataFrame
) -> tuple[IndexEntries | None, validation.DateStatistics]:
    periods = read_periods(frame, schema)
    extra_columns = {"invalid": periods.invalid_rows.mask}
    if merge_episodes:
        names = (schema.start, schema.end, schema.exit, schema.id)
        episode_columns = [match_column_name(periods.frame.columns, str(name)) for name in names]
        extra_columns["feature_hash"] = hash_rows(periods.frame.drop(columns=episode_columns))
    entries = periods.build_index_entries(**extra_columns) if schema.id else None
    return entries, periods.compute_statistics()


@dataclass(frozen=True)
class _LinkedFile:
    """The batches of a file, each with its slice of the link columns."""

    file: TableFile
    links: dict[str, np.ndarray]

    def __iter__(self) -> Iterator[pd.DataFrame]:
        offset = 0
        for frame in self.file:
            yield frame.assign(**_slice_links(self.links, offset, offset + len(frame)))
            offset += len(frame)


def _slice_links(links: dict[str, np.ndarray], start: int, stop: int) -> dict[str, np.ndarray]:
    return {name: values[start:stop] for name, values in links.items()}


def _attach_to_partition(
    schema: DateSchema, frame: pd.DataFrame, links: dict[str, np.ndarray], expected_checksum: int
) -> pd.DataFrame:
    id_frame = mask_missing_values(get_column(frame, str(schema.id)).to_frame(), schema.missing)
    if _compute_order_checksum(hash_labels(id_frame.iloc[:, 0])) != expected_checksum:
        raise InputError(
            "the row order of this Dask DataFrame changes each time that it is computed. "
            "Call persist() on it first."
        )
    return frame.assign(**links)


def _compute_order_checksum(id_hashes: np.ndarray) -> int:
    return int(id_hashes @ np.arange(1, len(id_hashes) + 1, dtype=np.uint64))


def _compute_links(
    index: SubjectIndex, invalid_subjects: np.ndarray, schema: DateSchema
) -> dict[str, np.ndarray]:
    """Return the link columns that `schema` needs, by column name."""
    # Zero pages are allocated on first write, so only subjects with several rows use memory.
    links = Links(*(np.zeros(index.row_count, dtype) for dtype in _LINK_DTYPES))
    start, end = (index[name].astype(float, copy=False) for name in ("start", "end"))
    hashes = index.columns.get("feature_hash", np.empty(0, np.uint64))  # if empty, none is merged
    position, person = index["position"], index["person"]
    _fill_links((position, person, start, end, index["group"], index["continues"], hashes), links)

    names = ["role"]
    if schema.continue_codes:
        subjects_with_gaps = person[:-1][validation.find_episode_gaps(index)]
        is_incomplete = np.isin(person, np.append(invalid_subjects, subjects_with_gaps))
        links.role[position[is_incomplete]] = INCOMPLETE
        names += ["days_since_origin", "end_shift", "group_shift"]
    if "history" in schema.derive:
        names += ["past_spell_count", "past_spell_days", "days_since_last_spell"]
    return {LINK_PREFIX + name: getattr(links, name) for name in names}


@compile_kernel
def _fill_links(
    rows: Annotated[tuple, numba.types.Tuple([*map(writable_array, _ROW_DTYPES)])],
    links: Annotated[Links, numba.types.NamedTuple([*map(writable_array, _LINK_DTYPES)], Links)],
) -> None:
    """Visit each subject's rows in time order, so that a row's history uses earlier rows only.

    Consecutive episodes with equal features are merged into the first of them, the `head`, which
    takes the end date and exit code of the last.
    """
    position, person, start, end, group, continues, feature_hash = rows
    previous = head = past_count = 0
    origin = past_days = gap_days = 0.0
    for i in range(len(position)):
        row = position[i]
        if i == 0 or person[i] != person[i - 1]:
            previous = head = i
            origin = start[i]
            past_count, past_days, gap_days = 0, 0.0, 0.0
            continue
        has_same_dates = start[i] == start[previous] and end[i] == end[previous]
        if (has_same_dates and not continues[previous]) or start[i] < end[previous]:
            links.role[row] = OVERLAPPING
            continue
        if not continues[previous]:  # a new spell
            past_count += 1
            past_days += end[previous] - origin
            gap_days = start[i] - end[previous]
            head, origin = i, start[i]
        # A zero-length episode has no time at risk, so it is merged whatever its features.
        elif len(feature_hash) and (feature_hash[i] == feature_hash[head] or start[i] == end[i]):
            links.role[row] = MERGED
            links.end_shift[position[head]] = end[i] - end[head]
            links.group_shift[position[head]] = group[i] - group[head]
        else:
            links.role[position[head]] = CONTINUED
            links.end_shift[position[head]] = start[i] - end[head]
            head = i
        if origin != start[i]:
            links.days_since_origin[row] = start[i] - origin
        links.past_spell_count[row] = min(past_count, _MAX_UINT16)
        links.past_spell_days[row] = min(past_days, _MAX_UINT16)
        links.days_since_last_spell[row] = min(gap_days, _MAX_UINT16)
        previous = i
