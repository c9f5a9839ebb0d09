"""The mechanism that makes a JAX primitive of a reference definition and its kernels.

Kernels appear only in lowering rules, so no transformation ever meets one.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxnets_kernels import _backends
from jaxnets_kernels._backends import Implementation, Rule
from jaxnets_kernels.ops import dispatch, sharding
from jaxnets_kernels.precision import as_marked


class Op:
    """A primitive that works along some axes of its first operand.

    All operands and results have the same rank. Apart from the last `core_ndim`, each of their axes
    has the first operand's size or 1. That is all that batching and sharding need to know. Trailing
    operands may be None, and are then left out.

    Args:
        name: The primitive's name.
        reference: `(*operands, axes, **settings) -> results` in plain JAX. It gives the results'
            types, the `"xla"` back end, and every derivative for which no rule is defined.
        implementations: In order of preference. `backend=None` takes the first that supports the
            call and is faster, and otherwise `reference`.
        broadcasts: The operands that may have size 1 where the first has more, or a function of
            the settings that gives them.
        core_ndim: How many trailing axes have sizes of their own. None stands for as many as
            `axes` has.
        factors: `(*types, **settings) -> Factors` says how the core axes may be split among
            devices. Where it gives None, they stay whole.
        merge: `(result, axes=mesh_axes)` joins the partial results of shards. Without it or
            `factors`, shards that split `axes` run `reference`, with those mesh axes added to them.
        on_shard: `(Shard, *operands, **settings) -> results` computes one shard.
        like: The operand, if any, that only gives the result its type.
        in_blocks: Computes what `reference` does, given also `room=`, the bytes that a block of its
            work may take. A program runs it in place of `reference`. It needs no derivatives.
        is_always_per_shard: Whether `reference` too runs on shards, since XLA would split it badly.
        results_like: Gives the results' types in place of a `reference` that is slow to trace.
        result_shapes: `(*types, **settings) -> shapes`, for results of the first operand's dtype.
            It spares tracing the reference for each new shape.
    """

    def __init__(
        self,
        name: str,
        reference: Rule,
        implementations: Sequence[Implementation] = (),
        *,
        broadcasts: Container[int] | Rule = (),
        core_ndim: int | None = 0,
        factors: Rule = lambda *types, **settings: None,
        merge: Rule | None = None,
        on_shard: Rule = sharding.by_name,
        like: int | None = None,
        in_blocks: Rule | None = None,
        is_always_per_shard: bool = False,
        results_like: Rule | None = None,
        result_shapes: Rule | None = None,
    ) -> None:
        self.name, self.reference, self.implementations = name, reference, implementations
        self.broadcasts, self.core_ndim, self.merge = broadcasts, core_ndim, merge
        self.factors, self.like, self.is_always_per_shard = factors, like, is_always_per_shard
        self.on_shard, self.in_blocks = on_shard, in_blocks
        self._results_like, self._result_shapes = results_like, result_shapes
        self._jvp: Rule | None = None
        self._symbolic_zeros = False
        self._transpose: Rule | None = None
        self._primitive = primitive = Primitive(f"jaxnets_{name}")
        primitive.multiple_results = True
        primitive.op = self  # type: ignore[attr-defined]  # lets an exporter find the reference
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(_with_bound_precision(self._result_types))
        ad.primitive_jvps[primitive] = _with_bound_precision(self._differentiate)
        ad.primitive_transposes[primitive] = _with_bound_precision(self._pull_back)
        batching.fancy_primitive_batchers[primitive] = self._batch
        jet.jet_rules[primitive] = _with_bound_precision(self._expand)
        for platform in (None, *dispatch.PLATFORMS):
            rule = _with_bound_precision(functools.partial(dispatch.lower, self, platform))
            mlir.register_lowering(primitive, rule, platform=platform)

    def __call__(self, *operands: Array | None, backend: str | None, **settings: Any) -> Any:
        arrays = _match_varying_axes([a for a in operands if a is not None])
        settings["precision"] = jax.default_matmul_precision.value
        results = self._primitive.bind(*arrays, backend=_backends.check(backend), **settings)
        return results[0] if len(results) == 1 else results

    def count_core_axes(self, settings: dict[str, Any]) -> int:
        return len(settings["axes"]) if self.core_ndim is None else self.core_ndim

    def define_jvp(self, rule: Rule, symbolic_zeros: bool = False) -> Rule:
        """Registers `rule(tangents, *operands, **params) -> (results, their tangents)`.

        With `symbolic_zeros`, it gets an `ad.Zero` for each operand that is held fixed.
        """
        self._jvp, self._symbolic_zeros = rule, symbolic_zeros
        return rule

    def define_transpose(self, rule: Rule) -> Rule:
        """Registers `rule(cotangent, *operands, **params) -> cotangents of the leading operands`.

        A JVP rule passes its tangents to such an op; reverse mode then runs this rule instead.
        Where the rule returns None, the reference is transposed.
        """
        self._transpose = rule
        return rule

    def _plain(
        self, params: dict[str, Any], rule: Rule | None = None
    ) -> Callable[..., list[Array]]:
        settings = {name: value for name, value in params.items() if name != "backend"}
        function = functools.partial(rule or self.reference, **settings)
        return lambda *operands: jax.tree.leaves(as_marked(function, *operands))

    @functools.cache  # noqa: B019 - ops live as long as the process
    def _jitted(self, **params: Any) -> Rule:
        return jax.jit(functools.partial(self._primitive.bind, **params))

    def _run_eagerly(self, *operands: Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return self._jitted(**params)(*operands)

    def _result_types(self, *types: Any, **params: Any) -> Any:
        if self._result_shapes and not any(any(a.sharding.spec) for a in types):
            settings = {name: value for name, value in params.items() if name != "backend"}
            shapes = self._result_shapes(*types, **settings)
            return [types[0].update(shape=shape, weak_type=False) for shape in shapes]
        return jax.make_jaxpr(self._plain(params, self._results_like))(*types).out_avals

    def _differentiate(self, operands: Sequence[Array], tangents: Any, **params: Any) -> Any:
        if self._jvp:
            if not self._symbolic_zeros:
                tangents = [
                    ad.instantiate_zeros(tangent) if jnp.issubdtype(a.dtype, jnp.inexact) else None
                    for a, tangent in zip(operands, tangents, strict=True)
                ]
            return tuple(map(jax.tree.leaves, self._jvp(tangents, *operands, **params)))
        nonzero = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
        function = with_others_fixed(self._plain(params), operands, nonzero)
        return jax.jvp(function, [operands[i] for i in nonzero], [tangents[i] for i in nonzero])

    def _expand(self, operands: Any, series: Any, **params: Any) -> Any:
        """Gives `jet` the reference's Taylor series."""
        floats = [i for i, a in enumerate(operands) if jnp.issubdtype(a.dtype, jnp.inexact)]
        function = with_others_fixed(self._plain(params), operands, floats)
        given = [operands[i] for i in floats], [series[i] for i in floats]
        return jet.jet(function, *given, factorial_scaled=False)

    def _pull_back(self, cotangents: Any, *operands: Any, **params: Any) -> list[Any]:
        linear = [i for i, a in enumerate(operands) if ad.is_undefined_primal(a)]
        cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
        by_rule = self._transpose and self._transpose(*cotangents, *operands, **params)
        if by_rule is not None:
            pulled = dict(enumerate(jax.tree.leaves(by_rule)))
        else:
            function = with_others_fixed(self._plain(params), operands, linear)
            transpose = jax.linear_transpose(function, *(operands[i].aval for i in linear))
            pulled = dict(zip(linear, transpose(cotangents), strict=True))
        return [pulled[i] if i in linear else None for i in range(len(operands))]

    def _batch(self, mapped: Any, operands: Any, dims: Any, **params: Any) -> Any:
        if all(dim is None for dim in dims):
            results = self._primitive.bind(*operands, **params)
            return results, [None] * len(results)
        # Leaving the batch axis where it is saves two transposes.
        to = 0 if dims[0] is None or self.core_ndim != 0 else dims[0]
        broadcasts = self.broadcasts(**params) if callable(self.broadcasts) else self.broadcasts

        def align(i: int, operand: Array, dim: int | None) -> Array:
            if dim is not None:
                return jnp.moveaxis(operand, dim, to)
            if i in broadcasts:
                return jnp.expand_dims(operand, to)
            return batching.broadcast(operand, mapped.size, to, mapped.explicit_mesh_axis)

        operands = map(align, range(len(dims)), operands, dims)
        params["axes"] = tuple(axis + (axis >= to) for axis in params["axes"])
        results = self._primitive.bind(*_match_varying_axes(list(operands)), **params)
        return results, [to] * len(results)


