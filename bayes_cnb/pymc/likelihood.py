"""The censored likelihood of user-defined tables and offsets, with its predictions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from numpy.typing import ArrayLike
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorLike, TensorVariable

from bayes_cnb._runtime.errors import (
    MAX_DRAW_ENTRIES,
    InputError,
    check_limit,
    format_invalid_values,
    format_list,
)
from bayes_cnb._runtime.threads import track_progress
from bayes_cnb.features.cells import Cells, merge_cells
from bayes_cnb.features.column_statistics import count_values
from bayes_cnb.features.design import Design, warn_unseen
from bayes_cnb.features.feature import MISSING_LEVEL, Feature
from bayes_cnb.features.levels import make_feature, make_quantile_resolution
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.observed import read_observed
from bayes_cnb.forecast.pointwise import PointwiseGroups
from bayes_cnb.io.columns import format_label, get_column
from bayes_cnb.io.frames import Table, to_frame
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.grid import TimeGrid, validate_edges
from bayes_cnb.priors.dirichlet import FlatPrior
from bayes_cnb.pymc.baseline import SymbolicBaseline
from bayes_cnb.pymc.model import DensityOp, stack_log_tables
from bayes_cnb.spells.life_table import LifeTable
from bayes_cnb.spells.rules import Column, OutcomeColumns, OutcomeReader, Rules, resolve_outcome
from bayes_cnb.spells.time_units import convert_to_unit

_MAX_LISTED_NAMES = 50


class FittedModel(Protocol):
    """The part of `CensoredNaiveBayes` that `cccl` uses."""

    @property
    def fitted(self) -> Fitted: ...


class _EncodedData(NamedTuple):
    design: Design
    likelihood: Likelihood  # with a cell for each row that defines a spell
    row_labels: pd.Index
    unit: str | None


@dataclass(frozen=True)
class CCCL:
    """The result of `cccl`. Its methods return differentiable expressions.

    Attributes
    ----------
    potential : TensorVariable
        The log-likelihood.

    Examples
    --------
    >>> import numpy as np, pandas as pd, pymc as pm
    >>> from bayes_cnb.pymc import cccl
    >>> spells = pd.DataFrame({"weeks": [1, 2, 3, 4]})
    >>> with pm.Model():
    ...     likelihood = cccl(np.array([0.25, 0.75]), {}, spells, duration="weeks", edges=[2])
    >>> likelihood.potential.name
    'cccl'
    """

    potential: TensorVariable
    logits: TensorVariable
    offset: TensorVariable | None  # of the rows of `data`
    data: _EncodedData
    baseline: SymbolicBaseline

    def probabilities(self, X: Table, offset: TensorLike | None = None) -> TensorVariable:
        """Return the class probabilities p(class | x).

        Parameters
        ----------
        X : DataFrame
            Rows to predict, with a column for each table.
        offset : tensor, optional
            The offset of these rows, if the likelihood has one.

        Returns
        -------
        TensorVariable
            Rows by classes.

        Examples
        --------
        >>> import numpy as np, pandas as pd, pymc as pm
        >>> from bayes_cnb.pymc import cccl
        >>> spells = pd.DataFrame({"weeks": [1, 2, 3, 4]})
        >>> with pm.Model():
        ...     likelihood = cccl(np.array([0.25, 0.75]), {}, spells, duration="weeks", edges=[2])
        >>> likelihood.probabilities(spells[:1]).eval()
        array([[0.25, 0.75]])
        """
        if offset is None and self.offset is not None:
            raise InputError(
                "the likelihood has an `offset`, so a prediction needs one too. Pass that of the "
                "rows of X, or 0 for none."
            )
        design = self.data.design
        codes = design.encode(to_frame(X, design.names))
        warn_unseen(*design.count_unseen(codes))
        if offset is not None and not np.isscalar(offset):
            offset = _validate_offset(offset, codes.shape[1], self.data.likelihood.grid)
        return _build_probabilities(self.logits, codes, offset)

    def survival(
        self, X: Table, times: ArrayLike, offset: TensorLike | None = None
    ) -> TensorVariable:
        """Return P(T > t | x), as in `predict_survival`: equations (survival), (ratio) and (tail).

        Between the edges it depends on the baseline hazard, whose uncertainty is added to the model
        as the variable `<name>_baseline`.

        Parameters
        ----------
        X, offset
            As in `probabilities`.
        times : array-like
            Horizons, up to the longest follow-up.

        Returns
        -------
        TensorVariable
            Rows by horizons.

        Examples
        --------
        >>> import numpy as np, pandas as pd, pymc as pm
        >>> from bayes_cnb.pymc import cccl
        >>> spells = pd.DataFrame({"weeks": [1, 2, 3, 4]})
        >>> with pm.Model():
        ...     likelihood = cccl(np.array([0.25, 0.75]), {}, spells, duration="weeks", edges=[2])
        >>> likelihood.survival(spells[:1], [2]).eval()
        array([[0.75]])
        """
        grid, probabilities = self.data.likelihood.grid, self.probabilities(X, offset)
        indices = grid.count_knots(grid.validate_horizons(convert_to_unit(times, self.data.unit)))
        class_weights, tail_hazards = self.baseline.build_weights(indices, probabilities)
        survival = probabilities @ class_weights.T
        if indices.max() <= grid.tail_start:
            return survival
        ratios = self.data.likelihood.baseline.tail.compute_hazard_ratios(probabilities, pt.log1p)
        return survival * pt.exp(-ratios @ tail_hazards.T)

    def incidence(
        self, X: Table, times: ArrayLike, exit: str, offset: TensorLike | None = None
    ) -> TensorVariable:
        """Return the cumulative incidence P(`exit` at or before t | x): equation (incidence).

        Parameters
        ----------
        X, offset
            As in `probabilities`.
        times : array-like
            Horizons, up to the last edge.
        exit : str
            The name of one of the competing exits.

        Returns
        -------
        TensorVariable
            Rows by horizons.

        Examples
        --------
        >>> import numpy as np, pandas as pd, pymc as pm
        >>> from bayes_cnb.pymc import cccl
        >>> spells = pd.DataFrame({"weeks": [1, 2, 3], "exit": ["job", "training", None]})
        >>> prior = np.array([0.5, 0.2, 0.3])
        >>> with pm.Model():
        ...     likelihood = cccl(prior, {}, spells, duration="weeks", exit="exit", edges=[2])
        >>> likelihood.incidence(spells[:1], [2], "job").eval()
        array([[0.5]])
        """
        grid = self.data.likelihood.grid
        if exit not in grid.exits:
            exit_names = format_list(grid.exits) or "none were given"
            raise InputError(
                f"`exit` must be one of the competing exits ({exit_names}): found {exit!r}."
            )
        horizons = grid.validate_horizons(convert_to_unit(times, self.data.unit))
        if horizons.max() > grid.edges[-1]:
            raise InputError(
                f"`times` must be at most the last edge, {grid.edges[-1]:g}, because the open "
                f"class does not distinguish exits: found {horizons.max():g}. Add a later edge."
            )
        probabilities = self.probabilities(X, offset)
        class_weights, _ = self.baseline.build_weights(grid.count_knots(horizons), probabilities)
        is_exit = grid.class_exits == grid.exits.index(exit)
        return probabilities @ ((1 - class_weights) * is_exit).T

    def to_inference_data(self, trace: xr.DataTree, seed: int = 0) -> xr.DataTree:
        """Return a copy of `trace` with the groups that `az.loo` and predictive checks read.

        Parameters
        ----------
        trace : DataTree
            The result of `pm.sample` on the model of this likelihood.
        seed : int
            Seeds the replicates.

        Returns
        -------
        DataTree
            With `log_likelihood`, `posterior_predictive`, `observed_data` and `constant_data`,
            as in `assessment.inference_data`.

        Examples
        --------
        >>> import arviz as az, numpy as np, pandas as pd, pymc as pm
        >>> from bayes_cnb.pymc import cccl
        >>> spells = pd.DataFrame({"weeks": [1, 2, 3, 4]})
        >>> with pm.Model():
        ...     class_prior = pm.Dirichlet("class_prior", np.ones(2))
        ...     likelihood = cccl(class_prior, {}, spells, duration="weeks", edges=[2])
        >>> trace = az.from_dict({"posterior": {"class_prior": [[[0.5, 0.5], [0.4, 0.6]]]}})
        >>> likelihood.to_inference_data(trace)["log_likelihood"]["duration"].shape
        (1, 2, 4)
        """
        if not isinstance(trace, xr.DataTree) or "posterior" not in trace.children:
            raise InputError(
                "`trace` must have a posterior group, as the result of pm.sample does; got a "
                f"{type(trace).__name__} with none."
            )
        likelihood, posterior = self.data.likelihood, trace["posterior"].to_dataset()
        sample_coords = {dim: posterior[dim].to_numpy() for dim in ("chain", "draw")}
        entry_count = posterior.sizes["chain"] * posterior.sizes["draw"] * len(likelihood.cells)
        check_limit(entry_count, MAX_DRAW_ENTRIES, "draws times rows", "Thin the trace.")
        row_labels, rng = np.asarray(self.data.row_labels), np.random.default_rng(seed)
        pointwise = PointwiseGroups(likelihood, row_labels, sample_coords, rng)
        groups = pointwise.build_observed() | {
            "log_likelihood": pointwise.build_log_likelihood(self._evaluate_draws(posterior)),
            "posterior_predictive": pointwise.build_predictive(self._evaluate_draws(posterior)),
        }
        tree = trace.copy()
        for name, group in groups.items():
            datasets = [group, tree[name].to_dataset()] if name in tree.children else [group]
            tree[name] = xr.merge(datasets, compat="override", join="exact")
        return tree

    def _evaluate_draws(self, posterior: xr.Dataset) -> Iterator[np.ndarray]:
        """Yield the class probabilities of the likelihood's rows at each draw of `posterior`."""
        codes, free_variables = self.data.likelihood.cells.codes, self.baseline.model.free_RVs
        probabilities = _build_probabilities(self.logits, codes, self.offset)
        graph_variables = set(ancestors([probabilities], blockers=free_variables))
        inputs = [variable for variable in free_variables if variable in graph_variables]
        names = [variable.name for variable in inputs]
        if missing_names := [name for name in names if name not in posterior]:
            raise InputError(
                f"the trace has no {format_list(missing_names)}, which the likelihood depends on. "
                "Sample the model in which `cccl` was called, and keep all its variables."
            )
        evaluate = pytensor.function(inputs, probabilities, mode="FAST_COMPILE")
        arrays = [posterior[name].transpose("chain", "draw", ...).to_numpy() for name in names]
        indices = [*np.ndindex(posterior.sizes["chain"], posterior.sizes["draw"])]
        for index in track_progress(indices, "evaluating draws"):
            yield evaluate(*(array[index] for array in arrays))


