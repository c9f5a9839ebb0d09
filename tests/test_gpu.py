"""On a real card, against the CPU: `make test-gpu`."""

import functools

import jax
import numpy as np
import pytest

import jaxnets as jn
from jaxnets_kernels import with_precision
from jaxnets_kernels.ops import cudnn
from jaxnets_kernels.pallas import cards

from .kernels.cases import BY_NAME, assert_close, every_case, normal
from .kernels.test_attention import problem
from .kernels.test_cudnn import HIDING, RULES, check_that_hidden_values_stay_hidden
from .kernels.test_recurrence import assert_all_close, in_float64, with_gradients
from .layers import test_contract as contract

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a CUDA device and -m gpu"),
]
KEY = jax.random.key(0)
SHAPES = [((5003, 80), 1), ((1001, 1000), 1), ((301, 5000), 1), ((81, 50257), 1), ((4099, 1532), 0)]
SMALL_SHAPES = [((3, 5), 1), ((5, 999), 1), ((37, 264), 0), ((2, 9, 7), 1)]


@pytest.fixture
def with_kernels():
    if reason := cards.refusal(cards.capability(jax.devices()[0].client)):
        pytest.skip(reason)


def on_cpu():
    return jax.default_device(jax.devices("cpu")[0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("shape", "axis"), SHAPES)
@pytest.mark.parametrize("masked", [False, True])
@every_case
def test_kernels_and_their_gradients(case, masked, shape, axis, dtype, with_kernels):
    where = normal(shape, 2) > -1 if masked and case.takes_mask else None

    def run(backend, x):
        y, pull = jax.vjp(functools.partial(case, axis=axis, where=where, backend=backend), x)
        return y, *pull(normal(y.shape, 1, dtype))

    x, on_card = normal(shape, 0, dtype), jax.jit(functools.partial(run, "pallas"))
    with on_cpu():
        expected = jax.jit(functools.partial(run, None))(x)
    for actual, again, value in zip(on_card(x), on_card(x), expected, strict=True):
        assert_close(actual, np.asarray(value, float), slack=10)
        np.testing.assert_array_equal(actual, again)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "max", "logsumexp"])
