"""Inputs that other libraries got wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnets_kernels as kernels

from .cases import BY_NAME, assert_close, every_backend, every_case, normal

pytestmark = every_backend
INF = np.inf


def floats(*values):
    return np.array(values, np.float32)


def test_a_masked_logit_does_not_set_the_shift(backend):
    def f(x):
        return kernels.softmax(x, where=np.array([True, True, False]), backend=backend)

    np.testing.assert_array_equal(f(floats(1, 1, 100)), [0.5, 0.5, 0])
    np.testing.assert_array_equal(jax.grad(lambda x: f(x)[0])(floats(1, 1, 100)), [0.25, -0.25, 0])


def test_a_fully_masked_row(backend):
    where = np.array([[True], [False]])
    y, pull = jax.vjp(lambda x: kernels.softmax(x, where=where, backend=backend), normal((2, 4)))
    (gradient,) = pull(np.where(where, normal((2, 4), 1), np.nan))
    np.testing.assert_array_equal(y[1], 0)
    np.testing.assert_array_equal(gradient[1], 0)
    assert np.isfinite(gradient).all()


def test_masked_log_softmax(backend):
    where = np.array([True, False, True])
    y, pull = jax.vjp(
        lambda x: kernels.log_softmax(x, where=where, backend=backend), floats(2, 9, 2)
    )
    assert_close(y, [-np.log(2), -INF, -np.log(2)])
    assert_close(pull(floats(1, 5, 0))[0], [0.5, 0, -0.5])


def test_quiet_softmax_adds_its_one_before_the_shift(backend):
    x = floats([10, 10], [-200, -200], [-INF, -INF], [200, 200])
    half = np.exp(10) / (1 + 2 * np.exp(10))
    assert_close(
        kernels.softmax(x, quiet=True, backend=backend), [[half] * 2, [0, 0], [0, 0], [0.5] * 2]
    )


def test_half_precision_gradient_over_many_classes(backend):
    x = jnp.zeros(70_000, jnp.float16 if backend == "xla" else jnp.bfloat16)
    (gradient,) = jax.vjp(lambda x: kernels.log_softmax(x, backend=backend), x)[1](jnp.ones_like(x))
    assert np.abs(np.asarray(gradient, float)).max() < 0.05  # 0, but for rounding log(1/70000)


def test_cross_entropy_with_an_impossible_class(backend):
    f = jax.value_and_grad(lambda x: kernels.cross_entropy(x, 1, backend=backend))
    loss, gradient = f(floats(-INF, 0))
    assert loss == 0
    np.testing.assert_array_equal(gradient, [0, 0])
    assert kernels.cross_entropy(floats(-INF, 0), 0, backend=backend) == INF


def test_cross_entropy_of_large_logits(backend):
    f = jax.value_and_grad(lambda x: kernels.cross_entropy(x, 0, backend=backend))
    loss, gradient = f(floats(1e7, 1e7))
    assert_close(loss, np.log(2))
    assert_close(gradient, [-0.5, 0.5])


@pytest.mark.parametrize("label", [4, -1, 2**31 - 1, 2**32])
def test_a_label_outside_the_classes(backend, label):
    x, labels = normal((2, 4)), np.array([0, label])

    def loss(x, labels, mask=None):
        return kernels.cross_entropy(x, labels, mask=mask, backend=backend)

    with pytest.raises(ValueError, match=f"expected 0 to 3 for 4 classes, got {label}"):
        loss(x, labels)
    assert loss(x, labels, np.array([True, False]))[1] == 0
    with jax.enable_x64(label >= 2**31):
        values, gradient = (
            jax.jit(loss)(x, labels),
            jax.jit(jax.grad(lambda *a: loss(*a).sum()))(x, labels),
        )
    np.testing.assert_array_equal(np.isnan(values), [False, True])
    np.testing.assert_array_equal(np.isnan(gradient), [[False] * 4, [True] * 4])


@every_case
@pytest.mark.parametrize("axis", [-1, 0])
def test_a_nan_spoils_its_own_line_only(backend, case, axis):
    axis = axis if case.any_axis else -1
    f = jax.jit(lambda x: case(x, axis, backend=backend))
    for place in [(0, 0), (17, 9), (36, 44)]:
        x = normal((37, 45))
        x[place] = np.nan
        assert np.isnan(case.expected(x, axis)).any()
        assert_close(f(x), case.expected(x, axis), slack=case.slack)


@pytest.mark.parametrize("place", [0, 77_777, 199_999])
def test_max_keeps_one_nan_among_many(backend, place):
    x = np.zeros(200_000, np.float32)
    x[place] = np.nan
    assert np.isnan(kernels.max(x, backend=backend))


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "sum", "mean", "max", "logsumexp"])
def test_infinities_and_extremes_agree_with_jax(backend, name):
    x = floats([INF, 1], [-INF, 1], [-INF, -INF], [INF, -INF], [INF, INF], [1e38, -1e38], [0, -87])
    namesake = getattr(jnp, name, None) or getattr(jax.nn, name)
    np.testing.assert_allclose(
        BY_NAME[name](x, backend=backend), namesake(x, -1), rtol=1e-6, atol=1e-37
    )


def test_log_softmax_backward_takes_any_values(backend):
    log_y = floats(-INF, -100, 0, 80, 100, INF)
    actual = kernels.log_softmax_backward(log_y, floats(1, 0, 0, 0, 0, 0), backend=backend)
    np.testing.assert_allclose(actual, [1, 0, -1, -np.exp(80), -INF, -INF], rtol=1e-6, atol=1e-37)


def test_small_probabilities_keep_their_relative_accuracy(backend):
    x = np.linspace(-80, 0, 10_001, dtype=np.float32)
    np.testing.assert_allclose(
        kernels.softmax(x, backend=backend), BY_NAME["softmax"].expected(x), rtol=1e-6
    )


def test_smoothing_agrees_with_optax(backend):
    x, labels = normal((6, 5)), np.arange(6) % 5
    expected = optax.softmax_cross_entropy(x, optax.smooth_labels(jax.nn.one_hot(labels, 5), 0.1))
    assert_close(kernels.cross_entropy(x, labels, label_smoothing=0.1, backend=backend), expected)


def test_max_shares_the_gradient_among_ties(backend):
    gradient = jax.grad(lambda x: kernels.max(x, backend=backend))(floats(3, 1, 3))
    np.testing.assert_array_equal(gradient, [0.5, 0, 0.5])


def test_layer_norm_with_a_large_offset(backend):
    y = kernels.layer_norm(floats(40000, 40001, 40002, 40003), None, None, backend=backend)
    assert_close(y, np.array([-1.5, -0.5, 0.5, 1.5]) / np.sqrt(1.25 + 1e-5))
    x = normal((5, 300)) + 1e5
    assert_close(BY_NAME["layer_norm"](x, backend=backend), BY_NAME["layer_norm"].expected(x))


@pytest.mark.parametrize(("value", "width"), [(1234.0, 256), (1000000.1, 301)])
def test_layer_norm_of_a_constant(backend, value, width):
    y = kernels.layer_norm(np.full(width, value, np.float32), None, None, backend=backend)
    np.testing.assert_allclose(y, 0, atol=1e-5)


def test_bfloat16_is_rounded_once_to_nearest(backend):
    x = jnp.asarray([[256, 1, 0.5], [256, 1, 0], [256, 3, 0]], jnp.bfloat16)
    np.testing.assert_array_equal(
        np.asarray(kernels.sum(x, 1, backend=backend), float), [258, 256, 260]
    )
    x = normal((50, 100), 0, "bfloat16")
    exact = BY_NAME["softmax"].expected(x).astype(jnp.bfloat16)
    assert (np.asarray(kernels.softmax(x, backend=backend)) != exact).mean() < 1e-3