def cccl(
    class_prior: TensorLike,
    tables: Mapping[str, TensorLike],
    X: Table,
    y: Rules | np.ndarray | None = None,
    *,
    edges: ArrayLike | None = None,
    like: FittedModel | None = None,
    offset: TensorLike | None = None,
    duration: Column = None,
    event: Column = None,
    exit: Column = None,
    entry: Column = None,
    duration_upper: Column = None,
    sample_weight: Column = None,
    name: str = "cccl",
) -> CCCL:
    """Add the censored likelihood of naive Bayes to the current PyMC model, as one Potential.

        Σ log Σ_{k allowed} p(k | x),  p(k | x) ∝ class_prior[k] Π_i tables[i][k, x_i] e^offset[k]

    Parameters
    ----------
    class_prior : tensor
        The probability of each class: each interval (and exit, within it), then the open class.
    tables : dict of tensors
        Column name -> p(level | class), classes by levels. The levels are the coordinates of the
        table's last dimension, or else the column's sorted values, with missing values last.
    X, y, duration, event, exit, entry, duration_upper, sample_weight
        As in `fit`. A weight multiplies its row's term.
    edges : array-like, optional
        The increasing upper bounds of the intervals.
    like : CensoredNaiveBayes, optional
        Instead of `edges`: a fitted model whose classes, bins and derived features are used.
    offset : tensor, optional
        Added to the class logits, rows of X by classes: for continuous covariates and frailties.
    name : str
        The name of the Potential.

    Returns
    -------
    CCCL
        The `potential`, and `survival`, `incidence` and `probabilities` as expressions.
        `to_inference_data` prepares a trace for ArviZ.

    Examples
    --------
    >>> import numpy as np, pandas as pd, pymc as pm
    >>> from bayes_cnb.pymc import cccl
    >>> spells = pd.DataFrame({"sex": [*"fmfm"], "weeks": [1, 2, 3, 4], "ended": [1, 1, 0, 1]})
    >>> with pm.Model():
    ...     class_prior = pm.Dirichlet("class_prior", np.ones(3))
    ...     tables = {"sex": pm.Dirichlet("table_sex", np.ones((3, 2)))}
    ...     likelihood = cccl(
    ...         class_prior, tables, spells, duration="weeks", event="ended", edges=[1, 3]
    ...     )
    ...     pm.Deterministic("survival", likelihood.survival(spells, [1, 3])).type.shape
    (4, 2)
    """
    if (edges is None) == (like is None):
        raise InputError("pass exactly one of `edges` and `like`, a fitted model that has edges.")
    if not isinstance(tables, Mapping):
        raise InputError(
            "`tables` must be a dict from each column's name to its table: "
            f"found {type(tables).__name__}."
        )
    tables = {format_label(column): table for column, table in tables.items()}
    outcome = OutcomeColumns(duration, event, entry, sample_weight, exit, duration_upper)
    if like is None:
        assert edges is not None
        data = _encode_data(X, resolve_outcome(X, y, outcome), tables, edges)
    else:
        fitted = like.fitted
        frame, cells, _ = read_observed(fitted, X, y, allow_intervals=True, **outcome._asdict())
        data = _EncodedData(fitted.design, fitted.build_likelihood(cells), frame.index, fitted.unit)

    likelihood, row_offset = data.likelihood, None
    logits = _stack_validated_tables(class_prior, tables, data.design, likelihood.grid)
    if offset is None:
        cells = Cells(likelihood.cells.codes, replace(likelihood.cells.spells, person=None))
        merged_likelihood = replace(likelihood, cells=merge_cells(cells))
        value = DensityOp(merged_likelihood.evaluate_conditional)(logits)
    else:
        row_offset = _select_offset_rows(offset, to_frame(X).index, data)
        probabilities = _build_probabilities(logits, likelihood.cells.codes, row_offset)
        terms = likelihood.compute_cell_terms(probabilities, pt.log)
        value = (likelihood.weight_scale * likelihood.weight * terms).sum()
    baseline = SymbolicBaseline(likelihood.baseline, pm.modelcontext(None), f"{name}_baseline")
    return CCCL(pm.Potential(name, value), logits, row_offset, data, baseline)


