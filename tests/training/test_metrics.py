from jaxnets.training.metrics import score


def test_scores_of_a_worked_example():
    assert score("abcd", labels="aaaabc", predicted="aaabba") == {
        "test_examples": 6,
        "test_accuracy": 4 / 6,
        "classes": {
            "a": {"precision": 3 / 4, "recall": 3 / 4, "examples": 4},
            "b": {"precision": 1 / 2, "recall": 1, "examples": 1},
            "c": {"precision": 0, "recall": 0, "examples": 1},
            "d": {"precision": 0, "recall": 0, "examples": 0},
        },
        "confusion": [[3, 1, 0, 0], [0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]],
    }
