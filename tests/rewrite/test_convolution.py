"""Convolutions and pooling through `jn.accelerate`, against the same programs in float64."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxnets as jn
from tests.kernels.cases import normal
from tests.rewrite.support import (
    assert_same,
    assert_unchanged,
    in_float64,
    operations,
    with_gradients,
)
from tests.support import needs_native

pytestmark = needs_native
SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 16))]


@pytest.fixture(autouse=True)
def _as_users_write():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def random_axis(random):
    """Returns a length, taps, a stride, padding, and the input's and the weight's dilation."""
    taps, stride, spread, dilation = (
        int(random.choice(options)) for options in ([1, 2, 3, 3, 5], *[[1, 1, 1, 2, 3]] * 3)
    )
    stride = stride if spread == 1 else 1
    span = (taps - 1) * dilation + 1
    padding = tuple(random.integers(-3, span + 3, 2).tolist())
    least = max(span - sum(padding), 1 - min(padding), 1) // spread + 2
    return least + int(random.choice([0, 3, 9, 20])), taps, stride, padding, spread, dilation


@pytest.mark.parametrize("seed", SEEDS)
def test_any_convolution(seed):
    random = np.random.default_rng(seed)
    rank = int(random.integers(1, 3))
    axes = [random_axis(random) for _ in range(rank)]
    sizes, taps, strides, padding, spreads, dilations = zip(*axes, strict=True)
    groups, inputs, outputs = random.choice([(1, 3, 20), (1, 17, 2), (9, 1, 1), (3, 2, 9)]).tolist()
    specs = [tuple(random.permutation(rank + 2).tolist()) for _ in range(3)]
    x = normal((3, groups * inputs, *sizes)).transpose(np.argsort(specs[0]))
    weight = normal((groups * outputs, inputs, *taps), 1).transpose(np.argsort(specs[1]))
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=strides,
        rhs_dilation=dilations,
        dimension_numbers=lax.ConvDimensionNumbers(*specs),
        feature_group_count=groups,
    )

    def given(x, weight):
        return convolve(x, weight, padding=padding, lhs_dilation=spreads)

    def padded_first(x, weight):  # XLA reads outside the input where the padding is negative
        edges = [(0, 0, 0)] * 2 + [(*a, b - 1) for a, b in zip(padding, spreads, strict=True)]
        x = lax.pad(x, jnp.zeros((), x.dtype), [edges[d] for d in np.argsort(specs[0])])
        return convolve(x, weight, padding="VALID")

    def network(layer, x, weight, bias):
        y = layer(x, weight) * 0.5
        others = [d for d in range(y.ndim) if d != specs[2][1]]
        return jnp.tanh(y - jnp.expand_dims(bias, others))

    arrays, ours = (x, weight, normal(groups * outputs, 2)), functools.partial(network, given)
    assert operations(ours, *arrays).keys() <= {"convolve", "neg", "broadcast_in_dim"}
    expected = in_float64(with_gradients(functools.partial(network, padded_first)), *arrays)
    fast = jn.accelerate(ours)
    actual = jax.jit(lambda *a: (with_gradients(fast)(*a), fast(*a)))(*arrays)
    assert_same(actual, (expected, expected[0]))


@pytest.mark.parametrize("groups", [1, 2])
def test_negative_padding_with_a_stride_where_the_kernel_is_not_worth_a_call(groups):
    x, weight = normal((1, 2, 12)), normal((2, 2 // groups, 3), 1)
    convolve = functools.partial(
        lax.conv_general_dilated, window_strides=[2], feature_group_count=groups
    )
    actual = jax.jit(jn.accelerate(lambda x: convolve(x, weight, padding=[(-3, -1)])))(x)
    assert_same(actual, convolve(x[..., 3:-1], weight, padding="VALID"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_any_window_of_maxima_or_sums(seed):
    random = np.random.default_rng(seed)
    axes = [(int(random.choice([3, 16, 21])), 1, 1, (0, 0)) for _ in range(random.integers(1, 3))]
    for _ in range(random.choice([1, 2, 2, 2, 3])):
        taps, stride = random.integers(1, 5, 2).tolist()
        low, high = (-1, taps + 2) if random.random() < 0.2 else (0, taps)
        padding = tuple(random.integers(low, high, 2).tolist())
        axes.insert(random.integers(len(axes) + 1), (13, taps, stride, padding))
    shape, *settings = zip(*axes, strict=True)

    def pooled(x):
        sums = lax.reduce_window(x, 0.0, lax.add, *settings)
        means = lax.reduce_window(2 * x, 0.0, lax.add, *settings) / np.prod(settings[0])
        if min(map(min, settings[2])) < 0:  # JAX has no gradient for such a maximum
            return sums + means
        return sums + means + jnp.tanh(lax.reduce_window(x, -jnp.inf, lax.max, *settings))

    assert_unchanged(pooled, normal(shape))


IMAGES = normal((4, 12, 12, 16))


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME"),
        lambda x: nn.avg_pool(x, (3, 3), (1, 1), "SAME"),
        lambda x: nn.avg_pool(x, (3, 2), (2, 2), "SAME", count_include_pad=False),
        lambda x: nn.avg_pool(x, (12,), (5,)),
        lambda x: jax.vmap(eqx.nn.AvgPool2d(3, 2, 1))(x.transpose(0, 3, 1, 2)),
    ],
)
def test_the_pooling_of_flax_and_equinox(pool):
    found = operations(pool, IMAGES)
    assert found["pool"]
    assert not found.keys() & {"reduce_window_max", "reduce_window_sum"}
    assert_unchanged(pool, IMAGES)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 40), (1, 1), "SAME"),
        lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 40), (1, 1), "SAME"),
        lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 3), (1, 1), "SAME", None, (1, 2)),
    ],
)
def test_windows_that_the_kernel_would_not_serve_are_left_alone(function):
    assert "pool" not in operations(function, normal((2, 3000)))


class Block(nn.Module):
    is_training: bool

    @nn.compact
    def __call__(self, x):
        norm = functools.partial(nn.BatchNorm, use_running_average=not self.is_training)
        y = nn.relu(norm()(nn.Conv(16, (3, 3))(x)))
        y = nn.relu(x + norm()(nn.Conv(16, (3, 3), feature_group_count=16)(y)))
        return nn.avg_pool(nn.silu(nn.Conv(8, (1, 1))(y)), (2, 2), (2, 2))


@pytest.mark.slow
@pytest.mark.parametrize("is_training", [False, True])
def test_a_flax_block(is_training):
    model = Block(is_training)
    shapes = jax.eval_shape(model.init, jax.random.key(0), IMAGES)
    variables = jax.tree.map(lambda a: normal(a.shape, a.size) / 8 + (a.ndim == 1), shapes)

    def function(variables, x):
        return model.apply(variables, x, mutable=["batch_stats"])[0]

    found = operations(function, variables, IMAGES)
    assert (found["convolve"], found["pool"]) == (3, 0)
    assert is_training or "activation" not in found
    assert_unchanged(function, variables, IMAGES)


@pytest.mark.slow
@pytest.mark.parametrize("is_batched", [False, True])
def test_equinox_layers_pass_channels_last_images_to_one_another(is_batched):
    def layers():
        conv = functools.partial(eqx.nn.Conv2d, 16, 16, 3, padding=1, key=jax.random.key(0))
        return conv(), conv(), conv(), eqx.nn.ConvTranspose2d(16, 3, 2, 2, key=jax.random.key(0))

    def network(layers, x):
        x = eqx.nn.MaxPool2d(2, 2)(jax.nn.relu(layers[0](x)))
        x = jax.nn.relu(x + layers[2](jnp.tanh(layers[1](x))))
        return layers[3](eqx.nn.AvgPool2d(2, 2)(x))

    model = jax.tree.map(lambda a: normal(a.shape, a.size) / 8, jax.eval_shape(layers))
    x = IMAGES.transpose(0, 3, 1, 2)
    function, x = (jax.vmap(network, (None, 0)), x) if is_batched else (network, x[0])
    assert operations(function, model, x) == {"convolve": 4}
    assert_unchanged(function, model, x)


def test_a_learnt_scale_does_not_repeat_the_convolution():
    def loss(x, weight, scale):
        y = lax.conv_general_dilated(x, weight, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))
        return jax.nn.relu(y * scale).sum()

    arrays = IMAGES[0], normal((3, 16, 8), 1), normal(8, 2)
    text = jax.jit(jax.value_and_grad(jn.accelerate(loss), 2)).lower(*arrays).as_text()
    assert text.count("@jaxnets_convolution(") == 1
    assert_unchanged(loss, *arrays)
