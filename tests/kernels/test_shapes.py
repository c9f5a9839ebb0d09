"""Values over shapes, axes, masks and dtypes, in every instruction set that the machine has."""

import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnets_kernels as kernels

from .cases import (
    BY_NAME,
    CASES,
    assert_close,
    every_backend,
    every_case,
    in_every_instruction_set,
    needs_native,
    normal,
)


def check(case, backend, *inputs):
    """Checks (x, axis, where) inputs, all in one program."""

    @jax.jit
    def run(xs, masks):
        triples = zip(xs, (axis for _, axis, _ in inputs), masks, strict=True)
        return [case(*triple, backend=backend) for triple in triples]

    xs, _, masks = zip(*inputs, strict=True)
    expected = [case.expected(*triple) for triple in inputs]
    for _ in in_every_instruction_set(backend):
        for y, value, x in zip(run(xs, masks), expected, xs, strict=True):
            assert y.dtype == x.dtype
            assert_close(y, value, slack=case.slack * (1 if y.size > 4 else 30))


def mask_for(case, shape):
    return normal(shape, 5) > -0.5 if case.takes_mask else None


@needs_native
@every_case
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_widths_around_the_vector_length(case, dtype):
    widths = [1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 257, 1025]
    inputs = [(normal((21, width), width, dtype), -1, None) for width in widths]
    if case.any_axis:
        inputs += [(x, 0, None) for x, _, _ in inputs]
    inputs += [(x, axis, mask_for(case, x.shape)) for x, axis, _ in inputs[::3]]
    check(case, "native", *inputs)


@needs_native
@every_case
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2, 300_007), 1), ((30_001, 11), 1), ((70_001, 3), 0), ((301, 2051), 0), ((9, 500, 70), 1)],
    ids=["wide-rows", "narrow-rows", "few-columns", "many-columns", "middle-axis"],
)
def test_shapes_that_are_shared_among_threads(case, shape, axis):
    x, axis = normal(shape), axis if case.any_axis else -1
    check(case, "native", (x, axis, None), (x, axis, mask_for(case, shape)))


@needs_native
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "smoothed_cross_entropy", "layer_norm"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(5, 3), (37, 21), (2001, 130), (2, 140_001)])
def test_backward_kernels(name, dtype, shape):
    case, x, direction = BY_NAME[name], normal(shape, 0, dtype), normal(shape, 1)
    g = normal(case.expected(x).shape, 2, dtype)
    pull = jax.jit(lambda x, g: jax.vjp(functools.partial(case, backend="native"), x)[1](g)[0])
    expected = (case.slope(x, direction) * g.astype(float)).reshape(len(x), -1).sum(1)
    for _ in in_every_instruction_set("native"):
        actual = (np.asarray(pull(x, g), float) * direction).sum(1)
        assert_close(actual, expected, dtype, slack=5)


@st.composite
def inputs(draw, dtypes):
    case = draw(st.sampled_from(CASES))
    shape = draw(st.lists(st.integers(1, 5) | st.integers(1, 21), min_size=1, max_size=4))
    axis, where = -1, None
    if case.any_axis:
        some = st.sets(st.integers(0, len(shape) - 1)).map(tuple)
        axis = draw(st.integers(-len(shape), len(shape) - 1) | some | st.none())
    if case.takes_mask and draw(st.booleans()):
        mask_shape = [draw(st.sampled_from([size, 1])) for size in shape]
        where = mask_for(case, mask_shape[draw(st.integers(0, len(shape) - 1)) :])
    return case, (
        normal(shape, draw(st.integers(0, 9)), draw(st.sampled_from(dtypes))),
        axis,
        where,
    )


@needs_native
@settings(max_examples=300)
@given(inputs(["float32", "bfloat16"]))
def test_native_on_any_shape(drawn):
    check(drawn[0], "native", drawn[1])


@settings(max_examples=80)
@given(inputs(["float32", "bfloat16", "float16", "float64"]), st.sampled_from(["xla", None]))
def test_the_others_on_any_shape(drawn, backend):
    with jax.enable_x64(drawn[1][0].dtype == np.float64):
        check(drawn[0], backend, drawn[1])


@every_backend
@every_case
@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
def test_empty_arrays(case, backend, shape):
    x = np.zeros(shape, np.float32)
    if shape[-1] == 0 and case.name in ("max", "cross_entropy", "smoothed_cross_entropy"):
        with pytest.raises(ValueError, match=r"expected .*got \(3, 0\)"):
            case(x, backend=backend)
    elif shape[-1] == 0 and case.name.endswith("norm"):
        assert case(x, backend=backend).shape == shape
    else:
        assert_close(case(x, backend=backend), case.expected(x))


