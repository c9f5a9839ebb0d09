"""The `jaxnets` command, and the parts from which a training script is made."""

from jaxnets.cli.commands import main
from jaxnets.cli.results import report
from jaxnets.cli.shell import command
from jaxnets.cli.training import fit_options, training_parser

__all__ = ["command", "fit_options", "main", "report", "training_parser"]
