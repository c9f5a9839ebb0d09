"""A linear layer fused with cross-entropy, so that the logits exist only a tile at a time.

The weight's gradient depends on the cotangent of each loss, which the forward pass cannot know. For
a sum or a mean it is the same in every row. So the C++ kernel guesses that it is 1, and forms the
weight's gradient while it has the logits. The backward pass scales that guess if all rows have
the same cotangent, and otherwise recomputes the logits. It never corrects the guess by subtracting
a row, since the rounding error of a large row would stay behind.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad
from jax.typing import ArrayLike

from jaxnets_kernels import native
from jaxnets_kernels._arguments import compiled, to_float, to_mask, to_number
from jaxnets_kernels._backends import Rule, always
from jaxnets_kernels._maths import (
    count,
    first_index,
    group_shape,
    in_groups,
    keep,
    peak,
    sum_to,
    total,
    widen,
)
from jaxnets_kernels.ops.cross_entropy import check_labels, cross_entropy, to_labels
from jaxnets_kernels.ops.dense import project
from jaxnets_kernels.ops.factors import Factors
from jaxnets_kernels.ops.op import Op
from jaxnets_kernels.precision import round_to_bfloat16, rounds

# The reference holds about `TILE_LOGITS` logits at once, but at least `TILE_CLASSES` for each row.
TILE_LOGITS = 1 << 22
TILE_CLASSES = 512


def linear_cross_entropy(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    transposed: bool = False,
    label_smoothing: float = 0.0,
    mask: ArrayLike | None = None,
    backend: str | None = None,
) -> Array:
    """Returns `cross_entropy(x @ weight + bias, labels)` without storing the logits.

    The gradients do not store the logits either. `x` is `(..., features)`, and `labels` is `(...)`,
    as for `cross_entropy`. `weight` is `(features, classes)`, and may be float32 where `x` has a
    narrower dtype. The result is `(...)`, in float32, or in float64 if an argument is.

    - `bias` is `(classes,)`.
    - `transposed` says that `weight` is `(classes, features)`, like an embedding table.
    - `label_smoothing` is the share of the target that is spread evenly over all classes.
    - `mask` is boolean and broadcasts to `labels`. Where it is False, the loss and the gradient are
      0, whatever `x` and the label hold. The C++ kernel skips those rows.
    - `backend` is `"xla"`, `"native"`, or None for the fastest.

    >>> linear_cross_entropy(jnp.ones((3, 8)), jnp.zeros((8, 1000)), jnp.arange(3)).shape
    (3,)
    """
    smoothing = to_number("label_smoothing", label_smoothing, 0, 1)
    settings: Any = {"transposed": bool(transposed), "smoothing": smoothing, "backend": backend}
    loss = _checked(x, weight, bias, labels, mask, **settings)
    check_labels(labels, mask, jnp.shape(weight)[0 if transposed else 1])
    return loss


@compiled("transposed", "smoothing", by_rows=True)
def _checked(x: Any, weight: Any, bias: Any, labels: Any, mask: Any, **params: Any) -> Array:
    x, weight, transposed = to_float("x", x), to_float("weight", weight), params["transposed"]
    if x.ndim == 0:
        raise ValueError("x: expected shape (..., features), got ()")
    order = -1 if transposed else 1
    if weight.ndim != 2 or weight.shape[::order][0] != x.shape[-1] or not weight.size:
        shape = ", ".join([str(x.shape[-1]), "classes"][::order])
        raise ValueError(f"weight: expected shape ({shape}), got {weight.shape}")
    classes = weight.shape[::order][1]
    x = x.astype(weight.dtype) if 4 <= x.dtype.itemsize < weight.dtype.itemsize else x
    bias = jnp.zeros(classes) if bias is None else to_float("bias", bias)
    if bias.shape != (classes,):
        raise ValueError(f"bias: expected shape {(classes,)}, got {bias.shape}")
    labels, bias = to_labels(labels, (*x.shape[:-1], classes)), bias.astype(widen(x).dtype)
    mask = to_mask("mask", True if mask is None else mask, labels.shape)
    mask &= jnp.ones_like(labels, bool)
    if classes <= TILE_CLASSES and params["backend"] is None and x.dtype == bias.dtype:
        logits = project(x, (weight.T if transposed else weight).astype(x.dtype), bias, mask=mask)
        return cross_entropy(logits, labels, label_smoothing=params["smoothing"], mask=mask)
    shared = (jnp.expand_dims(a, range(x.ndim + 1 - a.ndim)) for a in (weight, bias))
    own = labels[..., None, None], mask[..., None, None]
    return FORWARD(x[..., None, :], *shared, *own, axes=(x.ndim,), **params).squeeze((-2, -1))


def _matmul(x: Array, weight: Array) -> Array:
    """`x @ weight`, summed in 32 bits or more. XLA is far faster without the axes of size 1."""
    dtype = widen(x).dtype
    if math.prod(weight.shape[:-2]) > 1:  # `vmap` has batched it
        return jnp.matmul(x, weight, preferred_element_type=dtype)
    matrix = weight.reshape(weight.shape[-2:])
    return jnp.dot(x.squeeze(-2), matrix, preferred_element_type=dtype)[..., None, :]


class _Tiles:
    """Cuts the classes into tiles of one width. The last tile overlaps the one before it.

    `x` is `(..., 1, features)`, the labels and the mask `(..., 1, 1)`, and all have one rank.
    `axes` may go on with the names of mesh axes, if these are the classes of one shard.
    """

    def __init__(
        self,
        x: Array,
        weight: Array,
        bias: Array,
        labels: Array,
        mask: Array,
        *,
        axes: Any,
        transposed: bool,
        smoothing: float,
    ) -> None:
        self.x, self.labels, self.classes = (
            keep(x, mask),
            labels - first_index(bias, axes),
            bias.shape[-1],
        )
        self._all_classes = count(bias, axes)
        self._arrays, self._axes = (weight, bias), (-2 if transposed else -1, -1)
        self._transposed, self._smoothing = transposed, smoothing
        rows = math.prod(x.shape[:-1])
        wanted = TILE_LOGITS // max(rows, 1) if isinstance(rows, int) else 0
        self._width = min(self.classes, max(TILE_CLASSES, wanted // 128 * 128))
        is_class = (labels >= 0) & (labels < self._all_classes)
        self.valid = keep(jnp.where(is_class, jnp.ones((), bias.dtype), jnp.nan), mask, 1)

    def fold(self, step: Rule, carry: Any) -> Any:
        """Repeats `carry = step(carry, first)`, with the first class that is new in each tile."""
        firsts = jnp.arange(0, self.classes, self._width, jnp.int32)
        return lax.scan(jax.checkpoint(lambda *a: (step(*a), None)), carry, firsts)[0]

    def _start(self, first: Array) -> Array:
        return jnp.minimum(first, self.classes - self._width)

    def cut(self, first: Array, arrays: Any = None) -> list[Array]:
        """Returns this tile's slices of the weight and the bias, or of `arrays` like them."""
        pairs = zip(arrays or self._arrays, self._axes, strict=True)
        return [lax.dynamic_slice_in_dim(a, self._start(first), self._width, d) for a, d in pairs]

    def add(self, first: Array, arrays: Any, parts: Any) -> list[Array]:
        """Adds `parts` to this tile's slices of `arrays`."""
        each = zip(arrays, self.cut(first, arrays), parts, self._axes, strict=True)
        start = self._start(first)
        return [lax.dynamic_update_slice_in_dim(a, old + new, start, d) for a, old, new, d in each]

    def by_class(self, weight: Array) -> Array:
        """Returns the weight as `(..., features, classes)`, in the dtype of `x`."""
        return (weight.mT if self._transposed else weight).astype(self.x.dtype)

    def logits(self, weight: Array, bias: Array) -> Array:
        return _matmul(self.x, self.by_class(weight)) + bias

    def targets(self, first: Array) -> tuple[Array, Array]:
        """Returns which classes the previous tile did not cover, and their target probabilities."""
        shape, dtype = (1,) * (self.x.ndim - 1) + (self._width,), self.valid.dtype
        numbers = self._start(first) + lax.broadcasted_iota(jnp.int32, shape, self.x.ndim - 1)
        hits = (1 - self._smoothing) * (numbers == self.labels).astype(dtype)
        return numbers >= first, keep(hits + self._smoothing / self._all_classes, numbers >= first)

    def logit_gradients(self, first: Array, log_sum: Array) -> Array:
        """Returns the gradient of each loss with respect to the tile's logits."""
        is_new, targets = self.targets(first)
        top, rest = jnp.split(log_sum, 2, -1)
        shifted = keep(self.logits(*self.cut(first)) - top - rest, is_new, -jnp.inf)
        return (jnp.exp(shifted) - targets) * self.valid


