"""Simulated data: censored naive Bayes with known parameters, and a register extract."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import log_ndtr, ndtri_exp, softmax

from bayes_cnb._runtime.errors import InputError

EXTRACT_DATE = "2024-12-31"

# The latent variables of the simulated spells, each with one value per spell.
type _Variables = dict[str, np.ndarray]


@dataclass(frozen=True)
class Simulation:
    """The result of `simulate`. The class, numbered from 1, is the duration.

    Attributes
    ----------
    X : DataFrame
        The categorical features `x1`, `x2`, ….
    duration : ndarray
        The observed duration of each spell.
    event : ndarray
        True if the spell ended at `duration`, and False if it was censored.
    uncensored : ndarray
        The true class of each row.
    class_prior : ndarray
        The true p(class).
    tables : dict of ndarray
        The true p(level | class), classes by levels.

    Examples
    --------
    >>> from bayes_cnb import simulate
    >>> data = simulate(100, seed=0)
    >>> data.edges, data.probabilities.shape
    (array([1, 2]), (100, 3))
    """

    X: pd.DataFrame
    duration: np.ndarray
    event: np.ndarray
    uncensored: np.ndarray
    class_prior: np.ndarray
    tables: dict[str, np.ndarray]

    @property
    def edges(self) -> np.ndarray:
        """The edges between the classes."""
        return np.arange(1, len(self.class_prior))

    @property
    def probabilities(self) -> np.ndarray:
        """The true p(class | x), rows by classes."""
        logits = np.tile(np.log(self.class_prior), (len(self.X), 1))
        for name, table in self.tables.items():
            logits += np.log(table.T)[self.X[name].cat.codes]
        return softmax(logits, axis=1)


def simulate(
    rows: int,
    *,
    classes: int = 3,
    levels: Sequence[int] = (2, 3, 4),
    censoring: float = 0.5,
    floor: float = 0.0,
    seed: int | None = None,
) -> Simulation:
    """Draw a naive Bayes model, and sample right-censored rows from it.

    Parameters
    ----------
    rows : int
        The number of spells.
    classes : int
        The number of classes. The class prior is proportional to U(0, 1) + 0.2.
    levels : sequence of int
        The number of levels of each feature.
    censoring : float
        The probability that follow-up stops at a random edge.
    floor : float
        Each table row is proportional to U(0, 1) + `floor`.
    seed : int, optional
        The random seed. One seed gives the same model for any number of rows.

    Returns
    -------
    Simulation

    Examples
    --------
    >>> from bayes_cnb import simulate
    >>> simulate(100, levels=[2, 5], seed=0).tables["x2"].shape
    (3, 5)
    """
    _validate_minimum("rows", rows, 1)
    _validate_minimum("classes", classes, 2)
    if not 0 <= censoring <= 1:
        raise InputError(f"`censoring` must be from 0 to 1; got {censoring}.")
    parameter_rng, sample_rng = np.random.default_rng(seed).spawn(2)
    class_prior = parameter_rng.random(classes) + 0.2
    class_prior /= class_prior.sum()
    class_indices = sample_rng.choice(classes, rows, p=class_prior)

    tables, columns = {}, {}
    for number, level_count in enumerate(levels, 1):
        table = parameter_rng.random((classes, level_count)) + floor
        table /= table.sum(axis=1, keepdims=True)
        cumulative = table.cumsum(axis=1)[class_indices, :-1]
        codes = (sample_rng.random((rows, 1)) > cumulative).sum(axis=1)
        tables[f"x{number}"] = table
        columns[f"x{number}"] = pd.Categorical.from_codes(codes, range(level_count))

    has_limit = sample_rng.random(rows) < censoring
    censoring_times = np.where(has_limit, sample_rng.integers(1, classes, rows), classes)
    event_times = class_indices + 1
    return Simulation(
        X=pd.DataFrame(columns, pd.RangeIndex(rows)),
        duration=np.minimum(event_times, censoring_times),
        event=event_times <= censoring_times,
        uncensored=event_times,
        class_prior=class_prior,
        tables=tables,
    )


def simulate_register(
    rows: int,
    *,
    seed: int | None = None,
    birth: bool = False,
    slump: float = 0.0,
    returning: float = 0.0,
    offices: int = 0,
) -> pd.DataFrame:
    """Simulate an unemployment register: three years of spells, extracted on 2024-12-31.

    Parameters
    ----------
    rows : int
        The number of spells.
    seed : int, optional
        The random seed.
    birth : bool
        Return the date of birth, `born`, instead of `age`.
    slump : float
        The fraction by which every hazard is lower in the last year.
    returning : float
        The fraction of rows, at most 0.4, that are second spells, correlated with the first.
    offices : int
        The number of levels of an added column `office`, which has no effect.

    Returns
    -------
    DataFrame
        One row per spell. `exit` is job, training or moved; `exit` and `end` are missing for a
        running spell.

    Examples
    --------
    >>> from bayes_cnb import simulate_register
    >>> simulate_register(1_000, seed=1, returning=0.2)["person"].nunique()
    800
    """
    _validate_minimum("rows", rows, 1)
    _validate_minimum("offices", offices, 0)
    if not 0 <= slump < 1:
        raise InputError(f"`slump` must be at least 0 and below 1; got {slump}.")
    if not 0 <= returning <= 0.4:
        raise InputError(f"`returning` must be from 0 to 0.4; got {returning}.")
    rng = np.random.default_rng(seed)
    spells = _draw_variables(rows, rng)
    if offices:
        spells["office"] = rng.integers(0, offices, rows)
    if returning:
        _insert_second_spells(spells, round(returning * rows), slump, rng)

    durations, is_job_exit = _compute_durations(spells, slump)
    has_ended = durations <= spells["follow_up"]
    extract_date = np.datetime64(EXTRACT_DATE)
    start_dates = extract_date - spells["follow_up"].astype("m8[D]")
    end_dates = start_dates + durations.astype("m8[D]")
    exit_codes = np.where(is_job_exit, 0, 1 + spells["is_move"])
    birth_dates = extract_date - spells["days_since_birth"].astype("m8[D]")
    wages = np.exp(spells["log_wage"]).round(-1)

    to_categorical = pd.Categorical.from_codes
    columns = {
        "person": pd.Series(spells["person"]).astype(str).str.zfill(8),
        "start": start_dates,
        "end": np.where(has_ended, end_dates, np.datetime64("NaT", "D")),
        "exit": to_categorical(np.where(has_ended, exit_codes, -1), ["job", "training", "moved"]),
        **({"born": birth_dates} if birth else {"age": spells["age"]}),
        "sex": to_categorical(spells["sex"], ["female", "male"]),
        "education": to_categorical(spells["education"], ["primary", "secondary", "tertiary"]),
        "region": to_categorical(spells["region"], ["capital", "east", "west", "north", "south"]),
        "disability": to_categorical(spells["disability"].astype(int), ["no", "yes"]),
        "earlier_spells": spells["earlier_spells"],
        "last_wage": np.where(spells["is_wage_missing"], np.nan, wages),
    }
    if offices:
        office_names = [f"office {number}" for number in range(1, offices + 1)]
        columns["office"] = to_categorical(spells["office"], office_names)
    return pd.DataFrame(columns)


def _validate_minimum(name: str, value: int, minimum: int) -> None:
    if value < minimum:
        raise InputError(f"`{name}` must be an integer of at least {minimum}; got {value}.")


def _draw_variables(row_count: int, rng: np.random.Generator) -> _Variables:
    """Draw the features and the noise of each spell.

    `follow_up` and `days_since_birth` count days up to the extract date.
    """
    age = rng.integers(18, 65, row_count)
    education = rng.choice(3, row_count, p=[0.25, 0.45, 0.3])
    spells = {
        "person": np.arange(1, row_count + 1),
        "age": age,
        "education": education,
        "region": rng.choice(5, row_count, p=[0.3, 0.25, 0.2, 0.15, 0.1]),
        "disability": rng.random(row_count) < 0.04 + 0.002 * age,
        "earlier_spells": np.minimum(rng.poisson(0.8, row_count), 5),
        "log_wage": 7.7 + 0.15 * education + 0.006 * age + rng.normal(0, 0.25, row_count),
        "job_noise": rng.standard_normal(row_count),
        "other_exit_time": rng.exponential(1500, row_count),
        "follow_up": rng.integers(1, 1096, row_count),
        "is_move": rng.random(row_count) < 0.3,
        "sex": rng.integers(0, 2, row_count),
        "is_wage_missing": rng.random(row_count) < 0.05,
    }
    age_in_days = (365.25 * age).astype(int) + rng.integers(2, 364, row_count)
    return spells | {"days_since_birth": spells["follow_up"] + age_in_days}


def _compute_durations(spells: _Variables, slump: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each spell's uncensored duration in days, and whether its exit is a job.

    The time to a job is log-normal, and the time to another exit is exponential.
    """
    log_median = (
        4.7
        + 0.0007 * (spells["age"] - 28) ** 2
        - 0.3 * spells["education"]
        + 0.7 * spells["disability"]
        + 0.15 * spells["earlier_spells"]
        + np.array([0, 0.1, -0.2, 0.35, 0.2])[spells["region"]]
        - 0.5 * (spells["log_wage"] - 8.1)
    )
    log_sd = 1.1 - 0.1 * spells["education"]
    job_noise, other_exit_time = spells["job_noise"], spells["other_exit_time"]
    if slump:
        onset_time = np.maximum(spells["follow_up"] - 365, 1e-9)
        onset_hazard = -log_ndtr((log_median - np.log(onset_time)) / log_sd)
        event_hazard = _apply_slump(-log_ndtr(-job_noise), onset_hazard, slump)
        job_noise = -ndtri_exp(-event_hazard)
        # An exponential time is proportional to its cumulative hazard.
        other_exit_time = _apply_slump(other_exit_time, onset_time, slump)
    job_days = np.ceil(np.exp(log_median + log_sd * job_noise))
    other_exit_days = np.ceil(other_exit_time)
    durations = np.minimum(np.minimum(job_days, other_exit_days), 1e6)
    return durations, job_days <= other_exit_days


