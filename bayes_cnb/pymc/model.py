"""Build the PyMC model of a fit: its prior on named tables, and the likelihood as one Potential."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import pymc as pm
import pytensor.sparse
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import numba_funcify, numba_njit
from pytensor.tensor import TensorVariable
from scipy import sparse

from bayes_cnb.features.design import Design
from bayes_cnb.inference.density import NormalPrior
from bayes_cnb.inference.optimize import Objective
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.priors.base import Estimate, Prior
from bayes_cnb.priors.dirichlet import DirichletPrior
from bayes_cnb.priors.smooth.prior import SmoothPrior


def build_model(
    prior: Prior, likelihood: Likelihood, design: Design, estimate: Estimate | None = None
) -> pm.Model:
    """Return the PyMC model. A smooth `prior` requires `estimate`, which holds its variances."""
    coords = {"class": likelihood.grid.labels}
    for key, feature in zip(design.keys, design.all_features, strict=True):
        coords[f"{key}_level"] = feature.levels
    with pm.Model(coords=coords) as model:
        if isinstance(prior, DirichletPrior):
            tables = _add_dirichlet_tables(prior.compute_alphas(likelihood), design)
        else:
            assert isinstance(prior, SmoothPrior)
            assert estimate is not None
            tables = _add_smooth_tables(prior.build_normal_prior(estimate), design)
        if prior.joint:
            name, objective = "joint_likelihood", likelihood.evaluate_joint
        else:
            name, objective = "cccl", likelihood.evaluate_conditional
        pm.Potential(name, DensityOp(objective)(stack_log_tables(*tables)))
    return model


def _add_dirichlet_tables(alphas: np.ndarray, design: Design) -> list[TensorVariable]:
    """Add the class prior and each feature's table to the current model, and return them."""
    tables = [pm.Dirichlet("class_prior", alphas[0], dims="class")]
    for key, (feature, rows) in zip(design.keys, design.spans, strict=True):
        name, dims = f"table_{key}", ("class", f"{key}_level")
        if len(feature) == 1:  # a simplex with one level has no free parameter
            tables.append(pm.Deterministic(name, pt.ones(alphas[rows].T.shape), dims=dims))
        else:
            tables.append(pm.Dirichlet(name, alphas[rows].T, dims=dims))
    return tables


def _add_smooth_tables(prior: NormalPrior, design: Design) -> list[TensorVariable]:
    """Add the class prior and the tables of equation (linear) to the current model.

    All features share the same sparse operations, which keeps the compilation short.
    """
    prior_logits, level_logits = _add_smooth_logits(prior)
    if not design.features:
        class_prior = pt.special.softmax(prior_logits, axis=0)
        return [pm.Deterministic("class_prior", class_prior, dims="class")]

    level_counts = np.diff(design.bounds)
    feature_indices = np.repeat(np.arange(len(level_counts)), level_counts)
    level_indices = np.arange(len(feature_indices))
    membership = sparse.csr_array((np.ones(len(level_indices)), (feature_indices, level_indices)))
    normalizers = _multiply_sparse(membership, pt.exp(level_logits))
    level_probabilities = pt.exp(level_logits) / normalizers[feature_indices]
    class_prior = pt.special.softmax(prior_logits + pt.log(normalizers).sum(axis=0), axis=0)

    tables = [pm.Deterministic("class_prior", class_prior, dims="class")]
    for key, (_, rows) in zip(design.keys, design.spans, strict=True):
        table = level_probabilities[rows.start - 1 : rows.stop - 1].T
        tables.append(pm.Deterministic(f"table_{key}", table, dims=("class", f"{key}_level")))
    return tables


def _add_smooth_logits(prior: NormalPrior) -> tuple[TensorVariable, TensorVariable]:
    """Add non-centered coefficients; return equation (space) for row 0 and for the levels."""
    parameterization, prior_sds = prior.parameterization, prior.precision**-0.5
    origin, directions = parameterization.origin, parameterization.directions
    intercept_count = len(directions)
    intercept = pm.Normal("intercept", shape=intercept_count) * prior_sds[:intercept_count]
    prior_logits = origin[0] + intercept @ directions

    level_logits = pt.as_tensor(origin[1:])
    effect_count = parameterization.coefficient_count - intercept_count
    if effect_count > 0:
        standardized = pm.Normal("coefficients", shape=effect_count)
        # A coefficient that is not free has SD 0, so its clipped index has no effect.
        indices = (parameterization.coefficient_indices.T - intercept_count).clip(0)
        coefficients = standardized[indices] * parameterization.split_coefficients(prior_sds)[1].T
        effects = _multiply_sparse(parameterization.basis[1:], coefficients)
        level_logits += effects @ directions[: parameterization.component_count]
    return prior_logits, level_logits


def _multiply_sparse(matrix: sparse.csr_array, values: TensorVariable) -> TensorVariable:
    return pytensor.sparse.structured_dot(sparse.csr_matrix(matrix), values)


def stack_log_tables(class_prior: TensorVariable, *tables: TensorVariable) -> TensorVariable:
    """Return the stacked logits for `class_prior` and `tables`, each classes by levels."""
    return pt.log(pt.concatenate([class_prior[None], *(table.T for table in tables)]))


class DensityOp(Op):
    """An Op from an array to (value, gradient), so that one kernel call computes both."""

    default_output = 0  # a call returns the value alone

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def make_node(self, point: Any) -> Apply:  # type: ignore[override]
        point = pt.as_tensor(point).astype("float64")
        return Apply(self, [point], [pt.dscalar(), point.type()])

    def evaluate(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the numeric value and gradient at `point`."""
        # Samplers propose extreme points, and reject those with a non-finite value.
        with np.errstate(all="ignore"):
            value, gradient = self.objective(point)
        return np.array(value), np.ascontiguousarray(gradient)

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        output_storage[0][0], output_storage[1][0] = self.evaluate(inputs[0])

    def pullback(
        self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any]
    ) -> list[Any]:
        if not isinstance(cotangents[1].type, DisconnectedType):
            return [grad_not_implemented(self, 0, inputs[0], "second derivatives are unavailable")]
        return [cotangents[0] * outputs[1]]

    def infer_shape(self, *arguments: Any) -> list[Any]:
        input_shapes = arguments[-1]
        return [(), input_shapes[0]]


@numba_funcify.register(DensityOp)
def _build_numba_function(op: DensityOp, node: Apply, **options: Any) -> Any:
    """Return a Numba function that calls `op` in object mode. It is never cached on disk."""
    output_type = numba.types.Tuple(
        [numba.types.Array(numba.float64, output.type.ndim, "C") for output in node.outputs]
    )

    def evaluate_in_python(point: np.ndarray) -> Any:
        return op.evaluate(point)

    @numba_njit
    def evaluate_point(point: np.ndarray) -> Any:
        with numba.objmode(outputs=output_type):
            outputs = evaluate_in_python(point)
        return outputs  # noqa: RET504  # an object-mode block cannot contain a return

    return evaluate_point
