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
            accuracies = [f"{figures['accuracy']:.2%}" for figures in both]
            sizes = [f"{figures['bytes'] / 1e6:,.1f} MB" for figures in both]
            rows.append([name, f"{len(task.train):,}", *accuracies, *sizes])
    header = ["Task", "Rows", report.OURS, "SVM", "Our weights", "The SVM's"]
    report.print_table(header, rows)
