from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, Durations, assessment, simulate_register


def test_cross_validate_predicts_out_of_fold(X, outcome):
    noise = pd.DataFrame(np.random.default_rng(0).integers(0, 3, (len(X), 30))).assign(ui=X["ui"])
    model = CensoredNaiveBayes([6, 13], prior="dirichlet").fit(noise, **outcome)
    in_sample, out_of_fold = (
        evaluate(model, noise, times=[6], **outcome)
        for evaluate in (assessment.evaluate, assessment.cross_validate)
    )
    assert out_of_fold.source == "cross-validation"
    assert 0.02 < out_of_fold.to_dict()["skill"]["6"] < in_sample.to_dict()["skill"]["6"] - 0.02
    groups = out_of_fold.groups("ui")
    np.testing.assert_allclose(groups["predicted"], groups["observed"], atol=0.03)


def test_cross_validate_keeps_spells_of_a_person_in_one_fold(register, rules):
    duplicated = pd.concat([register[:500], register[:500]], ignore_index=True)
    spells = rules.read(register[:500]).spells[np.tile(np.arange(500), 2)]
    table = duplicated[["person", "region"]].assign(days=spells.duration, ended=spells.event)

    [survival] = assessment.cross_validate(
        CensoredNaiveBayes(), table, Durations("days", "ended", id="person"), times=[90]
    ).predictions.probabilities[0]
    np.testing.assert_array_equal(survival[:500], survival[500:])


def test_training_rows_are_recognized_with_half_life(register, rules):
    model = CensoredNaiveBayes().fit(register, replace(rules, half_life=180))
    assert assessment.evaluate(model, register).source == "training"
    assert assessment.evaluate(model, register[::2]).source == "held-out"


def test_refits_derive_features_and_drift_skips_calendar_features(rules):
    table = simulate_register(4_000, seed=2, birth=True, returning=0.3)
    derive_rules = replace(rules, birth="born", derive=["season", "history"])
    model = CensoredNaiveBayes().fit(table[[*derive_rules.columns]], derive_rules)
    for result in (
        assessment.cross_validate(model, table, times=[180], folds=2),
        assessment.back_test(model, table, "2023-12-31", times=[180]),
    ):
        assert result.to_dict()["auc"]["180"] > 0.6
    drift = assessment.drift(model, table, since="2024-10-01")
    assert drift[["feature", "drifted"]].to_numpy().tolist() == [["age_at_start", False]]


def test_cross_validate_refits_with_weights(X, outcome):
    weight = np.where(outcome["event"], 1, 3)
    out_of_fold = assessment.cross_validate(
        CensoredNaiveBayes(), X, times=[6], folds=3, sample_weight=weight, **outcome
    )
    assert abs(out_of_fold.to_dict()["calibration_gap"]["6"]) < 0.01


def test_cross_validated_constant_feature_ranks_exactly_as_chance(outcome):
    X = pd.DataFrame({"x": np.zeros(300)})
    spells = {name: values[:300] for name, values in outcome.items()}
    result = assessment.cross_validate(CensoredNaiveBayes(), X, times=[6], **spells)
    scores = result.to_dict()
    assert [scores["auc"]["6"], scores["concordance"]] == pytest.approx([0.5, 0.5])
    np.testing.assert_allclose(result.baselines()["model_gain"], 0, atol=1e-12)


def test_cross_validated_auc_of_noise_features_is_unbiased():
    rng, aucs = np.random.default_rng(0), []
    model = CensoredNaiveBayes([0.7], prior="dirichlet", concentration=300)
    for _ in range(30):
        X, duration = rng.integers(0, 2, (100, 3)), rng.exponential(size=100)
        result = assessment.cross_validate(model, X, duration=duration, times=[0.5])
        aucs.append(result.to_dict()["auc"]["0.5"])
    assert np.mean(aucs) == pytest.approx(0.5, abs=3 * np.std(aucs) / 30**0.5)
