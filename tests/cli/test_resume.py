"""`--resume`, and the other commands that share the training options."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from experiments import db_pedia
from experiments.ag_news import main
from jaxnets import cli
from tests.support import environment, mistake, run, write_set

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


def test_db_pedia(tmp_path, capsys):
    assert "DBpedia-14 is not on this machine" in mistake(capsys, db_pedia.main)
    db_pedia.main(["--data", str(write_set(tmp_path / "data")), "--max-steps", "20"])
    metrics = json.loads(Path("runs/db_pedia/metrics.json").read_text())
    assert (metrics["dataset"], metrics["test_accuracy"]) == ("dbpedia_14", 1)
    assert "14 WrittenWork" in capsys.readouterr().out
