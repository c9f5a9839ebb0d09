"""The estimators in scikit-learn's own tools and checks."""

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MultiLabelBinarizer
from sklearn.utils import estimator_checks

from jaxnets.sklearn import TextClassifier, TextRegressor
from jaxnets.text import Classifier
from tests.text.samples import matches, reviews
from tests.text.test_tasks import noisy, tickets

pytestmark = pytest.mark.usefixtures("_one_device")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [TextClassifier, TextRegressor])
def test_the_checks_that_need_no_numbers(kind):
    estimator_checks.check_estimator(kind())
    for name in (
        *("estimator_cloneable", "estimator_repr", "estimator_tags_renamed", "valid_tag_types"),
        *("no_attributes_set_in_init", "do_not_raise_errors_in_init_or_set_params", "set_params"),
        *("get_params_invariance", "parameters_default_constructible", "mixin_order"),
    ):
        getattr(estimator_checks, f"check_{name}")(kind.__name__, kind())


class Spelt:
    """Writes rows of numbers as words, since scikit-learn's other checks make only those."""

    @staticmethod
    def words(X):
        return [
            " ".join(f"c{i}is{round(2 * value)}".replace("-", "m") for i, value in enumerate(row))
            for row in np.asarray(X, float)
        ]

    def fit(self, X, y, sample_weight=None):
        return super().fit(self.words(X), y, sample_weight)

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = False
        tags.input_tags.two_d_array = True
        return tags


class SpeltClassifier(Spelt, TextClassifier):
    def predict_proba(self, X):
        return super().predict_proba(self.words(X))


class SpeltRegressor(Spelt, TextRegressor):
    def predict(self, X):
        return super().predict(self.words(X))


FOR_BOTH = [
    *("dict_unchanged", "dont_overwrite_parameters", "estimators_fit_returns_self"),
    *("estimators_overwrite_params", "estimators_pickle", "estimators_unfitted", "fit_idempotent"),
    *("fit_check_is_fitted", "fit_score_takes_y", "methods_sample_order_invariance"),
    *("methods_subset_invariance", "pipeline_consistency", "requires_y_none", "supervised_y_2d"),
    *("sample_weights_list", "sample_weights_not_an_array", "sample_weights_not_overwritten"),
    *("sample_weights_pandas_series", "sample_weights_shape", "supervised_y_no_nan"),
]
FOR_CLASSES = [
    *("classifiers_classes", "classifiers_one_label", "classifiers_regression_target"),
    *("classifier_data_not_an_array", "classifiers_multilabel_representation_invariance"),
    *("classifiers_multilabel_output_format_predict", "class_weight_classifiers"),
]
FOR_SCORES = ["regressors_int", "regressors_no_decision_function", "regressor_data_not_an_array"]


@pytest.mark.once
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((SpeltClassifier, name) for name in FOR_BOTH + FOR_CLASSES),
        *((SpeltRegressor, name) for name in FOR_BOTH + FOR_SCORES),
    ],
)
def test_the_checks_that_fit(kind, name):
    getattr(estimator_checks, f"check_{name}")(kind.__name__, kind())


@pytest.mark.slow
def test_a_pipeline_in_a_search_and_in_joblib(tmp_path):
    texts, labels = noisy(150, 3, 1.0)
    frame, names = pd.DataFrame({"body": texts}), np.array(["z", "a", "m"])[labels]
    pipeline = make_pipeline(FunctionTransformer(), TextClassifier())
    grid = {"textclassifier__learning_rate": [1e-9, 2.0]}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss").fit(frame, names)
    assert search.best_params_ == {"textclassifier__learning_rate": 2.0}
    joblib.dump(search, tmp_path / "search")
    loaded = joblib.load(tmp_path / "search")
    assert_array_equal(loaded.predict(frame), names)
    expected = Classifier.fit(texts, names, learning_rate=2.0).probabilities(texts)
    assert_allclose(loaded.predict_proba(frame), expected, atol=1e-6)
    assert loaded.best_estimator_[-1].model_.classes == ("a", "m", "z")


@pytest.mark.once
def test_cross_validation_in_other_processes():
    texts, scores = reviews(300)
    found = cross_val_score(
        TextRegressor(), texts, scores, groups=np.arange(300) % 9, cv=GroupKFold(2), n_jobs=2
    )
    assert found.min() > 0.8


@pytest.mark.slow
def test_pairs_as_two_columns_and_several_labels():
    pairs, labels = matches(80)
    fitted = TextClassifier().fit(pd.DataFrame(pairs), labels)
    assert fitted.score(*matches(40, seed=1)) > 0.9
    texts, lists = tickets()
    table = MultiLabelBinarizer().fit_transform(lists)
    assert_array_equal(TextClassifier().fit(texts, table).predict(texts), table)


def test_labels_stay_as_scikit_learn_has_them():
    texts, labels = ["one", "two", "three"] * 5, ["a", "a ", ""] * 5
    fitted = TextClassifier(class_weight={"a ": 2}).fit(texts, labels)
    assert fitted.predict(texts).tolist() == labels


def test_mistakes():
    with pytest.raises(NotFittedError):
        TextRegressor().predict(["a"])
    with pytest.raises(TypeError, match="expected strings"):
        TextClassifier().fit(np.ones((4, 1)), [0, 1, 0, 1])
    with pytest.raises(ValueError, match="model: expected one of"):
        TextClassifier("svm").fit(["a", "b"], [0, 1])
