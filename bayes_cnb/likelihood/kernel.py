"""Compiled loops over cells: the log-likelihood, its gradient, and class probabilities.

Shared parameters, with the class axis padded to whole vectors:

    factors          (rows + 1, classes)   `KernelTables.factors`
    log_factors      (rows + 1, classes)   `KernelTables.log_factors`
    codes            (features, cells)     each cell's row of each table
    outcome_weights  (outcomes, classes)   the weights of equation (allowed)
    outcome          (cells,)              the row of `outcome_weights` for each cell's outcome
    entry            (cells,)              the row for its entry; empty without delayed entry

`k` indexes classes, and `i` indexes the cells of a block. Cell indices are unsigned, which
removes Numba's check for negative indices.
"""

from typing import Any

import numpy as np

from bayes_cnb._runtime.compilation import (
    Codes,
    Float32Matrix,
    Indices,
    Matrix,
    OutputFloat32Matrix,
    OutputMatrix,
    OutputVector,
    Vector,
    compile_kernel,
    inline_kernel,
)
from bayes_cnb.likelihood.simd import (
    broadcast_scalar,
    get_lane_count,
    load_vector,
    store_vector,
    sum_lanes,
)

# Smaller products are recomputed from logarithms, which are clipped at the _MIN_LOG values.
_MIN_PRODUCT_FLOAT64, _MIN_PRODUCT_FLOAT32 = 1e-150, 1e-30
_MIN_LOG_FLOAT64, _MIN_LOG_FLOAT32 = -600.0, -45.0
_MIN_NORMALIZER = 1e-100
_BLOCK_BYTES = 8_192
_TILE_SIZE = 8  # features processed together, so that their tables stay in the cache


