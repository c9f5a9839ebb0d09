"""Tests a classifier or a regressor on labelled texts."""

import dataclasses
import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxnets.cli._scores import print_details, shortened
from jaxnets.text import Classifier, Regressor
from jaxnets.text._copies import find_copies
from jaxnets.text._tasks import Guesses
from jaxnets.text._tasks.score import score_regression
from jaxnets.text._texts import Text, are_pairs, halves

MOST_MISTAKES, _LONGEST_TEXT = 50, 300  # rows of mistakes.csv, and characters of each text


class Test(NamedTuple):
    """Labelled texts. Each has a number in `rows`, and where they are from several, a file."""

    texts: list[Text]
    labels: list[Any]
    rows: Sequence[Any] | None = None  # None for 1, 2 and so on
    files: Sequence[str] | None = None

    @property
    def sampled(self) -> range:
        return range(0, len(self.texts), max(1, len(self.texts) // 3))[:3]

    @property
    def distinct(self) -> int:
        return len(np.unique(find_copies(self.texts).near))

    def sample(self, i: int, answer: str, true: str) -> str:
        return f"{answer} (true: {true}): {shortened(' | '.join(halves(self.texts[i])), 62)}"

    def mistakes(self, header: list[str], worst: dict[int, list[Any]]) -> list[list[Any]]:
        """Returns the rows of mistakes.csv, given the first cells for each of the `worst` texts."""
        header = [*header, "text", *["second_text"] * are_pairs(self.texts), "row"]
        table: list[list[Any]] = [header + ["file"] * bool(self.files)]
        for i, cells in worst.items():
            texts = [half[:_LONGEST_TEXT] for half in halves(self.texts[i])]
            place = [self.rows[i] if self.rows else i + 1, *([self.files[i]] if self.files else [])]
            table.append([*cells, *texts, *place])
        return table


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The results of a test. They hold no reference to the model, so that can be freed."""

    scores: dict[str, Any]
    samples: list[str]
    mistakes: list[list[Any]]  # with a header

    @classmethod
    def of(cls, model: Classifier | Regressor, test: Test) -> "Outcome":
        return _of_scores(model, test) if isinstance(model, Regressor) else _of_labels(model, test)

    def print_details(self) -> None:
        print_details(self.scores)
        print("\nSample predictions", *self.samples, sep="\n  ")


def _of_scores(regressor: Regressor, test: Test) -> Outcome:
    true, found = np.array(test.labels), regressor.predict(test.texts)
    errors = np.abs(found - true)
    worst = {
        i: [np.float32(errors[i]), found[i], test.labels[i]]
        for i in np.argsort(-errors, kind="stable")[:MOST_MISTAKES].tolist()
    }
    return Outcome(
        score_regression(true, found.astype(float), test.distinct),
        [test.sample(i, f"{found[i]:.4g}", f"{true[i]:g}") for i in test.sampled],
        test.mistakes(["error", "predicted", "score"], worst),
    )


def _joined(labels: str | Sequence[str]) -> str:
    return labels if isinstance(labels, str) else ", ".join(labels)


def _of_labels(classifier: Classifier, test: Test) -> Outcome:
    task, names, guesses = classifier._task, classifier._names, Guesses([], [], [], [])
    places = {name: i for i, name in enumerate(names)}
    wrong: list[tuple[float, int]] = []  # the highest probability of a wrong label, and the row
    for probabilities in map(task.probabilities, classifier._logits(test.texts)):
        first = len(guesses.labels)
        guesses.labels.extend([names[i] for i in own] for own in task.choose(probabilities))
        guesses.likeliest.extend(names[i] for i in probabilities.argmax(-1).tolist())
        guesses.confidence.extend(probabilities.max(-1).tolist())
        some = test.texts[first : len(guesses.labels)]
        guesses.is_known.extend(classifier._is_sure(some, probabilities, 0).tolist())
        for row, own in enumerate(probabilities, first):
            true = test.labels[row] if classifier.multi_label else [test.labels[row]]
            if {*true} != {*guesses.labels[row]}:
                others = np.delete(own, [places[name] for name in true if name in places])
                wrong.append((float(others.max(initial=0)), row))

    def sample(i: int) -> str:
        predicted, true = (shortened(_joined(own[i]), 40) for own in (guesses.labels, test.labels))
        return test.sample(i, f"{predicted or '(none)'} {guesses.confidence[i]:.0%}", true)

    worst = {
        i: [round(confidence, 4), _joined(guesses.labels[i]), _joined(test.labels[i])]
        for confidence, i in heapq.nlargest(MOST_MISTAKES, wrong)
    }
    return Outcome(
        task.scores(names, test.labels, guesses, test.distinct),
        list(map(sample, test.sampled)),
        test.mistakes(["confidence", "predicted", "label"], worst),
    )