def _saving(
    x: Array,
    weight: Array,
    bias: Array,
    labels: Array,
    mask: Array,
    like: Array | None = None,
    *,
    with_dx: bool = True,
    **settings: Any,
) -> list[Array]:
    """Returns the loss, the log-sum-exp and each loss's gradient with respect to `x`.

    The log-sum-exp is two numbers, the largest logit and the rest, which a sum could round away.
    Without `with_dx`, it returns only the loss. With `like`, the guess follows: the gradients of
    the summed losses for the weight and the bias, with the leading axes of `like`, and a flag that
    is 1 if they were computed. The reference does not compute them, so all three are zeros.
    """
    tiles, axes = _Tiles(x, weight, bias, labels, mask, **settings), (x.ndim - 1,)

    def step(carry: Any, first: Array) -> Any:
        old_top, sums, picked, mean_weight = carry
        (is_new, targets), own = tiles.targets(first), tiles.cut(first)
        logits = keep(tiles.logits(*own), is_new, -jnp.inf)
        top = jnp.maximum(old_top, peak(logits, axes))
        shrink, exponentials = jnp.exp(old_top - top), jnp.exp(logits - top)
        if with_dx:
            own_mean = _matmul(exponentials.astype(x.dtype), tiles.by_class(own[0]).mT)
            mean_weight = mean_weight * shrink + own_mean
        picked += total(keep(logits, targets > 0) * targets, axes)
        return top, sums * shrink + total(exponentials, axes), picked, mean_weight

    zeros = jnp.zeros_like(tiles.valid)
    start = zeros + jnp.finfo(zeros.dtype).min, zeros, zeros, jnp.zeros_like(x, zeros.dtype)
    top, sums, picked, mean_weight = tiles.fold(step, start)
    if across := settings["axes"][1:]:
        own_top, top = top, peak(top, across)
        shrink = jnp.exp(own_top - top)
        sums, picked, mean_weight = lax.psum((sums * shrink, picked, mean_weight * shrink), across)
    loss = keep((top - picked + jnp.log(sums)) * tiles.valid, mask)
    if not with_dx:
        return [loss]
    target = _target_weight(weight, labels, **settings).astype(loss.dtype)
    if rounds(x) and loss.dtype == jnp.float32:  # so that it cancels the mean where that is right
        target = round_to_bfloat16(target)
    x_gradient = mean_weight / sums - target
    log_sum = jnp.concatenate([top, jnp.log(sums)], -1)
    saved = [loss, keep(log_sum, mask), keep(x_gradient * tiles.valid, mask)]
    return saved + ([] if like is None else _zeros(like, weight, bias, like))


