"""`jaxnets export RUN_OR_MODEL_FILE --onnx FILE`, or `--fortran`, `--c` or `--js`."""

import argparse
import functools
import json
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxnets import _runs, checkpoint, interop
from jaxnets._errors import DAMAGE, InputError, printable
from jaxnets._io.writing import check_export, write_export
from jaxnets._transforms.quantize import quantize
from jaxnets.cli._export_texts import Graph, export_source, reads_texts, text_graph
from jaxnets.cli._models import existing, first_sized_layer, input_width, is_ours, load_model
from jaxnets.interop._fortran.export import module_name
from jaxnets.layers._embedding import Embedding, EmbeddingBag

_FROM_PYTHON = "export it with jn.interop.export_onnx(..., example=)"
_SIZES = 8, 1, 256  # lengths to try for a dynamic axis, since a model may restrict them
_TOKENIZER = b'{"version":"1.0","truncation":'  # how `tokenizers` begins a file
_MOST_NUMBERS = 2**27  # in an example input; a file states its shape in a few bytes


def _input_spec(path: Path, saved: checkpoint.Checkpoint) -> Any:
    if "input" in saved.metadata:
        return saved.metadata["input"]
    if isinstance(first_sized_layer(saved.model), Embedding | EmbeddingBag):
        return _runs.OF_TEXTS["input"]
    if width := input_width(saved.model):
        return {"shape": ["batch", width], "dtype": "float32"}
    raise InputError(f"{path} does not record the shape of its input; {_FROM_PYTHON}")


def _example(spec: Any, size: int) -> dict[str, Any]:
    """Arguments for `export_onnx`, with an example input whose dynamic axes have this size."""
    axes = {i: name for i, name in enumerate(spec["shape"]) if isinstance(name, str)}
    shape = [(size if i else 2) if i in axes else n for i, n in enumerate(spec["shape"])]
    if math.prod(shape) > _MOST_NUMBERS:
        raise ValueError("the input is too large to try")
    x = np.zeros(shape, spec["dtype"])
    # There is a boolean for each id, or for each vector.
    mask = np.ones(shape if x.dtype.kind in "iu" else shape[:-1], bool)
    return {"example": x, "mask": mask if spec.get("mask") else None, "dynamic_axes": axes}


def _takes(saved: checkpoint.Checkpoint, given: dict[str, Any]) -> bool:
    apply = functools.partial(saved.model.apply, state=saved.state)
    try:
        jax.eval_shape(apply, saved.params, given["example"], mask=given["mask"])
    except (TypeError, ValueError):
        return False
    return True


def _report(path: Path) -> None:
    import onnx

    model = onnx.load_model_from_string(path.read_bytes())
    print(printable(f"Wrote {path} ({path.stat().st_size:,} bytes), checked with ONNX Runtime."))
    for role, values in {"input": model.graph.input, "output": model.graph.output}.items():
        for value in values:
            tensor = value.type.tensor_type
            shape = ", ".join(size.dim_param or str(size.dim_value) for size in tensor.shape.dim)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            print(f"{role:<8}{value.name:<6}{dtype.name:<9}({shape})")
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    for name, (least, greatest) in metadata["sizes"].items():
        if greatest or least > 1:
            print(f"{name} is " + (f"{least} to {greatest}" if greatest else f"at least {least}"))


def _model_file(run_or_file: str) -> Path:
    path = existing(run_or_file)
    return path / _runs.MODEL if path.is_dir() else path


def _export_fortran(path: Path, target: Path) -> None:
    # A Fortran library's file is text, and may have more digits than float32 holds.
    interop.export_fortran(target, *load_model(path, None if is_ours(path) else "float64"))
    print(printable(f"Wrote {target} ({target.stat().st_size:,} bytes). In your program:"))
    print(f"  use {module_name(target)}, only: predict")
    print("  call predict(x, y)  ! x(inputs, rows) and y(outputs, rows)")


def _export_graph(source: Path, target: Path, graph: Graph, spec: Any, int8: bool) -> None:
    saved = quantize(*graph.model) if int8 else graph.model
    try:
        examples = [_example(spec, size) for size in _SIZES]
    except DAMAGE:
        fault = f"is not valid, or has over {_MOST_NUMBERS:,} numbers"
        raise InputError(f"{source} records an input that {fault}; {_FROM_PYTHON}") from None
    given = next((given for given in examples if _takes(saved, given)), examples[0])
    given["keywords"] = {"types": given["example"]} if graph.has_types else None
    metadata = {name: json.dumps(value) for name, value in graph.metadata.items() if value}
    interop.export_onnx(target, *saved, **given, metadata=metadata)
    _report(target)


def _export_onnx(options: argparse.Namespace, target: Path) -> None:
    if not reads_texts(options.run):
        path = _model_file(options.run)
        saved = load_model(path)
        metadata = {name: saved.metadata.get(name) for name in ("classes", "input_names")}
        graph = Graph(saved, metadata, None)
        _export_graph(path, target, graph, _input_spec(path, saved), options.int8)
        return
    graph = text_graph(options.run, options.pairs)
    beside = target.parent / f"{target.stem}.{_runs.SUBWORDS}"
    if graph.tokenizer:
        check_export(beside, _TOKENIZER)
    _export_graph(Path(options.run), target, graph, _runs.OF_TEXTS["input"], options.int8)
    if not graph.tokenizer:
        print("Its ids come from the model's `encode`. For raw strings, bag has --c and --js.")
        return
    graph.tokenizer.enable_padding(pad_id=0, pad_token=graph.tokenizer.id_to_token(0) or "")
    write_export(beside, graph.tokenizer.to_str().encode(), _TOKENIZER)
    types = ", and type_ids are types" * graph.has_types
    print(printable(f"Wrote {beside}: its ids are x, attention_mask is mask{types}."))


def export(options: argparse.Namespace) -> None:
    if options.onnx is not None:
        _export_onnx(options, Path(options.onnx).expanduser())
    elif options.pairs:
        raise InputError("--pairs is for --onnx, with a Hugging Face classifier")
    elif options.fortran is None:
        export_source(options)
    elif options.int8:
        raise InputError("--int8 is for --onnx; a Fortran module has no int8 weights")
    else:
        _export_fortran(_model_file(options.run), Path(options.fortran).expanduser())
