"""Converts between jaxnets layers and Flax NNX modules. See docs/interop.md."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from jax import Array

from jaxnets._trees import is_key
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_key, check_mask, check_model
from jaxnets.layers._composite import Composite
from jaxnets.layers._paths import walk
from jaxnets.layers._registry import register

Builder = Callable[[nnx.Rngs], nnx.Module]
Path = tuple[str, ...]


def to_flax(
    model: Layer, params: Params, state: State | None = None, *, rngs: nnx.Rngs | None = None
) -> nnx.Module:
    """`model` as a module, called as `module(x, mask=None, **keywords_of_apply)`.

    `x`, `mask` and the output have the shapes that they have in `model.apply`. Parameters become
    `nnx.Param` and state `nnx.BatchStat`, with their shapes kept. Like Flax's own modules it starts
    in training mode, and `.train()` and `.eval()` switch it. `from_flax` is the way back.

    Args:
        model: Any layer. One that `from_flax` made becomes a module of its first class again.
        params: Its parameters.
        state: Its state, if it has any.
        rngs: Seeds dropout, from the stream of that name; None for `nnx.Rngs(0)`.
    """
    check_model(model)
    rngs = nnx.Rngs(0) if rngs is None else rngs
    if isinstance(model, FromFlax):
        return model._merge(params, state, rngs["dropout"](), training=True)
    return ToFlax(model, params, state or {}, rngs)


def from_flax(
    module: nnx.Module | Builder, *, output_mask: Callable[[Array], Array | None] | None = None
) -> Checkpoint:
    """An NNX module as `model, params, state`. The module itself is left as it is.

    `model.apply(params, x, mask=mask)` takes and gives the shapes that the module does. A mask has
    the leading axes of `x`, such as `(batch, time)` for `(batch, time, features)`.

    `params` holds its `nnx.Param`s, and `state` its other arrays but for the random streams, which
    follow the key of `apply_train`. `jn.save` refuses the model, since it is defined by code.

    Args:
        module: A module; or a function from `nnx.Rngs` to one, without which `model.init` and
            `model.init_state` cannot know its initialisers, and raise.
        output_mask: The output's mask given the input's, if it differs; None ends the mask.
    """
    build = None
    if not isinstance(module, nnx.Module) and callable(module) and not isinstance(module, type):
        build, module = module, module(nnx.Rngs(0))
    if not isinstance(module, nnx.Module):
        raise TypeError(f"from_flax: expected an nnx.Module, or a function to one, got {module!r}")
    if isinstance(module, ToFlax) and output_mask is None:
        return Checkpoint(module.model, values(module.params), values(module.state))
    model = FromFlax(FlaxCode.of(module), build, output_mask)
    return Checkpoint(model, part_of(module, "params"), part_of(module, "state"))


class ToFlax(nnx.Module):
    """What `to_flax` returns."""

    def __init__(self, model: Layer, params: Params, state: State, rngs: nnx.Rngs) -> None:
        self.model = nnx.static(model)
        self.params = nnx.data(jax.tree.map(lambda a: nnx.Param(jnp.asarray(a)), params))
        self.state = nnx.data(jax.tree.map(lambda a: nnx.BatchStat(jnp.asarray(a)), state))
        # A stream changes at each call, which would bar even a Dense from closures under `jit`.
        self.rngs = nnx.data(rngs["dropout"].fork() if _may_draw(model) else None)
        self.deterministic = self.use_running_average = False  # what `train` and `eval` set

    def __call__(self, x: Any, *, mask: Array | None = None, **extra: Any) -> Any:
        params, state = values(self.params), values(self.state)
        if state and self.deterministic != self.use_running_average:
            raise ValueError(
                f"{self.model!r}: expected deterministic and use_running_average to be equal, as "
                "dropout and statistics switch together. Call .train() or .eval()."
            )
        if self.deterministic or self.rngs is None:
            return self.model.apply(params, x, mask=mask, state=state, **extra)
        key = self.rngs()
        y, state = self.model.apply_train(params, x, key=key, mask=mask, state=state, **extra)
        jax.tree.map(lambda old, new: old.set_value(new), self.state, state, is_leaf=is_variable)
        return y

    def set_view(
        self, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        """For `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic
        if use_running_average is not None:
            self.use_running_average = use_running_average


def _may_draw(model: Layer) -> bool:
    """False only where `apply_train` is sure to be `apply`."""
    layers = [model, *dict(walk(model)).values()]
    unknown = (isinstance(layer, Composite) and not layer._is_built_in for layer in layers)
    return model._has_training_mode or any(unknown)


@dataclasses.dataclass(frozen=True)
class FlaxCode:
    """A module without its arrays."""

    name: str
    leaves: tuple[tuple[str, Path, tuple[int, ...]], ...]  # role, path and shape
    # Compared but not hashed, because Flax lets a module's settings be lists and dicts.
    graph: Any = dataclasses.field(hash=False)
    structure: Any = dataclasses.field(hash=False)

    @classmethod
    def of(cls, module: nnx.Module) -> "FlaxCode":
        graph, variables = nnx.split(module)
        leaves = tuple((role, path, jnp.shape(array)) for role, path, array in leaves_of(variables))
        return cls(type(module).__name__, leaves, graph, jax.tree.structure(variables))

    def shapes(self, part: str) -> dict[Path, tuple[int, ...]]:
        return {path: shape for role, path, shape in self.leaves if role == part}


@register  # so that `jn.save` names what it cannot save, instead of asking for a registration
@dataclasses.dataclass(frozen=True, repr=False)
class FromFlax(Layer):
    """The model that `from_flax` returns."""

    module: FlaxCode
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
        return y, part_of(module, "state", self.module.shapes("state"))  # less any that it added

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
        return part_of(self.build(nnx.Rngs(key)), part)

    def _merge(self, params: Params, state: State | None, key: Array, training: bool) -> Any:
        """A new module with these arrays, and with its random streams drawn from `key`."""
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
        return module

    def _flatten(self, part: str, tree: Any) -> dict[Path, Any]:
        arrays = {names(keys): array for keys, array in jax.tree.leaves_with_path(tree)}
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
        held_key, passed_key = jax.random.split(key)
        module = self._merge(params, state, held_key, training)
        call = type(module).__call__
        takes = inspect.signature(call).parameters
        keywords: dict[str, Any] = {}
        if "rngs" in takes or call is nnx.Sequential.__call__:  # which hands it on
            keywords["rngs"] = nnx.Rngs(passed_key)
        if mask is not None:
            mask = jnp.asarray(mask)
            x = jax.tree.map(lambda array: self._zero_padding(array, mask), x)
            # Flax's own masks have other shapes than ours, which might broadcast the wrong way.
            if call is nnx.MultiHeadAttention.__call__:
                keywords["mask"] = mask[..., None, None, :]
            elif call is nnx.BatchNorm.__call__:
                keywords["mask"] = jnp.expand_dims(mask, range(mask.ndim, x.ndim))
            elif "mask" in takes and not call.__module__.startswith("flax."):
                keywords["mask"] = mask
        return module(x, **keywords | extra), module

    def _zero_padding(self, x: Any, mask: Array) -> Array:
        check_mask(self, mask, jnp.shape(x)[: mask.ndim])
        kept = jnp.expand_dims(mask, range(mask.ndim, jnp.ndim(x)))
        return jnp.where(kept, x, jnp.zeros_like(x))


def is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def values(variables: Any) -> Any:
    return jax.tree.map(lambda variable: variable.get_value(), variables, is_leaf=is_variable)


def leaves_of(variables: nnx.State[Any, Any]) -> Iterator[tuple[str, Path, Any]]:
    """The role, path and value of each leaf, in the order of `jax.tree.leaves`."""
    roles = {nnx.Param: "params", nnx.RngKey: "key", nnx.RngCount: "count"}
    for outer, node in jax.tree.leaves_with_path(variables, is_leaf=is_variable):
        role = next((role for kind, role in roles.items() if isinstance(node, kind)), "state")
        for inner, array in jax.tree.leaves_with_path(node):  # inner[0] is a variable's ".value"
            yield role, names((*outer, *inner[1:])), array


def names(keys: Any) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def part_of(module: nnx.Module, part: str, only: Any = None) -> dict[str, Any]:
    """A module's `"params"` or `"state"` as nested dicts; `only` lists the paths to keep."""
    arrays = {path: array for role, path, array in leaves_of(nnx.state(module)) if role == part}
    return traverse_util.unflatten_dict(arrays if only is None else {p: arrays[p] for p in only})
