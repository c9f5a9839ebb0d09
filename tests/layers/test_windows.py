"""Convolution and pooling: lengths, masks and settings."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import jaxnets as jn
from tests.layers.support import (
    KEY,
    assert_same_function,
    assert_trees_close,
    normal,
    random_params,
)

PADDINGS = ["same", "valid", "causal", (1, 0), (2, 4)]
TIME = 11


def sliding(kind, size, stride, padding):
    sizes = (2, 2, size) if "Conv" in kind.__name__ else (size,)
    return kind(*sizes, stride=stride, padding=padding)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [jn.Conv1D, jn.ConvTranspose1D])
def test_the_output_mask_keeps_as_many_outputs_as_the_short_sequence_has(kind):
    settings = itertools.product([1, 2, 5], [1, 2, 3], PADDINGS)
    layers = [sliding(kind, *setting) for setting in settings]
    lengths, mask = range(7, 10), np.arange(TIME) < np.arange(TIME + 1)[:, None]
    masks = jax.device_get(jax.jit(lambda m: [layer.output_mask(m) for layer in layers])(mask))
    for layer, kept in zip(layers, masks, strict=True):
        params = random_params(layer)
        assert not kept[0].any()
        for length in (*lengths, TIME):
            steps = jax.eval_shape(layer.apply, params, normal(length, 2)).shape[0]
            assert_array_equal(kept[length], np.arange(kept.shape[1]) < steps, repr(layer))
        assert kept[TIME].all()


@pytest.mark.parametrize(
    "padding", ["same", *(pytest.param(p, marks=pytest.mark.slow) for p in PADDINGS[1:])], ids=str
)
@pytest.mark.parametrize("kind", [jn.Conv1D, jn.ConvTranspose1D, jn.MaxPool1D, jn.AvgPool1D])
def test_padding_moves_no_window_at_any_remainder_of_the_stride(kind, padding):
    layer, x, lengths = sliding(kind, 4, 3, padding), normal(TIME, 2), [6, 7, 8]
    mask = np.arange(TIME) < np.array(lengths)[:, None]

    @jax.jit
    def run(params, x):
        padded = layer.apply(params, jnp.where(mask[..., None], x[None], np.nan), mask=mask)
        return padded, layer.output_mask(mask), [layer.apply(params, x[:n]) for n in lengths]

    for padded, kept, short in zip(*jax.device_get(run(random_params(layer), x)), strict=True):
        assert_trees_close(padded[kept], short)


@pytest.mark.parametrize(("padding", "stride"), [((3, 1), 1), ((4, 0), 1), ((4, 1), 2)], ids=str)
@pytest.mark.parametrize("kind", [jn.Conv1D, jn.ConvTranspose1D])
def test_padding_or_cropping_of_a_whole_window_and_more(kind, padding, stride):
    """The oracle has no convolution in it, since XLA's is wrong for some of these."""

    def by_taps(params, x):
        if kind is jn.ConvTranspose1D:
            edges = (2 - padding[0], 2 - padding[1], stride - 1)
            x, step = jax.lax.pad(x, 0.0, [(0, 0, 0), edges, (0, 0, 0)]), 1
        else:
            x, step = jnp.pad(x, [(0, 0), padding, (0, 0)]), stride
        outputs = x.shape[1] - 2
        return sum(x[:, i : i + outputs : step] @ params["weight"][i] for i in range(3))

    layer = kind(4, 6, 3, stride=stride, padding=padding, bias=False)
    assert_same_function(layer.apply, by_taps, random_params(layer), normal(2, 12, 4))


def test_a_valid_window_is_kept_only_if_it_is_whole():
    mask = np.array([0, 1, 1, 1, 0, 1, 1, 0], bool)
    kept = jn.Conv1D(1, 1, 2, padding="valid").output_mask(mask)
    assert_array_equal(kept, [0, 1, 1, 0, 0, 1, 0])


def test_an_image_may_be_masked_along_both_axes():
    model = jn.Sequential(jn.Conv2D(2, 3, 3, stride=2), jn.MaxPool2D((1, 2)), jn.GlobalAvgPool2D())
    x, mask = normal(8, 10, 2), np.outer(np.arange(8) < 5, np.arange(10) < 7)
    both = jax.jit(lambda p, x: (model.apply(p, x, mask=mask), model.apply(p, x[:5, :7])))
    assert_trees_close(*both(random_params(model), x))


@pytest.mark.parametrize(
    ("padding", "crop"), [((1, 2), slice(1, -2)), (5, slice(5, -5)), ("causal", slice(12))], ids=str
)
def test_a_transposed_convolution_adds_a_flipped_kernel_for_each_input(padding, crop):
    layer = jn.ConvTranspose1D(4, 6, 3, stride=2, dilation=2, groups=2, padding=padding)
    params, x, full = random_params(layer), normal(6, 4), np.zeros((15, 2, 3))
    taps = params["weight"][::-1].reshape(3, 2, 2, 3)
    for t, step in enumerate(x):
        full[2 * t : 2 * t + 5 : 2] += np.einsum("gi,kigo->kgo", step.reshape(2, 2), taps)
    assert_trees_close(jax.jit(layer.apply)(params, x), full.reshape(15, 6)[crop] + params["bias"])


