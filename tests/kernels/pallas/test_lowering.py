"""What a program lowered for CUDA contains, at full size. This needs only the plain JAX wheel."""

import contextlib
import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnets_kernels as kernels
from jaxnets_kernels.pallas import tiling

from ..cases import BY_NAME

LARGE = (1000, 1000)


def card(name):
    fields = {field.name: None for field in dataclasses.fields(jax.sharding.AbstractDevice)}
    fields |= {"device_kind": name} | ({"platform": "cuda"} if "platform" in fields else {})
    device = jax.sharding.AbstractDevice(**fields)
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def launches(f, shape, dtype="float32"):
    """The names of the Mosaic kernels in `f`, which must hold no other custom call."""
    traced = jax.jit(lambda x: f(x)).trace(jax.ShapeDtypeStruct(shape, dtype))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    calls = re.findall(r"custom_call @(\w+)(.*)", text)
    assert all(target.startswith("mosaic_gpu") for target, _ in calls)
    assert "stablehlo.pad" not in text
    return sorted(
        re.findall(r"jaxnets_(\w+?)(?:_mosaic_gpu_kernel|\W)", rest)[0] for _, rest in calls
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
    found = launches(
        jax.grad(lambda x: jnp.sum(getattr(kernels, name)(x, axis) ** 2)), (4099, 1531)
    )
    softmax = ["softmax"] + ["softmax_reduce"] * (axis != 1)  # its gradient
    assert found == [f"{name.replace('mean', 'sum')}_reduce"] + softmax * (name == "logsumexp")


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.sampled_from(["softmax", "log_softmax_backward", "logsumexp", "max", "cross_entropy"]),
    st.lists(st.integers(2, 9) | st.integers(2, 300), min_size=1, max_size=2),
    st.integers(2, 40) | st.integers(2, 20_000),
    st.sampled_from(["float32", "bfloat16"]),
    st.integers(0, 2),
)
def test_any_shape_lowers(name, leading, width, dtype, axis):
    case, shape = BY_NAME[name], (*leading, width)
    f = functools.partial(case, axis=axis % len(shape), backend="pallas")
    if name == "cross_entropy":
        f = jax.grad(lambda x: loss(x, "pallas").sum())
    assert launches(f, shape, dtype)


def test_vmap_makes_one_launch():
    assert launches(jax.vmap(kernels.softmax), (8, 500, 500)) == ["softmax"]


@pytest.mark.parametrize(
    ("f", "shape", "dtype", "reason"),
    [
        (kernels.softmax, (32, 100), "float32", None),
        (kernels.softmax, LARGE, "float16", "float32 or bfloat16"),
        (functools.partial(kernels.softmax, quiet=True), LARGE, "float32", "quiet"),
        (lambda x, **k: kernels.sum(x, where=x > 0, **k), LARGE, "float32", "where"),
        (functools.partial(kernels.sum, axis=(0, 2)), (100, 100, 100), "float32", "neighbouring"),
        (lambda x, **k: kernels.layer_norm(x, None, None, **k), LARGE, "float32", "no kernel"),
    ],
)
def test_where_none_means_xla(f, shape, dtype, reason):
    assert launches(f, shape, dtype) == []
    with pytest.raises(ValueError, match=reason) if reason else contextlib.nullcontext():
        assert launches(functools.partial(f, backend="pallas"), shape, dtype) == ["softmax"]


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


def test_an_illegal_tile_is_caught(monkeypatch):
    illegal = tiling.Tiling("packed", (6, 128), (4, 1), (1, 32), 4)  # six rows among four warps
    monkeypatch.setattr(tiling, "choose", lambda *_: illegal)
    with pytest.raises(ValueError, match=r"(?i)layout|til"):
        launches(functools.partial(kernels.softmax, backend="pallas"), (60, 128))
