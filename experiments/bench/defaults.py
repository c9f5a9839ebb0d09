"""The `bag` model with no options, beside TF-IDF and a linear SVM, on tasks of many shapes."""

import argparse
import sys

from experiments.bench import report, tasks


def main(options: argparse.Namespace) -> None:
    report.print_setting("jax", "scikit-learn")
    sources, rows = tasks.Sources.load(options.data), []
    for name, make in tasks.TASKS.items():
        if options.only in name:
            print(name, file=sys.stderr)
            task = make(sources)
            both = tasks.ours(task), tasks.svm(task)
            rows.append(
                [
                    name,
                    f"{len(task.train):,}",
                    *(f"{figures['accuracy']:.2%}" for figures in both),
                    " / ".join(f"{figures['seconds']:.1f}" for figures in both),
                    " / ".join(f"{figures['bytes'] / 1e6:,.1f}" for figures in both),
                ]
            )
    report.print_table(["Task", "Rows", report.OURS, "SVM", "Seconds", "Weights, MB"], rows)
