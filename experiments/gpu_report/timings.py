"""The parts of the report that time jaxnets beside XLA and PyTorch, once its answer is checked."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxnets as jn
from experiments.bench.race import HAS_TORCH, ON_GPU, Contestant, in_jax, race, torch
from experiments.gpu_report.rows import Row, backend_of, print_rows
from jaxnets import kernels

Shape = tuple[int, ...]
KERNEL = "pallas" if ON_GPU else None
FILLING = [(1 << 20, 80), (1 << 16, 1000), (16384, 8192), (2048, 50257)]  # far larger than cache
HEADER = ["", "Runs in", "ms", "Of copy bandwidth", "XLA's time over ours", "PyTorch's"]
ROUNDS = 3 if ON_GPU else 1


def _normal(shape: Shape, seed: int = 0, dtype: Any = jnp.float32) -> jax.Array:
    """Draws random values on the device, as NumPy is too slow. Without a GPU it draws few rows."""
    shape = shape if ON_GPU or len(shape) == 1 else (min(shape[0], 4), *shape[1:])
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def _sample(cases: list[Any]) -> list[Any]:
    return cases if ON_GPU else cases[:1]


@functools.cache
def _copy_rate() -> float:
    """Measures the memory bandwidth of a copy, in bytes read plus bytes written per second."""
    x = _normal((1 << (27 if ON_GPU else 20),))
    return 2 * x.nbytes / race({"copy": in_jax(jnp.negative, x)}, ROUNDS)["copy"]


def _in_torch(function: Callable[..., Any] | None, arrays: Any) -> Contestant | None:
    if not (HAS_TORCH and function):
        return None
    copies = in_jax(lambda *same: None, *arrays).inputs
    inputs: list[Any] = [[torch.from_dlpack(array) for array in copy] for copy in copies]
    return Contestant(function, inputs, lambda _: torch.cuda.synchronize() if ON_GPU else None)


@jax.jit
def _error(actual: Any, expected: Any) -> jax.Array:
    pairs = zip(*map(jax.tree.leaves, (actual, expected)), strict=True)
    wide = [(a.astype(jnp.float32), b.astype(jnp.float32)) for a, b in pairs]
    errors = jnp.stack([jnp.abs(a - b).max() / jnp.abs(b).max() for a, b in wide])
    return jnp.where(jnp.all(jnp.stack([jnp.isfinite(a).all() for a, _ in wide])), errors.max(), 1)


def _race(ours: Any, xla: Any, pytorch: Any, arrays: Any, passes: int = 0) -> list[str]:
    """Checks `ours` against XLA, times all three, and returns the cells of a table row.

    `passes` is the op's minimum memory traffic, in multiples of the first array's size. It is 0
    for compute-bound ops.
    """
    first, second = in_jax(ours, *arrays), in_jax(xla, *arrays)
    error = float(_error(first.function(*arrays), second.function(*arrays)))
    if not error < (5e-3 if arrays[0].dtype == jnp.float32 else 5e-2):  # 5e-3 allows for TF32
        raise AssertionError(f"it is {error:.1e} from XLA's result")
    times = race({"ours": first, "XLA": second, "PyTorch": _in_torch(pytorch, arrays)}, ROUNDS)
    seconds = times["ours"]
    share = f"{passes * arrays[0].nbytes / seconds / _copy_rate():.0%}" if passes else ""
    ratios = [
        f"{times[peer] / seconds:.2f}x" if peer in times else "" for peer in ("XLA", "PyTorch")
    ]
    return [backend_of(first.function, *arrays), f"{seconds * 1e3:.3f}", share, *ratios]


def _row(name: str, shape: Shape, measure: Callable[..., list[str]], *options: Any) -> Row:
    size = "x".join(map(str, jax.eval_shape(lambda: _normal(shape)).shape))
    return f"{name} {size}", functools.partial(measure, shape, *options)


def _print(rows: Iterable[Row]) -> None:
    peer = "" if HAS_TORCH else " There is no PyTorch for this device."
    print(f"A copy moves {_copy_rate() / 1e9:,.0f} GB/s.{peer}\n")
    print_rows(HEADER, rows)


def _with_gradient(function: Callable[..., Any]) -> Any:
    """Wraps `function` to also return its gradients. The last argument is the cotangent."""

    def run(*arrays: Any) -> Any:
        y, pull = jax.vjp(function, *arrays[:-1])
        return y, pull(arrays[-1])

    return run


def _with_torch_gradient(function: Callable[..., Any]) -> Any:
    def run(*tensors: Any) -> Any:
        inputs = [tensor.detach().requires_grad_() for tensor in tensors[:-1]]
        return torch.autograd.grad(function(*inputs), inputs, tensors[-1])

    return run


def _softmax(shape: Shape, backend: str | None = None) -> list[str]:
    ours = functools.partial(kernels.softmax, backend=backend)
    return _race(ours, jax.nn.softmax, lambda x: x.softmax(-1), [_normal(shape)], passes=2)


def _softmax_backward(shape: Shape) -> list[str]:
    return _race(
        kernels.softmax_backward,
        lambda y, g: y * (g - (y * g).sum(-1, keepdims=True)),
        lambda y, g: torch._softmax_backward_data(g, y, -1, y.dtype),
        [_normal(shape), _normal(shape, 1)],
        passes=3,
    )


def _cross_entropy(shape: Shape) -> list[str]:
    def xla(x: Any, labels: Any) -> Any:
        return jax.nn.logsumexp(x, -1) - jnp.take_along_axis(x, labels[:, None], -1)[:, 0]

    def pytorch(x: Any, labels: Any) -> Any:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(torch.nn.functional.cross_entropy(x, labels.long()), x)

    def mean(loss: Any) -> Any:
        return jax.value_and_grad(lambda x, labels: loss(x, labels).mean())

    x = _normal(shape)
    labels = jnp.arange(len(x)) % shape[1]
    return _race(mean(kernels.cross_entropy), mean(xla), pytorch, [x, labels], passes=3)


def softmax_family() -> None:
    ops: dict[str, Any] = {
        "softmax": _softmax,
        "softmax backward": _softmax_backward,
        "cross-entropy + gradient": _cross_entropy,
    }
    _print(
        _row(name, shape, measure) for shape in _sample(FILLING) for name, measure in ops.items()
    )


def _reduction(shape: Shape, name: str, axis: int, backend: str | None = None) -> list[str]:
    return _race(
        functools.partial(getattr(kernels, name), axis=axis, backend=backend),
        functools.partial(getattr(jnp, name, jax.nn.logsumexp), axis=axis),
        lambda x: getattr(torch, name)(x, axis),
        [_normal(shape)],
        passes=1,
    )


def reductions() -> None:
    cases: list[Any] = [("sum", shape, axis) for shape in FILLING[::2] for axis in (0, 1)]
    cases += [("sum", (1 << 26,), 0), ("sum", (1 << 24, 4), 0), ("logsumexp", FILLING[3], 1)]
    _print(
        _row(f"{op} axis {d},", shape, _reduction, op, d, KERNEL) for op, shape, d in _sample(cases)
    )


def _masked_softmax(shape: Shape) -> list[str]:
    def masked(backend: str | None) -> Any:
        where = np.arange(shape[-1]) < shape[-1] - 3
        return _with_gradient(
            lambda x: kernels.softmax(x, where=where, quiet=True, backend=backend)
        )

    return _race(masked(KERNEL), masked("xla"), None, [_normal(shape), _normal(shape, 1)], passes=5)


def thresholds() -> None:
    def rows() -> Iterator[Row]:
        for shape in _sample([(512, 1024), (4096, 1024), (1 << 20, 16), (1 << 19, 32)]):
            yield _row("softmax", shape, _softmax, KERNEL)
            yield _row("logsumexp axis 1,", shape, _reduction, "logsumexp", 1, KERNEL)
        for shape in _sample([(32, 8, 57, 57), (32, 8, 256, 256)]):
            yield _row("masked quiet softmax + gradient", shape, _masked_softmax)

    _print(rows())


def _norm(shape: Shape, name: str) -> list[str]:
    def norm(backend: str | None) -> Any:
        if name == "rms_norm":
            return _with_gradient(functools.partial(kernels.rms_norm, backend=backend))
        return _with_gradient(lambda x, scale: kernels.layer_norm(x, scale, None, backend=backend))

    def pytorch(x: Any, scale: Any) -> Any:
        return getattr(torch.nn.functional, name)(x, shape[1:], scale, eps=1e-5)

    arrays = [_normal(shape), _normal(shape[1:], 1), _normal(shape, 2)]
    return _race(norm(KERNEL), norm("xla"), _with_torch_gradient(pytorch), arrays, passes=5)


def norms() -> None:
    shapes, names = _sample([(1 << 16, 768), (16384, 4096)]), ("layer_norm", "rms_norm")
    _print(_row(f"{name} + gradient", shape, _norm, name) for shape in shapes for name in names)


def _attention(shape: Shape, rules: str, dtype: Any) -> list[str]:
    arrays, heads = [_normal(shape, seed, dtype) for seed in range(4)], shape[-1] // 64
    lengths = np.linspace(0, shape[1], len(arrays[0])).astype(np.int32)
    keys = np.arange(shape[1]) < lengths[:, None, None, None] if "padded" in rules else None
    causal = "causal" in rules

    def ours(backend: str | None) -> Any:
        def attend(*three: Any) -> Any:
            split = (x.reshape(*x.shape[:2], heads, 64) for x in three)
            y = kernels.attention(*split, is_causal=causal, mask=keys, backend=backend)
            return y.reshape(three[0].shape)

        return _with_gradient(attend)

    def pytorch(*three: Any) -> Any:
        split = (x.unflatten(-1, (heads, 64)).transpose(1, 2) for x in three)
        y = torch.nn.functional.scaled_dot_product_attention(*split, is_causal=causal)
        return y.transpose(1, 2).flatten(2)

    peer = _with_torch_gradient(pytorch) if keys is None else None
    return _race(ours(None), ours("xla"), peer, arrays)


def _lstm(shape: Shape) -> list[str]:
    width, x = shape[-1], _normal(shape)
    mask = jnp.asarray(np.arange(shape[1]) < np.linspace(0, shape[1], len(x))[:, None])
    fused, scanned = jn.LSTM(width, width), jn.RNN(jn.LSTMCell(width, width))
    weights = scanned.init(jax.random.key(0))

    def with_gradient(apply: Any) -> Any:
        return _with_gradient(lambda x, *own: apply(dict(zip(weights, own, strict=True)), x))

    def pytorch(x: Any, first: Any, second: Any, bias: Any) -> Any:
        zeros, own = x.new_zeros(1, len(x), width), [first.T, second.T, bias, 0 * bias]
        own = [weight.contiguous() for weight in own]
        return torch.lstm(x, (zeros, zeros), own, True, 1, 0.0, True, False, True)[0]

    return _race(
        with_gradient(lambda params, x: fused.apply({"0": params}, x, mask=mask)),
        with_gradient(lambda params, x: scanned.apply(params, x, mask=mask)),
        _with_torch_gradient(pytorch),
        [x, *weights.values(), _normal(shape, 1)],
    )


def _predictor(shape: Shape) -> list[str]:
    """Times `Predictor` against one `jit` call on all the rows, with NumPy input and output."""
    model, x = jn.MLP([shape[1], 64, 64, 8]), np.asarray(_normal(shape))
    params, apply = model.init(jax.random.key(0)), jax.jit(model.apply)
    predict = jn.Predictor(model, params)

    def plain(x: np.ndarray) -> np.ndarray:
        with jax.default_matmul_precision("float32"):
            return np.asarray(apply(params, x))

    np.testing.assert_allclose(predict(x), plain(x), atol=1e-4)
    times = race({"ours": Contestant(predict, [[x]]), "XLA": Contestant(plain, [[x]])}, 1)
    return ["", f"{times['ours'] * 1e3:.3f}", "", f"{times['XLA'] / times['ours']:.2f}x", ""]


_SEQUENCES = (16, 1024, 512) if ON_GPU else (2, 32, 64)
_STEPS = (64, 128, 256) if ON_GPU else (2, 8, 16)


def attention() -> None:
    _print(
        _row(f"bfloat16 {rules} + gradient", shape, _attention, rules, jnp.bfloat16)
        for shape in _sample([_SEQUENCES, (64, 128, 512)])
        for rules in ("unmasked", "causal", "padded", "causal and padded")
    )


def lstm() -> None:
    if ON_GPU:
        os.environ["JAXNETS_BACKEND"] = "cudnn"
    _print([_row("LSTM + gradient", _STEPS, _lstm)])


def layers() -> None:
    _print(
        [
            _row(
                "float32 causal attention + gradient", _SEQUENCES, _attention, "causal", jnp.float32
            ),
            _row("LSTM + gradient", _STEPS, _lstm),
            _row("Predictor of an MLP", (1 << 20, 18), _predictor),
        ]
    )
