import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from tests.kernels.cases import normal
from tests.support import needs_native

KEY = jax.random.key(0)
X = normal((5, 5, 3))
MASK = np.arange(5) < np.array([4, 5, 4, 1, 1])[:, None]
every_kind = pytest.mark.parametrize("kind", [jn.LSTM, jn.GRU])


def random_params(layer):
    """No bias is left at 0, where a wrong use of it would not show."""
    leaves, tree = jax.tree.flatten(jax.eval_shape(layer.init, KEY))
    return tree.unflatten([normal(leaf.shape, i) / 2 for i, leaf in enumerate(leaves)])


def with_gradients(f, *arguments):
    def both(*arguments):
        y, pull = jax.vjp(f, *arguments)
        return y, pull(jax.tree.map(jnp.cos, y))

    return jax.jit(both)(*arguments)


def assert_same(actual, expected, atol=1e-5):
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-5, atol=atol), actual, expected)


@jn.register
@dataclasses.dataclass(frozen=True)
class Tally(jn.Cell):
    """A user's cell, with a carry of mixed dtypes and an output that is not an array."""

    def init(self, key):
        return {}

    def init_carry(self, batch_shape=()):
        return {"steps": jnp.zeros(batch_shape, int), "sum": jnp.zeros((*batch_shape, 3))}

    def step(self, params, carry, x):
        carry = {"steps": carry["steps"] + 1, "sum": carry["sum"] + x}
        return carry, (carry["steps"], carry["sum"])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "cell"), [(jn.LSTM, jn.LSTMCell), (jn.GRU, jn.GRUCell)])
def test_the_fused_layer_equals_the_scanned_cells(kind, cell):
    layer, mask = kind(3, 4, layers=2, bidirectional=True), normal((5, 5), 1) > -0.5

    def scanned(params, x):
        carries = ()
        for name, width in ("0", 3), ("1", 8):
            ahead = jn.RNN(cell(width, 4)).run(params[name], x, mask=mask)
            back = jn.RNN(cell(width, 4), reverse=True).run(params[f"{name}_reverse"], x, mask=mask)
            x, carries = jnp.concatenate([ahead[0], back[0]], -1), (*carries, ahead[1], back[1])
        return x, carries

    params, fused = random_params(layer), functools.partial(layer.run, mask=mask)
    assert_same(with_gradients(fused, params, X), with_gradients(scanned, params, X))


@pytest.mark.parametrize("name", ["RNN", "LSTM", "GRU"])
def test_cells_match_flax(name):
    layer = jn.RNN(getattr(jn, f"{name}Cell")(3, 4))
    kind = {"RNN": nnx.SimpleCell, "LSTM": nnx.OptimizedLSTMCell, "GRU": nnx.GRUCell}[name]

    def flax(params, x):
        cell = kind(3, 4, rngs=nnx.Rngs(0))
        cell.dense_i.kernel[...], cell.dense_h.kernel[...] = params["input"], params["hidden"]
        biased = cell.dense_h if name == "LSTM" else cell.dense_i
        biased.bias[...] = params["bias"][: biased.out_features]
        return nnx.RNN(cell)(x)

    def ours(params, x):  # Flax's GRU has no bias on the hidden state's side
        bias = params["bias"].at[12:].set(0) if name == "GRU" else params["bias"]
        return layer.apply(params | {"bias": bias}, x)

    params = random_params(layer)
    assert_same(with_gradients(ours, params, X), with_gradients(flax, params, X))


def test_a_padded_batch_equals_the_unpadded_runs():
    layer = jn.LSTM(3, 4, bidirectional=True)
    params, padded = random_params(layer), np.where(MASK[..., None], X, np.nan)
    (y, carry), gradients = with_gradients(functools.partial(layer.run, mask=MASK), params, padded)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert not np.asarray(y)[~MASK].any()
    for row, length in enumerate(MASK.sum(1)):
        own = y[row, :length], jax.tree.map(lambda a, row=row: a[row], carry)
        assert_same(own, jax.jit(layer.run)(params, X[row, :length]))


@pytest.mark.parametrize("layer", [jn.LSTM(3, 4, layers=2), jn.RNN(jn.GRUCell(3, 4))], ids=repr)
def test_a_stream_in_pieces_equals_the_whole(layer):
    params, run, carry, pieces = random_params(layer), jax.jit(layer.run), None, []
    for piece in np.split(X, [2, 2], 1):  # the second is empty
        y, carry = run(params, piece, carry=carry)
        pieces.append(y)
    assert_same((np.concatenate(pieces, 1), carry), run(params, X))

    mask = np.broadcast_to(np.arange(5)[:, None] > 0, (5, 5))  # the first sequence has length 0
    after = run(params, X, mask=mask, carry=carry)[1]
    jax.tree.map(lambda a, b: assert_array_equal(a[0], b[0]), after, carry)


