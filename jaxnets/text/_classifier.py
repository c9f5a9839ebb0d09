"""A trained text classifier."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxnets._errors import InputError
from jaxnets._interrupts import interruptible
from jaxnets._io import PathLike
from jaxnets.text._examples import TrainingSet
from jaxnets.text._holding import constructor
from jaxnets.text._labels import key_of
from jaxnets.text._tasks import Labelling, OneLabel
from jaxnets.text._text_model import TextModel
from jaxnets.text._texts import Text, as_strings
from jaxnets.text._tokenizers.cuts import Cuts
from jaxnets.text._tokenizers.features import Features
from jaxnets.training._run import check_counts


def check_limits(top: Any, **probabilities: Any) -> None:
    check_counts(top=top)
    for name, value in probabilities.items():
        if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
            raise InputError(f"{name}: expected a probability from 0 to 1, got {value!r}")


class Classifier(TextModel):
    """A trained text classifier, which gives a text one class or several labels.

    Get one from `fit` or `load`.

    >>> texts = ["a late goal won the match", "shares fell as profit dropped"]
    >>> classifier = Classifier.fit(texts, ["sport", "business"], progress=False)
    >>> classifier.predict(["What a goal!"])
    ['sport']

    It has these attributes:

    - `model` is the layer that maps what `encode` returns to logits, `(..., classes)`.
    - `params` and `state` are the model's parameters and fixed arrays, as nested dicts.
    - `classes` is a tuple of the labels, in their own type and in the order of the logits.
    - `history` has the records of training, a list of dicts like that from `jn.fit`.
    - `precision` is that of the matrix products in predictions, as for `Predictor`.
    """

    _task: Labelling

    @constructor
    def fit(
        cls,
        texts: Iterable[Text],
        labels: Iterable[Any],
        model: str = "bag",
        *,
        classes: Sequence[Any] | None = None,
        seed: int = 0,
        epochs: int | None = None,
        batch_size: int | None = None,
        max_steps: int | None = None,
        learning_rate: float | None = None,
        preset: str | None = None,
        pretrained: PathLike | None = None,
        dtype: str = "float32",
        folder: PathLike | None = None,
        resume: bool = False,
        progress: bool = True,
        precision: str = "float32",
        multi_label: bool | None = None,
        class_weights: str | Mapping[Any, float] | None = None,
        weights: Iterable[float] | None = None,
        max_size: int | None = None,
        max_length: int | None = None,
        groups: Iterable[Any] | None = None,
    ) -> Self:
        """Trains a classifier on `n` texts and their labels, and returns it.

        On a CPU, the same seed gives the same model in every process. These arguments give the
        data:

        - `texts` has `n` strings, in a list, an array or a data frame's column. Or it has `n`
          pairs, each a tuple of two strings.
        - `labels` has `n` labels, in any of those containers. Those that differ only in spaces
          are one class, and a row with a blank label is left out. Lists or sets give a text several
          labels, and so does an `(n, classes)` table of 0 and 1.
        - `classes` lists the classes in the order wanted. By default they are sorted.
        - `multi_label` says whether a text has several labels. None goes by the labels' type.
        - `class_weights` is `"balanced"`, for all classes to count alike, or `{label: weight}`.
        - `weights` has `n` numbers from 0 up, which say how much each text counts.
        - `groups` has `n` values, such as each text's customer. The rows that share one stay on
          the same side of the splits for validation and calibration.

        These choose the model:

        - `model` is `"bag"` (linear, on n-grams), `"embed"` (linear, on a frozen pretrained
          encoder), or a network: `"transformer"`, `"lstm"` or `"bert"`.
        - `preset="burn"` selects a larger `"transformer"`.
        - `pretrained` is the encoder for `"embed"` and `"bert"`: a name on the Hugging Face hub, or
          a folder.
        - `dtype` is the type to compute in, `"float32"` or `"bfloat16"`. Parameters stay float32.
        - `max_size` limits the bytes that `save` writes, for `"bag"` only.
        - `max_length` is the number of tokens at which any other model cuts a text.
        - `precision` applies to predictions, as in `load`. `"bfloat16"` applies to training too,
          which otherwise follows `jax.default_matmul_precision`.

        These control training:

        - `seed` is an integer from 0 to `2**32 - 1`.
        - `epochs`, `batch_size` (in texts) and `learning_rate` (the schedule's peak) default to
          values that suit the model.
        - `max_steps` stops training after that many steps.
        - `folder` is a new or empty run folder, which gets checkpoints and then the classifier.
        - `resume` continues the run in `folder`, which must have had the same texts and options.
        - `progress` shows progress on standard error.
        """
        options = cls._options(
            model,
            seed=seed,
            epochs=epochs,
            batch_size=batch_size,
            max_steps=max_steps,
            learning_rate=learning_rate,
            preset=preset,
            pretrained=pretrained,
            dtype=dtype,
            folder=folder,
            resume=resume,
            progress=progress,
            precision=precision,
            max_size=max_size,
            max_length=max_length,
        )
        data = TrainingSet.of(texts, labels, classes, multi_label, weights, class_weights, groups)
        return cls._fit(data, options, precision)

    @property
    def multi_label(self) -> bool:
        """This is True if a text may get any number of labels, and False if it gets just one."""
        return not isinstance(self._task, OneLabel)

    def probabilities(self, texts: Iterable[Text]) -> np.ndarray:
        """Returns the probability of each class for `n` texts, as float32 `(n, classes)`.

        The columns are in the order of `classes`. Each row sums to 1, except with `multi_label`,
        where each label has a probability of its own.
        """
        return self._probabilities(self._texts(texts))

    @interruptible
    def _probabilities(self, texts: list[Text], cuts: Cuts | None = None) -> np.ndarray:
        return self._task.probabilities(self._all_logits(texts, cuts))

    @interruptible
    def predict(
        self,
        texts: Iterable[Text],
        *,
        top: int | None = None,
        threshold: float | None = None,
        min_confidence: float | None = None,
    ) -> list[Any]:
        """Returns a list with each text's likeliest label, in the type that `fit` was given.

        `texts` has strings, in a list, an array or a data frame's column. With `multi_label`, `top`
        or `threshold`, each text gets a list of labels instead, likeliest first.

        `top` keeps that many labels, and `threshold` keeps those with at least that probability. If
        both are given, both limits apply. With neither, a `multi_label` classifier uses the
        threshold that did best on held-out rows.

        With `min_confidence`, a text gets None if its likeliest label has a lower probability, or
        if the model knows nothing of it: it is blank, or `"bag"` has seen none of its features.
        """
        names, task, texts = self.classes, self._task, self._texts(texts)
        gives_one = top is None and threshold is None and type(task) is OneLabel
        if gives_one and min_confidence is None:
            return [names[i] for logits in self._logits(texts) for i in logits.argmax(1).tolist()]
        check_limits(top, threshold=threshold, min_confidence=min_confidence)
        answers: list[Any] = []
        for found in map(task.probabilities, self._logits(texts)):
            some = texts[len(answers) : len(answers) + len(found)]
            is_sure = self._is_sure(some, found, min_confidence)
            for sure, own in zip(is_sure, task.choose(found, top, threshold), strict=True):
                labels = [names[i] for i in own]
                answers.append(None if not sure else labels[0] if gives_one else labels)
        return answers

    def _is_sure(self, texts: list[Text], found: np.ndarray, least: float | None) -> np.ndarray:
        """Returns whether each text gets an answer, given the probabilities that were `found`."""
        if least is None:
            return np.ones(len(texts), bool)
        if isinstance(self._tokenizer, Features) and (bag := self._bag()):
            is_known = self._tokenizer.has_any(texts, bag.idf > 0)
        else:
            is_known = np.array([bool(text.strip()) for text in as_strings(texts)], bool)
        return is_known & (found.max(-1) >= least)

    @interruptible
    def explain(self, text: Text, label: Any = None) -> list[tuple[str, float]]:
        """Returns the pieces of a text with their shares in its label, from the highest down.

        A piece is a word or a run of signs. Its share is what it adds to the label's logit, and is
        negative if it speaks against the label. For `"bag"` that is exact. For the other models it
        is what the logit loses when the piece is removed. Where a text has one label, the logit is
        taken relative to the mean of all.

        `label` is the class to explain, by default the likeliest.
        """
        texts, keys = self._texts([text]), list(map(key_of, self.classes))
        if label is not None and key_of(label) not in keys:
            raise InputError(f"label: expected one of {', '.join(keys):.200}, got {label!r:.60}")
        likeliest = int(self._all_logits(texts).argmax())
        return self._reasons(texts[0], likeliest if label is None else keys.index(key_of(label)))

    def _reasons(self, text: Text, column: int) -> list[tuple[str, float]]:
        return sorted(self._explain(text, column).items(), key=lambda pair: -pair[1])
