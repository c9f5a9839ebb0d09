"""The transformer's block, and a stack of them."""

import dataclasses
import itertools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnets.layers._activation import as_layer
from jaxnets.layers._attention import MultiHeadAttention, check_heads
from jaxnets.layers._base import OPTIONAL, Layer
from jaxnets.layers._checks import check_choice, check_input, check_number, check_sizes
from jaxnets.layers._composite import Composite, numbered
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Dense, GatedMLP
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._normalization import LayerNorm, RMSNorm
from jaxnets.layers._positions import RotaryPositions
from jaxnets.layers._registry import built_in
from jaxnets.layers._run import Run
from jaxnets.layers._scaling import LayerScale

_BIAS_PARTS = "qkv", "output", "mlp", "norm"
_ATTENTION_SETTINGS = (
    *("causal", "quiet", "dropout", "kv_heads", "head_features"),
    *("rotary", "window", "qk_norm", "scale"),
)
# A block's branches in the order that they run, each with its pre-norm, dropout and post-norm.
_BRANCHES = {
    "1_attention": ("0_norm", "2_dropout", "3_norm"),
    "8_cross_attention": ("7_norm", "9_dropout", "7_norm"),
    "4_mlp": ("3_norm", "5_dropout", "6_norm"),
}


@built_in
@dataclasses.dataclass(frozen=True)
class TransformerBlock(Composite):
    """Applies self attention and then an MLP, each with a residual connection and a norm.

    The shapes are `(..., time, features) -> (..., time, features)`, with zeros at masked positions.
    It takes the keywords of `MultiHeadAttention`, and gives them to its self attention.

    - `heads` is the number of attention heads.
    - `hidden` is the MLP's inner width, by default `4 * features`.
    - `norm="pre"` normalises each branch's input, and `"post"` each residual sum.
    - `activation` is a name that `Activation` takes, or a layer.
    - `dropout` is the dropout rate on the attention weights and on each branch's output.
    - `hidden_dropout` is the dropout rate after the activation.
    - `eps` is the norms' epsilon.
    - `rms_norm` uses `RMSNorm` in place of `LayerNorm`.
    - `gated` uses a `GatedMLP`, which is SwiGLU with `activation="silu"`.
    - `bias` is True, False, or a tuple of the parts that have biases, from `"qkv"`, `"output"`,
      `"mlp"` and `"norm"`.
    - `causal`, `quiet`, `kv_heads`, `head_features`, `rotary`, `window`, `qk_norm` and `scale` are
      passed to `MultiHeadAttention`, which describes them.
    - `cross_attention` adds a branch after self attention that attends to `context=`, whose mask is
      `context_mask=` and whose width is `context_features`, by default `features`. In `run`, its
      keys and values are kept in the carry.
    - `layer_scale` ends each branch with a `LayerScale` that starts at this number.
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
    rms_norm: bool = dataclasses.field(default=False, metadata=OPTIONAL)
    gated: bool = dataclasses.field(default=False, metadata=OPTIONAL)
    bias: bool | tuple[str, ...] = dataclasses.field(default=True, metadata=OPTIONAL)
    kv_heads: int | None = dataclasses.field(default=None, metadata=OPTIONAL)
    head_features: int | None = dataclasses.field(default=None, metadata=OPTIONAL)
    rotary: bool | RotaryPositions = dataclasses.field(default=False, metadata=OPTIONAL)
    window: int | None = dataclasses.field(default=None, metadata=OPTIONAL)
    qk_norm: bool = dataclasses.field(default=False, metadata=OPTIONAL)
    scale: float | None = dataclasses.field(default=None, metadata=OPTIONAL)
    cross_attention: bool = dataclasses.field(default=False, metadata=OPTIONAL)
    context_features: int | None = dataclasses.field(default=None, metadata=OPTIONAL)
    layer_scale: float | None = dataclasses.field(default=None, metadata=OPTIONAL)

    def __post_init__(self) -> None:
        check_heads(self)
        names_parts = isinstance(self.bias, tuple) and {*self.bias} <= {*_BIAS_PARTS}
        if not names_parts and self.bias not in (True, False):
            raise ValueError(
                "TransformerBlock: expected bias to be True, False or a tuple of some of "
                f"{_BIAS_PARTS}, got {self.bias!r}"
            )
        if self.hidden is not None:
            check_sizes(self, "hidden")
        check_choice(self, "norm", ("pre", "post"))
        check_number(self, "dropout", 0, 1)
        check_number(self, "hidden_dropout", 0, 1)
        check_number(self, "eps", 1e-30, math.inf)  # not 0, since padding has zero variance
        if self.context_features is not None and not self.cross_attention:
            raise ValueError("TransformerBlock: context_features needs cross_attention=True")
        _ = self._children  # building the children checks the other settings

    def _has_bias(self, part: str) -> bool:
        return part in self.bias if isinstance(self.bias, tuple) else bool(self.bias)

    def _norm(self) -> Layer:
        if self.rms_norm:
            return RMSNorm(self.features, eps=self.eps)
        return LayerNorm(self.features, eps=self.eps, bias=self._has_bias("norm"))

    def _attention(self, **changes: Any) -> Layer:
        settings = {name: getattr(self, name) for name in _ATTENTION_SETTINGS}
        first, last = self._has_bias("qkv"), self._has_bias("output")
        settings |= {"bias": first, "output_bias": None if last == first else last}
        settings |= {"eps": self.eps} if self.qk_norm else {}
        return MultiHeadAttention(self.features, self.heads, **settings | changes)

    def _mlp(self) -> Layer:
        width, hidden, bias = self.features, self.hidden or 4 * self.features, self._has_bias("mlp")
        if self.gated:
            return GatedMLP(width, hidden, self.activation, dropout=self.hidden_dropout, bias=bias)
        between = as_layer(self.activation), Dropout(self.hidden_dropout)
        return Sequential(
            Dense(width, hidden, bias=bias), *between, Dense(hidden, width, bias=bias)
        )

    @property
    def _keywords(self) -> frozenset[str]:
        unused = {"positions"} - self._children["1_attention"]._keywords
        unused |= set() if self.cross_attention else {"context", "context_mask"}
        return super()._keywords - unused

    def children(self) -> dict[str, Layer]:
        children: dict[str, Layer] = {
            "0_norm": self._norm(),
            "1_attention": self._attention(),
            "2_dropout": Dropout(self.dropout),
            "3_norm": self._norm(),
            "4_mlp": self._mlp(),
            "5_dropout": Dropout(self.dropout),
            "6_norm": self._norm(),
        }
        del children["6_norm" if self.norm == "pre" else "0_norm"]
        if self.cross_attention:
            cross: Any = {"cross": True, "context_features": self.context_features}
            cross |= {"causal": False, "rotary": False, "window": None}
            children["7_norm"] = self._norm()
            children["8_cross_attention"] = self._attention(**cross)
            children["9_dropout"] = Dropout(self.dropout)
        if self.layer_scale is not None:
            scale = LayerScale(self.features, self.layer_scale)
            children |= {f"{name}_scale": scale for name in _BRANCHES if name in children}
        return children

    def forward(
        self,
        run: Run,
        x: Any,
        mask: Array | None,
        segments: Any = None,
        positions: Any = None,
        pair_mask: Any = None,
        pair_bias: Any = None,
        distance_bias: Any = None,
        context: Any = None,
        context_mask: Any = None,
    ) -> Array:
        given = {"segments": segments, "positions": positions, "distance_bias": distance_bias}
        keywords = {
            "1_attention": given | {"pair_mask": pair_mask, "pair_bias": pair_bias},
            "8_cross_attention": {"context": context, "context_mask": context_mask},
        }
        # Padding is finite from here on, so only the children that can skip it get the mask.
        x, is_pre = check_input(self, x, mask, self.features, ("time",)), self.norm == "pre"
        for name in filter(run.children.__contains__, _BRANCHES):
            before, dropout, after = _BRANCHES[name]
            y = run(name, run(before, x) if is_pre else x, mask, **keywords.get(name, {}))
            y = run(dropout, y if self.layer_scale is None else run(f"{name}_scale", y))
            x = x.astype(y.dtype) + y
            x = x if is_pre else run(after, x)
        # A gradient that came in through the padding would grow by 1 / sqrt(eps) at each norm.
        return x if mask is None else jnp.where(jnp.asarray(mask)[..., None], x, 0)


@built_in
@dataclasses.dataclass(frozen=True)
class TransformerEncoder(Composite):
    """Applies a stack of `layers` blocks: `(..., time, features) -> (..., time, features)`.

    `block` is any layer that keeps the shape, or a tuple of such layers to cycle through. Each
    block in the stack has its own parameters. If the last is a pre-norm `TransformerBlock`, a final
    norm of the same kind follows it. `apply` takes the keywords that the blocks take.

    >>> import jax
    >>> encoder = TransformerEncoder(TransformerBlock(8, 2), layers=2)
    >>> list(jax.eval_shape(encoder.init, jax.random.key(0)))
    ['0', '1', '2']
    """

    block: Layer | tuple[Layer, ...]
    layers: int

    def __post_init__(self) -> None:
        if isinstance(self.block, list):
            object.__setattr__(self, "block", tuple(self.block))
        if not self._pattern or not all(isinstance(block, Layer) for block in self._pattern):
            raise TypeError(
                f"TransformerEncoder: expected a block or a tuple of blocks, got {self.block!r}. "
                "Write TransformerEncoder(TransformerBlock(features, heads), layers)."
            )
        check_sizes(self, "layers")

    @property
    def _pattern(self) -> tuple[Layer, ...]:
        return self.block if isinstance(self.block, tuple) else (self.block,)

    def children(self) -> dict[str, Layer]:
        *blocks, last = itertools.islice(itertools.cycle(self._pattern), self.layers)
        norms = [last._norm()] if isinstance(last, TransformerBlock) and last.norm == "pre" else []
        return numbered([*blocks, last, *norms])

    def forward(self, run: Run, x: Any, mask: Array | None, **keywords: Any) -> Array:
        for i, name in enumerate(run.children):
            x = run(name, x, mask if i < self.layers else None, **keywords)
        return x