def _apply_slump(event_hazard: np.ndarray, onset_hazard: np.ndarray, slump: float) -> np.ndarray:
    """Return the cumulative hazard at the event if it accrues 1 − `slump` as fast after onset."""
    excess = np.maximum(event_hazard - onset_hazard, 0)
    return np.asarray(event_hazard + excess * slump / (1 - slump))


def _insert_second_spells(
    spells: _Variables, max_count: int, slump: float, rng: np.random.Generator
) -> None:
    """Overwrite up to `max_count` last rows with second spells of persons whose first has ended."""
    durations, _ = _compute_durations(spells, slump)
    row_count = len(durations)
    days_since_exit = spells["follow_up"] - durations.astype(int)
    first_rows = np.flatnonzero(days_since_exit[: row_count - max_count] > 2)[:max_count]
    second_rows = np.arange(row_count - len(first_rows), row_count)
    for name in spells.keys() - {"job_noise", "other_exit_time", "is_move"}:
        spells[name][second_rows] = spells[name][first_rows]
    spells["follow_up"][second_rows] = rng.integers(1, days_since_exit[first_rows] - 1)
    age_in_days = spells["days_since_birth"] - spells["follow_up"]
    spells["age"][second_rows] = age_in_days[second_rows] // 365.25
    spells["earlier_spells"][second_rows] += 1
    noise = spells["job_noise"]
    noise[second_rows] = 0.6 * noise[first_rows] + 0.8 * noise[second_rows]  # correlation 0.6
