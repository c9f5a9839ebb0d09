"""The parts of a script that trains an image classifier: its options, run folder and report.

`experiments/mnist.py` is such a script.
"""

import argparse
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxnets import _runs, checkpoint
from jaxnets._errors import InputError, printable
from jaxnets._trees import digest
from jaxnets.cli._scores import headline, print_by_class
from jaxnets.cli._training import add_run_options, data_parser, deciding_options, run_options
from jaxnets.datasets._dataset import Dataset, Images
from jaxnets.predictor import Predictor
from jaxnets.training import distributed
from jaxnets.training._curve import loss_curve
from jaxnets.training._fingerprint import differences
from jaxnets.training._progress import Record
from jaxnets.training._report import score

__all__ = ["options", "parser", "report", "run"]

_HOLD_OUT_ONE_IN = 12
_Train = Callable[..., tuple[checkpoint.Checkpoint, list[Record]]]


def parser(prog: str, about: str | None, epochs: int, batch_size: int) -> argparse.ArgumentParser:
    """Returns a parser of `--data` and of a run's options. You may add to it.

    Args:
        prog: How the script is run, for its help and its messages.
        about: The text of its help.
        epochs: The default of `--epochs`.
        batch_size: The default of `--batch-size`.
    """
    add_run_options(made := data_parser(prog, about), epochs, batch_size)
    return made


def options(given: argparse.Namespace, name: str, *, keep_memory: bool = False) -> dict[str, Any]:
    """Returns the run's `seed`, `epochs`, `batch_size`, `max_steps`, `resume` and `folder`.

    With `--precision bfloat16` it has `precision` too. Call it before any other use of JAX. The
    arguments are those of `jaxnets.cli.fit_options`.
    """
    return run_options(given, name, keep_memory)


def _hold_out(data: Images) -> tuple[Images, Images | None]:
    """Splits off evenly spaced validation rows, since a set may be sorted by class or by writer."""
    held = np.arange(1, len(data.labels) + 1) % _HOLD_OUT_ONE_IN == 0
    rest, validation = (Images(data.images[rows], data.labels[rows]) for rows in (~held, held))
    return rest, validation if held.any() else None


def run(train: _Train, data: Dataset[Images], options: Mapping[str, Any]) -> dict[str, Any] | None:
    """Trains a model unless the run has finished, saves it, and returns its test scores.

    In a job of several processes, only process 0 saves and tests, and the others return None.

    Args:
        train: Called as `train(data, validation, **options)`, with a twelfth of the training rows
            as `validation`. It returns a `jn.Checkpoint` and the `history` that `jn.fit` gave.
        data: A set of images, as from `jn.datasets.mnist`. Any object will do that has a `name`,
            the names of the `classes`, and `train` and `test` as pairs `(images, class numbers)`.
        options: The dict that `options` gave.
    """
    folder, path = options["folder"], options["folder"] / _runs.MODEL
    splits = (Images(*map(np.asarray, split)) for split in (data.train, data.test))
    data = Dataset(data.name, Path(), tuple(map(str, data.classes)), *splits)
    given = deciding_options(options) | {"data": digest(data.train)}
    if path.exists():  # the model is written last, so this is --resume of a finished run
        if not (earlier := checkpoint.load(path).metadata.get("training")):
            raise InputError(f"cannot resume {folder}: it is not of images; choose another folder")
        _runs.keep_finished(folder, differences(earlier, given))
    else:
        trained, history = train(*_hold_out(data.train), **options)
        if distributed.is_writer():
            spec = {"shape": ["batch", *data.train.images.shape[1:]], "dtype": "float32"}
            metadata = {"input": spec, "classes": data.classes, "training": given}
            saved = dataclasses.replace(trained, metadata=metadata)
            _runs.write_model(folder, saved, loss_curve(history))
    if not distributed.is_writer():
        return None
    _runs.tidy(folder)
    scores = _test(checkpoint.load(path), data)
    _runs.write_metrics(folder, scores | {"options": deciding_options(options)})
    return scores


def _test(trained: checkpoint.Checkpoint, data: Dataset[Images]) -> dict[str, Any]:
    guesses = Predictor(*trained)(data.test.images).argmax(-1)
    names = ([data.classes[i] for i in numbers] for numbers in (data.test.labels, guesses))
    scores, rows = score(data.classes, *names), len(data.train.labels)
    held = rows // _HOLD_OUT_ONE_IN
    return {"dataset": data.name, "train_examples": rows, "validation_examples": held, **scores}


def report(scores: Mapping[str, Any], folder: Path) -> None:
    """Prints the scores that `run` returned, and where the model is.

    Call it after writing all files: printing raises if the output is piped to a program that has
    exited, as under `| head`.
    """
    rows, held = scores["train_examples"], scores["validation_examples"]
    about = f"{scores['dataset']}, trained on {rows - held:,} and validated on {held:,}"
    print(f"{headline('Test', scores)} ({about})")
    print_by_class(scores)
    size = (folder / _runs.MODEL).stat().st_size
    print("\n" + printable(f"Saved in {folder}; the model takes {size:,} bytes."))
