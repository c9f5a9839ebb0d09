"""Times prediction with small dense networks, from NumPy input to NumPy output."""

import argparse
import functools
import importlib.util
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

import jaxnets as jn
from experiments.bench import report, table
from experiments.bench.race import HAS_TORCH, ON_GPU, Contestant, normal, torch
from experiments.bench.report import OURS
from experiments.bench.table import Entry, Heat
from jaxnets.predictor import usable_cores

NETWORKS = [
    ((18, 58, 58, 256), "softsign"),
    ((7, 16, 16, 224), "softsign"),
    ((784, 128, 10), "relu"),
]
ODD_NETWORKS = [((33, 100, 100, 100, 1), "tanh"), ((124, 509, 509, 129), "relu")]
ROWS, ODD_ROWS = [1, 64, 4096, 100_000], [13, 20_011]
NUMPY: dict[str, Callable[[Any], Any]] = {
    "softsign": lambda x: np.divide(x, np.abs(x) + 1, out=x),
    "relu": lambda x: np.maximum(x, 0, out=x),
    "tanh": lambda x: np.tanh(x, out=x),
}
Weights = Sequence[tuple[Any, Any]]
Function = Callable[[np.ndarray], np.ndarray]


def _forward(weights: Weights, activation: Callable[[Any], Any], x: Any) -> Any:
    for i, (weight, bias) in enumerate(weights):
        x = (activation(x) if i else x) @ weight
        x += bias
    return x


def _plain_jax(weights: Weights, name: str) -> dict[str, Function]:
    activation, placed = getattr(jax.nn, name.replace("sign", "_sign")), jax.device_put(weights)
    one = jax.jit(lambda weights, x: _forward(weights, activation, x))
    many = jax.jit(jax.vmap(one, (None, 0)))
    functions: dict[str, Function] = {}
    if not ON_GPU:  # on a GPU, two transfers for each row would take minutes
        functions["Row loop"] = lambda x: np.stack([np.asarray(one(placed, row)) for row in x])
    return functions | {"jit(vmap)": lambda x: np.asarray(many(placed, x))}


def _pytorch(weights: Weights, name: str) -> dict[str, Function]:
    if not HAS_TORCH:
        return {}
    device, functional = "cuda" if ON_GPU else "cpu", torch.nn.functional
    tensors = [[torch.tensor(a.T.copy(), device=device) for a in pair] for pair in weights]
    activation = (
        getattr(functional, name, None) if name == "softsign" else getattr(torch, f"{name}_")
    )

    def run(rows: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(rows).to(device)
        for i, (weight, bias) in enumerate(tensors):
            x = functional.linear(activation(x) if i and activation else x, weight, bias)
        return x.cpu().numpy()

    return {"PyTorch": torch.inference_mode()(run)}


def _onnx_runtime(weights: Weights, name: str) -> dict[str, Function]:
    if not importlib.util.find_spec("onnxruntime"):
        return {}
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    nodes, arrays = [], list[Any]()
    for i, pair in enumerate(weights):
        arrays += map(numpy_helper.from_array, pair, (f"w{i}", f"b{i}"))
        nodes += [helper.make_node(name.title(), [f"y{i - 1}"], [f"x{i}"])] * (i > 0)
        nodes.append(helper.make_node("Gemm", [f"x{i}", f"w{i}", f"b{i}"], [f"y{i}"]))
    ends = [("x0", len(weights[0][0])), (f"y{len(weights) - 1}", len(weights[-1][1]))]
    x, y = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, ["rows", w])] for n, w in ends)
    graph = helper.make_graph(nodes, "mlp", x, y, arrays)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return {"ONNX Runtime": lambda x: session.run(None, {"x0": x})[0]}


def _heat(sizes: tuple[int, ...], name: str, rows: int) -> Heat:
    pairs = enumerate(itertools.pairwise(sizes))
    weights = [(normal(pair, i) / pair[0] ** 0.5, normal(pair[1:], i) / 4) for i, pair in pairs]
    model, x = jn.MLP(sizes, name), normal((rows, sizes[0]))
    tree = jax.tree.structure(jax.eval_shape(model.init, jax.random.key(0)))
    params = jax.tree.unflatten(tree, [a for weight, bias in weights for a in (bias, weight)])
    functions: dict[str, Function] = {
        OURS: jn.Predictor(model, params),
        **_plain_jax(weights, name),
        "NumPy": functools.partial(_forward, weights, NUMPY[name]),
        **_pytorch(weights, name),
        **_onnx_runtime(weights, name),
    }
    contestants: Any = {who: Contestant(function, [[x]]) for who, function in functions.items()}
    expected = _forward(weights, NUMPY[name], x.astype(np.float64))
    return Heat(contestants, expected, flops=2 * rows * sum(weight.size for weight, _ in weights))


def entries() -> Iterator[Entry]:
    for note, networks, counts in (("", NETWORKS, ROWS), (", odd sizes", ODD_NETWORKS, ODD_ROWS)):
        for rows, (sizes, name) in itertools.product(counts, networks):
            op = f"{rows:,} row{'s' * (rows > 1)}{note}"
            yield op, "-".join(map(str, sizes)), functools.partial(_heat, sizes, name, rows)


def main(options: argparse.Namespace) -> None:
    ratios = table.run("inference", entries(), options, "numpy", "onnxruntime")
    batches = [row for (op, _), row in ratios.items() if op.endswith("rows")]
    if batches:
        means = [statistics.geometric_mean(row[peer] for row in batches) for peer in batches[0]]
        figures = ["from 64 rows up", *(f"{mean:.2f}x" for mean in means)]
        report.print_table(["Geometric mean", *batches[0]], [figures])
