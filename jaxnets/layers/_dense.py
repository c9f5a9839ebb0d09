"""Affine layers, and stacks of them."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets.layers._activation import as_layer
from jaxnets.layers._arrays import Initializer, check_initializer, in_one_dtype, initial_weights
from jaxnets.layers._base import OPTIONAL, Layer, Params, State
from jaxnets.layers._checks import check_input, check_mask, check_number, check_sizes, unpack
from jaxnets.layers._composite import Composite, numbered
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._registry import register
from jaxnets.layers._run import Run
from jaxnets_kernels._affine import add_bias, project
from jaxnets_kernels._dense_stack import Step
from jaxnets_kernels._packing import find_packed


@register
@dataclasses.dataclass(frozen=True)
class Dense(Layer):
    """`x @ weight + bias`: `(..., inputs) -> (..., outputs)`. The weight is `(inputs, outputs)`.

    Args:
        inputs: The input's width.
        outputs: The output's.
        bias: Whether to add one. It starts as zeros.
        initializer: Of the weight: `"lecun_uniform"`, `"he_normal"` and the other pairings of
            `lecun`, `he` or `glorot` with `uniform` or `normal`; `"orthogonal"`; `"zeros"`; the
            standard deviation of a normal; or a function like those of `jax.nn.initializers`.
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
        mask, packed = check_mask(self, mask, x.shape[:-1]), find_packed(arrays)
        x, *arrays = in_one_dtype(x, *arrays)
        return project(x, *arrays, mask=mask, packed=packed if x.dtype == jnp.float32 else None)

    def _steps(self, params: Params, state: State | None) -> list[Step]:
        arrays = self._unpack(params)
        zeros = [] if self.bias else [np.zeros(self.outputs, np.float32)]
        return [Step("dense", (*arrays, *zeros), packed=find_packed(arrays))]

    def _affine(self, params: Params) -> tuple[Array, Array | None]:
        """The weight and the bias, in floating point."""
        weight, *bias = self._unpack(params)
        return weight, bias[0] if bias else None

    def _unpack(self, params: Params) -> list[Array]:
        bias = {"bias": (self.outputs,)} if self.bias else {}
        return unpack(self, params, "params", weight=(self.inputs, self.outputs), **bias)


@register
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
        return add_bias(*in_one_dtype(x, *unpack(self, params, bias=(self.features,))))


@register
@dataclasses.dataclass(frozen=True)
class MLP(Composite):
    """Dense layers with an activation between them: `(..., sizes[0]) -> (..., sizes[-1])`.

    The last layer is linear. The parameters are those of the equivalent `Sequential`.

    Args:
        sizes: The input's width, then each layer's.
        activation: A name that `Activation` takes, or a layer.
        dropout: The rate after each activation.
        initializer: As for `Dense`.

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

    _steps = Composite._steps_in_turn

    def __post_init__(self) -> None:
        if not hasattr(self.sizes, "__len__") or len(self.sizes) < 2:
            raise ValueError(f"MLP: expected a list of two or more sizes, got {self.sizes!r}")
        object.__setattr__(self, "sizes", tuple(self.sizes))
        check_number(self, "dropout", 0, 1)
        _ = self._children  # they check the other settings

    def children(self) -> dict[str, Layer]:
        between = [as_layer(self.activation), *[Dropout(self.dropout)] * (self.dropout > 0)]
        dense = (
            Dense(*pair, initializer=self.initializer) for pair in itertools.pairwise(self.sizes)
        )
        return numbered([layer for one in dense for layer in (*between, one)][len(between) :])


@register
@dataclasses.dataclass(frozen=True)
class GatedMLP(Composite):
    """`down(activation(gate(x)) * up(x))`: `(..., features) -> (..., features)`.

    Args:
        features: The width of the input and the output.
        hidden: The inner width.
        activation: A name that `Activation` takes, or a layer: SwiGLU by default, or GEGLU.
        dropout: The rate on the product.
        bias: Whether the three dense layers have one.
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
        _ = self._children  # they check the activation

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
