"""Simulation scenarios whose true survival is known, and is not naive Bayes.

A scenario is a function (parameter_rng, sample_rng, row_count) -> (table, survival). The table has
the features, the uncensored duration `days`, and optionally `censoring_time`, `entry`, `person`
and `weight`. survival(times) returns each row's true P(T > t).
"""

import numpy as np
import pandas as pd
from scipy import stats

FOLLOW_UP = 1095
OUTCOME_COLUMNS = ["days", "censoring_time", "entry", "person", "weight", "ended"]


def draw_features(parameter_rng, sample_rng, row_count):
    """Return seven correlated features, and an additive risk score that shortens spells."""
    common_factor = 0.45 * sample_rng.normal(size=row_count)
    features, risk = {}, 0.0
    for index, level_count in enumerate((2, 3, 5, 8)):
        cuts = 1.1 * stats.norm.ppf(np.arange(1, level_count) / level_count)
        codes = np.searchsorted(cuts, common_factor + sample_rng.normal(size=row_count))
        risk += parameter_rng.normal(0, 0.3, level_count)[codes]
        labels = [f"level {level}" for level in range(level_count)]
        features[f"group_{index}"] = pd.Categorical.from_codes(codes, labels)
    for index in range(3):
        features[f"measure_{index}"] = common_factor + sample_rng.normal(size=row_count)
        risk += parameter_rng.normal(0, 0.35) * features[f"measure_{index}"]
    return pd.DataFrame(features), risk + 0.2 * np.abs(features["measure_0"])


def draw_weibull(X, risk, sample_rng, shape=1.2):
    days = 250 * (sample_rng.exponential(size=len(X)) / np.exp(risk)) ** (1 / shape)
    return X.assign(days=days), lambda t: np.exp(-np.outer(np.exp(risk), (t / 250) ** shape))


def draw_log_normal(X, risk, sample_rng, sigma=1.0):
    mu, sigma = 5.2 - risk, np.broadcast_to(sigma, len(X))
    days = np.exp(mu + sigma * sample_rng.normal(size=len(X)))
    return X.assign(days=days), lambda t: stats.norm.sf(np.log(t), mu[:, None], sigma[:, None])


def simulate_proportional(parameter_rng, sample_rng, row_count):
    return draw_weibull(*draw_features(parameter_rng, sample_rng, row_count), sample_rng)


def simulate_accelerated(parameter_rng, sample_rng, row_count):
    return draw_log_normal(*draw_features(parameter_rng, sample_rng, row_count), sample_rng)


def simulate_interacting(parameter_rng, sample_rng, row_count):
    X, risk = draw_features(parameter_rng, sample_rng, row_count)
    codes = [X[f"group_{index}"].cat.codes.to_numpy() for index in range(3)]
    risk += parameter_rng.normal(0, 0.3, (3, 5))[codes[1], codes[2]]
    risk += 0.3 * np.tanh(X["measure_1"].to_numpy()) * (2 * codes[0] - 1)
    return draw_log_normal(X, risk, sample_rng)


def simulate_four_switches(parameter_rng, sample_rng, row_count):
    """Simulate proportional hazards with four strong binary features."""
    X = pd.DataFrame(sample_rng.integers(0, 2, (row_count, 4))).add_prefix("switch_")
    risk = (X.to_numpy() - 0.5) @ np.log([2.7, 0.45, 2.0, 1.6])
    return draw_weibull(X, risk, sample_rng, shape=1.0)


