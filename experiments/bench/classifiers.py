"""Compares our text classifiers with their peers on real tasks, by score and by process time."""

import argparse
import gzip
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

from experiments.bench import charts, report
from experiments.bench.text import Figures, installed, run_peer, run_process, scores_of
from experiments.bench.text_peers import FASTTEXT, FROZEN, SVM

ENGLISH = "askubuntu", "clinc150", "sst2", "trec50", "tweeteval_emotion"
FEW_ROWS, FEW = "clinc150, 1,500 rows", 1500
SEVERAL = "goemotions", "cooking"
OURS = "bag", "embed", "bert"
# The contestants for each task. MiniLM knows only English, and n-grams cannot learn `cola`.
TASKS = {
    **dict.fromkeys(ENGLISH, (*OURS, FASTTEXT, SVM, FROZEN)),
    FEW_ROWS: (*OURS, FASTTEXT, SVM, FROZEN),
    "cola": ("bag", "embed", FASTTEXT, SVM),
    **dict.fromkeys(("gnad", "nusax", *SEVERAL), ("bag", FASTTEXT, SVM)),
}
Results = dict[str, dict[str, Figures]]  # by task, then by contestant


def _files(task: str, folder: Path, scratch: Path) -> tuple[Path, Path]:
    train, test = (
        folder / task.partition(",")[0] / f"{part}.jsonl.gz" for part in ("train", "test")
    )
    if task == FEW_ROWS:
        lines = random.Random(0).sample(gzip.decompress(train.read_bytes()).splitlines(), FEW)
        (train := scratch / train.name).write_bytes(gzip.compress(b"\n".join(lines)))
    return train, test


def run(name: str, train: Path, test: Path, *flags: str) -> Figures:
    if name not in OURS:
        return run_peer(name, train, test, 0)
    with tempfile.TemporaryDirectory() as out:
        arguments = "train", train, "--test", test, "--allow-new-labels", "--out", out, *flags
        return run_process("-m", "jaxnets", *arguments, "--model", name)[1] | scores_of(Path(out))


def _print(results: Results, *keys: str, only: tuple[str, ...] = ()) -> None:
    """Prints a row for each task that has the scores in `keys`, and a column per contestant."""

    def cell(figures: Figures | None) -> str:
        scores = [f"{100 * figures[key]:.1f}" for key in keys] if figures else []
        seconds = f" in {figures['seconds']:.1f} s" if figures and not only else ""
        return " / ".join(scores) + seconds

    tasks = {task: own for task, own in results.items() if keys[0] in own["bag"]}
    tasks = {task: own for task, own in tasks.items() if (task in SEVERAL) == ("micro_f1" in keys)}
    names = only or tuple(dict.fromkeys(name for own in tasks.values() for name in own))
    if rows := [[task, *(cell(own.get(name)) for name in names)] for task, own in tasks.items()]:
        report.print_table([" / ".join(keys).replace("_", " ").capitalize(), *names], rows)


def _summarize(results: Results, out: Path) -> None:
    english = [results[task] for task in ENGLISH]
    leads = [
        100 * (own["embed"]["accuracy"] - max(own[n]["accuracy"] for n in ("bag", FROZEN)))
        for own in english
    ]
    shares = [own["embed"]["seconds"] / own[FROZEN]["seconds"] for own in english]
    print(
        f"embed leads the better of bag and {FROZEN} by {statistics.fmean(leads):.1f} points on "
        f"average, and {min(leads):.1f} at least, in {min(shares):.2f} to {max(shares):.2f} of the "
        "latter's time."
    )
    points = {
        name: (
            statistics.geometric_mean(own[name]["seconds"] for own in english),
            100 * statistics.fmean(own[name]["accuracy"] for own in english),
        )
        for name in english[0]
    }
    charts.accuracy_by_time(out / "accuracy.svg", "Five English tasks", points, OURS)


def _record(results: Results, out: Path) -> None:
    """Records and charts each model's time against the peers that use the same approach."""
    ratios = charts.Ratios()
    for model, peers in {"bag": (FASTTEXT, SVM), "embed": (FROZEN,)}.items():
        for task, own in results.items():
            if row := {n: own[n]["seconds"] / own[model]["seconds"] for n in peers if n in own}:
                ratios[f"{model}: {task}"] = row
    if ratios:
        charts.record(out / "classifiers.svg", "Whole processes", ratios)


def main(options: argparse.Namespace) -> None:
    folder = options.data or Path(os.environ.get("JAXNETS_DATA", "data"), "tasks")
    if not (
        tasks := [t for t in TASKS if options.only in t and (folder / t.partition(",")[0]).is_dir()]
    ):
        sys.exit(f"{folder} has no such task; docs/benchmarks.md says how to lay them out.")
    report.print_setting("jax", "fasttext", "scikit-learn", "sentence-transformers", "torch")
    results: Results = {task: {} for task in tasks}
    with tempfile.TemporaryDirectory() as scratch:
        for task in tasks:
            files = _files(task, folder, Path(scratch))
            for name in (name for name in TASKS[task] if name in OURS or installed(name)):
                results[task][name] = figures = run(name, *files)
                print(f"{task}, {name}: {figures['seconds']:.1f} s", file=sys.stderr)
    _print(results, "accuracy")
    _print(results, "precision_at_1", "micro_f1")
    _print(results, "confidence", "accuracy", only=OURS)
    _record(results, options.out)
    if installed(FROZEN) and results.keys() >= {*ENGLISH}:
        _summarize(results, options.out)
