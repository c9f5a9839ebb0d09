"""The parts of the report that check that jaxnets gives correct results on this machine."""

import dataclasses
import functools
import importlib.metadata
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxnets as jn
from experiments.gpu_report.rows import Row, backend_of, print_rows
from jaxnets import cli, kernels

ON_GPU = jax.default_backend() == "gpu"
# There is one (shape, axis) per tiling strategy, with partial tiles along both axes.
SHAPES = [((7003, 80), 1), ((1001, 1000), 1), ((131, 5000), 1), ((21, 50257), 1), ((1099, 532), 0)]
TOLERANCE = {"float32": 2e-5, "bfloat16": 2e-2}


def machine() -> None:
    if not ON_GPU:
        print("**JAX sees no CUDA device, so this is a rehearsal on the CPU, at small sizes.**\n")
    print("```text")
    cli.main(["info"])
    print()
    for package in importlib.metadata.distributions():
        if package.name.lower().startswith(("jax-cuda", "jax_cuda", "nvidia-cudnn", "torch")):
            print(package.name, package.version)
    if shutil.which("nvidia-smi"):
        fields = "--query-gpu=name,driver_version,memory.total,memory.used"
        subprocess.run(["nvidia-smi", fields, "--format=csv"], check=False)
    print("```")


def _logsumexp(x: Any, axis: int) -> Any:
    return np.log(np.exp(x).sum(axis, keepdims=True))


def _ops(shape: tuple[int, int], axis: int) -> dict[str, tuple[Callable[..., Any], Any]]:
    """Pairs each op with its NumPy reference. Both take the input `x` and a cotangent `g`."""
    random = np.random.default_rng(1)
    where = random.random((1, shape[1]) if axis else (shape[0], 1)) < 0.8
    labels = random.integers(0, shape[1], shape[0], np.int32)

    def pulled(op: Callable[..., Any], **options: Any) -> Any:
        def run(x: Any, g: Any) -> Any:
            y, pull = jax.vjp(lambda x: op(x, axis, **options), x)
            return y, *pull(g)

        return run

    def softmax(x: Any, g: Any, where: Any = True, quiet: int = 0) -> Any:
        y = where * np.exp(x) / (quiet + (where * np.exp(x)).sum(axis, keepdims=True))
        return y, y * (g - (y * g).sum(axis, keepdims=True))

    def log_softmax(x: Any, g: Any) -> Any:
        log_y = x - _logsumexp(x, axis)
        return log_y, g - np.exp(log_y) * g.sum(axis, keepdims=True)

    def loss(x: Any, g: Any) -> Any:
        losses, pull = jax.vjp(lambda x: kernels.cross_entropy(x, labels), x)
        return losses, *pull(g[:, 0])

    def exact_loss(x: Any, g: Any) -> Any:
        log_y, hit = x - _logsumexp(x, 1), labels[:, None] == np.arange(shape[1])
        return -log_y[hit], (np.exp(log_y) - hit) * g[:, :1]

    ops = {
        "softmax + gradient": (pulled(kernels.softmax), softmax),
        "masked quiet softmax + gradient": (
            pulled(kernels.softmax, where=where, quiet=True),
            functools.partial(softmax, where=where, quiet=1),
        ),
        "log-softmax + gradient": (pulled(kernels.log_softmax), log_softmax),
        "sum, max and logsumexp": (
            lambda x, g: [f(x, axis) for f in (kernels.sum, kernels.max, kernels.logsumexp)],
            lambda x, g: [x.sum(axis), x.max(axis), _logsumexp(x, axis).squeeze(axis)],
        ),
    }
    return ops | ({"cross-entropy + gradient": (loss, exact_loss)} if axis else {})


