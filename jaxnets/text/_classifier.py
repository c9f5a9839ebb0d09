"""A trained text classifier."""

import dataclasses
import numbers
import pkgutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxnets import _runs
from jaxnets._devices import check_not_forked, check_precision
from jaxnets._errors import InputError, notice
from jaxnets._interrupts import interruptible
from jaxnets._io import PathLike
from jaxnets.checkpoint import Checkpoint
from jaxnets.text import _saving, _seen
from jaxnets.text._examples import TrainingSet
from jaxnets.text._labels import name_of
from jaxnets.text._logits import Logits, logits_of
from jaxnets.text._recipes.options import Fitted, Options
from jaxnets.text._running import as_texts, constructor
from jaxnets.text._tasks import OneLabel
from jaxnets.text._tokenizers.cuts import Cuts
from jaxnets.training._fingerprint import differences
from jaxnets.training._run import check_counts
from jaxnets.training.distributed import is_writer

_TEXTS_AT_ONCE = 16_384  # bounds the memory that prediction needs


def check_limits(top: Any, threshold: Any) -> None:
    check_counts(top=top)
    if threshold is not None and not (
        isinstance(threshold, numbers.Real) and 0 <= float(threshold) <= 1
    ):
        raise InputError(f"threshold: expected a probability from 0 to 1, got {threshold!r}")


