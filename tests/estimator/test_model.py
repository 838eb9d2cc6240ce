import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sksurv.util import Surv

from bayes_cnb import CensoredNaiveBayes, InputError, InputWarning

ESTIMATOR_SETTINGS = [
    {},
    {"prior": "flat"},
    {"prior": "dirichlet"},
    {"prior": "dirichlet", "objective": "joint"},
]


@pytest.mark.usefixtures("allow_boundary_warning")
@pytest.mark.parametrize("settings", ESTIMATOR_SETTINGS)
def test_integer_weights_equal_repeated_rows(X, outcome, settings):
    weight = np.random.default_rng(0).integers(0, 4, len(X))
    row_indices = np.repeat(np.arange(len(X)), weight)
    weighted = CensoredNaiveBayes(**settings).fit(X, sample_weight=weight, **outcome)
    repeated = CensoredNaiveBayes(**settings).fit(
        X.iloc[row_indices], **{name: values[row_indices] for name, values in outcome.items()}
    )
    np.testing.assert_array_equal(weighted.edges_, repeated.edges_)
    for name in X:
        pd.testing.assert_frame_equal(weighted.tables_[name], repeated.tables_[name], atol=1e-10)
    assert weighted.log_likelihood_ == pytest.approx(repeated.log_likelihood_)


@pytest.mark.usefixtures("allow_boundary_warning")
@pytest.mark.parametrize("settings", ESTIMATOR_SETTINGS)
def test_fit_classifies_with_500_features(settings):
    rng = np.random.default_rng(0)
    duration = rng.integers(1, 4, 300)
    X = rng.random((300, 500)) < duration[:, None] / 4
    probabilities = (
        CensoredNaiveBayes([1, 2], **settings).fit(X, duration=duration).predict_proba(X)
    )
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert (probabilities.argmax(axis=1) + 1 == duration).mean() > 0.95


@pytest.mark.parametrize("settings", ESTIMATOR_SETTINGS)
def test_constant_features_do_not_change_predictions(X, outcome, settings):
    reference_model = CensoredNaiveBayes([3, 9], **settings).fit(
        X[["ui"]], duration=outcome["duration"]
    )
    X_padded = X[["ui"]].assign(constant_text="x", constant_number=1.0, empty=np.nan)
    model = CensoredNaiveBayes([3, 9], **settings).fit(X_padded, duration=outcome["duration"])
    np.testing.assert_allclose(
        model.predict_proba(X_padded[:1]), reference_model.predict_proba(X[:1]), atol=1e-5
    )
    assert model.predict_survival(X_padded[:0], [3]).shape == (0, 1)


def test_fit_raises_without_events_or_rows(X):
    with pytest.raises(InputError, match="no events"):
        CensoredNaiveBayes().fit(X[:5], duration=[1, 2, 3, 4, 5], event=[0] * 5)
    with pytest.raises(InputError, match="no rows"):
        CensoredNaiveBayes().fit(X[:0], duration=[], event=[])


def test_predict_matches_columns_by_name(model, X):
    shuffled = X.assign(extra="x").iloc[:, ::-1].rename(columns={"age": " Age"})
    np.testing.assert_array_equal(model.predict_proba(shuffled), model.predict_proba(X))
    with pytest.raises(InputError, match="no column 'tenure'"):
        model.predict_proba(X.drop(columns="tenure"))


def test_single_row_prediction_equals_batch_prediction(model, X):
    for method in (model.predict_survival, model.predict_interval, model.predict_remaining):
        pd.testing.assert_frame_equal(method(X.iloc[[7]]), method(X).iloc[[7]], check_exact=True)


def test_unseen_level_is_marginalized_out(X, outcome):
    model = CensoredNaiveBayes(prior="dirichlet").fit(X, **outcome)
    rows = X[:3].assign(ui=["maybe", None, "yes"], age=[np.nan, 30, 30])
    with pytest.warns(InputWarning, match="2 rows hold") as caught:
        predicted = model.predict_proba(rows)[1]
    assert len(caught) == 1
    # Dropping θ[k, ui] from the product is dividing by it.
    product = model.predict_proba(rows[1:2].assign(ui="yes"))[0] / model.tables_["ui"]["yes"]
    np.testing.assert_allclose(predicted, product / product.sum())


def test_missing_value_in_training_becomes_a_level(X, outcome):
    X = X.assign(age=X["age"].where(X["ui"] == "yes"))[["age"]]
    model = CensoredNaiveBayes().fit(X, **outcome)
    assert model.tables_["age"].columns[-1] == "(missing)"
    survival = model.predict_survival(pd.DataFrame({"age": [None, 40]}), [6])[6]
    survival_if_missing, survival_at_40 = survival
    assert survival_at_40 - survival_if_missing > 0.15


