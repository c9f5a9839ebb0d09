"""Trains a topic classifier on AG News, tests it, and saves it in a run folder."""

if __name__ == "__main__":
    import experiments.startup  # noqa: F401 - Ctrl-C during the imports below gives no traceback

from collections.abc import Sequence

import jaxnets as jn
from jaxnets import cli


@cli.command
def main(arguments: Sequence[str] | None = None) -> None:
    given = cli.training_parser("python -m experiments.ag_news", __doc__).parse_args(arguments)
    options = cli.fit_options(given, "ag_news", keep_memory=True)
    data = jn.datasets.ag_news(given.data)
    classifier = jn.text.Classifier.fit(*data.train, classes=data.classes, **options)
    cli.report(classifier, data, options)


if __name__ == "__main__":
    main()
