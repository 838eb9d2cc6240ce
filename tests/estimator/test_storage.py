import json
from pathlib import Path

import h5netcdf
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from bayes_cnb import CensoredNaiveBayes, InputError, load


@pytest.fixture
def model_path(register_model, tmp_path):
    register_model.save(tmp_path / "model.nc")
    return tmp_path / "model.nc"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"features": []},
        {"prior": "dirichlet", "objective": "joint"},
        {"prior": "dirichlet", "edges": np.array([30, 90]), "random_state": 3},
    ],
)
def test_save_and_load_preserve_predictions_and_settings(register, rules, tmp_path, settings):
    table = register.rename(columns={"region": "län/område"})
    model = CensoredNaiveBayes(**settings).fit(table, rules)
    model.save(tmp_path / "model.nc")
    loaded_model = load(tmp_path / "model.nc")
    pd.testing.assert_frame_equal(
        loaded_model.predict_survival(table), model.predict_survival(table), check_exact=True
    )
    assert loaded_model.survival_draws(table[:5]).equals(model.survival_draws(table[:5]))
    assert loaded_model.posterior_.equals(model.posterior_)
    assert str(loaded_model.summary()) == str(model.summary())
    assert loaded_model.fitted.rules == rules
    np.testing.assert_equal(loaded_model.get_params(), model.get_params())


def test_save_writes_netcdf_without_row_data(model_path, register):
    with xr.open_dataset(model_path, engine="h5netcdf") as file:
        assert file.attrs["format_version"] == 3
        assert len(register) not in file.sizes.values()
        assert register["person"][0] not in file.attrs["description"]


def test_migration_preserves_keys_and_values_of_format_2(tmp_path):
    released_path = Path(__file__).parents[2] / "models" / "exits.nc"
    load(released_path).save(tmp_path / "model.nc")
    actual = xr.load_dataset(tmp_path / "model.nc", engine="h5netcdf")
    expected = xr.load_dataset(released_path, engine="h5netcdf")
    # Format 3 combines the two terms of the discrepancy, "misfit" and "parts".
    expected = expected.drop_vars("misfit")
    xr.testing.assert_equal(actual[list(expected)], expected)
    actual_metadata, expected_metadata = (
        json.loads(dataset.attrs["description"]) for dataset in (actual, expected)
    )
    del expected_metadata["parts"]
    _, actual_rules = actual_metadata.pop("rules")
    _, expected_rules = expected_metadata.pop("rules")
    assert expected_rules.items() <= actual_rules.items()
    assert expected_metadata.items() <= actual_metadata.items()


def test_load_raises_if_format_version_is_newer(model_path):
    with h5netcdf.File(model_path, "a") as file:
        file.attrs["format_version"] = 4
    with pytest.raises(InputError, match=r"format version 4.*Upgrade"):
        load(model_path)


@pytest.mark.parametrize("corruption", ["truncated", "text", "other_netcdf", "edited"])
def test_load_raises_if_file_is_corrupt_or_not_a_model(model_path, corruption):
    if corruption == "other_netcdf":
        xr.Dataset({"rain": ("day", [1.0])}).to_netcdf(model_path, engine="h5netcdf")
    elif corruption == "edited":
        with h5netcdf.File(model_path, "a") as file:
            file["edges"][0] = 1.5
    elif corruption == "truncated":
        model_path.write_bytes(model_path.read_bytes()[:-999])
    else:
        model_path.write_bytes(b"spell,event\n")
    with pytest.raises(InputError, match="corrupt or is not a bayes_cnb model"):
        load(model_path)
