"""`python -m experiments.mnist` and `python -m experiments.web`, short of a browser."""

import functools
import json
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.ndimage import map_coordinates

import jaxnets as jn
from experiments import ag_news, mnist
from experiments.distortion import Distortion, with_flagged_ones
from experiments.mnist import main
from experiments.web import runtime
from experiments.web.__main__ import main as web
from experiments.web.page import CLASSES
from tests.experiments.npm import installed
from tests.experiments.support import bars, write_digits
from tests.support import FIXTURES, environment, mistake, run

SHORT = ["--data", "data", "--batch-size", "11", "--epochs", "40"]
TRAIN = [sys.executable, "-m", "experiments.mnist", *SHORT]


@pytest.fixture(autouse=True)
def _digits(bare_machine, tmp_path):
    write_digits(tmp_path / "data")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A finished run's folder, and what it printed."""
    write_digits((home := tmp_path_factory.mktemp("first")) / "data")
    done = run(TRAIN, home)
    assert done.returncode == 0, done.stderr
    return home / "runs" / "mnist", done.stdout


def npm_install(folder, versions=runtime.VERSIONS):
    """Leaves what npm would, as far as the checks of versions look."""
    for name, version in versions.items():
        (package := Path(folder, "node_modules", name)).mkdir(parents=True)
        (package / "package.json").write_text(json.dumps({"version": version}))
    return Path(folder, "node_modules").resolve()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "MNIST is not on this machine, and JAXNETS_OFFLINE forbids downloading it; put train"),
        ("--data data --seed -1", "seed: expected an integer from 0"),
        ("--data data --web data", "data already exists"),
        ("--data data --web old/file/page", "is not a writable folder"),
        ("--data data --web both --out both", "would hold the run as well"),
        ("--data data --web runs", "would hold the run as well"),
        ("--data data --runtime old", "give --web FOLDER too"),
        ("--data data --web page --runtime absent", "absent is not a folder; run `npm install"),
        ("--data data --web page --runtime data", "data has no @jax-js/jax"),
        ("--data data --web page --runtime old", "has esbuild 1.0.0, and the page needs"),
        ("--data data --web page --runtime part", "cannot bundle the page"),
        ("--data data --web page", "JAXNETS_OFFLINE forbids downloading it; run `npm install"),
    ],
)
def test_a_mistake_is_found_before_training(arguments, message, capsys):
    npm_install("old", runtime.VERSIONS | {"esbuild": "1.0.0"})
    npm_install("part")
    Path("old/file").touch()
    before = set(Path().rglob("*"))
    assert message in mistake(capsys, main, *arguments.split())
    assert set(Path().rglob("*")) == before


def test_a_missing_extra_is_found_before_training(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "the extra `onnx`" in mistake(capsys, main, "--data", "data", "--web", "page")
    assert not Path("runs").exists()


def test_the_runtime_is_installed_in_the_cache_once_and_whole(monkeypatch):
    made, npm = npm_install("made"), Path("bin/npm")
    assert runtime.find(Path("made")) == runtime.find(made) == made
    monkeypatch.setenv("JAXNETS_OFFLINE", "0")
    monkeypatch.setenv("PATH", str(npm.parent.resolve()))
    with pytest.raises(jn.InputError, match="install Node"):
        runtime.find(None)
    npm.parent.mkdir()
    npm.write_text(f'#!/bin/sh\n/bin/cp -r "{made}" "$6"; echo no network >&2; exit $STATUS')
    npm.chmod(0o755)
    monkeypatch.setenv("STATUS", "1")
    with pytest.raises(jn.InputError, match="cannot install the page's runtime: no network"):
        runtime.find(None)
    monkeypatch.setenv("STATUS", "0")
    found = runtime.find(None)
    npm.unlink()
    assert runtime.find(None) == found != made


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "refusal"),
    [
        ([jn.Conv2D(1, 4, (3, 5), stride=(2, 1), padding=(1, 2)), jn.Conv2D(4, 10, 3)], None),
        ([jn.Conv2D(1, 4, 3, dilation=2), jn.Conv2D(4, 10, 3, groups=2)], None),
        ([jn.Conv2D(1, 10, 3), jn.AvgPool2D(3, stride=1)], "cannot run this model in the page's"),
    ],
)
def test_another_network_gets_a_page_only_if_the_runtime_agrees(layers, refusal, capsys):
    model = jn.Sequential(*layers, jn.GlobalAvgPool2D())
    about = {"input": {"shape": ["batch", 28, 28, 1], "dtype": "float32"}, "classes": CLASSES}
    jn.save("own.safetensors", model, model.init(jax.random.key(0)), metadata=about)
    arguments = ["own.safetensors", "page", "--runtime", str(installed())]
    assert refusal in mistake(capsys, web, *arguments) if refusal else web(arguments) is None
    assert Path("page").exists() != bool(refusal)


