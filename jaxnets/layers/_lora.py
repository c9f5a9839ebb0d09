"""A dense layer with a low-rank adapter, which `jn.lora` puts in its place."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnets.layers._base import NO_EFFECT, OPTIONAL, Layer, Params
from jaxnets.layers._checks import check_number, check_sizes
from jaxnets.layers._composite import Composite
from jaxnets.layers._dense import Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._int8 import Int8Dense
from jaxnets.layers._registry import built_in
from jaxnets.layers._run import Run


def factor_paths(paths: Collection[str]) -> set[str]:
    """Returns, among the paths of a model's arrays, those of its adapters' factors."""
    return {path for path in paths if f"/{path}".endswith(("/lora_a/weight", "/lora_b/weight"))}


@built_in
@dataclasses.dataclass(frozen=True)
class LoRA(Composite):
    """Adds a low-rank adapter to a dense layer: `(..., inputs) -> (..., outputs)`.

    The output is `base(x) + alpha / rank * lora_b(lora_a(dropout(x)))`.
    """

    base: Dense | Int8Dense
    rank: int
    alpha: float
    dropout: float = dataclasses.field(default=0.0, kw_only=True)
    # On a model's first adapter: what the base's arrays were, so that `jn.save_lora` can tell
    # which have changed. See `_transforms/lora_base.py`.
    _base_arrays: tuple[str, ...] = dataclasses.field(
        default=(), init=False, repr=False, compare=False, metadata=OPTIONAL | NO_EFFECT
    )

    def __post_init__(self) -> None:
        check_sizes(self, "rank")
        check_number(self, "alpha", -math.inf, math.inf)
        check_number(self, "dropout", 0, 1)

    def children(self) -> dict[str, Layer]:
        return {
            "base": self.base,
            "dropout": Dropout(self.dropout),
            "lora_a": Dense(self.base.inputs, self.rank, bias=False),
            "lora_b": Dense(self.rank, self.base.outputs, bias=False, initializer="zeros"),
        }

    def forward(self, run: Run, x: Any, mask: Array | None) -> Array:
        y, narrow = run("base", x, mask), run("lora_a", run("dropout", x, mask), mask)
        return y + run("lora_b", self.alpha / self.rank * narrow, mask).astype(y.dtype)

    def _with_child(self, name: str, layer: Layer) -> Any:
        return self._with(base=layer) if name == "base" else super()._with_child(name, layer)

    def _affine(self, params: Params) -> tuple[Array, Array | None]:
        """Returns the weight and the bias of the dense layer that this equals at inference."""
        self._begin(params, None, None)  # called only to check the parameters
        layers: Any = self._children
        (weight, bias), (a, _), (b, _) = (
            layers[name]._affine(params[name]) for name in ("base", "lora_a", "lora_b")
        )
        change = self.alpha / self.rank * jnp.matmul(a, b, precision="highest")
        return weight + change.astype(weight.dtype), bias
