"""What a training command measures and prints."""

import dataclasses
import shlex
from collections.abc import Mapping
from typing import Any

from jaxnets import _runs
from jaxnets._errors import printable
from jaxnets.cli._scores import headline, print_by_class, shortened
from jaxnets.cli._shell import program
from jaxnets.cli._training import chosen
from jaxnets.datasets._dataset import Dataset, Texts
from jaxnets.text import Classifier
from jaxnets.training import distributed
from jaxnets.training._metrics import score


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Of a test. It outlives its classifier, which may then be fitted again."""

    scores: dict[str, Any]
    samples: list[str]

    @classmethod
    def of(cls, classifier: Classifier, test: Texts) -> "Outcome":
        guesses, sureness = classifier._likeliest(test.texts)
        samples = [
            f"{shortened(guesses[row], 40)} {sureness[row]:.0%} "
            f"(true: {shortened(test.labels[row], 40)}): {shortened(test.texts[row], 62)}"
            for row in range(0, len(guesses), max(1, len(guesses) // 3))[:3]
        ]
        return cls(score(classifier.classes, test.labels, guesses), samples)

    def print_details(self) -> None:
        print_by_class(self.scores)
        print("\nSample predictions", *self.samples, sep="\n  ")


def trained_on(classifier: Classifier, rows: int) -> str:
    held = classifier._training["validation_examples"]
    return f"trained on {rows - held:,}" + (f" and validated on {held:,}" if held else "")


def finish(
    classifier: Classifier, options: Mapping[str, Any], metrics: Mapping[str, Any], example: str
) -> None:
    """Writes `metrics.json`, and shows how to predict for `example`."""
    held = {"validation_examples": classifier._training["validation_examples"]}
    _runs.write_metrics(options["folder"], {**metrics, **held, "options": chosen(options)})
    print(printable(f"Saved in {options['folder']}. To predict:"))
    print(printable(f"  {program()} predict {shlex.quote(str(options['folder']))} {example}"))


def report(classifier: Classifier, data: Dataset[Texts], options: Mapping[str, Any]) -> None:
    """Tests the classifier, writes `metrics.json` and prints the scores, in process 0 alone.

    Args:
        classifier: Fitted on `data.train`, with `options`.
        data: A set of texts, as from `jn.datasets.ag_news`.
        options: The dict that `fit_options` gave.
    """
    if not distributed.is_writer():
        return
    outcome, rows = Outcome.of(classifier, data.test), len(data.train.texts)
    print(
        f"{headline('Test accuracy', outcome.scores)} ({data.name}, {trained_on(classifier, rows)})"
    )
    if data.name == "sample":
        print("This is the bundled model-written sample, not the real data set; see --data.")
    outcome.print_details()
    print()
    metrics = {"dataset": data.name, "train_examples": rows, **outcome.scores}
    finish(classifier, options, metrics, '"Oil prices rise as stocks slip"')
