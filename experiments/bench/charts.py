"""The benchmarks' charts, and the README's of them all."""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

Ratios = dict[str, dict[str, float]]  # by row, then by peer

# A label, its benchmark, the rows that it averages, and the peers that it shows.
HEADLINES = [
    ("Softmax", "softmax", "softmax:", ["XLA", "PyTorch"]),
    ("Softmax backward", "softmax", "softmax backward:", ["XLA", "PyTorch"]),
    ("Cross-entropy + gradient", "softmax", "cross-entropy", ["XLA", "PyTorch"]),
    ("Sum", "reduce", "sum:", ["XLA", "PyTorch"]),
    ("LSTM + gradient", "rnn", r"LSTM \+ gradient:", ["Flax", "PyTorch"]),
    ("Transformer training", "training", "", ["Flax, in buckets", "PyTorch, sorted by length"]),
    ("Dense prediction", "inference", r"\S+ rows:", ["jit(vmap)", "PyTorch", "ONNX Runtime"]),
    ("AG News, prediction", "text", "prediction", ["fastText, 2M buckets"]),
    ("AG News, whole process", "text", "whole process", ["fastText, 2M buckets"]),
]
PLAIN_JAX = "XLA", "Flax", "jit(vmap)"


def record(path: Path, title: str, ratios: Ratios) -> None:
    """Draws the chart at `path`, and keeps its numbers beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".json").write_text(json.dumps(ratios))
    _draw(path, title, ratios)


def _new_figure(height: float) -> Any:
    """None, with a notice, where there is nothing to draw with."""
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
    """Each contestant's seconds and its accuracy in percent."""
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
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.use_sticky_edges = False
    axes.margins(0.1, 0.01)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set(title=title, xlabel="The peer's time over ours: right of the line, jaxnets is faster")
    figure.legend(loc="outside lower center", ncols=len(bars), frameon=False)
    _save(figure, path)


def headlines(folder: Path) -> Ratios:
    """Geometric means of what the benchmarks have recorded in `folder`."""
    means: Ratios = {}
    for label, name, pattern, peers in HEADLINES:
        path = folder / f"{name}.json"
        recorded = json.loads(path.read_text()) if path.exists() else {}
        rows = [row for key, row in recorded.items() if re.match(pattern, key)]
        for peer in peers:
            if values := [row[peer] for row in rows if peer in row]:
                library = peer.partition(",")[0]
                shown = "Plain JAX or Flax" if library in PLAIN_JAX else library
                means.setdefault(label, {})[shown] = statistics.geometric_mean(values)
    return means


def main(options: argparse.Namespace) -> None:
    if not (means := headlines(options.out)):
        sys.exit(f"There are no results in {options.out}; run some benchmarks first.")
    _draw(options.out / "headlines.svg", "", means)