@pytest.mark.parametrize("backend", ["xla", None])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32"])
def test_integers(backend, dtype):
    x = np.random.default_rng(0).integers(0, 100, (300, 70)).astype(dtype)
    for name in ("sum", "max"):
        actual = getattr(kernels, name)(x, 0, backend=backend)
        assert actual.dtype == getattr(jax.numpy, name)(x, 0).dtype
        np.testing.assert_array_equal(actual, getattr(np, name)(x, 0))
    for name in ("mean", "logsumexp", "softmax"):
        assert_close(BY_NAME[name](x, 0, backend=backend), BY_NAME[name].expected(x, 0))


@every_backend
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((1 << 22,), 0), ((1_000_003, 3), 0), ((3, 1_000_003), 1), ((2, 50_000, 40), 1)],
)
def test_long_sums_are_as_accurate_as_pairwise_ones(backend, shape, axis):
    # A constant is the worst case for a running sum, whose roundings then all point one way.
    for x in (np.full(shape, 0.1, np.float32), 1 + normal(shape) ** 2):
        exact = x.sum(axis, np.float64)
        pairwise = np.ascontiguousarray(np.moveaxis(x, axis, -1)).sum(-1)
        allowed = max(np.abs(pairwise / exact - 1).max(), 2 * np.finfo(np.float32).eps)
        for _ in in_every_instruction_set(backend):
            assert (
                np.abs(np.asarray(kernels.sum(x, axis, backend=backend)) / exact - 1).max()
                <= allowed
            )


DIGEST = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax
jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))  # the pool has a thread for each
from tests.kernels.cases import CASES, kernels, normal
results = []
for shape, axis in [((5, 200_003), -1), ((200_003, 5), 0), ((700, 1500), 0)]:
    x = normal(shape)
    results += [case(x, axis if case.any_axis else -1, backend="native") for case in CASES]
    norm = lambda x, scale: kernels.layer_norm(x, scale, scale, backend="native")
    results += jax.vjp(norm, x, x[0])[1](x)
from jaxnets_kernels.ops import recurrence
for rows, width in [(23, 40), (2, 300)]:
    shapes = (rows, 70, 4 * width), (rows, 2, width), (width, 4 * width), (4 * width,)
    run = lambda *a: recurrence.recur(*a[:3], None, a[3], cell="lstm")
    outputs, pull = jax.vjp(run, *(normal(shape) / 10 for shape in shapes))
    results += [*outputs, *pull(outputs)]
print(hashlib.sha256(b"".join(y.tobytes() for y in results)).hexdigest())
"""


@needs_native
@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot limit the cores")
def test_results_do_not_depend_on_the_number_of_threads(pytestconfig):
    command = [sys.executable, "-c", DIGEST]
    digests = {subprocess.check_output([*command, n], cwd=pytestconfig.rootpath) for n in "127"}
    assert len(digests) == 1


@needs_native
@every_case
def test_no_temporary_is_as_large_as_the_input(case):
    if case.name.endswith("backward"):
        pytest.skip("the case computes its two operands; the gradients below run the kernel")
    x = jax.ShapeDtypeStruct((64, 32, 512), "float32")
    for axis in (0, 1, 2) if case.any_axis else (2,):
        f = functools.partial(case, axis=axis, backend=None)
        pull = jax.eval_shape(lambda x, f=f: jax.vjp(f, x)[1], x)
        programs = [jax.jit(f).lower(x)]
        if case.name not in ("max", "logsumexp"):
            programs.append(jax.jit(lambda pull, g: pull(g)).lower(pull, jax.eval_shape(f, x)))
        for program in programs:
            assert program.compile().memory_analysis().temp_size_in_bytes < x.size * 4 / 10


@needs_native
@pytest.mark.slow
def test_indices_are_64_bit():
    if os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") < 12e9:
        pytest.skip("needs 12 GB of memory")

    @jax.jit
    def reduce(last):
        x = jax.numpy.zeros((2**16 + 1, 2**15), "bfloat16").at[-1, -1].set(last)
        return [kernels.max(x, axis, backend="native").ravel()[-1] for axis in (None, 0, 1)]

    assert reduce(3.0) == [3, 3, 3]
