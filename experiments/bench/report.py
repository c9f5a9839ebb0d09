"""Tables of benchmark results."""

import importlib.metadata
import platform
from collections.abc import Sequence
from pathlib import Path

from jaxnets.predictor import usable_cores

OURS = "jaxnets"


def print_setting(*packages: str) -> None:
    """Prints the CPU, its core count and the versions of `packages`."""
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
    """Prints a Markdown table that can be pasted into the docs."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    print()
    for first, *rest in (header, rule, *rows):
        print("|", " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]), "|")
    print(flush=True)
