"""What a program lowered for CUDA contains, at full size. This needs only the plain JAX wheel."""

import contextlib
import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnets as jn
import jaxnets_kernels as kernels
from jaxnets_kernels import pallas
from jaxnets_kernels.pallas import tiling

from ..cases import BY_NAME, CASES, every_op

LARGE = (1000, 1000)


def card(name):
    fields = {field.name: None for field in dataclasses.fields(jax.sharding.AbstractDevice)}
    fields |= {"device_kind": name} | ({"platform": "cuda"} if "platform" in fields else {})
    device = jax.sharding.AbstractDevice(**fields)
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def launches(f, shape, dtype="float32", may_pad=False):
    return kernels_in(jax.jit(lambda x: f(x)).trace(jax.ShapeDtypeStruct(shape, dtype)), may_pad)


def kernels_in(traced, may_pad=True):
    """The names of the Mosaic kernels in a program, which must hold no other custom call."""
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    calls = re.findall(r"custom_call @(\w+)(.*)", text)
    assert all(target.startswith("mosaic_gpu") for target, _ in calls)
    assert may_pad or "stablehlo.pad" not in text
    return sorted(
        re.findall(r"jaxnets_(\w+?)(?:_mosaic_gpu_kernel|_\d|\W)", rest)[0] for _, rest in calls
    )


def loss(x, backend=None):
    return kernels.cross_entropy(x, jnp.zeros(x.shape[:-1], int), backend=backend)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", [(50000, 80), LARGE, (16384, 8192), (80, 50000), (256, 50257)])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cross_entropy"])
def test_grad_runs_the_fused_kernels(name, shape, dtype):
    f = loss if name == "cross_entropy" else getattr(kernels, name)
    expected = [name, f"{name}_backward"]
    if name == "cross_entropy":
        expected[0] += "_reduce"
    elif shape[1] > tiling.ROW_WIDTH:
        expected += [
            f"{name}_reduce",
            "softmax_backward_reduce" if name == "softmax" else "sum_reduce",
        ]
    assert launches(jax.grad(lambda x: jnp.sum(f(x) ** 2)), shape, dtype) == sorted(expected)


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("name", ["sum", "mean", "max", "logsumexp"])
def test_reductions(name, axis):
    def gradient(backend):
        return jax.grad(lambda x: jnp.sum(getattr(kernels, name)(x, axis, backend=backend) ** 2))

    found = launches(gradient("pallas"), (4099, 1531))
    assert launches(gradient(None), (4099, 1531)) == found * (name == "logsumexp")
    softmax = ["softmax"] + ["softmax_reduce"] * (axis != 1)  # its gradient
    assert found == [f"{name.replace('mean', 'sum')}_reduce"] + softmax * (name == "logsumexp")


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.sampled_from(
        [
            "softmax",
            "quiet_softmax",
            "log_softmax_backward",
            "logsumexp",
            "max",
            "cross_entropy",
            "layer_norm",
            "rms_norm",
        ]
    ),
    st.lists(st.integers(2, 9) | st.integers(2, 300), min_size=1, max_size=2),
    st.integers(2, 40) | st.integers(2, 20_000),
    st.sampled_from(["float32", "bfloat16"]),
    st.integers(0, 2),
    st.none() | st.tuples(*[st.booleans()] * 3),
)
def test_any_shape_lowers(name, leading, width, dtype, axis, mask_axes):
    case, shape = BY_NAME[name], (*leading, width)

    def f(x):
        if name == "cross_entropy":
            return jax.grad(lambda x: loss(x, "pallas").sum())(x)
        if name.endswith("norm"):
            return jax.value_and_grad(lambda x: case(x, backend="pallas").sum())(x)
        where = mask_axes and x[tuple(slice(None if m else 1) for m in mask_axes[: x.ndim])] > 0
        return case(x, axis % x.ndim, where, backend="pallas")

    assert launches(f, shape, dtype)


def test_vmap_makes_one_launch():
    assert launches(jax.vmap(kernels.softmax), (8, 500, 500)) == ["softmax"]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@every_op
