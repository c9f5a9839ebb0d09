"""What a training command measures and prints."""

import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxnets.cli.shell import printable
from jaxnets.datasets import TextDataset
from jaxnets.text import Classifier
from jaxnets.training.metrics import score


def evaluate(classifier: Classifier, data: TextDataset) -> dict[str, Any]:
    """The contents of `metrics.json`, from the test split."""
    scores = score(classifier.classes, data.test.labels, classifier.predict(data.test.texts))
    return {"dataset": data.name, "train_examples": len(data.train.texts), **scores}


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


def print_report(
    classifier: Classifier, data: TextDataset, metrics: dict[str, Any], folder: Path
) -> None:
    """Prints the scores, three predictions, and the command to predict with."""
    print(
        f"Test accuracy: {metrics['test_accuracy']:.2%} on {metrics['test_examples']:,} rows "
        f"({data.name}, trained on {metrics['train_examples']:,})"
    )
    if data.name == "sample":
        print("This is the bundled model-written sample, not the real data set; see --data.")
    scores = {
        name: [f"{of['precision']:.1%}", f"{of['recall']:.1%}", of["examples"]]
        for name, of in metrics["classes"].items()
    }
    _print_table("By class", ["precision", "recall", "rows"], scores)
    confusion = dict(zip(classifier.classes, metrics["confusion"], strict=True))
    _print_table("Confusion matrix (true class down, predicted across)", list(confusion), confusion)

    print("\nSample predictions")
    rows = range(0, len(data.test.texts), max(1, len(data.test.texts) // 3))[:3]
    # Predicting them all again is quicker than compiling the program for a small batch.
    for row, p in zip(rows, classifier.probabilities(data.test.texts)[rows], strict=True):
        guess = f"{classifier.classes[p.argmax()]} {p.max():.0%} (true: {data.test.labels[row]})"
        text = " ".join(data.test.texts[row].split())
        print(printable(f"  {guess}: {text if len(text) <= 62 else text[:59] + '...'}"))
    print(f"\nSaved in {folder}. To predict:")
    print(f'  {_program()} predict {shlex.quote(str(folder))} "Oil prices rise as stocks slip"')
