"""A trained model that gives a text a score."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from jaxnets._interrupts import interruptible
from jaxnets._io import PathLike
from jaxnets.text import _saving
from jaxnets.text._classifier import Classifier
from jaxnets.text._examples import TrainingSet
from jaxnets.text._holding import constructor
from jaxnets.text._tasks import Score
from jaxnets.text._text_model import TextModel
from jaxnets.text._texts import Text


class Regressor(TextModel):
    """A trained model that gives a number to a text, or to a pair of texts.

    Get one from `fit` or `load`. It has the models, the run folders and the attributes of a
    `Classifier`. Its `model` gives the score itself, `(..., 1)`.

    >>> texts = ["a lovely stay", "a dirty room"] * 5
    >>> regressor = Regressor.fit(texts, [5, 1] * 5, progress=False)
    >>> bool(regressor.predict(["lovely"])[0] > regressor.predict(["dirty"])[0])
    True
    """

    _GIVES_SCORES = True

    @constructor
    def fit(
        cls,
        texts: Iterable[Text],
        scores: Iterable[float],
        model: str = "bag",
        *,
        weights: Iterable[float] | None = None,
        groups: Iterable[Any] | None = None,
        precision: str = "float32",
        **options: Any,
    ) -> Self:
        """Trains on `n` texts, or pairs, and their `n` scores, for the least squared error.

        The scores may have any units. The other arguments are those of `Classifier.fit`, less
        `classes`, `multi_label` and `class_weights`.
        """
        checked = cls._options(model, precision=precision, **options)
        return cls._fit(TrainingSet.of_scores(texts, scores, weights, groups), checked, precision)

    @interruptible
    def predict(self, texts: Iterable[Text]) -> np.ndarray:
        """Returns the scores of `n` texts, or pairs, as float32 `(n,)`."""
        return self._all_logits(self._texts(texts))[:, 0]

    @interruptible
    def explain(self, text: Text) -> list[tuple[str, float]]:
        """Returns the pieces of a text with what each adds to its score, the largest in size first.

        The method is that of `Classifier.explain`.
        """
        return self._reasons(self._texts([text])[0], 0)

    def _reasons(self, text: Text, column: int) -> list[tuple[str, float]]:
        return sorted(self._explain(text, column).items(), key=lambda pair: -abs(pair[1]))


def load_either(
    folder: PathLike, int8: bool = False, precision: str = "float32"
) -> Classifier | Regressor:
    """Loads a run, or a Hugging Face model, as whichever of the two it is."""
    found = _saving.read_any(folder, None, int8)
    if isinstance(found._task, Score):
        return Regressor._of(found, precision)
    return Classifier._of(found, precision)