def _target_weight(
    weight: Array, labels: Array, *, axes: Any, transposed: bool, smoothing: float
) -> Array:
    """Returns the target-weighted mean of the classes' weight vectors, `(..., 1, features)`."""
    table = widen(weight if transposed else weight.mT)
    labels -= first_index(table.mT, axes)
    if math.prod(table.shape[:-2]) > 1:  # `vmap` has batched it
        own = jnp.take_along_axis(table, labels, -2, mode="clip")
    else:
        sharding, rows = jax.typeof(labels).sharding, table.reshape(table.shape[-2:])
        own = rows.at[labels[..., 0]].get(
            mode="clip", out_sharding=sharding if any(sharding.spec) else None
        )
    own = keep(own, (labels >= 0) & (labels < table.shape[-2]))
    if smoothing:
        own = (1 - smoothing) * own + smoothing / count(table.mT, axes) * table.sum(
            -2, keepdims=True
        )
    return total(own, axes[1:])


def _zeros(like: Array, *arrays: Array) -> list[Array]:
    """Returns zeros shaped like each array, with the dtype and the leading axes of `like`."""
    return [jnp.zeros_like(a, like.dtype) + jnp.zeros_like(like) for a in arrays]


def _weight_gradient(
    x: Array,
    weight: Array,
    bias: Array,
    labels: Array,
    mask: Array,
    log_sum: Array,
    g: Array,
    like: Array,
    **settings: Any,
) -> list[Array]:
    """Returns the gradients of the weight and the bias, given the losses' cotangent `g`."""
    mask &= (g != 0) | jnp.isfinite(log_sum).all(-1, keepdims=True)  # as 0 times NaN is NaN
    tiles = _Tiles(x, weight, bias, labels, mask, **settings)

    def step(sums: Any, first: Array) -> Any:
        pull = jax.vjp(tiles.logits, *tiles.cut(first, sums))[1]
        return tiles.add(first, sums, pull(keep(tiles.logit_gradients(first, log_sum) * g, mask)))

    return tiles.fold(step, _zeros(like, weight, bias))


