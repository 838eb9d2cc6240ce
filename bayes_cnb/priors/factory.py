"""Validate an estimator's prior settings, and create the prior."""

from collections.abc import Callable
from numbers import Real

from bayes_cnb._runtime.errors import InputError, format_list
from bayes_cnb.priors.base import Prior
from bayes_cnb.priors.dirichlet import Concentration, DirichletPrior, FlatPrior
from bayes_cnb.priors.power_prior import HistoricalModel, PowerPrior
from bayes_cnb.priors.smooth.prior import SmoothPrior

PRIORS: dict[str, Callable[..., Prior]] = {
    "smooth": SmoothPrior,
    "flat": FlatPrior,
    "dirichlet": DirichletPrior,
}
OBJECTIVES = ("conditional", "joint")


def create_prior(
    prior: object, prior_weight: float, concentration: Concentration | None, objective: str
) -> Prior:
    """Return the prior for the settings. `prior` is a key of PRIORS or a HistoricalModel."""
    is_historical = isinstance(prior, HistoricalModel)
    if not is_historical and not (isinstance(prior, str) and prior in PRIORS):
        raise InputError(
            f"`prior` must be one of {format_list(PRIORS)}, a fitted model or its file: "
            f"found {prior!r}."
        )
    if objective not in OBJECTIVES:
        raise InputError(
            f"`objective` must be one of {format_list(OBJECTIVES)}: found {objective!r}."
        )
    if not (isinstance(prior_weight, Real) and 0 <= prior_weight <= 1):
        raise InputError(f"`prior_weight` must be a number from 0 to 1: found {prior_weight!r}.")
    if prior_weight != 1 and not is_historical:
        raise InputError(
            f"`prior_weight` applies only when `prior` is a fitted model: found {prior!r}. "
            "Set `prior` to a fitted model, or omit `prior_weight`."
        )
    if concentration is not None and prior != "dirichlet":
        raise InputError(
            f"`concentration` applies only to the Dirichlet prior: found {prior!r}. "
            "Set `prior` to 'dirichlet', or omit `concentration`."
        )
    if objective == "joint" and prior not in ("dirichlet", "flat"):
        raise InputError(
            "the joint objective has no smooth prior. Set `prior` to 'dirichlet' or 'flat'."
        )

    if isinstance(prior, HistoricalModel):
        return PowerPrior(prior, float(prior_weight))
    if prior == "dirichlet":
        return DirichletPrior(objective == "joint", concentration)
    return FlatPrior(objective == "joint") if prior == "flat" else SmoothPrior()
