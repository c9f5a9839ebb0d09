"""The `jaxnets` command."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxnets._errors import InputError
from jaxnets.cli._info import info
from jaxnets.cli._labelled import evaluate, train
from jaxnets.cli._shell import Parser, command
from jaxnets.cli._texts import predict_texts
from jaxnets.cli._training import add_training_options

_MODEL = "a run folder, or a .safetensors or Fortran model"
_FILE = "CSV, TSV, JSON Lines, a JSON array, fastText lines or Parquet; it may be gzipped"


def predict(options: argparse.Namespace) -> None:
    path = Path(options.run)
    if options.input is not None and options.texts:
        raise InputError(f"give TEXT or --input, not both; got {options.texts[0][:40]!r}")
    of_texts = options.text or options.lines or options.encoding or options.header is not None
    if of_texts and (options.input is None or path.is_file()):
        raise InputError("the options for reading a file need a run folder and --input FILE")
    if path.is_file():
        if options.input is None:
            raise InputError(
                f"{path} is a file: give its rows with --input FILE, or for texts the run folder"
            )
        from jaxnets.cli._rows import predict_rows  # texts need none of it

        predict_rows(options)
    elif not path.exists():
        raise InputError(f"{path} does not exist; give a run folder or a model file")
    elif options.output or options.dtype:
        raise InputError("--output and --dtype need a model file and --input FILE")
    elif options.input is None and not options.texts:
        raise InputError("give a TEXT to classify, or --input FILE; see jaxnets predict --help")
    else:
        predict_texts(options)


def export(options: argparse.Namespace) -> None:
    from jaxnets.cli._export import export  # no other command needs it

    export(options)


def _add_file_options(parser: Parser, labelled: bool) -> None:
    add = parser.add_argument_group("reading the file").add_argument
    column = "a name, or a number from 1"
    add("--text", action="append", default=[], metavar="COLUMN", help=f"{column}; repeat to join")
    if labelled:
        add("--label", metavar="COLUMN", help=f"{column} (default for both: found in the file)")
        add("--allow-new-labels", action="store_true", help="count unseen test labels as mistakes")
    else:
        add("--lines", action="store_true", help="each line is a text, whatever it looks like")
    add("--header", type=int, metavar="LINE", help="the line that names the columns; 0 for none")
    add("--encoding", metavar="NAME", help="if it is not UTF-8, UTF-16 or Windows-1252")


def _parser() -> Parser:
    parser = Parser("jaxnets", description="Neural networks and text classifiers on JAX.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, function: Callable[[argparse.Namespace], None], about: str) -> Parser:
        subparser = commands.add_parser(name, help=about, description=about)
        subparser.set_defaults(function=function)
        return subparser

    sub = add("train", train, "train a classifier on a file of texts and labels")
    sub.add_argument("file", metavar="FILE", help=_FILE)
    sub.add_argument("--test", metavar="FILE", help="to score on (default: a held-out split)")
    add_training_options(sub)
    _add_file_options(sub, labelled=True)

    sub = add("eval", evaluate, "score a classifier on a file of texts and labels")
    sub.add_argument("run", metavar="RUN", help="a run folder")
    sub.add_argument("file", metavar="FILE", help=_FILE)
    sub.add_argument("--json", action="store_true", help="print the scores as JSON")
    _add_file_options(sub, labelled=True)

    about = "print the class of each text, or a model's output for each row of numbers"
    sub = add("predict", predict, about)
    sub.add_argument("run", metavar="RUN_OR_MODEL_FILE", help=_MODEL)
    sub.add_argument("texts", metavar="TEXT", nargs="*", help="a text for a run to classify")
    sub.add_argument(
        "--input",
        metavar="FILE",
        help="texts, as plain lines or as for train; for a model file, .npy or a table of numbers; "
        "- for standard input",
    )
    sub.add_argument("--output", metavar="FILE.npy", help="write the rows' outputs here")
    sub.add_argument("--json", action="store_true", help="a JSON line for each text or row")
    sub.add_argument(
        "--dtype", choices=("float32", "float64"), help="of a Fortran model (default: float32)"
    )
    _add_file_options(sub, labelled=False)

    sub = add("export", export, "write a model as an ONNX file, checked with ONNX Runtime")
    sub.add_argument("run", metavar="RUN_OR_MODEL_FILE", help=_MODEL)
    sub.add_argument("--onnx", metavar="FILE", required=True, help="the file to write")

    sub = add("info", info, "show versions, devices and back ends")
    sub.add_argument("--check", action="store_true", help="test each live back end against float64")
    return parser


@command
def main(arguments: Sequence[str] | None = None) -> None:
    """Runs `jaxnets ARGUMENTS`."""
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and options.function is predict:  # argparse stops reading texts at the first option
        later = Parser("jaxnets predict")
        later.add_argument("texts", nargs="*")
        options.texts += later.parse_args(rest).texts
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.function(options)
