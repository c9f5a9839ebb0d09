"""One pass through a composite: its children's keys, state and carry."""

import collections
import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from jax import Array

from jaxnets.layers._base import ANY_KEYWORD, FrozenState, Layer, Params, State
from jaxnets.layers._pass import (
    Watch,
    add_losses,
    collect_losses,
    current_pass,
    in_pass,
    recomputed,
    traced_once,
)
from jaxnets_kernels import Opaque, is_used, repeating_transformation, widen

CACHED = "_children", "_unrolled"  # what a composite keeps beside its settings


class Run:
    """A `Run` is one pass through a composite, which `forward` calls to apply the children.

    - `children` has the child layers, by name.
    - `params` has each child's parameters under its name, and the composite's own.
    - `state` is laid out like `params`. In training, what it holds at the end is the new state.
    - `training` is True in `apply_train`.
    - `carry` is None except in `Composite.run`. There it is laid out like `params`, and `forward`
      may update it.
    """

    def __init__(self, _layer: Any, params: Params, state: Any, key: Array | None) -> None:
        self.children, self.params, self.state = _layer._children, params, dict(state or {})
        self.training = key is not None
        self.carry: dict[str, Any] | None = None
        self._advanced: set[str] = set()  # the children whose carry this pass has updated
        self._layer, self._key = _layer, key
        self._key_counts = collections.Counter[str | None]()
        # The keywords that `forward` got through `**`. Children that do not take one never see it.
        self._forwarded_keywords: Iterable[str] = ()
        self._watch: Watch | None = None
        self._prefix = ""
        self._trace = jax.extend.core.get_opaque_trace_state()

    def __call__(self, name: str, x: Any, /, mask: Any = None, **keywords: Any) -> Any:
        """Applies a child, with its parameters and state and a fresh key, and returns its output.

        Of the keywords that `forward` got through `**keywords`, the child gets those it takes.
        """
        given = {"mask": mask, "state": self.state.get(name)}
        layer = self._child(name)
        given |= self._keywords_for(layer, keywords) if keywords else {}
        with _child_scope(name):
            if self._trains(name):
                y = self._call_in_training(name, x, given)
            elif self.carry is not None and (name in self.carry or carries_for_children(layer)):
                y = self._call_with_carry(self.carry, name, x, given)
            elif self._watch:
                path = self._prefix + name
                with in_pass(layer=layer, watch=self._watch, prefix=f"{path}/"):
                    y = layer.apply(self.params[name], x, **given)
                self._watch(path, lambda: y, (x, mask))
            else:
                y = self._method(name, "apply")(self.params[name], x, **given)
        return place(y) if (place := current_pass().place) else y

    def chain(self, names: Iterable[str], x: Any, /, mask: Any = None, **keywords: Any) -> Any:
        """Applies these children in turn, each with the output and the mask of the one before."""
        for name in names:
            layer, x = self._child(name), self(name, x, mask, **keywords)
            fits_mask = hasattr(x, "shape") and x.shape[:-1] == getattr(mask, "shape", None)
            mask = mask if layer._guesses_mask and fits_mask else layer.output_mask(mask)
        return x

    def key(self, name: str | None = None) -> Any:
        """Returns a fresh PRNG key, or None at inference. A name gives that child's next key."""
        if self._key is None:
            return None
        if loop := self._enclosing_loop():
            raise ValueError(
                f"{self._layer!r}: run.key() would give the same key throughout {loop}. Call it "
                "before that, and split the key."
            )
        return self._next_key(name)

    def add_loss(self, value: Any) -> None:
        """Adds a number to the batch's mean loss, in training and in validation.

        It should be a mean over the examples, such as a router's penalty or a VAE's divergence.
        """
        if jnp.shape(value) or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            raise ValueError(
                f"{self._layer!r}: expected add_loss to get one real number, got "
                f"{jnp.result_type(value)}{list(jnp.shape(value))}. Pass its mean."
            )
        add_losses([widen(jnp.asarray(value))])

    def offer(self, name: str, value: Callable[[], Any]) -> None:
        """Gives an inner value a path for `capture`. `value()` is called only if it is captured."""
        if self._watch:
            self._watch(self._prefix + name, value, None)

    def _next_key(self, name: str | None) -> Array:
        assert self._key is not None
        before = self._key_counts[name]
        self._key_counts[name] += 1
        if name is None:  # count down from the largest int32, clear of the children's numbers
            return jax.random.fold_in(self._key, 2**31 - 1 - before)
        place = list(self.children).index(name)
        return jax.random.fold_in(self._key, place + before * len(self.children))

    def _call_in_training(self, name: str, x: Any, given: dict[str, Any]) -> Any:
        layer = self.children[name]
        train = functools.partial(self._method(name, "apply_train"), self.params[name], x, **given)
        # The inherited `apply_train` ignores its key, and a fresh one takes time to trace.
        key = self._key if type(layer).apply_train is Layer.apply_train else self._next_key(name)
        if (loop := self._enclosing_loop()) and is_used(
            lambda key: collect_losses(train)(key=key), key
        ):
            raise ValueError(
                f"{self._layer!r}: {name} would draw the same random numbers throughout {loop}. "
                "Use jn.Scan or a Python loop, or give its apply_train a key for each step."
            )
        y, state = train(key=key)
        if state and (self._is_in_own_trace() or not _is_same(state, given["state"])):
            self._check_in_own_trace(name, "state")
            self.state[name] = state
        return y

    def _is_in_own_trace(self) -> bool:
        """Whether `forward` is outside any JAX transformation of its own."""
        return self._trace == jax.extend.core.get_opaque_trace_state()

    def _enclosing_loop(self) -> str | None:
        return None if self._is_in_own_trace() else repeating_transformation(self._trace)

    def _check_in_own_trace(self, name: str, what: str) -> None:
        if not self._is_in_own_trace():
            raise ValueError(
                f"{self._layer!r}: the new {what} of {name} cannot leave the JAX transformation "
                "that forward has entered. Use jn.remat for jax.checkpoint, and jn.Scan for a loop."
            )

    def _call_with_carry(
        self, carry: dict[str, Any], name: str, x: Any, given: dict[str, Any]
    ) -> Any:
        layer: Any = self.children[name]
        if name in self._advanced:
            raise ValueError(
                f"{self._layer!r}: it calls {name} twice, and there is only one carry for it. "
                "Pass whole sequences to apply, or generate with cache=False."
            )
        if not carries_for_children(layer):
            del given["state"]
        y, new = self._method(name, "run")(self.params[name], x, carry=carry.get(name, {}), **given)
        if name in carry:
            self._check_in_own_trace(name, "carry")
            carry[name] = new
            self._advanced.add(name)
        return y

    def _method(self, name: str, method: str) -> Callable[..., Any]:
        """Returns a child's method. A composite that repeats among its siblings is traced once."""
        function = getattr(self.children[name], method)
        if checkpoint := method != "run" and self._checkpoint(name):
            function = functools.partial(recomputed, checkpoint, function)
        if current_pass().traces is None or name not in self._repeated:
            return function
        key = self._repeated[name], method, checkpoint, current_pass().is_stepwise
        return functools.partial(traced_once, key, function)

    def _checkpoint(self, name: str) -> Any:
        """Returns the form of `jax.checkpoint` that a child runs under, if any."""
        return jax.checkpoint if name in self._layer._recomputed else None

    @functools.cached_property
    def _repeated(self) -> dict[str, Hashable]:
        keys = {n: settings_of(layer) for n, layer in self.children.items() if layer._is_composite}
        counts = collections.Counter(keys.values())
        return {name: key for name, key in keys.items() if counts[key] > 1}

    def _trains(self, name: str) -> bool:
        """Whether a child runs as in training. One with frozen state of its own does not."""
        state = self.state.get(name)
        is_frozen = isinstance(state, FrozenState) and own_state(self._child(name), state)
        trains = current_pass().trains
        return self.training and not is_frozen and (not trains or trains(self.children[name]))

    def _child(self, name: str) -> Layer:
        if name not in self.children:
            raise ValueError(
                f"{self._layer!r}: expected the name of a child, one of {list(self.children)}, "
                f"got {name!r}"
            )
        return self.children[name]

    def _keywords_for(self, layer: Layer, keywords: dict[str, Any]) -> dict[str, Any]:
        """Drops the keywords that `layer` does not take, if they are None or came through `**`.

        Any other keyword that it does not take is an error.
        """
        droppable = [
            k for k, value in keywords.items() if value is None or k in self._forwarded_keywords
        ]
        taken = {
            k: value for k, value in keywords.items() if k not in droppable or _takes(layer, k)
        }
        check_keywords(layer, taken)
        return taken


