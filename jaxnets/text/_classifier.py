"""A trained text classifier."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxnets import _runs, kernels
from jaxnets._devices import check_not_forked, check_precision
from jaxnets._errors import InputError
from jaxnets._files import PathLike, new_folder
from jaxnets._surgery import quantize
from jaxnets.text import _saving
from jaxnets.text._labels import number
from jaxnets.text._recipes import bag, networks
from jaxnets.text._recipes.options import Options
from jaxnets.text._running import Runnable, as_list, as_texts
from jaxnets.text._tokenizers.subwords import Subwords
from jaxnets.training.distributed import is_writer

_TEXTS_AT_ONCE = 16_384  # bounds the memory that prediction needs


def _describe_data(texts: list[str], labels: np.ndarray) -> dict[str, Any]:
    digest = hashlib.sha256(labels.astype("<i4").tobytes())
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        digest.update("\0".join(texts[start : start + _TEXTS_AT_ONCE]).encode(errors="replace"))
    return {"examples": len(texts), "fingerprint": digest.hexdigest()[:16]}


class Classifier(_saving.Trained, Runnable):
    """Names the class of a text. Get one from `fit` or `load`.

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
    ) -> Self:
        """Trains a model. On CPU the same seed gives the same model in every process.

        Args:
            texts: `n` strings, in a list, an array or a data frame's column.
            labels: Likewise `n`; `str(label)` is the name of a class, but 1.0 is `"1"`.
            model: `"bag"`, `"transformer"`, `"lstm"` or `"bert"`. All but `"bag"` hold out a few of
                the texts, to keep the best epoch.
            classes: The classes in the order wanted; sorted by default.
            seed: From 0 to 2**32 - 1.
            epochs: Passes over the texts; None for the model's default.
            batch_size: Texts in a step; None for the model's default.
            max_steps: Stop after this many steps.
            learning_rate: The peak; None for the model's default.
            preset: `"burn"`, a larger `"transformer"`.
            pretrained: For `"bert"`, a checkpoint's name on the Hugging Face hub, or its folder.
            dtype: To compute in: `"float32"` or `"bfloat16"`. Parameters stay float32.
            folder: A new or empty run folder, for checkpoints and then for the classifier.
            resume: Go on with the run in `folder`, which must have had the same texts and options.
            progress: Show progress on standard error.
            precision: As for `load`. Training follows `jax.default_matmul_precision`.
        """
        check_precision(precision)
        path = None if folder is None else Path(folder)
        options = Options(
            model, preset, None if pretrained is None else str(pretrained), dtype, seed, epochs,
            batch_size, max_steps, learning_rate, path, resume, progress,
        )  # fmt: skip
        texts, (numbered, names) = as_texts(texts), number(as_list("labels", labels), classes)
        if len(numbered) != len(texts) or not texts:
            raise InputError(
                f"expected a label for each text, got {len(numbered)} for {len(texts)} texts"
            )
        given = options.chosen() | {"classes": list(names)}
        if path:  # no other run can be resumed, so no other needs its data hashed
            given["data"] = _describe_data(texts, numbered)
            if is_writer():
                _runs.check_for_training(path, resume)
            _runs.check_for_texts(path)
        if path and resume and (path / _runs.DESCRIPTION).exists():
            classifier = cls.load(path, precision=precision)
            _runs.keep_finished(path, classifier._training.get("given", {}), given)
        else:
            train = bag.train if model == "bag" else networks.train
            layer, tokenizer, result, held_out = train(texts, numbered, len(names), options, given)
            made_by = {"given": given, "validation_examples": held_out}
            classifier = cls(
                layer,
                result.params,
                result.state,
                names,
                tokenizer,
                result.history,
                made_by,
                precision,
            )
            if path and is_writer():
                _saving.write(path, classifier)
        if path and is_writer():
            _runs.tidy(path)
        return classifier

    def probabilities(self, texts: Iterable[str]) -> np.ndarray:
        """For `n` texts, float32 `(n, classes)`, with the columns in the order of `classes`."""
        texts = as_texts(texts)
        found = np.empty((len(texts), len(self.classes)), np.float32)
        run = self._runner(len(self.classes), kernels.softmax)
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            ids = self._tokenizer(texts[start : start + _TEXTS_AT_ONCE])
            for rows, probabilities in run(ids, start > 0):
                found[start + rows] = probabilities
        return found

    def predict(self, texts: Iterable[str]) -> list[str]:
        """For `n` texts, a list of `n` names: that of each one's likeliest class."""
        return self._likeliest(texts)[0]

    def _likeliest(self, texts: Iterable[str]) -> tuple[list[str], list[float]]:
        """The names and their probabilities, without ever holding those of all the classes."""
        texts, best, sureness = as_texts(texts), list[int](), list[float]()
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            found = self.probabilities(texts[start : start + _TEXTS_AT_ONCE])
            columns = found.argmax(-1)
            best += columns.tolist()
            sureness += found[np.arange(len(found)), columns].tolist()
        return [self.classes[i] for i in best], sureness

    def encode(self, texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        """For `n` texts, int32 ids and a boolean mask, both `(n, length)`, padded to the longest.

        They are what `model.apply(params, ids, mask=mask, state=state)` takes.
        """
        return self._tokenizer(as_texts(texts)).padded()

    def save(self, folder: PathLike) -> None:
        """Writes a run folder, whole or not at all. `folder` must be new or empty."""
        with new_folder(Path(folder)) as draft:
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
            if not isinstance(found._tokenizer, Subwords):
                raise InputError(
                    "a bag model has no matrix products for int8 to speed up; leave it out"
                )
            small = quantize(found.model, found.params, found.state)
            changes |= {"model": small.model, "params": small.params, "state": small.state}
        return cls(**vars(found) | changes)
