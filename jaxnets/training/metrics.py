"""Scores of a classifier."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def score(
    classes: Sequence[str], labels: Sequence[str], predicted: Sequence[str]
) -> dict[str, Any]:
    """Accuracy, each class's precision and recall (0 where undefined), and the confusion matrix."""
    number = {name: i for i, name in enumerate(classes)}
    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, ([number[c] for c in labels], [number[c] for c in predicted]), 1)
    right, examples = confusion.diagonal(), confusion.sum(1)
    precision, recall = right / np.maximum(confusion.sum(0), 1), right / np.maximum(examples, 1)
    return {
        "test_examples": len(labels),
        "test_accuracy": float(right.sum() / len(labels)),
        "classes": {
            name: {"precision": precision[i], "recall": recall[i], "examples": int(examples[i])}
            for name, i in number.items()
        },
        "confusion": confusion.tolist(),  # a row for each true class
    }
