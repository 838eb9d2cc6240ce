"""Store a fit as one netCDF file: arrays as variables, and metadata as versioned JSON.

The keys in the file are part of its format, so they are mapped to field names explicitly.
"""

import hashlib
import io
import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import h5netcdf
import numpy as np
from scipy import sparse

from bayes_cnb._runtime.errors import InputError
from bayes_cnb._runtime.output import write_bytes
from bayes_cnb.estimator.migrations import Arrays, Metadata, migrate_version_1, migrate_version_2
from bayes_cnb.features.design import Design, Interaction, RiskScore
from bayes_cnb.features.feature import Feature
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.series import CalendarSeries
from bayes_cnb.inference.information import Block, Whitening
from bayes_cnb.inference.parameterization import Parameterization
from bayes_cnb.inference.posterior import ConvergenceDiagnostics, LaplacePosterior, SampledPosterior
from bayes_cnb.likelihood.baseline import BaselineHazard
from bayes_cnb.likelihood.grid import TimeGrid
from bayes_cnb.priors.base import Estimate, Prior, ScoreJacobian
from bayes_cnb.priors.dirichlet import serialize_concentration
from bayes_cnb.priors.factory import PRIORS
from bayes_cnb.priors.power_prior import HistoricalModel, PowerPrior
from bayes_cnb.spells.contract import TableContract
from bayes_cnb.spells.monthly import MonthGrid
from bayes_cnb.spells.product_limit import SurvivalCurve
from bayes_cnb.spells.rules import Dates, Durations

FORMAT_VERSION = 3
_FORMAT_NAME = "bayes_cnb model"
_RULES_BY_NAME = {"Durations": Durations, "Dates": Dates}
_STATISTIC_PREFIX = "sampler_"
_HISTORICAL_PREFIX = "earlier_"
_CALENDAR_PREFIX = "calendar_"
_CALENDAR_DIMS = {
    "observed": "month series",
    "expected": "month series",
    "null_variances": "month series",
    "stock": "month",
    "bulk_hazards": "month band exit",
    "bulk_days": "bulk_day",
}
_MAX_UNCOMPRESSED_SIZE = 1_000

# The fields of a prior that are stored under another key.
_PRIOR_KEYS = {
    "resolved_alphas": "settled",
    "historical_model": "earlier",
    "is_rejected": "outweighed",
}
_PRIOR_FIELDS = {key: field for field, key in _PRIOR_KEYS.items()}

type _Variables = dict[str, tuple[str, np.ndarray]]  # name -> (space-separated dimensions, values)


def write_model(fitted: Fitted, settings: dict[str, Any], path: str | Path) -> None:
    """Write the fit and the estimator's parameters to `path`, atomically."""
    variables = _serialize_arrays(fitted)
    description = json.dumps(_serialize_metadata(fitted, settings), default=_to_json_value)
    arrays = {name: values for name, (_, values) in variables.items()}
    buffer = io.BytesIO()
    with h5netcdf.File(buffer, "w") as file:
        file.attrs.update(
            format=_FORMAT_NAME,
            format_version=FORMAT_VERSION,
            description=description,
            checksum=_compute_checksum(description, arrays),
        )
        for name, (dims, values) in variables.items():
            sizes = dict(zip(dims.split(), values.shape, strict=True))
            new_sizes = {dim: size for dim, size in sizes.items() if dim not in file.dimensions}
            file.dimensions.update(new_sizes)
            is_large = values.size > _MAX_UNCOMPRESSED_SIZE
            options = {"compression": "gzip", "compression_opts": 1} if is_large else {}
            file.create_variable(name, tuple(sizes), data=values, **options)
    write_bytes(buffer.getvalue(), path)


def read_model(path: str | Path) -> tuple[Fitted, dict[str, Any]]:
    """Return the fit and the estimator's parameters from a file of any released format."""
    version, metadata, arrays = _read_contents(path)
    if version == 1:
        metadata, arrays = migrate_version_1(metadata, arrays)
    if version <= 2:
        metadata, arrays = migrate_version_2(metadata, arrays)
    fitted, settings = _restore_fitted(metadata, arrays), metadata["settings"]
    if isinstance(fitted.prior, PowerPrior):
        settings["prior"] = fitted.prior.historical_model
    return fitted, settings