def _with_bound_precision(rule: Rule) -> Rule:
    """Runs `rule` under the `jax.default_matmul_precision` that the op was called with.

    JAX may call a rule after the caller's context manager has exited.
    """

    def restored(*arguments: Any, precision: str | None, **params: Any) -> Any:
        with jax.default_matmul_precision(precision):
            return rule(*arguments, **params)

    return restored


def same_shape(x: Any, *others: Any, **settings: Any) -> list[tuple[int, ...]]:
    """The `result_shapes` of an op whose one result is shaped like its first operand."""
    return [x.shape]


def shape_of_like(
    g: Any, other: Any, like: Any, *rest: Any, **settings: Any
) -> list[tuple[int, ...]]:
    """The `result_shapes` of a product's gradient, whose third operand is its `like`."""
    return [like.shape]


def with_others_fixed(function: Rule, operands: Sequence[Any], chosen: list[int]) -> Rule:
    """Returns `function` as a function of the `chosen` operands, with the others fixed."""

    def restricted(*values: Array) -> Any:
        given = dict(zip(chosen, values, strict=True))
        return function(*(given.get(i, operand) for i, operand in enumerate(operands)))

    return restricted


def _match_varying_axes(arrays: list[Array]) -> list[Array]:
    """Inside `shard_map`, makes all arrays vary over the same mesh axes.

    The transpose of that cast is the `psum` that their gradients need.
    """
    varying = [jax.typeof(a).manual_axis_type.varying for a in arrays]
    union = frozenset().union(*varying)
    return [
        a if own == union else lax.pcast(a, tuple(union - own), to="varying")
        for a, own in zip(arrays, varying, strict=True)
    ]
