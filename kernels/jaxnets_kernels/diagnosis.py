"""Which back ends work on this machine, and whether they give right answers."""

import timeit
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxnets_kernels as kernels
from jaxnets_kernels import native, pallas
from jaxnets_kernels.native import library
from jaxnets_kernels.pallas import cards
from jaxnets_kernels.precision import with_precision

TOLERANCE = 1e-5
_LEAST_GAIN = 1.2  # in speed, for which bfloat16 is worth its error


def _device(platform: str) -> Any:
    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError:
        return None


def survey() -> Iterator[tuple[str, Any, str]]:
    """Yields each back end's name, a device that it runs on or None, and a detail or why not."""
    yield "xla", jax.local_devices()[0], "plain JAX, on any platform"
    if reason := library.why_missing() or (None if _device("cpu") else "JAX's CPU platform is off"):
        yield "native", None, reason
    else:
        yield "native", _device("cpu"), f"C++ with {library.instruction_sets()[0]}"
    if (gpu := _device("cuda")) is None:
        yield "pallas", None, 'JAX sees no CUDA device; with a card, pip install ".[cuda]"'
    elif reason := cards.refusal(card := cards.capability(gpu.client)):
        yield "pallas", None, reason
    else:
        use = "the default" if pallas.is_default(card) else 'only with backend="pallas"'
        yield "pallas", gpu, f"Mosaic GPU on {gpu.device_kind}, {use}"


def bfloat16_verdict() -> str:
    """Says whether bfloat16 is faster than float32 on the default device, by timing a product."""
    is_cpu = jax.default_backend() == "cpu"
    if is_cpu and not native.is_in_use():
        return "does not pay here: on a CPU it needs the native back end"
    if is_cpu and not library.has_bfloat16_dot():
        return "does not pay here: this processor has no fast dot product of bfloat16"
    size = 768 if is_cpu else 8192
    x = jax.numpy.ones((size, size), np.float32)

    def seconds(precision: str) -> float:
        run = jax.jit(lambda x: with_precision(precision, lambda: kernels.project(x, x)))
        return min(timeit.repeat(lambda: run(x).block_until_ready(), number=1, repeat=10))

    gain = seconds("float32") / seconds("bfloat16")
    verdict = "pays" if gain >= _LEAST_GAIN else "does not pay"
    return f"{verdict} here: a large product has {gain:.1f} times the speed of float32"


def errors(backend: str, device: Any) -> Iterator[tuple[str, float]]:
    """Yields each op's largest error against float64 NumPy, relative to its largest result."""
    random = np.random.default_rng(0)
    x, g = random.standard_normal((2, 67, 1031), np.float32).astype(np.float64)
    labels = random.integers(0, x.shape[1], len(x))
    log_total = np.log(np.exp(x).sum(-1, keepdims=True))
    log_y, y = x - log_total, np.exp(x - log_total)
    normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    cases: dict[str, tuple[list[Any], Any]] = {
        "softmax": ([x], y),
        "log_softmax": ([x], log_y),
        "softmax_backward": ([y, g], y * (g - (y * g).sum(-1, keepdims=True))),
        "log_softmax_backward": ([log_y, g], g - y * g.sum(-1, keepdims=True)),
        "cross_entropy": ([x, labels], -log_y[np.arange(len(x)), labels]),
        "sum": ([x, 0], x.sum(0)),
        "mean": ([x, 1], x.mean(1)),
        "max": ([x], x.max()),
        "logsumexp": ([x, 1], log_total[:, 0]),
        "layer_norm": ([x, g[0], g[1]], normal * g[0] + g[1]),
        "rms_norm": ([x, g[0]], x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * g[0]),
    }
    if backend != "pallas":
        head, steps = g / 8, x[:, None, :16]
        logits, weights = x[:, :67] @ head, np.exp(steps[:, 0] @ steps[:, 0].T / 4)
        losses = np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(x)), labels]
        cases["linear_cross_entropy"] = [x[:, :67], head, labels], losses
        cases["attention"] = (
            [steps] * 3,
            (weights @ steps[:, 0] / weights.sum(-1)[:, None])[:, None],
        )
    for name, (args, expected) in cases.items():
        args = [a.astype(np.float32) if np.result_type(a) == np.float64 else a for a in args]
        with jax.default_device(device), jax.default_matmul_precision("float32"):
            actual = np.asarray(getattr(kernels, name)(*args, backend=backend))
        yield name, _error(actual, expected)
    if backend != "pallas":
        a, b = x.astype(np.float32), g.T.astype(np.float32)
        with jax.default_device(device):
            product = with_precision("bfloat16", lambda: kernels.project(a, b, backend=backend))
        a, b = (array.astype(jax.numpy.bfloat16).astype(np.float64) for array in (a, b))
        yield "bfloat16 product", _error(np.asarray(product), a @ b)


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(actual - expected).max() / np.abs(expected).max())
