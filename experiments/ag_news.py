"""Trains a topic classifier on AG News, tests it, and saves it in a run folder."""

from collections.abc import Sequence

import jaxnets as jn
from jaxnets import cli


@cli.command
def main(arguments: Sequence[str] | None = None) -> None:
    options = cli.training_parser("python -m experiments.ag_news", __doc__).parse_args(arguments)
    folder = cli.run_folder(options.out, "ag_news")
    data = jn.datasets.ag_news(options.data)

    texts, labels = data.train
    settings = cli.fit_options(options)
    classifier = jn.text.Classifier.fit(texts, labels, classes=data.classes, **settings)

    metrics = cli.evaluate(classifier, data)
    classifier.save(folder, metrics=metrics | {"options": settings})
    cli.print_report(classifier, data, metrics, folder)


if __name__ == "__main__":
    main()
