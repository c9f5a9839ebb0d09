"""The `jaxnets` command's arguments. A command's module is imported only when it runs."""

import argparse
import pkgutil
from collections.abc import Callable, Sequence

import jaxnets
from jaxnets._devices import PRECISIONS
from jaxnets.cli._shell import Parser, command
from jaxnets.cli._training import add_training_options

_MODEL = "a run folder, a .safetensors file from jn.save, or a Fortran model file"
_CLASSIFIER = "a Hugging Face classifier or cross-encoder: its folder, or hf:OWNER/NAME"
_INT8 = "round the weights to 8 bits: faster on a CPU, and a little less exact"
_FILE = (
    "texts and labels: CSV, TSV, JSON, .xlsx, Parquet, fastText, or a folder for each class; "
    "FILE::PART names a sheet or a key"
)

_EXAMPLES = """\
A text classifier, from your own file:
  jaxnets train tickets.csv
  jaxnets predict runs/tickets "My card was declined"
  jaxnets predict runs/tickets --input inbox.xlsx --output routed.csv
  jaxnets export runs/tickets --c tickets.c                  # or --js
  jaxnets train tickets.csv --model embed --out runs/embed   # best on few rows

Fast prediction, with a pretrained model or a saved one:
  jaxnets embed sentence-transformers/all-MiniLM-L6-v2 --input a.txt --output a.npy
  jaxnets generate HuggingFaceTB/SmolLM2-135M-Instruct "What is a prime?" --chat
  jaxnets predict model.safetensors --input rows.csv
  jaxnets export model.safetensors --onnx model.onnx

A model of your own is built and trained in Python, with `import jaxnets as jn`,
and jn.save writes the file for predict and export. In a clone, `make notebook`
opens a tour and `make docs` builds the manual.

Limits: the fused kernels need a C++ compiler when jaxnets is installed, and
the CUDA path has run only on an H100. `jaxnets info` says what is live here.

Each command has its own --help."""


def _add_file_options(parser: Parser, labelled: bool, pairs: bool = True) -> None:
    about = "These are found from the file unless given. A COLUMN is a name, or a number from 1."
    add = parser.add_argument_group("reading a file of texts", about).add_argument
    parser.set_defaults(text=[], label=None, label_columns=(), label_separator=None, lines=False)
    parser.set_defaults(label_file=None, rejected=None, pair=None)
    add("--text", action="append", metavar="COLUMN", help="holds the text; repeat to join several")
    if pairs:
        add("--pair", nargs=2, metavar=("A", "B"), help="the columns that hold a pair of texts")
    if labelled:
        add("--label", metavar="COLUMN", help="holds the label, or the score")
        about = "hold 0 or 1, one column for each label"
        add("--label-columns", type=lambda given: given.split(","), metavar="A,B", help=about)
        add("--label-separator", metavar="TEXT", help="stands between a text's labels in a cell")
        add("--label-file", metavar="FILE", help="has the labels, where FILE has a text a line")
        about = "what to do with rows that a column marks as rejected or skipped"
        add("--rejected", choices=("drop", "keep"), help=about)
        about = "count a test label that training never saw as a mistake, rather than stop"
        parser.add_argument("--allow-new-labels", action="store_true", help=about)
    else:
        add("--lines", action="store_true", help="each line is a text, whatever it looks like")
    add("--header", type=int, metavar="LINE", help="the line that names the columns; 0 for none")
    add("--encoding", metavar="NAME", help="such as cp1250, if the one found is wrong")


def _add_speed_options(parser: Parser) -> None:
    parser.add_argument("--int8", action="store_true", help=_INT8)
    about = "of products; `jaxnets info` says whether bfloat16 pays here (default: float32)"
    parser.add_argument("--precision", choices=PRECISIONS, default="float32", help=about)


def _train(parser: Parser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help=_FILE)
    add("--test", metavar="FILE", help="a file to score on (default: hold out part of FILE)")
    add("--test-label-file", metavar="FILE", help="as --label-file, for --test")
    add("--weight", metavar="COLUMN", help="holds how much each row counts in training")
    about = "holds a customer or the like, whose rows stay on one side of every split"
    add("--group", metavar="COLUMN", help=about)
    add = parser.add_mutually_exclusive_group().add_argument
    about = "a text may have several labels (default: where the file evidently has them)"
    add("--multi-label", action="store_const", const=True, help=about)
    about = "each text has one class, whatever it looks like"
    add("--single-label", action="store_const", const=False, dest="multi_label", help=about)
    about = "the label is a number to predict (default: where the file evidently has scores)"
    add("--regression", action="store_true", help=about)
    add_training_options(parser)
    _add_file_options(parser, labelled=True)


def _eval(parser: Parser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help=f"the run folder that training wrote, or {_CLASSIFIER}")
    add("file", metavar="FILE", help=_FILE)
    add("--json", action="store_true", help="print the scores as JSON")
    _add_speed_options(parser)
    _add_file_options(parser, labelled=True)