def _build_probabilities(
    logits: TensorVariable, codes: np.ndarray, offset: TensorLike | None
) -> TensorVariable:
    """Return equation (bayes) with `offset` added to the logits, rows by classes."""
    padded_logits = pt.concatenate([logits, pt.zeros_like(logits[:1])])  # for unseen levels
    row_logits = padded_logits[np.vstack([np.zeros(codes.shape[1], int), codes])].sum(axis=0)
    return pt.special.softmax(row_logits if offset is None else row_logits + offset, axis=1)


def _validate_offset(offset: TensorLike, row_count: int, grid: TimeGrid) -> TensorVariable:
    axes = f"the rows of X by the classes {format_list(grid.labels)}"
    return _validate_shape(offset, (row_count, grid.class_count), "`offset`", axes)


def _select_offset_rows(offset: TensorLike, index: pd.Index, data: _EncodedData) -> TensorVariable:
    """Return the rows of `offset` that define a spell, given the `index` of the whole table."""
    tensor = _validate_offset(offset, len(index), data.likelihood.grid)
    if len(index) == len(data.row_labels):
        return tensor
    if not index.is_unique:
        raise InputError(
            "some rows of X are left out, so `offset` needs X to have a unique index. Call "
            "X.reset_index(drop=True) first."
        )
    return tensor[index.get_indexer(data.row_labels)]


