"""Text models as scikit-learn's estimators, for `Pipeline`, `GridSearchCV` and the like."""

import numbers
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from jaxnets._errors import import_extra

import_extra("sklearn", "sklearn", "jaxnets.sklearn", "scikit-learn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_random_state, multiclass, validation  # noqa: E402

from jaxnets.text import Classifier, Regressor  # noqa: E402
from jaxnets.text._labels import key_of  # noqa: E402
from jaxnets.text._texts import as_texts  # noqa: E402

__all__ = ["TextClassifier", "TextRegressor"]


def _texts(X: Any) -> list[Any]:
    """Takes strings or pairs, also as an array or a data frame of one column or two."""
    if hasattr(X, "toarray"):
        raise TypeError("X: expected raw texts, got a sparse matrix; leave the vectorizer out")
    if hasattr(X, "__array__") and (array := np.asarray(X, object)).ndim == 2:
        X = array[:, 0] if array.shape[1] == 1 else array.tolist()
    return as_texts(X, None)


class _TextEstimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        model: str = "bag",
        *,
        pretrained: str | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        max_steps: int | None = None,
        max_length: int | None = None,
        max_size: int | None = None,
        precision: str = "float32",
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.string, inputs.one_d_array, inputs.two_d_array = True, True, False
        return tags

    def _options(self, X: list[Any], y: Any, sample_weight: Any, groups: Any) -> dict[str, Any]:
        """Checks the arguments of `fit`, and returns keywords for the model's own."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        validation.check_consistent_length(X, y)
        options = self.get_params(deep=False)
        if not isinstance(seed := options.pop("random_state"), numbers.Integral):
            seed = check_random_state(seed).randint(2**31)
        if isinstance(sample_weight, numbers.Real):
            sample_weight = np.full(len(X), sample_weight)
        weights = None if sample_weight is None else np.asarray(sample_weight)
        if weights is not None and weights.shape != (len(X),):
            raise ValueError(f"sample_weight: expected the shape ({len(X)},), got {weights.shape}")
        options |= {"seed": int(seed), "progress": bool(options.pop("verbose"))}
        return options | {"weights": weights, "groups": groups}


class TextClassifier(ClassifierMixin, _TextEstimator):  # type: ignore[misc]
    """A `jn.text.Classifier` as an estimator.

    The parameters are those of `Classifier.fit`, with scikit-learn's `random_state`, `verbose` and
    `class_weight` for its `seed`, `progress` and `class_weights`. After `fit`, `classes_` has the
    sorted classes, and `model_` is the `Classifier`, to save or to ask for reasons.

    >>> texts = ["a late goal won the match", "shares fell as profit dropped"]
    >>> TextClassifier().fit(texts, ["sport", "business"]).predict(["What a goal!"]).tolist()
    ['sport']
    """

    def __init__(
        self,
        model: str = "bag",
        *,
        pretrained: str | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        max_steps: int | None = None,
        max_length: int | None = None,
        max_size: int | None = None,
        precision: str = "float32",
        random_state: Any = 0,
        verbose: bool = False,
        class_weight: str | Mapping[Any, float] | None = None,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Trains on `n` texts or pairs, and `n` labels or an `(n, labels)` table of 0 and 1."""
        options = self._options(texts := _texts(X), y, sample_weight, groups)
        y = y.toarray() if hasattr(y, "toarray") else np.asarray(y)
        validation.assert_all_finite(y, input_name="y")
        multiclass.check_classification_targets(y)
        if several := multiclass.type_of_target(y) == "multilabel-indicator":
            classes = names = np.arange(y.shape[1])
        else:
            classes, y = np.unique(validation.column_or_1d(y, warn=True), return_inverse=True)
            # `Classifier` would take "a" and "a " for one class, and leave a blank label out.
            keys = set(map(key_of, classes)) - {""}
            names = classes if len(keys) == len(classes) else np.arange(len(classes))
            y = names[y]
        if isinstance(weights := options.pop("class_weight"), Mapping):
            own = dict(zip(classes.tolist(), names.tolist(), strict=True))
            weights = {own.get(label, label): weight for label, weight in weights.items()}
        self.model_ = Classifier.fit(
            texts, y, classes=names.tolist(), multi_label=several, class_weights=weights, **options
        )
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns calibrated probabilities, `(n, classes)`, in the order of `classes_`."""
        validation.check_is_fitted(self)
        found = self.model_.probabilities(_texts(X)).astype(np.float64)
        return found if self.model_.multi_label else found / found.sum(-1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Returns each text's class, `(n,)`, or for several labels an `(n, labels)` table."""
        found = self.predict_proba(X)
        if self.model_.multi_label:
            return self.model_._task.decide(found.astype(np.float32)).astype(int)
        return self.classes_[found.argmax(-1)]


class TextRegressor(RegressorMixin, _TextEstimator):  # type: ignore[misc]
    """A `jn.text.Regressor` as an estimator, which is its `model_` after `fit`.

    The parameters are those of `TextClassifier`, less `class_weight`.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Trains on `n` texts or pairs, and `n` scores."""
        options = self._options(texts := _texts(X), y, sample_weight, groups)
        self.model_ = Regressor.fit(texts, validation.column_or_1d(y, warn=True), **options)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Returns each text's score, `(n,)`."""
        validation.check_is_fitted(self)
        return self.model_.predict(_texts(X)).astype(np.float64)
