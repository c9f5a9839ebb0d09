"""Computes mean-pooled text embeddings in other runtimes, for the encoders benchmark."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxnets.predictor import usable_cores

Forward = Callable[..., Any]  # for an encoder, ids and mask -> hidden states
# Takes the threads per call, or None for all the peer's defaults, and the concurrent calls.
Maker = Callable[[int | None, int], Forward]


@dataclasses.dataclass(frozen=True)
class Form:
    """How a peer is run. `workers` batches are under way at once, each on `threads` threads."""

    batch_size: int
    threads: int
    workers: int

    def __str__(self) -> str:
        return f"batches of {self.batch_size}, {self.workers} x {self.threads} threads"


def embed(forward: Forward, tokenizer: Any, form: Form, texts: Sequence[str]) -> np.ndarray:
    """Embeds the texts in batches sorted by length, padding each batch to its longest text."""
    rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order = np.argsort([-len(row) for row in rows], kind="stable")

    def of_batch(start: int) -> np.ndarray:
        own = [rows[i] for i in order[start : start + form.batch_size]]
        ids, mask = np.zeros((2, len(own), len(own[0])), np.int64)
        for i, row in enumerate(own):
            ids[i, : len(row)], mask[i, : len(row)] = row, 1
        return (mask[:, None].astype(np.float32) @ forward(ids, mask))[:, 0]

    starts = range(0, len(rows), form.batch_size)
    if form.workers == 1:
        sums = list(map(of_batch, starts))
    else:
        with concurrent.futures.ThreadPoolExecutor(form.workers) as pool:
            sums = list(pool.map(of_batch, starts))
    vectors = np.concatenate(sums)[np.argsort(order)]
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def makers(name: str, scratch: Path) -> Iterator[tuple[str, bool, Maker]]:
    """Yields each installed peer's name, whether it uses int8, and a function that starts it."""
    if not _has("torch", "transformers"):
        return
    import transformers

    model = transformers.AutoModel.from_pretrained(name).eval()
    yield "PyTorch", False, functools.partial(_pytorch, model)
    if _has("onnx", "onnxruntime"):
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
            plain, fused, int8 = _onnx_files(name, scratch)
        yield "ONNX Runtime, fused", False, functools.partial(in_onnx_runtime, fused)
        yield "ONNX Runtime, int8", True, functools.partial(in_onnx_runtime, int8)
        if _has("openvino"):
            yield "OpenVINO", False, functools.partial(in_openvino, plain, "f32")
    if _has("ctranslate2") and model.config.model_type != "mpnet":  # which it does not convert
        from ctranslate2.converters import TransformersConverter

        folder = TransformersConverter(name).convert(str(scratch / "ctranslate2"))
        yield "CTranslate2", False, functools.partial(_ctranslate2, folder, "float32")
        yield "CTranslate2, int8", True, functools.partial(_ctranslate2, folder, "int8")


def in_bfloat16(name: str, scratch: Path) -> Iterator[tuple[str, Maker]]:
    """Like `makers`, for the peers that multiply in bfloat16."""
    import transformers

    model = transformers.AutoModel.from_pretrained(name, dtype="bfloat16").eval()
    yield "PyTorch", functools.partial(_pytorch, model)
    if _has("onnx", "onnxruntime", "openvino"):
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
            plain, *_ = _onnx_files(name, scratch)
        yield "OpenVINO", functools.partial(in_openvino, plain, "bf16")


def _has(*packages: str) -> bool:
    return all(map(importlib.util.find_spec, packages))


def _pytorch(model: Any, threads: int | None, workers: int) -> Forward:
    import torch

    def forward(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        torch.set_num_threads(threads or usable_cores())
        with torch.inference_mode():
            return model(torch.from_numpy(ids), torch.from_numpy(mask))[0].float().numpy()

    return forward


def _onnx_files(name: str, scratch: Path) -> list[str]:
    """Exports three ONNX files and returns their paths: plain, fused, and fused with int8."""
    import onnx
    import torch
    import transformers
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    class Hidden(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            # The optimiser recognises attention only in its plain form.
            self.inner = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")

        def forward(self, ids: Any, mask: Any) -> Any:
            return self.inner(input_ids=ids, attention_mask=mask)[0]

    plain, fused, int8 = paths = [str(scratch / f"{n}.onnx") for n in ("plain", "fused", "int8")]
    model, ids = Hidden().eval(), torch.ones((2, 8), dtype=torch.int64)
    axes = {name: {0: "texts", 1: "time"} for name in ("ids", "mask", "hidden")}
    names = {"input_names": ["ids", "mask"], "output_names": ["hidden"], "dynamic_axes": axes}
    torch.onnx.export(model, (ids, ids.tril(5)), plain, dynamo=False, **names)
    config = model.inner.config
    optimize_model(
        plain, "bert", config.num_attention_heads, config.hidden_size
    ).save_model_to_file(fused)
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(fused, int8, per_channel=True, reduce_range=True, extra_options=options)
    return paths


def in_onnx_runtime(
    path: str, threads: int | None, workers: int, every_output: bool = False
) -> Forward:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names, wanted = [own.name for own in session.get_inputs()], slice(None) if every_output else 0
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))[wanted]


def in_openvino(
    path: str, precision: str, threads: int | None, workers: int, every_output: bool = False
) -> Forward:
    import threading

    import openvino

    settings: dict[str, Any] = {}
    if threads:
        settings = {"NUM_STREAMS": workers, "INFERENCE_NUM_THREADS": threads * workers}
        settings["INFERENCE_PRECISION_HINT"] = precision
    model = openvino.compile_model(path, "CPU", settings)
    own = threading.local()

    def forward(*arrays: np.ndarray) -> Any:
        own.request = getattr(own, "request", None) or model.create_infer_request()
        # The next call overwrites shared outputs, so a cache that it reads must be a copy.
        found = own.request.infer(list(arrays), share_inputs=True, share_outputs=not every_output)
        return found.to_tuple() if every_output else found[0]

    return forward


def _ctranslate2(folder: str, precision: str, threads: int | None, workers: int) -> Forward:
    import ctranslate2

    settings = {"compute_type": precision, "intra_threads": threads, "inter_threads": workers}
    encoder = ctranslate2.Encoder(folder, **settings if threads else {})

    def forward(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        rows = [row[:length] for row, length in zip(ids.tolist(), mask.sum(1), strict=True)]
        return np.array(encoder.forward_batch(rows).last_hidden_state)

    return forward
