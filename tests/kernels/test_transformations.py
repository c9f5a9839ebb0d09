"""The contract: every op, on every back end, under every JAX transformation."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.jet import jet

import jaxnets as jn
import jaxnets_kernels as kernels

from .cases import (
    BY_NAME,
    assert_close,
    every_backend,
    every_op,
    layer_norm,
    needs_native,
    normal,
)

X, DIRECTION = normal((3, 5, 19)), normal((3, 5, 19), 1)


@pytest.fixture
def f(case, backend):
    return functools.partial(case, backend=backend)


@every_backend
@every_op
class TestContract:
    def test_eager_jit_and_disabled_jit(self, case, f):
        assert_close(f(X), case.expected(X))
        assert_close(jax.jit(f)(X), case.expected(X))
        with jax.disable_jit():
            assert_close(f(X), case.expected(X))

    @pytest.mark.parametrize("axis", [0, 1, 2])
    def test_vmap(self, case, f, axis):
        expected = np.stack([case.expected(x) for x in np.moveaxis(X, axis, 0)])
        assert_close(jax.jit(jax.vmap(f, axis))(X), expected)

    def test_scan(self, case, f):
        _, y = jax.lax.scan(lambda _, x: (None, f(x)), None, X)
        assert_close(y, np.stack([case.expected(x) for x in X]))

    def test_jvp(self, case, f):
        y, tangent = jax.jit(lambda x, t: jax.jvp(f, [x], [t]))(X, DIRECTION)
        assert_close(y, case.expected(X))
        assert_close(tangent, case.slope(X, DIRECTION))

    @pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
    def test_grad(self, case, f, wrap):
        x = X[0]
        weights = normal(case.expected(x).shape, 2)
        basis = np.eye(x.size).reshape(-1, *x.shape)
        expected = np.reshape([(case.slope(x, e) * weights).sum() for e in basis], x.shape)
        assert_close(jax.jit(jax.grad(lambda x: (wrap(f)(x) * weights).sum()))(x), expected)

    def test_per_example_jacobians(self, case, f):
        x = X[:, 0, :6]
        expected = [np.stack([case.slope(row, e) for e in np.eye(6)], -1) for row in x]
        assert_close(jax.jit(jax.vmap(jax.jacrev(f)))(x), np.stack(expected))

    @pytest.mark.parametrize(
        "hessian",
        [
            jax.hessian,
            pytest.param(lambda f: jax.jacrev(jax.jacrev(f)), marks=pytest.mark.slow),
            pytest.param(lambda f: jax.jacrev(jax.jacfwd(f)), marks=pytest.mark.slow),
        ],
        ids=["forward-over-reverse", "reverse-over-reverse", "reverse-over-forward"],
    )
    def test_hessian(self, case, f, hessian):
        x, steps = X[0, 0, :5], 1e-4 * np.eye(5)

        def loss(x):
            return np.sin(case.expected(x)).sum()

        expected = [
            [loss(x + a + b) - loss(x + a - b) - loss(x - a + b) + loss(x - a - b) for a in steps]
            for b in steps
        ]
        actual = jax.jit(hessian(lambda x: jnp.sin(f(x)).sum()))(x)
        assert_close(actual, np.array(expected) / 4e-8, slack=10)


@every_backend
@pytest.mark.parametrize(
    "case", [c for c in BY_NAME.values() if c.takes_mask], ids=lambda c: c.name
)
def test_masked_gradient_ignores_what_the_mask_hides(case, f):
    where = np.random.default_rng(0).random(X.shape) < 0.6
    where[0, 0] = False
    if "cross_entropy" in case.name:  # its mask is for whole rows
        where[:] = where[..., :1]
    weights = normal(case.expected(X).shape, 2)
    y, pull = jax.vjp(lambda x: f(x, -1, where), np.where(where, X, np.nan))
    (gradient,) = pull(weights)
    assert_close(y, case.expected(X, -1, where))
    assert (gradient[~where] == 0).all()
    expected = (case.slope(X, DIRECTION, -1, where) * weights).sum()
    assert_close((gradient * DIRECTION).sum(), expected, slack=20)


@every_backend
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (1, 1), (2, 0)])
def test_vmap_of_a_mask(backend, in_axes):
    arrays = normal((4, 4, 4)), normal((4, 4, 4), 1) > 0
    x, where = (a[0] if axis is None else a for a, axis in zip(arrays, in_axes, strict=True))
    case = BY_NAME["softmax"]
    actual = jax.vmap(lambda x, w: case(x, (0, 1), w, backend=backend), in_axes)(x, where)
    for i, y in enumerate(actual):
        x_i, where_i = (
            a if axis is None else a.take(i, axis)
            for a, axis in zip((x, where), in_axes, strict=True)
        )
        assert_close(y, case.expected(x_i, (0, 1), where_i))


@every_backend
@pytest.mark.parametrize("rows", [1, 7, 100])
@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, None), (0, None, 0), (0, 0, 0)])
def test_layer_norm_parameter_gradients(backend, rows, in_axes):
    arrays = normal((3, rows, 11)), normal((3, 11), 1), normal((3, 11), 2)
    args = [a if axis == 0 else a[0] for a, axis in zip(arrays, in_axes, strict=True)]
    g = normal((rows, 11), 3)

    def loss(*args):
        return (kernels.layer_norm(*args, backend=backend) * g).sum()

    x = np.broadcast_to(args[0], arrays[0].shape).astype(np.float64)
    expected = (g * layer_norm(x, 1, 0)).sum(1), np.tile(g.sum(0, np.float64), (3, 1))
    each = jax.jit(jax.vmap(jax.grad(loss, (1, 2)), in_axes))(*args)
    joint = jax.jit(jax.grad(lambda *args: jax.vmap(loss, in_axes)(*args).sum(), (1, 2)))(*args)
    for one, together, value, axis in zip(each, joint, expected, in_axes[1:], strict=True):
        assert_close(one, value)
        assert_close(together, value if axis == 0 else value.sum(0))


@needs_native
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cross_entropy", "layer_norm"])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint, jax.vmap])
def test_reverse_mode_runs_the_fused_backward_kernel(name, wrap):
    f = wrap(functools.partial(BY_NAME[name], backend=None))
    text = jax.jit(jax.grad(lambda x: (f(x) ** 2).sum())).lower(normal((2, 64, 256))).as_text()
    assert {name, f"{name}_backward"} <= set(re.findall(r"custom_call @jaxnets_(\w+)", text))


@pytest.mark.parametrize("shape", ["b, 5, 8", "3, t, 8", "b, t, 8"])
def test_export_with_symbolic_sizes(shape):
    block = jn.TransformerBlock(8, 2, causal=True, rotary=True)
    params, x = block.init(jax.random.key(0)), normal((3, 5, 8))

    def function(x, attention=jn.kernels.attention, softmax=jn.kernels.softmax):
        heads = block.apply(params, x).reshape(*x.shape[:2], 2, 4)
        return softmax(attention(heads, heads, heads), axis=1)

    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), x.dtype)
    exported = jax.export.export(jax.jit(function))(like)
    expected = jax.jit(lambda x: function(x, jax.nn.dot_product_attention, jax.nn.softmax))(x)
    np.testing.assert_allclose(exported.call(x), expected, atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@jax.numpy_dtype_promotion("standard")
def test_taylor_series_of_an_mlp(wrap):
    model = jn.MLP([3, 5, 5, 2], "tanh")
    params, x, v = model.init(jax.random.key(0)), normal((4, 3)), normal((4, 3), 1)

    def by_hand(x):
        for name in "024":
            x = (x if name == "0" else jnp.tanh(x)) @ params[name]["weight"] + params[name]["bias"][
                None
            ]
        return x

    def series(function):
        return wrap(lambda x, v: jet(function, (x,), ([v, 0 * v, v],)))(x, v)

    found, expected = series(lambda x: model.apply(params, x)), series(by_hand)
    np.testing.assert_allclose(jax.tree.leaves(found), jax.tree.leaves(expected), atol=1e-5)
