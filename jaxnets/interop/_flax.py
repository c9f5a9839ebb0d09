"""Converts between jaxnets layers and Flax NNX modules. See docs/interop.md.

Each conversion unwraps the result of the other instead of wrapping it again.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from jax import Array

from jaxnets._trees import is_key
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._base import FrozenState, Layer, Params, State
from jaxnets.layers._checks import check_key, check_mask, check_model
from jaxnets.layers._composite import Composite
from jaxnets.layers._paths import layers_of, subtree
from jaxnets.layers._registry import built_in

Builder = Callable[[nnx.Rngs], nnx.Module]
Path = tuple[str, ...]
_SEEDS = itertools.count(0, -1)  # for modules without `rngs`; users' own seeds count upwards


def to_flax(
    model: Layer, params: Params, state: State | None = None, *, rngs: nnx.Rngs | None = None
) -> nnx.Module:
    """Returns `model` as a Flax NNX module, called as `module(x, mask=None, **keywords)`.

    `x`, `mask`, the keywords and the output are those of `model.apply`. Parameters become
    `nnx.Param` and state becomes `nnx.BatchStat`, with the same shapes. Like Flax's own modules,
    the result starts in training mode, and `.train()` and `.eval()` switch modes. Dropout draws
    from the `dropout` stream of `rngs`. By default, each module gets a seed of its own.

    `from_flax` is the inverse. A model that `from_flax` made becomes a module of its original class
    again.
    """
    check_model(model)
    rngs = nnx.Rngs(next(_SEEDS)) if rngs is None else rngs
    if isinstance(model, FromFlax):
        return model._merge(params, state, rngs["dropout"](), training=True)
    return ToFlax(model, params, state or {}, rngs)


def from_flax(
    module: nnx.Module | Builder, *, output_mask: Callable[[Array], Array | None] | None = None
) -> Checkpoint:
    """Returns an NNX module as a `Checkpoint`, which unpacks to `model, params, state`.

    `module` is an `nnx.Module`, which is not mutated, or a function from `nnx.Rngs` to one. A
    module does not keep its initialisers, so `model.init` and `model.init_state` raise unless you
    pass a function.

    `model.apply(params, x, mask=mask)` takes and returns the same shapes as the module. A mask has
    the leading axes of `x`, such as `(batch, time)` for `(batch, time, features)`. If the output's
    mask differs from the input's, pass `output_mask`, a function from the input's mask to the
    output's. It returns None if the output has no mask.

    `params` holds the module's `nnx.Param` arrays, and `state` holds its other arrays except for
    its random streams, which are derived from the key passed to `apply_train`. `jn.save` refuses
    the model, because it is defined by code.
    """
    build = None
    if not isinstance(module, nnx.Module) and callable(module) and not isinstance(module, type):
        build, module = module, module(nnx.Rngs(0))
    if not isinstance(module, nnx.Module):
        raise TypeError(f"from_flax: expected an nnx.Module, or a function to one, got {module!r}")
    if isinstance(module, ToFlax) and output_mask is None:
        return Checkpoint(module.model, _values_of(module.params), _values_of(module.state))
    model = FromFlax(ModuleStructure.of(module), build, output_mask)
    return Checkpoint(model, _arrays_of(module, "params"), _arrays_of(module, "state"))


class ToFlax(nnx.Module):
    """The NNX module that `to_flax` returns: a jaxnets layer together with its arrays."""

    def __init__(self, model: Layer, params: Params, state: State, rngs: nnx.Rngs) -> None:
        self.model = nnx.static(model)
        self.params = nnx.data(jax.tree.map(lambda a: nnx.Param(jnp.asarray(a)), params))
        self.state = nnx.data(jax.tree.map(lambda a: nnx.BatchStat(jnp.asarray(a)), state))
        # Each call mutates the stream, which a jitted function may not do to a module that it
        # closes over. So a model that needs no randomness gets no stream.
        self.rngs = nnx.data(rngs["dropout"].fork() if _may_need_key(model) else None)
        self.deterministic = self.use_running_average = False  # what `train` and `eval` set

    def __call__(self, x: Any, *, mask: Array | None = None, **extra: Any) -> Any:
        params, state = _values_of(self.params), _values_of(self.state)
        if state and self.deterministic != self.use_running_average:
            raise ValueError(
                f"{self.model!r}: expected deterministic and use_running_average to be equal, as "
                "dropout and statistics switch together. Call .train() or .eval()."
            )
        if self.deterministic or self.rngs is None:
            return self.model.apply(params, x, mask=mask, state=state, **extra)
        key = self.rngs()
        y, state = self.model.apply_train(params, x, key=key, mask=mask, state=state, **extra)
        jax.tree.map(lambda old, new: old.set_value(new), self.state, state, is_leaf=_is_variable)
        return y

    def set_view(
        self, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        """Sets the mode. `nnx.view` calls this method."""
        if deterministic is not None:
            self.deterministic = deterministic
        if use_running_average is not None:
            self.use_running_average = use_running_average


def _may_need_key(model: Layer) -> bool:
    """Returns False only if `apply_train` is certain to compute the same as `apply`."""
    layers = layers_of(model).values()
    unknown = (isinstance(layer, Composite) and not layer._is_built_in for layer in layers)
    return model._has_training_mode or any(unknown)


@dataclasses.dataclass(frozen=True)
class ModuleStructure:
    """The structure of an NNX module, without its arrays."""

    name: str
    leaves: tuple[tuple[str, Path, tuple[int, ...]], ...]  # role, path and shape
    # Compared but not hashed, because Flax lets a module's settings be lists and dicts.
    graph: Any = dataclasses.field(hash=False)
    structure: Any = dataclasses.field(hash=False)

    @classmethod
    def of(cls, module: nnx.Module) -> "ModuleStructure":
        graph, variables = nnx.split(module)
        leaves = tuple((role, path, jnp.shape(a)) for role, path, a in _leaves_of(variables))
        return cls(type(module).__name__, leaves, graph, jax.tree.structure(variables))

    def shapes(self, part: str) -> dict[Path, tuple[int, ...]]:
        return {path: shape for role, path, shape in self.leaves if role == part}


@built_in  # so that `jn.save` says what it cannot save, instead of asking for a registration
@dataclasses.dataclass(frozen=True, repr=False)
class FromFlax(Layer):
    """The layer that `from_flax` returns, which rebuilds the NNX module for each call."""

    module: ModuleStructure
    build: Builder | None = None
    mask_rule: Callable[[Array], Array | None] | None = None

    def __repr__(self) -> str:
        return f"FromFlax({self.module.name})"

    def init(self, key: Array) -> Params:
        return self._new("params", key)

    def init_state(self) -> State:
        return self._new("state", jax.random.key(0))

    def apply(
        self,
        params: Params,
        x: Any,
        *,
        mask: Array | None = None,
        state: State | None = None,
        **extra: Any,
    ) -> Any:
        return self._run(params, state, jax.random.key(0), False, x, mask, extra)[0]

    def apply_train(
        self,
        params: Params,
        x: Any,
        *,
        key: Array,
        mask: Array | None = None,
        state: State | None = None,
        **extra: Any,
    ) -> tuple[Any, State]:
        y, module = self._run(params, state, check_key(self, key), True, x, mask, extra)
        # Variables that the call added to the module are dropped.
        return y, _arrays_of(module, "state", self.module.shapes("state"))

    def output_mask(self, mask: Array | None) -> Array | None:
        return mask if mask is None or self.mask_rule is None else self.mask_rule(mask)

    def _new(self, part: str, key: Array) -> dict[str, Any]:
        if not self.module.shapes(part):
            return {}
        if self.build is None:
            raise TypeError(
                f"{self!r}: cannot make new {part}, since a Flax module does not keep its "
                f"initialisers. Pass the {part} that from_flax returned, or give from_flax a "
                f"function: from_flax(lambda rngs: {self.module.name}(..., rngs=rngs))."
            )
        return _arrays_of(self.build(nnx.Rngs(key)), part)

    def _merge(self, params: Params, state: State | None, key: Array, training: bool) -> Any:
        """Builds a module from these arrays, with its random streams derived from `key`."""
        given = self._flatten("params", params) | self._flatten("state", state)
        if not is_key(key):
            key = jax.random.wrap_key_data(key)

        def leaf(number: int, role: str, path: Path, shape: tuple[int, ...]) -> Any:
            if role == "key":
                return jax.random.split(jax.random.fold_in(key, number), shape)
            return jnp.zeros(shape, jnp.uint32) if role == "count" else jnp.asarray(given[path])

        leaves = [leaf(number, *entry) for number, entry in enumerate(self.module.leaves)]
        module = nnx.merge(self.module.graph, self.module.structure.unflatten(leaves))
        (module.train if training else module.eval)()
        for path, inner in nnx.iter_modules(module) if training else ():
            if isinstance(subtree(state or {}, "/".join(map(str, path))), FrozenState):
                inner.set_attributes(use_running_average=True, raise_if_not_found=False)
        return module

    def _flatten(self, part: str, tree: Any) -> dict[Path, Any]:
        arrays = {_path_of(keys): array for keys, array in jax.tree.leaves_with_path(tree)}
        shapes = self.module.shapes(part), {path: jnp.shape(a) for path, a in arrays.items()}
        expected, got = ({"/".join(path): shape for path, shape in s.items()} for s in shapes)
        if got != expected:
            raise ValueError(
                f"{self!r}: expected {part} {expected}, got {got or None}. "
                f"Pass the {part} that from_flax or training returned."
            )
        return arrays

    def _run(
        self, params: Params, state: Any, key: Array, training: bool, x: Any, mask: Any, extra: Any
    ) -> tuple[Any, nnx.Module]:
        streams_key, call_key = jax.random.split(key)
        module = self._merge(params, state, streams_key, training)
        keywords = {"rngs": nnx.Rngs(call_key)} if _takes_rngs(module) else {}
        if mask is None:
            return module(x, **keywords | extra), module
        mask = jnp.asarray(mask)
        x = jax.tree.map(lambda array: self._zero_padding(array, mask), x)
        ndim = min(jnp.ndim(jax.tree.leaves(x)[0]), mask.ndim + 1)
        return _with_mask(module, mask, ndim)(x, **keywords | extra), module

    def _zero_padding(self, x: Any, mask: Array) -> Array:
        check_mask(self, mask, jnp.shape(x)[: mask.ndim])
        kept = jnp.expand_dims(mask, range(mask.ndim, jnp.ndim(x)))
        return jnp.where(kept, x, jnp.zeros_like(x))


def _takes_rngs(module: Any) -> bool:
    call = type(module).__call__
    return "rngs" in inspect.signature(call).parameters or call is nnx.Sequential.__call__


def _with_mask(module: Any, mask: Array, ndim: int) -> Any:
    """Returns a function that calls `module` with the mask, if it has a way to take one.

    The mask is for inputs with at least `ndim` axes. It does not apply once a layer has pooled
    an axis away, or changed its length.
    """
    call = type(module).__call__
    if call is nnx.Sequential.__call__:
        return nnx.Sequential(*(_with_mask(layer, mask, ndim) for layer in module.layers))
    is_built_in = call in (nnx.MultiHeadAttention.__call__, nnx.BatchNorm.__call__)
    is_users = isinstance(module, nnx.Module) and not call.__module__.startswith("flax.")
    if not (is_built_in or (is_users and "mask" in inspect.signature(call).parameters)):
        return module

    def masked(*inputs: Any, rngs: Any = None, **keywords: Any) -> Any:
        shape = jnp.shape(jax.tree.leaves((inputs, keywords))[0])
        own = {"rngs": rngs} if rngs is not None and _takes_rngs(module) else {}
        if len(shape) >= ndim and shape[: mask.ndim] == mask.shape:
            own["mask"] = mask
            # Flax's built-in modules expect other mask shapes, and could broadcast ours wrongly.
            if call is nnx.MultiHeadAttention.__call__:
                own["mask"] = mask[..., None, None, :]
            elif call is nnx.BatchNorm.__call__:
                own["mask"] = jnp.expand_dims(mask, range(mask.ndim, len(shape)))
        return module(*inputs, **own | keywords)

    return masked


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _values_of(variables: Any) -> Any:
    return jax.tree.map(lambda variable: variable.get_value(), variables, is_leaf=_is_variable)


def _leaves_of(variables: nnx.State[Any, Any]) -> Iterator[tuple[str, Path, Any]]:
    """Yields the role, path and value of each leaf, in the order of `jax.tree.leaves`."""
    roles = {nnx.Param: "params", nnx.RngKey: "key", nnx.RngCount: "count"}
    for outer, node in jax.tree.leaves_with_path(variables, is_leaf=_is_variable):
        role = next((role for kind, role in roles.items() if isinstance(node, kind)), "state")
        for inner, array in jax.tree.leaves_with_path(node):  # inner[0] is a variable's ".value"
            yield role, _path_of((*outer, *inner[1:])), array


def _path_of(keys: Any) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _arrays_of(module: nnx.Module, part: str, only: Any = None) -> dict[str, Any]:
    """Returns a module's `"params"` or `"state"` as nested dicts. `only` lists paths to keep."""
    arrays = {path: array for role, path, array in _leaves_of(nnx.state(module)) if role == part}
    return traverse_util.unflatten_dict(arrays if only is None else {p: arrays[p] for p in only})
