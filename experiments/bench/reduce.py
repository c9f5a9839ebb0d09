"""Sums over rows, columns and everything, and the other reductions."""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments.bench import table
from experiments.bench.race import ON_GPU, in_jax, in_numpy, in_torch, normal, torch
from experiments.bench.report import OURS
from experiments.bench.table import Entry, Heat
from jaxnets import kernels

SHAPES = [(4096, 4096), (256, 3072), (256, 1024), (80, 50000), (50000, 80), (4194304, 4)]
SHAPES += [(16384, 8192)] * ON_GPU
ODD_SHAPES = [(1021, 1531), (300007, 13), (60013, 33)]


def _logsumexp(x: np.ndarray, axis: int) -> Any:
    top = x.max(axis, keepdims=True)
    return np.log(np.exp(x - top).sum(axis)) + top.squeeze(axis)


def reduction(name: str, shape: tuple[int, ...], axis: int) -> Heat:
    x = normal(shape) + 0.5
    xla = getattr(jnp, name, jax.nn.logsumexp)
    numpy = functools.partial(getattr(np, name, _logsumexp), axis=axis)
    contestants = {
        OURS: in_jax(lambda x: getattr(kernels, name)(x, axis), x),
        "XLA": in_jax(lambda x: xla(x, axis), x),
        "PyTorch": in_torch(lambda x: getattr(torch, {"max": "amax"}.get(name, name))(x, axis), x),
        "NumPy": in_numpy(numpy, x),
    }
    flat = x.ravel()  # the lower bound on time is the fastest library's sum of this flat array
    floors = [in_jax(jnp.sum, flat), in_jax(kernels.sum, flat), in_torch(lambda x: x.sum(), flat)]
    return Heat(
        contestants, numpy(x.astype(np.float64)), floors, x.nbytes + x.nbytes // shape[axis]
    )


def entries() -> Iterator[Entry]:
    yield "sum", "2^26", functools.partial(reduction, "sum", (1 << 26,), 0)
    groups = [("sum", "sum", SHAPES), ("sum, odd sizes", "sum", ODD_SHAPES)]
    for op, name, shapes in groups + [(name, name, ODD_SHAPES) for name in ("max", "logsumexp")]:
        for shape in shapes:
            for axis in (0, 1):
                label = f"{shape[0]}x{shape[1]} axis {axis}"
                yield op, label, functools.partial(reduction, name, shape, axis)


def main(options: argparse.Namespace) -> None:
    table.run("reduce", entries(), options, "numpy")
