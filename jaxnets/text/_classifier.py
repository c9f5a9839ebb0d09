"""A trained text classifier."""

import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets import kernels
from jaxnets._errors import InputError, notice
from jaxnets._files import PathLike, new_folder
from jaxnets.layers._base import Layer, Params, State
from jaxnets.text import _bag as bag
from jaxnets.text import _fitting as fitting
from jaxnets.text import _runs as runs
from jaxnets.text._labels import number
from jaxnets.text._options import Options
from jaxnets.training._settings import differences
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


@functools.partial(jax.jit, static_argnums=0)
def _probabilities(model: Layer, params: Params, state: State, x: Any, mask: Any) -> jax.Array:
    return kernels.softmax(model.apply(params, x, mask=mask, state=state).astype(jnp.float32))


def _describe_data(texts: list[str], labels: np.ndarray) -> dict[str, Any]:
    digest = hashlib.sha256(labels.astype("<i4").tobytes())
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        digest.update("\0".join(texts[start : start + _TEXTS_AT_ONCE]).encode(errors="replace"))
    return {"examples": len(texts), "fingerprint": digest.hexdigest()[:16]}


class Classifier(runs.Trained):
    """Names the class of a text. Get one from `fit` or `load`.

    >>> texts = ["a late goal won the match", "shares fell as profit dropped"]
    >>> classifier = Classifier.fit(texts, ["sport", "business"], progress=False)
    >>> classifier.predict(["What a goal!"])
    ['sport']

    Attributes:
        model: Gives logits, `(..., classes)`, from what `encode` returns.
        params: Its parameters.
        state: Its state.
        classes: The class names, in the order of the logits.
        history: The loss and the accuracy in training, as `jn.fit` records it.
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
    ) -> Self:
        """Trains a model. On CPU the same seed gives the same model in every process.

        Args:
            texts: Strings, in a list, an array or a data frame's column.
            labels: One for each text; `str(label)` is the name of its class, but 1.0 is `"1"`.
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
        """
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
        given = options.chosen() | {"classes": list(names), "data": _describe_data(texts, numbered)}
        if path and is_writer():
            runs.check_for_training(path, resume)
        if path and resume and (path / runs.DESCRIPTION).exists():
            classifier = cls._finished(path, given)
        else:
            train = bag.train if model == "bag" else fitting.train
            layer, tokenizer, result, held_out = train(texts, numbered, len(names), options, given)
            made_by = {"given": given, "validation_examples": held_out}
            classifier = cls(
                layer, result.params, result.state, names, tokenizer, result.history, made_by
            )
            if path and is_writer():
                runs.write(path, classifier)
        if path and is_writer():
            runs.tidy(path)
        return classifier

    @classmethod
    def _finished(cls, folder: Path, given: dict[str, Any]) -> Self:
        classifier = cls.load(folder)
        if changes := "; ".join(differences(classifier._training.get("given", {}), given)):
            raise InputError(f"cannot resume {folder}: {changes}; choose another folder")
        notice(f"The run in {folder} has already finished.")
        return classifier

    def probabilities(self, texts: Iterable[str]) -> np.ndarray:
        """float32 `(texts, classes)`, in the order of `classes`."""
        texts = _as_texts(texts)
        found = np.empty((len(texts), len(self.classes)), np.float32)
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            batches = self._tokenizer(texts[start : start + _TEXTS_AT_ONCE]).batches(
                len(self.classes)
            )
            pending = [
                (rows, _probabilities(self.model, self.params, self.state, x, mask))
                for rows, x, mask in batches
            ]
            for rows, result in pending:
                found[start + rows] = np.asarray(result)[: len(rows)]
        return found

    def predict(self, texts: Iterable[str]) -> list[str]:
        """The name of each text's likeliest class."""
        texts, best = _as_texts(texts), list[int]()
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            best += self.probabilities(texts[start : start + _TEXTS_AT_ONCE]).argmax(-1).tolist()
        return [self.classes[i] for i in best]

    def encode(self, texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        """Ids and mask, `(texts, length)`, for `model.apply(params, ids, mask=, state=)`."""
        return self._tokenizer(_as_texts(texts)).padded()

    def save(self, folder: PathLike, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Writes a run folder, whole or not at all. `folder` must be new or empty."""
        with new_folder(Path(folder)) as draft:
            runs.write(draft, self)
            if metrics is not None:
                runs.write_metrics(draft, metrics)

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """Opens a run folder saved by this release or an earlier one."""
        return cls(**vars(runs.read(Path(folder))))
