"""Compatibility of the estimator with scikit-learn and scikit-survival."""

import numpy as np
import pytest
import sklearn
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.utils.estimator_checks import estimator_checks_generator
from sksurv import metrics
from sksurv.util import Surv

from bayes_cnb import CensoredNaiveBayes, InputWarning, load

INAPPLICABLE_CHECKS = {
    "check_all_zero_sample_weights_error": "raises, with a different message",
    "check_array_api_input": "the kernels take NumPy arrays",
    "check_complex_data": "values that are not real numbers are categorical",
    "check_estimator_sparse_array": "assumes that predict_proba implies a classifier",
    "check_estimator_sparse_matrix": "assumes that predict_proba implies a classifier",
    "check_estimators_empty_data_messages": "with no features, the fit is Kaplan-Meier",
    "check_sample_weights_not_an_array": "np.ndim raises on its weights",
}


class NumericTargetAdapter(CensoredNaiveBayes):
    """Treat the numeric y that the checks pass as uncensored durations."""

    def fit(self, X, y, sample_weight=None):
        return super().fit(X, self.to_survival_array(y), sample_weight=sample_weight)

    def score(self, X, y, sample_weight=None):
        return super().score(X, self.to_survival_array(y), sample_weight=sample_weight)

    @staticmethod
    def to_survival_array(y):
        if y is None:
            return None
        return Surv.from_arrays(np.ones(len(y), bool), 1 + np.abs(np.asarray(y, float)))


CHECKS = [
    check
    for _, check in estimator_checks_generator(NumericTargetAdapter())
    if check.func.__name__ not in INAPPLICABLE_CHECKS
]


@pytest.fixture
def y(outcome):
    return Surv.from_arrays(outcome["event"], outcome["duration"])


@pytest.mark.filterwarnings("ignore::bayes_cnb.InputWarning")  # y often duplicates a column
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.func.__name__)
def test_estimator_passes_sklearn_check(check):
    check(NumericTargetAdapter())


@pytest.mark.parametrize("enable_routing", [False, True])
def test_grid_search_passes_sample_weight_to_fit_and_score(X, y, enable_routing):
    weight = np.where(X["ui"] == "yes", 5, 1)
    train, test = next(KFold(2).split(X))
    fitted_model = CensoredNaiveBayes().fit(X.iloc[train], y[train], sample_weight=weight[train])
    expected = fitted_model.score(X.iloc[test], y[test], sample_weight=weight[test])
    assert abs(expected - fitted_model.score(X.iloc[test], y[test])) > 0.005
    with sklearn.config_context(enable_metadata_routing=enable_routing):
        model = CensoredNaiveBayes()
        if enable_routing:
            model.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        search = GridSearchCV(model, {"prior": ["smooth"]}, cv=[(train, test)], refit=False)
        assert search.fit(X, y, sample_weight=weight).best_score_ == pytest.approx(expected)


def test_sksurv_scorers_match_direct_metrics(model, X, y):
    times, X_test, y_test = [2, 6, 13], X[::5], y[::5]
    survival, risk = model.predict_survival(X_test, times), model.predict(X_test)
    expected = {
        metrics.as_integrated_brier_score_scorer(CensoredNaiveBayes(), times): (
            -metrics.integrated_brier_score(y, y_test, survival, times)
        ),
        metrics.as_cumulative_dynamic_auc_scorer(CensoredNaiveBayes(), times): (
            metrics.cumulative_dynamic_auc(y, y_test, risk, times)[1]
        ),
        metrics.as_concordance_index_ipcw_scorer(CensoredNaiveBayes(), tau=20): (
            metrics.concordance_index_ipcw(y, y_test, risk, tau=20)[0]
        ),
    }
    for scorer, score in expected.items():
        assert scorer.fit(X, y).score(X_test, y_test) == pytest.approx(score)


def test_curve_functions_and_arrays_match_predict_survival(model, X):
    expected = model.predict_survival(X[:2], model.unique_times_).to_numpy()
    np.testing.assert_allclose(model.predict_survival_function(X[:2], return_array=True), expected)
    np.testing.assert_allclose(model.predict_survival_function(X[:2])[1].y, expected[1])
    hazard = model.predict_cumulative_hazard_function(X[:2])[1]
    assert hazard(hazard.x[2]) == pytest.approx(-np.log(expected[1, 2]))


def test_feature_names_in_includes_excluded_columns(X, y, tmp_path):
    table = X.assign(person=[f"p{i}" for i in range(len(X))])
    with pytest.warns(InputWarning, match="'person' is not used"):
        model = CensoredNaiveBayes().fit(table, y)
    model.save(tmp_path / "model.nc")
    for estimator in (model, load(tmp_path / "model.nc")):
        assert (estimator.n_features_in_, list(estimator.feature_names_in_)) == (7, list(table))
    assert not hasattr(model.fit(X.to_numpy(), y), "feature_names_in_")
