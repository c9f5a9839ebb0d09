"""Scores of a classifier."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

MOST_CLASSES_IN_A_MATRIX = 256
COMMONEST = 10


def score(
    classes: Sequence[str], labels: Sequence[str], predicted: Sequence[str]
) -> dict[str, Any]:
    """Accuracy, macro F1, each class's scores (0 where undefined), and what is mistaken for what.

    A label that is not among `classes` joins them. Macro F1 is the mean over those classes that
    occur in `labels` or `predicted`, as in scikit-learn.
    """
    number = {name: i for i, name in enumerate(dict.fromkeys([*classes, *labels]))}
    true, guess = (np.array([number[name] for name in names]) for names in (labels, predicted))
    right, examples, guessed = (
        np.bincount(rows, minlength=len(number)) for rows in (true[true == guess], true, guess)
    )
    precision, recall = right / np.maximum(guessed, 1), right / np.maximum(examples, 1)
    f1 = 2 * right / np.maximum(examples + guessed, 1)
    mistakes = collections.Counter(p for p in zip(labels, predicted, strict=True) if p[0] != p[1])
    scores = {
        "test_examples": len(labels),
        "test_accuracy": float(right.sum() / len(labels)),
        "test_macro_f1": float(f1[examples + guessed > 0].mean()),
        "classes": {
            name: {
                "precision": precision[i],
                "recall": recall[i],
                "f1": f1[i],
                "examples": int(examples[i]),
            }
            for name, i in number.items()
        },
        "commonest_mistakes": [
            {"true": pair[0], "predicted": pair[1], "examples": count}
            for pair, count in mistakes.most_common(COMMONEST)
        ],
    }
    if len(number) <= MOST_CLASSES_IN_A_MATRIX:
        confusion = np.zeros((len(number), len(number)), int)
        np.add.at(confusion, (true, guess), 1)
        scores["confusion"] = confusion.tolist()  # a row for each true class
    return scores