def test_only_a_run_of_digits_gets_a_page(capsys):
    assert "is not a model of digits" in mistake(capsys, web, FIXTURES / "run_v1", "page")
    assert "absent does not exist" in mistake(capsys, web, "absent", "page")
    assert not Path("page").exists()


@pytest.mark.slow
def test_distortion_moves_a_stroke_by_no_more_than_its_settings():
    x = np.repeat(bars(1, 0)[0][..., None] == 255, 200, 0).astype(np.float32)

    def distort(**settings):
        none = dict.fromkeys(["shift", "stretch", "slant", "weight"], 0.0)
        layer = Distortion(**none | settings)
        return np.asarray(jax.jit(layer.apply_train)({}, x, key=jax.random.key(0))[0])[..., 0]

    np.testing.assert_array_equal(distort(), x[..., 0])
    for profile in distort(shift=2.0).sum(1), distort(shift=2.0).sum(2):
        moves = profile @ np.arange(28) / profile.sum(1) - 13.5
        np.testing.assert_allclose([moves.min(), moves.max()], [-2, 2], atol=0.1)
    widths = distort(weight=0.5)[:, :, 14].sum(1)
    np.testing.assert_allclose([widths.min(), widths.max()], [3.5, 5], atol=0.05)


@pytest.mark.slow
def test_distortion_samples_as_map_coordinates_does():
    x, key = np.random.default_rng(0).random((6, 9, 13, 1), np.float32), jax.random.key(0)
    y, _ = jax.jit(Distortion(shift=8.0, weight=0.0).apply_train)({}, x, key=key)
    middle = np.reshape([4, 6], (2, 1, 1))
    places = np.indices((9, 13)) - middle
    for image, got, dice in zip(x, y, jax.random.uniform(key, (6, 7), minval=-1), strict=True):
        stretch, slant, shift = np.reshape(np.asarray(dice)[1:], (3, 2, 1, 1))
        at = middle + 8 * shift + (1 + 0.12 * stretch) * places + 0.18 * slant * places[::-1]
        expected = map_coordinates(image[..., 0], at, order=1, mode="grid-constant")
        np.testing.assert_allclose(got[..., 0], expected, atol=1e-5)


def test_only_some_ones_get_a_flag_and_it_hangs_left_of_the_stem():
    images, labels = np.zeros((200, 28, 28, 1), np.float32), np.arange(200) % 2
    images[:, 4:24, 13:15] = 1
    flagged = with_flagged_ones(images, labels, 0.5, seed=0)[..., 0]
    changed = (flagged != images[..., 0]).any((1, 2))
    assert not changed[labels != 1].any()
    assert 35 < changed.sum() < 65
    for image in flagged[changed]:
        stem, top = image.sum(0).argmax(), image[:13].sum(0)
        assert top[: stem - 1].sum() > top[stem + 2 :].sum()


@pytest.mark.slow
def test_a_run_begun_without_flagged_ones_resumes_without_them(monkeypatch, capsys):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    arguments = ["--data", "data", "--max-steps", "2", "--batch-size", "11"]
    with monkeypatch.context() as patched:
        patched.setattr(mnist, "SETTINGS", {})
        patched.setattr(jn, "fit", functools.partial(jn.fit, checkpoint_seconds=0))
        patched.setattr("jaxnets._runs.write_model", interrupt)
        with pytest.raises(SystemExit):
            main(arguments)
    monkeypatch.setattr(mnist, "SETTINGS", {"flagged_ones": 1.0})
    main([*arguments, "--resume"])
    assert "Resuming runs/mnist after step" in capsys.readouterr().err


