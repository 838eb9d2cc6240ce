"""Convert the contents of a model file from each earlier format version to the next."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from bayes_cnb.spells.contract import TableContract
from bayes_cnb.spells.product_limit import SurvivalCurve
from bayes_cnb.spells.rules import Dates

_MAX_KNOTS = 16_384

type Metadata = dict[str, Any]  # the file's JSON attribute `description`
type Arrays = dict[str, np.ndarray]  # the file's variables


def migrate_version_1(metadata: Metadata, arrays: Arrays) -> tuple[Metadata, Arrays]:
    """Return the version 2 contents of a version 1 file.

    Version 1 has one kind of event and no derived features. It stores coefficients as directions
    by terms, with the intercept as term 0.
    """
    component_count = metadata["components"]
    direction_count, term_count = arrays["mode"].shape
    block_indices, block_matrices = _flatten_blocks(metadata, arrays)
    is_feature_entry = arrays["basis_terms"] > 0
    new_arrays = {
        name: np.append(arrays[name][:, 0], arrays[name][:component_count, 1:])
        for name in ("mode", "prior_precision", "laplace_scale", "laplace_shear")
    }
    new_arrays |= {
        "basis_values": arrays["basis_values"][is_feature_entry],
        "basis_levels": arrays["basis_levels"][is_feature_entry],
        "basis_terms": arrays["basis_terms"][is_feature_entry] - 1,
        "free": np.ones((component_count, term_count - 1)),
        "misfit": np.zeros(direction_count),
        "laplace_places": np.concatenate([np.zeros(0, int), *block_indices]),
        "laplace_blocks": np.concatenate([np.zeros(0), *block_matrices]),
        **_resample_curve(arrays, metadata["follow_up"]),
    }

    method = metadata["method"]
    prior_fields = {} if method["prior"] == "smooth" else {"joint": method["objective"] == "joint"}
    if method["prior"] == "dirichlet":
        prior_fields["concentration"] = method["concentration"]
    new_metadata = {
        "prior": [method["prior"], prior_fields],
        "pairs": [],
        "risk_scores": [],
        "seen_from": 0.0,
        "exits": [],
        "unit": metadata["rules"] and metadata["rules"][1]["unit"],
        "power": 1.0,
        "parts": 0.0,
        "term_bounds": np.array(metadata["term_bounds"]) - 1,
        "blocks": [len(indices) for indices in block_indices],
        "posterior": "NUTS" if metadata["mixing"] else "Laplace",
    }
    return metadata | new_metadata, arrays | new_arrays


def migrate_version_2(metadata: Metadata, arrays: Arrays) -> tuple[Metadata, Arrays]:
    """Return the version 3 contents of a version 2 file."""
    new_metadata: Metadata = {"weight_kind": None, "score_exits": []}
    new_metadata["contract"] = {}
    if metadata["rules"] and metadata["rules"][0] == "Dates":
        new_metadata["contract"] = asdict(TableContract.assume(Dates(**metadata["rules"][1])))
    new_arrays: Arrays = {
        "discrepancy_sd": _convert_discrepancy(metadata, arrays),
        "release_factors": np.ones(len(arrays["mode"])),
    }
    return metadata | new_metadata, arrays | new_arrays


def _convert_discrepancy(metadata: Metadata, arrays: Arrays) -> np.ndarray:
    """Return version 2's SD along each direction, with its variance in arcsin √S added at order 0.

    At S = 1/2, a change of 1 in the log hazard moves arcsin √S by log(2) / 2.
    """
    exit_count, scale = arrays["ended"].shape[1], metadata["parts"]
    arcsine_variance = scale / (arrays["at_risk"].max() + 25 * scale + 1) / 4
    variances = arrays["misfit"] ** 2
    variances[:exit_count] += exit_count * arcsine_variance / (math.log(2) / 2) ** 2
    return np.sqrt(variances)


def _flatten_blocks(
    metadata: Metadata, arrays: Arrays
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the coefficient indices and the flattened matrix of each whitening block.

    Version 1 stores one array per range of terms, with one matrix per component.
    """
    direction_count, term_count = arrays["mode"].shape
    indices, matrices = [], []
    for number, first_term in enumerate(metadata["panels"]):
        for component, matrix in enumerate(arrays[f"laplace_panel_{number}"]):
            start = direction_count + component * (term_count - 1) + first_term - 1
            indices.append(start + np.arange(len(matrix)))
            matrices.append(matrix.ravel())
    return indices, matrices


def _resample_curve(arrays: Arrays, follow_up: float) -> Arrays:
    """Return the Kaplan-Meier curve on knots: the edges and up to `_MAX_KNOTS` event times."""
    curve = SurvivalCurve(arrays["event_times"], arrays["ended"], arrays["at_risk"])
    stride = math.ceil(len(curve.times) / _MAX_KNOTS)
    knots = np.unique(np.r_[curve.times[::stride], arrays["edges"], follow_up])
    conditional_survival = np.ones(len(knots))
    np.multiply.at(conditional_survival, np.searchsorted(knots, curve.times), 1 - curve.hazards)
    # The risk set of a knot is that of the first event after the previous knot.
    first_event_indices = np.searchsorted(curve.times, np.append(-1, knots[:-1]), "right")
    final_count = curve.at_risk_counts[-1] - curve.event_counts[-1]
    at_risk_counts = np.append(curve.at_risk_counts, final_count)[first_event_indices]
    event_counts = at_risk_counts * (1 - conditional_survival)
    return {"knots": knots, "ended": event_counts[:, None], "at_risk": at_risk_counts}
