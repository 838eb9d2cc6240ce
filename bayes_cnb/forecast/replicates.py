"""Predictive replicates of each row's spell, censored by an auxiliary naive Bayes model."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from bayes_cnb.features.cells import Cells, merge_cells
from bayes_cnb.likelihood.baseline import WeightTable
from bayes_cnb.likelihood.breslow import estimate_tail_ratios
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.prediction import Predictor, predict_class_probabilities
from bayes_cnb.priors.dirichlet import DirichletPrior
from bayes_cnb.priors.dirichlet_mode import find_dirichlet_mode
from bayes_cnb.spells.life_table import LifeTable
from bayes_cnb.spells.spells import Spells
from bayes_cnb.spells.time_units import round_times

_ENTRY_QUANTILES = np.arange(1, 8) / 8  # bin the entry time, as a feature of the censoring model
# In log-likelihood: the error that remains is too small to show in a survival curve.
_SMALL_DATA_TOLERANCE, _LARGE_DATA_TOLERANCE = 0.01, 3.0


def draw_replicates(
    likelihood: Likelihood, probability_draws: Iterable[np.ndarray], rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, Spells]]:
    """Yield the event times and the observed spells for each draw of the class probabilities.

    A censored spell keeps its censoring time. For a spell with an event, one is drawn from the
    censoring model, conditional on being no earlier than the event.
    """
    spells, grid = likelihood.cells.spells, likelihood.grid
    entry, censoring_model = spells.entry_times, _fit_censoring_model(likelihood.cells)
    for probabilities in probability_draws:
        event_times, exits = draw_events(probabilities, likelihood.baseline.weights, entry, rng)
        censoring_times = np.where(spells.event, np.inf, spells.duration)
        if censoring_model is not None:
            follow_up, _ = draw_events(*censoring_model, rng)
            censoring_times[spells.event] = round_times(entry[spells.event] + follow_up)
        censoring_times = np.maximum(np.minimum(censoring_times, grid.follow_up), spells.duration)
        duration, event = np.minimum(event_times, censoring_times), event_times <= censoring_times
        exit = (exits * event).astype(np.uint8) if grid.exits else None
        yield event_times, replace(spells, duration=duration, event=event, exit=exit)


def _fit_censoring_model(cells: Cells) -> tuple[np.ndarray, WeightTable, np.ndarray] | None:
    """Return the arguments of `draw_events` for the time from entry to censoring after each event.

    They come from a fit with events and censoring exchanged; None if no spell is censored.
    """
    spells, entry = cells.spells, cells.spells.entry_times
    follow_up = round_times(spells.duration - entry)
    if not (spells.weight * follow_up)[~spells.event].any():
        return None
    # At a tied time the event comes first, so its spell is not at risk of censoring then.
    follow_up[spells.event] = np.nextafter(follow_up[spells.event], 0)
    entry_bins = np.searchsorted(np.quantile(entry, _ENTRY_QUANTILES), entry).astype(np.uint16)
    reversed_spells = Spells(follow_up, ~spells.event, spells.weight)
    reversed_cells = Cells(np.vstack([cells.codes, entry_bins]), reversed_spells)
    tables, predictor, codes = fit_auxiliary_model(DirichletPrior(), reversed_cells)
    probabilities = predict_class_probabilities(tables, codes[:, spells.event])
    return probabilities, predictor.weights, follow_up[spells.event]


def draw_events(
    probabilities: np.ndarray, weights: WeightTable, elapsed: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return an event time and an exit index for each row, given that it lasts past `elapsed`.

    A class is drawn, and then a knot inside it. Past the last knot, the time is infinite.
    """
    grid, row_count = weights.grid, len(elapsed)
    start_knots = grid.count_knots(elapsed) * (elapsed > 0)
    knot_indices = np.arange(len(grid.knots) + 1)
    class_weights = weights.get_survival_weights(knot_indices)[start_knots]
    cumulative = np.cumsum(probabilities * class_weights + 1e-300 * (class_weights > 0), axis=1)
    thresholds = cumulative[:, -1:] * (1 - rng.random((row_count, 1)))
    classes = (cumulative < thresholds).sum(axis=1)
    intervals, exits = np.divmod(classes, grid.exit_count)

    # Inverse transform sampling. Each exit's fraction falls from 1 to 0 within each interval, so
    # these positions increase over all the knots.
    knot_positions = grid.interval_indices[:, None] + 1 - weights.fractions[0]
    positions = intervals + 1 - class_weights[np.arange(row_count), classes] * rng.random(row_count)
    knots = np.empty(row_count, int)
    for exit_index, exit_positions in enumerate(knot_positions.T):
        has_exit = exits == exit_index
        knots[has_exit] = np.searchsorted(exit_positions, positions[has_exit])

    # In the open class, each exit has a latent failure time: when its cumulative hazard reaches a
    # standard exponential variable.
    in_tail, tail_hazards = classes == grid.class_count - 1, weights.tail_hazards[0]
    exponentials = rng.exponential(size=(in_tail.sum(), grid.exit_count))
    hazard_ratios = weights.tail.compute_hazard_ratios(probabilities[in_tail])
    thresholds = tail_hazards[start_knots[in_tail]] + exponentials / hazard_ratios
    latent_knots = [
        np.interp(exit_thresholds, exit_hazards, knot_indices, right=len(knot_indices))
        for exit_thresholds, exit_hazards in zip(thresholds.T, tail_hazards.T, strict=True)
    ]
    knots[in_tail] = np.ceil(np.min(latent_knots, axis=0))
    exits[in_tail] = np.argmin(latent_knots, axis=0)
    return np.append(grid.knots, np.inf)[knots - 1], exits


def fit_auxiliary_model(
    prior: DirichletPrior,
    cells: Cells,
    edges: np.ndarray | None = None,
    exits: tuple[str, ...] = (),
) -> tuple[np.ndarray, Predictor, np.ndarray]:
    """Return the tables of an approximate naive Bayes mode, their predictor, and the rows' codes.

    The tables have a level for each code that occurs in `cells`.
    """
    spells, codes, bounds = cells.spells, np.empty(cells.codes.shape, np.uint16), [1]
    for feature_index, feature_codes in enumerate(cells.codes):
        next_codes = bounds[-1] + np.cumsum(np.bincount(feature_codes) > 0)
        codes[feature_index] = (next_codes - 1).astype(np.uint16)[feature_codes]
        bounds.append(int(next_codes[-1]))
    weight_scale = float(1 / spells.weight.mean()) if (spells.weight % 1).any() else 1.0
    life_table = LifeTable.from_spells(spells, len(exits) or 1, weight_scale)
    baseline = prior.build_baseline(life_table, edges, exits)
    merged_cells = merge_cells(Cells(codes, spells), min_reduction=0.2)
    likelihood = Likelihood(merged_cells, baseline, np.array(bounds), weight_scale)
    tolerance = _SMALL_DATA_TOLERANCE if likelihood.is_small else _LARGE_DATA_TOLERANCE
    pseudo_counts = prior.compute_alphas(likelihood) - 1
    tables = find_dirichlet_mode(likelihood, pseudo_counts, joint=False, tolerance=tolerance).point
    return tables, Predictor.from_logits(tables, estimate_tail_ratios(likelihood, tables)), codes
