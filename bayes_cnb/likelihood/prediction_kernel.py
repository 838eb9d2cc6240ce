"""The Numba back end of the weight table: survival, cumulative incidence and their Jacobians.

A *mass* is an unnormalized probability. `k` indexes intervals and `e` indexes exits, so the class
of both is k * exit_count + e. `exit` is the index of the queried exit, or `SURVIVAL`.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from bayes_cnb._runtime.compilation import (
    Codes,
    IntegerMatrix,
    Integers,
    Matrix,
    OutputTensor,
    Tensor,
    Vector,
    compile_kernel,
    inline_kernel,
)
from bayes_cnb.likelihood.kernel import fill_class_masses, get_block_size

SURVIVAL = -1
MIN_OPEN_CLASS_MASS = 1e-280  # added to the open class, so that conditioning never divides by 0


class _Weights(NamedTuple):
    """One draw of a `WeightTable`."""

    fractions: np.ndarray
    tail_hazards: np.ndarray
    rates: np.ndarray
    interval_indices: np.ndarray
    ratio_floors: np.ndarray
    tail_start: int
    reference_interval: int


class _Row(NamedTuple):
    """One row's class masses, and scratch arrays for the values derived from them."""

    masses: np.ndarray
    later_masses: np.ndarray  # [k]: the mass of interval k and all later classes
    later_exit_masses: np.ndarray  # [k]: the same for the closed classes of the queried exit
    ratios: np.ndarray  # [e]: equation (ratio)
    hazards: np.ndarray  # [e]: the cumulative tail hazard in the window, at a ratio of 1
    hazard_gradient: np.ndarray  # [e]: the derivative of the prediction in ratios[e] * hazards[e]


class _Query(NamedTuple):
    """A `QueryPosition` whose first row belongs to `first_row` of the data, and its exit."""

    knot_indices: np.ndarray
    excess_times: np.ndarray
    first_row: int
    exit: int


class _Output(NamedTuple):
    """One draw's results. The first two axes are rows and horizons."""

    predictions: np.ndarray
    logit_jacobian: np.ndarray  # empty if no derivatives are requested
    baseline_jacobian: np.ndarray


class _Window(NamedTuple):
    """The time from `elapsed` to one horizon, split at the start of the tail into knot indices."""

    start: int
    end: int
    tail_start: int
    tail_end: int
    excess_time: float  # the part after the follow-up


class _TailTerms(NamedTuple):
    reference_mass: float  # of the reference interval
    reference_hazard: float  # the row's cumulative hazard in the reference interval
    total_hazard: float  # the row's cumulative hazard in the tail of the window


class _Prediction(NamedTuple):
    value: float
    start_mass: float  # the mass that survives to the start of the window
    reach_probability: float  # of surviving to the tail, or to the horizon if that is earlier
    tail_probability: float  # of the queried state, given survival to the tail
    tail: _TailTerms


@inline_kernel
def _accumulate_masses(row: _Row, exit: int) -> None:
    """Fill `row.later_masses` and `row.later_exit_masses` with reverse cumulative sums."""
    exit_count, interval_count = len(row.ratios), len(row.later_masses) - 1
    mass = row.masses[interval_count * exit_count] + MIN_OPEN_CLASS_MASS
    row.later_masses[interval_count] = mass
    for k in range(interval_count - 1, -1, -1):
        for e in range(exit_count):
            mass += row.masses[k * exit_count + e]
        row.later_masses[k] = mass
    if exit != SURVIVAL:
        mass = 0.0
        for k in range(interval_count - 1, -1, -1):
            mass += row.masses[k * exit_count + exit]
            row.later_exit_masses[k] = mass


@inline_kernel
def _sum_surviving_mass(weights: _Weights, row: _Row, index: int) -> float:
    """Return the mass that survives past knot `index`: Σ b_k(t) p_k in equation (survival)."""
    exit_count, k = len(row.ratios), weights.interval_indices[index]
    mass = row.later_masses[k + 1]
    for e in range(exit_count):
        mass += weights.fractions[index, e] * row.masses[k * exit_count + e]
    return mass


