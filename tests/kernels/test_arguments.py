"""Mistakes get Python errors, and `backend` picks what it says."""

import jax
import numpy as np
import pytest

import jaxnets_kernels as kernels
from jaxnets_kernels._backends import Backend, Implementation
from jaxnets_kernels.native import library
from jaxnets_kernels.ops.op import Op

from .cases import BY_NAME, assert_close, every_case, needs_native, normal

X, LABELS, ROW = normal((2, 3)), np.array([0, 1]), normal(3)
LARGE = normal((128, 256))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kernels.softmax(X, 2), ValueError, r"expected -2 to 1 .* \(2, 3\), got 2"),
        (lambda: kernels.softmax(1.0), ValueError, r"expected None .* \(\), got -1"),
        (lambda: kernels.sum(X, (0, -2)), ValueError, r"distinct axes .* got \(0, -2\)"),
        (lambda: kernels.sum(X, 0.5), TypeError, "expected an integer.*got 0.5"),
        (lambda: kernels.softmax(X * 1j), TypeError, "expected real numbers, got dtype complex64"),
        (lambda: kernels.softmax(X, where=X), TypeError, "expected dtype bool.*got float32"),
        (lambda: kernels.max(X, where=LABELS > 0), ValueError, r"to \(2, 3\), got \(2,\)"),
        (lambda: kernels.sum(ROW, where=X > 0), ValueError, r"to \(3,\), got \(2, 3\)"),
        (lambda: kernels.softmax_backward(X, ROW), ValueError, r"\(2, 3\), got \(3,\)"),
        (lambda: kernels.log_softmax_backward(X, X.T), ValueError, r"\(2, 3\), got \(3, 2\)"),
        (lambda: kernels.cross_entropy(X, LABELS * 1.0), TypeError, "integers, got dtype float32"),
        (lambda: kernels.cross_entropy(X, LABELS[:1]), ValueError, r"shape \(2,\) .* got \(1,\)"),
        (lambda: kernels.cross_entropy(X, LABELS, mask=X > 0), ValueError, r"\(2,\), got \(2, 3\)"),
        (lambda: kernels.cross_entropy(X, LABELS, label_smoothing=2), ValueError, "0 to 1, got 2"),
        (lambda: kernels.layer_norm(X, ROW[:2], ROW), ValueError, r"scale: .*\(3,\).* got \(2,\)"),
        (lambda: kernels.layer_norm(X, ROW, X), ValueError, r"bias: .*\(3,\).* got \(2, 3\)"),
        (lambda: kernels.layer_norm(X, ROW, ROW, eps=ROW), TypeError, "eps: expected a Python"),
        (lambda: kernels.sum(X, backend="cuda"), ValueError, "xla, native, pallas, got 'cuda'"),
        (lambda: kernels.sum(X, backend="pallas"), ValueError, "runs on cuda.* lowered for cpu"),
        (lambda: kernels.sum(X.astype("float16"), backend="native"), ValueError, "float32 or bf"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_axes_and_arrays_may_be_lists():
    assert kernels.sum([[1, 2], [3, 4]], [0, 1]) == 10
    assert kernels.sum(X, axis=[np.int64(1)], keepdims=True).shape == (2, 1)


def lowered(f, x, platform="cpu"):
    return jax.jit(f).trace(x).lower(lowering_platforms=(platform,)).as_text()


@needs_native
@every_case
def test_none_picks_by_platform_size_and_dtype(case):
    def f(x):
        return case(x, backend=None)

    assert "custom_call @jaxnets_" in lowered(f, LARGE)
    for x, platform in [(X, "cpu"), (LARGE.astype("float16"), "cpu"), (LARGE, "tpu")]:
        assert "custom_call" not in lowered(f, x, platform)
    assert "custom_call @jaxnets_" not in lowered(f, LARGE, "cuda")


@needs_native
def test_the_environment_changes_what_none_means(monkeypatch):
    assert "custom_call" in lowered(kernels.softmax, LARGE)
    monkeypatch.setenv("JAXNETS_BACKEND", "xla")
    assert "custom_call" not in lowered(kernels.softmax, LARGE[1:])
    assert "custom_call" in lowered(lambda x: kernels.softmax(x, backend="native"), LARGE)
    monkeypatch.setenv("JAXNETS_BACKEND", "native")  # wherever it can serve, however small
    assert "custom_call" in lowered(kernels.softmax, X)
    assert "custom_call" not in lowered(kernels.softmax, X.astype("float16"))
    monkeypatch.setenv("JAXNETS_BACKEND", "cudnn")  # which has no softmax
    assert "custom_call" in lowered(kernels.softmax, LARGE[4:])
    monkeypatch.setenv("JAXNETS_BACKEND", "pallas")
    with pytest.raises(ValueError, match="runs on cuda"):
        lowered(kernels.softmax, LARGE[5:])
    monkeypatch.setenv("JAXNETS_BACKEND", "fast")
    with pytest.raises(ValueError, match=r"JAXNETS_BACKEND: expected one of .* got 'fast'"):
        kernels.softmax(LARGE[2:])


def test_the_first_implementation_that_supports_the_call_and_is_faster_runs():
    backend = Backend("native", "cpu", lambda client: None, lambda client: True)

    def filling(value, most, fewest):
        return Implementation(
            backend,
            lambda x, axes: x * 0 + value,
            lambda x, axes: "too long" if x.size > most else None,
            lambda x, axes: x.size >= fewest,
        )

    op = Op("filled", lambda x, axes: x * 0, [filling(1, 5, 4), filling(2, 6, 3)])

    def chosen(size, backend=None):
        return op(jax.numpy.ones(size), axes=(0,), backend=backend)[0]

    assert [chosen(size) for size in range(2, 8)] == [0, 2, 1, 1, 2, 0]
    assert [chosen(size, "native") for size in (2, 6)] == [1, 2]
    with pytest.raises(ValueError, match="too long"):
        chosen(7, "native")
    with pytest.raises(ValueError, match="no kernel for this op"):
        chosen(4, "pallas")


def test_without_the_library(monkeypatch):
    monkeypatch.setattr(library, "_load", lambda: "it was not built")
    x = LARGE[3:]
    assert_close(kernels.softmax(x), BY_NAME["softmax"].expected(x))
    with pytest.raises(ValueError, match=r"cannot compute softmax of float32.*it was not built"):
        kernels.softmax(x, backend="native")


@pytest.mark.parametrize("name", ["softmax", "mean", "logsumexp", "layer_norm"])
def test_an_export_takes_any_batch_and_needs_no_kernel(name):
    case = BY_NAME[name]
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 256"), "float32")
    exported = jax.export.export(jax.jit(lambda x: case(x, backend=None)))(x)
    assert "custom_call @jaxnets_" not in exported.mlir_module()
    assert_close(exported.call(LARGE), case.expected(LARGE))
