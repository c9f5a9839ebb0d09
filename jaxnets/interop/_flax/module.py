"""One of our layers, with its arrays, as an NNX module."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxnets.interop._flax.variables import is_variable, values
from jaxnets.layers._attention import MultiHeadAttention
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._composite import Composite
from jaxnets.layers._containers import Residual, Sequential
from jaxnets.layers._dense import MLP
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._transformer import TransformerBlock, TransformerEncoder

_DRAW_ONLY_IN_CHILDREN = (
    *(Sequential, Residual, MLP),
    *(MultiHeadAttention, TransformerBlock, TransformerEncoder),
)


class ToFlax(nnx.Module):
    """What `to_flax` returns."""

    def __init__(self, model: Layer, params: Params, state: State, rngs: nnx.Rngs) -> None:
        self.model = nnx.static(model)
        self.params = nnx.data(jax.tree.map(lambda a: nnx.Param(jnp.asarray(a)), params))
        self.state = nnx.data(jax.tree.map(lambda a: nnx.BatchStat(jnp.asarray(a)), state))
        # A stream changes at each call, which would bar even a Dense from closures under `jit`.
        self.rngs = nnx.data(rngs["dropout"].fork() if _has_training_mode(model) else None)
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


def _has_training_mode(layer: Layer) -> bool:
    """False only where `apply_train` is sure to be `apply`."""
    if isinstance(layer, Composite) and type(layer) in _DRAW_ONLY_IN_CHILDREN:
        return any(map(_has_training_mode, layer._children.values()))
    if type(layer) is Dropout:
        return layer.rate > 0
    return type(layer).apply_train is not Layer.apply_train
