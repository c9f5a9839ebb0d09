"""What a training command measures and prints."""

import dataclasses
import heapq
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxnets import _runs
from jaxnets._errors import notice, printable
from jaxnets.cli._advice import advise
from jaxnets.cli._scores import headline, print_by_class, print_context, shortened
from jaxnets.cli._shell import program
from jaxnets.cli._training import deciding_options
from jaxnets.datasets._dataset import Dataset, Texts
from jaxnets.text import Classifier
from jaxnets.text._copies import find_copies
from jaxnets.text._examples import as_named
from jaxnets.text._running import as_texts
from jaxnets.text._seen import count_seen
from jaxnets.text._tasks import Guesses
from jaxnets.training import distributed

MOST_MISTAKES, _LONGEST_TEXT = 50, 300  # rows of mistakes.csv, and characters of each text


class Mistake(NamedTuple):
    confidence: float  # the highest probability of a label that the row does not have
    predicted: str
    label: str
    text: str


def _joined(labels: str | Sequence[str]) -> str:
    return labels if isinstance(labels, str) else ", ".join(labels)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The results of a test. They hold no reference to the classifier, so that can be freed."""

    scores: dict[str, Any]
    samples: list[str]
    mistakes: list[Mistake]

    @classmethod
    def of(cls, classifier: Classifier, test: Texts) -> "Outcome":
        task, names, guesses = classifier._task, classifier._names, Guesses([], [], [])
        places = {name: i for i, name in enumerate(names)}
        wrong: list[tuple[float, int]] = []  # confidence and row
        for probabilities in map(task.probabilities, classifier._logits(test.texts)):
            first = len(guesses.labels)
            guesses.labels.extend([names[i] for i in own] for own in task.choose(probabilities))
            guesses.likeliest.extend(names[i] for i in probabilities.argmax(-1).tolist())
            guesses.confidence.extend(probabilities.max(-1).tolist())
            for row, own in enumerate(probabilities, first):
                true = test.labels[row] if classifier.multi_label else [test.labels[row]]
                if {*true} != {*guesses.labels[row]}:
                    others = np.delete(own, [places[name] for name in true if name in places])
                    wrong.append((float(others.max(initial=0)), row))

        def described(confidence: float, row: int) -> Mistake:
            predicted, label = _joined(guesses.labels[row]), _joined(test.labels[row])
            return Mistake(round(confidence, 4), predicted, label, test.texts[row][:_LONGEST_TEXT])

        rows = range(0, len(test.texts), max(1, len(test.texts) // 3))[:3]
        samples = [
            f"{shortened(one.predicted or '(none)', 40)} {guesses.confidence[row]:.0%} "
            f"(true: {shortened(one.label, 40)}): {shortened(one.text, 62)}"
            for row in rows
            for one in [described(0, row)]
        ]
        distinct = len(np.unique(find_copies(test.texts).near))
        worst = [described(*pair) for pair in heapq.nlargest(MOST_MISTAKES, wrong)]
        return cls(task.scores(names, test.labels, guesses, distinct), samples, worst)

    def print_details(self) -> None:
        print_context(self.scores)
        print_by_class(self.scores)
        print("\nSample predictions", *self.samples, sep="\n  ")


def mention_shared(name: str, shared: int, total: int, is_estimate: bool = False) -> None:
    if shared:
        share = f"{shared / total:.0%}" if 100 * shared >= total else "under 1%"
        notice(
            f"{name}: {'about ' * is_estimate}{shared:,} of {total:,} test texts ({share}) are "
            "also in training, or are near copies of texts there; new texts may score lower."
        )


def check_overlap(classifier: Classifier, texts: Sequence[str], name: str) -> dict[str, int]:
    """Counts and mentions the test texts that were trained on, if the run has a record of those."""
    if not (seen := classifier._training.get("seen")):
        return {}
    mention_shared(name, shared := count_seen(seen, texts), len(texts), seen["share"] < 1)
    return {"shared_examples": shared}


def trained_on(classifier: Classifier, rows: int) -> str:
    held = classifier._training["validation_examples"]
    return f"trained on {rows - held:,}" + (f" and validated on {held:,}" if held else "")


def write_results(
    classifier: Classifier,
    options: Mapping[str, Any],
    metrics: Mapping[str, Any],
    outcome: Outcome | None,
) -> None:
    """Writes the scores and mistakes. Call it before printing, which raises under `| head`."""
    folder, held = options["folder"], classifier._training["validation_examples"]
    scores = outcome.scores if outcome else {"test_examples": 0, "test_accuracy": None}
    more = {"validation_examples": held, "options": deciding_options(options)}
    _runs.write_metrics(folder, {**metrics, **scores, **more})
    if outcome:
        _runs.write_mistakes(folder, [Mistake._fields, *outcome.mistakes])


def print_next_steps(
    options: Mapping[str, Any], texts: Sequence[str], outcome: Outcome | None, example: str
) -> None:
    """Prints where the run is, and the command that predicts for `example`."""
    folder = options["folder"]
    print()
    if outcome and outcome.mistakes:
        path = Path(folder, _runs.MISTAKES)
        print(printable(f"The most confident mistakes, often wrong labels, are in {path}."))
    if advice := advise(options, texts, outcome.scores if outcome else None):
        print(advice)
    print(printable(f"Saved in {folder}. To predict:"))
    print(printable(f"  {program()} predict {shlex.quote(str(folder))} {example}"))


def report(classifier: Classifier, data: Dataset[Texts], options: Mapping[str, Any]) -> None:
    """Tests the classifier, writes `metrics.json` and prints the scores, in process 0 alone.

    Args:
        classifier: Fitted on `data.train`, with `options`.
        data: A set of texts, as from `jn.datasets.ag_news`. Any object will do that has a `name`,
            and `train` and `test` as pairs `(texts, labels)`.
        options: The dict that `fit_options` gave.
    """
    if not distributed.is_writer():
        return
    test = Texts(*as_named(*data.test, classifier._names, classifier.multi_label))
    outcome, rows = Outcome.of(classifier, test), len(data.train[0])
    metrics = {"dataset": data.name, "train_examples": rows}
    metrics |= check_overlap(classifier, test.texts, data.name)
    write_results(classifier, options, metrics, outcome)
    print(f"{headline('Test', outcome.scores)} ({data.name}, {trained_on(classifier, rows)})")
    if data.name == "sample":
        print("This is the bundled model-written sample, not the real data set; see --data.")
    outcome.print_details()
    print_next_steps(options, as_texts(data.train[0]), outcome, '"Oil prices rise as stocks slip"')
