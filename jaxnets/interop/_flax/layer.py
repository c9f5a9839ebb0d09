"""An NNX module, without its arrays, as one of our layers."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxnets._trees import is_key
from jaxnets.interop._flax.variables import Path, leaves_of, names, part_of
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_key, check_mask
from jaxnets.layers._registry import register

Builder = Callable[[nnx.Rngs], nnx.Module]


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