@inline_kernel
def get_block_size(factors: np.ndarray) -> int:
    """Return the cells per block: enough to hide latency, and few enough to fit the L1 cache."""
    return max(_BLOCK_BYTES // (factors.shape[1] * factors.itemsize), 8)


@inline_kernel
def _multiply_factors(
    product: Any, factors: np.ndarray, codes: np.ndarray, cell: int, k: int
) -> Any:
    """Return `product` times the cell's factors in equation (bayes), for the lanes from class k."""
    for feature in range(len(codes)):
        product = product * load_vector(factors, codes[feature, cell], k)
    return product


@inline_kernel
def _multiply_tiles(
    factors: np.ndarray, codes: np.ndarray, block_start: int, products: np.ndarray
) -> None:
    """Fill `products` with π times the factors of each cell in a block, one tile at a time."""
    for k in range(0, factors.shape[1], get_lane_count(factors)):
        for tile_start in range(0, len(codes), _TILE_SIZE):
            tile = codes[tile_start : tile_start + _TILE_SIZE]
            for i in range(len(products)):
                product = load_vector(products, i, k) if tile_start else load_vector(factors, 0, k)
                product = _multiply_factors(product, factors, tile, np.uint64(block_start + i), k)
                store_vector(products, i, k, product)


@inline_kernel
def _scatter_gradient(
    term: Any, gradient: np.ndarray, codes: np.ndarray, cell: int, k: int
) -> None:
    """Add the cell's `term` of equation (gradient) to the row of each of its levels."""
    for feature in range(len(codes)):
        row = codes[feature, cell]
        store_vector(gradient, row, k, load_vector(gradient, row, k) + term)


@inline_kernel
def _multiply_in_log_space(
    log_factors: np.ndarray, codes: np.ndarray, cell: int, out: np.ndarray
) -> float:
    """Fill `out` with the cell's products, scaled to a maximum of 1; return the log scale."""
    min_log = _MIN_LOG_FLOAT64 if out.itemsize == 8 else _MIN_LOG_FLOAT32
    log_scale = -np.inf
    for k in range(log_factors.shape[1]):
        out[k] = log_factors[0, k]
        for feature in range(len(codes)):
            out[k] += log_factors[codes[feature, cell], k]
        log_scale = max(log_scale, out[k])
    for k in range(log_factors.shape[1]):
        out[k] = np.exp(max(out[k] - log_scale, min_log)) if out[k] > -np.inf else 0.0
    return log_scale


def _accumulate_log_likelihood(
    factors: Float32Matrix,
    log_factors: Float32Matrix,
    codes: Codes,
    outcome_weights: Float32Matrix,
    outcome: Indices,
    entry: Indices,
    weight: Vector,
    joint: bool,
    start: int,
    stop: int,
    gradient: OutputFloat32Matrix,
    likelihoods: OutputVector,
) -> float:
    """Return equation (cccl) for cells `start` to `stop`, and add (gradient) to `gradient`.

    `joint` omits the denominators. Unless it is empty, `likelihoods` receives each cell's value.
    """
    class_count = factors.shape[1]
    block_size = get_block_size(factors)
    has_delayed_entry = len(entry) > 0
    min_product = _MIN_PRODUCT_FLOAT64 if factors.itemsize == 8 else _MIN_PRODUCT_FLOAT32
    # The last tile, usually the only one, is fused with the loops over the outcomes.
    last_tile_start = max(len(codes) - 1, 0) // _TILE_SIZE * _TILE_SIZE
    leading_tiles, last_tile = codes[:last_tile_start], codes[last_tile_start:]

    class_buffers = np.empty((4, block_size, class_count), factors.dtype)
    products, gradient_terms = class_buffers[0], class_buffers[3]
    outcome_masses, entry_masses = class_buffers[1], class_buffers[2]
    cell_buffers = np.empty((4, block_size), factors.dtype)
    numerators, denominators = cell_buffers[0], cell_buffers[1]
    outcome_scales, entry_scales = cell_buffers[2], cell_buffers[3]

    log_likelihood, running_product = 0.0, 1.0
    for block_start in range(start, stop, block_size):
        cell_count = min(block_size, stop - block_start)

        # Sum each cell's numerator and denominator. After an underflow, repeat in log space.
        _multiply_tiles(factors, leading_tiles, block_start, products[:cell_count])
        is_rescaled = False
        while True:
            numerators[:] = 0.0
            denominators[:] = 0.0
            for k in range(0, class_count, get_lane_count(factors)):
                for i in range(cell_count):
                    cell = np.uint64(block_start + i)
                    if last_tile_start or is_rescaled:
                        mass = load_vector(products, i, k)
                    else:
                        mass = load_vector(factors, 0, k)
                    if not is_rescaled:
                        mass = _multiply_factors(mass, factors, last_tile, cell, k)
                    outcome_mass = mass * load_vector(outcome_weights, outcome[cell], k)
                    if has_delayed_entry:
                        mass = mass * load_vector(outcome_weights, entry[cell], k)
                    store_vector(outcome_masses, i, k, outcome_mass)
                    store_vector(entry_masses, i, k, mass)
                    numerators[i] += sum_lanes(outcome_mass)
                    denominators[i] += sum_lanes(mass)
            if is_rescaled or numerators[:cell_count].min() > min_product:
                break
            is_rescaled = True
            for i in range(cell_count):
                log_scale = _multiply_in_log_space(log_factors, codes, block_start + i, products[i])
                if joint:
                    log_likelihood += weight[block_start + i] * log_scale

        # Accumulate the value. Logarithms dominate the cost, so cells of weight 1 share one.
        for i in range(cell_count):
            cell = np.uint64(block_start + i)
            likelihood = np.float64(numerators[i] if joint else numerators[i] / denominators[i])
            cell_weight = weight[cell]
            outcome_scales[i] = cell_weight / numerators[i]
            entry_scales[i] = 0.0 if joint else cell_weight / denominators[i]
            if len(likelihoods):
                likelihoods[cell] = likelihood
            if cell_weight != 1 or is_rescaled:
                log_likelihood += cell_weight * np.log(likelihood)
            else:
                running_product *= likelihood
                if not _MIN_PRODUCT_FLOAT64 < running_product < 1 / _MIN_PRODUCT_FLOAT64:
                    log_likelihood += np.log(running_product)
                    running_product = 1.0

        # Accumulate the gradient.
        for k in range(0, class_count, get_lane_count(factors)):
            prior_gradient = broadcast_scalar(factors.dtype.type(0))
            for i in range(cell_count):
                outcome_scale = broadcast_scalar(outcome_scales[i])
                outcome_term = load_vector(outcome_masses, i, k) * outcome_scale
                entry_term = load_vector(entry_masses, i, k) * broadcast_scalar(entry_scales[i])
                term = outcome_term - entry_term
                prior_gradient = prior_gradient + term
                _scatter_gradient(term, gradient, last_tile, np.uint64(block_start + i), k)
                if last_tile_start:
                    store_vector(gradient_terms, i, k, term)
            store_vector(gradient, 0, k, load_vector(gradient, 0, k) + prior_gradient)
            for tile_start in range(0, last_tile_start, _TILE_SIZE):
                tile = codes[tile_start : tile_start + _TILE_SIZE]
                for i in range(cell_count):
                    term = load_vector(gradient_terms, i, k)
                    _scatter_gradient(term, gradient, tile, np.uint64(block_start + i), k)
    return log_likelihood + np.log(running_product)


LOG_LIKELIHOOD_KERNELS = {
    "float32": compile_kernel(_accumulate_log_likelihood),
    "float64": compile_kernel(_accumulate_log_likelihood, use_float64=True),
}


@compile_kernel
def fill_class_masses(
    factors: Matrix,
    log_factors: Matrix,
    codes: Codes,
    block_start: int,
    masses: OutputMatrix,
    normalizers: OutputVector,
) -> None:
    """Fill `masses` with a block's unnormalized class probabilities, `normalizers` with sums."""
    normalizers[:] = 0.0
    for k in range(0, factors.shape[1], get_lane_count(factors)):
        for i in range(len(normalizers)):
            cell = np.uint64(block_start + i)
            mass = _multiply_factors(load_vector(factors, 0, k), factors, codes, cell, k)
            store_vector(masses, i, k, mass)
            normalizers[i] += sum_lanes(mass)
    for i in range(len(normalizers)):
        if normalizers[i] < _MIN_NORMALIZER:
            _multiply_in_log_space(log_factors, codes, block_start + i, masses[i])
            normalizers[i] = masses[i].sum()


@compile_kernel
def fill_class_probabilities(
    factors: Matrix,
    log_factors: Matrix,
    codes: Codes,
    start: int,
    out: OutputMatrix,
) -> None:
    """Fill `out`, cells by classes, with equation (bayes) for the cells from `start` on."""
    block_size = get_block_size(factors)
    masses, normalizers = np.empty((block_size, factors.shape[1])), np.empty(block_size)
    for offset in range(0, len(out), block_size):
        cell_count = min(block_size, len(out) - offset)
        fill_class_masses(
            factors, log_factors, codes, start + offset, masses, normalizers[:cell_count]
        )
        for i in range(cell_count):
            scale = 1 / normalizers[i]
            for k in range(out.shape[1]):
                out[np.uint64(offset + i), k] = masses[i, k] * scale


@compile_kernel
def compute_cell_gradients(
    probabilities: Matrix, outcome_weights: Matrix, outcome: Indices, entry: Indices
) -> np.ndarray:
    """Return each cell's unweighted term of equation (gradient), cells by classes."""
    gradients = np.empty(probabilities.shape)
    for cell in range(len(outcome)):
        outcome_row, entry_row = outcome[cell], entry[cell] if len(entry) else np.uint16(0)
        numerator, denominator = 0.0, 0.0
        for k in range(probabilities.shape[1]):
            numerator += probabilities[cell, k] * outcome_weights[outcome_row, k]
            denominator += probabilities[cell, k] * outcome_weights[entry_row, k]
        outcome_scale, entry_scale = 1 / (numerator + 1e-300), 1 / (denominator + 1e-300)
        for k in range(probabilities.shape[1]):
            outcome_term = outcome_weights[outcome_row, k] * outcome_scale
            entry_term = outcome_weights[entry_row, k] * entry_scale
            gradients[cell, k] = probabilities[cell, k] * (outcome_term - entry_term)
    return gradients
