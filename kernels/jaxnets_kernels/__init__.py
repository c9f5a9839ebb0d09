"""Fused array kernels, public as `jaxnets.kernels`.

Each agrees with its namesake in `jax.nn`, `jax.numpy` or optax, and works under every JAX
transformation. Each takes `backend`: `"xla"` (plain `jax.numpy`), `"native"` (C++, on CPU) or
`"pallas"` (CUDA). `None` picks the fastest that can serve, when the function is lowered.

Each computes in float32 or better, and states its error for float32. A bfloat16 or float16 result
is that, rounded once more.
"""

from jaxnets_kernels._attention import attention
from jaxnets_kernels._cross_entropy import cross_entropy
from jaxnets_kernels._layer_norm import layer_norm, rms_norm
from jaxnets_kernels._linear_cross_entropy import linear_cross_entropy
from jaxnets_kernels._log_softmax import log_softmax, log_softmax_backward
from jaxnets_kernels._reductions import logsumexp, max, mean, sum
from jaxnets_kernels._softmax import softmax, softmax_backward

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
