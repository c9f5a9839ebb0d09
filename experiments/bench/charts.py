"""Charts of the peers' times over ours: one for each benchmark, and the README's of them all."""

import argparse
import json
import re
import statistics
import sys
from pathlib import Path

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


def _draw(path: Path, title: str, ratios: Ratios) -> None:
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        print("No chart: the bench extra installs matplotlib.", file=sys.stderr)
        return
    bars: dict[str, dict[float, float]] = {}
    ticks, y = [], 0.0
    for row in ratios.values():
        ticks.append(y + (len(row) - 1) / 2)
        for peer, ratio in row.items():
            bars.setdefault(peer, {})[y] = ratio
            y += 1
        y += 0.7
    figure = Figure((8, 1.2 + 0.16 * y), layout="constrained")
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
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(title=title, xlabel="The peer's time over ours: right of the line, jaxnets is faster")
    figure.legend(loc="outside lower center", ncols=len(bars), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
    print(f"Chart: {path}", file=sys.stderr)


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
