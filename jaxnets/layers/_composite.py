"""The mechanism behind every layer that is made of named children."""

import abc
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array

from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_key
from jaxnets_kernels._dense_stack import Step, dense_stack, widths


def numbered(layers: Sequence[Layer]) -> dict[str, Layer]:
    """Names by position, padded with zeros so that they sort in order."""
    digits = len(str(len(layers) - 1))
    return {f"{i:0{digits}}": layer for i, layer in enumerate(layers)}


def steps_of(layer: Layer, params: Params, state: State | None) -> list[Step] | None:
    """`apply` as the steps of a dense stack, where the layer's class has `_steps` to say so.

    An inherited `_steps` does not count, since a subclass may have changed `apply`.
    """
    own = vars(type(layer)).get("_steps")
    return own(layer, params, state) if own else None


@dataclasses.dataclass(frozen=True)
class Pass:
    """One pass through a composite. Calling it applies a child, in training if there is a key."""

    children: dict[str, Layer]
    params: Params
    state: State  # gains the children's new states
    key: Array | None

    def __call__(self, name: str, x: Any, mask: Array | None = None, **extra: Any) -> Any:
        layer, params = self.children[name], self.params[name]
        given = {"mask": mask, "state": self.state.get(name), **extra}
        if self.key is None:
            with jax.named_scope(name):  # so that an export can say which layer it stopped at
                return layer.apply(params, x, **given)
        y, state = layer.apply_train(params, x, key=self.key_of(name), **given)
        if state:
            self.state[name] = state
        return y

    def with_mask(self, name: str, x: Any, mask: Array | None) -> tuple[Any, Array | None]:
        """A child's output, and the mask of that."""
        return self(name, x, mask), self.children[name].output_mask(mask)

    def key_of(self, name: str) -> Any:
        """A child's key; None at inference."""
        number = list(self.children).index(name)
        return None if self.key is None else jax.random.fold_in(self.key, number)

    def steps(self, name: str) -> list[Step] | None:
        given = self.children[name], self.params[name], self.state.get(name)
        return steps_of(*given) if self.key is None else None


class Composite(Layer):
    """Write `_children`, and `_forward` unless they simply follow one another."""

    @property
    @abc.abstractmethod
    def _children(self) -> dict[str, Layer]:
        """In the order of the network, which is also the order of their names."""

    def _forward(self, child: Pass, x: Any, mask: Array | None) -> Any:
        """At inference, a run of dense layers and activations goes to one fused op."""
        rest = list(child.children)
        while rest and mask is not None:  # it rules fusion out, until a layer ends it
            x, mask = child.with_mask(rest.pop(0), x, mask)
        steps = {name: child.steps(name) for name in rest}
        for _, (*names,) in itertools.groupby(steps, lambda name: steps[name] is None):
            run = [step for name in names for step in steps[name] or ()]
            if mask is None and len(run) > 1 and widths(run, x):
                x = dense_stack(x, run)
                continue
            for name in names:
                x, mask = child.with_mask(name, x, mask)
        return x

    def _steps_in_turn(self, params: Params, state: State | None) -> list[Step] | None:
        child = self._begin(params, state, None)
        steps = [child.steps(name) for name in child.children]
        return None if None in steps else [step for own in steps for step in own or ()]

    def _begin(self, params: Params, state: State | None, key: Array | None) -> Pass:
        children = self._children
        if not isinstance(params, Mapping) or params.keys() != children.keys():
            got = list(params) if isinstance(params, Mapping) else type(params).__name__
            raise ValueError(
                f"{self!r}: expected params with keys {list(children)}, got {got}. "
                "Pass model.init(key), or the params that training or loading returned."
            )
        return Pass(children, params, dict(state or {}), key)

    def init(self, key: Array) -> Params:
        children = enumerate(self._children.items())
        return {name: layer.init(jax.random.fold_in(key, i)) for i, (name, layer) in children}

    def init_state(self) -> State:
        states = {name: layer.init_state() for name, layer in self._children.items()}
        return {name: state for name, state in states.items() if state}

    def apply(
        self,
        params: Params,
        x: Any,
        *,
        mask: Array | None = None,
        state: State | None = None,
        **extra: Any,
    ) -> Any:
        return self._forward(self._begin(params, state, None), x, mask, **extra)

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
        child = self._begin(params, state, check_key(self, key))
        return self._forward(child, x, mask, **extra), child.state

    def output_mask(self, mask: Array | None) -> Array | None:
        for layer in self._children.values():
            mask = layer.output_mask(mask)
        return mask
