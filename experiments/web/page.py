"""Writes the page's folder: one HTML file, the runtime, and the model as ONNX."""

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
from experiments.web.runtime import STATIC
from jaxnets import InputError
from jaxnets.cli import new_folder, printable, require_vacant
from jaxnets.training import distributed

SHAPE, CLASSES = (28, 28, 1), list("0123456789")
WEB_HELP = "a new or empty folder, for a web page on which to draw digits"


def path(text: str) -> Path:
    return Path(text).expanduser()


def add_runtime_option(parser: argparse.ArgumentParser) -> None:
    about = f"for offline use: where `{runtime.INSTALL}` has run (default: run it in your cache)"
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
    with tempfile.TemporaryDirectory() as scratch:  # a trial export finds a missing onnx extra
        layer, example = jn.Activation("relu"), np.zeros((2, 1), np.float32)
        jn.interop.export_onnx(Path(scratch, "trial.onnx"), layer, {}, example=example)
    _html(runtime.find(given.runtime))  # and a trial bundle finds a missing Node or package


def write(run: Path, folder: Path, local_runtime: Path | None) -> None:
    """Writes all of the folder or none."""
    trained = _load(run)
    with new_folder(folder) as draft:
        modules = runtime.find(local_runtime)
        script = runtime.bundle("runtime.js", modules)
        (draft / "runtime.js").write_text(f"/* {runtime.CREDITS} */\n{script}", "utf-8")
        (draft / "index.html").write_text(_html(modules), "utf-8")
        example = np.random.default_rng(0).random((2, *SHAPE), np.float32)
        jn.interop.export_onnx(draft / "model.onnx", *trained, example=example)
        expected = jn.Predictor(*trained)(example[:1])[0]
        error = np.abs(runtime.predict(draft, example[:1]) - expected).max()
        if not error <= 1e-3 * np.abs(expected).max():
            raise InputError(f"the page's runtime gets this model's logits wrong, by {error:.2g}")


def report(run: Path, folder: Path | None) -> None:
    """Prints how to serve the page; or, with no `folder`, how to write it."""
    if folder is None:
        print("To write a page on which to draw digits, with no more training:")
        _show_command("experiments.web", str(run), f"{run.resolve().name}-web")
        return
    print(printable(f"The page is in {folder}, and contacts no other host."))
    print("Serve it with this, then open http://127.0.0.1:8000/")
    _show_command("http.server", "8000", "--bind", "127.0.0.1", "--directory", str(folder))


def _html(modules: Path) -> str:
    """Returns the page, with its style and its script in it."""
    style, page = ((STATIC / name).read_text("utf-8") for name in ("style.css", "index.html"))
    parts = {"style": style, "script": runtime.bundle("app.js", modules)}
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], page)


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
