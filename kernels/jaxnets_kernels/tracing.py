"""Traces a function whose arguments and results may hold anything, not only arrays."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

P = ParamSpec("P")
T = TypeVar("T")

with jax.core.eval_context():
    _UNTRACED = core.get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether this runs under a JAX transformation, such as `jit`, `grad` or `vmap`.

    Looking for tracers among a function's arguments would miss those that it closes over.
    """
    return core.get_opaque_trace_state() != _UNTRACED


def is_staging() -> bool:
    """Whether operations are being recorded in a program, as under `jit`, rather than run."""
    return is_tracing() and isinstance(jnp.asarray(np.float32(0)), jax.core.Tracer)


@jax.tree_util.register_static
class Opaque:
    """Any object, hidden from JAX's transformations, and equal only where it is the same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class _InOrder(dict[Any, Any]):
    """A dict whose keys JAX does not sort."""


jax.tree_util.register_pytree_node(
    _InOrder,
    lambda entries: (list(entries.values()), tuple(entries)),
    lambda keys, values: _InOrder(zip(keys, values, strict=True)),
)


class HiddenResult(Exception):
    """A result is an object that JAX cannot look into, so it may hold an inner trace's values."""


def hide(tree: Any, is_result: bool = False) -> Any:
    """Returns a pytree whose only leaves are the tracers of `tree`. `show` turns it back."""

    def hidden(leaf: Any) -> Any:
        if type(leaf) is dict:
            return _InOrder({key: hide(value, is_result) for key, value in leaf.items()})
        if is_result and not isinstance(leaf, jax.Array | np.ndarray | numbers.Number | str):
            raise HiddenResult
        return leaf if isinstance(leaf, jax.core.Tracer) else Opaque(leaf)

    return jax.tree.map(hidden, tree, is_leaf=lambda leaf: type(leaf) is dict)


def show(tree: Any) -> Any:
    def shown(leaf: Any) -> Any:
        if type(leaf) is _InOrder:
            return {key: show(value) for key, value in leaf.items()}
        return leaf.value if type(leaf) is Opaque else leaf

    return jax.tree.map(shown, tree, is_leaf=lambda leaf: type(leaf) in (_InOrder, Opaque))


def through_jaxpr(
    function: Callable[[], T], evaluate: Callable[[Any], Any], otherwise: Callable[[], T]
) -> T:
    """Returns `function()`, with its arrays computed by `evaluate(its jaxpr)`.

    If its result cannot leave a trace, it returns `otherwise()`.
    """
    try:
        closed, types = jax.make_jaxpr(
            lambda: hide(function(), is_result=True), return_shape=True
        )()
    except HiddenResult:
        return otherwise()
    arrays = (a if isinstance(a, jax.core.Tracer) else jnp.asarray(a) for a in evaluate(closed))
    return show(jax.tree.unflatten(jax.tree.structure(types), arrays))


def on_tracers(transform: Callable[..., Any], function: Callable[P, T]) -> Callable[P, T]:
    """Like `transform(function)`, as for `jax.jit`, except that only tracers are its arguments."""

    @transform
    def block(arguments: Any) -> Any:
        positional, keywords = show(arguments)
        return hide(function(*positional, **keywords), is_result=True)

    @functools.wraps(function)
    def wrapper(*positional: P.args, **keywords: P.kwargs) -> T:
        try:
            return show(block(hide((positional, keywords))))
        except HiddenResult:
            return function(*positional, **keywords)

    return wrapper