def simulate_repeated(parameter_rng, sample_rng, row_count):
    """Simulate five spells per person, with a shared gamma frailty. The truth is marginal."""
    X, risk = draw_features(parameter_rng, sample_rng, row_count // 5)
    person = np.repeat(np.arange(len(X)), 5)
    rate = np.exp(risk)[person] / 150
    baseline_days = sample_rng.exponential(size=len(person)) / rate
    days = baseline_days / sample_rng.exponential(size=len(X))[person]
    table = X.take(person).reset_index(drop=True).assign(days=days, person=person)
    return table, lambda t: 1 / (1 + np.outer(rate, t))


def simulate_surveyed(parameter_rng, sample_rng, row_count):
    """Simulate survey sampling weights: unequal, fractional and in the hundreds."""
    table, survival = simulate_accelerated(parameter_rng, sample_rng, row_count)
    return table.assign(weight=sample_rng.lognormal(5, 1, row_count)), survival


def simulate_cured(parameter_rng, sample_rng, row_count):
    """Simulate a mixture cure model whose cure probability depends on the features."""
    X, risk = draw_features(parameter_rng, sample_rng, row_count)
    susceptibility_logit = 1.2 + 0.8 * X["measure_2"].to_numpy() + 0.5 * np.asarray(risk)
    cure_probability = 1 / (1 + np.exp(susceptibility_logit))
    table, survival = draw_weibull(X, risk + 0.4, sample_rng)
    table["days"] = np.where(sample_rng.random(row_count) < cure_probability, 1e9, table["days"])
    plateau = cure_probability[:, None]
    return table, lambda t: plateau + (1 - plateau) * survival(t)


def simulate_crossing(parameter_rng, sample_rng, row_count):
    """Simulate crossing survival curves: features affect both location and scale."""
    X, risk = draw_features(parameter_rng, sample_rng, row_count)
    log_sigma = 0.3 * X["group_0"].cat.codes.to_numpy() - 0.15 + 0.2 * np.tanh(X["measure_2"])
    return draw_log_normal(X, risk, sample_rng, np.exp(log_sigma.to_numpy()))


def simulate_dependent_censoring(parameter_rng, sample_rng, row_count):
    """Simulate censoring that is earlier for high risks and for one level of `group_0`."""
    X, risk = draw_features(parameter_rng, sample_rng, row_count)
    table, survival = draw_weibull(X, risk, sample_rng, shape=0.8)
    mean_time = 900 * np.exp(-0.5 * risk - 0.6 * X["group_0"].cat.codes)
    censoring_time = np.minimum(np.ceil(sample_rng.exponential(mean_time)), FOLLOW_UP)
    return table.assign(censoring_time=censoring_time), survival


def simulate_late_entry(parameter_rng, sample_rng, row_count):
    """Simulate left truncation: half of the spells enter at a random time in their first year."""
    table, survival = simulate_accelerated(parameter_rng, sample_rng, row_count)
    entry = sample_rng.integers(0, 365, row_count) * (sample_rng.random(row_count) < 0.5)
    censoring_time = entry + sample_rng.integers(1, 731, row_count)
    return table.assign(entry=entry, censoring_time=censoring_time), survival


def simulate_deadline(parameter_rng, sample_rng, row_count):
    """Simulate a hazard that triples on days 301 to 330 for one level of `group_0`."""
    X, risk = draw_features(parameter_rng, sample_rng, row_count)
    times = np.arange(1, 4 * FOLLOW_UP)
    multipliers = 1 + 2 * np.outer([0, 1], (times > 300) & (times <= 330))
    cumulative_hazards = np.cumsum(multipliers * 0.012 / times**0.2, axis=1)
    group, ratios = X["group_0"].cat.codes.to_numpy(), np.exp(np.asarray(risk))
    thresholds = sample_rng.exponential(size=row_count) / ratios
    days_by_group = [1 + np.searchsorted(hazards, thresholds) for hazards in cumulative_hazards]

    def compute_survival(t):
        return np.exp(-ratios[:, None] * cumulative_hazards[:, t.astype(int) - 1][group])

    return X.assign(days=np.choose(group, days_by_group)), compute_survival


SCENARIOS = {
    "proportional": simulate_proportional,
    "accelerated": simulate_accelerated,
    "interacting": simulate_interacting,
    "four_switches": simulate_four_switches,
    "repeated": simulate_repeated,
    "surveyed": simulate_surveyed,
    "cured": simulate_cured,
    "crossing": simulate_crossing,
    "dependent_censoring": simulate_dependent_censoring,
    "late_entry": simulate_late_entry,
    "deadline": simulate_deadline,
}


def draw_sample(scenario, seed, sample_index, row_count):
    """Return a censored table and its true survival. `seed` alone determines the parameters."""
    sample_rng = np.random.default_rng([seed, sample_index])
    table, survival = scenario(np.random.default_rng(seed), sample_rng, row_count)
    if "censoring_time" in table:
        censoring_time = table.pop("censoring_time")
    else:
        censoring_time = sample_rng.integers(1, FOLLOW_UP + 1, len(table))
    days = np.ceil(table["days"])
    censored = table.assign(days=np.minimum(days, censoring_time), ended=days <= censoring_time)
    return censored, survival
