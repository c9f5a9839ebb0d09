"""A prepared program computes only the steps that a slice keeps."""

import jax
import numpy as np
import pytest
from jax.extend.core import subjaxprs

import jaxnets as jn
from jaxnets.layers._pass import one_program
from jaxnets_kernels import Weights
from tests.rewrite.support import assert_same, in_float64
from tests.support import needs_native

pytestmark = needs_native
X = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)


def prepared(function, params):
    """Returns the function's result, and the number of rows in each of its products."""
    with one_program():
        staged = Weights(params).trace(function, X).stage()

    def rows(jaxpr):
        own = (a for a in jaxpr.eqns if a.primitive.name.startswith("jaxnets_dense"))
        found = [np.prod(a.invars[0].aval.shape[:-1]) for a in own]
        return found + [n for inner in subjaxprs(jaxpr) for n in rows(inner)]

    program = jax.jit(staged.run).trace(staged.arrays, X)
    return program.lower().compile()(staged.arrays, X), rows(program.jaxpr.jaxpr)


@pytest.mark.parametrize("settings", [{"norm": "post"}, {"gated": True, "layer_scale": 0.5}])
def test_the_last_block_runs_on_the_steps_that_are_read(settings):
    model = jn.TransformerBlock(64, 2, 1024, **settings)
    params = model.init(jax.random.key(0))

    def function(params, x):
        return model.apply(params, x, mask=x[..., 0] > -1)[:, 3:5]

    y, rows = prepared(function, params)
    assert_same(y, in_float64(function, params, X))
    assert rows.count(4) >= 2


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: (y := x @ w)[:, :1] + y.mean(),  # all the steps are read elsewhere
        lambda w, x: jax.nn.softmax(x @ w, 1)[:, :1],
        lambda w, x: ((y := x[0] @ w) @ y)[:1],  # a weight is as long as the sequence
        lambda w, x: (x[0] @ w + w)[1:2],
        lambda w, x: (x @ w)[1:, :, :][:, -2:],
    ],
)
def test_nothing_else_changes(function):
    assert_same(prepared(function, X[0] / 8)[0], in_float64(function, X[0] / 8, X))
