"""The run folder of an image classifier: kept or trained, then tested."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxnets import checkpoint
from jaxnets._errors import InputError, notice, printable
from jaxnets._files import write_atomically
from jaxnets._trees import digest
from jaxnets.cli._scores import headline, print_by_class
from jaxnets.datasets._dataset import Dataset, Images
from jaxnets.predictor import Predictor
from jaxnets.text import _runs as runs
from jaxnets.training import distributed
from jaxnets.training._curve import loss_curve
from jaxnets.training._metrics import score
from jaxnets.training._progress import Record
from jaxnets.training._settings import differences

HOLD_OUT_ONE_IN = 12

# Of training data, validation data or None, and what `run_options` gave.
Train = Callable[..., tuple[checkpoint.Checkpoint, list[Record]]]


def hold_out(data: Images) -> tuple[Images, Images | None]:
    """Rows from all along the set, as it may be sorted by class or by writer."""
    held = np.arange(1, len(data.labels) + 1) % HOLD_OUT_ONE_IN == 0
    rest, validation = (Images(data.images[rows], data.labels[rows]) for rows in (~held, held))
    return rest, validation if held.any() else None


def run(train: Train, data: Dataset[Images], options: Mapping[str, Any]) -> None:
    """Trains, unless the run has finished. Process 0 then saves it, tests it and reports."""
    folder, path = options["folder"], options["folder"] / runs.MODEL
    chosen = {key: options[key] for key in options if key not in ("folder", "resume")}
    given = chosen | {"data": digest(data.train)}
    if path.exists():  # it is written last, and `run_options` allows it only with --resume
        earlier = checkpoint.load(path).metadata.get("training")
        if changes := "; ".join(
            differences(earlier, given) if earlier else ["it is not of images"]
        ):
            raise InputError(f"cannot resume {folder}: {changes}; choose another folder")
        notice(f"The run in {folder} has already finished.")
    else:
        trained, history = train(*hold_out(data.train), **options)
        if distributed.is_writer():
            write_atomically(folder / runs.CURVE, f"{loss_curve(history)}\n".encode())
            spec = {"shape": ["batch", *data.train.images.shape[1:]], "dtype": "float32"}
            metadata = {"input": spec, "classes": data.classes, "training": given}
            checkpoint.save(path, *trained, metadata=metadata)
    if distributed.is_writer():
        runs.tidy(folder)
        runs.write_metrics(folder, _test(checkpoint.load(path), data) | {"options": chosen})
        print(printable(f"\nSaved in {folder}; the model takes {path.stat().st_size:,} bytes."))


def _test(trained: checkpoint.Checkpoint, data: Dataset[Images]) -> dict[str, Any]:
    guesses = Predictor(*trained)(data.test.images).argmax(-1)
    names = ([data.classes[i] for i in numbers] for numbers in (data.test.labels, guesses))
    scores, rows = score(data.classes, *names), len(data.train.labels)
    held = rows // HOLD_OUT_ONE_IN
    about = f"{data.name}, trained on {rows - held:,} and validated on {held:,}"
    print(f"{headline('Test accuracy', scores)} ({about})")
    print_by_class(scores)
    return {"dataset": data.name, "train_examples": rows, "validation_examples": held, **scores}
