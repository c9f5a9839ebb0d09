import re
import sys
import types

import pytest

from jaxnets.training import _progress as progress

RECORD = {
    "step": 10,
    "epoch": 1,
    "loss": 0.5,
    "accuracy": 0.875,
    "learning_rate": 0.001,
    "validation_loss": 0.75,
    "validation_f1": 0.25,
    "seconds": 20.0,
    "examples_per_second": 1234.5,
}
SHOWN = "epoch 1  loss 0.5000  accuracy 87.5%  lr 1.00e-03  1,234 examples/s  0:01:00 left"
HELD_OUT = "Validation  epoch 1  loss 0.7500  f1 0.25"


@pytest.fixture
def show(monkeypatch):
    """Shows a quarter of a run, which takes 20 seconds."""
    clock = types.SimpleNamespace(perf_counter=lambda: 0)
    monkeypatch.setattr(progress, "time", clock)

    def call(enabled=True):
        with progress.show_progress(40, 0, enabled) as display:
            clock.perf_counter = lambda: 20
            display.advance(10, 40)
            display.record(RECORD)

    return call


def test_piped(show, capsys):
    show()
    lines = f"Training [##........] 10/40  20.0 s  {SHOWN}\n{HELD_OUT}\n"
    assert capsys.readouterr() == ("", lines)
    show(enabled=False)
    assert capsys.readouterr() == ("", "")


def test_a_metric_that_mentions_validation_is_not_taken_for_one(capsys):
    with progress.show_progress(40, 0, True) as display:
        display.record({"step": 1, "epoch": 1, "cross_validation_error": 0.5})
    assert "Validation" not in capsys.readouterr().err


def test_a_narrow_terminal_loses_nothing(show, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for name, value in {"COLUMNS": "80", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    show()
    out, err = capsys.readouterr()
    words = " ".join(re.sub(r"\x1b\[[?\d;]*\w", "", err).split())
    assert " ".join(f"10/40 {SHOWN}".split()) in words
    assert (out, HELD_OUT in err, "\x1b[?25h" in err) == ("", True, True)


def test_a_notebook_has_one_output_that_changes(show, capsys, monkeypatch):
    outputs = []

    def display(content, raw, display_id):
        outputs.append(versions := [content])
        return types.SimpleNamespace(update=lambda content, raw: versions.append(content))

    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    show()
    [versions] = outputs
    assert versions[-1]["text/plain"] == f"Training 10/40  {SHOWN}\n{HELD_OUT}"
    assert [re.search(r'value="(\d+)"', v["text/html"])[1] for v in versions] == ["0", "10", "10"]
    assert capsys.readouterr() == ("", "")
