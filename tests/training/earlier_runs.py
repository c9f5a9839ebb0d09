"""The runs of fixtures/unfinished_fits/, so their settings must stay as they are.

Each has 4 steps in an epoch, and commit 66fb9e9 was interrupted in it after step 6 (step 2, in
`max_steps`). No array is drawn from a key, so that they are the same with any version of JAX.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnets as jn

KEY = jax.random.key(0)
X = np.float32(np.arange(48).reshape(16, 3) * 7 % 11 / 4 - 1)
Y = X @ np.float32([[1], [-2], [3]])
WEIGHTS = np.float32(np.arange(16) % 5) ** 2
MASK = np.arange(3) <= np.arange(16)[:, None] % 3
NORMED = jn.Sequential(jn.Dense(3, 2), jn.BatchNorm(2), jn.Dense(2, 1))


def params_of(model):
    def fixed(like):
        numbers = np.arange(like.size).reshape(like.shape) * 5 % 7 + 1
        return (numbers if like.dtype == np.int8 else numbers / 8).astype(like.dtype)

    return jax.tree.map(fixed, jax.eval_shape(model.init, KEY))


def _arguments(name):
    dense, bag = jn.Dense(3, 1), jn.EmbeddingBag(16, 1)
    adapted = jn.lora(NORMED, params_of(NORMED), rank=1, key=KEY).model
    positions = X[..., None], np.where(MASK, 3 * X, 0)[..., None] + 20 * MASK[..., None], MASK
    return {
        "plain": (dense, (X, Y), {"validation": (X, Y)}),
        "weights": (dense, (X, Y), {"weights": WEIGHTS}),
        "stream": (
            dense,
            lambda _: [(X[i::4], Y[i::4]) for i in range(4)],
            {"weights": lambda y: jnp.where(y[:, 0] > 0, 5.0, 1.0)},
        ),
        "mask": (
            jn.Dense(1, 1),
            positions,
            {"validation": positions, "optimizer": optax.sgd(1e-3)},
        ),
        "max_steps": (dense, (X, Y), {"max_steps": 12}),
        "adapters": (adapted, (X, Y), {"ema": 0.5, "optimizer": optax.adam(0.05)}),
        "random_base": (adapted, (X, Y), {"params": None, "trainable": "*lora*"}),
        "statistics": (NORMED, (X, Y), {"trainable": "2"}),
        "int8": (jn.quantize(dense, params_of(dense)).model, (X, Y), {}),
        "schedule_free": (dense, (X, Y), {"optimizer": optax.contrib.schedule_free_sgd(0.05)}),
        "sparse": (
            bag,
            (np.arange(16)[:, None], Y),
            {"sparse": True, "optimizer": optax.MultiSteps(optax.sgd(0.5), 4)},
        ),
    }[name]


def fit(name, folder, **options):
    model, data, own = _arguments(name)
    usual = {"loss": optax.squared_error, "optimizer": optax.sgd(0.02), "params": params_of(model)}
    usual |= {"key": KEY, "batch_size": 4, "progress": False, "folder": folder, "resume": True}
    usual |= {} if "max_steps" in own else {"epochs": 3}
    return jn.fit(model, data, **usual | own | options)
