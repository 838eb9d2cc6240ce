"""Given a damaged table, every command is right, warns of the damage, or raises an error."""

import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from bayes_cnb import InputError, InputWarning, TableFile, assessment

AS_OF = "2024-12-31"
SEEDS = range(3)


class Damage(NamedTuple):
    table: pd.DataFrame
    pattern: str  # matches a message that names the damage


def drop_column(table, rng):
    name = rng.choice(table.columns)
    return Damage(table.drop(columns=name), f"'{name}'")


def rename_column(table, rng):
    name = rng.choice(table.columns)
    return Damage(table.rename(columns={name: f"{name}_new"}), f"'{name}'")


def repeat_rows(table, rng):
    repeats = table.sample(frac=rng.choice([0.002, 0.3, 1]), random_state=rng)
    return Damage(pd.concat([table, repeats]), "repeat")


def cut_history(table, rng):
    first_date = pd.Timestamp("2020-10-01") + pd.Timedelta(days=rng.integers(1_400))
    return Damage(table[~(table["end"] < first_date)], "'end'")


def blank_values(table, rng):
    name = rng.choice(table.columns)
    is_blank = rng.random(len(table)) < rng.uniform(0.3, 1.2)
    return Damage(table.assign(**{name: table[name].mask(is_blank)}), f"'{name}'")


DAMAGES = [drop_column, rename_column, repeat_rows, cut_history, blank_values]


def compute_drift(model, table):
    """Return the distances of recent entrants, and issue a verdict of drift as a warning."""
    result = assessment.drift(model, table, since="2024-09-01")
    if result["drifted"].any():
        warnings.warn(result.attrs["verdict"], InputWarning, stacklevel=1)
    return result["distance"]


ROW_COMMANDS = {
    "predict": lambda model, table: model.forecast(table, [90], AS_OF, ahead=True),
    "undated predict": lambda model, table: model.forecast(table, [90]),
    "explain": lambda model, table: model.explain(table, 90, AS_OF, ahead=True),
    "predict_survival": lambda model, table: model.predict_survival(table, [90]),
}
TABLE_COMMANDS = {
    "caseload": lambda model, table: model.caseload(table, [90], AS_OF, interval=None)["expected"],
    "evaluate": lambda model, table: [*assessment.evaluate(model, table).to_dict()["auc"].values()],
    "score": lambda model, table: model.score(table),
    "drift": compute_drift,
}
COMMANDS = ROW_COMMANDS | TABLE_COMMANDS


def run(command, model, table, source):
    """Return the numbers that `command` gives for `source`, which holds the rows of `table`."""
    result = COMMANDS[command](model, source)
    if command in TABLE_COMMANDS:
        return result
    return result.drop(columns=["person", "note"], errors="ignore").set_axis(table.index)


@pytest.fixture(scope="module")
def expected_results(models, tables):
    return {
        (name, command): run(command, model, tables[name], tables[name])
        for name, model in models.items()
        for command in COMMANDS
    }


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("damage_table", DAMAGES)
@pytest.mark.parametrize("name", ["plain", "history", "episodes"])
def test_no_command_is_silently_wrong(
    models, tables, expected_results, tmp_path, name, damage_table, seed
):
    rng = np.random.default_rng([seed, DAMAGES.index(damage_table), len(name)])
    table, pattern = damage_table(tables[name], rng)
    source = table
    if seed % 2:
        table.to_csv(tmp_path / "table.csv", index=False)
        source = TableFile(tmp_path / "table.csv")
    for command in COMMANDS:
        with warnings.catch_warnings(record=True, action="always", category=InputWarning) as caught:
            try:
                actual = run(command, models[name], table, source)
            except InputError as error:
                assert re.search(pattern, str(error)), command
                continue
        if any(re.search(pattern, str(warning.message)) for warning in caught):
            continue
        expected = expected_results[name, command]
        if command in ROW_COMMANDS:
            expected = expected.loc[table.index]
        np.testing.assert_allclose(actual, expected, 1e-6, 1e-9, err_msg=f"{command}: {pattern}")
