"""Layers made of layers."""

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
from jax import Array

from jaxnets.layers._base import (
    ANY_KEYWORD,
    BUILT_IN,
    NO_EFFECT,
    OPTIONAL,
    Layer,
    Params,
    State,
    keywords_of,
    untyped_signature,
    warn_if_training,
)
from jaxnets.layers._checks import check_key
from jaxnets.layers._meshes import on_any_mesh
from jaxnets.layers._pass import current_pass, in_pass, rewritten
from jaxnets.layers._run import CACHED, Run, carries_for_children, check_keywords


def numbered(layers: Sequence[Layer]) -> dict[str, Layer]:
    """Names layers by position, padded with zeros so that the names sort in order."""
    digits = len(str(len(layers) - 1))
    return {f"{i:0{digits}}": layer for i, layer in enumerate(layers)}


@dataclasses.dataclass(frozen=True, eq=False)
class Composite(Layer):
    """A composite is a layer made of other layers, its children.

    Subclass it and write `forward`, which serves both `apply` and `apply_train`. Each child's
    parameters and state are kept under the child's name. To give the composite arrays of its own,
    extend `init` or `init_state`, as in `super().init(key) | {"gate": ...}`.

    >>> import dataclasses, jax.numpy as jnp, jaxnets as jn
    >>> @dataclasses.dataclass(frozen=True)
    ... class Siamese(Composite):
    ...     tower: Layer
    ...     def forward(self, run, x, mask):
    ...         return ((run("tower", x[0]) - run("tower", x[1])) ** 2).sum(-1)
    >>> model, x = Siamese(jn.MLP([3, 8, 2])), jnp.ones((5, 3))
    >>> model.apply(model.init(jax.random.key(0)), (x, x)).shape
    (5,)
    """

    # The (name, layer) pairs by which `jn.replace` overrides what a custom `children()` returns.
    _replaced: tuple[Any, ...] = dataclasses.field(default=(), init=False, metadata=OPTIONAL)

    # The names of the children that `jn.remat` has marked. They change no result.
    _recomputed: tuple[str, ...] = dataclasses.field(
        default=(), init=False, repr=False, metadata=OPTIONAL | NO_EFFECT
    )

    _is_composite = True

    def children(self) -> dict[str, Layer]:
        """Returns the child layers by name, in order; by default, the fields that hold layers.

        A field `blocks` that holds a tuple of layers gives `blocks_0`, `blocks_1` and so on.
        """
        return {name: layer for name, (layer, _, _) in self._layers_in_fields().items()}

    @untyped_signature
    def forward(self, run: Run, x: Any, mask: Any, **keywords: Any) -> Any:
        """Computes the output, whose shape each class states. By default it chains the children.

        `run(name, x, mask)` applies a child with its own parameters and state, and a fresh key. Any
        further parameter of an override becomes a keyword that `apply` and `apply_train` take.
        """
        return run.chain(run.children, x, mask, **keywords)

    def init(self, key: Array) -> Params:
        children = enumerate(self._children.items())
        return {name: layer.init(jax.random.fold_in(key, i)) for i, (name, layer) in children}

    def init_state(self) -> State:
        states = {name: layer.init_state() for name, layer in self._children.items()}
        return {name: state for name, state in states.items() if state}

    @on_any_mesh
    def apply(
        self,
        params: Params,
        x: Any,
        *,
        mask: Array | None = None,
        state: State | None = None,
        **extra: Any,
    ) -> Any:
        run, context = self._begin(params, state, None), current_pass()
        if context.layer is not self:
            warn_if_training(self)
            return rewritten(lambda: self._run_forward(run, x, mask, extra), extra)
        if context.training:  # a shallow copy shares the training run's state and key counts
            run = copy.copy(context.training)
            run.params = params
        run._watch, run._prefix, run.carry = context.watch, context.prefix, context.carry
        return self._run_forward(run, x, mask, extra)

    @on_any_mesh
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
        def train() -> tuple[Any, State]:
            run = self._begin(params, state, check_key(self, key))
            if not self._overrides("apply") or self._overrides("apply_train"):
                return self._run_forward(run, x, mask, extra), run.state
            # Train through the subclass's `apply`, so that training and inference compute the same
            # function. Its call of `super().apply` finds this run in the context.
            with in_pass(layer=self, training=run, trained_by_apply=self):
                return self.apply(params, x, mask=mask, state=state, **extra), run.state

        return rewritten(train, extra)

    def init_carry(self, batch_shape: tuple[int, ...], length: int, dtype: Any = "float32") -> Any:
        """Returns the carry that `run` starts from, a nested dict of arrays `(*batch_shape, ...)`.

        It holds each causal attention's cache of keys and values, in `dtype` and with room for
        `length` steps; each recurrent layer's carry; and each position layer's count of steps.
        """
        carry: dict[str, Any] = {}
        for name, layer in self._children.items():
            child: Any = layer
            if layer._mixes_steps:
                raise ValueError(
                    f"{layer!r}: it reads several steps and has no carry to remember them. "
                    "Pass whole sequences to apply, or generate with cache=False."
                )
            if carries_for_children(layer):
                carry[name] = child.init_carry(batch_shape, length, dtype)
            elif hasattr(layer, "run") and hasattr(layer, "init_carry"):
                carry[name] = child.init_carry(batch_shape)
        return {name: own for name, own in carry.items() if jax.tree.leaves(own)}

    @on_any_mesh
    def run(
        self,
        params: Params,
        x: Any,
        *,
        carry: Any,
        mask: Array | None = None,
        state: State | None = None,
        **keywords: Any,
    ) -> tuple[Any, Any]:
        """Applies the model to the next steps of a sequence, and returns the outputs and new carry.

        `x` is `(..., time, ...)`. The outputs are those that `apply` gives for these steps in the
        whole sequence. `carry` comes from `init_carry` or the previous call, and its shapes never
        change.
        """
        if not current_pass().is_stepwise:
            expected: Any = jax.tree.structure(jax.eval_shape(lambda: self.init_carry((), 1)))
            if jax.tree.structure(carry) != expected:
                raise ValueError(
                    f"{self!r}: expected its own carry, got a {type(carry).__name__} of other "
                    "entries. Pass init_carry(batch_shape, length), or what the last call returned."
                )

        def advance() -> tuple[Any, Any]:
            with in_pass(layer=self, carry=(new := dict(carry)), is_stepwise=True):
                return self.apply(params, x, mask=mask, state=state, **keywords), new

        return rewritten(advance, keywords)

    def output_mask(self, mask: Array | None) -> Array | None:
        """Returns the mask after it has passed through each child in turn.

        Override this if `forward` changes the mask in another way. Without an override, an
        enclosing container keeps the input's mask for an output of the same leading shape.
        """
        if self._guesses_mask and not hasattr(mask, "shape"):
            return None
        for layer in self._children.values():
            mask = layer.output_mask(mask)
        return mask

    def _run_forward(self, run: Run, x: Any, mask: Any, keywords: dict[str, Any]) -> Any:
        if keywords:
            check_keywords(self, keywords)
            run._forwarded_keywords = keywords.keys() - keywords_of(type(self).forward, 4)
        with in_pass():  # calling a layer's `apply` in `forward` is deliberate
            return self.forward(run, x, mask, **keywords)

    def _begin(self, params: Params, state: State | None, key: Array | None) -> Run:
        """Checks the keys of `params` and starts a pass. With a PRNG key it is a training pass."""
        names = self._children.keys()
        given = params.keys() if isinstance(params, Mapping) else None
        if given is None or not (
            given == names or (given > names and self._allows_extra_params(given - names))
        ):
            got = type(params).__name__ if given is None else list(given)
            raise ValueError(
                f"{self!r}: expected params with keys {list(names)}, got {got}. "
                "Pass model.init(key), or the params that training or loading returned."
            )
        return Run(self, params, state, key)

    def _allows_extra_params(self, names: set[str]) -> bool:
        """Whether the parameters may have these entries, which belong to no child."""
        return self._overrides("init")

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Composite, method)

    def _layers_in_fields(self) -> dict[str, tuple[Layer, str, int | None]]:
        """Maps each default child's name to its layer, its field, and its index if in a tuple."""
        held: dict[str, tuple[Layer, str, int | None]] = {}
        for name in (field.name for field in dataclasses.fields(self)):
            value = getattr(self, name)
            if isinstance(value, Layer):
                held[name] = value, name, None
            elif isinstance(value, tuple | list):
                layers = ((i, item) for i, item in enumerate(value) if isinstance(item, Layer))
                held |= {f"{name}_{i}": (layer, name, i) for i, layer in layers}
        return held

    def _with_child(self, name: str, layer: Layer) -> Self:
        """Returns a copy with `layer` in place of the child `name`."""
        if self._overrides("children"):
            original, wanted = self.children(), dict(self._replaced) | {name: layer}
            changed = ((key, new) for key, new in sorted(wanted.items()) if new != original[key])
            return self._with(_replaced=tuple(changed))
        _, field, place = self._layers_in_fields()[name]
        old = getattr(self, field)
        return self._with(
            **{field: layer if place is None else (*old[:place], layer, *old[place + 1 :])}
        )

    def _with(self, **fields: Any) -> Self:
        """Returns a modified copy. Unlike `dataclasses.replace`, it allows a custom `__init__`."""
        changed = copy.copy(self)
        for name, value in fields.items():
            object.__setattr__(changed, name, value)
        return changed

    @functools.cached_property
    def _children(self) -> dict[str, Layer]:
        children = dict(self.children()) | dict(self._replaced)
        for name, layer in children.items():
            if not (isinstance(name, str) and "/" not in name and isinstance(layer, Layer)):
                raise TypeError(
                    f"{type(self).__name__}: expected children() to give layers under names "
                    f"without '/', got {name!r}: {layer!r}"
                )
        return children

    def __getstate__(self) -> Any:
        """Drops the cached children, because a copy may be given other settings."""
        for name in CACHED:
            vars(self).pop(name, None)
        return super().__getstate__()

    @property
    def _keywords(self) -> frozenset[str]:
        named = keywords_of(type(self).forward, 4)
        inner = [child._keywords for child in self._children.values() if ANY_KEYWORD in named]
        return ((named | super()._keywords) - {ANY_KEYWORD}).union(*inner)

    @property
    def _has_training_mode(self) -> bool:
        inner = (child._has_training_mode for child in self._children.values())
        return self._overrides("apply_train") or any(inner)

    @property
    def _is_all_built_in(self) -> bool:
        return self._is_built_in and all(a._is_all_built_in for a in self._children.values())

    @property
    def _shares_input_type(self) -> bool:
        """Whether it is known to take only the kind of input that its first child takes."""
        return self._is_built_in

    @property
    def _guesses_mask(self) -> bool:
        """Whether `output_mask` assumes that a user's `forward` runs each child once, in order."""
        if next(base for base in type(self).__mro__ if "output_mask" in vars(base)) not in BUILT_IN:
            return False
        inner = (child._guesses_mask for child in self._children.values())
        return not self._is_built_in or any(inner)


BUILT_IN.add(Composite)
