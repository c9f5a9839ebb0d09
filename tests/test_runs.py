"""A run folder among other processes, on a full disk, and with damaged files."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxnets as jn
from jaxnets import cli
from jaxnets._errors import InputError
from tests.support import FIXTURES, Linear, environment, mistake, run
from tests.text.reading.support import as_csv, columns_of, many

TEXTS, LABELS = columns_of(many())
JAXNETS = [sys.executable, "-m", "jaxnets"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text(as_csv(many()))
    return tmp_path


def waiting_for_its_data(folder, *options):
    """A command that has claimed its folder, and goes on when it is sent its file."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*JAXNETS, "train", "-", *options]
    process = subprocess.Popen(command, env=environment(folder), text=True, **pipes)
    while not any(folder.glob("**/.jaxnets.lock")):
        assert process.poll() is None
        time.sleep(0.02)
    time.sleep(0.1)
    return process


@pytest.mark.slow
def test_a_folder_is_locked_from_before_the_data_is_read(folder, capsys):
    first = waiting_for_its_data(folder, "--out", "two")
    for options in [], ["--resume"]:
        error = mistake(capsys, cli.main, "train", "a.csv", "--out", "two", *options)
        assert "another run is training in two" in error
    with pytest.raises(ValueError, match="another run is training"):
        jn.text.Classifier.load(FIXTURES / "run_v1").save("two")
    first.communicate(as_csv(many(labels="xy")))
    assert (first.returncode, jn.text.Classifier.load("two").classes) == (0, ("x", "y"))
    assert not any(folder.glob("two/.*"))


@pytest.mark.slow
def test_a_killed_run_leaves_no_lock(folder):
    with waiting_for_its_data(folder, "--out", "run") as first:
        first.kill()
    cli.main(["train", "a.csv", "--out", "run"])
    assert len(jn.text.Classifier.load("run").classes) == 3


def test_a_refused_command_leaves_no_folder(folder, capsys):
    mistake(capsys, cli.main, "train", "absent.csv")
    assert [path.name for path in folder.iterdir()] == ["a.csv"]


def test_a_loop_of_links_is_one_line(folder, capsys):
    (folder / "loop").symlink_to("loop")
    assert "error: loop: " in mistake(capsys, cli.main, "train", "a.csv", "--out", "loop")


@pytest.mark.slow
def test_the_lock_outlasts_the_training_loop(monkeypatch):
    refusals, write = [], jn.text._saving.write

    def late_rival(*arguments):
        refusals.append(run([*JAXNETS, "train", "a.csv", "--out", "run", "--resume"], Path.cwd()))
        write(*arguments)

    monkeypatch.setattr("jaxnets.text._saving.write", late_rival)
    jn.text.Classifier.fit(TEXTS, LABELS, folder="run", progress=False)
    assert "another run is training" in refusals[0].stderr


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--out", "two"], []])
def test_processes_that_race_for_a_folder(options, folder):
    racers = {}
    for labels in "ab", "cd", "ef":
        (folder / labels).mkdir()
        (folder / labels / "data.csv").write_text(as_csv(many(labels=labels)))
        command = [*JAXNETS, "train", f"{labels}/data.csv", *options]
        racers[labels] = subprocess.Popen(command, env=environment(folder))
    winners = [labels for labels, racer in racers.items() if racer.wait() == 0]
    runs = [folder / "two"] if options else (folder / "runs").iterdir()
    assert sorted("".join(jn.text.Classifier.load(path).classes) for path in runs) == winners
    assert sorted(r.returncode for r in racers.values()) == ([0, 2, 2] if options else [0, 0, 0])


@pytest.mark.slow
def test_a_real_full_disk(folder):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace, for a file system of its own")
    (folder / "disk").mkdir()
    train = f"{shlex.join(JAXNETS)} train a.csv --out disk/run --resume"
    # A page has 4 kB, so each size runs out at another of the run's files.
    script = f"""mount -t tmpfs -o size=4k tmpfs disk
        for size in 4 16 32 48 999; do
            mount -o remount,size=${{size}}k disk && {train} >/dev/null 2>$size.err
            echo $?; cp -r disk $size
        done"""
    statuses = run(["unshare", "-rm", "sh", "-c", script], folder).stdout.split()
    assert (statuses[0], statuses[-1]) == ("2", "0")
    cli.main(["train", "a.csv", "--out", "clean"])
    expected = jn.text.Classifier.load("clean").probabilities(TEXTS)
    for size, status in zip((4, 16, 32, 48, 999), statuses, strict=True):
        last = (folder / f"{size}.err").read_text().splitlines()[-1]
        assert status == "0" or (status == "2" and "No space left on device" in last), last
        assert not any(folder.glob(f"{size}/run/.*"))
        if status == "0" or (folder / f"{size}/run/classifier.json").exists():
            found = jn.text.Classifier.load(f"{size}/run").probabilities(TEXTS)
            np.testing.assert_array_equal(found, expected)


