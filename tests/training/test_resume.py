import concurrent.futures
import dataclasses
import errno
import json
import os
import resource
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import jaxnets as jn
from jaxnets._runs import UNFINISHED
from jaxnets.training import _sparse as sparse
from tests.support import FIXTURES, Linear
from tests.training import job
from tests.training.job import Watched, assert_same, logged, signalling

pytestmark = pytest.mark.usefixtures("_one_device")
X = np.arange(24, dtype=np.float32).reshape(8, 3) % 5 / 4
Y = X @ np.float32([[1], [-2], [3]])


def fit(folder, data=(X, Y), model=None, **options):
    """The run of fixtures/checkpoint_v1.safetensors, so its settings must stay as they are."""
    usual = {
        "loss": lambda a, b: (a - b) ** 2,
        "optimizer": optax.sgd(0.1, momentum=0.5),
        "key": jax.random.key(0),
        "params": {"weight": np.ones((3, 1), np.float32)},
        "epochs": 6,
        "batch_size": 8,
        "progress": False,
    }
    return jn.fit(model or Linear(3, 1), data, folder=folder, **usual | options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def saved_step(folder):
    return jn.load(folder / "checkpoint.safetensors").metadata["step"]


@pytest.fixture
def folder(tmp_path):
    """Holds a run that was interrupted after 3 of 6 steps, with `validation=(X, Y)`."""
    shutil.copy(FIXTURES / "checkpoint_v1.safetensors", tmp_path / "checkpoint.safetensors")
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n{"step": 4, ')
    return tmp_path


def test_a_checkpoint_in_format_1_goes_on_like_momentum_in_numpy(folder, capsys):
    (folder / ".checkpoint.safetensors.0123abcd.partial").write_bytes(b"half")
    data = Watched((X, Y))
    result = fit(folder, data, validation=(X, Y), resume=True)
    weight, velocity, losses = np.ones((3, 1)), 0, []
    for _ in range(6):
        losses.append(np.mean((X @ weight - Y) ** 2))
        velocity = 0.5 * velocity + 2 * X.T @ (X @ weight - Y) / len(X)
        weight = weight - 0.1 * velocity
    assert_allclose(result.params["weight"], weight, rtol=1e-5)
    assert_allclose([record["loss"] for record in result.history], losses, rtol=1e-5)
    assert data.batches == 3 + 1  # one is for knowing the loss
    assert "after step 3 of 6" in capsys.readouterr().err
    assert logged(folder) == result.history
    assert sorted(contents(folder)) == list(UNFINISHED)

    before, data = contents(folder), Watched((X, Y))
    assert_same(fit(folder, data, validation=(X, Y), resume=True), result)
    assert (data.batches, contents(folder)) == (1, before)


@pytest.mark.slow
def test_signals_save_in_training_and_in_validation_and_nothing_changes(tmp_path, unbroken):
    expected, _ = unbroken
    assert expected.step < 41  # so the best epoch has to come through the checkpoint
    with pytest.raises(KeyboardInterrupt):
        job.fit(signalling(job.TRAIN, 41, signal.SIGINT), folder=tmp_path)
    assert saved_step(tmp_path) == 41  # between two records
    held_out = signalling(job.HELD_OUT, 3, signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        job.fit(validation=held_out, folder=tmp_path, resume=True)
    assert (saved_step(tmp_path), held_out.batches, logged(tmp_path)[-1]["step"]) == (44, 3, 42)
    assert_same(job.fit(folder=tmp_path, resume=True), expected)
    assert logged(tmp_path) == expected.history
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, signalling((X, Y), 2, signal.SIGINT, signal.SIGINT))
    assert list(contents(tmp_path)) == ["metrics.jsonl"]


def test_a_short_run_hashes_nothing_and_resuming_repeats_it(tmp_path, capsys):
    data = Watched((X, Y))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # which may not handle signals
        first = pool.submit(fit, tmp_path, data, devices=jax.devices()[:1]).result()
    assert (data.fingerprints, list(contents(tmp_path))) == (0, ["metrics.jsonl"])
    assert_same(fit(tmp_path, resume=True), first)
    assert "starts afresh" in capsys.readouterr().err
    assert logged(tmp_path) == first.history


def test_a_run_that_stopped_early_stays_stopped(tmp_path):
    options = {"validation": (X, X.sum(1, keepdims=True)), "patience": 2, "checkpoint_seconds": 0}
    first = fit(tmp_path, **options)
    assert (first.step, first.history[-1]["step"]) == (1, 3)
    assert_same(fit(tmp_path, resume=True, **options), first)


@pytest.mark.slow
def test_a_finished_run_goes_on_with_more_epochs(tmp_path):
    rate = optax.linear_schedule(0.1, 0.01, 9)
    options = {"batch_size": 3, "ema": 0.9, "optimizer": optax.adam(rate), "learning_rate": rate}
    options |= {"model": jn.MLP([3, 4, 1]), "params": None, "trainable": "2/*"}
    fit(tmp_path, epochs=2, checkpoint_seconds=0, **options)
    data = Watched((X, Y))
    assert_same(
        fit(tmp_path, data, epochs=4, resume=True, **options), fit(None, epochs=4, **options)
    )
    assert (data.batches, saved_step(tmp_path)) == (6 + 1, 12)
    with pytest.raises(ValueError, match="frozen was"):
        fit(tmp_path, epochs=4, resume=True, **options | {"trainable": "0/*"})


@pytest.mark.slow
def test_a_run_of_the_first_release_keeps_that_releases_defaults(tmp_path):
    """Those were row-sparse updates, a short last batch under batch norm, and float32."""
    shutil.copy(FIXTURES / "checkpoint_v1_defaults.safetensors", tmp_path / UNFINISHED[0])
    model = jn.Sequential(jn.EmbeddingBag(24, 2), jn.BatchNorm(2), Linear(2, 1))
    params = {
        "0": {"table": np.sin(np.arange(48.0)).reshape(24, 2)},
        "1": {"scale": np.ones(2), "bias": np.zeros(2)},
        "2": {"weight": np.ones((2, 1))},
    }
    options = {"params": params, "optimizer": optax.adamw(0.05), "batch_size": 5, "resume": True}
    result = fit(tmp_path, (np.arange(24).reshape(8, 3), Y), model, **options)
    expected = json.loads((FIXTURES / "checkpoint_v1_defaults_expected.json").read_text())
    assert_allclose([record["loss"] for record in result.history], expected["losses"], rtol=1e-4)
    assert_allclose(
        result.params["0"]["table"], np.float32(expected["table"]), 0, 1e-4, strict=True
    )


@dataclasses.dataclass(frozen=True)
class Unregistered(Linear):
    """Its state has a key, an infinity and 16 bits."""

    def init_state(self):
        return {"key": jax.random.key(1), "least": jnp.array(np.inf, jnp.bfloat16)}

    def apply_train(self, params, x, *, key, mask=None, state=None):
        key, own = jax.random.split(state["key"])
        return self.apply(params, x) + jax.random.normal(own), state | {"key": key}


@pytest.mark.slow
def test_any_layer_and_state_resume_on_several_devices(tmp_path):
    options = {"model": Unregistered(3, 1), "devices": jax.devices(), "validation": (X, Y)}
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, signalling((X, Y), 4, signal.SIGINT), **options)
    assert jn.load(tmp_path / "checkpoint.safetensors").model is None
    assert_same(
        *[
            dataclasses.replace(r, state=r.state | {"key": jax.random.key_data(r.state["key"])})
            for r in (fit(tmp_path, resume=True, **options), fit(None, **options))
        ]
    )


def test_the_sizes_of_selections_survive(tmp_path, monkeypatch):
    """They depend on the batches before, and decide how the gradient's norm rounds."""
    ids, sizes, select = np.zeros((4, 300), int), [], sparse.Selector.__call__
    ids[0] = np.arange(300)

    def spy(self, batch):
        sizes.append(len((selections := select(self, batch))[0].ids))
        return selections

    monkeypatch.setattr(sparse, "FEW_IDS", 0)
    monkeypatch.setattr(sparse.Selector, "__call__", spy)
    options = {"model": jn.EmbeddingBag(300, 1), "params": None, "batch_size": 1, "epochs": 2}
    options["sparse"] = True
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, signalling((ids, Y[:4]), 4, signal.SIGINT), **options)
    fit(tmp_path, (ids, Y[:4]), resume=True, **options)
    assert sizes[4:] == [300] * 4


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"batch_size": 4, "epochs": 7}, "epochs was 6, is 7; batch_size was 8, is 4"),
        ({"key": jax.random.key(1)}, r"\(key was \[0, 0\], is \[0, 1\]\)"),
        ({"data": (X[::-1], Y[::-1])}, r"\(data.fingerprint was"),
        ({"validation": (X[:7], Y[:7])}, "validation.examples was 8, is 7"),
        ({"model": jn.Sequential(Linear(3, 1)), "params": None}, 'model.layer was "Linear", is "S'),
        ({"model": Linear(3, 2)}, r"\(model.outputs was 1, is 2\)"),
        ({"params": {"weight": np.zeros((3, 1), np.float32)}}, r"\(params was"),
        ({"optimizer": optax.sgd(0.11, momentum=0.5)}, r"\(optimizer.probe was"),
        ({"optimizer": optax.sgd(0.1, momentum=0.6)}, r"\(optimizer.probe was"),
        ({"loss": lambda a, b: abs(a - b)}, r"\(loss.probe was"),
        ({"epochs": 5}, r"\(epochs was 6, is 5\)"),
        ({"ema": 0.9}, r"\(ema was null, is 0.9\)"),
        ({"sparse": False}, r"\(sparse was true, is false\)"),
        ({"learning_rate": 0.1}, "learning_rate was null, is 0.1"),
        ({"settings": {"dtype": "bfloat16"}}, 'settings.dtype was null, is "bfloat16"'),
        ({"resume": False}, "already exists; resume that run"),
    ],
)
def test_another_run_is_refused_and_the_folder_is_untouched(folder, options, difference):
    before = contents(folder)
    with pytest.raises(ValueError, match=difference):
        fit(folder, **{"validation": (X, Y), "resume": True} | options)
    assert contents(folder) == before


