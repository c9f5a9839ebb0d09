"""`precision="bfloat16"` beside our own float32, and beside each peer in bfloat16."""

import argparse
import dataclasses
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import jaxnets as jn
from experiments.bench import (
    charts,
    classifiers,
    convolution,
    decoder,
    encoder_peers,
    encoders,
    llama_cpp,
    report,
    training,
    training_peers,
)
from experiments.bench.race import Contestant, normal, race
from experiments.bench.report import OURS

EXACT, AUTOCAST = f"{OURS}, float32", "PyTorch, autocast"
PRECISIONS = {OURS: "bfloat16", EXACT: "float32"}
LEAST_COSINE, PROMPT_TOKENS, ROUNDS = 0.9999, 448, 5
Race = dict[str, Contestant | None]


def peers_can_run() -> bool:
    """Without the instructions, OpenVINO stays in float32 and PyTorch is tens of times slower."""
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _embedding(label: str, options: argparse.Namespace) -> Race:
    (name, count), sets = encoders.MODELS[label], encoders.data_sets(options)
    texts, trial = encoders.texts_for(sets, count)
    loaded = {who: jn.text.Encoder.load(name, precision=own) for who, own in PRECISIONS.items()}
    ways: dict[str, Any] = {
        who: functools.partial(encoder.embed, normalize=True, progress=False)
        for who, encoder in loaded.items()
    }
    if peers_can_run():
        tokenizer = encoders.tokenizer_for(name, loaded[OURS])
        with tempfile.TemporaryDirectory() as scratch:
            for peer, make in encoder_peers.in_bfloat16(name, Path(scratch)):
                ways[peer] = encoders.in_best_form(make, tokenizer, trial)[1]
    exact = ways[EXACT](texts)
    for who, embed in ways.items():
        cosine = (embed(texts) * exact).sum(-1, np.float64).mean()
        print(f"{label}, {who}: the mean cosine to float32 is {cosine:.6f}")
        if not cosine > (LEAST_COSINE if who == OURS else 0.99):
            raise AssertionError(f"{who} disagrees with float32")
    return {who: Contestant(embed, [(texts,)]) for who, embed in ways.items()}


def _classifier_steps(options: argparse.Namespace) -> Race:
    """Each call trains on all the batches, which hold the same texts for every contestant."""
    work = training.Work(options)

    def contestant(step: training_peers.Step, batches: Any) -> Contestant:
        run = functools.partial(training.run_steps, step, batches)
        run()  # compiles
        return Contestant(run, [()])

    found: Race = {
        who: contestant(training.our_step(work.recipe, own), work.our_batches())
        for who, own in PRECISIONS.items()
    }
    if peers_can_run():
        step = training_peers.pytorch(work.recipe.tokenizer.vocabulary, autocast=True)
        found[AUTOCAST] = contestant(step, work.padded_to_longest())
    return found


def _language_model_steps(label: str) -> Race:
    steps = {who: decoder.training_steps(label, own) for who, own in PRECISIONS.items()}
    found: Race = {who: own[OURS] for who, own in steps.items()}
    if peers_can_run():
        found[AUTOCAST] = steps[OURS]["PyTorch"]
    decoder.check_losses(found, 2e-2)
    return found


def _gradients(model: jn.Layer, shape: tuple[int, ...]) -> Race:
    arrays = convolution.random_arrays(model), normal(shape)
    learners = {who: convolution.learners(model, *arrays, own) for who, own in PRECISIONS.items()}
    found: Any = {who: own[OURS] for who, own in learners.items()}
    if peers_can_run():
        found[AUTOCAST] = learners[OURS]["PyTorch"]
    losses = [float(own.results()["loss"].detach()) for own in found.values()]
    if not np.allclose(losses, losses[1], rtol=2e-2):
        raise AssertionError(f"the losses differ: {losses}")
    return found


def _prompt(options: argparse.Namespace, scratch: Path) -> Race:
    label = "SmolLM2-135M"
    loaded = dataclasses.replace(jn.text.Generator.load(decoder.MODELS[label]), end=())
    ids = loaded.tokenizer.encode("\n".join(jn.datasets.ag_news(options.data).test.texts[:50])).ids
    text, found = loaded.tokenizer.decode(ids[:PROMPT_TOKENS]), Race()
    for who, own in PRECISIONS.items():
        generator = dataclasses.replace(loaded, precision=own)
        generator.generate(text, 1)  # compiles
        found[who] = Contestant(generator.generate, [(text, 1)])
    if gguf := decoder.converted(label, scratch):
        found["llama.cpp"] = llama_cpp.in_best_form(gguf, "bfloat16", [PROMPT_TOKENS], 1)[1]
    return found


def _races(options: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, Callable[[], Race]]]:
    for label in encoders.MODELS:
        yield f"embedding: {label}", functools.partial(_embedding, label, options)
    yield "training: transformer classifier", functools.partial(_classifier_steps, options)
    for label in decoder.TRAINED:
        yield f"training: language model, {label}", functools.partial(_language_model_steps, label)
    for name, model, shape in convolution.NETWORKS:
        label = f"gradient: {name} {'x'.join(map(str, shape))}"
        yield label, functools.partial(_gradients, model, shape)
    yield "prompt: SmolLM2-135M", functools.partial(_prompt, options, scratch)


def _fine_tuning(only: str) -> None:
    """Times whole processes of `jaxnets train --model bert`, where the tasks are at hand."""
    folder, rows = Path(os.environ.get("JAXNETS_DATA", "data"), "tasks"), []
    for task in "sst2", "trec50":
        if only in f"fine-tuning: {task}" and (folder / task).is_dir():
            train, test = (folder / task / f"{part}.jsonl.gz" for part in ("train", "test"))
            runs = [
                classifiers.run("bert", train, test, "--precision", p) for p in PRECISIONS.values()
            ]
            cells = (f"{run['accuracy']:.2%} in {run['seconds']:.1f} s" for run in runs)
            rows.append([task, *cells])
    if rows:
        report.print_table(["Fine-tuning MiniLM", *PRECISIONS], rows)


def main(options: argparse.Namespace) -> None:
    report.print_setting("jax", "torch", "openvino")
    if not peers_can_run():
        print("This processor cannot run PyTorch or OpenVINO in bfloat16, so they are left out.")
    rows, ratios = [], charts.Ratios()
    with tempfile.TemporaryDirectory() as scratch:
        for label, prepare in _races(options, Path(scratch)):
            if options.only in label:
                print(label, file=sys.stderr)
                times = race(prepare(), options.rounds or ROUNDS)
                ours = times.pop(OURS)
                ratios[label] = {who: seconds / ours for who, seconds in times.items()}
                others = "; ".join(f"{who} {ratio:.2f}x" for who, ratio in ratios[label].items())
                rows.append([label, f"{ours * 1e3:,.1f}", others])
    if rows:
        report.print_table(["In bfloat16", f"{OURS}, ms", "The others' time over that"], rows)
        charts.record(options.out / "bfloat16.svg", "bfloat16", ratios)
    _fine_tuning(options.only)
