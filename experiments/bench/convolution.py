"""Times whole convolutional networks: training gradients, and prediction on NumPy arrays."""

import argparse
import dataclasses
import functools
import io
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import onnxruntime
import torch
from torch.utils.flop_counter import FlopCounterMode

import jaxnets as jn
from experiments.bench import report, table
from experiments.bench.race import HAS_TORCH, ON_GPU, Contestant, in_jax, in_torch, normal
from experiments.bench.report import OURS
from experiments.bench.table import Entry, Heat
from experiments.bench.torch_twin import channels_first, channels_last, folded, to_torch
from experiments.resnet import resnet18
from jaxnets.predictor import usable_cores
from jaxnets_kernels import with_precision

DEVICE = "cuda" if ON_GPU and HAS_TORCH else "cpu"
# Tolerances, relative to an array's norm. The loss and the running means use the tight one.
# Gradients use the loose one: rounding moves a few values across a ReLU's kink, which changes
# ResNet-18's by about 1%. Running variances use it too, since PyTorch divides them by n - 1.
CLOSE, ROUGHLY = 1e-4, 5e-2


def _unit(inputs: int, outputs: int, size: int = 3, kind: Any = jn.Conv2D, **more: Any) -> Any:
    """A convolution, a batch norm and a ReLU."""
    conv = kind(inputs, outputs, size, bias=False, **{"padding": size // 2} | more)
    return jn.Sequential(conv, jn.BatchNorm(outputs), jn.Activation("relu"))


def _separable(inputs: int, outputs: int, stride: int = 1) -> jn.Layer:
    depthwise = _unit(inputs, inputs, stride=stride, groups=inputs)
    return jn.Sequential(depthwise, _unit(inputs, outputs, 1))


POOL, AVERAGE = jn.MaxPool2D(2), jn.GlobalAvgPool2D()
DOUBLING: dict[str, Any] = {"stride": 2, "padding": 1}
CIFAR = jn.Sequential(
    *(_unit(3, 32), _unit(32, 64), POOL, _unit(64, 128), POOL, _unit(128, 128)),
    *(AVERAGE, jn.Dense(128, 10)),
)
MNIST = jn.Sequential(
    _unit(1, 16), POOL, _unit(16, 32), POOL, _unit(32, 64), AVERAGE, jn.Dense(64, 10)
)
DEPTHWISE = jn.Sequential(
    *(_unit(3, 32, stride=2), _separable(32, 64), _separable(64, 128, 2), _separable(128, 128)),
    *(AVERAGE, jn.Dense(128, 10)),
)
SIGNAL = jn.Sequential(
    _unit(4, 32, 7, jn.Conv1D, stride=2),
    _unit(32, 64, 5, jn.Conv1D),
    jn.MaxPool1D(2),
    _unit(64, 128, 3, jn.Conv1D, dilation=2, padding=2),
    jn.GlobalAvgPool1D(),
    jn.Dense(128, 10),
)
DECODER = jn.Sequential(
    *(_unit(width, width // 2, 4, jn.ConvTranspose2D, **DOUBLING) for width in (256, 128, 64)),
    jn.ConvTranspose2D(32, 3, 4, **DOUBLING),
    jn.Activation("tanh"),
)
NETWORKS = [
    ("CIFAR", CIFAR, (64, 32, 32, 3)),
    ("MNIST", MNIST, (128, 28, 28, 1)),
    ("depthwise", DEPTHWISE, (16, 64, 64, 3)),
    ("ResNet-18", resnet18(), (1, 224, 224, 3)),
    ("ResNet-18", resnet18(), (16, 224, 224, 3)),
    ("signal", SIGNAL, (32, 2048, 4)),
    ("decoder", DECODER, (32, 4, 4, 256)),
]


def random_arrays(model: jn.Layer) -> tuple[Any, Any]:
    """Returns random parameters and state, so that no batch norm is just the identity."""
    seeds = itertools.count(2)

    def draw(path: Any, leaf: Any) -> np.ndarray:
        noise = normal(leaf.shape, next(seeds))
        if leaf.ndim > 1:  # He initialisation, so that the input still affects the output
            return noise * math.sqrt(2 / math.prod(leaf.shape[:-1]))
        return np.exp(noise / 8) if path[-1].key in ("scale", "variance") else noise / 8

    shapes = jax.eval_shape(lambda: (model.init(jax.random.key(0)), model.init_state()))
    return jax.tree.map_with_path(draw, shapes)


@dataclasses.dataclass
class _Learner(Contestant):
    """A contestant that trains. `named` converts its result to PyTorch's names and layouts."""

    named: Callable[[Any], dict[str, Any]] = dict

    def results(self) -> dict[str, Any]:
        return self.named(self.function(*self.inputs[0]))

    def check(self, name: str, expected: Any) -> None:
        for key, actual in self.results().items():
            limit = CLOSE if key.endswith(("loss", "running_mean")) else ROUGHLY
            error = (actual.detach().cpu() - expected[key]).norm()
            # A bias before a batch norm has zero gradient, so allow for pure rounding error.
            if not error <= limit * expected[key].norm() + 1e-6 * expected["loss"]:
                raise AssertionError(f"{name} disagrees with float64 in {key}")


def _torch_step(module: Any, autocast: bool = False) -> Callable[[Any, Any], dict[str, Any]]:
    """The loss and its gradients. The module updates its own running statistics."""
    names, parameters = zip(*module.named_parameters(), strict=True)

    def step(x: Any, target: Any) -> dict[str, Any]:
        with torch.autocast(DEVICE, torch.bfloat16, autocast):
            loss = torch.nn.functional.mse_loss(module(channels_first(x)), channels_first(target))
        return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True), loss=loss)

    return step


def learners(model: jn.Layer, arrays: Any, x: Any, precision: str | None = None) -> dict[str, Any]:
    """Returns our gradient and PyTorch's, of the squared distance to a random target."""
    (params, state), target = arrays, _target(model, arrays, x)

    def loss(params: Any, state: Any, x: Any, target: Any) -> Any:
        apply = functools.partial(model.apply_train, params, x, key=jax.random.key(0), state=state)
        y, state = with_precision(precision, apply)  # as `jn.Trainer` does
        return ((y - target) ** 2).mean(), state

    def named(result: Any) -> dict[str, Any]:
        (value, new_state), gradients = result
        tensors = to_torch(model, gradients, new_state).state_dict()
        floats = {key: tensor for key, tensor in tensors.items() if tensor.is_floating_point()}
        return floats | {"loss": torch.tensor(float(value))}

    module = to_torch(model, params, state).to(DEVICE, memory_format=torch.channels_last)
    ours = in_jax(jax.value_and_grad(loss, has_aux=True), params, state, x, target)
    peer = in_torch(_torch_step(module, precision == "bfloat16"), x, target)
    return {OURS: _Learner(**vars(ours), named=named), "PyTorch": peer and _Learner(**vars(peer))}


def _target(model: jn.Layer, arrays: Any, x: Any) -> np.ndarray:
    return normal(jax.eval_shape(model.apply, arrays[0], x, state=arrays[1]).shape, 1)


def _gradient(model: jn.Layer, arrays: Any, x: Any) -> Heat:
    exact, given = to_torch(model, *arrays).double(), (x, _target(model, arrays, x))
    expected = _torch_step(exact)(*(torch.tensor(array).double() for array in given))
    expected |= dict(exact.named_buffers(), loss=expected["loss"].detach())
    return Heat(learners(model, arrays, x), expected)


def _pytorch(module: Any, x: np.ndarray, ndim: int) -> Contestant | None:
    module = folded(module).to(DEVICE, memory_format=torch.channels_last)

    def run(x: np.ndarray) -> np.ndarray:
        y = module(channels_first(torch.from_numpy(x).to(DEVICE)))
        return channels_last(y, ndim).cpu().numpy()

    return Contestant(torch.inference_mode()(run), [[x]]) if HAS_TORCH else None


def _onnx_runtime(module: Any, x: np.ndarray, shape: Sequence[int]) -> Contestant:
    """Runs ONNX Runtime with channels-first input and output, so that no transpose is timed."""
    given, file = channels_first(torch.from_numpy(x)).contiguous(), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that this exporter is old
        torch.onnx.export(folded(module), (given,), file, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])

    def run(x: np.ndarray) -> np.ndarray:
        (y,) = session.run(None, {"x": x})
        return y.transpose(0, *range(2, y.ndim), 1).reshape(shape)  # only a view

    return Contestant(run, [[given.numpy()]])


def heat(model: jn.Layer, input_shape: Sequence[int], gradient: bool) -> Heat:
    """Sets up a race with random weights and input, for any model that `to_torch` supports."""
    (params, state), x = random_arrays(model), normal(input_shape)
    shape = jax.eval_shape(model.apply, params, x, state=state).shape
    module, exact = to_torch(model, params, state), to_torch(model, params, state).double().eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        y = exact(channels_first(torch.tensor(x[:1] if gradient else x).double()))
    flops = counter.get_total_flops() * len(x) // len(y)
    if gradient:
        # The backward pass is about twice the work of the forward one.
        return dataclasses.replace(_gradient(model, (params, state), x), flops=3 * flops)
    contestants = {
        OURS: Contestant(jn.Predictor(model, params, state), [[x]]),
        "PyTorch": _pytorch(module, x, len(shape)),
        "ONNX Runtime": _onnx_runtime(module, x, shape),
    }
    return Heat(contestants, channels_last(y, len(shape)).numpy(), flops=flops)


def entries() -> Iterator[Entry]:
    for op, (name, model, shape) in itertools.product(("gradient", "prediction"), NETWORKS):
        label = f"{name} {'x'.join(map(str, shape))}"
        yield op, label, functools.partial(heat, model, shape, op == "gradient")


def main(options: argparse.Namespace) -> None:
    races: dict[str, dict[str, float]] = {}
    for (op, label), row in table.run("convolution", entries(), options, "onnxruntime").items():
        for peer, ratio in row.items():
            races.setdefault(f"{op}, {peer}", {})[label] = ratio
    worst = {race: min(zip(row.values(), row, strict=True)) for race, row in races.items()}
    rows = [[race, label, f"{ratio:.2f}x"] for race, (ratio, label) in worst.items()]
    report.print_table(["Against", "Worst network", "Ratio"], rows)
