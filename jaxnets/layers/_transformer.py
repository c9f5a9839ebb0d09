"""The transformer's block, and a stack of them."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnets.layers._activation import as_layer
from jaxnets.layers._attention import MultiHeadAttention, add_residual, check_heads
from jaxnets.layers._base import Layer
from jaxnets.layers._checks import check_choice, check_input, check_number, check_sizes
from jaxnets.layers._composite import Composite, Run, numbered
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._normalization import LayerNorm
from jaxnets.layers._registry import register


@register
@dataclasses.dataclass(frozen=True)
class TransformerBlock(Composite):
    """Self attention, then an MLP, each a residual: `(..., time, features)` to the same.

    It takes `segments=` as `MultiHeadAttention` does, and gives zeros at masked positions.

    Args:
        features: The width of the input and the output.
        heads: Of the attention.
        hidden: The MLP's inner width; None for `4 * features`.
        norm: `"pre"` normalises each branch's input, and `"post"` each residual sum.
        activation: A name that `Activation` takes, or a layer.
        dropout: The rate on the attention weights and on each branch's output.
        hidden_dropout: The rate after the activation.
        causal: A position sees only itself and those before it.
        quiet: Use quiet softmax.
        eps: Of the layer norms.
    """

    features: int
    heads: int
    hidden: int | None = None
    _: dataclasses.KW_ONLY
    norm: str = "pre"
    activation: str | Layer = "gelu"
    dropout: float = 0.0
    hidden_dropout: float = 0.0
    causal: bool = False
    quiet: bool = False
    eps: float = 1e-5

    def __post_init__(self) -> None:
        check_heads(self)
        if self.hidden is not None:
            check_sizes(self, "hidden")
        check_choice(self, "norm", ("pre", "post"))
        check_number(self, "dropout", 0, 1)
        check_number(self, "hidden_dropout", 0, 1)
        check_number(self, "eps", 1e-30, math.inf)  # padding has no variance
        _ = self._children  # they check the activation

    def children(self) -> dict[str, Layer]:
        width, hidden = self.features, self.hidden or 4 * self.features
        activation, norm = as_layer(self.activation), LayerNorm(width, eps=self.eps)
        children: dict[str, Layer] = {
            "0_norm": norm,
            "1_attention": MultiHeadAttention(
                width, self.heads, causal=self.causal, quiet=self.quiet, dropout=self.dropout
            ),
            "2_dropout": Dropout(self.dropout),
            "3_norm": norm,
            "4_mlp": Sequential(
                Dense(width, hidden), activation, Dropout(self.hidden_dropout), Dense(hidden, width)
            ),
            "5_dropout": Dropout(self.dropout),
            "6_norm": norm,
        }
        del children["6_norm" if self.norm == "pre" else "0_norm"]
        return children

    def forward(self, run: Run, x: Any, mask: Array | None, segments: Any = None) -> Array:
        # Padding is finite from here on, so only the children that can skip it get the mask.
        x = check_input(self, x, mask, self.features, ("time",))

        def attend(x: Array, residual: Array) -> Array:
            if (
                type(run.children["1_attention"]) is MultiHeadAttention
                and run._steps("2_dropout") == []
            ):
                return run("1_attention", x, mask, segments=segments, _residual=residual)
            y = run("1_attention", x, mask, segments=segments)
            return add_residual(run("2_dropout", y), residual)

        def transform(x: Array, residual: Array) -> Array:
            return run._chain(["4_mlp", "5_dropout"], x, mask, {}, residual, add_residual)

        if self.norm == "pre":
            x = attend(run("0_norm", x), x)
            x = transform(run("3_norm", x), x)
        else:
            x = run("3_norm", attend(x, x))
            x = run("6_norm", transform(x, x))
        # A gradient that came in through the padding would grow by 1 / sqrt(eps) at each norm.
        return x if mask is None else jnp.where(jnp.asarray(mask)[..., None], x, 0)


@register
@dataclasses.dataclass(frozen=True)
class TransformerEncoder(Composite):
    """`layers` blocks, each with its own parameters: `(..., time, features)` to the same.

    Pre-norm blocks are followed by one more `LayerNorm`. It takes `segments=` as they do.

    >>> import jax
    >>> encoder = TransformerEncoder(TransformerBlock(8, 2), layers=2)
    >>> list(jax.eval_shape(encoder.init, jax.random.key(0)))
    ['0', '1', '2']
    """

    block: TransformerBlock
    layers: int

    def __post_init__(self) -> None:
        if not isinstance(self.block, TransformerBlock):
            raise TypeError(
                f"TransformerEncoder: expected a TransformerBlock, got {self.block!r}. "
                "Write TransformerEncoder(TransformerBlock(features, heads), layers)."
            )
        check_sizes(self, "layers")

    def children(self) -> dict[str, Layer]:
        block = self.block
        last = [LayerNorm(block.features, eps=block.eps)] if block.norm == "pre" else []
        return numbered([*[block] * self.layers, *last])

    def forward(self, run: Run, x: Any, mask: Array | None, **keywords: Any) -> Array:
        for i, name in enumerate(run.children):
            x = run(name, x, mask if i < self.layers else None, **keywords)
        return x
