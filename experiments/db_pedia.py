"""Trains a classifier of encyclopaedia entries on DBpedia-14, tests it, and saves it."""

if __name__ == "__main__":
    import experiments.startup  # noqa: F401 - Ctrl-C during the imports below gives no traceback

from collections.abc import Sequence

import jaxnets as jn
from jaxnets import cli


@cli.command
def main(arguments: Sequence[str] | None = None) -> None:
    given = cli.training_parser("python -m experiments.db_pedia", __doc__).parse_args(arguments)
    options = cli.fit_options(given, "db_pedia", keep_memory=True)
    data = jn.datasets.db_pedia(given.data)
    classifier = jn.text.Classifier.fit(*data.train, classes=data.classes, **options)
    cli.report(classifier, data, options)


if __name__ == "__main__":
    main()
