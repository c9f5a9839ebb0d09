"""A trained text classifier, and the run folder that holds one."""

import dataclasses
import functools
import json
import numbers
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxnets import checkpoint, kernels
from jaxnets._errors import InputError
from jaxnets._files import PathLike, new_folder, write_atomically
from jaxnets.layers.base import Layer, Params, State
from jaxnets.text import bag
from jaxnets.text.ngrams import HashedNgrams
from jaxnets.training.curve import loss_curve
from jaxnets.training.loop import check_counts
from jaxnets.training.progress import Record

MODELS = {"bag": bag.train}
FORMAT_VERSION = 1
_TEXTS_AT_ONCE = 16_384  # bounds the memory that prediction needs


def _as_list(name: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str | bytes):
        raise TypeError(f"{name}: expected several, got one string; put it in a list")
    return list(values)


def _as_texts(texts: Iterable[str]) -> list[str]:
    texts = _as_list("texts", texts)
    for i, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"texts: expected strings, got {text!r:.40} at position {i}")
    return texts


def _number_labels(labels: Iterable[Any], classes: Any) -> tuple[np.ndarray, tuple[str, ...]]:
    labels = _as_list("labels", labels.tolist() if hasattr(labels, "tolist") else labels)
    distinct = list(dict.fromkeys(labels))
    if missing := [label for label in distinct if label is None or label != label]:
        raise InputError(f"labels: expected one for every text, got {missing[0]}")
    if classes is None:
        classes = sorted(
            distinct, key=None if all(isinstance(c, numbers.Real) for c in distinct) else str
        )
    names = tuple(dict.fromkeys(map(str, classes)))
    if unknown := [label for label in distinct if str(label) not in names]:
        raise InputError(f"labels: expected one of {', '.join(names)}, got {unknown[0]!r}")
    if len(names) < 2:
        raise InputError(f"labels: expected at least two classes, got {list(names)}")
    number = {label: names.index(str(label)) for label in distinct}
    return np.array([number[label] for label in labels], np.int32), names


@functools.partial(jax.jit, static_argnums=0)
def _probabilities(model: Layer, params: Params, state: State, x: Any, mask: Any) -> jax.Array:
    return kernels.softmax(model.apply(params, x, mask=mask, state=state))


@dataclasses.dataclass(frozen=True, eq=False)
class Classifier:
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
        history: The training loss, as `jn.fit` records it.
    """

    model: Layer
    params: Params = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)
    classes: tuple[str, ...]
    _tokenizer: HashedNgrams = dataclasses.field(repr=False)
    history: list[Record] = dataclasses.field(repr=False)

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
        progress: bool = True,
    ) -> "Classifier":
        """Trains on every text. On CPU the same seed gives the same model in every process.

        Args:
            texts: Strings.
            labels: One for each text; `str(label)` is the name of its class.
            model: `"bag"`.
            classes: The classes in the order wanted; sorted by default.
            seed: From 0 to 2**32 - 1.
            epochs: Passes over the texts; None for the model's default.
            batch_size: Texts in a step; None for the model's default.
            max_steps: Stop after this many steps.
            progress: Show progress on standard error.
        """
        if model not in MODELS:
            raise InputError(f"model: expected one of {', '.join(MODELS)}, got {model!r}")
        if not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**32:
            raise InputError(f"seed: expected an integer from 0 to {2**32 - 1}, got {seed!r}")
        counts = {"epochs": epochs, "batch_size": batch_size, "max_steps": max_steps}
        check_counts(**counts)
        texts, (numbered, names) = _as_texts(texts), _number_labels(labels, classes)
        if len(numbered) != len(texts) or not texts:
            raise InputError(
                f"expected a label for each text, got {len(numbered)} for {len(texts)} texts"
            )
        layer, tokenizer, result = MODELS[model](
            texts, numbered, len(names), seed=seed, progress=progress, **counts
        )
        return cls(layer, result.params, result.state, names, tokenizer, result.history)

    def probabilities(self, texts: Iterable[str]) -> np.ndarray:
        """float32 `(texts, classes)`, in the order of `classes`."""
        texts = _as_texts(texts)
        parts = [np.zeros((0, len(self.classes)), np.float32)]
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            batches = self._tokenizer(texts[start : start + _TEXTS_AT_ONCE]).in_order()
            pending = [
                (count, _probabilities(self.model, self.params, self.state, x, mask))
                for count, x, mask in batches
            ]
            parts += [np.asarray(result)[:count] for count, result in pending]
        return np.concatenate(parts)

    def predict(self, texts: Iterable[str]) -> list[str]:
        """The name of each text's likeliest class."""
        return [self.classes[i] for i in self.probabilities(texts).argmax(-1).tolist()]

    def encode(self, texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        """Ids and mask, `(texts, length)`, for `model.apply(params, ids, mask=, state=)`."""
        return self._tokenizer(_as_texts(texts)).padded()

    def save(self, folder: PathLike, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Writes a run folder, whole or not at all. `folder` must be new or empty."""
        description = {
            "format": FORMAT_VERSION,
            "classes": self.classes,
            "tokenizer": self._tokenizer.to_json(),
            "history": self.history,
        }
        files = {"classifier.json": json.dumps(description), "loss.svg": loss_curve(self.history)}
        if metrics is not None:
            files["metrics.json"] = json.dumps(dict(metrics), indent=2)
        spec = {"input": {"shape": ["batch", "length"], "dtype": "int32", "mask": True}}
        with new_folder(Path(folder)) as draft:
            checkpoint.save(
                draft / "model.safetensors", self.model, self.params, self.state, metadata=spec
            )
            for name, text in files.items():
                write_atomically(draft / name, f"{text}\n".encode())

    @classmethod
    def load(cls, folder: PathLike) -> "Classifier":
        """Opens a run folder saved by this release or an earlier one."""
        path = Path(folder, "classifier.json")
        if not path.is_file():
            fault = f"has no {path.name}" if path.parent.is_dir() else "is not a folder"
            raise InputError(f"{folder} {fault}; give the run folder that training wrote")
        try:
            saved = json.loads(path.read_bytes())
            if saved["format"] > FORMAT_VERSION:
                raise InputError(f"it has the newer format {saved['format']}; upgrade jaxnets")
            tokenizer = HashedNgrams.from_json(saved["tokenizer"])
            classes, history = tuple(map(str, saved["classes"])), saved["history"]
        except InputError as error:
            raise InputError(f"cannot load {path}: {error}") from None
        except checkpoint.DAMAGE as error:
            raise InputError(
                f"cannot load {path}: it is damaged ({error!r}); copy it again"
            ) from None
        model, params, state = checkpoint.load(path.with_name("model.safetensors"))
        classifier = cls(model, params, state, classes, tokenizer, history)
        if not classifier._fits_together():
            raise InputError(f"{path} does not match the model beside it; copy the whole run again")
        return classifier

    def _fits_together(self) -> bool:
        first, *_ = getattr(self.model, "layers", [None])
        sizes = getattr(first, "vocabulary", None), getattr(first, "features", None)
        return sizes == (self._tokenizer.buckets, len(self.classes))
