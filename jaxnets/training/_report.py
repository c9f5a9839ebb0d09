"""The scores of a test set: accuracy, each class's precision and recall, and the confusions."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

MOST_CLASSES_IN_A_MATRIX = 256
MOST_MISTAKES_LISTED = 10


def by_class(
    classes: Sequence[str], true: Sequence[str], guessed: Sequence[str], right: Sequence[str]
) -> tuple[dict[str, Any], float]:
    """Each class's scores (0 where undefined) and macro F1, from three lists of labels.

    `true` and `guessed` have every true and predicted label, and `right` the correct predictions.
    A true label that is not among `classes` joins them. Macro F1 is the mean over those classes
    that are true or guessed somewhere, as in scikit-learn.
    """
    examples, guesses, hits = map(collections.Counter, (true, guessed, right))
    each = {
        name: {
            "precision": hits[name] / max(guesses[name], 1),
            "recall": hits[name] / max(examples[name], 1),
            "f1": 2 * hits[name] / max(examples[name] + guesses[name], 1),
            "examples": examples[name],
        }
        for name in dict.fromkeys([*classes, *examples])
    }
    occurring = [of["f1"] for name, of in each.items() if examples[name] or guesses[name]]
    return each, float(np.mean(occurring or [0]))


def score(
    classes: Sequence[str], labels: Sequence[str], predicted: Sequence[str]
) -> dict[str, Any]:
    """Accuracy, what `by_class` gives, and what is mistaken for what."""
    pairs = collections.Counter(zip(labels, predicted, strict=True))
    right = [true for true, guess in zip(labels, predicted, strict=True) if true == guess]
    each, macro_f1 = by_class(classes, labels, predicted, right)
    mistakes = [(pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]]
    scores = {
        "test_examples": len(labels),
        "test_accuracy": len(right) / len(labels),
        "test_macro_f1": macro_f1,
        "classes": each,
        "commonest_mistakes": [
            {"true": pair[0], "predicted": pair[1], "examples": count}
            for pair, count in mistakes[:MOST_MISTAKES_LISTED]
        ],
    }
    if len(each) <= MOST_CLASSES_IN_A_MATRIX:  # a row for each true class
        scores["confusion"] = [[pairs[true, guess] for guess in each] for true in each]
    return scores
