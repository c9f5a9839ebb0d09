"""Translates a jaxpr into the bytes of an ONNX file."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from onnx import ModelProto, helper, numpy_helper

from jaxnets._errors import InputError
from jaxnets.interop._onnx import rules  # noqa: F401 - registers them
from jaxnets.interop._onnx.graph import Graph, Value, names_read, type_code
from jaxnets.interop._onnx.guards import guarded
from jaxnets.interop._onnx.sizes import Condition
from jaxnets.interop._onnx.spec import ExportSpec
from jaxnets.interop._onnx.tracing import refusal
from jaxnets.interop._onnx.translate import Unsupported, constant, run

# Opset 17 is the first with LayerNormalization. ONNX Runtime supports both versions since 1.13.
OPSET, IR_VERSION, PRODUCER = 17, 8, "jaxnets"
# The first bytes of each file, by which an earlier export is recognised.
SIGNATURE = ModelProto(ir_version=IR_VERSION, producer_name=PRODUCER).SerializeToString()
# The limit on the weights. A protocol buffer holds at most 2 GB, and the nodes need some of that.
MOST_BYTES = 2**31 - 2**24


def _check_size(arrays: Any) -> None:
    if (size := sum(getattr(array, "nbytes", 0) for array in arrays)) > MOST_BYTES:
        raise InputError(
            f"cannot export {size / 2**30:.1f} GB of weights: an ONNX file holds less than 2 GB; "
            "export the model in parts"
        )


def _narrowed(g: Graph, x: Value, dtype: Any) -> Value:
    """Casts a 64-bit integer input to the dtype that JAX traced it with.

    It is clipped first, so that an id that is too large cannot wrap around to a valid one.
    """
    if x.dtype == dtype:
        return x
    limits = (np.array(n, x.dtype) for n in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    return Value(g.op("Cast", g.op("Clip", x, *limits), to=type_code(dtype)), x.shape, dtype)


def build(
    spec: ExportSpec,
    jaxpr: Any,
    outputs: list[str],
    metadata: Mapping[str, str],
    conditions: Sequence[Condition] | None,
) -> bytes:
    """Returns a file that refuses sizes outside `conditions`. With None, it checks no input."""
    g, leaves = Graph(spec.size_sources), jax.tree.leaves(spec.weights)
    _check_size({id(leaf): leaf for leaf in leaves}.values())
    types = dict(zip(spec.inputs, jaxpr.in_avals[len(leaves) :], strict=True))
    inputs = [Value(name, types[name].shape, array.dtype) for name, array in spec.inputs.items()]
    weights = map(constant, leaves, jaxpr.in_avals)
    narrowed = [_narrowed(g, x, types[x.data].dtype) for x in inputs]
    try:
        results = run(g, jaxpr, *weights, *narrowed)
    except Unsupported as error:
        raise refusal(spec.model, g.path, f"{error}; write it with other operations") from None
    if conditions is not None:
        results = guarded(g, spec, conditions, narrowed, results)
    graph = g.close(inputs, dict(zip(outputs, results, strict=True)))
    graph.name = type(spec.model).__name__
    stored = {name: g.constants[name] for name in names_read(graph.node) if name in g.constants}
    _check_size(stored.values())
    graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in stored.items())
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name=PRODUCER,
    )
    helper.set_model_props(model, dict(metadata))
    return model.SerializeToString()
