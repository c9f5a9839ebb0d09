"""Packing and quantising, from arrays that lie in memory in any way."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from jaxnets_kernels.formats import FORMATS, column_moments, quantize_columns, quantize_rows
from jaxnets_kernels.native import library
from jaxnets_kernels.ops.packing import pack, take_columns

from .cases import assert_close, in_every_instruction_set, needs_native, normal
from .test_sharding import every_mode, run, shard

every_format = pytest.mark.parametrize("name", FORMATS)
SHAPES = [(1, 1), (0, 3), (3, 0), (8, 16), (17, 5), (2, 33), (131, 150), (601, 1030)]


def weight_in(name, shape):
    weight = normal(shape) * 40
    return weight.clip(-128, 127).astype(FORMATS[name].dtype)


def views_of(weight):
    """Yields arrays equal to `weight`: transposed, sliced, reversed, unaligned and read-only."""
    yield weight
    yield weight.T.copy().T
    yield np.tile(weight, (1, 2))[:, weight.shape[1] :]
    yield np.tile(weight.T, (2, 2)).copy().T[len(weight) :, weight.shape[1] :]
    yield weight[::-1].copy()[::-1]
    yield np.repeat(weight, 2, 1)[:, ::2]
    yield (
        np.frombuffer(b" " + weight.tobytes(), np.uint8)[1:]
        .view(weight.dtype)
        .reshape(weight.shape)
    )


@needs_native
@every_format
@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernel_packs_as_the_layout_says_and_unpacking_undoes_it(name, shape):
    weight = weight_in(name, shape)
    expected = jax.jit(pack(weight).layout.pack)(weight)
    for _ in in_every_instruction_set("native"):
        for view in views_of(weight):
            assert_array_equal((packed := pack(view)).data, expected, strict=True)
    assert_array_equal(jax.jit(pack)(weight).data, expected)
    assert (packed.shape, packed.dtype) == (shape, weight.dtype)
    assert_array_equal(restored := packed.unpack(), weight, strict=True)
    assert restored.flags.c_contiguous
    assert not np.may_share_memory(restored, packed.data)


@needs_native
def test_jax_takes_a_packed_weight_without_a_copy():
    packed = pack(normal((40, 50)))
    placed = jax.device_put(packed, jax.devices("cpu")[0])
    assert placed.data.unsafe_buffer_pointer() == packed.data.ctypes.data


@needs_native
def test_a_widened_weight_is_narrowed_only_if_that_is_exact():
    narrow = normal((37, 21), dtype="bfloat16")
    wide = narrow.astype(np.float32)
    for view in views_of(wide):
        assert_array_equal((packed := pack(view, narrow=True)).data, pack(narrow).data)
    assert_array_equal(packed.unpack(), wide, strict=True)
    assert pack(wide).dtype == np.float32
    wide[-1, -1] = 1 + 2**-8
    assert_array_equal(pack(wide, narrow=True).unpack(), wide)


@needs_native
@every_format
def test_columns_are_taken_from_a_packed_weight(name):
    weight = weight_in(name, (13, 300))
    expected = weight.T.astype(np.int8 if name == "int8" else np.float32)
    for ids in np.int32([[0, 299], [-5, 300], [16, 47]]), np.uint8([255, 3]), np.int32([]):
        taken = take_columns(pack(weight), ids)
        assert_array_equal(taken, expected.take(ids, 0, mode="clip"), strict=True)


@needs_native
@every_mode
def test_columns_are_taken_by_sharded_ids(mode):
    weight, ids = weight_in("bfloat16", (13, 40)), np.arange(48, dtype=np.int32).reshape(16, 3) % 40
    sharded = shard(ids, mode, ("a", "b"))
    with jax.set_mesh(sharded.sharding.mesh):
        taken, _ = run(take_columns, shard(pack(weight), mode), sharded)
    assert_array_equal(taken, weight.T.astype(np.float32)[ids])


@settings(max_examples=40)
@given(st.integers(1, 40), st.integers(0, 99), st.sampled_from([1, 3, 0]))
def test_rounded_weights_are_near_and_cannot_saturate(inputs, seed, power):
    weight = normal((inputs, 6), seed) ** power * np.float32([1, -1, 0, 1e-30, 1e30, 3])
    values, scale = quantize_columns(weight)
    assert (np.abs(values * scale.astype(float) - weight) <= 0.5001 * scale).all()
    assert (scale <= np.maximum(np.abs(weight).max(0) / 31, 2e-38)).all()
    for first in (k for k in range(inputs) if k % 8 in (0, 2)):
        four = values[[k for k in first + np.array([0, 1, 4, 5]) if k < inputs]].astype(int)
        assert 255 * np.maximum(four.clip(0).sum(0), -four.clip(None, 0).sum(0)).max() < 2**15
    values, scale = quantize_rows(weight.T)
    assert (
        np.abs(values * scale[:, None].astype(float) - weight.T) <= 0.5001 * scale[:, None]
    ).all()


def quantized(weight):
    moments = column_moments(weight)
    return (
        *quantize_columns(weight),
        *quantize_rows(weight),
        *quantize_rows(weight, moments),
        *moments,
    )


@needs_native
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
@pytest.mark.parametrize("shape", [(1, 1), (17, 5), (2, 33), (131, 600)])
def test_the_library_quantizes_exactly_as_numpy_does(dtype, shape, monkeypatch):
    weight = normal(shape, dtype=dtype)
    with monkeypatch.context() as patch:
        patch.setattr(library, "library", lambda: None)
        expected = quantized(weight)
    assert_close(expected[-1], weight.astype(float).std(0))
    for _ in in_every_instruction_set("native"):
        for view in views_of(weight):
            for pair in zip(quantized(view), expected, strict=True):
                assert_array_equal(*pair, strict=True)


@pytest.mark.parametrize("has_library", [False, pytest.param(True, marks=needs_native)])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_shows_in_its_scale(has_library, value, monkeypatch):
    if not has_library:
        monkeypatch.setattr(library, "library", lambda: None)
    for row, column in (0, 0), (20, 34), (11, 17):
        weight = normal((21, 35))
        weight[row, column] = value
        assert np.flatnonzero(~np.isfinite(quantize_columns(weight)[1])) == [column]
        assert np.flatnonzero(~np.isfinite(quantize_rows(weight)[1])) == [row]
        assert not np.isfinite(quantize_rows(weight, column_moments(weight))[1]).all()