def test_a_users_cell_is_scanned_masked_and_saved(tmp_path):
    jn.save(tmp_path / "m", jn.RNN(Tally()), {})
    (steps, sums), carry = jn.load(tmp_path / "m").model.run({}, X, mask=MASK)
    assert_array_equal(steps, MASK.cumsum(1) * MASK)
    assert_array_equal(carry["steps"], MASK.sum(1))
    assert_same(sums, X.cumsum(1) * MASK[..., None])


def test_a_cell_need_not_be_a_layer():
    plain = type("Plain", (), {name: vars(Tally)[name] for name in ("init", "init_carry", "step")})
    assert_same(jn.RNN(plain()).apply({}, X)[1], X.cumsum(1))


def test_dropout_acts_only_between_layers_and_in_training():
    def outputs(layers):
        layer = jn.GRU(3, 4, layers=layers, dropout=0.5)
        params = random_params(layer)
        trained = layer.run_train(params, X, key=KEY)[0]
        assert_array_equal(layer.apply_train(params, X, key=KEY)[0], trained)
        return layer.apply(params, X), trained

    assert_array_equal(*outputs(1))
    assert not np.allclose(*outputs(2))


@pytest.mark.parametrize("layer", [jn.LSTM(3, 4), jn.RNN(jn.LSTMCell(3, 4))], ids=repr)
class TestTypes:
    def test_the_carry_is_float32_or_better(self, layer):
        params = random_params(layer)
        with jax.enable_x64():
            for dtype, carried in ("bfloat16", "float32"), ("float64", "float64"):
                y, carry = jax.eval_shape(layer.run, params, X.astype(dtype))
                assert [a.dtype.name for a in jax.tree.leaves((y, carry))] == [
                    dtype,
                    *[carried] * 2,
                ]

    def test_a_list_as_mask_and_a_numpy_integer_as_batch(self, layer):
        params, carry = random_params(layer), layer.init_carry(np.int64(5))
        listed = jax.jit(lambda: layer.run(params, X, mask=MASK.tolist(), carry=carry))
        assert_same(listed(), jax.jit(layer.run)(params, X, mask=MASK))

    def test_explicit_sharding_and_shard_map(self, layer):
        params, x = random_params(layer), normal((8, 5, 3))
        expected = with_gradients(layer.apply, params, x)
        with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
            x = jax.device_put(x, jax.P("rows"))
            for f in layer.apply, jax.shard_map(layer.apply, out_specs=jax.P("rows")):
                assert_same(with_gradients(f, params, x), expected)


def test_a_gru_cell_follows_explicitly_sharded_rows():
    layer, x = jn.RNN(jn.GRUCell(3, 4)), normal((8, 5, 3))
    params, apply = random_params(layer), jax.jit(layer.apply)
    expected = apply(params, x)
    with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        assert_same(apply(params, jax.device_put(x, jax.P("rows"))), expected)


@needs_native
@every_kind
def test_the_program_is_native_and_does_not_grow_with_the_length(kind):
    layer = kind(16, 16)
    gradient = jax.jit(jax.grad(lambda params, x: layer.apply(params, x).sum()))
    short, long = (
        gradient.lower(random_params(layer), jax.ShapeDtypeStruct((4, steps, 16), "float32"))
        for steps in (1000, 10_000)
    )
    assert short.as_text().count("\n") == long.as_text().count("\n")
    assert f"jaxnets_{kind.__name__.lower()}_backward" in long.as_text()
    sizes = [program.compile().memory_analysis().temp_size_in_bytes for program in (short, long)]
    assert sizes[1] < 10.1 * sizes[0]


def test_mistakes():
    both, one = jn.LSTM(3, 4, bidirectional=True), jn.GRU(3, 4)
    with pytest.raises(ValueError, match=r"LSTM.*takes no carry"):
        both.run(random_params(both), X, carry=both.init_carry((5,)))
    with pytest.raises(ValueError, match=r"GRU.*carry of shapes \(\(5, 4\),\), got \(\(2, 4\),\)"):
        one.run(random_params(one), X, carry=one.init_carry((2,)))
    with pytest.raises(ValueError, match=r"GRU.*\(\.\.\., time, 3\), got \(3,\)"):
        one.apply(random_params(one), X[0, 0])
    with pytest.raises(TypeError, match=r"GRU.*expected key"):
        one.run_train(random_params(one), X, key=None)
    shared = type("Shared", (Tally,), {"init_carry": lambda *_: Tally().init_carry((1,))})
    shared.step = lambda self, params, carry, x: (carry, x)
    with pytest.raises(ValueError, match=r"RNN.*begin with the batch shape \(5,\), got \(1,\)"):
        jn.RNN(shared()).apply({}, X, mask=MASK)
    with pytest.raises(TypeError, match="RNN: expected a cell"):
        jn.RNN(jn.Dense(3, 4))
