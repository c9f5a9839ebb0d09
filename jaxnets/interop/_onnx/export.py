"""The steps of an ONNX export: trace, translate, check, and only then write the file."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxnets._errors import InputError, import_extra
from jaxnets._io import PathLike
from jaxnets._io.writing import write_export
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

    `model` may be any layer, and `y` has the shape that its `apply` returns. The file computes in
    float32, or in float64 if the weights are float64. Int8 weights stay int8. It is written only if
    ONNX Runtime agrees with JAX to 1e-4, on the example and on random inputs of other sizes. It
    replaces an earlier export atomically, and no other file.

    - `example` is an array, such as `(batch, time, features)`, or a pytree of arrays. It sets the
      shape of `x`, and also its dtype if that is an integer type. Zeros will do. The arrays of a
      dict or a named tuple are named by their keys, and those of a tuple are named `x.0`, `x.1` and
      so on. Outputs are named in the same way.
    - `mask` is a boolean example with the leading axes of `example`, such as `(batch, time)`.
      Without it, the file has no mask input.
    - `keywords` has examples of further arguments of `apply`, such as `{"segments": ...}`. Each
      becomes an input.
    - `dynamic_axes` lists the axes of `example` that may have any size, or maps each such axis to a
      name. For a pytree, they are axes of the array with the most axes. Another input shares a
      dynamic axis if its example has the same size on that axis. You can also give each input its
      own, as in `{"query": {0: "batch", 1: "short"}, "passage": {0: "batch", 1: "long"}}`.
    - `metadata` maps strings to strings, and is stored in the file.
    """
    # ONNX Runtime would otherwise report its use to Microsoft, from the moment that it is imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    for library in "onnx", "onnxruntime":
        import_extra(library, "onnx", "exporting")
    # These two modules import the optional libraries, so they must follow the check above.
    from jaxnets.interop._onnx.build import SIGNATURE, build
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
        parts = spec, jaxpr, outputs, {"sizes": json.dumps(ranges)} | metadata
        data = build(*parts, conditions)
        check(data, lambda: build(*parts, None), spec, conditions)
    write_export(Path(path), data, SIGNATURE)
