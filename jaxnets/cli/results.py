"""What a training command measures and prints."""

import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxnets.cli.shell import printable
from jaxnets.datasets import Split, TextDataset
from jaxnets.text import Classifier, runs
from jaxnets.training import distributed
from jaxnets.training.metrics import score


def report(classifier: Classifier, data: TextDataset, options: Mapping[str, Any]) -> None:
    """Tests the classifier, writes `metrics.json` and prints the scores, in process 0 alone.

    `options` are those that `fit_options` gave.
    """
    if not distributed.is_writer():
        return
    found = classifier.probabilities(data.test.texts)
    guesses = [classifier.classes[i] for i in found.argmax(-1).tolist()]
    metrics = {
        "dataset": data.name,
        "train_examples": len(data.train.texts),
        "validation_examples": classifier._training["validation_examples"],
        **score(classifier.classes, data.test.labels, guesses),
        "options": {key: options[key] for key in options if key not in ("folder", "resume")},
    }
    runs.write_metrics(options["folder"], metrics)
    _print_scores(classifier.classes, metrics)
    _print_samples(classifier.classes, data.test, found)
    print(f"\nSaved in {options['folder']}. To predict:")
    folder = shlex.quote(str(options["folder"]))
    print(f'  {_program()} predict {folder} "Oil prices rise as stocks slip"')


def _print_table(title: str, header: Sequence[str], rows: Mapping[str, Sequence[Any]]) -> None:
    cells = [[printable(str(c)) for c in (key, *row)] for key, row in [("", header), *rows.items()]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(f"\n{title}")
    for first, *rest in cells:
        print("  ".join(["", first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]))


def _program() -> str:
    """How to run this installation's `jaxnets`, whether or not its environment is active."""
    script = Path(sys.executable).with_name("jaxnets")
    if (found := shutil.which("jaxnets")) and (Path(found) == script or not script.exists()):
        return "jaxnets"
    if script.exists():
        here = script.parent.parent.parent == Path.cwd()
        return shlex.quote(str(script.relative_to(Path.cwd()) if here else script))
    return f"{shlex.quote(sys.executable)} -m jaxnets"


def _print_scores(classes: Sequence[str], metrics: dict[str, Any]) -> None:
    held = metrics["validation_examples"]
    print(
        f"Test accuracy: {metrics['test_accuracy']:.2%} on {metrics['test_examples']:,} rows "
        f"({metrics['dataset']}, trained on {metrics['train_examples'] - held:,}"
        + (f" and validated on {held:,})" if held else ")")
    )
    if metrics["dataset"] == "sample":
        print("This is the bundled model-written sample, not the real data set; see --data.")
    scores = {
        name: [f"{of['precision']:.1%}", f"{of['recall']:.1%}", of["examples"]]
        for name, of in metrics["classes"].items()
    }
    _print_table("By class", ["precision", "recall", "rows"], scores)
    across = down = classes
    if len("  ".join(classes)) > 60:  # too wide for a terminal, so the columns go by number
        across = [str(number) for number in range(1, len(classes) + 1)]
        down = [f"{number:>2} {name}" for number, name in zip(across, classes, strict=True)]
    confusion = dict(zip(down, metrics["confusion"], strict=True))
    _print_table("Confusion matrix (true class down, predicted across)", across, confusion)


def _print_samples(classes: Sequence[str], test: Split, found: np.ndarray) -> None:
    print("\nSample predictions")
    for row in range(0, len(found), max(1, len(found) // 3))[:3]:
        guess = f"{classes[found[row].argmax()]} {found[row].max():.0%} (true: {test.labels[row]})"
        text = " ".join(test.texts[row].split())
        print(printable(f"  {guess}: {text if len(text) <= 62 else text[:59] + '...'}"))
