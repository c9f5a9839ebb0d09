"""Attention with and without a causal mask, and the memory that it takes."""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from experiments.bench import report, table
from experiments.bench.race import in_jax, in_torch, normal, torch
from experiments.bench.report import OURS
from experiments.bench.table import Entry, Heat
from jaxnets import kernels

SHAPES = [(32, 8, 57, 32), (8, 8, 512, 64), (1, 4, 2048, 64)]  # batch, heads, steps, head size
LENGTHS = [1024, 16384]


def _ours(causal: bool, heads: int, *three: Any, backend: Any = None) -> Any:
    split = (x.reshape(*x.shape[:2], heads, -1) for x in three)
    return kernels.attention(*split, is_causal=causal, backend=backend).reshape(three[0].shape)


def _jax(causal: bool, heads: int, *three: Any) -> Any:
    query, key, value = (x.reshape(*x.shape[:2], heads, -1) for x in three)
    return jax.nn.dot_product_attention(query, key, value, is_causal=causal).reshape(three[0].shape)


def _pytorch(causal: bool, heads: int, *three: Any) -> Any:
    split = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in three)
    y = torch.nn.functional.scaled_dot_product_attention(*split, is_causal=causal)
    return y.transpose(1, 2).flatten(2)


def _with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *four: jax.vjp(function, *four[:3])[1](four[3])


def _heat(shape: tuple[int, ...], causal: bool, gradient: bool) -> Heat:
    batch, heads, steps, size = shape
    arrays = [normal((batch, steps, heads * size), seed) for seed in range(3 + gradient)]
    ours, plain, peer = (functools.partial(f, causal, heads) for f in (_ours, _jax, _pytorch))
    exact = functools.partial(ours, backend="xla")
    wrap: Any = _with_gradient if gradient else lambda function: function

    def pytorch(*given: Any) -> Any:
        y = peer(*given[:3])
        return torch.autograd.grad(y, given[:3], given[3]) if gradient else y

    contestants = {
        OURS: in_jax(wrap(ours), *arrays),
        "XLA": in_jax(wrap(plain), *arrays),
        "PyTorch": in_torch(pytorch, *arrays, grad=gradient),
    }
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(jax.jit(wrap(exact))(*map(np.float64, arrays)))
    pairs = batch * heads * (steps * (steps + 1) // 2 if causal else steps**2)
    return Heat(contestants, expected, flops=4 * pairs * size * (3 if gradient else 1))


def _memory() -> None:
    function, rows = jax.jit(_with_gradient(functools.partial(_ours, True, 1))), []
    for length in LENGTHS:
        x = jax.ShapeDtypeStruct((8, length, 64), np.float32)
        usage: Any = function.lower(x, x, x, x).compile().memory_analysis()
        rows.append([f"{length:,}", f"{usage.temp_size_in_bytes / 1e6:.1f}"])
    report.print_table(["Steps of causal + gradient, 8x1 heads of 64", "Temporary MB"], rows)


def entries() -> Iterator[Entry]:
    for causal, gradient, shape in itertools.product((False, True), (False, True), SHAPES):
        op = ("causal" if causal else "unmasked") + " + gradient" * gradient
        yield op, "x".join(map(str, shape)), functools.partial(_heat, shape, causal, gradient)


def main(options: argparse.Namespace) -> None:
    table.run("attention", entries(), options)
    if not options.only:
        _memory()
