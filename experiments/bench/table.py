"""Shared code for benchmarks of a single call: it times each shape and prints the tables."""

import argparse
import dataclasses
import os
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from experiments.bench import charts, report
from experiments.bench.race import ON_GPU, Contestant, race
from experiments.bench.report import OURS

FLOOR = "floor"
ROUNDS = 3 if ON_GPU else 7  # timings vary less on a GPU


@dataclasses.dataclass
class Heat:
    """One op at one shape."""

    contestants: dict[str, Contestant | None]
    expected: Any  # in float64
    floors: Sequence[Contestant | None] = ()  # baselines moving the same bytes; fastest is used
    bytes_moved: int = 0
    flops: int = 0  # replaces `floors` and `bytes_moved` for compute-bound ops


Entry = tuple[str, str, Callable[[], Heat]]  # the op, the shape, and how to set it up


def run(
    name: str, entries: Iterable[Entry], options: argparse.Namespace, *packages: str
) -> dict[tuple[str, str], dict[str, float]]:
    """Prints the tables, draws the chart, and returns each peer's time over ours."""
    report.print_setting("jax", "torch", *packages)
    malloc = "keeps freed memory" if "MALLOC_TRIM_THRESHOLD_" in os.environ else "has its defaults"
    print(f"float32 on {jax.devices()[0].device_kind}; medians, in ms;", end=" ")
    print("inputs rotate past the cache" if ON_GPU else f"malloc {malloc}, for everyone")
    rows, compile_seconds = [], []
    ratios: dict[tuple[str, str], dict[str, float]] = {}
    for op, shape, prepare in entries:
        if options.only not in f"{op} {shape}":
            continue
        print(f"{op} {shape}", file=sys.stderr)
        heat = prepare()
        for who, contestant in heat.contestants.items():
            if contestant:
                contestant.check(f"{who}'s {op}", heat.expected)
                compile_seconds += [contestant.compile_seconds] * (who == OURS)
        floors = {f"{FLOOR}{i}": floor for i, floor in enumerate(heat.floors)}
        times = race(heat.contestants | floors, options.rounds or ROUNDS)
        passes, ours = [times.pop(key) for key in floors if key in times], times.pop(OURS)
        ratios[op, shape] = {peer: seconds / ours for peer, seconds in times.items()}
        rate = f"{(heat.flops or heat.bytes_moved) / ours / 1e9:.0f}"
        figures = {OURS: f"{ours * 1e3:.3f}", "GFLOP/s" if heat.flops else "GB/s": rate}
        figures |= {"Of floor": f"{min(passes) / ours:.0%}"} if passes else {}
        figures |= {peer: f"{t * 1e3:.3f} ({t / ours:.2f}x)" for peer, t in times.items()}
        rows.append({"Op": f"{op} {shape}"} | figures)
    if not rows:
        sys.exit(f"No row contains {options.only!r}.")
    _print_rows(rows)
    _print_means(ratios)
    if any(compile_seconds):
        print(f"Compiling took jaxnets a median {statistics.median(compile_seconds) * 1e3:.0f} ms.")
    chart = {": ".join(key): row for key, row in ratios.items()}
    charts.record(options.out / f"{name}.svg", jax.devices()[0].device_kind, chart)
    return ratios


def _print_means(ratios: dict[tuple[str, str], dict[str, float]]) -> None:
    rows = []
    for op in dict.fromkeys(op for op, _ in ratios):
        group = [row for key, row in ratios.items() if key[0] == op]
        best = [min(row.values()) for row in group]
        columns = {peer: [row[peer] for row in group] for peer in group[0]}
        columns |= {"Fastest peer": best, "Worst shape": [min(best)]}
        means = {key: f"{statistics.geometric_mean(each):.2f}x" for key, each in columns.items()}
        rows.append({"Geometric mean": op} | means)
    _print_rows(rows)


def _print_rows(rows: list[dict[str, str]]) -> None:
    """Prints the rows as a table, with a blank cell where a peer did not run an op."""
    header = list(dict.fromkeys(key for row in [max(rows, key=len), *rows] for key in row))
    report.print_table(header, [[row.get(key, "") for key in header] for row in rows])
