"""The bag classifier's step, against its gradient worked out by hand in float64."""

import jax
import numpy as np
import pytest

from jaxnets_kernels.native import library
from jaxnets_kernels.native.threads import usable_cores
from jaxnets_kernels.ops.bag import Bags, Learnt, Settings, bag_step

from .cases import (
    assert_close,
    every_backend,
    in_every_instruction_set,
    log_softmax,
    needs_native,
    normal,
)

COUNT = 9
SETTINGS = Settings(above=1.5, below=-0.5, hinges=0.25, exclusive=True, peak=0.6, steps=8)


def problem(rows, classes, chunks, seed=0):
    """Some ids, owners and labels are out of range, and some bags are empty or have no weight."""
    random = np.random.default_rng(seed)
    arrays = normal((rows, classes), seed), normal((rows, 1), 3) ** 2 + 1, normal((1, classes), 4)
    bags = Bags(
        normal((rows, 1), seed + 1),
        random.integers(-2, rows + 2, (chunks, 16), np.int32),
        random.choice(np.int32([-1, 0, 1, 2, 3, 5, 8, 9]), (chunks, 1)),
        np.int32([random.permutation(classes + 2)[:2] - 1 for _ in range(COUNT)]),
        np.float32([[i % 4 * 1.5] for i in range(COUNT)]),
        normal((1, classes), 5) ** 2,
    )
    return Learnt(*arrays, np.float32([[2]]), np.int32([[2]])), bags


def defined(before, bags, settings=SETTINGS):
    matrix, squares = np.zeros((COUNT, len(before.table))), np.zeros((COUNT, 1))
    for (chunk, _), row in np.ndenumerate(bags.ids):
        if 0 <= row < len(before.table) and 0 <= (bag := bags.owners[chunk, 0]) < COUNT:
            matrix[bag, row] += bags.idf[row, 0]
            squares[bag] += bags.idf[row, 0] ** 2
    matrix /= np.where(squares, squares, 1) ** 0.5
    logits, shares = (
        matrix @ before.table + before.bias,
        bags.weights / np.count_nonzero(bags.weights),
    )
    has = (bags.labels[:, :, None] == np.arange(before.bias.size)).any(1)
    misses = np.where(has, (logits - 1.5).clip(None, 0), (logits + 0.5).clip(0))
    factors, logs = 0.25 * np.where(has, bags.class_weights, 1), log_softmax(logits, -1)
    losses, slopes = factors * misses**2, 2 * factors * misses
    if settings.exclusive:
        losses, slopes = losses - has * logs, slopes + has.sum(1)[:, None] * np.exp(logs) - has
    if settings.regression:
        losses, slopes = (logits - bags.labels) ** 2 / 2, logits - bags.labels
    gradients, after = (matrix.T @ (shares * slopes), (shares * slopes).sum(0)[None]), []
    for (array, sums), gradient in zip((before[:2], before[2:4]), gradients, strict=True):
        sums = sums + (gradient**2).sum(1, keepdims=True)
        after += array - 0.45 * gradient / sums**0.5, sums
    mean = np.average(losses.sum(1), weights=bags.weights[:, 0])
    return [*after, np.array([[3]]), np.array([[mean, bags.weights.sum(), 6]])]


def check(found, expected):
    for got, wanted in zip(jax.tree.leaves(found), expected, strict=True):
        assert_close(got, wanted, "float32", slack=10)


@every_backend
@pytest.mark.parametrize("exclusive", [True, False])
@pytest.mark.parametrize(
    "shape",
    [(1, 2, 3), (5, 1, 1), (7, 2, 0), (40, 3, 9), (900, 4, 1500), (300, 16, 40), (70, 37, 600)],
)
def test_against_the_definition(backend, shape, exclusive):
    given = *problem(*shape), SETTINGS._replace(exclusive=exclusive)
    expected = defined(*given)
    for _ in in_every_instruction_set(backend):
        check(bag_step(*given, backend), expected)


@every_backend
@pytest.mark.parametrize("shape", [(5, 1, 1), (900, 1, 1500), (40, 3, 9)])
def test_a_regression(backend, shape):
    before, bags = problem(*shape)
    given = before, bags._replace(labels=normal((COUNT, 1))), SETTINGS._replace(regression=True)
    check(bag_step(*given, backend), defined(*given))


@every_backend
def test_each_of_a_batch_is_its_own_problem(backend):
    problems = [problem(30, 6, 8, seed) for seed in range(3)]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *problems)
    found = jax.vmap(lambda *given: bag_step(*given, SETTINGS, backend))(*stacked)
    check(found, map(np.stack, zip(*(defined(*one) for one in problems), strict=True)))


@every_backend
def test_what_is_given_stays_as_it_was_and_a_nan_shows(backend):
    before, bags = problem(30, 4, 8)
    on_device = jax.device_put(jax.tree.map(np.copy, before))
    jax.block_until_ready(bag_step(on_device, bags, SETTINGS, backend))
    np.testing.assert_equal(jax.device_get(on_device), before)
    before.bias[0, 1] = np.nan
    assert np.isnan(bag_step(before, bags, SETTINGS._replace(exclusive=False), backend)[1][0, 0])


@needs_native
def test_the_number_of_threads_changes_no_bit():
    given = *problem(3000, 20, 4000), SETTINGS, "native"
    shared = jax.device_get(bag_step(*given))
    library.required().jaxnets_limit_threads(1)
    try:
        np.testing.assert_equal(jax.device_get(bag_step(*given)), shared)
    finally:
        library.required().jaxnets_limit_threads(usable_cores())
