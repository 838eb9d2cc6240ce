from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, Durations, InputError, load
from bayes_cnb.cli import main

RULES = Durations("weeks", "ended", weight="weight")


@pytest.fixture(scope="module")
def survey():
    """600 people with integer survey weights. One has a rare diagnosis."""
    rng = np.random.default_rng(0)
    columns = {
        "weeks": rng.geometric(0.1, 600),
        "ended": rng.random(600) < 0.8,
        "diagnosis": ["porphyria", *rng.choice(["none", "asthma"], 599)],
        "weight": rng.integers(200, 801, 600),
    }
    return pd.DataFrame(columns)


def get_diagnoses(model):
    return model.fitted.design.features[0].labels


def test_weights_of_rows_with_ids_are_sampling_weights(survey, store_table, tmp_path):
    table = store_table(survey.assign(person=range(len(survey))))
    CensoredNaiveBayes().fit(table, replace(RULES, id="person")).save(tmp_path / "model.nc")
    model = load(tmp_path / "model.nc")
    assert get_diagnoses(model) == ["asthma", "none"]
    sql = model.to_sql([5])
    assert "asthma" in sql and "porphyria" not in sql
    assert model.summary().facts["Weights"].startswith("sampling weights")
    expected = CensoredNaiveBayes().fit(survey, replace(RULES, sampling_weights=True))
    np.testing.assert_allclose(
        model.predict_proba(survey[1:9]), expected.predict_proba(survey[1:9])
    )


def test_person_with_id_is_not_named_under_frequency_weights(survey):
    rules = replace(RULES, id="person", sampling_weights=False)
    model = CensoredNaiveBayes([5]).fit(survey.assign(person=range(len(survey))), rules)
    assert get_diagnoses(model) == ["asthma", "none"]


@pytest.mark.parametrize("has_fine_feature", [False, True])
def test_undeclared_weights_of_single_people_raise(survey, store_table, has_fine_feature):
    table = survey.assign(wage=np.arange(len(survey)) / 7) if has_fine_feature else survey
    with pytest.raises(
        InputError, match=r"'weight' holds whole.*single people.*`sampling_weights`"
    ):
        CensoredNaiveBayes().fit(store_table(table), RULES)


@pytest.mark.parametrize("multiplier", [1, 1_000])
def test_table_of_counts_needs_no_declaration(survey, multiplier):
    counts = multiplier * survey.groupby(["weeks", "ended", "diagnosis"]).size().rename("weight")
    model = CensoredNaiveBayes([5], prior="dirichlet").fit(counts.reset_index(), RULES)
    assert (
        model.summary().facts["Weights"] == f"counts, which add up to {600 * multiplier:,} spells"
    )


def test_sample_weight_counts_rows(survey):
    model = CensoredNaiveBayes([5], prior="dirichlet")
    model.fit(survey, duration="weeks", event="ended", sample_weight="weight")
    assert f"add up to {survey['weight'].sum():,} spells" in model.summary().facts["Weights"]


def test_fraction_in_a_later_batch_makes_all_weights_sampling_weights(survey, store_table):
    table = survey.assign(weight=survey["weight"] + 0.5 * (survey.index == 599))
    outcome = {"duration": "weeks", "event": "ended", "sample_weight": "weight"}
    assert "porphyria" not in get_diagnoses(
        CensoredNaiveBayes([5]).fit(store_table(table), **outcome)
    )


def test_command_names_both_kinds_of_weight(survey, tmp_path, capsys):
    survey.to_csv(tmp_path / "survey.csv", index=False)
    command = f"fit {tmp_path}/survey.csv --duration weeks --event ended --weight weight --edges 5"
    arguments = f"{command} --prior dirichlet -o {tmp_path}/model.nc".split()
    assert main(arguments) == 1
    message = capsys.readouterr().err
    for flag, kind in {"--sampling-weights": "sampling", "--frequency-weights": "counts"}.items():
        assert flag in message
        assert main([*arguments, flag]) == 0
        assert f"Weights    {kind}" in capsys.readouterr().out
    assert main([*arguments, "--sampling-weights", "--frequency-weights"]) == 1
