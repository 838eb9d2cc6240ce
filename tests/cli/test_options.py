"""The mapping between command-line options and Python parameters."""

import json
import re
import warnings
from importlib.metadata import version
from pathlib import Path

import h5netcdf
import numpy as np
import pandas as pd
import pytest

from bayes_cnb import (
    CensoredNaiveBayes,
    Durations,
    InputWarning,
    assessment,
    load,
    simulate_register,
)
from bayes_cnb.cli import COMMANDS, app, replace_parameter_names

FIT_COMMAND = "fit spells.csv --duration spell --event censor1"


@pytest.fixture
def spells(run_command, jobless):
    table = jobless[["spell", "censor1", "ui", "age", "tenure"]][:600]
    table = table.assign(late=table["spell"] // 4, count=1 + table.index % 2)
    table.to_csv("spells.csv", index=False)
    return table


def test_every_option_is_used_by_some_test():
    tests = "".join(path.read_text("utf-8") for path in Path(__file__).parents[1].rglob("*.py"))
    options = {
        argument.name
        for command in COMMANDS
        for argument in app[command.__name__].assemble_argument_collection()
        if argument.name.startswith("--") and argument.show
    }
    assert len(options) > 40
    assert options - set(re.findall(r"--[a-z-]+", tests)) == set()


def test_fit_options_match_python_api(run_command, spells):
    run_command(
        f"{FIT_COMMAND} --entry late --weight count --unit weeks --features ui,AGE "
        "--features tenure "
        "--exclude age --categorical tenure --include tenure --prior dirichlet --concentration 3 "
        "--objective joint --edges 2,6 --chains 2 --seed 7 --output model.nc"
    )
    settings = {"prior": "dirichlet", "concentration": 3, "objective": "joint"}
    expected = CensoredNaiveBayes(
        [2, 6], features=["ui", "tenure"], categorical=["tenure"], random_state=7, **settings
    ).fit(spells, Durations("spell", "censor1", "late", "weeks", weight="count"))
    actual = load("model.nc")
    assert (actual.fitted.rules, actual.chains) == (expected.fitted.rules, 2)
    np.testing.assert_allclose(actual.predict_interval(spells), expected.predict_interval(spells))
    error = run_command("evaluate model.nc spells.csv --unit days", 1).err
    assert "counts time in weeks, not days" in error


def test_fit_saves_every_estimator_parameter(run_command, spells):
    run_command(f"{FIT_COMMAND} --features ui -o model.nc")
    with h5netcdf.File("model.nc") as file:
        actual = json.loads(file.attrs["description"])["settings"]
    assert actual == CensoredNaiveBayes(features=["ui"], random_state=0).get_params()


def test_file_options_resolve_ambiguous_file(run_command):
    table = pd.DataFrame(
        {"från": "01/02/2024", "till": ["03/02/2024", "09/02/2024"] * 10, "vikt": "2,000"}
    )
    table.to_csv("spells.csv", sep=";", index=False, encoding="cp850")
    with pd.ExcelWriter("spells.xlsx") as workbook:
        table[:2].to_excel(workbook, sheet_name="draft", index=False)
        table.to_excel(workbook, sheet_name="final", index=False)
    for file in ("spells.csv --encoding cp850", "spells.xlsx --sheet final"):
        run_command(
            f"fit {file} --decimal , --date-order dmy --start från --end till --weight vikt "
            "--extract-date 2024-02-09 --window-start 2024-01-01 --prior flat -o model.nc"
        )
        fitted = load("model.nc").fitted
        assert (fitted.level_weights[0], fitted.grid.follow_up) == (40, 8)
        assert fitted.rules.window_start == "2024-01-01"


def test_simulate_matches_python_api(run_command):
    run_command("simulate --rows 30 --seed 4 -o register.parquet")
    assert pd.read_parquet("register.parquet")["age"].equals(simulate_register(30, seed=4)["age"])


def test_export_matches_scoring_table_and_share_sets_selection(run_command, spells):
    run_command(f"{FIT_COMMAND} --features ui,age -o model.nc")
    run_command("export model.nc --times 6 -o table.csv")
    expected = assessment.scoring_table(load("model.nc"), [6])
    np.testing.assert_allclose(pd.read_csv("table.csv")["class_1"], expected["class_1"])

    def get_selected_fractions(share):
        output = run_command(
            f"evaluate model.nc spells.csv --times 6 --by ui --share {share} --json"
        )
        return [row["selected"] for row in json.loads(output.out)["groups"]["ui"]]

    assert sum(get_selected_fractions(0.1)) < sum(get_selected_fractions(1)) == pytest.approx(2)


def test_diagnose_compares_sampled_model_with_other_feature_sets(run_command, spells):
    run_command(f"{FIT_COMMAND} --edges 6 --features ui --draws 150 --chains 2 -o ui.nc")
    assert load("ui.nc").survival_draws(spells[:1], [6]).shape == (2, 150, 1, 1)
    for name in ("age", "tenure"):
        run_command(f"{FIT_COMMAND} --edges 6 --features {name} -o {name}.nc")
    ranking = run_command("diagnose ui.nc spells.csv --compare age.nc tenure.nc").out.split(
        "best first"
    )[1]
    assert re.findall(r"\w+\.nc", ranking)[0] == "ui.nc"
    assert {"age.nc", "tenure.nc"} < set(ranking.split())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("forecast", "forecast"),
        ("fit spells.csv", "--output"),
        ("simulate --rows -3", "--rows"),
        ("predict model.nc people.csv --times soon", "--times"),
        ("predict model.nc people.csv --tims 3", "--tims"),
        ("predict model.nc people.csv --shares 0.2 --thresholds 0.5", "--thresholds"),
        ("explain model.nc people.csv --as-of 2024-12-31 --elapsed weeks", "--elapsed"),
        ("evaluate model.nc people.csv --folds 5 --back-test 2024-12-31", "--back-test"),
    ],
)
def test_usage_error_prints_one_line_and_returns_2(run_command, command, message):
    output = run_command(command, 2)
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err


def test_version_matches_package_metadata(run_command):
    assert run_command("--version").out.strip() == version("bayes-cnb")


def test_shell_completion_lists_commands_and_options(run_command, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    run_command("--install-completion --shell bash --output completion.bash")
    script = Path("completion.bash").read_text()
    assert all(word in script for word in ("predict", "--as-of", "--prior", "conditional"))


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("predict", "Set `as_of` or `date_order`.", "Set --as-of or --date-order."),
        ("fit", "Change `random_state`.", "Change --seed."),
        ("fit", "Set `as_of`; not as_of or 'sheet'.", "Set `as_of`; not as_of or 'sheet'."),
        ("--version", "Set `as_of`.", "Set `as_of`."),
    ],
)
def test_backticked_parameter_becomes_flag_of_running_command(command, message, expected):
    assert replace_parameter_names(message, [command]) == expected


def test_error_names_flag(run_command):
    Path("spells.csv").write_bytes("weeks,ended,town\n3,1,Москва\n".encode("cp1251"))
    output = run_command("fit spells.csv --duration weeks --event ended -o model.nc", 1)
    assert "Set --encoding" in output.err


def test_warning_names_flag(run_command, monkeypatch):
    def simulate_with_warning(row_count, seed):
        warnings.warn("`rows` is small.", InputWarning, stacklevel=1)
        return simulate_register(row_count, seed=seed)

    monkeypatch.setattr("bayes_cnb.simulate_register", simulate_with_warning)
    assert "warning: --rows is small." in run_command("simulate --rows 5").err
