"""A trained text classifier."""

import functools
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets import kernels
from jaxnets._devices import check_precision, choose_devices
from jaxnets._errors import InputError
from jaxnets._files import PathLike, new_folder
from jaxnets.layers._base import Layer, Params, State
from jaxnets.text import _bag, _fitting, _runs, _saving
from jaxnets.text._labels import number
from jaxnets.text._options import Options
from jaxnets.text._packing import Corpus
from jaxnets.training.distributed import is_writer

_TEXTS_AT_ONCE = 16_384  # bounds the memory that prediction needs


def _as_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes):
        raise TypeError(f"{name}: expected several, got one string; put it in a list")
    if len(shape := getattr(values, "shape", (0,))) != 1:  # a data frame would give its headings
        raise TypeError(f"{name}: expected one column, got the shape {shape}")
    for method in "tolist", "to_pylist":  # NumPy's, pandas' or Arrow's scalars to Python's
        if hasattr(values, method):
            return getattr(values, method)()
    return list(values)


def _as_texts(texts: Iterable[str]) -> list[str]:
    texts = _as_list("texts", texts)
    for i, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(
                f"texts: expected strings, got {text!r:.40} at position {i}; "
                'leave such rows out, or give "" for a missing text'
            )
    return texts


@functools.partial(jax.jit, static_argnums=(0, 1))
def _probabilities(
    model: Layer, precision: str, params: Params, state: State, x: Any, mask: Any
) -> jax.Array:
    with jax.default_matmul_precision(precision):
        return kernels.softmax(model.apply(params, x, mask=mask, state=state).astype(jnp.float32))


def _describe_data(texts: list[str], labels: np.ndarray) -> dict[str, Any]:
    digest = hashlib.sha256(labels.astype("<i4").tobytes())
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        digest.update("\0".join(texts[start : start + _TEXTS_AT_ONCE]).encode(errors="replace"))
    return {"examples": len(texts), "fingerprint": digest.hexdigest()[:16]}


class Classifier(_saving.Trained):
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
        texts, (numbered, names) = _as_texts(texts), number(_as_list("labels", labels), classes)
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
            train = _bag.train if model == "bag" else _fitting.train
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
        texts = _as_texts(texts)
        found = np.empty((len(texts), len(self.classes)), np.float32)
        on_cpu = choose_devices(None, local=True)[0].platform == "cpu"
        fixed = self.model, self.precision, self.params, self.state
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            ids = self._tokenizer(texts[start : start + _TEXTS_AT_ONCE])
            batches = (
                ids.batches(len(self.classes), on_cpu)
                if isinstance(ids, Corpus)
                else ids.batches(on_cpu)
            )
            pending = [(rows, _probabilities(*fixed, x, mask)) for rows, x, mask in batches]
            for rows, result in pending:
                found[start + rows] = np.asarray(result)[: len(rows)]
        return found

    def predict(self, texts: Iterable[str]) -> list[str]:
        """For `n` texts, a list of `n` names: that of each one's likeliest class."""
        return self._likeliest(texts)[0]

    def _likeliest(self, texts: Iterable[str]) -> tuple[list[str], list[float]]:
        """The names and their probabilities, without ever holding those of all the classes."""
        texts, best, sureness = _as_texts(texts), list[int](), list[float]()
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
        return self._tokenizer(_as_texts(texts)).padded()

    def save(self, folder: PathLike) -> None:
        """Writes a run folder, whole or not at all. `folder` must be new or empty."""
        with new_folder(Path(folder)) as draft:
            _saving.write(draft, self)

    @classmethod
    def load(cls, folder: PathLike, *, precision: str = "float32") -> Self:
        """The classifier in a run folder, saved by this release or an earlier one.

        Args:
            folder: The run folder.
            precision: Of float32 matrix products when predicting on a GPU: `"float32"`, or the
                faster and coarser `"tensorfloat32"` or `"bfloat16"`.
        """
        check_precision(precision)
        return cls(**{**vars(_saving.read(Path(folder))), "precision": precision})
