"""Every op beside its definition in float64 NumPy, as a function of one array."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnets_kernels as kernels
from jaxnets_kernels.native import library
from jaxnets_kernels.ops.attention import attend
from jaxnets_kernels.ops.attention_mask import Mask
from jaxnets_kernels.ops.batch_norm import batch_norm
from jaxnets_kernels.ops.convolution import convolve
from jaxnets_kernels.ops.dense import project
from jaxnets_kernels.ops.gelu import gelu
from jaxnets_kernels.ops.layer_norm import rms_norm
from jaxnets_kernels.ops.pooling import pool
from jaxnets_kernels.ops.recurrence import recur
from jaxnets_kernels.ops.windows import Window

needs_native = pytest.mark.skipif(not library.library(), reason="the native back end is not built")
BACKENDS = ["xla", pytest.param("native", marks=needs_native)]
TOLERANCE = {"float64": 1e-11, "float32": 3e-6, "bfloat16": 8e-3, "float16": 1e-3}


def in_every_instruction_set(backend):
    names = library.instruction_sets() if backend == "native" else []
    try:
        for name in names[1:]:
            library.use_instruction_set(name)
            yield
    finally:
        if names:
            library.use_instruction_set(names[0])
    yield


def normal(shape, seed=0, dtype="float32"):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(jnp.dtype(dtype))


def fixed(shape, seed):
    """Values that every dtype holds exactly."""
    return np.random.default_rng(seed).integers(-8, 9, shape) / 4


def labels_for(shape):
    return np.random.default_rng(1).integers(0, max(1, shape[-1]), shape[:-1])


def assert_close(actual, expected, dtype=None, slack=1):
    tolerance = slack * TOLERANCE[jnp.dtype(dtype or actual.dtype).name]
    assert actual.shape == np.shape(expected)
    size = np.abs(expected)[np.isfinite(expected)].max(initial=1e-30)
    actual = np.asarray(actual).astype(np.float64)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * size)


def logsumexp(x, axis, where, keepdims=False):
    x = np.where(where, x, -np.inf)
    top = x.max(axis, keepdims=True, initial=-np.inf)
    top = np.where(np.isfinite(top), top, 0)
    result = top + np.log(np.exp(x - top).sum(axis, keepdims=True))
    return result if keepdims else result.squeeze(axis)


def log_softmax(x, axis, where=True):
    return np.where(where, x - logsumexp(x, axis, where, keepdims=True), -np.inf)


def quiet_softmax(x, axis, where):
    return np.where(where, np.exp(x - np.logaddexp(0, logsumexp(x, axis, where, True))), 0)


def softmax_backward(x, axis, where):
    y, g = x / 8, x * x
    return y * (g - (y * g).sum(axis, keepdims=True))


def cross_entropy(x, where, smoothing):
    log_y = log_softmax(x, -1)
    loss = -np.take_along_axis(log_y, labels_for(x.shape)[..., None], -1)[..., 0]
    if smoothing:
        loss = (1 - smoothing) * loss - smoothing * log_y.mean(-1)
    return np.where(np.broadcast_to(where, x.shape)[..., 0], loss, 0)


def layer_norm(x, scale, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    run: Callable  # (x, axis, where, backend)
    define: Callable  # (x, axis, where)
    any_axis: bool = True
    takes_mask: bool = True
    slack: int = 1  # for a case that rounds on its way in

    def __call__(self, x, axis=-1, where=None, *, backend):
        return self.run(x, axis, where, backend)

    def expected(self, x, axis=-1, where=None):
        x = np.asarray(x).astype(np.float64)
        with np.errstate(all="ignore"):
            return self.define(x, axis, True if where is None else where)

    def slope(self, x, direction, *args):
        """The derivative along `direction`, by central differences."""
        x, step = np.asarray(x, np.float64), 1e-6 * np.asarray(direction, np.float64)
        with np.errstate(all="ignore"):
            change = self.expected(x + step, *args) - self.expected(x - step, *args)
        return np.nan_to_num(change / 2e-6)  # masked entries are constant, at -inf or NaN


def _along(name, define, function=None, **options):
    function = function or getattr(kernels, name)
    return Case(name, lambda x, a, w, b: function(x, a, where=w, backend=b, **options), define)


def _cross_entropy(name, smoothing):
    def run(x, axis, where, backend):
        mask = None if where is None else where[..., 0]
        labels = labels_for(x.shape)
        return kernels.cross_entropy(
            x, labels, label_smoothing=smoothing, mask=mask, backend=backend
        )

    return Case(name, run, lambda x, a, w: cross_entropy(x, w, smoothing), any_axis=False)


def _rows(x):
    return fixed(x.shape[-1:], 2), fixed(x.shape[-1:], 3)


CASES = [
    _along("softmax", lambda x, a, w: np.exp(log_softmax(x, a, w))),
    _along("quiet_softmax", quiet_softmax, kernels.softmax, quiet=True),
    _along("log_softmax", log_softmax),
    _along("sum", lambda x, a, w: x.sum(a, where=w)),
    _along("mean", lambda x, a, w: x.sum(a, where=w) / np.ones_like(x).sum(a, where=w)),
    _along("max", lambda x, a, w: x.max(a, where=w, initial=-np.inf)),
    _along("logsumexp", logsumexp),
    Case(
        "softmax_backward",
        lambda x, a, w, b: kernels.softmax_backward(x / 8, x * x, a, backend=b),
        softmax_backward,
        takes_mask=False,
        slack=4,
    ),
    Case(
        "log_softmax_backward",
        lambda x, a, w, b: kernels.log_softmax_backward(x / 8, x * x, a, backend=b),
        lambda x, a, w: x * x - np.exp(x / 8) * (x * x).sum(a, keepdims=True),
        takes_mask=False,
        slack=4,
    ),
    _cross_entropy("cross_entropy", 0.0),
    _cross_entropy("smoothed_cross_entropy", 0.2),
    Case(
        "layer_norm",
        lambda x, a, w, b: kernels.layer_norm(x, *_rows(x), backend=b),
        lambda x, a, w: layer_norm(x, *_rows(x)),
        any_axis=False,
        takes_mask=False,
    ),
    Case(
        "rms_norm",
        lambda x, a, w, b: rms_norm(x, _rows(x)[0], backend=b),
        lambda x, a, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * _rows(x)[0],
        any_axis=False,
        takes_mask=False,
    ),
]


# The layers' ops. Those on sequences take the last axis of x as time.


def _constant(x, shape, seed, leading=()):
    return np.broadcast_to(fixed(shape, seed) / 4, leading + shape).astype(x.dtype)


def _steps(x, width, seed):
    """A vector for each element."""
    scale, shift = (_constant(x, (width,), seed + i, x.shape) for i in (0, 100))
    return x[..., None] * scale + shift


def _dense_weights(x):
    return _constant(x, (x.shape[-1], 17), 2), _constant(x, (17,), 3)


def _attention(x, axis, where, backend):
    query = _steps(x if where is None else jnp.where(where, x, 0), 4, 2)
    mask = Mask(causal=True, keys=where)
    y = attend(query, _steps(x, 4, 3), _steps(x, 4, 4), mask, heads=2, backend=backend)
    return y[..., 0] + y[..., 3]


def _define_attention(x, axis, where):
    where, x = np.broadcast_to(where, x.shape), np.where(where, x, 0)
    query, key, value = (_steps(x, 4, seed) for seed in (2, 3, 4))
    visible, y = np.tri(x.shape[-1], dtype=bool) & where[..., None, :], 0
    for head, feature in (slice(0, 2), 0), (slice(2, 4), 3):
        weights = np.exp(log_softmax(query[..., head] @ key[..., head].mT / 2**0.5, -1, visible))
        y += (weights * value[..., None, :, feature]).sum(-1)
    return y


def _lstm(x, axis, where, backend):
    carry, weights = _constant(x, (2, 2), 3, x.shape[:-1]), _constant(x, (2, 8), 4)
    bias = _constant(x, (8,), 5)
    return recur(_steps(x, 8, 2), carry, weights, where, bias, cell="lstm", backend=backend)[0].sum(
        -1
    )


def _define_lstm(x, axis, where):
    where, y = np.broadcast_to(where, x.shape), np.zeros(x.shape)
    (h, c), sums = _constant(x, (2, 2), 3), _steps(x, 8, 2) + _constant(x, (8,), 5)
    for t in range(x.shape[-1]):
        i, f, g, o = np.split(sums[..., t, :] + h @ _constant(x, (2, 8), 4), 4, -1)
        live = where[..., t, None]
        c = np.where(live, c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i)), c)
        h = np.where(live, np.tanh(c) / (1 + np.exp(-o)), h)
        y[..., t] = (h * live).sum(-1)
    return y


_CAUSAL = (Window(3, 1, (2, 0)),)


def _in_windows(steps, fill):
    """`(..., time, features, 3)`: each step after the two before it."""
    edges = [(0, 0)] * (steps.ndim - 2) + [(2, 0), (0, 0)]
    padded = np.pad(steps, edges, constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, 3, -2)


def _convolution(x, axis, where, backend):
    weight = _constant(x, (3, 4, 2), 3)
    return convolve(_steps(x, 4, 2), weight, windows=_CAUSAL, backend=backend).sum(-1)


def _define_convolution(x, axis, where):
    return np.einsum("...it,tio->...", _in_windows(_steps(x, 4, 2), 0), _constant(x, (3, 4, 2), 3))


def _pooling(x, axis, where, backend):
    steps = jnp.stack([x, x * x], -1)
    both = [pool(steps, _CAUSAL, takes_max=m, backend=backend) for m in (True, False)]
    return sum(both).sum(-1)


def _define_pooling(x, axis, where):
    windows = _in_windows(np.stack([x, x * x], -1), np.nan)
    return (np.nanmax(windows, -1) + np.nanmean(windows, -1)).sum(-1)


def _batch_norm(x, axis, where, backend):
    """Each row is a batch."""

    def of_row(steps, mask):
        rows = _constant(x, (2, 2), 3)
        return batch_norm(steps, *rows, mask, eps=1e-5, activation="silu", backend=backend)[0]

    if where is not None:
        x, where = jnp.where(where, x, 0), jnp.broadcast_to(where, x.shape)
    of_rows = functools.reduce(lambda f, _: jax.vmap(f), x.shape[:-1], of_row)
    return of_rows(jnp.stack([x, x * x], -1), where).sum(-1)


def _define_batch_norm(x, axis, where):
    steps, kept = np.stack([x, x * x], -1), np.broadcast_to(where, x.shape)[..., None]
    count, (scale, bias) = kept.sum(-2, keepdims=True), _constant(x, (2, 2), 3)
    centred = steps - steps.sum(-2, keepdims=True, where=kept) / count
    variance = (centred**2).sum(-2, keepdims=True, where=kept) / count
    z = centred / np.sqrt(variance + 1e-5) * scale + bias
    return (z / (1 + np.exp(-z))).sum(-1, where=kept)


LAYER_CASES = [
    Case(
        "dense",
        lambda x, a, w, b: project(x, *_dense_weights(x), backend=b),
        lambda x, a, w: x @ _dense_weights(x)[0] + _dense_weights(x)[1],
        any_axis=False,
        takes_mask=False,
    ),
    Case(
        "gelu",
        lambda x, a, w, b: gelu(jnp.asarray(x), b),
        lambda x, a, w: x * (1 + np.vectorize(math.erf, "d")(x / 2**0.5)) / 2,
        any_axis=False,
        takes_mask=False,
    ),
    Case("attention", _attention, _define_attention, any_axis=False),
    Case("recurrence", _lstm, _define_lstm, any_axis=False),
    Case("convolution", _convolution, _define_convolution, any_axis=False, takes_mask=False),
    Case("pooling", _pooling, _define_pooling, any_axis=False, takes_mask=False),
    Case("batch_norm", _batch_norm, _define_batch_norm, any_axis=False),
]
BY_NAME = {case.name: case for case in CASES + LAYER_CASES}

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
every_op = pytest.mark.parametrize("case", BY_NAME.values(), ids=lambda case: case.name)
every_backend = pytest.mark.parametrize("backend", BACKENDS)