def _encode_data(
    X: Table, reader: OutcomeReader, tables: Mapping[str, TensorLike], edges: ArrayLike
) -> _EncodedData:
    """Encode `X` with the levels of `tables`, and build its likelihood on `edges`."""
    frame = to_frame(X)
    unit, exit_count = reader.open_source(frame).unit, len(reader.exits) or 1
    frame, spells, _ = reader.read_frame(frame)
    if not spells.event.any():
        raise InputError("there are no events: every spell is censored. Check the event column.")

    features = [_build_feature(get_column(frame, name), table) for name, table in tables.items()]
    design = Design(tuple(features))
    codes = design.encode(frame)
    for feature, is_unseen in zip(features, codes == design.row_count, strict=True):
        if is_unseen.any():
            invalid_values = format_invalid_values(frame[feature.name][is_unseen])
            raise InputError(
                f"column {feature.name!r} must contain only the levels of its table, "
                f"{format_list(feature.levels)}: {invalid_values}. "
                f"Add the level to the coordinates, with {MISSING_LEVEL!r} last."
            )

    edge_times = validate_edges(convert_to_unit(edges, unit), exit_count)
    life_table = LifeTable.from_spells(spells, exit_count, nonparametric=False)
    baseline = FlatPrior().build_baseline(life_table, edge_times, reader.exits)
    baseline = baseline.add_interpolation_error(spells)
    likelihood = Likelihood(Cells(codes, spells), baseline, design.bounds)
    return _EncodedData(design, likelihood, frame.index, unit)


