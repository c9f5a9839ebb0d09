"""A trained text classifier."""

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
from jaxnets._errors import InputError
from jaxnets._io import PathLike
from jaxnets._surgery import quantize
from jaxnets.checkpoint import Checkpoint
from jaxnets.text import _saving
from jaxnets.text._examples import TrainingSet
from jaxnets.text._logits import Logits, logits_of
from jaxnets.text._recipes.options import Fitted, Options
from jaxnets.text._running import Runnable, as_texts
from jaxnets.text._tasks import OneLabel
from jaxnets.text._tokenizers.joined import Joined
from jaxnets.text._tokenizers.subwords import Subwords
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


class Classifier(_saving.Trained, Runnable):
    """Names the class of a text, or its several labels. Get one from `fit` or `load`.

    >>> texts = ["a late goal won the match", "shares fell as profit dropped"]
    >>> classifier = Classifier.fit(texts, ["sport", "business"], progress=False)
    >>> classifier.predict(["What a goal!"])
    ['sport']

    Attributes:
        model: Gives logits, `(..., classes)`, from what `encode` returns.
        params: Its parameters, a nested dict of arrays.
        state: Its fixed arrays, likewise.
        classes: A tuple of the class names, in the order of the logits.
        history: The records of training, a list of dicts as from `jn.fit`.
        precision: Of the float32 matrix products in its predictions, as for `Predictor`.
    """

    @classmethod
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
        """Trains a model. On CPU the same seed gives the same model in every process.

        Args:
            texts: `n` strings, in a list, an array or a data frame's column.
            labels: Likewise `n`; `str(label)` is the name of a class, but 1.0 is `"1"`. Lists or
                sets mean several labels to a text, and so does an `(n, classes)` table of 0 and 1.
            model: `"bag"`, `"embed"`, or a network: `"transformer"`, `"lstm"` or `"bert"`.
            classes: The classes in the order wanted; sorted by default.
            seed: From 0 to 2**32 - 1.
            epochs: Passes over the texts; None for the model's default.
            batch_size: Texts in a step; None for the model's default.
            max_steps: Stop after this many steps.
            learning_rate: The peak; None for the model's default.
            preset: `"burn"`, a larger `"transformer"`.
            pretrained: For `"embed"` and `"bert"`: a name on the Hugging Face hub, or a folder.
            dtype: To compute in: `"float32"` or `"bfloat16"`. Parameters stay float32.
            folder: A new or empty run folder, for checkpoints and then for the classifier.
            resume: Go on with the run in `folder`, which must have had the same texts and options.
            progress: Show progress on standard error.
            precision: As for `load`. Training follows `jax.default_matmul_precision`.
            multi_label: Whether a text has several labels; None to go by the labels' type.
            class_weights: `"balanced"`, for all classes to count alike, or `{label: weight}`.
            weights: How much each text counts: `n` numbers from 0 up.
            max_size: For `"bag"`, the most bytes that `save` may write.
        """
        check_precision(precision)
        path = None if folder is None else Path(folder)
        options = Options(
            model, preset, None if pretrained is None else str(pretrained), dtype, seed, epochs,
            batch_size, max_steps, learning_rate, path, resume, progress, max_size,
            first_defaults=bool(path and resume) and _saving.has_first_defaults(Path(path or "")),
        )  # fmt: skip
        data = TrainingSet.of(texts, labels, classes, multi_label, weights, class_weights)
        given = options.chosen() | {"classes": list(data.classes)}
        if path is None:
            return cls._train(data, options, given, precision)
        given["data"] = data.describe()  # no other run can be resumed, so no other is hashed
        with _runs.claim(path, resume, _runs.Holder.CLASSIFIER) if is_writer() else nullcontext():
            _runs.check_for_texts(path)
            if resume and (path / _runs.DESCRIPTION).exists():
                classifier = cls.load(path, precision=precision)
                _runs.keep_finished(path, differences(classifier._training.get("given", {}), given))
            else:
                classifier = cls._train(data, options, given, precision)
                if is_writer():
                    _saving.write(path, classifier)
            if is_writer():
                _runs.tidy(path)
        return classifier

    @classmethod
    def _train(cls, data: TrainingSet, options: Options, given: Any, precision: str) -> Self:
        recipe = options.model if options.model in ("bag", "embed") else "networks"
        train = pkgutil.resolve_name(f"jaxnets.text._recipes.{recipe}:train")  # imported only now
        new: Fitted = train(data, options, given)
        params, state = jax.device_put((new.model.params, new.model.state))
        made_by = {"given": given, "validation_examples": new.held_out}
        return cls(
            new.model.model, params, state, data.classes, new.tokenizer, new.history, made_by,
            precision, new.task,
        )  # fmt: skip

    @property
    def multi_label(self) -> bool:
        """Whether it gives a text any number of labels, and not just one."""
        return not isinstance(self._task, OneLabel)

    def probabilities(self, texts: Iterable[str]) -> np.ndarray:
        """For `n` texts, float32 `(n, classes)`, with the columns in the order of `classes`.

        A row sums to 1, unless `multi_label`, when each label has a probability of its own.
        """
        parts = list(map(self._task.probabilities, self._logits(texts)))
        if len(parts) == 1:
            return parts[0]
        return np.concatenate([np.zeros((0, len(self.classes)), np.float32), *parts])

    def predict(
        self, texts: Iterable[str], *, top: int | None = None, threshold: float | None = None
    ) -> list[Any]:
        """For `n` texts, a list of `n` names: that of each one's likeliest class.

        With `multi_label`, `top` or `threshold`, each text gets a list of names, likeliest first.

        Args:
            texts: Strings, in a list, an array or a data frame's column.
            top: Give this many, or fewer if there is a `threshold` too.
            threshold: Give those with at least this probability. With neither, a `multi_label`
                classifier goes by the threshold that did best on held-out rows.
        """
        names, task = self.classes, self._task
        if top is None and threshold is None and type(task) is OneLabel:
            return [names[i] for logits in self._logits(texts) for i in logits.argmax(1).tolist()]
        check_limits(top, threshold)
        chosen = (task.choose(task.probabilities(z), top, threshold) for z in self._logits(texts))
        return [[names[i] for i in row] for rows in chosen for row in rows]

    def _logits(self, texts: Iterable[str]) -> Iterator[np.ndarray]:
        """Of some texts at a time."""
        texts, run = as_texts(texts), self._kept(self._new_runner)
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            yield run(texts[start : start + _TEXTS_AT_ONCE])

    def _new_runner(self) -> Logits:
        model = Checkpoint(self.model, self.params, self.state)
        return logits_of(model, self._tokenizer, len(self.classes), self.precision)

    def encode(self, texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        """For `n` texts, int32 ids and a boolean mask, both `(n, length)`, padded to the longest.

        They are what `model.apply(params, ids, mask=mask, state=state)` takes.
        """
        return self._tokenizer(as_texts(texts)).padded()

    def save(self, folder: PathLike) -> None:
        """Writes a run folder, whole or not at all. `folder` must be new or empty."""
        with _runs.saving(Path(folder)) as draft:
            _saving.write(draft, self)

    @classmethod
    def load(
        cls,
        folder: PathLike,
        *,
        int8: bool = False,
        revision: str | None = None,
        precision: str = "float32",
    ) -> Self:
        """The classifier in a run folder of this release or an earlier one, or from Hugging Face.

        Args:
            folder: A run folder; the folder of a `transformers` model for sequence classification;
                or `"hf:OWNER/NAME"` for such a model on the hub.
            int8: Round the weights as `jn.quantize` does: about twice as fast on a CPU.
            revision: A branch, tag or commit on the hub.
            precision: Of float32 matrix products when predicting on a GPU: `"float32"`, or the
                faster and coarser `"tensorfloat32"` or `"bfloat16"`.
        """
        check_precision(precision)
        check_not_forked()
        found = _saving.read_any(folder, revision)
        changes: dict[str, Any] = {"precision": precision}
        if int8:
            if not isinstance(found._tokenizer, Subwords | Joined):
                raise InputError(
                    "a bag model has no matrix products for int8 to speed up; leave it out"
                )
            layers = "encoder/*" if isinstance(found._tokenizer, Joined) else "*"
            small = quantize(found.model, found.params, found.state, at=layers)
            changes |= {"model": small.model, "params": small.params, "state": small.state}
        return cls(**vars(found) | changes)
