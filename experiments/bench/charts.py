"""Draws each benchmark's chart, and a summary that compares every job with its fastest peer."""

import argparse
import dataclasses
import json
import re
import statistics
import sys
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from experiments.bench import report

Ratios = dict[str, dict[str, float]]  # the peer's time or memory over ours, by row and then by peer

# With its defaults, OpenVINO computes in bfloat16 where the processor can.
_LIKE_FOR_LIKE = f"(?!OpenVINO, its defaults|{report.OURS})"


class Job(NamedTuple):
    """A row of the summary. `rows` and `peers` are patterns for what a benchmark has recorded."""

    label: str
    benchmark: str
    rows: str
    peers: str = _LIKE_FOR_LIKE


WHOLE_JOBS = [
    Job("Train a text classifier on AG News", "text", "whole process"),
    Job("Train a text classifier on smaller sets", "classifiers", "bag"),
    Job("Train on frozen embeddings", "classifiers", "embed"),
    Job("Fine-tune MiniLM", "short_runs", "Fine-tuning"),
    Job("Train a transformer classifier, 140 steps", "short_runs", "The burn"),
    Job("Training steps of a transformer classifier", "training", ""),
    Job("Training steps of a language model", "decoder", "training"),
    Job("Training steps in bfloat16", "bfloat16", "training"),
    Job("Gradients of convolutional networks", "convolution", "gradient"),
    Job("Classify many texts", "text", "prediction"),
    Job("Classify one text", "text", "one text"),
    Job("Embed many texts, float32", "encoders", "many texts, float32"),
    Job(
        "Embed many texts, beside the peers' defaults",
        "encoders",
        "many texts, float32",
        ".*defaults",
    ),
    Job("Embed many texts, bfloat16", "bfloat16", "embedding"),
    Job("Embed many texts, int8", "encoders", "many texts, int8"),
    Job("Embed one text, float32", "encoders", "one text, float32"),
    Job("Embed one text, int8", "encoders", "one text, int8"),
    Job("Generate text, float32", "decoder", ".*, float32"),
    Job("Generate text, int8", "decoder", ".*, int8"),
    Job("Decode with Flan-T5, float32", "seq2seq", ".*, float32"),
    Job("Classify images, float32", "vision", ""),
    Job("Classify images, beside the peers' defaults", "vision", "", ".*defaults"),
    Job("Predict with small dense networks", "inference", ""),
    Job("Predict with convolutional networks", "convolution", "prediction"),
]
START_UP = [
    Job("Start, and embed one text", "encoders", "start"),
    # Only SmolLM2 runs in llama.cpp, which is the peer to beat in starting and in memory.
    Job("Start, and generate a first token", "decoder", "start: SmolLM2"),
]
MEMORY = [
    Job("Memory: train a text classifier on AG News", "text", "memory"),
    Job("Memory: train a transformer", "short_runs", "memory"),
    Job("Memory: embed texts", "encoders", "memory"),
    Job("Memory: generate text", "decoder", "memory: SmolLM2"),
]
SINGLE_OPS = [
    Job("Softmax and log-softmax", "softmax", "(log-)?softmax"),
    Job("Cross-entropy and its gradient", "softmax", "cross-entropy"),
    Job("Layer norm and its gradient", "softmax", "layer norm"),
    Job("Reductions", "reduce", ""),
    Job("Attention", "attention", ""),
    Job("LSTM and GRU", "rnn", ""),
]


@dataclasses.dataclass(frozen=True)
class Standing:
    """How a job compares with whichever peer is fastest in each of its cases."""

    peers: list[str]  # the peers that won at least one case, most frequent winner first
    ratios: list[float]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios)


def record(path: Path, title: str, ratios: Ratios) -> None:
    """Draws the chart at `path`, and keeps its numbers beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".json").write_text(json.dumps(ratios))
    _draw(path, title, ratios)


def _new_figure(height: float) -> Any:
    """Returns a figure, or prints a notice and returns None if matplotlib is missing."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("No chart: the bench extra installs matplotlib.", file=sys.stderr)
        return None
    return Figure((8, height), layout="constrained")


def _save(figure: Any, path: Path) -> None:
    import matplotlib

    figure.axes[0].spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
    print(f"Chart: {path}", file=sys.stderr)


