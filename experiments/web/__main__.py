"""Writes the page on which to draw digits, for a run that has finished."""

if __name__ == "__main__":
    import experiments.startup  # noqa: F401 - Ctrl-C during the imports below gives no traceback

from collections.abc import Sequence

from experiments.web import page
from jaxnets import cli


@cli.command
def main(arguments: Sequence[str] | None = None) -> None:
    parser = cli.Parser("python -m experiments.web", description=__doc__)
    parser.add_argument(
        "run", type=page.path, metavar="RUN", help="the run folder that experiments.mnist wrote"
    )
    parser.add_argument("web", type=page.path, metavar="FOLDER", help=page.WEB_HELP)
    page.add_runtime_option(parser)
    given = parser.parse_args(arguments)
    page.write(given.run, given.web, given.runtime)
    page.report(given.run, given.web)


if __name__ == "__main__":
    main()