def _read_contents(path: str | Path) -> tuple[int, Metadata, Arrays]:
    """Return the format version, the metadata and the arrays, after verifying the checksum."""
    if not Path(path).is_file():
        raise InputError(f"there is no model file {path}. Create one with bayes-cnb fit or save().")
    corrupt_message = f"{path} is corrupt or is not a bayes_cnb model. Restore it, or fit again."
    try:
        with h5netcdf.File(path, "r") as file:
            attrs = dict(file.attrs)
            version = int(attrs["format_version"]) if attrs.get("format") == _FORMAT_NAME else 0
            if 1 <= version <= FORMAT_VERSION:
                arrays = {name: variable[...] for name, variable in file.variables.items()}
                if attrs["checksum"] == _compute_checksum(attrs["description"], arrays):
                    return version, json.loads(attrs["description"]), arrays
    except Exception as error:  # HDF5 raises many exception types for a corrupt file
        raise InputError(corrupt_message) from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, which is newer than this release reads "
            f"({FORMAT_VERSION}). Upgrade bayes-cnb."
        )
    raise InputError(corrupt_message)


def _to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value)


def _compute_checksum(description: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(description.encode())
    for name in sorted(arrays):
        digest.update(np.ascontiguousarray(arrays[name], "<f8"))
    return digest.hexdigest()


def _serialize_arrays(fitted: Fitted) -> _Variables:
    estimate = fitted.estimate
    parameterization, whitening = estimate.laplace.parameterization, estimate.laplace.whitening
    basis = parameterization.basis.tocoo()
    # The blocks, of which a large model has hundreds, are concatenated into two variables.
    blocks = whitening.blocks
    indices = np.concatenate([np.zeros(0, int), *(block.indices for block in blocks)])
    entries = np.concatenate([np.zeros(0, np.float32), *(block.matrix.ravel() for block in blocks)])
    if (entries.astype(np.float32) == entries).all():
        entries = entries.astype(np.float32)
    variables = {
        **_serialize_baseline(fitted.baseline),
        "level_weights": ("level", fitted.level_weights),
        "log_tables": ("level class", fitted.tables),
        "basis_values": ("basis_entry", basis.data),
        "basis_levels": ("basis_entry", basis.row),
        "basis_terms": ("basis_entry", basis.col),
        "directions": ("direction class", parameterization.directions),
        "free": ("component term", parameterization.free_mask.astype(np.uint8)),
        "discrepancy_sd": ("direction", estimate.discrepancy_sd),
        "release_factors": ("coefficient", estimate.release_factors),
        "mode": ("coefficient", estimate.mode),
        "prior_precision": ("coefficient", estimate.precision),
        "laplace_scale": ("coefficient", whitening.scale),
        "laplace_shear": ("coefficient", whitening.shear),
        "laplace_places": ("block_place", indices),
        "laplace_blocks": ("block_entry", entries),
    }
    for index, (_, derivatives) in enumerate(estimate.score_jacobians):
        variables[f"score_jacobian_{index}"] = (f"score_bin_{index} class", derivatives)
    if isinstance(fitted.prior, PowerPrior):
        variables |= _serialize_historical_model(fitted.prior.historical_model)
    if fitted.calendar:
        for name, dims in _CALENDAR_DIMS.items():
            variables[_CALENDAR_PREFIX + name] = (dims, getattr(fitted.calendar, name))
    if parameterization.origin is not fitted.tables:
        variables["laplace_centre"] = ("level class", parameterization.origin)
    if isinstance(fitted.posterior, SampledPosterior):
        variables["log_table_draws"] = ("chain draw level class", fitted.posterior.tables)
        for name, values in fitted.posterior.statistics.items():
            variables[_STATISTIC_PREFIX + name] = ("chain draw", values.astype(float))
    return variables


def _serialize_baseline(baseline: BaselineHazard) -> _Variables:
    variables = {
        "edges": ("edge", baseline.grid.edges),
        "knots": ("knot", baseline.grid.knots),
        "ended": ("knot exit", baseline.curve.counts_by_exit),
        "at_risk": ("knot", baseline.curve.at_risk_counts),
    }
    if baseline.tail_ratios is not None:
        variables["tail_ratios"] = ("place exit", baseline.tail_ratios)
    if baseline.interpolation_variances is not None:
        variables["interpolation_variances"] = ("interval", baseline.interpolation_variances)
    return variables


def _serialize_historical_model(model: HistoricalModel) -> _Variables:
    variables = {"log_tables": ("level class", model.tables), "margins": ("level", model.margins)}
    prefixed_variables = {}
    for name, (dims, values) in (variables | _serialize_baseline(model.baseline)).items():
        prefixed_dims = " ".join(_HISTORICAL_PREFIX + dim for dim in dims.split())
        prefixed_variables[_HISTORICAL_PREFIX + name] = (prefixed_dims, values)
    return prefixed_variables


def _serialize_metadata(fitted: Fitted, settings: dict[str, Any]) -> Metadata:
    estimate, prior, rules, calendar = fitted.estimate, fitted.prior, fitted.rules, fitted.calendar
    prior_fields = {_PRIOR_KEYS.get(field, field): value for field, value in vars(prior).items()}
    if isinstance(prior, PowerPrior):
        prior_fields["earlier"] = _serialize_structure(prior.historical_model)
    metadata = {
        "settings": _serialize_settings(settings, prior),
        "prior": [prior.name, prior_fields],
        **_serialize_structure(fitted),
        "columns": fitted.columns,
        "power": fitted.weight_scale,
        "weight_kind": fitted.weight_kind,
        "log_likelihood": estimate.log_likelihood,
        "shortfall": estimate.newton_decrement,
        "score_exits": [jacobian.exit_index for jacobian in estimate.score_jacobians],
        "term_bounds": estimate.laplace.parameterization.term_bounds,
        "blocks": [len(block.indices) for block in estimate.laplace.whitening.blocks],
        "posterior": fitted.posterior.name,
        "mixing": fitted.posterior.convergence,
        "seed": fitted.seed,
        "rules": rules and [type(rules).__name__, asdict(rules)],
        "contract": asdict(fitted.contract),
        "account": [[*key, row_count] for key, row_count in fitted.account.items()],
        "left_out": fitted.excluded_columns,
        "fingerprint": fitted.fingerprint,
    }
    if calendar:
        metadata["calendar"] = [calendar.grid, calendar.entry_rate, calendar.weight_scale]
    return metadata


def _serialize_settings(settings: dict[str, Any], prior: Prior) -> dict[str, Any]:
    """Return the estimator's parameters, with those that JSON cannot represent replaced."""
    serialized = settings | {"concentration": serialize_concentration(settings["concentration"])}
    if not isinstance(settings["random_state"], int | np.integer):
        serialized["random_state"] = None
    if isinstance(prior, PowerPrior) or not isinstance(settings["prior"], str):
        serialized["prior"] = "smooth"  # `read_model` restores the historical model
    return serialized


def _serialize_structure(model: Fitted | HistoricalModel) -> Metadata:
    """Return the design, the time unit and the scalar fields of the time grid."""
    design, grid = model.design, model.baseline.grid
    return {
        "features": [*map(asdict, design.features)],
        "pairs": [*map(asdict, design.interactions)],
        "risk_scores": [*map(asdict, design.risk_scores)],
        "follow_up": grid.follow_up,
        "seen_from": grid.truncation_time,
        "resolution": grid.resolution,
        "exits": grid.exits,
        "unit": model.unit,
    }


def _restore_fitted(metadata: Metadata, arrays: Arrays) -> Fitted:
    prior = _restore_prior(metadata, arrays)
    laplace = _restore_laplace(metadata, arrays, prior.joint)
    estimate = Estimate(
        tables=arrays["log_tables"],
        log_likelihood=metadata["log_likelihood"],
        newton_decrement=metadata["shortfall"],
        laplace=laplace,
        mode=arrays["mode"],
        precision=arrays["prior_precision"],
        discrepancy_sd=arrays["discrepancy_sd"],
        release_factors=arrays["release_factors"],
        score_jacobians=tuple(
            ScoreJacobian(exit_index, arrays[f"score_jacobian_{index}"])
            for index, exit_index in enumerate(metadata["score_exits"])
        ),
    )
    rules = calendar = None
    if metadata["rules"]:
        class_name, fields = metadata["rules"]
        rules = _RULES_BY_NAME[class_name](**fields)
    if calendar_arrays := _select_by_prefix(arrays, _CALENDAR_PREFIX):
        grid, entry_rate, weight_scale = metadata["calendar"]
        calendar = CalendarSeries(MonthGrid(*grid), entry_rate, weight_scale, **calendar_arrays)
    row_counts = {(outcome, reason): count for outcome, reason, count in metadata["account"]}
    return Fitted(
        prior=prior,
        design=_restore_design(metadata),
        baseline=_restore_baseline(metadata, arrays),
        level_weights=arrays["level_weights"],
        weight_scale=metadata["power"],
        weight_kind=metadata["weight_kind"],
        estimate=estimate,
        posterior=_restore_draws(metadata, arrays) if metadata["mixing"] else laplace,
        seed=metadata["seed"],
        rules=rules,
        contract=TableContract(**metadata["contract"]),
        unit=metadata["unit"],
        columns=metadata["columns"],
        account=Counter(row_counts),
        excluded_columns=metadata["left_out"],
        fingerprint=metadata["fingerprint"],
        calendar=calendar,
    )


def _restore_design(metadata: Metadata) -> Design:
    return Design(
        tuple(Feature(**fields) for fields in metadata["features"]),
        tuple(Interaction(**fields) for fields in metadata["pairs"]),
        tuple(RiskScore(**fields) for fields in metadata["risk_scores"]),
    )


def _restore_baseline(metadata: Metadata, arrays: Arrays) -> BaselineHazard:
    knots, exit_counts = arrays["knots"], arrays["ended"]
    grid = TimeGrid(
        edges=arrays["edges"],
        knots=knots,
        follow_up=metadata["follow_up"],
        exits=tuple(metadata["exits"]),
        truncation_time=metadata["seen_from"],
        resolution=metadata.get("resolution", 0.0),  # absent before format 3
    )
    curve = SurvivalCurve(knots, exit_counts.sum(axis=1), arrays["at_risk"], exit_counts)
    tail_ratios, variances = arrays.get("tail_ratios"), arrays.get("interpolation_variances")
    return BaselineHazard(grid, curve, tail_ratios, interpolation_variances=variances)


def _restore_prior(metadata: Metadata, arrays: Arrays) -> Prior:
    name, stored_fields = metadata["prior"]
    fields = {_PRIOR_FIELDS.get(key, key): value for key, value in stored_fields.items()}
    if name in PRIORS:
        return PRIORS[name](**fields)
    structure = stored_fields["earlier"]
    historical_arrays = _select_by_prefix(arrays, _HISTORICAL_PREFIX)
    fields["historical_model"] = HistoricalModel(
        design=_restore_design(structure),
        baseline=_restore_baseline(structure, historical_arrays),
        tables=historical_arrays["log_tables"],
        margins=historical_arrays["margins"],
        unit=structure["unit"],
    )
    return PowerPrior(**fields)


def _restore_laplace(metadata: Metadata, arrays: Arrays, joint: bool) -> LaplacePosterior:
    origin = arrays.get("laplace_centre", arrays["log_tables"])
    free_mask = arrays["free"] > 0
    basis_entries = (arrays["basis_values"], (arrays["basis_levels"], arrays["basis_terms"]))
    basis = sparse.csr_array(basis_entries, (len(origin), free_mask.shape[1]))
    term_bounds = np.array(metadata["term_bounds"])
    parameterization = Parameterization(origin, basis, arrays["directions"], term_bounds, free_mask)

    sizes = np.array(metadata["blocks"], int)
    indices = np.split(arrays["laplace_places"], np.cumsum(sizes))
    entries = np.split(arrays["laplace_blocks"].astype(float), np.cumsum(sizes**2))
    blocks = [Block(indices[i], entries[i].reshape(size, size)) for i, size in enumerate(sizes)]
    whitening = Whitening(
        arrays["laplace_scale"], arrays["laplace_shear"], parameterization.direction_indices, blocks
    )
    return LaplacePosterior(parameterization, whitening, joint)


def _restore_draws(metadata: Metadata, arrays: Arrays) -> SampledPosterior:
    statistics = _select_by_prefix(arrays, _STATISTIC_PREFIX)
    if "diverging" in statistics:
        statistics["diverging"] = statistics["diverging"] > 0
    convergence = ConvergenceDiagnostics(*metadata["mixing"])
    tables = arrays["log_table_draws"]
    return SampledPosterior(tables, statistics, convergence, metadata["posterior"])


def _select_by_prefix(arrays: Arrays, prefix: str) -> Arrays:
    """Return the arrays whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}
