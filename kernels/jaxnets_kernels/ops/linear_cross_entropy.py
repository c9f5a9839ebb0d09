"""A linear layer fused with cross-entropy, so that the logits exist only a few rows at a time.

The weight's gradient depends on the cotangent of each loss, which the forward pass cannot know. For
a sum or a mean it is the same in every row. So the op guesses that it is 1, and forms the
weight's gradient while it has the logits. The backward pass scales that guess if all rows have
the same cotangent, and otherwise recomputes the logits. It never corrects the guess by subtracting
a row, since the rounding error of a large row would stay behind.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad
from jax.typing import ArrayLike

from jaxnets_kernels import native
from jaxnets_kernels._arguments import compiled, to_float, to_mask, to_number
from jaxnets_kernels._backends import CPU_ROOM, Rule, always
from jaxnets_kernels._maths import (
    group_shape,
    in_groups,
    keep,
    peak,
    sum_to,
    total,
    widen,
)
from jaxnets_kernels.ops.chunked_loss import in_chunks
from jaxnets_kernels.ops.cross_entropy import check_labels, cross_entropy, to_labels
from jaxnets_kernels.ops.dense import project
from jaxnets_kernels.ops.factors import Factors
from jaxnets_kernels.ops.op import Op
from jaxnets_kernels.precision import rounds

FEW_CLASSES = 512  # with no more than these, the logits take little memory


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
    if classes <= FEW_CLASSES and params["backend"] is None and x.dtype == bias.dtype:
        logits = project(x, (weight.T if transposed else weight).astype(x.dtype), bias, mask=mask)
        return cross_entropy(logits, labels, label_smoothing=params["smoothing"], mask=mask)
    shared = (jnp.expand_dims(a, range(x.ndim + 1 - a.ndim)) for a in (weight, bias))
    own = labels[..., None, None], mask[..., None, None]
    return FORWARD(x[..., None, :], *shared, *own, axes=(x.ndim,), **params).squeeze((-2, -1))


def _by_groups(
    of_group: Rule, operands: Any, g: Array, like: Array | None, with_dx: bool
) -> list[Array]:
    """Returns the loss and the log-sum-exp, and then the gradients that are asked for.

    `x` is `(..., 1, features)`, the labels and the mask `(..., 1, 1)`, and all have one rank.
    `with_dx` asks for the gradient of `x`, and `like` for those of the weight and the bias, with
    its leading axes. `of_group` gets matrices, for each set of weights that `vmap` has made.
    The log-sum-exp is two numbers, the largest logit and the rest, which a sum could round away.
    """
    x, weight, bias, labels, mask = operands
    shared = [weight, bias] + ([] if like is None else [like])
    leading = group_shape(x, *shared, core_ndim=2)
    weights = in_groups(x, *shared, core_ndim=2)[:2]
    rows = len(weights[0]), math.prod(x.shape[:-1]) // len(weights[0])
    own = [a.reshape(*rows, a.shape[-1]) for a in (x, labels, mask, g.astype(bias.dtype))]
    loss, log_sum, x_gradient, *sums = native.sequential_vmap(of_group)(*own, *weights)
    results = [loss.reshape(labels.shape), log_sum.reshape(*labels.shape[:-1], 2)]
    results += [x_gradient.reshape(x.shape)] if with_dx else []
    if like is not None:
        wide = jnp.broadcast_shapes(*(a.shape[:-2] for a in shared))
        results += [sum_to(s.reshape(leading + s.shape[1:]), wide + s.shape[1:]) for s in sums]
    return results


def _in_jax(
    operands: Any,
    g: Array,
    like: Any,
    with_dx: bool,
    *,
    axes: Any,
    room: int = CPU_ROOM,
    **settings: Any,
) -> list[Array]:
    """`axes` may go on with the names of the mesh axes that split the classes."""
    settings |= {"with_dx": with_dx, "with_dw": like is not None, "across": axes[1:], "room": room}
    return _by_groups(functools.partial(in_chunks, **settings), operands, g, like, with_dx)


def _in_cpp(
    operands: Any, g: Array, like: Any, with_dx: bool, *, axes: Any, **settings: Any
) -> list[Array]:
    def of_group(x: Array, labels: Array, mask: Array, g: Array, weight: Array, bias: Array) -> Any:
        learnt = [(0,), (0,)] if like is None else [weight.shape, bias.shape]
        shapes = g.shape, (len(g), 2), x.shape if with_dx else (0,), *learnt
        is_read_as_it_is = rounds(x) and weight.dtype == jnp.bfloat16
        weight = weight if is_read_as_it_is else weight.astype(jnp.float32)
        given, results = (x, weight, bias, labels, keep(g, mask)), list(map(native.typed, shapes))
        return native.call("linear_cross_entropy", given, results, rounds=rounds(x), **settings)

    return _by_groups(of_group, operands, g, like, with_dx)


def _forward(run: Rule, *operands: Array, **settings: Any) -> list[Array]:
    return run(operands, operands[4], None, False, **settings)[:1]


def _saving(run: Rule, *operands: Array, **settings: Any) -> list[Array]:
    """Also returns the log-sum-exp and each loss's gradient with respect to `x`.

    With a last operand `like`, the guess follows: the gradients of the summed losses for the weight
    and the bias.
    """
    like = operands[5] if len(operands) > 5 else None
    return run(operands[:5], operands[4], like, True, **settings)


def _weight_gradient(run: Rule, *operands: Array, **settings: Any) -> list[Array]:
    """Returns the gradients of the weight and the bias, given the losses' cotangent `g`."""
    *arrays, mask, log_sum, g, like = operands
    mask &= (g != 0) | jnp.isfinite(log_sum).all(-1, keepdims=True)  # as 0 times NaN is NaN
    return run([*arrays, mask], g, like, False, **settings)[2:]


