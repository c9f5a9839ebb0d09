"""Values and gradients against Flax NNX, with the same weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnets as jn
from tests.layers.cases import IDS
from tests.layers.support import KEY, assert_same_function, normal, random_params

NAMES = {"weight": "kernel", "table": "embedding", "variance": "var"}
VECTORS, SEQUENCES, IMAGES = normal(5, 3, 4), normal(2, 12, 4), normal(2, 6, 8, 4)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def flax(kind, *args, **settings):
    """`(arrays, x, ...) -> (y, module)`: the module, holding our arrays, applied to `x`."""

    def call(arrays, x, **options):
        module = nnx.eval_shape(lambda: kind(*args, **settings, rngs=nnx.Rngs(0)))
        for name, array in arrays.items():
            variable = getattr(module, NAMES.get(name, name))
            assert variable.shape == array.shape
            setattr(module, NAMES.get(name, name), type(variable)(jnp.asarray(array)))
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return module(x, **options), module

    return call


def conv(layer, x, padding, flax_padding=None, **settings):
    """A layer from 4 features to 6 with 3 taps, and its twin."""
    names = {"stride": "strides", "dilation": "kernel_dilation", "bias": "use_bias"}
    names |= {"groups": "feature_group_count"}
    size = settings.pop("kernel_size", (3,) * (x.ndim - 2))
    theirs = {names[name]: value for name, value in settings.items()}
    kind = nnx.ConvTranspose if "Transpose" in layer.__name__ else nnx.Conv
    twin = flax(kind, 4, 6, size, padding=flax_padding or padding.upper(), **theirs)
    return layer(4, 6, size, padding=padding, **settings), twin, x


def named(value):
    return repr(value) if isinstance(value, jn.Layer) else ""


@pytest.mark.parametrize(
    ("layer", "twin", "x"),
    [
        (jn.Dense(4, 3), flax(nnx.Linear, 4, 3), VECTORS),
        slow(jn.Dense(4, 3, bias=False), flax(nnx.Linear, 4, 3, use_bias=False), VECTORS),
        (jn.LayerNorm(4, eps=0.1), flax(nnx.LayerNorm, 4, epsilon=0.1), VECTORS),
        (jn.RMSNorm(4, eps=0.1), flax(nnx.RMSNorm, 4, epsilon=0.1), VECTORS),
        conv(jn.Conv1D, SEQUENCES, "same", kernel_size=(4,), stride=2),
        conv(jn.Conv1D, SEQUENCES, "causal", dilation=2, groups=2),
        slow(*conv(jn.Conv1D, SEQUENCES, "causal", stride=5)),
        slow(*conv(jn.Conv1D, SEQUENCES, "same", kernel_size=(2,), stride=3)),
        slow(*conv(jn.Conv1D, SEQUENCES, "same", kernel_size=(4,), dilation=3)),
        slow(*conv(jn.Conv1D, SEQUENCES, (2, 1), [(2, 1)], bias=False)),
        conv(jn.Conv2D, IMAGES, "same", stride=(2, 1), dilation=(1, 2), groups=2),
        slow(*conv(jn.Conv2D, IMAGES, "valid", kernel_size=(2, 3), stride=2)),
        slow(*conv(jn.Conv2D, IMAGES, (1, (0, 2)), [(1, 1), (0, 2)])),
        conv(jn.ConvTranspose1D, SEQUENCES, "same", stride=2),
        slow(*conv(jn.ConvTranspose1D, SEQUENCES, "same", stride=5)),
        slow(*conv(jn.ConvTranspose1D, SEQUENCES, "same", kernel_size=(4,), dilation=2)),
        slow(*conv(jn.ConvTranspose1D, SEQUENCES, "valid", stride=4)),
        conv(jn.ConvTranspose2D, IMAGES, "valid", stride=(2, 1), dilation=(1, 2)),
        slow(*conv(jn.ConvTranspose2D, IMAGES, "same", kernel_size=(4, 2), stride=(2, 2))),
    ],
    ids=named,
)
def test_layers_with_weights(layer, twin, x):
    assert_same_function(layer.apply, lambda *args: twin(*args)[0], random_params(layer), x)


def test_embedding():
    layer, twin = jn.Embedding(7, 4), flax(nnx.Embed, 7, 4)
    assert_same_function(
        lambda params: layer.apply(params, IDS),
        lambda params: twin(params, IDS)[0],
        random_params(layer),
    )


def test_mlp():
    def twin(params, x):
        hidden = nnx.soft_sign(flax(nnx.Linear, 4, 5)(params["0"], x)[0])
        return flax(nnx.Linear, 5, 2)(params["2"], hidden)[0]

    layer = jn.MLP([4, 5, 2], "softsign")
    assert_same_function(layer.apply, twin, random_params(layer), VECTORS)


@pytest.mark.parametrize("mask", [slow(None), normal(5, 3) > 0], ids=["whole", "masked"])
def test_batch_norm_in_training_and_then_at_inference(mask):
    layer = jn.BatchNorm(4, momentum=0.8, eps=0.1)
    twin = flax(nnx.BatchNorm, 4, momentum=0.8, epsilon=0.1)
    state = {"mean": normal(4), "variance": normal(4) ** 2}
    kept = np.ones((5, 3, 1), bool) if mask is None else mask[..., None]

    def ours(params, x):
        y, new = layer.apply_train(params, x, key=KEY, mask=mask, state=state)
        new = jax.lax.stop_gradient(new)
        return jnp.where(kept, y, 0), new, layer.apply(params, x, state=new)

    def theirs(params, x):
        y, module = twin(params | state, x, mask=kept)
        new = jax.lax.stop_gradient({"mean": module.mean[...], "variance": module.var[...]})
        return jnp.where(kept, y, 0), new, twin(params | new, x, use_running_average=True)[0]

    assert_same_function(ours, theirs, random_params(layer), VECTORS)


TIES = np.round(IMAGES)
average = functools.partial(nnx.avg_pool, count_include_pad=False)


@pytest.mark.parametrize(
    ("layer", "twin", "x"),
    [
        (jn.MaxPool1D(3, stride=2), lambda x: nnx.max_pool(x, (3,), (2,)), SEQUENCES),
        (jn.MaxPool2D(2), lambda x: nnx.max_pool(x, (2, 2), (2, 2)), TIES),
        slow(
            jn.MaxPool2D((3, 2), stride=(2, 1), padding="same"),
            lambda x: nnx.max_pool(x, (3, 2), (2, 1), "SAME"),
            IMAGES,
        ),
        (
            jn.MaxPool1D(20, stride=3, padding=(1, 2)),
            lambda x: nnx.max_pool(x, (20,), (3,), [(1, 2)]),
            normal(2, 30, 4),
        ),
        slow(jn.AvgPool1D(3, padding=1), lambda x: average(x, (3,), (3,), [(1, 1)]), SEQUENCES),
        (
            jn.AvgPool2D((3, 17), stride=2, padding="same"),
            lambda x: average(x, (3, 17), (2, 2), "SAME"),
            normal(2, 4, 20, 3),
        ),
    ],
    ids=named,
)
def test_pooling(layer, twin, x):
    assert_same_function(functools.partial(layer.apply, {}), twin, x)


def test_activations():
    same = "relu leaky_relu silu elu selu softplus sigmoid hard_sigmoid tanh softmax log_softmax"
    twins = {name: getattr(nnx, name) for name in same.split()}
    twins |= {"gelu": functools.partial(nnx.gelu, approximate=False), "gelu_tanh": nnx.gelu}
    twins |= {"softsign": nnx.soft_sign}
    assert_same_function(
        lambda inputs: {name: jn.Activation(name).apply({}, x) for name, x in inputs.items()},
        lambda inputs: {name: twins[name](x) for name, x in inputs.items()},
        dict.fromkeys(twins, 3 * VECTORS),
    )
