"""Sample the posterior by NUTS, in whitened coordinates, and diagnose its convergence."""

import sys

import numpy as np
import nutpie
from arviz_stats.base import array_stats
from nutpie.compiled_pyfunc import PyFuncModel, from_pyfunc

from bayes_cnb._runtime.errors import MAX_DRAW_ENTRIES, check_limit
from bayes_cnb._runtime.threads import THREAD_COUNT
from bayes_cnb.inference.density import LogPosterior
from bayes_cnb.inference.information import Whitening
from bayes_cnb.inference.posterior import (
    ConvergenceDiagnostics,
    SampledPosterior,
    convert_to_tables,
)
from bayes_cnb.likelihood.baseline import BaselineHazard
from bayes_cnb.likelihood.tables import compute_log_odds_ratios

_WARMUP_DRAWS = 200
# Long steps suit a nearly normal posterior. The second rate is used after a divergence.
_TARGET_ACCEPTANCE_RATES = 0.62, 0.9
_MIN_PARALLEL_CELLS = 8_000  # with fewer, chains in threads contend for the GIL
_MIN_DIAGNOSTIC_DRAWS = 8  # for each chain
NUTPIE_STATISTIC_NAMES = {  # by ArviZ name
    "diverging": "diverging",
    "energy": "energy",
    "lp": "logp",
    "n_steps": "n_steps",
    "step_size": "step_size",
    "tree_depth": "depth",
    "acceptance_rate": "mean_tree_accept",
}


def sample_posterior(
    log_posterior: LogPosterior, mode: np.ndarray, draw_count: int, chain_count: int, seed: int
) -> SampledPosterior:
    """Return NUTS draws of the tables, with `draw_count` draws in each chain."""
    likelihood, parameterization = log_posterior.likelihood, log_posterior.prior.parameterization
    origin = parameterization.origin
    entry_count = chain_count * draw_count * origin.size
    remedy = "Ask for fewer draws."
    check_limit(entry_count, MAX_DRAW_ENTRIES, "table entries over all draws", remedy)
    whitening = log_posterior.compute_whitening(mode)
    model = _build_whitened_model(log_posterior, mode, whitening)
    is_parallel = len(likelihood.cells) >= _MIN_PARALLEL_CELLS
    for acceptance_rate in _TARGET_ACCEPTANCE_RATES:
        trace = nutpie.sample(
            model,
            draws=draw_count,
            tune=_WARMUP_DRAWS,
            chains=chain_count,
            cores=min(chain_count, THREAD_COUNT) if is_parallel else 1,
            seed=seed,
            target_accept=acceptance_rate,
            save_warmup=False,
            progress_bar=sys.stderr.isatty(),
        )
        z = trace["posterior"]["z"].to_numpy()
        if z.shape[:2] != (chain_count, draw_count) or np.isnan(z).any():
            raise KeyboardInterrupt  # nutpie catches it, and returns an incomplete trace
        divergence_count = int(trace["sample_stats"]["diverging"].sum())
        if not divergence_count:
            break

    coefficients = mode + whitening.transform_noise(z.reshape(chain_count * draw_count, -1))
    tables = convert_to_tables(
        parameterization, coefficients, likelihood.bounds, log_posterior.joint
    )
    tables = tables.reshape(chain_count, draw_count, *origin.shape)
    statistics = {
        name: trace["sample_stats"][nutpie_name].to_numpy()
        for name, nutpie_name in NUTPIE_STATISTIC_NAMES.items()
    }
    convergence = diagnose_convergence(
        likelihood.baseline, likelihood.bounds, likelihood.margins, tables, divergence_count
    )
    return SampledPosterior(tables, statistics, convergence)


def diagnose_convergence(
    baseline: BaselineHazard,
    bounds: np.ndarray,
    margins: np.ndarray,
    tables: np.ndarray,
    divergence_count: int,
) -> ConvergenceDiagnostics:
    """Return the diagnostics of every level's log odds ratio at the event time quartiles.

    The leading axes of `tables` are chains and draws.
    """
    ratios_by_time = [
        compute_log_odds_ratios(tables, bounds, margins, baseline.get_class_survival(time))
        for time in baseline.event_time_quartiles
    ]
    ratios = np.concatenate(ratios_by_time, axis=-1)
    is_varying = ratios.std(axis=(0, 1)) > 1e-9
    ratios = np.moveaxis(ratios[..., is_varying], -1, 0)
    quantity_count, chain_count, draw_count = ratios.shape
    if draw_count < _MIN_DIAGNOSTIC_DRAWS or quantity_count == 0:
        return ConvergenceDiagnostics(np.nan, 0.0, divergence_count)
    chains = ratios
    if chain_count == 1:  # R-hat needs two chains
        chains = ratios[..., : draw_count // 2 * 2].reshape(quantity_count, 2, -1)
    rhat, ess = array_stats.rhat(chains).max(), array_stats.ess(ratios).min()
    return ConvergenceDiagnostics(float(rhat), float(ess), divergence_count)


def _build_whitened_model(
    log_posterior: LogPosterior, mode: np.ndarray, whitening: Whitening
) -> PyFuncModel:
    """Return a nutpie model of z, with coefficients = `mode` + R z: equation (whitening)."""

    def evaluate_density(z: np.ndarray) -> tuple[float, np.ndarray]:
        with np.errstate(all="ignore"):  # the sampler rejects points with a non-finite density
            value, gradient = log_posterior.evaluate(mode + whitening.transform_noise(z))
        return value, whitening.pull_back_gradient(gradient)

    return from_pyfunc(
        len(mode),
        make_logp_fn=lambda: evaluate_density,
        make_expand_fn=lambda *seeds: lambda z: {"z": z},
        expanded_dtypes=[np.dtype(float)],
        expanded_shapes=[mode.shape],
        expanded_names=["z"],
        make_initial_point_fn=lambda seed: np.random.default_rng(seed).normal(0, 0.5, len(mode)),
    )
