"""Splits a program in two: what depends only on the weights, which is computed once, and the rest.

The first part packs matrices, folds batch norms and casts. The programs for different shapes of
input share its results, and a matrix that is packed is held in no other form.
"""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets_kernels import native
from jaxnets_kernels.meshes import is_on_mesh
from jaxnets_kernels.ops.dense_stack import MOST_DIRECT_WEIGHTS, is_stack
from jaxnets_kernels.rewrite.graph import Graph, in_order, placeholder
from jaxnets_kernels.rewrite.joins import steps_to
from jaxnets_kernels.rewrite.known import Known, Result
from jaxnets_kernels.rewrite.narrowing import narrow_to_slices
from jaxnets_kernels.rewrite.packing import pack_weights, packed_steps
from jaxnets_kernels.rewrite.padding import drop_unread_zeroing
from jaxnets_kernels.rewrite.passes import CHAIN, inline_calls, is_for_our_kernels, rewrite
from jaxnets_kernels.rewrite.plain import lay_out_weights
from jaxnets_kernels.rewrite.reading import read
from jaxnets_kernels.rewrite.stored import Stored


class Weights:
    """Its own copy of a pytree of arrays, and the programs' results that depend only on those.

    A leaf that is a `Stored` is taken over without a copy, and one that is no array stays as it is.
    """

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        is_array = (isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in leaves)
        self._leaves = [
            Stored.copy_of(a) if own else a for a, own in zip(leaves, is_array, strict=True)
        ]
        self.stored: list[Stored] = [leaf for leaf in self._leaves if isinstance(leaf, Stored)]
        self.results = weakref.WeakValueDictionary[Hashable, Result]()
        self.lock = threading.RLock()
        # A packed weight cannot be split among devices. Tracers do not say whether they are.
        self.may_be_split = is_on_mesh([stored.held[0] for stored in self.stored])

    def map(self, function: Callable[[Stored], Any]) -> Any:
        """Returns the pytree, with `function(stored)` for each of its arrays."""
        leaves = (function(a) if isinstance(a, Stored) else a for a in self._leaves)
        return jax.tree.unflatten(self._structure, leaves)

    def restore(self) -> Any:
        """Returns a copy of the pytree as it was given. Whole arrays come back in NumPy."""

        def copy(stored: Stored) -> Any:
            is_in_jax = isinstance(stored.held[0], jax.Array)
            return jnp.copy(stored.read()) if is_in_jax else np.asarray(stored)

        return self.map(copy)

    def trace(self, function: Callable[..., Any], *arguments: Any) -> "Traced":
        """Traces `function(pytree, *arguments)`. The arguments may be `jax.ShapeDtypeStruct`s."""

        def flat(arrays: list[Array], arguments: Any) -> Any:
            given = iter(arrays)
            return function(self.map(lambda _: next(given)), *arguments)

        types = [
            jax.ShapeDtypeStruct(a.shape, _canonical(a.dtype), weak_type=a.weak_type)
            for a in self.stored
        ]
        return Traced(self, *jax.make_jaxpr(flat, return_shape=True)(types, arguments))


def _canonical(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


class Staged(NamedTuple):
    """`run(arrays, *arguments)` is the traced function. Keep this for as long as it is in use."""

    run: Callable[..., Any]
    arrays: list[Any]
    results: list[Result]  # keeps the arrays known to the `Weights`, for other programs to share


class Traced:
    """A function of weights and arguments, as `jaxpr`. `types` describes its results."""

    def __init__(self, weights: Weights, jaxpr: Any, types: Any) -> None:
        self._weights, self.jaxpr, self.types = weights, jaxpr, types

    def stage(self, sharding: Any = None) -> Staged:
        """Computes the part that depends only on the weights, and places it by `sharding`.

        An array that is already on its devices stays as it is split. None is for weights that are
        tracers, within a program for the default device.
        """
        is_native = is_for_our_kernels(sharding and next(iter(sharding.device_set)))
        is_native &= not self._weights.may_be_split
        with self._weights.lock:
            graph, known = self._graph(is_native)
            if is_native:
                pack_weights(graph, known)
                if not known.is_traced:
                    CHAIN.run(graph)
            else:
                lay_out_weights(graph, known)
            ends = *graph.effects, *graph.outputs
            later = in_order(ends, known.is_computed_ahead)
            operands = dict.fromkeys([*(a for node in later for a in node.operands), *ends])
            # Packing may drop an array, so what reads it as it is comes first.
            ahead = sorted(
                filter(known.is_computed_ahead, operands), key=lambda a: a.kind == "precomputed"
            )
            for node in ahead:  # one at a time, so that the host holds no second copy of them all
                if sharding not in known[node].placed:
                    known[node].placed[sharding] = self._placed(known.value(node), sharding)

        inputs = {known[node]: placeholder(node) for node in ahead}
        for node in ahead:
            node.replace_by(inputs[known[node]])
        graph.inputs[: len(self._weights.stored)], results = inputs.values(), list(inputs)
        arrays, parts = jax.tree.flatten([result.placed[sharding] for result in results])
        outputs = jax.tree.structure(self.types)

        def run(arrays: list[Any], *arguments: Any) -> Any:
            given = *jax.tree.unflatten(parts, arrays), *jax.tree.leaves(arguments)
            return jax.tree.unflatten(outputs, graph.evaluate(*given))

        return Staged(run, arrays, results)

    def as_stack(self) -> Any:
        """Returns a `PackedStack` if the function is a small dense network, and otherwise None.

        Its one argument may be of any dtype that it first converts to float32.
        """
        with self._weights.lock:
            graph, known = self._graph(native.is_in_use())
            arguments = graph.inputs[len(self._weights.stored) :]
            if len(graph.outputs) != 1 or len(arguments) != 1 or graph.effects:
                return None
            links = steps_to(y := graph.outputs[0])
            steps = [step for _, own in reversed(links) for step in own]
            if not any(step.name == "dense" for step in steps) or y.params.get("residual"):
                return None
            x = links[-1][0]
            x = x.inputs[0] if x.kind == "convert_element_type" else x
            is_whole = x is arguments[0] and x.shape[:-1] == y.shape[:-1]
            packed = (
                is_whole and is_stack(steps, MOST_DIRECT_WEIGHTS) and packed_steps(steps, known)
            )
            return known.value(packed) if packed else None

    def _placed(self, value: Any, sharding: Any) -> Any:
        if sharding is None or (self._weights.may_be_split and is_on_mesh(value)):
            return value
        return jax.device_put(value, sharding)

    def _graph(self, is_native: bool) -> tuple[Graph, Known]:
        graph = rewrite(self.jaxpr) if is_native else read(self.jaxpr, inlines_blocks=True)
        inline_calls(graph)
        if is_native:
            drop_unread_zeroing(graph)
            narrow_to_slices(graph)
        return graph, Known(graph, self._weights.stored, self._weights.results)
