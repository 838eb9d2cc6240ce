"""Tables as people save them: placeholders, repeated headers, unusual codes and decimals."""

from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, Durations, InputError, InputWarning, TableFile, load
from bayes_cnb.cli import main

RULES = Durations("weeks", "ended")


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    weeks, has_ended = rng.exponential(4, 400).round(1), rng.random(400) < 0.8
    return pd.DataFrame({"weeks": weeks, "ended": has_ended, "sex": rng.choice([*"fm"], 400)})


@pytest.fixture
def model():
    return CensoredNaiveBayes([3], prior="dirichlet")


@pytest.mark.parametrize("placeholders", [[99_999_999], [999], [9998, 9999], [45_123], [99] * 60])
def test_placeholder_duration_raises(table, model, placeholders):
    weeks = np.append(placeholders, table["weeks"][len(placeholders) :])
    message = f"looks like a placeholder.*'{placeholders[0]}'"
    with pytest.raises(InputError, match=f"'weeks' holds a duration that {message}"):
        model.fit(table.assign(weeks=weeks), RULES)
    with pytest.raises(InputError, match=message):
        model.fit(table[["sex"]], duration=weeks)
    trusting_rules = Durations("weeks", trust_spells=True)
    assert trusting_rules.read(table.assign(weeks=weeks)).spells.duration.max() == max(placeholders)


def test_declared_placeholder_duration_is_set_aside(table):
    rules = Durations("weeks", missing=[99_999_999], set_aside=True)
    with pytest.warns(InputWarning, match="1 of the 400 rows"):
        batch = rules.read(table.assign(weeks=table["weeks"].mask(table.index == 7, 99_999_999)))
    assert 7 not in batch.frame.index


def test_heavy_tails_are_not_placeholders():
    rng = np.random.default_rng(0)
    for _ in range(50):
        for durations in (rng.lognormal(0, 3, 400), np.ceil(rng.pareto(0.7, 400))):
            assert len(Durations("t").read(pd.DataFrame({"t": durations})).spells) == 400


@pytest.mark.parametrize("suffix", [None, ".csv", ".xlsx"])
def test_repeated_header_raises_only_if_it_is_used(table, model, suffix, tmp_path):
    def store(*extra_columns, **options):
        frame = pd.concat([table, *extra_columns], axis=1)
        if suffix is None:
            return frame
        path = tmp_path / f"table{suffix}"
        (frame.to_csv if suffix == ".csv" else frame.to_excel)(path, index=False)
        return TableFile(path, **options)

    note, remark = table["sex"].rename("note"), pd.Series("-", table.index, name="remark")
    assert list(model.fit(store(remark, remark, remark), RULES).tables_) == ["sex"]
    assert model.predict_survival(store(note, note), [3]).shape == (400, 1)
    if suffix:
        assert list(model.fit(store(note, note, exclude=["note"]), RULES).tables_) == ["sex"]
    with pytest.raises(InputError, match="'sex' repeats"):
        model.predict_survival(store(table["sex"]), [3])
    with pytest.raises(InputError, match="'note' repeats"):
        model.fit(store(note, note), RULES)
    model.set_params(features=["sex"]).fit(store(note, note), RULES)
    with pytest.raises(InputError, match="'weeks' repeats"):
        model.fit(store(table["weeks"]), RULES)


@pytest.fixture
def fit_codes(table, tmp_path):
    """Return a function that runs `fit` on three exit codes, and returns the exit status."""

    def fit_codes(codes, *options):
        coded = table.assign(ended=np.resize(codes, len(table)))
        coded.to_csv(tmp_path / "table.csv", index=False)
        command = f"fit {tmp_path}/table.csv --duration weeks --event ended --prior dirichlet"
        return main([*command.split(), *options, "-o", str(tmp_path / "model.nc")])

    return fit_codes


@pytest.mark.parametrize(
    ("exits", "expected"),
    [
        ('"moved, abroad","a+b=c"', {"moved, abroad": ("moved, abroad",), "a+b=c": ("a+b=c",)}),
        ('left="moved, abroad"+"a+b=c"', {"left": ("moved, abroad", "a+b=c")}),
    ],
)
def test_quoted_exit_codes_may_hold_separators(fit_codes, tmp_path, exits, expected):
    assert fit_codes(["moved, abroad", "a+b=c", ""], "--exits", exits) == 0
    assert load(tmp_path / "model.nc").fitted.rules.exit_codes == expected


def test_unquoted_exit_code_with_comma_names_the_remedy(fit_codes, capsys):
    assert fit_codes(["moved, abroad", "job", ""], "--exits", "moved, abroad,job") == 1
    assert "double quotes" in capsys.readouterr().err
    main(["fit", "--help"])
    assert '"moved,' in capsys.readouterr().out


@pytest.mark.parametrize("options", [[], ["--censor-codes", "0"]])
def test_zero_censors_if_exits_are_numbered(fit_codes, options, capsys):
    assert fit_codes([0, 1, 2], "--exits", "job=1,training=2", *options) == 0
    assert "266 events and 134 censored" in capsys.readouterr().out


def test_zero_does_not_censor_if_it_is_an_exit_or_exits_have_names():
    table = pd.DataFrame({"t": [1, 2], "code": ["0", "1"]})
    assert Durations("t", "code", exits=[0, 1]).read(table).spells.event.all()
    with pytest.raises(InputError, match="in neither list"):
        Durations("t", "code", exits=["job", 1]).read(table)


@pytest.mark.parametrize("decimal_places", [2, 3])
def test_decimal_column_in_dask_is_numeric(table, model, decimal_places):
    wages = np.random.default_rng(0).uniform(1, 9, len(table))
    table = table.assign(wage=[Decimal(f"{wage:.{decimal_places}f}") for wage in wages])
    expected = model.fit(table, RULES).predict_survival(table, [3])
    partitioned = dd.from_pandas(table, npartitions=3)
    actual = model.fit(partitioned, RULES).predict_survival(partitioned, [3]).compute()
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
