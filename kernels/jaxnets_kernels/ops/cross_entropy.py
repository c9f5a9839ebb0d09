"""Softmax cross-entropy with integer labels."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnets_kernels import native, pallas
from jaxnets_kernels._arguments import compiled, is_traced, to_float, to_mask, to_number
from jaxnets_kernels._maths import Axes, count, first_index, keep, peak, total, typed, widen
from jaxnets_kernels.ops.factors import along_last_axis
from jaxnets_kernels.ops.op import Op


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    label_smoothing: float = 0.0,
    mask: ArrayLike | None = None,
    backend: str | None = None,
) -> Array:
    """Returns each example's softmax cross-entropy, `-log_softmax(logits)[label]`.

    `logits` is `(..., classes)`, and `labels` is `(...)`, with integers from 0 to `classes - 1`.
    The result is `(...)`, in the dtype of `logits`. Any other label is an error; under `jit`, where
    values cannot be checked, it makes that example's loss and gradient NaN.

    - `label_smoothing` is the share of the target that is spread evenly over all classes.
    - `mask` is boolean and broadcasts to `labels`. Where it is False, the loss and the gradient are
      0, whatever the logits and the label hold.
    - `backend` is `"xla"`, `"native"`, `"pallas"`, or None for the fastest.

    The loss is computed in float32 or better, with an error of about `1e-6 * max(1, loss)`. Neither
    the loss nor its gradient stores the probabilities.

    >>> cross_entropy(jnp.array([[-jnp.inf, 0.0]]), jnp.array([1]))
    Array([0.], dtype=float32)
    """
    smoothing = to_number("label_smoothing", label_smoothing, 0, 1)
    loss = _checked(logits, labels, mask, smoothing=smoothing, backend=backend)
    check_labels(labels, mask, np.shape(logits)[-1])
    return loss


def check_labels(labels: Any, mask: Any, classes: int) -> None:
    """Raises if an unmasked label is out of range. Traced labels cannot be checked."""
    if is_traced((labels, mask)):
        return
    if not all(getattr(a, "is_fully_addressable", True) for a in (labels, mask)):
        return  # other hosts hold part of them
    values = np.asarray(labels)
    wrong = (values < 0) | (values >= classes) if isinstance(classes, int) else np.False_
    if mask is not None:
        wrong = wrong & np.asarray(mask)
    if wrong.any():
        raise ValueError(
            f"labels: expected 0 to {classes - 1} for {classes} classes, got {values[wrong][0]}. "
            "Count classes from 0, and leave examples out with mask=."
        )


def to_labels(labels: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Checks the labels for logits of this shape, and returns them as int32."""
    labels = jnp.asarray(labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels: expected integers, got dtype {labels.dtype}")
    if labels.shape != shape[:-1]:
        raise ValueError(
            f"labels: expected shape {shape[:-1]} for logits of shape {shape}, got {labels.shape}"
        )
    if isinstance(shape[-1], int) and shape[-1] >= 2**31:
        raise ValueError(f"logits: expected fewer than 2**31 classes, got {shape[-1]}")
    if labels.dtype.itemsize > 4:  # narrowing must not wrap a wrong label into a right one
        labels = jnp.where((labels >= 0) & (labels < 2**31), labels.astype(jnp.int32), -1)
    return labels.astype(jnp.int32)


@compiled("smoothing", by_rows=True)
def _checked(
    logits: ArrayLike, labels: ArrayLike, mask: Any, *, smoothing: float, backend: str | None
) -> Array:
    logits = to_float("logits", logits)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits: expected shape (..., classes), got {logits.shape}")
    labels = to_labels(labels, logits.shape)
    if (mask := to_mask("mask", mask, labels.shape)) is not None:
        mask = (mask & jnp.ones_like(labels, bool))[..., None]
    params: dict[str, Any] = {
        "axes": (logits.ndim - 1,),
        "smoothing": smoothing,
        "backend": backend,
    }
    loss = FORWARD(logits, labels[..., None], mask, **params)[0]
    return loss.squeeze(-1)


def _parts(logits: Array, labels: Array, mask: Array | None, axes: Axes) -> tuple[Array, ...]:
    """Returns the row maxima, the logits minus those, the one-hot labels, and a validity factor.

    The factor is NaN for an unmasked row whose label is out of range, and 1 otherwise.
    """
    x, classes = keep(widen(logits), mask), count(logits, axes)
    top = peak(x, axes)
    numbers = lax.broadcasted_iota(jnp.int32, (1,) * (x.ndim - 1) + x.shape[-1:], x.ndim - 1)
    one_hot = numbers == labels - first_index(x, axes)
    valid = jnp.where((labels >= 0) & (labels < classes), jnp.ones_like(top), jnp.nan)
    return top, x - top, one_hot, keep(valid, mask, 1)


def _forward(
    logits: Array, labels: Array, mask: Array | None = None, *, axes: Axes, smoothing: float
) -> tuple[Array, Array, Array]:
    top, x, one_hot, valid = _parts(logits, labels, mask, axes)
    scale = total(jnp.exp(x), axes)
    loss = jnp.log(scale) - (1 - smoothing) * total(keep(x, one_hot), axes)
    if smoothing:
        loss -= smoothing / count(x, axes) * total(x, axes)
    return keep(loss * valid, mask).astype(logits.dtype), top, scale


def _logit_gradient(
    logits: Array, labels: Array, mask: Array | None, axes: Axes, smoothing: float
) -> Array:
    """Returns each loss's gradient. It recomputes the statistics, so it is differentiable."""
    _, x, one_hot, valid = _parts(logits, labels, mask, axes)
    target = (1 - smoothing) * one_hot.astype(x.dtype) + smoothing / count(x, axes)
    return (jnp.exp(x) / total(jnp.exp(x), axes) - target) * valid


def _backward(
    logits: Array,
    labels: Array,
    _top: Array,
    _scale: Array,
    g: Array,
    mask: Array | None = None,
    *,
    axes: Axes,
    smoothing: float,
) -> Array:
    return keep(_logit_gradient(logits, labels, mask, axes, smoothing) * widen(g), mask).astype(
        logits.dtype
    )


def _tangent(
    dx: Array,
    logits: Array,
    labels: Array,
    _top: Array,
    _scale: Array,
    mask: Array | None = None,
    *,
    axes: Axes,
    smoothing: float,
) -> Array:
    change = total(_logit_gradient(logits, labels, mask, axes, smoothing) * widen(dx), axes)
    return keep(change, mask).astype(logits.dtype)


def _native_forward(logits: Array, labels: Array, *mask: Array, **settings: Any) -> Any:
    stat = typed(labels.shape)
    results = typed(labels.shape, logits.dtype), stat, stat
    return native.call("cross_entropy", [logits, labels, *mask], results, **settings)


def _native_backward(logits: Array, *others: Array, **settings: Any) -> Any:
    result = typed(logits.shape, logits.dtype)
    return native.call("cross_entropy_backward", [logits, *others], result, **settings)


FORWARD = Op(
    "cross_entropy",
    _forward,
    [native.implementation(_native_forward), pallas.implementation("cross_entropy")],
    core_ndim=1,
    factors=along_last_axis(results=3),
)
BACKWARD = Op(
    "cross_entropy_backward",
    _backward,
    [native.implementation(_native_backward), pallas.implementation("cross_entropy_backward")],
    core_ndim=1,
    factors=along_last_axis(results=1),
)
TANGENT = Op("cross_entropy_tangent", _tangent, core_ndim=1)


@FORWARD.define_jvp
def _jvp(tangents: Any, logits: Array, labels: Array, *mask: Array, **params: Any) -> Any:
    loss, top, scale = FORWARD(logits, labels, *mask, **params)
    change = TANGENT(tangents[0], logits, labels, top, scale, *mask, **params)
    # Only kernels read the statistics; every derivative is taken through the logits.
    return (loss, top, scale), (change, jnp.zeros_like(top), jnp.zeros_like(scale))


@TANGENT.define_transpose
def _transpose(g: Array, _: Any, *saved: Array, **params: Any) -> Any:
    return BACKWARD(*saved[:4], g, *saved[4:], **params)
