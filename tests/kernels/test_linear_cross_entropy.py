"""The fused head and loss, against optax's loss of the logits in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxnets_kernels import linear_cross_entropy
from jaxnets_kernels.ops import chunked_loss

from .cases import assert_close, every_backend, in_every_instruction_set, needs_native, normal
from .test_recurrence import assert_all_close, in_float64
from .test_sharding import every_mode, run, shard


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "_chunk_rows", lambda rows, *_: min(rows // 3 + 2, rows))


def problem(backend, rows=6, features=5, classes=600, transposed=False, smoothing=0.1):
    """Ours and the oracle, each of x, the weight and the bias; and those arrays."""
    random = np.random.default_rng(0)
    labels, mask = random.integers(0, classes, rows), random.random(rows) < 0.8
    labels[-1], mask[-1] = classes - 1, True

    def ours(x, weight, bias):
        options = {"label_smoothing": smoothing, "mask": mask, "backend": backend}
        weight = weight.T if transposed else weight
        return linear_cross_entropy(x, weight, labels, bias=bias, transposed=transposed, **options)

    def oracle(x, weight, bias):
        targets = (1 - smoothing) * np.eye(classes)[labels] + smoothing / classes
        return jnp.where(mask, optax.softmax_cross_entropy(x @ weight + bias[None], targets), 0)

    weight = normal((features, classes), 1) / np.float32(features**0.5)
    return ours, oracle, (normal((rows, features)), weight, normal(classes, 2))


def pulled_back(f):
    """The losses, and gradients for a cotangent that is uniform, mostly so, and uneven."""

    def results(*arrays):
        loss, pull = jax.vjp(f, *arrays)
        steps = jnp.arange(len(loss), dtype=loss.dtype)
        return loss, [pull(g) for g in (0 * steps - 0.5, jnp.minimum(steps % 4, 1), jnp.cos(steps))]

    return results


@every_backend
@pytest.mark.parametrize(
    "shape", [(1, 2, 1, False, 0), (13, 7, 577, True, 0.1), (530, 270, 200, False, 0)], ids=str
)
def test_values_and_gradients(backend, shape):
    ours, oracle, arrays = problem(backend, *shape)
    expected, program = in_float64(pulled_back(oracle), *arrays), jax.jit(pulled_back(ours))
    for _ in in_every_instruction_set(backend):
        assert_all_close(program(*arrays), expected)


def squares(f):
    return lambda *a: sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(f(*a)))


def mean(f):
    return lambda *a: f(*a).mean()


def twice(array):
    return jnp.stack([array, -array / 2])


ALL = (0, 1, 2)
TRANSFORMATIONS = {
    "jvp": lambda f: lambda *a: jax.jvp(f, a, a),
    "a frozen weight": lambda f: jax.grad(mean(f)),
    "grad of grad": lambda f: jax.grad(squares(jax.grad(mean(f), ALL)), ALL),
    "grad of vmap": lambda f: jax.grad(
        mean(lambda x, *a: jax.vmap(f, (0, None, None))(twice(x), *a)), ALL
    ),
    "vmap of grad": lambda f: (
        lambda x, *a: jax.vmap(jax.grad(mean(f), ALL), (0, None, None))(twice(x), *a)
    ),
    "grad of an ensemble": lambda f: jax.grad(
        mean(lambda x, weight, bias: jax.vmap(f, (None, 0, None))(x, twice(weight), bias)), ALL
    ),
    "jacobian": lambda f: jax.jacrev(f, 1),
}


@pytest.mark.parametrize(
    "backend",
    [pytest.param("xla", marks=pytest.mark.slow), pytest.param("native", marks=needs_native)],
)
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name, backend):
    (ours, oracle, arrays), transform = problem(backend), TRANSFORMATIONS[name]
    assert_all_close(jax.jit(transform(ours))(*arrays), in_float64(transform(oracle), *arrays))


@every_backend
@every_mode
def test_sharded_rows(backend, mode):
    (_, _, (x, weight, _)), labels = problem(backend, rows=8), np.arange(8) * 70
    f = jax.value_and_grad(
        lambda x, weight, labels: linear_cross_entropy(x, weight, labels, backend=backend).mean(),
        (0, 1),
    )
    sharded = shard(x, mode, "a"), shard(weight, mode), shard(labels, mode, "a")
    with jax.set_mesh(sharded[0].sharding.mesh):
        found, _ = run(f, *sharded)
    assert_all_close(found, jax.device_get(f(x, weight, labels)))


@every_backend
def test_masked_rows_wrong_labels_and_banned_classes(backend):
    x, weight, bias = normal((4, 3)), normal((3, 600), 1), np.zeros(600, np.float32)
    x[0], bias[:550] = np.nan, -np.inf
    f = functools.partial(linear_cross_entropy, bias=bias, mask=np.arange(4) > 0, backend=backend)
    labels = np.array([-100, 550, 599, 560])
    loss, gradients = jax.value_and_grad(lambda *a: f(*a, labels).sum(), (0, 1))(x, weight)
    logits = x[1:] @ weight[:, 550:]
    assert_close(
        loss, optax.softmax_cross_entropy_with_integer_labels(logits, labels[1:] - 550).sum()
    )
    assert all(np.isfinite(g).all() for g in gradients)
    assert not gradients[0][0].any()
    labels[1] = 600
    assert np.isnan(jax.jit(f)(x, weight, labels)).tolist() == [False, True, False, False]
    with pytest.raises(ValueError, match="expected 0 to 599 for 600 classes, got 600"):
        f(x, weight, labels)


@every_backend
@pytest.mark.parametrize(
    ("value", "share"), [(1e9, 0), (1e30, 0), (np.inf, 0), (np.nan, 0), (1e9, 1e-9)]
)
def test_a_row_counts_for_no_more_than_its_weight(backend, value, share):
    x, weight, bias = normal((8, 5)), normal((5, 600), 1), normal(600, 2)
    labels, shares = np.arange(8) // 2, np.float32([share, *[1] * 7])
    x[0] = value
    rows = slice(0 if share else 1, None)

    def ours(weight, bias):
        return linear_cross_entropy(x, weight, labels, bias=bias, backend=backend) @ shares

    def oracle(weight, bias):
        logits = x[rows].astype(float) @ weight + bias[None]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows])
        return losses @ shares[rows].astype(float)

    expected = in_float64(jax.grad(oracle, (0, 1)), weight, bias)
    assert_all_close(jax.jit(jax.grad(ours, (0, 1)))(weight, bias), expected)


@every_backend
def test_a_large_offset_in_the_logits_changes_no_derivative(backend):
    x, weight = np.round(normal((8, 5))), np.round(normal((5, 600), 1))  # so that logits are exact

    @jax.jit
    def derivatives(bias):
        f = functools.partial(linear_cross_entropy, x, labels=np.arange(8), backend=backend)
        of_weight = functools.partial(f, bias=bias)
        return jax.grad(mean(of_weight))(weight), jax.jvp(of_weight, (weight,), (weight,))[1]

    expected = jax.device_get(derivatives(np.zeros(600, np.float32)))
    assert_all_close(derivatives(np.full(600, 1e7, np.float32)), expected)


@every_backend
def test_bfloat16_input_gives_a_float32_loss(backend):
    ours, oracle, (x, *others) = problem(backend, features=32)
    narrow = x.astype(jnp.bfloat16)
    loss, gradients = jax.jit(jax.value_and_grad(mean(ours), ALL))(narrow, *others)
    assert [a.dtype for a in (loss, *gradients)] == ["float32", "bfloat16", "float32", "float32"]
    expected = in_float64(jax.grad(mean(oracle), ALL), narrow, *others)
    jax.tree.map(functools.partial(assert_close, dtype="bfloat16", slack=3), gradients, expected)


@pytest.mark.parametrize("backend", [None, "xla"])
def test_the_logits_are_never_held(backend, monkeypatch):
    monkeypatch.undo()
    shapes = ((4096, 256), "float32"), ((256, 50_000), "float32"), ((4096,), "int32")
    f = jax.value_and_grad(mean(functools.partial(linear_cross_entropy, backend=backend)), (0, 1))
    program = jax.jit(f).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 120e6


def test_few_classes_no_rows_and_wrong_shapes():
    ours, oracle, arrays = problem(None, classes=7, transposed=True)
    assert_all_close(jax.jit(pulled_back(ours))(*arrays), in_float64(pulled_back(oracle), *arrays))
    x, weight, labels = normal((0, 3)), normal((3, 600)), np.zeros(0, int)
    assert not jax.grad(lambda w: linear_cross_entropy(x, w, labels).sum())(weight).any()
    with pytest.raises(ValueError, match=r"weight: expected shape \(classes, 3\), got \(3, 600\)"):
        linear_cross_entropy(x, weight, labels, transposed=True)
    with pytest.raises(ValueError, match=r"bias: expected shape \(600,\)"):
        linear_cross_entropy(x, weight, labels, bias=np.zeros(3))


@every_backend
@pytest.mark.parametrize("weights", [(0, 0, 0, 0), (1, 1, 1, 1), (1, 2, 3, 4)])
def test_the_gradient_has_a_derivative_in_the_weights_of_the_losses(weights, backend):
    random, labels = np.random.default_rng(0), np.arange(4)
    x, weight = random.standard_normal((4, 8), "f"), random.standard_normal((8, 600), "f")

    def influence(losses):
        gradient = jax.grad(lambda weight, own: losses(weight) @ own)
        return jax.jit(jax.grad(lambda own: (gradient(weight, own) * weight).sum()))(own)

    own = np.float32(weights)
    found = influence(lambda w: linear_cross_entropy(x, w, labels, backend=backend))
    expected = influence(lambda w: -jax.nn.log_softmax(x @ w)[labels, labels])
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_small_slopes_do_not_underflow_in_float16():
    random, labels = np.random.default_rng(0), np.arange(8)
    x, own = random.standard_normal((8, 4)).astype(np.float16), random.random(8, "f") / 8192
    weight = np.zeros((4, 30000), "f")
    found = jax.grad(lambda w: linear_cross_entropy(x, w, labels, backend="xla") @ own)
    np.testing.assert_allclose(found(weight)[:, -1], own @ x.astype("f") / 30000, 1e-4)