@pytest.mark.parametrize(("shape", "axis"), SHAPES + SMALL_SHAPES)
def test_infinities_and_nan(name, shape, axis, with_kernels):
    case, x = BY_NAME[name], normal(shape)
    lines = np.moveaxis(x, axis, -1)
    lines[..., 0, : shape[axis] * 3 // 4], lines[..., 1, -1] = -np.inf, np.nan
    lines[..., 2, :] = -np.inf
    assert_close(case(x, axis, backend="pallas"), case.expected(x, axis), slack=3)


@contract.each(contract.CASES)
def test_every_layer(case):
    def run(*arguments):  # as two programs: see "A fault in JAX 0.11" in docs/cuda.md
        modes = contract.infer, contract.train
        return [jax.jit(functools.partial(mode, case.layer))(*arguments) for mode in modes]

    arguments = jax.device_get(contract.trees(case.layer))
    arguments += contract.spoiled(case), contract.mask_for(case)
    with jax.default_matmul_precision("float32"):
        with on_cpu():
            expected = jax.device_get(run(*arguments))
        close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
        try:
            found = run(*arguments)
        except jax.errors.JaxRuntimeError as error:
            if jax.__version_info__ < (0, 12) and "broadcast->dimensions()" in str(error):
                pytest.xfail("a fault in JAX 0.11")
            raise
        jax.tree.map(close, found, expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("rules", RULES)
def test_attention_through_cudnn(rules, dtype, monkeypatch):
    ours, oracle, arrays = problem(3, 70, 130, 2, 64, rules)
    arrays = [array.astype(dtype) for array in arrays]
    with on_cpu():
        expected = in_float64(with_gradients(oracle), *arrays)
    monkeypatch.setenv("JAXNETS_BACKEND", "cudnn")
    program = jax.jit(with_gradients(ours))
    assert "__cudnn$fmha" in program.lower(*arrays).as_text()
    assert_all_close(program(*arrays), expected)


@pytest.mark.parametrize("rules", HIDING)
@pytest.mark.parametrize("backend", ["xla", ""])
def test_attention_hides_what_is_not_finite(rules, backend, monkeypatch):
    monkeypatch.setenv("JAXNETS_BACKEND", backend)
    check_that_hidden_values_stay_hidden(rules, 3, 200, 260, 2, 64)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("backend", ["xla", ""])
def test_a_transformer_under_the_precision_bfloat16(causal, padded, backend, monkeypatch):
    model = jn.TransformerEncoder(jn.TransformerBlock(256, 4, 512, causal=causal, kv_heads=2), 2)
    x, mask = normal((3, 256, 256)), np.arange(256) < np.array([[256], [100], [0]])
    x[~mask] = np.nan if padded else 1

    def loss(params):
        y = model.apply(params, x, mask=mask if padded else None)
        return (jax.numpy.where(mask[..., None], y, 0) * normal(y.shape, 1)).sum()

    with on_cpu():
        expected = jax.device_get(jax.jit(jax.grad(loss))(model.init(KEY)))
    monkeypatch.setenv("JAXNETS_BACKEND", backend)
    gradient = jax.jit(jax.grad(lambda params: with_precision("bfloat16", lambda: loss(params))))
    largest = max(np.abs(array).max() for array in jax.tree.leaves(expected))
    close = functools.partial(np.testing.assert_allclose, atol=0.02 * largest)
    jax.tree.map(close, gradient(model.init(KEY)), expected)
    is_default = not backend and cudnn.BACKEND.is_default(jax.devices()[0].client)
    assert ("__cudnn$fmha" in gradient.lower(model.init(KEY)).as_text()) == is_default


@pytest.mark.parametrize(("kind", "backend"), [(jn.LSTM, ""), (jn.GRU, ""), (jn.LSTM, "cudnn")])
def test_recurrent_layers(kind, backend, monkeypatch):
    layer, x = kind(64, 96, layers=2, bidirectional=True), normal((33, 50, 64))
    mask = np.arange(50) < np.arange(0, 66, 2)[:, None]

    def run():
        with jax.default_matmul_precision("float32"):
            y, pull = jax.vjp(functools.partial(layer.apply, mask=mask), layer.init(KEY), x)
            return y, pull(y)

    with on_cpu():
        expected = jax.device_get(jax.jit(run)())
    monkeypatch.setenv("JAXNETS_BACKEND", backend)
    program = jax.jit(lambda: run())  # a new function, so that it is traced again
    assert ("cudnn_rnn" in program.lower().as_text()) == bool(backend)
    jax.tree.map(functools.partial(assert_close, slack=10), program(), expected)


@pytest.mark.parametrize("rows", [0, 1, 1001, 300_007])
def test_the_predictor(rows):
    model, x = jn.MLP([18, 58, 58, 256], "softsign"), normal((rows, 18))
    params = model.init(KEY)
    expected = jn.Predictor(model, params, devices=jax.devices("cpu")[:1])(x)
    predict, on_card = jn.Predictor(model, params), jax.device_put(x)
    assert_close(predict(x), expected, slack=3)
    assert_close(y := predict(on_card), expected, slack=3)
    assert y.devices() == on_card.devices()


@pytest.mark.parametrize("model", ["transformer", "lstm"])
def test_the_text_networks(model, monkeypatch):
    data = jn.datasets.ag_news()
    fit = functools.partial(
        jn.text.Classifier.fit, *data.train, model, max_steps=20, progress=False
    )
    with jax.default_matmul_precision("float32"):
        with on_cpu(), monkeypatch.context() as patch:
            patch.setenv("JAXNETS_BACKEND", "xla")  # without padding, dropout would draw otherwise
            expected = fit().probabilities(data.test.texts[:64])
        np.testing.assert_allclose(fit().probabilities(data.test.texts[:64]), expected, atol=0.01)


def test_training_and_prediction():
    data = jn.datasets.ag_news()
    fit = functools.partial(jn.text.Classifier.fit, *data.train, progress=False)
    with on_cpu():
        expected = fit().probabilities(data.test.texts)
    np.testing.assert_allclose(fit().probabilities(data.test.texts), expected, atol=0.01)
