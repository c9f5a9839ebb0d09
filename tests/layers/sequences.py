"""What the tests of attention and of transformers share."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def random_params(layer):
    """Unlike new parameters, these have biases and scales whose mix-up would show."""
    random = np.random.default_rng(1)
    shapes = jax.eval_shape(layer.init, jax.random.key(0))
    return jax.tree.map(lambda a: 0.5 * random.standard_normal(a.shape, np.float32), shapes)


def lengths_mask(lengths, time):
    return np.arange(time) < np.array(lengths)[:, None]


def value_and_gradients(function, cotangent, *arguments):
    @jax.jit
    def run(*arguments):
        y, pull_back = jax.vjp(function, *arguments)
        return y, pull_back(jnp.asarray(cotangent, y.dtype))

    return jax.tree.map(np.asarray, run(*arguments))


def assert_close(actual, expected, tolerance=1e-4):
    def compare(a, b):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)

    jax.tree.map(compare, actual, expected)


def flax_attention(params, x, context, mask):
    module = nnx.eval_shape(
        lambda: nnx.MultiHeadAttention(
            2, 8, in_kv_features=context.shape[-1], decode=False, rngs=nnx.Rngs(0)
        )
    )
    names = {"0_query": "query", "1_key": "key", "2_value": "value", "4_output": "out"}
    for ours, theirs in names.items():
        linear = getattr(module, theirs)
        linear.kernel = nnx.Param(params[ours]["weight"].reshape(linear.kernel.shape))
        linear.bias = nnx.Param(params[ours]["bias"].reshape(linear.bias.shape))
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return module(x, context, mask=mask)