def accuracy_by_time(
    path: Path, title: str, points: dict[str, tuple[float, float]], ours: Collection[str]
) -> None:
    """Plots accuracy against time. Each point is a contestant's (seconds, accuracy in percent)."""
    if not (figure := _new_figure(4)):
        return
    axes = figure.subplots()
    for name, point in points.items():
        label, color = (f"jaxnets {name}", "tab:blue") if name in ours else (name, "tab:gray")
        axes.scatter(*point, color=color)
        axes.annotate(label, point, (6, 4), textcoords="offset points", color=color)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g} s")
    axes.margins(0.2, 0.1)
    axes.set(title=title, xlabel="Whole process, geometric mean", ylabel="Mean accuracy, %")
    _save(figure, path)


def _set_ratio_axis(axes: Any, title: str) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.use_sticky_edges = False
    axes.margins(0.1, 0.01)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set(title=title, xlabel="The peer's time, or memory, over ours; above 1x, jaxnets leads")


def _draw(path: Path, title: str, ratios: Ratios) -> None:
    bars: dict[str, dict[float, float]] = {}
    ticks, y = [], 0.0
    for row in ratios.values():
        ticks.append(y + (len(row) - 1) / 2)
        for peer, ratio in row.items():
            bars.setdefault(peer, {})[y] = ratio
            y += 1
        y += 0.7
    if not (figure := _new_figure(1.2 + 0.16 * y)):
        return
    axes = figure.subplots()
    for peer, own in bars.items():
        drawn = axes.barh(list(own), [ratio - 1 for ratio in own.values()], 0.9, 1, label=peer)
        axes.bar_label(drawn, [f"{ratio:.2f}x" for ratio in own.values()], padding=2, fontsize=8)
    axes.set_yticks(ticks, list(ratios), fontsize=9)
    _set_ratio_axis(axes, title)
    figure.legend(loc="outside lower center", ncols=len(bars), frameon=False)
    _save(figure, path)


def standings(folder: Path, jobs: Iterable[Job]) -> dict[str, Standing]:
    """Compares each job with its best peers, from what the benchmarks recorded in `folder`."""
    found = {}
    for job in jobs:
        path = folder / f"{job.benchmark}.json"
        recorded = json.loads(path.read_text()) if path.exists() else {}
        cases = (
            {peer: ratio for peer, ratio in row.items() if re.match(job.peers, peer)}
            for key, row in recorded.items()
            if re.match(job.rows, key)
        )
        if rows := list(filter(None, cases)):
            fastest = Counter(min(row, key=row.__getitem__).partition(",")[0] for row in rows)
            peers = [peer for peer, _ in fastest.most_common()]
            found[job.label] = Standing(peers, [min(row.values()) for row in rows])
    return found


def headlines(folder: Path) -> Ratios:
    """For each whole job, the names of its fastest peers and the geometric mean of the ratios."""
    jobs = standings(folder, WHOLE_JOBS + START_UP).items()
    return {label: {", ".join(job.peers): job.mean} for label, job in jobs}


def _draw_headlines(path: Path, jobs: Ratios) -> None:
    if not (figure := _new_figure(0.7 + 0.26 * len(jobs))):
        return
    axes = figure.subplots()
    peers, means = zip(*(item for row in jobs.values() for item in row.items()), strict=True)
    colors = ["tab:blue" if mean >= 1 else "tab:orange" for mean in means]
    drawn = axes.barh(list(jobs), [mean - 1 for mean in means], 0.7, 1, color=colors)
    axes.bar_label(drawn, [f"{mean:.2f}x" for mean in means], padding=2, fontsize=8)
    _set_ratio_axis(axes, "Whole jobs beside the fastest peer")
    beside = axes.secondary_yaxis("right", frame_on=False)
    beside.set_yticks(range(len(peers)), peers, fontsize=8, color="dimgray")
    axes.margins(x=0.2)
    for each in axes, beside:
        each.tick_params("y", length=0)
    _save(figure, path)


def main(options: argparse.Namespace) -> None:
    if not (jobs := standings(options.out, WHOLE_JOBS + START_UP + MEMORY + SINGLE_OPS)):
        sys.exit(f"There are no results in {options.out}; run some benchmarks first.")
    rows = []
    for label, job in jobs.items():
        count, losses = len(job.ratios), sum(ratio < 1 for ratio in job.ratios)
        spread = f"{min(job.ratios):.2f}x to {max(job.ratios):.2f}x" * (count > 1)
        peers = ", ".join(job.peers)
        rows.append([label, peers, f"{job.mean:.2f}x", spread, f"{losses} of {count}"])
    report.print_table(["Job", "Best peer", "Its cost over ours", "Range", "Cases lost"], rows)
    if whole := headlines(options.out):
        _draw_headlines(options.out / "headlines.svg", whole)
