"""Brier skill relative to Kaplan-Meier, implemented independently of the package."""

import numpy as np


def compute_kaplan_meier(duration, event, times, *, removed_first=None, side="right"):
    """Return S at `times`. At tied times, the rows in `removed_first` leave the risk set first."""
    step_times, indices = np.unique(duration, return_inverse=True)
    at_risk_counts = np.bincount(indices)[::-1].cumsum()[::-1].astype(float)
    if removed_first is not None:
        at_risk_counts -= np.bincount(indices, removed_first)
    hazards = np.bincount(indices, event) / np.maximum(at_risk_counts, 1)
    return np.r_[1, np.cumprod(1 - hazards)][np.searchsorted(step_times, times, side)]


def compute_brier_skill(survival, null_survival, duration, event, horizons):
    """Return 100 · (1 − Brier score / null Brier score), with inverse censoring weights."""

    def get_censoring_survival(times, side):
        return compute_kaplan_meier(duration, ~event, times, removed_first=event, side=side)

    survived = duration[:, None] > horizons
    event_weights = event / get_censoring_survival(duration, "left")
    survivor_weights = 1 / get_censoring_survival(horizons, "right")
    weights = np.where(survived, survivor_weights, event_weights[:, None])
    loss = (weights * (survived - survival) ** 2).sum()
    null_loss = (weights * (survived - null_survival) ** 2).sum()
    return 100 * (1 - loss / null_loss)
