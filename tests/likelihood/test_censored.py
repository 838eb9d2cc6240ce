"""The likelihood kernels against a direct NumPy transcription of the equations."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax

from bayes_cnb.features.cells import Cells, merge_cells
from bayes_cnb.likelihood.baseline import BaselineHazard
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.grid import TimeGrid
from bayes_cnb.likelihood.tables import compute_log_odds_ratios, normalize_logits
from bayes_cnb.spells.life_table import LifeTable
from bayes_cnb.spells.spells import Spells

# The seed, interval_count and level_counts of make_problem.
PROBLEM_STRATEGIES = (
    st.integers(0, 10**6),
    st.sampled_from([2, 3, 16, 17, 40]),
    st.lists(st.integers(1, 5), max_size=4),
)


def make_baseline(spells, edges, exit_count=0):
    life_table = LifeTable.from_spells(spells, max(exit_count, 1))
    curve = life_table.build_curve(life_table.select_knots(edges, exact=True))
    grid = TimeGrid(edges, curve.times, life_table.follow_up, tuple("abc"[:exit_count]))
    return BaselineHazard(grid, curve)


def make_problem(seed, interval_count, level_counts, row_count=60, delayed=False, exit_count=0):
    """Return a random likelihood, censored both on and between the edges, and random logits."""
    rng = np.random.default_rng(seed)
    bounds = np.cumsum([1, *level_counts])
    columns = [rng.integers(start, stop, row_count) for start, stop in itertools.pairwise(bounds)]
    codes = np.array(columns, np.uint16).reshape(-1, row_count)
    duration = rng.integers(1, 3 * interval_count + 1, row_count).astype(float)
    event = rng.random(row_count) < 0.6
    duration[0], event[0] = 3 * interval_count + 1, True
    entry = np.floor(duration * rng.random(row_count) * (rng.random(row_count) < 0.5))
    exit = rng.integers(0, exit_count, row_count).astype(np.uint8) * event if exit_count else None
    weight = rng.choice([1, 1, 0.5, 3], row_count)
    spells = Spells(duration, event, weight, entry if delayed else None, exit)
    baseline = make_baseline(spells, 3.0 * np.arange(1, interval_count), exit_count)
    logits = rng.normal(size=(bounds[-1], baseline.grid.class_count))
    return Likelihood(Cells(codes, spells), baseline, bounds), logits


def expand_cells(likelihood, logits):
    """Return each cell's class logits, and its outcome and entry weights: equation (allowed)."""
    spells, baseline, grid = likelihood.cells.spells, likelihood.baseline, likelihood.grid
    cell_logits = logits[0] + logits[likelihood.cells.codes].sum(axis=0)
    first_classes = np.searchsorted(grid.edges, spells.duration) * grid.exit_count
    exits = 0 if spells.exit is None else spells.exit
    classes = np.minimum(first_classes + exits, grid.class_count - 1)
    entry_weights = np.ones(cell_logits.shape)
    if spells.entry is not None:
        entry_weights = baseline.get_class_survival(spells.entry)
    event_weights = np.eye(grid.class_count)[classes] * entry_weights
    censoring_weights = baseline.get_class_survival(spells.duration)
    outcome_weights = np.where(spells.event[:, None], event_weights, censoring_weights)
    return cell_logits, outcome_weights, entry_weights


def compute_reference_terms(likelihood, logits):
    """Return each cell's unweighted term of equation (cccl)."""
    cell_logits, outcome_weights, entry_weights = expand_cells(likelihood, logits)
    log_numerators = logsumexp(cell_logits, axis=1, b=outcome_weights)
    return log_numerators - logsumexp(cell_logits, axis=1, b=entry_weights)


def compute_reference_value(likelihood, logits):
    return likelihood.cells.spells.weight @ compute_reference_terms(likelihood, logits)


def compute_reference_gradient(likelihood, logits):
    """Return equation (gradient)."""
    cell_logits, outcome_weights, entry_weights = expand_cells(likelihood, logits)
    outcome_masses = outcome_weights * softmax(cell_logits, axis=1)
    entry_masses = entry_weights * softmax(cell_logits, axis=1)
    posterior = outcome_masses / outcome_masses.sum(axis=1, keepdims=True)
    prior = entry_masses / entry_masses.sum(axis=1, keepdims=True)
    terms = likelihood.cells.spells.weight[:, None] * (posterior - prior)
    gradient = np.zeros(logits.shape)
    gradient[0] = terms.sum(axis=0)
    np.add.at(gradient, likelihood.cells.codes, terms[None])
    return gradient


@given(*PROBLEM_STRATEGIES, st.booleans(), st.sampled_from([0, 3]))
def test_value_matches_reference(seed, interval_count, level_counts, delayed, exit_count):
    likelihood, logits = make_problem(seed, interval_count, level_counts, 300, delayed, exit_count)
    expected_terms = compute_reference_terms(likelihood, logits)
    np.testing.assert_allclose(likelihood.evaluate_pointwise(logits), expected_terms, atol=1e-9)
    value, _ = likelihood.evaluate_conditional(logits)
    assert value == pytest.approx(likelihood.cells.spells.weight @ expected_terms)


@pytest.mark.parametrize("method", ["evaluate_conditional", "evaluate_joint"])
@given(*PROBLEM_STRATEGIES, st.booleans())
def test_gradient_matches_finite_differences(method, seed, interval_count, level_counts, delayed):
    likelihood, logits = make_problem(seed, interval_count, level_counts, delayed=delayed)
    objective = getattr(likelihood, method)
    step = 1e-6 * np.random.default_rng(seed).normal(size=logits.shape)
    expected = (objective(logits + step)[0] - objective(logits - step)[0]) / 2
    assert np.vdot(objective(logits)[1], step) == pytest.approx(expected, rel=1e-4, abs=1e-10)