def flips(path, count):
    """Damages one bit of the file at a time, half of them near its start and its end."""
    whole, random = path.read_bytes(), np.random.default_rng(0)
    for i in range(count):
        damaged, near = bytearray(whole), min(len(whole), 2000)
        place = random.integers(-near, near) if i % 2 else random.integers(len(whole))
        damaged[place] ^= 1 << random.integers(8)
        path.write_bytes(damaged)
        yield
    path.write_bytes(whole)


def assert_damage_is_named(path, content, count=200):
    """`content` reads all that the file holds. JSON can spell some values in two ways."""
    expected, named = content(), 0
    for _ in flips(path, count):
        try:
            found = content()
        except InputError as error:
            message = str(error)
        else:
            np.testing.assert_equal(found, expected)
            continue
        assert message.startswith(f"cannot load {path}: ")
        named += 1
    assert named > 0.95 * count


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("run_v3", "model.safetensors"),
        ("run_v3", "features.npy"),
        ("run_v3", "classifier.json"),
        ("embed_run_v1", "tokenizer.json"),
    ],
)
def test_a_flipped_bit_in_a_run_folder(source, name, folder):
    jn.text.Classifier.load(FIXTURES / source).save(folder / "run")

    def content():
        loaded = jn.text.Classifier.load(folder / "run")
        return loaded.classes, loaded.history, jax.device_get(loaded.params), loaded.encode(TEXTS)

    assert_damage_is_named(folder / "run" / name, content)


@pytest.mark.slow
def test_a_flipped_bit_in_a_checkpoint(folder):
    data, key = (np.ones((8, 3), np.float32), np.zeros(8, np.int32)), jax.random.key(0)
    options = {"optimizer": optax.adam(0.1), "key": key, "epochs": 2, "folder": folder / "run"}
    options["loss"] = jn.kernels.cross_entropy
    jn.fit(Linear(3, 50), data, checkpoint_seconds=0, progress=False, **options)
    path = folder / "run" / "checkpoint.safetensors"
    assert_damage_is_named(path, lambda: jax.device_get(jn.load(path).params))

    def resumed():
        result = jn.fit(Linear(3, 50), data, resume=True, progress=False, **options)
        return jax.device_get(result.params)

    assert_damage_is_named(path, resumed, 30)


def test_a_description_may_be_reformatted_but_edited_only_without_its_checksum(folder):
    jn.text.Classifier.fit(TEXTS, LABELS, progress=False).save("run")
    saved = json.loads((path := folder / "run" / "classifier.json").read_text())
    path.write_text(json.dumps(saved, indent=2, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert jn.text.Classifier.load("run").classes[0] == "billing"
    path.write_text(json.dumps(saved := saved | {"classes": list("abc")}))
    with pytest.raises(ValueError, match='remove its entry "checksum"'):
        jn.text.Classifier.load("run")
    del saved["checksum"]
    path.write_text(json.dumps(saved))
    assert jn.text.Classifier.load("run").classes == tuple("abc")


def test_damaged_metrics_choose_no_column(folder, capsys):
    (folder / "b.csv").write_text(as_csv([(t, t[::-1], c) for t, c in many()], ("b", "c", "label")))
    cli.main(["train", "b.csv", "--text", "b", "--out", "run"])
    path = folder / "run" / "metrics.json"
    path.write_text(path.read_text().replace('"b"', '"c"'))
    capsys.readouterr()
    with pytest.raises(SystemExit):
        cli.main(["predict", "run", "--input", "b.csv"])
    assert "metrics.json is damaged" in capsys.readouterr().err


@pytest.mark.slow
def test_files_are_written_before_the_report(folder):
    command = f"{shlex.join(JAXNETS)} train a.csv --out run | true"
    run(["sh", "-c", command], folder, PYTHONUNBUFFERED="1")
    assert {"metrics.json", "mistakes.csv"} < {path.name for path in folder.glob("run/*")}
