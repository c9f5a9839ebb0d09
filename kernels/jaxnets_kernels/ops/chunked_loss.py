"""The fused head and loss in plain JAX, which takes a chunk of rows at a time.

XLA multiplies in the input's dtype. The cross-entropy ops, which on a GPU are Pallas kernels, turn
each chunk's logits into its losses and their gradient. The loss and both gradients take three
products.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnets_kernels._maths import Axes, keep, total
from jaxnets_kernels.ops import cross_entropy
from jaxnets_kernels.precision import rounds


def _chunk_rows(rows: int, features: int, classes: int, room: int) -> int:
    """Chunks are equal, and have `room` bytes of logits.

    Each adds to the whole of the weight's gradient, so with a large weight they get more rows.
    """
    most = max(room // (4 * classes), min(features // 2, 1024), 1)
    size = -(-rows // -(-rows // most))
    return min(size + -size % 8, rows)


def in_chunks(
    x: Array,
    labels: Array,
    mask: Array,
    g: Array,
    weight: Array,
    bias: Array,
    *,
    with_dx: bool,
    with_dw: bool,
    across: Axes,
    room: int,
    transposed: bool,
    smoothing: float,
) -> list[Any]:
    """Returns the losses, the log-sum-exps, and the gradients of `x`, the weight and the bias.

    `x` is `(rows, features)`. The labels, the mask and the losses' cotangent `g` are `(rows, 1)`.
    `across` names the mesh axes that split the classes. A gradient that is not asked for is None.
    """
    wide, narrow = bias.dtype, jnp.bfloat16 if rounds(x) and x.dtype == jnp.float32 else x.dtype
    matrix, classes = weight.astype(narrow), "cf" if transposed else "fc"
    back = wide if narrow == jnp.float16 else narrow  # small slopes would underflow in float16
    multiply = functools.partial(jnp.einsum, preferred_element_type=wide)

    def run(op: Any, *arrays: Array) -> Any:
        settings = {"axes": (1, *across), "smoothing": smoothing}
        return (
            op.reference(*arrays, **settings) if across else op(*arrays, backend=None, **settings)
        )

    def step(sums: Any, chunk: Any) -> Any:
        x, labels, mask, g = chunk
        logits = multiply(f"rf,{classes}->rc", x, matrix) + bias
        loss, top, scale = run(cross_entropy.FORWARD, logits, labels, mask)
        log_sum, dx = keep(jnp.concatenate([top, jnp.log(scale)], -1), mask), None
        if with_dx or with_dw:
            slopes = run(cross_entropy.BACKWARD, logits, labels, top, scale, g, mask)
        if with_dx:
            dx = multiply(f"rc,{classes}->rf", slopes.astype(back), matrix.astype(back))
        if with_dw:
            own = multiply(f"rf,rc->{classes}", x.astype(back), slopes.astype(back))
            sums = sums[0] + own, sums[1] + slopes.sum(0, keepdims=True)
        return sums, (loss, log_sum, dx)

    rows, arrays = x.shape[0], (keep(x, mask).astype(narrow), labels, mask, g)
    sums = tuple(jnp.zeros_like(a, wide) if with_dw else None for a in (weight, bias))
    size = isinstance(rows, int) and rows and _chunk_rows(rows, x.shape[1], bias.shape[-1], room)
    if not size or size == rows:
        sums, results = step(sums, arrays)
    else:
        padded = (jnp.pad(a, [(0, -rows % size), (0, 0)]) for a in arrays)
        chunks = [a.reshape(-1, size, a.shape[-1]) for a in padded]
        sums, results = lax.scan(jax.checkpoint(step, prevent_cse=False), sums, chunks)
        results = jax.tree.map(lambda a: a.reshape(-1, a.shape[-1])[:rows], results)
    loss, log_sum, dx = results
    return [loss, log_sum, None if dx is None else total(dx, across), *sums]