def test_every_op_and_its_gradient(case, dtype):
    def loss(x):
        where = x[:1] > 0 if case.takes_mask else None
        return jnp.sum(case(x, -1, where, backend="pallas" if case in CASES else None) ** 2)

    found = launches(lambda x: (loss(x), jax.grad(loss)(x)), (1003, 200), dtype, case not in CASES)
    assert bool(found) == (case in CASES or case.name == "attention")


@pytest.mark.parametrize(
    "mask_shape", [(32, 1, 1, 100), (1, 1, 100, 100), (32, 8, 100, 1)], ids=str
)
def test_a_mask_that_broadcasts_is_not_expanded(mask_shape):
    def f(x, where):
        return kernels.softmax(x, where=where, quiet=True)

    types = (
        jax.ShapeDtypeStruct((32, 8, 100, 100), "float32"),
        jax.ShapeDtypeStruct(mask_shape, bool),
    )
    text = jax.jit(f).trace(*types).lower(lowering_platforms=("cuda",)).as_text()
    sizes = [math.prod(map(int, s.split("x"))) for s in re.findall(r"tensor<([\dx]+)xi8>", text)]
    assert set(sizes) == {math.prod(mask_shape)}


@pytest.mark.parametrize(
    ("f", "shape", "dtype", "reason"),
    [
        (kernels.softmax, (32, 100), "float32", None),
        (kernels.softmax, (1 << 20, 3), "float32", None),
        (functools.partial(kernels.sum, axis=0), (3, 1 << 20), "float32", None),
        (lambda x, **k: kernels.layer_norm(x, None, None, **k), LARGE, "float32", None),
        (kernels.softmax, LARGE, "float16", "float32 or bfloat16"),
        (functools.partial(kernels.sum, axis=(0, 2)), (100, 100, 100), "float32", "neighbouring"),
    ],
)
def test_where_none_means_xla(f, shape, dtype, reason):
    assert launches(f, shape, dtype) == []
    with pytest.raises(ValueError, match=reason) if reason else contextlib.nullcontext():
        assert len(launches(functools.partial(f, backend="pallas"), shape, dtype)) == 1


@pytest.mark.parametrize(
    "layer",
    [
        jn.Dense(64, 64),
        jn.BatchNorm(64),
        jn.GlobalAvgPool1D(),
        jn.GlobalMaxPool1D(),
        jn.LSTM(64, 64),
    ],
    ids=repr,
)
def test_a_layers_own_sums_are_left_to_xla(layer):
    def gradients(x):
        key, state = jax.random.key(0), layer.init_state()
        return jax.grad(
            lambda p, x: layer.apply_train(p, x, key=key, state=state)[0].sum(), (0, 1)
        )(layer.init(key), x)

    assert launches(gradients, (256, 256, 64)) == []


@pytest.mark.parametrize(
    ("name", "is_default", "refusal"),
    [
        ("NVIDIA H100 80GB HBM3", True, None),
        ("NVIDIA H200", True, None),
        ("NVIDIA B200", False, None),
        (
            "NVIDIA A100-SXM4-80GB",
            False,
            "JAX 0.11.2" if jax.__version_info__ < (0, 11, 2) else None,
        ),
        ("Tesla T4", False, "needs compute capability 8.0, and this card has 7.5"),
        ("Abacus", False, "not one that it knows"),
    ],
)
def test_cards(name, is_default, refusal):
    with card(name):
        assert launches(kernels.softmax, LARGE) == ["softmax"] * is_default
        with pytest.raises(ValueError, match=refusal) if refusal else contextlib.nullcontext():
            assert launches(functools.partial(kernels.softmax, backend="pallas"), LARGE) == [
                "softmax"
            ]


def test_a_later_jax_than_was_checked_has_to_ask_for_the_kernels(monkeypatch):
    monkeypatch.setattr(pallas, "NEWEST_CHECKED_JAX", (0, 9))
    assert launches(kernels.softmax, LARGE) == []
    assert launches(functools.partial(kernels.softmax, backend="pallas"), LARGE) == ["softmax"]


def test_an_illegal_tile_is_caught(monkeypatch):
    illegal = tiling.Tiling("packed", (6, 128), (4, 1), (1, 32), 4)  # six rows among four warps
    monkeypatch.setattr(tiling, "choose", lambda *_: illegal)
    with pytest.raises(ValueError, match=r"(?i)layout|til"):
        launches(functools.partial(kernels.softmax, backend="pallas"), (60, 128))