@pytest.mark.parametrize("categorical", [["code"], None])
def test_level_encoding_ignores_dtype(X, outcome, categorical):
    model = CensoredNaiveBayes(categorical=categorical).fit(
        pd.DataFrame({"code": 3 * (X["ui"] == "no")}), **outcome
    )
    predictions = [
        model.predict_proba(pd.DataFrame({"code": [code]})) for code in (3, 3.0, "3", " 3.0", 0)
    ]
    assert [np.array_equal(row, predictions[0]) for row in predictions] == [True] * 4 + [False]


def test_fit_is_invariant_to_table_type(model, X, outcome):
    X_mixed_case = X.assign(ui=np.where(X.index % 3, X["ui"], " " + X["ui"].str.upper()))
    X_other_dtypes = X.astype({"ui": "category", "age": "Int64", "tenure": object})
    for table in (
        pl.from_pandas(X),
        pa.table(X),
        X.to_numpy(),
        X.convert_dtypes(dtype_backend="pyarrow"),
        X_mixed_case,
        X_other_dtypes,
    ):
        refitted = CensoredNaiveBayes().fit(table, **outcome)
        np.testing.assert_allclose(refitted.predict_proba(table), model.predict_proba(X), atol=1e-5)


def test_estimator_supports_pipeline_search_pickle_and_clone(X, outcome):
    y = Surv.from_arrays(outcome["event"], outcome["duration"])
    X_numeric = X.assign(ui=X["ui"] == "yes").astype(float)
    scores = cross_val_score(
        make_pipeline(StandardScaler(), CensoredNaiveBayes()), X_numeric, y, cv=3, n_jobs=2
    )
    assert (scores > 0.05).all()
    search = GridSearchCV(
        CensoredNaiveBayes(), {"features": [["age"], ["ui", "logwage"]]}, cv=3
    ).fit(X, y)
    assert search.best_params_ == {"features": ["ui", "logwage"]}
    unpickled = pickle.loads(pickle.dumps(search.best_estimator_))
    np.testing.assert_array_equal(unpickled.predict(X), search.predict(X))
    with pytest.raises(NotFittedError):
        clone(unpickled).predict(X)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prior": "vague"}, "`prior` must be one of"),
        ({"objective": "joint"}, "no smooth prior"),
        ({"concentration": 2}, "`concentration` applies only to the Dirichlet prior"),
        ({"prior": "dirichlet", "concentration": 0.5}, "from 1 up"),
        ({"draws": -1}, "`draws` must be an integer of at least 0"),
        ({"random_state": "a"}, "`random_state` must be an integer of at least 0"),
        ({"categorical": ["nope"]}, "no column 'nope'"),
    ],
)
def test_fit_raises_on_invalid_settings(X, outcome, settings, message):
    with pytest.raises(InputError, match=message):
        CensoredNaiveBayes(**settings).fit(X, **outcome)


def test_integer_and_random_state_give_same_seed():
    def get_seed(random_state):
        model = CensoredNaiveBayes([2], random_state=random_state)
        return model.fit([[0]] * 4, duration=[1, 2, 3, 4]).fitted.seed

    expected = np.random.RandomState(7).randint(2**31)
    assert get_seed(7) == get_seed(np.random.RandomState(7)) == expected
    assert get_seed(np.random.default_rng(7)) == np.random.default_rng(7).integers(2**31)
    assert get_seed(None) == 0


def test_summary_renders_text_and_escaped_html(X, outcome):
    features = X[["age", "ui", "tenure"]].rename(columns={"ui": "<b>"})
    summary = CensoredNaiveBayes().fit(features, **outcome).summary()
    assert "3,343, with 1,073 events and 2,270 censored" in str(summary)
    assert summary.tables.popitem()[1]["feature"].iloc[0] == "<b>"
    assert "<td>&lt;b&gt;</td>" in summary._repr_html_()


@pytest.mark.filterwarnings("ignore:the estimate is on the boundary")
@pytest.mark.parametrize("settings", ESTIMATOR_SETTINGS)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 6),
            st.booleans(),
            st.sampled_from("abc"),
            st.none() | st.floats(-1e6, 1e6),
            st.integers(0, 6),
        ),
        min_size=1,
        max_size=15,
    )
)
def test_small_tables_give_normalized_probabilities_and_monotone_survival(settings, rows):
    table = pd.DataFrame(rows, columns=["t", "ended", "category", "number", "entry"])
    table.loc[0, "ended"] = True
    table["entry"] = table["entry"].where(table["entry"] < table["t"], 0)
    table.loc[0, "entry"] = 0
    model = CensoredNaiveBayes(**settings).fit(table, duration="t", event="ended", entry="entry")
    np.testing.assert_allclose(model.predict_proba(table).sum(axis=1), 1)
    for predict in (model.predict_survival, model.survival_draws):
        curves = np.asarray(predict(table, np.linspace(0, table["t"].max(), 7)))
        assert ((curves >= 0) & (curves <= 1)).all()
        assert (np.diff(curves) <= 1e-12).all()
