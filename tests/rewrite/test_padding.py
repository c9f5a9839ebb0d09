"""A program for inference zeroes its padding only where the zeros can be seen."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnets as jn
from jaxnets.layers import _pass
from jaxnets_kernels.rewrite.padding import drop_unread_zeroing
from jaxnets_kernels.rewrite.passes import inline_calls, rewrite
from tests.layers.support import normal, random_params
from tests.rewrite.support import assert_same, in_float64
from tests.support import needs_native

pytestmark = needs_native
BLOCK = jn.TransformerBlock(8, 2, 12)
MASK = np.array([[1, 1, 0, 1], [0, 1, 0, 0]], bool)
X = np.where(MASK[..., None], normal(2, 4, 8), np.nan)


def count_zeroings(function, *arguments):
    """Also checks that the program computes what it did."""
    with _pass.one_program():
        graph = rewrite(jax.make_jaxpr(function)(*arguments))
    inline_calls(graph)
    drop_unread_zeroing(graph)
    found = jax.jit(graph.evaluate)(*jax.tree.leaves(arguments))
    assert_same(found, in_float64(function, *arguments))
    return sum(node.kind == "select_n" for node in graph.nodes())


@pytest.mark.parametrize("settings", [{"norm": "post"}, {"gated": True, "rms_norm": True}])
def test_an_encoder_zeroes_once(settings):
    model = jn.TransformerEncoder(dataclasses.replace(BLOCK, **settings), 3)

    def function(params, x, mask):
        return model.apply(params, x, mask=mask)

    assert count_zeroings(function, random_params(model), X, MASK) == 1


@pytest.mark.parametrize(
    "between",
    [
        lambda x, other: x + x.sum(1, keepdims=True),
        lambda x, other: x.reshape(2, 8, 4).mT + x,
        lambda x, other: x.swapaxes(0, 1).reshape(x.shape),
        lambda x, other: x @ x.reshape(8, 8),
        lambda x, other: jnp.where(other[..., None], x, 0)[::-1],
    ],
)
def test_zeros_that_reach_a_kept_vector_stay(between):
    def function(x, mask, other):
        return jnp.where(mask[..., None], between(jnp.where(mask[..., None], x, 0), other), 0)

    assert count_zeroings(function, X, MASK, ~MASK) >= 2
