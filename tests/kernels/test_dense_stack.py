"""The fused stack, through XLA and on NumPy's memory, against float64 NumPy."""

import concurrent.futures
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxnets_kernels.native.memory import empty
from jaxnets_kernels.ops.activations import NAMES
from jaxnets_kernels.ops.dense_stack import DirectStack, Step, dense_stack, pack_stack

from .cases import assert_close, every_backend, in_every_instruction_set, needs_native, normal
from .test_sharding import by_rows, every_mode, run

SLOPE = 0.3
DEFINITIONS = {
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.vectorize(math.erfc, [float])(-x / 2**0.5) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "selu": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "softsign": lambda x: x / (1 + abs(x)),
    "gaussian": lambda x: np.exp(-(x**2)),
    "step": lambda x: np.heaviside(x, 0),
    "leaky_relu": lambda x: np.where(x > 0, x, SLOPE * x),
    "hard_sigmoid": lambda x: np.clip(SLOPE * x + 0.5, 0, 1),
    "dense": lambda x, weight, bias: x @ weight + bias,
    "scale": lambda x, offset, factor, shift: (x - offset) * factor + shift,
}


def expected(x, steps):
    with np.errstate(all="ignore"):
        for step in steps:
            x = DEFINITIONS[step.name](x.astype(float), *step.arrays)
    return x


def stack(width, *plan):
    """A number in the plan is a dense layer of that width."""
    steps = []
    for seed, item in enumerate(plan):
        if isinstance(item, int):
            steps.append(Step("dense", (normal((width, item), seed) / width**0.5, normal(item))))
            width = item
        else:
            steps.append(Step(item, tuple(normal((3 * (item == "scale"), width), seed)), SLOPE))
    return steps


def directly(x, steps):
    direct = DirectStack(pack_stack(steps))
    direct(x, y := empty((*x.shape[:-1], direct.outputs)))
    return y


@needs_native
@pytest.mark.parametrize("name", NAMES)
def test_each_activation_over_the_whole_range(name):
    large = np.geomspace(1e-20, 1e12, 300)
    x = np.float32([*np.linspace(-20, 20, 2001), *large, *-large, np.inf, -np.inf, np.nan])[:, None]
    steps = [Step("dense", (np.ones((1, 1), "f"), np.zeros(1, "f"))), Step(name, (), SLOPE)]
    rounding = (
        3e-7 * np.clip(np.nan_to_num(abs(x)), 0, 8)
        if "gelu" in name
        else 1e-7 * (name in ("gaussian", "hard_sigmoid"))
    )
    for _ in in_every_instruction_set("native"):
        y, exact = directly(x, steps), expected(x, steps)
        assert np.isclose(y, exact, 3e-6, rounding + 1e-37, equal_nan=True).all()


@needs_native
@settings(max_examples=150)
@given(
    st.sampled_from([1, 2, 3, 5, 7, 25, 64, 203]),
    st.integers(1, 70),
    st.lists(
        st.integers(1, 140) | st.sampled_from([16, 64, "scale", "tanh", "relu"]), max_size=5
    ).filter(lambda plan: any(isinstance(item, int) for item in plan)),
)
def test_any_stack(rows, width, plan):
    x, steps = normal((rows, width)), stack(width, *plan)
    for _ in in_every_instruction_set("native"):
        y = directly(x, steps)
        np.testing.assert_allclose(y, expected(x, steps), rtol=2e-5, atol=2e-5)
        np.testing.assert_array_equal(directly(x[-1:], steps), y[-1:])


@every_backend
@pytest.mark.parametrize("shape", [(9,), (0, 9), (3, 211, 9)])
def test_through_xla(backend, shape):
    x, steps = normal(shape), stack(9, "scale", 300, "softsign", 301, "scale", 5, "leaky_relu")
    assert_close(dense_stack(x, steps, backend), expected(x, steps))


@needs_native
@every_backend
@pytest.mark.parametrize("shape", [(9,), (0, 9), (3, 11, 9), (5, 1)])
def test_a_packed_stack(backend, shape):
    x, steps = normal(shape), stack(shape[-1], "scale", 30, "elu", 33, "scale", 5, "leaky_relu")
    assert_close(dense_stack(x, pack_stack(steps), backend), expected(x, steps))


@needs_native
def test_widths_that_do_not_fit_never_reach_the_kernel():
    with pytest.raises(TypeError, match="cannot take 3 inputs"):
        pack_stack(stack(9, 3) + stack(4, 2))
    with pytest.raises(TypeError, match="expected 9 inputs for this stack, got 8"):
        dense_stack(normal((2, 8)), pack_stack(stack(9, 3)))


@every_backend
def test_vmap_over_rows_and_over_weights(backend):
    x, steps = normal((3, 2, 50, 9)), stack(9, 20, "tanh", "scale", 5)
    others = jax.tree.map(np.negative, steps)
    both = jax.tree.map(lambda *pair: np.stack(pair), steps, others)
    f = functools.partial(dense_stack, backend=backend)
    y = jax.jit(jax.vmap(jax.vmap(f), (0, None)))(x, both)
    assert_close(y, np.stack([expected(x[:, 0], steps), expected(x[:, 1], others)], 1))


def test_derivatives():
    x, steps = normal((300, 4)), stack(4, "scale", 30, "tanh", 40)

    def plain(x, steps):
        (a, b, c), (w1, b1), _, (w2, b2) = (step.arrays for step in steps)
        return jnp.tanh(((x - a) * b + c) @ w1 + b1) @ w2 + b2

    def derivatives(f):
        gradient = jax.grad(lambda *a: jnp.sin(f(*a)).sum(), (0, 1))
        return jax.jit(lambda *a: jax.jvp(gradient, a, a))(x, steps)

    with jax.numpy_rank_promotion("allow"):
        close = functools.partial(assert_close, slack=10)
        jax.tree.map(close, derivatives(dense_stack), derivatives(plain))


def test_the_callers_precision_reaches_every_product():
    def loss(x, steps):
        with jax.default_matmul_precision("highest"):
            return jax.jit(dense_stack)(x, steps).sum()

    for f in loss, jax.grad(jax.jit(loss), (0, 1)):
        traced = jax.jit(f).trace(normal((5, 4)), stack(4, 3, "tanh", 2))
        lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
        assert {"HIGHEST" in line for line in lines if "dot_general" in line} == {True}


@needs_native
@every_mode
@pytest.mark.parametrize("form", [list, pack_stack])
def test_rows_stay_sharded(mode, form):
    x, steps = normal((400, 9)), stack(9, 20, "relu", 5)
    y, text = run(dense_stack, by_rows(x, mode), form(steps))
    assert "jaxnets_dense_stack" in text
    assert_close(y, expected(x, steps))


@needs_native
def test_several_threads_at_once():
    steps = stack(30, 100, "relu", 70)
    inputs = [normal((rows, 30), rows) for rows in range(1, 2000, 37)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for x, y in zip(inputs, pool.map(directly, inputs, itertools.repeat(steps)), strict=True):
            assert_close(y, expected(x, steps))


def test_memory_is_used_again_only_once_no_view_of_it_is_left():
    result = empty((1000, 100))
    address, view = result.ctypes.data, result[500:].T[::2]
    del result
    other = empty((1000, 100))
    assert not np.may_share_memory(other, view)
    del view
    assert empty((999, 100)).ctypes.data == address
