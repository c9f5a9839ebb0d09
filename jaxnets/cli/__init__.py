"""The `jaxnets` command, and the parts from which a training script is made."""

from jaxnets._errors import printable
from jaxnets._io.writing import new_folder, require_vacant
from jaxnets.cli import images
from jaxnets.cli._commands import main
from jaxnets.cli._results import report
from jaxnets.cli._shell import Parser, command
from jaxnets.cli._training import fit_options, training_parser

__all__ = [
    "Parser",
    "command",
    "fit_options",
    "images",
    "main",
    "new_folder",
    "printable",
    "report",
    "require_vacant",
    "training_parser",
]
