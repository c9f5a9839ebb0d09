"""Users' layers, which may use any of JAX."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose
from scipy import special

import jaxnets as jn
from jaxnets import kernels
from tests.interop.onnx.support import Own, assert_agrees, export, ragged, run
from tests.layers.support import normal

pytestmark = pytest.mark.usefixtures("unchecked")


def ids(x):
    return (x * 3).astype(jnp.int32)


def rotary(x, w):
    angles = jnp.arange(x.shape[1], dtype=jnp.float32)[None, :, None]
    even, odd = x[..., ::2], x[..., 1::2]
    turned = even * jnp.cos(angles) - odd * jnp.sin(angles), even * jnp.sin(angles) + odd
    return jnp.stack(turned, -1).reshape(x.shape)


def each_of(*functions):
    return lambda x, w: jnp.stack([f(x).astype(jnp.float32) for f in functions])


FUNCTIONS = {
    "rotary": rotary,
    "unary": each_of(
        *(jnp.ceil, jnp.floor, jnp.round, lax.round, jnp.sign, jnp.cosh, jnp.sinh, jnp.arctan),
        *(jnp.arcsinh, jnp.exp2, jnp.expm1, jnp.square, lax.erfc, jnp.isfinite, jnp.negative),
    ),
    "inverse": lambda x, w: each_of(jnp.arccos, jnp.arcsin, jnp.arctanh, jnp.tan, jnp.log1p)(
        jnp.tanh(x) / 2, w
    ),
    "near zero": lambda x, w: jnp.log(jax.nn.softplus(x - 15)) + jnp.expm1(x / 1e5) * 1e5,
    "powers": lambda x, w: x**3 + x**5 + (2 + x * x) ** -2 + jnp.arccosh(2 + abs(x) ** 0.3),
    "integers": lambda x, w: jnp.stack([ids(x) // 2, ids(x) % -3, abs(ids(x)), ids(x) ** 2]),
    "logic": lambda x, w: jnp.where(x > 0, x < 1, (x <= -1) ^ (x != x[:, :1])) | (x >= 2),
    "casts": lambda x, w: jnp.stack(
        [(300 * x).astype(kind).astype(jnp.int32) for kind in (jnp.uint8, jnp.int8)]
        + [jnp.log(x).astype(jnp.int32), (1e10 * x).astype(jnp.int32)]
    ),
    "clamp": lambda x, w: lax.clamp(-0.5, x, 0.2) + x % 0.7,
    "reductions": lambda x, w: x.prod(1) + x.min(1) + x.var(1) + jax.nn.logsumexp(x, 1),
    "all and any": lambda x, w: (x > -1).all(1) & (x > 1).any(1),
    "arg": lambda x, w: jax.nn.one_hot(x.argmax(-1) - x.argmin(-1), 4),
    "cumsum": lambda x, w: jnp.cumsum(x, 1) + lax.cumsum(x, 0, reverse=True),
    "top_k": lambda x, w: lax.top_k(x, 2)[0] * lax.top_k(x, 2)[1].astype(jnp.float32),
    "einsum": lambda x, w: jnp.einsum("btf,bsf,gf->gsbt", x, x, w) + w[0] @ w[1],
    "moves": lambda x, w: jnp.tile(jnp.roll(x, 1, 1)[:, ::-1], (1, 2, 1)).T,
    "pads": lambda x, w: lax.pad(x, 2.0, [(0, 1, 0), (2, -1, 0), (-1, 0, 0)]),
    "slices": lambda x, w: (
        x[:, -1, 1:3] + x[:, 1:-1].sum(1)[:, ::2] + jnp.unstack(x, axis=2)[1][:, :1]
    ),
    "half": lambda x, w: x[:, : x.shape[1] // 2] / x.shape[1],
    "take": lambda x, w: jnp.take(w, ids(x), 1, mode="fill", fill_value=9),
    "two indices": lambda x, w: w[ids(x), ids(-x)],
    "along": lambda x, w: jnp.take_along_axis(x, abs(ids(x)) % 3, 1),
    "windows": lambda x, w: jax.vmap(lambda i: lax.dynamic_slice(w, (i, 1), (2, 3)))(
        ids(x[:, 0, 0])
    ),
    "dynamic slice": lambda x, w: lax.dynamic_slice(w, (ids(x[0, 0, 0]), 9), (2, 3)),
    "update": lambda x, w: lax.dynamic_update_slice(x, w[None, :2, :2], (0, 1, 9)),
    "set": lambda x, w: x.at[:, 0].set(1.0).at[..., 1].multiply(2.0),
    "segments": lambda x, w: jax.ops.segment_sum(x.reshape(-1, 4), ids(x[..., 0]).ravel(), 3),
    "cond": lambda x, w: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    "switch": lambda x, w: lax.switch(ids(x).max() % 3, [jnp.sin, jnp.cos, jnp.tanh], x),
    "while": lambda x, w: lax.while_loop(
        lambda y: abs(y).max() < 50, lambda y: 2 * y + abs(x) + 1, x
    ),
    "fori": lambda x, w: lax.fori_loop(0, 3, lambda i, y: jnp.tanh(y @ w) + w[i, 0], x),
    "nested scans": lambda x, w: lax.map(
        lambda r: lax.scan(lambda c, v: (c @ w / 2 + v, c), w[0], r)[1], x
    ),
    "wrappers": lambda x, w: jax.checkpoint(jax.jit(lambda x: lax.stop_gradient(x.copy())))(x),
    "gradient": lambda x, w: jax.grad(lambda x: kernels.softmax(x @ w)[..., 0].sum())(x),
    "kernels": lambda x, w: kernels.softmax(x, (1, 2)) + kernels.log_softmax(x, (0, 1)),
    "mapped weights": lambda x, w: jax.vmap(lambda s: kernels.layer_norm(x, s, None))(w),
    "constants": lambda x, w: x @ (jnp.sort(w) + jax.random.normal(jax.random.key(0), (4, 4))),
    "unread": lambda x, w: (jnp.sort(x), x)[1],
    "convolution": lambda x, w: lax.conv_general_dilated(
        x, w[..., None], (2,), [(-1, 5)], (2,), None, ("NWC", "WIO", "NWC")
    ),
    "same": lambda x, w: lax.conv_general_dilated(
        x, w[..., None], (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    ),
}
if hasattr(lax, "polynomial"):
    FUNCTIONS["polynomial"] = lambda x, w: lax.polynomial(x, [1.0, w[:1, None], -2.0])
    FUNCTIONS["fmuladd"] = lambda x, w: lax.fmuladd(x, x, -x)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_operation(tmp_path, name):
    model = Own(FUNCTIONS[name])
    path = export(tmp_path, model, np.zeros((2, 6, 4)), dynamic_axes=(0, 1))
    assert_agrees(path, model, normal(3, 7, 4))


TAILS = {
    jax.nn.sigmoid: special.expit,
    jax.nn.log_sigmoid: special.log_expit,
    jax.nn.softplus: lambda x: np.logaddexp(x, 0),
    lax.erfc: special.erfc,
    lax.erf: special.erf,
    lax.round: lambda x: np.sign(x) * np.floor(abs(x) + 0.5),
    **{
        getattr(jnp, name): getattr(np, name) for name in ("round", "exp", "exp2", "expm1", "log1p")
    },
    **{getattr(jnp, name): getattr(np, name) for name in ("tanh", "sinh", "arcsinh", "arctanh")},
    **{getattr(jnp, name): getattr(np, name) for name in ("sin", "cos", "tan", "arctan", "log")},
}


@pytest.mark.parametrize("function", TAILS, ids=lambda function: function.__name__)
def test_small_results_keep_their_digits(tmp_path, function):
    sizes = [1e-20, 1e-8, 1e-4, 0.49999997, 0.5, 0.9999, 2.5, 4.2, 8, 30, 70, 8388609]
    x = np.float32([sizes, np.negative(sizes)])
    with np.errstate(all="ignore"):
        expected = np.float32(TAILS[function](np.float64(x)))
    found = run(export(tmp_path, jn.Lambda(function), x), x)
    assert_allclose(found, expected, rtol=2e-5, atol=1e-36)


@dataclasses.dataclass(frozen=True)
class Leaky(jn.Cell):
    def init(self, key):
        return {"weight": jax.random.normal(key, (4, 2))}

    def init_carry(self, batch_shape=()):
        return {"level": jnp.ones((*batch_shape, 2)), "steps": jnp.zeros(batch_shape, jnp.int32)}

    def step(self, params, carry, x):
        level, steps = 0.5 * carry["level"] + x @ params["weight"], carry["steps"] + 1
        return {"level": level, "steps": steps}, level / steps[..., None].astype(jnp.float32)


def test_a_cell(tmp_path):
    model, mask = jn.RNN(Leaky(), reverse=True), np.ones((1, 2), bool)
    path = export(tmp_path, model, np.zeros((1, 2, 4)), mask=mask, dynamic_axes=(0, 1))
    assert_agrees(path, model, normal(4, 9, 4), ragged((4, 9)))