@pytest.mark.parametrize(
    ("layer", "expected", "gradient"),
    [
        (jn.MaxPool1D(3), [-2, 0], [0, 0, 1, 0, 0, 0]),
        (jn.AvgPool1D(3), [-3, 0], [0.5, 0, 0.5, 0, 0, 0]),
        (jn.GlobalMaxPool1D(), [-2, 0], [0, 0, 1, 0, 0, 0]),
        (jn.GlobalAvgPool1D(), [-3, 0], [0.5, 0, 0.5, 0, 0, 0]),
    ],
    ids=repr,
)
def test_pooling_leaves_out_what_is_masked_and_gives_zeros_for_nothing(layer, expected, gradient):
    x = np.float32([[-4, 9, -2], [np.nan, np.inf, 1]])[..., None]
    mask = np.array([[1, 0, 1], [0, 0, 0]], bool)

    def total(x):
        y = layer.apply({}, x, mask=mask)
        return y.sum(), y

    dx, y = jax.jit(jax.grad(total, has_aux=True))(x)
    assert (np.ravel(y).tolist(), np.ravel(dx).tolist()) == (expected, gradient)


@pytest.mark.parametrize(
    "layer", [jn.MaxPool2D(2), jn.MaxPool2D(20), jn.GlobalMaxPool2D()], ids=repr
)
def test_a_maximum_keeps_a_nan(layer):
    x = normal(16, 20, 20, 32)
    x[3, 4, 5, 6] = x[9, 5, 4, 1] = x[1, 0, 0, 0] = np.nan
    assert np.isnan(jax.jit(layer.apply)({}, x)).sum() == 3


def test_global_pooling_and_flatten_match_numpy():
    x = normal(2, 3, 5, 4)
    expected = {
        jn.GlobalMaxPool1D(): x.max(2),
        jn.GlobalMaxPool2D(): x.max((1, 2)),
        jn.GlobalAvgPool1D(): x.mean(2),
        jn.GlobalAvgPool2D(): x.mean((1, 2)),
        jn.Flatten(1): x,
        jn.Flatten(3): x.reshape(2, 60),
    }
    actual = jax.jit(lambda x: [layer.apply({}, x) for layer in expected])(x)
    assert_trees_close(actual, list(expected.values()))
    assert_array_equal(jn.GlobalMaxPool1D().apply({}, x[:, :, :0]), np.zeros((2, 3, 4)))


def test_global_pooling_ends_a_mask_and_flatten_joins_it():
    mask = np.array([[1, 0], [0, 0]], bool)
    assert jn.GlobalAvgPool1D().output_mask(mask) is None
    assert_array_equal(jn.Flatten(1).output_mask(mask), mask)
    assert_array_equal(jn.Flatten(2).output_mask(mask), [True, False])


@pytest.mark.parametrize("layer", [jn.AvgPool1D(2), jn.GlobalAvgPool1D()], ids=repr)
def test_float16_sums_do_not_overflow(layer):
    y = jax.jit(layer.apply)({}, np.full((2, 1), 60000, np.float16))
    assert (y.dtype, y.item()) == (np.float16, 60000)


def test_lists_become_tuples():
    layer = jn.Conv2D(1, 1, [3, 2], padding=[[1, 0], 2])
    assert {layer: 1}[jn.Conv2D(1, 1, (3, 2), padding=((1, 0), 2))] == 1


def applied(layer, *shape):
    return jax.eval_shape(layer.apply, random_params(layer), normal(*shape))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jn.Conv1D(4, 6, 3, groups=4), "Conv1D: expected groups to divide.*4 and 6, got 4"),
        (lambda: jn.Conv1D(4, 6, (3, 3)), r"kernel_size.*\('time',\), got \(3, 3\)"),
        (lambda: jn.Conv2D(4, 6, 3, stride=0), "Conv2D: expected stride.*got 0"),
        (lambda: jn.Conv2D(4, 6, 3, dilation=1.5), "dilation.*got 1.5"),
        (lambda: jn.Conv2D(4, 6, 3, padding="causal"), r"\['same', 'valid'\].*got 'causal'"),
        (lambda: jn.Conv2D(4, 6, 3, padding=(1, 2, 3)), r"padding.*got \(1, 2, 3\)"),
        (lambda: jn.MaxPool1D(2, padding=-1), "MaxPool1D: expected padding.*got -1"),
        (lambda: jn.Flatten(0), "Flatten: expected axes to be a positive integer"),
        (lambda: applied(jn.Conv2D(4, 6, 3), 5, 4), r"\(\.\.\., height, width, 4\), got \(5, 4\)"),
        (lambda: applied(jn.MaxPool2D(2), 3, 1, 5), r"width is at least 2, got shape \(3, 1, 5\)"),
        (lambda: applied(jn.ConvTranspose1D(1, 1, 2, stride=2, padding=2), 2, 1), "at least 3"),
        (lambda: applied(jn.GlobalAvgPool1D(), 4), r"\(\.\.\., time, features\), got \(4,\)"),
        (lambda: applied(jn.Flatten(3), 2, 4), r"at least 3 axes, got shape \(2, 4\)"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_a_convolutional_network_learns_to_tell_rows_from_columns():
    x, labels = 0.3 * normal(64, 6, 6, 1), np.arange(64) % 2
    for i, image in enumerate(x):
        (image[:, i // 2 % 6] if labels[i] else image[i // 2 % 6])[...] += 1
    model = jn.Sequential(
        jn.Conv2D(1, 8, 3, bias=False),
        jn.BatchNorm(8),
        jn.Activation("relu"),
        jn.MaxPool2D(2),
        jn.Flatten(3),
        jn.Dense(72, 2),
    )
    fit = functools.partial(jn.fit, loss=jn.kernels.cross_entropy, key=KEY, progress=False)
    result = fit(model, (x, labels), optimizer=optax.adam(0.02), epochs=30)
    logits = jax.jit(model.apply)(result.params, x, state=result.state)
    assert_array_equal(np.argmax(logits, -1), labels)