def _gradient_types(*operands: Array, **settings: Any) -> list[Array]:
    """Returns zeros like the weight and the bias, with the dtype and the leading axes of `like`."""
    return [
        jnp.zeros_like(a, operands[-1].dtype) + jnp.zeros_like(operands[-1]) for a in operands[1:3]
    ]


def _saved_types(x: Array, weight: Array, bias: Array, *others: Array, **settings: Any) -> Any:
    loss = jnp.zeros_like(others[0], bias.dtype)
    saved = [loss, jnp.concatenate([loss, loss], -1), x.astype(bias.dtype)]
    return saved + (_gradient_types(x, weight, bias, others[2]) if len(others) > 2 else [])


def _tangent(*operands: Array, **settings: Any) -> Array:
    x, weight, bias, labels, mask, *_, d_weight, d_bias = operands

    def loss(weight: Array, bias: Array) -> Array:
        return _forward(_in_jax, x, weight, bias, labels, mask, **settings)[0]

    pairs = (jnp.broadcast_arrays(*pair) for pair in ((weight, d_weight), (bias, d_bias)))
    primals, tangents = zip(*pairs, strict=True)
    return jax.jvp(loss, primals, tangents)[1]


def _op(name: str, function: Rule, results: str, types: Rule) -> Op:
    """A letter of `results` says that one is for each row, or like the weight or the bias."""

    def factors(*types: Any, transposed: bool, **settings: Any) -> Factors:
        of = {"r": "_ _", "w": "c _" if transposed else "_ c", "b": "_ c"}
        own = results[:3] if len(types) == 5 else results  # without `like`, there is no guess
        return Factors(
            [of[a] for a in "rwb".ljust(len(types), "r")], [of[a] for a in own], reduced="c"
        )

    reference = functools.partial(function, _in_jax)
    return Op(
        f"linear_cross_entropy{name}",
        reference,
        [native.implementation(functools.partial(function, _in_cpp), always)],
        broadcasts=[1, 2],
        core_ndim=2,
        factors=factors,
        merge=total,
        in_blocks=reference,
        is_always_per_shard=True,
        results_like=types,
    )


FORWARD = _op("", _forward, "r", lambda *arrays, **settings: _saved_types(*arrays)[0])
SAVING = _op("_saving", _saving, "rrrwb", _saved_types)
WEIGHT_GRADIENT = _op("_weight_gradient", _weight_gradient, "wb", _gradient_types)
TANGENT = Op(
    "linear_cross_entropy_tangent",
    _tangent,
    broadcasts=[1, 2, 8, 9],
    core_ndim=2,
    results_like=lambda *arrays, **settings: arrays[5][..., :1],
)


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
    *inputs, log_sum, weight_guess, bias_guess = operands[:8]
    mask, axes = (
        inputs[-1],
        tuple(d for d, size in enumerate(_like(weight_guess, bias_guess).shape) if size == 1),
    )
    common = peak(keep(g, mask, -jnp.inf), axes)
    uses_guess = ~(mask & (g != common)).any(axes, keepdims=True)
    uses_guess &= mask.any(axes, keepdims=True) & (common != 0)
    common = keep(common, uses_guess)
    types = [t.aval if ad.is_undefined_primal(t) else jax.typeof(t) for t in operands[8:]]
    like = _like(*(ad.instantiate_zeros(ad.Zero(t)) for t in types))

    def gradients(has_rest: bool, common: Array, others: Array, *arrays: Any) -> list[Array]:
        inputs, log_sum, guesses, uses_guess, like = arrays
        each = zip(guesses, types, strict=True)
        found = [sum_to(keep(common * guess, uses_guess), t.shape) for guess, t in each]
        if has_rest:
            rest = WEIGHT_GRADIENT(*inputs, log_sum, others, like, **params)
            found = [a + sum_to(own, a.shape) for a, own in zip(found, rest, strict=True)]
        return [a.astype(t.dtype) for a, t in zip(found, types, strict=True)]

    # The usual case needs no second gradient, and no sum of one across devices. Its derivative
    # does, since the rest is 0 only at this `g`.
    short, full = functools.partial(gradients, False), functools.partial(gradients, True)
    either = jax.custom_jvp(lambda is_needed, *arrays: lax.cond(is_needed, full, short, *arrays))
    either.defjvp(lambda primals, tangents: jax.jvp(full, primals[1:], tangents[1:]))
    arrays = common, g - common, inputs, log_sum, (weight_guess, bias_guess), uses_guess, like
    # JAX uses only the cotangents of the linear operands.
    return [g] * 8 + either((mask & (g != common)).any(), *arrays)
