"""Convert a PyMC trace of named tables into the posterior of a fit."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import xarray as xr

from bayes_cnb._runtime.errors import MAX_DRAW_ENTRIES, InputError, check_limit, format_list
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.inference.nuts import NUTPIE_STATISTIC_NAMES, diagnose_convergence
from bayes_cnb.inference.posterior import MAX_DRAW_COUNT, SampledPosterior
from bayes_cnb.io.columns import format_label, normalize_label
from bayes_cnb.likelihood.tables import normalize_logits

_SAMPLE_DIMS = ("chain", "draw")
_REMEDY = "Sample to_pymc's model of the same rows, or pass this model to cccl as `like`."


def replace_posterior(fitted: Fitted, trace: object) -> Fitted:
    """Return the fit with the trace's draws, and the mean of their log tables as its estimate."""
    groups = _read_groups(trace)
    bounds, joint = fitted.design.bounds, fitted.prior.joint
    tables = normalize_logits(_stack_log_tables(fitted, groups), bounds, joint)
    mean_tables = normalize_logits(tables.mean(axis=(0, 1)), bounds, joint)

    sample_stats = groups.get("sample_stats", xr.Dataset())
    arviz_names = {nutpie_name: name for name, nutpie_name in NUTPIE_STATISTIC_NAMES.items()}
    statistics = {
        arviz_names.get(str(name), str(name)): values.to_numpy()
        for name, values in sample_stats.items()
        if values.shape == tables.shape[:2] and values.dtype.kind in "biuf"
    }
    divergences = int(np.sum(statistics.get("diverging", 0)))
    convergence = diagnose_convergence(fitted.baseline, bounds, fitted.margins, tables, divergences)
    return replace(
        fitted,
        estimate=replace(fitted.estimate, tables=mean_tables, log_likelihood=np.nan),
        posterior=SampledPosterior(tables, statistics, convergence, "trace"),
    )


def _read_groups(trace: object) -> dict[str, xr.Dataset]:
    """Return the ArviZ groups of a DataTree, a Dataset or a variational approximation."""
    if hasattr(trace, "sample") and hasattr(trace, "groups") and hasattr(trace, "model"):
        trace = trace.sample(MAX_DRAW_COUNT, random_seed=0)  # the result of `pm.fit`
    groups = {}
    if isinstance(trace, xr.DataTree):
        groups = {name: group.to_dataset() for name, group in trace.children.items()}
        trace = groups.get("posterior", trace.to_dataset())
    if not isinstance(trace, xr.Dataset) or not all(trace.sizes.get(dim) for dim in _SAMPLE_DIMS):
        raise InputError(
            "`trace` must hold posterior draws by chain and draw, as the result of pm.sample or "
            f"pm.fit does; got a {type(trace).__name__} with none."
        )
    return groups | {"posterior": trace}


def _stack_log_tables(fitted: Fitted, groups: dict[str, xr.Dataset]) -> np.ndarray:
    """Return the trace's log tables as chains by draws by levels by classes."""
    # A table that `pm.do` has fixed is in constant_data.
    variables = {**groups.get("constant_data", {}), **groups["posterior"]}
    design, class_labels = fitted.design, fitted.grid.labels
    labels_by_variable = {"class_prior": [class_labels]}
    for key, feature in zip(design.keys, design.all_features, strict=True):
        labels_by_variable[f"table_{key}"] = [class_labels, feature.levels]
    _validate_variable_names([*map(str, variables)], [*labels_by_variable])

    chain_count, draw_count = (groups["posterior"].sizes[dim] for dim in _SAMPLE_DIMS)
    entry_count = chain_count * draw_count * fitted.tables.size
    check_limit(entry_count, MAX_DRAW_ENTRIES, "table entries over all draws", "Thin the trace.")
    log_tables = np.empty((chain_count, draw_count, *fitted.tables.shape))
    spans = [slice(1), *(rows for _, rows in design.spans)]
    for (name, labels), rows in zip(labels_by_variable.items(), spans, strict=True):
        log_tables[:, :, rows] = _read_log_table(variables[name], labels)
    return log_tables


def _validate_variable_names(names: list[str], expected_names: list[str]) -> None:
    """Raise InputError if a table of the model is missing, or the trace has another one."""
    if missing_names := [name for name in expected_names if name not in names]:
        raise InputError(
            f"the trace has no {format_list(missing_names)}, which this model needs. {_REMEDY}"
        )
    # A name may also extend an expected one, as that of a transformed value does.
    prefixes = tuple(f"{name}_" for name in expected_names)
    table_names = [name for name in names if name.startswith("table_")]
    if extra_names := [name for name in table_names if not f"{name}_".startswith(prefixes)]:
        raise InputError(
            f"the trace has {format_list(extra_names)}, which this model lacks. {_REMEDY}"
        )


def _read_log_table(table: xr.DataArray, labels: list[list[str]]) -> np.ndarray:
    """Return the logarithm of one table as chains by draws by levels by classes.

    `labels` holds the expected class labels and then, except for the class prior, the levels.
    """
    dims = [dim for dim in table.dims if dim not in _SAMPLE_DIMS]
    dims.sort(key=lambda dim: dim != "class")
    expected_shape = tuple(map(len, labels))
    actual_shape = tuple(table.sizes[dim] for dim in dims)
    if actual_shape != expected_shape:
        raise InputError(
            f"{table.name!r} must have the shape {expected_shape} in each draw, classes first; "
            f"got {actual_shape}. {_REMEDY}"
        )
    for dim, expected_labels in zip(dims, labels, strict=True):
        table = _align_dimension(table, dim, expected_labels, is_class_dim=dim == dims[0])
    table = table.expand_dims([dim for dim in _SAMPLE_DIMS if dim not in table.dims])
    values = table.transpose(*_SAMPLE_DIMS, *dims[::-1]).to_numpy()
    if not (np.isfinite(values) & (values >= 0)).all():
        raise InputError(
            f"{table.name!r} must hold probabilities; got a negative or missing value. "
            "Record the table itself under that name, not its logarithm."
        )
    return np.log(np.maximum(values, 1e-300)).reshape(*values.shape[:2], -1, expected_shape[0])


def _align_dimension(
    table: xr.DataArray, dim: Hashable, expected_labels: list[str], is_class_dim: bool
) -> xr.DataArray:
    """Return `table` with `dim` in the order of `expected_labels`. Raise if the labels differ."""
    actual_labels = [*map(format_label, table[dim].to_numpy().tolist())]
    if actual_labels == [*map(str, range(len(actual_labels)))]:  # xarray's default coordinates
        return table
    actual_keys = [*map(normalize_label, actual_labels)]
    expected_keys = [*map(normalize_label, expected_labels)]
    if actual_keys == expected_keys:
        return table
    if sorted(actual_keys) == sorted(expected_keys):
        return table.isel({dim: [*map(actual_keys.index, expected_keys)]})
    # Classes may have any labels, except interval labels that state other edges.
    if is_class_dim and not actual_labels[-1].startswith("over "):
        return table
    raise InputError(
        f"{table.name!r} must have the coordinates {format_list(expected_labels)}; got "
        f"{format_list(actual_labels)}. {_REMEDY}"
    )