def _predict(parser: Parser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN_OR_MODEL_FILE", help=f"{_MODEL}; or {_CLASSIFIER}")
    add("texts", metavar="TEXT", nargs="*", help="a text, with a run folder; two for a pair")
    add(
        "--input",
        metavar="FILE",
        help="for a run folder, texts: one a line, or a file as for train; for a model file, "
        "rows of numbers: .npy or a table such as CSV; - is standard input",
    )
    add("--json", action="store_true", help="print a line of JSON for each text or row")
    add("--top", type=int, metavar="K", help="print a text's K likeliest labels")
    add("--threshold", type=float, metavar="P", help="print those with at least this probability")
    about = "give no label below this probability, or to a text with no known feature"
    add("--min-confidence", type=float, metavar="P", help=about)
    add("--explain", action="store_true", help="add the pieces of each text that decided most")
    add(
        "--output",
        metavar="FILE",
        help="for texts, write the input's rows with their answers, as .csv, .tsv, .xlsx, .parquet "
        "or .jsonl; for a model file, write its outputs as .npy",
    )
    _add_speed_options(parser)
    about = "the precision to run a Fortran model in (default: float32)"
    add("--dtype", choices=("float32", "float64"), help=about)
    _add_file_options(parser, labelled=False)


def _embed(parser: Parser) -> None:
    add = parser.add_argument
    about = "a Hugging Face encoder, such as sentence-transformers/all-MiniLM-L6-v2, or its folder"
    add("name", metavar="NAME", help=about)
    about = "texts: one a line, or a file as for train; - is standard input"
    add("--input", metavar="FILE", required=True, help=about)
    add("--output", metavar="FILE.npy", required=True, help="gets a row of float32 for each text")
    add("--prompt", metavar="TEXT", help="to put before each text, such as 'query: '")
    add("--prompt-name", metavar="NAME", help="one of the model's own prompts")
    add("--normalize", action="store_true", help="give each embedding length 1")
    add(
        "--max-length",
        type=int,
        metavar="TOKENS",
        help="cut texts here (default: the model's limit)",
    )
    add("--revision", metavar="NAME", help="a branch, tag or commit on the hub")
    _add_speed_options(parser)
    _add_file_options(parser, labelled=False, pairs=False)


def _generate(parser: Parser) -> None:
    add = parser.add_argument
    about = (
        "a Hugging Face language model, such as HuggingFaceTB/SmolLM2-135M-Instruct, or its folder"
    )
    add("name", metavar="NAME", help=about)
    add(
        "text",
        metavar="TEXT",
        help="the prompt, or with --chat, the user's message; - is standard input",
    )
    add("--chat", action="store_true", help="answer the text, using the model's chat template")
    add("--system", metavar="TEXT", help="with --chat, the system's message")
    add(
        "--max-tokens",
        type=int,
        metavar="N",
        help="write at most so many (default: 40, or 256 with --chat)",
    )
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    about = "above 1, makes repeated tokens less likely (default: the model's own)"
    add("--repetition-penalty", type=float, metavar="X", help=about)
    add("--adapters", metavar="FOLDER", help="LoRA adapters, from PEFT or jaxnets")
    add("--revision", metavar="NAME", help="a branch, tag or commit on the hub")
    _add_speed_options(parser)
    about = "With none of these, it takes the likeliest token at each step."
    add = parser.add_argument_group("sampling", about).add_argument
    add("--temperature", type=float, metavar="T", help="divides the logits")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the fewest that have probability P")
    add("--seed", type=int, metavar="N", help="makes the text repeatable")


def _export(parser: Parser) -> None:
    parser.add_argument(
        "run", metavar="RUN_OR_MODEL_FILE", help=f"{_MODEL}; or a Hugging Face model of texts"
    )
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add(
        "--onnx",
        metavar="FILE",
        help="write an ONNX file, checked with ONNX Runtime, and any tokenizer",
    )
    add("--c", metavar="FILE.c", help="write a bag model as one C99 file that reads raw strings")
    add("--js", metavar="FILE.mjs", help="write it as one JavaScript module")
    add("--fortran", metavar="FILE.f90", help="write a dense network as a Fortran module")
    parser.add_argument("--int8", action="store_true", help=_INT8)
    about = "with --onnx, let a Hugging Face classifier's file read pairs of texts"
    parser.add_argument("--pairs", action="store_true", help=about)


def _info(parser: Parser) -> None:
    about = "also test each live back end's kernels against float64"
    parser.add_argument("--check", action="store_true", help=about)


def _parser() -> Parser:
    parser = Parser(
        "jaxnets",
        description="Neural networks, text classifiers and fast prediction on JAX.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"jaxnets {jaxnets.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, add_options: Callable[[Parser], None], function: str, about: str) -> None:
        subparser = commands.add_parser(name, help=about, description=about)
        subparser.set_defaults(command=name, function=f"jaxnets.cli.{function}")
        add_options(subparser)

    labelled = "with labels or scores"
    add("train", _train, "_labelled:train", f"train a model on files of texts, {labelled}")
    add("eval", _eval, "_labelled:evaluate", f"test a model on a file of texts, {labelled}")
    about = "give each text's class or score, or a model's output for each row of numbers"
    add("predict", _predict, "_predict:predict", about)
    add("embed", _embed, "_embed:embed", "turn a file of texts into a pretrained encoder's vectors")
    add(
        "generate", _generate, "_generate:generate", "print a language model's text as it writes it"
    )
    add("export", _export, "_export:export", "write a model as ONNX, C, JavaScript or Fortran")
    add("info", _info, "_info:info", "show versions, devices and back ends")
    return parser


@command
def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the `jaxnets` command on a list of strings, by default the process's arguments.

    A mistake raises `SystemExit(2)`, after one line on standard error.
    """
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    # argparse stops reading texts or files at the first option.
    if rest and (listed := vars(options).get("texts", vars(options).get("files"))) is not None:
        later = Parser(f"jaxnets {options.command}")
        later.add_argument("more", nargs="*")
        listed += later.parse_args(rest).more
    elif rest:
        Parser(f"jaxnets {options.command}").error(f"unrecognized arguments: {' '.join(rest)}")
    pkgutil.resolve_name(options.function)(options)