def _build_feature(column: pd.Series, table: TensorLike) -> Feature:
    """Return a feature with the levels of the table's coordinates, or else those of `column`."""
    model = pm.modelcontext(None)
    dims = model.named_vars_to_dims.get(getattr(table, "name", None), [None])
    if (coordinates := model.coords.get(dims[-1])) is not None:
        labels = [format_label(coordinate) for coordinate in coordinates]
        has_missing = labels[-1] == MISSING_LEVEL
        return Feature(str(column.name), labels[:-1] if has_missing else labels, has_missing)

    counts = count_values(column, None, is_categorical=True)
    feature = make_feature(counts, make_quantile_resolution(2))
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = map(format_label, column.cat.categories)
        if [label for label in categories if label in feature.labels] != feature.labels:
            raise InputError(
                f"the categories of column {column.name!r} are neither ordered nor sorted, so the "
                "order of its levels is ambiguous. Give its table dims with coordinates."
            )
    return feature


def _stack_validated_tables(
    class_prior: TensorLike, tables: Mapping[str, TensorLike], design: Design, grid: TimeGrid
) -> TensorVariable:
    """Return the stacked logits; raise InputError if a name or a shape differs from `design`."""
    names = [feature.name for feature in design.all_features]
    if set(names) != set(tables):
        raise InputError(
            f"`tables` must be those of the fitted model, {format_list(names, _MAX_LISTED_NAMES)}: "
            f"found {format_list(tables, _MAX_LISTED_NAMES) or 'none'}. "
            "See its tables_ for their names and shapes."
        )
    class_axis = f"the classes {format_list(grid.labels)}"
    tensors = [_validate_shape(class_prior, (grid.class_count,), "`class_prior`", class_axis)]
    for feature in design.all_features:
        table, shape = tables[feature.name], (grid.class_count, len(feature))
        axes = f"{class_axis} by the levels {format_list(feature.levels)}"
        tensors.append(_validate_shape(table, shape, f"the table of {feature.name!r}", axes))
    return stack_log_tables(*tensors)


def _validate_shape(
    values: TensorLike, expected_shape: tuple[int, ...], name: str, axes: str
) -> TensorVariable:
    """Return `values` as a tensor of static shape. `name` and `axes` are for the error message."""
    tensor = pt.as_tensor(np.asarray(values) if isinstance(values, pd.DataFrame) else values)
    shape = tensor.type.shape
    if None in shape:
        shape = tuple(tensor.shape.eval(mode="FAST_COMPILE").tolist())
    if shape != expected_shape:
        raise InputError(f"{name} must have the shape {expected_shape}, for {axes}: found {shape}.")
    return pt.specify_shape(tensor, expected_shape)