def _is_same(new: State, old: State | None) -> bool:
    leaves = jax.tree.leaves(new), jax.tree.leaves(old)
    return len(leaves[0]) == len(leaves[1]) and all(map(operator.is_, *leaves))


def settings_of(value: Any) -> Hashable:
    """Returns a key that is equal only for layers which compute the same.

    A layer's own `==` may leave fields out, such as an array, which cannot be hashed.
    """
    if isinstance(value, Layer) and dataclasses.is_dataclass(value):
        names = dict.fromkeys([*(field.name for field in dataclasses.fields(value)), *vars(value)])
        value = type(value), *((n, getattr(value, n, None)) for n in names if n not in CACHED)
    if type(value) is tuple:
        return tuple(map(settings_of, value))
    return repr(value) if type(value) in (int, float, bool, str) else Opaque(value)


@contextlib.contextmanager
def _child_scope(name: str) -> Iterator[None]:
    """Tags a child's operations and errors with its name, so that an export can report it."""
    try:
        with jax.named_scope(name):
            yield
    except Exception as error:
        vars(error)["_layer_path"] = name, *path_of(error)
        raise


def path_of(error: Exception) -> tuple[str, ...]:
    """Returns the names of the nested children in which `error` was raised, outermost first."""
    return vars(error).get("_layer_path", ())


def own_state(layer: Any, state: State) -> State:
    """Returns the entries of a layer's state that belong to none of its children."""
    children = layer._children if layer._is_composite else ()
    return {name: entry for name, entry in state.items() if name not in children}


def carries_for_children(layer: Any) -> bool:
    """Whether `layer` is a composite whose carry is a dict of its children's carries.

    `LSTM` and `GRU` are not: they have a `run` and an `init_carry` of their own.
    """
    return layer._is_composite and not layer._overrides("run")


def _takes(layer: Layer, keyword: str) -> bool:
    return not layer._keywords.isdisjoint((keyword, ANY_KEYWORD))


def check_keywords(layer: Layer, keywords: Iterable[str]) -> None:
    if unknown := [keyword for keyword in keywords if not _takes(layer, keyword)]:
        known = ", ".join(["mask", "state", *sorted(k for k in layer._keywords if k[0] != "_")])
        raise TypeError(f"{layer!r}: expected keywords among {known}, got {', '.join(unknown)}")
