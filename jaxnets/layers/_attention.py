"""Multi-head attention, and its cache of keys and values."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets.layers._base import OPTIONAL, Layer
from jaxnets.layers._checks import check_input, check_mask, check_number, check_sizes
from jaxnets.layers._composite import Composite
from jaxnets.layers._dense import Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._normalization import RMSNorm
from jaxnets.layers._pass import current_pass
from jaxnets.layers._positions import RotaryPositions, check_indices
from jaxnets.layers._registry import built_in
from jaxnets.layers._run import Run
from jaxnets_kernels import (
    AttentionBias,
    Mask,
    aligned,
    all_of,
    append,
    attend,
    attention_weights,
    is_traced,
    keep,
    narrow_segments,
    next_positions,
    to_distance_bias,
    to_float,
    to_mask,
)

_CACHED = "keys", "values", "kept"


def check_heads(layer: Any) -> None:
    """Checks the settings that `MultiHeadAttention` and `TransformerBlock` have in common."""
    kind, counts = type(layer).__name__, ("kv_heads", "head_features", "window")
    check_sizes(layer, "features", "heads", *(n for n in counts if getattr(layer, n) is not None))
    if layer.head_features is None and layer.features % layer.heads:
        raise ValueError(
            f"{kind}: expected features to be a multiple of heads, "
            f"got {layer.features} features and {layer.heads} heads"
        )
    if layer.heads % (layer.kv_heads or 1):
        raise ValueError(
            f"{kind}: expected heads to be a multiple of kv_heads, "
            f"got {layer.heads} and {layer.kv_heads}"
        )
    size, rotary = layer.head_features or layer.features // layer.heads, layer.rotary
    rotary = RotaryPositions(size) if rotary is True else rotary
    if rotary is not False and not (
        isinstance(rotary, RotaryPositions) and rotary.features == size
    ):
        raise ValueError(
            f"{kind}: expected rotary to be True, False or RotaryPositions({size}), got {rotary!r}"
        )


@built_in
@dataclasses.dataclass(frozen=True)
class MultiHeadAttention(Composite):
    """Applies scaled dot-product attention: `(..., time, features) -> (..., time, features)`.

    The settings are:

    - `features` is the width of the input and the output.
    - `heads` is the number of heads. Each has `head_features` consecutive columns of the
      projections.
    - `causal` lets a position see only itself and those before it.
    - `quiet` adds 1 to the softmax's denominator, so that a head may attend to nothing.
    - `dropout` is the dropout rate on the attention weights.
    - `bias` gives the four projections a bias.
    - `context_features` is the width of the context, by default `features`.
    - `kv_heads` is the number of key and value heads, by default `heads`. Each serves a group of
      neighbouring query heads.
    - `head_features` is the size of a head, by default `features // heads`.
    - `rotary` is True for rotary positions, or a `RotaryPositions` with other settings.
    - `window` lets a position see only those that are fewer than this many steps from it.
    - `qk_norm` applies an `RMSNorm`, with `eps`, to each head's query and key before any rotation.
    - `scale` multiplies the logits, and is `head_features ** -0.5` by default.
    - `output_bias` overrides `bias` for the output projection.
    - `cross` makes it cross attention only, whose carry keeps the context's keys and values.

    `apply` and `apply_train` also take these keywords:

    - `segments`, integers `(..., time)`, restrict attention to positions with the same id.
    - `context`, `(..., length, context_features)`, gives the keys and values for cross attention,
      and `context_mask`, `(..., length)`, is its mask.
    - `pair_mask` says which keys each query may see, and `pair_bias` is added to the logits. Each
      is `(time, length)` or `(..., heads, time, length)`.
    - `distance_bias`, `(heads, 2 * reach + 1)`, is added to the logits by the key's distance from
      the query, as in `jn.kernels.attention`.
    - `positions`, as for `LearnedPositions`, are the positions that `rotary` uses.

    A causal layer can decode step by step with `init_carry` and `run`, which cache the keys and the
    values. With `cross`, only the first call of `run` needs the context.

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
    kv_heads: int | None = dataclasses.field(default=None, metadata=OPTIONAL)
    head_features: int | None = dataclasses.field(default=None, metadata=OPTIONAL)
    rotary: bool | RotaryPositions = dataclasses.field(default=False, metadata=OPTIONAL)
    window: int | None = dataclasses.field(default=None, metadata=OPTIONAL)
    qk_norm: bool = dataclasses.field(default=False, metadata=OPTIONAL)
    eps: float = dataclasses.field(default=1e-5, metadata=OPTIONAL)
    scale: float | None = dataclasses.field(default=None, metadata=OPTIONAL)
    output_bias: bool | None = dataclasses.field(default=None, metadata=OPTIONAL)
    cross: bool = dataclasses.field(default=False, metadata=OPTIONAL)

    def __post_init__(self) -> None:
        check_heads(self)
        check_number(self, "dropout", 0, 1)
        check_number(self, "eps", 1e-30, math.inf)
        if self.context_features is not None:
            check_sizes(self, "context_features")
        if self.scale is not None:
            check_number(self, "scale", -math.inf, math.inf)
        if self.cross:
            self._check_is_unordered(None)

    @property
    def _head_size(self) -> int:
        return self.head_features or self.features // self.heads

    @property
    def _key_features(self) -> int:
        return (self.kv_heads or self.heads) * self._head_size

    @property
    def _keywords(self) -> frozenset[str]:
        return super()._keywords - (set() if self.rotary else {"positions"})

    def children(self) -> dict[str, Layer]:
        inner, last_bias = self.heads * self._head_size, self.output_bias
        shared = Dense(self.context_features or self.features, self._key_features, bias=self.bias)
        children: dict[str, Layer] = {
            "0_query": Dense(self.features, inner, bias=self.bias),
            "1_key": shared,
            "2_value": shared,
            "3_dropout": Dropout(self.dropout),
            "4_output": Dense(
                inner, self.features, bias=self.bias if last_bias is None else last_bias
            ),
        }
        norms = ("5_query_norm", "6_key_norm") if self.qk_norm else ()
        return children | {name: RMSNorm(self._head_size, eps=self.eps) for name in norms}

    def init_carry(self, batch_shape: tuple[int, ...], length: int, dtype: Any = "float32") -> Any:
        """Returns an empty cache for `length` steps, or `{}` if the layer needs none.

        Its `keys` and `values` are `(*batch_shape, length, kv_heads * head_features)`, in `dtype`.
        `kept` is the mask of the steps so far, and `count` is their number, masked ones included.

        With `cross`, it has no steps and no `count`. It takes the length of the context that `run`
        is given.
        """
        if not (self.causal or self.cross):
            return {}
        steps = (*batch_shape, 0 if self.cross else length)
        cache = {
            name: jnp.zeros((*steps, self._key_features), dtype) for name in ("keys", "values")
        }
        cache["kept"] = jnp.zeros(steps, bool)
        return cache if self.cross else cache | {"count": jnp.zeros(batch_shape, jnp.int32)}

    def forward(
        self,
        run: Run,
        x: Any,
        mask: Array | None,
        context: Any = None,
        context_mask: Array | None = None,
        segments: Any = None,
        positions: Any = None,
        pair_mask: Any = None,
        pair_bias: Any = None,
        distance_bias: Any = None,
    ) -> Array:
        # The projections leave the padding out, so it need not be zeroed here.
        x = check_input(self, x, None, self.features, ("time",))
        mask, is_self = check_mask(self, mask, x.shape[:-1]), context is None and not self.cross
        biases, cache = (pair_mask, pair_bias, distance_bias), None
        query = self._normalized(run, "5_query_norm", run("0_query", x, mask))
        if not is_self:
            self._check_is_unordered(segments)
            key, value, kept = self._context_keys_and_values(run, x, context, context_mask, biases)
            query = query.astype(key.dtype)
        elif context_mask is not None or self.context_features not in (None, self.features):
            raise self._no_context()
        else:
            cache = self._check_cache(run, x, segments) if current_pass().is_stepwise else None
            key, value, kept = self._keys_and_values(run, x, mask)
        if self.rotary:
            positions = check_indices(self, "positions", positions, x)
            if positions is None and cache:
                positions = next_positions(cache["count"], x)
            rotary = RotaryPositions(self._head_size) if self.rotary is True else self.rotary
            query, key = (rotary.apply({}, a, positions=positions) for a in (query, key))

        rules: Any = {"causal": bool(self.causal), "window": self.window}
        if cache:
            query, rules["offset"], new = append(cache, query, key, value, kept)
            cache.update(new)
            key, value, kept = new["keys"], new["values"], new["kept"]
        else:
            rules |= {"segments": self._check_segments(x, segments), "masks_queries": is_self}
        visible = Mask(keys=kept, **rules)
        settings: Any = {"heads": self.heads, "quiet": self.quiet}
        settings["bias"] = self._check_biases(query, key, *biases)
        settings["scale"] = self._head_size**-0.5 if self.scale is None else float(self.scale)
        run.offer("weights", lambda: attention_weights(query, key, visible, **settings))
        y = attend(
            query, key, value, visible, run.key("3_dropout"), rate=self._rate(run), **settings
        )
        return run("4_output", y.astype(x.dtype) if run.carry else y, mask)

    def _keys_and_values(self, run: Run, x: Array, mask: Any) -> tuple[Any, ...]:
        """Returns the keys, the values, and their mask."""
        key = self._normalized(run, "6_key_norm", run("1_key", x, mask))
        return key, run("2_value", x, mask), None if mask is None else jnp.asarray(mask)

    def _context_keys_and_values(
        self, run: Run, x: Array, context: Any, mask: Any, biases: Any
    ) -> tuple[Any, ...]:
        """Like `_keys_and_values`. A carry keeps them for the calls that have no context."""
        if context is not None:
            context = self._check_context(x, context, mask)
            if not run.carry:
                context = keep(context, _visible_keys(self._check_biases(x, context, *biases)))
                return self._keys_and_values(run, context, mask)
            mask = jnp.ones(context.shape[:-1], bool) if mask is None else mask
            new = zip(_CACHED, self._keys_and_values(run, context, mask), strict=True)
            run.carry |= {name: array.astype(run.carry[name].dtype) for name, array in new}
        elif mask is not None or not (run.carry and run.carry["kept"].shape[-1]):
            raise self._no_context()
        return tuple(run.carry[name] for name in _CACHED)

    def _no_context(self) -> ValueError:
        return ValueError(f"{self!r}: expected context= for cross attention, got None")

    def _normalized(self, run: Run, name: str, x: Array) -> Array:
        if name not in run.children:
            return x
        heads = x.reshape(*x.shape[:-1], x.shape[-1] // self._head_size, self._head_size)
        return run(name, heads).reshape(x.shape)

    def _check_cache(self, run: Run, x: Array, segments: Any) -> dict[str, Any]:
        if not self.causal or segments is not None:
            raise ValueError(
                f"{self!r}: expected causal=True and no segments with a carry, since a step "
                "cannot wait for later ones. Pass whole sequences to apply."
            )
        if not run.carry:
            raise ValueError(
                f"{self!r}: its cache cannot reach it. Hold it in a jn.Composite and call it "
                "through run(name, x), or generate with cache=False."
            )
        count, length = run.carry["count"], run.carry["kept"].shape[-1]
        if run.carry["keys"].shape != (*x.shape[:-2], length, self._key_features):
            raise ValueError(
                f"{self!r}: expected a carry from its init_carry({x.shape[:-2]}, length), got keys "
                f"of shape {run.carry['keys'].shape}"
            )
        used = 0 if is_traced(count) else np.max(np.asarray(count), initial=0)
        if used + x.shape[-2] > length:
            raise ValueError(
                f"{self!r}: expected at most {length} steps in its cache, got "
                f"{used + x.shape[-2]}. Pass a greater length to init_carry."
            )
        return run.carry

    def _check_biases(
        self, query: Array, key: Array, mask: Any, bias: Any, by_distance: Any
    ) -> AttentionBias:
        square = (*query.shape[:-2], self.heads, query.shape[-2], key.shape[-2])
        for name, given in ("pair_mask", mask), ("pair_bias", bias):
            # With some axes left out, a batch could be taken for the heads.
            if given is not None and jnp.ndim(given) not in (2, len(square)):
                raise ValueError(
                    f"{self!r}: expected {name} of shape {square[-2:]} or {square}, where any axis "
                    f"may be 1, got {jnp.shape(given)}"
                )
        bias = None if bias is None else aligned("pair_bias", to_float("pair_bias", bias), square)
        by_distance = to_distance_bias(by_distance, self.heads, query.ndim)
        return AttentionBias(to_mask("pair_mask", mask, square), bias, by_distance)

    def _rate(self, run: Run) -> float:
        """Returns the rate of the `Dropout` child, which the attention op applies in its place."""
        if type(dropout := run.children["3_dropout"]) is not Dropout:
            raise TypeError(f"{self!r}: expected 3_dropout to be a Dropout, got {dropout!r}")
        return float(dropout.rate)

    def _check_is_unordered(self, segments: Any) -> None:
        if self.causal or segments is not None or self.rotary or self.window:
            raise ValueError(
                f"{self!r}: expected no context with causal=True, rotary, window or segments=, "
                "which relate the positions of one sequence"
            )

    def _check_context(self, x: Array, context: Any, mask: Any) -> Array:
        batch, width = x.shape[:-2], self.context_features or self.features
        got = jnp.shape(context)
        if len(got) != x.ndim or (*got[:-2], got[-1]) != (*batch, width):
            shape = ", ".join(map(str, [*batch, "length", width]))
            raise ValueError(f"{self!r}: expected context of shape ({shape}), got {got}")
        return check_input(self, context, mask).astype(x.dtype)

    def _check_segments(self, x: Array, segments: Any) -> Array | None:
        if segments is None:
            return None
        ids, shape = jnp.asarray(narrow_segments(segments)), x.shape[:-1]
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TypeError(f"{self!r}: expected integer segments, got dtype {ids.dtype}")
        if ids.shape != shape:
            raise ValueError(f"{self!r}: expected segments of shape {shape}, got {ids.shape}")
        return ids


def _visible_keys(bias: AttentionBias) -> Array | None:
    """Returns which keys any query sees, `(..., length, 1)`; None for all.

    A NaN in another step of the context would reach the gradients of its projections.
    """
    visible = all_of(bias.pairs, None if bias.dense is None else bias.dense != -jnp.inf)
    return None if visible is None else visible.any((-3, -2))[..., None]
