"""The GPU report, rehearsed on the CPU."""

import sys
from pathlib import Path

import numpy as np
import pytest

import jaxnets as jn
from experiments.gpu_report import __main__ as report
from experiments.gpu_report import checks
from experiments.gpu_report.rows import print_rows
from tests.support import run


@pytest.mark.once
def test_a_rehearsal_passes_every_part(tmp_path):
    done = run([sys.executable, "-m", "experiments.gpu_report"], tmp_path, XLA_FLAGS="")
    text = (tmp_path / "runs" / "gpu-report.md").read_text()
    assert done.returncode == 0, text
    sections = text.split("\n## ")[1:]
    assert [s.partition("\n")[0] for s in sections] == [p.title for p in report.PARTS.values()]
    assert "a rehearsal on the CPU" in sections[0]
    assert all(section.count("\n| ") > 2 for section in sections[1:])


def test_a_crash_or_a_hang_loses_nothing(bare_machine, monkeypatch, capsys):
    scripts = {
        "crash": "print('before the crash'); print('why', file=sys.stderr); os._exit(9)",
        "hang": "print('before the hang'); time.sleep(99)",
        "last": "print('still run')",
    }
    parts = {name: report.Part(name, name, 1) for name in [*scripts, "ag_news"]}
    monkeypatch.setattr(report, "PARTS", parts)
    script = f"import os, sys, time; exec({scripts}[sys.argv[1].rpartition('.')[2]])"
    monkeypatch.setattr(report, "_CALL", script)
    with pytest.raises(SystemExit, match="1"):
        report.main(["--out", "report.md", "--minutes", "0.04", "--only", *scripts])
    crash, hang, last = Path("report.md").read_text().split("\n## ")[1:]
    assert all(words in crash for words in ("before the crash", "why", "FAILED with exit status 9"))
    assert all(words in hang for words in ("before the hang", "CUT OFF"))
    assert all(words in last for words in ("still run", "passed"))
    assert "1 of 3 parts passed" in capsys.readouterr().out


def test_a_failed_row_is_shown_and_the_others_run(capsys):
    with pytest.raises(SystemExit, match="1"):
        print_rows(["Op", "Result"], [("bad", lambda: [1 / 0]), ("good", lambda: ["fine"])])
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| bad | **FAILED** ZeroDivisionError: division by zero |",
        "| good | fine |",
    ]


@pytest.mark.parametrize("fault", [1.001, np.nan])
def test_a_wrong_kernel_is_reported(fault):
    _, exact = checks._ops((5, 7), 1)["sum, max and logsumexp"]

    def wrong(x, g):
        return [jn.kernels.sum(x, 1), jn.kernels.max(x, 1), jn.kernels.logsumexp(x, 1) * fault]

    with pytest.raises(AssertionError, match="off by"):
        checks._compare(wrong, exact, (5, 7), "float32")
