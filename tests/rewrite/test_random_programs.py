"""Random expressions keep their values and gradients.

All axes have the same size or 1, so that a pattern which takes one for another still runs.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnets as jn
from tests.kernels.cases import normal
from tests.rewrite.support import assert_same, in_float64, with_gradients

N = 4
SHAPES = [(N,), (N,), (N, N), (N, N), (N, 1), (1, N), (N, N, N), (N, 1, N), (N, N, N, N), ()]
ACTIVATIONS = jax.nn.gelu, jax.nn.silu, jnp.tanh, jax.nn.sigmoid, jax.nn.softplus, jnp.sin


def random_program(seed):
    """Returns a function of arrays of `SHAPES`. Each step reads the last value and earlier ones."""

    def program(*arrays):
        draw, values = random.Random(seed), list(arrays)

        def other():
            return draw.choice(draw.choice([arrays, values]))

        def axis(x):
            return draw.choice([x.ndim - 1, draw.randrange(x.ndim)])

        def product(x):
            y, own = other(), axis(x)
            fitting = [d for d in range(y.ndim) if y.shape[d] == x.shape[own]]
            if not fitting or not 3 <= x.ndim + y.ndim <= 6:
                return x
            pairs = [(x, own), (y, draw.choice(fitting))][:: draw.choice([1, 1, -1])]
            (a, i), (b, j) = pairs
            return (
                jnp.tensordot(a, b, (i, j)) / draw.choice([1, 2])
                if draw.random() < 0.2
                else jnp.tensordot(a, b, (i, j))
            )

        def norm(x):
            first = axis(x)
            second = draw.choice([first, first, first, axis(x)])
            centred = x - x.mean(first, keepdims=draw.random() < 0.9)
            spread = draw.choice([x.var, (x * x).mean, (centred**2).mean])(second, keepdims=True)
            return draw.choice([x, centred, centred]) * jax.lax.rsqrt(spread + 0.3)

        def attention(x):
            if x.shape != (N,) * 4:
                return x
            names = ["bqhd", "bkhd", "bkhd", "bqhd", "bhqk"]
            q, k, v, y, w = (
                "".join(draw.sample(n, 4)) if draw.random() < 0.4 else n for n in names
            )
            logits = jnp.einsum(f"{q},{k}->{w}", x, arrays[8]) / 2
            logits += other() if draw.random() < 0.3 else 0
            logits = jnp.where(other() > 0, logits, -30.0) if draw.random() < 0.5 else logits
            weights = jax.nn.softmax(logits, draw.choice([w.index("k")] * 3 + [axis(x)]))
            values.extend([weights] * (draw.random() < 0.2))
            return jnp.einsum(f"{w},{v}->{y}", weights, jnp.cos(x))

        def convolution(x):
            if x.shape != (N,) * 4:
                return x
            layouts = ["".join(draw.sample(n, 4)) for n in ("NHWC", "HWIO", "NHWC")]
            return jax.lax.conv_general_dilated(
                x / 4, arrays[8], (1, 1), "SAME", None, None, tuple(layouts)
            )

        steps = [
            *[product] * 5,
            *[lambda x: x + other()] * 4,
            *[lambda x: draw.choice(ACTIVATIONS)(x)] * 3,
            *[attention, convolution, norm] * 2,
            lambda x: x * other(),
            lambda x: draw.choice([x - other(), other() - x]),
            lambda x: x / (1 + other() ** 2),
            lambda x: x.transpose(draw.sample(range(x.ndim), x.ndim)),
            lambda x: x.reshape(2, -1).T.reshape(x.shape) if x.size > 1 else x,
            lambda x: x.reshape(draw.sample(x.shape, x.ndim)),
            lambda x: draw.choice([jax.nn.softmax, jax.nn.log_softmax])(x, axis(x)),
        ]
        x = draw.choice([arrays[2], arrays[6], arrays[8], arrays[8]])
        for _ in range(12):
            values.append(x := draw.choice(steps)(x))
            x = jnp.tanh(x) if draw.random() < 0.1 else x
        return jnp.concatenate([x.ravel(), draw.choice(values).ravel()])

    return program


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 8)) for n in range(40)]
)
@jax.numpy_rank_promotion("allow")
def test_a_random_program(seed):
    program, arrays = random_program(seed), [normal(shape, i) / 2 for i, shape in enumerate(SHAPES)]
    expected = in_float64(with_gradients(program), *map(np.asarray, arrays))
    assert np.isfinite(expected[0]).all()
    assert_same(jax.jit(with_gradients(jn.accelerate(program)))(*arrays), expected, 3e-4)
