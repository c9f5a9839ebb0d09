"""Attention and the LSTM through cuDNN: translates our masks and weights into what it takes.

docs/kernels.md says where `backend=None` picks it. `JAXNETS_BACKEND=cudnn` always does.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnets_kernels import pallas
from jaxnets_kernels._backends import Backend, Implementation, Rule, never
from jaxnets_kernels._maths import keep
from jaxnets_kernels.ops.attention_mask import Mask, all_of, positions_of
from jaxnets_kernels.pallas import cards
from jaxnets_kernels.precision import is_marked

FEWEST_STEPS = 128  # of the queries and of the keys: one of cuDNN's tiles
MOST_ROWS = 2**16 - 1  # of a CUDA grid
MOST_MASKED_PAIRS = 2**27  # a larger dense mask would undo the blocks' linear memory


def _why_unavailable(client: Any) -> str | None:
    if client is None or client.platform not in ("cuda", "gpu"):
        return "it needs a card, even to be lowered"
    card = cards.capability(client)
    return None if card and card >= (8, 0) else "it needs compute capability 8.0"


def _is_default(client: Any) -> bool:
    """It has been checked on one Hopper card."""
    return client.device_count() == 1 and pallas.is_default(cards.capability(client))


BACKEND = Backend("cudnn", "cuda", _why_unavailable, _is_default)


def implementation(run: Rule, why_unsupported: Rule, is_faster: Rule = never) -> Implementation:
    return Implementation(BACKEND, run, why_unsupported, is_faster)


def _unmasked_first(live: Array) -> Array:
    """Returns the stable order, along the last axis, that moves the unmasked steps to the front."""
    return jnp.argsort(~live, axis=-1, stable=True)


def _take_steps(x: Array, order: Array) -> Array:
    order = jnp.expand_dims(order, range(2, x.ndim))
    return jnp.take_along_axis(x, order, 1, mode="promise_in_bounds")


def _needs_dense_mask(mask: Mask) -> bool:
    """cuDNN takes lengths, and causal masks with no offset. Other masks need a full matrix."""
    has_holes = mask.causal and mask.keys is not None
    return has_holes or any(rule is not None for rule in (mask.offset, mask.segments))


def _why_no_attention(
    query: Any,
    key: Any,
    value: Any,
    seeds: Any,
    *mask_arrays: Any,
    axes: Any,
    rules: Any,
    heads: int,
    scale: float,
    quiet: bool,
    rate: float,
    form: Any = None,
    learned: Any = (),
) -> str | None:
    if form:
        return "it takes no bias, and no mask that differs among queries or heads"
    size, lengths = query.shape[-1] // heads, (query.shape[-2], key.shape[-2])
    mask = jax.tree.unflatten(rules, mask_arrays)
    if query.dtype.itemsize > 2 and not (query.dtype == jnp.float32 and is_marked()):
        return 'it takes bfloat16 or float16, or float32 with precision="bfloat16"'
    if quiet or rate:
        return "it has no quiet softmax, and cannot repeat our dropout"
    if size % 8 or size > 128:  # only Hopper goes on to 256
        return "it takes heads of up to 128 features, in multiples of 8"
    # With padding, or more queries than keys, a window could leave a query nothing to see.
    if mask.window and (mask_arrays or not mask.causal or lengths[0] > lengths[1]):
        return "it takes a window only with a causal mask and no other"
    if min(lengths) < 2:
        return "it takes at least two queries and two keys"
    if _needs_dense_mask(mask) and any(length % 2 for length in lengths):
        return "with this mask it takes only even lengths"
    return None


def _attention_is_faster(query: Any, key: Any, *others: Any, rules: Any, **settings: Any) -> bool:
    rows, lengths = math.prod(query.shape[:-2]), (query.shape[-2], key.shape[-2])
    is_dense = _needs_dense_mask(jax.tree.unflatten(rules, others[2:]))
    fits = rows <= MOST_ROWS and is_dense * rows * math.prod(lengths) <= MOST_MASKED_PAIRS
    return fits and min(lengths) >= FEWEST_STEPS


def _fused_attention(query: Array, key: Array, value: Array, **mask: Any) -> Array:
    return jax.nn.dot_product_attention(query, key, value, **mask, implementation="cudnn")


def _sees_any(marked: Array, mask: Mask, time: int) -> Array:
    """Returns whether each query of a causal mask sees a marked key; both `(rows, steps, ...)`."""
    counts = jnp.cumsum(jnp.insert(marked, 0, False, 1), 1, jnp.int32)
    ends = jnp.arange(1, time + 1).clip(max=marked.shape[1])
    return counts[:, ends] > counts[:, (ends - min(mask.window or time, time)).clip(0)]


class _Attention:
    """One attention call, translated into the arrays and options that cuDNN takes.

    The result is `finished(fused(*inputs(query, key, value)))`. cuDNN leaves the output undefined
    for a query that sees no key, so such a query is shown some, and its output is then set to zero.
    It would also pass a NaN or an infinity on to the queries that it is hidden from. So it is given
    zeros for those, and the queries that do see one then get NaN.
    """

    def __init__(self, operands: Sequence[Array], rules: Any, heads: int, scale: float) -> None:
        query, key, value, _seeds, *mask_arrays = operands
        mask, self._size = jax.tree.unflatten(rules, mask_arrays), query.shape[-1] // heads
        batch, time, length = query.shape[:-2], query.shape[-2], key.shape[-2]
        self._dtype = jnp.bfloat16 if query.dtype == jnp.float32 else query.dtype

        def flat(array: Array, *core: int) -> Array:
            return jnp.broadcast_to(array, (*batch, *core)).reshape(-1, *core)

        keys = positions_of(key).mT
        kept = mask.kept(keys)
        self._kept = None if kept is None else flat(kept, 1, length).mT[..., None]
        self._order = self._sees = self._is_sound = spoilt = None
        options: dict[str, Any] = {"is_causal": mask.causal}
        if mask.window and mask.window < length:
            options["local_window_size"] = mask.window - 1, 0
        is_finite = (jnp.isfinite(self.by_head(key)) & jnp.isfinite(self.by_head(value))).all(-1)
        if _needs_dense_mask(mask):
            visible = flat(mask.visible(positions_of(query), keys), time, length)
            self._sees = visible.any(-1)[..., None, None]
            self._kept = (visible.any(-2)[..., None] & is_finite)[..., None]
            options = {"mask": (visible | ~self._sees[..., 0])[:, None]}
            spoilt = visible.astype(self._dtype) @ (~is_finite).astype(self._dtype) > 0
        else:
            if self._kept is not None:
                counts = self._kept.sum((1, 2, 3), jnp.int32)
                self._sees = counts[:, None, None, None] > 0
                self._order = None if mask.keys is None else _unmasked_first(self._kept[..., 0, 0])
                options["key_value_seq_lengths"] = jnp.maximum(counts, 1)
            if mask.causal:
                marked = all_of(~is_finite[..., None], self._kept)
                spoilt = _sees_any(marked[..., 0], mask, time)  # type: ignore[index]
                self._kept = all_of(self._kept, is_finite[..., None])
        if spoilt is not None:
            self._is_sound = ~spoilt.repeat(heads // is_finite.shape[-1], -1)[..., None]
        self.fused = functools.partial(_fused_attention, scale=scale, **options)

    def by_head(self, array: Array) -> Array:
        """Converts `(..., steps, width)` to `(rows, steps, heads, size)`, in cuDNN's dtype."""
        shape = -1, array.shape[-2], array.shape[-1] // self._size, self._size
        return array.reshape(shape).astype(self._dtype)

    def inputs(self, query: Array, *others: Array) -> tuple[Array, ...]:
        arrays = [keep(self.by_head(array), self._kept) for array in others]
        if self._order is not None:
            arrays = [_take_steps(array, self._order) for array in arrays]
        return self.by_head(query), *arrays

    def cleared(self, array: Array) -> Array:
        """Converts an output or its gradient, with zeros where cuDNN's result is not used."""
        return keep(self.by_head(array), all_of(self._sees, self._is_sound))

    def finished(self, array: Array, like: Array) -> Array:
        """Converts cuDNN's output, or its gradient for the query, to the form of `like`."""
        array = keep(keep(array, self._sees), self._is_sound, jnp.nan)
        return array.reshape(like.shape).astype(like.dtype)