@pytest.mark.parametrize("feature_count", [8, 9, 16, 17, 30])
@pytest.mark.parametrize("interval_count", [5, 40, 200])
@pytest.mark.parametrize("shift", [0, 400])
def test_tiled_value_and_gradient_match_reference(feature_count, interval_count, shift):
    likelihood, logits = make_problem(
        feature_count, interval_count, [3] * feature_count, row_count=150, delayed=True
    )
    # The shifts cancel, but make every product underflow, which forces the log-space path.
    logits[1:4, 0] += shift
    logits[-3:, 0] -= shift
    logits[4:7, 1:] += shift
    logits[7:10, 1:] -= shift
    value, gradient = likelihood.evaluate_conditional(logits)
    assert value == pytest.approx(compute_reference_value(likelihood, logits), rel=1e-10)
    np.testing.assert_allclose(gradient, compute_reference_gradient(likelihood, logits), atol=1e-9)


def test_cccl_equals_sum_of_conditional_likelihoods():
    duration = np.array([1.0, 2, 4, 1, 2, 3])
    event = np.array([True, True, True, False, False, False])
    spells = Spells(duration, event, np.ones(6))
    codes = np.array([[1, 2, 1, 2, 1, 2], [3, 4, 5, 5, 4, 3]], np.uint16)
    baseline = make_baseline(spells, np.array([1.0, 2, 3]))
    logits = np.random.default_rng(0).normal(size=(6, 4))
    probabilities = softmax(logits[0] + logits[codes].sum(axis=0), axis=1)
    completions = list(itertools.product([0], [1], [3], [1, 2, 3], [2, 3], [3]))
    assert len(completions) == (4 - 1) * (4 - 2) * (4 - 3)
    expected = sum(probabilities[range(6), classes].prod() for classes in completions)
    likelihood = Likelihood(Cells(codes, spells), baseline, np.array([1, 3, 6]))
    assert likelihood.evaluate_conditional(logits)[0] == pytest.approx(np.log(expected))


def test_500_features_with_large_logits_do_not_underflow():
    likelihood, logits = make_problem(0, 5, [3] * 500)
    value, gradient = likelihood.evaluate_conditional(3 * logits)
    assert value == pytest.approx(compute_reference_value(likelihood, 3 * logits))
    assert np.isfinite(gradient).all()


def test_result_is_invariant_to_cell_merging_feature_merging_and_threads():
    likelihood, logits = make_problem(0, 4, [2, 3, 4, 5, 6, 7], row_count=150_000)
    merged = Likelihood(merge_cells(likelihood.cells), likelihood.baseline, likelihood.bounds)
    assert len(merged.cells) < 150_000
    expected_value = compute_reference_value(likelihood, logits)
    value, gradient = likelihood.evaluate_conditional(logits)
    merged_value, merged_gradient = merged.evaluate_conditional(logits)
    assert value == pytest.approx(expected_value, rel=1e-12)
    assert merged_value == pytest.approx(expected_value, rel=1e-12)
    np.testing.assert_allclose(gradient, likelihood.evaluate_conditional(logits)[1], atol=1e-6)
    np.testing.assert_allclose(merged_gradient, gradient, atol=1e-6)


@pytest.mark.parametrize("shift", [0, 60])
def test_float32_is_accurate_to_five_digits(shift):
    likelihood, logits = make_problem(0, 30, [4, 9, 40, 40], row_count=310_000, delayed=True)
    logits[1:5, 0] += shift
    logits[5:14, 0] -= shift
    logits[14:54, 1:] += shift
    logits[54:, 1:] -= shift
    expected_value, expected_gradient = likelihood.evaluate_conditional(logits)
    value, gradient = likelihood.evaluate_conditional(logits, allow_float32=True)
    assert value == pytest.approx(expected_value, rel=1e-5)
    assert value != expected_value
    tolerance = 1e-5 * np.abs(expected_gradient).max()
    np.testing.assert_allclose(gradient, expected_gradient, atol=tolerance)


@given(*PROBLEM_STRATEGIES, st.booleans())
def test_residuals_sum_to_gradient(seed, interval_count, level_counts, delayed):
    likelihood, logits = make_problem(seed, interval_count, level_counts, delayed=delayed)
    directions = np.random.default_rng(seed).normal(size=(2, interval_count))
    _, gradient = likelihood.evaluate_conditional(logits)
    residuals = likelihood.compute_residuals(logits, directions)
    np.testing.assert_allclose(residuals @ likelihood.weight, directions @ gradient[0], atol=1e-9)


@given(*PROBLEM_STRATEGIES)
def test_equivalent_tables_have_equal_value_and_odds_ratios(seed, interval_count, level_counts):
    likelihood, logits = make_problem(seed, interval_count, level_counts)
    row_shifts = np.random.default_rng(seed).normal(size=(len(logits), 1))
    equivalent = normalize_logits(logits + row_shifts, likelihood.bounds)
    expected_value, _ = likelihood.evaluate_conditional(logits)
    assert likelihood.evaluate_conditional(equivalent)[0] == pytest.approx(expected_value)
    arguments = (likelihood.bounds, likelihood.margins, likelihood.baseline.get_class_survival(3.0))
    np.testing.assert_allclose(
        compute_log_odds_ratios(equivalent, *arguments),
        compute_log_odds_ratios(logits, *arguments),
        atol=1e-9,
    )
