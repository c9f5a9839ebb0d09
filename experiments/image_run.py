"""The options and the run folder of a script that trains an image classifier."""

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
from jaxnets.cli._training import add_run_options, chosen, data_parser, run_options
from jaxnets.datasets._dataset import Dataset, Images
from jaxnets.predictor import Predictor
from jaxnets.training import distributed
from jaxnets.training._fingerprint import differences
from jaxnets.training._metrics import score
from jaxnets.training._progress import Record, loss_curve

HOLD_OUT_ONE_IN = 12

# Of training data, validation data or None, and what `options` gave.
Train = Callable[..., tuple[checkpoint.Checkpoint, list[Record]]]


def parser(prog: str, about: str | None, epochs: int, batch_size: int) -> argparse.ArgumentParser:
    add_run_options(made := data_parser(prog, about), epochs, batch_size)
    return made


def options(given: argparse.Namespace, name: str) -> dict[str, Any]:
    """`seed`, `epochs`, `batch_size`, `max_steps`, `resume` and `folder`. Call it first."""
    return run_options(given, name)


def _hold_out(data: Images) -> tuple[Images, Images | None]:
    """Rows from all along the set, as it may be sorted by class or by writer."""
    held = np.arange(1, len(data.labels) + 1) % HOLD_OUT_ONE_IN == 0
    rest, validation = (Images(data.images[rows], data.labels[rows]) for rows in (~held, held))
    return rest, validation if held.any() else None


def run(train: Train, data: Dataset[Images], options: Mapping[str, Any]) -> dict[str, Any] | None:
    """Trains, unless the run has finished. Process 0 then saves it, and returns its test scores."""
    folder, path = options["folder"], options["folder"] / _runs.MODEL
    given = chosen(options) | {"data": digest(data.train)}
    if path.exists():  # it is written last, and the folder may have it only with --resume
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
    _runs.write_metrics(folder, scores | {"options": chosen(options)})
    return scores


def _test(trained: checkpoint.Checkpoint, data: Dataset[Images]) -> dict[str, Any]:
    guesses = Predictor(*trained)(data.test.images).argmax(-1)
    names = ([data.classes[i] for i in numbers] for numbers in (data.test.labels, guesses))
    scores, rows = score(data.classes, *names), len(data.train.labels)
    held = rows // HOLD_OUT_ONE_IN
    return {"dataset": data.name, "train_examples": rows, "validation_examples": held, **scores}


def report(scores: Mapping[str, Any], folder: Path) -> None:
    """Call this once all files are written, since whatever reads the output may have gone."""
    rows, held = scores["train_examples"], scores["validation_examples"]
    about = f"{scores['dataset']}, trained on {rows - held:,} and validated on {held:,}"
    print(f"{headline('Test', scores)} ({about})")
    print_by_class(scores)
    size = (folder / _runs.MODEL).stat().st_size
    print(printable(f"\nSaved in {folder}; the model takes {size:,} bytes."))
