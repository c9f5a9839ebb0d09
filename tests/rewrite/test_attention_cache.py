"""A step of a model with a cache is one op for each attention, and updates the cache in place."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import jaxnets as jn
from tests.layers.support import normal, random_params
from tests.rewrite.support import assert_same, in_float64, operations, with_gradients
from tests.support import needs_native

pytestmark = needs_native
ATTENTION = jn.MultiHeadAttention(16, 4, causal=True, kv_heads=2, rotary=True)
PARTIAL = jn.RotaryPositions(4, rotated=2, interleaved=True)


def stepping(layer, **keywords):
    """Returns a function that reads three steps, then one, then another, and joins the outputs."""

    def function(params, x):
        carry, outputs = layer.init_carry(x.shape[:-2], 7, x.dtype), []
        for steps in np.s_[:3, 3:4, 4:5]:
            own = {name: array[..., steps] for name, array in keywords.items()}
            y, carry = layer.run(params, x[..., steps, :], carry=carry, **own)
            outputs.append(y)
        return jax.numpy.concatenate(outputs, -2)

    return function


@pytest.mark.parametrize(
    ("batch", "settings", "keywords"),
    [
        ((), {}, {}),
        ((2,), {"rotary": False, "quiet": True}, {"mask": np.arange(10).reshape(2, 5) % 4 > 0}),
        ((2, 3), {"rotary": PARTIAL, "window": 2, "qk_norm": True}, {}),
        ((2,), {}, {"positions": np.arange(10).reshape(2, 5) ** 2}),
    ],
)
def test_it_is_one_op_that_gives_what_the_whole_sequence_does(batch, settings, keywords):
    layer = dataclasses.replace(ATTENTION, **settings)
    function, arguments = stepping(layer, **keywords), (random_params(layer), normal(*batch, 5, 16))
    found = operations(function, *arguments)
    assert found["attend_with_cache"] == 3
    assert not found.keys() & {"jaxnets_rotate", "jaxnets_attention"}
    assert not (batch and found["iota"])  # the kernel counts the positions
    whole = in_float64(lambda params, x: layer.apply(params, x, **keywords), *arguments)
    assert_same(jax.jit(function)(*arguments), whole)


def test_the_kernel_takes_a_distance_bias():
    layer = jn.RelativePositionBias(
        ATTENTION, ATTENTION.heads, buckets=4, max_distance=3, causal=True
    )
    mask, arguments = np.arange(10).reshape(2, 5) % 4 > 0, (random_params(layer), normal(2, 5, 16))
    function = stepping(layer, mask=mask)
    assert operations(function, *arguments)["attend_with_cache"] == 3
    whole = in_float64(lambda params, x: layer.apply(params, x, mask=mask), *arguments)
    assert_same(jax.jit(function)(*arguments), whole)


def test_positions_that_only_look_like_the_next_ones_are_kept():
    def function(params, x, carry):
        positions = carry["count"][None, :] + jax.numpy.arange(2, dtype="int32")[:, None]
        return ATTENTION.run(params, x, carry=carry, positions=positions)[1]["keys"]

    carry = ATTENTION.init_carry((2,), 7) | {"count": np.int32([0, 3])}
    arguments = random_params(ATTENTION), normal(2, 2, 16), carry
    assert_same(jax.jit(jn.accelerate(function))(*arguments), in_float64(function, *arguments))


@pytest.mark.slow
def test_gradients_and_vmap_go_through_the_cache():
    arguments = random_params(ATTENTION), normal(2, 5, 16)
    mapped = jax.vmap(stepping(ATTENTION), (None, 0))
    expected = in_float64(with_gradients(ATTENTION.apply), *arguments)
    assert_same(jax.jit(mapped)(*arguments), expected[0])
    assert_same(jax.jit(with_gradients(mapped))(*arguments), expected)


def test_a_cache_in_16_bits_and_a_program_for_cuda_use_no_fused_kernel():
    arguments = random_params(ATTENTION), normal(2, 1, 16)
    for dtype, platform in ("bfloat16", "cpu"), ("float32", "cuda"):
        traced = jax.jit(ATTENTION.run).trace(
            *arguments, carry=ATTENTION.init_carry((2,), 7, dtype)
        )
        assert "cached_attention" not in traced.lower(lowering_platforms=(platform,)).as_text()


def test_a_loop_of_steps_copies_no_cache():
    def loop(params, x, carry):
        def step(_, state):
            return ATTENTION.run(params, state[0], carry=state[1])

        return jax.lax.fori_loop(0, 3, step, (x, carry))

    arguments = random_params(ATTENTION), normal(2, 1, 16), ATTENTION.init_carry((2,), 777)
    text = jax.jit(loop, donate_argnums=2).lower(*arguments).compile().as_text()
    assert "jaxnets_cached_attention" in text
    assert not re.findall(r"(?:777|s32\[2)\S* (?:copy|fusion)\(", text)
