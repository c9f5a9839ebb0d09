"""How the time and memory of `jaxnets train` and `jaxnets predict --input` grow with the file."""

import argparse
import csv
import tempfile
from pathlib import Path

import jaxnets as jn
from experiments.bench import report, tasks
from experiments.bench.text import run_process


def main(options: argparse.Namespace) -> None:
    report.print_setting("jax")
    news, table = list(zip(*jn.datasets.ag_news(options.data).train, strict=True)), []
    with tempfile.TemporaryDirectory() as scratch:
        for count in 60_000, 600_000:
            path, run = Path(scratch, f"{count}.csv"), Path(scratch, str(count))
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerow(["text", "label"])
                csv.writer(file).writerows(tasks.spliced(news, count))
            row = [f"{count:,}", f"{path.stat().st_size / 1e6:.0f} MB"]
            train, predict = ("train", path, "--out", run), ("predict", run, "--input", path)
            for arguments in train, predict, (*predict, "--output", Path(scratch, "out.csv")):
                figures = run_process("-m", "jaxnets", *arguments)[1]
                row += f"{figures['seconds']:.1f} s", f"{figures['memory'] / 1e6:,.0f} MB"
            table.append(row)
    jobs = (cell for job in ("Train", "Predict", "With --output") for cell in (job, "Peak memory"))
    report.print_table(["Rows", "File", *jobs], table)
