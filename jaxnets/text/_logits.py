"""Computes a classifier's logits from texts, in the quickest way that its model allows."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

import jax
import numpy as np

from jaxnets._devices import choose_devices, runs_native_kernels
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Bias, Dense
from jaxnets.layers._embedding import EmbeddingBag
from jaxnets.layers._int8 import Int8EmbeddingBag
from jaxnets.text._cautious_bag import LEAST_FAMILIARITY, CautiousBag
from jaxnets.text._hybrid import EncoderWithBag, familiarity
from jaxnets.text._running import Runner
from jaxnets.text._tokenizers import ngrams
from jaxnets.text._tokenizers.cuts import Cuts
from jaxnets.text._tokenizers.features import Features
from jaxnets.text._tokenizers.joined import Joined
from jaxnets_kernels import Stored, native_text

_FEW_TEXTS = 16  # for so few, dividing the work among threads would take much of the time
_REMEMBERED: ContextVar[dict[str, np.ndarray] | None] = ContextVar("embeddings", default=None)


class Logits(Protocol):
    """A function from texts to a row of outputs for each. `cuts` gets those that are too long."""

    def __call__(self, texts: list[str], cuts: Cuts | None = None) -> np.ndarray: ...


def logits_of(model: Checkpoint, tokenizer: Any, classes: int, precision: str) -> Logits:
    """Returns a function from texts to logits, `(texts, classes)`."""
    if isinstance(tokenizer, Joined) and type(model.model) is EncoderWithBag:
        return _hybrid_logits(model, tokenizer, classes, precision)
    is_native = runs_native_kernels(choose_devices(None, local=True))
    if is_native and isinstance(tokenizer, Features) and _is_usual_bag(model, tokenizer, classes):
        return _DirectBag(model, tokenizer.featurizer)
    return outputs_of(model, tokenizer, classes, precision)


def outputs_of(
    model: Checkpoint,
    tokenizer: Any,
    width: int,
    precision: str,
    count: Callable[[int], None] = lambda texts: None,
) -> Logits:
    """Returns a function from texts to any model's outputs, which runs a compiled program.

    `count` is called with the number of texts in each finished batch.
    """
    run = Runner(model, precision, width)

    def outputs(texts: list[str], cuts: Cuts | None = None) -> np.ndarray:
        found = np.empty((len(texts), width), np.float32)
        for rows, some in run(tokenizer(texts, cuts)):
            found[rows] = some
            count(len(rows))
        return found

    return outputs


@contextlib.contextmanager
def remembering_embeddings() -> Iterator[None]:
    """Caches embeddings by text within the block, which must use only one frozen encoder."""
    token = _REMEMBERED.set({})
    try:
        yield
    finally:
        _REMEMBERED.reset(token)


def embeddings(encode: Callable[[list[str]], np.ndarray], texts: list[str]) -> np.ndarray:
    """Returns `encode(texts)`, encoding each distinct text only once."""
    known = _REMEMBERED.get()
    known = {} if known is None else known
    new = [text for text in dict.fromkeys(texts) if text not in known]
    known.update(zip(new, encode(new), strict=True))
    return np.array([known[text] for text in texts])


def _hybrid_logits(whole: Checkpoint, tokenizer: Joined, classes: int, precision: str) -> Logits:
    """Returns the logits function of an `EncoderWithBag`, whose two halves are run separately."""
    model: Any = whole.model
    encoder, bag = (
        Checkpoint(getattr(model, name), whole.params[name], whole.state.get(name, {}))
        for name in ("encoder", "bag")
    )
    encode = outputs_of(encoder, tokenizer.subwords, model.head.inputs, precision)
    from_ngrams = logits_of(bag, tokenizer.features, classes, precision)
    dense: dict[str, Any] = {}
    for name in model._children.keys() & {"head", "centroids"}:
        layer = getattr(model, name)
        assert type(layer) is Dense
        dense[name] = list(map(np.asarray, layer._unpack(whole.params[name])))

    def apply(name: str, vectors: np.ndarray) -> np.ndarray:
        # Unlike `@`, `einsum` sums in the same order for any number of texts, and wakes no BLAS
        # threads.
        weight, bias = dense[name]
        return np.einsum("tw,wc->tc", vectors, weight) + bias

    def logits(texts: list[str], cuts: Cuts | None = None) -> np.ndarray:
        vectors = embeddings(functools.partial(encode, cuts=cuts), texts)
        found = apply("head", vectors) + from_ngrams(texts)
        return found * familiarity(apply("centroids", vectors)) if "centroids" in dense else found

    return logits


def _is_usual_bag(bag: Checkpoint, tokenizer: Features, classes: int) -> bool:
    """Returns whether `bag` has exactly the layers and shapes that `_DirectBag` assumes.

    A user may have replaced any part, and the C++ code does not check shapes.
    """
    rows, first = tokenizer.vocabulary, getattr(bag.model, "layers", [None])[0]
    whole: Any = bag.model
    is_usual = type(whole) in (Sequential, CautiousBag)
    if not is_usual or type(first) not in (EmbeddingBag, Int8EmbeddingBag):
        return False
    table: Any = {"table": (rows, classes)}
    if isinstance(first, Int8EmbeddingBag):
        table = {"int8_table": (rows, classes), "scale": (rows,)}
    wanted = {"0": table, "1": {"bias": (classes,)}}, {"0": {"idf": (rows,)}}
    is_as_trained = first.pooling == "idf" and whole.layers[1:] == (Bias(classes),)
    return is_as_trained and jax.tree.map(np.shape, (bag.params, bag.state)) == wanted


def _in_numpy(array: Any) -> np.ndarray:
    """Converts to float32, with no copy of a stored array that is held that way."""
    return np.ascontiguousarray(array.read() if isinstance(array, Stored) else array, np.float32)


class _DirectBag:
    """Computes a bag model's logits in one C++ call, in less time than JAX takes to dispatch."""

    def __init__(self, bag: Checkpoint, featurizer: ngrams.Featurizer) -> None:
        own = {name: _in_numpy(array) for name, array in bag.params["0"].items()}
        table = own["table"] if "table" in own else own["int8_table"] * own["scale"][:, None]
        arrays = table, bag.state["0"]["idf"], bag.params["1"]["bias"]
        self._featurizer, self._classes, model = featurizer, table.shape[1], bag.model
        doubt = (model.unknown_weight, LEAST_FAMILIARITY) if type(model) is CautiousBag else (0, 1)
        self._fill = native_text.Bag(featurizer.in_cpp, list(map(_in_numpy, arrays)), *doubt).fill

    def __call__(self, texts: list[str], cuts: Cuts | None = None) -> np.ndarray:
        ngrams.find_cuts(texts, cuts)
        logits = np.empty((len(texts), self._classes), np.float32)

        def job(folded: ngrams.Folded, first: int) -> ngrams.Job:
            return functools.partial(self._fill, *folded, logits, first), lambda _: None

        if len(texts) > _FEW_TEXTS:
            list(self._featurizer.map(texts, job))
        elif texts:
            self._fill(*self._featurizer.fold(texts), logits, 0)
        return logits
