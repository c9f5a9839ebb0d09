"""Training steps of the `burn` preset, on real AG News batches of 32."""

import argparse
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxnets as jn
from experiments.bench import charts, report, training_peers
from experiments.bench.race import HAS_TORCH, wait_until_idle
from experiments.bench.report import OURS
from experiments.bench.text import run_process
from experiments.bench.training_peers import Step
from jaxnets.text._batching.buckets import LabelledSequences, choose_lengths
from jaxnets.text._batching.unpadded import LabelledRows, supports_sequence_packing
from jaxnets.text._recipes import networks
from jaxnets.text._recipes.options import Options
from jaxnets.text._tasks import OneLabel
from jaxnets.training import Batch, Trainer
from jaxnets.training._sparse import Selector

SIZE, BATCHES, A_TURN = 32, 24, 4
MEMORY_STEPS = 3


def our_step(recipe: networks.Recipe, precision: str | None = None) -> Step:
    """Builds the training step that `jn.fit` runs for each batch."""
    optimizer, key = networks.optimizer(recipe, training_peers.RATE), jax.random.key(0)
    trainer = Trainer(recipe.model, loss=OneLabel().loss, optimizer=optimizer, precision=precision)
    advance, select = jax.jit(trainer._step, donate_argnums=0), Selector(recipe.model)
    training = jax.jit(trainer.init)(key)

    def run(batch: Batch) -> Any:
        nonlocal training
        training, scores = advance(training, batch, select(batch), key)
        return jax.tree.leaves(scores)[0]

    return run


def run_steps(step: Step, batches: Sequence[Batch]) -> None:
    if not np.isfinite([step(batch) for batch in batches][-1].tolist()).all():
        raise AssertionError("the loss is not finite")


def _seconds(step: Step, batches: Sequence[Batch]) -> float:
    wait_until_idle()
    start = time.perf_counter()
    run_steps(step, batches)
    return time.perf_counter() - start


def _peak_memory(texts: Sequence[str]) -> float:
    """Returns the peak memory in bytes of a whole training process that runs on `texts`."""
    rows = "".join(f'{i % 4 + 1},,"{text.replace(chr(34), "")}"\n' for i, text in enumerate(texts))
    with tempfile.TemporaryDirectory() as scratch:
        for name in "train.csv", "test.csv":
            Path(scratch, name).write_text(rows, encoding="utf-8")
        command = "-m", "experiments.ag_news", "--preset", "burn", "--max-steps", MEMORY_STEPS
        return run_process(*command, "--data", scratch, "--out", Path(scratch, "run"))[1]["memory"]


class Work:
    """The texts that all contestants get: evenly spaced batches of the set, sorted by length."""

    def __init__(self, options: argparse.Namespace) -> None:
        data, self._random = jn.datasets.ag_news(options.data), np.random.default_rng(0)
        self.recipe = networks.burn((), len(data.classes), Options("transformer", "burn"))
        self._sequences = self.recipe.tokenizer(data.train.texts)
        self._labels = np.array([data.classes.index(label) for label in data.train.labels], "int32")
        by_length = np.argsort(self._sequences.lengths, kind="stable")
        starts = ((np.arange(BATCHES) + 0.5) / BATCHES * (len(by_length) - SIZE)).astype(int)
        self.rows = by_length[starts[:, None] + np.arange(SIZE)].ravel()
        self.tokens = self._sequences.lengths[self.rows].sum()
        self.longest = [data.train.texts[row] for row in by_length[-SIZE:]]

    def our_batches(self) -> list[Batch]:
        if not supports_sequence_packing(self.recipe.model, jax.devices()):
            return self.in_buckets()
        unpadded = LabelledRows(self._sequences, self._labels, self.rows, SIZE)
        return [unpadded.batch(own, SIZE) for own in unpadded.order(self._random, SIZE)]

    def in_buckets(self) -> list[Batch]:
        return self._batches(choose_lengths(self._sequences.lengths, SIZE), shuffled=False)

    def padded_to_longest(self, shuffled: bool = False) -> list[Batch]:
        return self._batches(range(self._sequences.max_length + 1), shuffled)

    def _batches(self, lengths: Sequence[int], shuffled: bool) -> list[Batch]:
        examples = LabelledSequences(self._sequences, self._labels, self.rows, lengths)
        order = self._random.permutation(len(self.rows)) if shuffled else np.arange(len(self.rows))
        groups = self._random.permutation(order.reshape(-1, SIZE))
        return [examples.batch(own, SIZE) for own in groups]


def main(options: argparse.Namespace) -> None:
    report.print_setting("jax", "flax", "torch")
    work = Work(options)
    memory, vocabulary = _peak_memory(work.longest), work.recipe.tokenizer.vocabulary
    entries = {OURS: (our_step(work.recipe), work.our_batches())}
    if HAS_TORCH:
        pytorch = training_peers.pytorch(vocabulary)
        entries["PyTorch, sorted by length"] = pytorch, work.padded_to_longest()
        entries["PyTorch, random batches"] = pytorch, work.padded_to_longest(shuffled=True)
    entries["Flax, in buckets"] = training_peers.flax(vocabulary), work.in_buckets()

    for name, (run, own) in entries.items():
        print(f"{name}: warming up", file=sys.stderr)
        shapes = list({batch.x.shape: batch for batch in own}.values())
        _seconds(run, shapes[:2] if name.startswith("PyTorch") else shapes)  # JAX compiles each
    seconds, rounds = dict.fromkeys(entries, 0.0), options.rounds or 1
    for start in [*range(0, BATCHES, A_TURN)] * rounds:
        for name, (run, own) in entries.items():
            seconds[name] += _seconds(run, own[start : start + A_TURN]) / rounds

    table = [
        [
            name,
            f"{len(work.rows) / seconds[name]:.1f}",
            f"{1 - work.tokens / sum(batch.x.size for batch in own):.1%}",
            f"{seconds[name] / seconds[OURS]:.2f}x",
        ]
        for name, (_, own) in entries.items()
    ]
    report.print_table(["", "Examples a second", "Padding", "Time over ours"], table)
    print(f"Peak memory of jaxnets's whole process, on the longest texts: {memory / 1e9:.2f} GB.")
    print("Our AdamW updates only the embedding rows in use; the peers' updates them all.")
    ratios = {name: seconds[name] / seconds[OURS] for name in entries if name != OURS}
    charts.record(options.out / "training.svg", "The burn preset", {"training": ratios})
