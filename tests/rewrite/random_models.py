"""Random models of built-in layers, users' subclasses, tied weights and plain `jnp`."""

import dataclasses
import random
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxnets as jn
from jaxnets_kernels.ops.activations import NAMES

frozen = dataclasses.dataclass(frozen=True)


class Wrapping:
    """Makes a subclass that changes a built-in layer's input and its output."""

    def apply(self, params, x, **options):
        return 0.5 - super().apply(params, jnp.flip(x, -1) - 0.25, **options)


WRAPPED = {
    kind: type(f"Wrapped{kind.__name__}", (Wrapping, kind), {})
    for kind in (jn.Dense, jn.Conv2D, jn.MLP, jn.GatedMLP, jn.Sequential, jn.Activation)
}


def _reversed_gradient(x):
    function = jax.custom_jvp(lambda x: jnp.maximum(x, 0))
    function.defjvps(lambda g, y, x: -g)
    return function(x)


# Each keeps the shape. `w` is a square matrix, and `b` a vector.
FORMULAS = [
    lambda x, w, b: jax.nn.relu(x @ w + b),
    lambda x, w, b: x + jax.nn.gelu(x @ w + b) @ w.T,
    lambda x, w, b: jnp.einsum("oi,...i->...o", w, x) * b - b,
    lambda x, w, b: jax.nn.silu(x @ w) * (x @ w.T + b),
    lambda x, w, b: (y := x @ w + b) + jnp.tanh(y),
    lambda x, w, b: (x - b) / (1 + b * b),
    lambda x, w, b: x @ (w * lax.rsqrt((w * w).sum(0))),
    lambda x, w, b: _reversed_gradient(x @ w + b),
    lambda x, w, b: jax.checkpoint(lambda x: jnp.maximum(x @ w + b, 0))(x),
    lambda x, w, b: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, jnp.stack([w, w.T]))[0],
    lambda x, w, b: lax.cond(b[0] > 0, lambda: x @ w + x, lambda: x @ w.T + b),
    lambda x, w, b: (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 0.1) * b,
]


@frozen
class Plain(jn.Layer):
    width: int
    formula: int

    def init(self, key):
        return {"weight": jnp.eye(self.width), "bias": jnp.zeros(self.width)}

    def apply(self, params, x, *, mask=None, state=None):
        return FORMULAS[self.formula](x, params["weight"], params["bias"])


@frozen
class Tied(jn.Composite):
    """Uses one child's weight in that child, in another built-in layer, and in plain `jnp`."""

    dense: Any

    def forward(self, run, x, mask):
        weight, width = run.params["dense"]["weight"], self.dense.outputs
        back = jn.Dense(width, self.dense.inputs, bias=False)
        return back.apply({"weight": weight.T}, run("dense", x, mask) + jnp.sin(x @ weight))


class Builder:
    """Draws layers that keep their input's shape: `rank` axes, the last of `width` features."""

    def __init__(self, seed, width, rank):
        self.random, self.width, self.rank = random.Random(seed), width, rank

    def make(self, kind, *arguments, **settings):
        is_wrapped = kind in WRAPPED and self.random.random() < 0.2
        return (WRAPPED[kind] if is_wrapped else kind)(*arguments, **settings)

    def activation(self):
        return self.make(jn.Activation, self.random.choice([n for n in NAMES if n != "step"]))

    def layers(self, depth):
        return [layer for _ in range(self.random.randint(1, 3)) for layer in self.group(depth)]

    def group(self, depth):
        width, draw = self.width, self.random
        hidden, bias = draw.choice([3, 17, 130]), draw.random() < 0.7
        options = [
            lambda: [self.make(jn.Dense, width, width, bias=bias), self.activation()],
            lambda: [self.make(jn.MLP, [width, hidden, width], self.activation())],
            lambda: [self.make(jn.GatedMLP, width, hidden, bias=bias)],
            lambda: [draw.choice([jn.BatchNorm, jn.Standardize, jn.LayerNorm, jn.Bias])(width)],
            lambda: [Tied(jn.Dense(width, hidden, bias=bias))],
            *[lambda: [Plain(width, draw.randrange(len(FORMULAS)))]] * 2,
        ]
        if self.rank == 2:
            settings = {
                "gated": bias,
                "causal": bias,
                "rotary": bias,
                "norm": draw.choice(["pre", "post"]),
            }
            options += [lambda: [jn.TransformerBlock(width, 2, hidden, **settings)]] * 3
        if self.rank == 3:
            size, groups = draw.choice([1, 3]), draw.choice([1, 2, width])
            after = [jn.BatchNorm(width), self.activation(), jn.MaxPool2D(2), jn.Upsample2D(2)]
            convolution = self.make(jn.Conv2D, width, width, size, groups=groups, bias=bias)
            options += [lambda: [convolution, *after[: draw.choice([0, 1, 2, 4])]]] * 6
        if depth:
            options += [
                lambda: [jn.Residual(*self.layers(depth - 1)), self.activation()],
                lambda: [jn.Parallel(*self.layers(depth - 1)[:2], merge="add")][: self.rank < 3],
                lambda: [self.make(jn.Sequential, *self.group(depth - 1))] * 2,
            ]
        return draw.choice(options)()


def random_case(seed):
    """Returns a model, its parameters and state, an input, and a mask or None."""
    numbers = np.random.default_rng(seed)
    shape = [(300, 20), (5, 9, 132), (3, 8, 6, 20), (7, 132), (40, 7, 8), (2, 4, 4, 132)][seed % 6]
    builder = Builder(seed, shape[-1], len(shape) - 1)
    model = jn.Sequential(*builder.layers(2), jn.Dense(shape[-1], 5))

    def draw(like):
        spread = np.prod(like.shape[:-1]) ** -0.5 if like.ndim > 1 else 0.5
        return (spread * numbers.standard_normal(like.shape)).astype(np.float32)

    shapes = jax.eval_shape(lambda: (model.init(jax.random.key(0)), model.init_state()))
    params, state = jax.tree.map(draw, shapes)
    state = jax.tree.map(lambda a: 0.5 + abs(a), state)
    is_masked = len(shape) == 3 and numbers.random() < 0.7
    mask = (
        np.arange(shape[1]) < numbers.integers(1, shape[1] + 1, (shape[0], 1))
        if is_masked
        else None
    )
    return model, params, state, numbers.standard_normal(shape).astype(np.float32), mask
