"""The table of patterns, and the passes that apply it to a program and to the programs inside it.

A pattern is a function of a node. It returns a node of the same value, or None to leave it alone.
"""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxnets_kernels import native
from jaxnets_kernels.rewrite.graph import Graph, Node
from jaxnets_kernels.rewrite.reading import (
    PRODUCT_PRIMITIVES,
    is_plain_call,
    read,
    without_constants,
)

Pattern = Callable[[Node], Node | None]


class Pass:
    """Patterns by the kind of node that they start from. `@PASS("add")` enters one.

    A pass that goes `backwards` meets the end of an expression first, so its patterns see all that
    leads up to a node as the earlier passes left it. One that goes forwards can build on its own
    results.
    """

    def __init__(self, *, backwards: bool) -> None:
        self._backwards = backwards
        self._patterns = collections.defaultdict[str, list[Pattern]](list)

    def __call__(self, *kinds: str) -> Callable[[Pattern], Pattern]:
        def enter(pattern: Pattern) -> Pattern:
            for kind in kinds:
                self._patterns[kind].append(pattern)
            return pattern

        return enter

    def run(self, graph: Graph) -> None:
        for node in graph.nodes()[:: -1 if self._backwards else 1]:
            # The kernels' results are never weakly typed, and only products' may be bfloat16.
            fits = node.is_float32 or (node.is_bfloat16 and node.kind in PRODUCT_PRIMITIVES)
            is_ours = node.is_rewritten or (fits and not node.weak_type)
            if node.kind in self._patterns and node.users and is_ours:
                found = (pattern(node) for pattern in self._patterns[node.kind])
                if (new := next(filter(None, found), node)) is not node:
                    node.replace_by(new)


RECOGNISE = Pass(backwards=True)  # finds our ops, however they were written
SIMPLIFY = Pass(backwards=False)  # removes what stands between them
FUSE = Pass(backwards=False)  # moves what follows an op into it
JOIN = Pass(backwards=True)  # makes one op of several
FINISH = Pass(backwards=False)  # settles how the ops read their operands
CHAIN = Pass(backwards=False)  # in a prepared program, joins ops whose weights have been packed

# The settings that hold the programs inside a node. Those with a derivative of their own, such as a
# `custom_vjp`, are not listed, and so stay as they are.
_INNER = {
    "jit": ["jaxpr"],
    "remat2": ["jaxpr"],
    "scan": ["jaxpr"],
    "cond": ["branches"],
    "while": ["body_jaxpr"],
}


# On a CPU, this version schedules every checkpoint's recomputation at once, which saves no memory.
_IGNORES_BARRIERS = jax.__version_info__ < (0, 11)


class Inner:
    """A rewritten inner program. Its jaxpr is traced when it is first needed."""

    def __init__(self, graph: Graph, original: Any) -> None:
        self.graph = graph
        self._jaxpr: Any = None
        self._types = [var.aval for var in without_constants(original).invars]
        self._is_closed = isinstance(original, core.ClosedJaxpr)

    def jaxpr(self) -> Any:
        if self._jaxpr is None:
            closed = jax.make_jaxpr(self.graph.evaluate)(*self._types)
            self._jaxpr = closed if self._is_closed else closed.jaxpr
        return self._jaxpr


class WithInner(NamedTuple):
    """The function of a node, some of whose settings are an `Inner` in place of a jaxpr."""

    bind: Callable[..., Any]

    def __call__(self, /, *values: Any, **params: Any) -> Any:
        def traced(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(traced, value))
            return value.jaxpr() if isinstance(value, Inner) else value

        return self.bind(*values, **{name: traced(value) for name, value in params.items()})


_inner_programs: weakref.WeakKeyDictionary[Any, Inner | None] = weakref.WeakKeyDictionary()


def is_for_our_kernels(device: Any = None) -> bool:
    """Whether a program for this device, or else for the default one, would run the C++ kernels."""
    named = jax.sharding.get_abstract_mesh().abstract_device  # as when compiling for absent cards
    if device is None and named is not None and named.device_kind != "cpu":
        return False
    device = device or jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu" and native.is_in_use()


def rewrite(closed: Any) -> Graph:
    """Returns the graph of a jaxpr after all the passes."""
    graph = read(closed)
    if all(map(_has_plain_type, [*graph.inputs, *(nodes := graph.nodes())])):
        for node in nodes:
            for name in _INNER.get(node.kind, ()):
                _rewrite_inner(node, name)
            if node.kind == "remat2" and node.params["prevent_cse"] and _IGNORES_BARRIERS:
                node.function, node.is_rewritten = _behind_condition(node.function), True
        for each in RECOGNISE, SIMPLIFY, FUSE, JOIN, FINISH:
            each.run(graph)
    return graph


def _behind_condition(bind: Callable[..., Any]) -> Callable[..., Any]:
    """Puts a `jax.checkpoint` into a branch that is always taken, which XLA cannot start early."""

    def call(*values: Any, **params: Any) -> Any:
        taken = jax.jit(functools.partial(bind, **params))
        types = jax.eval_shape(taken, *values)
        always = lax.optimization_barrier(jnp.asarray(True))
        return lax.cond(always, taken, lambda *_: jax.tree.map(jnp.zeros_like, types), *values)

    return call


def inline_calls(graph: Graph) -> None:
    """Replaces each rewritten `jit` or `checkpoint` by its nodes. Nothing may differentiate it."""
    has_inlined = False
    for node in graph.nodes():
        inner = node.params["jaxpr"] if node.kind in ("jit", "remat2") else None
        if not isinstance(inner, Inner) or node.equation.effects:
            continue
        if node.kind == "jit" and not is_plain_call(node):
            continue
        copies = dict(zip(inner.graph.inputs, node.inputs, strict=True))
        for own in inner.graph.nodes():
            copies[own] = copies.get(own) or own.copy(copies.__getitem__)
        outputs = [copies[output] for output in inner.graph.outputs]
        for value in [node] if node.shape is not None else node.users.copy():
            value.replace_by(outputs[value.params["index"] if value is not node else 0])
        has_inlined = True
    if has_inlined:  # the copies may hold calls too
        inline_calls(graph)


def is_rewritten(graph: Graph) -> bool:
    return any(node.is_rewritten for node in graph.nodes())


def _has_plain_type(node: Node) -> bool:
    """Whether its sizes are numbers, not symbols, and its type says nothing of sharding.

    Patterns reshape and transpose freely, which such types do not allow.
    """
    if not all(isinstance(size, int) for size in node.shape or ()):
        return False
    variables = [*node.equation.invars, *node.equation.outvars] if node.equation else ()
    shardings = (getattr(var.aval, "sharding", None) for var in variables)
    return not any(any(sharding.spec) for sharding in shardings if sharding is not None)


def _rewrite_inner(node: Node, name: str) -> None:
    def rewritten(jaxpr: Any) -> Any:
        if jaxpr not in _inner_programs:
            graph = rewrite(jaxpr)
            # A loop's or a checkpoint's program may hold no array as a constant.
            has_arrays = any(a.kind == "constant" and a.shape for a in graph.nodes())
            is_usable = is_rewritten(graph) and (node.kind == "jit" or not has_arrays)
            _inner_programs[jaxpr] = Inner(graph, jaxpr) if is_usable else None
        return _inner_programs[jaxpr] or jaxpr

    before = node.params[name]
    after = tuple(map(rewritten, before)) if isinstance(before, tuple) else rewritten(before)
    if after != before:
        node.update(**{name: after})
        node.function, node.is_rewritten = WithInner(node.function), True
