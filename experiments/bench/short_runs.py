"""Short training runs as whole processes, loading and compiling included, beside PyTorch."""

import argparse
import importlib.util
import json
import statistics
import sys
import tempfile
from pathlib import Path

import jaxnets as jn
from experiments.bench import charts, report, short_runs_peer
from experiments.bench.report import OURS
from experiments.bench.text import run_process

# Each value is the number of rows to use and the keyword arguments of `Classifier.fit`.
RUNS = {
    "Fine-tuning MiniLM, 2,000 rows, 3 epochs": (2000, {"model": "bert", "epochs": 3}),
    "The burn preset, 140 steps": (
        4480 * 10 // 9,
        {"model": "transformer", "preset": "burn", "max_steps": 140},
    ),
}
FIT = """import json, sys, jaxnets as jn
texts, labels, keywords = json.load(open(sys.argv[1]))
print(jn.text.Classifier.fit(texts, labels, **keywords).history[-1]["validation_accuracy"])"""


def main(options: argparse.Namespace) -> None:
    report.print_setting("jax", "torch", "transformers")
    is_file = options.data and options.data.is_file()
    texts, labels = (
        jn.text.read(options.data) if is_file else jn.datasets.ag_news(options.data).train
    )
    commands = {OURS: ["-c", FIT]}
    if importlib.util.find_spec("torch") and importlib.util.find_spec("transformers"):
        commands["PyTorch"] = ["-P", short_runs_peer.__file__]
    rows, ratios = [], charts.Ratios()
    for run, (count, keywords) in RUNS.items():
        if options.only not in run:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            some = [column[:: max(1, len(texts) // count)][:count] for column in (texts, labels)]
            (path := Path(scratch, "job.json")).write_text(json.dumps([*some, keywords]))
            print(run, file=sys.stderr)
            turns = [
                {who: run_process(*command, path) for who, command in commands.items()}
                for _ in range(options.rounds or 1)
            ]
        seconds = {who: statistics.median(t[who][1]["seconds"] for t in turns) for who in commands}
        for who, (accuracy, figures) in turns[-1].items():
            ratio, memory = seconds[who] / seconds[OURS], figures["memory"] / 1e9
            cells = f"{seconds[who]:.1f} ({ratio:.2f}x)", f"{memory:.2f}", f"{float(accuracy):.1%}"
            rows.append([f"{run}: {who}", *cells])
            if who != OURS:
                ratios[run] = {who: ratio}
                ratios[f"memory: {run}"] = {who: figures["memory"] / turns[-1][OURS][1]["memory"]}
    if not rows:
        sys.exit(f"No row contains {options.only!r}.")
    report.print_table(["", "Seconds", "Peak memory, GB", "Held-out accuracy"], rows)
    if ratios:
        charts.record(options.out / "short_runs.svg", "Short runs", ratios)
