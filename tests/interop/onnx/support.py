"""Exports a model, and compares the file with JAX without the exporter's own check."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose

import jaxnets as jn
from tests.layers.support import random_params


@dataclasses.dataclass(frozen=True)
class Own(jn.Layer):
    """A user's layer: `function(x, weight)`, with a weight of shape (4, 4)."""

    function: Callable = dataclasses.field(repr=False)

    def init(self, key):
        return {"weight": jax.random.normal(key, (4, 4))}

    def apply(self, params, x, *, mask=None, state=None):
        return self.function(x, params["weight"])


def weights(model):
    random = np.random.default_rng(2)
    shapes = jax.eval_shape(model.init_state)
    state = jax.tree.map(lambda a: random.uniform(0.5, 2, a.shape).astype(a.dtype), shapes)
    return random_params(model), state


def run(path, x, mask=None):
    inputs = {"x": x} if mask is None else {"x": x, "mask": mask}
    return onnxruntime.InferenceSession(path).run(["y"], inputs)[0]


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def export(folder, model, example, **options):
    jn.interop.export_onnx(
        folder / "model.onnx", model, *weights(model), example=example, **options
    )
    return folder / "model.onnx"


def assert_agrees(path, model, x, mask=None):
    params, state = weights(model)
    expected = jax.jit(model.apply)(params, x, mask=mask, state=state)
    actual = run(path, x, mask)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=False)


def ragged(shape):
    """A mask with holes, a whole first row and an empty last one."""
    mask = np.random.default_rng(3).random(shape) < 0.6
    mask[0], mask[-1] = True, False
    return mask