class Classifier(_saving.Trained):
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

    @constructor
    def fit(
        cls,
        texts: Iterable[str],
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
    ) -> Self:
        """Trains a classifier on `n` texts and their labels, and returns it.

        On a CPU, the same seed gives the same model in every process. These arguments give the
        data:

        - `texts` has `n` strings, in a list, an array or a data frame's column.
        - `labels` has `n` labels, in any of those containers. Those that differ only in spaces
          are one class, and a row with a blank label is left out. Lists or sets give a text several
          labels, and so does an `(n, classes)` table of 0 and 1.
        - `classes` lists the classes in the order wanted. By default they are sorted.
        - `multi_label` says whether a text has several labels. None goes by the labels' type.
        - `class_weights` is `"balanced"`, for all classes to count alike, or `{label: weight}`.
        - `weights` has `n` numbers from 0 up, which say how much each text counts.

        These choose the model:

        - `model` is `"bag"` (linear, on n-grams), `"embed"` (linear, on a frozen pretrained
          encoder), or a network: `"transformer"`, `"lstm"` or `"bert"`.
        - `preset="burn"` selects a larger `"transformer"`.
        - `pretrained` is the encoder for `"embed"` and `"bert"`: a name on the Hugging Face hub, or
          a folder.
        - `dtype` is the type to compute in, `"float32"` or `"bfloat16"`. Parameters stay float32.
        - `max_size` limits the bytes that `save` writes, for `"bag"` only.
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
        check_precision(precision)
        path = None if folder is None else Path(folder)
        options = Options(
            model,
            preset,
            None if pretrained is None else str(pretrained),
            dtype,
            seed,
            epochs,
            batch_size,
            max_steps,
            learning_rate,
            path,
            resume,
            progress,
            max_size,
            precision
            if precision == "bfloat16" and model != "bag"
            else None,  # a bag has no products
            _saving.defaults_for(path, resume),
        )
        data = TrainingSet.of(texts, labels, classes, multi_label, weights, class_weights)
        given = options.chosen() | {"classes": list(map(name_of, data.classes))}
        if path is None:
            return cls._train(data, options, given, precision)
        # Only a run with a folder can be resumed, so only its data is hashed.
        given["data"] = data.describe()
        with _runs.claim(path, resume, _runs.Holder.CLASSIFIER) if is_writer() else nullcontext():
            _runs.check_for_texts(path)
            if resume and _runs.has_classifier(path):
                classifier = cls.load(path, precision=precision)
                _runs.keep_finished(path, differences(classifier._training.get("given", {}), given))
                classifier = dataclasses.replace(classifier, classes=data.classes)
            else:
                if is_writer() and not isinstance(options.saved_defaults, dict):
                    notice(
                        "An earlier release began this run, which keeps its settings and splits. "
                        "Its probabilities get this release's more cautious calibration."
                    )
                classifier = cls._train(data, options, given, precision)
                if is_writer():
                    _saving.write(path, classifier)
            if is_writer():
                _runs.tidy(path)
        return classifier

    @classmethod
    @interruptible
    def _train(cls, data: TrainingSet, options: Options, given: Any, precision: str) -> Self:
        recipe = options.model if options.model in ("bag", "embed") else "networks"
        # Each recipe is imported only when it is used.
        train = pkgutil.resolve_name(f"jaxnets.text._recipes.{recipe}:train")
        new: Fitted = train(data, options, given)
        params, state = jax.device_put((new.model.params, new.model.state))
        made_by = {
            "given": given,
            "resolved": dataclasses.asdict(options.defaults) | new.resolved,
            "validation_examples": new.held_out,
            "seen": _seen.record(data.copies.keys[data.counted()], options.max_size),
        }
        return cls(
            new.model.model,
            params,
            state,
            precision,
            classes=data.classes,
            history=new.history,
            _tokenizer=new.tokenizer,
            _training=made_by,
            _task=new.task,
        )

    @property
    def multi_label(self) -> bool:
        """This is True if a text may get any number of labels, and False if it gets just one."""
        return not isinstance(self._task, OneLabel)

    def probabilities(self, texts: Iterable[str]) -> np.ndarray:
        """Returns the probability of each class for `n` texts, as float32 `(n, classes)`.

        The columns are in the order of `classes`. Each row sums to 1, except with `multi_label`,
        where each label has a probability of its own.
        """
        return self._probabilities(texts)

    @interruptible
    def _probabilities(self, texts: Iterable[str], cuts: Cuts | None = None) -> np.ndarray:
        parts = list(map(self._task.probabilities, self._logits(texts, cuts)))
        if len(parts) == 1:
            return parts[0]
        return np.concatenate([np.zeros((0, len(self.classes)), np.float32), *parts])

    @interruptible
    def predict(
        self, texts: Iterable[str], *, top: int | None = None, threshold: float | None = None
    ) -> list[Any]:
        """Returns a list with each text's likeliest label, in the type that `fit` was given.

        `texts` has strings, in a list, an array or a data frame's column. With `multi_label`, `top`
        or `threshold`, each text gets a list of labels instead, likeliest first.

        `top` keeps that many labels, and `threshold` keeps those with at least that probability. If
        both are given, both limits apply. With neither, a `multi_label` classifier uses the
        threshold that did best on held-out rows.
        """
        names, task = self.classes, self._task
        if top is None and threshold is None and type(task) is OneLabel:
            return [names[i] for logits in self._logits(texts) for i in logits.argmax(1).tolist()]
        check_limits(top, threshold)
        chosen = (task.choose(task.probabilities(z), top, threshold) for z in self._logits(texts))
        return [[names[i] for i in row] for rows in chosen for row in rows]

    def _logits(self, texts: Iterable[str], cuts: Cuts | None = None) -> Iterator[np.ndarray]:
        """Yields the logits of the texts in chunks, to bound the memory in use.

        A job of several calls passes its own `cuts`, to get one notice for them all.
        """
        texts, run = as_texts(texts), self._prepared(self._new_runner, self._tokenizer)
        with nullcontext(cuts) if cuts else Cuts() as cuts:
            for start in range(0, len(texts), _TEXTS_AT_ONCE):
                logits = run(some := texts[start : start + _TEXTS_AT_ONCE], cuts)
                cuts.count(some)
                yield logits

    def _new_runner(self, model: Checkpoint) -> Logits:
        return logits_of(model, self._tokenizer, len(self.classes), self.precision)

    def encode(self, texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns int32 ids and a boolean mask for `n` texts, both `(n, length)`.

        The texts are padded to the longest. The two arrays are the inputs of `model.apply(params,
        ids, mask=mask, state=state)`.
        """
        with Cuts() as cuts:
            ids = self._tokenizer(texts := as_texts(texts), cuts)
            cuts.count(texts)
        return ids.padded()

    def save(self, folder: PathLike) -> None:
        """Saves the classifier as a run folder, whole or not at all.

        `folder` must be new or empty.
        """
        with _runs.saving(Path(folder)) as draft:
            _saving.write(draft, self)

    @constructor
    def load(
        cls,
        folder: PathLike,
        *,
        int8: bool = False,
        revision: str | None = None,
        precision: str = "float32",
    ) -> Self:
        """Loads a classifier saved by this or an earlier release, or one from Hugging Face.

        - `folder` is a run folder, the folder of a `transformers` model for sequence
          classification, or `"hf:OWNER/NAME"` for such a model on the hub.
        - `int8` rounds the weights as `jn.quantize` does, which is about twice as fast on a CPU. A
          `"bag"` model refuses it.
        - `revision` is a branch, tag or commit on the hub.
        - `precision` is that of the matrix products, as for `Predictor`.
        """
        check_precision(precision)
        check_not_forked()
        found: Any = vars(_saving.read_any(folder, revision, int8)) | {"precision": precision}
        return cls(**found)
