"""The `bag` model on AG News: each contestant's whole process, from start to exit."""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jaxnets as jn
from experiments.bench import charts, report, text_peers
from experiments.bench.report import OURS

Figures = dict[str, float]
FLAGS = {OURS: (), f"{OURS}, --max-size 1MB": ("--max-size", "1MB")}
PEERS = "fastText, 10M buckets", "fastText, 2M buckets", text_peers.SVM
# Starts a command from a small process, since a child's peak memory starts from its parent's.
_LAUNCHER = """import json, os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE)
output = b""
while (byte := child.stdout.read(1)).isspace():
    output += byte
first = time.perf_counter() - start
output += byte + child.stdout.read()
_, status, usage = os.wait4(child.pid, 0)
memory = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
figures = {"first_output": first, "seconds": time.perf_counter() - start, "memory": memory}
print(json.dumps([output.decode(errors="replace"), figures]))
sys.exit(status != 0)"""


def run_command(command: Sequence[str], env: dict[str, str] | None = None) -> tuple[str, Figures]:
    """Gives a command's output, the seconds until it first prints and ends, and its peak memory."""
    done = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, *command],
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    output, figures = json.loads(done.stdout)
    return output, figures


def run_process(*arguments: object) -> tuple[str, Figures]:
    """Runs Python with these arguments, as `run_command` does."""
    return run_command([sys.executable, *map(str, arguments)])


def installed(peer: str) -> bool:
    return importlib.util.find_spec(text_peers.PEERS[peer][0]) is not None


def run_peer(*arguments: object) -> Figures:
    output, figures = run_process("-P", text_peers.__file__, *arguments)
    return figures | json.loads(output)


def scores_of(run: Path) -> Figures:
    """Reads a run's metrics and its size on disk, under the keys that the peers use."""
    metrics = json.loads((run / "metrics.json").read_text())
    scores = {key.removeprefix("test_"): value for key, value in metrics.items()}
    return scores | {"bytes": sum(path.stat().st_size for path in run.iterdir())}


def main(options: argparse.Namespace) -> None:
    data, seeds = jn.datasets.ag_news(options.data), range(options.rounds or 5)
    report.print_setting("jax", "fasttext", "scikit-learn")
    print(
        f"{data.name}: {len(data.train.texts):,} training rows, {len(data.test.texts):,} test rows"
    )
    peers, files = (
        list(filter(installed, PEERS)),
        [data.folder / f"{n}.csv" for n in ("train", "test")],
    )
    runs: dict[str, list[Figures]] = {name: [] for name in (*FLAGS, *peers)}
    with tempfile.TemporaryDirectory() as scratch:
        for seed in seeds:
            print(f"seed {seed}", file=sys.stderr)
            for name, flags in FLAGS.items():
                out = Path(scratch, f"{name} {seed}")
                arguments = "--data", data.folder, "--seed", seed, "--out", out, *flags
                runs[name].append(
                    run_process("-m", "experiments.ag_news", *arguments)[1] | scores_of(out)
                )
            for name in peers:
                runs[name].append(run_peer(name, *files, seed))
        more = {name: run_peer(name, *files, 0, "--measure") for name in peers}
        for name in FLAGS:
            predict = jn.text.Classifier.load(Path(scratch, f"{name} 0")).predict
            more[name] = text_peers.prediction_times(predict, data.test.texts)

    seconds = {name: statistics.median(run["seconds"] for run in own) for name, own in runs.items()}
    memory = {name: max(run["memory"] for run in own) for name, own in runs.items()}
    rows = [
        [
            name,
            f"{statistics.fmean(run['accuracy'] for run in own):.2%}",
            f"{min(run['accuracy'] for run in own):.2%}",
            f"{seconds[name]:.2f} s",
            f"{more[name]['rate']:,.0f}",
            f"{more[name]['alone'] * 1e6:,.0f} µs",
            f"{memory[name] / 1e6:.0f} MB",
            f"{own[0]['bytes'] / 1e6:.1f} MB",
        ]
        for name, own in runs.items()
    ]
    header = "Accuracy", "Worst seed", "Whole process", "Texts a second", "One text", "Peak memory"
    report.print_table(["", *header, "Saved"], rows)
    if peers:
        ratios = {
            "whole process": {peer: seconds[peer] / seconds[OURS] for peer in peers},
            "memory": {peer: memory[peer] / memory[OURS] for peer in peers},
            "prediction": {peer: more[OURS]["rate"] / more[peer]["rate"] for peer in peers},
            "one text": {peer: more[peer]["alone"] / more[OURS]["alone"] for peer in peers},
        }
        charts.record(options.out / "text.svg", "AG News", ratios)