def test_files_that_cannot_be_resumed(folder):
    path = folder / "checkpoint.safetensors"

    def refused(message):
        with pytest.raises(ValueError, match=message):
            fit(folder, validation=(X, Y), resume=True)

    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["jaxnets"])
    header["training"]["format"] = 2
    safetensors.numpy.save_file({}, path, {"jaxnets": json.dumps(header)})
    refused("format 2.*upgrade jaxnets")
    path.write_bytes(path.read_bytes()[:-5])
    refused("truncated")
    jn.save(path, Linear(3, 1), {})
    refused("a model file")


def test_two_runs_cannot_share_a_folder(tmp_path):
    with pytest.raises(ValueError, match="another run is training in"):
        fit(tmp_path, Watched((X, Y), lambda _: fit(tmp_path, resume=True)))


def test_a_full_disk_leaves_the_checkpoint_whole(folder):
    before = contents(folder)["checkpoint.safetensors"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(file, sync=os.fsync):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
        try:
            os.write(file, b"more")
        finally:  # the limit also holds for pytest's own files
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", fill_the_disk)
        with pytest.raises(OSError, match="checkpoint of step 3 is kept") as caught:
            fit(folder, validation=(X, Y), resume=True, checkpoint_seconds=0)
    assert caught.value.errno == errno.EFBIG
    assert caught.value.filename == str(folder / "checkpoint.safetensors")
    assert sorted(contents(folder)) == list(UNFINISHED)
    assert contents(folder)["checkpoint.safetensors"] == before


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(tmp_path):
    y = Y.copy()
    data = Watched((X, y), lambda n: n == 6 and y.fill(np.inf))
    # A record is due only every 50 steps, and this optimiser would let the run go on.
    options = {"epochs": 9999, "optimizer": optax.set_to_zero(), "checkpoint_seconds": 0}
    with pytest.raises(FloatingPointError, match=r"inf by step 5; .* checkpoint of step 4 is kept"):
        fit(tmp_path, data, **options)
    assert saved_step(tmp_path) == 4


@pytest.mark.parametrize("epochs", [3, 6])
def test_an_update_that_is_not_finite_keeps_the_last_good_checkpoint(tmp_path, epochs):
    optimizer = optax.sgd(lambda count: jnp.where(count == 2, np.inf, 0.1))
    with pytest.raises(
        FloatingPointError, match=r"params\['weight'\] .* step 3; .* step 2 is kept"
    ):
        fit(tmp_path, optimizer=optimizer, epochs=epochs, checkpoint_seconds=0)
    assert np.isfinite(jn.load(tmp_path / "checkpoint.safetensors").params["weight"]).all()
