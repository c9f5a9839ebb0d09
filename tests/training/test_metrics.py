import numpy as np
import pytest
from sklearn import metrics

from jaxnets.training._report import score


def test_scores_of_a_worked_example():
    assert score("abcd", labels="aaaabc", predicted="aaabba") == {
        "test_examples": 6,
        "test_accuracy": 4 / 6,
        "test_macro_f1": pytest.approx((3 / 4 + 2 / 3 + 0) / 3),
        "classes": {
            "a": {"precision": 3 / 4, "recall": 3 / 4, "f1": 3 / 4, "examples": 4},
            "b": {"precision": 1 / 2, "recall": 1, "f1": 2 / 3, "examples": 1},
            "c": {"precision": 0, "recall": 0, "f1": 0, "examples": 1},
            "d": {"precision": 0, "recall": 0, "f1": 0, "examples": 0},
        },
        "commonest_mistakes": [
            {"true": "a", "predicted": "b", "examples": 1},
            {"true": "c", "predicted": "a", "examples": 1},
        ],
        "confusion": [[3, 1, 0, 0], [0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]],
    }


def test_macro_f1_with_rare_absent_and_unknown_classes():
    random = np.random.default_rng(0)
    true = random.integers(0, 310, 500)
    guess = np.where(random.random(500) < 0.6, true, random.integers(0, 300, 500)) % 300
    scores = score([str(i) for i in range(300)], true.astype(str), guess.astype(str))
    assert scores["test_macro_f1"] == pytest.approx(metrics.f1_score(true, guess, average="macro"))
    assert "confusion" not in scores
