"""Held-out Brier skill on real data: 5 folds, at the deciles of the event times.

python benchmarks/accuracy.py [--no-peers] [JOBLESS_CSV]
"""

import sys
import warnings

import learners
import numpy as np
import pandas as pd
from skill import compute_brier_skill, compute_kaplan_meier
from SurvSet.data import SurvLoader

# Data set -> columns excluded because they leak the outcome or duplicate another column.
EXCLUDED_COLUMNS = {
    "UnempDur": [],
    "divorce": [],
    "GBSG2": [],
    "rott2": [],
    "flchain": ["fac_chapter", "fac_sample_yr"],
    "support2": ["fac_sfdm2", "fac_dnr", "num_surv2m", "num_surv6m", "num_sps", "fac_num_co"],
    "Dialysis": [],
    "hdfail": [],
    "prostateSurvival": [],
}
PRIOR_LEARNERS = {
    "default": learners.make_bayes_cnb_learner(),
    "dirichlet": learners.make_bayes_cnb_learner(prior="dirichlet"),
    "flat": learners.make_bayes_cnb_learner(prior="flat"),
}
PEER_LEARNERS = {
    "cox": learners.fit_ridge_cox,
    "boosted cox": learners.fit_boosted_cox,
    "forest": learners.fit_survival_forest,
}


def load_data_sets(jobless_path=None):
    """Yield (name, features, duration, event) for each data set."""
    if jobless_path:
        table = pd.read_csv(jobless_path)
        yield "jobless", table.filter(regex="^(?!spell|censor)"), table["spell"], table["censor1"]
    for name, excluded_columns in EXCLUDED_COLUMNS.items():
        yield name, *load_survset(name, excluded_columns)


def load_survset(name, excluded_columns):
    """Return (features, duration, event) of a data set in SurvSet."""
    table = SurvLoader().load_dataset(name)["df"].reset_index(drop=True)
    X = table.drop(columns=["pid", "time", "event", *excluded_columns])
    return X.astype(dict.fromkeys(X.filter(like="fac_"), str)), table["time"], table["event"]


def cross_validate_skill(fit_learner, X, duration, event):
    horizons = np.unique(np.quantile(duration[event], np.arange(1, 10) / 10, method="lower"))
    folds = np.random.RandomState(0).permutation(len(X)) % 5
    survival, null_survival = np.empty((2, len(X), len(horizons)))
    for fold in range(5):
        test, train = folds == fold, folds != fold
        predict = fit_learner(X[train], duration[train], event[train], horizons)
        survival[test] = predict(X[test])
        null_survival[test] = compute_kaplan_meier(duration[train], event[train], horizons)
    return compute_brier_skill(survival, null_survival, duration, event, horizons)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    paths = [argument for argument in sys.argv[1:] if argument != "--no-peers"]
    selected = PRIOR_LEARNERS if "--no-peers" in sys.argv else PRIOR_LEARNERS | PEER_LEARNERS
    skills = {}
    for data_name, X, duration, event in load_data_sets(*paths):
        data = (X, duration.to_numpy(float), event.to_numpy(bool))
        skills[data_name] = {
            name: cross_validate_skill(fit_learner, *data) for name, fit_learner in selected.items()
        }
    results = pd.DataFrame(skills).T
    results.loc["mean"] = results.mean()
    print(results.round(2).to_string())
