import functools
import gc
import weakref

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets._errors import InputError
from jaxnets.training._data import Arrays, Shuffled
from tests.support import Linear, Noisy, peer

pytestmark = pytest.mark.usefixtures("_one_device")
X = np.random.default_rng(0).standard_normal((10, 3), np.float32)
Y = X @ np.float32([[1], [-2], [3]])


def fit(data=(X, Y), model=None, **options):
    usual = {"optimizer": optax.sgd(0.1), "key": jax.random.key(0), "progress": False}
    return jn.fit(model or Linear(3, 1), data, loss=lambda a, b: (a - b) ** 2, **usual | options)


def test_matches_gradient_descent_in_numpy_and_leaves_the_given_params():
    params = {"weight": jax.numpy.ones((3, 1))}
    result = fit(params=params, epochs=4)
    weight, losses = np.ones((3, 1)), []
    for _ in range(4):
        losses.append(np.mean((X @ weight - Y) ** 2))
        weight -= 0.1 * 2 * X.T @ (X @ weight - Y) / len(X)
    assert_allclose(result.params["weight"], weight, rtol=1e-5)
    assert_allclose([record["loss"] for record in result.history], losses, rtol=1e-5)
    assert_array_equal(params["weight"], 1)


@pytest.mark.parametrize("has_folder", [False, True])
def test_the_data_is_freed_without_the_garbage_collector(has_folder, tmp_path):
    x = X.copy()
    watched = weakref.ref(x)
    gc.disable()
    try:
        result = fit((x, Y), validation=(x, Y), folder=tmp_path if has_folder else None)
        del x
        assert watched() is None
    finally:
        gc.enable()
    assert result.step == 1


def test_state_is_carried_and_each_step_has_its_own_key():
    model = jn.Sequential(Linear(3, 1), Noisy())
    state = model.init_state()
    four, five = (
        fit(model=model, state=state, batch_size=5, epochs=9, max_steps=n) for n in (4, 5)
    )
    assert (five.state["1"]["calls"], state["1"]["calls"]) == (5, 0)
    assert four.state["1"]["noise"] != five.state["1"]["noise"]
    assert [(r["step"], r["epoch"]) for r in five.history] == [
        (1, 1),
        (2, 1),
        (3, 2),
        (4, 2),
        (5, 3),
    ]


def test_each_epoch_visits_every_example_once_in_a_new_order():
    def batches(seed):
        data = Shuffled(Arrays.of((np.arange(50), -np.arange(50))), 16, jax.random.key(seed))
        return [*data.epoch(0), *data.epoch(1)]

    assert [len(batch.x) for batch in batches(0)] == [16, 16, 16, 2] * 2
    assert all((batch.x == -batch.y).all() for batch in batches(0))
    first, again, other = (np.concatenate([b.x for b in batches(s)]).tolist() for s in (0, 0, 1))
    assert sorted(first[:50]) == sorted(first[50:]) == list(range(50))
    assert first[:50] != first[50:]
    assert first == again != other


def test_a_loss_that_is_not_finite_stops_training():
    with pytest.raises(FloatingPointError, match="nan by step 1"):
        fit((X, Y * np.nan), epochs=5)


def test_a_label_out_of_range_stops_training():
    with pytest.raises(FloatingPointError, match="labels or ids out of range"):
        jn.fit(
            Linear(3, 4),
            (X, np.full(10, 4)),
            loss=jn.kernels.cross_entropy,
            optimizer=optax.sgd(0.1),
            key=jax.random.key(0),
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": X}, r"expected \(x, y\)"),
        ({"data": (X, Y[:9])}, "one number of rows"),
        ({"data": (X[:0], Y[:0])}, "at least one example"),
        ({"data": (X, np.full((10, 1), 2**32 + 1))}, "integers that fit int32, got 4294967297"),
        ({"epochs": 0}, "epochs: expected a positive integer"),
        ({"batch_size": 2.5}, "batch_size: expected a positive integer"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**options)


def test_piped_progress_is_ten_plain_lines_on_standard_error(capsys):
    fit(epochs=250, progress=True)
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 10)
    assert "[##########] 250/250" in err
    assert "\x1b" not in err


def test_callbacks_see_each_record_and_only_true_stops():
    seen = []
    result = fit(epochs=9, callbacks=[seen.append, len, lambda record: record["step"] == 4])
    assert seen == result.history == fit(epochs=4).history
    assert result.step == 4


