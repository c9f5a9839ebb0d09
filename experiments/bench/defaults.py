"""The `bag` model with no options, beside TF-IDF and a linear SVM, on made-up tasks."""

import argparse
import sys
import time

from experiments.bench import report, tasks


def main(options: argparse.Namespace) -> None:
    report.print_setting("jax", "scikit-learn")
    sources, rows = tasks.Sources.load(options.data), []
    for name, make in tasks.TASKS.items():
        if options.only in name:
            print(name, file=sys.stderr)
            task = make(sources)
            row = [name, f"{len(task.train):,}"]
            for contestant in tasks.ours, tasks.svm:
                start, figures = time.perf_counter(), contestant(task)
                seconds, size = time.perf_counter() - start, figures["bytes"] / 1e6
                row.append(f"{figures['accuracy']:.1%} in {seconds:.1f} s, {size:,.1f} MB")
            rows.append(row)
    report.print_table(["Task", "Rows", report.OURS, "SVM"], rows)
