"""Times LSTM and GRU with and without gradients, and shows how cost grows with sequence length."""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxnets as jn
from experiments.bench import report, table
from experiments.bench.race import (
    HAS_TORCH,
    ON_GPU,
    Contestant,
    in_jax,
    in_torch,
    normal,
    race,
    torch,
)
from experiments.bench.report import OURS
from experiments.bench.table import Entry, Heat

SHAPES = [(64, 64, 128), (32, 128, 256), (1, 100, 64)]  # batch, steps, width
ODD_SHAPES = [(7, 53, 100), (1, 200, 600), (300, 21, 37)]
LENGTHS = [100, 1000, 10_000]


def _biases(name: str, cell: Any) -> tuple[np.ndarray, np.ndarray]:
    """Splits our single bias into PyTorch's input bias and hidden-state bias."""
    if name == "LSTM":
        return cell["bias"], 0 * cell["bias"]
    blocks = np.split(cell["bias"], 4)
    return np.concatenate(blocks[:3]), np.concatenate([0 * blocks[0], 0 * blocks[1], blocks[3]])


def _flax(name: str, cell: Any) -> tuple[Callable[[Any, Any], Any], Any]:
    width, rngs = len(cell["hidden"]), nnx.Rngs(0)
    peer: Any = (nnx.OptimizedLSTMCell if name == "LSTM" else nnx.GRUCell)(width, width, rngs=rngs)
    peer.dense_i.kernel[...], peer.dense_h.kernel[...] = cell["input"], cell["hidden"]
    (peer.dense_h if name == "LSTM" else peer.dense_i).bias[...] = _biases(name, cell)[0]
    graph, params, *rest = nnx.split(nnx.RNN(peer), nnx.Param, ...)
    return lambda params, x: nnx.merge(graph, params, *rest, copy=True)(x), params


def _pytorch(name: str, cell: Any, x: np.ndarray, g: np.ndarray | None) -> Contestant | None:
    if not HAS_TORCH:
        return None
    width = x.shape[-1]
    peer = getattr(torch.nn, name)(width, width, batch_first=True).to("cuda" if ON_GPU else "cpu")
    values = [cell["input"].T, cell["hidden"].T, *_biases(name, cell)]
    for parameter, value in zip(weights := list(peer.parameters()), values, strict=True):
        parameter.data.copy_(torch.tensor(value))
    if g is None:
        return in_torch(torch.inference_mode()(lambda x: peer(x)[0]), x)
    return in_torch(lambda x, g: torch.autograd.grad(peer(x)[0], [x, *weights], g), x, g, grad=True)


def _with_gradient(apply: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Differentiates by the input and the parameters. Only the input's gradient is checked."""
    return lambda params, x, g: jax.vjp(apply, params, x)[1](g)[::-1]


def _heat(name: str, shape: tuple[int, ...], gradient: bool) -> Heat:
    model = getattr(jn, name)(shape[-1], shape[-1])
    params = jax.device_get(model.init(jax.random.key(0)))
    x, g = normal(shape), normal(shape, 1) if gradient else None

    def entry(apply: Any, params: Any) -> Contestant:
        return in_jax(_with_gradient(apply), params, x, g) if gradient else in_jax(apply, params, x)

    contestants = {
        OURS: entry(model.apply, params),
        "PyTorch": _pytorch(name, params["0"], x, g),
        "Flax": entry(*_flax(name, params["0"])),
    }
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(np.float64, (params["0"], x, g) if gradient else (params["0"], x))
        scanned = jn.RNN(getattr(jn, f"{name}Cell")(shape[-1], shape[-1])).apply
        expected = jax.jit(_with_gradient(scanned) if gradient else scanned)(*wide)
        expected = np.asarray(jax.tree.leaves(expected)[0])
    products = x.size * (params["0"]["input"].size + params["0"]["hidden"].size) // shape[-1]
    return Heat(contestants, expected, flops=2 * products * (3 if gradient else 1))


def _growth(rounds: int) -> None:
    model, rows = jn.LSTM(128, 128), []
    params, function = model.init(jax.random.key(0)), _with_gradient(model.apply)
    for length in LENGTHS:
        x = normal((8, length, 128))
        ours = in_jax(function, params, x, x)
        usage: Any = jax.jit(function).lower(params, x, x).compile().memory_analysis()
        seconds = race({OURS: ours}, rounds)[OURS]
        figures = seconds / length * 1e6, usage.temp_size_in_bytes / length / 1e3
        rows.append([f"{length:,}", *(f"{v:.0f}" for v in (*figures, ours.compile_seconds * 1e3))])
    header = ["Steps of LSTM + gradient, 8x128", "µs a step", "Temporary kB a step", "Compile ms"]
    report.print_table(header, rows)


def entries() -> Iterator[Entry]:
    for note, shapes in (("", SHAPES), (", odd sizes", ODD_SHAPES)):
        for name, gradient, shape in itertools.product(("LSTM", "GRU"), (False, True), shapes):
            op = f"{name}{' + gradient' * gradient}{note}"
            yield op, "x".join(map(str, shape)), functools.partial(_heat, name, shape, gradient)


def main(options: argparse.Namespace) -> None:
    table.run("rnn", entries(), options, "flax")
    if not options.only:
        _growth(options.rounds or 7)
