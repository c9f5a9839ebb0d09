"""The `jaxnets` command, and the parts from which a training script is made."""

from jaxnets.cli.commands import main
from jaxnets.cli.report import evaluate, print_report
from jaxnets.cli.shell import command
from jaxnets.cli.training import fit_options, run_folder, training_parser

__all__ = [
    "command",
    "evaluate",
    "fit_options",
    "main",
    "print_report",
    "run_folder",
    "training_parser",
]
