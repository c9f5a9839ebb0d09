"""`python -m experiments.ag_news`, as a user runs it."""

import contextlib
import hashlib
import json
import os
import pty
import re
import shlex
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import jaxnets as jn
from experiments.ag_news import main
from jaxnets._runs import UNFINISHED
from tests.support import SAMPLE, TRAIN, environment, mistake, run, write_set

pytestmark = pytest.mark.usefixtures("bare_machine")


@pytest.mark.slow
def test_with_no_data_it_trains_on_the_sample_and_says_so(capsys):
    main([])
    out, err = capsys.readouterr()
    folder = Path("runs/ag_news")
    files = {"model.safetensors", "classifier.json", "features.npy"}
    files |= {"metrics.json", "metrics.jsonl", "loss.svg", "mistakes.csv"}
    assert {path.name for path in folder.iterdir()} == files
    assert ElementTree.parse(folder / "loss.svg").find("{*}polyline") is not None

    metrics, data = json.loads((folder / "metrics.json").read_text()), jn.datasets.ag_news(SAMPLE)
    right = np.equal(jn.text.Classifier.load(folder).predict(data.test.texts), data.test.labels)
    assert (metrics["dataset"], metrics["train_examples"]) == ("sample", len(data.train.texts))
    assert metrics["test_accuracy"] == right.mean()
    assert f"Test accuracy: {right.mean():.2%}" in out
    assert all(part in out for part in ("model-written sample", "precision", "Confusion matrix"))
    assert out.count("(true: ") == 3
    assert "Training [" in err
    assert "Training [" not in out


def test_a_second_run_gets_its_own_folder_and_its_own_options(tmp_path, capsys):
    data = write_set(tmp_path / "data", "東京" * 50, rows=10)
    main(["--data", str(data), "--max-steps", "1"])
    main(["--data", str(data), "--epochs", "2", "--batch-size", "4"])
    steps = {
        folder.name: jn.text.Classifier.load(folder).history[-1]["step"]
        for folder in Path("runs").iterdir()
    }
    assert steps == {"ag_news": 1, "ag_news-2": 6}
    assert capsys.readouterr().out.count("): 東京東京") == 6


def test_an_existing_run_is_refused_before_training(capsys):
    (kept := Path("old", "metrics.json")).parent.mkdir()
    kept.write_text("mine")
    assert "old already exists" in mistake(capsys, main, "--out", "old")
    assert "not a writable folder" in mistake(capsys, main, "--out", kept / "run")
    assert kept.read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "absent"], "absent is not a folder"),
        (["--data", "."], "has no train.csv"),
        (["--epochs", "0"], "--epochs: expected a positive integer"),
        (["--model", "forest"], "--model"),
        (["--data", SAMPLE, "--seed", "-1"], "seed: expected"),
    ],
)
def test_mistakes(arguments, message, capsys):
    assert message in mistake(capsys, main, *arguments)
    assert not Path("runs").exists()


@pytest.mark.parametrize("row", ['"5","title","body"', '"1","title"', "text", "1,a,b,c", '1,a,"b'])
def test_a_malformed_row_names_file_and_line(row, tmp_path, capsys):
    path = write_set(tmp_path / "data") / "test.csv"
    path.write_text(f"{path.read_text()}{row}\n")
    assert f"{path}, line 9:" in mistake(capsys, main, "--data", path.parent)


@pytest.mark.slow
def test_the_seed_alone_decides_the_model_and_the_printed_command_works(tmp_path):
    def model(out, seed, hash_seed):
        done = run([*TRAIN, "--out", out, "--seed", seed], tmp_path, PYTHONHASHSEED=hash_seed)
        assert done.returncode == 0, done.stderr
        digest = hashlib.sha256((tmp_path / out / "model.safetensors").read_bytes())
        return digest.hexdigest(), done.stdout.splitlines()[-1]

    first, command = model("my run", "3", "1")
    assert model("same", "3", "2")[0] == first
    assert model("other", "4", "1")[0] != first
    assert run(shlex.split(command), tmp_path).stdout.startswith("Business\t")


@pytest.mark.slow
def test_ctrl_c_in_training_leaves_a_checkpoint_and_no_model(tmp_path):
    # Standard error is a terminal, whose bar shows the first record however long the run is.
    with terminal(tmp_path, "--epochs", "1000000") as (process, chunks):
        seen = b""
        while b"loss " not in seen:
            seen += next(chunks)
        process.send_signal(signal.SIGINT)
        rest = b"".join(chunks)
        assert process.wait(60) == 130
    assert b"Interrupted." in rest
    assert b"\x1b[?25h" in rest  # the cursor is shown again
    assert b"Traceback" not in rest
    assert {path.name for path in Path("runs/ag_news").iterdir()} == {*UNFINISHED}


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar(tmp_path):
    with terminal(tmp_path, "--max-steps", "7") as (process, chunks):
        shown = re.sub(r"\x1b\[[\d;]*m", "", b"".join(chunks).decode())
        assert process.wait(60) == 0
        out = process.stdout.read()
    assert re.search(r"Training ━+ 7/7 .* loss \d", shown)
    assert out.startswith(b"Test accuracy")
    assert b"\x1b" not in out


@contextlib.contextmanager
def terminal(folder, *arguments):
    """A training process, and what it writes to a terminal on its standard error."""
    ours, theirs = pty.openpty()

    def chunks():
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            yield from iter(lambda: os.read(ours, 4096), b"")

    env = environment(folder, TERM="xterm", COLUMNS="100", PYTHONIOENCODING="utf-8")
    with subprocess.Popen(
        [*TRAIN, *arguments], env=env, stdout=subprocess.PIPE, stderr=theirs
    ) as process:
        os.close(theirs)
        try:
            yield process, chunks()
        finally:
            process.kill()
            os.close(ours)