@inline_kernel
def _sum_exit_mass(weights: _Weights, row: _Row, index: int, exit: int) -> float:
    """Return the mass of the closed classes of `exit` that survives past knot `index`."""
    k = weights.interval_indices[index]
    class_mass = row.masses[k * len(row.ratios) + exit]
    return row.later_exit_masses[k + 1] + weights.fractions[index, exit] * class_mass


@inline_kernel
def _compute_tail_terms(weights: _Weights, row: _Row, window: _Window) -> _TailTerms:
    """Fill `row.ratios` and `row.hazards`, and return their totals: equations (ratio), (tail)."""
    exit_count = len(row.ratios)
    first_class = weights.reference_interval * exit_count
    reference_mass = 1e-300
    for e in range(exit_count):
        reference_mass += row.masses[first_class + e]
    reference_hazard = np.log1p(reference_mass / row.later_masses[weights.reference_interval + 1])

    total_hazard = 0.0
    for e in range(exit_count):
        exit_hazard = reference_hazard * row.masses[first_class + e] / reference_mass
        row.ratios[e] = exit_hazard + weights.ratio_floors[e]
        start_hazard = weights.tail_hazards[window.tail_start, e]
        end_hazard = weights.tail_hazards[window.tail_end, e]
        row.hazards[e] = end_hazard - start_hazard + weights.rates[e] * window.excess_time
        total_hazard += row.ratios[e] * row.hazards[e]
    return _TailTerms(reference_mass, reference_hazard, total_hazard)


@inline_kernel
def _compute_tail_incidence(weights: _Weights, row: _Row, window: _Window, exit: int) -> float:
    """Return the incidence of `exit` in the tail of `window`, with exits competing at each knot."""
    survival, incidence = 1.0, 0.0
    for index in range(window.tail_start, window.tail_end + 1):
        total_hazard, exit_hazard = 1e-300, 0.0
        for e in range(len(row.ratios)):
            if index < window.tail_end:
                increment = weights.tail_hazards[index + 1, e] - weights.tail_hazards[index, e]
            else:
                increment = weights.rates[e] * window.excess_time
            total_hazard += row.ratios[e] * increment
            exit_hazard += row.ratios[e] * increment * (e == exit)
        if total_hazard > 1e-300:
            event_probability = -survival * np.expm1(-total_hazard)
            survival -= event_probability
            incidence += event_probability * exit_hazard / total_hazard
    return incidence


@inline_kernel
def _predict_window(
    weights: _Weights, row: _Row, window: _Window, start_mass: float, exit: int
) -> _Prediction:
    """Return equation (survival) or (incidence) for one row and horizon, with its terms."""
    reach_probability = _sum_surviving_mass(weights, row, window.end) / start_mass
    tail = _TailTerms(0.0, 0.0, 0.0)
    tail_probability = 1.0 if exit == SURVIVAL else 0.0
    if window.tail_end > weights.tail_start or window.excess_time > 0:
        tail = _compute_tail_terms(weights, row, window)
        if exit == SURVIVAL:
            tail_probability = np.exp(-tail.total_hazard)
        else:
            tail_probability = _compute_tail_incidence(weights, row, window, exit)

    value = reach_probability * tail_probability
    if exit != SURVIVAL:
        mass_before = _sum_exit_mass(weights, row, window.start, exit)
        mass_after = _sum_exit_mass(weights, row, window.end, exit)
        value += (mass_before - mass_after) / start_mass
    value = min(max(value, 0.0), 1.0)
    return _Prediction(value, start_mass, reach_probability, tail_probability, tail)


@inline_kernel
def _get_class_weight(weights: _Weights, index: int, k: int, e: int) -> float:
    """Return equation (share) at knot `index`, for the class of interval `k` and exit `e`."""
    interval = weights.interval_indices[index]
    return weights.fractions[index, e] if k == interval else 1.0 * (k > interval)


