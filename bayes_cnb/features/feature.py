"""A feature: the mapping from one column's values to levels."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from bayes_cnb._runtime.compilation import Indices, OutputIndices, Vector, compile_kernel
from bayes_cnb.io.columns import encode_labels, look_up_label, normalize_label, to_numbers

MISSING_LEVEL, OTHER_LEVEL = "(missing)", "(other)"
NUMBER_PATTERN = re.compile(r"-?\d+(\.\d+)?")

_BLOCK_SIZE = 256  # rows whose binary searches are interleaved


@dataclass(frozen=True)
class Feature:
    """A categorical feature, or a numeric one in right-closed bins if `cuts` is set.

    The levels are the `labels`, then "(other)" if `rare`, then "(missing)" if `has_missing`.
    The field names are keys of saved models.
    """

    name: str
    labels: list[str]
    has_missing: bool
    ordered: bool = False
    cuts: list[float] | None = None
    centres: list[float] | None = None  # a representative value in each bin
    limits: list[float] | None = None  # a value outside this range is encoded as unseen
    rare: float = 0.0  # the fraction of spells whose label is pooled into "(other)"

    def __len__(self) -> int:
        return len(self.labels) + bool(self.rare) + self.has_missing

    @cached_property
    def levels(self) -> list[str]:
        levels = [*self.labels]
        for name in [OTHER_LEVEL] * bool(self.rare) + [MISSING_LEVEL] * self.has_missing:
            while name in self.labels:
                name = f"({name})"
            levels.append(name)
        return levels

    @property
    def example_values(self) -> pd.Series:
        """For each level, a value that encodes to it."""
        unlisted_labels = ["\n?"] if self.rare else []  # no label starts with white space
        values = [*(self.centres or self.labels), *unlisted_labels, None]
        return pd.Series(values[: len(self)])

    @cached_property
    def spellings(self) -> dict[str | float, int | None]:
        """The level index of each label, normalised label and number, in order of precedence."""
        level_indices: dict[str | float, int | None] = {}
        for level_index, label in enumerate(self.labels):
            level_indices[label] = level_indices[normalize_label(label)] = level_index
            # A spreadsheet turns the code 07 into 7. A number that two labels share is ambiguous.
            if NUMBER_PATTERN.fullmatch(label):
                number = float(label)
                level_indices[number] = None if number in level_indices else level_index
        return level_indices

    def encode(self, column: pd.Series, first_code: int, unseen_code: int, out: np.ndarray) -> None:
        """Fill `out` with `first_code` + each row's level index, or else `unseen_code`."""
        missing_code = first_code + len(self) - 1 if self.has_missing else unseen_code
        if self.cuts is not None:
            lower_limit, upper_limit = self.limits or (-np.inf, np.inf)
            cuts = [np.nextafter(lower_limit, -np.inf), *self.cuts, upper_limit]
            bin_codes = range(first_code, first_code + len(self.labels))
            lookup = [unseen_code, *bin_codes, unseen_code, missing_code]
            bin_values(to_numbers(column), cuts, lookup, out)
            return
        unlisted_code = first_code + len(self.labels) if self.rare else unseen_code

        def get_code(label: str) -> int:
            if not label:
                return missing_code
            level_index = self._find_level(label)
            return unlisted_code if level_index is None else first_code + level_index

        label_indices, labels = encode_labels(column)
        codes = np.array([*map(get_code, labels), missing_code], np.uint16)
        np.take(codes, label_indices, out=out, mode="wrap")  # a missing value has the index −1

    def _find_level(self, label: str) -> int | None:
        if label in self.spellings:
            return self.spellings[label]
        key = normalize_label(label)
        numeric_match = self.spellings.get(float(key)) if NUMBER_PATTERN.fullmatch(key) else None
        return look_up_label(self.spellings, label, numeric_match)


def bin_values(values: np.ndarray, cuts: list[float], codes: list[int], out: np.ndarray) -> None:
    """Fill `out` with codes[the number of cuts below the value], or the last code for NaN."""
    _bin_values(values, np.array(cuts, float), np.array(codes, np.uint16), out)


@compile_kernel
def _bin_values(values: Vector, cuts: Vector, codes: Indices, out: OutputIndices) -> None:
    # A branchless binary search, on one block of rows at a time so that their loads overlap.
    padded_size = 2 ** int(np.log2(len(cuts)) + 1)
    padded_cuts = np.full(padded_size, np.inf)
    padded_cuts[: len(cuts)] = cuts
    bins = np.empty(_BLOCK_SIZE, np.uint64)
    for start in range(0, len(values), _BLOCK_SIZE):
        block = values[start : start + _BLOCK_SIZE]
        step = np.uint64(padded_size // 2)
        bins[:] = 0
        while step:
            for i in range(len(block)):
                bins[i] += step * np.uint64(block[i] > padded_cuts[bins[i] + step - np.uint64(1)])
            step >>= np.uint64(1)
        for i in range(len(block)):
            out[start + i] = codes[-1] if np.isnan(block[i]) else codes[bins[i]]
