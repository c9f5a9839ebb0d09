"""Under `jit`, blocks with the same settings are traced once, and only those are."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnets as jn

KEY, X = jax.random.key(0), np.float32([[1, 2], [3, 5]])
TRACES = []


@dataclasses.dataclass(frozen=True)
class Block(jn.Composite):
    dense: jn.Layer = dataclasses.field(default_factory=lambda: jn.Dense(2, 2))
    offset: object = dataclasses.field(default=0.0, compare=False)

    def forward(self, run, x, mask, notes=None, flip=False):
        TRACES.append(run.training)
        if notes is not None:
            notes.append(x.sum())
        return run("dense", x[..., ::-1] if flip else x) + self.offset


def traces_and_result(model, function):
    params = model.init(KEY)
    TRACES.clear()
    y = jax.jit(function)(params, X)
    count = len(TRACES)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-6), y, function(params, X))
    return count


def test_equal_blocks_are_traced_once():
    model = jn.Sequential(*(Block() for _ in range(5)))
    assert traces_and_result(model, lambda p, x: model.apply(p, x, flip=True)) == 1


@pytest.mark.slow
def test_each_block_trains_with_its_own_key_and_state():
    model = jn.Sequential(*[Block(jn.Sequential(jn.Dropout(0.2), jn.BatchNorm(2)))] * 3)

    def train(params, x):
        state = model.init_state()
        return model.apply_train(params, jnp.tile(x, (9, 1)), key=KEY, state=state)

    assert traces_and_result(model, train) == 1


def test_each_block_has_its_own_carry():
    model = jn.Sequential(*[Block(jn.MultiHeadAttention(2, 1, causal=True))] * 3)
    assert (
        traces_and_result(model, lambda p, x: model.run(p, x, carry=model.init_carry((), 4))) == 1
    )


@pytest.mark.parametrize("offsets", [(np.ones((1, 2), "f"), np.zeros((1, 2), "f")), (1.0, 2.0)])
def test_blocks_that_only_compare_equal_are_not_confused(offsets):
    model = jn.Sequential(*(Block(offset=offset) for offset in offsets))
    assert model[0] == model[1]
    assert traces_and_result(model, model.apply) == 2


def test_a_list_in_a_keyword_collects_from_every_block():
    model = jn.Sequential(Block(), Block())

    def with_notes(params, x):
        return model.apply(params, x, notes=(notes := [])), sum(notes)

    assert traces_and_result(model, with_notes) == 2


def test_dicts_keep_their_order():
    swap = jn.Sequential(lambda x: dict(zip("ba", x.values(), strict=True)))
    model = jn.Sequential(lambda x: {"z": x, "y": -x}, swap, swap)
    traces_and_result(model, lambda p, x: [*model.apply(p, x).values()])