def _compare(ours: Any, exact: Any, shape: tuple[int, int], dtype: str) -> list[str]:
    arrays = np.random.default_rng(0).standard_normal((2, *shape), np.float32).astype(dtype)
    program, expected = jax.jit(ours), exact(*arrays.astype(np.float64))
    first, second = (jax.device_get(program(*arrays)) for _ in range(2))
    pairs = zip(first, expected, strict=True)
    error = np.max([np.abs(a.astype(np.float64) - b).max() / np.abs(b).max() for a, b in pairs])
    if not error <= TOLERANCE[dtype]:
        raise AssertionError(f"off by {error:.1e} with {backend_of(ours, *arrays)}")
    if not all(map(np.array_equal, first, second)):
        raise AssertionError("two runs differ")
    return [backend_of(ours, *arrays), f"{error:.1e}"]


def default_ops() -> None:
    def rows() -> Iterator[Row]:
        cases = [(*pair, "float32") for pair in SHAPES] + [(*SHAPES[1], "bfloat16")]
        for shape, axis, dtype in cases if ON_GPU else cases[-2:]:
            for name, pair in _ops(shape, axis).items():
                label = f"{name}, {dtype} {shape[0]}x{shape[1]} axis {axis}"
                yield label, functools.partial(_compare, *pair, shape, dtype)

    print("With `backend=None`. An error is relative to the largest result.\n")
    print_rows(["Op", "Runs in", "Error"], rows())


def _train_and_predict(data: Any, model: str, steps: int | None) -> list[str]:
    start = time.perf_counter()
    texts, labels = data.train
    fitted = jn.text.Classifier.fit(texts, labels, model, max_steps=steps, progress=False)
    trained, texts = time.perf_counter(), data.test.texts
    accuracy = np.mean(np.equal(fitted.predict(texts), data.test.labels))
    warm = time.perf_counter()
    found = fitted.probabilities(texts)
    rate = len(texts) / (time.perf_counter() - warm)
    with tempfile.TemporaryDirectory() as folder, jax.default_device(jax.devices("cpu")[0]):
        fitted.save(folder)
        gap = np.abs(jn.text.Classifier.load(folder).probabilities(texts[:32]) - found[:32]).max()
    if not gap < 1e-3:
        raise AssertionError(f"its probabilities are {gap:.1e} from the CPU's")
    if ON_GPU and accuracy < 0.5:
        raise AssertionError(f"it did not learn: the accuracy is {accuracy:.1%}")
    figures = f"{trained - start:.1f}", f"{accuracy:.1%}", f"{rate:,.0f}", f"{gap:.0e}"
    return [str(fitted.history[-1]["step"]), *figures]


def _run_the_command(folder: str | None) -> list[str]:
    with tempfile.TemporaryDirectory() as out:
        start, data = time.perf_counter(), ["--data", folder] if folder else []
        command = [sys.executable, "-m", "experiments.ag_news", "--out", out, *data]
        subprocess.run(command, check=True, stdout=sys.stderr)
        seconds = time.perf_counter() - start
        accuracy = json.loads(Path(out, "metrics.json").read_text("utf-8"))["test_accuracy"]
    if accuracy < 0.8:
        raise AssertionError(f"the accuracy is only {accuracy:.1%}")
    return ["", f"{seconds:.1f}", f"{accuracy:.1%}", "", ""]


def ag_news(folder: str | None = None) -> None:
    data, steps = jn.datasets.ag_news(folder), 290 if ON_GPU else 3
    if not ON_GPU:
        data = dataclasses.replace(data, test=type(data.test)(*(part[:64] for part in data.test)))
    print(f"The data is `{data.name}`, with {len(data.train.texts):,} training rows.\n")
    runs = {"bag": None, "transformer": steps, "lstm": steps}
    rows: list[Row] = [
        ("`python -m experiments.ag_news`", functools.partial(_run_the_command, folder)),
        *((name, functools.partial(_train_and_predict, data, name, n)) for name, n in runs.items()),
    ]
    header = "Steps", "Seconds, with compiling", "Accuracy", "Texts a second", "From the CPU"
    print_rows(["Model", *header], rows)
