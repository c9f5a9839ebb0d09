"""Fused softmax, losses, reductions, norms and attention. See docs/kernels.md.

Each function agrees with the one of the same name in `jax.nn`, `jax.numpy` or optax, and works
under every JAX transformation. Each takes `backend`: `"xla"` (plain `jax.numpy`), `"native"` (C++,
on CPU) or, where its docstring lists one, a CUDA back end. With `None`, the fastest back end that
supports the call is picked when the function is lowered.

Each function computes in float32 or better, and the error bounds given are for float32. A bfloat16
or float16 result is the float32 result, rounded once more.
"""

from jaxnets_kernels import (
    attention,
    cross_entropy,
    layer_norm,
    linear_cross_entropy,
    log_softmax,
    log_softmax_backward,
    logsumexp,
    max,
    mean,
    rms_norm,
    softmax,
    softmax_backward,
    sum,
)

__all__ = [
    "attention",
    "cross_entropy",
    "layer_norm",
    "linear_cross_entropy",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "max",
    "mean",
    "rms_norm",
    "softmax",
    "softmax_backward",
    "sum",
]