@inline_kernel
def _fill_logit_gradient(
    weights: _Weights,
    row: _Row,
    window: _Window,
    exit: int,
    prediction: _Prediction,
    out: np.ndarray,
) -> None:
    """Fill `out` with equation (slopes), holding the tail's hazard ratios fixed."""
    exit_count, interval_count = len(row.ratios), len(row.later_masses) - 1
    scale = 1 / prediction.start_mass
    value, tail_probability = prediction.value, prediction.tail_probability
    for k in range(interval_count):
        for e in range(exit_count):
            class_index, is_queried = k * exit_count + e, 1.0 * (e == exit)
            start_term = _get_class_weight(weights, window.start, k, e) * (is_queried - value)
            end_weight = _get_class_weight(weights, window.end, k, e)
            end_term = end_weight * (tail_probability - is_queried)
            out[class_index] = row.masses[class_index] * scale * (end_term + start_term)
    open_mass = row.later_masses[interval_count]
    out[interval_count * exit_count] = open_mass * scale * (tail_probability - value)


@inline_kernel
def _fill_fraction_gradient(
    weights: _Weights,
    row: _Row,
    window: _Window,
    exit: int,
    prediction: _Prediction,
    out: np.ndarray,
) -> None:
    """Fill `out` with the derivatives in each exit's fraction at the end and then at the start."""
    exit_count, scale = len(row.ratios), 1 / prediction.start_mass
    for e in range(exit_count):
        is_queried = 1.0 * (e == exit)
        end_mass = row.masses[weights.interval_indices[window.end] * exit_count + e]
        start_mass = row.masses[weights.interval_indices[window.start] * exit_count + e]
        out[e] = end_mass * scale * (prediction.tail_probability - is_queried)
        out[exit_count + e] = start_mass * scale * (is_queried - prediction.value)


@inline_kernel
def _fill_hazard_gradient(row: _Row, exit: int, prediction: _Prediction, out: np.ndarray) -> None:
    """Fill `row.hazard_gradient`, and the last third of `out` with the baseline's equivalent.

    For an incidence, the exits' hazards are approximated as proportional throughout the tail.
    """
    exit_count, total_hazard = len(row.ratios), prediction.tail.total_hazard
    survival = np.exp(-total_hazard)
    for e in range(exit_count):
        derivative = -survival
        if exit != SURVIVAL:
            exit_fraction = row.ratios[exit] * row.hazards[exit] / total_hazard
            competition = (1 - survival) * ((e == exit) - exit_fraction) / total_hazard
            derivative = exit_fraction * survival + competition
        row.hazard_gradient[e] = prediction.reach_probability * derivative
        out[2 * exit_count + e] = row.hazard_gradient[e] * row.ratios[e]


@inline_kernel
def _add_ratio_gradient(weights: _Weights, row: _Row, tail: _TailTerms, out: np.ndarray) -> None:
    """Add to `out` the part of equation (slopes) that passes through the tail's hazard ratios."""
    exit_count, interval_count = len(row.ratios), len(row.later_masses) - 1
    first_class = weights.reference_interval * exit_count
    entering_mass = row.later_masses[weights.reference_interval]
    surviving_mass = row.later_masses[weights.reference_interval + 1]

    mean_derivative = 0.0  # in the reference hazard, at fixed proportions of the exits
    for e in range(exit_count):
        ratio_derivative = row.hazard_gradient[e] * row.hazards[e]
        mean_derivative += ratio_derivative * row.masses[first_class + e] / tail.reference_mass
    for e in range(exit_count):
        deviation = row.hazard_gradient[e] * row.hazards[e] - mean_derivative
        proportion_term = tail.reference_hazard / tail.reference_mass * deviation
        mass_derivative = mean_derivative / entering_mass + proportion_term
        out[first_class + e] += row.masses[first_class + e] * mass_derivative

    later_derivative = mean_derivative * (1 / entering_mass - 1 / surviving_mass)
    for class_index in range(first_class + exit_count, interval_count * exit_count + 1):
        out[class_index] += row.masses[class_index] * later_derivative