@pytest.mark.slow
def test_the_run_folder(first):
    folder, printed = first
    files = {"model.safetensors", "metrics.json", "metrics.jsonl", "loss.svg"}
    assert {path.name for path in folder.iterdir()} == files
    assert (folder / "model.safetensors").stat().st_size <= 500_000
    metrics = json.loads((folder / "metrics.json").read_text())
    assert [metrics[key] for key in ("dataset", "train_examples", "test_accuracy")] == [
        "mnist",
        48,
        1,
    ]
    assert "Test accuracy: 100.00%" in printed

    opens = "import sys, jaxnets; jaxnets.load(sys.argv[1])"
    assert not run([sys.executable, "-c", opens, folder / "model.safetensors"], Path.cwd()).stderr
    saved, (images, labels) = jn.load(folder / "model.safetensors"), bars(6, 7)
    assert saved.metadata["input"] == {"shape": ["batch", 28, 28, 1], "dtype": "float32"}
    assert saved.metadata["classes"] == list("0123456789")
    logits = jn.Predictor(*saved)((images[..., None] / 255).astype(np.float32))
    np.testing.assert_array_equal(logits.argmax(-1), labels)


@pytest.mark.slow
def test_the_command_that_it_offers_writes_the_page(first, capsys):
    shutil.copytree(first[0], "runs/mnist")
    _, flag, module, *arguments = shlex.split(first[1].splitlines()[-1])
    assert (flag, module) == ("-m", "experiments.web")
    web(arguments := [*arguments, "--runtime", str(installed())])
    assert "-m http.server 8000 --bind 127.0.0.1 --directory mnist-web\n" in capsys.readouterr().out
    assert Path("mnist-web/model.onnx").stat().st_size <= 500_000
    assert "mnist-web already exists" in mistake(capsys, web, *arguments)


@pytest.mark.slow
def test_resuming_a_finished_run_keeps_it(first, capsys):
    shutil.copytree(first[0], "runs/mnist")
    shutil.copytree(FIXTURES / "run_v1", "text")
    Path("text/metrics.jsonl").touch()
    written = Path("runs/mnist/model.safetensors").stat().st_mtime_ns
    main([*SHORT, "--resume", "--web", "page", "--runtime", str(installed())])
    assert "has already finished" in capsys.readouterr().err
    assert "https:" not in Path("page/index.html").read_text("utf-8")

    write_digits(Path("other"), seed=5)
    assert "seed was 0, is 1" in mistake(capsys, main, *SHORT, "--resume", "--seed", 1)
    assert "data was" in mistake(capsys, main, *SHORT, "--resume", "--data", "other")
    assert "is not of images" in mistake(capsys, main, *SHORT, "--resume", "--out", "text")
    assert "is not of texts" in mistake(capsys, ag_news.main, "--resume", "--out", "runs/mnist")
    assert Path("runs/mnist/model.safetensors").stat().st_mtime_ns == written


@pytest.mark.slow
def test_interrupted_and_resumed_equals_unbroken(first, tmp_path, capsys):
    log = Path("runs/mnist/metrics.jsonl")
    with subprocess.Popen(TRAIN, env=environment(tmp_path)) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 3):
            time.sleep(0.005)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert "has not finished" in mistake(capsys, web, "runs/mnist", "page")
    assert "Resuming runs/mnist after step" in run([*TRAIN, "--resume"], tmp_path).stderr
    for name in "model.safetensors", "metrics.json", "loss.svg":
        assert log.with_name(name).read_bytes() == (first[0] / name).read_bytes()
    assert not log.with_name("checkpoint.safetensors").exists()


@pytest.mark.slow
def test_the_page_is_written_though_nothing_reads_the_report(first):
    shutil.copytree(first[0], "runs/mnist")
    command = f"{shlex.join(TRAIN)} --resume --web site --runtime {installed()} | true"
    run(["sh", "-c", command], Path.cwd(), PYTHONUNBUFFERED="1")
    assert {path.name for path in Path("site").iterdir()} == {
        "index.html",
        "model.onnx",
        "runtime.js",
    }
