"""Multi-head attention."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnets.layers._base import Layer
from jaxnets.layers._checks import check_input, check_mask, check_number, check_sizes
from jaxnets.layers._composite import Composite, Run
from jaxnets.layers._dense import Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._registry import register
from jaxnets_kernels._attention import attend, attention_weights
from jaxnets_kernels._attention_mask import Mask


def add_residual(branch: Array, x: Array | None) -> Array:
    return branch if x is None else x.astype(branch.dtype) + branch


def check_heads(layer: Any) -> None:
    check_sizes(layer, "features", "heads")
    if layer.features % layer.heads:
        raise ValueError(
            f"{type(layer).__name__}: expected features to be a multiple of heads, "
            f"got {layer.features} features and {layer.heads} heads"
        )


@register
@dataclasses.dataclass(frozen=True)
class MultiHeadAttention(Composite):
    """Scaled dot-product attention: `(..., time, features) -> (..., time, features)`.

    `apply` and `apply_train` also take `segments=`, integers `(..., time)`, to keep attention
    among positions with the same id; or, for cross attention, `context=`,
    `(..., length, context_features)`, and its `context_mask=`.

    Args:
        features: The width of the input and the output.
        heads: Each has `features // heads` consecutive columns of the projections.
        causal: A position sees only itself and those before it.
        quiet: Use quiet softmax, so that a head may attend to nothing.
        dropout: The rate on the attention weights.
        bias: Whether the four projections have one.
        context_features: The width of the context, where it is not `features`.

    >>> import jax
    >>> layer = MultiHeadAttention(8, 2, context_features=3)
    >>> params = layer.init(jax.random.key(0))
    >>> layer.apply(params, jnp.ones((5, 8)), context=jnp.ones((7, 3))).shape
    (5, 8)
    """

    features: int
    heads: int
    _: dataclasses.KW_ONLY
    causal: bool = False
    quiet: bool = False
    dropout: float = 0.0
    bias: bool = True
    context_features: int | None = None

    def __post_init__(self) -> None:
        check_heads(self)
        check_number(self, "dropout", 0, 1)
        if self.context_features is not None:
            check_sizes(self, "context_features")

    def children(self) -> dict[str, Layer]:
        own = Dense(self.features, self.features, bias=self.bias)
        other = dataclasses.replace(own, inputs=self.context_features or self.features)
        return {
            "0_query": own,
            "1_key": other,
            "2_value": other,
            "3_dropout": Dropout(self.dropout),
            "4_output": own,
        }

    def forward(
        self,
        run: Run,
        x: Any,
        mask: Array | None,
        context: Any = None,
        context_mask: Array | None = None,
        segments: Any = None,
        _residual: Array | None = None,
    ) -> Array:
        # The projections leave the padding out, so it need not be zeroed here.
        x = check_input(self, x, None, self.features, ("time",))
        mask, is_self = check_mask(self, mask, x.shape[:-1]), context is None
        if context is not None:
            context = self._check_context(x, context, context_mask, segments)
        elif context_mask is not None or self.context_features not in (None, self.features):
            raise ValueError(f"{self!r}: expected context= for cross attention, got None")
        else:
            context, context_mask = x, mask

        query = run("0_query", x, mask)
        arrays = query, run("1_key", context, context_mask), run("2_value", context, context_mask)
        keys = None if context_mask is None else jnp.asarray(context_mask)
        segments = self._check_segments(x, segments)
        visible = Mask(bool(self.causal), keys=keys, segments=segments, masks_queries=is_self)
        settings: Any = {"heads": self.heads, "quiet": self.quiet}
        run.offer("weights", lambda: attention_weights(arrays[0], arrays[1], visible, **settings))
        y = attend(*arrays, visible, run.key("3_dropout"), rate=self._rate(run), **settings)
        return run._chain(["4_output"], y, mask, {}, _residual, add_residual)

    def _rate(self, run: Run) -> float:
        """The kernel applies the dropout, so that child stands only for its rate."""
        if type(dropout := run.children["3_dropout"]) is not Dropout:
            raise TypeError(f"{self!r}: expected 3_dropout to be a Dropout, got {dropout!r}")
        return float(dropout.rate)

    def _check_context(self, x: Array, context: Any, mask: Any, segments: Any) -> Array:
        if self.causal or segments is not None:
            raise ValueError(
                f"{self!r}: expected no context with causal=True or segments=, "
                "which relate the positions of one sequence"
            )
        batch, width = x.shape[:-2], self.context_features or self.features
        got = jnp.shape(context)
        if len(got) != x.ndim or (*got[:-2], got[-1]) != (*batch, width):
            shape = ", ".join(map(str, [*batch, "length", width]))
            raise ValueError(f"{self!r}: expected context of shape ({shape}), got {got}")
        return check_input(self, context, mask).astype(x.dtype)

    def _check_segments(self, x: Array, segments: Any) -> Array | None:
        if segments is None:
            return None
        ids, shape = jnp.asarray(segments), x.shape[:-1]
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TypeError(f"{self!r}: expected integer segments, got dtype {ids.dtype}")
        if ids.shape != shape:
            raise ValueError(f"{self!r}: expected segments of shape {shape}, got {ids.shape}")
        return ids
