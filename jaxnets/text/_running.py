"""Runs a trained model on tokenised texts, for `Classifier` and `Encoder`."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets._devices import check_not_forked, choose_devices, is_forked
from jaxnets._errors import InputError
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._paths import first_layer
from jaxnets.predictor._chunks import prefetch
from jaxnets.text._batching import unpadded
from jaxnets.text._batching.bags import Corpus
from jaxnets.text._batching.buckets import Sequences

T = TypeVar("T")
_IN_FLIGHT = 2  # batches that are computed while the next is laid out


if TYPE_CHECKING:
    from builtins import classmethod as constructor
else:

    class constructor(classmethod):
        """A class method that makes a new object, and so refuses to be called on an existing one.

        Other libraries' `model.fit(...)` changes `model`. Ours would leave it as it was.
        """

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return super().__get__(instance, owner)
            kind, method = type(instance).__name__, self.__name__

            def refuse(*_: Any, **__: Any) -> NoReturn:
                raise InputError(
                    f"{method} makes a new {kind}, and neither uses nor changes an existing one; "
                    f"call {kind}.{method}(...) and keep what it returns"
                )

            return refuse


def as_list(name: str, values: Any) -> list[Any]:
    if type(values) is list:
        return values
    if isinstance(values, str | bytes):
        raise TypeError(f"{name}: expected several, got one string; put it in a list")
    if isinstance(values, Mapping):  # iterating would give its keys
        raise TypeError(f"{name}: expected a list, got a dict; pass a list of the {name} in it")
    if isinstance(values, set | frozenset):
        raise TypeError(f"{name}: expected a list, got a set, which has no order; pass a list")
    if len(shape := getattr(values, "shape", (0,))) != 1:  # a data frame would give its headings
        raise TypeError(f"{name}: expected one column, got the shape {shape}")
    for method in "tolist", "to_pylist":  # NumPy's, pandas' or Arrow's scalars to Python's
        if hasattr(values, method):
            return getattr(values, method)()
    return list(values)


def as_texts(texts: Iterable[str]) -> list[str]:
    texts = as_list("texts", texts)
    for i, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(
                f"texts: expected strings, got {text!r:.40} at position {i}; "
                'leave such rows out, or give "" for a missing text'
            )
    return texts


@functools.lru_cache(16)
def _program(model: Layer, precision: str, tree: Any) -> Any:
    """Returns the jitted forward pass. It takes a flat list, which dispatches faster than dicts."""

    @jax.jit
    def outputs(arrays: list[Any], x: Any, mask: Any, keywords: Any) -> jax.Array:
        with jax.default_matmul_precision(precision):
            params, state = tree.unflatten(arrays)
            y = model.apply(params, x, mask=mask, state=state, **keywords)
            return y.astype(jnp.float32)

    return outputs


class Runner:
    """Applies a model to tokenised texts in batches, giving `(width,)` outputs for each text."""

    def __init__(
        self, model: Layer, params: Params, state: State, precision: str, width: int
    ) -> None:
        devices = choose_devices(None, local=True)
        fixed = params, state
        self._arrays, tree = jax.tree.flatten(jax.device_put(fixed))
        self._outputs, self._width = _program(model, precision, tree), width
        self._on_cpu = devices[0].platform == "cpu"
        self._is_unpadded = unpadded.supports_sequence_packing(model, devices)
        self._vocabulary = getattr(first_layer(model), "vocabulary", 0)

    def __call__(
        self, ids: Corpus | Sequences, many: bool = False, **keywords: Any
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the indices of each batch's texts, and their outputs.

        `many` says that these texts are part of a larger job, so that they reuse its compiled batch
        shapes.
        """
        calls = (
            (rows, self._outputs(self._arrays, x, mask, own | keywords))
            for rows, x, mask, own in self._batches(ids, many)
        )
        for rows, outputs in prefetch(calls, _IN_FLIGHT):
            yield rows, np.asarray(outputs)[: len(rows)]

    def _batches(self, ids: Corpus | Sequences, many: bool) -> Iterator[tuple[Any, ...]]:
        """Yields each batch's text indices, input, mask and keywords."""
        if isinstance(ids, Corpus):
            return ((*batch, {}) for batch in ids.batches(self._width, self._on_cpu))
        if self._vocabulary and (largest := ids.ids.max(initial=0)) >= self._vocabulary:
            raise InputError(
                f"the tokenizer gave the id {largest}, and the model has only {self._vocabulary}; "
                "give the tokenizer that belongs to it"
            )
        if self._is_unpadded:
            return unpadded.batches(ids, many)
        return ((*batch, {}) for batch in ids.batches(self._on_cpu))


class Runnable:
    """A base for frozen dataclasses with these fields, which caches what runs their model."""

    model: Layer
    params: Params
    state: State
    precision: str

    def _cached(self, make: Callable[[], T]) -> T:
        """Returns `make()`, cached until the default device or any array is replaced."""
        check_not_forked()
        now = [jax.default_device.value, *jax.tree_util.tree_leaves((self.params, self.state))]
        basis, runner = vars(self).get("_kept_runner", ((), None))
        if len(now) != len(basis) or not all(map(operator.is_, now, basis)):
            _, runner = vars(self)["_kept_runner"] = now, make()
        return runner

    def __getstate__(self) -> dict[str, Any]:
        """Pickles the arrays as NumPy's, which even a forked process can unpickle."""
        arrays = jax.device_get({"params": self.params, "state": self.state})
        return {k: v for k, v in vars(self).items() if k != "_kept_runner"} | arrays

    def __setstate__(self, saved: dict[str, Any]) -> None:
        arrays = {name: saved[name] for name in ("params", "state")}
        vars(self).update(saved | (arrays if is_forked() else jax.device_put(arrays)))
