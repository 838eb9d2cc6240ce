"""The log-likelihood and the replicates of each row, as the groups that ArviZ reads."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy import sparse

from bayes_cnb._runtime.errors import InputWarning, warn
from bayes_cnb.forecast.replicates import draw_replicates
from bayes_cnb.likelihood.baseline import MIN_OUTCOME_WEIGHT
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.spells.product_limit import fit_kaplan_meier
from bayes_cnb.spells.spells import Spells

CONSTANT_TOLERANCE = 1e-9  # a log density with a smaller range over the draws is constant


def group_by_person(spells: Spells) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
    """Return the membership matrix, mean weight and first row of each id, or row with no id.

    The matrix, persons by rows, holds each row's weight relative to its person's.
    """
    keys = np.arange(len(spells), dtype=np.uint64)
    if spells.person is not None:
        keys = np.where(spells.person == 0, keys, spells.person)
    person, _ = pd.factorize(keys)
    _, first_rows, row_counts = np.unique(person, return_index=True, return_counts=True)
    weight = np.bincount(person, spells.weight) / row_counts
    entries = spells.weight / weight[person], (person, np.arange(len(spells)))
    return sparse.csr_array(entries), weight, first_rows


@dataclass(frozen=True)
class PointwiseGroups:
    """A builder of groups from draws of the class probabilities, each rows by classes."""

    likelihood: Likelihood  # with a cell for each row
    row_labels: np.ndarray
    sample_coords: Mapping[str, np.ndarray]  # of the chains and the draws
    rng: np.random.Generator

    def build_observed(self) -> dict[str, xr.Dataset]:
        """Return `observed_data` and `constant_data`.

        ArviZ reads a duration's event indicators from the constant with the same name.
        """
        spells = self.likelihood.cells.spells
        names = ["duration", "uncensored"] if _supports_arviz_survival(spells) else ["duration"]
        durations = self._label_rows(dict.fromkeys(names, spells.duration))
        outcomes = {"event": spells.event, "exit": spells.exit, "lower": spells.duration_lower}
        indicators = dict.fromkeys(names, spells.event.astype(int))
        constants = indicators | {"entry": spells.entry, "weight": spells.weight}
        return {
            "observed_data": durations.assign_coords(self._label_rows(outcomes)),
            "constant_data": self._label_rows(constants),
        }

    def build_log_likelihood(self, probability_draws: Iterable[np.ndarray]) -> xr.Dataset:
        """Return a term for each person, so that `az.loo` leaves out the same units as `loo`."""
        likelihood = self.likelihood
        membership, weight, first_rows = group_by_person(likelihood.cells.spells)
        pointwise = np.array([*map(likelihood.compute_cell_terms, probability_draws)])
        pointwise += compute_within_class_log_likelihood(likelihood)
        pointwise = likelihood.weight_scale * weight * (pointwise @ membership.T)
        jitter_constant_columns(pointwise, self.rng)
        return self._label_draws({"duration": pointwise}, self.row_labels[first_rows])

    def build_predictive(self, probability_draws: Iterable[np.ndarray]) -> xr.Dataset:
        """Return a replicate for each draw. `event` and `exit` are coordinates, which ArviZ skips.

        `uncensored` is for `az.plot_ppc_censored`, which reads every replicate as an event.
        """
        spells, grid = self.likelihood.cells.spells, self.likelihood.grid
        if spells.has_intervals:
            warn(
                "interval-censored spells have no replicates, because the model does not include "
                "the times of the visits. The predictive groups are empty.",
                InputWarning,
            )
            return xr.Dataset()
        coord_names = ["event", "exit"] if grid.exits else ["event"]
        arrays = defaultdict(list)
        for times, replicate in draw_replicates(self.likelihood, probability_draws, self.rng):
            for name in ("duration", *coord_names):
                arrays[name].append(getattr(replicate, name))
            if _supports_arviz_survival(spells):
                arrays["uncensored"].append(np.where(times > grid.follow_up, np.inf, times))
        return self._label_draws(arrays, self.row_labels).set_coords(coord_names)

    def _label_rows(self, arrays: Mapping[str, np.ndarray | None]) -> xr.Dataset:
        variables = {name: ("row", values) for name, values in arrays.items() if values is not None}
        return xr.Dataset(variables, {"row": self.row_labels})

    def _label_draws(self, arrays: Mapping[str, ArrayLike], row_labels: np.ndarray) -> xr.Dataset:
        """Return `arrays`, each pooled draws by rows, as chains by draws by rows."""
        coords = {**self.sample_coords, "row": row_labels}
        shape = [len(labels) for labels in coords.values()]
        variables = {name: ([*coords], np.reshape(draws, shape)) for name, draws in arrays.items()}
        return xr.Dataset(variables, coords)


def compute_within_class_log_likelihood(likelihood: Likelihood) -> np.ndarray:
    """Return the log probability of each cell's time and exit given its class; 0 if censored.

    With this term, fits on different edges score the same outcome. It is 0 too for an interval
    that spans an edge, whose outcome weights include it.
    """
    grid, (outcomes, entry_knots) = likelihood.grid, likelihood.outcomes
    # The outcomes of censoring, one for each knot index, precede those of the classes.
    classes = outcomes.astype(int) - (len(grid.knots) + 1)
    has_one_class = (classes >= 0) & (classes < grid.class_count)
    spells = replace(likelihood.cells.spells, event=has_one_class)
    log_probabilities = np.zeros(len(spells))
    if not spells.event.any():
        return log_probabilities

    events, classes = spells[spells.event], classes[spells.event]
    if likelihood.cells.spells.has_intervals:
        weights = likelihood.baseline.compute_interval_weights(grid.locate_events(events))
        probabilities = weights[np.arange(len(events)), classes]
    else:
        probabilities = _compute_left_out_probabilities(likelihood, spells, classes)
    if len(entry_knots):
        # Under delayed entry, the likelihood already includes the class's remaining fraction.
        remaining = likelihood.baseline.outcome_weights[entry_knots[spells.event], classes]
        probabilities /= np.maximum(remaining, MIN_OUTCOME_WEIGHT)
    log_probabilities[spells.event] = np.log(probabilities)
    return log_probabilities


def _compute_left_out_probabilities(
    likelihood: Likelihood, spells: Spells, classes: np.ndarray
) -> np.ndarray:
    """Return P(time and exit | class) for each event, from the Aalen-Johansen curve without it."""
    grid, weight_scale, events = likelihood.grid, likelihood.weight_scale, spells[spells.event]
    curve = fit_kaplan_meier(spells, len(grid.exits))
    step = np.searchsorted(curve.times, events.duration), 0 if events.exit is None else events.exit
    increments = np.diff(curve.get_incidence(curve.times), axis=0, prepend=0)
    step_masses, step_counts = np.maximum(increments[step], 1e-300), curve.counts_by_exit[step]
    class_masses = np.bincount(classes, step_masses * events.weight / step_counts, grid.class_count)
    class_masses[-1] += curve.get_survival(np.inf)
    class_counts = np.bincount(classes, events.weight, grid.class_count)
    class_counts[-1] = spells.weight[spells.duration > grid.edges[-1]].sum()

    # Leaving the spell out removes its part of each mass, but at most half.
    step_masses *= np.maximum(1 - 1 / (weight_scale * step_counts), 0.5)
    denominators = class_masses[classes]
    denominators *= np.maximum(1 - 1 / (weight_scale * class_counts[classes]), 0.5)
    return step_masses / denominators


def jitter_constant_columns(log_densities: np.ndarray, rng: np.random.Generator) -> None:
    """Add negligible noise in place, as ArviZ's Pareto fit warns and gives NaN for a constant."""
    is_constant = np.ptp(log_densities, axis=0) < CONSTANT_TOLERANCE
    noise = rng.standard_normal((len(log_densities), is_constant.sum()))
    log_densities[:, is_constant] += CONSTANT_TOLERANCE * noise


def _supports_arviz_survival(spells: Spells) -> bool:
    """Return whether ArviZ's Kaplan-Meier curve applies: to right censoring and equal weights."""
    return not (np.any(spells.entry) or np.ptp(spells.weight) or spells.has_intervals)
