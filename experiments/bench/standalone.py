"""Times `jaxnets export --c` beside fastText's C++ on AG News, one text at a time.

It needs fastText's command and library: Debian's `fasttext` and `libfasttext-dev`. For a build of
your own, name its folders in `CPATH` and `LIBRARY_PATH`.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxnets as jn
from experiments.bench import report

PEERS = {
    "fastText, its authors' settings": ["-dim", "10", "-lr", "0.25", "-wordNgrams", "2"],
    "fastText, its defaults": [],
    "fastText, 10 dimensions and no bigrams": ["-dim", "10", "-lr", "0.25"],
}
_SMALLEST_PROGRAM = "int main(int n, char **a) { float p[4]; return topics_predict(*a, n, p); }"


def _cleaned(text: str) -> str:
    """fastText needs this to be accurate, and its time leaves it out."""
    return " ".join(re.findall(r"\w+", text.lower()))


def main(options: argparse.Namespace) -> None:
    report.print_setting()
    data = jn.datasets.ag_news(options.data)
    model = jn.text.Classifier.fit(*data.train, max_size=1_000_000, progress=False)
    number = {name: i for i, name in enumerate(model.classes)}
    with tempfile.TemporaryDirectory() as scratch:

        def call(*command: object) -> str:
            words = list(map(str, command))
            return subprocess.check_output(words, cwd=scratch, text=True)

        files = {
            "train": [
                f"__label__{number[c]} {_cleaned(t)}" for t, c in zip(*data.train, strict=True)
            ],
            "raw": [" ".join(text.split()) for text in data.test.texts],
            "cleaned": list(map(_cleaned, data.test.texts)),
            "main.c": ['#include "topics.c"', _SMALLEST_PROGRAM],
        }
        for name, lines in files.items():
            Path(scratch, name).write_text("\n".join(lines) + "\n", "utf-8")
        model.save(Path(scratch, "run"))
        call(sys.executable, "-m", "jaxnets", "export", "run", "--c", "topics.c")
        call("cc", "-O2", "main.c", "-o", "program")
        call("cc", "-O2", "-c", "topics.c")
        call("c++", "-O2", Path(__file__).with_suffix(".cc"), "topics.o", "-lfasttext", "-pthread")
        models = [f"{i}.bin" for i in range(len(PEERS))]
        for i, flags in enumerate(PEERS.values()):
            call("fasttext", "supervised", "-input", "train", "-output", i, "-verbose", 0, *flags)
        lines = call("./a.out", options.rounds or 15, "raw", "cleaned", *models).splitlines()
        sizes = [Path(scratch, name).stat().st_size for name in ("program", *models)]

    found = np.loadtxt(lines).reshape(-1, len(sizes), 1 + len(data.test.texts))
    seconds = np.median(found[..., 0], 0)
    right = (found[0, :, 1:] == [number[label] for label in data.test.labels]).mean(-1)
    rows = [
        [
            name,
            f"{share:.2%}",
            f"{own * 1e6:.2f} µs",
            f"{own / seconds[0]:.2f}x",
            f"{size / 1e6:.2f} MB",
        ]
        for name, share, own, size in zip(["jaxnets", *PEERS], right, seconds, sizes, strict=True)
    ]
    report.print_table(["", "Accuracy", "One text", "Its time over ours", "Size"], rows)