def _tangent(*operands: Array, **settings: Any) -> Array:
    *inputs, log_sum, _, _, _, d_weight, d_bias = operands
    tiles = _Tiles(*inputs, **settings)

    def step(change: Array, first: Array) -> Array:
        d_logits = tiles.logits(*tiles.cut(first, (d_weight, d_bias)))
        return change + total(tiles.logit_gradients(first, log_sum) * d_logits, (log_sum.ndim - 1,))

    return keep(tiles.fold(step, jnp.zeros_like(log_sum[..., :1])), inputs[-1])


def _call(
    x: Array,
    weight: Array,
    bias: Array,
    labels: Array,
    g: Array,
    like: Array | None = None,
    *,
    with_dx: bool,
    axes: Any,
    **settings: Any,
) -> list[Array]:
    """Returns the loss and the log-sum-exp, and then the gradients that are asked for.

    `with_dx` asks for that of `x`, and `like` for those of the weight and the bias.
    """
    shared = [weight, bias] + ([] if like is None else [like])
    leading = group_shape(x, *shared, core_ndim=2)
    weights, biases, *_ = in_groups(x, *shared, core_ndim=2)
    own = [a.reshape(len(weights), -1, a.shape[-1]) for a in (x, labels, g.astype(bias.dtype))]

    def of_group(x: Array, labels: Array, g: Array, weight: Array, bias: Array) -> Any:
        learnt = [(0,), (0,)] if like is None else [weight.shape, bias.shape]
        shapes = g.shape, (len(g), 2), x.shape if with_dx else (0,), *learnt
        is_read_as_it_is = rounds(x) and weight.dtype == jnp.bfloat16
        operands = x, weight if is_read_as_it_is else weight.astype(jnp.float32), bias, labels, g
        results = list(map(native.typed, shapes))
        return native.call("linear_cross_entropy", operands, results, rounds=rounds(x), **settings)

    loss, log_sum, x_gradient, *sums = native.sequential_vmap(of_group)(*own, weights, biases)
    results = [loss.reshape(labels.shape), log_sum.reshape(*labels.shape[:-1], 2)]
    results += [x_gradient.reshape(x.shape)] if with_dx else []
    if like is not None:
        wide = jnp.broadcast_shapes(*(a.shape[:-2] for a in shared))
        results += [sum_to(s.reshape(leading + s.shape[1:]), wide + s.shape[1:]) for s in sums]
    return results


def _native_forward(*operands: Array, **settings: Any) -> Array:
    return _call(*operands, with_dx=False, **settings)[0]