def _is_log_sum_exp(residual: Array) -> bool:
    """The log-sum-exp is cuDNN's only float32 residual: the others are 16-bit or integers."""
    return residual.dtype == jnp.float32


def _forward(*operands: Array, rules: Any, heads: int, **settings: Any) -> Array:
    call = _Attention(operands, rules, heads, settings["scale"])
    return call.finished(call.fused(*call.inputs(*operands[:3])), operands[0])


def _saving(*operands: Array, rules: Any, heads: int, **settings: Any) -> list[Array]:
    """cuDNN saves each query's log-sum-exp, which serves as `top` with a `total` of 1."""
    call, shape = _Attention(operands, rules, heads, settings["scale"]), operands[0].shape
    output, pull = jax.vjp(call.fused, *call.inputs(*operands[:3]))
    (top,) = filter(_is_log_sum_exp, jax.tree.leaves(pull))
    top = top.reshape(*shape[:-2], heads, shape[-2])
    return [call.finished(output, operands[0]), top, jnp.ones_like(top)]


def _backward(
    g: Array,
    output: Array,
    top: Array,
    total: Array,
    *operands: Array,
    rules: Any,
    heads: int,
    **settings: Any,
) -> Any:
    """Runs cuDNN's backward pass on the saved output and statistics.

    `jax.vjp` traces a second forward call. Its residuals are replaced by the saved arrays, so the
    compiler removes that call as dead code.
    """
    call = _Attention(operands, rules, heads, settings["scale"])
    inputs, pull_inputs = jax.vjp(call.inputs, *operands[:3])
    again, pull = jax.vjp(call.fused, *inputs)

    def saved(residual: Array) -> Array:
        if _is_log_sum_exp(residual):
            return (top + jnp.log(total)).reshape(residual.shape)
        is_output = residual.shape == again.shape and all(residual is not x for x in inputs)
        return call.cleared(output) if is_output else residual

    gradients = jax.tree.map(saved, pull)(call.cleared(g))
    return call.finished(gradients[0], operands[0]), *pull_inputs(gradients)[1:]


