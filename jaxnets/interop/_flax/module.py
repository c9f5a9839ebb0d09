"""One of our layers, with its arrays, as an NNX module."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxnets.interop._flax.variables import is_variable, values
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._composite import Composite
from jaxnets.layers._paths import walk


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
