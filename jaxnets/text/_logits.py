"""Computes a classifier's logits from texts, in the quickest way that its model allows."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxnets._devices import choose_devices, runs_native_kernels
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Bias, Dense
from jaxnets.layers._embedding import EmbeddingBag
from jaxnets.layers._int8 import Int8EmbeddingBag
from jaxnets.text._cautious_bag import LEAST_FAMILIARITY, CautiousBag
from jaxnets.text._hybrid import EncoderWithBag, familiarity, l2_normalize, pair_features
from jaxnets.text._running import Runner
from jaxnets.text._texts import each_half
from jaxnets.text._tokenizers import ngrams
from jaxnets.text._tokenizers.cuts import Cuts
from jaxnets.text._tokenizers.features import Features
from jaxnets.text._tokenizers.joined import Joined
from jaxnets_kernels import Stored, native_text

_FEW_TEXTS = 16  # for so few, dividing the work among threads would take much of the time
_REMEMBERED: ContextVar[dict[Any, np.ndarray] | None] = ContextVar("embeddings", default=None)


class Logits(Protocol):
    """A function from texts to a row of outputs for each. `cuts` gets those that are too long."""

    def __call__(self, texts: Sequence[Any], cuts: Cuts | None = None) -> np.ndarray: ...


def logits_of(model: Checkpoint, tokenizer: Any, classes: int, precision: str) -> Logits:
    """Returns a function from texts to logits, `(texts, classes)`."""
    if isinstance(tokenizer, Joined) and type(model.model) is EncoderWithBag:
        return _hybrid_logits(model, tokenizer, classes, precision)
    if not _is_usual_bag(model, tokenizer, classes):
        return outputs_of(model, tokenizer, classes, precision)
    if runs_native_kernels(choose_devices(None, local=True)) and not tokenizer.of_pairs:
        return _DirectBag(model, tokenizer.featurizer)
    return _Bag(model, outputs_of(model, tokenizer, classes, precision))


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

    def outputs(texts: Sequence[Any], cuts: Cuts | None = None) -> np.ndarray:
        found = np.empty((len(texts), width), np.float32)
        for rows, some in run(tokenizer(texts, cuts)):
            found[rows] = some
            count(len(rows))
        return found

    return outputs


def vectors_of(
    encoder: Checkpoint,
    tokenizer: Any,
    width: int,
    precision: str,
    count: Callable[[int], None] = lambda texts: None,
) -> Logits:
    """Acts as `outputs_of`, but averages over each text's windows, as `EncoderWithBag` does."""
    run = Runner(encoder, precision, width)

    def vectors(texts: Sequence[Any], cuts: Cuts | None = None) -> np.ndarray:
        windows, firsts = tokenizer(texts, cuts).windows()
        found, is_first = np.empty((len(windows), width), np.float32), np.zeros(len(windows), bool)
        is_first[firsts] = True
        for rows, some in run(windows):
            found[rows] = some
            count(int(is_first[rows].sum()))
        if len(found) == len(texts):
            return found
        means = l2_normalize(
            np, np.add.reduceat(found * windows.lengths[:, None].astype(np.float32), firsts)
        )
        # A text of one window gets the same bits, whatever the other texts.
        return np.where(np.diff(firsts, append=len(found))[:, None] > 1, means, found[firsts])

    return vectors


@contextlib.contextmanager
def remembering_embeddings() -> Iterator[None]:
    """Caches embeddings by text within the block, which must use only one frozen encoder."""
    token = _REMEMBERED.set({})
    try:
        yield
    finally:
        _REMEMBERED.reset(token)


def embeddings(encode: Callable[[list[Any]], np.ndarray], texts: Sequence[Any]) -> np.ndarray:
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
    width = (model.head.inputs - 1) // 4 if model.pairs else model.head.inputs
    encode = vectors_of(encoder, tokenizer.subwords, width, precision)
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

    def logits(texts: Sequence[Any], cuts: Cuts | None = None) -> np.ndarray:
        vectors = embeddings(functools.partial(encode, cuts=cuts), each_half(texts))
        vectors = pair_features(np, vectors[::2], vectors[1::2]) if model.pairs else vectors
        found = apply("head", vectors) + from_ngrams(texts)
        return found * familiarity(apply("centroids", vectors)) if "centroids" in dense else found

    return logits


def _is_usual_bag(bag: Checkpoint, tokenizer: Any, classes: int) -> bool:
    """Returns whether `bag` has exactly the layers and shapes that `BagArrays` assumes.

    A user may have replaced any part, and the C++ code does not check shapes.
    """
    if not isinstance(tokenizer, Features):
        return False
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


class BagArrays(NamedTuple):
    """A usual bag model in float32, with the two settings of a `CautiousBag`."""

    table: np.ndarray
    idf: np.ndarray
    bias: np.ndarray
    unknown_weight: float = 0.0
    least_familiarity: float = 1.0

    @classmethod
    def of(cls, bag: Checkpoint) -> "BagArrays":
        own = {name: _in_numpy(array) for name, array in bag.params["0"].items()}
        table = own["table"] if "table" in own else own["int8_table"] * own["scale"][:, None]
        arrays = table, _in_numpy(bag.state["0"]["idf"]), _in_numpy(bag.params["1"]["bias"])
        if type(bag.model) is CautiousBag:
            return cls(*arrays, bag.model.unknown_weight, LEAST_FAMILIARITY)
        return cls(*arrays)


class _Bag:
    """The logits function of a usual bag model, which can also give its arrays."""

    def __init__(self, bag: Checkpoint, logits: Logits) -> None:
        self._bag, self._logits = bag, logits

    @functools.cached_property
    def arrays(self) -> BagArrays:
        return BagArrays.of(self._bag)

    def __call__(self, texts: Sequence[Any], cuts: Cuts | None = None) -> np.ndarray:
        return self._logits(texts, cuts)


class _DirectBag:
    """Computes a bag model's logits in one C++ call, in less time than JAX takes to dispatch."""

    def __init__(self, bag: Checkpoint, featurizer: ngrams.Featurizer) -> None:
        self.arrays = own = BagArrays.of(bag)
        self._featurizer, self._classes = featurizer, len(own.bias)
        self._fill = native_text.Bag(featurizer.in_cpp, list(own[:3]), *own[3:]).fill

    def __call__(self, texts: Sequence[Any], cuts: Cuts | None = None) -> np.ndarray:
        ngrams.find_cuts(texts, cuts)
        logits = np.empty((len(texts), self._classes), np.float32)

        def job(folded: ngrams.Folded, first: int) -> ngrams.Job:
            return functools.partial(self._fill, *folded, logits, first), lambda _: None

        if len(texts) > _FEW_TEXTS:
            list(self._featurizer.map(texts, job))
        elif texts:
            self._fill(*self._featurizer.fold(texts), logits, 0)
        return logits
