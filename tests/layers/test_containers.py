import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnets as jn
from tests.support import Linear, Noisy

KEY = jax.random.key(0)


@dataclasses.dataclass(frozen=True)
class Spy(jn.Layer):
    """Appends the mask and state that it is given to its input, and halves the mask."""

    def init(self, key):
        return {}

    def apply(self, params, x, *, mask=None, state=None):
        return [*x, (mask, state)]

    def output_mask(self, mask):
        return mask[::2]


def test_leaves_follow_the_network_beyond_ten_layers():
    params = jax.eval_shape(jn.Sequential(*(Linear(n, n + 1) for n in range(1, 13))).init, KEY)
    assert [leaf.shape[0] for leaf in jax.tree.leaves(params)] == list(range(1, 13))


def test_applies_in_order_with_a_key_for_each_child():
    model = jn.Sequential(Linear(3, 3), Linear(3, 3))
    params, x = model.init(KEY), np.float32([1, 2, 3])
    first, second = map(np.asarray, jax.tree.leaves(params))
    assert not np.allclose(first, second)
    assert_allclose(model.apply(params, x), x @ first @ second, atol=1e-5)


def test_training_hands_each_child_its_own_key_and_state():
    model = jn.Sequential(Noisy(), jn.Sequential(), Noisy())
    state = model.init_state()
    assert list(state) == ["0", "2"]
    state["2"]["calls"] += 10
    y, new = model.apply_train(model.init(KEY), 0.0, key=KEY, state=state)
    assert (new["0"]["calls"], new["2"]["calls"], state["2"]["calls"]) == (1, 11, 10)
    assert new["0"]["noise"] != new["2"]["noise"]
    assert y == new["0"]["noise"] + new["2"]["noise"]


def test_each_child_gets_the_mask_that_the_one_before_left():
    model = jn.Sequential(Spy(), jn.Sequential(Spy(), Spy()))
    given = {"mask": "abcd", "state": {"1": {"0": {"own": 1}}}}
    expected = [("abcd", None), ("ac", {"own": 1}), ("a", None)]
    assert model.apply(model.init(KEY), [], **given) == expected
    assert model.apply_train(model.init(KEY), [], key=KEY, **given) == (expected, given["state"])
    assert model.output_mask("abcdefghi") == "ai"


def test_mistakes_name_the_remedy():
    with pytest.raises(TypeError, match="separate arguments"):
        jn.Sequential([Spy(), Spy()])
    with pytest.raises(ValueError, match=r"keys \['0', '1'\], got \['0'\].*model.init"):
        jn.Sequential(Spy(), Spy()).apply({"0": {}}, [])
