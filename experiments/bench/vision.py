"""Pretrained image models, from normalised pixels to logits: many images, and one."""

import argparse
import concurrent.futures
import functools
import importlib.util
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import jaxnets as jn
from experiments.bench import charts, encoder_peers, report
from experiments.bench.encoder_peers import Form, Maker
from experiments.bench.race import Contestant, normal, race
from experiments.bench.report import OURS
from jaxnets.predictor import usable_cores

# Each value is the model's Hugging Face name and the number of images in a turn.
MODELS = {
    "ViT-base": ("google/vit-base-patch16-224", 16),
    "ResNet-50": ("microsoft/resnet-50", 32),
}
BATCH_SIZES, ROUNDS = (1, 4, 8), 5


def _pytorch(model: Any, threads: int | None, workers: int) -> Any:
    def forward(images: np.ndarray) -> np.ndarray:
        torch.set_num_threads(threads or usable_cores())
        x = torch.from_numpy(images).contiguous(memory_format=torch.channels_last)
        with torch.inference_mode():
            return model(x)[0].numpy()

    return forward


def _makers(name: str, scratch: Path) -> Iterator[tuple[str, Maker]]:
    load = functools.partial(transformers.AutoModelForImageClassification.from_pretrained, name)
    yield "PyTorch", functools.partial(_pytorch, load().to(memory_format=torch.channels_last))
    model, plain = load(attn_implementation="eager"), str(scratch / "plain.onnx")
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "images"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.ones(2, 3, 224, 224),), plain, dynamo=False, **names)
    yield "ONNX Runtime", functools.partial(encoder_peers.in_onnx_runtime, plain)
    if model.config.model_type == "vit":
        from onnxruntime.transformers.optimizer import optimize_model

        sizes = model.config.num_attention_heads, model.config.hidden_size
        optimize_model(plain, "vit", *sizes).save_model_to_file(
            fused := str(scratch / "fused.onnx")
        )
        yield "ONNX Runtime, fused", functools.partial(encoder_peers.in_onnx_runtime, fused)
    if importlib.util.find_spec("openvino"):
        yield "OpenVINO", functools.partial(encoder_peers.in_openvino, plain, "f32")


def _predict(forward: Callable[..., Any], form: Form, images: np.ndarray) -> np.ndarray:
    batches = [images[i : i + form.batch_size] for i in range(0, len(images), form.batch_size)]
    if form.workers == 1:
        return np.concatenate([np.array(forward(batch)) for batch in batches])
    with concurrent.futures.ThreadPoolExecutor(form.workers) as pool:
        return np.concatenate(list(pool.map(lambda batch: np.array(forward(batch)), batches)))


def _race(label: str, rounds: int) -> charts.Ratios:
    (name, count), cores = MODELS[label], usable_cores()
    images, ours = normal((count, 224, 224, 3)), jn.Predictor(*jn.interop.load_pretrained(name))
    theirs, expected = images.transpose(0, 3, 1, 2).copy(), ours(images)
    many: dict[str, Any] = {OURS: Contestant(ours, [(images,)])}
    one: dict[str, Any] = {OURS: Contestant(ours, [(images[:1],)])}
    forms = {OURS: ""}

    def entry(forward: Any, form: Form, count: int) -> Contestant:
        return Contestant(functools.partial(_predict, forward, form), [(theirs[:count],)])

    with tempfile.TemporaryDirectory() as scratch:
        for peer, make in _makers(name, Path(scratch)):
            print(f"{label}: finding the best form of {peer}", file=sys.stderr)
            forwards = {split: make(*split) for split in {(cores, 1), (1, cores)}}
            tried = [Form(size, *split) for size in BATCH_SIZES for split in forwards]
            trials = {str(a): entry(forwards[a.threads, a.workers], a, count) for a in tried}
            times = race(dict(trials), 1)
            forms[peer] = min(times, key=times.__getitem__)
            many[peer], one[peer] = (
                trials[forms[peer]],
                entry(forwards[cores, 1], Form(1, cores, 1), 1),
            )
            many[peer].check(peer, expected)
            if peer != "ONNX Runtime, fused":
                who, plain = f"{peer}, its defaults", make(None, 1)
                many[who], one[who] = (entry(plain, Form(n, cores, 1), n) for n in (count, 1))
    ours(images[:1])
    bulk, single = race(many, rounds), race(one, 3 * rounds)
    rows = [
        [
            who,
            f"{count / bulk[who]:.1f} ({bulk[who] / bulk[OURS]:.2f}x)",
            f"{single[who] * 1e3:.1f} ({single[who] / single[OURS]:.2f}x)",
            forms.get(who, ""),
        ]
        for who in many
    ]
    report.print_table([label, "Images a second", "One image, ms", "Best form"], rows)
    return {
        f"{job}: {label}": {who: times[who] / times[OURS] for who in times if who != OURS}
        for job, times in {"many images": bulk, "one image": single}.items()
    }


def main(options: argparse.Namespace) -> None:
    report.print_setting("jax", "torch", "transformers", "onnxruntime", "openvino")
    if not (labels := [label for label in MODELS if options.only in label]):
        sys.exit(f"No model's name contains {options.only!r}.")
    print("float32. In brackets, the time over ours.")
    ratios = {job: row for a in labels for job, row in _race(a, options.rounds or ROUNDS).items()}
    charts.record(options.out / "vision.svg", "Pretrained image models", ratios)
