"""Writes the page's folder: one HTML file, the model as ONNX, and optionally the runtime."""

import argparse
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxnets as jn
from experiments.web import runtime
from jaxnets import InputError
from jaxnets.cli import new_folder, printable, require_vacant
from jaxnets.training import distributed

STATIC = Path(__file__).parent / "static"
SCRIPTS = "pixels.js", "pad.js", "display.js", "model.js", "app.js"  # each after those it imports
SHAPE, CLASSES = (28, 28, 1), list("0123456789")
WEB_HELP = "a new or empty folder, for a web page on which to draw digits"


def path(text: str) -> Path:
    return Path(text).expanduser()


def add_runtime_option(parser: argparse.ArgumentParser) -> None:
    about = f"for offline use, copy the runtime from `{runtime.INSTALL}` (default: load from a CDN)"
    parser.add_argument("--runtime", type=path, metavar="FOLDER", help=about)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--web", type=path, metavar="FOLDER", help=WEB_HELP)
    add_runtime_option(parser)


def check(given: argparse.Namespace, run: Path) -> None:
    """Raises the errors that `write` would, before any time goes into training."""
    if given.web is None:
        if given.runtime:
            raise InputError("--runtime is for the page; give --web FOLDER too")
        return
    if not distributed.is_writer():
        return
    if run.resolve().is_relative_to(given.web.resolve()):
        raise InputError(f"{given.web} would hold the run as well; choose another for --web")
    require_vacant(given.web)
    if given.runtime:
        runtime.find(given.runtime)
    with tempfile.TemporaryDirectory() as scratch:  # a trial export finds a missing onnx extra
        layer, example = jn.Activation("relu"), np.zeros((2, 1), np.float32)
        jn.interop.export_onnx(Path(scratch, "trial.onnx"), layer, {}, example=example)


def write(run: Path, folder: Path, local_runtime: Path | None) -> None:
    """Writes all of the folder or none."""
    trained = _load(run)
    with new_folder(folder) as draft:
        address = runtime.provide(draft, local_runtime)
        (draft / "index.html").write_text(_html(address), "utf-8")
        example = np.random.default_rng(0).random((2, *SHAPE), np.float32)
        jn.interop.export_onnx(draft / "model.onnx", *trained, example=example)


def report(run: Path, folder: Path | None, local_runtime: Path | None) -> None:
    """Prints how to serve the page; or, with no `folder`, how to write it."""
    if folder is None:
        print("To write a page on which to draw digits, with no more training:")
        _show_command("experiments.web", str(run), f"{run.resolve().name}-web")
        return
    needs = "works offline" if local_runtime else "loads its runtime from a CDN; see --runtime"
    print(printable(f"The page is in {folder}, and {needs}."))
    print("Serve it with this, then open http://127.0.0.1:8000/")
    _show_command("http.server", "8000", "--bind", "127.0.0.1", "--directory", str(folder))


def _html(runtime_address: str) -> str:
    """The page with its style and scripts. These become one module, so their names must differ."""

    def read(name: str) -> str:
        return (STATIC / name).read_text("utf-8")

    script = re.sub(r"(?m)^import .*;\n", "", "\n".join(map(read, SCRIPTS)))
    parts = {"runtime": runtime_address, "style": read("style.css"), "script": script}
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], read("index.html"))


def _load(run: Path) -> jn.Checkpoint:
    file = run / "model.safetensors" if run.is_dir() else run
    if not file.exists() and (run / "checkpoint.safetensors").exists():
        raise InputError(
            f"the run in {run} has not finished; train again with --resume --out {run}"
        )
    remedy = "give a run folder that `python -m experiments.mnist` wrote"
    if not file.exists():
        raise InputError(f"{file} does not exist; {remedy}")
    trained = jn.load(file)
    wanted = {"input": {"shape": ["batch", *SHAPE], "dtype": "float32"}, "classes": CLASSES}
    if any(trained.metadata.get(key) != value for key, value in wanted.items()):
        raise InputError(f"{file} is not a model of digits; {remedy}")
    return trained


def _show_command(module: str, *arguments: str) -> None:
    python = Path(sys.executable)
    name = python.name if shutil.which(python.name) == sys.executable else str(python)
    print(printable(f"  {shlex.join([name, '-m', module, *arguments])}"))
