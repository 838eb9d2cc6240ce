"""Aggregate equal rows into weighted cells, and subsample cells independently of their order."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
import pandas as pd

from bayes_cnb._runtime.compilation import (
    Codes,
    Hashes,
    Indices,
    Mask,
    Vector,
    compile_kernel,
    inline_kernel,
    readonly_array,
    writable_array,
)
from bayes_cnb._runtime.threads import map_in_threads, split_rows
from bayes_cnb.spells.spells import Spells

_MIN_SAMPLE_PER_LEVEL = 60  # expected spells of each level in a stratified subsample
_MAX_SORTED_CELLS = 50_000
_HASH_BLOCK_SIZE = 2_048


@dataclass(frozen=True)
class Cells:
    """Weighted spells with the codes of their features."""

    codes: np.ndarray  # uint16, features by cells
    spells: Spells

    def __len__(self) -> int:
        return len(self.spells)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        if isinstance(rows, slice):
            return type(self)(np.ascontiguousarray(self.codes[:, rows]), self.spells[rows])
        indices = np.flatnonzero(rows) if rows.dtype == bool else rows
        return type(self)(self.codes.take(indices, axis=1), self.spells[indices])

    def sum_by_level(self, values: np.ndarray, row_count: int) -> np.ndarray:
        """Return the sum of the cells' `values` for each code, with the grand total at index 0."""
        values = np.ascontiguousarray(values, float)

        def sum_chunk(chunk: slice) -> np.ndarray:
            # The extra element receives the unseen code.
            return _sum_by_code(self.codes, values, chunk.start, chunk.stop, row_count + 1)

        totals = np.sum(map_in_threads(sum_chunk, _split_cells(len(self))), axis=0)
        totals[0] = values.sum()
        return totals[:row_count]

    def find_unique(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of the first cell in each set of equal cells, and the inverse index."""
        return np.unique(self.compute_hashes(), return_index=True, return_inverse=True)[1:]

    def compute_fingerprint(self, feature_count: int) -> float:
        """Return an order-independent checksum of the spells and their first features."""
        cells = Cells(self.codes[:feature_count], replace(self.spells, person=None))
        chunks = (cells[rows] for rows in split_rows(len(self), 1_000_000))
        return float(
            sum((chunk.compute_hashes() >> np.uint64(40)) @ chunk.spells.weight for chunk in chunks)
        )

    def compute_hashes(self) -> np.ndarray:
        """Return a 64-bit hash of each cell's codes and spell, excluding the weight."""
        spells = self.spells
        duration_bits = np.ascontiguousarray(spells.duration).view(np.uint64)
        events = np.ascontiguousarray(spells.event)
        entry_bits = tags = np.empty(0, np.uint64)  # empty stands for all zeros
        if spells.entry is not None:
            entry_bits = np.ascontiguousarray(spells.entry).view(np.uint64)
        if spells.exit is not None:
            tags = spells.exit.astype(np.uint64)
        if spells.person is not None:
            tags = (spells.person << np.uint64(8)) + (tags if len(tags) else np.uint64(0))
        if spells.duration_lower is not None:
            bound_hashes = pd.util.hash_array(spells.duration_lower) * spells.is_interval
            tags = bound_hashes + (tags if len(tags) else np.uint64(0))
        hashes = np.empty(len(self), np.uint64)

        def hash_chunk(chunk: slice) -> None:
            outcome_arrays = (duration_bits, events, entry_bits, tags)
            _hash_cells(self.codes, *outcome_arrays, chunk.start, chunk.stop, hashes)

        map_in_threads(hash_chunk, _split_cells(len(self)))
        return hashes


def merge_cells(cells: Cells, min_reduction: float = 0.0) -> Cells:
    """Merge equal cells by summing their weights.

    A large input is returned as it is if merging removes at most the fraction `min_reduction`.
    """
    hashes = cells.compute_hashes()
    first_indices, weights = _group_by_hash(hashes, np.ascontiguousarray(cells.spells.weight))
    if len(first_indices) <= _MAX_SORTED_CELLS:
        # A canonical order makes even rounding errors independent of the order of the input.
        order = np.argsort(hashes[first_indices])
        first_indices, weights = first_indices[order], weights[order]
    elif len(first_indices) >= (1 - min_reduction) * len(cells):
        return cells
    del hashes
    codes = np.empty((len(cells.codes), len(first_indices)), np.uint16)

    def copy_codes(feature: int) -> None:
        np.take(cells.codes[feature], first_indices, out=codes[feature], mode="clip")

    map_in_threads(copy_codes, range(len(codes)), len(first_indices))
    return Cells(codes, replace(cells.spells[first_indices], weight=weights))


def concatenate_cells(batches: Iterable[Cells], feature_count: int, max_cell_count: int) -> Cells:
    """Copy each batch into preallocated arrays as it arrives, so that none is held twice."""
    codes = np.empty((feature_count, max_cell_count), np.uint16)
    fields: dict[str, np.ndarray] = {}
    cell_count = 0
    for batch in batches:
        rows = slice(cell_count, cell_count + len(batch))
        cell_count = rows.stop
        codes[:, rows] = batch.codes
        for name, values in vars(batch.spells).items():
            if values is not None:
                fields.setdefault(name, np.zeros(max_cell_count, values.dtype))[rows] = values
    # Compact in place to a contiguous array.
    packed_codes = codes.ravel()[: feature_count * cell_count].reshape(feature_count, cell_count)
    for feature in range(feature_count):
        packed_codes[feature] = codes[feature, :cell_count]
    return Cells(packed_codes, Spells(**fields)[:cell_count])


def compute_sampling_keys(
    cells: Cells, outcomes: np.ndarray, row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a key for each level, and a pseudorandom uniform key in (0, 1) for each cell.

    A level's key depends only on the outcomes of its spells, and a cell's key on its outcome and
    level keys. A subsample is therefore invariant to the order of rows, columns and levels.
    """
    # Sums of integers this small are exact, and so independent of the order.
    outcome_keys = np.random.RandomState(0).randint(2**20, size=2**16).astype(float)
    weighted_keys = outcome_keys[outcomes]
    for chunk in split_rows(len(cells)):
        weights = cells.spells.weight[chunk]
        weighted_keys[chunk] *= np.where(weights == np.rint(weights), weights, 1)
    level_keys = cells.sum_by_level(weighted_keys, row_count)

    code_keys = np.append(level_keys, 0).astype(np.uint64)
    duration_bits = np.ascontiguousarray(cells.spells.duration).view(np.uint64)
    cell_keys = np.empty(len(cells), np.float32)

    def fill_chunk(chunk: slice) -> None:
        _fill_cell_keys(
            cells.codes, outcomes, duration_bits, code_keys, chunk.start, chunk.stop, cell_keys
        )

    map_in_threads(fill_chunk, _split_cells(len(cells)))
    return level_keys, cell_keys


def hash_codes(codes: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each column of `codes`."""
    zeros = np.zeros(codes.shape[1])
    return Cells(np.ascontiguousarray(codes), Spells(zeros, zeros > 0, zeros)).compute_hashes()


def subsample_cells(
    cells: Cells, cell_keys: np.ndarray, size: int, level_weights: np.ndarray | None
) -> tuple[np.ndarray, Cells, float]:
    """Draw a Poisson sample of about `size` spells, with probability proportional to weight.

    Return the selected indices, those cells reweighted, and the multiplier that scales their
    weights to the full data. If `level_weights` is given, rare levels are oversampled.
    """
    weights = np.ascontiguousarray(cells.spells.weight)
    rate = size / weights.sum()
    boosts = np.ones(1)
    if level_weights is not None:
        boosts = _MIN_SAMPLE_PER_LEVEL / rate / np.where(level_weights > 0, level_weights, np.inf)
    indices, sample_weights = _select_cells(
        cells.codes, weights, cell_keys, rate, np.append(boosts, 1.0)
    )
    sample = cells[indices]
    return indices, Cells(sample.codes, replace(sample.spells, weight=sample_weights)), 1 / rate


def _split_cells(cell_count: int) -> list[slice]:
    return split_rows(cell_count, max(100_000, cell_count // 8 + 1))


@inline_kernel
def _mix_hash(state: np.uint64, value: np.uint64) -> np.uint64:
    state = (state ^ np.uint64(value)) * np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ / golden ratio
    return state ^ (state >> np.uint64(32))


@compile_kernel
def _hash_cells(
    codes: Codes,
    duration_bits: Hashes,
    events: Mask,
    entry_bits: Hashes,
    tags: Hashes,
    start: int,
    stop: int,
    out: Annotated[np.ndarray, writable_array("uint64")],
) -> None:
    """Hash the cells start:stop into `out`. `tags` packs each cell's person, exit and bound."""
    for offset in range(start, stop, _HASH_BLOCK_SIZE):
        block = slice(offset, min(offset + _HASH_BLOCK_SIZE, stop))
        hashes = out[block]
        for i in range(len(hashes)):
            state = _mix_hash(np.uint64(1), duration_bits[offset + i])
            state = _mix_hash(state, events[offset + i])
            entry = entry_bits[offset + i] if len(entry_bits) else np.uint64(0)
            hashes[i] = _mix_hash(state, entry)
        for feature in range(len(codes)):  # the outer loop, so that the inner one is vectorised
            block_codes = codes[feature][block]
            for i in range(len(hashes)):
                hashes[i] = _mix_hash(hashes[i], block_codes[i])
        for i in range(len(hashes)):
            hashes[i] = _mix_hash(hashes[i], tags[offset + i] if len(tags) else np.uint64(0))


@compile_kernel
def _group_by_hash(hashes: Hashes, weights: Vector) -> tuple[np.ndarray, np.ndarray]:
    """Return the first index and the total weight of each distinct hash, by open addressing."""
    capacity = 2 ** int(np.log2(len(hashes) + 1) + 2)
    slots = np.full(capacity, -1, np.int32)  # group indices; −1 is empty
    first_indices = np.empty(len(hashes), np.int64)
    totals = np.empty(len(hashes))
    group_count = 0
    for cell in range(len(hashes)):
        slot = np.int64(hashes[cell] >> np.uint64(1)) & (capacity - 1)
        while slots[slot] >= 0 and hashes[first_indices[slots[slot]]] != hashes[cell]:
            slot = (slot + 1) & (capacity - 1)
        if slots[slot] < 0:
            slots[slot] = group_count
            first_indices[group_count] = cell
            totals[group_count] = weights[cell]
            group_count += 1
        else:
            totals[slots[slot]] += weights[cell]
    return first_indices[:group_count], totals[:group_count]


@compile_kernel
def _sum_by_code(
    codes: Codes, values: Vector, start: int, stop: int, code_count: int
) -> np.ndarray:
    totals = np.zeros(code_count)
    for cell in range(np.uint64(start), np.uint64(stop)):
        for feature in range(len(codes)):
            totals[codes[feature, cell]] += values[cell]
    return totals


@compile_kernel
def _fill_cell_keys(
    codes: Codes,
    outcomes: Indices,
    duration_bits: Hashes,
    code_keys: Hashes,
    start: int,
    stop: int,
    out: Annotated[np.ndarray, writable_array("float32")],
) -> None:
    code_hashes = np.empty(len(code_keys), np.uint64)
    for code in range(len(code_keys)):
        code_hashes[code] = _mix_hash(_mix_hash(np.uint64(1), code_keys[code]), np.uint64(0))
    for cell in range(np.uint64(start), np.uint64(stop)):
        state = np.uint64(0)
        for feature in range(len(codes)):  # a sum does not depend on the order of the features
            state += code_hashes[codes[feature, cell]]
        state = _mix_hash(state, outcomes[cell])
        state = _mix_hash(state, duration_bits[cell])
        state = _mix_hash(state, np.uint64(0))
        out[cell] = (np.int64(state >> np.uint64(40)) + 0.5) / 2**24


@compile_kernel
def _select_cells(
    codes: Codes,
    weights: Vector,
    cell_keys: Annotated[np.ndarray, readonly_array("float32")],
    rate: float,
    boosts: Vector,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells whose key is below their inclusion probability, and their new weights.

    A new weight is the Horvitz-Thompson weight times `rate`.
    """
    indices = np.empty(len(weights), np.int64)
    sample_weights = np.empty(len(weights))
    count, max_boost = 0, boosts.max()
    for cell in range(len(weights)):
        base_probability = rate * weights[cell]
        if cell_keys[cell] < max_boost * base_probability:
            boost = 1.0
            for feature in range(len(codes) if max_boost > 1 else 0):
                boost = max(boost, boosts[codes[feature, cell]])
            if cell_keys[cell] < boost * base_probability:
                indices[count] = cell
                sample_weights[count] = max(base_probability, 1 / boost)
                count += 1
    return indices[:count].copy(), sample_weights[:count].copy()