def _native_saving(*operands: Array, **settings: Any) -> list[Array]:
    saved = _call(*operands, with_dx=True, **settings)
    return saved + [jnp.ones_like(like) for like in operands[5:]]


def _native_weight_gradient(*operands: Array, **settings: Any) -> list[Array]:
    x, weight, bias, labels, mask, _, g, like = operands
    return _call(x, weight, bias, labels, keep(g, mask), like, with_dx=False, **settings)[2:]


def _op(name: str, reference: Rule, in_cpp: Rule, results: str) -> Op:
    """A letter of `results` says that one is for each row, or like the weight or the bias."""

    def factors(*types: Any, transposed: bool, **settings: Any) -> Factors:
        of = {"r": "_ _", "w": "c _" if transposed else "_ c", "b": "_ c"}
        own = results[:3] if len(types) == 5 else results  # without `like`, there is no guess
        return Factors(
            [of[a] for a in "rwb".ljust(len(types), "r")], [of[a] for a in own], reduced="c"
        )

    kernel = native.implementation(in_cpp, always)
    options: Any = {"broadcasts": [1, 2], "core_ndim": 2, "merge": total}
    options |= {"factors": factors, "is_always_per_shard": True}
    return Op(f"linear_cross_entropy{name}", reference, [kernel], **options)


FORWARD = _op(
    "", lambda *a, **settings: _saving(*a, with_dx=False, **settings), _native_forward, "r"
)
SAVING = _op("_saving", _saving, _native_saving, "rrrwbr")
WEIGHT_GRADIENT = _op("_weight_gradient", _weight_gradient, _native_weight_gradient, "wb")
TANGENT = Op("linear_cross_entropy_tangent", _tangent, broadcasts=[1, 2, 9, 10], core_ndim=2)


def _like(weight: Array, bias: Array) -> Array:
    """Returns zeros `(..., 1, 1)` with the leading axes of the weight's and bias's gradients.

    As an operand, it tells an op of the axes that `vmap` adds to those gradients.
    """
    corners = weight[..., :1, :1], bias[..., :1]
    return jnp.add(*(jnp.zeros_like(corner, bias.dtype) for corner in corners))


def _jvp(tangents: Any, *operands: Array, **params: Any) -> Any:
    """Skips the weight's gradient if the weight and the bias are frozen, as under LoRA."""
    (_, weight, bias, _, mask), (dx, *others) = operands, tangents[:3]
    like = _like(weight, bias) if any(type(t) is not ad.Zero for t in others) else None
    loss, log_sum, x_gradient, *guess = SAVING(*operands, like, **params)
    change = total(x_gradient * keep(widen(ad.instantiate_zeros(dx)), mask), params["axes"])
    if guess:
        others = [ad.instantiate_zeros(t) for t in others]
        change += TANGENT(*operands, log_sum, *guess, *others, **params)
    return loss, change


FORWARD.define_jvp(_jvp, symbolic_zeros=True)


@TANGENT.define_transpose
def _transpose(g: Array, *operands: Any, **params: Any) -> Any:
    *inputs, log_sum, weight_guess, bias_guess, has_guess = operands[:9]
    mask, axes = inputs[-1], tuple(d for d, size in enumerate(has_guess.shape) if size == 1)
    common = peak(keep(g, mask, -jnp.inf), axes)
    uses_guess = ~(mask & (g != common)).any(axes, keepdims=True) & (has_guess > 0)
    uses_guess &= mask.any(axes, keepdims=True) & (common != 0)
    common = keep(common, uses_guess)
    types = [t.aval if ad.is_undefined_primal(t) else jax.typeof(t) for t in operands[9:]]
    like = _like(*(ad.instantiate_zeros(ad.Zero(t)) for t in types))
    rest = WEIGHT_GRADIENT(*inputs, log_sum, g - common, like, **params)
    each = zip((weight_guess, bias_guess), rest, types, strict=True)
    return [g] * 9 + [  # JAX uses only the cotangents of the linear operands
        (sum_to(keep(common * guess, uses_guess), t.shape) + sum_to(own, t.shape)).astype(t.dtype)
        for guess, own, t in each
    ]