def _after_saved(rule: Rule) -> Rule:
    """Adapts a rule to the backward op, which first takes a gradient and three saved arrays."""
    return lambda *types, **settings: rule(*types[4:], **settings)


ATTENTION = {
    "forward": implementation(_forward, _why_no_attention, _attention_is_faster),
    "saving": implementation(_saving, _why_no_attention, _attention_is_faster),
    "backward": implementation(
        _backward, _after_saved(_why_no_attention), _after_saved(_attention_is_faster)
    ),
}


def why_no_lstm(x: Any, carry: Any, mask: Any, *weights: Any, **settings: Any) -> str | None:
    if x.dtype != jnp.float32:
        return "it takes float32"
    if any(math.prod(weight.shape[:-2]) > 1 for weight in weights[:3]):
        return "it takes one set of weights"
    return None


def _fused_lstm(x: Array, h: Array, c: Array, weights: Array, lengths: Array) -> Any:
    from jax.experimental import rnn

    exact = jax.default_matmul_precision.value in ("float32", "highest")
    precision = lax.Precision.HIGHEST if exact else lax.Precision.HIGH  # the latter is TF32
    return rnn.lstm(x, h, c, weights, lengths, x.shape[-1], h.shape[-1], 1, 0.0, False, precision)


def lstm(
    x: Array,
    carry: Array,
    mask: Array,
    input_weight: Array,
    hidden_weight: Array,
    bias: Array,
    *,
    axes: Any,
    reverse: bool,
) -> list[Array]:
    """cuDNN takes only row lengths and runs forwards, so unmasked steps are moved to the front."""
    rows, initial, live = (array.reshape(-1, *array.shape[-2:]) for array in (x, carry, mask))
    # cuDNN orders the gates as we do, but takes transposed weights and a bias for each product.
    blocks = input_weight.mT, hidden_weight.mT, bias, jnp.zeros_like(bias)
    flat_weights = jnp.concatenate([block.ravel() for block in blocks])

    def in_reading_order(steps: Array) -> Array:
        return jnp.flip(steps, 1) if reverse else steps

    live = in_reading_order(live)
    order, lengths = _unmasked_first(live[..., 0]), live.sum((1, 2), jnp.int32)
    steps = _take_steps(keep(in_reading_order(rows), live), order)
    h, c = initial[None, :, 0], initial[None, :, 1]
    outputs, h, c = _fused_lstm(steps, h, c, flat_weights, jnp.maximum(lengths, 1))
    outputs = in_reading_order(keep(_take_steps(outputs, jnp.argsort(order, axis=-1)), live))
    last = jnp.where(lengths[:, None, None] > 0, jnp.stack([h[0], c[0]], 1), initial)
    return [outputs.reshape(*x.shape[:-1], -1), last.reshape(carry.shape)]
