"""The rotation, and attention that updates its cache, against their definitions in float64."""

import functools

import jax
import numpy as np
import pytest

from jaxnets_kernels.ops.attention_cache import attend_with_cache
from jaxnets_kernels.ops.rotary import Rotation, rotate

from .cases import assert_close, every_backend, in_every_instruction_set, needs_native, normal
from .test_sharding import by_rows, every_mode, run


def rotation_of(size, pairs, interleaved=False):
    return Rotation(size, tuple((0.7 ** np.arange(pairs, dtype="f")).tolist()), interleaved)


def rotated(x, positions, rotation):
    """Multiplies by complex numbers. The angle itself is a float32, by definition."""
    heads, n = x.astype(float).reshape(*x.shape[:-1], -1, rotation.size), len(rotation.rates)
    angles = np.float32(positions)[..., None, None] * np.float32(rotation.rates)
    re, im = np.s_[: 2 * n : 2, 1 : 2 * n : 2] if rotation.interleaved else np.s_[:n, n : 2 * n]
    turned = (heads[..., re] + 1j * heads[..., im]) * np.exp(1j * angles.astype(float))
    heads[..., re], heads[..., im] = turned.real, turned.imag
    return heads.reshape(x.shape)


@every_backend
@pytest.mark.parametrize(
    ("rotation", "positions"),
    [
        (rotation_of(64, 32), np.arange(300, dtype=np.int32) * 50_021),
        (rotation_of(23, 9, True), np.arange(-7, 8, dtype=np.int16).reshape(3, 5)),
        (rotation_of(7, 1), np.uint32([2**31 + 5])),
    ],
)
def test_a_rotation_and_its_gradient(backend, rotation, positions):
    x = normal((3, positions.shape[-1], 2 * rotation.size))

    @jax.jit
    def both(x):
        y, pull_back = jax.vjp(lambda x: rotate(x, positions, rotation, backend), x)
        return y, *pull_back(x)

    for _ in in_every_instruction_set(backend):
        for found, sign in zip(both(x), (1, -1), strict=True):
            assert_close(found, rotated(x, sign * positions.astype(float), rotation))


def problem(time, counts, size=8, group=3, length=None, **given):
    """Returns the op's arrays and settings. Whatever is masked or unused holds NaN."""
    rows, length = len(counts), length or max(counts) + time + 3
    steps = [normal((rows, time, 2 * size * n), i) for i, n in enumerate((group, 1, 1))]
    count, random = np.int32(counts)[:, None, None], np.random.default_rng(0)
    kept = (random.random((rows, 1, length)) < 0.9) & (np.arange(length) < count)
    cache = [np.where(kept.mT, normal((rows, length, 2 * size), i), np.nan) for i in (3, 4)]
    settings = dict.fromkeys(["mask", "positions", "rotation", "window"])
    settings |= {"heads": 2 * group, "scale": size**-0.5, "quiet": False}
    return [*steps, *cache, kept, count], settings | given


def definition(arrays, *, mask, positions, rotation, window, heads, scale, quiet):
    query, key, value, keys, values, kept, count = map(np.array, arrays)
    (rows, time, features), size = query.shape, query.shape[-1] // heads
    if rotation:
        steps = count[:, 0] + np.arange(time) if positions is None else positions[..., 0]
        query, key = rotated(query, steps, rotation), rotated(key, steps, rotation)
    y, group = np.zeros((rows, time, heads, size)), features // key.shape[-1]
    for row, t in np.ndindex(rows, time):
        own = count.flat[row] + t
        keys[row, own], values[row, own] = key[row, t], value[row, t]
        kept[row, 0, own] = mask is None or mask[row, 0, t]
        seen = [j for j in range(own + 1) if kept[row, 0, j] and own - j < (window or np.inf)]
        k, v = (
            a[row, seen].reshape(len(seen), heads // group, size).repeat(group, 1).astype(float)
            for a in (keys, values)
        )
        e = np.exp(scale * (k * query[row, t].reshape(heads, size)).sum(-1, keepdims=True))
        y[row, t] = (e * v).sum(0) / (e.sum(0) + (1 if quiet else 1e-100))
    return [y.reshape(query.shape), keys, values, kept, count + time]


CASES = {
    "one token": problem(1, [700], 64, rotation=rotation_of(64, 32)),
    "rows of their own": problem(1, [0, 3, 97, 2100], 19, 1, quiet=True),
    "groups of seven": problem(2, [5, 40], 24, 7),
    "masked steps": problem(
        3,
        [0, 130],
        100,
        2,
        mask=np.array([[[0, 1, 1]], [[1, 0, 1]]], bool),
        rotation=rotation_of(100, 13, True),
        window=101,
    ),
    "a prompt": problem(
        70,
        [0, 300],
        mask=np.arange(140).reshape(2, 1, 70) > 4,
        rotation=rotation_of(8, 2),
        positions=np.arange(70, dtype=np.int32)[None, :, None] * 3,
        window=50,
    ),
    "to the last step": problem(5, [2], length=7, rotation=rotation_of(8, 4)),
}


@every_backend
@pytest.mark.parametrize("name", CASES)
def test_the_output_and_the_new_cache(backend, name):
    arrays, settings = CASES[name]
    program = jax.jit(functools.partial(attend_with_cache, **settings, backend=backend))
    expected = definition(arrays, **settings)
    for _ in in_every_instruction_set(backend):
        for found, wanted in zip(program(*arrays), expected, strict=True):
            assert_close(found, wanted.astype(float), "float32")


@every_backend
@pytest.mark.parametrize("time", [1, 4])
def test_only_the_rows_that_overflow_are_nan(backend, time):
    arrays, settings = problem(time, [6 - time, 7 - time, 50, -1], length=6, window=2)
    y = jax.jit(functools.partial(attend_with_cache, **settings, backend=backend))(*arrays)[0]
    assert_close(y[:1], definition([a[:1] for a in arrays], **settings)[0])
    assert np.isnan(y[1:]).all()


@needs_native
def test_a_row_decodes_to_the_same_bits_alone_and_in_a_batch():
    arrays, settings = CASES["rows of their own"]
    program = jax.jit(functools.partial(attend_with_cache, **settings))
    np.testing.assert_array_equal(program(*arrays)[0][2:3], program(*(a[2:3] for a in arrays))[0])


@needs_native
@every_mode
def test_rows_stay_sharded(mode):
    arrays, settings = problem(1, [0, 3, 9, 5], rotation=rotation_of(8, 4))
    sharded = [by_rows(array, mode) for array in arrays]
    with jax.set_mesh(sharded[0].sharding.mesh):
        found, text = run(functools.partial(attend_with_cache, **settings), *sharded)
    assert "jaxnets_cached_attention" in text
    assert_close(found[0], definition(arrays, **settings)[0])
