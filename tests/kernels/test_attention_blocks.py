"""The plain JAX attention of long sequences, here with tiny blocks, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxnets_kernels import attention
from jaxnets_kernels.ops import attention_blocks
from jaxnets_kernels.ops.attention_bias import Bias

from . import test_attention as others
from . import test_attention_bias
from .cases import normal
from .test_recurrence import assert_all_close, examples, in_float64, total, with_gradients
from .test_sharding import run, shard


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(attention_blocks, "SHORT", 0)
    monkeypatch.setattr(attention_blocks, "_evenly", lambda total, most: min(total // 3 + 1, 7))
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize(
    "shape",
    [
        (2, 1, 1, 1, 2, "keys", False),
        (3, 19, 37, 3, 7, "causal offset keys segments", True),
        (3, 30, 23, 1, 4, "causal lengths", False),
        (2, 40, 40, 2, 3, "grouped window", False),
        (2, 33, 9, 1, 3, "causal window", True),
        (3, 15, 40, 2, 6, "grouped window offset keys", False),
        (3, 1, 53, 1, 5, "grouped causal window offset", False),
    ],
    ids=str,
)
def test_values_and_gradients(shape):
    others.check_values_and_gradients("xla", *shape)


@pytest.mark.slow
def test_dropout_huge_logits_and_nan():
    others.test_dropout_is_the_same_forward_backward_and_on_each_back_end("xla")
    others.test_huge_logits_a_nan_and_no_keys("xla", quiet=False)
    others.test_huge_logits_give_the_values_a_gradient_that_sums_to_one("xla", 3)
    others.test_a_nan_stays_in_its_segment("xla")
    others.test_a_nan_reaches_only_the_queries_that_see_it("bias", None, 70)
    others.test_a_nan_that_is_hidden_from_all_queries_reaches_no_gradient(
        {"mask": np.pad(np.tri(5, dtype=bool), (0, 1))}, None
    )


def biased(shape):
    """Ours and the oracle, of a query, a key, a value and a bias of this shape; and those."""
    pairs = (normal((11, 13), 4) > -1) | (np.arange(13) == 0)

    def ours(query, key, value, bias):
        return [attention(query, key, value, bias=bias, mask=pairs, is_causal=True)]

    def oracle(query, key, value, bias):
        key, value = (jnp.repeat(a, 2, -2) for a in (key, value))
        logits = jnp.einsum("bqhd,bkhd->bhqk", query, key) / 3**0.5 + bias
        weights = jax.nn.softmax(logits, where=(pairs & np.tri(11, 13, dtype=bool))[None, None])
        return [jnp.einsum("bhqk,bkhd->bqhd", weights, value)]

    sizes = (2, 11, 4, 3), (2, 13, 2, 3), (2, 13, 2, 3), shape
    return ours, oracle, [normal(size, seed) for seed, size in enumerate(sizes)]


@pytest.mark.parametrize(
    ("shape", "transform"),
    [
        ((2, 4, 11, 13), with_gradients),
        ((1, 1, 1, 13), with_gradients),
        ((1, 4, 11, 13), lambda f: lambda *a: jax.jvp(f, a, a)),
        ((1, 4, 11, 1), lambda f: jax.grad(lambda *a: jax.grad(total(f))(*a).sum() ** 2, (1, 2))),
        ((1, 4, 11, 13), lambda f: with_gradients(examples(f))),
        ((1, 4, 11, 13), lambda f: examples(with_gradients(f))),
    ],
    ids=["grad", "broadcast", "jvp", "grad of grad", "grad of vmap", "vmap of grad"],
)
def test_a_learned_bias_and_a_mask_of_pairs(shape, transform):
    ours, oracle, arrays = biased(shape)
    assert_all_close(jax.jit(transform(ours))(*arrays), in_float64(transform(oracle), *arrays))


@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True])
def test_a_learned_distance_bias(causal):
    case = 11, 20, 4, (2, 1, 11, 20), True, causal
    test_attention_bias.test_values_and_gradients(case, "xla")


def test_rows_and_heads_stay_split():
    ours, oracle, arrays = biased((1, 4, 11, 13))
    specs = *[("a", None, "b")] * 3, (None, "b")
    split = [shard(a, AxisType.Auto, *spec) for a, spec in zip(arrays, specs, strict=True)]
    assert_all_close(
        run(with_gradients(ours), *split)[0], in_float64(with_gradients(oracle), *arrays)
    )


@pytest.mark.parametrize(
    ("rules", "most"),
    [
        ({}, 100),
        ({"is_causal": True}, 55),
        ({"window": 2}, 28),
        ({"is_causal": True, "offset": -63}, 1),
    ],
)
def test_hidden_blocks_are_skipped(rules, most, monkeypatch):
    def counting(self, *start, real=attention_blocks.Blocks._block):
        jax.debug.callback(lambda row: visited.append(row), start[0])
        return real(self, *start)

    visited, x = [], normal((70, 1, 2))
    monkeypatch.setattr(attention_blocks.Blocks, "_block", counting)
    blocks = functools.partial(
        attention_blocks.Blocks, room=1, heads=1, scale=1, quiet=False, rate=0
    )
    mask = others.Mask(
        rules.get("is_causal", False), rules.get("offset"), window=rules.get("window")
    )
    jax.block_until_ready(blocks((x[:, 0],) * 3, None, mask.aligned(2), Bias(), []).forward())
    jax.effects_barrier()
    assert len(visited) == most
