"""The `bag` model on AG News: each contestant's whole process, from start to exit."""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jaxnets as jn
from experiments.bench import charts, report, text_peers
from experiments.bench.report import OURS

Figures = dict[str, float]


def run_process(*arguments: object) -> tuple[str, Figures]:
    """Runs Python; gives its output, its wall time and its peak memory."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=out, stderr=err)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds, _, _ = time.perf_counter() - start, out.seek(0), err.seek(0)
        if process.returncode:
            sys.exit(f"{arguments} failed:\n{err.read()}")
        memory = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return out.read(), {"seconds": seconds, "memory": memory}


def _run(name: str, folder: Path, seed: int, out: Path) -> Figures:
    if name != OURS:
        output, figures = run_process("-P", text_peers.__file__, name, folder, seed)
        return figures | json.loads(output)
    _, figures = run_process(
        "-m", "experiments.ag_news", "--data", folder, "--seed", seed, "--out", out
    )
    return figures | {"accuracy": json.loads((out / "metrics.json").read_text())["test_accuracy"]}


def _measure(name: str, folder: Path, texts: list[str], run: Path) -> Figures:
    if name != OURS:
        return json.loads(run_process("-P", text_peers.__file__, name, folder, 0, "--measure")[0])
    rate = text_peers.prediction_rate(jn.text.Classifier.load(run).predict, texts)
    return {"rate": rate, "bytes": sum(path.stat().st_size for path in run.iterdir())}


def main(options: argparse.Namespace) -> None:
    data, seeds = jn.datasets.ag_news(options.data), range(options.rounds or 3)
    report.print_setting("jax", "fasttext", "scikit-learn")
    print(
        f"{data.name}: {len(data.train.texts):,} training rows, {len(data.test.texts):,} test rows"
    )
    peers = [name for name, peer in text_peers.PEERS.items() if importlib.util.find_spec(peer[0])]
    names = [OURS, *peers]
    runs: dict[str, list[Figures]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as scratch:
        for seed in seeds:
            for name in names:
                print(f"{name}, seed {seed}", file=sys.stderr)
                runs[name].append(_run(name, data.folder, seed, Path(scratch, str(seed))))
        more = {n: _measure(n, data.folder, data.test.texts, Path(scratch, "0")) for n in names}

    seconds = {name: statistics.median(run["seconds"] for run in runs[name]) for name in names}
    rows = [
        [
            name,
            f"{statistics.fmean(run['accuracy'] for run in runs[name]):.2%}",
            " ".join(f"{run['accuracy'] * 100:.2f}" for run in runs[name]),
            f"{seconds[name]:.1f} s",
            f"{more[name]['rate']:,.0f}",
            f"{max(run['memory'] for run in runs[name]) / 1e6:.0f} MB",
            f"{more[name]['bytes'] / 1e6:.0f} MB",
        ]
        for name in names
    ]
    header = ["", "Accuracy", "By seed", "Whole process", "Texts a second", "Peak memory", "Model"]
    report.print_table(header, rows)
    if peers:
        ratios = {
            "whole process": {peer: seconds[peer] / seconds[OURS] for peer in peers},
            "prediction": {peer: more[OURS]["rate"] / more[peer]["rate"] for peer in peers},
        }
        charts.record(options.out / "text.svg", "AG News", ratios)
