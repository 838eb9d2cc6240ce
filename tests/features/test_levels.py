"""Rare levels, integer codes, out-of-range values, and the privacy of saved models."""

import h5netcdf
import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, Durations, InputWarning, assessment
from bayes_cnb.spells.time_units import round_times


def simulate_outcome(log_hazards, rng):
    event_times = rng.exponential(np.exp(-log_hazards))
    censoring_times = rng.exponential(3, len(log_hazards))
    return {
        "duration": np.minimum(event_times, censoring_times),
        "event": event_times <= censoring_times,
    }


def compute_held_out_skill(X, outcome, **settings):
    """Fit to the first half of the rows, and return the score on the second half."""
    split = len(X) // 2
    training_outcome = {name: values[:split] for name, values in outcome.items()}
    test_outcome = {name: values[split:] for name, values in outcome.items()}
    model = CensoredNaiveBayes(**settings).fit(X[:split], **training_outcome)
    return model.score(X[split:], **test_outcome)


@pytest.mark.filterwarnings("ignore::bayes_cnb.InputWarning")
@pytest.mark.parametrize("exponent", [0, 1], ids=["uniform", "zipf"])
def test_noise_feature_with_10000_levels_does_not_reduce_skill(exponent):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=60_000)})
    outcome = simulate_outcome(0.8 * X["x"].to_numpy(), rng)
    frequencies = np.arange(1, 10_001.0) ** -exponent
    level_indices = rng.choice(10_000, len(X), p=frequencies / frequencies.sum())
    postcodes = np.char.add("P", level_indices.astype(str))
    skill_with_noise = compute_held_out_skill(X.assign(postcode=postcodes), outcome)
    assert skill_with_noise > compute_held_out_skill(X, outcome) - 0.005


def test_integer_codes_are_detected_and_ages_stay_numeric():
    rng = np.random.default_rng(0)
    job_indices, ages = rng.integers(0, 120, 20_000), rng.integers(18, 65, 20_000)
    job_codes = rng.choice(np.arange(1_000, 9_999), 120, replace=False)
    X = pd.DataFrame({"job": job_codes[job_indices], "age": ages})
    outcome = simulate_outcome(rng.normal(0, 0.6, 120)[job_indices] - ages / 50, rng)
    skill_if_declared = compute_held_out_skill(X, outcome, categorical=["job"])
    assert compute_held_out_skill(X, outcome) > skill_if_declared - 0.002
    assert CensoredNaiveBayes().fit(X, **outcome).fitted.design.categorical_names == ["job"]


def test_value_is_unseen_only_if_far_outside_training_range(register_model, register):
    placeholder_rows = register.loc[[0] * 3].assign(age=[999, -9, np.nan])
    with pytest.warns(InputWarning, match="3 rows.*far outside its range, in 'age'"):
        placeholder_survival = register_model.predict_survival(placeholder_rows, [180])
    assert placeholder_survival[180].nunique() == 1
    top_bin_rows = register.loc[[0, 0]].assign(age=[64, 66])
    assert register_model.predict_survival(top_bin_rows, [180])[180].nunique() == 1


def test_values_of_fewer_than_five_subjects_are_not_shown_or_saved(tmp_path):
    rng, row_count = np.random.default_rng(0), 3_000
    table = pd.DataFrame(
        {
            "person": np.arange(row_count) // 6,
            "diagnosis": rng.choice(["none", "back"], row_count).astype(object),
            "children": rng.integers(0, 4, row_count),
            "wage": rng.lognormal(8, 0.3, row_count),
            **simulate_outcome(np.zeros(row_count), rng),
        }
    )
    table.loc[:5, ["diagnosis", "children"]] = ["progeria", 1_414]  # six spells of one person
    table.loc[[50, 60, 70, 80], "diagnosis"] = "kuru"
    table["name"] = "Person " + table["person"].astype(str)
    rules = Durations("duration", "event", id="person")
    model = CensoredNaiveBayes(include=["name"]).fit(table, rules)
    model.save(tmp_path / "model.nc")
    with h5netcdf.File(tmp_path / "model.nc") as file:
        description = file.attrs["description"]
        saved_values = np.concatenate([np.ravel(values) for values in file.variables.values()])
    outputs = [description, str(model.summary()), assessment.scoring_table(model).to_csv()]
    for private_value in ("progeria", "kuru", "Person 1", '"1414"', "1414.0"):
        assert not any(private_value in output for output in outputs)
    assert not any(repr(wage) in description for wage in table["wage"])
    assert not np.isin(round_times(table["duration"]), saved_values).any()


@pytest.mark.parametrize("prior", ["smooth", "flat"])
def test_saved_model_size_does_not_grow_with_row_count(make_featureless_frame, tmp_path, prior):
    def measure_file_size(row_count):
        outcome = simulate_outcome(np.zeros(row_count), np.random.default_rng(0))
        model = CensoredNaiveBayes(prior=prior).fit(make_featureless_frame(row_count), **outcome)
        model.save(tmp_path / "model.nc")
        return (tmp_path / "model.nc").stat().st_size

    assert measure_file_size(200_000) < 1.2 * measure_file_size(20_000)
