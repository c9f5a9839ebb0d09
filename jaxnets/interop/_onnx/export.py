"""`export_onnx`: trace, translate, check, and only then write."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxnets._errors import InputError, import_extra
from jaxnets._io import PathLike
from jaxnets._io.writing import write_atomically
from jaxnets._trees import has_float64
from jaxnets.interop._onnx.sizes import bounds
from jaxnets.interop._onnx.spec import prepare
from jaxnets.interop._onnx.tracing import trace
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_model


def export_onnx(
    path: PathLike,
    model: Layer,
    params: Params,
    state: State | None = None,
    *,
    example: Any,
    mask: Any = None,
    keywords: Mapping[str, Any] | None = None,
    dynamic_axes: Sequence[int] | Mapping[int, str] | Mapping[str, Mapping[int, str]] = (0,),
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes `model.apply` as an ONNX file with the inputs `x` and `mask`, and the output `y`.

    The arrays of a dict or a named tuple go by their keys, and those of a tuple are `x.0`, `x.1`
    and so on. The file is kept only if ONNX Runtime agrees with JAX to 1e-4, on the example and on
    random inputs of other sizes. It computes in float32, or in float64 if the weights are. Int8
    weights stay int8.

    Args:
        path: The file to write. One already there is replaced whole or not at all.
        model: Any layer. `y` has the shape that its `apply` gives.
        params: Its parameters.
        state: Its state, if it has one.
        example: An array, such as `(batch, time, features)`, or a pytree of them. It gives `x` its
            shape, and its dtype if that is an integer. Zeros will do.
        mask: Booleans with the leading axes of `example`, such as `(batch, time)`. Without it, the
            file has no such input.
        keywords: Examples of more arguments, such as `{"segments": ...}`, which become inputs.
        dynamic_axes: The axes of `example` that may have any size, or a name for each. In a pytree
            they are those of the array with the most axes. Other inputs share each one of them
            at which their examples have the same size. Or give each input its own, as in
            `{"query": {0: "batch", 1: "short"}, "passage": {0: "batch", 1: "long"}}`.
        metadata: Strings to store in the file.
    """
    for library in "onnx", "onnxruntime":
        import_extra(library, "onnx", "exporting")
    from jaxnets.interop._onnx.build import build
    from jaxnets.interop._onnx.check import check

    check_model(model)
    metadata = dict(metadata or {})
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise InputError("metadata: expected strings as keys and values; use json.dumps for others")
    if Path(path).is_dir():
        raise InputError(f"{path} is a folder; give the name of a file to write")
    with jax.enable_x64(has_float64(params, state)):
        spec = prepare(model, (params, state), example, mask, dict(keywords or {}), dynamic_axes)
        jaxpr, outputs, conditions = trace(spec)
        ranges = {name: bounds(name, conditions, spec.sizes) for name in spec.sizes}
        data = build(spec, jaxpr, outputs, {"sizes": json.dumps(ranges)} | metadata)
        check(data, spec, conditions)
    write_atomically(Path(path), data)
