import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from jaxnets.text._batching import buckets
from jaxnets.text._batching.buckets import LabelledSequences, Sequences, choose_lengths
from jaxnets.text._examples import TrainingSet
from jaxnets.text._recipes import networks
from jaxnets.text._recipes.options import Options

some_lengths = st.lists(st.integers(1, 70), min_size=1, max_size=60).map(np.array)


def sequences(lengths):
    """Text i is `i + 1`, repeated."""
    ids = np.repeat(np.arange(1, len(lengths) + 1, dtype=np.int32), lengths)
    return Sequences(ids, np.cumsum([0, *lengths]), max(70, *lengths))


def epoch(lengths, size, seed=0, **options):
    rows, chosen = np.arange(len(lengths)), choose_lengths(lengths, size, **options)
    examples = LabelledSequences(sequences(lengths), rows, rows, chosen)
    return [examples.batch(own, size) for own in examples.order(np.random.default_rng(seed), size)]


@given(some_lengths, st.integers(1, 9))
def test_an_epoch_has_each_text_once_and_whole(lengths, size):
    batches = epoch(lengths, size)
    assert len(batches) == -(-len(lengths) // size)
    assert len({batch.x.shape for batch in batches}) <= buckets.MOST_SHAPES
    assert sorted(row for batch in batches for row in batch.y[batch.weights]) == [
        *range(len(lengths))
    ]
    for batch in batches:
        assert_array_equal(batch.mask.sum(1), lengths[batch.y] * batch.weights)
        assert_array_equal(batch.x, batch.mask * (batch.y[:, None] + 1))


@given(some_lengths, st.integers(1, 3))
def test_no_other_lengths_as_few_pad_less(lengths, most):
    def tokens(chosen):
        return np.array(chosen)[np.searchsorted(chosen, lengths)].sum()

    chosen, (*shorter, longest) = choose_lengths(lengths, 1, most), np.unique(lengths)
    others = itertools.combinations(shorter, len(chosen) - 1)
    assert len(chosen) <= most
    assert tokens(chosen) == min(tokens([*other, longest]) for other in others)


def test_news_like_lengths_leave_under_a_tenth_of_padding_in_shuffled_batches():
    lengths = np.random.default_rng(0).lognormal(4, 0.35, 20_000).clip(1, 256).astype(int)
    batches = epoch(lengths, 32)
    assert lengths.sum() > 0.9 * sum(batch.x.size for batch in batches)
    widths = [batch.x.shape[1] for batch in batches]
    assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 0.15
    members = [{frozenset(b.y) for b in own} for own in (batches, epoch(lengths, 32, seed=1))]
    assert not members[0] & members[1]


@given(some_lengths)
def test_batches_for_prediction(lengths):
    batches = list(sequences(lengths).batches(1000, 32))
    assert sorted(row for rows, _, _ in batches for row in rows) == [*range(len(lengths))]
    for rows, ids, mask in batches:
        assert ids.shape[1] in (32, 48, 64, 70)
        assert ids.size <= 1000
        assert_array_equal(ids[: len(rows)], mask[: len(rows)] * (rows[:, None] + 1))
        assert mask.sum() == lengths[rows].sum()


@pytest.mark.parametrize(
    ("lengths", "shapes"),
    [
        ([8192] + [20] * 255, [(1, 8192), (256, 32)]),
        ([20] * 5, [(8, 32)]),
        ([500] * 70, [(64, 512), (16, 512)]),
        ([40_000, 9000], [(1, 40_000), (1, 12_288)]),
    ],
)
def test_a_batch_for_prediction_keeps_to_its_budget(lengths, shapes):
    given = dataclasses.replace(sequences(np.array(lengths)), max_length=40_000)
    assert [ids.shape for _, ids, _ in given.batches(1 << 15, 256)] == shapes


def test_the_held_out_rows_follow_the_classes_even_in_a_sorted_file():
    def hold_out(labels, distinct=10**6, **options):
        texts = [str(i % distinct) for i in range(len(labels))]
        data = TrainingSet.of(texts, labels, None, None, None, None)
        return networks.hold_out(data, Options("lstm", **options))

    labels = np.repeat([0, 1, 2, 3], [1, 6000, 3000, 999])
    assert_array_equal(np.bincount(labels[hold_out(labels)]), [0, 300, 150, 49])
    assert not hold_out(labels[::11]).any()
    assert [hold_out(np.arange(n) % 2).sum() for n in (1000, 7000, 200_000)] == [100, 500, 5000]
    # These are the rows that the first release held out, whose unfinished runs depend on them.
    rows = np.flatnonzero(hold_out(np.arange(2400) % 3, distinct=9, saved_defaults=None))
    assert (len(rows), rows.sum()) == (120, 136773)
