"""Tables and charts of benchmark results."""

import importlib.metadata
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxnets_kernels._direct import usable_cores

OURS = "jaxnets"


def print_setting(*packages: str) -> None:
    """The machine and the versions, without which a figure means nothing."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    facts = [f"{names[0] if names else platform.machine()}, {usable_cores()} cores"]
    for package in packages:
        try:
            facts.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            facts.append(f"no {package} (the bench extra installs it)")
    print("; ".join(facts))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """In Markdown, ready for the docs."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    print()
    for first, *rest in (header, rule, *rows):
        print("|", " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]), "|")
    print(flush=True)


def draw_ratios(path: Path, title: str, ratios: dict[str, dict[str, float]]) -> None:
    """A bar for each row and peer: the peer's time over ours."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("No chart: the bench extra installs matplotlib.", file=sys.stderr)
        return
    peers = list(dict.fromkeys(peer for row in ratios.values() for peer in row))
    figure = Figure((8, 1.2 + 0.14 * len(ratios) * (len(peers) + 1)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(peers)
    for i, peer in enumerate(peers):
        values = {y + i * height: row[peer] for y, row in enumerate(ratios.values()) if peer in row}
        bars = axes.barh(list(values), [v - 1 for v in values.values()], height, 1, label=peer)
        axes.bar_label(bars, [f"{v:.1f}x" for v in values.values()], padding=2, fontsize=7)
    axes.set_yticks([y + 0.4 - height / 2 for y in range(len(ratios))], list(ratios), fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.use_sticky_edges = False
    axes.margins(0.08, 0.01)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set(
        title=title, xlabel="peer's time over jaxnets's (right of the line: jaxnets is faster)"
    )
    figure.legend(loc="outside lower center", ncols=len(peers), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Chart: {path}", file=sys.stderr)
