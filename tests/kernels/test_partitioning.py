"""Ops whose weights, heads or classes are split: they gather nothing, and match one device."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxnets as jn
import jaxnets_kernels as kernels
from jaxnets_kernels.ops.dense import Transposed
from tests.layers.support import KEY, assert_trees_close, normal

from .cases import needs_native
from .test_sharding import every_mode, run, shard

pytestmark = needs_native
AUTO = AxisType.Auto


def with_gradients(function, count):
    def both(*arrays):
        def loss(*floats):
            y = function(*floats, *arrays[count:])
            return jnp.sin(y).sum(), y

        return jax.grad(loss, range(count), has_aux=True)(*arrays[:count])

    return both


def check(function, count, arrays, specs, mode=AUTO, kernel=None, oracle=None):
    split = [shard(array, mode, *spec) for array, spec in zip(arrays, specs, strict=True)]
    with jax.set_mesh(split[0].sharding.mesh):
        found, text = run(with_gradients(function, count), *split)
    assert_trees_close(found, jax.jit(with_gradients(oracle or function, count))(*arrays), 2e-4)
    assert kernel is None or f'target="jaxnets_{kernel}"' in text


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(None, "b"), ("b", None)], ids=["columns", "depth"]
)
def test_a_product(inputs, outputs, transposed):
    def ours(x, weight, bias, residual, mask):
        weight = Transposed(weight) if transposed else weight
        return kernels.project(x, weight, bias, mask=mask, activation="tanh", residual=residual)

    def plain(x, weight, bias, residual, mask):
        sums = jnp.where(mask[:, None], x, 0) @ (weight.T if transposed else weight)
        return jnp.tanh(sums + bias[None]) + residual

    order = -1 if transposed else 1
    arrays = normal(128, 64), normal(*(64, 96)[::order]) / 8, normal(96), normal(128, 96)
    specs = ("a", inputs), (inputs, outputs)[::order], (outputs,), ("a", outputs), ("a",)
    check(ours, 4, [*arrays, normal(128) > -1], specs, kernel="dense", oracle=plain)


@pytest.mark.parametrize("input_bits", [8, 16])
def test_an_int8_product_by_depth_rounds_as_on_one_device(input_bits):
    x, weight = normal(8, 64), (normal(64, 32) * 20).astype(np.int8)
    x[3, 50] = np.nan
    multiply = functools.partial(kernels.project, scale=normal(32), input_bits=input_bits)
    y, _ = run(multiply, shard(x, AUTO, "a", "b"), shard(weight, AUTO, "b"))
    np.testing.assert_allclose(y, multiply(x, weight), rtol=1e-4, atol=1e-2)
    assert np.isnan(y).any(1).tolist() == [i == 3 for i in range(8)]


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
def test_attention_by_heads_drops_what_one_device_would(kv_heads):
    def attend(query, key, value, kept):
        rotation, positions = kernels.Rotation(8, (1.0, 0.1)), jnp.arange(12)
        query, key = (kernels.rotate(a, positions, rotation) for a in (query, key))
        mask = kernels.Mask(causal=True, keys=kept)
        return kernels.attend(query, key, value, mask, KEY, heads=4, rate=0.3)

    arrays = [normal(2, 12, 8 * heads, seed=i) for i, heads in enumerate((4, kv_heads, kv_heads))]
    of_keys = "a", None, "b" if kv_heads > 1 else None
    specs = ("a", None, "b"), of_keys, of_keys, ("a",)
    check(attend, 3, [*arrays, normal(2, 12) > -1], specs, kernel="attention_backward")


@every_mode
def test_a_loss_and_a_norm_by_classes(mode):
    def ours(x, scale, labels):
        logits = kernels.layer_norm(x, scale, None)
        return kernels.cross_entropy(logits, labels, label_smoothing=0.1)

    def plain(x, scale, labels):
        logs = jax.nn.log_softmax(jax.nn.standardize(x, algorithm="stable") * scale[None])
        return -(logs * (0.9 * jax.nn.one_hot(labels, 40) + 0.1 / 40)).sum(1)

    arrays = normal(8, 40), normal(40), np.arange(8, dtype=np.int32) * 5
    check(ours, 2, arrays, [("a", "b"), ("b",), ("a",)], mode, oracle=plain)


@every_mode
@pytest.mark.parametrize("transposed", [False, True])
def test_the_fused_loss_by_classes(mode, transposed):
    def ours(x, weight, bias, labels):
        settings = {"bias": bias, "transposed": transposed, "label_smoothing": 0.1}
        return kernels.linear_cross_entropy(x, weight, labels, mask=labels >= 0, **settings)

    def plain(x, weight, bias, labels):
        logs = jax.nn.log_softmax(x @ (weight.T if transposed else weight) + bias[None])
        losses = -(logs * (0.9 * jax.nn.one_hot(labels, 1200) + 0.1 / 1200)).sum(1)
        return jnp.where(labels >= 0, losses, 0)

    order, labels = -1 if transposed else 1, np.int32([0, 599, 600, 1199, -100, 7])
    arrays = normal(6, 16), normal(*(16, 1200)[::order]), normal(1200), labels
    check(ours, 3, arrays, [("a",), (None, "b")[::order], ("b",), ()], mode, oracle=plain)


def test_a_convolution_by_outputs_and_by_height():
    def convolve(x, weight, bias):
        return jn.Conv2D(8, 16, 3).apply({"weight": weight, "bias": bias}, x)

    arrays = normal(4, 12, 12, 8), normal(3, 3, 8, 16) / 8, normal(16)
    specs = ("a",), (None, None, None, "b"), ("b",)
    check(convolve, 3, arrays, specs, kernel="convolution_weight_gradient")
    split = shard(arrays[0], AUTO, None, "a"), shard(arrays[1], AUTO, *specs[1]), arrays[2]
    assert_trees_close(jax.jit(convolve)(*split), convolve(*arrays), 1e-4)


@pytest.mark.parametrize(
    ("layer", "x", "spec"),
    [
        (jn.Sequential(jn.Conv1D(8, 16, 3), jn.MaxPool1D(2)), normal(4, 256, 8), ("a",)),
        (jn.MLP([16, 32, 32, 16]), normal(512, 16), ("a",)),
        (jn.GRU(8, 16), normal(4, 6, 8), ("a",)),
    ],
    ids=["pooled", "stack", "recurrence"],
)
def test_other_ops_need_no_more_collectives_than_plain_jax(layer, x, spec, monkeypatch):
    params = layer.init(KEY)
    split = jax.tree.map(lambda a: shard(a, AUTO, *[None] * (a.ndim - 1), "b"), params)

    def collectives():
        program = jax.jit(lambda *a: layer.apply(*a)).lower(split, rows).compile()
        assert_trees_close(program(split, rows), expected, 1e-4)
        return len(re.findall(r" (?:all-\w+|all-to-all|collective-permute)\(", program.as_text()))

    rows, expected = shard(x, AUTO, *spec), jax.jit(layer.apply)(params, x)
    ours = collectives()
    monkeypatch.setenv("JAXNETS_BACKEND", "xla")
    jax.clear_caches()
    assert ours <= collectives()
    jax.clear_caches()
