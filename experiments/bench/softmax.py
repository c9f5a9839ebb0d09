"""The softmax family, cross-entropy and layer norm."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments.bench import table
from experiments.bench.race import ON_GPU, in_jax, in_torch, normal, torch
from experiments.bench.report import OURS
from experiments.bench.table import Entry, Heat
from jaxnets import kernels

Shape = tuple[int, int]
SHAPES = [(1000, 1000), (80, 50000), (50000, 80)] + [(16384, 8192), (4096, 50257)] * ON_GPU
LOSS_SHAPES = [*SHAPES, (256, 50304)]
NORM_SHAPES = [(2048, 256), (4096, 768)]


def _log_softmax64(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float64)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def _heat(
    ours: Any, xla: Any, pytorch: Any, arrays: Any, expected: Any, floor: Any, grad: bool = False
) -> Heat:
    """Sets up a race. `floor` is an elementwise baseline that moves as much memory as the op."""
    large = [array for array in arrays if array.shape == arrays[0].shape]
    outputs = [a for a in jax.tree.leaves(expected) if np.shape(a) == arrays[0].shape]
    contestants = {
        OURS: in_jax(ours, *arrays),
        "XLA": in_jax(xla, *arrays),
        "PyTorch": in_torch(pytorch, *arrays, grad=grad),
    }
    floors = [in_jax(floor, *large), in_torch(floor, *large)]
    return Heat(contestants, expected, floors, arrays[0].nbytes * len(large + outputs))


def forward(name: str, shape: Shape) -> Heat:
    x = normal(shape)
    expected = _log_softmax64(x) if name == "log_softmax" else np.exp(_log_softmax64(x))
    ours, xla = getattr(kernels, name), getattr(jax.nn, name)
    return _heat(ours, xla, lambda x: getattr(torch, name)(x, -1), [x], expected, lambda x: -x)


def backward(name: str, shape: Shape) -> Heat:
    def formula(xp: Any, y: Any, g: Any) -> Any:
        if name == "softmax":
            return y * (g - (y * g).sum(-1, keepdims=True))
        return g - xp.exp(y) * g.sum(-1, keepdims=True)

    def pytorch(y: Any, g: Any) -> Any:
        return getattr(torch, f"_{name}_backward_data")(g, y, -1, y.dtype)

    log_y, g = _log_softmax64(normal(shape)), normal(shape, 1)
    y = np.exp(log_y) if name == "softmax" else log_y
    ours, xla = getattr(kernels, f"{name}_backward"), functools.partial(formula, jnp)
    arrays = [y.astype(np.float32), g]
    return _heat(ours, xla, pytorch, arrays, formula(np, y, g), lambda y, g: y + g)


def cross_entropy(shape: Shape) -> Heat:
    def with_gradient(loss: Callable[..., jax.Array]) -> Any:
        return jax.value_and_grad(lambda x, labels: loss(x, labels).mean())

    def pytorch(x: Any, labels: Any) -> Any:
        loss = torch.nn.functional.cross_entropy(x, labels)
        return loss, torch.autograd.grad(loss, x)

    x, labels = normal(shape), np.random.default_rng(1).integers(0, shape[1], shape[0], np.int32)
    log_y, hit = _log_softmax64(x), labels[:, None] == np.arange(shape[1])
    expected = -log_y[hit].mean(), (np.exp(log_y) - hit) / len(x)
    ours = with_gradient(kernels.cross_entropy)
    xla = with_gradient(optax.softmax_cross_entropy_with_integer_labels)
    return _heat(ours, xla, pytorch, [x, labels], expected, lambda x: -x, grad=True)


def layer_norm(shape: Shape) -> Heat:
    def with_gradient(norm: Callable[..., jax.Array]) -> Any:
        def run(x: jax.Array, scale: jax.Array, bias: jax.Array, g: jax.Array) -> Any:
            y, pull = jax.vjp(norm, x, scale, bias)
            return y, pull(g)

        return run

    def xla(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, epsilon=1e-5) * scale + bias  # as Flax computes it

    def pytorch(x: Any, scale: Any, bias: Any, g: Any) -> Any:
        y = torch.nn.functional.layer_norm(x, shape[1:], scale, bias)
        return y, torch.autograd.grad(y, (x, scale, bias), g)

    arrays = [normal(shape), normal(shape[1:], 1), normal(shape[1:], 2), normal(shape, 3)]
    with jax.enable_x64():
        expected = jax.device_get(with_gradient(xla)(*(a.astype(np.float64) for a in arrays)))
    ours, plain = with_gradient(kernels.layer_norm), with_gradient(xla)
    return _heat(ours, plain, pytorch, arrays, expected, lambda x, g: (-x, x + g), grad=True)


def entries() -> Iterator[Entry]:
    ops: list[tuple[str, Callable[[Shape], Heat], list[Shape]]] = [
        ("softmax", functools.partial(forward, "softmax"), SHAPES),
        ("log-softmax", functools.partial(forward, "log_softmax"), SHAPES),
        ("softmax backward", functools.partial(backward, "softmax"), SHAPES),
        ("log-softmax backward", functools.partial(backward, "log_softmax"), SHAPES),
        ("cross-entropy + gradient", cross_entropy, LOSS_SHAPES),
        ("layer norm + gradient", layer_norm, NORM_SHAPES),
    ]
    for op, prepare, shapes in ops:
        for shape in shapes:
            yield op, f"{shape[0]}x{shape[1]}", functools.partial(prepare, shape)


def main(options: argparse.Namespace) -> None:
    table.run("softmax", entries(), options)
