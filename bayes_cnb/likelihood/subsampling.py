"""Deterministic subsamples of a likelihood, invariant to the order and naming of the data."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from bayes_cnb.features.cells import Cells, compute_sampling_keys, hash_codes, subsample_cells
from bayes_cnb.likelihood.censored import Likelihood

_SUBSAMPLE_CELLS, _INFORMATION_CELLS = 12_000, 6_000
_GROUPED_SUBSAMPLE_CELLS = 60_000


class SamplingKeys(NamedTuple):
    levels: np.ndarray  # a hash of each level's outcomes
    cells: np.ndarray  # a pseudo-random uniform number for each cell


class Patterns(NamedTuple):
    """The distinct combinations of levels."""

    codes: np.ndarray  # features by patterns
    indices: np.ndarray  # the pattern of each row

    @classmethod
    def from_codes(cls, codes: np.ndarray) -> Self:
        """Return the patterns among the columns of `codes`."""
        indices, hashes = pd.factorize(hash_codes(codes))
        representatives = np.empty(len(hashes), int)
        representatives[indices] = np.arange(len(indices))
        return cls(codes.take(representatives, axis=1), indices)


def get_patterns(likelihood: Likelihood) -> Patterns:
    """Return the cached patterns of the cells."""
    cache = likelihood.sampling_cache
    if "patterns" not in cache:
        cache["patterns"] = Patterns.from_codes(likelihood.cells.codes)
    return cache["patterns"]


def get_information_sample(likelihood: Likelihood) -> Likelihood:
    """Return the cached subsample for an information matrix: a larger one if patterns repeat."""
    subsample = _get_cached_subsample(likelihood, _INFORMATION_CELLS)
    if get_patterns(subsample).codes.shape[1] > 0.7 * len(subsample.cells):
        return subsample
    return _get_cached_subsample(likelihood, _GROUPED_SUBSAMPLE_CELLS)


def get_sampling_keys(likelihood: Likelihood) -> SamplingKeys:
    """Return the cached keys that determine all subsamples of `likelihood`."""
    cache = likelihood.sampling_cache
    if "keys" not in cache:
        row_count = int(likelihood.bounds[-1])
        keys = compute_sampling_keys(likelihood.cells, likelihood.outcomes.outcome, row_count)
        cache["keys"] = SamplingKeys(*keys)
    return cache["keys"]


def get_subsample(likelihood: Likelihood) -> Likelihood:
    """Return a cached subsample that is large enough to screen the columns."""
    return _get_cached_subsample(likelihood, _SUBSAMPLE_CELLS)


def draw_subsample(
    likelihood: Likelihood, size: int, level_weights: np.ndarray | None = None
) -> Likelihood:
    """Return a Horvitz-Thompson estimate of `likelihood` from about `size` cells.

    If `level_weights` is given, rare levels are oversampled.
    """
    if len(likelihood.cells) <= size:
        return likelihood
    cell_keys = get_sampling_keys(likelihood).cells
    indices, cells, scale = subsample_cells(likelihood.cells, cell_keys, size, level_weights)
    return replace(
        likelihood,
        cells=cells,
        weight_scale=likelihood.weight_scale * scale,
        precomputed_outcomes=likelihood.outcomes.select_cells(indices),
    )


def replace_codes(likelihood: Likelihood, codes: np.ndarray, bounds: np.ndarray) -> Likelihood:
    """Return the likelihood of the same spells with other features, reusing any sampling keys."""
    cells = Cells(codes, likelihood.cells.spells)
    recoded = replace(
        likelihood, cells=cells, bounds=bounds, precomputed_outcomes=likelihood.outcomes
    )
    keys = likelihood.sampling_cache.get("keys")
    if keys is not None and bounds[-1] >= likelihood.bounds[-1]:
        level_keys = np.pad(keys.levels, (0, bounds[-1] - len(keys.levels)))
        recoded.sampling_cache["keys"] = SamplingKeys(level_keys, keys.cells)
    return recoded


def _get_cached_subsample(likelihood: Likelihood, size: int) -> Likelihood:
    cache = likelihood.sampling_cache
    if size not in cache:
        cache[size] = draw_subsample(likelihood, size, likelihood.level_weights)
    return cache[size]
