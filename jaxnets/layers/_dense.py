"""Affine layers, and stacks of them."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnets.layers._activation import as_layer
from jaxnets.layers._arrays import Initializer, check_initializer, initial_weights, to_common_dtype
from jaxnets.layers._base import OPTIONAL, Layer, Params, State
from jaxnets.layers._checks import (
    MOST_LAYERS,
    check_input,
    check_limit,
    check_mask,
    check_number,
    check_sizes,
    unpack,
)
from jaxnets.layers._composite import Composite, numbered
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._registry import built_in
from jaxnets.layers._run import Run
from jaxnets_kernels import add_bias, project


@built_in
@dataclasses.dataclass(frozen=True)
class Dense(Layer):
    """Computes `x @ weight + bias`: `(..., inputs) -> (..., outputs)`.

    The weight is `(inputs, outputs)`. The bias starts as zeros, and `bias=False` leaves it out.
    `initializer` says how the weight is drawn, and is one of:

    - `lecun`, `he` or `glorot` paired with `uniform` or `normal`, as in `"he_normal"`;
    - `"orthogonal"` or `"zeros"`;
    - a number, which is the standard deviation of a normal distribution;
    - a function of `(key, shape, dtype)`, like those of `jax.nn.initializers`.
    """

    inputs: int
    outputs: int
    bias: bool = dataclasses.field(default=True, kw_only=True)
    initializer: Initializer = dataclasses.field(
        default="lecun_uniform", kw_only=True, metadata=OPTIONAL
    )

    def __post_init__(self) -> None:
        check_sizes(self, "inputs", "outputs")
        check_initializer(self)

    def init(self, key: Array) -> Params:
        weight = initial_weights(key, (self.inputs, self.outputs), self.initializer)
        bias = {"bias": jnp.zeros(self.outputs, jnp.float32)} if self.bias else {}
        return {"weight": weight} | bias

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        x, arrays = check_input(self, x, None, self.inputs), self._unpack(params)
        return project(*to_common_dtype(x, *arrays), mask=check_mask(self, mask, x.shape[:-1]))

    def _affine(self, params: Params) -> tuple[Array, Array | None]:
        """Returns the weight and the bias in floating point, as `Int8Dense` and `LoRA` also do."""
        weight, *bias = self._unpack(params)
        return weight, bias[0] if bias else None

    def _unpack(self, params: Params) -> list[Array]:
        bias = {"bias": (self.outputs,)} if self.bias else {}
        return unpack(self, params, "params", weight=(self.inputs, self.outputs), **bias)


@built_in
@dataclasses.dataclass(frozen=True)
class Bias(Layer):
    """Adds a learned vector: `(..., features) -> (..., features)`."""

    features: int

    def __post_init__(self) -> None:
        check_sizes(self, "features")

    def init(self, key: Array) -> Params:
        return {"bias": jnp.zeros(self.features, jnp.float32)}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        x = check_input(self, x, mask, self.features)
        return add_bias(*to_common_dtype(x, *unpack(self, params, bias=(self.features,))))


@built_in
@dataclasses.dataclass(frozen=True)
class MLP(Composite):
    """Applies dense layers with activations between them: `(..., sizes[0]) -> (..., sizes[-1])`.

    - `sizes` has the input's width, and then each layer's.
    - `activation` is a name that `Activation` takes, or a layer. The last layer has none.
    - `dropout` is the dropout rate after each activation.
    - `initializer` is as for `Dense`.

    The parameters are those of the equivalent `Sequential`.

    >>> import jax
    >>> model = MLP([18, 64, 3], activation="softsign")
    >>> model.apply(model.init(jax.random.key(0)), jnp.ones((5, 18))).shape
    (5, 3)
    """

    sizes: Sequence[int]
    activation: str | Layer = "relu"
    dropout: float = dataclasses.field(default=0.0, kw_only=True)
    initializer: Initializer = dataclasses.field(
        default="lecun_uniform", kw_only=True, metadata=OPTIONAL
    )

    def __post_init__(self) -> None:
        if not hasattr(self.sizes, "__len__") or len(self.sizes) < 2:
            raise ValueError(f"MLP: expected a list of two or more sizes, got {self.sizes!r}")
        object.__setattr__(self, "sizes", tuple(self.sizes))
        check_limit(self, "the number of sizes", len(self.sizes), MOST_LAYERS)
        check_number(self, "dropout", 0, 1)
        _ = self._children  # building the children checks the other settings

    def children(self) -> dict[str, Layer]:
        between = [as_layer(self.activation)]
        if self.dropout > 0:
            between.append(Dropout(self.dropout))
        layers: list[Layer] = []
        for inputs, outputs in itertools.pairwise(self.sizes):
            if layers:
                layers += between
            layers.append(Dense(inputs, outputs, initializer=self.initializer))
        return numbered(layers)


@built_in
@dataclasses.dataclass(frozen=True)
class GatedMLP(Composite):
    """Computes `down(activation(gate(x)) * up(x))`: `(..., features) -> (..., features)`.

    - `hidden` is the width that the dense layers `gate` and `up` give.
    - `activation` is a name that `Activation` takes, or a layer. The default makes this SwiGLU, and
      `"gelu"` makes it GEGLU.
    - `dropout` is the dropout rate on the product.
    - `bias` gives each of the three dense layers a bias.
    """

    features: int
    hidden: int
    activation: str | Layer = "silu"
    _: dataclasses.KW_ONLY
    dropout: float = 0.0
    bias: bool = True

    def __post_init__(self) -> None:
        check_sizes(self, "features", "hidden")
        check_number(self, "dropout", 0, 1)
        _ = self._children  # building the children checks the activation

    def children(self) -> dict[str, Layer]:
        widening = Dense(self.features, self.hidden, bias=self.bias)
        return {
            "0_gate": widening,
            "1_activation": as_layer(self.activation),
            "2_up": widening,
            "3_dropout": Dropout(self.dropout),
            "4_down": Dense(self.hidden, self.features, bias=self.bias),
        }

    def forward(self, run: Run, x: Any, mask: Array | None) -> Array:
        gated = run.chain(["0_gate", "1_activation"], x, mask) * run("2_up", x, mask)
        return run("4_down", run("3_dropout", gated), mask)
