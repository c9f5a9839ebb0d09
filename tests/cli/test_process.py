"""What a command does to its process: the handler of Ctrl-C, and the allocator."""

import gc
import signal
import sys
from pathlib import Path

import pytest

from jaxnets import cli
from jaxnets.cli import _training
from tests.support import ROOT, run

# Python runs this at startup. It presses Ctrl-C just as the process begins to import a module.
PRESS_CTRL_C = """
import os, signal, sys

class Finder:
    def find_spec(self, name, *_):
        if name == os.environ["INTERRUPTED_IMPORT"]:
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out ignoring it
sys.meta_path.insert(0, Finder())
"""
SCRIPTS = "ag_news", "db_pedia", "mnist", "language_model", "web", "gpu_report", "bench reduce"


def interrupted(command, module, folder):
    (folder / "sitecustomize.py").write_text(PRESS_CTRL_C)
    return run(command, folder, PYTHONPATH=f"{folder}:{ROOT}", INTERRUPTED_IMPORT=module)


@pytest.mark.parametrize(
    "command",
    [
        [Path(sys.executable).with_name("jaxnets"), "info"],
        [sys.executable, "-m", "jaxnets", "info"],
        [sys.executable, "-P", "-mjaxnets"],
        *([sys.executable, "-m", *f"experiments.{script}".split()] for script in SCRIPTS),
    ],
    ids=lambda command: " ".join(map(str, command[1:])),
)
def test_ctrl_c_while_jax_is_imported_ends_a_command_silently(command, tmp_path):
    done = interrupted(command, "jax", tmp_path)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, "")


@pytest.mark.slow
def test_ctrl_c_during_a_later_import_gives_one_line(tmp_path):
    done = interrupted([sys.executable, "-m", "jaxnets", "info"], "jaxnets.cli._info", tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (130, 1)


def test_any_other_program_keeps_its_keyboard_interrupt(tmp_path):
    code = "try: import jaxnets\nexcept KeyboardInterrupt: print('caught')"
    assert interrupted([sys.executable, "-c", code], "jax", tmp_path).stdout == "caught\n"


@pytest.fixture
def usual_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("usual_handler")
def test_an_interrupt_that_a_library_turns_into_another_error_is_still_an_interrupt(capsys):
    @cli.command
    def main():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("initialization failed") from None

    with pytest.raises(SystemExit) as stop:
        main()
    assert (stop.value.code, capsys.readouterr().err.count("\n")) == (130, 1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.usefixtures("usual_handler")
def test_an_interrupt_inside_a_callback_of_the_collector_still_stops_a_command(capsys):
    def press(phase, _):
        if phase == "start":
            signal.raise_signal(signal.SIGINT)

    @cli.command
    def main():
        gc.callbacks.append(press)
        try:
            gc.collect(0)
        finally:
            gc.callbacks.remove(press)
        print("went on")

    hook = sys.unraisablehook
    with pytest.raises(SystemExit) as stop:
        main()
    assert (stop.value.code, *capsys.readouterr()) == (130, "", "Interrupted.\n")
    assert sys.unraisablehook is hook


@pytest.mark.parametrize(
    ("model", "keywords", "is_changed"),
    [
        ("lstm", {}, False),
        ("lstm", {"keep_memory": True}, True),
        ("bag", {"keep_memory": True}, False),
    ],
)
def test_the_allocator_changes_only_when_asked(model, keywords, is_changed, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(_training, "keep_freed_memory", lambda: calls.append(model))
    given = cli.training_parser("train").parse_args(["--model", model, "--out", str(tmp_path)])
    cli.fit_options(given, "run", **keywords)
    assert bool(calls) == is_changed
