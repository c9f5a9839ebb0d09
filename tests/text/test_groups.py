"""Groups that the user names stay on one side of every split."""

import numpy as np
import pytest

import jaxnets as jn
from jaxnets.text import Classifier
from jaxnets.text._examples import TrainingSet


def customers(count=60, rows=8, seed=0):
    """A customer's texts have their name and one label, and nothing else says what that is."""
    random = np.random.default_rng(seed)
    names = ["".join(random.choice(list("abcdefghijklmnopqrstuvwxyz"), 8)) for _ in range(count)]
    words = ["".join(random.choice(list("abcdefghijklmnopqrstuvwxyz"), 5)) for _ in range(500)]
    groups = random.permutation(np.arange(count).repeat(rows))
    texts = [f"{names[group]} {' '.join(random.choice(words, 6))}" for group in groups]
    return texts, (groups % 2).tolist(), [names[group] for group in groups]


def data_of(texts, labels, groups):
    return TrainingSet.of(texts, labels, None, None, None, None, groups)


@pytest.mark.parametrize(("count", "rows"), [(60, 8), (4, 100)])
def test_no_split_separates_a_group(count, rows):
    texts, labels, groups = customers(count, rows)
    data, groups = data_of(texts, labels, groups), np.array(groups)
    splits = [np.flatnonzero(data.hold_out(80, "near")), *data.folds()]
    assert len(splits) > 4
    assert 70 < len(splits[0]) <= 100
    for held in splits:
        assert {*groups[held]}.isdisjoint(np.delete(groups, held))


def test_copies_stay_together_too_unless_they_chain_everyone():
    texts, labels, groups = customers()
    texts[groups.index(groups[0])] = texts[other := labels.index(1 - labels[0])]
    for held in data_of(texts, labels, groups).folds():
        assert (0 in held) == (other in held)
    everyone = list(dict.fromkeys(groups))
    data = data_of(texts + ["Thank you"] * 60, labels + [0] * 60, groups + everyone)
    assert 90 < data.hold_out(100, "near").sum() <= 100


def test_a_class_keeps_a_group_and_a_row_with_no_group_is_alone():
    texts, labels, groups = customers(10, 10)
    labels = [
        2 if group == groups[0] else label for group, label in zip(groups, labels, strict=True)
    ]
    for seed in range(10):
        assert 2 not in np.array(labels)[data_of(texts, labels, groups).hold_out(50, "near", seed)]
    assert (
        data_of(texts, labels, [None, "", float("nan"), " "] * 25).hold_out(13, "near").sum() == 13
    )
    with pytest.raises(jn.InputError, match="groups: expected one for each of 100 texts"):
        data_of(texts, labels, groups[1:])


@pytest.mark.slow
def test_calibration_does_not_trust_what_holds_for_no_new_customer():
    texts, labels, groups = customers()
    plain, grouped = (Classifier.fit(texts, labels, groups=own) for own in (None, groups))
    assert grouped.probabilities(texts).max(1).mean() < 0.7
    assert plain.probabilities(texts).max(1).mean() > 0.9