@pytest.mark.parametrize("rows", [np.float64, np.float32])
def test_float64_parameters_train_in_float64(rows):
    x, y, weight = (X / 3).astype(rows), Y.astype(rows), np.full((3, 1), 1 + 1e-12)
    result = fit((x, y), params={"weight": weight}, validation=(x, y))
    expected = weight - 0.1 * 2 * np.float64(x).T @ (np.float64(x) @ weight - y) / len(x)
    assert_allclose(result.params["weight"], expected, rtol=1e-14, strict=True)
    later = fit((x, y), start=result)
    assert (later.params["weight"] + 1).dtype == np.float64
    assert not jax.enable_x64.value


@pytest.mark.slow
def test_batch_norm_never_sees_a_short_batch():
    x = np.random.default_rng(0).standard_normal((513, 3), np.float32)
    y, model = (
        x.sum(1, keepdims=True),
        jn.Sequential(jn.Dense(3, 8), jn.BatchNorm(8), jn.Dense(8, 1)),
    )

    def error(rows):
        result = fit((x[:rows], y[:rows]), model, epochs=10, optimizer=optax.sgd(0.01))
        return np.mean((model.apply(result.params, x, state=result.state) - y) ** 2)

    assert error(513) < 3 * error(512)
    batches = list(Shuffled(Arrays.of((np.arange(9), None)), 4, jax.random.key(0), True).epoch(0))
    assert [len(set(batch.x)) for batch in batches] == [4, 4, 4]
    assert {row for batch in batches for row in batch.x} == set(range(9))


@pytest.mark.slow
def test_going_on_from_a_result_equals_one_longer_run():
    model = jn.Sequential(jn.Dropout(0.3), Linear(3, 1))
    options = {"model": model, "optimizer": optax.adam(0.1), "batch_size": 4, "ema": 0.9}
    first, whole = fit(epochs=2, **options), fit(epochs=5, **options)
    for _ in range(2):  # the first result stays usable
        later = fit(epochs=3, start=first, **options)
        jax.tree.map(assert_array_equal, later.last, whole.last)
        assert (first.history + later.history, later.step) == (whole.history, 15)
    with pytest.raises(ValueError, match="of another optimiser"):
        fit(start=first, model=model)


def test_the_optimisers_state_may_be_given():
    optimizer = optax.sgd(0.1, momentum=0.9)
    first = fit(optimizer=optimizer)
    later = fit(optimizer=optimizer, params=first.params, opt_state=first.opt_state)
    assert_allclose(
        later.params["weight"], fit(optimizer=optimizer, epochs=2).params["weight"], rtol=1e-5
    )


@pytest.mark.parametrize("data", [(X, Y), lambda _: [(X[:5], Y[:5]), (X[5:], Y[5:])]])
def test_max_steps_are_all_taken_unless_epochs_end_the_run(data, tmp_path):
    options = {"batch_size": 5, "folder": tmp_path, "resume": True, "checkpoint_seconds": 0}
    assert fit(data, max_steps=5, **options).step == 5
    result = fit(data, max_steps=8, **options)
    assert (result.step, result.history[-1]["epoch"]) == (8, 4)
    assert_array_equal(result.params["weight"], fit(data, batch_size=5, epochs=4).params["weight"])
    assert fit(data, batch_size=5, max_steps=8, epochs=1).step == 2


@pytest.mark.parametrize(
    ("loss", "label", "where"),
    [
        (jn.kernels.cross_entropy, -100, "data"),
        (lambda logits, y: jn.kernels.cross_entropy(logits, y).mean(), -100, "data"),
        (jn.kernels.linear_cross_entropy, 255, "data"),
        (optax.softmax_cross_entropy_with_integer_labels, -1, "data"),
        (functools.partial(optax.softmax_cross_entropy_with_integer_labels, axis=-1), -1, "data"),
        (jn.kernels.cross_entropy, -100, "validation"),
    ],
)
def test_a_label_that_is_no_class_is_named_with_the_remedy(loss, label, where):
    model, y = jn.Sequential(jn.Dense(3, 4)), np.arange(10) % 4
    options = {"loss": loss, "optimizer": optax.sgd(0.1), "key": jax.random.key(0), "batch_size": 2}
    options |= {"data": (X, y), where: (X, np.where(np.arange(10) == 3, label, y))}
    with pytest.raises(InputError, match=f"are 0 to 3; .* weights=lambda y: y != {label}$"):
        jn.fit(model, **options, progress=False)


@pytest.mark.once
def test_torch_tensors_are_refused_in_one_line():
    params = {"weight": peer("torch").ones(3, 1)}
    trainer = jn.Trainer(Linear(3, 1), loss=optax.squared_error, optimizer=optax.sgd(0.1))
    for call in lambda: fit(params=params), lambda: trainer.init(jax.random.key(0), params):
        with pytest.raises(InputError, match=r"^params: .* torch.Tensor at weight; .*numpy\(\).*$"):
            call()