@inline_kernel
def _predict_row(
    weights: _Weights, row: _Row, query: _Query, row_index: int, output: _Output
) -> None:
    """Fill row `row_index` of `output` at every horizon."""
    exit, tail_start = query.exit, weights.tail_start
    query_row = row_index - query.first_row if len(query.knot_indices) > 1 else 0
    knot_indices, excess_times = query.knot_indices[query_row], query.excess_times[query_row]
    start_index = knot_indices[0]
    _accumulate_masses(row, exit)
    start_mass = _sum_surviving_mass(weights, row, min(start_index, tail_start))

    for horizon in range(output.predictions.shape[1]):
        end_index = knot_indices[horizon + 1]
        window = _Window(
            start=min(start_index, tail_start),
            end=min(end_index, tail_start),
            tail_start=max(start_index, tail_start),
            tail_end=max(end_index, tail_start),
            excess_time=excess_times[horizon + 1] - excess_times[0],
        )
        prediction = _predict_window(weights, row, window, start_mass, exit)
        output.predictions[row_index, horizon] = prediction.value
        if not len(output.logit_jacobian):
            continue

        logit_gradient = output.logit_jacobian[row_index, horizon]
        baseline_gradient = output.baseline_jacobian[row_index, horizon]
        _fill_logit_gradient(weights, row, window, exit, prediction, logit_gradient)
        _fill_fraction_gradient(weights, row, window, exit, prediction, baseline_gradient)
        if prediction.tail.total_hazard > 0:
            _fill_hazard_gradient(row, exit, prediction, baseline_gradient)
            _add_ratio_gradient(weights, row, prediction.tail, logit_gradient)


# `_nrt=False` disables reference counting, and with it allocation. Otherwise, passing a record to
# an inlined step would cost two atomic operations for each of its arrays.
@njit(_nrt=False, error_model="numpy")  # type: ignore[call-overload]
def _predict_block(
    weights: _Weights,
    masses: np.ndarray,
    scratch: tuple[np.ndarray, ...],
    query: _Query,
    block_start: int,
    output: _Output,
) -> None:
    later_masses, later_exit_masses, ratios, hazards, hazard_gradient = scratch
    for i in range(len(masses)):
        row = _Row(masses[i], later_masses, later_exit_masses, ratios, hazards, hazard_gradient)
        _predict_row(weights, row, query, block_start + i, output)


# The parameters are flat because Numba converts writable arrays to read-only ones, but not records.
@compile_kernel
def fill_predictions(
    factors: Tensor,
    log_factors: Tensor,
    codes: Codes,
    fractions: Tensor,
    tail_hazards: Tensor,
    rates: Matrix,
    interval_indices: Integers,
    ratio_floors: Vector,
    tail_start: int,
    reference_interval: int,
    knot_indices: IntegerMatrix,
    excess_times: Matrix,
    exit: int,
    start: int,
    stop: int,
    out: OutputTensor,
    logit_jacobian: OutputTensor,
    baseline_jacobian: OutputTensor,
) -> None:
    """Fill rows `start` to `stop` of `out`, and of the two Jacobians unless they are empty."""
    exit_count, interval_count = len(ratio_floors), interval_indices[-1] + 1
    block_size = get_block_size(factors[0])
    masses, normalizers = np.empty((block_size, factors.shape[2])), np.empty(block_size)
    scratch = (
        np.empty(interval_count + 1), np.zeros(interval_count + 1),
        np.empty(exit_count), np.empty(exit_count), np.empty(exit_count),
    )  # fmt: skip
    query = _Query(knot_indices, excess_times, start, exit)

    for draw in range(len(factors)):
        weights = _Weights(
            fractions[draw], tail_hazards[draw], rates[draw],
            interval_indices, ratio_floors, tail_start, reference_interval,
        )  # fmt: skip
        output = _Output(out[draw], logit_jacobian, baseline_jacobian)
        for block_start in range(start, stop, block_size):
            row_count = min(block_size, stop - block_start)
            fill_class_masses(
                factors[draw], log_factors[draw], codes, block_start,
                masses, normalizers[:row_count],
            )  # fmt: skip
            _predict_block(weights, masses[:row_count], scratch, query, block_start, output)
