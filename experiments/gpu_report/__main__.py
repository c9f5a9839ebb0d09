"""Checks and times jaxnets on a CUDA card, most important first, into one Markdown file.

It uses no network. With no card it rehearses on the CPU, at small sizes.
"""

if __name__ == "__main__":
    import experiments.startup  # noqa: F401 - Ctrl-C during the imports below gives no traceback

import argparse
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from jaxnets import cli


@dataclasses.dataclass(frozen=True)
class Part:
    """One section of the report. `function` prints it, and `share` weights its time budget."""

    title: str
    function: str
    share: int


PARTS = {
    "machine": Part("The machine", "checks:machine", 2),
    "ops": Part("The default ops against float64", "checks:default_ops", 7),
    "ag_news": Part("AG News: training and prediction", "checks:ag_news", 11),
    "long_text": Part("A long text among short ones", "large:long_text", 5),
    "decoding": Part("Decoding", "large:decoding", 5),
    "training": Part("A language model's step in bfloat16", "large:training", 5),
    "softmax": Part("Softmax and cross-entropy", "timings:softmax_family", 7),
    "reductions": Part("Reductions", "timings:reductions", 4),
    "thresholds": Part("Pallas beside XLA, where the default changes", "timings:thresholds", 4),
    "norms": Part("The kernels of the norms, which are opt-in", "timings:norms", 3),
    "attention": Part("Attention in bfloat16", "timings:attention", 4),
    "lstm": Part("The LSTM through cuDNN, which is opt-in", "timings:lstm", 3),
    "layers": Part("Attention in float32, the LSTM and Predictor", "timings:layers", 4),
}
_CALL = "import pkgutil, sys; pkgutil.resolve_name(sys.argv[1])(*sys.argv[2:])"
_OVERRUN = 1.5  # a part may take this multiple of its share of the remaining time
_ERROR_LINES = 25


def run_part(part: Part, report: TextIO, seconds: float, data: str | None) -> str:
    """Runs a part in its own process, and returns whether it passed, failed or was cut off.

    The part writes straight into the report, so its results so far survive a crash.
    """
    variables = {"JAXNETS_OFFLINE": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    function = f"{__package__}.{part.function}"
    arguments = [data] if data and part is PARTS["ag_news"] else []
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", _CALL, function, *arguments],
            env=os.environ | variables,
            stdout=report,
            stderr=errors,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
            fate = "passed" if status == 0 else f"FAILED with exit status {status}"
        except subprocess.TimeoutExpired:
            fate = "CUT OFF"
        finally:
            if process.poll() is None:  # kill its children too, since they may hold the GPU
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        errors.seek(0)
        if fate != "passed" and (last := errors.readlines()[-_ERROR_LINES:]):
            print("\n```text", "".join(last).rstrip(), "```", sep="\n", file=report)
    return fate


@cli.command
def main(arguments: Sequence[str] | None = None) -> None:
    parser = cli.Parser("python -m experiments.gpu_report", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/gpu-report.md"), help="(default: %(default)s)")
    about = "AG News's folder (default: in $JAXNETS_DATA or the cache, else the bundled sample)"
    add("--data", metavar="FOLDER", help=about)
    add("--minutes", type=float, default=7.5, help="the limit for all parts (default: %(default)s)")
    add("--only", nargs="+", choices=PARTS, metavar="PART", help=f"of {', '.join(PARTS)}")
    write_report(parser.parse_args(arguments))


def write_report(options: argparse.Namespace) -> None:
    parts = [part for name, part in PARTS.items() if name in (options.only or PARTS)]
    deadline, fates = time.monotonic() + 60 * options.minutes, []
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text("# jaxnets GPU report\n")
    with options.out.open("a", buffering=1, encoding="utf-8") as report:
        for i, part in enumerate(parts):
            print(f"\n## {part.title}\n", file=report)
            start = time.monotonic()
            share = min(1, _OVERRUN * part.share / sum(later.share for later in parts[i:]))
            fates.append(run_part(part, report, share * (deadline - start), options.data))
            outcome = f"{fates[-1]} after {time.monotonic() - start:.0f} s"
            print(f"\nThis part: {outcome}.", file=report)
            print(f"{part.title}: {outcome}", file=sys.stderr)
    print(f"{fates.count('passed')} of {len(parts)} parts passed. The report is {options.out}")
    if set(fates) != {"passed"}:
        sys.exit(1)


if __name__ == "__main__":
    main()
