"""`--resume`, and the other commands that share the training options."""

import json
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import jaxnets as jn
from experiments import db_pedia
from experiments.ag_news import main
from jaxnets import cli
from jaxnets.text._recipes import networks
from jaxnets.text._tokenizers.subwords import Subwords
from tests.support import FIXTURES, environment, mistake, run, write_set

pytestmark = pytest.mark.usefixtures("bare_machine")

# The command, with a checkpoint after every step.
EAGER = """
import sys, jaxnets as jn
from experiments.ag_news import main
jn.fit.__kwdefaults__["checkpoint_seconds"] = 0
main(sys.argv[1:])
"""


def test_a_finished_run_is_kept_and_another_cannot_resume_it(tmp_path, capsys):
    options = ["--data", str(write_set(tmp_path / "data")), "--max-steps", "2", "--resume"]
    main(options)
    assert "starts afresh" in capsys.readouterr().err
    model = Path("runs/ag_news/model.safetensors")
    written = model.stat().st_mtime_ns
    model.with_name("metrics.json").unlink()
    main(options)
    assert "already finished" in capsys.readouterr().err
    assert model.with_name("metrics.json").exists()
    assert "seed was 0, is 1" in mistake(capsys, main, *options, "--seed", 1)
    other = write_set(tmp_path / "other", "else")
    assert "data.fingerprint was" in mistake(capsys, main, *options, "--data", other)
    assert model.stat().st_mtime_ns == written


def test_resume_does_not_write_among_other_files(capsys):
    Path("notes").mkdir()
    Path("notes", "model.safetensors").write_text("mine")
    assert "notes already exists" in mistake(capsys, main, "--out", "notes", "--resume")


@pytest.mark.slow
def test_killed_and_resumed_equals_unbroken(tmp_path, capsys):
    command = [sys.executable, "-c", EAGER, "--model", "lstm", "--max-steps", "60", "--out"]
    assert run([*command, "whole"], tmp_path).returncode == 0
    log = Path("broken", "metrics.jsonl")
    with subprocess.Popen([*command, "broken"], env=environment(tmp_path)) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 10):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "has not finished" in mistake(capsys, cli.main, "predict", "broken", "text")
    assert "resume that run" in mistake(capsys, main, "--out", "broken")

    assert "Resuming broken after step" in run([*command, "broken", "--resume"], tmp_path).stderr
    whole, broken = (
        {p.name: p.read_bytes() for p in Path(n).iterdir()} for n in ("whole", "broken")
    )
    assert whole.pop("metrics.jsonl").count(b"\n") == broken.pop("metrics.jsonl").count(b"\n")
    assert broken == whole


def tiny_network(texts, classes, options):
    tokenizer = Subwords.learn(texts, 260, 16)
    layers = jn.Embedding(tokenizer.vocabulary, 2), jn.GlobalAvgPool1D(), jn.Dense(2, classes)
    return networks.Recipe(tokenizer, jn.Sequential(*layers), 1e-2, epochs=1, fewest_steps=1)


def write_tickets():
    """Writes 700 texts with random labels, each twice with another number, and returns the rows."""
    draw = random.Random(0)
    pairs = [("".join(draw.choices("abcdefgh", k=9)), draw.choices("xy")[0]) for _ in range(700)]
    rows = [f"{text} ref {i},{label}" for i, (text, label) in enumerate(pairs * 2)]
    Path("tickets.csv").write_text("\n".join(["text,label", *rows]))
    return rows


@pytest.mark.slow
def test_an_earlier_releases_network_keeps_its_split_and_is_scored_on_no_copy(monkeypatch, capsys):
    monkeypatch.setitem(networks.RECIPES, "lstm", tiny_network)
    monkeypatch.setattr("jaxnets.cli._training.keep_freed_memory", lambda: None)
    shutil.copytree(FIXTURES / "unfinished_network_v2", "run")
    trained, fit = [], jn.text.Classifier.fit
    monkeypatch.setattr(
        jn.text.Classifier, "fit", lambda t, *a, **k: trained.extend(t) or fit(t, *a, **k)
    )
    rows = write_tickets()
    cli.main(["train", "tickets.csv", "--model", "lstm", "--out", "run", "--resume"])
    notices = capsys.readouterr().err
    assert "Resuming run after step" in notices
    assert "An earlier release began this run" in notices
    assert "they are left out of the score" in notices
    words = {text.split()[0] for text in trained}
    unseen = sum(row.split()[0] not in words for row in rows)
    assert 0 < unseen == json.loads(Path("run/metrics.json").read_text())["test_examples"] < 280


def test_an_earlier_releases_bag_goes_on_as_it_would_have(capsys):
    expected = json.loads((FIXTURES / "unfinished_run_v2_expected.json").read_text())
    shutil.copytree(FIXTURES / "unfinished_run_v2", "run")
    for message in "An earlier release began this run", "already finished":
        data = expected["texts"], expected["labels"]
        fitted = jn.text.Classifier.fit(*data, folder="run", resume=True)
        assert message in capsys.readouterr().err
        assert [r["loss"] for r in fitted.history] == pytest.approx(expected["losses"], rel=1e-4)


def test_a_run_saves_what_its_defaults_came_to():
    fitted = jn.text.Classifier.fit(["one", "two", "three"], list("aab"), folder="run")
    saved = json.loads(Path("run/classifier.json").read_text())["training"]["resolved"]
    assert (saved["epochs"], saved["batch_size"]) == (fitted.history[-1]["epoch"], 3)
    given = {name: saved[name] for name in ("epochs", "batch_size", "learning_rate")}
    assert (
        jn.text.Classifier.fit(["one", "two", "three"], list("aab"), **given).history
        == fitted.history
    )


def test_db_pedia(tmp_path, capsys):
    assert "DBpedia-14 is not on this machine" in mistake(capsys, db_pedia.main)
    db_pedia.main(["--data", str(write_set(tmp_path / "data")), "--max-steps", "20"])
    metrics = json.loads(Path("runs/db_pedia/metrics.json").read_text())
    assert (metrics["dataset"], metrics["test_accuracy"]) == ("dbpedia_14", 1)
    assert "14 WrittenWork" in capsys.readouterr().out
