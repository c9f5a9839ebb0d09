"""A sequence in pieces, with a carry, gives what it gives whole."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxnets as jn
from tests.layers.support import assert_trees_close, normal, random_params

BLOCK = jn.TransformerBlock(8, 4, 12, causal=True)
LLAMA = dataclasses.replace(
    BLOCK, rotary=True, kv_heads=2, head_features=4, window=3, qk_norm=True, rms_norm=True,
    gated=True, bias=False,
)  # fmt: skip
X = normal(2, 9, 8)
MASK = np.array([[0, 0, 1, 1, 1, 0, 1, 1, 1], [1] * 7 + [0] * 2], bool)


@dataclasses.dataclass(frozen=True)
class SideBySide(jn.Composite):
    attention: jn.Layer
    mlp: jn.Layer
    calls: int = 1

    def forward(self, run, x, mask):
        for _ in range(self.calls):
            x = x + run("attention", x, mask) + run("mlp", x, mask)
        return x


@dataclasses.dataclass(frozen=True)
class Wrapper(jn.Layer):
    inner: jn.Layer

    def init(self, key):
        return self.inner.init(key)

    def apply(self, params, x, *, mask=None, state=None):
        return self.inner.apply(params, x, mask=mask)


OWN = SideBySide(jn.MultiHeadAttention(8, 2, causal=True, quiet=True), jn.MLP([8, 4, 8]))
MODELS = {
    "rotary": jn.TransformerEncoder((LLAMA, dataclasses.replace(LLAMA, window=None)), 2),
    "positions": jn.Sequential(
        jn.LearnedPositions(9, 8, count_kept=True), jn.SinusoidalPositions(8), BLOCK
    ),
    "a user's block": jn.TransformerEncoder(OWN, 2),
    "recurrent": jn.Sequential(jn.GRU(8, 8), jn.Residual(jn.RNN(jn.LSTMCell(8, 8)))),
}


@pytest.mark.parametrize("name", MODELS)
def test_pieces_agree_with_the_whole_and_a_step_compiles_once(name):
    model, traces = MODELS[name], []
    params, carry = random_params(model), model.init_carry((2,), 11)

    @jax.jit
    def run(x, mask, carry):
        traces.append(x.shape[1])
        return model.run(params, x, mask=mask, carry=carry)

    outputs, spoiled = [], np.where(MASK[..., None], X, np.nan)
    for steps in (slice(0, 5), *(slice(t, t + 1) for t in range(5, 9))):
        y, carry = run(spoiled[:, steps], MASK[:, steps], carry)
        outputs.append(y)
    whole = jax.jit(model.apply)(params, X, mask=MASK)
    assert_trees_close(np.concatenate(outputs, 1)[MASK], np.asarray(whole)[MASK])
    assert traces == [5, 1]
    assert {len(array) for array in jax.tree.leaves(carry)} == {2}


def test_a_full_cache_is_an_error_or_under_jit_nan():
    attention = jn.MultiHeadAttention(8, 2, causal=True)
    params = random_params(attention)
    _, carry = attention.run(params, X[0, :3], carry=attention.init_carry((), 4))
    with pytest.raises(ValueError, match="at most 4 steps in its cache, got 5"):
        attention.run(params, X[0, 3:5], carry=carry)
    assert np.isnan(jax.jit(attention.run)(params, X[0, 3:5], carry=carry)[0]).all()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (jn.Sequential(jn.TransformerBlock(8, 2)), "expected causal=True"),
        (jn.Sequential(jn.Conv1D(8, 8, 3)), "has no carry"),
        (jn.Sequential(jn.RNN(jn.GRUCell(8, 8), reverse=True)), "has no carry"),
        (jn.Sequential(Wrapper(BLOCK)), "its cache cannot reach it"),
        (dataclasses.replace(OWN, calls=2), "calls attention twice"),
    ],
)
def test_what_cannot_be_continued_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: model.run(random_params(model), X, carry=model.init_carry((2,), 20)))


def test_another_models_carry_is_refused():
    params = random_params(BLOCK)
    with pytest.raises(ValueError, match="expected its own carry"):
        BLOCK.run(params, X, carry={})
    with pytest.raises(ValueError, match=r"init_carry\(\(2,\), length\), got keys of shape \(3,"):
        BLOCK.run(params, X, carry=BLOCK.init_carry((3,), 9))
